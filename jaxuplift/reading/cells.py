"""A platform's report as the treatment side: counts out of a total, or exact rates, by cell."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import require_columns
from jaxuplift.data.labels import fold, label_of
from jaxuplift.reading.matching import row_keys
from jaxuplift.reading.series import read, read_numbers, required_frame

_TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "all", "overall"}
# A cell's own rate decides its variance only if it rests on well over this many people. Otherwise
# a chance rate of 0 would pass for an exact one.
_PEOPLE_FOR_A_VARIANCE = 30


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
    if rate is not None and noise != 0:
        raise ValueError("noise= is for counts. A rate is taken to be exact.")
    names = (given,) if isinstance(given, str) else tuple(given or ())
    checks.within(len(names), 1, checks.MAX_TREATMENTS, "The number of treatments", closed=True)
    measures = [*names, *(column for column in (out_of, noise) if isinstance(column, str))]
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


class Summed(NamedTuple):
    """A report with one row for each cell that the encoding can tell apart."""

    rows: np.ndarray  # the first of the report's rows in each
    rate: np.ndarray  # (cells, treatments)
    variance: np.ndarray
    people: np.ndarray


def summed(report: Cells, used: np.ndarray, unused: np.ndarray, doses: bool) -> Summed:
    """`used` tells the cells apart. `unused` splits them further, by columns that rows have too."""
    (cell,), (finer,) = row_keys(used), row_keys(np.column_stack([used, unused]))
    cannot_add = finer if report.people is not None else cell
    if (repeats := np.bincount(cannot_add)[cannot_add] > 1).any():
        raise ValueError(
            f"The report has duplicate cells: {repeats.sum()} rows agree in the columns that it "
            f"shares with the outcomes, such as {report.describe(repeats.argmax())}. Remove "
            "repeats, or add up rows that count different people."
        )
    size = np.ones(len(cell)) if report.people is None else report.people
    rows, people = np.unique(cell, return_index=True)[1], np.bincount(cell, size)

    def per_head(totals: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(cell, column) for column in totals.T]) / people[:, None]

    if report.noise is None:
        rate = per_head(report.values * size[:, None])
        return Summed(rows, rate, 0 * rate, people)
    impossible = (report.values < 0) | ((report.values > size[:, None]) & (not doses))
    if (bad := impossible.any(axis=1) & (report.noise == 0)).any():
        row = bad.argmax()
        count = report.values[row, impossible[row].argmax()]
        raise ValueError(
            f"The cell {report.describe(row)} has a count of {count:g} out of {size[row]:g} "
            f"({bad.sum()} such cell(s)). If the counts are noised, declare noise= in cells. "
            "If they count impressions, pass dose=True to from_frames."
        )
    rate, added = per_head(report.values), per_head(report.noise[:, None] ** 2) / people[:, None]
    return Summed(
        rows, rate, _sampling_variance(rate, people[:, None], added, doses) + added, people
    )


def _sampling_variance(
    rate: np.ndarray, people: np.ndarray, added: np.ndarray, doses: bool
) -> np.ndarray:
    """π(1 - π)/n, or a Poisson count's π/n for a dose."""
    kept = np.clip(rate, 0, np.inf if doses else 1)
    own = kept if doses else kept * (1 - kept) * people / np.maximum(people - 1, 1)
    worth = 1 / (1 / people + 4 * added)  # the people whose exact count would be as precise
    trust = worth / (worth + _PEOPLE_FOR_A_VARIANCE)
    pooled = np.sum(worth * own, axis=0) / worth.sum() if people.max() > 1 else kept.var(axis=0)
    return (trust * own + (1 - trust) * pooled) / people
