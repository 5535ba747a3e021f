"""The variance of means over two tables, whose rows may be tied together in clusters."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import Table
from jaxuplift.core.linalg import dot, mean, ratio


@compiled("clusters")
def covariance(tables: Sequence[Table], values: Sequence[Array], clusters: int) -> Array:
    """The covariance of the sum of each table's weighted mean of its rows-by-k `values`."""
    errors = [
        ratio(table.mass, table.mass.sum())[:, None] * (rows - mean(rows, table.mass)[None])
        for table, rows in zip(tables, values, strict=True)
    ]
    if not clusters:
        return sum((dot(rows.T, rows) for rows in errors), jnp.zeros(()))
    totals = jnp.zeros((clusters, errors[0].shape[1]))
    for table, rows in zip(tables, errors, strict=True):
        totals = totals.at[table.cluster].add(rows)
    return cluster_covariance(totals)


def cluster_covariance(totals: Array) -> Array:
    """The covariance of a sum, from each cluster's centred total."""
    return dot(totals.T, totals) * len(totals) / (len(totals) - 1)
