"""Weighted least squares, with one rule for rank, and the variance of sums over clusters.

Categorical effects are absorbed by `fixed_effects`, and what they leave is regressed here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.numerics.linalg import (
    add_ridge,
    diagonals,
    dot,
    gram,
    mean,
    normalised,
    or_one,
    ratio,
)
from jaxuplift.numerics.solvers import cholesky, principal_directions, whiten
from jaxuplift.numerics.tracing import is_eager
from jaxuplift.numerics.values import Values, xp

# The relative error of a long sum in float32: about a hundred roundings. As a ridge on a Gram
# matrix's diagonal it keeps that definite. Its square is all that is left of the variance of
# float32 values that are really equal.
ROUNDING = 1e-5
_COLLINEAR = 1e-3  # of a column's variance: with less to itself, it shares the others' slope


def inverse(matrices: Values) -> Values:
    """The inverse of a positive definite matrix, or of each in a stack."""
    if is_eager():
        size = np.sqrt(np.abs(diagonals(matrices)))  # so that no row's unit decides the pivots
        sizes = size[..., None] * size[..., None, :]
        return np.linalg.inv(matrices / sizes) / sizes

    def one(matrix: Values) -> Values:
        root = whiten(cholesky(matrix), jnp.eye(len(matrix)))
        return dot(root.T, root)

    if matrices.shape[-1] == 1:
        return 1 / matrices
    return jax.vmap(one)(matrices.reshape(-1, *matrices.shape[-2:])).reshape(matrices.shape)


def eigenpairs(matrix: Values) -> tuple[Values, Values]:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    return np.linalg.eigh(matrix) if is_eager() else principal_directions(matrix)


class Axes(NamedTuple):
    """The principal axes of some columns, from the shortest."""

    directions: Values  # (columns, axes)
    lengths: Values  # the standard deviation along each, or 0 where that is only rounding

    def whitener(self) -> Values:
        """Columns by axes: combinations with unit variance and no correlation, or else 0."""
        return ratio(self.directions, self.lengths[None])

    def inverse(self) -> Values:
        """The pseudo-inverse of the columns' covariance."""
        whitener = self.whitener()
        return dot(whitener, whitener.T)

    def rank(self) -> Values:
        return xp.sum(self.lengths > 0)


def principal_axes(covariance: Values, tolerance: float | None = None) -> Axes:
    """The one rule for rank, for columns that had a variance of 1 before anything was absorbed.

    An axis is lost if its variance is under `tolerance`, or under that part of the largest. By
    default that is `ROUNDING` for a covariance in float32, and its square for one in float64.
    """
    variances, directions = eigenpairs(covariance)
    if tolerance is None:
        tolerance = ROUNDING if variances.dtype == np.float32 else ROUNDING**2
    is_kept = variances > tolerance * variances.max(initial=1)
    return Axes(directions, xp.sqrt(xp.where(is_kept, variances, 0)))


def standardised(columns: Values, weight: Values) -> Values:
    """Each column with a mean of 0 and a variance of 1. One that is constant becomes 0."""
    centred = columns - mean(columns, weight)[None]
    spread = xp.sqrt(mean(centred**2, weight))
    varies = spread > ROUNDING * xp.sqrt(mean(columns**2, weight))
    return ratio(centred, (varies * spread)[None])


def orthonormal(columns: Values, weight: Values) -> Values:
    """Centred combinations of the columns with unit variance and no correlation, or else 0."""
    if not columns.shape[1]:
        return columns
    scores = standardised(columns, weight)
    return dot(scores, principal_axes(gram(scores, normalised(weight), scores)).whitener())


def line_basis(columns: Values, weight: Values) -> Values:
    """A constant and `orthonormal`: the basis of a regression on the columns with an intercept."""
    return xp.column_stack([xp.ones(len(columns)), orthonormal(columns, weight)])


def without(basis: Values, values: Values, weight: Values) -> Values:
    """What a linear regression on an orthonormal basis leaves of rows by k values."""
    return values - dot(basis, gram(basis, normalised(weight), values))


def gram_inverse(columns: Values, weight: Values) -> Values:
    """(XᵀWX)⁻¹, with a ridge for columns that move together."""
    matrix = gram(columns, weight, columns)
    return inverse(add_ridge(matrix, _COLLINEAR * or_one(xp.diag(matrix))))


def regression_slopes(columns: Values, weight: Values, values: Values) -> Values:
    """(XᵀWX)⁻¹·XᵀW·values, with no intercept. `values` has one entry per row, or several."""
    products = dot(columns.T, weight.reshape(-1, *[1] * (values.ndim - 1)) * values)
    return dot(gram_inverse(columns, weight), products)


def clustered_variance(totals: Values, clusters: Values | int, fitted: Values | int = 1) -> Values:
    """The sandwich's variance of a sum, from its total in each cluster (Liang and Zeger, 1986).

        G / (G - k) · Σ total²

    Args:
        clusters: G, the number that have rows.
        fitted: k, the number of means that were fitted through them.
    """
    return xp.sum(totals**2, axis=0) * clusters / xp.maximum(clusters - fitted, 1)


def design_effect(totals: Values, square: Values, fitted: Values | int = 1) -> Values:
    """Kish's factor by which clusters raise the variance of a sum. It is at least 1.

    Args:
        totals: the sum of some centred scores in each cluster, and 0 where it has no row.
        square: the sum of the scores' squares.
    """
    clustered = clustered_variance(totals, xp.sum(totals != 0), fitted)
    return xp.maximum(ratio(clustered, square), 1)
