"""A panel's cells as sums. A campaign may bring customers, so their number is an outcome too."""

import numpy as np

from jaxuplift.data.tables import Data, SeparateLabels, Table
from jaxuplift.designs.panel.absent import check_absent, rows_by_cell, zero_cells
from jaxuplift.designs.panel.adjusting import fit_rates_for_cells
from jaxuplift.designs.panel.comparison import Comparison, PanelRowRates, compared
from jaxuplift.designs.panel.grid import Grid, grid_of, on_the_grid
from jaxuplift.designs.panel.launches import delivery
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.designs.panel.two_way import two_way
from jaxuplift.designs.panel.untested import untested_rows
from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rates.result import Rates


def counts_rows(data: SeparateLabels) -> bool:
    """Whether the cells' sums are compared, in place of their means."""
    return panel_of(data).rows != "fixed" and sizes_change(data)


def sizes_change(data: SeparateLabels) -> bool:
    """Whether any region's number of rows does. If not, the cells' means say what their sums do."""
    size = on_the_grid(data, np.asarray(data.outcome_table().weight, float))
    changes = (size > 0) & (size < (1 - ROUNDING) * size.max(axis=1, keepdims=True))
    return bool(changes.any()) or zero_cells(data) is not None


def comparison_of_sums(given: Data, fitted: Rates) -> Comparison:
    """Each row's values are multiplied by its cell's people, so that their means are the sums.

    A cell with no customer gets one row of zeros.
    """
    data = given.sample
    source = given.source("outcomes")
    if rows_by_cell(data).max() > 1:  # totals were checked when they were read
        check_absent(data)
    zeros = zero_cells(data)
    grid = grid_of(data, zeros)
    rows = source.sample.counted()._replace(weight=grid.weight)
    rates = fit_rates_for_cells(source, rows, fitted, grid, data.encoding)[1]
    is_zero = np.zeros_like(grid.tested) if zeros is None else zeros.is_zero[:, grid.periods]

    def extended(values: Values, fill: float = 0) -> np.ndarray:
        return np.concatenate([values, np.full((is_zero.sum(), *values.shape[1:]), fill)])

    cells = grid._replace(
        cell=np.append(grid.cell, np.flatnonzero(is_zero)),
        weight=extended(grid.parts(), 1),
        size=1.0 * ((grid.size > 0) | is_zero),
        unit=1.0,
    )
    people = grid.unit * grid.size
    rate = extended(rates.value)
    y = cells.at_rows(people) * extended(source.calibrated(_outcomes)[:, 0])
    if not grid.tested.any():
        # These rates are their own instrument, which must not share the count's noise.
        usual = ratio(people.sum(axis=1), cells.size.sum(axis=1))
        people = two_way(ratio(cells.size, usual[:, None]), usual).fitted(ratio(people.T, usual).T)
        rate[len(rows.x) :] = delivery(data).amounts[:, grid.periods][is_zero]
    reached = cells.at_rows(people)
    summed = PanelRowRates(
        fitted,
        extended(rates.group),
        reached[:, None] * rate,
        reached[:, None, None] ** 2 * extended(rates.own_bias),
        people=extended(reached[: len(rows.x)]),
    )
    both = np.column_stack([y, summed.value])
    explained, slope_errors = _explained(data, rows, grid, cells.means(both))
    both = both - cells.at_rows(explained)
    comparison = compared(cells, summed, y, both[:, 0], both[:, 1:], slope_errors)
    thinning = np.broadcast_to(source.thinning(grid.weight), grid.weight.shape)
    return comparison._replace(thinning=extended(thinning, 1))


def _outcomes(rows: Table) -> np.ndarray:
    return np.asarray(rows.label, float)[:, None]


def _explained(
    data: SeparateLabels, rows: Table, grid: Grid, sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What the columns of whole cells, such as a price, explain of regions by periods by values.

    A line in each is fitted to the untested cells, per usual customer. The columns of single
    customers are left alone, since the campaign may change who comes. Also returns the
    errors of the first value's lines.
    """
    x = np.asarray(rows.x, float)
    recorded = grid.size > 0
    if not x.size:
        return 0 * sums, sums[:, :, :0]
    x = x - x[grid.weight > 0].mean(axis=0)
    z = ratio(x, x[grid.weight > 0].std(axis=0))
    of_cells = np.abs(grid.within_cells(z)[grid.weight > 0]).max(axis=0) < ROUNDING
    by_cell = grid._replace(
        cell=np.flatnonzero(recorded),
        weight=np.ones(recorded.sum()),
        size=1.0 * recorded,
        tested=grid.tested & recorded,
    )
    usual = ratio(grid.size.sum(axis=1), recorded.sum(axis=1))[:, None, None]
    per_customer = ratio(sums, usual)[recorded]
    columns = Columns(of_cells * grid.means(z)[recorded], of_cells)
    untested = untested_rows(columns, per_customer[:, 0], by_cell)
    untested.check_controls(data.encoding)
    explained = by_cell.sums(untested.within @ untested.slopes(per_customer))
    return usual * explained, usual * untested.slope_errors(per_customer[:, 0])
