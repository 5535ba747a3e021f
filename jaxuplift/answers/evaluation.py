"""How well a model ranks and predicts, from held-out separate labels alone."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.contrasts import of_treatments
from jaxuplift.answers.joint import Curve
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.terms import Score, Term
from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.estimate import Estimate, by_treatment
from jaxuplift.data.large import Data, check_rule, sample_of
from jaxuplift.data.printing import aligned, html_table, html_text
from jaxuplift.data.supplied import at_outcome_rows
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_comparable
from jaxuplift.minimax.model import Model, check_model, predict_rows
from jaxuplift.numerics.groups import ranking
from jaxuplift.numerics.linalg import mean, normalised
from jaxuplift.numerics.values import Tree

_SHARES = np.linspace(0, 1, 21)
_NEAR = 0.025  # the rows within this part of a threshold give the uplift at it
_MOST_BINS = 100


class Calibration(NamedTuple):
    """By quantile of the score, lowest first: its mean, and the uplift measured there."""

    predicted: np.ndarray
    measured: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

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


def predictions(model: Any, holdout: SeparateLabels) -> np.ndarray:
    """A model's, or a scoring function's, values at the outcome rows, for each treatment."""
    if not isinstance(model, Model):
        return at_outcome_rows(model, holdout, "A score that is not a Model")
    check_model(model)
    check_agree(model.encoding, holdout.encoding)
    check_comparable(model.encoding, holdout.encoding)
    return np.asarray(predict_rows(model, holdout.outcome_table().x), float)


def _check_suits(model: Any, holdout: Data) -> None:
    """A model that does not is refused before anything is fitted."""
    predictions(check_rule(model, holdout, "the score"), sample_of(holdout))


class Ranked(NamedTuple):
    """The target's rows in the order of a score, for one treatment.

    A large table takes its ranks from the sample. Each score holds the influence of the estimated
    ranks, centred on the sample, so its mean over the table corrects them by one step.
    """

    scores: Scores
    name: str
    treatment: int
    gamma: Score
    target: str
    kept: np.ndarray
    part: np.ndarray  # each row's weight in the target
    values: np.ndarray
    above: np.ndarray  # the part of the target that scores higher than each row
    through: np.ndarray  # and no lower

    def top(self, share: float) -> np.ndarray:
        """How much of each row is among the top `share`, with a tie split evenly."""
        if share >= 1:
            return np.ones(len(self.above))
        return np.clip((share - self.above) / np.maximum(self.through - self.above, 1e-12), 0, 1)

    def estimated(self, name: str, estimate: Callable[[], Tree]) -> Tree:
        return self.scores.parameters.overall(f"{name} of {self.name}", estimate)

    def term(self, score: Score) -> Term:
        strength = float(self.scores.fitted.rows.strength[self.treatment])
        return Term(score, self.kept, self.target, strength)

    def with_ranks_estimated(self, name: str, score: Score, extra: np.ndarray) -> Score:
        """Add what estimating the ranks contributes to the error; its mean is taken out."""
        # A constant cancels exactly, so rounding cannot pass for a gain.
        first, centre = self.estimated(name, lambda: (extra[0], self.part @ (extra - extra[0])))
        return score.plus(extra - first - centre)

    def uplift(self) -> np.ndarray:
        return np.asarray(self.scores.fitted.pilot.uplift[:, self.treatment])

    def gain(self) -> Score:
        """The score whose mean is E[(rank - ½)·u]."""
        weighted = self.gamma.times(np.round(0.5 - (self.above + self.through) / 2, 9))
        gains = self.estimated("gains", lambda: ranking(self.values, self.part * self.uplift()))
        return self.with_ranks_estimated("gain", weighted, np.mean(gains.sums(self.values), axis=0))

    def point(self, share: float) -> Score:
        """The score whose mean is the gain from treating the top `share`."""

        def at_threshold() -> np.ndarray:
            near = self.top(share + _NEAR) - self.top(share - _NEAR)
            return mean(self.uplift(), self.part * near)

        chosen = self.top(share)
        extra = -self.estimated(f"uplift at {share}", at_threshold) * chosen
        return self.with_ranks_estimated(f"point {share}", self.gamma.times(chosen), extra)

    def quantile(self, start: float, end: float) -> Term:
        """The uplift in the rows between these shares from the top."""
        between = self.top(end) - self.top(start)
        within = self.kept * between
        strength = self.estimated(
            f"strength from {start}", lambda: self.scores.strength(self.treatment, within)
        )
        return Term(self.gamma, within, self.target, strength, among=between)


def ranked(scores: Scores, model: Any, name: str) -> Iterator[Ranked]:
    """By the model's predictions, for each treatment."""

    def one(treatment: int, values: np.ndarray) -> Ranked:
        target, kept = scores.domain([treatment])
        part, called = normalised(scores.mass * kept), f"{name} {treatment}"
        order = scores.parameters.overall(f"ranks of {called}", lambda: ranking(values, part))
        values = values if scores.parameters.is_estimating else order.nearest(values)
        gamma, ranks = scores.gamma(treatment), order.sums(values)
        return Ranked(scores, called, treatment, gamma, target, kept, part, values, *ranks)

    return itertools.starmap(one, enumerate(predictions(model, scores.data).T))


