"""Can the first stage be told from nothing? If not, the uplift is not identified."""

from jaxuplift.data.status import IDENTIFIED, STRONGEST, is_identified
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.least_squares import eigenpairs
from jaxuplift.numerics.linalg import dot, mean, normalised, ratio
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.rates.fitting import Rates

# A treatment is mixed up with others if this much of it lies along a direction that the rates do
# not move in: a small part, plus what three standard errors of that direction would explain.
_MIXED, _MIXED_AT_MOST = 0.002, 0.3


def strength(rows: FirstStageRows, weight: Values, rates: Rates) -> Values:
    """By how many standard errors each treatment's own part of the first stage stands from 0.

    It takes off the whole of B, as the jackknife's F statistic does (Mikusheva and Sun, 2022). Only
    the rates' noise counts, and not which rows there are. Several treatments are tested along the
    eigenvectors of mean(R), as by Cragg and Donald (1993).
    """
    errors, summary = rates.errors, rates.first_stage
    weight, count = normalised(weight), len(summary.rows)
    scatter = mean(summary.rows[:, None] * summary.std_error**2, summary.rows)
    unit = ratio(1.0, xp.sqrt(scatter + dot(weight, rows.lever**2)))
    products = xp.sum(weight[:, None, None] * rows.response(), axis=0)
    values, vectors = eigenpairs((products + products.T) / 2 * xp.outer(unit, unit))
    weighted = weight[:, None] * rows.lever
    exposure = group_products(weighted, rows.design, rows.group, len(errors.step))
    biases = group_sums(weight[:, None, None] * rows.own_bias, rows.population, count)

    def variance_along(v: Values) -> Values:
        """The delta method's, and Bekker's (1994) term in the square of the rates' noise."""
        linear = errors.group_variances(v[None, :, None] * dot(v, exposure)[:, None])
        return linear.sum() + xp.sum(dot(dot(biases, v), v) ** 2)

    variance = each(variance_along, vectors.T * unit[None])
    z = xp.maximum(values, 0) / xp.sqrt(variance + (values.max() / STRONGEST) ** 2 + 1e-30)

    moves, loading = is_identified(z), vectors**2
    unmoved = dot(loading, 1.0 * ~moves)
    explained = dot(loading, ratio(moves * IDENTIFIED**2, z**2))
    part = loading * ratio(1.0 * moves, values)[None]
    clear = xp.sqrt(ratio(part.sum(axis=1), dot(part, ratio(1.0, z**2))))
    mixed = unmoved > xp.minimum(_MIXED + explained, _MIXED_AT_MOST)
    return xp.where(mixed, ratio(dot(loading, z * ~moves), unmoved), clear)
