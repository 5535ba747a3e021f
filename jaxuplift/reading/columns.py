"""How the columns of a data frame become numbers."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.labels import Label, fold, unused
from jaxuplift.data.rarity import is_rare
from jaxuplift.data.status import warn
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.reading.series import Contents, as_frame, read

SECONDS_PER_DAY = 86_400
MAX_NUMBERS = 2**30  # in one encoded table: 4 GiB in float32
_ALIGNMENT = 64  # bytes: on a CPU, JAX takes over an array that starts at a multiple, with no copy


@dataclasses.dataclass(frozen=True)
class Column:
    """How one column becomes numbers: a flag per level, or a value and perhaps an empty flag."""

    name: str
    kind: str  # "number", "date" or "category"
    levels: tuple[str, ...] = ()  # "" is the level of empty cells
    fill: float = 0.0
    origin: float = 0.0  # subtracted, where the offset would swamp the variation in float32
    flagged: bool = False  # whether a last flag marks empty cells, or levels that are not listed
    rare: tuple[int, ...] = ()  # among its names, those that too few rows have
    others_count_as: int | None = None  # while rates are fitted: the flag of levels not listed

    def names(self) -> list[str]:
        if self.kind == "category":
            flags = [f"{self.name}={v}" if v else f"{self.name} is empty" for v in self.levels]
            return flags + [f"{self.name} is other"] * self.flagged
        return [self.name] + [f"{self.name} is empty"] * self.flagged

    def anonymous(self) -> "Column":
        """With made-up names in the places of the rare levels."""
        if self.kind != "category" or not self.rare:
            return self
        common = [level for i, level in enumerate(self.levels) if i not in self.rare]
        made_up = {i: unused(f"rare level {n + 1}", common) for n, i in enumerate(self.rare)}
        levels = tuple(made_up.get(i, level) for i, level in enumerate(self.levels))
        return dataclasses.replace(self, levels=levels)

    def encode(self, contents: Contents, table: str, out: np.ndarray, quiet: bool = False) -> None:
        """Write the column's numbers into rows by names of zeros."""
        if self.kind == "category":
            position = self.positions(contents.as_text(), table, quiet)
            out[np.flatnonzero(position >= 0), position[position >= 0]] = 1
            return
        if self.kind == "date":
            contents = contents.as_dates()
        elif contents.kind == "category" and all(map(is_plain_number, contents.texts)):
            numerals = np.array([float(text or "nan") for text in contents.texts])
            contents = Contents("number", numerals[contents.values])
        if contents.kind not in (self.kind, "empty"):
            raise ValueError(
                f"Column {self.name!r} should hold {self.kind}s, but in {table} it is "
                f"{contents.kind}: {contents.examples()}.{contents.how_to_read()}"
            )
        empty = np.isnan(contents.values)
        if empty.any() and not (self.flagged or quiet):
            warn(
                f"Column {self.name!r} has {empty.sum()} empty cell(s) in {table}, but had none "
                f"when its encoding was learned. They count as {self.fill:g}."
            )
        out[:, 0] = checks.numbers(
            np.where(empty, self.fill, contents.values) - self.origin, self.name
        )
        out[:, 1:] = empty[:, None]

    def positions(self, contents: Contents, table: str, quiet: bool = False) -> np.ndarray:
        position = {fold(level): i for i, level in enumerate(self.levels)}
        unseen = [text for text in contents.texts if fold(text) not in position]
        if unseen and self.rare:  # a saved column no longer knows its rare levels
            rows = contents.level_rows()
            unseen = [text for text in unseen if not is_rare(rows[fold(text)])]
        if unseen and not (self.flagged or quiet):
            warn(
                f"Column {self.name!r} has the new level(s) {checks.show(unseen)} in {table}. "
                "They count as none of the known levels."
            )
        other = len(self.levels) if self.flagged else -1
        other = other if self.others_count_as is None else self.others_count_as
        return np.array([position.get(fold(text), other) for text in contents.texts], int)[
            contents.values
        ]


def is_plain_number(text: str) -> bool:
    return re.fullmatch(r"(-?\d+(\.\d+)?)?", text) is not None


def encoded_names(columns: Sequence[Column]) -> tuple[str, ...]:
    return tuple(name for column in columns for name in column.names())


def encode(columns: Sequence[Column], frame: nw.DataFrame, table: str) -> np.ndarray:
    require_columns([column.name for column in columns], frame.columns, table)
    contents = (read(frame.get_column(column.name)) for column in columns)
    return encode_contents(columns, contents, len(frame), table)


