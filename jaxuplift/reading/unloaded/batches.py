"""A batch, encoded as the sample was. What its labels mean is looked up by its rows' places."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pyarrow as pa

from jaxuplift.data import checks, treatments
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import Table
from jaxuplift.engines.interface import added, batch_rows
from jaxuplift.numerics.values import Tree, pick
from jaxuplift.reading.columns import Column, FrameEncoding, encode_contents
from jaxuplift.reading.unloaded.census import Plan, contents_of
from jaxuplift.reading.unloaded.witnesses import MOST_CLUSTERS
from jaxuplift.sources.passes import ArrowRows, Passes, changed
from jaxuplift.sources.words import distinct_rows, joined, label_words, words_of


def _among(known: np.ndarray, words: np.ndarray, table: str) -> np.ndarray:
    position = np.minimum(np.searchsorted(known, words), len(known) - 1)
    if np.any(known[position] != words):
        raise changed(table, "it has a new label")
    return position


class Clusters(NamedTuple):
    words: np.ndarray  # of them all, in both tables, unless there are too many

    def size(self) -> int:
        return min(len(self.words), MOST_CLUSTERS)

    def codes(self, plan: Plan, table: "pa.Table") -> np.ndarray:
        words = label_words(table[plan.cluster])
        if len(self.words) > MOST_CLUSTERS:
            return (words % np.uint64(MOST_CLUSTERS)).astype(np.int32)
        return _among(self.words, words, plan.table).astype(np.int32)


def identities(rows: ArrowRows, cluster: np.ndarray | None, nested: bool) -> np.ndarray:
    """What decides each row's fold. The folds cut through clusters that hold whole populations."""
    return (rows.identity() if cluster is None or nested else cluster).astype(np.uint32)


@dataclasses.dataclass(frozen=True)
class Reader:
    plan: Plan
    keys: np.ndarray  # the places' words
    by_place: Table  # a row of the sample for each place, without its columns
    clusters: Clusters | None
    nested: bool
    # With fitted curves for rates: in each column, the words of the levels that they never met.
    unknown: dict[str, np.ndarray]

    def batch(self, rows: ArrowRows, encoding: Encoding, weight: np.ndarray | None = None) -> Table:
        assert isinstance(encoding, FrameEncoding)
        plan = self.plan
        table = rows.table
        dtype = jnp.result_type(float)
        place = _among(self.keys, plan.places(table), plan.table)
        of_places = pick(self.by_place, place)
        weight = (plan.weights(table) if weight is None else weight) * (of_places.weight > 0)
        cluster = None if self.clusters is None else self.clusters.codes(plan, table)

        def encoded(columns: tuple[Column, ...]) -> np.ndarray:
            picked = columns if plan.table == "outcomes" else encoding.shared(columns)
            contents = (contents_of(table, column.name) for column in picked)
            return encode_contents(picked, contents, len(table), plan.table, quiet=True)

        controls = encoded(encoding.controls)
        picked = of_places._replace(
            x=encoded(encoding.columns),
            label=np.asarray(self._labels(table, encoding), dtype),
            weight=weight,
            cluster=cluster,
            place=place,
            controls=controls if controls.shape[1] else None,
            identity=identities(rows, cluster, self.nested),
        )
        if self.unknown:
            marks = [
                np.isin(words_of(table[name]), picked) for name, picked in self.unknown.items()
            ]
            picked = picked._replace(cell=-np.any(marks, axis=0).astype(np.int32))
        return picked

    def _labels(self, table: "pa.Table", encoding: Encoding) -> Any:
        plan = self.plan
        if plan.table == "outcomes":
            name = plan.labels[0]
            return checks.numbers(plan.numbers(table, name), plan.called(name))
        position: Any = slice(None)
        if encoding.kind == "doses":
            values = [plan.numbers(table, name) for name in plan.labels]
        else:
            words = joined((words_of(table[name]) for name in plan.labels), len(table))
            rows, position = distinct_rows(pa.chunked_array([words]))
            values = [table[name].take(rows).to_numpy() for name in plan.labels]
        columns = {n: (v, plan.called(n)) for n, v in zip(plan.labels, values, strict=True)}
        return np.asarray(treatments.encode(columns, encoding, False)[0])[position]  # type: ignore[arg-type]


def sum_batches(
    passes: Passes,
    reader: Reader,
    function: Callable[[Table], Tree],
    encoding: Encoding,
    progress: bool,
) -> Tree:
    def summand(rows: ArrowRows) -> Any:
        batches = (reader.batch(rows.part(piece), encoding) for piece in parts_of(rows, encoding))
        return functools.reduce(added, map(function, batches))

    return passes.total(summand, progress)


def parts_of(rows: ArrowRows, encoding: Encoding) -> list[slice]:
    """Each is a batch once it is encoded, when a column of many levels has become many."""
    size = batch_rows(len(encoding.sources()))
    return [slice(start, start + size) for start in range(0, len(rows.position), size)]
