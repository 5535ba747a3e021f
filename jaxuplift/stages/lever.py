"""The lever: how far a row's population moves its treatment, beyond what its x foretells.

    d = π(x, k) - E[π | x],    V(x) = E[d dᵀ | x],    so that    E[ỹ | x, k] = dᵀu(x).

V is the one measure of what the data can tell at x. It is the rates' covariance over the
populations, times the *overlap*: the part of it that is left once x is known. So it is small where
the rates barely differ, and also where one population has the place to itself.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.source import Source
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import Confounding
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import (
    Effort,
    Fit,
    Regression,
    each_out_of_fold,
    evaluate,
    regress,
)
from jaxuplift.numerics.groups import sums_from_the_top
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import as_diagonals, diagonals, mean, or_one, ratio
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.stages.effects import ConfoundingColumns, FixedEffects, Line
from jaxuplift.stages.rates.within import raking

SMALL_LEVER = 1 / 6  # of the typical one: dividing by less would drown an average in noise
# Below this, one population in two has under 3% of the place, which the learner cannot tell from
# none.
LEAST_OVERLAP = 0.1
_RIDGE = 1e-3  # of a variance: with less to itself, a treatment is a mix of others in float32
_CENTRING = Effort(kernel_steps=4, max_rules=8)
_OVERLAP = Effort(kernel_steps=2, max_rules=4, search_rows=CAPACITY)


class Lever(NamedTuple):
    value: Values  # d, (rows, treatments)
    precision: Values  # V⁻¹, with V kept from zero where the uplift is not identified
    information: Values  # (rows, treatments): the variance of the part of d that is its own
    overlap: Values  # (rows, treatments)

    def is_informative(self, typical: Values) -> Values:
        """Rows by treatments, given the table's mean `information`."""
        is_large = self.information > SMALL_LEVER**2 * typical[None]
        return is_large & (self.overlap >= LEAST_OVERLAP)


class LeverRows(NamedTuple):
    """What the lever is made from."""

    rows: Table  # counted, with no weight where the treatment side has no data
    rates: RowRates
    columns: Columns
    fold: Values


class _Standard(NamedTuple):
    """The rates less their fixed effects, in units of their own spread at each x."""

    score: Values  # (rows, treatments)
    spread: Values
    variance: Values  # (rows, treatments, treatments)
    has_score: Values  # where the spread is not next to nothing


class _Standardising(NamedTuple):
    effects: Values  # by place
    kept: Values  # (treatments,): the part of the rates' spread that those leave
    raking: Values | None  # by place, a further factor on their variance
    typical: Values  # (treatments,): the mean of that variance

    def variance(self, rates: RowRates, rows: Table) -> Values:
        variance = rates.variance * (self.kept[:, None] * self.kept[None])[None]
        return variance if self.raking is None else rows.from_places(self.raking) * variance

    def apply(self, rates: RowRates, rows: Table) -> _Standard:
        variance = self.variance(rates, rows)
        spread = xp.sqrt(xp.maximum(diagonals(variance), 0))
        least = _RIDGE * xp.sqrt(self.typical)[None]
        score = ratio(rates.apart() - rows.from_places(self.effects), xp.maximum(spread, least))
        return _Standard(score, spread, variance, spread > least)


def _fit_standardising(
    source: Source[Any], rates: RowRates, rows: Table, fixed: FixedEffects
) -> _Standardising:
    apart = rates.apart()
    effects = fixed.fitted(apart)
    within = apart - effects
    kept = ratio(mean(within**2, rows.weight), mean(apart**2, rows.weight))
    kept = xp.sqrt(xp.where(kept > _RIDGE, kept, 0))
    state = _Standardising(source.by_place(effects), kept, raking=None, typical=0 * kept)
    if fixed.strata.codes and fixed.basis.size:
        factor = _raked(within, state.variance(rates, rows), fixed)
        state = state._replace(raking=source.by_place(factor))
    return state._replace(typical=mean_diagonal(state.variance(rates, rows), rows.weight))


