"""Engines that run in this process: an Arrow dataset, a Polars lazy frame, a DuckDB relation."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from jaxuplift.engines.interface import (
    Mapper,
    Origin,
    Summand,
    Task,
    Tick,
    UnreadableError,
    added,
    batch_rows,
    batch_sum,
    batches,
    values_of,
    with_values,
)
from jaxuplift.numerics.threads import in_order

Batches = Generator[tuple[Any, Origin], None, None]

_QUERY = Origin(0, "the query's result")
# One batch's NumPy then runs beside another's XLA, which spreads over further cores by itself.
# Each adds about 150 MB.
_BATCHES_AHEAD = 2


def _sum(function: Summand, batches: Batches, tick: Tick) -> Any:
    """The batches are added in their order, so the result repeats exactly.

    Their reader is closed whatever happens, or the error that a notebook keeps would keep it open.
    """
    import pyarrow as pa

    def of_batch(batch: tuple[Any, Origin]) -> tuple[Any, int]:
        return batch_sum(function, *batch), len(batch[0])

    total = None
    sums = in_order(of_batch, batches, _BATCHES_AHEAD)
    with contextlib.closing(batches), contextlib.closing(sums):
        for part, rows in sums:
            total = added(total, part)
            tick(rows)
    pa.default_memory_pool().release_unused()  # or else the fit that follows comes on top of it
    return total


@dataclasses.dataclass(frozen=True)
class ArrowTable:
    dataset: Any

    @property
    def columns(self) -> list[Any]:
        return self.dataset.schema.names

    def _scanners(self, columns: list[str]) -> Iterator[Any]:
        """Arrow keeps all that it has read of a Parquet file, so each row group is scanned apart.

        Scan options of our own could turn that off, but would lose the dataset's, such as its keys.
        """
        import pyarrow.dataset as ds

        sizes = {"batch_size": batch_rows(len(columns)), "batch_readahead": 1}
        options = {"columns": columns, "fragment_readahead": 1, **sizes}
        files = self._parquet_files()
        if files is None:
            yield self.dataset.scanner(**options)
            return
        for file in files:
            for group in file.split_by_row_group():
                yield ds.Scanner.from_fragment(group, schema=self.dataset.schema, **options)

    def _parquet_files(self) -> Any:
        import pyarrow.dataset as ds

        if not isinstance(getattr(self.dataset, "format", None), ds.ParquetFileFormat):
            return None
        try:
            return self.dataset.get_fragments()
        except ValueError:  # a dataset with a filter does not give them
            return None

    def _batches(self, columns: list[str]) -> Batches:
        import pyarrow as pa

        def file_of(piece: Any) -> str:
            path = getattr(piece.fragment, "path", None)
            return "the table" if path is None else f"the file {path!r}"

        pieces = (piece for scanner in self._scanners(columns) for piece in scanner.scan_batches())
        try:
            for number, (name, of_file) in enumerate(itertools.groupby(pieces, file_of)):
                yield from batches((piece.record_batch for piece in of_file), Origin(number, name))
        except (pa.ArrowException, OSError) as error:
            message = self._other_type(columns) or f"The table cannot be read: {error}"
            raise UnreadableError(message) from error

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        return _sum(function, self._batches(columns), tick)

    def _other_type(self, columns: list[str]) -> str | None:
        """Arrow's own message names neither the column nor the file."""
        import pyarrow as pa

        for path in getattr(self.dataset, "files", ()):
            try:
                fragment = self.dataset.format.make_fragment(path, self.dataset.filesystem)
                fields = [field for field in fragment.physical_schema if field.name in columns]
            except (pa.ArrowException, OSError):
                return None
            for field in fields:
                if field.type != (wanted := self.dataset.schema.field(field.name).type):
                    try:
                        fragment.count_rows(pa.compute.field(field.name).cast(wanted).is_valid())
                    except pa.ArrowException as error:
                        return (
                            f"Column {field.name!r} is {wanted} in the dataset, but {field.type} "
                            f"in the file {path!r}: {error}."
                        )
        return None

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        import pyarrow as pa
        import pyarrow.dataset as ds

        task = Task(function)
        pieces = (
            piece for scanner in self._scanners(self.columns) for piece in scanner.to_batches()
        )
        results = (with_values(piece, names, task, piece.select(columns)) for piece in pieces)
        schema = pa.schema([*self.dataset.schema, *((name, pa.float64()) for name in names)])
        return ds.Scanner.from_batches(pa.RecordBatchReader.from_batches(schema, results))


