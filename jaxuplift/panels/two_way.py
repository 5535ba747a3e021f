"""Weighted least squares of regions by periods on α_r + γ_s + level_r·δ_s.

The third term lets a region feel each period in proportion to its level. The periods' effects are
profiled out, and conjugate gradients find those of the regions.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import linalg

from jaxuplift.arrays.linalg import mean, or_one, ratio

_ROUNDING = 1e-11  # relative, in float64. As a ridge, it lets the effects be collinear


class TwoWay(NamedTuple):
    weight: np.ndarray  # (regions, periods): 0 in a cell that is not fitted
    covariates: np.ndarray  # (regions, terms): those that have a slope in each period
    solver: np.ndarray  # (periods, terms, terms): the pseudo-inverse of their Gram matrix

    def within_periods(self, sums: np.ndarray) -> np.ndarray:
        """Each period's own regression on the covariates, from the weighted values."""
        return self.covariates @ self._slopes(sums.T @ self.covariates).T

    def _slopes(self, products: np.ndarray) -> np.ndarray:
        return np.einsum("sab,sb->sa", self.solver, products)

    def fitted(self, sums: np.ndarray) -> np.ndarray:
        """All three terms, from the weighted values."""
        weight, x, totals = self.weight, self.covariates, or_one(self.weight.sum(axis=1))

        def profiled(effects: np.ndarray) -> np.ndarray:
            slopes = self._slopes(weight.T @ (x * effects[:, None]))
            return (1 + _ROUNDING) * totals * effects - np.sum(x * (weight @ slopes), axis=1)

        root, shape = np.sqrt(totals), (len(x), len(x))
        operator = linalg.LinearOperator(shape, lambda v: profiled(v / root) / root, dtype=float)
        left = np.sum(sums - weight * self.within_periods(sums), axis=1) / root
        enough = _ROUNDING * np.linalg.norm(np.abs(sums).sum(axis=1) / root)
        effects = (
            (linalg.cg(operator, left, rtol=0, atol=enough)[0] / root)[:, None] if enough else 0
        )
        return effects + self.within_periods(sums - weight * effects)

    def residuals(self, values: np.ndarray) -> np.ndarray:
        """In a cell that is not fitted, that is the imputation estimator's effect."""
        return values - self.fitted(self.weight * values)

    def contrast(self, target: np.ndarray) -> np.ndarray:
        """The weights on the values that give the sum of `target` times the residuals."""
        return target - self.weight * self.fitted(target)

    def leverage(self) -> np.ndarray:
        """Of each cell, on its period's regression."""
        x = self.covariates
        return self.weight * np.einsum("ra,sab,rb->rs", x, self.solver, x, optimize=True)


def two_way(weight: np.ndarray, level: np.ndarray) -> TwoWay:
    totals = weight.sum(axis=1)
    centred = level - mean(level, totals)
    spread = np.sqrt(mean(centred**2, totals))
    varies = spread > np.finfo(np.float32).eps * np.abs(level).max()
    x = np.column_stack([np.ones(len(level)), ratio(centred, varies * spread)])
    grams = (weight.T @ (x[:, :, None] * x[:, None]).reshape(len(x), -1)).reshape(-1, 2, 2)
    return TwoWay(weight, x, np.linalg.pinv(grams, _ROUNDING, hermitian=True))
