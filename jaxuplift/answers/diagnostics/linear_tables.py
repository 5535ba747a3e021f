"""Least squares on a table's columns and on fixed effects, from one pass over its rows.

Fixed effects are the same throughout a place. So such a regression depends only on each place's
means m of the columns c, and on their scatter S within the places. Each of its variables is

    v = a[place] + (c - m[place])·b,

and is held as one array, a above b. The product of two is then Σ W·a·a' + bᵀS·b'.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.source import Source
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import principal_axes
from jaxuplift.numerics.linalg import gram, mean, or_one
from jaxuplift.numerics.values import Values, as_columns, pick


class Pulls(NamedTuple):
    """Of each row on each of some estimates."""

    squares: Values
    by_cluster: Values


def _columns(table: Table) -> Values:
    rows = table.counted()
    return np.concatenate([rows.x, as_columns(rows.label)], axis=1, dtype=float)


class LinearTable(NamedTuple):
    source: Source[Table]
    places: Table  # a row for each, with the weight W of its counted rows
    means: Values  # m: of the features, the controls and the label
    scatter: Values  # S
    per_mass: Values  # by place: the weight of a row per unit of its mass
    size: float  # how many of the table's rows count
    clusters: int
    cluster_field: str = "cluster"  # that of a `Table` which says in which a row is

    def x(self) -> np.ndarray:
        """The features and the controls, as variables."""
        return self._variables(slice(self.places.x.shape[1]))

    def label(self) -> np.ndarray:
        return self._variables(slice(self.places.x.shape[1], None))

    def _variables(self, columns: slice) -> np.ndarray:
        return np.concatenate([self.means[:, columns], np.eye(len(self.scatter))[:, columns]])

    def _evaluation(self) -> "_Evaluation":
        return _Evaluation(self.means, self.per_mass, bool(self.scatter.any()))

    def of_places(self, values: Values) -> Values:
        """The variables that have these values throughout each place."""
        return np.pad(np.asarray(values, float), ((0, len(self.scatter)), (0, 0)))

    def of_sample(self, values: Values) -> Values:
        """The same, from such values at the sample's rows."""
        return self.of_places(self.source.by_place(values))

    def between(self, variables: Values) -> Values:
        """Their means in each place."""
        return variables[: len(self.means)]

    def weighted_at_sample(self, variables: Values) -> Values:
        return self._evaluation().weighted(self.source.sample, variables)

    def gram(self, left: Values, right: Values) -> Values:
        """Σ w·left·rightᵀ over the rows."""
        count = len(self.means)
        between = gram(left[:count], self.places.weight, right[:count])
        return between + left[count:].T @ self.scatter @ right[count:]

    def mean_squares(self, variables: Values) -> Values:
        means, slopes = np.split(variables, [len(self.means)])
        within = np.sum(slopes * (self.scatter @ slopes), axis=0)
        return (self.places.weight @ means**2 + within) / self.places.weight.sum()

    def pulls(self, on_rows: Values, residual: Values) -> Pulls:
        """A row pulls by its weight, times each variable `on_rows`, times the `residual`."""
        evaluation = self._evaluation()
        clusters = self.clusters
        field = self.cluster_field

        def sums(rows: Table) -> Pulls:
            pulls = evaluation.weighted(rows, on_rows) * evaluation.values(rows, residual)
            cluster = getattr(rows, field)
            by_cluster = pulls[:0] if cluster is None else group_sums(pulls, cluster, clusters)
            return Pulls(np.sum(pulls**2, axis=0), by_cluster)

        return self.source.sum(sums)


class _Evaluation(NamedTuple):
    """What gives variables their values at any rows."""

    means: Values
    per_mass: Values
    is_scattered: bool  # whether any row departs from its place's means

    def values(self, rows: Table, variables: Values) -> Values:
        of_places, slopes = np.split(variables, [len(self.means)])
        if not self.is_scattered:
            return rows.from_places(of_places)
        return (
            rows.from_places(of_places) + (_columns(rows) - rows.from_places(self.means)) @ slopes
        )

    def weighted(self, rows: Table, variables: Values) -> Values:
        return (rows.mass * rows.from_places(self.per_mass))[:, None] * self.values(rows, variables)


def linear_table(
    source: Source[Table], is_counted: Values, clusters: int, *, in_counts: bool = True
) -> LinearTable:
    """Of the rows that count, which are whole places.

    Args:
        is_counted: at the sample's rows.
        in_counts: whether the weights are scaled to sum to their effective number of rows.
    """
    mass = np.asarray(source.sample.mass, float) * is_counted
    sums = pick(source.weight_sums(mass, 1 * is_counted, 2), 1)
    scale = sums.counts_per_weight() if in_counts else 1.0
    counted_places = source.by_place(is_counted)
    means, scatter = source.scatter(_columns, counted_places)
    places = source.by_place(source.sample.counted())
    places = places._replace(weight=scale * source.sum_by_place(mass), copies=None)
    per_mass = scale * counted_places
    return LinearTable(source, places, means, scale * scatter, per_mass, float(sums.rows), clusters)


class LinearRegression(NamedTuple):
    """On fixed effects and on the table's x, by Frisch, Waugh and Lovell."""

    table: LinearTable
    effects: Factors  # over the places
    x: Values  # standardised
    within: Values  # what the effects leave of x
    solver: Values  # the pseudo-inverse of that's Gram matrix
    rank: int

    def slopes(self, variables: Values) -> Values:
        return self.solver @ self.table.gram(self.within, variables)

    def residuals(self, variables: Values) -> Values:
        return _absorbed(self.effects, variables) - self.within @ self.slopes(variables)

    def effects_on(self, variables: Values) -> Values:
        """The coefficients of all the factors' levels, up to a constant."""
        weight = self.effects.weight
        net = self.table.between(variables - self.x @ self.slopes(variables))
        sums = self.effects.sums(weight[:, None] * (net - mean(net, weight)))
        return self.effects.solve(sums, weight @ net**2)


def _absorbed(effects: Factors, variables: Values) -> Values:
    means, slopes = np.split(variables, [len(effects.weight)])
    return np.concatenate([effects.residuals(means), slopes])


def linear_regression(table: LinearTable, effects: Factors) -> LinearRegression:
    weight = table.places.weight
    if not effects.codes:
        effects = effects.beside(np.zeros(len(weight), int), 1)
    x = table.x()
    x[: len(weight)] -= mean(table.between(x), weight)
    x = x / or_one(np.sqrt(table.mean_squares(x)))
    within = _absorbed(effects, x)
    axes = principal_axes(table.gram(within, within) / weight.sum())
    return LinearRegression(
        table, effects, x, within, axes.inverse() / weight.sum(), int(axes.rank())
    )
