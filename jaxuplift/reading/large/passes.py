"""Passes over a table that is not loaded. Each must find the rows that the first one found."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.arrays.values import Tree
from jaxuplift.data.progress import progress_bar
from jaxuplift.engines.choice import at_this_precision
from jaxuplift.engines.interface import LazyTable, Origin, added
from jaxuplift.reading.large.words import joined, mixed, words_of
from jaxuplift.reading.series import with_plain_types

_PARTITION_BITS = 40  # a partition may have a trillion rows


class Rows(NamedTuple):
    table: Any  # of Arrow
    position: np.ndarray  # of each row in the whole table: its partition, and its place in that
    source: str  # the file or the partition

    def identity(self) -> np.ndarray:
        """A random word for each row. It ignores the values, so equal rows fall independently."""
        return mixed(self.position)

    def part(self, rows: slice) -> "Rows":
        return Rows(self.table[rows], self.position[rows], self.source)

    def only(self, kept: np.ndarray) -> "Rows":
        return Rows(self.table.filter(kept), self.position[kept], self.source)


@dataclasses.dataclass(frozen=True)
class Passes:
    name: str
    table: LazyTable
    columns: list[str]
    filters: tuple[Callable[[Rows], np.ndarray], ...] = ()  # that `split` has set
    # The number of rows and the sum of their words, which no order of the rows changes.
    checksum: tuple[int, int] | None = None
    length: int | None = None  # before any filter

    def first(self, function: Callable[[Rows], Tree]) -> tuple[Tree, "Passes"]:
        """The sum, and the passes that will hold the table to what this one found."""
        found, checksum, length = self._run(function, True)
        if not checksum[0]:
            raise ValueError(f"{self.name} is empty: it has 0 rows.")
        return found, dataclasses.replace(self, checksum=checksum, length=length)

    def total(self, function: Callable[[Rows], Tree], progress: bool = True) -> Tree:
        found, checksum, _ = self._run(function, progress)
        assert self.checksum is not None
        if checksum != self.checksum:
            before, now = self.checksum[0], checksum[0]
            raise changed(
                self.name,
                f"it had {before:,} rows, and has {now:,}"
                if now != before
                else "its values differ",
            )
        return found

    def _run(
        self, function: Callable[[Rows], Any], progress: bool
    ) -> tuple[Any, tuple[int, int], int]:
        filters = self.filters

        def summand(table: Any, origin: Origin) -> tuple[Any, ...]:
            first = (origin.partition << _PARTITION_BITS) + origin.start
            position = np.arange(first, first + len(table), dtype=np.uint64)
            rows = Rows(with_plain_types(table), position, origin.name)
            for keeps in filters:
                rows = rows.only(keeps(rows))
            count = len(rows.position)
            found = _Sum(function(rows) if count else None)
            return (
                found,
                count,
                int(joined(map(words_of, rows.table.columns), count).sum()),
                len(table),
            )

        options = {"total": self.length, "unit": " rows", "unit_scale": True}
        with progress_bar(progress, self.name, **options) as bar:
            sums = self.table.total(at_this_precision(summand), self.columns, bar.update)
        found, count, words, length = sums or (_Sum(None), 0, 0, 0)
        return found.value, (count, words % 2**64), length


@dataclasses.dataclass(frozen=True)
class _Sum:
    """A pytree of sums, or None for a batch that the filters have emptied."""

    value: Any

    def __add__(self, other: "_Sum") -> "_Sum":
        return _Sum(added(self.value, other.value))


def changed(name: str, how: str) -> ValueError:
    return ValueError(
        f"The table of {name} has changed since from_frames read it: {how}. Read a snapshot that "
        "does not change, or call from_frames again."
    )
