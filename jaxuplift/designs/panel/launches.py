"""Which cells of a panel were tested: those that are marked, or else those from a launch on."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.grid import (
    FEWEST_CONTROLS,
    Grid,
    cells_of_rows,
    has_rate,
    nearest_earlier,
)
from jaxuplift.designs.panel.steps import common_step
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import as_columns
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import CellRates, PanelRates

# Of the usual amount. Stray delivery is far below this, and a test's lowest tier far above it. An
# amount below it still counts in the rates, so the lift per unit is right either way.
_TRIFLING = 0.05
_CLEAR = 4.0  # standard errors of a running budget's noise, by which a region's test stands out


class Delivery(NamedTuple):
    """The treatment side, by region and period."""

    is_listed: np.ndarray
    amounts: np.ndarray  # (regions, periods, treatments): the rates' mean size, in any direction
    marks: np.ndarray | None  # the user's, or with no tested= whether there was any exposure


def delivery(data: SeparateLabels) -> Delivery:
    shape = len(data.encoding.populations), len(data.encoding.strata[0].levels)
    if data.rates is None:
        table = data.both()[1]
        marks = data.table_of("treatments").tested
        counted = np.asarray(table.weight) > 0
        cell = cells_of_rows(data, "treatments")[counted]
        rate = np.asarray(table.label)[counted]
        marks = None if marks is None else np.asarray(marks)[counted]
    else:
        assert data.rates.units is not None
        assert isinstance(data.rates.model, CellRates | PanelRates)
        region, period = np.asarray(data.rates.units.keys).T
        cell = region * shape[1] + period
        rate = np.asarray(data.rates.model.rate)
        marks = marks_in_file(data.rates, data.encoding)
    cells = shape[0] * shape[1]
    # Not by weight: in a long table's sample, a rare exposure may stand for itself alone.
    rows = np.bincount(cell, minlength=cells)
    amounts = ratio(group_sums(np.abs(as_columns(rate), dtype=float), cell, cells), rows[:, None])
    if marks is not None:
        marks = marks_by_cell(marks, cell, cells, data.encoding.tested).reshape(shape)
    return Delivery(rows.reshape(shape) > 0, amounts.reshape(*shape, -1), marks)


def marks_in_file(rates: Rates, encoding: Encoding) -> np.ndarray | None:
    """Rates that were fitted with no `tested` mark the exposures, which are another thing."""
    are_alike = (encoding.tested is None) == (rates.encoding.tested is None)
    marks = rates.units and rates.units.tested
    return np.asarray(marks) if are_alike and marks is not None else None


def marks_by_cell(marks: np.ndarray, cell: np.ndarray, cells: int, column: Any) -> np.ndarray:
    """Whether any row of each cell is marked. By a `column`, all of them or none must be."""
    marked, rows = (np.bincount(cell, weight, cells) for weight in (marks, None))
    if column is not None and (mixed := np.sum((marked > 0) & (marked < rows))):
        raise ValueError(
            f"Column {column!r} (tested=) is both yes and no in {mixed:,} cell(s). It must mark a "
            "whole region in a period."
        )
    return marked > 0


def tested_cells(data: SeparateLabels, of_outcomes: np.ndarray | None) -> np.ndarray | None:
    """Regions by periods, or None if the budget is always on. `of_outcomes` are marks by row."""
    treated = delivery(data)
    column = data.encoding.tested
    shape = treated.is_listed.shape
    counted = (np.asarray(data.outcome_table().weight) > 0) & has_rate(data)
    cell = cells_of_rows(data, "outcomes")[counted]
    if column is None:
        region = cell // shape[1]
        outcome = np.asarray(data.outcome_table().label)[counted]
        sums, rows = (np.bincount(region, per_row, shape[0]) for per_row in (np.abs(outcome), None))
        return _from_launches(data, treated, ratio(sums, rows))

    marks = np.zeros(shape, bool) if treated.marks is None else treated.marks
    is_known = treated.is_listed & (treated.marks is not None)
    has_rows = np.bincount(cell, minlength=marks.size).reshape(shape) > 0
    if of_outcomes is not None:
        per_row = marks_by_cell(of_outcomes[counted], cell, marks.size, column).reshape(shape)
        marks = marks | per_row
        is_known = is_known | has_rows
    return None if marks[has_rows].all() else with_unknown_marks(marks, is_known)


def with_unknown_marks(marks: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """A cell with no row is tested if both neighbours are, or one and most tested regions."""
    before, after = (
        np.take_along_axis(marks[:, way], nearest_earlier(is_known[:, way]), axis=1)[:, way]
        for way in (slice(None), slice(None, None, -1))
    )
    among = is_known & marks.any(axis=1, keepdims=True)
    is_on = 2 * np.sum(marks & among, axis=0) >= among.sum(axis=0)
    return np.where(is_known, marks, np.where(is_on, before | after, before & after))


def is_material(amounts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each of some amounts, as regions by periods by treatments, is more than a trifle.

    A trifle is small beside that treatment's usual amount, and also for a region of its size.
    """

    def is_small(values: np.ndarray) -> np.ndarray:
        return values <= _TRIFLING * _usual(values.reshape(-1, values.shape[2]))

    return ~(is_small(amounts) & is_small(ratio(amounts, sizes[:, None, None])))


