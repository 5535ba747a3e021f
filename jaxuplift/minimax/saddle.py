"""The empirical minimax objective of linear models, and its exact saddle point."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.status import Status, raise_on_failure, status_unless
from jaxuplift.data.tables import TABLES
from jaxuplift.minimax.moments import Moments
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import add_ridge, dot, ratio
from jaxuplift.numerics.solvers import cholesky, solve_normal, unwhiten, whiten
from jaxuplift.numerics.tracing import is_traced

_EVEN = 1e3  # features further apart in size lose digits in the solve that a grid shares
_PIVOT = 16  # roundings of its diagonal entry, below which a pivot is noise


class Saddle(NamedTuple):
    """The coefficients of f and of the critic g, and a `Status`."""

    alpha: Array
    beta: Array
    status: ArrayLike = 0


class Whitened(NamedTuple):
    """With C + λ_g·I = LLᵀ, the best critic leaves `‖design @ α - target‖²`."""

    factor: Array  # L
    design: Array  # L⁻¹Aᵀ, one critic below another
    target: Array  # 2·L⁻¹b
    sound: Array

    def saddle(self, alpha: Array, status: Array) -> Saddle:
        misfit = (dot(self.design, alpha) - self.target).reshape(-1, len(self.factor))
        beta = unwhiten(self.factor, misfit.T).T
        beta = beta[0] if len(beta) == 1 else beta
        sound = self.sound & jnp.all(jnp.isfinite(beta)) & (status != Status.SINGULAR)
        return Saddle(alpha, beta, jnp.where(sound, status, jnp.int32(Status.SINGULAR)))


def eliminate_critic(moments: Moments, ridge_g: ArrayLike) -> Whitened:
    matrix = add_ridge(moments.C, ridge_g)
    factor = cholesky(matrix)
    pivots = jnp.diag(factor) ** 2 > _PIVOT * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)
    rows = jnp.concatenate([moments.A, 2 * moments.b[..., None, :]], axis=-2)
    solved = whiten(factor, rows.reshape(-1, len(matrix)).T)
    solved = solved.reshape(len(matrix), -1, rows.shape[-2]).swapaxes(0, 1)
    solved = solved.reshape(-1, rows.shape[-2])
    return Whitened(
        factor, solved[:, :-1], solved[:, -1], jnp.all(pivots) & jnp.greater_equal(ridge_g, 0)
    )


def objective(saddle: Saddle, moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike) -> Array:
    """Ĵ(α, β) = 2·αᵀAβ - 4·bᵀβ - βᵀCβ + λ_f·αᵀα - λ_g·βᵀβ, summed over any critics.

    It is a saddle function and no measure of error: to learn a basis, use `held_out_loss`.

    Args:
        saddle: the coefficients α and β, as `solve` returns them.
        moments: the result of `moments`.
        ridge_f: the penalty λ_f on the uplift's coefficients.
        ridge_g: the penalty λ_g on the critic's.

    Returns:
        A scalar array.

    >>> m = ju.moments(data, ju.LinearBasis())
    >>> gradient = jax.grad(ju.objective, allow_int=True)(ju.solve(m, 0.1, 0.1), m, 0.1, 0.1)
    >>> bool(abs(gradient.alpha).max() < 1e-4)
    True
    """
    alpha, beta = saddle[:2]
    game = jnp.sum((2 * _times(alpha, moments.A) - 4 * moments.b - _times(beta, moments.C)) * beta)
    return game + ridge_f * jnp.sum(alpha**2) - ridge_g * jnp.sum(beta**2)


def _times(left: Array, right: Array) -> Array:
    """`left @ right`. Newer XLA hands even one vector's product to its threads, at a loss."""
    return (
        jnp.sum(left[:, None] * right, 0) if (left.ndim, right.ndim) == (1, 2) else dot(left, right)
    )


