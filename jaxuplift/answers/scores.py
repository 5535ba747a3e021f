"""Row scores whose weighted means estimate E[a(x)·u(x)], and the errors of those means.

With the uplift f and the residual ỹ fitted on other rows, and the first stage R,

    Γ = f + V⁻¹(d·ỹ - R·f).

The bias of mean(a·Γ) is only a product of two errors. Each mean and its error need only sums over
the rows, so a table that is not in memory adds them up batch by batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxuplift.answers.errors import (
    Error,
    cluster_products,
    count_clusters,
    products,
    rate_covariance,
    sparse_row,
)
from jaxuplift.answers.terms import Measured, Score, Term, moment, response
from jaxuplift.data.estimate import critical_value, ratio_estimate
from jaxuplift.data.inputs import inputs
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.lever.strength import strength
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.linalg import mean, normalised, or_one, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Tree, Values, pick, put
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.doubts import FEW
from jaxuplift.uplift.effects import has_one_to_spare, satterthwaite
from jaxuplift.uplift.events import size_of_a_rare_event, unseen_variance
from jaxuplift.uplift.pilot import LARGEST_GAIN, gain

# A score that is scaled too little leans on the pilot, and hides its own noise. So with a real
# lever, this only keeps a mean of 0 or less from reversing it.
_LARGEST_SCALE = 100.0


class _Sums(NamedTuple):
    """Those of a term, weighted by p = within·mass. Its values v are the scores' and then 1."""

    rows: np.ndarray  # how many count
    squares: np.ndarray  # Σ p²·vvᵀ / (1 - h)², as in MacKinnon and White's HC3
    clusters: np.ndarray  # (clusters, values): Σ p·v, with one cluster if the data have none
    populations: np.ndarray  # (populations, values): the same of the weights on the outcome
    own_bias: np.ndarray  # (populations, scores)
    rates: np.ndarray  # (scores, groups, treatments, features)


