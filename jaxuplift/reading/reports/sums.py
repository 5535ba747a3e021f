"""A report's rows, added up over the bands that the encoding does not tell apart."""

import collections
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import label_key
from jaxuplift.data.status import warn
from jaxuplift.numerics.groups import group_sums, row_keys
from jaxuplift.numerics.linalg import ratio
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.levels import is_unknown, level_codes, split_by
from jaxuplift.reading.reports.places import Cut

_TIE = 1e-12  # per head: where no band has a count, their people decide


class Totals(NamedTuple):
    treated: np.ndarray  # (cells, treatments): a count, or a rate times the people
    people: np.ndarray  # 0 where the rate is not known
    noise_variance: np.ndarray


def summed(report: Cells, cut: Cut) -> Totals:
    counted = report.shown | _unplaced(report, cut)
    _refuse_duplicates(report, cut, counted)
    shared_out, is_shared = _shared_among_bands(report, cut, counted)
    _check_counts_without_people(report, cut, counted | is_shared)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(cut.cell[counted], np.nan_to_num(values[counted]), cut.cells)

    if report.noise is None:
        treated = report.values * report.people[:, None]
        noise = np.zeros(len(counted))
    else:
        treated = report.values + shared_out
        noise = report.noise
    people = total(report.people) * ~_has_blank_part(report, cut)
    return Totals(np.column_stack([*map(total, treated.T)]), people, total(noise**2))


def _unplaced(report: Cells, cut: Cut) -> np.ndarray:
    """The rows that count people whom the platform could not place in a band.

    Those people are among the other bands' totals. So where the bands are added up, such a row adds
    to the count alone.
    """
    unplaced = ~report.shown & ~np.isnan(report.values).any(axis=1) & (report.noise is not None)
    if not (unplaced.any() and cut.added):
        return np.zeros_like(unplaced)
    unknown = (report.people == 0) | is_unknown(report.keys, cut.added)
    return unplaced & unknown & np.isin(cut.cell, cut.cell[report.shown])


def without_people(report: Cells) -> np.ndarray:
    """The rows that treated somebody, but do not say out of how many."""
    nobody = (report.people == 0) & (report.noise is not None)  # a rate of nobody is no loss
    return (np.isnan(report.people) | nobody) & np.nan_to_num(report.values).any(axis=1)


