"""A panel's columns that describe whole regions."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.labels import in_order, label_of, positions, unique
from jaxuplift.designs.panel.options import RegionColumn

_LABEL_TYPES = nw.String, nw.Categorical, nw.Enum, nw.Boolean
_SPELLINGS = 2  # of a region's label, on average, an empty cell among them
_FEW_ROWS = 50_000  # most other columns vary more among these already, which saves a pass


def region_strata(
    tables: Mapping[str, nw.DataFrame], columns: Sequence[Any], encoding: Encoding
) -> RegionColumn | None:
    """Each region's stratum, from the first table that has the column."""
    if not columns:
        return None
    if len(columns) > 1:
        raise ValueError(
            "On a panel, strata= takes one column, whose regions share their shocks. Join "
            f"{checks.show(columns)} into one."
        )
    (name,) = columns
    present = dict.fromkeys(column for table in tables.values() for column in table.columns)
    require_columns(columns, present, "Each table", " strata= needs it in one.")
    table, frame = next(pair for pair in tables.items() if name in pair[1].columns)
    strata, counts = _region_column(frame, name, encoding)
    if np.any(counts != 1):
        regions = (encoding.populations[r] for r in np.flatnonzero(counts != 1))
        raise ValueError(
            f"Column {name!r} of the {table} (strata=) must have one value for each region, but "
            f"has several or none for {checks.show(regions)}."
        )
    return strata


def region_columns(
    tables: Mapping[str, nw.DataFrame], encoding: Encoding
) -> Iterator[RegionColumn]:
    """Those that `lift(by=)` can name, whether or not they are features. A label may be empty."""
    region: Any = encoding.region
    for frame in tables.values():
        parts = frame.gather_every(len(frame) // _FEW_ROWS + 1), frame
        regions = [part.get_column(region).n_unique() for part in parts]
        for name, dtype in frame.schema.items():
            if name == region or not (dtype.is_numeric() or dtype in _LABEL_TYPES):
                continue
            spellings = (len(_pairs(part, region, name)) for part in parts)
            if all(map(operator.le, spellings, _SPELLINGS * np.array(regions))):
                column, counts = _region_column(frame, name, encoding)
                if counts.max() == 1:
                    yield column


def _pairs(frame: nw.DataFrame, region: Any, name: Any) -> nw.DataFrame:
    return frame.select(region=frame.get_column(region), label=frame.get_column(name)).unique()


def _region_column(
    frame: nw.DataFrame, name: Any, encoding: Encoding
) -> tuple[RegionColumn, np.ndarray]:
    """The column, and how many different labels each region has."""
    pairs = _pairs(frame, encoding.region, name)
    region = positions(pairs.get_column("region").to_list(), encoding.populations)
    spellings = [label_of(value) for value in pairs.get_column("label").to_list()]
    is_given = (region >= 0) & np.array([label != "" for label in spellings])
    labels = unique(in_order(spellings[i] for i in np.flatnonzero(is_given)))
    region, code = np.unique([region[is_given], positions(spellings, labels)[is_given]], axis=1)
    codes = np.full(len(encoding.populations), -1)
    codes[region] = code
    counts = np.bincount(region, minlength=len(codes))
    return RegionColumn(name, tuple(labels), tuple(codes.tolist())), counts
