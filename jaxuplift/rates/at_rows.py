"""Fitted rates, carried to the rows of a table."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxuplift.data.tables import RowRates, SeparateLabels, Table
from jaxuplift.learner.columns import scaled
from jaxuplift.numerics.groups import group_forms, group_lines, group_sums
from jaxuplift.numerics.linalg import diagonals, mean, normalised, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.rates.fitting import KnownRates, Rates
from jaxuplift.rates.saved import (
    CellRates,
    Curves,
    Mix,
    Units,
    cell_rates_at,
    curves_at,
    unit_terms,
)
from jaxuplift.rates.support import find_holes, is_supported
from jaxuplift.rates.within import OwnNoise, by_segment, own_noise, within_strata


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


def rates_at(
    rates: Rates,
    rows: Table,
    cell: Values | None = None,
    known: RowRates | None = None,
    parameters: Parameters | None = None,
) -> RatesAtRows:
    """`rows` have the treatment side's columns. A `cell` of -1 marks one with no treatment data."""
    parameters = parameters or Parameters()
    covered = xp.ones(len(rows.x), bool) if cell is None else cell >= 0
    model, units, group = rates.model, rates.units, rows.population
    if units is not None and rows.unit is not None:
        group = xp.maximum(rows.unit, 0)
        covered = covered & (rows.unit >= 0) & (units.rows[group] > 0)
    overall, weight = rates.first_stage.shrunk, rows.weight * covered
    mix = parameters.overall(
        "mix", lambda: Mix(normalised(group_sums(weight, rows.population, len(overall))), overall)
    )
    design: Values
    if isinstance(model, CellRates):
        assert cell is not None
        group, design = xp.maximum(cell, 0), xp.ones((len(cell), 1))
        found = cell_rates_at(model, group, mix)
    elif isinstance(model, Curves):
        found, design = curves_at(model, rows.x, rows.population, mix)
    else:
        assert known is not None
        assert isinstance(model, KnownRates)
        found, design = known, model.design(scaled(model.scaler, rows.x).z, known.centre)
    own_bias = rates.errors.own_bias[group]
    if not isinstance(model, CellRates):
        shape = xp.maximum(_bias_shape(rates, found, design), 0)
        typical = parameters.overall("typical bias", lambda: mean(shape, rows.weight))
        root = xp.sqrt(ratio(shape, typical[None]))
        own_bias = own_bias * root[:, :, None] * root[:, None]
    if (support := rates.support) is not None:
        places = rows.x, rows.population
        holes = parameters.overall("holes", lambda: find_holes(support, *places, rows.weight))
        covered = covered & is_supported(support, holes, *places)
    step = group_lines(rates.errors.step, (design, group))
    own = OwnNoise(xp.zeros((len(group), 0)), xp.ones(len(group)))
    noise = diagonals(own_bias) if units is None else units.noise[group]
    if units is not None:
        found, own = _within(
            rates, units, rows._replace(weight=rows.weight * covered), group, found, parameters
        )
    return RatesAtRows(found, covered, design, group, step, own_bias, own.shares, own.left, noise)


def _bias_shape(rates: Rates, found: RowRates, design: Values) -> Values:
    """How a population's one B is spread over its rows, as rows by treatments.

    It is flatter than V, and a score divides by V at each x, so V is only a rough stand-in.
    """
    if rates.errors.bias_form is None:
        return diagonals(found.variance)
    anywhere = xp.zeros(len(design), np.int32)
    return each(lambda form: group_forms(form[None], (design, anywhere)), rates.errors.bias_form).T


def _within(
    rates: Rates,
    units: Units,
    rows: Table,
    group: Values,
    pooled: RowRates,
    parameters: Parameters,
) -> tuple[RowRates, OwnNoise]:
    """The rates within the strata, and what those do to each group's noise."""
    model, strata = rates.model, rows.within(rates.encoding)
    finest, overall = strata.finest(), rates.first_stage.shrunk[units.keys[:, 0]]

    def of_cells(cells: CellRates) -> tuple[RowRates, OwnNoise]:
        bands = by_segment(cells.segment, units.keys[:, 1:], group, rows.weight)
        terms = cells.rate[:, :, None], xp.ones((len(group), 1))
        found = within_strata(pooled, *terms, overall, group, bands, finest)
        return found, own_noise(bands, group, units)

    if isinstance(model, CellRates):
        return parameters.by_place("rates of cells", lambda: of_cells(model))
    if isinstance(model, Curves):  # known rates come centred
        terms = unit_terms(model, units, rows.x)
        pooled = within_strata(pooled, *terms, overall, group, strata, finest, parameters)
    return pooled, parameters.by_place("own noise", lambda: own_noise(strata, group, units))


def rates_at_outcomes(
    rates: Rates, data: SeparateLabels, rows: Table, parameters: Parameters | None = None
) -> RatesAtRows:
    shared = data.encoding.shared_columns()
    x = rows.x if shared == [*range(rows.x.shape[1])] else rows.x[:, np.array(shared, int)]
    # A file lists no levels of a stratum that it does not need, so the data have their own.
    encoding = dataclasses.replace(rates.encoding, strata=data.encoding.strata)
    rates = dataclasses.replace(rates, encoding=encoding)
    return rates_at(rates, rows._replace(x=x), rows.cell, rows.known, parameters)
