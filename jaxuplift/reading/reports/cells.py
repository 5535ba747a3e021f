"""A platform's report as the treatment side: counts out of a total, or exact rates, by cell."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import require_columns
from jaxuplift.data.labels import fold, label_of
from jaxuplift.reading.roles import listed, refuse_lists
from jaxuplift.reading.series import read, read_numbers, required_frame

_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "all", "overall"}


@dataclasses.dataclass(frozen=True, repr=False)
class Cells:
    """The result of `cells`, for `from_frames`. Suppressed cells are left out."""

    keys: nw.DataFrame  # the columns that say which cell a row is
    treatments: tuple[str, ...]
    values: np.ndarray  # (cells, treatments): counts, or rates
    people: np.ndarray | None
    noise: np.ndarray | None  # (cells,): the standard deviation added to a count; None for rates

    def __repr__(self) -> str:
        columns = checks.show(self.keys.columns)
        return f"Cells({len(self.keys):,} by {columns}, of {list(self.treatments)})"

    def describe(self, row: int) -> str:
        named = self.keys[int(row) : int(row) + 1].rows(named=True)[0]
        return ", ".join(f"{column}={label_of(value)!r}" for column, value in named.items())


def cells(
    report: Any,
    count: str | Sequence[str] | None = None,
    out_of: str | None = None,
    *,
    rate: str | Sequence[str] | None = None,
    noise: float | str = 0.0,
) -> Cells:
    """The treatment side as a report with a row per cell. Pass it to `from_frames`.

    A cell is a population, or a population and some bands, such as region, age and sex.

    Args:
        count, out_of: the columns with the number treated and the number of people. With
            `dose=True` in `from_frames`, the count is of units, such as impressions.
        rate: in their place, the column with an exact rate in any unit, such as spend per head.
        noise: the standard deviation that was added to each count for privacy, or its column.

    `count` and `rate` may be lists, for several treatments. An empty value is a suppressed cell.

    >>> import pandas as pd
    >>> report = pd.DataFrame({"region": ["north", "south"], "reached": [900, 0], "people": 1000})
    >>> sales = pd.DataFrame({"region": ["north", "south"] * 2, "spend": [3.0, 1.0, 4.0, 2.0]})
    >>> ju.from_frames(sales, ju.cells(report, "reached", "people"), "spend", population="region")
    SeparateLabels(outcomes (4, 0), treatments (2, 0), populations ('north', 'south'))
    """
    frame, given = required_frame(report, "report"), count if rate is None else rate
    if (count is None) == (rate is None) or (count is not None and out_of is None):
        raise ValueError("Give count= with out_of=, or else rate=.")
    if rate is not None and np.any(noise != 0):
        raise ValueError("noise= is for counts. A rate is taken to be exact.")
    refuse_lists(out_of=out_of)
    if not isinstance(noise, str) and np.ndim(noise) == 0 and noise and noise in frame.columns:
        raise ValueError(
            f"noise={noise!r} may be a standard deviation or the name of a column. Give that "
            "column a name that is text."
        )
    names = tuple(listed(given))
    checks.within(len(names), 1, checks.MAX_TREATMENTS, "The number of treatments", closed=True)
    measures = [*names, *listed(out_of), *[noise] * isinstance(noise, str)]
    require_columns(measures, frame.columns, "The report")

    def numbers(column: str) -> np.ndarray:
        return read_numbers(frame, column, f"Column {column!r} of the report", gaps=True)

    values = np.column_stack([*map(numbers, names)])
    people = np.ones(len(frame)) if out_of is None else numbers(out_of)
    checks.refuse_rows(people < 0, f"Column {out_of!r} of the report", "a negative value")
    spread = (
        numbers(noise)
        if isinstance(noise, str)
        else np.full(len(frame), checks.numbers(noise, "noise"))
    )
    shown = np.flatnonzero((people > 0) & ~np.isnan(values).any(axis=1))
    if not len(shown):
        raise ValueError("Every cell of the report is empty or suppressed.")
    checks.within(spread[shown], 0, np.inf, "noise", closed=True)
    return Cells(
        frame.drop(measures)[shown.tolist()],
        names,
        values[shown],
        None if out_of is None else people[shown],
        spread[shown] if rate is None else None,
    )


def refuse_totals(report: Cells, outcomes: nw.DataFrame | None) -> None:
    """A row of totals would count its people twice, or pass for a population."""

    def texts(frame: nw.DataFrame | None, column: str) -> set[str]:
        if frame is None or column not in frame.columns:
            return set()
        return {fold(text) for text in read(frame.get_column(column)).texts}

    for column in report.keys.columns:
        found = texts(report.keys, column)
        if len(found) > 1 and (totals := (found & _TOTALS) - texts(outcomes, column)):
            raise ValueError(
                f"The report has a row of totals: column {column!r} holds {checks.show(totals)}, "
                "which no outcome row does. Remove the Total rows."
            )
