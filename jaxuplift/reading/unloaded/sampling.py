"""The second pass: a random sample, whose weights add up to each place's own.

All of it is drawn in this one pass, since the next may find the rows in another order.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.linalg import ratio
from jaxuplift.reading.unloaded.census import Census, Plan
from jaxuplift.reading.unloaded.witnesses import (
    ROWS_PER_PLACE,
    Drawn,
    described,
    ranks_in_groups,
    witnesses_of,
)
from jaxuplift.sources.passes import ArrowRows, Passes
from jaxuplift.sources.words import row_words

# A table of up to this many rows is loaded whole. The nuisances' searches read half as many.
SAMPLE_ROWS = 2**18
_SAMPLE_CELLS = 2**25  # a wide table gets fewer rows
# The search for the uplift's rules gets this multiple of the sample: a little under 2, so that no
# draw outgrows the learner's room.
_ENRICHED = 1.95
# The rows are distinct if so few others equal one, on average. Sharing a fold does those no harm.
_FEW_EQUALS = 0.1


class Sample(NamedTuple):
    rows: Drawn  # in the table's order
    weight: np.ndarray
    witnesses: Drawn  # each with its source
    are_distinct: bool  # the table's rows
    enriched: Drawn | None = None  # whose own weights are over the chance of being drawn
    is_whole: bool = False


@dataclasses.dataclass(frozen=True)
class _Kept:
    plan: Plan
    drawn: Drawn
    witnesses: Drawn

    def __add__(self, other: "_Kept") -> "_Kept":
        witnesses = witnesses_of(self.plan, self.witnesses + other.witnesses)
        return _Kept(self.plan, self.drawn + other.drawn, witnesses)


def draw(passes: Passes, census: Census) -> Sample:
    size = min(SAMPLE_ROWS, _SAMPLE_CELLS // len(passes.columns))
    # Where each place has one row, the witnesses are the whole table anyway.
    if passes.rows <= size or census.places.sums[:, 0].max() <= 1:
        kept = passes.total(functools.partial(_kept, census.plan, np.full(2, np.inf)), grows=True)
        rows = _in_order(kept.drawn)
        are_distinct = _are_distinct(rows, 1.0)
        return Sample(rows, rows.facts["weight"], kept.witnesses, are_distinct, is_whole=True)

    counts, weights, _, events = census.places.sums.T
    chance = size / max(counts.sum(), size)
    by_outcome = np.zeros(2)
    if census.plan.table == "outcomes":
        by_outcome = _case_control(np.array([np.sum(counts - events), events.sum()]), size)
    keep = functools.partial(_kept, census.plan, np.maximum(chance, by_outcome))
    kept = passes.total(keep, grows=True)
    drawn = _in_order(kept.drawn)
    witnesses = kept.witnesses
    del kept
    enriched = drawn.take(np.flatnonzero(_is_drawn(drawn, by_outcome)))
    weight = enriched.facts["weight"] / by_outcome[1 * enriched.facts["is_event"]]
    enriched = Drawn(enriched.table, enriched.facts | {"weight": weight})

    at_random = drawn.take(np.flatnonzero(drawn.facts["priority"] < chance))
    rows = _in_order(at_random + witnesses)
    place = np.searchsorted(census.places.keys, rows.facts["place"])
    priority = rows.facts["priority"]
    is_random = (priority < chance) | (
        ranks_in_groups(place, priority.argsort())[0] < ROWS_PER_PLACE
    )
    # Any other witness was chosen for its values, so it stands for itself alone.
    chances = np.where(is_random, np.clip(ratio(ROWS_PER_PLACE, counts), chance, 1)[place], 1)
    weight = rows.facts["weight"] / chances
    weight = weight * ratio(weights, np.bincount(place, weight))[place]
    are_distinct = _are_distinct(at_random, chance)
    return Sample(rows, weight, witnesses, are_distinct, enriched if by_outcome.any() else None)


def _are_distinct(rows: Drawn, chance: float) -> bool:
    """Of the table, from rows that were each drawn with this chance."""
    _, counts = np.unique(row_words(rows.table), return_counts=True)
    return bool(np.sum(counts * (counts - 1)) <= _FEW_EQUALS * chance * counts.sum())


def _case_control(counts: np.ndarray, size: int) -> np.ndarray:
    """The chances of a zero outcome and of another. Each gets half the rows, if it has them."""
    room = _ENRICHED * size
    return np.minimum(ratio(np.maximum(room / 2, room - counts[::-1]), counts), 1)


def _is_drawn(rows: Drawn, chances: np.ndarray) -> np.ndarray:
    return rows.facts["priority"] < chances[1 * rows.facts["is_event"]]


def _kept(plan: Plan, chances: np.ndarray, rows: ArrowRows) -> _Kept:
    description = described(plan, rows)
    witnesses = witnesses_of(plan, description)
    facts = witnesses.facts | {"source": np.full(len(witnesses.table), rows.source, object)}
    drawn = description.take(np.flatnonzero(_is_drawn(description, chances)))
    return _Kept(plan, drawn, Drawn(witnesses.table, facts))


def _in_order(rows: Drawn) -> Drawn:
    """Each row once."""
    return rows.take(np.unique(rows.facts["position"], return_index=True)[1])
