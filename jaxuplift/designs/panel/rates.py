"""The rates of a panel: each cell's own, with nothing shrunk.

A report's bands have their own rates too. Rows are too few for that in any one cell, so how the
rates vary with x is learned from all cells together:

    π(x, c) = π_c + a(x) + b(x)·(π_c - mean).
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import counted_treatments, inputs, population_columns
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.sampling import FOLDS, folds, folds_by_identity
from jaxuplift.data.source import Source
from jaxuplift.data.status import STRONGEST
from jaxuplift.data.tables import Data, SeparateLabels, Table
from jaxuplift.data.treatments import cell_covariances
from jaxuplift.learner.columns import fit_columns, scaled
from jaxuplift.learner.from_sums import FoldSums, structure_of
from jaxuplift.learner.problem import CAPACITY, Problem
from jaxuplift.learner.regression import Effort, Regression, each_out_of_fold, regress
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import diagonals, mean, normalised, ratio
from jaxuplift.numerics.values import Values, as_columns, each, pick, stack
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import (
    CellRates,
    FirstStage,
    Function,
    PanelRates,
    Profile,
    RateErrors,
    Units,
)

_EFFORT = Effort(kernel_steps=4, max_rules=6, search_rows=CAPACITY)


def panel_rates_of_cells(data: SeparateLabels) -> Rates:
    cells = inputs(data, "treatments")
    assert cells.strata is not None
    keys = np.column_stack([cells.population, cells.strata])
    rate = cells.label
    people = np.asarray(data.table_of("treatments").weight, float)
    variance = as_columns(np.asarray(cells.noise, float))
    covariance = cell_covariances(rate, variance, people, data.encoding.kind == "arms")
    model = CellRates(cells.x, cells.population, np.zeros(len(rate), np.int32), rate)
    return _rates(model, Units(keys, people, rate, None, cells.tested), covariance, data.encoding)


def panel_rates_of_rows(seed: Values, data: Data) -> Rates:
    """Each cell's mean of t and its variance, from one pass, and the profile in x."""
    source = data.source("treatments")
    table = source.sample
    keys = np.asarray(data.sample.units)
    cell = table.unit_or_population()
    weights = source.weight_sums(table.mass, cell, len(keys))
    in_sample = _cell_sums(np.zeros((len(keys), 1)), weights.total, table)[0]
    # Measured from the sample's means, no square cancels.
    shift, squares = source.sum(functools.partial(_cell_sums, in_sample, weights.total))
    rate = in_sample + shift
    scatter = squares - shift[:, :, None] * shift[:, None]
    scatter = scatter * (diagonals(scatter) > 0)[:, None]  # rounding must leave none negative
    profile = _fit_profile(seed, data.sample, source, _Cells(rate, weights.total))
    sizes = weights.effective_size()
    marks = None if table.tested is None else np.bincount(cell, table.weight * table.tested) > 0
    units = Units(keys, sizes, rate, None, marks)
    covariance = _covariance_of_means(scatter, sizes)
    return _rates(PanelRates(rate, profile), units, covariance, data.encoding)


def _cell_sums(origin: Values, totals: Values, table: Table) -> tuple[Values, Values]:
    """These rows' part in each cell's mean of t - origin, and of its outer product."""
    cell = table.unit_or_population()
    apart = as_columns(np.asarray(table.label, float)) - origin[cell]
    weighted = ratio(np.asarray(table.mass, float), totals[cell])[:, None] * apart
    products = weighted[:, :, None] * apart[:, None]
    return group_sums(weighted, cell, len(totals)), group_sums(products, cell, len(totals))


def _rates(
    model: CellRates | PanelRates, units: Units, covariance: Values, encoding: Encoding
) -> Rates:
    rate = model.rate
    units = units._replace(noise=diagonals(covariance))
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


class _Cells(NamedTuple):
    rate: Values
    total: Values  # of the weights

    def profile_rows(self, table: Table, weight: Values, centre: Values) -> ProfileRows:
        cell = table.unit_or_population()
        label = as_columns(np.asarray(table.label, float))
        copies = 1 if table.copies is None else table.copies
        share = ratio(np.asarray(table.mass, float) / copies, self.total[cell])
        others = ratio(self.rate[cell] - share[:, None] * label, 1 - share[:, None])
        return ProfileRows(label - centre, others - centre, weight * (share < 1))


