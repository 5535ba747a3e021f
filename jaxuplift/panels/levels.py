"""Each region's level before any test, on a scale that all regions share.

In a growing market, a mean over later periods is higher for that reason alone. So where regions
have different periods, the level is the one factor of y_rs = γ_s + level_r·δ_s, and the two are
fitted by turns. Where all have the same periods, it is their mean.
"""

import numpy as np

from jaxuplift.arrays.linalg import ratio
from jaxuplift.panels.grid import FEWEST_EARLIER
from jaxuplift.panels.shocks import changes_scale
from jaxuplift.panels.two_way import two_way

_MOST_TURNS, _SETTLED = 200, 1e-7  # the second is a part of the levels' spread
# A mean δ_s is about 1. One near 0 means that those periods do not tell the levels apart.
_LEAST_SLOPE = 0.1


def before_any_test(untested: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """The cells that describe a region. Where possible, their periods are the same for all."""
    shared = untested & ~tested.any(axis=0)
    return np.where(shared.sum(axis=1, keepdims=True) >= FEWEST_EARLIER - 1, shared, untested)


def levels(outcome: np.ndarray, size: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """All are regions by periods."""
    untested = (size > 0) & ~tested
    earlier = before_any_test(untested, tested)
    share = ratio(size * earlier, np.sum(size * earlier, axis=1, keepdims=True))
    level = np.sum(share * outcome, axis=1)
    has_level = earlier.any(axis=1)
    if np.allclose(share[has_level], share[has_level.argmax()]):
        return level

    weight = untested / changes_scale(outcome, earlier, level)[:, None] ** 2
    for _ in range(_MOST_TURNS):
        lines = two_way(weight, level)
        standard = lines.covariates[:, 1]
        if not standard.any():
            break
        spread = np.ptp(level[has_level]) / np.ptp(standard[has_level])
        at_centre, slope = (share @ lines.slopes((weight * outcome).T @ lines.covariates)).T
        misfit = np.sum(share * outcome, axis=1) - at_centre - standard * slope
        step = misfit / np.maximum(slope / spread, _LEAST_SLOPE)
        level = level + step
        if np.abs(step).max() < _SETTLED * spread:
            break
    return level
