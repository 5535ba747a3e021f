"""The rates, centred over the populations of each row's own strata, at every x.

The rates are linear in coefficients that differ by group. Projecting those on the strata leaves a
lever that is blind to any effect of a stratum, however that varies with x.
"""

import itertools
from typing import NamedTuple

from jaxuplift.data.tables import RowRates
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.groups import group_forms, group_grams, group_lines, row_codes
from jaxuplift.numerics.linalg import diagonals, or_one, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, pick, xp
from jaxuplift.rates.saved import Units


def within_strata(
    pooled: RowRates,
    coefficients: Values,
    features: Values,
    overall: Values,
    group: Values,
    strata: Factors,
    finest: int,
    parameters: Parameters | None = None,
) -> RowRates:
    """`coefficients` are groups by treatments by features, and `overall` groups by treatments.

    V(x, s) is exact in each level of the `finest` stratum.
    """
    parameters, level = parameters or Parameters(), strata.codes[finest]
    _, treatments, width = coefficients.shape
    # Rows with the same group and levels have the same coefficients, so one stands for them all.
    place = parameters.by_place(
        "group and levels", lambda: row_codes(xp.column_stack([group, *strata.codes]))
    )
    centred, blocks = parameters.overall(
        "centred rates", lambda: _centred(coefficients, overall, group, place, strata, finest)
    )
    apart = group_lines(centred, (features, place))
    forms = [
        group_forms(blocks[:, a * width : (a + 1) * width, b], (features, level))
        for a, b in itertools.product(range(treatments), repeat=2)
    ]
    variance = xp.stack(forms, axis=1).reshape(-1, treatments, treatments)
    with_overall = group_lines(
        blocks[:, -treatments:].reshape(len(blocks), -1, width), (features, level)
    )
    factor = parameters.by_place(
        "raking", lambda: raking(apart, diagonals(variance), strata, finest)
    )
    return RowRates(
        pooled.centre + apart,
        pooled.centre,
        factor * variance,
        factor * with_overall.reshape(variance.shape),
    )


def _centred(
    coefficients: Values,
    overall: Values,
    group: Values,
    place: Values,
    strata: Factors,
    finest: int,
) -> tuple[Values, Values]:
    """The coefficients less the strata's effects, and their second moments in each finest level."""
    _, treatments, width = coefficients.shape
    places, example = strata.merged(place)

    by_group = xp.column_stack([coefficients.reshape(len(coefficients), -1), overall])
    table = places.residuals(xp.asarray(by_group, float)[group[example]])
    total, unit = strata.totals[finest], or_one(xp.abs(table).max(axis=0))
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


def by_segment(segment: Values, levels: Values, cell: Values, weight: Values) -> Factors:
    """The strata within each band of a report, from each cell's segment and levels."""
    codes = [row_codes(xp.column_stack([segment, level]))[cell] for level in levels.T]
    return factors(codes, [len(segment)] * len(codes), weight)


class OwnNoise(NamedTuple):
    """How the strata treat what a row's group has added to the rates by chance."""

    shares: Values  # (rows, strata): how far it moves the mean of the row's level
    left: Values  # (rows,): how much of it is left in the row's lever


def own_noise(strata: Factors, group: Values, units: Units) -> OwnNoise:
    """One part of that noise moves the group alone, and the other moves its whole population.

    So the noise of a judge's one year moves the court's mean as the judge does in all years.
    """
    shares, left = strata.shares(group), strata.left_of(group)
    if units.common is not None:
        common, population = units.common[group], units.keys[group, 0]
        shares = shares + common[:, None] * (strata.shares(population) - shares)
        left = left + common * (strata.left_of(population) - left)
    if units.probes is None:
        return OwnNoise(shares, left)
    place = row_codes(xp.column_stack([group, *strata.codes]))
    places, example = strata.merged(place)
    shrunk, errors = pick(units.probes, group[example])
    added = xp.sum(places.residuals(xp.asarray(shrunk, float)) * errors, axis=1)
    return OwnNoise(shares, left + added[place])
