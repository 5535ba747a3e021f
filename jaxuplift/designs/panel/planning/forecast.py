"""What the past says of the error that `lift` would make, for any set S of tested regions.

    variance(S) = Σ_S v_r + z_Sᵀ (Σ_C z_r z_rᵀ / v_r + prior)⁻¹ z_S,     z_S = Σ_S z_r

v_r is the variance of a region's own error over the test. z_r holds 1, its level and its loadings
on the shocks that regions share. The second term is the error of the controls C, once they are
weighted to match the tested regions in all of those.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuplift.designs.panel.kriging import root_of
from jaxuplift.designs.panel.levels import levels
from jaxuplift.designs.panel.loadings import principal_loadings
from jaxuplift.designs.panel.shocks import carried_forward, fit_smooth, region_scales
from jaxuplift.designs.panel.two_way import two_way
from jaxuplift.numerics.linalg import normalised, or_one, ratio

# These three were compared on windows of real panels, both forwards and backwards in time. The
# error of the chosen sets is flat for a factor of two about each.
_OWN_ERRORS = 0.15  # the exponent of a region's few past errors in v_r. Its scale σ_r has the rest
_FACTORS = 16
_SHARED = 2.0  # the prior variance of the shared shocks, beside that of a region's own

_OLDEST = 0.25  # the weight of the first window beside the last, as in the loadings
_NEXT_TO_NONE = 1e-9  # keeps every variance positive, and lets all regions have the same level


class Forecast(NamedTuple):
    outcome: np.ndarray  # (regions,): its sum over the test, in the times that v_r describes
    variance: np.ndarray  # (regions,): v_r
    traits: np.ndarray  # (regions, terms): z_r
    prior: np.ndarray  # (terms, terms): the precision of a period's slopes on those

    def information(self, is_control: np.ndarray) -> np.ndarray:
        return (self.traits.T * (is_control / self.variance)) @ self.traits + self.prior

    def relative_error(self, is_tested: np.ndarray) -> float:
        return float(ratio(self.total_variance(is_tested) ** 0.5, abs(is_tested @ self.outcome)))

    def total_variance(self, is_tested: np.ndarray) -> float:
        tested = is_tested @ self.traits
        of_controls = tested @ np.linalg.solve(self.information(1 - is_tested), tested)
        return float(is_tested @ self.variance + of_controls)


def forecast(outcome: np.ndarray, recorded: np.ndarray, length: int) -> Forecast:
    """For a test of this length that follows the history, which is regions by periods.

    The shocks are modelled as `lift` will model them: by their scale σ_r and their covariance LLᵀ.
    """
    periods = outcome.shape[1]
    level = levels(outcome, 1.0 * recorded, np.zeros_like(recorded))
    scale = region_scales(outcome, recorded, level)
    effects = two_way(recorded / scale[:, None] ** 2, level)
    shocks = carried_forward(effects.residuals(outcome), recorded) / scale[:, None]
    root = root_of(fit_smooth(shocks, periods + length).covariance())
    innovations = linalg.solve_triangular(root[:periods, :periods], shocks.T, lower=True).T

    past_errors = _past_errors(innovations, root[:periods, :periods], length) + _NEXT_TO_NONE
    in_test = np.sum(root[periods:, periods:].sum(axis=0) ** 2)
    usual = scale**2 * in_test * past_errors.mean()
    own = past_errors**_OWN_ERRORS

    known = innovations[:, 1:]  # the first innovation is the region's own effect
    loadings = principal_loadings(known, np.arange(periods - 1)[::-1])[:, -_FACTORS:]
    loadings = loadings / np.sqrt(or_one(np.sum(known**2) / len(known)))
    traits = np.hstack([effects.covariates, np.sqrt(_SHARED * usual)[:, None] * loadings])
    free = _NEXT_TO_NONE * np.sum(1 / usual)
    return Forecast(
        outcome=length * level,
        variance=usual * own / own.mean(),
        traits=traits,
        prior=np.diag([free, free, *np.ones(loadings.shape[1])]),
    )


def _past_errors(innovations: np.ndarray, root: np.ndarray, length: int) -> np.ndarray:
    """Each region's mean squared standard error over every past window, had it been tested then."""
    periods = len(root)
    window = max(min(length, periods // 2), 1)
    starts = np.arange(max(window // 2, 1), periods - window + 1)
    sums = np.cumsum(np.pad(root, ((1, 0), (0, 0))), axis=0)
    unforeseen = (sums[starts + window] - sums[starts]) * (np.arange(periods) >= starts[:, None])
    errors = innovations @ (unforeseen.T / np.linalg.norm(unforeseen, axis=1))
    return errors**2 @ recency_weights(len(starts))


def recency_weights(windows: int) -> np.ndarray:
    return normalised(_OLDEST ** np.linspace(1, 0, windows))
