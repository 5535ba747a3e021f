"""The textbook estimate: two-sample two-stage least squares, with the strata's fixed effects.

Every column enters linearly, the uplift is constant, and nothing is corrected. It is
`reference.two_stage`, with group means in place of a column for each population and level.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.linear_tables import Pulls, linear_table
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Estimate, ratio_estimate
from jaxuplift.data.large import Data, sample_of
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.least_squares import ROUNDING, principal_axes
from jaxuplift.numerics.linalg import diagonals, gram, mean, normalised, or_one, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.rates.saved import CellRates, PanelRates
from jaxuplift.uplift.rows import ResidualizedRows

TARGET = "two-stage least squares"


class _Regression(NamedTuple):
    """Least squares on fixed effects and columns, by Frisch, Waugh and Lovell."""

    effects: Factors
    x: Values  # standardised
    within: Values  # what the effects leave of x
    solver: Values  # the pseudo-inverse of that's Gram matrix
    rank: int

    def slopes(self, values: Values) -> Values:
        return self.solver @ gram(self.within, self.effects.weight, values)

    def residuals(self, values: Values) -> Values:
        return self.effects.residuals(values) - self.within @ self.slopes(values)


def _regression(effects: Factors, x: Values) -> _Regression:
    weight = effects.weight
    effects = effects if effects.codes else effects.beside(np.zeros(len(weight), int), 1)
    x = np.asarray(x, float) - mean(np.asarray(x, float), weight)
    x = x / or_one(np.sqrt(mean(x**2, weight)))
    within = effects.residuals(x)
    axes = principal_axes(gram(within, normalised(weight), within))
    return _Regression(effects, x, within, axes.inverse() / weight.sum(), int(axes.rank()))


class _FirstStage(NamedTuple):
    predicted: Values  # t at the outcome rows, up to what the second stage adjusts for
    f: Values  # (treatments,)
    # From the estimates' weights on the outcomes, and the uplift: what it adds to their variances,
    # and any part of that which goes by cluster.
    error: Callable[[Values, Values], tuple[Values | float, Pulls | None]]


def _from_table(rows: ResidualizedRows, given: Data) -> _FirstStage:
    data, source = sample_of(given), linear_table(given, "treatments")
    table, count = source.rows, len(data.encoding.populations)
    if data.has_cells:
        table = table._replace(weight=np.asarray(data.both()[1].weight, float))
    strata, t, weight = table.within(data.encoding), table.label, table.weight
    full = _regression(strata.beside(table.population, count), table.x)
    short = _regression(strata, table.x)
    net = t - full.x @ full.slopes(t)
    sums = full.effects.sums(weight[:, None] * (net - mean(net, weight)))
    rates, residual = full.effects.solve(sums, weight @ net**2)[:count], full.residuals(t)

    nested = strata.only(data.encoding.has_role("nested")).rank()
    contrasts = np.count_nonzero(full.effects.totals[0]) - 1 - nested - (short.rank - full.rank)
    if data.has_cells:
        noise = np.mean(weight[:, None] * diagonals(rows.rates.errors.covariance), axis=0)
    else:
        left = source.size - 1 - strata.rank() - short.rank - contrasts
        noise = ratio(source.size * mean(residual**2, weight), max(left, 0))
    explained = weight @ (short.residuals(t) ** 2 - residual**2)

    def error(on_outcomes: Values, uplift: Values) -> tuple[Values | float, Pulls | None]:
        exposure = np.zeros((len(sums), len(uplift)))
        exposure[:count] = group_sums(on_outcomes, rows.fixed.population, count)
        ridge = (
            ROUNDING**2 * np.concatenate(full.effects.totals)[:, None]
        )  # the sums need not agree
        on_t = np.sum(full.effects.at_rows(full.effects.solve(exposure, ridge=ridge)), axis=0)
        on_t = weight[:, None] * (on_t - full.within @ (full.solver @ gram(full.x, weight, on_t)))
        if data.has_cells:
            return (rows.rates.errors.covariance @ uplift @ uplift) @ on_t**2, None
        return 0.0, source.pulls(-on_t, (residual @ uplift)[:, None] + 0 * on_t)

    return _FirstStage(rates[rows.fixed.population], _f(explained, contrasts, noise), error)


def _from_rates(rows: ResidualizedRows, table: Table, encoding: Encoding) -> _FirstStage:
    """A file holds no treatment row, so the first stage is fitted to its unshrunk rates."""
    stage, summary, errors = rows.first_stage, rows.rates.first_stage, rows.rates.errors
    table = table._replace(weight=rows.weight)
    strata, rates = table.within(encoding), np.asarray(stage.unshrunk, float)
    full = _regression(strata.beside(table.population, len(summary.rows)), table.x)
    predicted = _regression(strata, table.x).residuals(rates - full.residuals(rates))
    noise = mean(summary.rows[:, None] * summary.std_error**2, 1.0 * (summary.rows > 0))
    explained = summary.rows.sum() * mean(predicted**2, rows.weight)

    def variance(on_outcomes: Values, uplift: Values) -> Values:
        on_rates = on_outcomes[:, None] * uplift
        exposure = group_products(on_rates, stage.design, stage.group, len(errors.step))
        return errors.group_variances(exposure).sum()

    def error(on_outcomes: Values, uplift: Values) -> tuple[Values, None]:
        return np.array([variance(weights, uplift) for weights in on_outcomes.T]), None

    return _FirstStage(predicted, _f(explained, rows.fixed.contrasts(), noise), error)


def _from_panel(rows: ResidualizedRows, second: _Regression) -> _FirstStage:
    """Each cell has its own rate. The errors are clustered by region, which covers its noise."""
    assert rows.panel is not None
    rates, cells = rows.panel.rates, np.count_nonzero(rows.panel.grid.size)
    assert isinstance(rates.fitted.model, CellRates | PanelRates)
    rate = np.asarray(rates.fitted.model.rate, float)[rates.group]
    noise = mean(diagonals(rates.own_bias), rows.weight)
    explained = cells * mean(second.residuals(rate) ** 2, rows.weight)
    f = _f(explained, cells - 1 - second.effects.rank(), noise)
    return _FirstStage(rate, f, lambda *_: (0.0, None))


def _f(explained: Values, contrasts: Values, noise: Values) -> Values:
    return np.where(noise > 0, ratio(explained, max(int(contrasts), 0) * noise), np.inf)


def two_stage(
    rows: ResidualizedRows, given: Data, level: float
) -> tuple[list[Estimate], list[float]]:
    """For each treatment, the estimate with its robust error, and the first stage's classical F."""
    data = sample_of(given)
    has_rate = rows.rates.first_stage.rows[rows.fixed.population] > 0
    if (cell := data.table_of("outcomes").cell) is not None:
        has_rate = has_rate & (np.asarray(cell) >= 0)
    source = linear_table(given, "outcomes", has_rate if rows.panel is None else rows.weight > 0)
    outcomes, weight = source.rows, source.rows.weight
    effects = outcomes.within(data.encoding)
    if rows.panel is not None:
        regions = effects.beside(outcomes.population, len(data.encoding.populations))
        second = _regression(regions, outcomes.x)
        first = _from_panel(rows, second)
    elif data.treatments is None:
        second, first = _regression(effects, outcomes.x), _from_rates(rows, outcomes, data.encoding)
    else:
        second, first = _regression(effects, outcomes.x), _from_table(rows, given)
    size = np.sqrt(mean(np.asarray(first.predicted, float) ** 2, weight))
    d, y = second.residuals(ratio(first.predicted, size)), second.residuals(outcomes.label[:, None])
    matrix = gram(d, weight, d)
    if np.linalg.eigvalsh(matrix)[0] <= ROUNDING**2 * weight.sum():
        unknown = ratio_estimate(0, 0, np.zeros((2, 2)), TARGET, level, np.inf)
        return [unknown] * len(size), [0.0] * len(size)
    on_outcomes = np.linalg.solve(matrix, d.T * weight) / size[:, None]
    uplift = on_outcomes @ y[:, 0]
    residual = y[:, 0] - d @ (uplift * size)

    ours = source.pulls(on_outcomes.T, residual[:, None] + 0 * d)
    known, theirs = first.error(on_outcomes.T, uplift)
    pulls = ours if theirs is None else Pulls(*map(np.add, ours, theirs))
    variances = known + (np.sum(pulls.by_cluster**2, axis=0) if source.clusters else pulls.squares)
    estimates = [
        ratio_estimate(value, 1, np.diag([variance, 0]), TARGET, level, np.inf)
        for value, variance in zip(uplift, variances, strict=True)
    ]
    return estimates, np.asarray(first.f).tolist()
