"""What the numbers in a table stand for: the columns, the populations and the treated label."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core import checks
from jaxuplift.core.status import is_traced

Label = str | int | float

_TREATED = {"1", "yes", "y", "true", "t", "treated", "treatment"}
_UNTREATED = {"0", "-1", "no", "n", "false", "f", "untreated", "control"}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """How a table's columns and labels become numbers. It travels with data, moments and models.

    Pass `data.encoding` as `encoding=` for a holdout, a later batch or the other party's table.
    """

    names: tuple[str, ...]  # of the encoded columns
    populations: tuple[Label, ...]  # the labels of populations 0 and 1
    treated: str | None = None  # the treated label, if it had to be named
    named: bool = False  # whether a frame's columns are matched by name

    def features(self, x: Any) -> Array:
        """The matrix that bases and networks see."""
        return checks.on_device(self.matrix(x, "x"))

    def matrix(self, x: Any, name: str) -> Any:
        if self.named and (present := column_names(x)) is not None:
            require_columns(self.names, present, name)
            x = np.column_stack([np.asarray(x[column]) for column in self.names])
        array = checks.matrix(x, name)
        if array.shape[1] != len(self.names):
            raise ValueError(
                f"{name} has {array.shape[1]} column(s), but {len(self.names)} are needed. "
                "A single row has shape (1, columns)."
            )
        return array

    def layout(self) -> Any:
        """Whatever must be equal for a column to mean the same thing in two encodings."""
        return self.names


def column_names(x: Any) -> tuple[str, ...] | None:
    """The names of a data frame's columns, if it has any."""
    names = getattr(x, "column_names", None) or getattr(x, "columns", None)
    return tuple(names) if names is not None and all(isinstance(n, str) for n in names) else None


def require_columns(needed: Any, present: Any, table: str) -> None:
    if missing := [name for name in needed if name not in present]:
        raise ValueError(
            f"{table} lacks the column(s) {checks.show(missing)}; "
            f"it has {checks.show(present, 30)}."
        )


def check_agree(first: Encoding, second: Encoding, *, labels: bool = False) -> None:
    """Refuse to combine things whose columns differ, or with `labels` whose populations do."""
    if first.layout() != second.layout():
        raise ValueError(
            f"The encodings differ: columns {checks.show(first.names)} against "
            f"{checks.show(second.names)}, or their levels or fill values. "
            "Build the later data with encoding= set to the first one's."
        )
    if labels and first.populations != second.populations:
        raise ValueError(
            f"The encodings differ: populations {first.populations} against {second.populations}."
        )


def distinct(values: np.ndarray, name: str) -> tuple[list[Label], np.ndarray]:
    """The sorted labels, with text trimmed and whole numbers as int, and each row's position."""
    if values.dtype.kind in "biuf":
        low, high = checks.numbers(values, name).min(), values.max()
        if np.all((values == low) | (values == high)):
            raw, codes = np.unique([low, high]), (values != low).astype(np.int32)
        else:
            raw, codes = np.unique(values, return_inverse=True)
        found = raw.tolist()
    else:
        seen: dict[Any, int] = {}
        codes = np.array([seen.setdefault(value, len(seen)) for value in values.tolist()])
        found = list(seen)
    labels = [label_of(value) for value in found]
    checks.refuse_rows(np.array([label == "" for label in labels])[codes], name, "an empty label")
    ordered = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    position = {label: i for i, label in enumerate(ordered)}
    return ordered, np.array([position[label] for label in labels], np.int32)[codes]


def label_of(value: Any) -> Label:
    if isinstance(value, bool | np.bool_ | int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        # Through float32's shortest form, 0.1 is one label whichever precision held it.
        return int(value) if value == int(value) else float(str(np.float32(value)))
    text = (value.decode() if isinstance(value, bytes) else str(value)).strip()
    return "" if not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT") else text


def fold_case(label: Any) -> str:
    return str(label_of(label)).casefold()


def treatment_indicator(values: Any, treated: Any, name: str, *, both: bool = False) -> Array:
    """Treatments as 0/1, from 0/1, ±1, booleans, yes/no, or two labels with `treated` named.

    With `both`, a column in which nobody or everybody is treated is refused.
    """
    values = checks.flat(values, name)
    if is_traced(values):
        if treated is not None:
            return jnp.asarray(values == float(treated), float)
        values = jnp.asarray(values, float)
        return jnp.where(values.min() < -0.5, (values + 1) / 2, values)
    labels, codes = distinct(values, name)
    words = [fold_case(label) for label in labels]
    if treated is None:
        is_treated = [word in _TREATED for word in words]
        understood = set(words) <= _TREATED | _UNTREATED and not {"0", "-1"} <= set(words)
    else:
        is_treated = [word == fold_case(treated) for word in words]
        understood = len(set(words) - {fold_case(treated)}) <= 1
    if not understood:
        raise ValueError(
            f"{name} has the labels {checks.show(labels)}. Use 0/1, ±1, booleans or yes/no, "
            "or two other labels with treated= naming the treated one"
            + ("." if treated is None else f" (it is {treated!r} now).")
        )
    if both and len(set(is_treated)) == 1:
        raise ValueError(
            f"The uplift is not identified: {'everybody' if is_treated[0] else 'nobody'} is "
            f"treated. {name} has only the label(s) {checks.show(labels)}."
        )
    return checks.on_device(np.array(is_treated)[codes])


def population_codes(
    columns: dict[str, Any], known: tuple[Label, ...]
) -> tuple[tuple[Label, ...], list[Array]]:
    """The two population labels, and each table's rows as 0 or 1."""
    arrays = {name: checks.flat(values, name) for name, values in columns.items()}
    if is_traced(arrays):
        first = known[0] if known else jnp.stack([a.min() for a in arrays.values()]).min()
        return known or (0, 1), [jnp.asarray(a != first, jnp.int32) for a in arrays.values()]
    found = {name: distinct(array, name) for name, array in arrays.items()}
    seen = [set(labels) for labels, _ in found.values()]
    pair = known or tuple(next(iter(found.values()))[0])
    if len(pair) != 2 or any(s - set(pair) if known else s != set(pair) for s in seen):
        listed = "; ".join(f"{name} has {checks.show(f[0])}" for name, f in found.items())
        wanted = f"the populations {list(known)}" if known else "the same two population labels"
        raise ValueError(f"Each table needs {wanted}, but {listed}.")
    return pair, [
        checks.on_device(
            np.array([pair.index(label) for label in labels], np.int32)[codes], np.int32
        )
        for labels, codes in found.values()
    ]
