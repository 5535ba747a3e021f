"""Effects that the populations have of their own, as their disagreement shows them."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.lever.fixed_effects import FixedEffects
from jaxuplift.numerics.fixed_effects import NO_FACTORS, Factors, factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import gram_inverse, line_basis, without
from jaxuplift.numerics.linalg import dot, gram, mean, normalised, or_one, ratio
from jaxuplift.numerics.values import Values, put, xp

# Of an estimate's variance. Effects as large as a population's noise add less to a slope in x.
_MOVED = 0.1


class Effects(NamedTuple):
    """Each population's mean residual ỹ - π̂ᵀf should be 0 within its error."""

    spread: Values  # τ², the variance of the effects
    spread_error: Values  # the standard error of that
    statistic: Values  # Sargan's, which is Cochran's Q
    freedom: Values  # 0 if there are no more populations than it takes to identify the uplift
    misfit: Values  # (populations,): the mean residual, less what the fitted lines explain
    variance: Values  # (populations,): of that mean by chance, or 0 for an absent population
    are_possible: Values = np.array(True)  # or else people were put into the populations by lot

    def ruled_out(self) -> "Effects":
        """The test of their agreement stays."""
        none = 0 * self.spread
        return self._replace(spread=none, spread_error=none, are_possible=np.array(False))


def no_effects(populations: int) -> Effects:
    zero, zeros = np.zeros(()), np.zeros(populations)
    return Effects(zero, zero, zero, zero, zeros, zeros)


class PopulationMeans(NamedTuple):
    """Each has a row per population. The levers and the columns each get a slope."""

    lever: Values
    columns: Values  # those of whole populations
    rate_variance: Values  # what the error of the rates adds to the mean residual
    own_bias: Values  # B·f: by how much that error lowers its product with the lever
    strata: Factors = NO_FACTORS  # the nested ones, with each population's level. They get effects
    # The factors by which strata that cut across the populations change a mean's noise, and τ².
    noise_left: Values | float = 1.0
    spread_left: Values | float = 1.0


def means_within_strata(
    means: PopulationMeans, fixed: FixedEffects, part: Values, encoding: Encoding
) -> PopulationMeans:
    """`part` is each row's share of its population."""
    population, count = fixed.population, len(fixed.basis)
    nested = fixed.strata.only(encoding.has_role("nested"))
    example = put(xp.arange(len(part)), xp.where(part > 0, population, count), count + 1)[:-1]
    means = means._replace(strata=nested._replace(codes=tuple(c[example] for c in nested.codes)))
    if not (across := fixed.strata.only(encoding.has_role("crossed", "additive"))).codes:
        return means

    others = across.left_of(population)
    of_rows = mean(across.left(), across.weight)
    # The part of τ² that is left is a trace, which takes one random probe (Hutchinson, 1989).
    probe = xp.asarray(np.random.default_rng(0).normal(size=count))[population]
    probe = probe - mean(probe, across.weight)
    left = group_sums(part * across.residuals(probe), population, count)[population]
    return means._replace(
        noise_left=ratio(group_sums(part * others, population, count), of_rows),
        spread_left=or_one(ratio(mean(left**2, across.weight), mean(probe**2, across.weight))),
    )


def fit_effects(
    residual: Values, noise: Values, weight: Values, population: Values, given: PopulationMeans
) -> Effects:
    """A random-effects meta-regression of the populations' mean residuals.

    The rows' variance is pooled, in proportion to `noise`²: a small population's own is too rough.
    """
    count = len(given.lever)
    sizes = group_sums(weight, population, count)
    part, present = ratio(weight, sizes[population]), sizes > 0
    means = group_sums(part * residual, population, count)
    within = mean(((residual - means[population]) / noise) ** 2, weight)
    kept = 1 - xp.sum(normalised(weight) * part)  # of the variance, once the means are taken out
    levels = [*map(len, given.strata.totals)]
    absorbed = factors(given.strata.codes, levels, sizes).rank()
    whole = ratio(mean((residual / noise) ** 2, weight), 1 - absorbed / present.sum())
    pooled = xp.where(kept > 1e-3, ratio(within, kept), whole)
    variance = (present * given.noise_left) * (
        pooled * group_sums((part * noise) ** 2, population, count) + given.rate_variance
    )

    precision = ratio(1.0, variance)
    strata = factors(given.strata.codes, levels, precision)
    means, lever = strata.residuals(means), strata.residuals(given.lever)
    regressors = xp.column_stack([lever, strata.residuals(given.columns)])
    basis = line_basis(regressors, precision)
    # Least squares would let the lever's slope take up the rates' noise, which the lever has seen.
    seen = dot(lever, dot(gram_inverse(lever, precision), dot(precision, given.own_bias)))
    misfit = present * (without(basis, means[:, None], precision)[:, 0] - seen)
    share = normalised(precision)
    in_strata = [ratio(precision, t[c]) for c, t in zip(strata.codes, strata.totals, strict=True)]
    leverage = xp.minimum(share * xp.sum(basis**2, axis=1) + sum(h - share for h in in_strata), 1)
    statistic = dot(precision, misfit**2)
    freedom = xp.maximum(xp.round(xp.sum(precision > 0) - leverage.sum()), 0)
    # DerSimonian and Laird's estimate, and Biggerstaff and Tweedie's variance of Q.
    slope = dot(precision, 1 - leverage)
    spread = (freedom > 0) * xp.maximum(ratio(xp.maximum(statistic - freedom, 0), slope), 0)
    inflation = present * (1 + spread * precision)
    fitted = gram(basis, share * inflation, basis)
    trace = dot(inflation**2, 1 - 2 * leverage) + xp.sum(fitted**2)
    for code, total, h in zip(strata.codes, strata.totals, in_strata, strict=True):
        trace = trace + xp.sum(group_sums(h * inflation, code, len(total)) ** 2) - fitted[0, 0] ** 2
    error = (spread > 0) * ratio(xp.sqrt(2 * xp.maximum(trace, 0)), slope)
    spread, error = spread / given.spread_left, error / given.spread_left
    return Effects(spread, error, statistic, freedom, misfit, variance)


def has_one_to_spare(effects: Effects, exposure: Values, total: Values) -> Values:
    """Whether one contrast is all that is known of effects that would move this estimate."""
    of_a_mean = effects.spread + mean(effects.variance, 1.0 * (effects.variance > 0))
    return effects.are_possible & (effects.freedom == 1) & (exposure * of_a_mean > _MOVED * total)


def satterthwaite(effects: Effects, exposure: Values, total: Values) -> Values:
    """The degrees of freedom of a variance `total` that holds `exposure` times τ².

    τ² is a difference of mean squares, so it is uncertain even when it adds little. Among K equal
    populations and J slopes, this gives K - J - 1. One population to spare often hides τ² by
    chance, so it gives 1 whatever it shows (Hartung and Knapp, 2001).
    """
    error = exposure * effects.spread_error
    freedom = xp.where(error > 0, xp.maximum(2 * ratio(total, error) ** 2, 1), np.inf)
    return xp.where(has_one_to_spare(effects, exposure, total), 1.0, freedom)
