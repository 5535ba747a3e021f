"""Matrix products and positive definite solves, in one place so that their precision is too."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b` at full precision: accelerators otherwise round float32 to 10 or 7 bits."""
    return jnp.matmul(a, b, precision="highest")


def gram(left: Array, weight: Array, right: Array) -> Array:
    """The sum over rows of `weight * outer(left, right)`."""

    def product(a: Array, b: Array) -> Array:
        return dot((a * weight[:, None]).T, b)

    size = left.shape[1]
    if left is not right or size < 256:
        return product(left, right)
    # XLA does not see the symmetry, so compute strips of the upper triangle and mirror them.
    height = max(-(-size // 4), 128)
    strips = [
        jnp.pad(product(left[:, i : i + height], left[:, i:]), ((0, 0), (i, 0)))
        for i in range(0, size, height)
    ]
    upper = jnp.concatenate(strips)
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def add_ridge(matrix: Array, ridge: ArrayLike) -> Array:
    """Add one number, or one per row, to the diagonal."""
    return matrix + jnp.atleast_2d(ridge) * jnp.eye(len(matrix), dtype=matrix.dtype)


def whiten(factor: Array, values: Array) -> Array:
    """`inverse(factor) @ values`, for a lower Cholesky factor."""
    return solve_triangular(factor, values, lower=True)


def unwhiten(factor: Array, values: Array) -> Array:
    """`inverse(factor.T) @ values`, which turns whitened coefficients back into plain ones."""
    return solve_triangular(factor, values, lower=True, trans="T")


def solve_normal(
    design: Array, ridge: ArrayLike, right: Array, even: Array | bool
) -> tuple[Array, Array]:
    """Solve `(design.T @ design + ridge·I) @ v = right`, and say if rounding has spared v.

    If the design's columns are `even` in size, a CPU shares most of the work among ridges.
    """
    matrix = dot(design.T, design)
    root = jnp.sqrt(jnp.diag(matrix) + ridge)
    probe = jnp.asarray(np.random.default_rng(0).choice([-1, 1], len(right)), matrix.dtype)

    def solve(factorise: Callable[[Array, ArrayLike], Callable]) -> tuple[Array, Array]:
        inverse = factorise(matrix, ridge)
        first, probed = inverse(jnp.column_stack([right, root * probe])).T
        step = inverse((right - dot(dot(design, first), design) - ridge * first)[:, None])[:, 0]
        # The probe estimates the condition number; the step of refinement measures the error.
        growth = jnp.sqrt(jnp.mean((root * probed) ** 2)) * jnp.finfo(matrix.dtype).eps
        error, size = (jnp.abs(dot(design, v)).max() for v in (step, first))
        return first + step, (growth < 4e-3) & (error <= 1e-2 * size)

    plain, shared = partial(solve, _by_cholesky), partial(solve, _by_tridiagonal)
    if len(right) < 16 or even is False:
        return plain()
    return lax.platform_dependent(cpu=lambda: lax.cond(even, shared, plain), default=plain)


def _by_cholesky(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    factor = jnp.linalg.cholesky(add_ridge(matrix, ridge))
    return lambda right: unwhiten(factor, whiten(factor, right))


def _by_tridiagonal(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    """The reduction does not involve the ridge, so `vmap` shares it among all ridges."""
    packed, diagonal, side, taus = lax.linalg.tridiagonal(matrix)
    rest = lax.linalg.householder_product(packed[1:, :-1], taus)
    basis = jnp.pad(rest, ((1, 0), (1, 0))).at[0, 0].set(1)
    bands = jnp.pad(side, (1, 0)), diagonal + ridge, jnp.pad(side, (0, 1))
    return lambda right: dot(basis, lax.linalg.tridiagonal_solve(*bands, dot(basis.T, right)))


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
