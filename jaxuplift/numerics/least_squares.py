"""Small matrices and stacks of them: inverses, eigenvectors and least squares."""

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

# A direction whose spread is below this part of the columns' is their float32 rounding.
_ROUNDING = 3e-5
_COLLINEAR = 1e-3  # of a column's variance: with less to itself, it shares the others' slope
_RANK = 1000  # roundings, at the working precision, of the largest eigenvalue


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


def orthonormal(columns: Values, weight: Values) -> Values:
    """Centred combinations of the columns with unit variance and no correlation, or else 0."""
    if not columns.shape[1]:
        return columns
    centred = columns - mean(columns, weight)[None]
    spread = xp.sqrt(mean(centred**2, weight))
    varies = spread > _ROUNDING * xp.sqrt(mean(columns**2, weight))
    centred = ratio(centred, (varies * spread)[None])
    values, vectors = eigenpairs(gram(centred, normalised(weight), centred))
    least = max(_ROUNDING**2, _RANK * np.finfo(values.dtype).eps) * values[-1]
    size = xp.sqrt(xp.where(values > least, values, 0))
    return dot(centred, ratio(vectors, size[None]))


def line_basis(columns: Values, weight: Values) -> Values:
    """A constant and `orthonormal`: the basis of a regression on the columns with an intercept."""
    return xp.column_stack([xp.ones(len(columns)), orthonormal(columns, weight)])


def without(basis: Values, values: Values, weight: Values) -> Values:
    """What a linear regression on an orthonormal basis leaves of rows by k values."""
    return values - dot(basis, gram(basis, normalised(weight), values))


def gram_inverse(columns: Values, weight: Values) -> Values:
    """The inverse of the columns' Gram matrix, with a ridge for those that move together."""
    matrix = gram(columns, weight, columns)
    return inverse(add_ridge(matrix, _COLLINEAR * or_one(xp.diag(matrix))))
