"""Effects that the populations have of their own, as their disagreement shows them."""

from typing import NamedTuple

import numpy as np

from jaxuplift.core.arrays import Values, group_sums, xp
from jaxuplift.core.linalg import dot, mean, normalised, ratio
from jaxuplift.nuisances.inputs import orthonormal


class Effects(NamedTuple):
    """Each population's mean residual ỹ - dᵀf should be 0 within its error."""

    spread: Values  # τ², the variance of the effects
    statistic: Values  # Sargan's, which is Cochran's Q
    freedom: Values  # 0 if there are no more populations than it takes to identify the uplift
    misfit: Values  # (populations,): the mean residual, less what the fitted lines explain
    variance: Values  # (populations,): of that mean by chance, or 0 for an absent population


def fit_effects(
    residual: Values,
    noise: Values,
    regressors: Values,
    weight: Values,
    population: Values,
    rate_variance: Values,
) -> Effects:
    """`regressors` are the levers and the columns of whole populations, each of which has a slope.

    The rows' variance is pooled, in proportion to `noise`²: a small population's own is too rough.
    """
    count = len(rate_variance)
    sizes = group_sums(weight, population, count)
    part, present = ratio(weight, sizes[population]), sizes > 0
    means = group_sums(part[:, None] * xp.column_stack([residual, regressors]), population, count)
    within = mean(((residual - means[population, 0]) / noise) ** 2, weight)
    kept = 1 - xp.sum(normalised(weight) * part)  # of the variance, once the means are taken out
    pooled = xp.where(kept > 1e-3, ratio(within, kept), mean((residual / noise) ** 2, weight))
    variance = present * (
        pooled * group_sums((part * noise) ** 2, population, count) + rate_variance
    )

    precision = ratio(1.0, variance)
    basis = xp.column_stack([xp.ones(count), orthonormal(means[:, 1:], precision)])
    misfit = present * (means[:, 0] - dot(basis, dot(normalised(precision) * means[:, 0], basis)))
    leverage = normalised(precision) * xp.sum(basis**2, axis=1)
    statistic = dot(precision, misfit**2)
    freedom = xp.maximum(xp.round(xp.sum(precision > 0) - leverage.sum()), 0)
    # DerSimonian and Laird's estimate.
    spread = (freedom > 0) * ratio(xp.maximum(statistic - freedom, 0), dot(precision, 1 - leverage))
    return Effects(xp.maximum(spread, 0), statistic, freedom, misfit, variance)


def satterthwaite(effects: Effects, added: Values, total: Values) -> Values:
    """The degrees of freedom of a variance, of which the effects have added a part."""
    return xp.where(added > 0, effects.freedom * ratio(total, added) ** 2, np.inf)