@dataclasses.dataclass(frozen=True)
class PolarsTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return self.frame.collect_schema().names()

    def _chosen(self, columns: list[str]) -> Any:
        """By position, since Polars reads some names as patterns."""
        import polars as pl

        return pl.nth([*map(self.columns.index, columns)])

    def _batches(self, columns: list[str]) -> Batches:
        query = self.frame.select(self._chosen(columns))
        pieces = query.collect_batches(chunk_size=batch_rows(len(columns)))
        yield from batches((piece.to_arrow() for piece in pieces), _QUERY)

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        return _sum(function, self._batches(columns), tick)

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        import polars as pl

        task = Task(function)

        def extended(piece: Any) -> Any:
            return piece.with_columns(*map(pl.Series, names, values_of(task, piece, names).T))

        schema = {**self.frame.collect_schema(), **dict.fromkeys(names, pl.Float64)}
        options = {"predicate_pushdown": False, "projection_pushdown": False}
        return self.frame.map_batches(extended, schema=schema, streamable=True, **options)


def duckdb_table(relation: Any) -> "DuckDBTable":
    """Version 1.5 cuts a stream short in silence, and reads `map`'s values after freeing them."""
    import duckdb

    if int(duckdb.__version__.split(".")[0]) < 2:
        raise ValueError(f"A relation needs DuckDB 2.0 or later, not {duckdb.__version__}.")
    return DuckDBTable(relation)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@dataclasses.dataclass(frozen=True)
class DuckDBTable:
    relation: Any

    @property
    def columns(self) -> list[Any]:
        return self.relation.columns

    def _batches(self, columns: list[str]) -> Batches:
        chosen = self.relation.select(", ".join(map(_quoted, columns)))
        with chosen.to_arrow_reader(batch_rows(len(columns))) as reader:
            yield from batches(reader, _QUERY)

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        return _sum(function, self._batches(columns), tick)

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        """By `map`, which alone runs Python within the relation's own query and connection.

        It goes through pandas, which would change decimals, large integers and NaN, and loses the
        type of an empty column. So the table's own values ride along as text that is never empty.
        """
        kept = [f"kept_{i}" for i in range(len(self.columns))]
        originals = [*zip(kept, map(_quoted, self.columns), self.relation.types, strict=True)]
        packed = [f"coalesce('=' || {name}::varchar, '') as {key}" for key, name, _ in originals]
        inputs = [f"{_quoted(name)} as input_{i}" for i, name in enumerate(columns)]
        results = [f"result_{i}" for i in range(len(names))]
        function = functools.partial(_duckdb_values, Task(function), columns, kept, results)
        schema = dict.fromkeys(kept, "varchar") | dict.fromkeys(results, "double")
        result = self.relation.select(", ".join(packed + inputs)).map(function, schema=schema)
        unpacked = [
            f"substr(nullif({key}, ''), 2)::{kind} as {name}" for key, name, kind in originals
        ]
        named = (f"{key} as {_quoted(name)}" for key, name in zip(results, names, strict=True))
        return result.select(", ".join([*unpacked, *named]))


def _duckdb_values(
    function: Mapper, columns: list[str], kept: list[str], results: list[str], frame: Any
) -> Any:
    values = values_of(function, frame.drop(columns=kept).set_axis(columns, axis=1), results)
    return frame[kept].assign(**dict(zip(results, values.T, strict=True)))
