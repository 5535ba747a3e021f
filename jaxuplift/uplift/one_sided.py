"""Columns that only the outcome table has, and in which the populations differ.

The outcome is adjusted for such a column c, and the rates cannot be. If t has a slope γ on c, the
first stage is then off by the part γ·ρ / sd(d), for c's correlation ρ with the lever d and c in
standard deviations. No data show γ, but it is at most t's standard deviation within a population.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import line_basis, without
from jaxuplift.numerics.linalg import mean, normalised, ratio
from jaxuplift.rates.support import FEW_POPULATIONS
from jaxuplift.uplift.rows import ResidualizedRows

# A column predicts the lever if it does so at this correlation, and by so many standard errors.
_PREDICTS, _PREDICTS_CLEARLY = 0.05, 4.0


class OneSided(NamedTuple):
    columns: np.ndarray  # whether each predicts the lever, given the other columns
    bound: float  # on the first stage's relative bias


def one_sided_columns(rows: ResidualizedRows, outcomes: Table, data: SeparateLabels) -> OneSided:
    shared = np.isin(np.arange(outcomes.x.shape[1]), data.encoding.shared_columns())
    own = ~shared & rows.columns.nonlinear[: len(shared)]
    if not own.any() or rows.panel is not None or data.assigned == "rows":
        return OneSided(np.zeros(len(own), bool), 0.0)
    z, weight = rows.columns.z[:, : len(shared)].astype(float), normalised(rows.weight)
    basis, count = line_basis(z[:, ~own], weight), len(data.encoding.populations)
    columns, lever = (without(basis, part, weight) for part in (z[:, own], rows.row_rates.apart()))
    columns, predicts = rows.fixed.strata.residuals(columns), np.zeros(own.sum(), bool)
    for d in lever.T:
        products = (weight * d)[:, None] * columns
        correlation = ratio(products.sum(axis=0), np.sqrt((weight @ d**2) * (weight @ columns**2)))
        # Many populations differ a little by chance, even when their rates are drawn at random.
        pulls = products
        if count > FEW_POPULATIONS:
            pulls = group_sums(products, outcomes.population, count)
        error = np.sqrt(len(pulls)) * pulls.std(axis=0)
        clear = np.abs(pulls.sum(axis=0)) > _PREDICTS_CLEARLY * error
        predicts |= clear & (np.abs(correlation) > _PREDICTS)
    own[own] = predicts

    explained = lever - without(line_basis(columns[:, predicts], weight), lever, weight)
    bounds = ratio(_spread_of_t(rows) * np.sqrt(weight @ explained**2), weight @ lever**2)
    return OneSided(own, float(bounds.max() * predicts.any()))


def _spread_of_t(rows: ResidualizedRows) -> np.ndarray:
    """Within a population. An exact rate does not show it, unless it is a share of the people."""
    summary = rows.rates.first_stage
    size, rate = np.asarray(summary.rows, float), np.asarray(summary.rate, float)
    variance = size[:, None] * np.asarray(summary.std_error, float) ** 2
    is_share = ~variance.any(axis=0) & np.all((rate >= 0) & (rate <= 1), axis=0)
    return np.sqrt(mean(np.where(is_share[None], rate * (1 - rate), variance), size))
