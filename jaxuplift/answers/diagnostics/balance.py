"""How far each feature differs between the samples, and how far it follows the lever."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.scores.means import Scores
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Results, ratio_estimate
from jaxuplift.data.inputs import inputs, placed, population_columns
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import mean, normalised, ratio
from jaxuplift.numerics.values import Values

FEW_ROWS = 100  # a smaller sample's mean is too rough to show anything


def imbalance(data: SeparateLabels) -> dict[str, float]:
    """For each shared feature, the widest difference between samples, in standard deviations."""
    outcomes = placed(inputs(data, "outcomes"))
    names = data.encoding.names
    count = len(data.encoding.populations)
    shared = np.array([i for i in data.encoding.shared_columns() if i < len(names)], int)
    origin = outcomes.x[:1, shared].astype(float)
    samples = [_sample_moments(outcomes, outcomes.x[:, shared] - origin, data.encoding)]
    if "treatments" in data.people():
        rows = inputs(data, "treatments")
        samples.append(_sample_moments(rows, rows.x[:, : len(shared)] - origin, data.encoding))
    means, variances = map(np.concatenate, zip(*samples, strict=True))
    if not len(means):
        return {}
    # The second term keeps the ratio finite for a column that is constant within each sample.
    spread = np.sqrt(np.maximum(variances.mean(axis=0), 0) + 1e-6 * means.var(axis=0))
    # Columns of whole populations differ by their nature.
    described = population_columns(outcomes, count) & (count > 2)
    widest = zip(shared, ratio(np.ptp(means, axis=0), spread).tolist(), strict=True)
    return {names[i]: difference for i, difference in widest if not described[i]}


def _sample_moments(rows: Table, x: Values, encoding: Encoding) -> tuple[Values, Values]:
    """The means and variances of x in each population that is large enough, within any strata."""
    weight = rows.weight[:, None]
    count = len(encoding.populations)
    strata = rows.within(encoding)
    between: Values | float = 0.0  # the variance of a column that describes whole strata
    if strata.codes:
        within = strata.residuals(x)
        centre = mean(x, rows.weight)
        varies = mean(within**2, rows.weight) > ROUNDING**2 * mean(x**2, rows.weight)
        between = (~varies * mean((x - centre) ** 2, rows.weight))[None]
        x = centre + varies * within
    size, first, second = (
        group_sums(part, rows.population, count) for part in (weight, weight * x, weight * x**2)
    )
    large = (size[:, 0] >= FEW_ROWS) | (count == 2)
    means = ratio(first, size)[large]
    return means, ratio(second, size)[large] - means**2 + between


class BalanceTerms(NamedTuple):
    lever: Values  # (rows, treatments), before it is centred on x
    within: Callable[[Values], Values]  # takes the design's fixed effects out
    by_population: bool  # whether the populations are the independent units


def against_the_lever(scores: Scores, level: float) -> list[Results]:
    """For each treatment, each feature's and control's correlation with the lever.

    The lever is taken before it is centred on x, and both are net of any strata's or a panel's
    effects. The standard errors are those of a test that the correlation is 0.
    """
    data = scores.data
    outcomes = scores.fitted.rows.table.counted()
    weight = normalised(np.asarray(scores.fitted.rows.weight))
    lever, within, by_population = data.design.balance_terms(scores)

    def standardised(values: Values) -> Values:
        centred = values - mean(values.astype(float), weight)
        left = within(centred)
        variance = mean(left**2, weight)
        return ratio(left, np.sqrt(variance * (variance > ROUNDING**2 * mean(centred**2, weight))))

    unit = outcomes.population if by_population else None if data.nested else outcomes.cluster
    units = int(np.count_nonzero(weight if unit is None else np.bincount(unit, weight)))
    x = standardised(outcomes.x)
    names = data.encoding.names + data.encoding.control_names

    def correlations(lever: Values) -> Results:
        pulls = (weight * lever)[:, None] * x
        pulls = pulls if unit is None else group_sums(pulls, unit, int(unit.max()) + 1)
        value = pulls.sum(axis=0)
        variance = (
            np.maximum(np.sum(pulls**2, axis=0) - value**2 / units, 0) * units / max(units - 1, 1)
        )
        estimates = (
            ratio_estimate(top, 1.0, np.diag([square, 0]), "all rows", level, units - 1)
            for top, square in zip(value, variance, strict=True)
        )
        return Results(zip(names, estimates, strict=True), "feature")

    return [correlations(column) for column in standardised(lever).T]
