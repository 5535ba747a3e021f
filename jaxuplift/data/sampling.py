"""Random parts of the rows: folds, holdouts and weighted samples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data.tables import TABLES, SeparateLabels, Table
from jaxuplift.numerics.blocks import pad_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import or_one
from jaxuplift.numerics.values import Values, is_needed, local, needed, xp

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
    table = data.table_of(name)
    if table.identity is not None:
        return folds_by_identity(seed, table, name, count)
    has_weight = local(table.weight) > 0
    if table.cluster is None or data.nested:
        population = xp.where(has_weight, local(table.population), -1)
        order = xp.argsort(population, stable=True)
        first_row = order[xp.searchsorted(population[order], population)]
        order = xp.argsort(xp.where(has_weight, first_row, len(order)), stable=True)
        return _dealt(seed[TABLES.index(name)], xp.argsort(order, stable=True), count)
    cluster = local(table.cluster)
    position = xp.cumsum(group_sums(has_weight, cluster, data.clusters) > 0)[cluster]
    return _dealt(seed[len(TABLES)], xp.maximum(position - 1, 0), count)


def folds_by_identity(seed: Values, table: Table, name: str, count: int = FOLDS) -> Values:
    """The folds of any rows of a table that is not loaded, in whichever batch they come."""
    assert table.identity is not None
    return _dealt(seed[TABLES.index(name)], local(table.identity), count)


def _dealt(word: Values, position: Values, count: int) -> Values:
    """Each run of `count` positions is dealt out from a random start."""
    start = (_scrambled(word, position // count) >> np.uint32(16)).astype(np.int32)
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
