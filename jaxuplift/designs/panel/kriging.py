"""The best linear prediction of the tested cells from the untested ones.

A region's shocks have the covariance σ_r²·LLᵀ over the periods, so its innovations z = L⁻¹e are
uncorrelated. Before its launch they are known. After it, their best prediction is the period's own
regression among the untested regions, on the level and the loadings. For staggered launches that is
exactly generalised least squares (Anderson, 1957). For any other pattern it is still unbiased,
since the two-way effects are taken out first.

A control's residual in that regression, over the root of 1 - h, is exactly its error when it is
held out and predicted from the others, in units of its own spread. So the placebos are honest.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuplift.designs.panel.grid import FEWEST_CONTROLS, nearest_earlier
from jaxuplift.designs.panel.levels import before_any_test, levels
from jaxuplift.designs.panel.loadings import Prior, fit_prior, principal_loadings
from jaxuplift.designs.panel.shocks import (
    MOST_LEVERAGE,
    Smooth,
    carried_forward,
    fit_smooth,
    region_scales,
    scales_within_strata,
)
from jaxuplift.designs.panel.two_way import PeriodRegressions, TwoWay, two_way, with_loadings
from jaxuplift.numerics.linalg import mean, normalised, ratio

_DIFFUSE = 1e4  # times a shock's variance: the prior of a region's own effect, which is free


class Variances(NamedTuple):
    """Of each region's part in a contrast, if the shocks' covariance were exactly right."""

    real: np.ndarray
    seen: np.ndarray  # what its residuals show of that, after the regressions were fitted to them


class Kriging(NamedTuple):
    effects: TwoWay  # fitted to the untested cells
    hidden: np.ndarray  # (regions, periods): the tested cells, and missing ones that follow them
    root: np.ndarray  # L
    whitener: np.ndarray  # L⁻¹
    scale: np.ndarray  # σ_r
    level: np.ndarray
    is_control: np.ndarray  # whether a region's errors are placebos
    smooth: Smooth  # the parts of LLᵀ
    regressions: PeriodRegressions  # of the innovations, in the periods that have a hidden cell
    optimism: float  # of their squared residuals, for having chosen the loadings' prior

    def in_test(self) -> np.ndarray:
        return self.hidden.sum(axis=0) > 0

    def _innovations(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the untested cells, and their regressions' fit in the periods of the test."""
        known = _filled(residuals, self.effects.weight > 0) @ self.whitener.T
        fitted = np.zeros(known.shape)
        in_test = self.in_test()
        regressions = self.regressions
        fitted[:, in_test] = regressions.within_periods(regressions.weight * known[:, in_test])
        return known, fitted

    def differences(self, values: np.ndarray) -> np.ndarray:
        """The values less their prediction. In an untested cell, that is the two-way fit."""
        residuals = self.effects.residuals(values)
        if not self.hidden.any():
            return residuals
        known, fitted = self._innovations(residuals)
        return residuals - self.hidden * (np.where(self.hidden, fitted, known) @ self.root.T)

    def contrast(self, target: np.ndarray) -> np.ndarray:
        """The weights on the values that give the sum of `target` times the differences."""
        if not self.hidden.any():
            return self.effects.contrast(target)
        on_innovations = (self.hidden * target) @ self.root
        in_test = self.in_test()
        on_known = ~self.hidden * on_innovations
        on_fitted = (self.hidden * on_innovations)[:, in_test]
        on_known[:, in_test] += self.regressions.weight * self.regressions.within_periods(on_fitted)
        observed = self.effects.weight > 0
        on_filled = np.maximum.accumulate(observed, axis=1) * (on_known @ self.whitener)
        source = nearest_earlier(observed) + target.shape[1] * np.arange(len(target))[:, None]
        on_residuals = np.bincount(source.ravel(), on_filled.ravel(), target.size)
        return self.effects.contrast(target - on_residuals.reshape(target.shape))

    def parts(self, contrast: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Each region's part in a contrast of the two-way residuals, less what regions share."""
        if self.hidden.any():
            residuals = residuals - self._innovations(residuals)[1] @ self.root.T
        return np.sum(contrast * residuals, axis=1)

    def variances(self, contrast: np.ndarray) -> Variances:
        """What the controls leave unbalanced of the loadings is booked to the tested regions."""
        on_innovations = contrast @ self.root
        in_test = self.in_test()
        leverage = self.effects.leverage()
        leverage[:, in_test] = self.regressions.leverage()
        by_cell = (self.scale[:, None] * on_innovations) ** 2
        by_region = by_cell.sum(axis=1)
        unbalanced = self.regressions.covariates[:, 2:].T @ on_innovations[:, in_test]
        of_factors = np.sum(unbalanced**2)
        if self.effects.shared is not None:
            of_factors += np.sum(self.effects.shared.sums(on_innovations) ** 2)
        shared = of_factors * normalised(by_region * self.hidden.any(axis=1))
        return Variances(
            by_region + shared, np.sum(by_cell * (1 - leverage), axis=1) / self.optimism
        )

    def covariance(self, contrasts: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Of several contrasts, if each region's variance is so many times the modelled one."""
        on_innovations = contrasts @ self.root
        parts = [(self.scale * np.sqrt(factors))[:, None] * on_innovations]
        usual = np.sqrt(mean(factors, self.hidden.sum(axis=1) * self.scale**2))
        parts.append(
            usual * self.regressions.covariates[:, 2:].T @ on_innovations[..., self.in_test()]
        )
        if self.effects.shared is not None:
            parts.append(usual * np.array([*map(self.effects.shared.sums, on_innovations)]))
        flat = np.hstack([part.reshape(len(contrasts), -1) for part in parts])
        return flat @ flat.T


def _filled(residuals: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """A missing residual is the latest one. Before a region's first, it is their mean of 0."""
    return np.maximum.accumulate(observed, axis=1) * carried_forward(residuals, observed)


def fit_kriging(
    values: np.ndarray,
    outcome: np.ndarray,
    size: np.ndarray,
    tested: np.ndarray,
    strata: np.ndarray | None = None,
    *,
    is_pretended: bool = False,
) -> Kriging:
    """All are regions by periods. `values` is the `outcome` less what the features explain.

    `strata` has a code for each region, if some share their shocks.

    Ω is fitted to the controls before the test, so that it has seen no placebo. If those periods
    are under half of all, or the test `is_pretended` and has half the past, it is fitted to all.
    """
    untested = (size > 0) & ~tested
    level = levels(outcome, size, tested)
    past = before_any_test(untested, tested)
    scale = region_scales(values, past, level)
    usual_size = ratio(np.sum(size * untested, axis=1), untested.sum(axis=1))
    precision = untested * ratio(size, usual_size[:, None])
    shared = None
    if strata is not None:
        scale, shared = scales_within_strata(values, past, level, scale, strata)
    effects = two_way(precision / scale[:, None] ** 2, level, shared)
    is_control = untested.any(axis=1) & ~tested.any(axis=1)
    if is_control.sum() < FEWEST_CONTROLS:  # as in a switchback test
        is_control = untested.any(axis=1)

    shocks = _filled(effects.residuals(values), untested) / scale[:, None]
    hidden = carried_forward(tested, size > 0)
    periods = size.shape[1]
    earlier = np.sum(~np.maximum.accumulate(hidden.any(axis=0)))
    leverage = ratio(effects.leverage().sum(axis=1), untested.sum(axis=1))
    unfitted = shocks / np.sqrt(1 - np.minimum(leverage, MOST_LEVERAGE))[:, None]
    seen = periods if is_pretended or 2 * earlier < periods else earlier
    smooth = fit_smooth(unfitted[is_control, :seen], periods)
    root, whitener = _factor(smooth.covariance(), hidden)

    in_test = hidden.sum(axis=0) > 0
    innovations = shocks @ whitener.T
    loadings = np.zeros((len(level), 0))
    prior = Prior()
    if in_test.any():
        known = np.flatnonzero(~in_test)[1:]  # the first innovation is the region's own effect
        distance = np.abs(known[:, None] - np.flatnonzero(in_test)).min(axis=1)
        loadings = principal_loadings(innovations[:, known], distance)
        on_innovations = np.sum(hidden * ((size * tested) @ root), axis=0)
        later = (untested * innovations) @ on_innovations
        free = effects.covariates / scale[:, None]
        rows = is_control & (later != 0)
        prior = fit_prior(loadings[rows], free[rows], later[rows])
    regressions = with_loadings(effects, prior.variance**0.5 * scale[:, None] * loadings, in_test)
    return Kriging(
        effects,
        hidden,
        root,
        whitener,
        scale,
        level,
        is_control,
        smooth,
        regressions,
        prior.optimism,
    )


def root_of(covariance: np.ndarray) -> np.ndarray:
    """L, for shocks with this covariance beside a free effect of the region."""
    return np.linalg.cholesky(covariance + _DIFFUSE * covariance.diagonal().mean())


def _factor(covariance: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L and its inverse, in an order in which what follows a test is known before it."""
    order = np.argsort(hidden.sum(axis=0), kind="stable")
    root = root_of(covariance[np.ix_(order, order)])
    back = np.ix_(np.argsort(order), np.argsort(order))
    return root[back], linalg.solve_triangular(root, np.eye(len(root)), lower=True)[back]
