"""What a stage estimates from a table, kept so that the same code can run on other rows.

A stage wraps each statistic of the whole table in a call to `Parameters`. On the table itself, that
estimates the statistic and keeps it. On other rows it returns what was kept, so that the stage is
then a function of each row alone.

A *place* is a set of rows that share every fixed effect. Each other row has one of the table's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxuplift.numerics.values import Tree, pick


@dataclasses.dataclass(frozen=True)
class Parameters:
    of_table: dict[str, Any] = dataclasses.field(default_factory=dict)
    of_places: dict[str, Any] = dataclasses.field(default_factory=dict)
    place: np.ndarray | None = None  # of each other row, or None while estimating

    @property
    def is_estimating(self) -> bool:
        return self.place is None

    def overall(self, name: str, estimate: Callable[[], Tree]) -> Tree:
        """A statistic whose size does not grow with the rows."""
        if self.place is None:
            self.of_table[name] = estimate()
        return self.of_table[name]

    def by_place(self, name: str, estimate: Callable[[], Tree]) -> Tree:
        """Values by row that are the same throughout a place."""
        if self.place is not None:
            return pick(self.of_places[name], self.place)
        self.of_places[name] = estimate()
        return self.of_places[name]

    def unkept(self, estimate: Callable[[], Any]) -> Any:
        """What only the estimates need. On other rows it is None."""
        return estimate() if self.place is None else None

    def compact(self, example: np.ndarray) -> "Parameters":
        """With the values of one example row for each place."""
        return Parameters(dict(self.of_table), pick(self.of_places, example))

    def at(self, place: np.ndarray) -> "Parameters":
        """Compact parameters, for rows in these places."""
        return dataclasses.replace(self, place=place)
