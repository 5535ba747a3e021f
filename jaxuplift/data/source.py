"""Where a table's rows come from: a sample that is at hand, and sums over all of them.

Every stage is two functions:

    fit(source, ...) -> state      learns from `source.sample`, and from `source.sum(kernel)`
    state.apply(rows) -> values    gives values by row, for any batch of the table

`source.map(state.apply, values)` is then the source of the next stage. A table in memory is the
source whose sample is everything, so it never has to call `apply` on another row.

A *place* is a set of rows that share their population, strata and cell, and so every fixed effect.
The sample has rows in every place, with the place's whole weight. A state keeps fixed effects
`by_place`, and looks them up with `Table.from_places`. In memory, each row is a place of its own.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.threads import in_order
from jaxuplift.numerics.values import Tree, Values, length, xp

Rows = TypeVar("Rows")  # a pytree of values by row
Mapped = TypeVar("Mapped")
Item = TypeVar("Item")
Shared = TypeVar("Shared")
_WORTH_THREADS = (
    2**15
)  # rows: on fewer, a kernel's time is mostly Python's, which threads cannot share


class WeightSums(NamedTuple):
    """Over all the rows of each group."""

    rows: np.ndarray  # how many have weight
    total: np.ndarray  # Σ w
    square: np.ndarray  # Σ w²

    def effective_size(self) -> np.ndarray:
        """Kish's (Σ w)² / Σ w²."""
        return ratio(self.total**2, self.square)

    def counts_per_weight(self) -> np.ndarray:
        """The factor that makes the weights sum to the effective size."""
        return ratio(self.total, self.square)


class PlaceSums(NamedTuple):
    """Those of several batches add up."""

    weight: np.ndarray  # (places,)
    sums: np.ndarray  # (places, columns)

    def means(self) -> np.ndarray:
        return ratio(self.sums, self.weight[:, None])


def place_sums(place: Values | None, places: int, weight: Values, values: Values) -> PlaceSums:
    """The weighted sums of rows by columns, for a kernel on a table that is not loaded."""
    assert place is not None
    weight = np.asarray(weight, float)
    sums = group_sums(weight[:, None] * np.asarray(values), place, places)
    return PlaceSums(group_sums(weight, place, places), sums)


class Source(abc.ABC, Generic[Rows]):
    """A kernel or an `apply` may be sent to other machines, so it must not hold the sample."""

    sample: Rows
    is_whole: ClassVar[bool]  # whether the sample is the whole table

    @abc.abstractmethod
    def sum(self, kernel: Callable[[Rows], Tree]) -> Tree:
        """The kernel's sums over all rows of the table."""

    @abc.abstractmethod
    def sum_each(
        self,
        items: Callable[[Rows], Iterable[Item]],
        kernel: Callable[[Rows, Item], Tree],
        shared: Callable[[Rows], Shared],
    ) -> tuple[Shared, Iterator[tuple[Item, Tree]]]:
        """In one pass, the `shared` kernel's sums, and each of the sample's items with its sums.

        There may be thousands of items, each with values by row, so few are held at a time.
        """

    @abc.abstractmethod
    def map(self, apply: Callable[[Rows], Mapped], sample: Mapped) -> "Source[Mapped]":
        """The source of what `apply` gives. Its values at the sample are known already."""

    @abc.abstractmethod
    def enriched(self) -> list[Rows]:
        """Batches of a larger weighted sample, in which rare outcomes are commoner."""

    @abc.abstractmethod
    def places(self) -> int:
        """How many there are."""

    @abc.abstractmethod
    def by_place(self, values: Tree) -> Tree:
        """From the sample's values, which are the same throughout each place."""

    @abc.abstractmethod
    def sum_by_place(self, values: Values) -> Values:
        """Of the sample's values."""

    @abc.abstractmethod
    def mean_by_place(self, values: Values, weight: Values) -> Values:
        """Of the sample's rows by columns."""

    @abc.abstractmethod
    def calibrated(self, columns: Callable[[Rows], Values]) -> Values:
        """The sample's rows by columns, shifted to have the table's own means in each place."""

    @abc.abstractmethod
    def scatter(
        self, columns: Callable[[Rows], Values], is_counted: Values
    ) -> tuple[Values, Values]:
        """The table's means m in each place, and Σ w·(c - m)(c - m)ᵀ over the counted places."""

    @abc.abstractmethod
    def weight_sums(self, weight: Values, group: Values, groups: int) -> WeightSums:
        """The table's, given the sample's weights and their groups, which hold whole places."""

    @abc.abstractmethod
    def size(self, weight: Values) -> Values:
        """How many rows of the table have weight, given the sample's weights."""

    @abc.abstractmethod
    def thinning(self, weight: Values) -> Values | float:
        """At each sampled row, the variance of its place's mean in the table over the sample's."""

    def with_sample(self, sample: Rows) -> "Source[Rows]":
        """With other values at the sample. Sums over a table that is not loaded do not change."""
        return self.map(_unchanged, sample)


def _unchanged(rows: Rows) -> Rows:
    return rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InMemory(Source[Rows]):
    sample: Rows
    is_whole = True

    def sum(self, kernel: Callable[[Rows], Tree]) -> Tree:
        return kernel(self.sample)

    def sum_each(
        self,
        items: Callable[[Rows], Iterable[Item]],
        kernel: Callable[[Rows, Item], Tree],
        shared: Callable[[Rows], Shared],
    ) -> tuple[Shared, Iterator[tuple[Item, Tree]]]:
        rows = self.sample

        def with_sums(item: Item) -> tuple[Item, Tree]:
            return item, kernel(rows, item)

        if length(rows) < _WORTH_THREADS:
            return shared(rows), map(with_sums, items(rows))
        return shared(rows), in_order(with_sums, items(rows), ahead=1)

    def map(self, apply: Callable[[Rows], Mapped], sample: Mapped) -> "InMemory[Mapped]":
        return InMemory(sample)

    def enriched(self) -> list[Rows]:
        return [self.sample]

    def places(self) -> int:
        return length(self.sample)

    def by_place(self, values: Tree) -> Tree:
        return values

    def sum_by_place(self, values: Values) -> Values:
        return values

    def mean_by_place(self, values: Values, weight: Values) -> Values:
        return values

    def calibrated(self, columns: Callable[[Rows], Values]) -> Values:
        return columns(self.sample)

    def scatter(
        self, columns: Callable[[Rows], Values], is_counted: Values
    ) -> tuple[Values, Values]:
        values = columns(self.sample)
        return values, np.zeros(2 * values.shape[1:])

    def weight_sums(self, weight: Values, group: Values, groups: int) -> WeightSums:
        weight = np.asarray(weight, float)
        powers = weight > 0, weight, weight**2
        return WeightSums(*(np.bincount(np.asarray(group), power, groups) for power in powers))

    def size(self, weight: Values) -> Values:
        return xp.sum(weight > 0)

    def thinning(self, weight: Values) -> float:
        return 1.0
