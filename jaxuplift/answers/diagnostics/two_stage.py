"""The textbook estimate: two-sample two-stage least squares, with the strata's fixed effects.

Every column enters linearly, the uplift is constant, and nothing is corrected. It is
`reference.two_stage`, with group means in place of a column for each population and level.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.diagnostics.linear_tables import (
    LinearRegression,
    LinearTable,
    Pulls,
    linear_regression,
    linear_table,
)
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Estimate, ratio_estimate
from jaxuplift.data.source import InMemory
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import diagonals, mean, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rows import Residualized

TARGET = "two-stage least squares"

# From the estimates' weights on the sample's outcomes, their sums in each population, and the
# uplift: what the first stage adds to their variances, and any part of that which goes by cluster.
_FirstStageError = Callable[[Values, Values, Values], tuple[Values | float, Pulls | None]]


class Textbook(NamedTuple):
    """Each has an entry for each treatment."""

    estimates: list[Estimate]  # with robust errors
    f: list[float]  # the first stage's classical F statistic


class TextbookFirstStage(NamedTuple):
    predicted: Values  # t at the sample's outcome rows, up to what the second stage adjusts for
    f: Values  # (treatments,)
    error: _FirstStageError


def f_statistic(explained: Values, contrasts: Values, noise: Values) -> Values:
    return np.where(noise > 0, ratio(explained, max(int(contrasts), 0) * noise), np.inf)


class _OnPopulations(NamedTuple):
    """The regression of t on the populations, the strata and x."""

    full: LinearRegression
    rates: Values  # (populations, treatments), up to a constant
    residual: Values
    explained: Values  # the sum of squares that the populations explain
    contrasts: Values  # among them
    others: Values  # the rank of all the other terms

    def on_treatments(self, by_population: Values) -> Values:
        """The weights on t, per unit of a row's weight, that give these sums of the rates."""
        table = self.full.table
        effects = self.full.effects
        totals = np.concatenate(effects.totals)
        exposure = np.pad(by_population, ((0, len(totals) - len(by_population)), (0, 0)))
        ridge = ROUNDING**2 * totals[:, None]  # the sums need not agree
        of_effects = table.of_places(
            np.sum(effects.at_rows(effects.solve(exposure, ridge=ridge)), axis=0)
        )
        return of_effects - self.full.within @ (
            self.full.solver @ table.gram(self.full.x, of_effects)
        )


def _on_populations(table: LinearTable, t: Values, encoding: Encoding) -> _OnPopulations:
    count = len(encoding.populations)
    strata = table.places.within(encoding)
    full = linear_regression(table, strata.beside(table.places.population, count))
    short = linear_regression(table, strata)
    residual = full.residuals(t)
    gain = table.mean_squares(short.residuals(t)) - table.mean_squares(residual)
    nested = strata.only(encoding.has_role("nested")).rank()
    return _OnPopulations(
        full,
        rates=full.effects_on(t)[:count],
        residual=residual,
        explained=table.places.weight.sum() * gain,
        contrasts=np.count_nonzero(full.effects.totals[0]) - 1 - nested - (short.rank - full.rank),
        others=1 + strata.rank() + short.rank,
    )


def first_stage_of_rows(residualized: Residualized, data: Data) -> TextbookFirstStage:
    source = data.source("treatments")
    table = linear_table(source, np.ones(len(source.sample.x), bool), data.sample.clusters)
    fit = _on_populations(table, table.label(), data.encoding)
    freedom = max(table.size - fit.others - fit.contrasts, 0)
    noise = ratio(table.size * table.mean_squares(fit.residual), freedom)

    def error(_: Values, by_population: Values, uplift: Values) -> tuple[float, Pulls]:
        return 0.0, table.pulls(-fit.on_treatments(by_population), fit.residual @ uplift[:, None])

    predicted = fit.rates[residualized.fixed.population]
    return TextbookFirstStage(predicted, f_statistic(fit.explained, fit.contrasts, noise), error)


