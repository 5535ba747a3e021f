"""The rates of a panel: each cell's own, with nothing shrunk.

A report's bands have their own rates too. Rows are too few for that in any one cell, so how the
rates vary with x is learned from all cells together:

    π(x, c) = π_c + a(x) + b(x)·(π_c - mean).
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import inputs, population_columns
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.status import STRONGEST
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.learner.columns import fit_columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Regression, regress
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.linalg import diagonals, mean, normalised, ratio
from jaxuplift.numerics.values import Values, as_columns, each, local
from jaxuplift.rates.errors import cell_covariances
from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.saved import (
    CellRates,
    FirstStage,
    Function,
    PanelRates,
    Profile,
    RateErrors,
    Units,
)

_EFFORT = Effort(kernel_steps=4, max_rules=6, search_rows=CAPACITY)


def learn_panel_rates(seed: Values, data: SeparateLabels) -> Rates:
    rows, marks = inputs(data, "treatments"), local(data.table_of("treatments").tested)
    assert rows.strata is not None
    if data.has_cells:
        keys, rate = np.column_stack([rows.population, rows.strata]), rows.label
        sizes = np.asarray(data.table_of("treatments").weight, float)
        variance = as_columns(np.asarray(data.table_of("treatments").noise, float))
        covariance = cell_covariances(rate, variance, sizes, data.encoding.kind == "arms")
        cells = CellRates(rows.x, rows.population, np.zeros(len(rate), np.int32), rate)
        return _rates(cells, Units(keys, sizes, rate, None, marks), covariance, data.encoding)
    keys, cell = np.asarray(data.units), np.maximum(np.asarray(rows.unit), 0)
    part = ratio(rows.weight, group_sums(rows.weight, cell, len(keys))[cell])
    sizes, rate = (
        1 / np.bincount(cell, part**2),
        group_sums(part[:, None] * rows.label, cell, len(keys)),
    )
    residual = rows.label - rate[cell]
    scatter = group_products(part[:, None] * residual, residual, cell, len(sizes))
    found = fit_profile(seed, data, part, rate[cell])
    return with_cell_moments(data, PanelRates(rate, found and found[0]), scatter, sizes)


def with_cell_moments(
    data: SeparateLabels, model: PanelRates, scatter: Values, sizes: Values
) -> Rates:
    """From treatment rows, given their covariance and their effective number in each cell."""
    table = local(data.table_of("treatments"))
    cell, keys = np.maximum(np.asarray(table.unit), 0), np.asarray(data.units)
    marks = None if table.tested is None else np.bincount(cell, table.weight * table.tested) > 0
    units = Units(keys, sizes, model.rate, None, marks)
    return _rates(model, units, _covariance_of_means(scatter, sizes), data.encoding)


def _rates(
    model: CellRates | PanelRates, units: Units, covariance: Values, encoding: Encoding
) -> Rates:
    rate, units = model.rate, units._replace(noise=diagonals(covariance))
    errors = RateErrors(0 * rate[:, :, None], covariance, covariance, 0 * rate[0] + len(rate))
    summary = _summary(units, rate, len(encoding.populations))
    return Rates(model, errors, None, summary, encoding, units)


def _covariance_of_means(scatter: Values, sizes: Values) -> Values:
    """A cell of one row gets that of the others' rows. If all have one, they are exact rates."""
    freedom = np.maximum(sizes - 1, 0)[:, None, None]
    pooled = ratio(np.sum(sizes[:, None, None] * scatter, axis=0), freedom.sum())
    return np.where(freedom > 1e-6, ratio(scatter, freedom), pooled)


class ProfileRows(NamedTuple):
    """b is a slope on the cell's rate, whose noise would flatten it. So that rate is taken from the
    cell's other rows, and calibrated."""

    label: Values  # t, less its mean
    others: Values  # the rate of the cell's other rows, likewise
    weight: Values

    def reliability(self) -> Values:
        return ratio(mean(self.others * self.label, self.weight), mean(self.others**2, self.weight))


def profile_rows(rows: Table, part: Values, own: Values, centre: Values) -> ProfileRows:
    """`part` is each row's share of its cell, and `own` that cell's rate."""
    others = ratio(own - part[:, None] * rows.label, 1 - part[:, None])
    return ProfileRows(rows.label - centre, others - centre, rows.weight * (part < 1))


def fit_profile(
    seed: Values, data: SeparateLabels, part: Values, own: Values
) -> tuple[Profile, Regression, Regression] | None:
    """The profile, and the regressions of a and of b, with a leading axis for the treatment."""
    rows = inputs(data, "treatments")
    assert rows.unit is not None
    by_cell = rows._replace(population=np.maximum(rows.unit, 0))
    described = population_columns(by_cell, len(np.asarray(data.units)))
    scaler, columns = fit_columns(rows.x, rows.weight, described, MIN_GROUP)
    if not columns.nonlinear.any():
        return None
    fold, centre = folds(seed, data, "treatments", FOLDS), mean(rows.label, rows.weight)
    columns, found = columns.only(columns.nonlinear), profile_rows(rows, part, own, centre)
    expected = found.others * found.reliability()

    def one(treatment: tuple[Values, Values]) -> tuple[Regression, Regression]:
        residual, multiplier = treatment
        level = regress(columns, residual, 1.0, found.weight, fold, _EFFORT)
        slope = regress(columns, residual - level.held_out, multiplier, found.weight, fold, _EFFORT)
        return level.regression, slope.regression

    fits = each(one, ((found.label - expected).T, expected.T))
    silent = scaler._replace(values=scaler.values * columns.nonlinear[None])
    return Profile(silent, centre, *map(as_function, fits)), *fits


def as_function(regressions: Regression) -> Function:
    return Function(regressions.terms, regressions.coefficients.mean(axis=1))


def _summary(units: Units, rate: Values, regions: int) -> FirstStage:
    """Each region's mean over its periods. The strength is that of the cells' differences."""
    region, sizes, noise = units.keys[:, 0], np.asarray(units.rows), np.asarray(units.noise)
    totals = np.bincount(region, sizes, regions)
    part = (sizes / totals[region])[:, None]
    means, variances = (group_sums(v, region, regions) for v in (part * rate, part**2 * noise))
    square = (rate - mean(rate, sizes)) ** 2
    signal = np.maximum(sizes @ (square - noise), 0)
    error = np.sqrt(sizes**2 @ (2 * noise**2 + 4 * noise * np.maximum(square - noise, 0)))
    strength = ratio(signal, np.maximum(error, signal / STRONGEST))
    if units.tested is not None:  # a few tested cells are lost among all the others' noise
        contrast = normalised(sizes * units.tested) - normalised(sizes * ~units.tested)
        gap = np.abs(contrast @ rate) * (0 < np.mean(units.tested) < 1)
        error = np.maximum(np.sqrt(contrast**2 @ noise), gap / STRONGEST)
        strength = np.maximum(strength, ratio(gap, error))
    return FirstStage(totals, means, np.sqrt(variances), means, strength)
