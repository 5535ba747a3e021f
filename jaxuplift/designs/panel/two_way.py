"""Weighted least squares of regions by periods on α_r + γ_s + level_r·δ_s.

The third term lets a region feel each period in proportion to its level. The periods' effects are
profiled out, and conjugate gradients find those of the regions.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg

from jaxuplift.data.status import NumericalError
from jaxuplift.designs.panel.strata import SharedShocks
from jaxuplift.numerics.linalg import mean, or_one, ratio

_TOLERANCE = 1e-11  # relative, in float64. As a ridge, it lets the effects be collinear
_NEAR_ENOUGH = 1e6  # times that: a search that stalls there is still beyond float32's digits


class PeriodRegressions(NamedTuple):
    """A regression across the regions in each period, always on the same covariates.

    With `shared` shocks it is generalised least squares, and the fit includes those shocks.
    """

    weight: np.ndarray  # (regions, periods): 0 in a cell that is not fitted
    covariates: np.ndarray  # (regions, terms)
    solver: np.ndarray  # (periods, terms, terms): the inverse of their Gram matrix, with any ridge
    shared: SharedShocks | None = None

    def within_periods(self, sums: np.ndarray) -> np.ndarray:
        """The fitted values, from the weighted values."""
        if self.shared is None:
            return self._lines(sums)
        lines = self._lines(sums - self.weight * self.shared.fitted(self.weight, sums))
        return lines + self.shared.fitted(self.weight, sums - self.weight * lines)

    def _lines(self, sums: np.ndarray) -> np.ndarray:
        return self.covariates @ self.slopes(sums.T @ self.covariates).T

    def slopes(self, products: np.ndarray) -> np.ndarray:
        """Periods by terms, from the weighted values' products with the covariates."""
        return np.einsum("sab,sb->sa", self.solver, products)

    def line_slopes(self, values: np.ndarray) -> np.ndarray:
        """The same, from the values."""
        if self.shared is not None:
            values = values - self.shared.fitted(self.weight, self.weight * values)
        return self.slopes((self.weight * values).T @ self.covariates)

    def leverage(self) -> np.ndarray:
        """Of each cell, on its period's regression."""
        shared = self.shared
        if shared is None:
            solvers = self.solver.reshape(len(self.solver), self.covariates.shape[1] ** 2)
            return self.weight * (_outer_products(self.covariates) @ solvers.T)
        leverage = shared.loading[:, None] ** 2 / shared.precisions(self.weight)[shared.stratum]
        for period, x in enumerate(shared.partialled(self.weight, self.covariates)):
            leverage[:, period] += np.sum(x @ self.solver[period] * x, axis=1)
        return self.weight * leverage


class TwoWay(PeriodRegressions):
    """Those on a constant and the level, beside an effect of each region."""

    def fitted(self, sums: np.ndarray) -> np.ndarray:
        """All three terms, from the weighted values."""
        weight = self.weight
        x = self.covariates
        totals = or_one(self.weight.sum(axis=1))

        def profiled(effects: np.ndarray) -> np.ndarray:
            if self.shared is None:  # the same sums, with no array of all the cells
                slopes = self.slopes(weight.T @ (x * effects[:, None]))
                explained = np.sum(x * (weight @ slopes), axis=1)
            else:
                explained = np.sum(weight * self.within_periods(weight * effects[:, None]), axis=1)
            return (1 + _TOLERANCE) * totals * effects - explained

        root = np.sqrt(totals)
        shape = (len(x), len(x))
        operator = linalg.LinearOperator(shape, lambda v: profiled(v / root) / root, dtype=float)
        left = np.sum(sums - weight * self.within_periods(sums), axis=1) / root
        enough = _TOLERANCE * np.linalg.norm(np.abs(sums).sum(axis=1) / root)
        solution, has_failed = linalg.cg(operator, left, rtol=0, atol=enough) if enough else (0, 0)
        if has_failed and np.linalg.norm(operator @ solution - left) > _NEAR_ENOUGH * enough:
            raise NumericalError(
                "The regions' effects were not found: too few regions share their periods. Leave "
                "out the regions with the shortest records."
            )
        effects = (solution / root)[:, None]
        return effects + self.within_periods(sums - weight * effects)

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """In a cell that is not fitted, that is the imputation estimator's effect."""
        return values - self.fitted(self.weight * values)

    def contrast(self, target: np.ndarray) -> np.ndarray:
        """The weights on the values that give the sum of `target` times the residuals."""
        return target - self.weight * self.fitted(target)


def _outer_products(covariates: np.ndarray) -> np.ndarray:
    """Regions by pairs of terms."""
    return np.einsum("ra,rb->rab", covariates, covariates).reshape(len(covariates), -1)


def _grams(weight: np.ndarray, covariates: np.ndarray, shared: SharedShocks | None) -> np.ndarray:
    """Each period's weighted Gram matrix of the covariates, beyond any shared shocks."""
    terms = covariates.shape[1]
    if shared is None:
        grams = weight.T @ _outer_products(covariates)
    else:
        pairs = zip(weight.T, shared.partialled(weight, covariates), strict=True)
        grams = np.array([(column * covariates.T) @ x for column, x in pairs])
    return grams.reshape(weight.shape[1], terms, terms)


def two_way(weight: np.ndarray, level: np.ndarray, shared: SharedShocks | None = None) -> TwoWay:
    totals = weight.sum(axis=1)
    centred = level - mean(level, totals)
    spread = np.sqrt(mean(centred**2, totals))
    varies = spread > np.finfo(np.float32).eps * np.abs(level).max()
    x = np.column_stack([np.ones(len(level)), ratio(centred, varies * spread)])
    shared = shared and shared.under(weight)
    solver = np.linalg.pinv(_grams(weight, x, shared), _TOLERANCE, hermitian=True)
    return TwoWay(weight, x, solver, shared)


def with_loadings(effects: TwoWay, loadings: np.ndarray, periods: np.ndarray) -> PeriodRegressions:
    """The regressions of the marked periods, also on loadings whose slopes have a unit prior.

    The inverse is taken by blocks, since the constant and the level may be collinear.
    """
    weight = effects.weight[:, periods]
    free = effects.solver[periods]
    covariates = np.hstack([effects.covariates, loadings])
    gram = _grams(weight, covariates, effects.shared)
    on_free = free @ gram[:, :2, 2:]
    schur = gram[:, 2:, 2:] - gram[:, 2:, :2] @ on_free + np.eye(loadings.shape[1])
    identity = np.broadcast_to(np.eye(loadings.shape[1]), schur.shape)
    basis = np.concatenate([-on_free, identity], axis=1)
    solver = basis @ np.linalg.solve(schur, basis.swapaxes(1, 2))
    solver[:, :2, :2] += free
    return PeriodRegressions(weight, covariates, solver, effects.shared)
