"""Row scores whose weighted means estimate E[a(x)·u(x)], and the errors of those means.

With the uplift f and the residual ỹ fitted on other rows, and the step of the rates,

    Γ = f + V⁻¹d·(ỹ - dᵀf) - V⁻¹d·fᵀstep.

The last term stands for the treatment rows' score Γ'. The bias of mean(a·Γ) is only a product of
two errors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxuplift.answers.errors import Error, cluster_products, population_products, rate_covariance
from jaxuplift.answers.estimate import Estimate, ratio_estimate
from jaxuplift.arrays.groups import group_products, group_sums
from jaxuplift.arrays.linalg import effective_size, mean, normalised
from jaxuplift.arrays.matrices import orthonormal
from jaxuplift.arrays.tracing import host_only
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.rates.strength import is_identified
from jaxuplift.uplift.crossfit import CrossFit, ResidualizedRows, fit_nuisances
from jaxuplift.uplift.doubts import FEW, warn_of_doubts
from jaxuplift.uplift.effects import satterthwaite
from jaxuplift.uplift.pilot import gain

_MOST_LEVERAGE = 0.9  # a row with more has next to no residual that could be scaled back up


class Score(NamedTuple):
    """A value for each outcome row, and how it depends on the row's outcome and rates."""

    value: np.ndarray
    on_outcome: np.ndarray
    on_rates: np.ndarray  # (rows, treatments)

    def times(self, factor: Any) -> "Score":
        factor = np.asarray(factor, float)
        return Score(
            factor * self.value, factor * self.on_outcome, factor[..., None] * self.on_rates
        )

    def plus(self, other: "Score | np.ndarray") -> "Score":
        if isinstance(other, Score):
            return Score(*map(np.add, self, other))
        return self._replace(value=self.value + other)


class Mean(NamedTuple):
    value: float
    error: Error
    clusters: int  # that hold its rows


class Measured(NamedTuple):
    estimate: Estimate
    error: Error


