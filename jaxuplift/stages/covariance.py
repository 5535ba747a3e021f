"""The covariance of `fit`'s coefficients, from which pointwise intervals follow.

    Var f(x) = level + sandwich(x) + jackknife + 2·bias(x)² + f(x)² / strength²

The bias is the distance to the largest candidate, which smooths least. The last term is the error
of the first stage.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.sampling import FOLDS, sample_rows
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.candidates import CANDIDATES, weight_of
from jaxuplift.learner.noise import clip_bound
from jaxuplift.learner.regression import Regression, evaluate, feature_gram, out_of_fold
from jaxuplift.learner.screening import leading_columns
from jaxuplift.minimax.learned import Kernel
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING, clustered_variance, inverse
from jaxuplift.numerics.linalg import add_ridge, apply, dot, mean, ratio
from jaxuplift.numerics.passes import row_sums
from jaxuplift.numerics.values import Values, each, is_needed, pick, xp
from jaxuplift.stages.events import size_of_a_rare_event, unseen_variance
from jaxuplift.stages.own_effects import satterthwaite
from jaxuplift.stages.rows import CrossFit, ResidualRows

# Populations or clusters past this number share a sum, so that one program serves all tables. That
# only costs degrees of freedom, since they are independent.
_BUCKETS = 512
# The largest candidate is shrunk too, so its squared distance shows only part of the squared bias.
# With a factor of 1, wide tables and steep steps are covered under 90% of the time.
_BIAS_FACTOR = 2.0
_SAMPLE = 2048  # rows, over which the jackknife is pooled


class LevelVariance(NamedTuple):
    """Of the uplift's level, with a leading axis for the treatment."""

    variance: Values
    freedom: Values
    is_clustered: Values  # whether the clusters, and not the rows and own effects, gave it


class _ClusterSums(NamedTuple):
    """Of the scores w·d·e/σ² of each treatment's own lever d, over the whole table."""

    level: Values  # (treatments, clusters)
    shape: Values  # (treatments, buckets, features): of the clipped scores, times the features


class _Noise(NamedTuple):
    """The sample's residuals, as they show the noise of the table."""

    residual: Values  # e / √(1 - h), times √thinning
    standard: Values  # that over σ(x), clipped
    size: Values  # the root mean square of that
    bound: Values  # at which it was clipped, before any thinning


def pointwise_covariance(fitted: CrossFit, data: SeparateLabels) -> tuple[Values, Values]:
    """For each treatment, the covariance of the coefficients and its degrees of freedom."""
    rows = fitted.rows
    z, fold = pick((rows.features.z, rows.fold), sample_rows(rows.weight, _SAMPLE))
    noise = _noise_of(fitted)
    levers = _own_levers(rows).T
    by_cluster = _cluster_sums(fitted, noise, data.clusters) if data.clusters else None
    levels = each(
        lambda treatment: _level_variance(fitted, noise, treatment[0], treatment[1], data),
        (levers, by_cluster and by_cluster.level),
    )
    levels = data.design.level_variances(fitted, levels)
    shocks = data.design.shocks(fitted)

    def covariance(treatment: tuple[Regression, Values, Values, LevelVariance, Any]) -> Values:
        regression, lever, strength, level, clustered = treatment
        meat = _Meat(noise, shocks, clustered, level.is_clustered)
        sandwich = _sandwich(fitted, regression, lever, meat)
        constant = (np.arange(len(sandwich)) == 0) / regression.terms.kernel.intercept
        bias = regression.bias - evaluate(regression.terms, regression.bias, z).mean() * constant
        of_level = xp.sqrt(level.variance + _jackknife_variance(regression, z, fold)) * constant
        of_first_stage = regression.alpha() / xp.maximum(strength, 1)
        directions = xp.stack([of_level, _BIAS_FACTOR**0.5 * bias, of_first_stage])
        return sandwich + dot(directions.T, directions)

    strength = fitted.residualized.strength
    shapes = by_cluster and by_cluster.shape
    return each(
        covariance, (fitted.uplift.regressions, levers, strength, levels, shapes)
    ), levels.freedom


def _own_levers(rows: ResidualRows) -> Values:
    """The part of each treatment's lever that no other shares."""
    return rows.lever.information * apply(rows.lever.precision, rows.lever.value)


def _noise_of(fitted: CrossFit) -> _Noise:
    rows = fitted.rows
    residual = (rows.residual - fitted.uplift.calibration) / xp.sqrt(fitted.residualized.left())
    bound = clip_bound(residual / fitted.uplift.noise, rows.weight)
    thinned = fitted.residualized.source.thinning(rows.weight) ** 0.5
    standard = thinned * xp.clip(residual / fitted.uplift.noise, -bound, bound)
    return _Noise(thinned * residual, standard, xp.sqrt(mean(standard**2, rows.weight)), bound)


def _cluster_sums(fitted: CrossFit, noise: _Noise, clusters: int) -> _ClusterSums:
    """On the scale of the sample's counts, and with the scores of the shape in units of noise."""
    source = fitted.residualized.source
    regressions = fitted.uplift.regressions
    left = source.by_place(fitted.residualized.left())
    counts_per_mass = fitted.rows.weight.sum() / fitted.rows.mass().sum()
    size = noise.size
    bound = noise.bound

    def sums(rows: ResidualRows) -> _ClusterSums:
        cluster = rows.table.cluster
        assert cluster is not None
        z = rows.features.z
        sigma = xp.exp(each(lambda fit: xp.log(fit.noise(z)), regressions).mean(axis=0))
        standard = rows.residual / sigma / xp.sqrt(rows.table.from_places(left))
        levers = (counts_per_mass * rows.mass() / sigma)[:, None] * _own_levers(rows)
        kept = ratio(xp.clip(standard, -bound, bound), size)

        def of_shape(treatment: tuple[Regression, Values]) -> Values:
            regression, lever = treatment
            columns, kernel = _searched_kernel(regression)
            scores = ratio(regression.unit * lever, size) * kept
            return _bucket_sums(kernel, (z[:, columns], cluster % _BUCKETS), scores)

        level = group_sums(levers * standard[:, None], cluster, clusters).T
        return _ClusterSums(level, each(of_shape, (regressions, levers.T)))

    return source.sum(sums)


