"""How well a model ranks and predicts, from held-out separate labels alone."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.estimate import Estimate, critical_value
from jaxuplift.answers.joint import Curve
from jaxuplift.answers.scores import Pair, Scores, row_scores
from jaxuplift.core import checks
from jaxuplift.core.data import SeparateLabels, check_data
from jaxuplift.core.encoding import check_agree
from jaxuplift.core.model import Model, check_model, predict_rows
from jaxuplift.nuisances.adjustments import per_table
from jaxuplift.nuisances.strength import warn_if_weak

_SHARES = np.linspace(0, 1, 21)


class Calibration(NamedTuple):
    """By quantile of the score, lowest first: its mean, and the uplift measured there."""

    predicted: np.ndarray
    measured: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Evaluation(NamedTuple):
    """The gain over a random ranking, the uplift curve with its band, and the calibration."""

    auuc_gain: Estimate
    curve: Curve
    calibration: Calibration

    def __repr__(self) -> str:
        rows = "".join(
            f"\n  predicted {p:9.3g}, measured {m:9.3g} ({low:.3g} to {high:.3g})"
            for p, m, low, high in zip(*self.calibration, strict=True)
        )
        return f"AUUC gain: {self.auuc_gain}\nCalibration by quantile:{rows}"


def predictions(model: Any, holdout: SeparateLabels) -> list[Array]:
    """A model's, or a scoring function's, values at the rows of both tables."""
    check_data(holdout)
    if not isinstance(model, Model):
        return per_table(model, holdout, "A score that is not a Model")
    check_model(model)
    check_agree(model.encoding, holdout.encoding)
    return [predict_rows(model, table.x) for table in holdout.both()]


def scored_domain(key: Array, holdout: SeparateLabels) -> tuple[Scores, str, Pair]:
    """The row scores of a holdout, its target, and the rows that the target keeps."""
    scores = row_scores(key, holdout)
    every = [np.ones(len(table.x)) for table in scores.tables]
    warn_if_weak(scores.strength(every).max())
    return scores, *scores.domain(every)


class _Ranking(NamedTuple):
    """For each row of each table, the share of kept outcome rows that score higher, and equal."""

    above: Pair
    tied: Pair

    def top(self, share: float) -> Pair:
        """How much of each row is among the top `share`, with a tie split evenly."""
        return [
            np.clip((share - above) / np.maximum(tied, 1e-12), 0, 1) if share < 1 else 1 + 0 * above
            for above, tied in zip(self.above, self.tied, strict=True)
        ]


def _sums_above(values: np.ndarray, mass: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mass with a value above each of `at`, and with the same value."""
    order = np.argsort(values)
    below = np.concatenate([[0], np.cumsum(mass[order])])
    left, right = (below[np.searchsorted(values[order], at, side)] for side in ("left", "right"))
    return below[-1] - right, right - left


def _kept_share(scores: Scores, kept: Pair) -> np.ndarray:
    mass = kept[0] * np.asarray(scores.tables[0].mass)
    return mass / mass.sum()


def _ranking(scores: Scores, kept: Pair, values: Pair) -> _Ranking:
    share = _kept_share(scores, kept)
    return _Ranking(*zip(*(_sums_above(values[0], share, at) for at in values), strict=True))


def _with_nuisance(values: Pair, scores: Scores, kept: Pair, extra: np.ndarray) -> Pair:
    """Add what estimating the ranks contributes to the error; its mean is taken out."""
    extra = extra - extra[0]  # a constant cancels exactly, so rounding cannot pass for a gain
    return values[0] + extra - _kept_share(scores, kept) @ extra, values[1]


def _gain_scores(scores: Scores, kept: Pair, values: Pair) -> Pair:
    """Scores whose mean is E[(rank - ½)·u]."""
    ranking, share = _ranking(scores, kept, values), _kept_share(scores, kept)
    middle = [above + tied / 2 for above, tied in zip(*ranking, strict=True)]
    weighted = [np.round(0.5 - m, 9) * g for m, g in zip(middle, scores.gamma(), strict=True)]
    above, tied = _sums_above(values[0], share * scores.uplift[0], values[0])
    return _with_nuisance(weighted, scores, kept, above + tied / 2)


def auuc_gain_within(
    scores: Scores, target: str, kept: Pair, values: Pair, level: float
) -> Estimate:
    return scores.average(_gain_scores(scores, kept, values), kept, target, level)


def evaluate(
    key: Array, model: Any, holdout: SeparateLabels, *, bins: int = 5, level: float = 0.95
) -> Evaluation:
    """Score a model on data that it was not fitted to; see `split`.

    `model` is a Model, a function of the encoded x, or a pair of score arrays for the outcome rows
    and the treatment rows. The gap and the residuals are cross-fitted within the holdout.

    >>> train, holdout = ju.split(key, data)
    >>> ju.evaluate(key, ju.fit(key, train), holdout).auuc_gain.lower > 0
    True
    """
    critical_value(level)
    checks.within(bins, 1, 100, "bins", closed=True)
    given = predictions(model, holdout)
    scores, target, kept = scored_domain(key, holdout)
    values, gamma = scores.fill(given), scores.gamma()
    ranking, share = _ranking(scores, kept, values), _kept_share(scores, kept)

    def between(start: float, end: float) -> Pair:
        return [b - a for a, b in zip(ranking.top(start), ranking.top(end), strict=True)]

    def point(top: float) -> Estimate:
        chosen, near = ranking.top(top), share * between(top - 0.025, top + 0.025)[0]
        at_threshold = np.average(scores.uplift[0], weights=near)
        weighted = [a * g for a, g in zip(chosen, gamma, strict=True)]
        adjusted = _with_nuisance(weighted, scores, kept, -at_threshold * chosen[0])
        return scores.average(adjusted, kept, target, level)

    def quantile(start: float, end: float) -> tuple[float, ...]:
        rows = [k * b for k, b in zip(kept, between(start, end), strict=True)]
        measured = scores.average(gamma, rows, target, level)
        return np.average(values[0], weights=share * rows[0]), measured.value, *measured[2:4]

    points = np.array([(p.value, p.lower, p.upper) for p in map(point, _SHARES)])
    quantiles = itertools.starmap(quantile, itertools.pairwise(np.linspace(0, 1, bins + 1)))
    return Evaluation(
        auuc_gain_within(scores, target, kept, values, level),
        Curve(_SHARES, *points.T),
        Calibration(*np.array(list(quantiles))[::-1].T),
    )


def compare(
    key: Array, first: Any, second: Any, holdout: SeparateLabels, *, level: float = 0.95
) -> Estimate:
    """The first model's AUUC gain less the second's, paired on the same held-out rows.

    >>> ju.compare(key, lambda x: x[:, 0], lambda x: x[:, 1], data).lower > 0
    True
    """
    critical_value(level)
    given = [predictions(model, holdout) for model in (first, second)]
    scores, target, kept = scored_domain(key, holdout)
    ours, theirs = (_gain_scores(scores, kept, scores.fill(values)) for values in given)
    return scores.average([a - b for a, b in zip(ours, theirs, strict=True)], kept, target, level)
