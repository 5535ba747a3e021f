"""E[y | x], out of fold. Whatever it misses is noise in every estimate of the uplift."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.sampling import FOLDS
from jaxuplift.data.source import Source
from jaxuplift.data.tables import Table
from jaxuplift.learner.candidates import weight_of
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Regression, out_of_fold, regress
from jaxuplift.learner.rules import RULES
from jaxuplift.numerics.fixed_effects import factors
from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import as_counts, dot, mean, ratio
from jaxuplift.numerics.values import Values, each, is_needed, xp
from jaxuplift.stages.effects import ConfoundingColumns, FixedEffects, Line, effects_on

# The first fit suits many linear terms and wild rows. The second suits many steps and steep tails.
# What a longer search would add is a small part of the outcome's noise.
_FIRST = Effort(kernel_steps=5, max_rules=5, search_rows=CAPACITY, after_line=True, robust=True)
_SECOND = Effort(kernel_steps=4, max_rules=RULES, search_rows=CAPACITY)
_HAS_STEPS = 0.5  # the weight of rules in the first fit, from which a second is worth its time


class Baseline(NamedTuple):
    """Two fits of the learner, and the part of the way from the first to the second."""

    first: Regression
    second: Regression | None = None
    part: Values = np.zeros(())

    def apply(self, z: Values, fold: Values) -> Values:
        first = out_of_fold(self.first, z, fold)
        if self.second is None:
            return first
        return first + self.part * (out_of_fold(self.second, z, fold) - first)


def fit_baseline(
    columns: Columns, label: Values, weight: Values, fold: Values
) -> tuple[Baseline, Values]:
    """E[label | x], and its held-out values at these rows."""
    first = regress(columns, label, 1.0, weight, fold, _FIRST)
    has_steps = weight_of(first.regression.stack, "rules") > _HAS_STEPS
    if not is_needed(has_steps):
        return Baseline(first.regression), first.held_out
    second = regress(columns, label, 1.0, weight, fold, _SECOND)
    change = second.held_out - first.held_out
    part = has_steps * _helpful(change, label - first.held_out, weight)
    return Baseline(first.regression, second.regression, part), first.held_out + part * change


class OutcomeRows(NamedTuple):
    """What the residual outcome is made from."""

    rows: Table  # counted
    personal: Columns  # without those of whole populations
    fold: Values


class _StratumSlopes(NamedTuple):
    """In each level of one stratum, without each fold in turn."""

    slopes: Values  # (levels·folds, columns)
    intercepts: Values

    def apply(self, given: OutcomeRows, stratum: int) -> Values:
        assert given.rows.strata is not None
        position = given.rows.strata[:, stratum] * FOLDS + given.fold
        return xp.sum(self.slopes[position] * given.personal.z, axis=1) + self.intercepts[position]


class _Learned(NamedTuple):
    """The baseline of a cross-section, when the user has supplied none."""

    line: Line
    effects: Values  # by place
    baseline: Baseline
    slopes: tuple[_StratumSlopes, ...]

    def residual(self, given: OutcomeRows) -> Values:
        rows, personal, fold = given
        left = self.line.removed(rows.label, personal.z, rows) - rows.from_places(self.effects)
        left = left - self.baseline.apply(personal.z, fold)
        return left - sum(slopes.apply(given, j) for j, slopes in enumerate(self.slopes))


class _Supplied(NamedTuple):
    effects: Values  # by place: those of any strata, which take up the mean's level too

    def residual(self, given: OutcomeRows) -> Values:
        assert given.rows.mean is not None
        return given.rows.label - given.rows.mean - given.rows.from_places(self.effects)


class ResidualOutcome(NamedTuple):
    """ỹ: the outcome less its baseline, and less what fixed effects and a line find in the rest."""

    baseline: _Learned | _Supplied
    line: Line
    effects: Values  # by place

    def apply(self, given: OutcomeRows) -> Values:
        left = self.line.removed(self.baseline.residual(given), given.personal.z, given.rows)
        return left - given.rows.from_places(self.effects)


def fit_residual_outcome(
    source: Source[Any], given: OutcomeRows, many: ConfoundingColumns
) -> tuple[ResidualOutcome, Values]:
    """The state, and the sample's ỹ."""
    rows = given.rows
    baseline: _Learned | _Supplied
    if rows.mean is None:
        baseline, left = _fit_learned(source, given, many)
    else:
        left = many.fixed.strata.residuals(rows.label - rows.mean)
        baseline = _Supplied(source.by_place(rows.label - rows.mean - left))
    line = many.fit_line(source, left)
    left = line.removed(left, many.z, rows)
    effects = many.fixed.fitted(left)
    return ResidualOutcome(baseline, line, source.by_place(effects)), left - effects


