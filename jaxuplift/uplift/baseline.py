"""E[y | x], out of fold. Whatever it misses is noise in every estimate of the uplift."""

from collections.abc import Callable

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.candidates import weight_of
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, held_out, regress
from jaxuplift.learner.rules import RULES
from jaxuplift.lever.fixed_effects import FixedEffects
from jaxuplift.numerics.fixed_effects import factors
from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import as_counts, dot, mean, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, each, is_needed, xp

# The first fit suits many linear terms and wild rows. The second suits many steps and steep tails.
# What a longer search would add is a small part of the outcome's noise.
_FIRST = Effort(kernel_steps=5, max_rules=5, search_rows=CAPACITY, after_line=True, robust=True)
_SECOND = Effort(kernel_steps=4, max_rules=RULES, search_rows=CAPACITY)
_HAS_STEPS = 0.5  # the weight of rules in the first fit, from which a second is worth its time


def fit_baseline(
    columns: Columns,
    label: Values,
    weight: Values,
    fold: Values,
    parameters: Parameters | None = None,
) -> Values:
    parameters = parameters or Parameters()

    def fitted(effort: Effort) -> Callable[[], Fit]:
        return lambda: regress(columns, label, 1.0, weight, fold, effort)

    first = held_out(parameters, "baseline", fitted(_FIRST), columns.z, fold)
    has_steps = weight_of(parameters.of_table["baseline"].stack, "rules") > _HAS_STEPS
    if not is_needed(has_steps):
        return first
    change = held_out(parameters, "baseline's steps", fitted(_SECOND), columns.z, fold) - first
    part = parameters.overall("part of the steps", lambda: _helpful(change, label - first, weight))
    return first + has_steps * part * change


def _helpful(change: Values, residual: Values, weight: Values) -> Values:
    """The part of a held-out change that lowers the loss most."""
    return xp.clip(ratio(dot(weight, change * residual), dot(weight, change**2)), 0, 1)


def strata_slopes(
    z: Values,
    label: Values,
    fixed: FixedEffects,
    levels: Values,
    fold: Values,
    parameters: Parameters,
) -> Values:
    """What each stratum's own slopes on x add to the baseline that has left `label`."""
    residual, found = parameters.unkept(lambda: fixed.residuals(label)), 0 * label

    def added(j: int, found: Values) -> Values:
        name = f"slopes in stratum {j}"
        slopes, intercepts = parameters.overall(
            name, lambda: _random_slopes(z, residual - found, fixed, j, fold)
        )
        own = levels[:, j] * FOLDS + fold
        change = xp.sum(slopes[own] * z, axis=1) + intercepts[own]
        return change * parameters.overall(
            f"part of the {name}", lambda: _helpful(change, residual - found, fixed.weight)
        )

    for j in range(levels.shape[1]):
        found = found + added(j, found)
    return found


def _random_slopes(
    z: Values, residual: Values, fixed: FixedEffects, j: int, fold: Values
) -> tuple[Values, Values]:
    """The slopes and the intercept in each level of one stratum, without each fold in turn.

    They come from empirical Bayes, a column at a time. They are fitted within the populations, so
    that they take up nothing that follows the lever, and within the folds: in a thin stratum, a
    mean over all of them would carry a row's own outcome into its prediction.
    """
    weight, strata = as_counts(fixed.weight), fixed.strata
    level, count = strata.codes[j], len(strata.totals[j])
    cell = row_codes(xp.column_stack([fixed.population, level, fold]))
    cells = factors([cell], [len(level)], weight)
    residual = ratio(residual, size := xp.sqrt(mean(residual**2, weight)))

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