def encode_contents(
    columns: Sequence[Column],
    contents: Iterable[Contents],
    rows: int,
    table: str,
    *,
    quiet: bool = False,
) -> np.ndarray:
    """One matrix, which is the only large thing that is allocated."""
    shape = (rows, len(encoded_names(columns)))
    dtype = jnp.result_type(float)
    if shape[0] * shape[1] > MAX_NUMBERS:
        widest = max(columns, key=lambda column: len(column.levels))
        raise ValueError(
            f"{table} has {shape[0]:,} rows by {shape[1]:,} encoded columns, past the limit of "
            f"{MAX_NUMBERS:,} numbers. Pass fewer rows at a time"
            + (f", or merge levels of {widest.name!r}." if widest.levels else ".")
        )
    memory = np.zeros(shape[0] * shape[1] + _ALIGNMENT, dtype)
    first = -memory.ctypes.data % _ALIGNMENT // dtype.itemsize
    matrix = memory[first : first + shape[0] * shape[1]].reshape(shape)
    start = 0
    for column, content in zip(columns, contents, strict=True):
        end = start + len(column.names())
        column.encode(content, table, matrix[:, start:end], quiet)
        start = end
    return matrix


def encode_on_device(columns: Sequence[Column], frame: nw.DataFrame, table: str) -> jax.Array:
    return jax.device_put(encode(columns, frame, table), may_alias=True)


@dataclasses.dataclass(frozen=True)
class FrameEncoding(Encoding):
    """An encoding that also knows each column's type, levels and fill value."""

    columns: tuple[Column, ...] = ()
    controls: tuple[Column, ...] = ()

    def by_name(self) -> bool:
        return True

    def matrix(self, x: RowsLike, name: str) -> Any:
        frame = as_frame(x)
        if frame is None:
            return self._encoded_already(super().matrix(x, name), name)
        return encode(self.columns, frame, name)

    def _encoded_already(self, array: Any, name: str) -> Any:
        for column in self.columns:
            if column.origin and not is_traced(array):
                values = np.asarray(array)[:, self.names.index(column.name)]
                if np.any(np.abs(values - column.origin) < np.abs(values)):
                    raise ValueError(
                        f"{name} has raw values of {column.name!r}. Pass a data frame."
                    )
        return array

    def layout(self) -> Any:
        # Fill values that no cell needed do not change what a column means.
        if all(c.kind == "number" and not c.flagged and not c.origin for c in self.columns):
            return self.names
        columns = (column.anonymous() for column in self.columns)
        return tuple(c if c.flagged else dataclasses.replace(c, fill=0.0) for c in columns)

    def rare_features(self) -> list[int]:
        starts = np.cumsum([0, *(len(column.names()) for column in self.columns)]).tolist()
        return [start + i for start, c in zip(starts, self.columns, strict=False) for i in c.rare]

    def anonymous(self) -> Encoding:
        plain: Any = super().anonymous()
        if not any(column.rare for column in self.columns + self.controls):
            return plain
        parts = self.columns, self.controls, self.shared(self.columns + self.controls)
        return plain.with_columns(*([column.anonymous() for column in group] for group in parts))

    def sources(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.columns + self.controls for _ in c.names())

    def categories(self) -> list[list[int]]:
        sources = np.array(self.sources(), object)
        chosen = (c.name for c in self.columns + self.controls if c.kind == "category")
        return [np.flatnonzero(sources == name).tolist() for name in chosen]

    def origins(self) -> tuple[float, ...]:
        return tuple(c.origin * (i == 0) for c in self.columns for i in range(len(c.names())))

    def levels(self) -> dict[int, str]:
        labels = [
            (*c.levels, unused("other", c.levels))[i] if c.kind == "category" else None
            for c in self.columns
            for i in range(len(c.names()))
        ]
        return {i: label for i, label in enumerate(labels) if label is not None}

    def label_at(self, position: int, value: float) -> Label:
        if not any(c.kind == "date" and c.name == self.names[position] for c in self.columns):
            return super().label_at(position, value)
        seconds = round((float(value) + self.origins()[position]) * SECONDS_PER_DAY)
        return str(np.datetime_as_string(np.datetime64(seconds, "s"), unit="auto"))

    def with_columns(
        self, columns: Sequence[Column], controls: Sequence[Column], shared: Sequence[Column]
    ) -> "FrameEncoding":
        """The encoding of these features and controls, of which the treatment side has `shared`."""
        names = encoded_names(columns)
        control_names = encoded_names(controls)
        checks.refuse_past(
            checks.MAX_COLUMNS, len(names + control_names), "columns, counting one per level,"
        )
        everything = encoded_names(shared) == names + control_names
        return dataclasses.replace(
            self,
            names=names,
            columns=tuple(columns),
            controls=tuple(controls),
            control_names=control_names,
            shared_names=None if everything else encoded_names(shared),
        )

    def shared(self, columns: Sequence[Column]) -> list[Column]:
        """Those of the columns that the treatment side has."""
        return [
            c for c in columns if self.shared_names is None or c.names()[0] in self.shared_names
        ]
