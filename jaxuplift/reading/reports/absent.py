"""The rows that a report lacks. Platforms leave out those with no delivery."""

from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label
from jaxuplift.numerics.linalg import ratio
from jaxuplift.reading.column_types import MAX_LEVELS
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.levels import describe, is_unknown, level_codes, split_by
from jaxuplift.reading.reports.places import Cut
from jaxuplift.reading.reports.sums import Totals, without_people

_MATTERS = 0.005  # of the outcome rows: fewer in an absent band move the rates by less than that


def with_absent_cells(totals: Totals, report: Cells, cut: Cut) -> Totals:
    """Give each cell that only the outcomes have the unlisted rate, and the median size."""
    rate = report.absent_rate
    if rate is None or (outcomes := cut.outcomes) is None:
        return totals
    treated_somebody = cut.cell[without_people(report)]
    # Customers whom the shop could not place are in some listed cell, and not in an untreated one.
    unplaced = outcomes.cell[is_unknown(outcomes.frame, cut.used, empty=True)]
    absent = (totals.people == 0) & ~np.isin(
        np.arange(cut.cells), np.append(treated_somebody, unplaced)
    )
    people = np.where(absent, np.median(totals.people[totals.people > 0]), totals.people)
    treated = np.where(absent[:, None], rate * people[:, None], totals.treated)
    return totals._replace(treated=treated, people=people)


def with_absent_bands(totals: Totals, report: Cells, cut: Cut) -> Totals:
    """A sum that lacks a band lacks its people too, so its rate is that of the other bands.

    Where the outcomes have the band, their rows tell its share of the cell.
    """
    outcomes = cut.outcomes
    alike = [c for c in cut.added if outcomes and _is_cut_alike(report, outcomes.frame, c)]
    splitting = [c for c in cut.added if c in report.bands or _splits(report, cut, c)]
    _refuse_gaps(totals, report, cut, [c for c in splitting if c not in alike])
    if outcomes is None or not alike:
        return totals

    weight = outcomes.weight * ~is_unknown(outcomes.frame, alike, empty=True)

    def absent_rows(columns: list[Any]) -> np.ndarray:
        ours, theirs = split_by([cut.cell, outcomes.cell], [report.keys, outcomes.frame], columns)
        is_listed = ~np.isnan(report.people) | without_people(report)
        return ~np.isin(theirs, ours[is_listed]) & (totals.people[outcomes.cell] > 0) & (weight > 0)

    lacking = absent_rows(alike)
    rate = report.absent_rate
    if rate is not None:
        # A column that splits no cell may mean something else in the report, such as its last day.
        filled = absent_rows([c for c in alike if c in splitting])
        weights = (weight * rows for rows in (filled, 1))
        share = ratio(*(np.bincount(outcomes.cell, w, cut.cells) for w in weights))
        treated = (1 - share)[:, None] * totals.treated + (share * rate * totals.people)[:, None]
        totals = Totals(treated, totals.people, (1 - share) ** 2 * totals.noise_variance)
        lacking = lacking & ~filled
    part = np.average(lacking, weights=outcomes.weight)
    if part > _MATTERS:
        example = describe(outcomes.frame, [*cut.used, *alike], lacking.argmax())
        raise ValueError(
            f"The report is added up over {checks.show(alike)}, but lacks the rows of "
            f"{part:.1%} of the outcomes, such as "
            f"{example}. If they had no delivery, pass unlisted=0 and bands={checks.show(alike)} "
            "to cells. If the column means something else there, drop it from the report."
        )
    return totals


def _is_cut_alike(report: Cells, outcomes: nw.DataFrame, column: Label) -> bool:
    if column not in outcomes.columns or outcomes.get_column(column).n_unique() > MAX_LEVELS:
        return False
    _, (ours, theirs) = level_codes([report.keys, outcomes], column)
    return bool(np.isin(ours[report.shown & ~is_unknown(report.keys, [column])], theirs).all())


def _splits(report: Cells, cut: Cut, column: Label) -> bool:
    (part,) = split_by([cut.cell], [report.keys], [column])
    return len(np.unique(part[report.shown])) > len(np.unique(cut.cell[report.shown]))


def _refuse_gaps(totals: Totals, report: Cells, cut: Cut, bands: list[Any]) -> None:
    """Bands that the outcomes lack should be the same in every cell, unless they are nested."""
    bands = [band for band in bands if _is_crossed(report, cut, band)]
    if not bands:
        return
    rows = ~np.isnan(report.people) & (cut.cell >= 0) & ~is_unknown(report.keys, bands)
    (level,) = split_by([0 * cut.cell], [report.keys], bands)
    pairs = np.unique(np.column_stack([cut.cell, level])[rows], axis=0)
    lacks = np.bincount(pairs[:, 0], minlength=cut.cells) < len(np.unique(pairs[:, 1]))
    matters = totals.treated.any(axis=1) | (report.absent_rate != 0)
    short = report.shown & (lacks & matters & (totals.people > 0))[cut.cell]
    if short.any():
        raise ValueError(
            f"{report.share_of(short)} are in cells that lack a row for some level of "
            f"{checks.show(bands)}, such as {describe(report.keys, cut.used, short.argmax())}. If "
            "it had no delivery, its people are missing from the sum and the rate would be too "
            "high. Add the rows, with their people, which may be 0."
        )


def _is_crossed(report: Cells, cut: Cut, band: Label) -> bool:
    """Whether most levels occur in several populations, as ages do and towns do not."""
    codes = [level_codes([report.keys], column)[1][0] for column in (band, cut.used[0])]
    levels = np.unique(np.column_stack(codes)[report.shown], axis=0)[:, 0]
    return bool(np.mean(np.bincount(levels)[levels] > 1) > 0.5)
