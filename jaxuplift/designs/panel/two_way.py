"""Weighted least squares of regions by periods on α_r + γ_s + level_r·δ_s.

The third term lets a region feel each period in proportion to its level. The periods' effects are
profiled out, and conjugate gradients find those of the regions.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg

from jaxuplift.data.status import NumericalError
from jaxuplift.numerics.linalg import mean, or_one, ratio

_TOLERANCE = 1e-11  # relative, in float64. As a ridge, it lets the effects be collinear
_NEAR_ENOUGH = 1e6  # times that: a search that stalls there is still beyond float32's digits


class PeriodRegressions(NamedTuple):
    """A regression across the regions in each period, always on the same covariates."""

    weight: np.ndarray  # (regions, periods): 0 in a cell that is not fitted
    covariates: np.ndarray  # (regions, terms)
    solver: np.ndarray  # (periods, terms, terms): the inverse of their Gram matrix, with any ridge

    def within_periods(self, sums: np.ndarray) -> np.ndarray:
        """The fitted values, from the weighted values."""
        return self.covariates @ self.slopes(sums.T @ self.covariates).T

    def slopes(self, products: np.ndarray) -> np.ndarray:
        """Periods by terms, from the weighted values' products with the covariates."""
        return np.einsum("sab,sb->sa", self.solver, products)

    def leverage(self) -> np.ndarray:
        """Of each cell, on its period's regression."""
        solvers = self.solver.reshape(len(self.solver), self.covariates.shape[1] ** 2)
        return self.weight * (_outer_products(self.covariates) @ solvers.T)


class TwoWay(PeriodRegressions):
    """Those on a constant and the level, beside an effect of each region."""

    def fitted(self, sums: np.ndarray) -> np.ndarray:
        """All three terms, from the weighted values."""
        weight = self.weight
        x = self.covariates
        totals = or_one(self.weight.sum(axis=1))

        def profiled(effects: np.ndarray) -> np.ndarray:
            slopes = self.slopes(weight.T @ (x * effects[:, None]))
            return (1 + _TOLERANCE) * totals * effects - np.sum(x * (weight @ slopes), axis=1)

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


def grams(weight: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Each period's weighted Gram matrix of the covariates."""
    terms = covariates.shape[1]
    return (weight.T @ _outer_products(covariates)).reshape(weight.shape[1], terms, terms)


def two_way(weight: np.ndarray, level: np.ndarray) -> TwoWay:
    totals = weight.sum(axis=1)
    centred = level - mean(level, totals)
    spread = np.sqrt(mean(centred**2, totals))
    varies = spread > np.finfo(np.float32).eps * np.abs(level).max()
    x = np.column_stack([np.ones(len(level)), ratio(centred, varies * spread)])
    return TwoWay(weight, x, np.linalg.pinv(grams(weight, x), _TOLERANCE, hermitian=True))


def with_loadings(effects: TwoWay, loadings: np.ndarray, periods: np.ndarray) -> PeriodRegressions:
    """The regressions of the marked periods, also on loadings whose slopes have a unit prior.

    The inverse is taken by blocks, since the constant and the level may be collinear.
    """
    weight = effects.weight[:, periods]
    free = effects.solver[periods]
    covariates = np.hstack([effects.covariates, loadings])
    gram = grams(weight, covariates)
    on_free = free @ gram[:, :2, 2:]
    schur = gram[:, 2:, 2:] - gram[:, 2:, :2] @ on_free + np.eye(loadings.shape[1])
    identity = np.broadcast_to(np.eye(loadings.shape[1]), schur.shape)
    basis = np.concatenate([-on_free, identity], axis=1)
    solver = basis @ np.linalg.solve(schur, basis.swapaxes(1, 2))
    solver[:, :2, :2] += free
    return PeriodRegressions(weight, covariates, solver)
