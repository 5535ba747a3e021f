"""The untested rows, from which alone a panel learns what x does to the outcome."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.designs.panel.comparison import without_effects
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.levels import levels
from jaxuplift.designs.panel.two_way import TwoWay, two_way
from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.least_squares import gram_inverse, regression_slopes
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.values import Values

_ABSORBED = 1e-6  # of a column's variance: with less left by the effects, it describes them
_MOVED = 1e-3  # and with more in a tested row, it has changed there
_FEW_ROWS = 0.01  # of the tested rows: a rarer level of people may be there alone by chance


def plain_effects(grid: Grid, y: np.ndarray) -> TwoWay:
    """By plain least squares, over the untested rows."""
    return two_way(grid.size * ~grid.tested, levels(grid.means(y), grid.size, grid.tested))


class Untested(NamedTuple):
    grid: Grid
    effects: TwoWay
    weight: np.ndarray
    z: np.ndarray
    within: np.ndarray  # what the effects leave of z
    varies: np.ndarray  # whether they leave anything of each column

    def slopes(self, values: np.ndarray) -> np.ndarray:
        columns = self.within * self.varies
        return np.asarray(regression_slopes(columns, self.weight, self.residuals(values)))

    def residuals(self, values: np.ndarray) -> np.ndarray:
        return without_effects(values, self.grid, self.effects)

    def of_cells(self) -> np.ndarray:
        """Whether each column is the same throughout every cell, as a price is."""
        return mean(self.grid.within_cells(self.z) ** 2, self.grid.weight) <= _ABSORBED

    def of_people(self) -> np.ndarray:
        """Whether each column varies within the untested cells."""
        return self.varies & (mean(self.grid.within_cells(self.z) ** 2, self.weight) > _ABSORBED)

    def slope_errors(self, values: np.ndarray) -> np.ndarray:
        """What the errors of the slopes on `of_cells` put into the cells, as independent patterns.

        No placebo shows them if the column moves with the test. They are clustered by region.
        """
        grid = self.grid
        chosen = self.varies & self.of_cells()
        if not chosen.any():
            return np.zeros((*grid.size.shape, 0))
        columns = self.within[:, chosen]
        scores = self.weight * (self.residuals(values) - self.within @ self.slopes(values))
        pulls = grid.sums(scores[:, None] * columns).sum(axis=1) @ gram_inverse(
            columns, self.weight
        )
        return grid.means(columns) @ np.linalg.qr(pulls).R.T

    def check_controls(self, encoding: Encoding) -> None:
        """What a column does to the outcome cannot be learned if only the tested cells show it."""
        is_tested = (self.grid.weight > 0) & (self.weight == 0)
        is_level = mean(self.within**2, self.weight) <= _ABSORBED
        moves = mean(1.0 * (self.within**2 > _MOVED), self.grid.weight * is_tested)
        stuck = np.flatnonzero(is_level & (moves > np.where(self.of_cells(), 0, _FEW_ROWS)))
        names = [encoding.sources()[i] for i in stuck if i >= len(encoding.names)]
        if names:
            raise ValueError(
                f"The control(s) {checks.show(dict.fromkeys(names))} vary only in the tested "
                "cells, so their effect cannot be told from the test's. Pass them as further "
                "treatments, in the report. Or leave them out of controls=, and the lift is that "
                "of both."
            )

    def effects_on(self, values: Values) -> np.ndarray:
        """Those of the regions and periods, fitted beside a line on x."""
        left = np.asarray(values) - self.z @ self.slopes(np.asarray(values))
        return left - self.residuals(left)


def untested_rows(columns: Columns, y: np.ndarray, grid: Grid) -> Untested:
    effects = plain_effects(grid, y)
    z = np.asarray(columns.z, float)
    weight = grid.weight * ~grid.at_rows(grid.tested)
    within = without_effects(z, grid, effects)
    varies = np.asarray(columns.nonlinear) & (mean(within**2, weight) > _ABSORBED)
    return Untested(grid, effects, weight, z, within, varies)
