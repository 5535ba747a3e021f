"""The labels in a report's columns, as codes that mean the same in the outcome table."""

import re
from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data.labels import label_key, label_of
from jaxuplift.numerics.groups import row_keys

# What platforms call the people whom they could not place, as in AGE_RANGE_UNDETERMINED.
UNKNOWN = re.compile(r"unknown|undetermined|unspecified|undisclosed|unclassified|not set")
TOTALS = {"total", "totals", "grand total", "subtotal", "sum", "all", "overall"}


def level_codes(frames: Sequence[nw.DataFrame], column: Any) -> tuple[list[str], list[np.ndarray]]:
    """A column's levels in all the frames, and each frame's rows as positions among them."""
    position: dict[str, int] = {}

    def codes(frame: nw.DataFrame) -> np.ndarray:
        seen: dict[Any, int] = {}
        rows = [seen.setdefault(value, len(seen)) for value in frame.get_column(column).to_list()]
        return np.array([position.setdefault(label_key(v), len(position)) for v in seen])[rows]

    coded = [*map(codes, frames)]
    return list(position), coded


def split_by(
    groups: Sequence[np.ndarray], frames: Sequence[nw.DataFrame], columns: Sequence[Any]
) -> list[np.ndarray]:
    """For each frame, a code per row that is the same where the group and these columns are."""
    levels = [level_codes(frames, column)[1] for column in columns]
    return row_keys(*map(np.column_stack, zip(groups, *levels, strict=True)))


def is_unknown(frame: nw.DataFrame, columns: Sequence[Any], *, empty: bool = False) -> np.ndarray:
    """Whether any of these columns says of a row that its people could not be placed.

    In a report, an `empty` label does not: it may mark a row of totals.
    """
    unknown = np.zeros(len(frame), bool)
    for column in columns:
        levels, (codes,) = level_codes([frame], column)
        unknown |= np.array([bool(UNKNOWN.search(v)) if v else empty for v in levels])[codes]
    return unknown


def describe(frame: nw.DataFrame, columns: Sequence[Any], row: Any) -> str:
    named = frame[int(row) : int(row) + 1].rows(named=True)[0]
    return ", ".join(f"{column}={label_of(named[column])!r}" for column in columns)
