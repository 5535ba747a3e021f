"""Pairs or groups of regions that share their shocks: an effect of each in every period.

Region r feels its stratum's shock by its loading g_r, which has that shock's usual size. Given the
weights w, the shock is estimated as Σ w·g·y / Σ w·g² over the stratum's untested regions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import or_one, ratio

# The precision of a shock's prior, beside that of its stratum's data. It is next to none, so the
# effects act as fixed ones, and even a shock that the past has never shown is taken out. What is
# left lets the strata tell a period's slope on the level, where each has a single control.
_PRIOR = 1e-3
# Within a stratum, shocks go with this power of the level: 1 for totals, and 0 for logarithms.
_POWERS = np.linspace(0, 1, 5)


class SharedShocks(NamedTuple):
    stratum: np.ndarray  # (regions,): codes from 0
    loading: np.ndarray  # (regions,)
    prior: np.ndarray | float = 1.0  # (strata, 1): the precision of each one's shocks

    def under(self, weight: np.ndarray) -> "SharedShocks":
        """With the prior that suits these weights."""
        of_data = self.sums(self.loading[:, None] * weight.max(axis=1, keepdims=True))
        return self._replace(prior=_PRIOR * or_one(of_data))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Σ g·values over each stratum, from regions by columns."""
        return group_sums(self.loading[:, None] * values, self.stratum, self.stratum.max() + 1)

    def precisions(self, weight: np.ndarray) -> np.ndarray:
        """Strata by periods: those of the shocks' posteriors."""
        return self.prior + self.sums(self.loading[:, None] * weight)

    def fitted(self, weight: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """What each region feels of its stratum's shock, from the weighted values."""
        return self.loading[:, None] * (self.sums(sums) / self.precisions(weight))[self.stratum]

    def partialled(self, weight: np.ndarray, covariates: np.ndarray) -> Iterator[np.ndarray]:
        """For each period, the covariates less their own fit."""
        for column in weight.T[:, :, None]:
            yield covariates - self.fitted(column, column * covariates)

    def fellows(self, among: np.ndarray) -> np.ndarray:
        """For each region, how many of the marked ones are in its stratum."""
        return np.bincount(self.stratum, among)[self.stratum]


def shared_shocks(
    residuals: np.ndarray, weight: np.ndarray, level: np.ndarray, stratum: np.ndarray
) -> SharedShocks:
    """Those that best explain the residuals, by region and period, of a fit with no strata."""
    members = np.bincount(stratum)
    observed = weight > 0
    squares, cells = (
        np.bincount(stratum, v.sum(axis=1)) for v in (observed * residuals**2, observed)
    )
    size = np.sqrt(ratio(squares, cells))[stratum]
    log_level = np.log(level) if np.all(level > 0) else 0 * level
    apart = log_level - (np.bincount(stratum, log_level) / members)[stratum]

    def unexplained(shared: SharedShocks) -> float:
        return float(np.sum(weight * (residuals - shared.fitted(weight, weight * residuals)) ** 2))

    candidates = (SharedShocks(stratum, size * np.exp(power * apart)) for power in _POWERS)
    return min((shared.under(weight) for shared in candidates), key=unexplained)
