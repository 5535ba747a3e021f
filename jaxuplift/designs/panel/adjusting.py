"""A panel's outcome and rates, each less what x explains of it in the untested cells."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import population_columns
from jaxuplift.data.sampling import FOLDS, folds, folds_by_identity
from jaxuplift.data.source import Source
from jaxuplift.data.tables import Data, Table
from jaxuplift.designs.panel.comparison import Comparison, PanelRowRates, compared
from jaxuplift.designs.panel.grid import Grid, grid_of
from jaxuplift.designs.panel.levels import levels
from jaxuplift.designs.panel.slopes import period_slopes
from jaxuplift.designs.panel.untested import Untested, untested_rows
from jaxuplift.learner.columns import Columns, ColumnScaling, fit_columns
from jaxuplift.minimax.scaling import with_width
from jaxuplift.numerics.groups import row_codes
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.values import Values
from jaxuplift.stages.baseline import Baseline, fit_baseline
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import (
    CellRates,
    PanelRates,
    panel_rates_at,
    profile_at,
    segment_means,
)


class RatesForCells(NamedTuple):
    """The rates, with what they need to know of the outcome table."""

    rates: Rates
    columns: np.ndarray  # the treatment side's, among the rows' own
    centres: Values  # by place: the mean of the rates' profile in the row's region
    share: Values  # by place: that of the row's band, in its cell

    def apply(self, rows: Table) -> PanelRowRates:
        """`rows` are counted."""
        return self.at(rows, profile_at(_model(self.rates), rows.x[:, self.columns]))

    def at(self, rows: Table, profile: Values) -> PanelRowRates:
        group = _groups(rows)
        centres, share = rows.from_places((self.centres, self.share))
        value, slope = panel_rates_at(_model(self.rates), group, profile - centres)
        covariance = np.asarray(self.rates.errors.covariance)[group]
        own_bias = (share[:, None] * slope)[:, None] * covariance
        return PanelRowRates(
            self.rates, group, np.where(rows.weight[:, None] > 0, value, 0), own_bias
        )


def _model(rates: Rates) -> CellRates | PanelRates:
    assert isinstance(rates.model, CellRates | PanelRates)
    return rates.model


def _groups(rows: Table) -> np.ndarray:
    """Each row's position among the rates."""
    return np.maximum(np.asarray(rows.unit if rows.cell is None else rows.cell), 0)


def fit_rates_for_cells(
    source: Source[Any], rows: Table, rates: Rates, grid: Grid, encoding: Encoding
) -> tuple[RatesForCells, PanelRowRates]:
    """The state, and the rates at the sample's counted `rows`."""
    columns = np.array(encoding.shared_columns(), int)
    profile = profile_at(_model(rates), rows.x[:, columns])
    centres = segment_means(profile, rows.weight, row_codes(rows.population[:, None]))
    group = _groups(rows)
    share = np.bincount(group, grid.parts())[group]
    state = RatesForCells(rates, columns, *source.by_place((centres, share)))
    return state, state.at(rows, profile)


class AdjustedRows(NamedTuple):
    table: Table  # as it was read
    weight: np.ndarray  # 0 where a row is not compared
    rates: PanelRowRates
    y: np.ndarray
    outcome: np.ndarray  # y, less what x explains of it
    treatment: np.ndarray  # (rows, treatments): the rates, likewise
    columns: Columns
    fold: np.ndarray


class _OutcomeFit(NamedTuple):
    """What x explains of the outcome."""

    line: np.ndarray | None  # None if the user has supplied a mean
    varies: np.ndarray  # the columns that the baseline sees
    baseline: Baseline | None
    of_people: np.ndarray  # those that have a slope in each period
    period_lines: np.ndarray  # by place: these slopes, and then an intercept

    def apply(self, rows: Table, columns: Columns, fold: np.ndarray) -> np.ndarray:
        z = np.asarray(columns.z, float)
        outcome = _less_line(rows, z, self.line)
        if self.baseline is not None:
            outcome = outcome - self.baseline.apply(columns.only(self.varies).z, fold)
        return _less_period_lines(
            outcome, z[:, self.of_people], rows.from_places(self.period_lines)
        )


def _less_line(rows: Table, z: np.ndarray, line: np.ndarray | None) -> np.ndarray:
    return np.asarray(rows.label) - (np.asarray(rows.mean) if line is None else z @ line)


def _less_period_lines(outcome: np.ndarray, z: np.ndarray, lines: np.ndarray) -> np.ndarray:
    return outcome - np.sum(lines[:, :-1] * z, axis=1) - lines[:, -1]


