"""The first pass: it checks the labels and the weights, and counts every place."""

import dataclasses
from typing import NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa

from jaxuplift.data import checks
from jaxuplift.numerics.groups import Tally, tally
from jaxuplift.reading.series import Contents, as_numbers, read
from jaxuplift.sources.passes import ArrowRows
from jaxuplift.sources.words import distinct_rows, is_text, joined, words_of

MAX_PLACES = 2**18


class Plan(NamedTuple):
    """The part that each column of one table plays."""

    table: str
    labels: list[str]
    placing: list[str]  # the population, the strata or the period, and a report's bands
    required: list[str]  # those of them, and the cluster, that may have no empty cell
    features: list[str]
    weight: str | None
    cluster: str | None
    is_panel: bool

    def columns(self) -> list[str]:
        others = [name for name in (self.weight, self.cluster) if name is not None]
        return [*dict.fromkeys([*self.labels, *self.placing, *self.features, *others])]

    def called(self, column: str) -> str:
        return f"Column {column!r} of the {self.table}"

    def numbers(self, table: "pa.Table", column: str) -> np.ndarray:
        return as_numbers(contents_of(table, column), self.called(column))

    def weights(self, table: "pa.Table") -> np.ndarray:
        if self.weight is None:
            return np.ones(len(table))
        return checks.non_negative(self.numbers(table, self.weight), self.called(self.weight))

    def is_event(self, table: "pa.Table") -> np.ndarray:
        if self.table != "outcomes":
            return np.zeros(len(table), bool)
        return self.numbers(table, self.labels[0]) != 0

    def places(self, table: "pa.Table") -> np.ndarray:
        return joined((words_of(table[name]) for name in self.placing), len(table))


def contents_of(table: "pa.Table", name: str) -> Contents:
    """`read`, which meets each text only once."""
    single = table.select([name])
    position = slice(None)
    if is_text(table[name]) and not pa.types.is_nested(table[name].type):
        rows, position = distinct_rows(table[name])  # type: ignore[assignment]
        single = single.take(rows)
    contents = read(nw.from_native(single, eager_only=True).get_column(name))
    return contents._replace(values=contents.values[position])


@dataclasses.dataclass(frozen=True)
class Census:
    plan: Plan
    places: Tally  # of the rows that have weight: their number, Σw and Σw², and the events' number
    kinds: dict[str, tuple[str, str]]  # of each column, and where that was seen

    def __add__(self, other: "Census") -> "Census":
        for name in self.kinds.keys() & other.kinds.keys():
            ours = self.kinds[name]
            if ours[0] != (theirs := other.kinds[name])[0]:
                raise ValueError(
                    f"{self.plan.called(name)} is {' in '.join(ours)}, but {' in '.join(theirs)}. "
                    "Read all of it alike."
                )
        places = _within_the_limit(self.plan, self.places + other.places)
        return Census(self.plan, places, other.kinds | self.kinds)


def census(plan: Plan, rows: ArrowRows) -> Census:
    for name in plan.required:
        is_empty = rows.table[name].is_null(nan_is_null=True).to_numpy()
        checks.refuse_rows(is_empty, plan.called(name), "an empty label")
    weight = plan.weights(rows.table)
    is_event = plan.is_event(rows.table)
    counts = np.column_stack([weight > 0, weight, weight**2, is_event & (weight > 0)])
    places = _within_the_limit(plan, tally(plan.places(rows.table), counts))
    kinds = {
        name: ("text" if is_text(column) else "a number or a date", rows.source)
        for name, column in zip(rows.table.column_names, rows.table.columns, strict=True)
        if column.null_count < len(column)
    }
    return Census(plan, places, kinds)


def _within_the_limit(plan: Plan, places: Tally) -> Tally:
    what = f"combinations of {checks.show(plan.placing, 12)}, in a table that is not loaded,"
    checks.refuse_past(MAX_PLACES, len(places.keys), what)
    return places
