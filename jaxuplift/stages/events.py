"""Estimates that rest on a few rows, or on so few events that no residual shows their noise."""

import numpy as np

from jaxuplift.data.rarity import usual_values
from jaxuplift.data.tables import Table
from jaxuplift.numerics.linalg import dot, normalised, or_one, ratio
from jaxuplift.numerics.values import Values, is_needed, xp

_FEW_EVENTS = 20  # with fewer, the normal approximation behind every interval fails


def size_of_a_rare_event(outcomes: Table) -> Values:
    """How far the outcome departs from its usual value, if it seldom does, and otherwise 0.

    With no event at all, it is taken to be a flag.
    """
    counted = outcomes.weight > 0
    usual = usual_values(outcomes.label[:, None], outcomes.weight)[0]
    departure = counted * (outcomes.label - usual)
    events = xp.sum(departure != 0)
    largest = xp.abs(departure).max()
    size = largest * xp.sqrt(ratio(xp.sum(ratio(departure, largest) ** 2), 1.0 * events))
    is_rare = events < xp.minimum(_FEW_EVENTS, counted.sum() / 10)
    return is_rare * xp.where(events > 0, size, or_one(xp.abs(usual)))


def unseen_variance(size: Values, weights: Values, copies: Values) -> Values:
    """That of one more event of this size on each side of a comparison (Agresti and Caffo, 2000).

    The estimate has these weights on single outcomes, and each stands for so many `copies`.
    """
    if not is_needed(size > 0):
        return xp.zeros(())
    unit = or_one(xp.abs(weights).max(initial=0))  # its fourth power may be beyond float32
    sides = xp.maximum(weights / unit, 0), xp.minimum(weights / unit, 0)
    return (size * unit) ** 2 * sum(
        ratio(xp.sum(copies * w**4), xp.sum(copies * w**2)) for w in sides
    )


def row_freedom(weights: Values, copies: Values) -> Values:
    """Satterthwaite's degrees of freedom for a sum of outcomes, which a few rows may decide."""
    # Of the variance, each spread over its row's copies.
    shares = normalised(ratio(weights, xp.abs(weights).max(initial=0)) ** 2 / copies)
    rows = ratio(1.0, dot(shares, shares / copies))
    return xp.where(rows > 0, xp.maximum(rows - 1, 1), np.inf)
