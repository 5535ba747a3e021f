"""Tables that are not loaded: a weighted sample of each, and passes over all of its rows."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.design import Design
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import (
    Item,
    Mapped,
    PlaceSums,
    Rows,
    Shared,
    Source,
    WeightSums,
    place_sums,
)
from jaxuplift.data.status import called_function
from jaxuplift.data.tables import Data, SeparateLabels, Table
from jaxuplift.numerics.groups import group_sums, sparse_row
from jaxuplift.numerics.linalg import gram, ratio
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Tree, Values, local, pick
from jaxuplift.stages.rows import CrossFit


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """The way back to a table of which the sample holds only a part."""

    # The sum of a kernel over the batches, in an encoding, with or without a progress bar.
    run: Callable[[Callable[[Table], Any], Encoding, bool], Any]
    encoding: Encoding
    place: np.ndarray  # of each row of the sample
    weight: np.ndarray  # of those rows. Each place's add up to its weight in the table
    example: np.ndarray  # for each place, a row of the sample
    weights: WeightSums  # by place
    enriched: tuple[Table, ...] = ()
    progress: bool = True

    def total(self, kernel: Callable[[Table], Tree]) -> Tree:
        return self.run(kernel, self.encoding, self.progress)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stages:
    """What turns a batch into a source's values. It is sent to the workers."""

    steps: tuple[Callable[[Any], Any], ...] = ()

    def __call__(self, batch: Table) -> Any:
        return functools.reduce(lambda rows, apply: apply(rows), self.steps, batch)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unloaded(Source[Rows]):
    sample: Rows
    stream: Stream = dataclasses.field(metadata={"static": True})
    stages: _Stages = dataclasses.field(metadata={"static": True})
    is_whole = False

    def sum(self, kernel: Callable[[Rows], Tree]) -> Tree:
        stages = self.stages
        return self.stream.total(lambda batch: kernel(stages(batch)))

    def sum_each(
        self,
        items: Callable[[Rows], Iterable[Item]],
        kernel: Callable[[Rows, Item], Tree],
        shared: Callable[[Rows], Shared],
    ) -> tuple[Shared, Iterator[tuple[Item, Tree]]]:
        """Each item may touch few of many populations or clusters, so its sums travel sparse."""

        def sparse_sums(rows: Rows) -> tuple[Shared, list[Any]]:
            each_sum = [jax.tree.map(sparse_row, kernel(rows, item)) for item in items(rows)]
            return shared(rows), each_sum

        def dense(sums: Any, item: Item) -> tuple[Item, Tree]:
            shapes = kernel(self.sample, item)
            return item, jax.tree.map(
                lambda row, like: row.toarray().reshape(like.shape), sums, shapes
            )

        shared_sums, each_sum = self.sum(sparse_sums)
        return shared_sums, itertools.starmap(dense, zip(each_sum, items(self.sample), strict=True))

    def map(self, apply: Callable[[Rows], Mapped], sample: Mapped) -> "Unloaded[Mapped]":
        return Unloaded(sample, self.stream, _Stages((*self.stages.steps, apply)))

    def enriched(self) -> list[Rows]:
        return [self.stages(batch) for batch in self.stream.enriched]

    def places(self) -> int:
        return len(self.stream.example)

    def by_place(self, values: Tree) -> Tree:
        return pick(values, self.stream.example)

    def sum_by_place(self, values: Values) -> Values:
        return group_sums(np.asarray(values), self.stream.place, self.places())

    def mean_by_place(self, values: Values, weight: Values) -> Values:
        return place_sums(self.stream.place, self.places(), weight, values).means()

    def calibrated(self, columns: Callable[[Rows], Values]) -> Values:
        stages = self.stages
        places = self.places()

        def sums(batch: Table) -> PlaceSums:
            return place_sums(batch.place, places, batch.weight, columns(stages(batch)))

        values = columns(self.sample)
        shift = self.stream.total(sums).means() - self.mean_by_place(values, self.stream.weight)
        return values + shift[self.stream.place]

    def scatter(
        self, columns: Callable[[Rows], Values], is_counted: Values
    ) -> tuple[Values, Values]:
        stages = self.stages
        # The sample's means are taken out first, so that no square cancels.
        near = self.mean_by_place(columns(self.sample), self.stream.weight)

        def moments(batch: Table) -> tuple[PlaceSums, Values]:
            apart = columns(stages(batch)) - batch.from_places(near)
            weight = np.asarray(batch.weight, float) * batch.from_places(is_counted)
            return place_sums(batch.place, len(near), weight, apart), gram(apart, weight, apart)

        places, squares = self.stream.total(moments)
        shift = places.means()
        return near + shift, squares - gram(shift, places.weight, shift)

    def weight_sums(self, weight: Values, group: Values, groups: int) -> WeightSums:
        of_places = self.by_place(np.asarray(group))
        return WeightSums(*(np.bincount(of_places, sums, groups) for sums in self.stream.weights))

    def size(self, weight: Values) -> Values:
        return self.stream.weights.rows @ (self.sum_by_place(weight) > 0)

    def thinning(self, weight: Values) -> Values:
        in_sample = ratio(self.sum_by_place(weight) ** 2, self.sum_by_place(weight**2))
        return ratio(in_sample, self.stream.weights.effective_size())[self.stream.place]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LargeData(Data):
    """What `from_frames` makes of a table that it does not load."""

    sample: SeparateLabels
    rows: dict[str, int]
    streams: dict[str, Stream]  # of the tables that the sample does not hold whole
    verify: Callable[[], None]  # refuses any other table that has changed
    # The rows that a random part leaves, and that part, of the rows or else of these clusters.
    parts: Callable[[int, float, np.ndarray | None], tuple["LargeData", "LargeData"]]
    fitted: CrossFit | None = None  # the nuisances, after `cross_fit`

    @property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.sample.encoding

    def __repr__(self) -> str:
        sizes = ", ".join(f"{rows:,} rows of {name}" for name, rows in self.rows.items())
        return f"LargeData({sizes}, populations ({checks.show(self.encoding.populations)[1:-1]}))"

    def source(self, name: str) -> Source[Table]:
        if name not in self.streams:
            return self.sample.source(name)
        stream = self.streams[name]
        table = local(self.sample.table_of(name))
        return Unloaded(table._replace(place=stream.place), stream, _Stages())

    def check_readable(self, key: Array | None) -> None:
        host_only(f"On a table that is not loaded, {called_function()}", key)
        self.verify()

    def with_progress(self, shown: bool) -> "LargeData":
        return self._with_streams(progress=shown)

    def with_fitted(self, fitted: CrossFit) -> Self:
        return dataclasses.replace(self, fitted=fitted)

    def with_design(self, design: Design) -> Self:
        return dataclasses.replace(self, sample=self.sample.with_design(design), fitted=None)

    def with_sample(self, sample: SeparateLabels) -> "LargeData":
        """With the same rows in another encoding, in which the batches will then come."""
        return dataclasses.replace(self._with_streams(encoding=sample.encoding), sample=sample)

    def _with_streams(self, **changes: Any) -> "LargeData":
        streams = {
            name: dataclasses.replace(stream, **changes) for name, stream in self.streams.items()
        }
        return dataclasses.replace(self, streams=streams)
