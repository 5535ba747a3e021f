"""The column given as `tested=`, and the cells that each table's rows are in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label, beyond, distinct, positions, unique
from jaxuplift.reading.series import read_labels, read_numbers


class RowsOnTheGrid(NamedTuple):
    example: np.ndarray  # (regions, periods): a row in each cell, or -1
    is_one_to_a_cell: bool


def rows_on_the_grid(
    frames: Mapping[str, nw.DataFrame], encoding: Encoding
) -> dict[str, RowsOnTheGrid]:
    """On one grid for all the frames, which has the encoding's regions first."""

    def labels_in(table: str, column: Any) -> tuple[list[Label], np.ndarray]:
        name = f"Column {column!r} of the {table}"
        return distinct(read_labels(frames[table], column, name), name)

    regions = [*encoding.populations]
    periods = encoding.strata[0]
    of_rows = {table: labels_in(table, encoding.region) for table in frames}
    for labels, _ in of_rows.values():
        regions += unique(beyond(labels, regions))
    grids = {}
    for table, (labels, codes) in of_rows.items():
        times, steps = labels_in(table, periods.name)
        region = positions(labels, regions)[codes]
        period = positions(times, periods.levels)[steps]
        rows = np.flatnonzero(period >= 0)
        example = np.full((len(regions), len(periods.levels)), -1)
        example[region[rows], period[rows]] = rows
        grids[table] = RowsOnTheGrid(example, np.sum(example >= 0) == len(rows))
    return grids


def read_marks(frame: nw.DataFrame, column: Any, table: str) -> np.ndarray | None:
    """The column given as `tested`, if this table has it."""
    if column is None or column not in frame.columns:
        return None
    name = f"Column {column!r} of the {table} (tested=)"
    values = read_numbers(frame, column, name)
    checks.refuse_rows((values != 0) & (values != 1), name, "a value other than yes/no or 0/1")
    return values == 1


def check_marks_agree(frames: Mapping[str, nw.DataFrame], rates: Any, encoding: Encoding) -> None:
    """Where both sides mark a cell, they must mark it alike. `rates` are any that have marks."""
    marks = {table: read_marks(frame, encoding.tested, table) for table, frame in frames.items()}
    marked = {table: side for table, side in marks.items() if side is not None}
    if len(marked) + (rates is not None) < 2:
        return
    grids = rows_on_the_grid({table: frames[table] for table in marked}, encoding)
    # 1 for yes, -1 for no, and 0 where a side has no row
    sides = [(side.example >= 0) * (2 * marked[t][side.example] - 1) for t, side in grids.items()]
    if rates is not None:
        sides.append(np.zeros_like(sides[0]))
        sides[1][tuple(np.asarray(rates.units.keys).T)] = 2 * np.asarray(rates.units.tested) - 1
    differ = sides[0] * sides[1] < 0
    if differ.any():
        raise ValueError(
            f"The two tables disagree on column {encoding.tested!r} (tested=) in {differ.sum():,} "
            "cell(s), the first in the period "
            f"{encoding.strata[0].levels[differ.any(0).argmax()]!r}. Keep it in the table that has "
            "it right, and drop it from the other."
        )
