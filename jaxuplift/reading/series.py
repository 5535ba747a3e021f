"""The contents of a data frame's columns, whichever library holds it."""

import collections
import datetime
import decimal
import numbers
import re
import sys
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import factorized, fold, iso_moment, label_of
from jaxuplift.engines.schema import with_plain_types

NUMERAL = re.compile(r"[-+]?[$€£]? ?(\d[\d., ]*|[.,]\d+)([eE][-+]?\d+)? ?[%€]?")
_NOTATIONS = {
    "": r"\d*\.?\d*([eE][-+]?\d+)?",
    'thousands=","': r"\d+(,\d{3})*(\.\d*)?",
    'thousands=".", decimal=","': r"\d+(\.\d{3})*(,\d*)?",
    'thousands=" "': r"\d+( \d{3})*(\.\d*)?",
}
_UNDOTTED = 10  # times the dotted values' median: real whole values are like the others
_DAY = 86_400e6  # microseconds
_BINARY = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def as_frame(table: Any) -> nw.DataFrame | None:
    """The table through narwhals, if it is one that lies in memory."""
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(table, arrow.Table | arrow.RecordBatch):
        table = with_plain_types(arrow.table(table))
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    return frame if isinstance(frame, nw.DataFrame) else None


def required_frame(table: Any, name: str) -> nw.DataFrame:
    frame = as_frame(table)
    if frame is None:
        checks.refuse_lazy(table)
        raise ValueError(
            f"The {name} must be a pandas, Polars or Arrow table in memory, "
            f"not {type(table).__name__}."
        )
    frame = _without_blank_rows(frame)
    if not len(frame):
        raise ValueError(f"{name} is empty: it has 0 rows.")
    return frame


def _without_blank_rows(frame: nw.DataFrame) -> nw.DataFrame:
    """A file's blank line, or a line of separators, is read as a row with no value at all."""
    blank = np.ones(len(frame), bool)
    for column in frame.iter_columns():
        blank &= column.is_null().to_numpy()
        if not blank.any():
            return frame
    return frame[np.flatnonzero(~blank)]


class Contents(NamedTuple):
    """A "number" or "date" (in days) is a float or NaN. Others are positions in `texts`."""

    kind: str  # or "text", "category" if declared so, or "empty" if no cell has a value
    values: np.ndarray
    texts: tuple[str, ...] = ()

    def examples(self) -> str:
        """Some values for a message, beginning with any that do not look like numbers."""
        if self.kind in ("number", "date"):
            return checks.show(self.values[:7].tolist())
        return checks.show(
            sorted(filter(None, self.texts), key=lambda t: bool(NUMERAL.fullmatch(t)))
        )

    def how_to_read(self) -> str:
        """For a message: the arguments with which pandas would have read this text as numbers."""
        words = [text for text in self.texts if text and not NUMERAL.fullmatch(text)]
        numerals = [text for text in self.texts if NUMERAL.fullmatch(text)]
        if not numerals:
            return ""
        ways = [
            arguments
            for arguments, form in _NOTATIONS.items()
            if all(re.fullmatch(rf"[-+]?{form}", text) for text in numerals)
        ]
        if not ways:  # a sign such as $ or %, or several notations
            return " In pandas.read_csv, converters= can strip the signs."
        ways = [""] if "" in ways else ways
        blanks = f"na_values={checks.show(words)}" * bool(words)
        options = " or ".join(", ".join(filter(None, (blanks, way))) for way in ways)
        return f" In pandas.read_csv, pass {options}." if options else ""

    def as_text(self) -> "Contents":
        return self if self.texts else _text("text", self.values.tolist())

    def as_dates(self) -> "Contents":
        """Dates, if the texts are all in ISO 8601."""
        if not any(self.texts) or not all(iso_moment(text) for text in self.texts if text):
            return self
        return Contents("date", _days([iso_moment(text) for text in self.texts])[self.values])

    def level_rows(self) -> collections.Counter[str]:
        counts: collections.Counter[str] = collections.Counter()
        for text, rows in zip(self.texts, np.bincount(self.values).tolist(), strict=False):
            counts[fold(text)] += rows
        return counts

    def level_shares(self) -> dict[str, float]:
        return {level: rows / len(self.values) for level, rows in self.level_rows().items()}


