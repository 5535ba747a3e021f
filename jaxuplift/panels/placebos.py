"""The error of an estimate on a panel, with regions as the independent units.

An estimate's error is a sum of one part for each region. Errors clustered by region square those
parts, which fails when few regions are tested. So the control regions' parts serve as placebos:
they give a model of the variance, which is carried over to the tested regions (Conley and Taber,
2011; Ferman and Pinto, 2019).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuplift.arrays.linalg import effective_size, mean, normalised, ratio
from jaxuplift.panels.grid import FEWEST_CONTROLS, FEWEST_EARLIER
from jaxuplift.panels.kriging import Kriging, fit_kriging
from jaxuplift.panels.shocks import size_scores

# Of a slope of the log variance, on log σ_r and on size. With few controls, the slopes stay near 0.
_PRIOR_SPREAD = 0.5
_SCORING_STEPS, _LONGEST_STEP = 25, 1.0
_FEWEST_SCATTERED = 3  # degrees of freedom among the tested regions: fewer only add noise


class RegionParts(NamedTuple):
    """All but the first have an entry for each region."""

    contrast: np.ndarray  # (regions, periods): an estimate's weights on the cells
    value: np.ndarray  # the region's part in its error, as the residuals show it
    dose: np.ndarray  # what a common effect would add to that, in a tested region
    row_variance: np.ndarray | float = 0.0  # what the rows within the cells add to its variance
    tested_variance: np.ndarray | float = 0.0  # and what no control region can show


class RegionErrors(NamedTuple):
    sizes: np.ndarray  # the standard deviation of each region's part
    placebos: np.ndarray  # the control regions' parts as standard scores, and 0 for the others
    freedom: float

    def std_error(self) -> float:
        return float(np.linalg.norm(self.sizes))


def region_errors(kriging: Kriging, parts: RegionParts, *, is_total: bool = False) -> RegionErrors:
    """A total lacks the `tested_variance`, although the tested regions' parts scatter by it."""
    expected = kriging.variances(parts.contrast) + parts.row_variance
    tested_variance = ~kriging.is_control * parts.tested_variance
    is_placebo = kriging.is_control & (expected > 0)
    scores = is_placebo * ratio(kriging.inflation * parts.value, np.sqrt(expected))
    if not scores.any():
        return RegionErrors(np.sqrt((not is_total) * tested_variance), scores, np.inf)
    factor, freedom = _variance_model(kriging, scores, is_placebo, expected)
    variances = factor * expected + (not is_total) * tested_variance

    own, excess, own_freedom = _own_scatter(kriging, parts, factor * expected + tested_variance)
    if excess > 1:
        variances = np.where(own, excess, 1) * variances
        share = normalised(variances) @ own
        freedom = 1 / (share**2 / own_freedom + (1 - share) ** 2 / freedom)
    return RegionErrors(np.sqrt(variances), scores / np.sqrt(factor), freedom)


