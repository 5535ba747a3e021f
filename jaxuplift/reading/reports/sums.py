"""A report's rows, added up over the bands that the encoding does not tell apart."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.reading.matching import row_keys
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.levels import level_codes, split_by


class Cut(NamedTuple):
    """How the rows of a report fall into cells."""

    cell: np.ndarray  # of each row, or -1
    cells: int
    added: list[Any]  # the columns that may split a cell into different people


class Totals(NamedTuple):
    treated: np.ndarray  # (cells, treatments): a count, or a rate times the people
    people: np.ndarray  # 0 where the rate is not known
    noise_variance: np.ndarray


def summed(report: Cells, cut: Cut) -> Totals:
    counted = report.shown
    _refuse_duplicates(report, cut, counted)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(cut.cell[counted], values[counted], cut.cells)

    if report.noise is None:
        treated, noise = report.values * report.people[:, None], np.zeros(len(counted))
    else:
        treated, noise = report.values, report.noise
    return Totals(np.column_stack([*map(total, treated.T)]), total(report.people), total(noise**2))


def _refuse_duplicates(report: Cells, cut: Cut, counted: np.ndarray) -> None:
    added = [] if report.out_of is None else cut.added  # or else the rates have no weights
    (part,) = split_by([cut.cell], [report.keys], added)
    repeats = counted & (np.bincount(part, counted)[part] > 1)
    if not repeats.any():
        return
    found = (
        f"The report has duplicate cells: {repeats.sum():,} rows repeat one, such as "
        f"{report.first_of(repeats)}."
    )
    if not (columns := _splitting_columns(report, part, repeats)):
        raise ValueError(f"{found} No other column tells them apart. Remove the repeats.")
    weights = ", with their people as out_of=" * (report.out_of is None)
    raise ValueError(
        f"{found} They differ in {checks.show(columns)}. If those rows count different people, as "
        f"age groups do, pass bands={checks.show(columns)} to cells{weights}. If they may count "
        "the same people again, as days and ads do, export the report without that breakdown. If "
        "they are several treatments, give each a column."
    )


def _splitting_columns(report: Cells, part: np.ndarray, repeats: np.ndarray) -> list[Any]:
    """The few columns that it takes to tell the repeated rows apart.

    Metrics do that too, so numbers are dropped first, and columns of many levels before others.
    """
    keys = report.keys[np.flatnonzero(repeats).tolist()]
    codes = {column: level_codes([keys], column)[1][0] for column in keys.columns}

    def distinct_rows(columns: list[Any]) -> int:
        return row_keys(np.column_stack([part[repeats], *(codes[c] for c in columns)]))[0].max()

    kept, most = keys.columns, distinct_rows(keys.columns)
    for column in sorted(kept, key=lambda c: (keys.schema[c].is_numeric(), codes[c].max()))[::-1]:
        if distinct_rows(others := [c for c in kept if c != column]) == most:
            kept = others
    return kept
