"""One column of a data frame: reading its cells, learning its encoding, and applying that."""

import dataclasses
import datetime
import decimal
import numbers
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.core import checks
from jaxuplift.core.encoding import label_of
from jaxuplift.core.status import warn

MAX_LEVELS = 1_000
_DAY = 86_400e6  # microseconds
_NUMERAL = re.compile(r"[-+]?[$€£]? ?(\d[\d., ]*|[.,]\d+)([eE][-+]?\d+)? ?[%€]?")
_IDENTIFIER = re.compile(r"(?i:(^|[_ .])(id|key|index|uuid)$)|[a-z]I[dD]$|^Unnamed: |^$")


class Cells(NamedTuple):
    """A "number" or "date" (in days) is a float or NaN. Others are positions in `texts`."""

    kind: str  # or "text", "category" if declared so, or "empty" if no cell has a value
    values: np.ndarray
    texts: tuple[str, ...] = ()

    def examples(self) -> str:
        """Some values for a message, beginning with any that do not look like numbers."""
        if self.kind in ("number", "date"):
            return checks.show(self.values[:7].tolist())
        return checks.show(
            sorted(filter(None, self.texts), key=lambda t: bool(_NUMERAL.fullmatch(t)))
        )

    def as_text(self) -> "Cells":
        return self if self.texts else _text("text", self.values.tolist())


def read(series: nw.Series) -> Cells:
    dtype, empty = series.dtype, series.is_null().to_numpy()
    if empty.all():
        return Cells("empty", np.full(len(empty), np.nan))
    present, kind = series.drop_nulls(), "number"
    if dtype in (nw.Datetime, nw.Date):
        moments = present if dtype == nw.Datetime else present.cast(nw.Datetime("us"))
        found, kind = moments.dt.timestamp("us").to_numpy() / _DAY, "date"
    elif dtype == nw.Duration:
        found = present.dt.total_microseconds().to_numpy() / _DAY
    elif dtype.is_numeric() or dtype == nw.Boolean:
        found = present.cast(nw.Float64).to_numpy()
    elif dtype.is_nested():
        raise ValueError(f"Column {series.name!r} holds {dtype}. Unpack it or leave it out.")
    else:
        objects = present.to_list()
        types = set(map(type, objects))
        if dtype in (nw.Categorical, nw.Enum):
            return _text("category", series.to_list())
        if all(issubclass(t, numbers.Real | decimal.Decimal | np.bool_) for t in types):
            found = np.array(objects, float)
        elif all(issubclass(t, datetime.date) for t in types):
            found, kind = np.array(objects, "datetime64[us]").astype(float) / _DAY, "date"
        else:
            return _text("text", series.to_list())
    values = np.full(len(empty), np.nan)
    values[~empty] = found
    checks.refuse_rows(np.isinf(values), f"Column {series.name!r}", "infinity")
    return Cells("empty" if np.isnan(values).all() else kind, values)


def _text(kind: str, objects: list[Any]) -> Cells:
    seen: dict[str, int] = {}
    texts = (cell if isinstance(cell, str) else str(label_of(cell)) for cell in objects)
    positions = np.array([seen.setdefault(text, len(seen)) for text in texts])
    return Cells(kind, positions, tuple(text.strip() for text in seen))


