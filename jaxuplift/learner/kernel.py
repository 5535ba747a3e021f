"""Linear and Gaussian features whose scales are learned by gradient on the marginal likelihood."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxuplift.learner.problem import Sample
from jaxuplift.minimax.bases import expanded_gaussian
from jaxuplift.minimax.learned import Kernel
from jaxuplift.numerics.blocks import sum_live_blocks
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import add_ridge, dot, gram, ratio
from jaxuplift.numerics.solvers import cholesky, whiten, whitener
from jaxuplift.numerics.values import Values

# Sizes are in units of the noise, and these priors were set by simulation.
_INTERCEPT = 3.0  # the prior's standard deviation: wide, since the best constant is taken out first
_JITTER = 2e-3  # lets float32 factorise the kernel of centres that nearly coincide
_LEAST_NOISE = 1e-3  # of the label's variance, so that an exact fit has a finite evidence


class _LogNormal(NamedTuple):
    centre: float
    spread: float

    def __call__(self, score: Array) -> Array:
        return jnp.exp(self.centre + self.spread * score)


_LINE = _LogNormal(-2.0, 2.0)  # the size of all linear terms together: a seventh of the noise
_SLOPE = _LogNormal(0.0, 1.0)  # one column's part in that
_RATE = _LogNormal(-0.85, 1.2)  # one over the length scale, which is twice the rows' distance
_AMPLITUDE = _LogNormal(-1.7, 2.0)  # of the process: a fifth of the noise

# So few steps must be large ones. They slow down, and the two scales that all columns share, whose
# priors are twice as wide, move at half the pace.
_FIRST_RATE = 0.4
_LAST_RATE = 0.12
_MOMENTUM = 0.7
_STILLNESS = 3.0  # Adam's eps: a scale stays still when its gradient is only noise


class _Scores(NamedTuple):
    """Each scale's logarithm, in standard deviations of its prior."""

    slopes: Array
    line: Array
    rates: Array
    amplitude: Array

    def kernel(self, centers: Values, varying: Array, nonlinear: Array) -> Kernel:
        slopes = _LINE(self.line) * _SLOPE(self.slopes) * _per_column(varying)
        rates = _RATE(self.rates) * _per_column(nonlinear)
        points = centers * rates[None]
        factor = cholesky(add_ridge(expanded_gaussian(points, points), _JITTER))
        mixing = _AMPLITUDE(self.amplitude) * whitener(factor)
        return Kernel(jnp.asarray(_INTERCEPT), slopes, rates, centers, mixing)


def usual_slope(columns: int) -> float:
    """The scale of each slope before any search, among so many columns."""
    return math.exp(_LINE.centre + _SLOPE.centre) / columns**0.5


def _per_column(used: Array) -> Array:
    """A factor that keeps the size of a sum over the columns the same, however many are used."""
    return used / jnp.sqrt(jnp.maximum(used.sum(), 1))


def _bumps(kernel: Kernel, z: Array) -> Array:
    """Centres by rows, from columns by rows."""
    return expanded_gaussian(kernel.centers * kernel.rates[None], z.T * kernel.rates[None])


def evidence_gradient(kernel: Kernel, sample: Sample) -> Kernel:
    """That of the negative log marginal likelihood, with the noise variance profiled out.

    The slopes and the mixing only recombine features, so their gradients follow from the Gram
    matrix. The rates need a second pass over the rows.
    """
    _, label, multiplier, weight, *_ = sample
    rows = sample.z, weight * multiplier**2, weight * multiplier * label
    total = dot(weight, label**2) + 1e-6
    count = weight.sum()
    scales = jnp.append(kernel.intercept, kernel.slopes)
    line = slice(len(scales))
    process = slice(len(scales), None)

    def with_ones(z: Array) -> Array:
        return jnp.pad(z, ((1, 0), (0, 0)), constant_values=1)

    def sums(block: tuple[Array, ...]) -> tuple[Array, Array]:
        z, weight, score = block
        mixed = dot(kernel.mixing.T, _bumps(kernel, z))
        features = jnp.concatenate([with_ones(z) * scales[:, None], mixed])
        return gram(features, weight, features, axis=1), dot(features, score)

    matrix, vector = sum_live_blocks(sums, rows, sample.live)
    root = whitener(cholesky(add_ridge(matrix, 1)))
    covariance = dot(root, root.T)
    fitted = dot(covariance, vector)
    precision = count / jnp.maximum(total - dot(vector, fitted), _LEAST_NOISE * total)
    outer = covariance + precision * jnp.outer(fitted, fitted)
    # A row's features φ have the gradient `weight·outer·φ - score·precision·fitted`. Carried back
    # through the mixing, these are its parts for the bumps.
    back = dot(kernel.mixing, outer[process])
    of_line = back[:, line] * scales[None]
    of_bumps = dot(back[:, process], kernel.mixing.T)
    of_score = precision * dot(kernel.mixing, fitted[process])

    def by_center(block: tuple[Array, ...]) -> Array:
        z, weight, score = block
        bumps = _bumps(kernel, z)
        change = (dot(of_line, with_ones(z)) + dot(of_bumps, bumps)) * weight[None]
        change = (change - of_score[:, None] * score[None]) * bumps
        return dot(change, with_ones(jnp.concatenate([z, z**2])).T)

    zeroth, first, second = jnp.split(
        sum_live_blocks(by_center, rows, sample.live), [1, len(scales)], axis=1
    )
    distances = jnp.sum(second - 2 * kernel.centers * first + kernel.centers**2 * zeroth, axis=0)
    relative = dot(matrix, outer) - precision * jnp.outer(vector, fitted)
    return Kernel(
        intercept=jnp.zeros_like(kernel.intercept),
        slopes=ratio(jnp.diag(relative)[line], scales)[1:],
        rates=-2 * kernel.rates * distances,
        centers=jnp.zeros_like(kernel.centers),
        mixing=whiten(jnp.transpose(kernel.mixing), relative[process, process]),
    )


@compiled()
def fit_kernel(sample: Sample, centers: Values, steps: int) -> tuple[Kernel, Array]:
    """Learn the scales for `label ≈ multiplier * h(z)`.

    Also returns how many degrees of freedom they used, which no held-out fold can show.
    """
    # As one vector, the scores take fewer operations to update, which XLA compiles one by one.
    columns = jnp.ones(len(sample.z))
    pace, unravel = ravel_pytree(_Scores(columns, jnp.array(0.5), columns, jnp.array(0.5)))

    def build(scores: Array) -> Kernel:
        return unravel(scores).kernel(centers, sample.varying, sample.nonlinear)

    def gradient(scores: Array) -> Array:
        """Of the negative log posterior."""
        kernel, pull_back = jax.vjp(build, scores)
        (slope,) = pull_back(evidence_gradient(kernel, sample))
        return jnp.nan_to_num(slope) + scores

    def rate(step: Array) -> Array:
        return _FIRST_RATE + (_LAST_RATE - _FIRST_RATE) * step / steps

    optimiser = optax.adam(rate, b1=_MOMENTUM, eps=_STILLNESS)

    def step(_: Array, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        scores, state = carry
        updates, state = optimiser.update(gradient(scores), state)
        return scores + pace * updates, state

    scores, _ = lax.fori_loop(0, steps, step, (0 * pace, optimiser.init(pace)))
    return build(scores), dot(scores, scores)
