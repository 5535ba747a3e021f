"""One reading of Arrow's types, whichever engine has handed them out.

Each becomes the type that gives what the same column gives in a pandas frame.
"""

import json
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

_MONTH_DAYS = 30  # as DuckDB counts a month of an interval
_DAY_MICROSECONDS = 86_400_000_000


def from_pandas(frame: Any, name: str) -> Any:
    import pyarrow as pa

    try:
        return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    except pa.ArrowException as error:
        raise ValueError(f"A column mixes types in {name}: {'. '.join(error.args)}.") from None


def with_plain_types(table: "pa.Table") -> Any:
    import pyarrow as pa

    columns = [
        _plain(column, field) for column, field in zip(table.columns, table.schema, strict=True)
    ]
    return pa.table(columns, names=table.column_names) if columns else table


def _plain(column: "pa.ChunkedArray", field: "pa.Field") -> Any:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_dictionary(kind):
        chunks = (
            column if column.num_chunks else pa.chunked_array([column.combine_chunks()])
        ).chunks
        return pa.chunked_array([_plain_dictionary(chunk, field) for chunk in chunks])
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_fixed_size_binary(kind):
        column = _stored(column)
    name, details = _extension(kind, field)
    if name in ("pandas.period", "pandas.interval"):
        return _as_pandas_prints(column, name, json.loads(details))
    if kind == pa.month_day_nano_interval():
        return _durations(column)
    # Arrow has few operations on the views that Polars hands out.
    if pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    return column.cast(pa.large_binary()) if pa.types.is_binary_view(column.type) else column


def _plain_dictionary(chunk: Any, field: "pa.Field") -> Any:
    import pyarrow as pa

    values = _plain(pa.chunked_array([chunk.dictionary]), field).combine_chunks()
    codes = chunk.indices.cast(pa.int32())
    return pa.DictionaryArray.from_arrays(codes, values, ordered=chunk.type.ordered)


def _stored(column: "pa.ChunkedArray") -> Any:
    """Without an extension's meaning. A UUID is then its bytes, which `label_of` spells."""
    import pyarrow as pa

    if isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array(
            [chunk.storage for chunk in column.chunks], column.type.storage_type
        )
    return column.cast(pa.large_binary()) if pa.types.is_fixed_size_binary(column.type) else column


def _extension(kind: Any, field: "pa.Field") -> tuple[str, bytes]:
    """Its name and its details. Until pandas has registered its own, they are in the metadata."""
    if hasattr(kind, "__arrow_ext_serialize__"):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode()
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _as_pandas_prints(column: "pa.ChunkedArray", name: str, details: dict[str, Any]) -> Any:
    import pandas as pd
    import pyarrow as pa

    if name == "pandas.period":
        encoded = column.dictionary_encode().combine_chunks()
        periods = pd.PeriodIndex.from_ordinals(encoded.dictionary.to_numpy(), freq=details["freq"])
        return pa.chunked_array([pa.array([*map(str, periods)], pa.string()).take(encoded.indices)])
    bands = (
        None if ends is None else str(pd.Interval(ends["left"], ends["right"], details["closed"]))
        for ends in column.to_pylist()
    )
    return pa.chunked_array([pa.array(bands, pa.string())])


def _durations(column: "pa.ChunkedArray") -> Any:
    """Arrow has no operation on an interval, so its fields are read as its format lays them out."""
    import pyarrow as pa

    array = pa.concat_arrays(column.chunks) if column.num_chunks else column.combine_chunks()
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    fields = np.frombuffer(array.buffers()[1], layout)[array.offset : array.offset + len(array)]
    days = _MONTH_DAYS * fields["months"].astype(np.int64) + fields["days"]
    microseconds = days * _DAY_MICROSECONDS + fields["nanoseconds"] // 1000
    is_empty = array.is_null().to_numpy(zero_copy_only=False)
    return pa.chunked_array([pa.array(microseconds, pa.duration("us"), mask=is_empty)])