def _fit_outcome(
    source: Source[Any], rows: Table, columns: Columns, fold: np.ndarray, untested: Untested
) -> tuple[_OutcomeFit, np.ndarray]:
    """A line, the learner on what that leaves, and a line in each period on what is left then."""
    grid = untested.grid
    y = np.asarray(rows.label)
    line = untested.slopes(y) if rows.mean is None else None
    outcome = _less_line(rows, untested.z, line)
    baseline = None
    if rows.mean is None and untested.varies.any():
        left = untested.residuals(outcome)
        baseline, held_out = fit_baseline(
            columns.only(untested.varies), left, untested.weight, fold
        )
        outcome = outcome - held_out
    of_people = untested.of_people()
    z = untested.z[:, of_people]
    level = levels(grid.means(y), grid.size, grid.tested)
    lines = period_slopes(z, grid.within_cells(outcome), grid, level, fold % 2)
    state = _OutcomeFit(line, untested.varies, baseline, of_people, source.by_place(lines))
    return state, _less_period_lines(outcome, z, lines)


class _Adjustment(NamedTuple):
    is_compared: Values  # by place
    rates: RatesForCells
    scaling: ColumnScaling
    seed: Values
    outcome: _OutcomeFit
    on_rates: np.ndarray  # (columns, treatments): the rates' line
    untested_rate: np.ndarray  # (treatments,): the mean of what that leaves in the untested cells

    def apply(self, table: Table) -> AdjustedRows:
        rows = table.counted()
        rows = rows._replace(weight=rows.weight * rows.from_places(self.is_compared))
        rates = self.rates.apply(rows)
        columns = self.scaling.apply(rows.x)
        fold = np.asarray(folds_by_identity(self.seed, table, "outcomes"))
        outcome = self.outcome.apply(rows, columns, fold)
        treatment = rates.value - np.asarray(columns.z, float) @ self.on_rates - self.untested_rate
        y = np.asarray(rows.label)
        return AdjustedRows(
            table, np.asarray(rows.weight), rates, y, outcome, treatment, columns, fold
        )


class Adjusted(NamedTuple):
    source: Source[AdjustedRows]
    comparison: Comparison
    described: Values  # whether each column describes whole regions


def adjusted_for_features(seed: Values, data: Data, rates: Rates) -> Adjusted:
    """The outcome rows, and their comparison of the tested cells with the others."""
    table = data.source("outcomes")
    grid = grid_of(data.sample)
    rows = table.sample.counted()._replace(weight=grid.weight)
    for_cells, at_rows = fit_rates_for_cells(table, rows, rates, grid, data.encoding)
    described = population_columns(rows, len(grid.size))
    scaling, columns = _fit_scaling(rows, described, grid, data.encoding)
    fold = np.asarray(folds(seed, data.sample, "outcomes", FOLDS))

    y = np.asarray(rows.label)
    untested = untested_rows(columns, y, grid)
    untested.check_controls(data.encoding)
    outcome_fit, outcome = _fit_outcome(table, rows, columns, fold, untested)
    on_rates = untested.slopes(at_rows.value)
    treatment = at_rows.value - untested.z @ on_rates
    centre = mean(treatment, untested.weight)

    is_compared = table.by_place(grid.weight > 0)
    state = _Adjustment(is_compared, for_cells, scaling, seed, outcome_fit, on_rates, centre)
    sample = AdjustedRows(
        table.sample, grid.weight, at_rows, y, outcome, treatment - centre, columns, fold
    )
    source = _with_the_tables_means(table.map(state.apply, sample))
    sample = source.sample
    slope_errors = untested.slope_errors(y)
    comparison = compared(
        grid, sample.rates, sample.y, sample.outcome, sample.treatment, slope_errors
    )
    return Adjusted(source, comparison._replace(thinning=table.thinning(grid.weight)), described)


def _fit_scaling(
    rows: Table, described: Values, grid: Grid, encoding: Encoding
) -> tuple[ColumnScaling, Columns]:
    """A control of whole cells keeps its own scale: the test may move it far beyond the rest."""
    is_control = np.arange(rows.x.shape[1]) >= len(encoding.names)
    prices = is_control & population_columns(rows._replace(population=grid.cell), grid.size.size)
    scaler, columns = fit_columns(rows.x, rows.weight, described | prices)
    nonlinear = columns.nonlinear | with_width(prices & ~described, columns.z.shape[1])
    return ColumnScaling(scaler, nonlinear), Columns(columns.z, nonlinear)


def _compared_values(rows: AdjustedRows) -> np.ndarray:
    return np.column_stack([rows.y, rows.outcome, rows.treatment, rows.rates.value])


def _with_the_tables_means(source: Source[AdjustedRows]) -> Source[AdjustedRows]:
    """A comparison is of the cells' means, which a sample would know only roughly."""
    values = np.asarray(source.calibrated(_compared_values))
    treatment, rate = np.hsplit(values[:, 2:], 2)
    rates = source.sample.rates._replace(value=rate)
    return source.with_sample(
        source.sample._replace(
            y=values[:, 0], outcome=values[:, 1], treatment=treatment, rates=rates
        )
    )
