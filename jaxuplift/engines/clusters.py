"""Dask and Spark. Each partition's sum is a pure task, so the engine may run it again."""

import dataclasses
import functools
import pickle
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
        sums = [delayed(_dask_sum)(shared, part, number) for number, part in parts]
        while len(sums) > 1:
            sums = [delayed(added)(*sums[i : i + _FAN_IN]) for i in range(0, len(sums), _FAN_IN)]
        return sums[0].compute()

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        import pandas as pd

        def values(part: Any) -> Any:
            found = function(part) if len(part) else np.zeros((0, len(names)))
            return pd.DataFrame(found.astype(float), part.index, names)

        result = self.frame.map_partitions(values, meta=dict.fromkeys(names, float))
        return result[names[0]] if len(names) == 1 else result


def _dask_sum(function: Summand, part: Any, number: int) -> Any:
    origin = _origin(number)
    return partition_sum(function, [from_pandas(part, origin.name)], origin)


@dataclasses.dataclass(frozen=True)
class SparkTable:
    frame: Any

    @property
    def columns(self) -> list[Any]:
        return self.frame.columns

    def total(self, function: Summand, columns: list[str], tick: Tick) -> Any:
        chosen = self.frame.select(*("`" + name.replace("`", "``") + "`" for name in columns))
        sums = chosen.mapInArrow(functools.partial(_spark_sum, function), "sums binary").rdd
        total = sums.map(lambda row: pickle.loads(row[0])).treeAggregate(None, _either, _either)
        if isinstance(total, ValueError):
            raise total
        return total

    def mapped(self, function: Mapper, names: list[str]) -> Any:
        from pyspark.sql import types

        fields = [types.StructField(name, types.DoubleType()) for name in names]
        extended = functools.partial(map, functools.partial(with_values, function, names))
        return self.frame.mapInArrow(extended, types.StructType([*self.frame.schema, *fields]))


def _spark_sum(function: Summand, pieces: Iterator[Any]) -> Iterator[Any]:
    """A refusal is returned. If it were raised, Spark would retry it and then wrap it."""
    import pyarrow as pa
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task is not None
    try:
        total = partition_sum(function, pieces, _origin(task.partitionId()))
    except ValueError as error:
        total = error
    yield pa.record_batch({"sums": [pickle.dumps(total)]})


def _either(first: Any, second: Any) -> Any:
    """The sum, or else the first refusal."""
    try:
        return next((e for e in (first, second) if isinstance(e, ValueError)), None) or added(
            first, second
        )
    except ValueError as error:
        return error