def _usual(amounts: np.ndarray) -> np.ndarray:
    """Each column's median by amount, which no number of trifles can move."""
    ordered = np.sort(amounts, axis=0)
    middle = np.argmax(2 * np.cumsum(ordered, axis=0) >= ordered.sum(axis=0), axis=0)
    return ordered[middle, np.arange(len(middle))]


def last_amount(amounts: np.ndarray, noise: float) -> int:
    """The last period whose amount is more than a trifle, and than a running budget's `noise`.

    If that noise could hide half the usual amount, no end can be told.
    """
    usual = _usual(np.abs(amounts)[:, None])[0]
    counts = np.abs(amounts) > max(_TRIFLING * usual, _CLEAR * noise)
    return int(np.flatnonzero(counts)[-1]) if usual > 2 * _CLEAR * noise else len(amounts)


def cells_of_each(added: np.ndarray, grid: Grid, outcome: np.ndarray) -> np.ndarray:
    """Regions by periods by treatments: the tested cells, from that treatment's own launch on.

    `added` are the rates less their prediction. A tested cell of no treatment is one of all.
    """
    tested = grid.tested[:, :, None]
    untested = ((grid.size > 0) & ~grid.tested)[:, :, None]
    sizes = ratio(np.sum(grid.size * np.abs(outcome), axis=1), grid.size.sum(axis=1))
    launched = np.maximum.accumulate(is_material(tested * np.abs(added), sizes), axis=1)
    noise = ratio(np.sum(untested * added**2, axis=1), untested.sum(axis=1))
    stands_out = np.sum(tested * added, axis=1) ** 2 > _CLEAR**2 * noise * tested.sum(axis=1)
    owned = launched & stands_out[:, None]
    return tested & (owned | ~owned.any(axis=2, keepdims=True))


def _from_launches(data: SeparateLabels, treated: Delivery, sizes: np.ndarray) -> np.ndarray | None:
    assert treated.marks is not None
    is_recorded = treated.is_listed.any(axis=1)
    first = treated.is_listed.argmax(axis=1)

    def is_on_at_first(exposed: np.ndarray) -> bool:
        return bool(exposed[np.arange(len(first)), first].sum() > is_recorded.sum() / 2)

    exposed = treated.marks & is_material(treated.amounts, sizes).any(axis=2)
    # A budget that grew from next to nothing in every region has had no launch.
    has_controls = np.sum(is_recorded & ~exposed.any(axis=1)) >= FEWEST_CONTROLS
    if not is_on_at_first(exposed if has_controls else treated.marks):
        return np.maximum.accumulate(exposed, axis=1)
    for name, amounts in zip(data.encoding.treatments, treated.amounts.T, strict=True):
        step = common_step(amounts.T, treated.is_listed)
        if step is not None:
            raise ValueError(
                f"A budget was running from the first period, and some regions changed {name!r} "
                f"together in the period {data.encoding.strata[0].levels[step]!r}. That looks like "
                "a test, so pass tested=, a yes/no column that marks its cells. If there was no "
                "test, mark every cell: the budget is then measured by its ups and downs."
            )
    return None
