"""The lift of the whole treatment, from the fitted uplift and its scores.

    total = Σ π·f + Σ E[π | x]·(Γ - f)

That is the fitted uplift at each row's own rate, plus its score's correction.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.effects.lift import TESTED, Lift, relative_of, times
from jaxuplift.answers.effects.readout import Subject
from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.rows import Domain, ScoredRows
from jaxuplift.answers.scores.terms import Score, Term
from jaxuplift.data.source import PlaceSums, place_sums
from jaxuplift.numerics.groups import group_lines
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rows import ResidualRows


class Added(NamedTuple):
    """Values by row, or their weighted sums."""

    rows: Values  # 1 in the target
    rate: Values
    gain: Values  # the rate times the fitted uplift
    correction: Values  # the score's
    exposed: Values
    actual: Values  # the outcome, where the population is exposed


class _Rates(NamedTuple):
    """What gives the unshrunk rates at any outcome rows."""

    step: Values  # that of the rates' errors
    of_strata: np.ndarray  # (populations, treatments): what the strata's effects add

    def apply(self, rows: ResidualRows) -> np.ndarray:
        step = group_lines(self.step, (rows.first_stage.design, rows.first_stage.group))
        return np.asarray(rows.rates.own + step, float) + self.of_strata[rows.table.population]


def _fit_rates(scores: Scores) -> _Rates:
    """The strata's effects follow from each population's mean rate, which is known."""
    residualized = scores.fitted.residualized
    known = np.asarray(residualized.rates.first_stage.rate, float)
    within_strata = _Rates(residualized.rates.errors.step, 0 * known)
    if not residualized.fixed.strata.codes:
        return within_strata

    def sums(scored: ScoredRows) -> PlaceSums:
        rows = scored.rows
        weight = scored.mass * (rows.weight > 0)
        return place_sums(rows.table.population, len(known), weight, within_strata.apply(rows))

    return within_strata._replace(of_strata=known - scores.source.sum(sums).means())


class _Adding(NamedTuple):
    treatment: int
    domain: Domain
    rates: _Rates
    idle: Values  # by place: the part of E[π | x] with which the uplift cannot vary
    is_exposed: Values  # (populations,)

    def correction(self, scored: ScoredRows, rates: np.ndarray) -> Score:
        """Γ - f, times E[π | x], which says how much the uplift at x counts in the total."""
        rows = scored.rows
        j = self.treatment
        expected = rates - rows.first_stage.unshrunk - rows.table.from_places(self.idle)
        return scored.gamma(j).plus(-rows.uplift[:, j]).times(expected[:, j])

    def sums(self, scored: ScoredRows) -> Added:
        """By region and period."""
        rows = scored.rows
        rates = self.rates.apply(rows)
        rate = rates[:, self.treatment]
        exposed = self.is_exposed[rows.table.population]
        added = Added(
            rows=np.ones(len(rate)),
            rate=rate,
            gain=rate * rows.uplift[:, self.treatment],
            correction=self.correction(scored, rates).value,
            exposed=exposed,
            actual=exposed * np.asarray(rows.table.label, float),
        )
        weight = self.domain.kept(scored) * scored.mass
        return Added(*(scored.cell_sums(weight * values) for values in added))

    def terms(self, sums: Added, scored: ScoredRows) -> Iterator[Term]:
        """Those of the total and of the effect per unit, each as a mean over the rows.

        The rates are those of these very rows, so their scatter is no error.
        """
        uplift = scored.rows.uplift[:, self.treatment]
        per_unit = ratio(sums.gain + sums.correction, sums.rate)
        score = self.correction(scored, self.rates.apply(scored.rows))
        score = score.plus(ratio(sums.gain, sums.rows))
        unit = np.eye(score.on_rates.shape[1])[self.treatment]
        for on_rate in (uplift, uplift - per_unit):
            on_rates = score.on_rates + np.outer(on_rate, unit)
            yield self.domain.term(scored, score._replace(on_rates=on_rates))


def whole_lift(scores: Scores, treatment: int, level: float) -> tuple[Lift, Added]:
    """The lift, and the sums behind it by region and period."""
    residualized = scores.fitted.residualized
    rows = residualized.rows
    domain = scores.domain([treatment])
    rates = _fit_rates(scores)
    idle = scores.data.design.idle_rates(scores, rates.apply(rows) - rows.first_stage.unshrunk)
    is_exposed = residualized.rates.first_stage.rate[:, treatment] != 0
    state = _Adding(treatment, domain, rates, scores.source.by_place(idle), is_exposed)
    by_cell = scores.source.sum(state.sums)
    sums = Added(*map(np.sum, by_cell))

    target = TESTED if domain.target == "all rows" else domain.target
    measured = scores.measured(functools.partial(state.terms, sums), level)
    total, per_unit = (estimate._replace(target=target) for estimate, _ in measured)
    total = times(total, sums.rows)
    per_unit = times(per_unit, ratio(sums.rows, sums.rate)).on_a_curve(scores.bends()[treatment])
    if residualized.has_small_strata():  # a weighted average times the rows is no total
        total = total.unbounded()
    relative = relative_of(total, float(sums.actual))
    subject = Subject("outcome", scores.data.encoding.treatments[treatment], float(sums.rate))
    return Lift(total, per_unit, relative, subject=subject), by_cell
