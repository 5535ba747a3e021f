"""What makes data a panel: the period as a stratum of its own kind, and the tested cells."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.arrays.tracing import host_only
from jaxuplift.arrays.values import as_columns
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, Stratum, require_columns
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import Known
from jaxuplift.panels.grid import grid_of, has_rate
from jaxuplift.reading.periods import check_cut_alike, periods_of
from jaxuplift.reading.populations import Given, are_nested
from jaxuplift.reading.series import read_labels, read_numbers


def with_period(
    encoding: Known, period: Any, region: Any, tested: Any, strata: Sequence[Any]
) -> Known:
    """The encoding of a panel, if it is one. One that is not new must be one already."""
    if period is None and not encoding.is_panel:
        if tested is not None:
            raise ValueError("tested= marks the cells of a panel, so it needs period=.")
        return encoding
    if strata:
        raise ValueError(
            "strata= cannot be combined with period=. A panel compares each region with its own "
            "past, which takes out any effect of a group of regions."
        )
    if not encoding.populations:
        encoding = dataclasses.replace(encoding, strata=(Stratum(period, role="period"),))
    elif not encoding.is_panel or period not in (None, encoding.strata[0].name):
        raise ValueError(
            f"period= is {period!r}, unlike in the encoding or the rates. Give the same period= "
            "where those are made."
        )
    tested = encoding.tested if tested is None else tested
    return dataclasses.replace(encoding, region=region, tested=tested)


def check_panel(encoding: Encoding, frames: Mapping[str, nw.DataFrame], rates: Any) -> None:
    """What can be told before any cell is built. The treatment side is the last frame."""
    if encoding.tested is not None and (rates is None or _marks_of(rates, encoding) is None):
        present = dict.fromkeys(column for frame in frames.values() for column in frame.columns)
        require_columns([encoding.tested], present, "Each table", " tested= needs it in one.")
    region: Any = encoding.region
    period: Any = encoding.strata[0].name
    sides = []
    for table, frame in frames.items():
        name = f"Column {period!r} of the {table} (the period)"
        once = frame.get_column(period).drop_nulls().unique().to_frame()
        sides.append(Given(read_labels(once, period, name), name))
    if rates is not None:
        sides.append(Given(np.array(encoding.strata[0].levels, object), "The rates' period"))
    labels = [*map(periods_of, sides)]
    regions = max(
        len(encoding.populations), *(f.get_column(region).n_unique() for f in frames.values())
    )
    cells = regions * max(map(len, labels))
    checks.refuse_past(checks.MAX_CELLS, cells, "cells, counting every region in every period,")
    if len(labels) == 2:
        check_cut_alike(*labels)


def _marks_of(rates: Any, encoding: Encoding) -> np.ndarray | None:
    """Rates that were fitted with no `tested` mark the exposures, which are another thing."""
    are_alike = (encoding.tested is None) == (rates.encoding.tested is None)
    return np.asarray(rates.units.tested) if are_alike and rates.units.tested is not None else None


def read_marks(frame: nw.DataFrame, column: Any, table: str) -> np.ndarray | None:
    """The column given as `tested`, if this table has it."""
    if column is None or column not in frame.columns:
        return None
    name = f"Column {column!r} of the {table} (tested=)"
    values = read_numbers(frame, column, name)
    checks.refuse_rows((values != 0) & (values != 1), name, "a value other than yes/no or 0/1")
    return values == 1


def marks_by_cell(marks: np.ndarray, cell: np.ndarray, cells: int, column: Any) -> np.ndarray:
    marked, rows = (np.bincount(cell, weight, cells) for weight in (marks, None))
    if mixed := np.sum((marked > 0) & (marked < rows)):
        raise ValueError(
            f"Column {column!r} (tested=) is both yes and no in {mixed:,} cell(s). It must mark a "
            "whole region in a period."
        )
    return marked > 0


def with_tested_cells(
    data: SeparateLabels, frames: Mapping[str, nw.DataFrame], whole: bool
) -> SeparateLabels:
    """Mark each table's rows. The outcomes get no marks if the budget is always on."""
    host_only("Reading a panel", data)
    encoding = data.encoding
    marks = {name: read_marks(frame, encoding.tested, name) for name, frame in frames.items()}
    _check_clusters(data)
    data = dataclasses.replace(data, clusters=0, nested=False)
    data = data.map(lambda _, table: table._replace(cluster=None))
    if data.treatments is not None and not data.has_cells:
        exposed = as_columns(np.asarray(data.treatments.label)).any(axis=1)
        data = _marked(
            data, "treatments", exposed if encoding.tested is None else marks["treatments"]
        )
    if data.outcomes is None or (data.treatments is None and data.rates is None):
        return data
    tested = _tested_cells(data, marks["outcomes"])
    data = _marked(data, "outcomes", None if tested is None else tested[_cells(data, "outcomes")])
    if whole:
        grid_of(data)
    return data


def _marked(data: SeparateLabels, name: str, marks: Any) -> SeparateLabels:
    marks = None if marks is None else checks.on_device(marks, bool)
    return data.map_annexes(
        lambda own, annex: annex._replace(tested=marks) if own == name else annex
    )


def _check_clusters(data: SeparateLabels) -> None:
    """Regions are the units, which covers any cluster within one."""
    tables = [table for table in data.tables().values() if table.cluster is not None]
    kept = [(table, np.asarray(table.weight) > 0) for table in tables]
    if tables and not are_nested(
        [np.asarray(table.cluster)[rows] for table, rows in kept],
        [np.asarray(table.population)[rows] for table, rows in kept],
    ):
        raise ValueError(
            "On a panel the regions are the independent units, but some clusters span several. "
            "Leave out cluster=, or pass that column as population=."
        )


def _cells(data: SeparateLabels, name: str) -> np.ndarray:
    region, period = np.asarray(data.tables()[name].population), data.annex(name).strata
    return region * len(data.encoding.strata[0].levels) + np.asarray(period)[:, 0]


def _tested_cells(data: SeparateLabels, of_outcomes: np.ndarray | None) -> np.ndarray | None:
    """Whether each cell of the flattened grid is tested: as marked, or from a first exposure on."""
    column, regions = data.encoding.tested, len(data.encoding.populations)
    periods = len(data.encoding.strata[0].levels)
    if data.rates is None:
        counted = np.asarray(data.both()[1].weight) > 0
        cell, by_row = _cells(data, "treatments")[counted], data.annex("treatments").tested
        marks = None if by_row is None else np.asarray(by_row)[counted]
    else:
        cell = np.asarray(data.rates.units.keys) @ np.array([periods, 1])
        marks = _marks_of(data.rates, data.encoding)

    if column is None:
        listed, exposed = (np.bincount(cell, w, regions * periods) > 0 for w in (None, marks))
        listed, exposed = listed.reshape(regions, -1), exposed.reshape(regions, -1)
        from_the_start = exposed[np.arange(regions), listed.argmax(axis=1)]
        if from_the_start.sum() > listed.any(axis=1).sum() / 2:
            return None
        return np.maximum.accumulate(exposed, axis=1).ravel()
    if of_outcomes is not None:
        counted = (np.asarray(data.outcome_table().weight) > 0) & has_rate(data)
        own = _cells(data, "outcomes")[counted], of_outcomes[counted]
        # A report's absent cells have no mark, so only the other side's yes can contradict these.
        marked = cell[:0] if marks is None else cell[marks]
        cell, marks = np.append(marked, own[0]), np.append(np.ones(len(marked)), own[1])
    assert marks is not None
    return marks_by_cell(marks, cell, regions * periods, column)
