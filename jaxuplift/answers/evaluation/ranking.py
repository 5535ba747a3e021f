"""How well a model ranks and predicts, from held-out separate labels alone."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.evaluation.joint import Curve
from jaxuplift.answers.scores.contrasts import of_treatments
from jaxuplift.answers.scores.means import Scores, check_request, row_scores
from jaxuplift.answers.scores.rows import Domain, ScoredRows
from jaxuplift.answers.scores.terms import Score, Term
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, check_agree
from jaxuplift.data.estimate import Estimate, by_treatment
from jaxuplift.data.printing import aligned, html_table, html_text
from jaxuplift.data.supplied import at_rows, check_rule
from jaxuplift.data.tables import Data, Table
from jaxuplift.data.treatments import check_comparable
from jaxuplift.minimax.model import Model, check_model, predict_rows
from jaxuplift.numerics.groups import Ranking, ranking
from jaxuplift.numerics.linalg import mean, normalised
from jaxuplift.numerics.threads import concurrent_map
from jaxuplift.numerics.values import Values

_SHARES = np.linspace(0, 1, 21)
_NEAR = 0.025  # the rows within this part of a threshold give the uplift at it
_MOST_BINS = 100


class Calibration(NamedTuple):
    """By quantile of the score, lowest first: its mean, and the uplift measured there."""

    predicted: Values
    measured: Values
    lower: Values
    upper: Values

    def table(self) -> dict[str, list[Any]]:
        """A row per quantile, as columns for a pandas or Polars `DataFrame`."""
        return {name: column.tolist() for name, column in self._asdict().items()}

    def _repr_html_(self) -> str:
        return html_table(self.table())


class Evaluation(NamedTuple):
    """The gain over a random ranking, the uplift curve with its band, and the calibration."""

    auuc_gain: Estimate
    curve: Curve
    calibration: Calibration

    def table(self) -> dict[str, list[Any]]:
        """The calibration, as columns for a pandas or Polars `DataFrame`."""
        return self.calibration.table()

    def __repr__(self) -> str:
        return f"AUUC gain: {self.auuc_gain}\nCalibration by quantile:\n{aligned(self.table())}"

    def _repr_html_(self) -> str:
        heading = html_text(f"AUUC gain: {self.auuc_gain}", "Calibration by quantile:")
        return heading + html_table(self.table())


def predictions(model: Any, outcomes: Table, encoding: Encoding) -> np.ndarray:
    """A model's, or a scoring function's, values at the outcome rows, for each treatment."""
    if not isinstance(model, Model):
        return at_rows(model, outcomes.x, encoding, "A score that is not a Model")
    check_model(model)
    check_agree(model.encoding, encoding)
    check_comparable(model.encoding, encoding)
    return np.asarray(predict_rows(model, outcomes.x), float)


def _sample_predictions(model: Any, holdout: Data) -> Values:
    """A model that does not suit the holdout is refused here, before anything is fitted."""
    check_rule(model, holdout, "the score")
    return predictions(model, holdout.sample.outcome_table(), holdout.encoding)


class _Ranks(NamedTuple):
    """Of each row, in the target."""

    above: Values  # the part of the target that scores higher
    tied: Values  # and the part that scores the same, kept from 0
    gained: Values  # the fitted gain from treating those, with a tie split evenly

    def top(self, share: float) -> np.ndarray:
        """How much of each row is among the top `share`, with a tie split evenly."""
        if share >= 1:
            return np.ones(len(self.above))
        return np.clip((share - self.above) / self.tied, 0, 1)

    def between(self, start: float, end: float) -> np.ndarray:
        return self.top(end) - self.top(start)


def _ranks(order: Ranking, values: Values) -> _Ranks:
    above, through = order.sums(values)
    tied = np.maximum(through[:, 0] - above[:, 0], 1e-12)
    return _Ranks(above[:, 0].copy(), tied, (above[:, 1] + through[:, 1]) / 2)


class _Centre(NamedTuple):
    """A mean in two parts. A constant then cancels exactly, so rounding cannot pass for a gain."""

    first: Values
    rest: Values

    def removed(self, values: Values) -> Values:
        return values - self.first - self.rest


def _centre(values: Values, share: Values) -> _Centre:
    return _Centre(values[0], share @ (values - values[0]))


class _Order(NamedTuple):
    """The target's rows in the order of a model's predictions, for one treatment.

    A large table takes its ranks from the sample. Each score holds the influence of the estimated
    ranks, centred on the sample, so its mean over the table corrects them by one step.
    """

    domain: Domain
    ranking: Ranking  # with the running sums of the weights, and of those times the uplift
    is_whole: bool  # whether it holds every row of the table
    gained: _Centre

    def ranks(self, values: Values) -> _Ranks:
        return _ranks(self.ranking, values if self.is_whole else self.ranking.nearest(values))

    def gain(self, gamma: Score, ranks: _Ranks) -> Score:
        """The score whose mean is E[(rank - ½)·u]."""
        rank = np.round(0.5 - ranks.above - ranks.tied / 2, 9)
        return gamma.times(rank).plus(self.gained.removed(ranks.gained))


class _RankedSample(NamedTuple):
    order: _Order
    ranks: _Ranks
    share: Values  # each row's weight in the target
    values: Values  # the predictions


def _ranked_sample(scores: Scores, treatment: int, values: Values) -> _RankedSample:
    domain = scores.domain([treatment])
    share = normalised(scores.mass * domain.kept(scores.source.sample))
    gain = share * scores.fitted.rows.uplift[:, treatment]
    order = ranking(values, np.column_stack([share, gain]))
    ranks = _ranks(order, values)
    state = _Order(domain, order, scores.source.is_whole, _centre(ranks.gained, share))
    return _RankedSample(state, ranks, share, values)


def _ranked(
    name: str, key: Array, models: list[Any], holdout: Data
) -> tuple[Scores, list[list[_RankedSample]]]:
    """By model and by treatment. The scores are supplied with each row's ranks, in that form."""
    predicted = [_sample_predictions(model, holdout) for model in models]
    scores = row_scores(name, key, holdout)
    samples = [[_ranked_sample(scores, *pair) for pair in enumerate(one.T)] for one in predicted]
    orders = [[sample.order for sample in row] for row in samples]
    encoding = holdout.encoding

    def ranks_of(rows: Table) -> list[list[_Ranks]]:
        columns = (predictions(model, rows, encoding).T for model in models)
        return [[*map(_Order.ranks, *pair)] for pair in zip(orders, columns, strict=True)]

    ranks = [[sample.ranks for sample in row] for row in samples]
    return scores.with_values(ranks_of, ranks), samples


