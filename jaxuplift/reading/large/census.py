"""The first pass: it checks every value, counts every place, and keeps the rows that stand out.

Those *witnesses* show each place, level and cluster, and each column's ends and gaps. With them, a
sample gives the encoding that the whole table would.
"""

import dataclasses
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa

from jaxuplift.arrays.tally import Tally, tally
from jaxuplift.data import checks
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.reading.column_types import MAX_LEVELS
from jaxuplift.reading.large.passes import Rows
from jaxuplift.reading.large.words import (
    distinct_rows,
    is_text,
    joined,
    label_words,
    uniform,
    words_of,
)
from jaxuplift.reading.series import Contents, as_numbers, read

MAX_PLACES = 2**18
ROWS_PER_PLACE = 2  # which tell a row that is alone in its place from one that is not
# Past this number, clusters share codes at random. They are independent, so that only costs degrees
# of freedom, and 2% of noise in a standard error.
MOST_CLUSTERS = 1024
_SPELLINGS = 2 * MAX_LEVELS  # of a column's levels, that get witnesses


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

    def numbers(self, table: Any, column: str) -> np.ndarray:
        return as_numbers(contents_of(table, column), self.called(column))

    def weights(self, table: Any) -> np.ndarray:
        if self.weight is None:
            return np.ones(len(table))
        return checks.non_negative(self.numbers(table, self.weight), self.called(self.weight))

    def is_event(self, table: Any) -> np.ndarray:
        if self.table != "outcomes":
            return np.zeros(len(table), bool)
        return self.numbers(table, self.labels[0]) != 0

    def places(self, table: Any) -> np.ndarray:
        return joined((words_of(table[name]) for name in self.placing), len(table))


def contents_of(table: Any, name: str) -> Contents:
    """`read`, which meets each text only once."""
    own, position = table.select([name]), slice(None)
    if is_text(table[name]) and not pa.types.is_nested(table[name].type):
        rows, position = distinct_rows(table[name])  # type: ignore[assignment]
        own = own.take(rows)
    found = read(nw.from_native(own, eager_only=True).get_column(name))
    return found._replace(values=found.values[position])


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Rows of the table, each with what a later step needs to know of it."""

    table: Any
    facts: dict[str, np.ndarray]

    def __add__(self, other: "Drawn") -> "Drawn":
        table = pa.concat_tables([self.table, other.table], promote_options="permissive")
        return Drawn(table, {k: np.append(v, other.facts[k]) for k, v in self.facts.items()})

    def take(self, rows: np.ndarray) -> "Drawn":
        return Drawn(self.table.take(rows), {k: v[rows] for k, v in self.facts.items()})


def described(plan: Plan, rows: Rows) -> Drawn:
    """A row is drawn if its priority is below its chance. One with no weight never is."""
    weight = plan.weights(rows.table)
    facts = {
        "position": rows.position,
        "priority": uniform(rows.identity()) + (weight == 0),
        "place": plan.places(rows.table),
        "weight": weight,
        "is_event": plan.is_event(rows.table),
    }
    return Drawn(rows.table, facts)


@dataclasses.dataclass(frozen=True)
class Census:
    plan: Plan
    places: Tally  # of the rows that have weight: their number, Σw and Σw², and the events' number
    witnesses: Drawn
    kinds: dict[str, tuple[str, str]]  # of each column, and where that was seen

    def __add__(self, other: "Census") -> "Census":
        for name in self.kinds.keys() & other.kinds.keys():
            if (ours := self.kinds[name])[0] != (theirs := other.kinds[name])[0]:
                raise ValueError(
                    f"{self.plan.called(name)} is {' in '.join(ours)}, but {' in '.join(theirs)}. "
                    "Read all of it alike."
                )
        witnesses = _witnesses(self.plan, self.witnesses + other.witnesses)[0]
        places = _within_the_limit(self.plan, self.places + other.places)
        return Census(self.plan, places, witnesses, other.kinds | self.kinds)


def census(plan: Plan, rows: Rows) -> Census:
    for name in plan.required:
        is_empty = rows.table[name].is_null(nan_is_null=True).to_numpy()
        checks.refuse_rows(is_empty, plan.called(name), "an empty label")
    drawn = described(plan, rows)
    weight, is_event = drawn.facts["weight"], drawn.facts["is_event"]
    counts = np.column_stack([weight > 0, weight, weight**2, is_event & (weight > 0)])
    places = _within_the_limit(plan, tally(drawn.facts["place"], counts))
    witnesses, kinds = _witnesses(plan, drawn)
    sources = np.full(len(witnesses.table), rows.source, object)
    witnesses = Drawn(witnesses.table, witnesses.facts | {"source": sources})
    return Census(
        plan, places, witnesses, {name: (kind, rows.source) for name, kind in kinds.items()}
    )


def _within_the_limit(plan: Plan, places: Tally) -> Tally:
    what = f"combinations of {checks.show(plan.placing, 12)}, in a table that is not loaded,"
    checks.refuse_past(MAX_PLACES, len(places.keys), what)
    return places


def ranks_in_groups(group: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's rank within its group in this order of the rows, and its group's among all."""
    _, code, sizes = np.unique(group, return_inverse=True, return_counts=True)
    code = code.astype(np.min_scalar_type(len(sizes)))  # a short code is sorted by radix
    rank = np.empty(len(group), int)
    rank[order[np.argsort(code[order], kind="stable")]] = np.arange(len(group))
    return rank - (np.cumsum(sizes) - sizes)[code], code


