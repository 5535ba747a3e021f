"""Columns that only the outcome table has, and in which the populations differ.

The outcome is adjusted for such a column c, and the rates cannot be. If t has a slope γ on c, the
first stage is then off by the part γ·ρ / sd(d), for c's correlation ρ with the lever d and c in
standard deviations. No data show γ, but it is at most t's standard deviation within a population.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import FEW_POPULATIONS
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import line_basis, without
from jaxuplift.numerics.linalg import mean, normalised, ratio
from jaxuplift.stages.rates.saved import FirstStage
from jaxuplift.stages.rows import Residualized

# A column predicts the lever if it does so at this correlation, and by so many standard errors.
_PREDICTS = 0.05
_PREDICTS_CLEARLY = 4.0


class OneSided(NamedTuple):
    columns: np.ndarray  # whether each predicts the lever, given the other columns
    bound: float  # on the first stage's relative bias


def one_sided_columns(residualized: Residualized, encoding: Encoding, by_lot: bool) -> OneSided:
    """People who were put into the populations `by_lot` differ in no column."""
    rows = residualized.rows
    width = len(encoding.names) + len(encoding.control_names)
    is_shared = np.isin(np.arange(width), encoding.shared_columns())
    is_one_sided = ~is_shared & rows.columns.nonlinear[:width]
    if by_lot or not is_one_sided.any():
        return OneSided(np.zeros(width, bool), 0.0)
    z = rows.columns.z[:, :width].astype(float)
    weight = normalised(rows.weight)
    others = line_basis(z[:, ~is_one_sided], weight)
    lever = without(others, rows.rates.apart(), weight)
    columns = residualized.fixed.strata.residuals(without(others, z[:, is_one_sided], weight))

    count = len(encoding.populations)
    predicts = np.zeros(is_one_sided.sum(), bool)
    for d in lever.T:
        products = (weight * d)[:, None] * columns
        correlation = ratio(products.sum(axis=0), np.sqrt((weight @ d**2) * (weight @ columns**2)))
        # Many populations differ a little by chance, even when their rates are drawn at random.
        pulls = products
        if count > FEW_POPULATIONS:
            pulls = group_sums(products, rows.table.population, count)
        error = np.sqrt(len(pulls)) * pulls.std(axis=0)
        is_clear = np.abs(pulls.sum(axis=0)) > _PREDICTS_CLEARLY * error
        predicts |= is_clear & (np.abs(correlation) > _PREDICTS)
    is_one_sided[is_one_sided] = predicts

    explained = lever - without(line_basis(columns[:, predicts], weight), lever, weight)
    spread = _spread_of_t(residualized.rates.first_stage)
    bounds = ratio(spread * np.sqrt(weight @ explained**2), weight @ lever**2)
    return OneSided(is_one_sided, float(bounds.max() * predicts.any()))


def _spread_of_t(summary: FirstStage) -> np.ndarray:
    """Within a population. An exact rate does not show it, unless it is a share of the people."""
    size = np.asarray(summary.rows, float)
    rate = np.asarray(summary.rate, float)
    variance = size[:, None] * np.asarray(summary.std_error, float) ** 2
    is_share = ~variance.any(axis=0) & np.all((rate >= 0) & (rate <= 1), axis=0)
    return np.sqrt(mean(np.where(is_share[None], rate * (1 - rate), variance), size))
