"""Engines that run in this process: an Arrow dataset, a Polars lazy frame, a DuckDB relation."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxuplift.engines.interface import (
    Mapper,
    Origin,
    Summand,
    Tick,
    added,
    batch_rows,
    batch_sum,
    batches,
    with_values,
)

_QUERY = Origin(0, "the query's result")
# One batch's NumPy then runs beside another's XLA, which spreads over further cores by itself.
# Each thread adds about 150 MB.
_THREADS = 2


def _threaded_sum(function: Summand, found: Iterable[tuple[Any, Origin]], tick: Tick) -> Any:
    """The batches are added in their order, so the result repeats exactly."""
    import pyarrow as pa

    total, waiting = None, deque[Any]()
    with ThreadPoolExecutor(_THREADS) as pool:
        for batch, origin in found:
            waiting.append(pool.submit(batch_sum, function, batch, origin))
            tick(len(batch))
            if len(waiting) > _THREADS:
                total = added(total, waiting.popleft().result())
        total = added(total, *(job.result() for job in waiting))
    pa.default_memory_pool().release_unused()  # or else the fit that follows comes on top of it
    return total


@dataclasses.dataclass(frozen=True)
class ArrowTable:
    dataset: Any

    @property
    def columns(self) -> list[Any]:
        return self.dataset.schema.names

    def _scanner(self, columns: list[str]) -> Any:
        """Left to itself, Arrow reads many files ahead, and keeps each one's bytes to its end."""
        import pyarrow.dataset as ds

        is_parquet = isinstance(getattr(self.dataset, "format", None), ds.ParquetFileFormat)
        options = ds.ParquetFragmentScanOptions(pre_buffer=False) if is_parquet else None
        return self.dataset.scanner(
            columns=columns,
            batch_size=batch_rows(len(columns)),
            batch_readahead=1,
            fragment_readahead=1,
            fragment_scan_options=options,
        )

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        import pyarrow as pa

        def file_of(piece: Any) -> str:
            path = getattr(piece.fragment, "path", None)
            return "the table" if path is None else f"the file {path!r}"

        def of_files() -> Iterator[tuple[Any, Origin]]:
            files = itertools.groupby(self._scanner(columns).scan_batches(), file_of)
            for number, (name, pieces) in enumerate(files):
                yield from batches((piece.record_batch for piece in pieces), Origin(number, name))

        try:
            return _threaded_sum(function, of_files(), tick)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                self._other_type(columns) or f"The table has changed or cannot be read: {error}"
            ) from error

    def _other_type(self, columns: list[str]) -> str | None:
        """Arrow's own message names neither the column nor the file."""
        import pyarrow as pa

        for path in getattr(self.dataset, "files", ()):
            try:
                own = self.dataset.format.make_fragment(path, self.dataset.filesystem)
                fields = [field for field in own.physical_schema if field.name in columns]
            except (pa.ArrowException, OSError):
                return None
            for field in fields:
                if field.type != (wanted := self.dataset.schema.field(field.name).type):
                    try:
                        own.count_rows(pa.compute.field(field.name).cast(wanted).is_valid())
                    except pa.ArrowException as error:
                        return (
                            f"Column {field.name!r} is {wanted} in the dataset, but {field.type} "
                            f"in the file {path!r}: {error}."
                        )
        return None

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        import pyarrow.dataset as ds

        result = _Mapped(
            self.dataset.schema, self._scanner(self.columns).to_batches, function, names
        )
        return ds.Scanner.from_batches(result.reader())


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """Batches with new columns. DuckDB asks for their stream anew each time that it reads them."""

    fields: Any  # of the batches as they come
    pieces: Callable[[], Iterable[Any]]
    function: Mapper
    names: list[str]

    def reader(self) -> Any:
        import pyarrow as pa

        def extended() -> Iterable[Any]:
            yield from map(functools.partial(with_values, self.function, self.names), self.pieces())

        schema = pa.schema([*self.fields, *((name, pa.float64()) for name in self.names)])
        return pa.RecordBatchReader.from_batches(schema, extended())

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.reader().__arrow_c_stream__(requested_schema)


@dataclasses.dataclass(frozen=True)
class PolarsTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return self.frame.collect_schema().names()

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        pieces = self.frame.select(columns).collect_batches(chunk_size=batch_rows(len(columns)))
        return _threaded_sum(function, batches((p.to_arrow() for p in pieces), _QUERY), tick)

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        import polars as pl

        def extended(piece: Any) -> Any:
            values = function(piece).astype(float).T
            return piece.with_columns(*map(pl.Series, names, values))

        schema = {**self.frame.collect_schema(), **dict.fromkeys(names, pl.Float64)}
        options = {"predicate_pushdown": False, "projection_pushdown": False}
        return self.frame.map_batches(extended, schema=schema, streamable=True, **options)


@dataclasses.dataclass(frozen=True)
class DuckDBTable:
    relation: Any

    @property
    def columns(self) -> list[Any]:
        return self.relation.columns

    def _reader(self, columns: list[str]) -> Any:
        quoted = ('"' + name.replace('"', '""') + '"' for name in columns)
        return self.relation.select(", ".join(quoted)).to_arrow_reader(batch_rows(len(columns)))

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        return _threaded_sum(function, batches(self._reader(columns), _QUERY), tick)

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        import duckdb

        schema = self.relation.limit(0).to_arrow_table().schema
        pieces = functools.partial(self._reader, self.columns)
        # A connection runs one query at a time, so the result needs one of its own.
        return duckdb.connect().from_arrow(_Mapped(schema, pieces, function, names))
