"""A monotone map that puts every column on one scale, whatever its unit, offset or tails."""

import jax.numpy as jnp
import numpy as np

from jaxuplift.data.sampling import sample_rows
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.values import Values, each, interpolated, is_needed, normal_quantile, xp

SAMPLE = 2048  # rows: enough to place the outer knots
LIMIT = 4.0  # standard deviations, so that no row has much more leverage than the others
# Knots crowd into the tails, where a skewed column bends most.
_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2
_KURTOSIS = (4.0, 7.0)  # between these, a column moves from standard scores to normal scores
_OUTERMOST = 1e-3  # the normal score of a column's end is that of this tail probability
_BEYOND = 1.5  # times the last segment: in a normal column, about where the sample's last row lies
_NARROWEST = 8  # columns: fewer would save little arithmetic, and compile more programs


def round_width(columns: int) -> int:
    """8, 16, 24, 32, 48, 64, 96 and so on, so that similar tables share compiled code."""
    step = max(_NARROWEST, 2 ** max(columns.bit_length() - 2, 0))
    return max(-(-columns // step), 1) * step


def with_width(array: Values, width: int) -> Values:
    missing = width - array.shape[-1]
    return xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def fit_scaler(x: Values, weight: Values, group_size: int = 1) -> Scaler:
    """Standardise each column, moving to normal scores as its tails grow heavy.

    Each knot is the mean of at least `group_size` neighbouring rows, so it need be nobody's value.
    Weights are then ignored, since by them one row could fill a group.
    """
    weight = weight if group_size == 1 else 1.0 * (weight > 0)
    ordered = xp.sort(xp.asarray(x[sample_rows(weight, SAMPLE)], float), axis=0)
    knots = _knots(ordered, weight, group_size)
    # Measured from the median in units of the range, a time stamp cannot overflow its powers.
    middle = knots[None, len(knots) // 2]
    span = knots[-1:] - knots[:1]
    plain, kurtosis = _standardised(ratio(knots - middle, span), knots, ordered)
    rank = each(lambda knot: xp.mean(1 + xp.sign(knot[None] - ordered), axis=0) / 2, knots)
    normal, _ = _standardised(
        normal_quantile(xp.clip(rank, _OUTERMOST, 1 - _OUTERMOST)), knots, ordered
    )
    heavy = xp.clip((kurtosis - _KURTOSIS[0]) / (_KURTOSIS[1] - _KURTOSIS[0]), 0, 1)[None]
    values = xp.clip((1 - heavy) * plain + heavy * normal, -LIMIT, LIMIT)
    parts = _with_unseen_flags(knots, values, x, weight)
    if group_size > 1:
        parts = _extended(*parts)
    width = round_width(x.shape[1])
    dtype = jnp.result_type(float)
    return Scaler(*(with_width(part, width).astype(dtype) for part in parts))


def _with_unseen_flags(
    knots: Values, values: Values, x: Values, weight: Values
) -> tuple[Values, Values]:
    """A level that is too rare for the sample must still be adjusted for."""
    unseen = (knots[0] == 0) & (knots[-1] == 0)
    if not is_needed(unseen):
        return knots, values
    counted = x * (weight > 0)[:, None]
    unseen = unseen & xp.all((counted == 0) | (counted == 1), axis=0) & xp.any(counted == 1, axis=0)
    steps = np.linspace(0, 1, len(knots))[:, None]
    return xp.where(unseen[None], steps, knots), xp.where(unseen[None], LIMIT * steps, values)


def _extended(knots: Values, values: Values) -> tuple[Values, Values]:
    """The outer two knots are the mean of one group. One moves out, to tell its rows apart."""
    order = np.arange(len(knots))
    is_end = np.isin(order, order[[0, -1]])[:, None]
    inner, next_in = (np.clip(order, step, len(knots) - 1 - step) for step in (1, 2))
    knots, values = (
        xp.where(is_end, part[inner] + _BEYOND * (part[inner] - part[next_in]), part)
        for part in (knots, values)
    )
    return knots, xp.clip(values, -LIMIT, LIMIT)


def linear_scaler(x: Values, weight: Values, linear: Values, group_size: int) -> Scaler:
    """`fit_scaler`, but the `linear` columns enter raw, and not as normal scores."""
    scaler = fit_scaler(x, weight, group_size)
    return _only_standardising(scaler, linear, x, weight) if is_needed(linear) else scaler


def _only_standardising(scaler: Scaler, chosen: Values, x: Values, weight: Values) -> Scaler:
    x = xp.where(weight[:, None] > 0, x, x[xp.argmax(weight)][None])
    low = xp.asarray(x.min(axis=0), float)
    span = xp.ptp(x, axis=0)
    place = ratio(x - low[None], span[None])
    centre = mean(place, weight)
    spread = xp.sqrt(mean((place - centre[None]) ** 2, weight))
    # The ends lie a whole number of spreads from the mean, so that they are nobody's value.
    reach = xp.ceil(ratio(xp.maximum(centre, 1 - centre), spread))
    steps = np.linspace(-1, 1, len(scaler.knots))[:, None] * reach[None]
    linear: tuple[Values, Values] = (
        low[None] + (centre[None] + steps * spread[None]) * span[None],
        steps,
    )
    width = scaler.knots.shape[1]
    return Scaler(
        *(
            xp.where(with_width(chosen, width)[None], with_width(new, width).astype(old.dtype), old)
            for new, old in zip(linear, scaler, strict=True)
        )
    )


def _knots(ordered: Values, weight: Values, group_size: int) -> Values:
    at = np.round(_LEVELS * (SAMPLE - 1)).astype(int)
    if group_size == 1:
        return ordered[at]
    # The sample repeats the rows of a short table, so there a group takes more of its places.
    window = xp.clip(
        group_size * SAMPLE / xp.maximum(xp.sum(weight > 0), 1), group_size, SAMPLE / 2
    )
    first = xp.clip(at - window / 2, 0, SAMPLE - window)[:, None]
    inside = (np.arange(SAMPLE)[None] >= first) & (np.arange(SAMPLE)[None] < first + window)
    # Measured from the knot, a group of equal values keeps that value exactly.
    groups = ordered[at], 1.0 * inside
    return each(lambda group: group[0] + mean(ordered - group[0][None], group[1]), groups)


def _standardised(values: Values, knots: Values, sample: Values) -> tuple[Values, Values]:
    """The values that give the sample a mean of 0 and a variance of 1, and its kurtosis."""
    z = interpolated(sample, knots, values)
    centre = z.mean(axis=0, keepdims=True)
    spread = z.std(axis=0, keepdims=True)
    spread = xp.where(knots[-1:] > knots[:1], spread, 0)
    square = ratio(z - centre, spread) ** 2
    return ratio(values - centre, spread), xp.mean(square**2, axis=0)
