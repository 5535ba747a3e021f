"""The rates, centred over the populations of each row's own strata, at every x.

The rates are linear in coefficients that differ by group. Projecting those on the strata leaves a
lever that is blind to any effect of a stratum, however that varies with x.
"""

import itertools
from typing import Any, NamedTuple

from jaxuplift.data.source import Source
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_forms, group_grams, group_lines, row_codes
from jaxuplift.numerics.linalg import diagonals, or_one, ratio
from jaxuplift.numerics.values import Values, pick, xp
from jaxuplift.stages.rates.saved import Units


class WithinStrata(NamedTuple):
    """The rates' coefficients less the strata's effects, and their second moments."""

    centred: Values  # (patterns, treatments, features). A pattern is a group and its levels
    # In each level of the finest stratum, of the centred coefficients and then of the overall rates
    # with those coefficients.
    moments: Values  # (levels, treatments·features + treatments, treatments, features)
    pattern: Values  # by place
    level: Values  # by place
    raking: Values  # by place: the factor on V that the other strata need

    def apply(self, rows: Table, pooled: RowRates, features: Values) -> RowRates:
        return self.raked(rows, self.unraked(rows, pooled, features))

    def unraked(self, rows: Table, pooled: RowRates, features: Values) -> RowRates:
        """V(x, s) is exact in each level of the finest stratum."""
        _, treatments, width = self.centred.shape
        pattern, level = rows.from_places((self.pattern, self.level))
        apart = group_lines(self.centred, (features, pattern))
        forms = [
            group_forms(self.moments[:, j * width : (j + 1) * width, k], (features, level))
            for j, k in itertools.product(range(treatments), repeat=2)
        ]
        variance = xp.stack(forms, axis=1).reshape(-1, treatments, treatments)
        of_overall = self.moments[:, -treatments:].reshape(len(self.moments), -1, width)
        with_overall = group_lines(of_overall, (features, level)).reshape(variance.shape)
        return RowRates(pooled.centre + apart, pooled.centre, variance, with_overall)

    def raked(self, rows: Table, rates: RowRates) -> RowRates:
        factor = rows.from_places(self.raking)
        variance = factor * rates.variance
        return rates._replace(variance=variance, with_overall=factor * rates.with_overall)


class LinearRates(NamedTuple):
    """Rates that are linear in coefficients which differ by group."""

    coefficients: Values  # (groups, treatments, features)
    features: Values  # (rows, features)
    overall: Values  # (groups, treatments): the mean rates of each group's population
    group: Values  # (rows,)


def fit_within_strata(
    source: Source[Any],
    rows: Table,
    pooled: RowRates,
    linear: LinearRates,
    strata: Factors,
    finest: int,
) -> tuple[WithinStrata, RowRates]:
    """Project the coefficients on the strata. Returns the state, and the sample's rates."""
    # Rows with the same group and levels have the same coefficients, so one stands for them all.
    pattern = row_codes(xp.column_stack([linear.group, *strata.codes]))
    centred, moments = _centred(linear, pattern, strata, finest)
    places = source.by_place((pattern, strata.codes[finest]))
    state = WithinStrata(centred, moments, *places, raking=xp.ones(()))
    rates = state.unraked(rows, pooled, linear.features)
    factor = raking(rates.apart(), diagonals(rates.variance), strata, finest)
    state = state._replace(raking=source.by_place(factor))
    return state, state.raked(rows, rates)


def _centred(
    linear: LinearRates, pattern: Values, strata: Factors, finest: int
) -> tuple[Values, Values]:
    """The coefficients less the strata's effects, and their second moments in each finest level."""
    coefficients, _, overall, group = linear
    _, treatments, width = coefficients.shape
    places, example = strata.merged(pattern)

    by_group = xp.column_stack([coefficients.reshape(len(coefficients), -1), overall])
    table = places.residuals(xp.asarray(by_group, float)[group[example]])
    total = strata.totals[finest]
    unit = or_one(xp.abs(table).max(axis=0))
    second = group_grams(table / unit[None], places.weight, places.codes[finest], len(total))
    second = ratio(second, total[:, None, None]) * xp.outer(unit, unit)[None]
    return (
        table[:, :-treatments].reshape(-1, treatments, width),
        second[:, :, :-treatments].reshape(len(total), -1, treatments, width),
    )


def raking(apart: Values, variance: Values, strata: Factors, exact: int | None = None) -> Values:
    """The factor on V that gives it the lever's mean square in each level of the inexact strata."""
    factor = xp.ones(apart.shape)
    for j in range(len(strata.codes)):
        if j != exact:
            factor = factor * ratio(strata.means(apart**2, j), strata.means(factor * variance, j))
    root = xp.sqrt(xp.maximum(factor, 0))
    return root[:, :, None] * root[:, None]


class OwnNoise(NamedTuple):
    """How the strata treat what a row's group has added to the rates by chance."""

    shares: Values  # (rows, strata): how far it moves the mean of the row's level
    left: Values  # (rows,): how much of it is left in the row's lever


def own_noise(strata: Factors, group: Values, units: Units) -> OwnNoise:
    """One part of that noise moves the group alone, and the other moves its whole population.

    So the noise of a judge's one year moves the court's mean as the judge does in all years.
    """
    shares = strata.shares(group)
    left = strata.left_of(group)
    if units.common is not None:
        common = units.common[group]
        population = units.keys[group, 0]
        shares = shares + common[:, None] * (strata.shares(population) - shares)
        left = left + common * (strata.left_of(population) - left)
    if units.probes is None:
        return OwnNoise(shares, left)
    place = row_codes(xp.column_stack([group, *strata.codes]))
    places, example = strata.merged(place)
    shrunk, errors = pick(units.probes, group[example])
    added = xp.sum(places.residuals(xp.asarray(shrunk, float)) * errors, axis=1)
    return OwnNoise(shares, left + added[place])
