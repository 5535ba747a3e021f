"""The infinitesimal jackknife: the standard error of any statistic, from one gradient.

A row with the weight w pulls a statistic θ by w·∂θ/∂w. The variance of θ is the sum of the squared
pulls over both tables, after those of each cluster are added (Jaeckel, 1972; Efron, 1982).
"""

import numbers
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Estimate, critical_value, traced_critical_value, traced_estimate
from jaxuplift.data.tables import SeparateLabels, Table, check_data
from jaxuplift.data.treatments import cell_covariances
from jaxuplift.minimax.labels import FIXED_LEVER, on_lever
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import einsum, ratio
from jaxuplift.numerics.solvers import principal_directions
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, as_columns

TARGET = "the statistic"
_NO_GRADIENT = (
    "The statistic does not move with the rows' weights, so its gradient would give a standard "
    "error of 0. Weight every mean by the table's .weight, and use nothing that was fitted outside "
    "it. For a count, a quantile or a threshold, use a smooth version or a bootstrap."
)


class TablePulls(NamedTuple):
    """Of one table on some numbers. Each is rows by numbers."""

    by_row: Array
    cluster: Values | None


def jackknife(
    statistic: Callable[[SeparateLabels], ArrayLike], data: SeparateLabels, *, level: float = 0.95
) -> Estimate:
    """A statistic with its standard error, from its gradient in the rows' weights.

    It counts the sampling of both tables, by cluster if the data have clusters. A report's cells
    count by the variance of their rates. It does not see a bias, such as that of a penalty, or
    effects that the populations have of their own. A plain mean over the rows holds them fixed:
    weight it by the table's `.weight`, to count the sampling of x too.

    It works under `jit` and `vmap`.

    Args:
        statistic: a differentiable function from data to a number or an array.
        data: the result of `separate_labels` or `from_frames`, in memory and with nothing fitted.
        level: the coverage of the intervals.

    Returns:
        An `Estimate`, whose numbers have the statistic's shape.

    >>> line = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
    >>> slope = ju.jackknife(lambda data: ju.fit_minimax(data, line).alpha[1], data)
    >>> slope.lower < 0.6 < slope.upper
    True
    """
    check_resampled(data, "jackknife")
    critical_value(level)
    value, slopes = _slopes(statistic, data)
    by_cluster, clusters = cluster_pulls(table_pulls(data, slopes).values(), data.clusters)
    std_error = _norms(by_cluster).reshape(value.shape)
    has_pulls = jnp.any(std_error != 0)
    if not is_traced(has_pulls) and not has_pulls:
        raise ValueError(_NO_GRADIENT)
    freedom = clusters - 1
    std_error = jnp.where(has_pulls & (freedom >= 1), std_error, jnp.inf)
    half = traced_critical_value(level, freedom) * std_error
    return traced_estimate((value, std_error, value - half, value + half), TARGET, level, freedom)


def check_resampled(data: SeparateLabels, name: str) -> None:
    """Refuse data in which something that is fitted stands in for the rows."""
    check_data(data)
    if data.rates is not None:
        raise ValueError(
            f"{name} needs the treatment rows or a report's cells. Fitted rates have no rows to "
            "weight, so their noise would be left out."
        )
    if data.fitted is not None or on_lever(data):
        raise ValueError(FIXED_LEVER)


def _slopes(
    statistic: Callable[[SeparateLabels], ArrayLike], data: SeparateLabels
) -> tuple[Array, dict[str, Array]]:
    """The statistic, and the slopes of its flattened entries in the changes of `resampled`."""
    is_moved = []

    @jax.custom_jvp
    def watched(value: Array) -> Array:
        return value

    @watched.defjvp
    def note_a_change(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        is_moved.append(True)
        return primals[0], tangents[0]

    def of_changes(changes: dict[str, Array]) -> Array:
        value = statistic(resampled(data, changes))
        if not isinstance(value, Array | np.ndarray | numbers.Real):
            raise ValueError(
                f"The statistic must return a number or an array, not {type(value).__name__}."
            )
        return watched(jnp.asarray(value, float))

    value, backwards = jax.vjp(of_changes, no_changes(data))
    if not is_moved:
        raise ValueError(_NO_GRADIENT)
    return value, jax.vmap(backwards)(jnp.eye(value.size).reshape(-1, *value.shape))[0]


def no_changes(data: SeparateLabels) -> dict[str, Array]:
    return {
        name: jnp.zeros(np.shape(table.weight if table.noise is None else table.label))
        for name, table in data.tables().items()
    }


def resampled(data: SeparateLabels, changes: dict[str, Array]) -> SeparateLabels:
    """People are drawn again, which changes their weights. Cells stay, and their rates change."""

    def changed(name: str, table: Table) -> Table:
        if table.noise is None:
            return table._replace(weight=table.weight * (1 + changes[name]))
        return table._replace(label=table.label + changes[name])

    return data.map(changed)


def table_pulls(data: SeparateLabels, slopes: dict[str, Array]) -> dict[str, TablePulls]:
    """From the slopes of some numbers in the changes, with a leading axis for the number."""
    return {
        name: _pulls(table, jnp.moveaxis(slopes[name], 0, -1), data.encoding)
        for name, table in data.tables().items()
    }


def _pulls(table: Table, slopes: Array, encoding: Encoding) -> TablePulls:
    if table.noise is None:
        return TablePulls(slopes, table.cluster)
    rate = as_columns(table.label)
    covariance = cell_covariances(
        rate, as_columns(table.noise), table.weight, encoding.kind == "arms"
    )
    values, vectors = jax.vmap(principal_directions)(lax.stop_gradient(covariance))
    roots = vectors * jnp.sqrt(jnp.maximum(values, 0))[:, None]
    pulls = einsum("cjd,cjn->cdn", roots, slopes.reshape(*rate.shape, -1))
    return TablePulls(pulls.reshape(rate.size, -1), cluster=None)


def cluster_pulls(tables: Iterable[TablePulls], clusters: int) -> tuple[Array, Array]:
    """Independent pulls, and how many clusters they come from. With none, that is infinite.

    Those of G clusters are scaled by √(G / (G - 1)).
    """
    tables = [*tables]
    alone = [table.by_row for table in tables if table.cluster is None]
    clustered = [
        group_sums(by_row, cluster, clusters) for by_row, cluster in tables if cluster is not None
    ]
    if not clustered:
        return jnp.concatenate(alone), jnp.asarray(np.inf)
    sums = sum(clustered[1:], jnp.asarray(clustered[0]))
    count = jnp.sum(jnp.any(sums != 0, axis=1), dtype=sums.dtype)
    return jnp.concatenate([sums * jnp.sqrt(count / jnp.maximum(count - 1, 1)), *alone]), count


def _norms(pulls: Array) -> Array:
    """Of each column. Its squares may be beyond float32."""
    unit = jnp.abs(pulls).max(axis=0)
    return unit * jnp.linalg.norm(ratio(pulls, unit[None]), axis=0)