def solve(moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike) -> Saddle:
    """The saddle point of `objective`. With C̃ = C + λ_g·I,

        α = 2·(A C̃⁻¹ Aᵀ + λ_f·I)⁻¹ A C̃⁻¹ b,    β = C̃⁻¹ (Aᵀα - 2b).

    For a grid, nest one `vmap` per penalty: a CPU then factorises once for each `ridge_g`.
    A solution that this precision cannot give raises, or under `jit` sets `.status`.

    Args:
        moments: the result of `moments`, with both tables.
        ridge_f: the penalty λ_f on the uplift's coefficients.
        ridge_g: the penalty λ_g on the critic's.

    Returns:
        A `Saddle`, with the coefficients α and β and a status.

    >>> m = ju.moments(data, ju.gaussian_basis(key, data, 20))
    >>> grid = jnp.logspace(-4, -1, 8)
    >>> jax.vmap(jax.vmap(ju.solve, (None, 0, None)), (None, None, 0))(m, grid, grid).alpha.shape
    (8, 8, 20)
    """
    check_solvable(moments, ridge_f, ridge_g)
    saddle = solve_unchecked(moments, ridge_f, ridge_g)
    raise_on_failure(saddle.status)
    return saddle


def check_solvable(moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike) -> None:
    for name, ridge in (("ridge_f", ridge_f), ("ridge_g", ridge_g)):
        if np.ndim(ridge):
            raise ValueError(f"{name} must be one number. For several, use jax.vmap or sweep.")
        checks.within(ridge, 0, np.inf, name, closed=True)
    for table in TABLES:
        if moments.of(table).weight.ndim > 1:
            raise ValueError("These moments are a stack. Use select for a summary, or jax.vmap.")
    if is_traced(moments.sums):
        return
    present = {name: np.asarray(sums.weight) > 0 for name, sums in moments.sums.items()}
    # Among many populations, one that has no outcome rows takes no part.
    needed = present["outcomes"]
    needed = needed if moments.groups > 2 and needed.sum() > 1 else np.ones_like(needed)
    for name, is_present in present.items():
        empty = needed & ~is_present
        if empty.any():
            label = moments.encoding.populations[empty.argmax()]
            raise ValueError(f"The sample of population {label!r} in {name} is empty.")


def solve_unchecked(moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike) -> Saddle:
    return solve_with_shrinkage(moments, ridge_f, ridge_g)[0]


def solve_with_shrinkage(
    moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike
) -> tuple[Saddle, Array]:
    """Also the part of the fitted signal that the penalty on f has taken."""
    # Only a traced ridge_f can be a grid, and the path for grids takes longer to compile.
    return _solve(bare(moments), ridge_f, ridge_g, is_traced(ridge_f))


def bare(moments: Moments) -> Moments:
    """The moments without their bases and labels, so that others can share their programs."""
    encoding = Encoding((), (), treatments=tuple(range(len(moments.encoding.treatments))))
    return dataclasses.replace(moments, basis=None, critic=None, encoding=encoding)


@compiled("grid")
def _solve(
    moments: Moments, ridge_f: ArrayLike, ridge_g: ArrayLike, grid: bool
) -> tuple[Saddle, Array]:
    problem = eliminate_critic(moments, ridge_g)
    design = problem.design
    # Judged from A, which no vmap over penalties batches, the choice of path stays a branch.
    sizes = jnp.abs(moments.A).swapaxes(0, -2).reshape(design.shape[1], -1).max(axis=1)
    even = grid and sizes.max() < _EVEN * sizes.min()

    def apply(alpha: Array) -> Array:
        return dot(dot(design, alpha), design) + ridge_f * alpha

    def inverse(_: Callable[[Array], Array], right: Array) -> tuple[Array, Array]:
        alpha, sound = solve_normal(*lax.stop_gradient((design, ridge_f)), right, even)
        return alpha, sound.astype(alpha.dtype)

    alpha, sound = lax.custom_linear_solve(
        apply, dot(problem.target, design), inverse, symmetric=True, has_aux=True
    )
    sound = (sound > 0) & jnp.greater_equal(ridge_f, 0)
    fitted = dot(design, alpha)
    seen = dot(fitted, problem.target)
    shrinkage = ratio(seen - dot(fitted, fitted), seen)
    return problem.saddle(alpha, status_unless(sound, Status.SINGULAR)), shrinkage