def _variance_model(
    kriging: Kriging, scores: np.ndarray, is_placebo: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each region's real variance over the expected one, and the degrees of freedom of their sum.

    It is Harvey's (1976) multiplicative heteroskedasticity, by Fisher scoring. The degrees of
    freedom are Satterthwaite's, and fall with heavy tails and with extrapolation.
    """
    traits = np.column_stack([np.log(kriging.scale), size_scores(kriging.level)])
    design = np.column_stack([np.ones(len(traits)), traits - mean(traits, 1.0 * is_placebo)])
    x, square = design[is_placebo], scores[is_placebo] ** 2
    prior = np.diag([0, 1, 1]) / _PRIOR_SPREAD**2
    solver, slopes = np.linalg.inv(x.T @ x / 2 + prior), np.array([np.log(square.mean()), 0, 0])
    for _ in range(_SCORING_STEPS):
        step = solver @ (x.T @ (square / np.exp(x @ slopes) - 1) / 2 - prior @ slopes)
        slopes += step / max(np.abs(design @ step).max() / _LONGEST_STEP, 1)
    factor = np.exp(design @ slopes)
    gradient = normalised(factor * expected) @ design
    tails = max(np.var(square / factor[is_placebo]) / 2, 1)
    return factor, min(2 / (tails * gradient @ solver @ gradient), max(len(square) - 2, 1))


def _own_scatter(
    kriging: Kriging, parts: RegionParts, variances: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """The tested regions, their scatter over what the model expects, and its degrees of freedom.

    Real effects are no error. So it is the scatter about an effect per unit that may differ by
    launch date, and grow with a region's level.
    """
    if kriging.is_control[kriging.hidden.any(axis=1)].all():  # no region stands apart as tested
        own = variances > 0
        scatter, expected, freedom = (
            (kriging.inflation * parts.value) ** 2,
            variances,
            own.sum() - 2,
        )
    else:
        own, launch = (parts.dose != 0) & ~kriging.is_control, kriging.hidden.argmax(axis=1)
        z, dose = (own * ratio(v, np.sqrt(variances)) for v in (parts.value, parts.dose))

        def on_dose(values: np.ndarray) -> np.ndarray:
            return dose * ratio(*(np.bincount(launch, dose * v)[launch] for v in (values, dose)))

        by_level = dose * kriging.effects.covariates[:, 1]
        by_level = by_level - on_dose(by_level)
        by_level = ratio(by_level, float(np.linalg.norm(by_level)))
        leverage = ratio(dose**2, np.bincount(launch, dose**2)[launch]) + by_level**2
        scatter = variances * (z - on_dose(z) - by_level * (by_level @ z)) ** 2
        expected = own * variances * np.maximum(1 - leverage, 0)
        freedom = own.sum() - len(np.unique(launch[own])) - 1
    if freedom < _FEWEST_SCATTERED:
        return own, 0.0, np.inf
    return own, ratio(scatter.sum(), expected.sum()), min(freedom, float(effective_size(expected)))


def covariance_of(errors: list[RegionErrors]) -> np.ndarray:
    """Within a region, two estimates' parts are as correlated as their placebos are."""
    sizes = np.stack([error.sizes for error in errors])
    placebos = np.stack([ratio(e.placebos, float(np.linalg.norm(e.placebos))) for e in errors])
    correlation = placebos @ placebos.T
    np.fill_diagonal(correlation, 1)
    return correlation * (sizes @ sizes.T)


def placebo_test(
    values: np.ndarray, outcome: np.ndarray, size: np.ndarray, tested: np.ndarray
) -> float:
    """The p-value of a test that is pretended to begin halfway to each region's real launch.

    It is NaN if there are too few earlier periods for that, as in a switchback test.
    """
    earlier = (size > 0) & ~np.maximum.accumulate(tested, axis=1)
    count, is_tested = earlier.sum(axis=1, keepdims=True), tested.any(axis=1, keepdims=True)
    later_half = is_tested & earlier & (np.cumsum(earlier, axis=1) > (count + 1) // 2)
    controls = earlier & ~later_half
    compared = controls.sum(axis=0) >= FEWEST_CONTROLS
    if np.any(count[is_tested] < FEWEST_EARLIER) or not (later_half & compared).any():
        return np.nan
    last = np.flatnonzero(compared & later_half.any(axis=0))[-1]
    kept = slice(None), compared & (np.arange(len(compared)) <= last)
    values, size, pretended = values[kept], (size * earlier)[kept], later_half[kept]
    kriging = fit_kriging(values, outcome[kept], size, pretended)
    contrast = kriging.contrast(size * pretended)
    parts = np.sum(contrast * kriging.effects.residuals(values), axis=1)
    errors = region_errors(kriging, RegionParts(contrast, parts, np.sum(size * pretended, axis=1)))
    statistic = ratio(abs(parts.sum()), errors.std_error())
    return float(2 * special.stdtr(errors.freedom, -statistic))
