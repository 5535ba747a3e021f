"""The covariance of `fit`'s coefficients, from which pointwise intervals follow."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import add_ridge, dot, gram, mean, or_one, ratio
from jaxuplift.arrays.matrices import inverse
from jaxuplift.arrays.passes import row_sums
from jaxuplift.arrays.values import Values, each, local, pick, xp
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.candidates import inclusion_probabilities
from jaxuplift.learner.noise import clipped
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.regression import Regression
from jaxuplift.learner.scaling import Columns
from jaxuplift.models.learned import Terms
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.effects import satterthwaite

# These weights were set by simulation, on seeds that the benchmarks do not use.
# The fitted scales are a guess, and a short table cannot show that larger ones are needed. They are
# widened by this much more, and by half of that at so many rows.
_WIDER, _SHORT = 3.0, 1000
_OWN_SHAPE = 0.3  # the prior's doubt about the size of the fitted shape, as a part of it
_DISSENT = 1.0  # of the candidates' disagreement
_FOLDS_APART = 2.0  # of the folds' disagreement about the shape, which is what shows a rule's error
_UNREACHED = 0.25  # of the process's prior variance that its few features cannot express
_RATE_ERROR = 2.0  # the squared error of the lever at a point, over that of its overall size
_BUCKETS = 512


class _Sums(NamedTuple):
    information: Values
    scatter: Values  # of the rows' scores
    by_population: Values
    by_cluster: Values | None
    typical: Values


@row_sums()
def _sums(shared: tuple[Terms, Values], rows: tuple[Any, ...], weight: Values) -> _Sums:
    (terms, directions), (z, lever, residual, exposure, population, cluster) = shared, rows
    features = each(lambda one: one(z), terms)
    design = (dot(features, directions) * lever.T[:, :, None]).swapaxes(0, 1).reshape(len(z), -1)
    weighted = design * weight[:, None]
    scores = weighted * residual[:, None]
    return _Sums(
        gram(design, weight, design),
        gram(scores, xp.ones(len(z)), scores),
        group_sums(weighted * exposure[:, None], population % _BUCKETS, _BUCKETS),
        None if cluster is None else group_sums(scores, cluster % _BUCKETS, _BUCKETS),
        dot(weight, features),
    )


def _directions(regression: Regression, rows: Values) -> Values:
    """Where the truth may lie from the fit, scaled for a unit prior.

    These are the kernel's features, as far as the stack believes in them, and the fit's own shape.
    """
    size = regression.coefficients.shape[1]
    own = regression.alpha() * (np.arange(size) > 0)
    unit = regression.unit * (1 + _WIDER * _SHORT / (_SHORT + rows))
    scale = unit * xp.sqrt(inclusion_probabilities(regression.stack, regression.terms.kernel))
    return xp.column_stack([np.eye(size, size - FOLDS) * scale[None], _OWN_SHAPE * own])


def pointwise_covariance(
    fitted: CrossFit, columns: Columns, data: SeparateLabels
) -> tuple[Values, Values]:
    """For each treatment, the covariance and its degrees of freedom."""
    rows, pilot, table = fitted.rows, fitted.pilot, local(data.outcome_table())
    treatments = len(rows.strength)
    directions = each(
        lambda regression: _directions(regression, rows.weight.sum()), pilot.regressions
    )
    winsorize = clipped(pilot.residual / pilot.noise, rows.weight)
    size = xp.sqrt(mean(winsorize**2, rows.weight))
    lever = ratio(rows.lever.value, size * pilot.noise[:, None])

    count = len(data.encoding.populations)
    sign = xp.asarray(np.random.default_rng(0).choice([-1, 1], count))[table.population]
    by_row = (
        columns.z,
        lever,
        ratio(winsorize, size),
        sign / pilot.noise,
        table.population,
        table.cluster,
    )
    unit = or_one(xp.abs(directions).max(axis=(1, 2)))  # which may be beyond float32
    by_row = (by_row[0], lever * unit[None], *by_row[2:])
    sums = _sums((pilot.regressions.terms, directions / unit[:, None, None]), by_row, rows.weight)
    sums = sums._replace(by_population=ratio(sums.by_population, size))
    bread = inverse(add_ridge(sums.information, 1 + 1e-5 * xp.diag(sums.information)))
    exposure = dot(sums.by_population.T, sums.by_population)
    meat = add_ridge(sums.scatter + fitted.effects.spread * exposure, 1)
    typical = sums.typical / rows.weight.sum()
    levels = dot(dot(typical[:, None], directions), bread.reshape(treatments, -1, len(bread)))[:, 0]

    def level_variance(meat: Values) -> Values:
        return xp.sum(dot(levels, meat) * levels, axis=1)

    freedom = satterthwaite(fitted.effects, level_variance(exposure), level_variance(meat))
    if sums.by_cluster is not None and table.cluster is not None:
        present = xp.sum(group_sums(rows.weight, table.cluster, data.clusters) > 0)
        clustered = dot(sums.by_cluster.T, sums.by_cluster) * present / xp.maximum(present - 1, 1)
        clustered = add_ridge(clustered, 1)
        # The clusters see the populations' effects too, so the two are rivals and not terms.
        is_larger = xp.all(level_variance(clustered) >= level_variance(meat))
        meat, freedom = xp.where(is_larger, clustered, meat), xp.minimum(freedom, present - 1)
    posterior = dot(dot(bread, meat), bread).reshape(2 * (treatments, directions.shape[2]))

    # What was clipped from the residuals reaches the level alone.
    precision = rows.weight[:, None] * lever
    excess = precision * ratio(pilot.residual / pilot.noise - winsorize, size)[:, None]
    level = ratio(xp.sum(excess**2, axis=0), xp.sum(precision * lever, axis=0) ** 2)
    blocks = []
    for j in range(treatments):
        regression = pick(pilot.regressions, j)
        blocks.append(
            dot(dot(directions[j], posterior[j, :, j]), directions[j].T)
            + _disagreement(regression, typical[j])
            + _unreached(regression)
            + _on_level(regression, level[j])
            + _on_size(regression, _RATE_ERROR / xp.maximum(rows.strength[j], 1) ** 2)
        )
    return xp.stack(blocks), freedom


def _on_level(regression: Regression, variance: Values) -> Values:
    is_intercept = np.arange(regression.coefficients.shape[1]) == 0
    return xp.diag(is_intercept * variance / regression.terms.kernel.intercept**2)


def _on_size(regression: Regression, variance: Values) -> Values:
    return variance * regression.alpha()[:, None] * regression.alpha()[None]


def _disagreement(regression: Regression, typical: Values) -> Values:
    """Of the folds and of the candidates. The sandwich has the level, so here only shapes count."""
    apart = xp.concatenate(
        [regression.coefficients - regression.alpha()[None], regression.candidate_deviations]
    )
    weight = xp.concatenate([xp.full(FOLDS, _FOLDS_APART / FOLDS), _DISSENT * regression.stack])
    levels = dot(apart, typical) / typical[0]
    apart = apart - xp.outer(levels, np.arange(len(typical)) == 0)
    return gram(apart, weight, apart)


def _unreached(regression: Regression) -> Values:
    """The process's variance less its features' squares, which is large beside steep steps."""
    kernel, size = regression.terms.kernel, regression.coefficients.shape[1]
    scale = _UNREACHED * regression.unit**2 * inclusion_probabilities(regression.stack, kernel)[-1]
    position = np.arange(size) - 1 - len(kernel.slopes)
    is_bump = (position >= 0) & (position < len(kernel.centers))
    # The first bump is whitened by nothing but its own height, so this is the amplitude.
    return _on_level(regression, scale * kernel.mixing[0, 0] ** 2) - xp.diag(scale * is_bump)