def _fit_profile(
    seed: Values, data: SeparateLabels, source: Source[Table], cells: _Cells
) -> Profile | None:
    """a(x) and b(x). There are none if no column varies within the cells."""
    rows = counted_treatments(source.sample)
    by_cell = rows._replace(population=rows.unit_or_population())
    described = population_columns(by_cell, len(cells.rate))
    scaler, columns = fit_columns(rows.x, rows.weight, described, MIN_GROUP)
    if not columns.nonlinear.any():
        return None
    fold = folds(seed, data, "treatments", FOLDS)
    centre = mean(rows.label, rows.weight)
    columns = columns.only(columns.nonlinear)
    profile_rows = cells.profile_rows(source.sample, rows.weight, centre)
    reliability = profile_rows.reliability()
    expected = profile_rows.others * reliability
    weight = profile_rows.weight

    def regressed(treatment: tuple[Values, Values]) -> tuple[Regression, Regression]:
        residual, multiplier = treatment
        level = regress(columns, residual, 1.0, weight, fold, _EFFORT)
        slope = regress(columns, residual - level.held_out, multiplier, weight, fold, _EFFORT)
        return level.regression, slope.regression

    levels, slopes = each(regressed, ((profile_rows.label - expected).T, expected.T))
    silent = scaler._replace(values=scaler.values * columns.nonlinear[None])
    first = _ProfileFit(seed, silent, cells, centre, reliability, levels, slopes)
    if not source.is_whole:  # nothing later corrects the profile, so it needs all rows
        levels, slopes = first.refitted(source)
    return Profile(silent, centre, _as_function(levels), _as_function(slopes))


class _ProfileFit(NamedTuple):
    """The sample's regressions of a and of b, each with a leading axis for the treatment."""

    seed: Values
    scaler: Scaler
    cells: _Cells
    centre: Values
    reliability: Values
    levels: Regression
    slopes: Regression

    def problems(self, table: Table, counts_per_weight: Values) -> list[tuple[Problem, Values]]:
        """Each treatment's a, and then each one's b, with their fits so far.

        Their multipliers are orthogonal, so each can be refitted alone.
        """
        z = scaled(self.scaler, table.counted().x).z
        rows = self.cells.profile_rows(table, table.weight * counts_per_weight, self.centre)
        fold = folds_by_identity(self.seed, table, "treatments")
        expected = (rows.others * self.reliability).T
        level = each_out_of_fold(self.levels, z, fold).T
        slope = each_out_of_fold(self.slopes, z, fold).T
        residual = rows.label.T - level - (1 + slope) * expected
        multipliers = [*np.ones_like(expected), *expected]
        parts = zip([*residual, *residual], multipliers, [*level, *slope], strict=True)
        return [(Problem(z, label, times, rows.weight, fold), fit) for label, times, fit in parts]

    def refitted(self, source: Source[Table]) -> tuple[Regression, Regression]:
        """The same structures, with coefficients from one pass over all rows."""
        table = source.sample
        weights = pick(source.weight_sums(table.weight, 0 * table.population, 1), 0)
        scale = weights.counts_per_weight()
        treatments = len(self.centre)
        firsts = [pick(fit, j) for fit in (self.levels, self.slopes) for j in range(treatments)]
        # A treatment has no outliers to guard against, so nothing is winsorized.
        structures = [
            structure_of(first, *problem, 1.0)._replace(bound=np.inf)
            for first, problem in zip(firsts, self.problems(table, scale), strict=True)
        ]

        def sums(batch: Table) -> list[FoldSums]:
            pairs = zip(structures, self.problems(batch, scale), strict=True)
            return [structure.sums(*problem, float(weights.rows)) for structure, problem in pairs]

        pairs = zip(structures, source.sum(sums), strict=True)
        fits = [structure.solved(total)[0] for structure, total in pairs]
        return stack(fits[:treatments]), stack(fits[treatments:])


def _as_function(regressions: Regression) -> Function:
    return Function(regressions.terms, regressions.coefficients.mean(axis=1))


def _summary(units: Units, rate: Values, regions: int) -> FirstStage:
    """Each region's mean over its periods. The strength is that of the cells' differences."""
    region = units.keys[:, 0]
    sizes = np.asarray(units.rows)
    noise = np.asarray(units.noise)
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