def first_stage_of_cells(residualized: Residualized, data: SeparateLabels) -> TextbookFirstStage:
    """Each cell counts by its people, and its rate's variance is known."""
    source = data.source("treatments")
    table = linear_table(source, np.ones(len(source.sample.x), bool), 0, in_counts=False)
    fit = _on_populations(table, table.label(), data.encoding)
    people = table.places.weight[:, None]
    covariance = residualized.rates.errors.covariance
    noise = np.mean(people * diagonals(covariance), axis=0)

    def error(_: Values, by_population: Values, uplift: Values) -> tuple[Values, None]:
        on_rates = people * table.between(fit.on_treatments(by_population))
        return (covariance @ uplift @ uplift) @ on_rates**2, None

    predicted = fit.rates[residualized.fixed.population]
    return TextbookFirstStage(predicted, f_statistic(fit.explained, fit.contrasts, noise), error)


def first_stage_of_file(residualized: Residualized, data: SeparateLabels) -> TextbookFirstStage:
    """A file holds no treatment row, so the first stage is fitted to its unshrunk rates."""
    rows = residualized.rows
    stage = rows.first_stage
    summary = residualized.rates.first_stage
    errors = residualized.rates.errors
    at_outcomes = InMemory(rows.table._replace(label=stage.unshrunk, place=None))
    table = linear_table(at_outcomes, rows.weight > 0, 0)
    fit = _on_populations(table, table.label(), data.encoding)
    noise = mean(summary.rows[:, None] * summary.std_error**2, 1.0 * (summary.rows > 0))
    explained = summary.rows.sum() * fit.explained / table.places.weight.sum()

    def variance(on_outcomes: Values, uplift: Values) -> Values:
        on_rates = on_outcomes[:, None] * uplift
        exposure = group_products(on_rates, stage.design, stage.group, len(errors.step))
        return errors.group_variances(exposure).sum()

    def error(on_outcomes: Values, _: Values, uplift: Values) -> tuple[Values, None]:
        return np.array([variance(weights, uplift) for weights in on_outcomes.T]), None

    f = f_statistic(explained, residualized.fixed.contrasts(), noise)
    return TextbookFirstStage(fit.rates[residualized.fixed.population], f, error)


def textbook(
    first: TextbookFirstStage, second: LinearRegression, populations: int, level: float
) -> Textbook:
    """The regression of the outcome on the predicted treatments, beside the terms of `second`."""
    table = second.table
    weight = table.places.weight
    predicted = table.of_sample(first.predicted)
    size = np.sqrt(table.mean_squares(predicted))
    d = second.residuals(ratio(predicted, size))
    y = second.residuals(table.label())
    matrix = table.gram(d, d)
    if np.linalg.eigvalsh(matrix)[0] <= ROUNDING**2 * weight.sum():
        unknown = ratio_estimate(0, 0, np.zeros((2, 2)), TARGET, level, np.inf)
        return Textbook([unknown] * len(size), [0.0] * len(size))
    on_outcomes = np.linalg.solve(matrix, d.T).T / size  # per unit of a row's weight
    uplift = table.gram(on_outcomes, y)[:, 0]
    pulls = table.pulls(on_outcomes, y - d @ (uplift * size)[:, None])

    by_place = weight[:, None] * table.between(on_outcomes)
    by_population = group_sums(by_place, table.places.population, populations)
    known, theirs = first.error(table.weighted_at_sample(on_outcomes), by_population, uplift)
    if theirs is not None:
        pulls = Pulls(*map(np.add, pulls, theirs))
    variances = known + (np.sum(pulls.by_cluster**2, axis=0) if table.clusters else pulls.squares)
    estimates = [
        ratio_estimate(value, 1, np.diag([variance, 0]), TARGET, level, np.inf)
        for value, variance in zip(uplift, variances, strict=True)
    ]
    return Textbook(estimates, np.asarray(first.f).tolist())
