"""A panel's outcome and rates, each less what x explains of it in the untested cells."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import inputs, population_columns
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.learner.columns import Columns, fit_columns
from jaxuplift.minimax.scaling import with_width
from jaxuplift.numerics.least_squares import gram_inverse, regression_slopes
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, local
from jaxuplift.panels.comparison import Comparison, PanelRowRates, compared, without_effects
from jaxuplift.panels.grid import Grid, grid_of
from jaxuplift.panels.levels import levels
from jaxuplift.panels.slopes import period_slopes
from jaxuplift.panels.two_way import TwoWay, two_way
from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.saved import CellRates, PanelRates, panel_rates_at
from jaxuplift.uplift.baseline import fit_baseline

_ABSORBED = 1e-6  # of a column's variance: with less left by the effects, it describes them
_MOVED = 1e-3  # and with more in a tested row, it has changed there
_FEW_ROWS = 0.01  # of the tested rows: a rarer level of people may be there alone by chance


class Adjusted(NamedTuple):
    grid: Grid  # or None, for rows that had no part in the estimates
    weight: np.ndarray
    rates: PanelRowRates
    y: np.ndarray
    outcome: np.ndarray
    treatment: np.ndarray
    columns: Columns
    fold: np.ndarray
    slope_errors: np.ndarray

    def comparison(self) -> Comparison:
        return compared(
            self.grid, self.rates, self.y, self.outcome, self.treatment, self.slope_errors
        )


def plain_effects(grid: Grid, y: np.ndarray) -> TwoWay:
    """By plain least squares, over the untested rows."""
    return two_way(grid.size * ~grid.tested, levels(grid.means(y), grid.size, grid.tested))


class Untested(NamedTuple):
    """The untested rows, from which alone a panel learns what x does to the outcome."""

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

    def slope_errors(self, values: np.ndarray) -> np.ndarray:
        """What the errors of those columns' slopes put into the cells, as independent patterns.

        No placebo shows them if the column moves with the test. They are clustered by region.
        """
        grid, chosen = self.grid, self.varies & self.of_cells()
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
        if names := [encoding.sources()[i] for i in stuck if i >= len(encoding.names)]:
            raise ValueError(
                f"The control(s) {checks.show(dict.fromkeys(names))} vary only in the tested "
                "cells, so their effect cannot be told from the test's. Pass them as further "
                "treatments, in the report. Or leave them out of controls=, and the lift is that "
                "of both."
            )

    def effects_on(self, values: np.ndarray) -> np.ndarray:
        """Those of the regions and periods, fitted beside a line on x."""
        left = values - self.z @ self.slopes(values)
        return left - self.residuals(left)


def untested_rows(columns: Columns, y: np.ndarray, grid: Grid) -> Untested:
    effects, z = plain_effects(grid, y), np.asarray(columns.z, float)
    weight, within = grid.weight * ~grid.at_rows(grid.tested), without_effects(z, grid, effects)
    varies = np.asarray(columns.nonlinear) & (mean(within**2, weight) > _ABSORBED)
    return Untested(grid, effects, weight, z, within, varies)


def adjusted_for_features(
    seed: Values, data: SeparateLabels, fitted: Rates, parameters: Parameters
) -> Adjusted:
    rows, grid = inputs(data, "outcomes"), parameters.unkept(lambda: grid_of(data))
    is_compared = parameters.by_place("is compared", lambda: grid.weight > 0)
    rows = rows._replace(weight=rows.weight * is_compared if grid is None else grid.weight)
    rates, y = row_rates(data, fitted, rows, grid, parameters), np.asarray(rows.label)
    described = parameters.overall("described", lambda: population_columns(rows, len(grid.size)))
    # A control of whole cells keeps its own scale, since the test may move it far beyond the rest.
    is_control = np.arange(rows.x.shape[1]) >= len(data.encoding.names)
    prices = parameters.overall(
        "controls of cells",
        lambda: (
            is_control & population_columns(rows._replace(population=grid.cell), grid.size.size)
        ),
    )
    columns = fit_columns(rows.x, rows.weight, described | prices, parameters=parameters)[1]
    columns = columns._replace(
        nonlinear=columns.nonlinear | with_width(prices & ~described, columns.z.shape[1])
    )
    fold, z = np.asarray(folds(seed, data, "outcomes", FOLDS)), np.asarray(columns.z, float)

    untested = parameters.unkept(lambda: untested_rows(columns, y, grid))
    varies = parameters.overall("varies", lambda: untested.varies)
    parameters.unkept(lambda: untested.check_controls(data.encoding))

    def line(name: str, values: np.ndarray) -> np.ndarray:
        return z @ parameters.overall(name, lambda: untested.slopes(values))

    treatment = rates.value - line("rates' line", rates.value)
    centre = parameters.overall("untested rate", lambda: mean(treatment, untested.weight))
    supplied = local(data.outcome_table().mean)
    outcome = y - (line("outcome's line", y) if supplied is None else supplied)
    if supplied is None and varies.any():
        left, counted = (
            parameters.unkept(lambda: untested.residuals(outcome)),
            parameters.unkept(lambda: untested.weight),
        )
        outcome = outcome - fit_baseline(columns.only(varies), left, counted, fold, parameters)

    of_people = parameters.overall(
        "of people", lambda: varies & (mean(grid.within_cells(z) ** 2, untested.weight) > _ABSORBED)
    )

    def lines_by_period() -> np.ndarray:
        level = levels(grid.means(y), grid.size, grid.tested)
        return period_slopes(z[:, of_people], grid.within_cells(outcome), grid, level, fold % 2)

    lines = parameters.by_place("lines by period", lines_by_period)
    outcome = outcome - np.sum(lines[:, :-1] * z[:, of_people], axis=1) - lines[:, -1]
    weight = np.asarray(rows.weight)
    errors = parameters.unkept(lambda: untested.slope_errors(y))
    return Adjusted(grid, weight, rates, y, outcome, treatment - centre, columns, fold, errors)


def row_rates(
    data: SeparateLabels, rates: Rates, rows: Table, grid: Grid, parameters: Parameters
) -> PanelRowRates:
    shared = np.array(data.encoding.shared_columns(), int)
    group = np.maximum(np.asarray(rows.unit if rows.cell is None else rows.cell), 0)
    assert isinstance(rates.model, CellRates | PanelRates)
    value, slope = panel_rates_at(
        rates.model, rows.x[:, shared], group, rows.population, rows.weight, parameters
    )
    share = parameters.by_place(
        "band's share of its cell", lambda: np.bincount(group, grid.parts())[group]
    )
    own_bias = (share[:, None] * slope)[:, None] * np.asarray(rates.errors.covariance)[group]
    return PanelRowRates(rates, group, np.where(rows.weight[:, None] > 0, value, 0), own_bias)
