"""The best linear prediction of the tested cells from the untested ones.

A region's shocks have the covariance σ_r²·LLᵀ over the periods, so its innovations z = L⁻¹e are
uncorrelated. Before its launch they are known. After it, their best prediction is the period's own
regression among the untested regions. For staggered launches that is exactly generalised least
squares (Anderson, 1957). For any other pattern it is still unbiased, since the two-way effects are
taken out first.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxuplift.arrays.linalg import ratio
from jaxuplift.panels.grid import FEWEST_CONTROLS, before_any_test, levels, nearest_earlier
from jaxuplift.panels.shocks import (
    MOST_LEVERAGE,
    carried_forward,
    region_scales,
    smooth_covariance,
)
from jaxuplift.panels.two_way import TwoWay, two_way

# The weight of the control regions' own covariance beside the smooth one. It sees what regions have
# in common, as a synthetic control does.
_EMPIRICAL_WEIGHTS = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9])
_DIFFUSE = 1e4  # times a shock's variance: the prior of a region's own effect, which is free


class Kriging(NamedTuple):
    effects: TwoWay  # fitted to the untested cells
    hidden: (
        np.ndarray
    )  # (regions, periods): the tested cells, and any missing ones that follow them
    root: np.ndarray  # L
    whitener: np.ndarray  # L⁻¹
    scale: np.ndarray  # σ_r
    level: np.ndarray
    is_control: np.ndarray  # whether a region's shocks entered L, and so its errors are placebos
    inflation: np.ndarray  # from a control region's error in sample to its held-out one

    def differences(self, values: np.ndarray) -> np.ndarray:
        """The values less their prediction. In an untested cell, that is the two-way fit."""
        residuals, weight = self.effects.residuals(values), self.effects.weight
        if not self.hidden.any():
            return residuals
        known = carried_forward(residuals, weight > 0) @ self.whitener.T
        innovations = np.where(self.hidden, self.effects.within_periods(weight * known), known)
        return residuals - self.hidden * (innovations @ self.root.T)

    def contrast(self, target: np.ndarray) -> np.ndarray:
        """The weights on the values that give the sum of `target` times the differences."""
        if not self.hidden.any():
            return self.effects.contrast(target)
        weight, on_innovations = self.effects.weight, (self.hidden * target) @ self.root
        on_known = ~self.hidden * on_innovations
        on_known += weight * self.effects.within_periods(self.hidden * on_innovations)
        source = nearest_earlier(weight > 0) + target.shape[1] * np.arange(len(target))[:, None]
        on_residuals = np.bincount(source.ravel(), (on_known @ self.whitener).ravel(), target.size)
        return self.effects.contrast(target - on_residuals.reshape(target.shape))

    def variances(self, contrast: np.ndarray) -> np.ndarray:
        """Of each region's part in a contrast, if the shocks' covariance were exactly right."""
        return self.scale**2 * np.sum((contrast @ self.root) ** 2, axis=1)


def fit_kriging(
    values: np.ndarray, outcome: np.ndarray, size: np.ndarray, tested: np.ndarray
) -> Kriging:
    """All are regions by periods. `values` is the `outcome` less what the features explain."""
    untested, level = (size > 0) & ~tested, levels(outcome, size, tested)
    scale = region_scales(values, before_any_test(untested, tested), level)
    usual_size = ratio(np.sum(size * untested, axis=1), untested.sum(axis=1))
    effects = two_way(untested * ratio(size, (usual_size * scale**2)[:, None]), level)

    is_control = untested.any(axis=1) & ~tested.any(axis=1)
    if is_control.sum() < FEWEST_CONTROLS:  # as in a switchback test
        is_control = untested.any(axis=1)
    target = size * tested
    of_periods = target.sum(axis=0) if tested.any() else size.sum(axis=0)
    leverage = ratio(effects.leverage() @ of_periods, untested @ of_periods)
    inflation = 1 / np.sqrt(1 - np.minimum(leverage, MOST_LEVERAGE))
    shocks = carried_forward(effects.residuals(values), untested) * (inflation / scale)[:, None]
    shocks = (shocks - shocks.mean(axis=1, keepdims=True))[is_control]

    hidden = carried_forward(tested, size > 0)
    root, whitener, in_sample = _factor(shocks, inflation[is_control], hidden, target)
    inflation[is_control] /= in_sample
    return Kriging(effects, hidden, root, whitener, scale, level, is_control, inflation)


def _factor(
    shocks: np.ndarray, inflation: np.ndarray, hidden: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """L and its inverse, and by what factor each control's error is smaller for being in L.

    The prediction is a ridge regression on the controls, so that factor is 1 - h. The held-out
    errors that follow from it weight the candidates for the covariance.
    """
    residuals, freedom = shocks / inflation[:, None], np.sum(inflation**-2)
    smooth, empirical = smooth_covariance(shocks), residuals.T @ residuals / freedom
    order = np.argsort(hidden.sum(axis=0), kind="stable")  # what follows a test is known before it
    # How far each period is a control's past, and not what it predicts, by its load then.
    load = ratio(target.sum(axis=0), np.sum(~hidden, axis=0))[order]
    known, tested_regions = 1 - ratio(load, load.max()), target.any(axis=1)
    hidden, target = hidden[tested_regions][:, order], target[tested_regions][:, order]

    def candidate(weight: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        covariance = (
            (1 - weight) * smooth + weight * empirical + _DIFFUSE * smooth.diagonal().mean()
        )
        root = np.linalg.cholesky(covariance[np.ix_(order, order)])
        innovations = linalg.solve_triangular(root, shocks[:, order].T, lower=True).T
        left = 1 - np.minimum(weight / freedom * innovations**2 @ known, MOST_LEVERAGE)
        return root, left, innovations @ np.sum(hidden * (target @ root), axis=0) / left

    weight = 0.0
    if target.size and shocks.any():
        losses = np.array([np.mean(candidate(w)[2] ** 2) for w in _EMPIRICAL_WEIGHTS])
        weight = special.softmax(-freedom / 2 * np.log(losses)) @ _EMPIRICAL_WEIGHTS
    root, left, _ = candidate(weight)
    back = np.ix_(np.argsort(order), np.argsort(order))
    return root[back], linalg.solve_triangular(root, np.eye(len(root)), lower=True)[back], left
