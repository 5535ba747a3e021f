"""Each region's level before any test, on a scale that all regions share.

In a growing market, a mean over later periods is higher for that reason alone. So where regions
have different periods, the level is the one factor of y_rs = γ_s + level_r·δ_s, and the two are
fitted by turns. Where all have the same periods, it is their mean.
"""

import numpy as np

from jaxuplift.designs.panel.grid import FEWEST_EARLIER
from jaxuplift.designs.panel.shocks import changes_scale
from jaxuplift.designs.panel.two_way import TwoWay, two_way
from jaxuplift.numerics.linalg import ratio

_MOST_TURNS, _SETTLED = 200, 1e-7  # the second is a part of the levels' spread
# A mean δ_s is about 1. One near 0 means that those periods do not tell the levels apart.
_LEAST_SLOPE = 0.1


def before_any_test(untested: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """The cells that describe a region. Where possible, their periods are the same for all."""
    shared = untested & ~tested.any(axis=0)
    return np.where(shared.sum(axis=1, keepdims=True) >= FEWEST_EARLIER - 1, shared, untested)


def earlier_shares(size: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Each cell's weight in its region's mean before any test."""
    weight = size * before_any_test((size > 0) & ~tested, tested)
    return ratio(weight, weight.sum(axis=1, keepdims=True))


def period_lines(lines: TwoWay, outcome: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Each period's γ_s and δ_s, as two rows, by the weights of `lines` on this level."""
    standard = lines.covariates[:, 1]
    centre, slope = lines.line_slopes(outcome).T
    per_level = ratio(np.ptp(standard), np.ptp(level))
    return np.stack([centre + slope * (standard[0] - per_level * level[0]), slope * per_level])


def levels(outcome: np.ndarray, size: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """All are regions by periods."""
    untested = (size > 0) & ~tested
    share = earlier_shares(size, tested)
    level = means = np.sum(share * outcome, axis=1)
    has_level = share.any(axis=1)
    if np.allclose(share[has_level], share[has_level.argmax()]):
        return level

    weight = untested / changes_scale(outcome, share > 0, level)[:, None] ** 2
    for _ in range(_MOST_TURNS):
        intercept, slope = period_lines(two_way(weight, level), outcome, level) @ share.T
        step = (means - intercept - level * slope) / np.maximum(slope, _LEAST_SLOPE)
        level = level + slope.any() * step
        if np.abs(step).max() <= _SETTLED * np.ptp(level[has_level]):
            break
    return level
