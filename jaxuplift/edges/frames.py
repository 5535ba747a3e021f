"""pandas, Polars and Arrow tables as data, through narwhals."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import narwhals as nw
import numpy as np

from jaxuplift.core import checks
from jaxuplift.core.data import TABLES, SeparateLabels, build
from jaxuplift.core.encoding import Encoding, fold_case, require_columns
from jaxuplift.core.status import is_traced
from jaxuplift.edges.columns import Column, learn, read

_BINARY = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


@dataclasses.dataclass(frozen=True)
class FrameEncoding(Encoding):
    """An encoding that also knows each column's type, levels and fill value."""

    columns: tuple[Column, ...] = ()

    def matrix(self, x: Any, name: str) -> Any:
        frame = nw.from_native(x, eager_only=True, pass_through=True)
        if not isinstance(frame, nw.DataFrame):
            return self._encoded_already(super().matrix(x, name), name)
        require_columns([column.name for column in self.columns], frame.columns, name)
        encoded, start = np.empty((len(frame), len(self.names)), jnp.result_type(float)), 0
        for column in self.columns:
            values = column.encode(read(frame.get_column(column.name)), name)
            encoded[:, start : start + values.shape[1]] = checks.numbers(values, column.name)
            start += values.shape[1]
        return encoded

    def _encoded_already(self, array: Any, name: str) -> Any:
        for column in self.columns:
            if column.origin and not is_traced(array):
                values = array[:, self.names.index(column.name)]
                if np.any(np.abs(values - column.origin) < np.abs(values)):
                    raise ValueError(
                        f"{name} has raw values of {column.name!r}. Pass a data frame."
                    )
        return array

    def layout(self) -> Any:
        # Fill values that no cell needed do not change what a column means.
        plain = all(c.kind == "number" and not c.flagged and not c.origin for c in self.columns)
        return self.names if plain else self.columns


def from_frames(
    outcomes: Any,
    treatments: Any,
    outcome: str | None = None,
    treatment: str | None = None,
    population: str | None = None,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    encoding: Encoding | None = None,
    *,
    treated: Any = None,
    cluster: str | None = None,
) -> SeparateLabels:
    """Check and encode two data frames. Either may be None, for a batch or one party's side.

    Args:
        outcome, treatment: the label's column, each in its own table.
        population: the column, in both tables, with the two populations' labels.
        features: by default, every other column that the tables share. Leave out any that the
            treatment can change.
        weight: a column of sampling weights. A table without it is unweighted.
        encoding: the first data's or the model's `.encoding`, for a holdout, a batch or the other
            party. It fixes the features, their levels and fill values, and the populations.
        treated: the treated label, unless the labels are 0/1, ±1, booleans or yes/no.
        cluster: a column in both tables, such as the store, for standard errors by cluster.

    >>> import pandas as pd
    >>> people = {"age": [31, None, 45, 52], "city": ["Oslo", "Rome"] * 2, "wave": list("aabb")}
    >>> sales = pd.DataFrame(people | {"spend": [3.0, 5.0, 2.0, 2.5]})
    >>> mailings = pd.DataFrame(people | {"mailed": ["Yes", "yes", "No", "no "]})
    >>> ju.from_frames(sales, mailings, "spend", "mailed", "wave").encoding.names
    ('age', 'age is empty', 'city=Oslo', 'city=Rome')
    """
    given = zip(TABLES, (outcomes, treatments), strict=True)
    frames = {name: _frame(table, name) for name, table in given if table is not None}
    labels = {"outcomes": outcome, "treatments": treatment}
    if not frames or population is None or any(labels[name] is None for name in frames):
        raise ValueError("Give each table with the name of its label's column, and population=.")
    for name, frame in frames.items():
        require_columns([labels[name], population] + [cluster] * bool(cluster), frame.columns, name)
    if weight is not None:
        require_columns([weight], [c for f in frames.values() for c in f.columns], "Each table")

    wanted = [features] if isinstance(features, str) else features
    if encoding is None:
        layout = _learn(frames, wanted, {outcome, treatment, population, weight, cluster})
    elif not isinstance(encoding, FrameEncoding):
        raise ValueError("encoding must be the .encoding of data or a model made from frames.")
    elif wanted is not None and set(wanted) != {column.name for column in encoding.columns}:
        raise ValueError("features= differs from the encoding's columns. Leave it out.")
    else:
        layout = encoding

    def arguments(name: str, frame: nw.DataFrame) -> dict[str, Any]:
        def named(column: str | None) -> str:
            return f"Column {column!r} of the {name}"

        label = _numbers if name == "outcomes" else _labels
        return {
            name: frame,
            named(labels[name]): label(frame, labels[name], named(labels[name])),
            f"{named(population)} (the population)": _labels(frame, population, named(population)),
            f"{named(weight)} (the weight)": (
                _numbers(frame, weight, named(weight)) if weight in frame.columns else None
            ),
        }

    clusters = [_labels(f, cluster, f"Column {cluster!r}") for f in frames.values() if cluster]
    tables = {name: arguments(name, frame) for name, frame in frames.items()}
    return build(tables, layout, treated, clusters or None)


