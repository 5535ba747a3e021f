"""Row scores whose weighted means estimate E[a(x)·u(x)], and the errors of those means.

With the uplift f and the residual ỹ fitted on other rows, and the first stage R,

    Γ = f + V⁻¹(d·ỹ - R·f).

The bias of mean(a·Γ) is only a product of two errors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.answers.errors import (
    Error,
    cluster_products,
    count_clusters,
    products,
    rate_covariance,
)
from jaxuplift.answers.estimate import Estimate, ratio_estimate
from jaxuplift.arrays.groups import group_products, group_sums
from jaxuplift.arrays.linalg import effective_size, mean, normalised
from jaxuplift.arrays.parameters import Parameters
from jaxuplift.arrays.values import Values, pick
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.lever.strength import strength
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.doubts import FEW
from jaxuplift.uplift.effects import satterthwaite
from jaxuplift.uplift.pilot import gain


class Score(NamedTuple):
    """A value for each outcome row, and how it depends on the row's outcome and rates."""

    value: Values
    on_outcome: Values
    on_rates: Values  # (rows, treatments)
    own_bias: Values  # the part of the value that corrects for it

    def times(self, factor: Any) -> "Score":
        factor = np.asarray(factor, float)
        value, on_outcome, on_rates, own_bias = self
        return Score(
            factor * value, factor * on_outcome, factor[..., None] * on_rates, factor * own_bias
        )

    def plus(self, other: "Score | Values") -> "Score":
        if isinstance(other, Score):
            return Score(*map(np.add, self, other))
        return self._replace(value=self.value + other)


class Mean(NamedTuple):
    value: float
    error: Error
    clusters: int  # that hold its rows


class Measured(NamedTuple):
    estimate: Estimate
    error: Any  # an Error, or a panel's kind of one


class Scores(NamedTuple):
    fitted: CrossFit
    data: SeparateLabels
    mass: np.ndarray
    population: np.ndarray
    leverage: np.ndarray  # of each row, on the levers and the columns of whole populations
    strata_within_clusters: int  # nested levels whose effects cost the clusters nothing

    def gamma(self, treatment: int) -> Score:
        rows, uplift = self.fitted.rows, self.fitted.pilot.uplift
        stage = rows.divided(Parameters())
        # V is only an estimate, so the weights are normalised to make V⁻¹R average 1.
        counted = rows.weight * rows.identified[:, treatment]
        scale = gain(1.0, mean(response(stage, treatment, treatment).value, counted))
        return moment(stage, treatment, rows.label, uplift).times(scale).plus(uplift[:, treatment])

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
        found = self.strength_of(rows.first_stage, within)[treatment]
        return float(min(found, rows.strength[treatment]))

    def strength_of(self, stage: FirstStageRows, within: np.ndarray) -> Values:
        index = np.flatnonzero(within * self.mass)
        return strength(pick(stage, index), (within * self.mass)[index], self.fitted.rows.rates)

    def mean(self, score: Score, within: np.ndarray) -> Mean:
        """The mean of a score, with the rows weighted by `within`."""
        fitted, index = self.fitted.rows, np.flatnonzero(within * self.mass)
        part, errors = normalised((within * self.mass)[index]), fitted.rates.errors
        value = float(part @ score.value[index])
        pull = part * (score.value[index] - value)
        weights = part * (score.on_outcome[index] - part @ score.on_outcome[index])
        effect, stage = part[:, None] * score.on_rates[index], fitted.first_stage
        rates = group_products(effect, stage.design[index], stage.group[index], len(errors.step))
        by_cluster, present = np.zeros(self.data.clusters), 0
        if self.data.clusters:
            cluster = np.asarray(self.data.outcome_table().cluster)[index]
            by_cluster = group_sums(pull, cluster, self.data.clusters)
            present = len(np.unique(cluster))
        by_population, own_bias = (
            group_sums(values, self.population[index], len(self.data.encoding.populations))
            for values in (weights, part * score.own_bias[index])
        )
        pull = pull / (1 - self.leverage[index])  # MacKinnon and White's HC3
        return Mean(
            value, Error(pull, weights, by_population, by_cluster, rates, own_bias), present
        )

    def covariance(
        self, errors: Sequence[Error], clusters: int, along: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The covariance of some estimates, and the degrees of freedom of a combination of them.

        `rows` is their covariance if rows were independent and the rates were known.
        """
        fitted, nested = self.fitted, self.data.nested
        rates, influence = fitted.rows.rates.errors, fitted.rows.influence
        exposure, second_order = (products(errors, part) for part in ("populations", "own_bias"))
        total = (
            rows + fitted.effects.spread * exposure + rate_covariance(errors, rates) + second_order
        )
        variance = along @ total @ along
        freedom = float(satterthwaite(fitted.effects, along @ exposure @ along, variance))
        if not self.data.clusters:
            return total, freedom
        # Clusters that are populations also pay for the slopes that were fitted through them.
        slopes = np.count_nonzero(fitted.effects.variance) - 1 - float(fitted.effects.freedom)
        left = clusters - 1 - nested * (slopes - self.strata_within_clusters)
        clustered = cluster_products(errors, influence) * clusters / max(left, 1)
        if not nested:  # or else each cluster's residual holds the error of its rates already
            clustered += second_order + (influence is None) * rate_covariance(errors, rates)
        # Clusters see the populations' effects too, so the two variances are rivals and not terms.
        has_effects = nested or fitted.effects.spread > 0
        if has_effects and variance > along @ clustered @ along:
            return total, min(freedom, left)
        return clustered, left

    def covariance_of_groups(
        self, errors: Sequence[Error], along: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """`covariance`, for estimates that share no row."""
        rows = np.diag([error.rows @ error.rows for error in errors])
        return self.covariance(errors, count_clusters(errors), along, rows)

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


def moment(stage: FirstStageRows, instrument: int, label: Values, uplift: Values) -> Score:
    """One instrument's d·ỹ - R·f."""
    d, own_bias = stage.lever[:, instrument], np.sum(stage.own_bias[:, instrument] * uplift, axis=1)
    value = d * (label - np.sum(stage.unshrunk * uplift, axis=1)) + own_bias
    return Score(value, d, -d[:, None] * uplift, own_bias)


def response(stage: FirstStageRows, instrument: int, treatment: int) -> Score:
    """One entry of R."""
    unit = np.eye(stage.unshrunk.shape[1])[[treatment]]
    found = moment(stage, instrument, np.zeros(1), -unit)
    return found._replace(on_outcome=0 * found.on_outcome)


def _row_freedom(weights: np.ndarray) -> float:
    """Satterthwaite's degrees of freedom for a sum of outcomes, which a few rows may decide."""
    if not weights.any():
        return np.inf
    return max(float(effective_size(weights**2)) - 1, 1)
