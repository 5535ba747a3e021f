"""The variance of means over two tables, whose rows may be tied together in clusters."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxuplift.core.data import Table
from jaxuplift.core.linalg import dot, mean, ratio


def influence(values: Array, table: Table) -> Array:
    """Each row's part in the error of the table's weighted mean of `values`, rows by k."""
    share = ratio(table.mass, table.mass.sum())
    return share[:, None] * (values - mean(values, table.mass)[None])


def covariance(parts: Sequence[tuple[Array, Array | None]], clusters: int) -> Array:
    """The covariance of a sum of errors, from each table's (influence, cluster)."""
    if not clusters:
        return sum((dot(rows.T, rows) for rows, _ in parts), jnp.zeros(()))
    totals = jnp.zeros((clusters, parts[0][0].shape[1]))
    for rows, cluster in parts:
        totals = totals.at[cluster].add(rows)
    return dot(totals.T, totals) * clusters / (clusters - 1)