class _Centring(NamedTuple):
    """E[score | x], and the overlap E[(score - that)² | x]."""

    centres: Regression  # with a leading axis for the treatment
    overlaps: Regression | None  # likewise. A pair of populations needs none
    overlap_columns: Values | None
    is_pair: bool
    confounding: Confounding
    alone: Values = np.zeros(0)  # as `_calibration` gives them
    raised: Values = np.zeros(0)

    def apply(self, score: Values, columns: Columns, fold: Values) -> tuple[Values, Values]:
        centre = each_out_of_fold(self.centres, columns.only(columns.nonlinear).z, fold)
        overlap: Values = xp.ones(score.shape)
        if self.overlaps is not None and self.overlap_columns is not None:
            overlap = each_out_of_fold(self.overlaps, columns.only(self.overlap_columns).z, fold)
        return self.finished(*self.for_a_pair(score, centre, overlap), columns)

    def for_a_pair(self, score: Values, centre: Values, overlap: Values) -> tuple[Values, Values]:
        """A pair's score has two values, whose product is -1, so its centre gives the overlap."""
        if not self.is_pair:
            return centre, overlap
        other = ratio(-1.0, score)
        exact = xp.where(score == 0, 1, (score - centre) * (centre - other))
        # A line on many columns overshoots in its tails, where that formula would see no overlap.
        overlap = xp.where(self.confounding.spent > 0, overlap, exact)
        return xp.clip(centre, xp.minimum(score, other), xp.maximum(score, other)), overlap

    def finished(self, centre: Values, overlap: Values, columns: Columns) -> tuple[Values, Values]:
        is_raised = (overlap < LEAST_OVERLAP) & (overlap > self.alone[None])
        overlap = xp.where(is_raised, self.raised[None], xp.maximum(overlap, 0))
        if self.confounding.needs_line():
            # The line takes out one function of x exactly, and not one for each fold.
            z = columns.only(columns.nonlinear).z
            whole = each(lambda fit: evaluate(fit.terms, fit.alpha(), z), self.centres).T
            centre = xp.where(self.confounding.spent > 0, whole, centre)
        return centre, overlap


def _fit_centring(
    given: LeverRows, standard: _Standard, fixed: FixedEffects, confounding: Confounding
) -> tuple[_Centring, Values, Values]:
    """The state, and the sample's centre and overlap."""
    columns = given.columns
    score = standard.score
    weight = given.rows.weight[:, None] * standard.has_score

    def regressed(on: Columns, values: Values, effort: Effort) -> Fit:
        def one(treatment: tuple[Values, Values]) -> Fit:
            return regress(on, treatment[0], 1.0, treatment[1], given.fold, effort)

        return each(one, (values.T, weight.T))

    centres = regressed(columns.only(columns.nonlinear), score, _CENTRING)
    centre = centres.held_out.T
    is_pair = len(fixed.basis) == 2 and not fixed.strata.codes
    state = _Centring(centres.regression, None, None, is_pair, confounding)
    overlap: Values = xp.ones(score.shape)
    if not is_pair or confounding.needs_line():
        used = _with_flags(columns)
        overlaps = regressed(Columns(columns.z, used).only(used), (score - centre) ** 2, _OVERLAP)
        overlap = overlaps.held_out.T
        state = state._replace(overlaps=overlaps.regression, overlap_columns=used)
    centre, overlap = state.for_a_pair(score, centre, overlap)
    alone, raised = each(_calibration, (overlap.T, (score - centre).T ** 2, weight.T))
    state = state._replace(alone=alone, raised=raised)
    return state, *state.finished(centre, overlap, columns)


class Inversion(NamedTuple):
    """The typical sizes that keep V⁻¹ finite. Each has an entry for each treatment."""

    variance: Values  # the mean of V's diagonal
    varies: Values  # whether the lever does at all. If not, it has no information
    information: Values = np.zeros(0)

    def own_information(self, variance: Values) -> Values:
        return self.varies / diagonals(inverse(with_ridge(variance, self.variance)))

    def apply(self, value: Values, variance: Values, overlap: Values) -> Lever:
        return self.lever(value, variance, overlap, self.own_information(variance))

    def lever(self, value: Values, variance: Values, overlap: Values, information: Values) -> Lever:
        floor = xp.maximum(SMALL_LEVER**2 * self.information[None] - information, 0)
        precision = inverse(with_ridge(variance, self.variance) + as_diagonals(floor))
        return Lever(value, precision, information, overlap)