def _fold(text: str) -> str:
    """Levels match whatever their case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclasses.dataclass(frozen=True)
class Column:
    """How one column becomes numbers: a flag per level, or a value and perhaps an empty flag."""

    name: str
    kind: str  # "number", "date" or "category"
    levels: tuple[str, ...] = ()  # "" is the level of empty cells
    fill: float = 0.0
    origin: float = 0.0  # subtracted, where the offset would swamp the variation in float32
    flagged: bool = False

    def names(self) -> list[str]:
        if self.kind == "category":
            return [
                f"{self.name}={level}" if level else f"{self.name} is empty"
                for level in self.levels
            ]
        return [self.name] + [f"{self.name} is empty"] * self.flagged

    def encode(self, cells: Cells, table: str) -> np.ndarray:
        if self.kind == "category":
            return self._flags(cells.as_text(), table)
        if cells.kind == "category" and all(map(_is_plain_number, cells.texts)):
            numerals = np.array([float(text or "nan") for text in cells.texts])
            cells = Cells("number", numerals[cells.values])
        if cells.kind not in (self.kind, "empty"):
            raise ValueError(
                f"Column {self.name!r} should hold {self.kind}s, but in {table} it is "
                f"{cells.kind}: {cells.examples()}."
            )
        empty = np.isnan(cells.values)
        if empty.any() and not self.flagged:
            warn(
                f"Column {self.name!r} has {empty.sum()} empty cell(s) in {table}, but had none "
                f"when its encoding was learned. They count as {self.fill:g}."
            )
        value = np.where(empty, self.fill, cells.values) - self.origin
        return np.column_stack([value, empty][: 1 + self.flagged])

    def _flags(self, cells: Cells, table: str) -> np.ndarray:
        position = {_fold(level): i for i, level in enumerate(self.levels)}
        if unseen := [text for text in cells.texts if _fold(text) not in position]:
            warn(
                f"Column {self.name!r} has the new level(s) {checks.show(unseen)} in {table}. "
                "They count as none of the known levels."
            )
        found = np.array([position.get(_fold(text), -1) for text in cells.texts])
        return found[cells.values][:, None] == np.arange(len(self.levels))


def _is_plain_number(text: str) -> bool:
    return re.fullmatch(r"(-?\d+(\.\d+)?)?", text) is not None


def learn(name: str, tables: Mapping[str, Cells], chosen: bool) -> Column:
    """The encoding of a column, from its cells in each table. `chosen` if the user named it."""
    kinds = {cells.kind for cells in tables.values()} - {"empty"}
    if kinds and (bare := [table for table, cells in tables.items() if cells.kind == "empty"]):
        raise ValueError(
            f"Column {name!r} is wholly empty in {bare[0]}. Leave it out of features=."
        )
    numerals = all(_is_plain_number(text) for cells in tables.values() for text in cells.texts)
    if kinds and (kinds <= {"text", "category"} or (kinds == {"number", "category"} and numerals)):
        return _category(name, [cells.as_text() for cells in tables.values()], "category" in kinds)
    if len(kinds) > 1:
        listed = " but ".join(f"{c.kind} in {table} {c.examples()}" for table, c in tables.items())
        raise ValueError(
            f"Column {name!r} is {listed}. Read both alike: a decimal comma, a word such as NA "
            "or an unparsed date turns a column into text."
        )
    values = np.concatenate([cells.values for cells in tables.values()])
    present = values[~np.isnan(values)] if kinds else np.zeros(1)
    if kinds == {"number"} and not chosen and _counts_rows(name, list(tables.values()), present):
        raise ValueError(
            f"Column {name!r} looks like an identifier: {checks.show(present[:7].tolist())}. Drop "
            "it, or if it is a feature, name it in features=."
        )
    # Ten digits are enough, and spare the fill the last bit of a CSV reader's rounding.
    fill = (
        float(f"{np.median(present):.10g}") if np.median(present) % 1 else float(np.median(present))
    )
    origin = fill if abs(fill) > 1e3 * present.std() > 0 else 0.0
    return Column(name, next(iter(kinds), "number"), (), fill, origin, bool(np.isnan(values).any()))


def _counts_rows(name: str, tables: list[Cells], present: np.ndarray) -> bool:
    """Whole numbers that are named like a key and seldom repeat, or never repeat and lie close."""
    if len(present) < 20 or np.any(present % 1):
        return False
    distinct = min(len(np.unique(cells.values)) / len(cells.values) for cells in tables)
    dense = distinct == 1 and len(present) >= 100 and np.ptp(present) <= 5 * len(present)
    return dense or (distinct > 0.5 and _IDENTIFIER.search(name) is not None)


def _category(name: str, tables: list[Cells], declared: bool) -> Column:
    spelling: dict[str, str] = {}
    for text in sorted({text for cells in tables for text in cells.texts}):
        spelling.setdefault(_fold(text), text)
    levels = tuple(spelling[key] for key in sorted(spelling))
    numeric = [level for level in levels if _NUMERAL.fullmatch(level)]
    codes = all(level.isdigit() for level in levels if level)
    if not declared and not codes and len(numeric) >= max(5, 0.8 * len(levels)):
        examples = Cells("text", np.zeros(0), levels).examples()
        raise ValueError(
            f"Column {name!r} is text that looks like numbers: {examples}. "
            "Read it as numbers (mind decimal commas and words such as NA), or make it categorical."
        )
    if len(levels) > MAX_LEVELS or all(len(c.texts) > max(20, len(c.values) / 2) for c in tables):
        raise ValueError(
            f"Column {name!r} looks like an identifier, free text or an unparsed date: it has "
            f"{len(levels):,} different values (the limit is {MAX_LEVELS:,}, or half the rows), "
            f"such as {checks.show(levels)}. Leave it out of features=, or convert it."
        )
    return Column(name, "category", levels)
