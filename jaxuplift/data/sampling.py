"""Random parts of the rows: folds, holdouts and weighted samples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.large import Data, LargeData, sample_of
from jaxuplift.data.tables import TABLES, SeparateLabels, Table, check_complete
from jaxuplift.numerics.blocks import pad_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.linalg import or_one
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, is_needed, local, needed, xp

# Fewer populations than this, if they are the clusters, are split by rows: a holdout of whole ones
# would have too few to compare.
_FEWEST_TO_SPLIT = 20
# Of every cross-fit. Each fit sees three quarters of the rows, and more folds would add little.
FOLDS = 4


@compiled()
def _bits(key: Array) -> Array:
    return jax.random.bits(key, (4,), jnp.uint32)


def seed_of(key: Array) -> Values:
    """Four random words, from which folds follow without a program for each length of table."""
    return local(_bits(key))


def host_generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(_bits(key)))


def _scrambled(seed: Values, counter: Values) -> Values:
    """A well-mixed word for each counter, by the finaliser of MurmurHash3."""
    word = counter.astype(np.uint32) * np.uint32(0x9E3779B9) + seed
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        word = (word ^ (word >> np.uint32(shift))) * np.uint32(factor)
    return word


def folds(seed: Values, data: SeparateLabels, name: str, count: int) -> Values:
    """Each row's fold: balanced within its population, or shared by its whole cluster.

    They do not depend on the other table, on the order of the labels, or on rows of no weight.
    """
    table, identity = data.table_of(name), data.table_of(name).identity
    counted = local(table.weight) > 0
    if identity is not None:
        seed, position = seed[TABLES.index(name)], local(identity)
    elif table.cluster is None or data.nested:
        seed = seed[TABLES.index(name)]
        population = xp.where(counted, local(table.population), -1)
        order = xp.argsort(population, stable=True)
        first_row = order[xp.searchsorted(population[order], population)]
        order = xp.argsort(xp.where(counted, first_row, len(order)), stable=True)
        position = xp.argsort(order, stable=True)
    else:
        seed, cluster = seed[len(TABLES)], local(table.cluster)
        position = xp.cumsum(group_sums(counted, cluster, data.clusters) > 0)[cluster]
        position = xp.maximum(position - 1, 0)
    # Each run of `count` positions is dealt out from a random start.
    start = (_scrambled(seed, position // count) >> np.uint32(16)).astype(np.int32)
    return ((position % count + start) % count).astype(np.int32)


def sample_rows(weight: Values, size: int) -> Values:
    """Indices in proportion to weight, one from each of `size` equal strata.

    The place in each stratum follows the golden ratio, which no period in the rows can match.
    """
    weight = xp.asarray(weight, float)
    total = xp.cumsum(weight / or_one(weight.max()))
    place = np.arange(1, size + 1) * (5**0.5 - 1) / 2 % 1
    points = (np.arange(size) + 0.01 + 0.98 * place) / size
    return xp.minimum(xp.searchsorted(total, points * total[-1]), xp.argmax(total))


def thinned(weight: Values, most: int) -> Values:
    """The indices of at most so many rows, spread evenly over those that have weight."""
    rows = needed(weight > 0) if is_needed(weight) else np.zeros(1, int)
    return rows if len(rows) <= most else xp.asarray(rows)[sample_rows(np.ones(len(rows)), most)]


def pad(table: Table, rows: int) -> Table:
    """Extend a table to so many rows, with copies of the last that have no weight."""
    padded = jax.tree.map(lambda field: pad_rows(field, rows), table)
    return padded._replace(weight=pad_rows(table.weight, rows, repeat=False))


def take(data: SeparateLabels, chosen: Mapping[str, Values]) -> SeparateLabels:
    """The data with only the chosen rows of the named tables, picked on the host."""

    def rows(name: str, fields: Any) -> Any:
        if name not in chosen:
            return fields
        return jax.tree.map(lambda field: jax.device_put(np.asarray(field)[chosen[name]]), fields)

    return data.map(rows)


def split(key: Array, data: Data, holdout: float = 0.3) -> tuple[Any, Any]:
    """Split each population's rows, or the clusters, into a training and a held-out part.

    Both parts get the whole of a report's cells, or of fitted rates. The sizes depend on the
    values, so this runs outside `jit`.

    A panel's customers are split within each region and period, so that both parts keep the whole
    design. If its rows are totals, whole regions are held out, of the tested and of the others.
    Both parts get its whole treatment side. In a table that is not loaded, each row is held out
    with that chance.

    >>> train, test = ju.split(key, data, holdout=0.25)
    >>> len(test.outcomes.x) / len(data.outcomes.x)
    0.25
    """
    host_only("split", key, data, holdout)
    checks.within(holdout, 0, 1, "holdout")
    large, data, rng = data, sample_of(data), host_generator(key)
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
    tables = {n: t for n, t in data.tables().items() if n == "outcomes" or not data.has_cells}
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
        order, sizes = np.lexsort((rng.random(len(group)), group)), np.bincount(group)
        wanted = np.floor(share * sizes + rng.random(len(sizes)))
        wanted = np.where(sizes > 1, np.clip(wanted, 1, sizes - 1), wanted)
        return np.argsort(order) - (np.cumsum(sizes) - sizes)[group] < wanted[group]

    table = data.outcome_table()
    region = np.asarray(table.population)
    cell = row_codes(np.column_stack([region, np.asarray(table.strata)]))
    if np.median(np.bincount(cell)) > 1:
        return within(np.asarray(cell))
    marks = np.zeros(len(region)) if table.tested is None else np.asarray(table.tested)
    return within(1 * (np.bincount(region, marks) > 0))[region]
