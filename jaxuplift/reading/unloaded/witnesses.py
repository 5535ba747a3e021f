"""Rows that are drawn from a table, and those among them that stand out.

Those *witnesses* show each place, level and cluster, and each column's ends and gaps. With them, a
sample gives the encoding that the whole table would.
"""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.reading.column_types import MAX_LEVELS
from jaxuplift.reading.series import Contents
from jaxuplift.reading.unloaded.census import Plan, contents_of
from jaxuplift.sources.passes import ArrowRows
from jaxuplift.sources.words import joined, label_words, mixed, uniform, words_of

ROWS_PER_PLACE = 2  # which tell a row that is alone in its place from one that is not
# Past this number, clusters share codes at random. They are independent, so that only costs degrees
# of freedom, and 2% of noise in a standard error.
MOST_CLUSTERS = 1024
_SPELLINGS = 2 * MAX_LEVELS  # of a column's levels, that get witnesses


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Rows of the table, each with what a later step needs to know of it."""

    table: "pa.Table"
    facts: dict[str, np.ndarray]

    def __add__(self, other: "Drawn") -> "Drawn":
        tables = (
            _with_categories_of(self.table, other.table),
            _with_categories_of(other.table, self.table),
        )
        table = pa.concat_tables(tables, promote_options="permissive")
        return Drawn(table, {k: np.append(v, other.facts[k]) for k, v in self.facts.items()})

    def take(self, rows: np.ndarray) -> "Drawn":
        return Drawn(self.table.take(rows), {k: v[rows] for k, v in self.facts.items()})


def _with_categories_of(table: "pa.Table", other: Any) -> Any:
    """A column that the two hold as different kinds of category, or one as text, becomes one kind.

    Arrow joins any other types by itself.
    """
    for i, (ours, theirs) in enumerate(zip(table.schema.types, other.schema.types, strict=True)):
        kinds = ours, theirs
        if ours != theirs and any(map(pa.types.is_dictionary, kinds)) and pa.null() not in kinds:
            text = table.column(i).cast(pa.large_string())
            table = table.set_column(i, table.column_names[i], text.dictionary_encode())
    return table


def described(plan: Plan, rows: ArrowRows) -> Drawn:
    """A row is drawn if its priority is below its chance. One with no weight never is."""
    weight = plan.weights(rows.table)
    facts = {
        "position": rows.position,
        "priority": uniform(mixed(rows.position)) + (weight == 0),
        "place": plan.places(rows.table),
        "weight": weight,
        "is_event": plan.is_event(rows.table),
    }
    return Drawn(rows.table, facts)


def ranks_in_groups(group: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's rank within its group in this order of the rows, and its group's among all."""
    _, code, sizes = np.unique(group, return_inverse=True, return_counts=True)
    code = code.astype(np.min_scalar_type(len(sizes)))  # a short code is sorted by radix
    rank = np.empty(len(group), int)
    rank[order[np.argsort(code[order], kind="stable")]] = np.arange(len(group))
    return rank - (np.cumsum(sizes) - sizes)[code], code


def witnesses_of(plan: Plan, drawn: Drawn) -> Drawn:
    """Those of any rows are among their batches' own."""
    table = drawn.table
    facts = drawn.facts
    order = np.argsort(facts["priority"])
    kept = np.zeros(len(table), bool)

    def keep(group: np.ndarray, each: int, groups: float = np.inf) -> None:
        rank, code = ranks_in_groups(group, order)
        kept[(rank < each) & (code < groups)] = True

    keep(facts["place"], ROWS_PER_PLACE)
    keep(facts["is_event"], MIN_GROUP)
    if plan.cluster is not None:
        keep(label_words(table[plan.cluster]), 1, MOST_CLUSTERS + 1)
    for name in plan.columns():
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
    return drawn.take(np.flatnonzero(kept))


def _ends(values: np.ndarray) -> list[Any]:
    """The rows of the least and the greatest value, and of a gap."""
    gaps = np.isnan(values)
    if not gaps.any():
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
