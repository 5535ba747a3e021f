"""Which cell each row of a report, and of the outcomes, falls in."""

import itertools
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label, beyond, distinct, label_key, positions, unique
from jaxuplift.data.status import warn
from jaxuplift.numerics.groups import row_keys
from jaxuplift.reading.building import RawTable
from jaxuplift.reading.columns import FrameEncoding, encode
from jaxuplift.reading.matching import check_bands
from jaxuplift.reading.populations import DROPPABLE, spelled_once
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.levels import TOTALS, UNKNOWN, split_by
from jaxuplift.reading.series import read_labels

# An unlisted population is a slip, and no holdout, if it has at most so many rows and this part of
# those of the smallest listed one.
_STRAY_ROWS = 5
_STRAY_PART = 0.1


class _Places(NamedTuple):
    """What decides the cell of each of some rows."""

    x: np.ndarray  # the encoded features and controls that the report has
    codes: np.ndarray  # of the population and then each stratum, among the labels of both tables


class Outcomes(NamedTuple):
    """The outcome rows, which show where there are people."""

    frame: nw.DataFrame
    cell: np.ndarray
    weight: np.ndarray


class Cut(NamedTuple):
    """The cells that either table has, and how the rows fall into them."""

    used: list[Any]  # the columns that tell the cells apart, beginning with the population
    added: list[Any]  # the columns that may split a cell into different people
    x: np.ndarray  # (cells, columns), encoded
    labels: list[np.ndarray]  # of each cell: its population, and then each stratum
    cell: np.ndarray  # of each row of the report, or -1
    outcomes: Outcomes | None

    @property
    def cells(self) -> int:
        return len(self.x)


def cut_into_cells(
    report: Cells,
    outcomes: tuple[nw.DataFrame, RawTable] | None,
    encoding: FrameEncoding,
    used: list[Any],
    added: list[Any],
) -> Cut:
    if not added and report.absent_rate is None:  # only what the report lacks needs them
        outcomes = None
    labels, sides = _places(report, outcomes and outcomes[1], encoding, used[0])
    codes = row_keys(*map(np.column_stack, sides))
    rows = None
    if outcomes is not None:
        frame = outcomes[0]
        values, name = outcomes[1].weight
        rows = Outcomes(frame, codes[1], np.asarray(checks.weights(values, len(frame), name)))
        if report.absent_rate is not None:
            _check_unlisted(labels, sides[0], sides[1], encoding)
    first = np.unique(np.concatenate(codes), return_index=True)[1]
    x, position = (np.concatenate(parts)[first] for parts in zip(*sides, strict=True))
    of_cells = [known[of_column] for known, of_column in zip(labels, position.T, strict=True)]
    return Cut(used, added, x, of_cells, _cell_of_every_row(report, codes[0], rows, used), rows)


def _places(
    report: Cells, outcomes: RawTable | None, encoding: FrameEncoding, population: str
) -> tuple[list[np.ndarray], list[_Places]]:
    """The labels that the codes stand for, and the places of the shown rows and any outcomes."""
    keys = report.shown_keys()
    x = [encode(encoding.shared(encoding.columns + encoding.controls), keys, "treatments")]
    if outcomes is not None:
        both = np.hstack([p for p in (outcomes.x.values, outcomes.controls) if p is not None])
        x.append(both[:, encoding.shared_columns()])

    def coded(j: int, column: Label) -> tuple[np.ndarray, list[np.ndarray]]:
        called = f"Column {column!r} of the report ({'a stratum' if j else 'the population'})"
        sides = [distinct(read_labels(keys, column, called), called)]
        known = spelled_once(sides[0][0])
        if outcomes is not None:
            sides.append(distinct(*(outcomes.population, *outcomes.strata)[j]))
            known += unique(beyond(sides[1][0], known))
        return np.array(known, object), [positions(of_side, known)[rows] for of_side, rows in sides]

    columns = [population, *(stratum.name for stratum in encoding.strata)]
    labels, codes = zip(*itertools.starmap(coded, enumerate(columns)), strict=True)
    return [*labels], [*map(_Places, x, map(np.column_stack, zip(*codes, strict=True)))]


def _check_unlisted(
    labels: list[np.ndarray], report: _Places, outcomes: _Places, encoding: FrameEncoding
) -> None:
    """Labels and bands that the two tables write differently must not pass for unlisted ones."""
    nouns = ["population", *(f"{stratum.name!r} level" for stratum in encoding.strata)]
    if not encoding.populations:  # a batch may lack any of them
        columns = [*zip(nouns, labels, report.codes.T, outcomes.codes.T, strict=True)]
        for column in columns[:1] if encoding.is_panel else columns:  # periods have their own check
            _check_labels(*column)
    is_listed = np.isin(outcomes.codes[:, 0], report.codes[:, 0])
    if is_listed.any():
        check_bands(encoding, outcomes.x[is_listed], report.x)


def _check_labels(noun: str, labels: np.ndarray, report: np.ndarray, outcomes: np.ndarray) -> None:
    placed = np.array([not UNKNOWN.search(label_key(label)) for label in labels])
    spare = ~np.isin(report, outcomes) & placed[report]
    is_listed = np.isin(outcomes, report)
    rows = np.bincount(outcomes)
    new = np.unique(outcomes[~is_listed])
    if spare.mean() >= DROPPABLE and len(new):
        raise ValueError(
            f"The report's {noun}(s) {checks.show(labels[np.unique(report[spare])], 20)} have no "
            f"outcome rows, while the outcomes' {checks.show(labels[new], 20)} would count as "
            "unlisted. Spell them alike, or remove the former."
        )
    totals = [label for label in labels[new] if label_key(label) in TOTALS]
    if totals:
        raise ValueError(f"The outcomes have a row of totals, {checks.show(totals)}. Remove it.")
    fewest = rows[outcomes[is_listed]].min(initial=len(outcomes))
    stray = new[(rows[new] <= min(_STRAY_ROWS, _STRAY_PART * fewest)) & placed[new]]
    if len(stray):
        warn(
            f"The {noun}(s) {checks.show(labels[stray], 20)} count as unlisted, but have only "
            f"{rows[stray].sum():,} outcome row(s). If they are mistyped or totals, mend them."
        )


def _cell_of_every_row(
    report: Cells, shown_cell: np.ndarray, outcomes: Outcomes | None, used: list[Any]
) -> np.ndarray:
    """The encoding has not met the rows that are not shown, so they go by their labels."""
    if report.shown.all():
        return shown_cell
    frames = [report.keys] if outcomes is None else [report.keys, outcomes.frame]
    labels = split_by([np.zeros(len(frame)) for frame in frames], frames, used)
    by_label = np.full(sum(map(len, frames)), -1)
    if outcomes is not None:
        by_label[labels[1]] = outcomes.cell
    by_label[labels[0][report.shown]] = shown_cell
    cell = by_label[labels[0]]
    cell[report.shown] = shown_cell
    return cell
