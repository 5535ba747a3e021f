"""Dask and Spark. Each partition's sum is a pure task, so the engine may run it again."""

import contextlib
import dataclasses
import functools
import pickle
import threading
from collections.abc import Iterator
from typing import Any

from jaxuplift.engines.interface import (
    Mapper,
    Origin,
    Summand,
    Task,
    Tick,
    added,
    partition_sum,
    values_of,
    with_values,
)
from jaxuplift.engines.schema import from_pandas

_FAN_IN = 8  # sums that one task adds up, as in Dask's own reductions
_WATCH_SECONDS = 1.0
# Spark's driver has 1 GB by default, and copies what it collects several times. So a sample of up
# to 500 MB is cut into pieces, which are dealt among small partitions that come in a few turns.
_PIECE_BYTES = 2**18
_PARTS = 24
_TURNS = 4


def _origin(partition: int) -> Origin:
    return Origin(partition, f"partition {partition}")


@dataclasses.dataclass(frozen=True)
class DaskTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return [*self.frame.columns]

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        from dask import delayed

        shared = delayed(Task(function), traverse=False)  # one copy in the graph
        parts = enumerate(self.frame[columns].to_delayed())
        partial_sums = [delayed(_dask_sum)(shared, part, number) for number, part in parts]
        sums = [one[0] for one in partial_sums]
        counts = [one[1] for one in partial_sums]
        while len(sums) > 1:
            sums = [delayed(added)(*sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return _computed(sums[0], counts, tick)

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        import pandas as pd

        task = Task(function)

        def values(part: Any) -> Any:
            return pd.DataFrame(values_of(task, part, names), part.index, names)

        result = self.frame[columns].map_partitions(values, meta=dict.fromkeys(names, float))
        return result[names[0]] if len(names) == 1 else result


def _dask_sum(function: Summand, part: Any, number: int) -> tuple[Any, int]:
    origin = _origin(number)
    return partition_sum(function, [from_pandas(part, origin.name)], origin), len(part)


def _computed(total: Any, counts: list[Any], tick: Tick) -> Any:
    """On the user's cluster, or else on Dask's local scheduler, with a tick for each count."""
    import dask
    from dask.callbacks import Callback

    if dask.config.get("scheduler", None) != "dask.distributed":
        keys = {count.key for count in counts}
        with Callback(posttask=lambda key, rows, *_: key in keys and tick(rows)):
            return dask.compute(total, *counts)[0]
    import distributed

    result, *pending = distributed.get_client().compute([total, *counts])
    for _, rows in distributed.as_completed(pending, with_results=True):
        tick(rows)
    return result.result()


def spark_table(frame: Any) -> "SparkTable":
    if type(frame).__module__.startswith("pyspark.sql.connect"):
        raise ValueError(
            "A frame of Spark Connect cannot be read, since its session has no SparkContext. Use a "
            "classic session, or write the frame to Parquet and pass that as an Arrow dataset."
        )
    return SparkTable(frame)


@dataclasses.dataclass(frozen=True)
class SparkTable:
    """`mapInArrow` reads a dot in a name as a path, so the columns go through it by number."""

    frame: Any

    @property
    def columns(self) -> list[Any]:
        return self.frame.columns

    def _numbered(self) -> Any:
        return self.frame.toDF(*(f"kept_{i}" for i in range(len(self.columns))))

    def _inputs(self, columns: list[str]) -> list[Any]:
        """Of `_numbered`. A time stamp is the session's local time, as in `toPandas`."""
        from pyspark.sql import functions, types

        inputs = []
        for i, position in enumerate(map(self.columns.index, columns)):
            column = functions.col(f"kept_{position}")
            if isinstance(self.frame.schema[position].dataType, types.TimestampType):
                column = column.cast(types.TimestampNTZType())
            inputs.append(column.alias(f"input_{i}"))
        return inputs

    def total(self, function: Summand, columns: list[str], tick: Tick, grows: bool = False) -> Any:
        rows = self.frame.sparkSession.sparkContext.accumulator(0)
        summand = functools.partial(_spark_sum, Task(function), columns, rows)
        chosen = self._numbered().select(*self._inputs(columns))
        pieces = chosen.mapInArrow(summand, "partition long, start long, content binary")
        with _ticking(rows, tick):
            if grows:
                total = functools.reduce(_either, _unpickled(_gathered(pieces)), None)
            else:
                total = pieces.rdd.mapPartitions(_unpickled).treeAggregate(None, _either, _either)
        if isinstance(total, ValueError):
            raise total
        return total

    def mapped(self, function: Mapper, columns: list[str], names: list[str]) -> Any:
        from pyspark.sql import types

        numbered = self._numbered()
        task = Task(function)
        width = len(self.columns)
        results = [f"result_{i}" for i in range(len(names))]

        def extended(pieces: Iterator[Any]) -> Iterator[Any]:
            for piece in pieces:
                inputs = piece.select(range(width, piece.num_columns)).rename_columns(columns)
                yield with_values(piece.select(range(width)), results, task, inputs)

        fields = [*numbered.schema, *(types.StructField(n, types.DoubleType()) for n in results)]
        with_inputs = numbered.select("*", *self._inputs(columns))
        return with_inputs.mapInArrow(extended, types.StructType(fields)).toDF(
            *self.columns, *names
        )


@contextlib.contextmanager
def _ticking(accumulator: Any, tick: Tick) -> Iterator[None]:
    """Spark has no callback for a finished task, so a thread watches the count of rows."""
    done = threading.Event()

    def watch() -> None:
        seen = 0
        is_done = False
        while not is_done:
            is_done = done.wait(_WATCH_SECONDS)
            before = seen
            seen = accumulator.value
            tick(seen - before)

    thread = threading.Thread(target=watch)
    (thread).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _spark_sum(
    function: Summand, columns: list[str], rows: Any, pieces: Iterator[Any]
) -> Iterator[Any]:
    """A partition's sum, pickled and cut up.

    A refusal is returned. If it were raised, Spark would retry it and then wrap it.
    """
    import pyarrow as pa
    from pyspark import TaskContext

    def counted(piece: Any) -> Any:
        rows.add(len(piece))
        return piece.rename_columns(columns)

    task = TaskContext.get()
    assert task is not None
    try:
        total = partition_sum(function, map(counted, pieces), _origin(task.partitionId()))
    except ValueError as error:
        total = error
    content = pickle.dumps(total)
    for start in range(0, len(content), _PIECE_BYTES):
        piece = {"partition": task.partitionId(), "start": start}
        yield pa.RecordBatch.from_pylist(
            [piece | {"content": content[start : start + _PIECE_BYTES]}]
        )


def _gathered(pieces: Any) -> Iterator[Any]:
    """Through Arrow: the driver keeps the rows that `collect` and `toLocalIterator` hand out."""
    from pyspark import StorageLevel
    from pyspark.sql import functions

    kept = pieces.repartition(_PARTS, "partition", "start").persist(StorageLevel.DISK_ONLY)
    try:
        for turn in range(_TURNS):
            this_turn = kept.where(functions.spark_partition_id() % _TURNS == turn).toArrow()
            yield from zip(*this_turn.to_pydict().values(), strict=True)
    finally:
        kept.unpersist()


def _unpickled(pieces: Iterator[Any]) -> Iterator[Any]:
    """The partitions' sums in their order, from their pieces in any."""
    partitions: dict[int, dict[int, bytes]] = {}
    for partition, start, content in pieces:
        partitions.setdefault(partition, {})[start] = content
    for partition in sorted(partitions):
        partition_sum = partitions.pop(partition)
        yield pickle.loads(b"".join(partition_sum[start] for start in sorted(partition_sum)))


def _either(first: Any, second: Any) -> Any:
    """The sum, or else the first refusal."""
    refusals = [one for one in (first, second) if isinstance(one, ValueError)]
    if refusals:
        return refusals[0]
    try:
        return added(first, second)
    except ValueError as error:
        return error
