"""How well a model ranks and predicts, from held-out separate labels alone."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.estimate import Estimate, by_treatment
from jaxuplift.answers.joint import Curve
from jaxuplift.answers.scores import Score, Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.arrays.linalg import mean, normalised
from jaxuplift.arrays.ranking import sums_from_the_top
from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.printing import aligned
from jaxuplift.data.supplied import at_outcome_rows
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_comparable
from jaxuplift.models.model import Model, check_model, predict_rows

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


def predictions(model: Any, holdout: SeparateLabels) -> np.ndarray:
    """A model's, or a scoring function's, values at the outcome rows, for each treatment."""
    if not isinstance(model, Model):
        return at_outcome_rows(model, holdout, "A score that is not a Model")
    check_model(model)
    check_agree(model.encoding, holdout.encoding)
    check_comparable(model.encoding, holdout.encoding)
    return np.asarray(predict_rows(model, holdout.outcome_table().x), float)


class Ranked(NamedTuple):
    """The target's rows in the order of a score, for one treatment."""

    scores: Scores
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

    def average(self, score: Score, level: float) -> Estimate:
        strength = float(self.scores.fitted.rows.strength[self.treatment])
        return self.scores.average(score, self.kept, self.target, level, strength).estimate

    def with_ranks_estimated(self, score: Score, extra: np.ndarray) -> Score:
        """Add what estimating the ranks contributes to the error; its mean is taken out."""
        extra = extra - extra[0]  # a constant cancels exactly, so rounding cannot pass for a gain
        return score.plus(extra - self.part @ extra)

    def uplift(self) -> np.ndarray:
        return np.asarray(self.scores.fitted.pilot.uplift[:, self.treatment])

    def gain(self) -> Score:
        """The score whose mean is E[(rank - ½)·u]."""
        weighted = self.gamma.times(np.round(0.5 - (self.above + self.through) / 2, 9))
        above, through = sums_from_the_top(self.values, self.part * self.uplift())
        return self.with_ranks_estimated(weighted, (above + through) / 2)

    def point(self, share: float) -> Score:
        """The score whose mean is the gain from treating the top `share`."""
        chosen, near = self.top(share), self.top(share + _NEAR) - self.top(share - _NEAR)
        at_threshold = mean(self.uplift(), self.part * near)
        return self.with_ranks_estimated(self.gamma.times(chosen), -at_threshold * chosen)


def ranked(scores: Scores, treatment: int, values: np.ndarray) -> Ranked:
    target, kept = scores.domain([treatment], np.ones(len(values)))
    part = normalised(scores.mass * kept)
    ranks = sums_from_the_top(values, part)
    return Ranked(scores, treatment, scores.gamma(treatment), target, kept, part, values, *ranks)


def evaluate(
    key: Array, model: Any, holdout: SeparateLabels, *, bins: int = 5, level: float = 0.95
) -> Any:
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
    given = predictions(model, holdout)
    scores = row_scores("evaluate", key, holdout)
    results = [_evaluation(ranked(scores, *column), bins, level) for column in enumerate(given.T)]
    return by_treatment(holdout.encoding.treatments, results)


def _evaluation(rows: Ranked, bins: int, level: float) -> Evaluation:
    def quantile(start: float, end: float) -> tuple[Any, ...]:
        within = rows.kept * (rows.top(end) - rows.top(start))
        strength = rows.scores.strength(rows.treatment, within)
        measured = rows.scores.average(rows.gamma, within, rows.target, level, strength).estimate
        return mean(rows.values, rows.part * within), measured.value, measured.lower, measured.upper

    points = (rows.average(rows.point(share), level) for share in _SHARES)
    quantiles = itertools.starmap(quantile, itertools.pairwise(np.linspace(0, 1, bins + 1)))
    return Evaluation(
        rows.average(rows.gain(), level),
        Curve(_SHARES, *np.array([(p.value, p.lower, p.upper) for p in points]).T),
        Calibration(*np.array(list(quantiles))[::-1].T),
    )


def compare(
    key: Array, first: Any, second: Any, holdout: SeparateLabels, *, level: float = 0.95
) -> Any:
    """The first model's AUUC gain less the second's, as an `Estimate` paired on held-out rows.

    With several treatments, the result is a dict by treatment.

    >>> ju.compare(key, lambda x: x[:, 0], lambda x: x[:, 1], data).lower > 0
    True
    """
    check_request("compare", key, holdout, None, level)
    given = [predictions(model, holdout) for model in (first, second)]
    scores, results = row_scores("compare", key, holdout), []
    for j in range(len(holdout.encoding.treatments)):
        ours, theirs = (ranked(scores, j, values[:, j]) for values in given)
        results.append(ours.average(ours.gain().plus(theirs.gain().times(-1)), level))
    return by_treatment(holdout.encoding.treatments, results)
