"""The shocks that the two-way effects leave: their size in each region, and how long they last."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import fft, linalg, optimize, special

from jaxuplift.designs.panel.grid import nearest_earlier
from jaxuplift.designs.panel.strata import SharedShocks, shared_shocks
from jaxuplift.designs.panel.two_way import two_way
from jaxuplift.numerics.groups import sums_from_the_top
from jaxuplift.numerics.linalg import mean, or_one, ratio

_LIFETIMES = (1, 4, 16, 64)  # in periods, of the AR(1) components. Sums of them give any other
_SCORING_STEPS = 5
_LEAST_NOISE = 1e-6  # of the mean variance, which keeps the covariance positive definite
MOST_LEVERAGE = 0.95  # a region with more has next to no residual that could be scaled back up


def size_scores(level: np.ndarray) -> np.ndarray:
    """The levels' normal scores. They act as logarithms, but depend on no offset of the outcome."""
    below, through = sums_from_the_top(-level, np.ones(len(level)))
    return special.ndtri((below + through + 1) / 2 / (len(level) + 1))


def carried_forward(values: np.ndarray, observed: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, nearest_earlier(observed), axis=1)


def region_scales(values: np.ndarray, earlier: np.ndarray, level: np.ndarray) -> np.ndarray:
    """σ_r: the size of a region's changes from one period to the next, net of the periods' own."""
    effects = two_way(earlier / changes_scale(values, earlier, level)[:, None] ** 2, level)
    left = 1 - np.minimum(effects.leverage(), MOST_LEVERAGE)
    return changes_scale(effects.residuals(values) / np.sqrt(left), earlier, level)


def scales_within_strata(
    values: np.ndarray,
    earlier: np.ndarray,
    level: np.ndarray,
    scale: np.ndarray,
    strata: np.ndarray,
) -> tuple[np.ndarray, SharedShocks]:
    """The σ_r of what regions do not share with their stratum, and what they do."""
    weight = earlier / scale[:, None] ** 2
    shared = shared_shocks(two_way(weight, level).residuals(values), weight, level, strata)
    effects = two_way(weight, level, shared)
    has_fellows = shared.fellows(earlier.sum(axis=1) > 0) > 1
    left = np.maximum(1 - effects.leverage(), np.finfo(float).eps)
    own = effects.residuals(values) / np.sqrt(left)
    return changes_scale(own, earlier & has_fellows[:, None], level), shared


def changes_scale(values: np.ndarray, earlier: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Empirical Bayes: log σ_r is shrunk towards a line in the region's size."""
    changes = np.maximum(earlier.sum(axis=1) - 1, 0)
    variance = ratio(np.sum(np.diff(carried_forward(values, earlier)) ** 2, axis=1), changes)
    varies = variance > 0
    if not varies.any():
        return np.ones(len(values))
    log_size = np.log(or_one(variance)) / 2
    size = size_scores(level)
    design = np.column_stack([np.ones(len(size)), size])
    line = design @ np.linalg.lstsq(design[varies], log_size[varies])[0]
    # Changes of white noise overlap, which leaves their mean square these degrees of freedom.
    freedom = np.maximum(2 * changes**2 / (3 * changes - 1), 1)
    noise = special.polygamma(1, freedom / 2) / 4
    spread = max(float(mean((log_size - line) ** 2 - noise, 1.0 * varies)), 0)
    return np.exp(line + varies * spread / (spread + noise) * (log_size - line))


class Smooth(NamedTuple):
    """The shocks' covariance over the periods, as a sum of a few kinds."""

    # Of white noise and of each AR(1) process, at each lag from 0 to the whole length.
    autocovariances: np.ndarray
    trend: float  # the variance of a region's own drift in one period

    def covariance(self) -> np.ndarray:
        time = np.arange(self.autocovariances.shape[1])
        return linalg.toeplitz(self.autocovariances.sum(axis=0)) + self.trend * np.outer(time, time)

    def passing(self, periods: float) -> np.ndarray:
        """The covariance of the kinds that last for at most so many periods."""
        return linalg.toeplitz(self.autocovariances[np.array([0, *_LIFETIMES]) <= periods].sum(0))


def fit_smooth(shocks: np.ndarray, periods: int) -> Smooth:
    """Over so many periods, from shocks in the first of them.

    Its variances maximise Whittle's likelihood of the cosine transform, without the mean.
    """
    spectra = _spectra(shocks.shape[1])
    power = np.mean(fft.dct(shocks, norm="ortho")[:, 1:] ** 2, axis=0)
    unit = power.mean() or 1.0
    fitted = np.ones(len(power))
    for _ in range(_SCORING_STEPS):
        variances = optimize.nnls(spectra / fitted[:, None], power / unit / fitted)[0]
        variances[0] += _LEAST_NOISE
        fitted = spectra @ variances
    trend = unit * variances[-1] / shocks.shape[1] ** 2
    return Smooth(unit * variances[:-1, None] * _correlations(periods), trend)


def _correlations(periods: int) -> np.ndarray:
    """Of each stationary kind, by lag."""
    lags = np.arange(periods)
    return np.array([lags == 0, *(np.exp(-lags / lifetime) for lifetime in _LIFETIMES)])


@functools.lru_cache
def _spectra(periods: int) -> np.ndarray:
    """Frequencies by kinds: the stationary ones, and then a drift of 1 over the whole length."""
    covariances = map(linalg.toeplitz, _correlations(periods))
    spectra = [np.diag(fft.dctn(covariance, norm="ortho")) for covariance in covariances]
    trend = fft.dct(np.arange(periods) / periods, norm="ortho") ** 2
    return np.column_stack([*spectra, trend])[1:]
