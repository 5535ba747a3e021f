"""Fitted rates, carried to the rows of a cross-section."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import Source
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_lines, group_sums
from jaxuplift.numerics.linalg import diagonals, mean, normalised, ratio
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import Mix
from jaxuplift.stages.rates.support import find_holes, is_supported
from jaxuplift.stages.rates.within import (
    LinearRates,
    OwnNoise,
    WithinStrata,
    fit_within_strata,
    own_noise,
)


class RatesAtRows(NamedTuple):
    rates: RowRates
    covered: Values  # whether the treatment side has data there
    design: Values  # with `group`, what the errors of the rates are functions of
    group: Values
    step: Values  # (rows, treatments): from the shrunk rates to the unshrunk ones
    own_bias: Values  # (rows, treatments, treatments): the covariance of their errors
    shares: Values  # (rows, strata): the part of the row's level that moves with its group's noise
    left: Values  # (rows,): the part of that noise which the strata leave in the row's lever
    noise: Values  # (rows, treatments): the variance of the shrunk rates, or else B as its bound


class RatesForRows(NamedTuple):
    """The rates, with what they need to know of the table that they are carried to."""

    rates: Rates
    columns: np.ndarray | None  # the treatment side's, among the rows' own, unless it has all
    mix: Mix
    typical_bias: Values  # (treatments,): the mean of B's shape in x
    holes: Values | None  # in the rates' support
    within: WithinStrata | None = None  # with strata, unless the rates come centred
    own_noise: OwnNoise | None = None  # with strata, by place

    def apply(self, rows: Table) -> RatesAtRows:
        """`rows` are counted."""
        rows = _with_columns(rows, self.columns)
        model = self.rates.of_cross_section()
        rates, design = model.at(rows, self.mix)
        shape = model.bias_shape(self.rates.errors, rates, design)
        if self.within is not None:
            assert self.rates.units is not None
            terms = model.by_unit(self.rates.units, rows)
            assert terms is not None
            rates = self.within.apply(rows, rates, terms[1])
        return self.with_errors(rows, rates, design, shape)

    def covered(self, rows: Table) -> Values:
        """Whether the treatment side has data at each row."""
        covered = _has_rates(self.rates, rows)
        if self.holes is None or self.rates.support is None:
            return covered
        return covered & is_supported(self.rates.support, self.holes, rows.x, rows.population)

    def with_errors(
        self, rows: Table, rates: RowRates, design: Values, shape: Values
    ) -> RatesAtRows:
        errors = self.rates.errors
        units = self.rates.units
        group = self.rates.of_cross_section().groups(rows)
        root = xp.sqrt(ratio(shape, self.typical_bias[None]))
        own_bias = errors.own_bias[group] * root[:, :, None] * root[:, None]
        step = group_lines(errors.step, (design, group))
        if units is None:
            noise = diagonals(own_bias)
            shares, left = OwnNoise(shares=xp.zeros((len(group), 0)), left=xp.ones(len(group)))
        else:
            assert self.own_noise is not None
            noise = units.noise[group]
            shares, left = rows.from_places(self.own_noise)
        covered = self.covered(rows)
        return RatesAtRows(rates, covered, design, group, step, own_bias, shares, left, noise)


def _with_columns(rows: Table, columns: np.ndarray | None) -> Table:
    return rows if columns is None else rows._replace(x=rows.x[:, columns])


def _has_rates(rates: Rates, rows: Table) -> Values:
    """Whether the treatment side has each row's cell or unit, with any rows in it."""
    if rates.units is None or rows.unit is None:
        return rows.is_matched()
    return rows.is_matched() & (rates.units.rows[rows.unit_or_population()] > 0)


def fit_rates_for_rows(
    source: Source[Any], rows: Table, rates: Rates, encoding: Encoding, *, are_its_own: bool = False
) -> tuple[RatesForRows, RatesAtRows]:
    """π(x, k) at the sample's counted `rows`, centred over the populations of each row's strata.

    Args:
        encoding: that of the rows. A file lists no levels of a stratum that it does not need.
        are_its_own: whether they are the treatment side's own rows, which have only its columns.
    """
    shared = encoding.shared_columns()
    has_all = are_its_own or shared == [*range(rows.x.shape[1])]
    columns = None if has_all else np.array(shared, int)
    rows = _with_columns(rows, columns)
    model = rates.of_cross_section()
    overall = rates.first_stage.shrunk
    sizes = group_sums(rows.weight * _has_rates(rates, rows), rows.population, len(overall))
    mix = Mix(normalised(sizes), overall)
    row_rates, design = model.at(rows, mix)
    shape = model.bias_shape(rates.errors, row_rates, design)
    holes = rates.support and find_holes(rates.support, rows.x, rows.population, rows.weight)
    state = RatesForRows(rates, columns, mix, mean(shape, rows.weight), holes)
    if rates.units is not None:
        strata = rows._replace(weight=rows.weight * state.covered(rows)).within(encoding)
        state, row_rates = _fit_strata(source, rows, state, row_rates, strata)
    return state, state.with_errors(rows, row_rates, design, shape)


def _fit_strata(
    source: Source[Any], rows: Table, state: RatesForRows, rates: RowRates, strata: Factors
) -> tuple[RatesForRows, RowRates]:
    """The rates within the strata, and what those do to each group's noise."""
    model = state.rates.of_cross_section()
    units = state.rates.units
    assert units is not None
    group = model.groups(rows)
    compared = model.compared_within(units, rows, strata)
    state = state._replace(own_noise=source.by_place(own_noise(compared, group, units)))
    terms = model.by_unit(units, rows)
    if terms is None:
        return state, rates
    linear = LinearRates(*terms, state.mix.overall[units.keys[:, 0]], group)
    within, rates = fit_within_strata(source, rows, rates, linear, compared, strata.finest())
    return state._replace(within=within), rates
