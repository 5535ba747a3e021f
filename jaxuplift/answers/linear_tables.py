"""A table as least squares needs it, whether or not it is in memory.

Least squares on columns and fixed effects depends only on each place's means and on the covariance
within the places. A sample that is moved to the table's own therefore gives its coefficients.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.data.inputs import inputs
from jaxuplift.data.large import Batch, Data, PlaceMeans, Stream, sample_of, stream_of
from jaxuplift.data.tables import Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import gram, or_one, ratio
from jaxuplift.numerics.values import Values

_ROUNDING = 1e-10  # of the largest eigenvalue of the columns' correlations


class Pulls(NamedTuple):
    """Of each row on each of some estimates."""

    squares: np.ndarray
    by_cluster: np.ndarray  # on a panel, by region


class LinearTable(NamedTuple):
    name: str
    rows: Table  # whose weights sum to the table's effective size
    size: float  # how many of the table's rows have weight
    clusters: int
    is_panel: bool
    stream: Stream | None = None

    def pulls(self, weights: Values, residuals: Values) -> Pulls:
        """Their products. Each is rows by estimates, and linear in the columns within a place."""
        rows, stream = self.rows, self.stream
        sums = functools.partial(_pull_sums, self.clusters, self.is_panel)
        if stream is None:
            return sums(rows, np.asarray(weights * residuals))
        values = np.column_stack([ratio(weights, rows.weight[:, None]), residuals])
        means, centres = (stream.sample_means(v, rows.weight) for v in (values, _columns(rows)))
        within = _columns(rows) - centres[stream.place]
        root = _root(gram(within, rows.weight, within), -0.5)
        slopes = root.T @ root @ gram(within, rows.weight, values)
        scale = ratio(np.bincount(stream.place, rows.weight), stream.powers[1])
        name = self.name

        def of_batch(batch: Batch) -> Pulls:
            own = inputs(batch.data, name)
            found = means[batch.place] + (_columns(own) - centres[batch.place]) @ slopes
            weight = batch.weight() * scale[batch.place]
            return sums(own, weight[:, None] * np.multiply(*np.hsplit(found, 2)))

        return stream.total(of_batch)


def _pull_sums(clusters: int, is_panel: bool, rows: Table, pulls: np.ndarray) -> Pulls:
    group = rows.population if is_panel else rows.cluster
    by_cluster = pulls[:0] if group is None else group_sums(pulls, group, clusters)
    return Pulls(np.sum(pulls**2, axis=0), by_cluster)


def _columns(rows: Table) -> np.ndarray:
    return np.column_stack([rows.x, rows.label]).astype(float)


def _root(matrix: np.ndarray, power: float) -> np.ndarray:
    """R, with RᵀR the matrix (at a power of ½) or a generalised inverse of it (at -½)."""
    size = np.sqrt(or_one(np.diag(matrix)))
    values, vectors = np.linalg.eigh(matrix / np.outer(size, size))
    kept = values > _ROUNDING * values[-1]
    return (vectors[:, kept] * values[kept] ** power) @ vectors[:, kept].T * size ** (2 * power)


def linear_table(data: Data, name: str, counted: Values | bool = True) -> LinearTable:
    """Of the `counted` rows, which are whole places."""
    sample, stream, is_panel = sample_of(data), stream_of(data, name), data.encoding.is_panel
    rows = inputs(sample, name)
    rows = rows._replace(weight=rows.weight * counted)
    clusters = len(data.encoding.populations) if is_panel else sample.clusters
    if stream is None:
        return LinearTable(name, rows, int(np.count_nonzero(rows.weight)), clusters, is_panel)

    is_counted = rows.weight[stream.example] > 0
    near = stream.sample_means(_columns(rows), rows.weight)  # so that no square cancels

    def moments(batch: Batch) -> tuple[PlaceMeans, np.ndarray]:
        apart = _columns(inputs(batch.data, name)) - near[batch.place]
        return batch.means(apart), gram(apart, batch.weight() * is_counted[batch.place], apart)

    (places, second), (size, total, square) = stream.total(moments), stream.powers @ is_counted
    shift = places.value() * is_counted[:, None]
    wanted = (second - gram(shift, places.weight, shift)) / total
    within = _columns(rows) - near[stream.place]
    white = within @ _root(gram(within, rows.weight / rows.weight.sum(), within), -0.5).T
    moved = (near + shift)[stream.place] + white @ _root(wanted, 0.5)
    x, label = np.hsplit(moved, [rows.x.shape[1]])
    weight = rows.weight / rows.weight.sum() * total**2 / square
    rows = rows._replace(x=x, label=label.reshape(rows.label.shape), weight=weight)
    return LinearTable(name, rows, size, clusters, is_panel, stream)
