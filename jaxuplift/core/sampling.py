"""Random parts of the rows: folds, holdouts and weighted samples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core import checks
from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import SeparateLabels, Table, check_complete
from jaxuplift.core.status import is_traced


@compiled("count", "clusters")
def folds(key: Array, side: int, table: Table, count: int, clusters: int) -> Array:
    """Each row's fold: balanced within its population, or shared by its whole cluster.

    `side` is 0 for the outcomes and 1 for the treatments. A table's folds depend neither on the
    other table nor on rows of no weight added after it.
    """
    if table.cluster is None:
        key = jax.random.fold_in(key, side)
        counted = table.weight > 0
        seen = jnp.cumsum(jnp.stack([counted & (table.population == k) for k in (0, 1)]), axis=1)
        position = jnp.maximum(jnp.where(table.population == 0, seen[0], seen[1]) - 1, 0)
    else:
        position = table.cluster
    # Each run of `count` positions is dealt out from a random start.
    starts = jax.random.bits(key, (max(len(position), clusters) // count + 1,), jnp.uint16)
    return ((position + starts[position // count]) % count).astype(jnp.int32)


def sample_rows(weight: Array, size: int) -> Array:
    """Indices in proportion to weight, one from each of `size` equal strata.

    The place in each stratum follows the golden ratio, which no period in the rows can match.
    """
    total = jnp.cumsum(weight / weight.max())
    place = np.arange(1, size + 1) * (5**0.5 - 1) / 2 % 1
    points = jnp.asarray((np.arange(size) + 0.01 + 0.98 * place) / size, float)
    return jnp.minimum(jnp.searchsorted(total, points * total[-1]), jnp.argmax(total))


def take(table: Table, rows: Array | np.ndarray) -> Table:
    return jax.tree.map(lambda field: field[rows], table)


def round_size(rows: int) -> int:
    """The next of a few sizes per doubling, so that similar tables share compiled code."""
    step = max(256, 2 ** (rows.bit_length() - 3))
    return -(-rows // step) * step


def pad(table: Table, rows: int) -> Table:
    """Extend a table to so many rows, with copies of its last row that have no weight."""

    def extend(field: Any, mode: Any = "edge") -> Array:
        widths = [(0, rows - len(field))] + [(0, 0)] * (field.ndim - 1)
        # On the host, a new length costs no compilation.
        return jax.device_put((jnp if is_traced(field) else np).pad(field, widths, mode))

    if rows == len(table.x):
        return table
    return jax.tree.map(extend, table)._replace(weight=extend(table.weight, "constant"))


def split(
    key: Array, data: SeparateLabels, holdout: float = 0.3
) -> tuple[SeparateLabels, SeparateLabels]:
    """Split each of the four samples, or the clusters, into a training and a held-out part.

    The sizes depend on the values, so this runs outside `jit`.

    >>> train, test = ju.split(key, data, holdout=0.25)
    >>> len(test.outcomes.x) / len(data.outcomes.x)
    0.25
    """
    checks.within(holdout, 0, 1, "holdout")
    check_complete(data, fewest=2)
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))

    def choose(size: int) -> np.ndarray:
        return rng.permutation(size) < np.clip(round(holdout * size), 1, size - 1)

    held_clusters = choose(data.clusters)
    held = {}
    for name, table in data.tables().items():
        if table.cluster is None:
            held[name] = np.empty(len(table.x), bool)
            for k in (0, 1):
                rows = np.asarray(table.population) == k
                held[name][rows] = choose(int(rows.sum()))
        else:
            held[name] = held_clusters[np.asarray(table.cluster)]
    return (
        data.map(lambda name, table: take(table, np.flatnonzero(~held[name]))),
        data.map(lambda name, table: take(table, np.flatnonzero(held[name]))),
    )
