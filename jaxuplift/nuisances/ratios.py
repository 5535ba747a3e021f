"""Density ratios, so that samples with different p(x) stand for one target (Appendix I and J)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxuplift.core.bases import expanded_gaussian
from jaxuplift.core.blocks import map_rows
from jaxuplift.core.compiling import compiled
from jaxuplift.core.linalg import add_ridge, dot, effective_size, gram, mean
from jaxuplift.core.sampling import sample_rows
from jaxuplift.core.solvers import cholesky, whiten
from jaxuplift.nuisances.scaling import SAMPLE, Scaler, fit_scaler

_ROWS = 2**13
_BUMPS = 24
_LARGEST_LOG = 4.0


class _Features(NamedTuple):
    """Columns, their squares and bumps: the first two are exact for a shift of mean or spread."""

    scaler: Scaler
    centers: Array

    def __call__(self, x: Array) -> Array:
        z, rate = self.scaler(x), x.shape[1] ** -0.5
        bumps = expanded_gaussian(z * rate, self.centers * rate)
        return jnp.concatenate([jnp.ones((len(z), 1)), z, (z**2 - 1) / 2, 4 * bumps], axis=1)


@compiled()
def _thinned(x: Array, weight: Array) -> tuple[Array, Array, Array]:
    """A fixed number of rows, weighted to be worth no more than the rows they came from.

    Also returns the smaller sample that a scaler needs.
    """
    worth = jnp.minimum(effective_size(weight) / _ROWS, 1)
    rows = x[sample_rows(weight, _ROWS)]
    return rows, worth, rows[:: _ROWS // SAMPLE]


@compiled()
def _classify(
    samples: tuple[Array, Array], worths: tuple[Array, Array], scaler: Scaler
) -> tuple[_Features, Array]:
    """Logistic regression of the second sample against the first.

    Each of the three blocks of features has its prior variance set by the evidence, so that
    samples which do not differ get a flat ratio.
    """
    rows, worth, columns = jnp.concatenate(samples), jnp.stack(worths), samples[0].shape[1]
    features = _Features(scaler, scaler(rows[:: len(rows) // _BUMPS + 1]))
    design, label, weight = features(rows), jnp.repeat(jnp.arange(2.0), _ROWS), worth.repeat(_ROWS)
    block = jnp.asarray(np.repeat(np.eye(4), [1, columns, columns, _BUMPS], axis=0), float)
    offset = jnp.log(worth[1] / worth[0])

    def newton(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, precision = carry
        chance = jax.nn.sigmoid(offset + dot(design, coefficients))
        hessian = gram(design, weight * jnp.maximum(chance * (1 - chance), 0.02), design)
        factor = cholesky(add_ridge(hessian, precision + 1e-5 * jnp.diag(hessian)))
        root = whiten(factor, jnp.eye(len(factor)))
        gradient = dot(weight * (label - chance), design) - precision * coefficients
        coefficients += dot(dot(root, gradient), root)
        used = dot(1 - precision * jnp.sum(root**2, axis=0), block)
        update = jnp.clip((used + 0.1) / (dot(coefficients**2, block) + 1e-9), 0.5, 1e6)
        return coefficients, dot(block, update.at[0].set(0.1))

    start = jnp.zeros(len(block)), dot(block, jnp.array([0.1, 10, 100, 1000]))
    return features, lax.fori_loop(0, 8, newton, start)[0]


@compiled()
def _evaluate(features: _Features, coefficients: Array, x: Array, weight: Array) -> Array:
    log = map_rows(lambda rows: dot(features(rows), coefficients), x, len(coefficients))
    values = jnp.exp(jnp.clip(log, -3 * _LARGEST_LOG, _LARGEST_LOG))
    return values / mean(values, weight)


def density_ratio(x: Array, weight: Array, target: Array, target_weight: Array) -> Array:
    """The target's density over the sample's, at each row of x, with a weighted mean of 1."""
    samples, worths, small = zip(_thinned(x, weight), _thinned(target, target_weight), strict=True)
    return _evaluate(*_classify(samples, worths, fit_scaler(small[0])), x, weight)
