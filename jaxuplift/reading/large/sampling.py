"""The second pass: a random sample, whose weights add up to each place's own."""

import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.linalg import ratio
from jaxuplift.reading.large.census import (
    ROWS_PER_PLACE,
    Census,
    Drawn,
    Plan,
    described,
    ranks_in_groups,
)
from jaxuplift.reading.large.passes import Passes, Rows

# The nuisances' searches read at most half as many rows. A table that is no longer is taken whole.
SAMPLE_ROWS = 2**18
_SAMPLE_CELLS = 2**25  # a wide table gets fewer rows
# The search for the uplift's rules gets this multiple of the sample: a little under 2, so that no
# draw outgrows the learner's room.
_ENRICHED = 1.95


class Sample(NamedTuple):
    rows: Drawn  # in the table's order
    weight: np.ndarray
    enriched: Drawn | None = None  # whose own weights are over the chance of being drawn
    is_whole: bool = False


def draw(passes: Passes, found: Census) -> Sample:
    assert passes.checksum is not None
    size = min(SAMPLE_ROWS, _SAMPLE_CELLS // len(passes.columns))
    # Where each place has one row, the witnesses are the whole table anyway.
    if passes.checksum[0] <= size or found.places.sums[:, 0].max() <= 1:
        rows = _in_order(passes.total(functools.partial(_drawn, found.plan, np.full(2, np.inf))))
        return Sample(rows, rows.facts["weight"], is_whole=True)

    counts, weights, _, events = found.places.sums.T
    chance, by_outcome = size / max(counts.sum(), size), np.zeros(2)
    if found.plan.table == "outcomes":
        by_outcome = _case_control(np.array([np.sum(counts - events), events.sum()]), size)
    drawn = passes.total(functools.partial(_drawn, found.plan, np.maximum(chance, by_outcome)))
    drawn = _in_order(drawn)
    enriched = drawn.take(np.flatnonzero(_is_drawn(drawn, by_outcome)))
    weight = enriched.facts["weight"] / by_outcome[1 * enriched.facts["is_event"]]
    enriched = Drawn(enriched.table, enriched.facts | {"weight": weight})

    rows = _in_order(drawn.take(np.flatnonzero(drawn.facts["priority"] < chance)) + found.witnesses)
    place, priority = (
        np.searchsorted(found.places.keys, rows.facts["place"]),
        rows.facts["priority"],
    )
    is_random = (priority < chance) | (
        ranks_in_groups(place, priority.argsort())[0] < ROWS_PER_PLACE
    )
    # Any other witness was chosen for its values, so it stands for itself alone.
    chances = np.where(is_random, np.clip(ratio(ROWS_PER_PLACE, counts), chance, 1)[place], 1)
    weight = rows.facts["weight"] / chances
    weight = weight * ratio(weights, np.bincount(place, weight))[place]
    return Sample(rows, weight, enriched if by_outcome.any() else None)


def _case_control(counts: np.ndarray, size: int) -> np.ndarray:
    """The chances of a zero outcome and of another. Each gets half the rows, if it has them."""
    room = _ENRICHED * size
    return np.minimum(ratio(np.maximum(room / 2, room - counts[::-1]), counts), 1)


def _is_drawn(rows: Drawn, chances: np.ndarray) -> np.ndarray:
    return rows.facts["priority"] < chances[1 * rows.facts["is_event"]]


def _drawn(plan: Plan, chances: np.ndarray, rows: Rows) -> Drawn:
    found = described(plan, rows)
    return found.take(np.flatnonzero(_is_drawn(found, chances)))


def _in_order(rows: Drawn) -> Drawn:
    """Each row once."""
    return rows.take(np.unique(rows.facts["position"], return_index=True)[1])
