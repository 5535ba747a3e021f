"""Dask and Spark. Each partition's sum is a pure task, so the engine may run it again."""

import contextlib
import dataclasses
import functools
import pickle
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxuplift.engines.interface import (
    Mapper,
    Origin,
    Summand,
    Tick,
    added,
    partition_sum,
    with_values,
)

_FAN_IN = 8  # sums that one task adds up, as in Dask's own reductions
_WATCH_SECONDS = 1.0


def _origin(partition: int) -> Origin:
    return Origin(partition, f"partition {partition}")


def from_pandas(frame: Any, name: str) -> Any:
    import pyarrow as pa

    try:
        return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    except pa.ArrowException as error:
        raise ValueError(f"A column mixes types in {name}: {'. '.join(error.args)}.") from None


@dataclasses.dataclass(frozen=True)
class DaskTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return [*self.frame.columns]

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        from dask import delayed

        shared = delayed(function, traverse=False)  # one copy in the graph
        parts = enumerate(self.frame[columns].to_delayed())
        own = [delayed(_dask_sum)(shared, part, number) for number, part in parts]
        sums, counts = [one[0] for one in own], [one[1] for one in own]
        while len(sums) > 1:
            sums = [delayed(added)(*sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return _computed(sums[0], counts, tick)

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        import pandas as pd

        def values(part: Any) -> Any:
            found = function(part) if len(part) else np.zeros((0, len(names)))
            return pd.DataFrame(found.astype(float), part.index, names)

        result = self.frame.map_partitions(values, meta=dict.fromkeys(names, float))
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


@dataclasses.dataclass(frozen=True)
class SparkTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return self.frame.columns

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        chosen = self.frame.select(*("`" + name.replace("`", "``") + "`" for name in columns))
        rows = self.frame.sparkSession.sparkContext.accumulator(0)
        sums = chosen.mapInArrow(functools.partial(_spark_sum, function, rows), "sums binary").rdd
        with _ticking(rows, tick):
            total = sums.map(lambda row: pickle.loads(row[0])).treeAggregate(None, _either, _either)
        if isinstance(total, ValueError):
            raise total
        return total

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        from pyspark.sql import types

        fields = [types.StructField(name, types.DoubleType()) for name in names]

        def extended(pieces: Iterator[Any]) -> Iterator[Any]:
            return (with_values(function, names, piece) for piece in pieces)

        return self.frame.mapInArrow(extended, types.StructType([*self.frame.schema, *fields]))


@contextlib.contextmanager
def _ticking(accumulator: Any, tick: Tick) -> Iterator[None]:
    """Spark has no callback for a finished task, so a thread watches the count of rows."""
    done = threading.Event()

    def watch() -> None:
        seen, is_done = 0, False
        while not is_done:
            is_done, before, seen = done.wait(_WATCH_SECONDS), seen, accumulator.value
            tick(seen - before)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _spark_sum(function: Summand, rows: Any, pieces: Iterator[Any]) -> Iterator[Any]:
    """A refusal is returned. If it were raised, Spark would retry it and then wrap it."""
    import pyarrow as pa
    from pyspark import TaskContext

    def counted(piece: Any) -> Any:
        rows.add(len(piece))
        return piece

    task = TaskContext.get()
    assert task is not None
    try:
        total = partition_sum(function, map(counted, pieces), _origin(task.partitionId()))
    except ValueError as error:
        total = error
    yield pa.record_batch({"sums": [pickle.dumps(total)]})


def _either(first: Any, second: Any) -> Any:
    """The sum, or else the first refusal."""
    if refusals := [one for one in (first, second) if isinstance(one, ValueError)]:
        return refusals[0]
    try:
        return added(first, second)
    except ValueError as error:
        return error
