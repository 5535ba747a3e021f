"""E[y | x], out of fold. Whatever it misses is noise in every estimate of the uplift."""

import numpy as np

from jaxuplift.arrays.factors import factors
from jaxuplift.arrays.groups import group_sums, row_codes
from jaxuplift.arrays.linalg import as_counts, dot, mean, ratio
from jaxuplift.arrays.values import Values, is_needed, iterate, xp
from jaxuplift.learner.candidates import weight_of
from jaxuplift.learner.problem import CAPACITY, FOLDS
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.rules import RULES
from jaxuplift.learner.scaling import Columns
from jaxuplift.lever.fixed_effects import FixedEffects

# The first fit suits many linear terms and wild rows. The second suits many steps and steep tails.
# What a longer search would add is a small part of the outcome's noise.
_FIRST = Effort(kernel_steps=5, max_rules=5, search_rows=CAPACITY, after_line=True, robust=True)
_SECOND = Effort(kernel_steps=4, max_rules=RULES, search_rows=CAPACITY)
_HAS_STEPS = 0.5  # the weight of rules in the first fit, from which a second is worth its time


def fit_baseline(columns: Columns, label: Values, weight: Values, fold: Values) -> Values:
    first = regress(columns, label, 1.0, weight, fold, _FIRST)
    has_steps = weight_of(first.regression.stack, "rules") > _HAS_STEPS
    if not is_needed(has_steps):
        return first.held_out
    change = regress(columns, label, 1.0, weight, fold, _SECOND).held_out - first.held_out
    return first.held_out + has_steps * _stacked(change, label - first.held_out, weight)


def _stacked(change: Values, residual: Values, weight: Values) -> Values:
    """As much of a held-out change as lowers the loss."""
    return xp.clip(ratio(dot(weight, change * residual), dot(weight, change**2)), 0, 1) * change


def strata_slopes(z: Values, residual: Values, fixed: FixedEffects, fold: Values) -> Values:
    """What each stratum's own slopes on x add to the baseline, out of fold."""
    found = 0 * residual
    for j in range(len(fixed.strata.codes)):
        change = _random_slopes(z, residual - found, fixed, j, fold)
        found = found + _stacked(change, residual - found, fixed.weight)
    return found


def _random_slopes(
    z: Values, residual: Values, fixed: FixedEffects, j: int, fold: Values
) -> Values:
    """Empirical Bayes, a column at a time, in the levels of one stratum.

    They are fitted within the populations, so that they take up nothing that follows the lever.
    """
    weight, strata = as_counts(fixed.weight), fixed.strata
    level, count = strata.codes[j], len(strata.totals[j])
    pairs = factors([row_codes(xp.column_stack([fixed.population, level]))], [len(level)], weight)
    residual = ratio(residual, size := xp.sqrt(mean(residual**2, weight)))

    def add_column(state: tuple[Values, Values]) -> tuple[Values, Values]:
        i, total = state
        column = xp.asarray(z[:, i, None], float)
        within = (column - pairs.means(column, 0))[:, 0]
        cross, square = (
            group_sums(weight * within * v, level * FOLDS + fold, count * FOLDS).reshape(-1, FOLDS)
            for v in (residual, within)
        )
        other_cross, other_square = (s.sum(axis=1, keepdims=True) - s for s in (cross, square))
        # Products across the folds hold no noise, so this is unbiased for the slopes' variance.
        prior = xp.maximum(ratio(xp.sum(cross * other_cross), xp.sum(square * other_square)), 0)
        slope = prior * other_cross / (1 + prior * other_square)
        return i + 1, total + slope[level, fold] * (column - strata.means(column, j))[:, 0]

    return size * iterate(add_column, (xp.zeros((), np.int32), 0 * residual), z.shape[1])[1]
