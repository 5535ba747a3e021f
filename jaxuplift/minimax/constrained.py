"""The minimax problem with f kept in a range at every training row (Appendix H).

With the critic eliminated and the coefficients whitened, it is the projection of the unconstrained
solution on a polyhedron. An augmented Lagrangian with Newton steps solves that in passes over the
rows, holding one multiplier per row and never the rows' features.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data.status import Status, status_unless
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.moments import Moments
from jaxuplift.minimax.saddle import Saddle, posed
from jaxuplift.numerics.blocks import map_rows, sum_groups
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import add_ridge, dot, gram, penalised
from jaxuplift.numerics.solvers import cholesky, unwhiten, whiten, whitener

_MOST_STEPS = 400
_ROUNDINGS = 500  # the tolerance on f, in roundings of its size: what a pass over the rows reaches
_BISECTIONS = 20  # of a step's length: about float32's digits
_SETTLED = 0.3  # of the constraints' violation: f moves less before the multipliers are updated
# The penalty starts at a hundred times the objective's own curvature and grows, until a Newton
# matrix would have too few digits left.
_FIRST_PENALTY = 100
_GROWTH = 4
_LAST_PENALTY = 1e-3


class _Iterate(NamedTuple):
    point: Array  # whitened coefficients
    fitted: Array  # f at each row
    multipliers: Array
    penalty: Array
    converged: Array
    steps: Array


@compiled("adjust")
def solve_within(
    moments: Moments,
    basis: Basis,
    x: Array,
    ridge_f: ArrayLike | None,
    ridge_g: ArrayLike | None,
    adjust: bool,
    lower: Array,
    upper: Array,
) -> Saddle:
    problem, on_f, _, _ = posed(moments, ridge_f, ridge_g, adjust)
    size = problem.design.shape[1]
    eps = jnp.finfo(x.dtype).eps
    factor = cholesky(penalised(dot(problem.design.T, problem.design), on_f))
    free = whiten(factor, dot(problem.target, problem.design))
    to_plain = whitener(factor)

    def features(rows: Array) -> Array:
        return dot(basis(rows), to_plain)

    def values(point: Array) -> Array:
        alpha = dot(to_plain, point)
        return map_rows(lambda rows: dot(basis(rows), alpha), x, size)

    def excess(shifted: Array) -> Array:
        return shifted - jnp.clip(shifted, lower, upper)

    def newton_sums(rows: Array, weights: Array) -> tuple[Array, Array]:
        q = features(rows)
        return gram(q, weights[0], q), dot(weights[1], q)

    start = values(free)
    reach = map_rows(lambda rows: jnp.sum(features(rows) ** 2, axis=1), x, size).mean()
    scale = jnp.abs(jnp.clip(start, lower, upper)).max() + 1e-2 * jnp.abs(start).max()
    tolerance = jnp.maximum(_ROUNDINGS * eps, 1e-7) * scale

    def step(state: _Iterate) -> _Iterate:
        point, fitted, multipliers, penalty = state[:4]
        shifted = fitted + multipliers / penalty
        over = excess(shifted)
        weights = penalty * jnp.stack([(over != 0).astype(x.dtype), over])
        (curvature,), (force,) = sum_groups(
            newton_sums, x, weights, jnp.zeros(len(x), int), 1, size
        )
        newton = cholesky(add_ridge(curvature, 1 + 10 * eps * jnp.diag(curvature)))
        direction = -unwhiten(newton, whiten(newton, point - free + force))
        change = values(direction)

        def halve(i: Array, length: Array) -> Array:
            """Along a line the Lagrangian is convex, so bisect on the sign of its slope."""
            slope = dot(point - free + length * direction, direction)
            slope += penalty * dot(excess(shifted + length * change), change)
            return length - jnp.sign(slope) * 0.5 ** (i + 1)

        length = lax.fori_loop(0, _BISECTIONS, halve, jnp.ones(()))
        point = point + length * direction
        fitted = fitted + length * change
        updated = penalty * excess(fitted + multipliers / penalty)
        error = jnp.abs(updated - multipliers).max() / penalty
        moved = jnp.abs(change).max()
        settled = moved <= jnp.maximum(tolerance, _SETTLED * error)
        grown = jnp.minimum(_GROWTH * penalty, _LAST_PENALTY / (eps**0.75 * reach))
        multipliers = jnp.where(settled, updated, multipliers)
        penalty = jnp.where(settled, grown, penalty)
        converged = (error <= tolerance) & (moved <= tolerance)
        return _Iterate(point, fitted, multipliers, penalty, converged, state.steps + 1)

    def going(state: _Iterate) -> Array:
        return ~state.converged & (state.steps < _MOST_STEPS) & jnp.isfinite(state.point).all()

    penalty = _FIRST_PENALTY / (len(x) * reach)
    first = _Iterate(free, start, 0 * start, penalty, ~jnp.any(excess(start)), jnp.int32(0))
    last = lax.while_loop(going, step, first)
    return problem.saddle(
        dot(to_plain, last.point), status_unless(last.converged, Status.NOT_CONVERGED)
    )
