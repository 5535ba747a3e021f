"""Data whose tables are not loaded: a weighted sample of each, and sums over all of its rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Tree, Values


class Batch(NamedTuple):
    """Some encoded rows of one table. Their place tells their population, strata and cell."""

    data: SeparateLabels
    place: np.ndarray
    places: int

    def weight(self) -> np.ndarray:
        (table,) = self.data.tables().values()
        return np.asarray(table.weight, float)

    def means(self, values: Values, counted: Any = True) -> "PlaceMeans":
        """Of rows by columns."""
        weight = self.weight() * counted
        sums = weight, weight[:, None] * np.asarray(values)
        return PlaceMeans(*(group_sums(part, self.place, self.places) for part in sums))


class PlaceMeans(NamedTuple):
    weight: np.ndarray
    sums: np.ndarray

    def value(self) -> np.ndarray:
        return ratio(self.sums, self.weight[:, None])


@dataclasses.dataclass(frozen=True)
class Stream:
    """A table of which the sample holds only a part. Every place has its exact weight there."""

    # The sum of a function over the batches, in an encoding, with or without a progress bar.
    run: Callable[[Callable[[Batch], Any], Encoding, bool], Any]
    encoding: Encoding
    place: np.ndarray  # of each row of the sample
    example: np.ndarray  # for each place, a row of the sample
    powers: np.ndarray  # (3, places): the number of rows, and the sums of w and of w²
    # A larger sample of the outcomes, in which rare values are commoner and weighted down.
    enriched: tuple[Batch, ...] = ()
    progress: bool = True

    def total(self, function: Callable[[Batch], Tree]) -> Tree:
        return self.run(function, self.encoding, self.progress)

    def by_group(self, group: Values, groups: int) -> np.ndarray:
        """`powers`, in groups of whole places, from the group of each row of the sample."""
        return group_sums(self.powers.T, np.asarray(group)[self.example], groups).T

    def sample_means(self, values: Values, weight: Values) -> np.ndarray:
        """By place, of the sample's rows by columns."""
        sums = (
            group_sums(v, self.place, len(self.example)) for v in (weight, (values.T * weight).T)
        )
        return PlaceMeans(*map(np.asarray, sums)).value()

    def thinning(self, weight: Values) -> np.ndarray:
        """At each row, the variance of its place's mean in the table over that in the sample."""
        own = (np.bincount(self.place, weight**power) for power in (2, 1))
        in_table = ratio(self.powers[2], self.powers[1] ** 2)
        return ratio(in_table, ratio(next(own), next(own) ** 2))[self.place]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LargeData:
    """What `from_frames` makes of a table that it does not load."""

    sample: SeparateLabels
    rows: dict[str, int]
    streams: dict[str, Stream]  # of the tables that the sample does not hold whole
    verify: Callable[[], None]  # refuses any other table that has changed
    # The rows that a random part leaves, and that part, of the rows or else of these clusters.
    parts: Callable[[int, float, np.ndarray | None], tuple[Any, Any]]
    fitted: Any = None  # the nuisances, after `cross_fit`

    @property
    def encoding(self) -> Encoding:
        return self.sample.encoding

    def __repr__(self) -> str:
        sizes = ", ".join(f"{rows:,} rows of {name}" for name, rows in self.rows.items())
        return f"LargeData({sizes}, populations ({checks.show(self.encoding.populations)[1:-1]}))"

    def with_sample(self, sample: SeparateLabels) -> "LargeData":
        """With the same rows in another encoding, in which the batches will then come."""
        streams = {
            n: dataclasses.replace(s, encoding=sample.encoding) for n, s in self.streams.items()
        }
        return dataclasses.replace(self, sample=sample, streams=streams)

    def with_progress(self, shown: bool) -> "LargeData":
        streams = {n: dataclasses.replace(s, progress=shown) for n, s in self.streams.items()}
        return dataclasses.replace(self, streams=streams)


Data = SeparateLabels | LargeData


def sample_of(data: Data) -> SeparateLabels:
    """The rows that are in memory, for a function that knows what to do with any others."""
    if isinstance(data, LargeData):
        return data.sample
    check_data(data)
    return data


def stream_of(data: Data, name: str) -> Stream | None:
    return data.streams.get(name) if isinstance(data, LargeData) else None


def check_rule(given: Any, data: Data, name: str) -> Any:
    """Refuse values by row for a table that is not loaded, whose rows have no order."""
    parts = given.values() if isinstance(given, Mapping) else [given]
    treatments = len(data.encoding.treatments)
    if isinstance(data, LargeData) and any(
        hasattr(part, "__len__") and not isinstance(part, str) and _has_rows(part, treatments)
        for part in parts
    ):
        raise ValueError(
            f"On a table that is not loaded, {name} cannot be values by row. Give a function of "
            "the encoded x."
        )
    return given


def _has_rows(values: Any, treatments: int) -> bool:
    shape = getattr(values, "shape", None)
    if shape is None:
        return len(values) > treatments or any(np.ndim(value) for value in values)
    return shape not in ((), (treatments,))
