"""Passes over a table that is not loaded. Each must find the rows that the first one found."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxuplift.data.printing import progress_bar
from jaxuplift.engines.interface import LazyTable, Origin, UnreadableError, added
from jaxuplift.numerics.values import Tree
from jaxuplift.sources.checksums import Checksum, checksum
from jaxuplift.sources.words import mixed, row_words

if TYPE_CHECKING:
    import pyarrow as pa

_PARTITION_BITS = 40  # a partition may have a trillion rows


class ArrowRows(NamedTuple):
    table: "pa.Table"  # of Arrow
    # Of each row in this pass: its partition, and its place in that. A join keeps neither.
    position: np.ndarray
    source: str  # the file or the partition
    are_distinct: bool = False  # whether hardly any two rows of the table are equal

    def identity(self) -> np.ndarray:
        """A random word for each row, from its values, and so the same in any order.

        Equal rows would then share a fold, and the folds would follow the outcome. So a table that
        has many takes it from their positions.
        """
        return row_words(self.table) if self.are_distinct else mixed(self.position)

    def part(self, rows: slice) -> "ArrowRows":
        return self._replace(table=self.table[rows], position=self.position[rows])

    def only(self, kept: np.ndarray) -> "ArrowRows":
        return self._replace(table=self.table.filter(kept), position=self.position[kept])


class Seen(NamedTuple):
    table: Checksum = Checksum()
    kept: Checksum = Checksum()  # what any filters have left of it


@dataclasses.dataclass(frozen=True)
class Passes:
    name: str
    table: LazyTable
    columns: list[str]
    filters: tuple[Callable[[ArrowRows], np.ndarray], ...] = ()  # that `split` has set
    seen: Seen | None = None  # by the first pass
    are_distinct: bool = False

    @property
    def rows(self) -> int:
        assert self.seen is not None
        return self.seen.kept.rows

    def first(self, function: Callable[[ArrowRows], Tree]) -> tuple[Tree, "Passes"]:
        """The sum, and the passes that will hold the table to what this one found."""
        total, seen = self._run(function, True, False)
        if not seen.kept.rows:
            raise ValueError(f"{self.name} is empty: it has 0 rows.")
        return total, dataclasses.replace(self, seen=seen)

    def total(
        self, function: Callable[[ArrowRows], Tree], progress: bool = True, *, grows: bool = False
    ) -> Tree:
        try:
            total, seen = self._run(function, progress, grows)
        except UnreadableError as error:  # Arrow reads a rewritten file by its old footer
            raise ValueError(
                f"{error} It could be read before, so a file has changed or is out of reach."
            ) from error
        assert self.seen is not None
        if not self.seen.kept.agrees_with(seen.kept):
            raise ValueError(
                f"split needs the rows of the {self.name} in the same order each time, and this "
                "query does not keep it. End the query with a sort, write its "
                "result to Parquet, or pass cluster= to split by a key."
            )
        return total

    def _run(
        self, function: Callable[[ArrowRows], Any], progress: bool, grows: bool
    ) -> tuple[Any, Seen]:
        filters = self.filters
        are_distinct = self.are_distinct

        def summand(table: "pa.Table", origin: Origin) -> tuple[_Sum, Seen]:
            first = (origin.partition << _PARTITION_BITS) + origin.start
            position = np.arange(first, first + len(table), dtype=np.uint64)
            rows = ArrowRows(table, position, origin.name, are_distinct)
            whole = checksum(table)
            for keeps in filters:
                rows = rows.only(keeps(rows))
            seen = Seen(whole, checksum(rows.table) if filters else whole)
            return _Sum(function(rows) if len(rows.table) else None), seen

        before = self.seen and self.seen.table
        options = {"total": before and before.rows, "unit": " rows", "unit_scale": True}
        with progress_bar(progress, self.name, **options) as bar:
            sums = self.table.total(summand, self.columns, bar.update, grows)
        total, seen = sums or (_Sum(None), Seen())
        if before is not None and not before.agrees_with(now := seen.table):
            counts = f"it had {before.rows:,} rows, and has {now.rows:,}"
            raise changed(self.name, "its values differ" if now.rows == before.rows else counts)
        return total.value, seen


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
