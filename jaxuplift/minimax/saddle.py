"""The empirical minimax objective of linear models, and its exact saddle point."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.status import Status, raise_on_failure, status_unless
from jaxuplift.data.tables import TABLES
from jaxuplift.minimax.adjusting import Objective, adjusted
from jaxuplift.minimax.moments import Moments, bare
from jaxuplift.minimax.penalties import PAPERS_RIDGE, critic_penalty, default_penalty, feature_sizes
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import dot, penalised, ratio, times_penalty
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


def eliminate_critic(moments: Moments | Objective, ridge_g: ArrayLike) -> Whitened:
    matrix = penalised(moments.C, ridge_g)
    factor = cholesky(matrix)
    pivots = jnp.diag(factor) ** 2 > _PIVOT * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)
    rows = jnp.concatenate([moments.A, 2 * moments.b[..., None, :]], axis=-2)
    solved = whiten(factor, rows.reshape(-1, len(matrix)).T)
    solved = solved.reshape(len(matrix), -1, rows.shape[-2]).swapaxes(0, 1)
    solved = solved.reshape(-1, rows.shape[-2])
    return Whitened(factor, solved[:, :-1], solved[:, -1], jnp.all(pivots) & _is_penalty(ridge_g))


def _is_penalty(ridge: ArrayLike) -> Array:
    return jnp.all(jnp.greater_equal(jnp.diag(ridge) if np.ndim(ridge) == 2 else ridge, 0))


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
    of_f = jnp.sum(times_penalty(ridge_f, alpha) * alpha)
    return game + of_f - jnp.sum(times_penalty(ridge_g, beta) * beta)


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
        ridge_f: the penalty λ_f on the uplift's coefficients: a number, one for each coefficient,
            or a positive semi-definite matrix, which takes the place of λ_f·I.
        ridge_g: the same for the critic's.

    Returns:
        A `Saddle`, with the coefficients α and β and a status.

    >>> m = ju.moments(data, ju.gaussian_basis(key, data, 20))
    >>> grid = jnp.logspace(-4, -1, 8)
    >>> jax.vmap(jax.vmap(ju.solve, (None, 0, None)), (None, None, 0))(m, grid, grid).alpha.shape
    (8, 8, 20)
    """
    saddle = solution(moments, *checked_penalties(moments, ridge_f, ridge_g), adjust=False).saddle
    raise_on_failure(saddle.status)
    return saddle


def checked_penalties(
    moments: Moments, ridge_f: ArrayLike | None, ridge_g: ArrayLike | None
) -> tuple[ArrayLike | None, ArrayLike | None]:
    """Refuse moments that cannot be solved, and penalties that do not suit them."""
    _check_solvable(moments)
    cross = moments.of("treatments").cross
    assert cross is not None
    coefficients = len(moments.encoding.treatments) * cross.shape[-2]
    return _checked(ridge_f, coefficients, "ridge_f"), _checked(ridge_g, cross.shape[-1], "ridge_g")


def _checked(ridge: ArrayLike | None, size: int, name: str) -> ArrayLike | None:
    if ridge is None:
        return None
    if np.shape(ridge) not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} must be one number, one for each of the {size} coefficients, or a matrix of "
            f"that size, not of shape {np.shape(ridge)}. For a grid, use jax.vmap or sweep."
        )
    if np.ndim(ridge) < 2:
        checks.within(ridge, 0, np.inf, name, closed=True)
        return jnp.asarray(ridge, float) if np.ndim(ridge) else ridge
    matrix = jnp.asarray(ridge, float)
    matrix = (matrix + matrix.T) / 2  # a quadratic form sees nothing else
    if not is_traced(matrix):
        values = np.linalg.eigvalsh(checks.numbers(np.asarray(matrix), name))
        if not values[0] >= -ROUNDING * values[-1]:
            raise ValueError(f"{name} must be positive semi-definite.")
    return matrix


def _check_solvable(moments: Moments) -> None:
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


class Posed(NamedTuple):
    """A problem with its critic eliminated, and the penalty on f."""

    whitened: Whitened
    penalty: ArrayLike
    is_ridge: Array | bool  # whether that is one number times I, which a grid can make use of
    sizes: Array  # of f's features, as A has them


def posed(
    moments: Moments, ridge_f: ArrayLike | None, ridge_g: ArrayLike | None, adjust: bool
) -> Posed:
    """The paper's problem or the adjusted one. A penalty of None is that one's default."""
    problem = adjusted(moments) if adjust else Objective(moments.A, moments.b, moments.C)
    sizes = jnp.abs(problem.A).swapaxes(0, -2).reshape(problem.A.shape[-2], -1).max(axis=1)
    if not adjust:
        of_f, of_g = (PAPERS_RIDGE if ridge is None else ridge for ridge in (ridge_f, ridge_g))
        return Posed(eliminate_critic(problem, of_g), of_f, np.ndim(of_f) == 0, sizes)
    basis, critic = feature_sizes(moments)
    whitened = eliminate_critic(problem, critic_penalty(ridge_g, critic))
    whitened = whitened._replace(
        sound=whitened.sound & (critic.are_resolved() | (moments.groups == 1))
    )
    if ridge_f is None:
        return Posed(whitened, default_penalty(moments, whitened.design, basis), False, sizes)
    if np.ndim(ridge_f):
        return Posed(whitened, ridge_f, False, sizes)
    is_penalised = jnp.tile(~basis.is_constant, len(moments.encoding.treatments))
    return Posed(whitened, ridge_f * is_penalised, is_penalised.all(), sizes)


class Solution(NamedTuple):
    saddle: Saddle
    shrinkage: Array  # the part of the fitted signal that the penalty on f has taken


def solution(
    moments: Moments, ridge_f: ArrayLike | None, ridge_g: ArrayLike | None, *, adjust: bool
) -> Solution:
    # Only a traced ridge_f can be a grid, and the path for grids takes longer to compile.
    return _solve(bare(moments), ridge_f, ridge_g, adjust, is_traced(ridge_f))


@compiled("adjust", "grid")
def _solve(
    moments: Moments, ridge_f: ArrayLike | None, ridge_g: ArrayLike | None, adjust: bool, grid: bool
) -> Solution:
    problem, penalty, is_ridge, sizes = posed(moments, ridge_f, ridge_g, adjust)
    design = problem.design
    # Judged from the moments, which no vmap over penalties batches, the choice stays a branch.
    can_share = grid and is_ridge is not False and is_ridge & (sizes.max() < _EVEN * sizes.min())

    def apply(alpha: Array) -> Array:
        return dot(dot(design, alpha), design) + times_penalty(penalty, alpha)

    def inverse(_: Callable[[Array], Array], right: Array) -> tuple[Array, Array]:
        alpha, sound = solve_normal(*lax.stop_gradient((design, penalty)), right, can_share)
        return alpha, sound.astype(alpha.dtype)

    alpha, sound = lax.custom_linear_solve(
        apply, dot(problem.target, design), inverse, symmetric=True, has_aux=True
    )
    sound = (sound > 0) & (ridge_f is None or _is_penalty(ridge_f))
    fitted = dot(design, alpha)
    seen = dot(fitted, problem.target)
    shrinkage = ratio(seen - dot(fitted, fitted), seen)
    return Solution(problem.saddle(alpha, status_unless(sound, Status.SINGULAR)), shrinkage)
