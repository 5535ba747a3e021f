"""The covariance of `fit`'s coefficients, from which pointwise intervals follow.

    Var f(x) = level + sandwich(x) + jackknife + bias(x)² + f(x)² / strength²

The bias is the distance to the largest candidate, which smooths least. The last term is the error
of the first stage.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import add_ridge, dot, gram, mean, ratio
from jaxuplift.arrays.matrices import apply, inverse
from jaxuplift.arrays.passes import row_sums
from jaxuplift.arrays.values import Values, each, local, pick, xp
from jaxuplift.data.sampling import sample_rows
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.candidates import CANDIDATES, weight_of
from jaxuplift.learner.noise import clipped
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.regression import Regression, evaluate, out_of_fold
from jaxuplift.learner.scaling import Columns
from jaxuplift.models.learned import Kernel
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.effects import satterthwaite

# Populations or clusters past this number share a sum, so that one program serves all tables. That
# only costs degrees of freedom, since they are independent.
_BUCKETS = 512
_SAMPLE = 2048  # rows, over which the jackknife is pooled


class _Level(NamedTuple):
    variance: Values
    freedom: Values
    is_clustered: Values  # whether the clusters, and not the rows and own effects, gave it


class _Sums(NamedTuple):
    """Over the rows, for the kernel's features times the lever over the noise."""

    information: Values
    scatter: Values  # of the rows' scores
    by_population: Values  # the weights on the outcomes, with a random sign for each population
    by_cluster: Values | None  # the scores


def pointwise_covariance(
    fitted: CrossFit, columns: Columns, data: SeparateLabels
) -> tuple[Values, Values]:
    """For each treatment, the covariance and its degrees of freedom."""
    rows = fitted.rows
    z, fold = pick((columns.z, rows.fold), sample_rows(rows.weight, _SAMPLE))
    own_levers = rows.lever.information * apply(rows.lever.precision, rows.lever.value)

    def one(treatment: tuple[Regression, Values, Values]) -> tuple[Values, Values]:
        regression, lever, strength = treatment
        level = _level_variance(fitted, lever, data)
        sandwich = _sandwich(fitted, regression, columns.z, lever, level.is_clustered, data)
        constant = (np.arange(len(sandwich)) == 0) / regression.terms.kernel.intercept
        bias = regression.bias - evaluate(regression.terms, regression.bias, z).mean() * constant
        jackknife = _jackknife_variance(regression, z, fold)
        size = regression.alpha() / xp.maximum(strength, 1)
        directions = xp.stack([xp.sqrt(level.variance + jackknife) * constant, bias, size])
        return sandwich + dot(directions.T, directions), level.freedom

    return each(one, (fitted.pilot.regressions, own_levers.T, rows.strength))


def _level_variance(fitted: CrossFit, lever: Values, data: SeparateLabels) -> _Level:
    """That of a constant uplift by weighted least squares, from the raw residuals."""
    rows, pilot, cluster = fitted.rows, fitted.pilot, local(data.outcome_table().cluster)
    weights = rows.weight * lever / pilot.noise**2
    weights = ratio(weights, dot(weights, lever))
    scores = weights * pilot.residual
    exposure = xp.sum(group_sums(weights, rows.fixed.population, len(rows.fixed.basis)) ** 2)
    variance = dot(scores, scores) + fitted.effects.spread * exposure
    freedom = satterthwaite(fitted.effects, exposure, variance)
    if cluster is None:
        return _Level(variance, freedom, xp.zeros((), bool))
    present = xp.sum(group_sums(rows.weight, cluster, data.clusters) > 0)
    totals = group_sums(scores, cluster, data.clusters)
    clustered = dot(totals, totals) * present / xp.maximum(present - 1, 1)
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
    rows, pilot, table = fitted.rows, fitted.pilot, local(data.outcome_table())
    residual = clipped(pilot.residual / pilot.noise, rows.weight)
    size = xp.sqrt(mean(residual**2, rows.weight))
    sign = np.random.default_rng(0).choice([-1, 1], len(rows.fixed.basis))
    by_row = (
        ratio(regression.unit * lever, size * pilot.noise),
        ratio(residual, size),
        ratio(
            xp.sqrt(fitted.effects.spread) * xp.asarray(sign)[table.population], size * pilot.noise
        ),
    )
    sums = _sums(
        regression.terms.kernel, (z, *by_row, table.population, table.cluster), rows.weight
    )

    scatter = sums.scatter
    if sums.by_cluster is not None:
        scatter = xp.where(is_clustered, dot(sums.by_cluster.T, sums.by_cluster), scatter)
    doubt = weight_of(regression.stack, "process") + len(CANDIDATES) * regression.stack[0]
    meat = doubt * add_ridge(scatter, 1) + dot(sums.by_population.T, sums.by_population)
    bread = inverse(add_ridge(sums.information, 1 + 1e-5 * xp.diag(sums.information)))
    # The intercept gives way so that the level, which has its own term, stays as it is.
    on_level = ratio(sums.information[0], sums.information[0, 0])
    shape = bread - xp.outer(np.arange(len(bread)) == 0, dot(on_level, bread))
    covariance = regression.unit**2 * dot(dot(shape, meat), shape.T)
    return xp.pad(covariance, (0, FOLDS))


@row_sums()
def _sums(kernel: Kernel, rows: tuple[Any, ...], weight: Values) -> _Sums:
    z, lever, residual, effect, population, cluster = rows
    design = kernel(z) * lever[:, None]
    scores = design * (weight * residual)[:, None]
    return _Sums(
        gram(design, weight, design),
        gram(scores, xp.ones(len(z)), scores),
        group_sums(design * (weight * effect)[:, None], population % _BUCKETS, _BUCKETS),
        None if cluster is None else group_sums(scores, cluster % _BUCKETS, _BUCKETS),
    )


def _jackknife_variance(regression: Regression, z: Values, fold: Values) -> Values:
    """The delete-a-fold jackknife of the shape, which shows the error of the rules' search.

    Four folds say little at any one x, so it is pooled over the rows.
    """
    apart = regression._replace(coefficients=regression.coefficients - regression.alpha()[None])
    values = xp.asarray(out_of_fold(apart, z, fold), float)
    levels = ratio(group_sums(values, fold, FOLDS), group_sums(xp.ones(_SAMPLE), fold, FOLDS))
    return (FOLDS - 1) * xp.mean((values - levels[fold]) ** 2)