def _witnesses(plan: Plan, drawn: Drawn) -> tuple[Drawn, dict[str, str]]:
    """Those of any rows are among their batches' own. Also returns each column's kind."""
    table, facts, kinds = drawn.table, drawn.facts, {}
    order, kept = np.argsort(facts["priority"]), np.zeros(len(table), bool)

    def keep(group: np.ndarray, each: int, groups: float = np.inf) -> None:
        rank, code = ranks_in_groups(group, order)
        kept[(rank < each) & (code < groups)] = True

    keep(facts["place"], ROWS_PER_PLACE)
    keep(facts["is_event"], MIN_GROUP)
    if plan.cluster is not None:
        keep(label_words(table[plan.cluster]), 1, MOST_CLUSTERS + 1)
    for name in plan.columns():
        kinds[name] = "text" if is_text(table[name]) else "a number or a date"
        if table[name].null_count == len(table):
            del kinds[name]
        if name not in plan.features and name not in plan.labels:
            continue
        contents = contents_of(table, name)
        if contents.texts:
            _refuse_identifiers(plan, name, contents)
            keep(words_of(table[name]), MIN_GROUP, _SPELLINGS)
        else:
            kept[_ends(contents.values)] = True
        if plan.table == "treatments" and name in plan.labels:
            words = words_of(table[name])
            keep(words, 1, _SPELLINGS)
            if plan.is_panel:  # a cell is tested from the first exposure on, however rare that is
                if contents.texts:
                    keep(joined([facts["place"], words], len(table)), 1)
                    continue
                for values in (contents.values, -contents.values):  # whichever end is untreated
                    by_value = np.lexsort((facts["priority"], values))
                    kept[ranks_in_groups(facts["place"], by_value)[0] == 0] = True
    return drawn.take(np.flatnonzero(kept)), kinds


def _ends(values: np.ndarray) -> list[Any]:
    """The rows of the least and the greatest value, and of a gap."""
    if not (gaps := np.isnan(values)).any():
        return [values.argmin(), values.argmax()]
    present = np.flatnonzero(~gaps)
    return [gaps.argmax(), *(present[_ends(values[present])] if len(present) else [])]


def _refuse_identifiers(plan: Plan, name: str, contents: Contents) -> None:
    if len(contents.texts) > _SPELLINGS and contents.as_dates().kind != "date":
        raise ValueError(
            f"{plan.called(name)} looks like an identifier, free text or unparsed numbers: it has "
            f"over {MAX_LEVELS:,} different values, such as {contents.examples()}. Leave it out of "
            "features=, or convert it."
        )