def _shared_among_bands(
    report: Cells, cut: Cut, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What each row gains from unknown bands that tell cells apart, and the rows that give it.

    People who were reached in an unknown band are among those of the known ones, in proportion to
    their counts. Left out, they would make every rate too low.
    """
    gained = np.zeros(report.values.shape)
    is_shared = np.zeros(len(counted), bool)
    if report.noise is None or not (left := without_people(report) & ~counted).any():
        return gained, is_shared
    lost = left & is_unknown(report.keys, cut.used[:1])
    if lost.any():
        raise ValueError(
            f"{report.share_of(lost)} count people whose population is not known, such as "
            f"{report.first_of(lost)}. Without them the rates are too low. Add them to the "
            "populations that they belong to, or remove them if they are outside all of those."
        )
    columns = [*cut.used, *cut.added]
    values = np.nan_to_num(report.values)
    unknown = np.column_stack([is_unknown(report.keys, [column]) for column in columns])
    weights = np.where(values > 0, values, _TIE * np.nan_to_num(report.people)[:, None])
    weights = weights * report.shown[:, None]
    for pattern in np.unique(unknown[left & unknown.any(axis=1)], axis=0):
        known = [column for column, is_lost in zip(columns, pattern, strict=True) if not is_lost]
        (group,) = split_by([0 * cut.cell], [report.keys], known)
        givers = left & np.all(unknown == pattern, axis=1) & np.isin(group, group[report.shown])
        given, totals = (
            group_sums(v, group, len(group)) for v in (givers[:, None] * values, weights)
        )
        gained += weights * ratio(given, totals)[group]
        is_shared |= givers
    return gained, is_shared


def _check_counts_without_people(report: Cells, cut: Cut, counted: np.ndarray) -> None:
    """A cell may lack its size. But a band that has none anywhere may be a name for "unknown"."""
    lost = without_people(report) & ~counted
    if not lost.any():
        return
    finding = (
        f"{report.share_of(lost)} have no people in {report.out_of!r}, such as "
        f"{report.first_of(lost)}."
    )
    for column in [*cut.used[1:], *cut.added]:
        level = level_codes([report.keys], column)[1][0]
        if report.noise is not None and not np.isin(level[lost], level[report.people > 0]).all():
            raise ValueError(
                f"{finding} No row of that {column!r} has any. If they are people whom the "
                "platform could not place, the other rates are too low: name their band Unknown. "
                "Otherwise fill in their people, or remove them."
            )
    warn(f"{finding} They are left out. Fill it in, or remove them if they are totals.")


def _has_blank_part(report: Cells, cut: Cut) -> np.ndarray:
    """For each cell. Small counts are the ones that get suppressed, so the rest would mislead."""
    blank = (report.people > 0) & ~report.shown & np.isin(cut.cell, cut.cell[report.shown])
    has_blank = np.isin(np.arange(cut.cells), cut.cell[blank])
    if not blank.any():
        return has_blank
    lost = np.isin(cut.cell, cut.cell[blank])
    message = (
        f"{report.share_of(lost)} are added up with a row that is blank or suppressed, such as "
        f"{report.first_of(blank)}, so the sums are not known and are left out. If a blank is "
        "next to none, pass unlisted=0 to cells. Or else keep the bands apart, in controls=."
    )
    if len(np.unique(cut.cell[report.shown & ~lost])) < 2:
        raise ValueError(message)
    warn(message)
    return has_blank


def _refuse_duplicates(report: Cells, cut: Cut, counted: np.ndarray) -> None:
    added = [] if report.out_of is None else cut.added  # or else the rates have no weights
    (part,) = split_by([cut.cell], [report.keys], added)
    repeats = counted & (np.bincount(part, counted)[part] > 1)
    if not repeats.any():
        return
    finding = (
        f"The report has duplicate cells: {repeats.sum():,} rows repeat one, such as "
        f"{report.first_of(repeats)}."
    )
    spellings = report.keys.get_column(cut.used[0]).filter(repeats.tolist()).unique().to_list()
    merged = _spelled_alike(spellings)
    if merged:
        raise ValueError(
            f"{finding} The labels {checks.show(merged)} differ only in case or spacing, so they "
            "count as one. If they are different populations, number them."
        )
    columns = _splitting_columns(report, part, repeats)
    if not columns:
        raise ValueError(f"{finding} No other column tells them apart. Remove the repeats.")
    weights = ", with their people as out_of=" * (report.out_of is None)
    raise ValueError(
        f"{finding} They differ in {checks.show(columns)}. If those rows count different people, "
        f"as age groups do, pass bands={checks.show(columns)} to cells{weights}. If they may count "
        "the same people again, as days and ads do, export the report without that breakdown. If "
        "they are several treatments, give each a column. If they are periods that the outcomes "
        "have too, pass period= to from_frames."
    )


def _spelled_alike(labels: list[Any]) -> list[Any]:
    counts = collections.Counter(map(label_key, labels))
    return sorted((label for label in labels if counts[label_key(label)] > 1), key=label_key)


def _splitting_columns(report: Cells, part: np.ndarray, repeats: np.ndarray) -> list[Any]:
    """The few columns that it takes to tell the repeated rows apart.

    Metrics do that too, so numbers are dropped first, and columns of many levels before others.
    """
    keys = report.keys[np.flatnonzero(repeats).tolist()]
    codes = {column: level_codes([keys], column)[1][0] for column in keys.columns}

    def distinct_rows(columns: list[Any]) -> int:
        return row_keys(np.column_stack([part[repeats], *(codes[c] for c in columns)]))[0].max()

    kept = keys.columns
    most = distinct_rows(keys.columns)
    for column in sorted(kept, key=lambda c: (keys.schema[c].is_numeric(), codes[c].max()))[::-1]:
        others = [c for c in kept if c != column]
        if distinct_rows(others) == most:
            kept = others
    return kept
