"""Linear and Gaussian features whose scales are learned by gradient on the marginal likelihood."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.core.bases import expanded_gaussian
from jaxuplift.core.linalg import add_ridge, dot, gram
from jaxuplift.core.solvers import cholesky, unwhiten, whiten

_INTERCEPT = 3.0
_JITTER = 2e-3


class Kernel(NamedTuple):
    """An intercept, the columns and Nyström features, scaled so that a unit prior suits them."""

    slopes: Array  # (columns,): the prior scale of each linear term
    rates: Array  # (columns,): one over each length scale
    centers: Array  # (centres, columns)
    mixing: Array  # (centres, centres)

    def __call__(self, z: Array) -> Array:
        bumps = expanded_gaussian(z * self.rates[None], self.centers * self.rates[None])
        intercept = jnp.full((len(z), 1), _INTERCEPT)
        return jnp.concatenate([intercept, z * self.slopes[None], dot(bumps, self.mixing)], axis=1)


class _Scales(NamedTuple):
    """Logarithms, in units of their prior's standard deviation about its mean."""

    slopes: Array
    linear: Array
    rates: Array
    amplitude: Array

    def kernel(self, centers: Array) -> Kernel:
        per_column = -0.5 * np.log(centers.shape[1]).item()
        slopes = jnp.exp(per_column - 2 + 2 * self.linear + self.slopes)
        rates = jnp.exp(per_column - 0.85 + 1.2 * self.rates)
        scaled = centers * rates[None]
        factor = cholesky(add_ridge(expanded_gaussian(scaled, scaled), _JITTER))
        amplitude = jnp.exp(2 * self.amplitude - 1.7)
        return Kernel(slopes, rates, centers, unwhiten(factor, amplitude * jnp.eye(len(centers))))


def fit_kernel(
    z: Array, label: Array, multiplier: Array, weight: Array, centers: Array, steps: int
) -> tuple[Kernel, Array]:
    """Learn the scales for `label ≈ multiplier * h(z)`.

    Also returns how many degrees of freedom they used, which no held-out fold can show.
    """
    precision, target = weight * multiplier**2, weight * multiplier * label
    total = dot(weight, label**2) + 1e-6

    def evidence(matrix: Array, vector: Array) -> Array:
        """The negative log marginal likelihood, with the noise variance profiled out."""
        factor = cholesky(add_ridge(matrix, 1))
        unexplained = jnp.maximum(1 - jnp.sum(whiten(factor, vector) ** 2) / total, 1e-3)
        return jnp.log(jnp.diag(factor)).sum() + weight.sum() / 2 * jnp.log(unexplained)

    def gradient(scales: _Scales) -> _Scales:
        features, pull_back = jax.vjp(lambda s: s.kernel(centers)(z), scales)
        sums = gram(features, precision, features), dot(target, features)
        matrix, vector = jax.grad(evidence, (0, 1))(*sums)
        # Written out, the chain rule through the Gram matrix takes one product and not two.
        pushed = dot(features, matrix + matrix.T) * precision[:, None] + jnp.outer(target, vector)
        return jax.tree.map(lambda g, s: jnp.nan_to_num(g) + s, pull_back(pushed)[0], scales)

    # The large eps keeps a scale still when its gradient is only noise.
    optimiser = optax.adam(lambda step: 0.4 * (1 - 0.7 * step / steps), b1=0.7, eps=3.0)

    def step(_: Array, carry: tuple[_Scales, optax.OptState]) -> tuple[_Scales, optax.OptState]:
        scales, state = carry
        updates, state = optimiser.update(gradient(scales), state)
        updates = updates._replace(linear=updates.linear / 2, amplitude=updates.amplitude / 2)
        return optax.apply_updates(scales, updates), state

    start = _Scales(jnp.zeros(z.shape[1]), jnp.zeros(()), jnp.zeros(z.shape[1]), jnp.zeros(()))
    scales, _ = lax.fori_loop(0, steps, step, (start, optimiser.init(start)))
    return scales.kernel(centers), jnp.sum(jnp.hstack(scales) ** 2)
