"""What a treatment side knows of each population's doses: each spline's rate, and its noise."""

from typing import NamedTuple

import numpy as np

from jaxuplift.answers.diagnostics.linear_tables import linear_regression, linear_table
from jaxuplift.answers.doses.splines import KNOTS, Splines, splines_for
from jaxuplift.data.source import Source, place_sums
from jaxuplift.data.tables import Data, Table
from jaxuplift.numerics.linalg import gram, normalised, ratio
from jaxuplift.numerics.values import Values, as_columns
from jaxuplift.stages.rates.saved import FirstStage

_POOLED = 20  # rows' worth of the other populations' scatter, on which a population's own leans


class DoseRates(NamedTuple):
    splines: Splines
    value: np.ndarray  # (populations, coefficients): E[g(t)], up to what the outcomes adjust for
    # A population's rates have the covariance noise·scatter.
    noise: np.ndarray  # (populations,)
    scatter: Values  # (coefficients, coefficients)
    doses: Values  # (populations, treatments): the mean ones
    target: str


def mean_variances(
    source: Source, values: Values, weight: Values, population: Values, count: int
) -> np.ndarray:
    """The variance of each population's mean in the table, from the sample's values."""
    weight = np.asarray(weight, float)
    apart = values - place_sums(population, count, weight, values[:, None]).means()[population, 0]
    total, squares, scatter = (
        np.bincount(population, v, count) for v in (weight, weight**2, (weight * apart) ** 2)
    )
    rows = ratio(total**2, squares)
    freedom = np.maximum(rows - 1, 0)
    sums = ratio(scatter, squares) * rows
    variance = (sums + _POOLED * ratio(sums.sum(), freedom.sum())) / (freedom + _POOLED)
    return ratio(variance, source.weight_sums(weight, population, count).effective_size())


class _OnSplines(NamedTuple):
    splines: Splines
    sizes: np.ndarray  # (populations,): of a row

    def doses(self, rows: Table) -> np.ndarray:
        return as_columns(np.asarray(rows.label, float)) / self.sizes[rows.population, None]

    def apply(self, rows: Table) -> Table:
        values = self.splines.values(self.doses(rows))
        return rows._replace(label=self.sizes[rows.population, None] * values)


def _of_table(
    data: Data, sizes: np.ndarray, *, of_people: bool
) -> tuple[_OnSplines, Source[Table], np.ndarray]:
    """The splines, the table with their values as its label, and each population's effect."""
    source = data.source("treatments")
    rows = source.sample
    doses = (as_columns(np.asarray(rows.label, float)) / sizes[rows.population, None])[
        rows.weight > 0
    ]
    state = _OnSplines(splines_for(doses, data.encoding.treatments, of_people=of_people), sizes)
    source = source.map(state.apply, state.apply(rows))
    table = linear_table(source, np.ones(len(rows.x), bool), 0, in_counts=of_people)
    count = len(sizes)
    effects = table.places.within(data.encoding).beside(table.places.population, count)
    value = linear_regression(table, effects).effects_on(table.label())[:count]
    return state, source, np.asarray(value)


def rates_of_people(stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
    if sizes is not None:
        raise ValueError(
            "Treatment rows give a curve in one person's dose, so they take no per=. If they are "
            "the totals of regions, pass them as a report, with cells(rate=)."
        )
    count = len(stage.rate)
    state, source, value = _of_table(data, np.ones(count), of_people=True)
    rows = source.sample
    weight = np.asarray(rows.weight, float)
    apart = (
        rows.label - place_sums(rows.population, count, weight, rows.label).means()[rows.population]
    )
    scatter = gram(apart, normalised(weight), apart)
    bowed = np.exp(-2 * state.splines.knots).ravel()  # a curve between a line and a step
    noise = mean_variances(source, apart @ bowed, weight, rows.population, count)
    noise = ratio(noise, bowed @ scatter @ bowed)
    return DoseRates(state.splines, value, noise, scatter, stage.rate, "a person's dose")


def rates_of_report(stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
    sizes = np.ones(len(stage.rate)) if sizes is None else sizes
    state, _, value = _of_table(data, sizes, of_people=False)
    return _with_noise(state.splines, value, stage, sizes, "a region's dose")


def rates_of_file(stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
    sizes = np.ones(len(stage.rate)) if sizes is None else sizes
    doses = stage.rate / sizes[:, None]
    splines = splines_for(doses[stage.rows > 0], data.encoding.treatments)
    value = sizes[:, None] * splines.values(doses)
    return _with_noise(splines, value, stage, sizes, "a population's mean dose")


def _with_noise(
    splines: Splines, value: np.ndarray, stage: FirstStage, sizes: np.ndarray, target: str
) -> DoseRates:
    """That of each population's mean dose, by the delta method."""
    doses = stage.rate / sizes[:, None]
    by_treatment = splines.slopes(doses) * np.repeat(stage.std_error, KNOTS, axis=1)
    are_alike = np.kron(np.eye(len(splines.knots)), np.ones((KNOTS, KNOTS)))
    scatter = are_alike * (by_treatment.T @ by_treatment) / len(doses)
    noise = np.sum((stage.std_error / splines.reference) ** 2, axis=1)
    return DoseRates(splines, value, ratio(noise, noise.mean()), scatter, doses, target)