def _level_variance(
    fitted: CrossFit, noise: _Noise, lever: Values, by_cluster: Values | None, data: SeparateLabels
) -> LevelVariance:
    """That of a constant uplift by weighted least squares, from the raw residuals."""
    rows = fitted.rows
    effects = fitted.own_effects
    fixed = fitted.residualized.fixed
    weights = rows.weight * lever / fitted.uplift.noise**2
    information = dot(weights, lever)
    weights = ratio(weights, information)
    scores = weights * noise.residual
    exposure = xp.sum(group_sums(weights, fixed.population, len(fixed.basis)) ** 2)
    copies = xp.ones(len(weights)) if rows.table.copies is None else rows.table.copies
    unseen = unseen_variance(size_of_a_rare_event(rows.table), weights / copies, copies)
    variance = dot(scores, scores) + unseen + effects.spread * exposure
    freedom = satterthwaite(effects, exposure, variance)
    if by_cluster is None or rows.table.cluster is None:
        return LevelVariance(variance, freedom, xp.zeros((), bool))
    has_rows = group_sums(rows.weight, rows.table.cluster, data.clusters) > 0
    present = xp.sum(has_rows | (by_cluster != 0))
    clustered = clustered_variance(ratio(by_cluster, information), present)
    # The clusters see the populations' effects too, so the two are rivals and not terms.
    freedom = xp.minimum(freedom, present - 1)
    return LevelVariance(xp.maximum(clustered, variance), freedom, clustered > variance)


def _searched_kernel(regression: Regression) -> tuple[Values, Kernel]:
    """The columns that the fit leans on, and its kernel on those alone."""
    whole = regression.terms.kernel
    kept = leading_columns(regression.terms)
    slopes, rates = pick((whole.slopes, whole.rates), kept)
    return kept, whole._replace(slopes=slopes, rates=rates, centers=whole.centers[:, kept])


class _Meat(NamedTuple):
    """What is random in one treatment's scores."""

    noise: _Noise
    shocks: list[Values]  # by row: parts of the residual that a population shares
    by_cluster: Values | None  # (buckets, features)
    is_clustered: Values


def _sandwich(fitted: CrossFit, regression: Regression, lever: Values, random: _Meat) -> Values:
    """The Gaussian process's posterior covariance for the shape, with a robust meat.

    It counts as far as the stack uses the process, or cannot rule out a constant: then the data
    have not shown the shape, and the prior's range is all that is known of it.
    """
    rows = fitted.rows
    population = rows.table.population
    sigma = random.noise.size * fitted.uplift.noise
    lever = ratio(regression.unit * lever, sigma)
    kept, kernel = _searched_kernel(regression)
    z = rows.features.z[:, kept]

    def gram_of(multiplier: Values, weight: Values) -> Values:
        return feature_gram(kernel, (z, multiplier, 0 * multiplier), weight)[:-1, :-1]

    def by_population(shock: Values) -> Values:
        totals = _bucket_sums(
            kernel, (z, population % _BUCKETS), rows.weight * lever * ratio(shock, sigma)
        )
        return dot(totals.T, totals)

    information = gram_of(lever, rows.weight)
    scores = rows.weight * lever * ratio(random.noise.standard, random.noise.size)
    meat = gram_of(scores, xp.ones(len(z)))
    if random.by_cluster is not None:
        meat = xp.where(random.is_clustered, dot(random.by_cluster.T, random.by_cluster), meat)
    doubt = weight_of(regression.stack, "process") + len(CANDIDATES) * regression.stack[0]
    meat = doubt * add_ridge(meat, 1) + sum(map(by_population, random.shocks))
    spread = fitted.own_effects.spread
    if is_needed(spread > 0):
        # With a random sign, an effect is a cluster's score, and populations may share a bucket.
        sign = np.random.default_rng(0).choice([-1, 1], len(fitted.own_effects.misfit))
        meat = meat + by_population(xp.sqrt(spread) * xp.asarray(sign)[population])
    bread = inverse(add_ridge(information, 1 + ROUNDING * xp.diag(information)))
    # The intercept gives way so that the level, which has its own term, stays as it is.
    on_level = ratio(information[0], information[0, 0])
    shape = bread - xp.outer(np.arange(len(bread)) == 0, dot(on_level, bread))

    # The other slopes of a wide table are taken to be independent, and their columns of unit size.
    whole = regression.terms.kernel
    of_slopes = doubt / (1 + information[0, 0] * (whole.slopes / whole.intercept) ** 2)
    of_others = xp.pad(of_slopes, (1, len(kernel.mixing) + FOLDS))
    bumps = 1 + len(whole.slopes) + xp.arange(len(kernel.mixing))
    positions = xp.concatenate([xp.zeros(1, int), 1 + kept, bumps])
    placing = 1.0 * (xp.arange(len(of_others))[:, None] == positions[None])
    shape = dot(placing, shape)
    covariance = add_ridge(dot(dot(shape, meat), shape.T), of_others * (1 - placing.sum(axis=1)))
    return regression.unit**2 * covariance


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