class _Point(NamedTuple):
    """One of the uplift curve."""

    share: float
    at_threshold: Values  # the uplift of the rows that a change in the ranks would swap
    centre: _Centre

    def score(self, gamma: Score, ranks: _Ranks) -> Score:
        """That whose mean is the gain from treating the top `share`."""
        chosen = ranks.top(self.share)
        return gamma.times(chosen).plus(self.centre.removed(-self.at_threshold * chosen))


class _Quantile(NamedTuple):
    start: float  # as a share from the top
    end: float
    strength: float
    predicted: Values  # the mean prediction


class _Evaluating(NamedTuple):
    """What one treatment's evaluation has learned from the sample."""

    order: _Order
    points: list[_Point]
    quantiles: list[_Quantile]

    def terms(self, scored: ScoredRows, ranks: _Ranks) -> Iterator[Term]:
        domain = self.order.domain
        gamma = scored.gamma(*domain.treatments)
        overall = domain.term(scored, self.order.gain(gamma, ranks))
        yield overall
        yield from (overall._replace(score=point.score(gamma, ranks)) for point in self.points)
        for quantile in self.quantiles:
            between = ranks.between(quantile.start, quantile.end)
            within = overall.within * between
            yield Term(gamma, within, domain.target, quantile.strength, among=between)


