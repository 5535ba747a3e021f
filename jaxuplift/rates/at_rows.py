"""Fitted rates, carried to the rows of a table."""

from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_lines, group_sums
from jaxuplift.arrays.linalg import diagonals, normalised, unit_columns
from jaxuplift.arrays.values import Values, local, xp
from jaxuplift.data.inputs import Inputs
from jaxuplift.data.tables import RowRates, SeparateLabels
from jaxuplift.learner.scaling import scaled
from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.saved import CellRates, Curves, Mix, cell_rates_at, curves_at
from jaxuplift.rates.support import is_supported


class RatesAtRows(NamedTuple):
    rates: RowRates
    covered: Values  # whether the treatment side has data there
    design: Values  # with `group`, what the errors of the rates are functions of
    group: Values
    step: Values  # (rows, treatments): from the shrunk rates to the unshrunk ones
    own_bias: Values  # (rows, treatments, treatments): the covariance of their errors


def rates_at(
    rates: Rates, rows: Inputs, cell: Values | None = None, known: RowRates | None = None
) -> RatesAtRows:
    """`rows` have the treatment side's columns. A `cell` of -1 marks one with no treatment data."""
    covered = xp.ones(len(rows.x), bool) if cell is None else cell >= 0
    overall = rates.first_stage.shrunk
    mix = Mix(normalised(group_sums(rows.weight * covered, rows.population, len(overall))), overall)
    model, group = rates.model, rows.population
    design: Values
    if isinstance(model, CellRates):
        assert cell is not None
        group, design = xp.maximum(cell, 0), xp.ones((len(cell), 1))
        found = cell_rates_at(model, group, mix)
    elif isinstance(model, Curves):
        found, design = curves_at(model, rows.x, group, mix)
    else:
        assert known is not None
        found, design = known, model.design(scaled(model.scaler, rows.x).z, known.centre)
    own_bias = rates.errors.own_bias[group]
    if not isinstance(model, CellRates):
        # A population has one B, which is spread over its rows as the lever's variance is.
        root = unit_columns(xp.sqrt(xp.maximum(diagonals(found.variance), 0)), rows.weight)
        own_bias = own_bias * root[:, :, None] * root[:, None]
    if rates.support is not None:
        covered = covered & is_supported(rates.support, rows.x, rows.population, rows.weight)
    step = group_lines(rates.errors.step, (design, group))
    return RatesAtRows(found, covered, design, group, step, own_bias)


def rates_at_outcomes(rates: Rates, data: SeparateLabels, rows: Inputs) -> RatesAtRows:
    annex, shared = local(data.annex("outcomes")), data.encoding.shared_columns()
    x = rows.x if shared == [*range(rows.x.shape[1])] else rows.x[:, np.array(shared, int)]
    return rates_at(rates, rows._replace(x=x), annex.cell, annex.known)