def fit_inversion(
    value: Values, variance: Values, overlap: Values, varies: Values, weight: Values
) -> tuple[Inversion, Lever]:
    """The state, and the sample's lever d with this V."""
    state = Inversion(mean_diagonal(variance, weight), varies[None])
    information = state.own_information(variance)
    state = state._replace(information=mean(information, weight))
    return state, state.lever(value, variance, overlap, information)


class LeverFit(NamedTuple):
    standardising: _Standardising
    centring: _Centring
    effects: Values  # by place: those that centring on x has brought back
    line: Line
    inversion: Inversion

    def apply(self, given: LeverRows) -> Lever:
        standard = self.standardising.apply(given.rates, given.rows)
        centre, overlap = self.centring.apply(standard.score, given.columns, given.fold)
        value = standard.spread * (standard.score - centre) - given.rows.from_places(self.effects)
        personal = given.columns.only(given.columns.nonlinear)
        value = self.line.removed(value, personal.z, given.rows)
        parts = _where_compared(value, standard, overlap, given.rows, self.centring.confounding)
        return self.inversion.apply(*parts, overlap)


def fit_lever(
    source: Source[Any], given: LeverRows, many: ConfoundingColumns
) -> tuple[LeverFit, Lever]:
    """Centre the rates on the fixed effects, and then on x. Returns the sample's lever too.

    The learner gets their standard score, so it has only to find what x tells of the population.
    """
    rows = given.rows
    standardising = _fit_standardising(source, given.rates, rows, many.fixed)
    standard = standardising.apply(given.rates, rows)
    centring, centre, overlap = _fit_centring(given, standard, many.fixed, many.confounding)
    value = standard.spread * (standard.score - centre)
    effects = many.fixed.fitted(value)
    value = value - effects
    line = many.fit_line(source, value)
    value = line.removed(value, many.z, rows)
    parts = _where_compared(value, standard, overlap, rows, many.confounding)
    inversion, lever = fit_inversion(*parts, overlap, standardising.typical > 0, rows.weight)
    return LeverFit(standardising, centring, source.by_place(effects), line, inversion), lever


def _where_compared(
    value: Values, standard: _Standard, overlap: Values, rows: Table, confounding: Confounding
) -> tuple[Values, Values]:
    """d, which is 0 where a population is alone, and V."""
    value = value * (rows.weight > 0)[:, None] * (overlap >= LEAST_OVERLAP)
    root = xp.sqrt(xp.maximum(overlap, LEAST_OVERLAP) * (1 - confounding.spent))
    return value, standard.variance * root[:, :, None] * root[:, None]


def _raked(within: Values, variance: Values, fixed: FixedEffects) -> Values:
    """Columns of whole populations take more of the rates in some strata, and add in others."""
    factor = raking(within, diagonals(variance), fixed.strata)
    return xp.where(xp.any(fixed.basis != 0), factor, 1)


def mean_diagonal(variance: Values, weight: Values) -> Values:
    return mean(xp.maximum(diagonals(variance), 0), weight)


def with_ridge(variance: Values, typical: Values) -> Values:
    """A covariance at each row, made safe to invert. `typical` is its `mean_diagonal`."""
    diagonal = xp.maximum(diagonals(variance), 0)
    return variance + as_diagonals(_RIDGE * (diagonal + _RIDGE * or_one(typical)[None]))


def _with_flags(columns: Columns) -> Values:
    """The columns of people, and flags of whole populations, which may mark a lone one."""
    z = columns.z
    is_flag = xp.all((z == z.min(axis=0)[None]) | (z == z.max(axis=0)[None]), axis=0)
    return columns.nonlinear | is_flag


def _calibration(rows: tuple[Values, Values, Values]) -> tuple[Values, Values]:
    """The predicted overlap up to which rows are alone, and what other low ones are raised to.

    A regression overshoots in the tails. So, as in isotonic calibration, the rows that it calls
    alone are believed only as far up its ranking as their mean squared score stays low.
    """
    overlap, square, weight = rows
    low = overlap < LEAST_OVERLAP
    _, surplus = sums_from_the_top(-overlap, weight * (square - LEAST_OVERLAP))
    alone = xp.max(xp.where(low & (surplus <= 0), overlap, -xp.inf))
    return alone, xp.maximum(mean(square, weight * (low & (overlap > alone))), LEAST_OVERLAP)
