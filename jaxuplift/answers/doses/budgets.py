"""The best amounts for concave curves. It is pure JAX.

At the best budget, every region and channel has the same marginal return, within its bounds
(Lagrange). So one bisection on that return finds it. A channel's own bounds are met first, as a
range for its dose.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxuplift.answers.doses.curves import falling
from jaxuplift.answers.doses.splines import value_basis
from jaxuplift.numerics.linalg import einsum, ratio

_HALVINGS = 20  # what is then left of the range is split in proportion, so the budget is exact
_ROUNDED = 1e-5  # of an amount, which counts as spent


class Limits(NamedTuple):
    """In amounts. None is above what the largest tested dose allows."""

    least: Array  # (channels, regions)
    most: Array
    least_in_all: Array  # (channels,)
    most_in_all: Array


class Solution(NamedTuple):
    amounts: Array  # (channels, regions)
    marginal: Array  # the return on the last unit that is spent
    unspent: Array
    is_full: Array  # whether every channel is at its limit
    gain: Array
    gain_draws: Array


def _bisect(
    rising: Callable[[Array], Array], wanted: Array, low: Array, high: Array
) -> tuple[Array, Array, Array]:
    """Two close points between which a function reaches what is wanted, and how far along."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_short = rising(middle) <= wanted
        return jnp.where(is_short, middle, ends[0]), jnp.where(is_short, ends[1], middle)

    low, high = jax.lax.fori_loop(0, _HALVINGS, halve, (low, high))
    return low, high, jnp.clip(ratio(wanted - rising(low), rising(high) - rising(low)), 0, 1)


def _dose_at(knots: Array, slopes: Array, marginal: Array) -> Array:
    """Up to which the falling marginal return is above this one."""
    above = slopes[:-1] - marginal
    drop = slopes[:-1] - slopes[1:]
    part = jnp.where(drop > 0, jnp.clip(ratio(above, drop), 0, 1), above > 0)
    return jnp.sum(part * jnp.diff(knots))


def _envelope_gap(knots: Array, slopes: Array, envelope: Array, dose: Array) -> Array:
    """The doses on either side at which the curve meets its concave envelope, if it is below it."""
    is_flat = jnp.abs(envelope - jnp.interp(dose, knots, envelope)) <= _ROUNDED * envelope.max()
    sags = jnp.any(is_flat & (jnp.abs(slopes - envelope) > _ROUNDED * envelope.max()))
    start = jnp.min(jnp.where(is_flat & sags, knots, dose))
    return jnp.stack([jnp.minimum(start, dose), jnp.max(jnp.where(is_flat & sags, knots, dose))])


@jax.jit
def best_amounts(
    knots: Array,
    slopes: Array,
    draws: Array,
    sizes: Array,
    limits: Limits,
    budget: Array,
    min_return: Array,
) -> Solution:
    """`knots`, `slopes` and `draws` are those of `Response`, stacked by channel."""
    envelope = jax.vmap(falling)(slopes, knots)
    envelope = jax.lax.cummin(envelope, axis=1)  # against rounding

    def amounts_at(doses: Array) -> Array:
        return jnp.clip(doses[:, None] * sizes[None], limits.least, limits.most)

    def spend_at(doses: Array) -> Array:
        return amounts_at(doses).sum(axis=1)

    def dose_for(spend: Array) -> Array:
        low, high, part = _bisect(spend_at, spend, 0 * knots[:, 0], knots[:, -1])
        return low + part * (high - low)

    lowest, highest = dose_for(limits.least_in_all), dose_for(limits.most_in_all)

    def doses_at(lowering: Array) -> Array:
        """As the marginal return is lowered from the highest to the least that is asked for."""
        marginal = min_return + (1 - lowering) ** 2 * (top - min_return)
        doses = jax.vmap(_dose_at, (0, 0, None))(knots, envelope, marginal)
        return jnp.clip(doses, lowest, highest)

    top = jnp.maximum(envelope.max(), min_return) * (1 + _ROUNDED)
    ends = jnp.zeros_like(top), jnp.ones_like(top)
    low, high, part = _bisect(lambda v: spend_at(doses_at(v)).sum(), budget, *ends)
    spend = (1 - part) * spend_at(doses_at(low)) + part * spend_at(doses_at(high))
    spend = jnp.where(budget >= spend_at(doses_at(high)).sum(), spend_at(doses_at(high)), spend)
    doses = dose_for(spend)

    # Where a curve bends up, it is better to give some regions much than all of them little.
    gaps = jax.vmap(_envelope_gap)(knots, slopes, envelope, doses)
    start, end = amounts_at(gaps[:, 0]), amounts_at(gaps[:, 1])
    to_fill = spend_at(doses) - start.sum(axis=1)
    before = jnp.cumsum(end - start, axis=1) - (end - start)
    amounts = start + jnp.clip(to_fill[:, None] - before, 0, end - start)

    rates = einsum("r,crk->ck", sizes, jax.vmap(value_basis)(knots, amounts / sizes[None]))
    unspent = jnp.where(jnp.isfinite(budget), budget - amounts.sum(), 0)
    most = spend_at(highest).sum()
    return Solution(
        amounts,
        marginal=min_return + (1 - high) ** 2 * (top - min_return),
        unspent=jnp.where(unspent > _ROUNDED * budget, unspent, 0),
        is_full=amounts.sum() >= (1 - 10 * _ROUNDED) * most,
        gain=jnp.sum(rates * slopes),
        gain_draws=einsum("ck,cdk->d", rates, draws),
    )