def evaluate(key: Array, model: Any, holdout: Data, *, bins: int = 5, level: float = 0.95) -> Any:
    """Score a model on data that it was not fitted to, as an `Evaluation`; see `split`.

    `model` is a Model, a function of the encoded x, or scores for the outcome rows. The nuisances
    are cross-fitted within the holdout. With several treatments, each is ranked by its own column
    of scores, and the result is a dict by treatment.

    >>> train, holdout = ju.split(key, data)
    >>> ju.evaluate(key, ju.fit(key, train), holdout).auuc_gain.lower > 0
    True
    """
    check_request("evaluate", key, holdout, None, level)
    checks.within(bins, 1, _MOST_BINS, "bins", closed=True)
    _check_suits(model, holdout)
    scores = row_scores("evaluate", key, holdout)
    ends = [*itertools.pairwise(np.linspace(0, 1, bins + 1))][::-1]

    def terms(scores: Scores) -> Iterator[Term]:
        for rows in ranked(scores, model, "model"):
            yield rows.term(rows.gain())
            yield from (rows.term(rows.point(share)) for share in _SHARES)
            yield from itertools.starmap(rows.quantile, ends)

    estimates = (found.estimate for found in scores.measured(terms, level))

    def with_intervals(count: int) -> np.ndarray:
        return np.array([(e.value, e.lower, e.upper) for e in itertools.islice(estimates, count)]).T

    def evaluation(rows: Ranked) -> Evaluation:
        gain, curve = next(estimates), Curve(_SHARES, *with_intervals(len(_SHARES)))
        predicted = [mean(rows.values, rows.part * (rows.top(b) - rows.top(a))) for a, b in ends]
        return Evaluation(gain, curve, Calibration(np.array(predicted), *with_intervals(bins)))

    results = [*map(evaluation, ranked(scores, model, "model"))]
    return by_treatment(holdout.encoding.treatments, results)


def compare(key: Array, first: Any, second: Any, holdout: Data, *, level: float = 0.95) -> Any:
    """The first model's AUUC gain less the second's, as an `Estimate` paired on held-out rows.

    With several treatments, the result is a dict by treatment.

    >>> ju.compare(key, lambda x: x[:, 0], lambda x: x[:, 1], data).lower > 0
    True
    """
    check_request("compare", key, holdout, None, level)
    for model in (first, second):
        _check_suits(model, holdout)

    def terms(scores: Scores) -> Iterator[Term]:
        both = zip(ranked(scores, first, "first"), ranked(scores, second, "second"), strict=True)
        return (ours.term(ours.gain().plus(theirs.gain().times(-1))) for ours, theirs in both)

    scores = row_scores("compare", key, holdout)
    return of_treatments(scores, [*scores.measured(terms, level)])
