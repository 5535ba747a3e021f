"""The lift of the whole treatment, from the fitted uplift and its scores."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.answers.lift_report import Lift, band_of, relative_of, series_of, times
from jaxuplift.answers.panel import TESTED
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.terms import Score, Term
from jaxuplift.numerics.groups import group_lines, group_sums
from jaxuplift.numerics.linalg import normalised, ratio
from jaxuplift.numerics.values import Values


class _Added(NamedTuple):
    """Values by row, or their weighted sums."""

    rows: Any  # 1 in the target
    rate: Any
    gain: Any  # the rate times the fitted uplift
    correction: Any  # the score's, at E[π | x]
    exposed: Any
    actual: Any  # the outcome, where the population is exposed


def whole_lift(scores: Scores, treatment: int, level: float) -> Lift:
    """Σ π·u: the fitted uplift at each row's own rate, plus its score's correction at E[π | x]."""
    target = TESTED if (found := scores.domain([treatment])[0]) == "all rows" else found
    of_strata = _rates_of_strata(scores)
    by_cell = scores.total(lambda scores: _added_sums(scores, treatment, of_strata))
    sums = _Added(*by_cell.sum(axis=0))
    slope = ratio(sums.gain + sums.correction, sums.rate)

    def terms(scores: Scores) -> Iterator[Term]:
        """The rates are those of these very rows, so their scatter is no error."""
        fitted, kept = scores.fitted, scores.domain([treatment])[1]
        rates = _rates(scores) + of_strata[scores.population]
        score = _correction(scores, treatment, rates).plus(ratio(sums.gain, sums.rows))
        unit, strength = np.eye(len(fitted.rows.strength))[treatment], fitted.rows.strength
        for factor in (
            fitted.pilot.uplift[:, treatment],
            fitted.pilot.uplift[:, treatment] - slope,
        ):
            own = score._replace(on_rates=score.on_rates + np.outer(factor, unit))
            yield Term(own, kept, target, float(strength[treatment]))

    total, per_unit = (found.estimate for found in scores.measured(terms, level))
    total, per_unit = times(total, sums.rows), times(per_unit, ratio(sums.rows, sums.rate))
    if scores.fitted.rows.has_small_strata():  # a weighted average times the rows is no total
        total = total.unbounded()
    lifted = Lift(total, per_unit, relative_of(total, sums.actual))
    if (panel := scores.fitted.rows.panel) is None:
        return lifted
    cells = _Added(*by_cell.T.reshape(-1, *panel.grid.size.shape))
    actual, doses, gains = (
        np.sum(part * (cells.exposed > 0), axis=0)
        for part in (cells.actual, cells.rate, cells.gain)
    )
    gains = gains + (total.value - gains.sum()) * normalised(doses)
    counts = np.sum(cells.exposed > 0, axis=0)
    columns = counts, actual, actual - gains, doses, np.cumsum(gains), *band_of(total, gains)
    return dataclasses.replace(lifted, series=series_of(scores.data, panel.grid, *columns))


def _added_sums(scores: Scores, treatment: int, of_strata: np.ndarray) -> np.ndarray:
    """Those of `_Added` in each cell."""
    rows, weight = scores.fitted.rows, scores.domain([treatment])[1]
    rates = _rates(scores) + of_strata[scores.population]
    exposed = rows.rates.first_stage.rate[scores.population, treatment] != 0
    values = _Added(
        np.ones(len(rates)),
        rates[:, treatment],
        rates[:, treatment] * scores.fitted.pilot.uplift[:, treatment],
        np.asarray(_correction(scores, treatment, rates).value),
        exposed,
        exposed * np.asarray(scores.data.outcome_table().label, float),
    )
    sums = scores.cell_sums((weight * scores.mass)[:, None] * np.column_stack(values))
    return sums.reshape(-1, len(values))


def _correction(scores: Scores, treatment: int, rates: np.ndarray) -> Score:
    """Γ - f, times E[π | x], which says how much the uplift at x counts in the total."""
    rows = scores.fitted.rows
    expected = rates - rows.first_stage.unshrunk

    def set_aside() -> Values:
        if rows.panel is not None:
            return rows.panel.treatment - rows.first_stage.unshrunk
        features = len(scores.data.encoding.names)
        if (~rows.columns.nonlinear & rows.columns.z.any(axis=0))[:features].any():
            return 0 * expected
        # The uplift does not vary with a control, and a region's size as a weight would add noise.
        return rows.fixed.fitted(expected) - rows.fixed.strata.fitted(expected)

    expected = expected - scores.parameters.by_place("effects on E[π | x]", set_aside)
    uplift = scores.fitted.pilot.uplift[:, treatment]
    return scores.gamma(treatment).plus(-uplift).times(expected[:, treatment])


def _rates(scores: Scores) -> np.ndarray:
    """The unshrunk rates at the outcome rows, less any strata's effects."""
    rows, stage = scores.fitted.rows, scores.fitted.rows.first_stage
    step = group_lines(rows.rates.errors.step, (stage.design, stage.group))
    return np.asarray(rows.row_rates.own + step, float)


def _rates_of_strata(scores: Scores) -> np.ndarray:
    """What those effects add in each population, whose mean rate is known."""
    known = np.asarray(scores.fitted.rows.rates.first_stage.rate, float)
    if not scores.fitted.rows.fixed.strata.codes:
        return 0 * known

    def sums(scores: Scores) -> np.ndarray:
        weight = (scores.mass * (scores.fitted.rows.weight > 0))[:, None]
        return group_sums(
            np.hstack([weight, weight * _rates(scores)]), scores.population, len(known)
        )

    total, rates = np.hsplit(scores.total(sums), [1])
    return known - ratio(rates, total)
