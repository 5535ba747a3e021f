"""What the user knows about the rows: policies, predictions, scores and costs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label, positions
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, local, xp


def for_each_table(values: Any, data: SeparateLabels, name: str) -> list[Any]:
    """What holds in each table, from a function of x, one array for each, or what holds in all."""
    tables = data.tables().values()
    if callable(values):
        return [values(t.x if is_traced(t.x) else np.asarray(t.x)) for t in tables]
    if _is_per_table(values, data):
        return list(values)
    if isinstance(values, Mapping) or np.shape(values) in ((), (len(data.encoding.treatments),)):
        return [values] * len(tables)
    raise ValueError(f"{name} must be a number, a function of x, or one array for each table.")


def _is_per_table(values: Any, data: SeparateLabels) -> bool:
    if not isinstance(values, Sequence) or len(values) != len(data.tables()):
        return False
    return len(data.encoding.treatments) == 1 or bool(np.ndim(values[0]))


def per_table(values: Any, data: SeparateLabels, name: str) -> list[Array]:
    """One number at every row of each table."""
    pairs = zip(for_each_table(values, data, name), data.tables().values(), strict=True)
    return [checks.per_row(v, len(table.x), name) for v, table in pairs]


def by_label(values: Any, names: Sequence[Label]) -> Any:
    """As a dict, if a frame, a Series or a named tuple labels the values of several treatments.

    The numbers that pandas and Polars make up for want of labels only mark positions.
    """
    if len(names) == 1:
        return values
    if hasattr(values, "_asdict"):
        return values._asdict()
    if hasattr(values, "columns"):
        labels = [*getattr(values, "column_names", values.columns)]
    elif hasattr(values, "iloc") and len(values) == len(names):
        labels = [*values.index]
    else:
        return values
    counted = [*range(len(labels))]
    is_made_up = labels in (counted, [f"column_{i}" for i in counted])
    if len(labels) == 1 or (is_made_up and not _are(labels, names)):
        return values
    if len(set(labels)) < len(labels):
        raise ValueError(f"The labels {checks.show(labels)} repeat. Give each treatment once.")
    return {label: values[label] for label in labels}


def _are(labels: Any, names: Sequence[Label]) -> bool:
    return sorted(positions(labels, names)) == [*range(len(names))]


def per_treatment(values: Any, rows: int, encoding: Encoding, name: str) -> Values:
    """Rows by treatments, from that, a number, one per treatment or per row, or a dict."""
    names = encoding.treatments
    values = by_label(values, names)
    if isinstance(values, Mapping):
        if not _are(values, names):
            raise ValueError(f"{name} must have the keys {list(names)}, not {checks.show(values)}.")
        columns = [[*values.values()][i] for i in np.argsort(positions(values, names))]
    elif checks.shape_of(values, name) in ((len(names),), (rows, len(names))) and len(names) > 1:
        array = checks.numbers(values, name)
        columns = [array[..., j] for j in range(len(names))]
    else:
        columns = [values] * len(names)
    return xp.stack([local(checks.per_row(column, rows, name)) for column in columns], axis=1)


def at_rows(values: Any, x: Values, encoding: Encoding, name: str) -> np.ndarray:
    """`per_treatment`, also from a function of the encoded x."""
    x = np.asarray(x)
    if callable(values):
        values = values(x)
    return np.asarray(per_treatment(values, len(x), encoding, name), float)


def check_rule(given: Any, data: Data, name: str) -> Any:
    """Refuse values by row for a table that is not loaded, whose rows have no order."""
    parts = given.values() if isinstance(given, Mapping) else [given]
    treatments = len(data.encoding.treatments)
    if data.sample is not data and any(
        hasattr(part, "__len__") and not isinstance(part, str) and _has_rows(part, treatments)
        for part in parts
    ):
        raise ValueError(
            f"On a table that is not loaded, {name} cannot be values by row. Give a function of "
            "the encoded x."
        )
    return given


def _has_rows(values: Any, treatments: int) -> bool:
    shape = getattr(values, "shape", None)
    if shape is None:
        return len(values) > treatments or any(np.ndim(value) for value in values)
    return shape not in ((), (treatments,))