@dataclasses.dataclass(frozen=True)
class Scores:
    fitted: CrossFit
    data: SeparateLabels
    mass: np.ndarray
    leverage: np.ndarray  # of each row, on the levers and the columns of whole populations
    parameters: Parameters  # whatever an answer estimates from these rows
    strata_within_clusters: int = 0  # nested levels whose effects cost the clusters nothing
    one_sided: float = 0.0  # the bound on the first stage's relative bias from such columns
    # If these rows are a sample: the sum of a function of the Scores of each batch of the table.
    over_table: Callable[[Callable[["Scores"], Any], Parameters], Any] | None = None

    @property
    def population(self) -> np.ndarray:
        return np.asarray(self.data.outcome_table().population)

    def gamma(self, treatment: int) -> Score:
        rows, uplift = self.fitted.rows, self.fitted.pilot.uplift
        stage, counted = rows.divided(self.parameters), rows.weight * rows.identified[:, treatment]
        # V is only an estimate, so the weights are normalised to make V⁻¹R average 1.
        largest = _LARGEST_SCALE if is_identified(rows.strength[treatment]) else LARGEST_GAIN
        scale = self.parameters.overall(
            f"scale of score {treatment}",
            lambda: gain(1.0, mean(response(stage, treatment, treatment).value, counted), largest),
        )
        return moment(stage, treatment, rows.label, uplift).times(scale).plus(uplift[:, treatment])

    def target(self, treatments: Sequence[int], within: Any = 1.0) -> str:
        """That of a mean over these rows, by how many of them are identified."""
        if self.fitted.rows.has_small_strata():  # they share one V, whatever is asked for
            return "squared-gap-weighted"
        identified = self.fitted.rows.identified[:, treatments].all(axis=1)
        mass = self.mass * within
        cell = self.data.table_of("outcomes").cell
        unlisted = cell is not None and mass @ (np.asarray(cell) < 0) > 0
        unlisted = unlisted or self.data.dropped > 0
        # On a few rows, the model may stand in for the data.
        if (mass @ ~identified <= FEW * mass.sum() and not unlisted) or not mass @ identified:
            return "all rows"
        return "trimmed rows"

    def domain(self, treatments: Sequence[int]) -> tuple[str, np.ndarray]:
        """The target among all rows, and the rows that it keeps."""
        target = self.parameters.overall(f"target {treatments}", lambda: self.target(treatments))
        identified = self.fitted.rows.identified[:, treatments].all(axis=1)
        return target, 1.0 * np.asarray(identified | (target == "all rows"))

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

    def total(self, sums_of: Callable[["Scores"], Tree]) -> Tree:
        """Sums over the whole table. The function meets these rows first, and may estimate."""
        own = sums_of(self)
        return own if self.over_table is None else self.over_table(sums_of, self.parameters)

    def measured(
        self, terms: Callable[["Scores"], Iterable[Term]], level: float
    ) -> Iterator[Measured]:
        """The estimate of each term, from at most one pass over the table."""
        if self.over_table is None:
            shared = self.shared_sums()
            return (self._described(term, self.sums(term), shared, level) for term in terms(self))

        def sparse_sums(scores: Scores) -> tuple[Any, list[Any]]:
            found = [jax.tree.map(sparse_row, scores.sums(term)) for term in terms(scores)]
            return scores.shared_sums(), found

        def dense(sums: Any, like: Any) -> Any:
            return jax.tree.map(lambda own, like: own.toarray().reshape(like.shape), sums, like)

        shared, found = self.total(sparse_sums)
        return (
            self._described(term, dense(sums, self.sums(term)), shared, level)
            for term, sums in zip(terms(self), found, strict=True)
        )

    def _described(self, term: Term, sums: Any, shared: Any, level: float) -> Measured:
        """`measure`, with the share of the rows that a trimmed target keeps."""
        found = self.measure(term, sums, shared, level)
        if term.target != "trimmed rows":
            return found
        mass = np.asarray(self.data.outcome_table().mass, float)
        asked = mass.sum() if term.among is None else mass @ term.among
        share = ratio(self.mass @ term.within, asked) * (1 - self.data.dropped)
        return found._replace(estimate=found.estimate.over(min(share, 1)))

    def cell_sums(self, values: np.ndarray) -> np.ndarray:
        """By region and period, of which a table that is no panel has one."""
        return values.sum(axis=0)[None, None]

    def shared_sums(self) -> Any:
        """Those that every term needs."""
        return None

    def _weighted_values(self, term: Term, index: np.ndarray, name: str = "value") -> np.ndarray:
        """p·v at these rows, as in `_Sums`."""
        columns = [getattr(score, name)[index] for score in (term.score, term.divisor) if score]
        weight = (term.within * self.mass)[index, None]
        return weight * np.column_stack([*columns, np.ones(len(index))])

    def sums(self, term: Term) -> Any:
        index, stage = np.flatnonzero(term.within * self.mass), self.fitted.rows.first_stage
        weight, population = (term.within * self.mass)[index, None], self.population[index]
        scores = pick([score for score in (term.score, term.divisor) if score], index)
        values, on_outcome, own_bias = (
            self._weighted_values(term, index, name) for name in ("value", "on_outcome", "own_bias")
        )
        pulls = values / (1 - self.leverage[index, None])
        cluster = self.data.outcome_table().cluster
        cluster = 0 * population if cluster is None else np.asarray(cluster)[index]
        places = stage.design[index], stage.group[index], len(self.fitted.rows.rates.errors.step)
        count = len(self.data.encoding.populations)
        return _Sums(
            np.array([len(index)]),
            pulls.T @ pulls,
            group_sums(values, cluster, max(self.data.clusters, 1)),
            group_sums(on_outcome, population, count),
            group_sums(own_bias[:, :-1], population, count),
            np.stack([group_products(weight * score.on_rates, *places) for score in scores]),
        )

    def measure(self, term: Term, sums: Any, shared: Any, level: float) -> Measured:
        mass, is_ratio = or_one(sums.clusters[:, -1].sum()), term.divisor is not None
        values = sums.clusters[:, :-1].sum(axis=0) / mass
        top, bottom = values[0], values[1] if is_ratio else 1.0
        along, centring = np.array([1, -ratio(top, bottom)]), np.c_[np.eye(len(values)), -values]
        # A divisor is in doubt only through the rates. Or else a few large regions, whose levers
        # are known exactly, would leave the ratio unbounded.
        pull = along[: len(values)] @ centring / mass
        variance = max(pull @ sums.squares @ pull, 0)

        index = np.flatnonzero(term.within * self.mass)
        part, on_outcome = normalised((term.within * self.mass)[index]), term.score.on_outcome
        weights = part * (on_outcome[index] - part @ on_outcome[index])
        copies = self.data.table_of("outcomes").copies
        copies = np.ones(len(index)) if copies is None else np.asarray(copies)[index]
        own = self._weighted_values(term, index) @ pull / (1 - self.leverage[index]) / copies**0.5
        rows = put(own * np.sqrt(ratio(variance, own @ own)), index, len(self.mass))

        def error(i: int) -> Error:
            on_populations, sizes = sums.populations[:, i] / mass, sums.populations[:, -1] / mass
            return Error(
                (i == 0) * rows,
                (i == 0) * weights,
                on_populations - on_populations.sum() * sizes,
                (sums.clusters @ centring[i] / mass)[: self.data.clusters],
                sums.rates[i] / mass,
                sums.own_bias[:, i] / mass,
            )

        first = error(0)
        errors = first, error(1) if is_ratio else jax.tree.map(np.zeros_like, first)
        clusters, pulls = int(np.count_nonzero(sums.clusters[:, -1])), np.diag([variance, 0])
        covariance, freedom = self.covariance(errors, clusters, along, pulls)
        if_assigned = self._share_without_effects(errors, along, covariance)
        unseen = unseen_variance(self._size_of_a_rare_event, weights / copies, copies)
        covariance = self._with_biases(covariance + np.diag([unseen, 0]), top, level)
        freedom = min(freedom, _row_freedom(weights, copies)) if sums.rows[0] > 1 else 0
        estimate = ratio_estimate(top, bottom, covariance, term.target, level, freedom)
        estimate = estimate.resting_on(freedom, if_assigned)
        return Measured(
            estimate
            if is_identified(term.strength) and self.one_sided < 1
            else estimate.unbounded(),
            jax.tree.map(lambda a, b: (a + along[1] * b) / (bottom or np.inf), *errors),
        )

    def _with_biases(self, covariance: np.ndarray, top: float, level: float) -> np.ndarray:
        """Errors that move each end of an interval by the bounds on two biases.

        That of too many columns is in standard errors. That of one-sided columns is a part of the
        first stage, and so of the estimate.
        """
        critical = critical_value(level)
        covariance = covariance * (1 + float(self.fitted.rows.confounding.bound) / critical) ** 2
        if not 0 < self.one_sided < 1:
            return covariance
        bias = abs(top) * self.one_sided / (1 - self.one_sided) / critical
        return covariance + np.diag([bias * (bias + 2 * covariance[0, 0] ** 0.5), 0])

    @functools.cached_property
    def _size_of_a_rare_event(self) -> Values:
        return size_of_a_rare_event(inputs(self.data, "outcomes"))

    def _share_without_effects(
        self, errors: Sequence[Error], along: np.ndarray, covariance: np.ndarray
    ) -> float | None:
        """Of the standard error, if one population to spare is all that tells of their effects."""
        effects, variance = self.fitted.effects, along @ covariance @ along
        if effects.freedom != 1:
            return None
        exposure = along @ products(errors, "populations") @ along
        if not has_one_to_spare(effects, exposure, variance):
            return None
        return float(np.sqrt(max(1 - ratio(effects.spread * exposure, variance), 0)))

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
        is_one = has_one_to_spare(fitted.effects, along @ exposure @ along, variance)
        return clustered, min(left, 1) if is_one else left

    def joint_tails(self, errors: Sequence[Any]) -> float:
        """The variance of the estimates' squared errors, over that of normal ones."""
        return 1.0

    def joint_covariance(self, errors: Sequence[Any]) -> tuple[np.ndarray, float]:
        """`covariance`, of two or more estimates that are to be compared."""
        along = np.pad([1.0, -1.0], (0, len(errors) - 2))
        return self.covariance(errors, count_clusters(errors), along, products(errors, "rows"))


def _row_freedom(weights: np.ndarray, copies: np.ndarray) -> float:
    """Satterthwaite's degrees of freedom for a sum of outcomes, which a few rows may decide."""
    if not weights.any():
        return np.inf
    shares = normalised(weights**2 / copies)  # of the variance, each spread over its row's copies
    return max(float(1 / (shares @ (shares / copies))) - 1, 1)
