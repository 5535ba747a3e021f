"""Which average of the uplift the data can bear, and the score that estimates it.

A plain average divides by each row's lever. Where that is weak, an instrumental-variables estimate
divides by no single row's, and so weights the rows by their gap or by its square.
"""

import functools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.rows import ScoredRows
from jaxuplift.answers.scores.terms import WEIGHTED_TARGETS, Term, moment, response
from jaxuplift.data.status import IDENTIFIED
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import as_diagonals, or_one
from jaxuplift.numerics.values import Values
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.lever import LEAST_OVERLAP, mean_diagonal, with_ridge

CLEAR = 8.0  # standard errors from zero at which a lever can be divided by


class Instruments(NamedTuple):
    """What the weighted targets need to know of the table."""

    typical_variance: Values  # (treatments,): of the rates over the populations
    contrasts: Values
    coefficients: Values  # (treatments,): the effective number in the lever


def instruments_of(scores: Scores) -> Instruments:
    residualized = scores.fitted.residualized
    typical = mean_diagonal(residualized.rows.rates.variance, residualized.rows.weight)
    return Instruments(
        typical, residualized.fixed.contrasts(), residualized.rates.errors.instruments
    )


class Choice(NamedTuple):
    """How one treatment's uplift is averaged over some rows."""

    treatment: int
    target: str
    strength: float
    is_trimmed: bool = False  # whether it leaves out the rows that are not identified
    # For a weighted target: what makes each instrument blind to the other treatments, and those
    # treatments' uplifts.
    blinding: tuple[np.ndarray, np.ndarray] | None = None


class Averaging:
    """The terms of some scored rows. Many groups share what does not depend on the group."""

    def __init__(self, scored: ScoredRows, instruments: Instruments):
        self.rows = scored.rows
        self.instruments = instruments
        self.gamma = functools.cache(scored.gamma)

    def term(self, choice: Choice, within: np.ndarray) -> Term:
        j, target, strength, is_trimmed, blinding = choice
        if blinding is None:
            kept = within * self.rows.identified[:, j] if is_trimmed else within
            return Term(self.gamma(j), kept, target, strength, among=within)
        solver, others = blinding
        blind = self.stage_of(target).along(solver[None])
        score = moment(blind, j, self.rows.label, others[None])
        return Term(score, within, target, strength, divisor=response(blind, j, j))

    def stage_of(self, target: str) -> FirstStageRows:
        if target == "gap-weighted":
            return self.by_overall_rates.corrected(self.instruments.contrasts)
        return self.balanced.corrected(self.instruments.coefficients)

    @cached_property
    def by_overall_rates(self) -> FirstStageRows:
        """For the instrument C·V⁻¹d, where C(x) is the rates' covariance with the overall ones.

        That is the part of each population's overall rate which moves the treatment at x.
        """
        rates = self.rows.rates
        precision = inverse(with_ridge(rates.variance, self.instruments.typical_variance))
        return self.balanced.along(rates.with_overall @ precision)

    @cached_property
    def balanced(self) -> FirstStageRows:
        """For the instrument d / overlap, which weights rows as if x told nothing of k."""
        overlap = np.maximum(self.rows.lever.overlap, LEAST_OVERLAP)
        return self.rows.first_stage.along(as_diagonals(1 / overlap))


def choose(
    scores: Scores, sample: Averaging, j: int, within: np.ndarray, target: str | None
) -> Choice:
    """For treatment j in these rows of the sample, given any target that the user has asked for."""
    strength = scores.strength(j, within)
    possible = scores.target([j], within)
    if target is None:
        if possible in WEIGHTED_TARGETS or strength >= scores.data.design.clear_strength:
            target = possible
        else:
            # Policies that cross have an average gap near zero, but not a squared one.
            plain = scores.strength_of(sample.by_overall_rates, within)[j]
            cross = strength >= max(IDENTIFIED, plain + 1)
            target = "squared-gap-weighted" if cross else "gap-weighted"

    if target in WEIGHTED_TARGETS:
        # Fieller's interval needs no strength, unless the same noise has chosen the instrument.
        is_pair = len(scores.data.encoding.populations) == 2 and len(scores.treatments()) == 1
        if strength and is_pair and target == "gap-weighted":
            strength = np.inf
        blinding = _blinding(sample.stage_of(target), sample.rows.label, within * scores.mass, j)
        return Choice(j, target, strength, blinding=blinding)
    if target == "all rows" or possible in WEIGHTED_TARGETS:
        strength *= possible == target  # unbounded, if the data cannot bear that target
    has_any = scores.mass @ (within * sample.rows.identified[:, j]) > 0
    return Choice(j, target, strength, is_trimmed=target == "trimmed rows" and bool(has_any))


def _blinding(
    stage: FirstStageRows, label: Values, weight: np.ndarray, j: int
) -> tuple[np.ndarray, np.ndarray]:
    left, right = (or_one(np.abs(part).max(axis=0)) for part in (stage.lever, stage.unshrunk))
    matrix = np.tensordot(weight, stage.response(), 1) / np.outer(left, right)
    solver = np.linalg.pinv(matrix) / np.outer(right, left)
    uplifts = solver @ ((weight * label) @ stage.lever)
    return solver, uplifts * (np.arange(len(solver)) != j)
