"""Data cut at random into a training and a held-out part."""

from typing import Any

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.sampling import host_generator, take
from jaxuplift.data.tables import Data, SeparateLabels, check_complete, sample_of
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.numerics.groups import row_codes
from jaxuplift.numerics.tracing import host_only
from jaxuplift.sources.unloaded import LargeData

# Fewer populations than this, if they are the clusters, are split by rows: a holdout of whole ones
# would have too few to compare.
_FEWEST_TO_SPLIT = 20


def split(key: Array, data: Data, holdout: float = 0.3) -> tuple[Any, Any]:
    """Split each population's rows, or the clusters, into a training and a held-out part.

    Both parts get the whole of a report's cells, or of fitted rates. The sizes depend on the
    values, so this runs outside `jit`.

    A panel's customers are split within each region and period, so that both parts keep the whole
    design. If its rows are totals, whole regions are held out, of the tested and of the others.
    Both parts get its whole treatment side. In a table that is not loaded, each row is held out
    with that chance.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        holdout: the share of the rows to hold out.

    Returns:
        The training data and the held-out data.

    >>> train, test = ju.split(key, data, holdout=0.25)
    >>> len(test.outcomes.x) / len(data.outcomes.x)
    0.25
    """
    host_only("split", key, data, holdout)
    checks.within(holdout, 0, 1, "holdout")
    large = data
    data = sample_of(data)
    rng = host_generator(key)
    check_complete(data, fewest=2)

    def choose(size: int) -> np.ndarray:
        if size == 1:
            return rng.random(1) < holdout
        return rng.permutation(size) < np.clip(round(holdout * size), 1, size - 1)

    by_cluster = data.clusters and not (data.nested and data.clusters < _FEWEST_TO_SPLIT)
    if isinstance(large, LargeData) and large.streams:
        seed = int(rng.integers(2**63))
        return large.parts(seed, holdout, choose(data.clusters) if by_cluster else None)
    if data.encoding.is_panel:
        held_out = _held_out_of_panel(rng, data, holdout)
        return take(data, {"outcomes": ~held_out}), take(data, {"outcomes": held_out})
    tables = data.people()
    held_clusters = np.zeros(data.clusters, bool)
    if data.clusters:
        present = np.unique(np.concatenate([table.cluster for table in tables.values()]))
        held_clusters[present] = choose(len(present))
    held = {}
    for name, table in tables.items():
        if table.cluster is None or not by_cluster:
            population = np.asarray(table.population)
            held[name] = np.empty(len(population), bool)
            sizes = np.bincount(population)
            held[name][np.argsort(population, stable=True)] = np.concatenate([*map(choose, sizes)])
        else:
            held[name] = held_clusters[np.asarray(table.cluster)]
    return take(data, {name: ~rows for name, rows in held.items()}), take(data, held)


def _held_out_of_panel(rng: np.random.Generator, data: SeparateLabels, share: float) -> np.ndarray:
    def within(group: np.ndarray) -> np.ndarray:
        """That share of each group, rounded at random, but never all or none of several."""
        order = np.lexsort((rng.random(len(group)), group))
        sizes = np.bincount(group)
        wanted = np.floor(share * sizes + rng.random(len(sizes)))
        wanted = np.where(sizes > 1, np.clip(wanted, 1, sizes - 1), wanted)
        return np.argsort(order) - (np.cumsum(sizes) - sizes)[group] < wanted[group]

    table = data.outcome_table()
    region = np.asarray(table.population)
    cell = row_codes(np.column_stack([region, np.asarray(table.strata)]))
    if np.median(np.bincount(cell)) > 1:
        return within(np.asarray(cell))
    marks = np.zeros(len(region)) if table.tested is None else np.asarray(table.tested)
    strata = panel_of(data).strata
    unit = region if strata is None else np.array(strata.codes)[region]  # a pair stays together
    return within(1 * (np.bincount(unit, marks) > 0))[unit]
