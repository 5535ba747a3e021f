"""The error of an estimate on a panel, with regions as the independent units.

An estimate's error is a sum of one part for each region. Errors clustered by region square those
parts, which fails when few regions are tested. So the control regions' parts serve as placebos:
they give a model of the variance, which is carried over to the tested regions (Conley and Taber,
2011; Ferman and Pinto, 2019).
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.answers.scores.contrasts import tails_of
from jaxuplift.designs.panel.grid import FEWEST_CONTROLS
from jaxuplift.designs.panel.kriging import Kriging
from jaxuplift.designs.panel.shocks import size_scores
from jaxuplift.numerics.linalg import effective_size, mean, normalised, ratio

# Of a slope of the log variance, on log σ_r and on size. With few controls, the slopes stay near 0.
# A wider one covered no better on real panels, and cost power where a tested region is an outlier.
_PRIOR_SPREAD = 0.2
_SCORING_STEPS = 25
_LONGEST_STEP = 1.0
_LEAST_SEEN = 1e-6  # of a control's variance: with less, a regression goes right through it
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
    # (findings, 3): the least and the most bias that each may give, and the farther one's error
    biases: np.ndarray = np.zeros((0, 3))

    def std_error(self) -> float:
        """Of the sampling alone."""
        return float(np.linalg.norm(self.sizes))

    def reach(self, critical: float) -> tuple[float, float]:
        """How far an interval goes below the estimate, and how far above it."""
        least, most, error = self.biases.T
        below, above = (
            bias.clip(0).sum() + critical * np.sqrt(self.std_error() ** 2 + (bias > 0) @ error**2)
            for bias in (most, -least)
        )
        return float(below), float(above)

    def tails(self) -> float:
        """Those of the placebos."""
        return tails_of(self.placebos[self.placebos != 0] ** 2)


def region_errors(kriging: Kriging, parts: RegionParts, *, is_total: bool = False) -> RegionErrors:
    """A total lacks the `tested_variance`, although the tested regions' parts scatter by it."""
    expected, seen = (subset + parts.row_variance for subset in kriging.variances(parts.contrast))
    tested_variance = ~kriging.is_control * parts.tested_variance
    is_placebo = kriging.is_control & (seen > _LEAST_SEEN * expected)
    scores = is_placebo * ratio(parts.value, np.sqrt(seen.clip(0)))
    independent = 1.0  # the placebos' degrees of freedom, over their number
    if (shared := kriging.effects.shared) is not None:
        # A stratum's only control shows nothing of how its members differ.
        fellows = shared.fellows(is_placebo)
        within_strata = np.sum(is_placebo * (1 - ratio(1.0, fellows)))
        by_stratum = _errors_by_stratum(kriging, parts, expected + tested_variance)
        if by_stratum.freedom > within_strata - FEWEST_CONTROLS:
            return by_stratum
        is_placebo &= fellows > 1
        scores = is_placebo * scores
        independent = within_strata / is_placebo.sum()
    if not scores.any():
        return RegionErrors(np.sqrt((not is_total) * tested_variance), scores, np.inf)
    factor, freedom = _variance_model(kriging, scores, is_placebo, expected)
    freedom = max(independent * freedom, 1)
    variances = factor * expected + (not is_total) * tested_variance

    if kriging.is_control[kriging.hidden.any(axis=1)].all():  # no region stands apart as tested
        subset = is_placebo
        own_freedom = is_placebo.sum() - 2.0
        scatter = expected * scores**2
        usual = subset * factor * expected
    else:
        subset = (parts.dose != 0) & ~kriging.is_control
        scatter, usual, own_freedom = _own_scatter(
            kriging, parts, subset, factor * expected + tested_variance
        )
    excess = ratio(scatter.sum(), usual.sum())
    if excess > 1 and own_freedom >= _FEWEST_SCATTERED:
        own_freedom = min(own_freedom, float(effective_size(usual)))
        variances = np.where(subset, excess, 1) * variances
        share = normalised(variances) @ subset
        freedom = 1 / (share**2 / own_freedom + (1 - share) ** 2 / freedom)
    return RegionErrors(np.sqrt(variances), scores / np.sqrt(factor), freedom)