def read(series: nw.Series) -> Contents:
    dtype = series.dtype
    empty = series.is_null().to_numpy()
    if empty.all():
        return Contents("empty", np.full(len(empty), np.nan))
    present = series.drop_nulls() if empty.any() else series
    kind = "number"
    if dtype in (nw.Datetime, nw.Date):
        moments = present if dtype == nw.Datetime else present.cast(nw.Datetime("us"))
        days = moments.dt.timestamp("us").to_numpy() / _DAY
        kind = "date"
    elif dtype == nw.Duration:
        days = _days(present.to_numpy(), "m8[us]")
    elif dtype in (nw.Int64, nw.UInt64):  # Arrow refuses to round those past 2**53
        days = present.to_numpy().astype(float)
    elif dtype == nw.Float64:
        days = present.to_numpy()
    elif dtype.is_numeric() or dtype == nw.Boolean:
        days = present.cast(nw.Float64).to_numpy()
    elif dtype.is_nested():
        raise ValueError(f"Column {series.name!r} holds {dtype}. Unpack it or leave it out.")
    elif dtype in (nw.Categorical, nw.Enum):
        return _typed_text("category", series)
    elif dtype == nw.String and str(getattr(series.to_native(), "dtype", "")) != "object":
        return _typed_text("text", series)
    else:
        objects = present.to_list()
        types = set(map(type, objects))
        if all(issubclass(t, numbers.Real | decimal.Decimal | np.bool_) for t in types):
            days = np.array(objects, float)
        elif all(issubclass(t, datetime.date) for t in types):
            days = _days([*map(_in_utc, objects)])
            kind = "date"
        else:
            return _text("text", series.to_list() if empty.any() else objects)
    values = np.asarray(days, float)
    if empty.any():
        values = np.full(len(empty), np.nan)
        values[~empty] = days
    checks.refuse_rows(np.isinf(values), f"Column {series.name!r}", "infinity")
    return Contents("empty" if np.isnan(values).all() else kind, values)


def _in_utc(moment: Any) -> Any:
    has_zone = getattr(moment, "tzinfo", None) is not None
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if has_zone else moment


def _days(times: Any, dtype: str = "M8[us]") -> np.ndarray:
    array = np.array(times, dtype)
    return np.where(np.isnat(array), np.nan, array.astype(float) / _DAY)


def _typed_text(kind: str, series: nw.Series) -> Contents:
    """pandas finds a column's levels ten times as fast as a Python object is made of each cell."""
    if not series.implementation.is_pandas():
        return _text(kind, series.to_list())
    positions, levels = series.to_native().factorize(use_na_sentinel=False)
    contents = _text(kind, levels.tolist())
    return Contents(kind, contents.values[positions], contents.texts)


def _text(kind: str, objects: list[Any]) -> Contents:
    if {*map(type, objects)} != {str}:
        objects = [cell if isinstance(cell, str) else str(label_of(cell)) for cell in objects]
    texts, positions = factorized(objects)
    return Contents(kind, positions, tuple(text.strip() for text in texts))


def read_labels(frame: nw.DataFrame, column: Any, name: str) -> np.ndarray:
    series = frame.get_column(column)
    checks.refuse_rows(series.is_null().to_numpy(), name, "an empty label")
    if series.dtype == nw.Int128:  # NumPy has no such type
        return np.array(series.to_list(), object)
    return series.to_numpy()


def read_numbers(frame: nw.DataFrame, column: Any, name: str, *, gaps: bool = False) -> np.ndarray:
    """A column of numbers or of yes and no. With `gaps`, an empty cell is NaN and no error."""
    values = as_numbers(read(frame.get_column(column)), name, gaps=gaps)
    _refuse_thousands(values, name)
    return values


def as_numbers(contents: Contents, name: str, *, gaps: bool = False) -> np.ndarray:
    values = contents.values
    if contents.texts and all(not text or fold(text) in _BINARY for text in contents.texts):
        values = np.array([_BINARY.get(fold(text), np.nan) for text in contents.texts])[values]
    elif contents.kind not in ("number", "empty"):
        raise ValueError(
            f"{name} must hold numbers, but is {contents.kind}: {contents.examples()}."
            + contents.how_to_read()
        )
    checks.refuse_rows(np.isnan(values) & (not gaps), name, "an empty cell")
    return values


def _refuse_thousands(values: np.ndarray, name: str) -> None:
    """Whole numbers with a dot for thousands are read as 950 and 3.636, and nothing fails.

    The sign is that the values with three decimals are the small ones, yet never below 1.
    """
    sizes = np.abs(values[np.abs(values) > 0])
    if not len(sizes) or not 1 <= sizes.min() <= sizes.max() < 1000:
        return
    units = np.round(1000 * sizes)
    dotted = units % 1000 > 0
    if not np.allclose(units, 1000 * sizes, 1e-7) or dotted.all() or not np.any(units % 10):
        return
    if sizes[~dotted].mean() > _UNDOTTED * np.median(sizes[dotted]):
        example = sizes[units % 10 > 0][0]
        raise ValueError(
            f"{name} has small values with three decimals, such as {example:.3f}, beside large "
            'whole ones. If the dot marks thousands, pass thousands="." to pandas.read_csv. '
            "If it is a decimal point, multiply the column by 1000."
        )
