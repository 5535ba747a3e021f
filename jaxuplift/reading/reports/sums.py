"""A report's rows, added up to one rate for each cell, with its variance."""

from typing import NamedTuple

import numpy as np

from jaxuplift.reading.matching import row_keys
from jaxuplift.reading.reports.cells import Cells

# A cell's own rate decides its variance only if it rests on well over this many people. Otherwise
# a chance rate of 0 would pass for an exact one.
_PEOPLE_FOR_A_VARIANCE = 30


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
