"""What an export may hold besides a panel's own rows, and would make its lift wrong."""

import re
from collections.abc import Collection

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import label_key
from jaxuplift.data.status import warn
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.absent import rows_by_cell, zeros_of
from jaxuplift.designs.panel.grid import FEWEST_EARLIER, cells_of_rows, on_the_grid
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.numerics.values import put
from jaxuplift.reading.reports.levels import TOTALS

_TOTAL = re.compile(r"\b(sub)?totals?\b")
_ROUNDED = 0.005  # of a sum, whose parts an export may have rounded
_MOST_COPIES = 3  # rows in the usual cell: with more, equal values are one price and no copies
_BY_CHANCE = 1e-6


def refuse_total_region(data: SeparateLabels) -> None:
    """A region is the total by its name, or by being the sum of the others in every period."""
    regions = data.encoding.populations
    totals = [r for r in regions if label_key(r) in TOTALS or _TOTAL.search(label_key(r))]
    if data.outcomes is not None and not totals:
        sums = on_the_grid(data, np.asarray(data.outcomes.weight) * np.asarray(data.outcomes.label))
        largest = np.abs(sums).sum(axis=1).argmax()
        of_largest = sums[largest]
        others = sums.sum(axis=0) - sums[largest]
        is_sum = np.allclose(others[of_largest != 0], of_largest[of_largest != 0], _ROUNDED, 0)
        totals = [regions[largest]] * bool(
            is_sum and np.count_nonzero(of_largest) >= FEWEST_EARLIER
        )
    if totals:
        raise ValueError(
            f"The rows of {checks.show(totals)} are totals of the other regions, and would count "
            "them twice. Remove the Total rows from both tables."
        )


def refuse_repeated_totals(data: SeparateLabels) -> None:
    """Several rows in a cell are customers, unless they are copies or fill whole periods twice."""
    rows = rows_by_cell(data)
    table = data.table_of("outcomes")
    if rows.max() < 2 or np.median(rows[rows > 0]) > _MOST_COPIES:
        return
    counted = np.asarray(table.weight) > 0
    cell = cells_of_rows(data, "outcomes")[counted]
    y = np.asarray(table.label)[counted]
    one_value = put(y, cell, rows.size)
    shares = np.unique(one_value[rows.ravel() > 0], return_counts=True)[1] / np.sum(rows > 0)
    by_chance = (shares @ shares) ** np.sum(rows[rows > 1] - 1)
    are_copies = np.all(y == one_value[cell]) and (by_chance < _BY_CHANCE or shares.max() < 0.01)
    most = rows.max(axis=0)
    are_whole_periods = most[most > 0].min() == 1 and np.all((rows == 0) | (rows == most))
    if are_copies or are_whole_periods:
        region, period = np.argwhere(rows > 1)[0]
        raise ValueError(
            f"The outcomes look like one total for each cell, but {np.sum(rows > 1):,} cell(s) "
            f"have duplicate rows, such as {data.encoding.populations[region]!r} in the period "
            f"{data.encoding.strata[0].levels[period]!r}. Remove the repeats, with drop_duplicates "
            "in pandas. If they are different sales, add them up with groupby."
        )


def refuse_other_outcomes(data: SeparateLabels, unlisted: Collection[str]) -> None:
    """A shared column is a feature by default. One of whole cells may be a second outcome.

    `unlisted` are the features that the user has not named.
    """
    name, table = next(iter(data.tables().items()))
    marks = data.table_of(name).tested
    encoding = data.encoding
    counted = (np.asarray(table.weight) > 0) & ~np.asarray(marks, bool)
    if not unlisted or not counted.any():
        return
    cell = cells_of_rows(data, name)[counted]
    x = np.asarray(table.x)[counted]
    region, period = np.divmod(cell, len(encoding.strata[0].levels))

    def varies_within(group: np.ndarray) -> np.ndarray:
        example = put(np.arange(len(x)), group, group.max() + 1)
        return np.sum(x != x[example[group]], axis=0) > 0

    of_cells = ~varies_within(cell) & varies_within(region) & varies_within(period)
    sources = encoding.sources()
    names = [sources[i] for i in np.flatnonzero(of_cells) if sources[i] in unlisted]
    if names:
        raise ValueError(
            f"The column(s) {checks.show(dict.fromkeys(names))} have a value for each region and "
            "period, and would be adjusted for. If the test can change them, as it does orders or "
            "visits, that would hide its lift: pass features=[]. If it cannot, list them in "
            "controls=."
        )


def check_declared_zeros(data: SeparateLabels) -> None:
    rows = rows_by_cell(data)
    if panel_of(data).rows == "fixed" and rows.max() > 1:
        raise ValueError(
            'absent=0 says that a cell with no row had no customers, and rows="fixed" that their '
            "number says nothing. Pass one of the two."
        )
    missing = (rows == 0) & ~zeros_of(rows > 0) & np.outer(rows.any(axis=1), rows.any(axis=0))
    if missing.any():
        regions = (data.encoding.populations[r] for r in np.flatnonzero(missing.any(axis=1)))
        warn(
            f"The records of the region(s) {checks.show(regions)} start late or end early, by too "
            f"long for a run of zeros, so those {missing.sum():,} cell(s) stay missing despite "
            "absent=0. If they are zeros too, give each a row."
        )
