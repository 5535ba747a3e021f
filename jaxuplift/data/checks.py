"""Turn what users pass into arrays. Values are checked here, on the host; traced ones are not."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data.status import called_function
from jaxuplift.engines.choice import lazy_table
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import PyTree

MAX_COLUMNS = 2_000
MAX_BASIS_SIZE = 4_096
MAX_POPULATIONS = 10_000
MAX_STRATA = 8
MAX_STRATUM_LEVELS = 100_000
MAX_PERIODS = 2_000
MAX_CELLS = 2_000_000
MAX_TREATMENTS = 10

# What users pass. The libraries that these come from share no type.
ColumnLike = Any  # a number, a list, an array, or a pandas, Polars or Arrow series
RowsLike = Any  # an array of rows by features, or a frame


def refuse_rows(bad: np.ndarray, name: str, fault: str) -> None:
    """Raise if any row is bad, with the argument, the count and the first row."""
    if bad.any():
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
        raise ValueError(f"{name} has {fault} in {len(rows)} row(s), first at row {rows[0]}.")


def refuse_past(limit: float, size: int, what: str) -> None:
    if size > limit:
        raise ValueError(f"{size:,} {what} are past the limit of {limit:,}.")


def is_lazy(table: Any) -> bool:
    """Whether it belongs to an engine, and is not loaded."""
    return lazy_table(table) is not None


def refuse_lazy(table: Any) -> None:
    if is_lazy(table):
        raise needs_memory()


def needs_memory(what: str | None = None) -> ValueError:
    return ValueError(
        f"{what or called_function()} does not take a table that is not loaded. Pass a frame in "
        "memory, such as a sample of the rows."
    )


def show(values: Iterable[Any], most: int = 6) -> str:
    """A short list of values, for a message."""
    listed = [repr(v)[:40] for v, _ in zip(values, range(most + 1), strict=False)]
    return "[" + ", ".join(listed[:most] + ["..."] * (len(listed) > most)) + "]"


def shape_of(values: ColumnLike, name: str) -> tuple[int, ...]:
    """`np.shape`, whose own refusal of ragged lists does not name the argument."""
    try:
        return np.shape(values)
    except ValueError as error:
        raise ValueError(f"{name} must be one array, but its parts differ in length.") from error


def same_rows(arguments: Mapping[str, Any]) -> None:
    """Refuse arguments whose lengths, or whose pandas indexes, disagree."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for value in given.values():
        refuse_lazy(value)
    lengths = {name: shape_of(value, name)[:1] for name, value in given.items()}
    if len(set(lengths.values())) > 1 or () in lengths.values():
        listed = ", ".join(f"{k} has {n[0] if n else 'no'} rows" for k, n in lengths.items())
        raise ValueError(f"The lengths differ: {listed}.")
    indexed = [(k, v.index) for k, v in given.items() if hasattr(v, "iloc")]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different indexes. "
                "Align them, or pass arrays to match the rows by position."
            )


def as_array(values: ColumnLike, name: str) -> Any:
    """An array of any type, on the host unless it is traced."""
    if np.ma.is_masked(values):
        refuse_rows(np.ma.getmaskarray(values), name, "masked values")
    return jnp.asarray(values) if is_traced_array(values) else np.asarray(values)


def flat(values: ColumnLike, name: str) -> Any:
    """One value per row, of any type, from shape (n,) or (n, 1)."""
    array = as_array(values, name)
    if array.ndim not in (1, 2) or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have one value per row, but has shape {array.shape}.")
    return array.reshape(len(array))


def is_traced_array(values: ColumnLike) -> bool:
    """`is_traced`, without walking through a long list of plain numbers."""
    return is_traced(values[:1] if isinstance(values, list) else values)


