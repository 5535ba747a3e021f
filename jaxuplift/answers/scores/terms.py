"""What an answer asks for: weighted means of values that each row has of its own."""

from typing import NamedTuple, Protocol

import numpy as np

from jaxuplift.data.estimate import Estimate
from jaxuplift.numerics.values import Values
from jaxuplift.stages.first_stage import FirstStageRows

WEIGHTED_TARGETS = ("gap-weighted", "squared-gap-weighted")
TARGETS = ("all rows", "trimmed rows", *WEIGHTED_TARGETS)


class Score(NamedTuple):
    """A value for each outcome row, and how it depends on the row's outcome and rates."""

    value: Values
    on_outcome: Values
    on_rates: Values  # (rows, treatments)
    own_bias: Values  # the part of the value that corrects for it

    def times(self, factor: Values | float) -> "Score":
        factor = np.asarray(factor, float)
        value, on_outcome, on_rates, own_bias = self
        return Score(
            factor * value, factor * on_outcome, factor[..., None] * on_rates, factor * own_bias
        )

    def plus(self, other: "Score | Values") -> "Score":
        if isinstance(other, Score):
            return Score(*map(np.add, self, other))
        return self._replace(value=self.value + other)


class Term(NamedTuple):
    """The mean of a score with the rows weighted by `within`, or its ratio to another's."""

    score: Score
    within: np.ndarray
    target: str
    strength: float  # of the lever in these rows. With too little, the interval is unbounded
    divisor: Score | None = None
    among: np.ndarray | None = None  # the rows that were asked for, if not all: `within` untrimmed


class EstimateError(Protocol):
    """How an estimate depends on what is random. Each design has its own kind."""

    @property
    def weights(self) -> np.ndarray:
        """On the outcomes of the rows that count."""

    def compact(self) -> "EstimateError":
        """The same error, to be kept among many."""


class Measured(NamedTuple):
    estimate: Estimate
    error: EstimateError


def share_of(marked: np.ndarray, treatments: int) -> Term:
    """The weighted share of the marked rows."""
    zeros = np.zeros(len(marked))
    score = Score(1.0 * marked, zeros, np.zeros((len(marked), treatments)), zeros)
    return Term(score, zeros + 1, "all rows", np.inf)


def moment(stage: FirstStageRows, instrument: int, label: Values, uplift: Values) -> Score:
    """One instrument's d·ỹ - R·f."""
    d = stage.lever[:, instrument]
    own_bias = np.sum(stage.own_bias[:, instrument] * uplift, axis=1)
    value = d * (label - np.sum(stage.unshrunk * uplift, axis=1)) + own_bias
    return Score(value, d, -d[:, None] * uplift, own_bias)


def response(stage: FirstStageRows, instrument: int, treatment: int) -> Score:
    """One entry of R."""
    unit = np.eye(stage.unshrunk.shape[1])[[treatment]]
    score = moment(stage, instrument, np.zeros(1), -unit)
    return score._replace(on_outcome=0 * score.on_outcome)