def _errors_by_stratum(kriging: Kriging, parts: RegionParts, variances: np.ndarray) -> RegionErrors:
    """From the scatter of the tested strata's parts about a common effect, as in a paired t-test.

    The modelled `variances` only say how the strata compare. Effects that really differ count as
    error, so this errs on the wide side.
    """
    assert kriging.effects.shared is not None
    stratum = kriging.effects.shared.stratum
    value, dose, expected = (np.bincount(stratum, v) for v in (parts.value, parts.dose, variances))
    is_tested = (dose != 0) & (expected > 0)
    score, dose = (is_tested * ratio(v, np.sqrt(expected)) for v in (value, dose))
    direction = ratio(dose, float(np.linalg.norm(dose)))
    residual = score - direction * (direction @ score)
    usual = is_tested * expected * (1 - direction**2)
    if is_tested.sum() < 2:
        return RegionErrors(np.sqrt(variances), 0 * variances, 0.0)
    excess = ratio(expected @ residual**2, usual.sum())
    freedom = min(is_tested.sum() - 1.0, float(effective_size(usual)))
    return RegionErrors(np.sqrt(excess * variances), residual[stratum], freedom)


def _variance_model(
    kriging: Kriging, scores: np.ndarray, is_placebo: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each region's real variance over the expected one, and the degrees of freedom of their sum.

    It is Harvey's (1976) multiplicative heteroskedasticity, by Fisher scoring. The degrees of
    freedom are Satterthwaite's, and fall with heavy tails and with extrapolation.
    """
    traits = np.column_stack([np.log(kriging.scale), size_scores(kriging.level)])
    design = np.column_stack([np.ones(len(traits)), traits - mean(traits, 1.0 * is_placebo)])
    x = design[is_placebo]
    square = scores[is_placebo] ** 2
    prior = np.diag([0, 1, 1]) / _PRIOR_SPREAD**2
    solver = np.linalg.inv(x.T @ x / 2 + prior)
    slopes = np.array([np.log(square.mean()), 0, 0])
    for _ in range(_SCORING_STEPS):
        step = solver @ (x.T @ (square / np.exp(x @ slopes) - 1) / 2 - prior @ slopes)
        slopes += step / max(np.abs(design @ step).max() / _LONGEST_STEP, 1)
    # The slopes have used up some of the placebos, as in restricted likelihood (Verbyla, 1993).
    used = len(slopes) - 1 - np.trace(solver @ prior)
    factor = np.exp(design @ slopes) * len(square) / (len(square) - used)
    gradient = normalised(factor * expected) @ design
    tails = tails_of(square / factor[is_placebo])
    freedom = min(2 / (tails * gradient @ solver @ gradient), len(square) - 2)
    return factor, max(freedom, 1)


def _own_scatter(
    kriging: Kriging, parts: RegionParts, among: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each tested region's squared part, what the model expects of it, and their freedom.

    Real effects are no error. So it is the scatter about an effect per unit that may differ by
    launch date, and grow with a region's level.
    """
    launch = kriging.hidden.argmax(axis=1)
    z, dose = (among * ratio(v, np.sqrt(variances)) for v in (parts.value, parts.dose))

    def on_dose(values: np.ndarray) -> np.ndarray:
        return dose * ratio(*(np.bincount(launch, dose * v)[launch] for v in (values, dose)))

    by_level = dose * kriging.effects.covariates[:, 1]
    by_level = by_level - on_dose(by_level)
    by_level = ratio(by_level, float(np.linalg.norm(by_level)))
    leverage = ratio(dose**2, np.bincount(launch, dose**2)[launch]) + by_level**2
    scatter = variances * (z - on_dose(z) - by_level * (by_level @ z)) ** 2
    expected = among * variances * np.maximum(1 - leverage, 0)
    return scatter, expected, among.sum() - len(np.unique(launch[among])) - 1


def covariance_of(errors: list[RegionErrors]) -> np.ndarray:
    """Within a region, two estimates' parts are as correlated as their placebos are."""
    sizes = np.stack([error.sizes for error in errors])
    placebos = np.stack([ratio(e.placebos, float(np.linalg.norm(e.placebos))) for e in errors])
    correlation = placebos @ placebos.T
    np.fill_diagonal(correlation, 1)
    return correlation * (sizes @ sizes.T)