def numbers(values: ColumnLike, name: str) -> Any:
    """Finite real numbers, in a host array of their own precision unless they are traced."""
    if is_traced_array(values):
        return jnp.asarray(values, float)
    array = as_array(values, name)
    if array.dtype.kind in "mMc":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}; see from_frames.")
    if array.dtype.kind != "f":
        try:
            array = array.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold numbers ({error}); see from_frames.") from None
    largest = np.finfo(jnp.result_type(float)).max
    if array.size and not -largest <= array.min() <= array.max() <= largest:
        fault = "NaN, infinity or a number too large for its precision"
        refuse_rows(~(np.abs(np.atleast_1d(array)) <= largest), name, fault)
    return array


def on_device(array: ColumnLike, dtype: Any = float) -> Array:
    """A JAX array of its own. Converting on the host compiles nothing for a new shape."""
    dtype = jnp.result_type(dtype)
    if isinstance(array, Array):
        return array if array.dtype == dtype else array.astype(dtype)
    return jax.device_put(np.array(array, dtype, order="C"))


def tree_on_device(tree: PyTree) -> Any:
    """A pytree of JAX arrays, with its floats at JAX's precision."""

    def move(leaf: Any) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        return on_device(
            leaf, jax.dtypes.canonicalize_dtype(float if leaf.dtype.kind == "f" else leaf.dtype)
        )

    return jax.tree.map(move, tree)


def vector(values: ColumnLike, name: str) -> Array:
    return on_device(numbers(flat(values, name), name))


def per_row(values: ColumnLike, rows: int, name: str) -> Array:
    """One number, repeated, or one per row."""
    array = vector(
        values if np.ndim(values) else (jnp if is_traced(values) else np).full(rows, values), name
    )
    if len(array) != rows:
        raise ValueError(f"{name} has {len(array)} rows, but {rows} are needed.")
    return array


def matrix(values: ColumnLike, name: str) -> Any:
    """Rows by columns, from shape (n, d) or (n,), still on the host if it was there."""
    refuse_lazy(values)
    if np.ndim(values) not in (1, 2):
        raise ValueError(f"{name} must be rows by columns, but has shape {np.shape(values)}.")
    refuse_past(MAX_COLUMNS, (*np.shape(values), 1)[1], f"columns in {name}")
    array = numbers(values, name)
    array = values if isinstance(values, Array) else array  # checked, and spared a copy
    return array[:, None] if array.ndim == 1 else array


def non_negative(values: ColumnLike, name: str) -> Any:
    if not is_traced(values):
        refuse_rows(np.asarray(values) < 0, name, "a negative value")
    return values


def whole_number(value: ColumnLike, name: str) -> int:
    within(value, 0, np.inf, name, closed=True)
    if np.ndim(value) or value != int(value):
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(value)


def weights(values: ColumnLike, rows: int, name: str) -> Array:
    return non_negative(per_row(1.0 if values is None else values, rows, name), name)


def within(value: ColumnLike, low: float, high: float, name: str, *, closed: bool = False) -> None:
    """Refuse a setting that is not inside the interval; `closed` lets it touch the ends."""
    if not is_traced(value):
        v = numbers(value, name)
        inside = (low <= v) & (v <= high) if closed else (low < v) & (v < high)
        if not np.all(inside):
            ends = "[]" if closed else "()"
            outside = v[~inside][0]
            raise ValueError(f"{name} must be in {ends[0]}{low}, {high}{ends[1]}, not {outside:g}.")


def narrow(array: ColumnLike, name: str) -> Array:
    """Move to JAX's precision, unless rounding would blur a column's variation."""
    result = on_device(array)
    if not is_traced(array) and result.dtype.itemsize < array.dtype.itemsize:
        sample = array[:: len(array) // 2048 + 1]
        blur = np.std(sample - sample.astype(result.dtype), axis=0)
        blurred = np.flatnonzero((blur > 0.05 * np.std(sample, axis=0)) & (np.ptp(sample, 0) > 0))
        if len(blurred):
            where = f"Column {blurred[0]} of {name}" if array.ndim == 2 else name
            raise ValueError(
                f"{where} varies too little about its offset for float32 to hold it. "
                "Subtract the offset, or turn on JAX's float64."
            )
    return result