class Scores(NamedTuple):
    fitted: CrossFit
    data: SeparateLabels
    mass: np.ndarray
    population: np.ndarray
    leverage: np.ndarray  # of each row, on the levers and the columns of whole populations

    def gamma(self, treatment: int) -> Score:
        rows, pilot = self.fitted.rows, self.fitted.pilot
        dual, counted = rows.lever.dual[:, treatment], rows.weight * rows.identified[:, treatment]
        more = rows.reach.calibrated(rows.rates.errors.dual_calibration)
        # V is only an estimate, so scale it to undo the rates' real differences exactly.
        dual = dual * gain(1.0, mean(dual * (rows.expected + more)[:, treatment], counted))
        residual = pilot.residual - np.sum(more * pilot.uplift, axis=1)
        value = pilot.uplift[:, treatment] + dual * residual
        return Score(value, dual, -dual[:, None] * pilot.uplift)

    def domain(self, treatments: Sequence[int], within: np.ndarray) -> tuple[str, np.ndarray]:
        """The target among these rows, and the rows that it keeps."""
        identified = self.fitted.rows.identified[:, treatments].all(axis=1)
        mass = self.mass * within
        cell = self.data.annex("outcomes").cell
        unlisted = cell is not None and mass @ (np.asarray(cell) < 0) > 0
        # On a few rows, the model may stand in for the data.
        if (mass @ ~identified <= FEW * mass.sum() and not unlisted) or not mass @ identified:
            return "all rows", within
        return "trimmed rows", within * identified

    def strength(self, treatment: int, within: np.ndarray) -> float:
        """How many standard errors the lever stands from zero among these rows."""
        rows = self.fitted.rows
        if np.all(within > 0) or not rows.strength[treatment]:
            return float(rows.strength[treatment])
        if not self.mass @ (within * rows.identified[:, treatment]):
            return 0.0
        own = (rows.lever.dual * rows.lever.information)[:, treatment]
        found = self.strength_along(own, rows.expected, treatment, within)
        return min(found, float(rows.strength[treatment]))

    def strength_along(
        self, critic: np.ndarray, expected: np.ndarray, treatment: int, within: np.ndarray
    ) -> float:
        """The same along any critic. Only the rates' noise counts, not which rows there are."""
        found = self.mean(response(critic, expected, treatment), within)
        variance = rate_covariance([found.error], self.fitted.rows.rates.errors, True)[0, 0]
        if variance <= 0:  # the rates are exact
            return np.inf if found.value else 0.0
        return abs(found.value) / variance**0.5

    def mean(self, score: Score, within: np.ndarray) -> Mean:
        """The mean of a score, with the rows weighted by `within`."""
        fitted, index = self.fitted.rows, np.flatnonzero(within * self.mass)
        part, errors = normalised((within * self.mass)[index]), fitted.rates.errors
        value = float(part @ score.value[index])
        pull = part * (score.value[index] - value)
        weights = part * (score.on_outcome[index] - part @ score.on_outcome[index])
        effect, reach = part[:, None] * score.on_rates[index], fitted.reach
        rates = group_products(effect, reach.design[index], reach.group[index], len(errors.step))
        by_cluster, present = np.zeros(self.data.clusters), 0
        if self.data.clusters:
            cluster = np.asarray(self.data.outcome_table().cluster)[index]
            by_cluster = group_sums(pull, cluster, self.data.clusters)
            present = len(np.unique(cluster))
        by_population = group_sums(
            weights, self.population[index], len(self.data.encoding.populations)
        )
        calibration = effect.T @ reach.apart()[index]
        pull = pull / (1 - self.leverage[index])  # MacKinnon and White's HC3
        return Mean(
            value, Error(pull, weights, by_population, by_cluster, rates, calibration), present
        )

    def covariance(
        self, errors: Sequence[Error], clusters: int, along: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The covariance of some estimates, and the degrees of freedom of a combination of them.

        `rows` is their covariance if rows were independent and the rates were known.
        """
        fitted, nested = self.fitted, self.data.nested
        rates, influence = fitted.rows.rates.errors, fitted.rows.influence
        exposure = population_products(errors)
        total = rows + fitted.effects.spread * exposure + rate_covariance(errors, rates, True)
        variance = along @ total @ along
        freedom = float(satterthwaite(fitted.effects, along @ exposure @ along, variance))
        if not self.data.clusters:
            return total, freedom
        # Clusters that are populations also pay for the slopes that were fitted through them.
        slopes = np.count_nonzero(fitted.effects.variance) - 1 - float(fitted.effects.freedom)
        left = clusters - 1 - nested * slopes
        clustered = cluster_products(errors, influence) * clusters / max(left, 1)
        if not nested:  # or else each cluster's residual holds the error of its rates already
            clustered += rate_covariance(errors, rates, influence is None)
        # Clusters see the populations' effects too, so the two variances are rivals and not terms.
        has_effects = nested or fitted.effects.spread > 0
        if has_effects and variance > along @ clustered @ along:
            return total, min(freedom, left)
        return clustered, left

    def ratio(self, top: Mean, bottom: Mean | None, target: str, level: float) -> Measured:
        """The ratio of two means over the same rows. With no `bottom`, the first mean itself."""
        bottom = bottom or Mean(1.0, jax.tree.map(np.zeros_like, top.error), top.clusters)
        errors, divisor = (top.error, bottom.error), bottom.value or np.inf
        along = np.array([1, -top.value / divisor])
        pulls = np.stack([error.rows for error in errors])
        covariance, freedom = self.covariance(errors, top.clusters, along, pulls @ pulls.T)
        freedom = min(freedom, _row_freedom(top.error.weights + along[1] * bottom.error.weights))
        freedom = freedom if len(top.error.rows) > 1 else 0
        estimate = ratio_estimate(top.value, bottom.value, covariance, target, level, freedom)
        return Measured(estimate, jax.tree.map(lambda a, b: (a + along[1] * b) / divisor, *errors))

    def average(
        self, score: Score, within: np.ndarray, target: str, level: float, strength: float
    ) -> Measured:
        estimate, error = self.ratio(self.mean(score, within), None, target, level)
        return Measured(estimate if is_identified(strength) else estimate.unbounded(), error)


def response(critic: np.ndarray, expected: np.ndarray, treatment: int) -> Score:
    """The score whose mean is how far the treatment moves with the critic."""
    on_rates = np.outer(critic, np.arange(expected.shape[1]) == treatment)
    return Score(critic * expected[:, treatment], 0 * critic, on_rates)


def _row_freedom(weights: np.ndarray) -> float:
    """Satterthwaite's degrees of freedom for a sum of outcomes, which a few rows may decide."""
    if not weights.any():
        return np.inf
    return max(float(effective_size(weights**2)) - 1, 1)


def _leverage(rows: ResidualizedRows) -> np.ndarray:
    on_lever = np.sum(orthonormal(rows.lever.value, rows.weight) ** 2, axis=1)
    on_effects = rows.fixed.leverages()[rows.fixed.population]
    return np.minimum(normalised(rows.weight) * (on_lever + on_effects), _MOST_LEVERAGE)


def row_scores(name: str, key: Array, data: SeparateLabels, *, quiet: bool = False) -> Scores:
    """Cross-fit the data for the answer `name`, and warn of whatever gives reason to doubt it."""
    check_data(data)
    host_only(name, key, data)
    fitted, table = jax.device_get(fit_nuisances(key, data)), data.outcome_table()
    if not quiet:
        warn_of_doubts(fitted.rows, data)
    mass = np.asarray(jax.device_get(table).mass, float)
    return Scores(fitted, data, mass, np.asarray(table.population), _leverage(fitted.rows))