def _frame(table: Any, name: str) -> nw.DataFrame:
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise ValueError(
            f"The {name} must be a pandas, Polars or Arrow table in memory, "
            f"not {type(table).__name__}."
        )
    if not len(frame):
        raise ValueError(f"{name} is empty: it has 0 rows.")
    return frame


def _shared(frames: dict[str, nw.DataFrame], reserved: set[Any]) -> list[str]:
    """The default features. A name that only nearly matches would silently lose one."""

    def stray(frame: nw.DataFrame, name: Any) -> bool:
        """What a separator at the end of each line leaves."""
        return bool(
            re.fullmatch(r"(Unnamed: \d+)?", str(name)) and frame.get_column(name).is_null().all()
        )

    def bare(name: Any) -> str:
        return re.sub(r"[\s_.-]", "", fold_case(name))

    names = [
        [c for c in f.columns if c not in reserved and not stray(f, c)] for f in frames.values()
    ]
    first, last = names[0], set(names[-1])
    unmatched = {bare(name): name for name in last.difference(first)}
    for name in first:
        if name not in last and bare(name) in unmatched:
            raise ValueError(
                f"Column {name!r} of the outcomes is spelled {unmatched[bare(name)]!r} in the "
                "treatments. Rename one, or if they are different things, pass features=."
            )
    return [name for name in first if name in last]


def _learn(
    frames: dict[str, nw.DataFrame], features: Sequence[str] | None, reserved: set[Any]
) -> FrameEncoding:
    names = _shared(frames, reserved) if features is None else list(dict.fromkeys(features))
    if not names:
        raise ValueError("There are no features: the tables share no column besides the labels.")
    if leaking := [name for name in names if name in reserved]:
        raise ValueError(f"{checks.show(leaking)} cannot be both a feature and a label or weight.")
    if unnamed := [name for name in names if not isinstance(name, str)]:
        raise ValueError(f"Column names must be text, unlike {checks.show(unnamed)}.")
    checks.refuse_past(checks.MAX_COLUMNS, len(names), "columns")
    for table, frame in frames.items():
        require_columns(names, frame.columns, table)
    columns = tuple(
        learn(name, {t: read(f.get_column(name)) for t, f in frames.items()}, features is not None)
        for name in names
    )
    encoded = tuple(name for column in columns for name in column.names())
    checks.refuse_past(checks.MAX_COLUMNS, len(encoded), "columns, counting one per level,")
    return FrameEncoding(encoded, (), columns=columns)


def _labels(frame: nw.DataFrame, column: Any, name: str) -> np.ndarray:
    series = frame.get_column(column)
    checks.refuse_rows(series.is_null().to_numpy(), name, "an empty label")
    return series.to_numpy()


def _numbers(frame: nw.DataFrame, column: Any, name: str) -> np.ndarray:
    cells = read(frame.get_column(column))
    values = cells.values
    if cells.texts and all(not text or fold_case(text) in _BINARY for text in cells.texts):
        values = np.array([_BINARY.get(fold_case(text), np.nan) for text in cells.texts])[values]
    elif cells.kind not in ("number", "empty"):
        raise ValueError(f"{name} must hold numbers, but is {cells.kind}: {cells.examples()}.")
    checks.refuse_rows(np.isnan(values), name, "an empty cell")
    return values