def _fit_learned(
    source: Source[Any], given: OutcomeRows, many: ConfoundingColumns
) -> tuple[_Learned, Values]:
    rows, personal, fold = given
    line = many.fit_line(source, rows.label)
    left = line.removed(rows.label, personal.z, rows)
    # The effects may dwarf the rest, and be noise to the learner.
    effects = effects_on(personal.z, left, many.fixed)
    left = left - effects
    baseline, held_out = fit_baseline(personal, left, rows.weight, fold)
    left = left - held_out
    slopes, of_strata = _fit_strata_slopes(given, left, many.fixed)
    return _Learned(line, source.by_place(effects), baseline, slopes), left - of_strata


def _helpful(change: Values, residual: Values, weight: Values) -> Values:
    """The part of a held-out change that lowers the loss most."""
    return xp.clip(ratio(dot(weight, change * residual), dot(weight, change**2)), 0, 1)


def _fit_strata_slopes(
    given: OutcomeRows, label: Values, fixed: FixedEffects
) -> tuple[tuple[_StratumSlopes, ...], Values]:
    """Each stratum's own slopes on x, and what they add to the baseline that has left `label`."""
    fits = []
    added = 0 * label
    residual = fixed.residuals(label) if fixed.strata.codes else label
    for j in range(len(fixed.strata.codes)):
        whole = _StratumSlopes(
            *_random_slopes(given.personal.z, residual - added, fixed, j, given.fold)
        )
        change = whole.apply(given, j)
        part = _helpful(change, residual - added, fixed.weight)
        fits.append(_StratumSlopes(part * whole.slopes, part * whole.intercepts))
        added = added + part * change
    return tuple(fits), added


def _random_slopes(
    z: Values, residual: Values, fixed: FixedEffects, j: int, fold: Values
) -> tuple[Values, Values]:
    """The slopes and the intercept in each level of one stratum, without each fold in turn.

    They come from empirical Bayes, a column at a time. They are fitted within the populations, so
    that they take up nothing that follows the lever, and within the folds: in a thin stratum, a
    mean over all of them would carry a row's own outcome into its prediction.
    """
    weight = as_counts(fixed.weight)
    strata = fixed.strata
    level = strata.codes[j]
    count = len(strata.totals[j])
    cell = row_codes(xp.column_stack([fixed.population, level, fold]))
    cells = factors([cell], [len(level)], weight)
    size = xp.sqrt(mean(residual**2, weight))
    residual = ratio(residual, size)

    def on_column(values: Values) -> tuple[Values, Values]:
        column = xp.asarray(values[:, None], float)
        within = (column - cells.means(column, 0))[:, 0]
        within = within * (xp.abs(within) > ROUNDING)
        cross, square = (
            group_sums(weight * within * v, level * FOLDS + fold, count * FOLDS).reshape(-1, FOLDS)
            for v in (residual, within)
        )
        other_cross, other_square = (s.sum(axis=1, keepdims=True) - s for s in (cross, square))
        # Products across the folds hold no noise, so this is unbiased for the slopes' variance.
        prior = xp.maximum(ratio(xp.sum(cross * other_cross), xp.sum(square * other_square)), 0)
        slope = size * prior * other_cross / (1 + prior * other_square)
        sums = group_sums(strata.weight[:, None] * column, level, count)
        return slope.ravel(), -(slope * ratio(sums, strata.totals[j][:, None])).ravel()

    slopes, intercepts = each(on_column, z.T)
    return slopes.T, intercepts.sum(axis=0)
