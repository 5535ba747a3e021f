"""The variance of a mean of scores in a cross-section.

    Var = rows + τ²·Σ W_k² + the rates' errors + Bekker's term

The first is a sandwich over the outcome rows. W_k is the estimate's whole weight on the outcomes of
population k, and τ² the variance of the populations' own effects. With clusters, their sandwich
through both tables takes the place of the sum.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.answers.scores.errors import (
    Error,
    cluster_products,
    count_clusters,
    products,
    rate_covariance,
)
from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.rows import ScoredRows, ScoreLayout, scored_rows
from jaxuplift.answers.scores.terms import Measured, Score, Term
from jaxuplift.data.estimate import critical_value, ratio_estimate
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.least_squares import orthonormal
from jaxuplift.numerics.linalg import normalised, or_one, ratio
from jaxuplift.numerics.values import Values, pick
from jaxuplift.stages.events import row_freedom, size_of_a_rare_event, unseen_variance
from jaxuplift.stages.own_effects import has_one_to_spare, satterthwaite
from jaxuplift.stages.rows import CrossFit, Residualized

_MOST_LEVERAGE = 0.9  # a row with more has next to no residual that could be scaled back up


class _TermSums(NamedTuple):
    """Weighted by p = within·mass. A term has one score, or two if it is a ratio."""

    rows: np.ndarray  # (1,): how many count
    squares: np.ndarray  # Σ p²·vvᵀ / (1 - h)² for v = (scores, 1), as in MacKinnon and White's HC3
    cluster_weight: np.ndarray  # Σ p, with one cluster if the data have none
    by_cluster: np.ndarray  # (clusters, scores): Σ p·score
    population_weight: np.ndarray
    on_outcomes: np.ndarray  # (populations, scores): the same of the weights on the outcome
    own_bias: np.ndarray  # (populations, scores)
    on_rates: np.ndarray  # (scores, groups, treatments, features)

    def weight(self) -> Values:
        return or_one(self.cluster_weight.sum())

    def means(self) -> np.ndarray:
        return self.by_cluster.sum(axis=0) / self.weight()


class _Counted(NamedTuple):
    """The rows that have weight in a term."""

    positions: np.ndarray | slice
    weight: np.ndarray  # p
    scores: list[Score]

    def weighted(self, parts: Iterable[Values | float]) -> np.ndarray:
        """p times one part of each score, as columns that each lie together in memory."""
        return np.stack([self.weight * part for part in parts]).T

    def values(self) -> np.ndarray:
        """p·v."""
        return self.weighted([*(score.value for score in self.scores), 1.0])


def _counted(scored: ScoredRows, term: Term) -> _Counted:
    weight = term.within * scored.mass
    positions = slice(None) if weight.all() else np.flatnonzero(weight)
    scores = [score for score in (term.score, term.divisor) if score]
    return _Counted(positions, weight[positions], pick(scores, positions))


class _Summation(NamedTuple):
    """Its fields are how many there are of each."""

    clusters: int
    populations: int
    groups: int  # of the rates' errors

    def of_term(self, scored: ScoredRows, term: Term) -> _TermSums:
        counted = _counted(scored, term)
        positions, weight, scores = counted
        table = scored.rows.table
        stage = scored.rows.first_stage
        population = table.population[positions]
        cluster = 0 * population if table.cluster is None else table.cluster[positions]
        design, group = pick((stage.design, stage.group), positions)

        def by_population(values: np.ndarray) -> np.ndarray:
            return group_sums(values, population, self.populations)

        values = counted.values()
        pulls = values / (1 - scored.layout.leverage[positions, None])
        return _TermSums(
            rows=np.array([len(weight)]),
            squares=pulls.T @ pulls,
            cluster_weight=group_sums(weight, cluster, self.clusters),
            by_cluster=group_sums(values[:, :-1], cluster, self.clusters),
            population_weight=by_population(weight),
            on_outcomes=by_population(counted.weighted(score.on_outcome for score in scores)),
            own_bias=by_population(counted.weighted(score.own_bias for score in scores)),
            on_rates=np.stack(
                [
                    group_products(weight[:, None] * score.on_rates, design, group, self.groups)
                    for score in scores
                ]
            ),
        )

    def of_table(self, scored: ScoredRows) -> None:
        return None


class _Influence(NamedTuple):
    """How a ratio of two means depends on what is random. A plain mean has a divisor of 1."""

    top: float
    bottom: float
    along: np.ndarray  # (1, -top / bottom): the combination of the two that moves their ratio
    errors: tuple[Error, Error]
    row_variance: float  # of that combination, if rows were independent and the rates were known
    copies: Values  # how many of the table's rows each counted row stands for


@dataclasses.dataclass(frozen=True)
class SandwichScores(Scores):
    strata_within_clusters: int  # nested levels whose effects cost the clusters nothing
    one_sided: float  # the bound on the first stage's relative bias from such columns
    rare_event: Values  # its size, or 0 if the outcome has enough events

    def summation(self) -> _Summation:
        groups = len(self.fitted.residualized.rates.errors.step)
        return _Summation(max(self.data.clusters, 1), len(self.data.encoding.populations), groups)

    def measure(self, term: Term, sums: _TermSums, shared: None, level: float) -> Measured:
        top, bottom, along, errors, row_variance, copies = self._influence(term, sums)
        weights = errors[0].weights
        clusters = int(np.count_nonzero(sums.cluster_weight))
        covariance, freedom = self._sandwich(errors, clusters, along, np.diag([row_variance, 0]))
        freedom = min(freedom, float(row_freedom(weights, copies))) if sums.rows[0] > 1 else 0
        if_assigned = self._share_without_effects(errors, along, covariance)

        unseen = unseen_variance(self.rare_event, weights / copies, copies)
        covariance = self._with_biases(covariance + np.diag([unseen, 0]), top, level)
        estimate = ratio_estimate(top, bottom, covariance, term.target, level, freedom)
        estimate = estimate.resting_on(freedom, if_assigned)
        if not is_identified(term.strength) or self.one_sided >= 1:
            estimate = estimate.unbounded()
        if term.divisor is None:
            return Measured(estimate, errors[0])
        of_ratio = jax.tree.map(lambda a, b: (a + along[1] * b) / (bottom or np.inf), *errors)
        return Measured(estimate, of_ratio)

    def _influence(self, term: Term, sums: _TermSums) -> _Influence:
        """A row moves a mean m by p·(score - m) / Σ p.

        A divisor is in doubt only through the rates. Or else a few large regions, whose levers are
        known exactly, would leave the ratio unbounded.
        """
        total = sums.weight()
        means = sums.means()
        top, bottom = np.append(means, 1.0)[:2]
        along = np.array([1, -ratio(top, bottom)])
        on_values = np.append(along[: len(means)], -along[: len(means)] @ means) / total
        variance = max(on_values @ sums.squares @ on_values, 0)

        scored = self.source.sample
        counted = _counted(scored, term)
        positions = counted.positions
        copies = scored.rows.table.copies
        copies = np.ones(1) if copies is None else copies[positions]
        pulls = on_values[-1] + sum(map(np.multiply, on_values, (s.value for s in counted.scores)))
        pulls *= counted.weight / (1 - scored.layout.leverage[positions]) / copies**0.5
        by_row = np.zeros(len(scored.mass))
        by_row[positions] = pulls * np.sqrt(ratio(variance, pulls @ pulls))
        share = normalised(counted.weight)
        on_outcome = counted.scores[0].on_outcome
        weights = share * (on_outcome - share @ on_outcome)

        def error_of(i: int) -> Error:
            on_outcomes = sums.on_outcomes[:, i] / total
            by_cluster = (sums.by_cluster[:, i] - means[i] * sums.cluster_weight) / total
            return Error(
                rows=by_row if i == 0 else np.zeros(1),
                weights=weights if i == 0 else np.zeros(1),
                populations=on_outcomes - on_outcomes.sum() * sums.population_weight / total,
                clusters=by_cluster[: self.data.clusters],
                rates=sums.on_rates[i] / total,
                own_bias=sums.own_bias[:, i] / total,
            )

        first = error_of(0)
        second = _nothing_like(first) if term.divisor is None else error_of(1)
        return _Influence(top, bottom, along, (first, second), variance, copies)

    def _sandwich(
        self, errors: Sequence[Error], clusters: int, along: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The covariance of some estimates, and the degrees of freedom of a combination of them.

        `rows` is their covariance if rows were independent and the rates were known.
        """
        effects = self.fitted.own_effects
        residualized = self.fitted.residualized
        exposure = products(errors, "populations")
        of_rates = rate_covariance(errors, residualized.rates.errors)
        second_order = products(errors, "own_bias")
        total = rows + effects.spread * exposure + of_rates + second_order
        variance = along @ total @ along
        freedom = float(satterthwaite(effects, along @ exposure @ along, variance))
        if not self.data.clusters:
            return total, freedom

        left = self._cluster_freedom(clusters)
        clustered = cluster_products(errors, residualized.influence) * clusters / max(left, 1)
        if not self.data.nested:  # or else each cluster's residual holds its rates' error already
            clustered += second_order + (residualized.influence is None) * of_rates
        # Clusters see the populations' effects too, so the two variances are rivals and not terms.
        has_effects = self.data.nested or effects.spread > 0
        if has_effects and variance > along @ clustered @ along:
            return total, min(freedom, left)
        has_one = has_one_to_spare(effects, along @ exposure @ along, variance)
        return clustered, min(left, 1) if has_one else left

    def _cluster_freedom(self, clusters: int) -> float:
        """Clusters that are populations also pay for the slopes that were fitted through them."""
        effects = self.fitted.own_effects
        slopes = np.count_nonzero(effects.variance) - 1 - float(effects.freedom)
        return clusters - 1 - self.data.nested * (slopes - self.strata_within_clusters)

    def _with_biases(self, covariance: np.ndarray, top: float, level: float) -> np.ndarray:
        """Errors that move each end of an interval by the bounds on two biases.

        That of too many columns is in standard errors. That of one-sided columns is a part of the
        first stage, and so of the estimate.
        """
        critical = critical_value(level)
        of_many_columns = float(self.fitted.residualized.confounding.bound)
        covariance = covariance * (1 + of_many_columns / critical) ** 2
        if not 0 < self.one_sided < 1:
            return covariance
        bias = abs(top) * self.one_sided / (1 - self.one_sided) / critical
        return covariance + np.diag([bias * (bias + 2 * covariance[0, 0] ** 0.5), 0])

    def _share_without_effects(
        self, errors: Sequence[Error], along: np.ndarray, covariance: np.ndarray
    ) -> float | None:
        """Of the standard error, if one population to spare is all that tells of their effects."""
        effects = self.fitted.own_effects
        if effects.freedom != 1:
            return None
        variance = along @ covariance @ along
        exposure = along @ products(errors, "populations") @ along
        if not has_one_to_spare(effects, exposure, variance):
            return None
        return float(np.sqrt(max(1 - ratio(effects.spread * exposure, variance), 0)))

    def joint_covariance(self, errors: Sequence[Error]) -> tuple[np.ndarray, float]:
        along = np.pad([1.0, -1.0], (0, len(errors) - 2))
        return self._sandwich(errors, count_clusters(errors), along, products(errors, "rows"))