def _fit_evaluating(scores: Scores, sample: _RankedSample, bins: int) -> _Evaluating:
    order, ranks, weight, values = sample
    (treatment,) = order.domain.treatments
    uplift = scores.fitted.rows.uplift[:, treatment]
    kept = order.domain.kept(scores.source.sample)

    def point(share: float) -> _Point:
        at_threshold = mean(uplift, weight * ranks.between(share - _NEAR, share + _NEAR))
        return _Point(share, at_threshold, _centre(-at_threshold * ranks.top(share), weight))

    def quantile(ends: tuple[float, float]) -> _Quantile:
        start, end = ends
        between = ranks.between(start, end)
        strength = scores.strength(treatment, kept * between)
        return _Quantile(start, end, strength, mean(values, weight * between))

    quantiles = concurrent_map(quantile, [*itertools.pairwise(np.linspace(0, 1, bins + 1))])
    return _Evaluating(order, concurrent_map(point, [*_SHARES]), quantiles[::-1])


def evaluate(key: Array, model: Any, holdout: Data, *, bins: int = 5, level: float = 0.95) -> Any:
    """Score a model on data that it was not fitted to, as an `Evaluation`; see `split`.

    `model` is a Model, a function of the encoded x, or scores for the outcome rows. The nuisances
    are cross-fitted within the holdout. With several treatments, each is ranked by its own column
    of scores, and the result is a dict by treatment.

    Args:
        key: a JAX random key.
        model: what to score.
        holdout: data that the model was not fitted to; see `split`.
        bins: the number of quantiles in the calibration.
        level: the coverage of the intervals.

    Returns:
        An `Evaluation`. With several treatments, a dict of those.

    >>> train, holdout = ju.split(key, data)
    >>> ju.evaluate(key, ju.fit(key, train), holdout).auuc_gain.lower > 0
    True
    """
    check_request("evaluate", key, holdout, None, level)
    checks.within(bins, 1, _MOST_BINS, "bins", closed=True)
    scores, (samples,) = _ranked("evaluate", key, [model], holdout)
    states = [_fit_evaluating(scores, sample, bins) for sample in samples]

    def terms(scored: ScoredRows) -> Iterator[Term]:
        for state, ranks in zip(states, scored.supplied[0], strict=True):
            yield from state.terms(scored, ranks)

    estimates = (measured.estimate for measured in scores.measured(terms, level))

    def with_intervals(count: int) -> Values:
        return np.array([(e.value, e.lower, e.upper) for e in itertools.islice(estimates, count)]).T

    def evaluation(state: _Evaluating) -> Evaluation:
        gain = next(estimates)
        curve = Curve(_SHARES, *with_intervals(len(_SHARES)))
        predicted = np.array([quantile.predicted for quantile in state.quantiles])
        return Evaluation(gain, curve, Calibration(predicted, *with_intervals(bins)))

    return by_treatment(holdout.encoding.treatments, [*map(evaluation, states)])


def compare(key: Array, first: Any, second: Any, holdout: Data, *, level: float = 0.95) -> Any:
    """The first model's AUUC gain less the second's, as an `Estimate` paired on held-out rows.

    Args:
        key: a JAX random key.
        first: a Model, a function of the encoded x, or scores for the outcome rows.
        second: another.
        holdout: data that the model was not fitted to; see `split`.
        level: the coverage of the intervals.

    Returns:
        An `Estimate`. With several treatments, a dict of those.

    >>> ju.compare(key, lambda x: x[:, 0], lambda x: x[:, 1], data).lower > 0
    True
    """
    check_request("compare", key, holdout, None, level)
    scores, samples = _ranked("compare", key, [first, second], holdout)
    orders = [[sample.order for sample in pair] for pair in zip(*samples, strict=True)]

    def terms(scored: ScoredRows) -> Iterator[Term]:
        for j, pair in enumerate(orders):
            gamma = scored.gamma(j)
            ours, theirs = (
                order.gain(gamma, ranks[j])
                for order, ranks in zip(pair, scored.supplied, strict=True)
            )
            yield pair[0].domain.term(scored, ours.plus(theirs.times(-1)))

    return of_treatments(scores, [*scores.measured(terms, level)])
