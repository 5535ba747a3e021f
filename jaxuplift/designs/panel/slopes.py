"""A period may move the outcome differently at each x.

Where the tested regions have another mix of people, that would pass for an effect. So each column
gets a slope in each period, as in the regression-adjusted difference in differences (Heckman,
Ichimura and Todd, 1997).
"""

import numpy as np

from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.two_way import two_way
from jaxuplift.numerics.linalg import mean, ratio


def period_slopes(
    z: np.ndarray, residual: np.ndarray, grid: Grid, level: np.ndarray, half: np.ndarray
) -> np.ndarray:
    """Those slopes at each row, and last an intercept. They come from within the untested cells.

    They are shrunk by their split-half reliability, by Spearman and Brown's formula.
    """
    weight = grid.weight * ~grid.at_rows(grid.tested)
    explained = np.zeros(len(residual))

    def slopes(within: np.ndarray, weight: np.ndarray) -> np.ndarray:
        effects = two_way(grid.sums(weight * within**2), level)
        fitted = effects.fitted(grid.sums(weight * within * (residual - explained)))
        return fitted - fitted.mean(axis=1, keepdims=True)  # a region's own slope does no harm

    lines = np.zeros((len(residual), z.shape[1] + 1))
    for i, column in enumerate(z.T):
        within = grid.within_cells(column)
        first, second = (slopes(within, weight * (half == side)) for side in (0, 1))
        reliability = ratio(
            np.sum(grid.size * first * second), np.sum(grid.size * (first + second) ** 2) / 4
        )
        if reliability > 0:
            lines[:, i] = reliability * grid.at_rows(slopes(within, weight))
            lines[:, -1] -= lines[:, i] * mean(column, weight)
            explained += lines[:, i] * (column - mean(column, weight))
    return lines
