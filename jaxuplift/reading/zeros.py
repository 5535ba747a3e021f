"""`absent=0`: a row of zeros for each total that an export has left out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.designs.panel.absent import zeros_of
from jaxuplift.designs.panel.grid import nearest_earlier
from jaxuplift.designs.panel.launches import with_unknown_marks
from jaxuplift.reading.marks import read_marks, rows_on_the_grid
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.series import read_numbers
from jaxuplift.stages.rates.result import Rates


def with_zero_rows(
    frames: Mapping[str, nw.DataFrame], side: Cells | Rates | None, outcome: Any, encoding: Encoding
) -> tuple[dict[str, nw.DataFrame], Cells | None]:
    """The frames and any report. A cell that both lack had no delivery either.

    Customers get no such rows, since a cell with none has no mean.
    """
    report = side if isinstance(side, Cells) else None
    frames = dict(frames)
    tables = frames | ({"report": report.keys} if report else {})
    grids = rows_on_the_grid(tables, encoding)
    outcomes = frames["outcomes"]
    rows = grids["outcomes"]
    if not rows.is_one_to_a_cell:
        return frames, report
    zeros = zeros_of(rows.example >= 0)
    y = read_numbers(outcomes, outcome, f"Column {outcome!r} of the outcomes")
    padded = nw.new_series(outcome, np.pad(y, (0, zeros.sum())), backend=outcomes.implementation)
    frames["outcomes"] = _extended(outcomes, rows.example, zeros, encoding)[0].with_columns(padded)

    if side is None and "treatments" not in frames:
        return frames, None
    if isinstance(side, Rates):
        is_listed = np.zeros_like(zeros)
        is_listed[tuple(np.asarray(side.units.keys).T)] = True  # type: ignore[union-attr]
    else:
        is_listed = grids[[*tables][-1]].example >= 0
    lacking = zeros & ~is_listed & is_listed.any(axis=1, keepdims=True) & is_listed.any(axis=0)
    if not lacking.any() or (report and report.absent_rate is not None):
        return frames, report
    if report is None:
        raise ValueError(
            f"absent=0 adds {lacking.sum():,} cell(s) for which the treatment side has no data. "
            "Add them there too, with a 0, or pass a report made with cells."
        )
    keys, source = _extended(report.keys, grids["report"].example, lacking, encoding)
    given = np.pad(report.given, ((0, lacking.sum()), (0, 0)))
    noise = None if report.noise is None else np.pad(report.noise, (0, lacking.sum()))
    people = report.people[source]
    return frames, dataclasses.replace(report, keys=keys, given=given, people=people, noise=noise)


def _extended(
    frame: nw.DataFrame, example: np.ndarray, new: np.ndarray, encoding: Encoding
) -> tuple[nw.DataFrame, np.ndarray]:
    """With a row for each `new` cell, and the row that each is a copy of: its region's latest."""
    old = np.arange(len(frame))
    has_row = example >= 0
    source = np.append(old, np.take_along_axis(example, nearest_earlier(has_row), axis=1)[new])
    of_period = np.append(old, example.max(axis=0)[new.nonzero()[1]])
    columns = [frame.get_column(encoding.strata[0].name)[of_period.tolist()]]  # type: ignore[arg-type]
    marks = read_marks(frame, encoding.tested, "table")
    if marks is not None:
        marks = np.append(marks, with_unknown_marks(marks[example] & has_row, has_row)[new])
        columns.append(nw.new_series(str(encoding.tested), marks, backend=frame.implementation))
    return frame[source.tolist()].with_columns(columns), source
