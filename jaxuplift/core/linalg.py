"""Matrix products and positive definite solves, in one place so that their precision is too."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike


def dot(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: accelerators otherwise round float32 to 10 or 7 bits."""
    return jnp.matmul(a, b, precision="highest")


def gram(left: Array, weight: Array, right: Array) -> Array:
    """The sum over rows of `weight * outer(left, right)`."""
    return dot((left * weight[:, None]).T, right)


def add_ridge(matrix: Array, ridge: ArrayLike) -> Array:
    return matrix + ridge * jnp.eye(len(matrix), dtype=matrix.dtype)


def whiten(factor: Array, values: Array) -> Array:
    """`inverse(factor) @ values`, for a lower Cholesky factor."""
    return solve_triangular(factor, values, lower=True)


def unwhiten(factor: Array, values: Array) -> Array:
    """`inverse(factor.T) @ values`, which turns whitened coefficients back into plain ones."""
    return solve_triangular(factor, values, lower=True, trans="T")


def solve_normal(design: Array, ridge: ArrayLike, right: Array) -> tuple[Array, Array]:
    """Solve `(design.T @ design + ridge·I) @ v = right`, with one step of refinement.

    Returns the solution and that step, whose size measures the error.
    """

    def solve(factorise: Callable[[Array, ArrayLike], Callable]) -> tuple[Array, Array]:
        inverse = factorise(dot(design.T, design), ridge)
        first = inverse(right)
        step = inverse(right - dot(dot(design, first), design) - ridge * first)
        return first + step, step

    if len(right) < 16:
        return solve(_by_cholesky)
    return lax.platform_dependent(
        cpu=partial(solve, _by_tridiagonal), default=partial(solve, _by_cholesky)
    )


def _by_cholesky(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    factor = jnp.linalg.cholesky(add_ridge(matrix, ridge))
    return lambda right: unwhiten(factor, whiten(factor, right))


def _by_tridiagonal(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    """The reduction does not involve the ridge, so `vmap` shares it among all ridges."""
    # With the largest entries first, the reflections keep small columns accurate beside large.
    order = jnp.argsort(-jnp.diag(matrix))
    packed, diagonal, side, taus = lax.linalg.tridiagonal(matrix[order][:, order])
    rest = lax.linalg.householder_product(packed[1:, :-1], taus)
    basis = jnp.pad(rest, ((1, 0), (1, 0))).at[0, 0].set(1)[jnp.argsort(order)]
    bands = jnp.pad(side, (1, 0)), diagonal + ridge, jnp.pad(side, (0, 1))
    return lambda right: dot(
        basis, lax.linalg.tridiagonal_solve(*bands, dot(right, basis)[:, None])[:, 0]
    )


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is 0, with a finite gradient there."""
    empty = bottom == 0
    return jnp.where(empty, 0, top / jnp.where(empty, 1, bottom))


def mean(values: Array, weight: Array) -> Array:
    """The weighted mean over rows."""
    return dot(ratio(weight, weight.sum()), values)


def effective_size(weight: Array) -> Array:
    """Kish's number of equally weighted rows that would give a mean the same variance."""
    return ratio(jnp.ones((), weight.dtype), jnp.sum(ratio(weight, weight.sum()) ** 2))
