"""Where the past shows that the tested regions were not drawn by lot, and what may follow from it.

Each finding is a pattern over the cells, of which some multiple may be in the outcome. The data do
not tell which, so an interval spans them all (Rambachan and Roth, 2023).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuplift.designs.panel.grid import FEWEST_CONTROLS, FEWEST_EARLIER, Grid
from jaxuplift.designs.panel.kriging import Kriging, fit_kriging
from jaxuplift.designs.panel.placebos import RegionParts, region_errors
from jaxuplift.designs.panel.shocks import size_scores
from jaxuplift.numerics.linalg import mean, normalised, ratio

# A finding counts in full from the second of these normal scores on, and fades in from the first,
# so that no interval jumps. Regions that were drawn by lot reach them in 10% and 5% of tests.
_FADES_IN = 1.645, 1.96


class Bias(NamedTuple):
    pattern: np.ndarray  # (regions, periods)
    least: float  # of its multiples that may be in the outcome
    most: float
    std_error: float = 0.0  # of the farther one
    is_drift: bool = False

    def of(self, contrast: np.ndarray) -> list[float]:
        """The least and the most that it adds to an estimate, and the farther one's error."""
        unit = float(np.sum(contrast * self.pattern))
        return [*sorted((unit * self.least, unit * self.most)), abs(unit) * self.std_error]


def _credence(score: float) -> float:
    return float(np.interp(abs(score), _FADES_IN, (0, 1)))


def _drift(kriging: Kriging, tested: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """The tested regions move apart by their own scale in each period."""
    return np.outer(tested.any(axis=1) * kriging.scale, periods)


class Placebo(NamedTuple):
    """The estimate for a test that is pretended to begin halfway to each region's real launch."""

    p_value: float  # NaN if there are too few earlier periods, as in a switchback test
    drift: float = 0.0  # the multiple of `_drift` that would explain it
    std_error: float = 0.0

    def carried_forward(self, kriging: Kriging, tested: np.ndarray) -> list[Bias]:
        score = -special.ndtri(self.p_value / 2)
        if np.isnan(score) or not (share := _credence(score)):
            return []
        least, most = sorted((0, share * self.drift))
        # A drift that is barely significant is overestimated already, so its error comes in later.
        std_error = _credence(score - 1) * self.std_error
        pattern = _drift(kriging, tested, np.arange(tested.shape[1]))
        return [Bias(pattern, least, most, std_error, is_drift=True)]


def placebo_test(values: np.ndarray, outcome: np.ndarray, grid: Grid) -> Placebo:
    size = grid.size
    tested = grid.tested
    earlier = (size > 0) & ~np.maximum.accumulate(tested, axis=1)
    count = earlier.sum(axis=1, keepdims=True)
    is_tested = tested.any(axis=1, keepdims=True)
    later_half = is_tested & earlier & (np.cumsum(earlier, axis=1) > (count + 1) // 2)
    controls = earlier & ~later_half
    compared = controls.sum(axis=0) >= FEWEST_CONTROLS
    if np.any(count[is_tested] < FEWEST_EARLIER) or not (later_half & compared).any():
        return Placebo(np.nan)
    last = np.flatnonzero(compared & later_half.any(axis=0))[-1]
    periods = np.flatnonzero(compared[: last + 1])
    values, outcome, size, pretended = (
        cells[:, periods] for cells in (values, outcome, size * earlier, later_half)
    )
    kriging = fit_kriging(values, outcome, size, pretended, grid.strata, is_pretended=True)
    contrast = kriging.contrast(size * pretended)
    residuals = kriging.effects.residuals(values)
    parts = kriging.parts(contrast, residuals)
    errors = region_errors(kriging, RegionParts(contrast, parts, np.sum(size * pretended, axis=1)))
    chosen = selection(kriging, outcome, pretended).chosen
    estimate = float(np.sum(contrast * (residuals - chosen)))
    std_error = errors.std_error()
    per_drift = float(np.sum(contrast * _drift(kriging, pretended, periods)))
    return Placebo(
        float(2 * special.stdtr(errors.freedom, -ratio(abs(estimate), std_error))),
        float(ratio(estimate, per_drift)),
        float(ratio(std_error, abs(per_drift))),
    )


class Selection(NamedTuple):
    chosen: np.ndarray  # (regions, periods): what to take out of the outcome
    flattening: np.ndarray  # (periods,): what that takes out of the slope on the level
    biases: list[Bias]


def selection(
    kriging: Kriging, outcome: np.ndarray, tested: np.ndarray, budgets: Sequence[np.ndarray] = ()
) -> Selection:
    """What follows if the tested regions are larger or smaller than by chance.

    A level is measured with noise, so the controls' slope on it is too flat, and expects extreme
    regions to fall back. They do if they were chosen by those very sales, and not if by their real
    size (Lord, 1967). The pattern is the difference: Ω's covariance of each shock with the level's
    noise, over the levels' variance, times the gap in levels. The estimate is free of it, unless
    the tested regions are exactly those with the most or the least recent sales. A gap that comes
    with one in the regions' running `budgets` is always taken to be real.
    """
    is_tested = tested.sum(axis=1) > 0
    is_control = kriging.is_control & ~is_tested
    earlier = ~np.maximum.accumulate(tested.any(axis=0))
    none = Selection(np.zeros(tested.shape), np.zeros(len(earlier)), [])
    if not (is_tested.any() and is_control.sum() >= FEWEST_CONTROLS and earlier.any()):
        return none

    def credence_of_a_gap(values: np.ndarray) -> float:
        scores = size_scores(values)
        by_chance = scores.std() * np.sqrt(1 / is_tested.sum() + 1 / is_control.sum())
        return _credence(ratio(scores[is_tested].mean() - scores[is_control].mean(), by_chance))

    by_budget = max(map(credence_of_a_gap, budgets), default=0)
    share = max(credence_of_a_gap(kriging.level), by_budget)
    if not share:
        return none
    precision = is_control / kriging.scale**2
    apart = kriging.level - mean(kriging.level, precision)
    # A shock that lasts for over half of the past cannot be told from the region's own effect.
    with_level = kriging.smooth.passing(earlier.sum() / 2) @ normalised(1.0 * earlier)
    slopes = ratio(with_level, (precision @ apart**2) / (is_control.sum() - 1))
    slopes *= share / max(slopes[earlier].mean(), 1)  # the level cannot be more than all noise
    pattern = -apart[is_tested].mean() * np.outer(is_tested, slopes)
    if not by_budget and _are_ranked_by_sales(outcome[:, earlier], is_tested, is_control):
        return none._replace(biases=[Bias(pattern, 0, 1)])
    return Selection(pattern, slopes, [Bias(pattern, -1, 0)])


def _are_ranked_by_sales(past: np.ndarray, is_tested: np.ndarray, is_control: np.ndarray) -> bool:
    """Whether the sum over some number of the latest periods parts the two groups."""
    sums = np.cumsum(past[:, ::-1], axis=1)
    ours = sums[is_tested]
    theirs = sums[is_control]
    are_highest = ours.min(axis=0) > theirs.max(axis=0)
    are_lowest = ours.max(axis=0) < theirs.min(axis=0)
    return bool(np.any(are_highest | are_lowest))