def _nothing_like(error: Error) -> Error:
    """That of a constant."""
    return jax.tree.map(lambda part: np.broadcast_to(0.0, part.shape), error)


def sandwich_scores(fitted: CrossFit, data: SeparateLabels, one_sided: float) -> SandwichScores:
    residualized = fitted.residualized
    leverage = _leverage(residualized)
    layout = ScoreLayout(np.ones(len(leverage), bool), leverage, np.zeros(len(leverage), np.int32))
    return SandwichScores(
        fitted,
        data,
        scored_rows(fitted, layout),
        _strata_within_clusters(residualized, data),
        one_sided,
        size_of_a_rare_event(fitted.rows.table.counted()),
    )


def _leverage(residualized: Residualized) -> np.ndarray:
    """h, on the levers, the columns of whole populations and the strata."""
    rows = residualized.rows
    fixed = residualized.fixed
    on_lever = np.sum(orthonormal(rows.lever.value, rows.weight) ** 2, axis=1)
    on_columns = fixed.leverages()[fixed.population]
    leverage = np.minimum(fixed.strata.own_weight() * (on_lever + on_columns), _MOST_LEVERAGE)
    # For the strata's effects HC2 is unbiased, where HC3 would double the variance of pairs.
    return 1 - (1 - leverage) * np.sqrt(residualized.left())


def _strata_within_clusters(residualized: Residualized, data: SeparateLabels) -> int:
    if not data.nested:
        return 0
    rows = residualized.rows
    levels = 0
    for code in residualized.fixed.strata.only(data.encoding.has_role("nested")).codes:
        pairs = np.unique(np.c_[code, rows.table.cluster][rows.weight > 0], axis=0)
        levels += max(np.sum(np.bincount(pairs[:, 0]) == 1) - 1, 0)
    return levels
