"""Factorisations and positive definite solves that are safe under `vmap`.

On a CPU, jaxlib 0.10 splits a batched LAPACK call among XLA's threads, one of which waits for the
others. As many such calls at once as there are cores then wait for ever. So on a CPU a batch of
matrices becomes a loop here, and the rest of the library calls no LAPACK routine through JAX.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from jaxuplift.numerics.linalg import dot, penalised, times_penalty


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower factor, full of NaN if the matrix is not positive definite."""
    return _factor(matrix)


@jax.jit
def _factor(matrix: Array) -> Array:
    looped = sequential_vmap(jnp.linalg.cholesky)
    return lax.platform_dependent(matrix, cpu=looped, default=jnp.linalg.cholesky)


@cholesky.defjvp
def _cholesky_change(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dL = L·Φ(L⁻¹ dM L⁻ᵀ), where Φ keeps the lower triangle and half the diagonal."""
    factor = cholesky(*primals)
    (change,) = tangents
    inner = whiten(factor, whiten(factor, (change + change.T) / 2).T)
    return factor, dot(factor, inner * (jnp.tri(len(factor)) - jnp.eye(len(factor)) / 2))


def whiten(factor: Array, values: Array) -> Array:
    """`inverse(factor) @ values`, for a lower Cholesky factor."""
    return _substitute(factor, values, False)


def unwhiten(factor: Array, values: Array) -> Array:
    """`inverse(factor.T) @ values`, which turns whitened coefficients back into plain ones."""
    return _substitute(factor, values, True)


@jax.jit
def solve_definite(matrix: Array, right: Array) -> Array:
    """`inverse(matrix) @ right`, for a positive definite matrix."""
    factor = cholesky(lax.stop_gradient(matrix))
    return lax.custom_linear_solve(
        partial(dot, matrix),
        right,
        lambda _, values: unwhiten(factor, whiten(factor, values)),
        symmetric=True,
    )


@partial(jax.jit, static_argnums=2)
def _substitute(factor: Array, values: Array, transposed: bool) -> Array:
    # JAX cannot transpose a custom_vmap, so the derivative comes from the equation.
    return lax.custom_linear_solve(
        partial(dot, factor.T if transposed else factor),
        values.astype(jnp.result_type(factor, values)),
        lambda _, right: _substitution(transposed)(factor, right),
        lambda _, right: _substitution(not transposed)(factor, right),
    )


@cache
def _substitution(transposed: bool) -> Callable[[Array, Array], Array]:
    def plain(factor: Array, right: Array) -> Array:
        return solve_triangular(factor, right, lower=True, trans=int(transposed))

    solve = custom_vmap(plain)

    @solve.def_vmap
    def batch(_: int, mapped: list[bool], factor: Array, right: Array) -> tuple[Array, bool]:
        if all(mapped):
            return lax.map(lambda pair: solve(*pair), (factor, right)), True
        if mapped[0]:
            return lax.map(lambda one: solve(one, right), factor), True
        columns = jnp.moveaxis(right, 0, -1)
        solved = solve(factor, columns.reshape(len(factor), -1))
        return jnp.moveaxis(solved.reshape(columns.shape), -1, 0), True

    return partial(lax.platform_dependent, cpu=solve, default=plain)


@sequential_vmap
def principal_directions(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@sequential_vmap
def singular_directions(matrix: Array) -> tuple[Array, Array, Array]:
    """The thin singular value decomposition: the matrix is `left * values @ right`."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return left, values, right


def whitener(factor: Array) -> Array:
    """The matrix that turns whitened coefficients into plain ones, for a lower Cholesky factor."""
    return unwhiten(factor, jnp.eye(len(factor), dtype=factor.dtype))


def solve_normal(
    design: Array, ridge: ArrayLike, right: Array, even: Array | bool
) -> tuple[Array, Array]:
    """Solve `penalised(design.T @ design, ridge) @ v = right`, and say if rounding has spared v.

    `even` says that the penalty is one number times I, and the design's columns of about one size.
    A CPU then shares most of the work among such penalties.
    """
    matrix = dot(design.T, design)
    root = jnp.sqrt(jnp.diag(matrix) + (jnp.diag(ridge) if np.ndim(ridge) == 2 else ridge))
    probe = jnp.asarray(np.random.default_rng(0).choice([-1, 1], len(right)), matrix.dtype)

    def solve(factorise: Callable[[Array, ArrayLike], Callable]) -> tuple[Array, Array]:
        inverse = factorise(matrix, ridge)
        first, probed = inverse(jnp.column_stack([right, root * probe])).T
        step = inverse(
            (right - dot(dot(design, first), design) - times_penalty(ridge, first))[:, None]
        )[:, 0]
        # The probe estimates the condition number; the step of refinement measures the error.
        growth = jnp.sqrt(jnp.mean((root * probed) ** 2)) * jnp.finfo(matrix.dtype).eps
        error, size = (jnp.abs(dot(design, v)).max() for v in (step, first))
        return first + step, (growth < 4e-3) & (error <= 1e-2 * size)

    plain = partial(solve, _by_cholesky)
    shared = partial(solve, _by_tridiagonal)
    if len(right) < 16 or even is False:
        return plain()
    return lax.platform_dependent(cpu=lambda: lax.cond(even, shared, plain), default=plain)


def _by_cholesky(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    factor = cholesky(penalised(matrix, ridge))
    return lambda right: unwhiten(factor, whiten(factor, right))


def _by_tridiagonal(matrix: Array, ridge: ArrayLike) -> Callable[[Array], Array]:
    """The reduction does not involve the ridge, so `vmap` shares it among all ridges."""
    basis, diagonal, side = _tridiagonal(matrix)
    bands = jnp.pad(side, (1, 0)), diagonal + jnp.max(ridge), jnp.pad(side, (0, 1))
    return lambda right: dot(basis, lax.linalg.tridiagonal_solve(*bands, dot(basis.T, right)))


@sequential_vmap
def _tridiagonal(matrix: Array) -> tuple[Array, Array, Array]:
    """An orthogonal basis in which the matrix is tridiagonal, and its two bands there."""
    packed, diagonal, side, taus = lax.linalg.tridiagonal(matrix)
    rest = lax.linalg.householder_product(packed[1:, :-1], taus)
    return jnp.pad(rest, ((1, 0), (1, 0))).at[0, 0].set(1), diagonal, side
