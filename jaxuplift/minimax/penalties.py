"""The penalties of the adjusted closed form, which leave a constant alone.

By default each coefficient is penalised by its feature's variance, and those of f also by the
squared policy gap. So neither the gap's size nor any unit decides how much is shrunk.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.data.tables import TABLES
from jaxuplift.minimax.labels import population_scale
from jaxuplift.minimax.moments import Moments
from jaxuplift.numerics.linalg import add_ridge, dot, or_one, ratio
from jaxuplift.numerics.solvers import solve_definite
from jaxuplift.numerics.values import Values

PAPERS_RIDGE = 1e-3  # the default of both penalties, with `adjust=False`
# The defaults, for each function in the basis: more functions then make f no rougher. The error is
# within a few percent of its least from a third of these to three times.
RIDGE_F = 3e-3
RIDGE_G = 3e-4
# The least penalty that float32 bears, as a part of a feature's mean square. Very wide Gaussians
# need it. It stops growing at 1, so that a column with a large offset is refused, and not shrunk.
_LEAST = 1e-4
_CONSTANT = 100  # roundings of its mean square: a feature with less variance is a constant


class FeatureSizes(NamedTuple):
    mean: Array | None  # an older file does not know it
    square: Array  # the mean square
    variance: Array  # or 1, for a feature that is constant
    is_constant: Array  # True for the first such feature alone

    def are_resolved(self) -> Array:
        """Whether no column has so large an offset that its baseline would stay in the moments."""
        is_lost = (self.square > 2) & (self.variance < _LEAST * self.square)
        return ~jnp.any(is_lost & ~self.is_constant)

    def penalty(self, ridge: float) -> Array:
        """On each coefficient."""
        least = _LEAST * jnp.minimum(self.square, 1)
        return jnp.maximum(ridge * len(self.variance) * self.variance, least) * ~self.is_constant


def _sizes(mean: Array | None, square: Array) -> FeatureSizes:
    variance = square if mean is None else square - mean**2
    varies = variance > _CONSTANT * jnp.finfo(square.dtype).eps * square
    is_level = ~varies & (square > 0)
    is_first = is_level & (jnp.cumsum(is_level) == 1)
    return FeatureSizes(mean, or_one(square), jnp.where(varies, variance, 1), is_first)


def feature_sizes(moments: Moments) -> tuple[FeatureSizes, FeatureSizes]:
    """Those of φ and of ψ, over both tables, as C is."""
    square = jnp.diag(moments.C)
    tables = {name: moments.whole(name) for name in TABLES}
    if any(sums.totals is None for sums in tables.values()):
        cross = tables["treatments"].cross
        assert cross is not None
        of_basis = square if cross.shape[-2] == len(square) else jnp.ones(cross.shape[-2])
        return _sizes(None, of_basis), _sizes(None, square)

    def means(name: str) -> list[Values]:
        sums = tables[name]
        assert sums.totals is not None
        scale = population_scale(sums.weight, name in moments.residualized)
        return [
            dot(scale, total)
            for total in (sums.totals.mass, sums.totals.critic, *sums.of_basis()[:2])
        ]

    mass, critic, basis, basis_square = map(jnp.add, *map(means, TABLES))
    return _sizes(basis / mass, basis_square / mass), _sizes(critic / mass, 2 * square / mass)


def squared_gaps(design: Array, basis: FeatureSizes) -> Array:
    """For each treatment, the typical ratio of A C̃⁻¹Aᵀ to the features' own mean squares."""
    return or_one(
        jnp.mean(
            jnp.sum(design**2, axis=0).reshape(-1, len(basis.square)) / basis.square[None], axis=1
        )
    )


def critic_penalty(ridge_g: ArrayLike | None, critic: FeatureSizes) -> Array:
    if ridge_g is None:
        return critic.penalty(RIDGE_G)
    return ~critic.is_constant * ridge_g if np.ndim(ridge_g) == 0 else jnp.asarray(ridge_g)


def default_penalty(moments: Moments, design: Array, basis: FeatureSizes) -> Array:
    """That of f, as a matrix with a block for each treatment.

    If no feature is constant, the combination c that is nearest to one goes unpenalised: the
    penalty of α is the least of those of α - γ·c.
    """
    weights = basis.penalty(RIDGE_F)
    penalty = jnp.diag(weights)
    totals = moments.of("outcomes").totals
    if basis.mean is not None and totals is not None and totals.basis is None:
        level = solve_definite(add_ridge(moments.C, _LEAST * basis.square), basis.mean)
        pull = weights * level * ~basis.is_constant.any()
        penalty = penalty - ratio(jnp.outer(pull, pull), dot(pull, level))
    return jnp.kron(jnp.diag(squared_gaps(design, basis)), penalty)
