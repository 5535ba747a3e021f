"""The covariance of `fit`'s coefficients, from which pointwise intervals follow.

    Var f(x) = level + sandwich(x) + jackknife + 2·bias(x)² + f(x)² / strength²

The bias is the distance to the largest candidate, which smooths least. The last term is the error
of the first stage.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuplift.data.inputs import inputs
from jaxuplift.data.sampling import FOLDS, sample_rows
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.candidates import CANDIDATES, weight_of
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.noise import clipped
from jaxuplift.learner.regression import Regression, evaluate, feature_gram, out_of_fold
from jaxuplift.learner.screening import leading_columns
from jaxuplift.minimax.learned import Kernel
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING, clustered_variance, inverse
from jaxuplift.numerics.linalg import add_ridge, apply, dot, mean, ratio
from jaxuplift.numerics.passes import row_sums
from jaxuplift.numerics.values import Values, each, is_needed, local, pick, xp
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.effects import satterthwaite
from jaxuplift.uplift.events import size_of_a_rare_event, unseen_variance

# Populations or clusters past this number share a sum, so that one program serves all tables. That
# only costs degrees of freedom, since they are independent.
_BUCKETS = 512
# The largest candidate is shrunk too, so its squared distance shows only part of the squared bias.
# With a factor of 1, wide tables and steep steps are covered under 90% of the time.
_BIAS_FACTOR = 2.0
_SAMPLE = 2048  # rows, over which the jackknife is pooled


class _Level(NamedTuple):
    variance: Values
    freedom: Values
    is_clustered: Values  # whether the clusters, and not the rows and own effects, gave it


def pointwise_covariance(
    fitted: CrossFit, columns: Columns, data: SeparateLabels
) -> tuple[Values, Values]:
    """For each treatment, the covariance and its degrees of freedom."""
    rows = fitted.rows
    z, fold = pick((columns.z, rows.fold), sample_rows(rows.weight, _SAMPLE))
    own_levers = rows.lever.information * apply(rows.lever.precision, rows.lever.value)

    def one(treatment: tuple[Regression, Values, Values, _Level]) -> tuple[Values, Values]:
        regression, lever, strength, level = treatment
        sandwich = _sandwich(fitted, regression, columns.z, lever, level.is_clustered, data)
        constant = (np.arange(len(sandwich)) == 0) / regression.terms.kernel.intercept
        bias = regression.bias - evaluate(regression.terms, regression.bias, z).mean() * constant
        jackknife = _jackknife_variance(regression, z, fold)
        size = regression.alpha() / xp.maximum(strength, 1)
        directions = xp.stack(
            [xp.sqrt(level.variance + jackknife) * constant, _BIAS_FACTOR**0.5 * bias, size]
        )
        return sandwich + dot(directions.T, directions), level.freedom

    if rows.panel is None:
        levels = each(lambda lever: _level_variance(fitted, lever, data), own_levers.T)
    else:
        levels = each(lambda cells: _panel_level(fitted, cells), rows.panel.whole.contrasts)
    return each(one, (fitted.pilot.regressions, own_levers.T, rows.strength, levels))


def _panel_level(fitted: CrossFit, contrast: np.ndarray) -> _Level:
    assert fitted.rows.panel is not None
    errors = fitted.rows.panel.errors(contrast, fitted.pilot.residual, fitted.pilot.uplift)
    # These intervals are symmetric, so they take the longer reach of a 95% one on both sides.
    critical = special.stdtrit(errors.freedom, 0.975)
    variance = (max(errors.reach(critical)) / critical) ** 2
    return _Level(*map(np.asarray, (variance, errors.freedom, False)))


def _level_variance(fitted: CrossFit, lever: Values, data: SeparateLabels) -> _Level:
    """That of a constant uplift by weighted least squares, from the raw residuals."""
    rows, pilot, cluster = fitted.rows, fitted.pilot, local(data.outcome_table().cluster)
    weights = rows.weight * lever / pilot.noise**2
    weights = ratio(weights, dot(weights, lever))
    scores = weights * pilot.residual / xp.sqrt(rows.left())
    exposure = xp.sum(group_sums(weights, rows.fixed.population, len(rows.fixed.basis)) ** 2)
    outcomes = inputs(data, "outcomes")
    copies = xp.ones(len(weights)) if outcomes.copies is None else outcomes.copies
    unseen = unseen_variance(size_of_a_rare_event(outcomes), weights / copies, copies)
    variance = dot(scores, scores) + unseen + fitted.effects.spread * exposure
    freedom = satterthwaite(fitted.effects, exposure, variance)
    if cluster is None:
        return _Level(variance, freedom, xp.zeros((), bool))
    present = xp.sum(group_sums(rows.weight, cluster, data.clusters) > 0)
    totals = group_sums(scores, cluster, data.clusters)
    clustered = clustered_variance(totals, present)
    # The clusters see the populations' effects too, so the two are rivals and not terms.
    freedom = xp.minimum(freedom, present - 1)
    return _Level(xp.maximum(clustered, variance), freedom, clustered > variance)


def _sandwich(
    fitted: CrossFit,
    regression: Regression,
    z: Values,
    lever: Values,
    is_clustered: Values,
    data: SeparateLabels,
) -> Values:
    """The Gaussian process's posterior covariance for the shape, with a robust meat.

    It counts as far as the stack uses the process, or cannot rule out a constant: then the data
    have not shown the shape, and the prior's range is all that is known of it.
    """
    rows, pilot, cluster = fitted.rows, fitted.pilot, local(data.outcome_table().cluster)
    residual = clipped(pilot.residual / pilot.noise / xp.sqrt(rows.left()), rows.weight)
    size = xp.sqrt(mean(residual**2, rows.weight))
    lever = ratio(regression.unit * lever, size * pilot.noise)
    scores, whole = rows.weight * lever * ratio(residual, size), regression.terms.kernel
    kept = leading_columns(regression.terms)
    z = z[:, kept]
    kernel = whole._replace(
        slopes=whole.slopes[kept], rates=whole.rates[kept], centers=whole.centers[:, kept]
    )

    def gram_of(multiplier: Values, weight: Values) -> Values:
        return feature_gram(kernel, (z, multiplier, 0 * multiplier), weight)[:-1, :-1]

    information, meat = gram_of(lever, rows.weight), gram_of(scores, xp.ones(len(z)))
    if cluster is not None:
        meat = xp.where(is_clustered, _clustered_gram(kernel, z, scores, cluster), meat)
    doubt = weight_of(regression.stack, "process") + len(CANDIDATES) * regression.stack[0]
    meat = doubt * add_ridge(meat, 1)
    if is_needed(fitted.effects.spread > 0):
        # With a random sign, an effect is a cluster's score, and populations may share a bucket.
        population = rows.fixed.population
        sign = xp.asarray(np.random.default_rng(0).choice([-1, 1], len(rows.fixed.basis)))
        effect = ratio(xp.sqrt(fitted.effects.spread) * sign[population], size * pilot.noise)
        meat = meat + _clustered_gram(kernel, z, rows.weight * lever * effect, population)
    if rows.panel is not None:  # a region's shocks move the shape along columns that describe it
        grid = rows.panel.grid
        shock = ratio(grid.at_rows(grid.means(pilot.residual)), size * pilot.noise)
        meat = meat + _clustered_gram(kernel, z, rows.weight * lever * shock, rows.fixed.population)

    bread = inverse(add_ridge(information, 1 + ROUNDING * xp.diag(information)))
    # The intercept gives way so that the level, which has its own term, stays as it is.
    on_level = ratio(information[0], information[0, 0])
    shape = bread - xp.outer(np.arange(len(bread)) == 0, dot(on_level, bread))
    # The other slopes of a wide table are taken to be independent, and their columns of unit size.
    own = doubt / (1 + information[0, 0] * (whole.slopes / whole.intercept) ** 2)
    own = xp.pad(own, (1, len(kernel.mixing) + FOLDS))
    places = xp.concatenate(
        [xp.zeros(1, int), 1 + kept, 1 + len(whole.slopes) + xp.arange(len(kernel.mixing))]
    )
    place = 1.0 * (xp.arange(len(own))[:, None] == places[None])
    shape = dot(place, shape)
    covariance = add_ridge(dot(dot(shape, meat), shape.T), own * (1 - place.sum(axis=1)))
    return regression.unit**2 * covariance


def _clustered_gram(kernel: Kernel, z: Values, scores: Values, cluster: Values) -> Values:
    """The Gram matrix of each cluster's sum of the kernel's features times the scores."""
    totals = _bucket_sums(kernel, (z, cluster % _BUCKETS), scores)
    return dot(totals.T, totals)


@row_sums()
def _bucket_sums(kernel: Kernel, rows: tuple[Values, Values], weight: Values) -> Values:
    z, bucket = rows
    return group_sums(kernel(z) * weight[:, None], bucket, _BUCKETS)


def _jackknife_variance(regression: Regression, z: Values, fold: Values) -> Values:
    """The delete-a-fold jackknife of the shape, which shows the error of the rules' search.

    Four folds say little at any one x, so it is pooled over the rows.
    """
    apart = regression._replace(coefficients=regression.coefficients - regression.alpha()[None])
    values = xp.asarray(out_of_fold(apart, z, fold), float)
    levels = ratio(group_sums(values, fold, FOLDS), group_sums(xp.ones(_SAMPLE), fold, FOLDS))
    return (FOLDS - 1) * xp.mean((values - levels[fold]) ** 2)
