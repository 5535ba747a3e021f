"""Effects that the populations have of their own, as their disagreement shows them."""

from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.fixed_effects import NO_FACTORS, Factors, factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import gram_inverse, line_basis, without
from jaxuplift.numerics.linalg import dot, gram, mean, normalised, ratio
from jaxuplift.numerics.values import Values, xp

# Of an estimate's variance. Effects as large as a population's noise add less to a slope in x.
_MOVED = 0.1
DISAGREE = 0.01  # the p-value below which the populations clearly do


class OwnEffects(NamedTuple):
    """Each population's mean residual ỹ - π̂ᵀf should be 0 within its error."""

    spread: Values  # τ², the variance of the effects
    spread_error: Values  # the standard error of that
    statistic: Values  # Sargan's, which is Cochran's Q
    freedom: Values  # 0 if there are no more populations than it takes to identify the uplift
    misfit: Values  # (populations,): the mean residual, less what the fitted lines explain
    variance: Values  # (populations,): of that mean by chance, or 0 for an absent population
    are_possible: Values = np.array(True)  # or else people were put into the populations by lot

    def ruled_out(self) -> "OwnEffects":
        """The test of their agreement stays."""
        none = 0 * self.spread
        return self._replace(spread=none, spread_error=none, are_possible=np.array(False))


def no_own_effects(populations: int) -> OwnEffects:
    zero = np.zeros(())
    zeros = np.zeros(populations)
    return OwnEffects(zero, zero, zero, zero, zeros, zeros)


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


class Residuals(NamedTuple):
    """ỹ - π̂ᵀf, at the rows of a sample."""

    value: Values  # with the table's own means
    noise: Values  # σ(x), up to a factor
    weight: Values
    population: Values
    calibration: Values | float = 0.0  # what has been added to give it those means
    thinning: Values | float = 1.0  # as a `Source` gives it


def fit_own_effects(residuals: Residuals, given: PopulationMeans) -> OwnEffects:
    """From the residuals of rows."""
    return meta_regression(*_mean_residuals(residuals, given), given)


def meta_regression(means: Values, variance: Values, given: PopulationMeans) -> OwnEffects:
    """A random-effects meta-regression of the populations' mean residuals.

        mean_k = slopes on the lever and the columns + effect_k + chance,    effect_k ~ (0, τ²)

    τ² is DerSimonian and Laird's estimate, from Cochran's Q.
    """
    levels = [*map(len, given.strata.totals)]
    present = variance > 0
    precision = ratio(1.0, variance)
    strata = factors(given.strata.codes, levels, precision)
    lever = strata.residuals(given.lever)
    basis = line_basis(xp.column_stack([lever, strata.residuals(given.columns)]), precision)
    # Least squares would let the lever's slope take up the rates' noise, which the lever has seen.
    seen = dot(lever, dot(gram_inverse(lever, precision), dot(precision, given.own_bias)))
    misfit = present * (without(basis, strata.residuals(means)[:, None], precision)[:, 0] - seen)

    share = normalised(precision)
    in_strata = [
        ratio(precision, total[code])
        for code, total in zip(strata.codes, strata.totals, strict=True)
    ]
    on_lines = share * xp.sum(basis**2, axis=1)
    leverage = xp.minimum(on_lines + sum(part - share for part in in_strata), 1)
    statistic = dot(precision, misfit**2)
    freedom = xp.maximum(xp.round(xp.sum(precision > 0) - leverage.sum()), 0)
    slope = dot(precision, 1 - leverage)  # of E[Q] in τ²
    spread = (freedom > 0) * xp.maximum(ratio(xp.maximum(statistic - freedom, 0), slope), 0)

    # Biggerstaff and Tweedie's variance of Q is twice this trace.
    inflation = present * (1 + spread * precision)
    fitted = gram(basis, share * inflation, basis)
    trace = dot(inflation**2, 1 - 2 * leverage) + xp.sum(fitted**2)
    for code, total, part in zip(strata.codes, strata.totals, in_strata, strict=True):
        by_level = group_sums(part * inflation, code, len(total))
        trace = trace + xp.sum(by_level**2) - fitted[0, 0] ** 2
    error = (spread > 0) * ratio(xp.sqrt(2 * xp.maximum(trace, 0)), slope)
    left = given.spread_left
    return OwnEffects(spread / left, error / left, statistic, freedom, misfit, variance)


def _mean_residuals(residuals: Residuals, given: PopulationMeans) -> tuple[Values, Values]:
    """Each population's, and its variance by chance.

    The rows' variance is pooled, in proportion to σ²(x): a small population's own is too rough.
    """
    value, noise, weight, population, calibration, thinning = residuals
    count = len(given.lever)
    sizes = group_sums(weight, population, count)
    present = sizes > 0
    share = ratio(weight, sizes[population])
    sampled = value - calibration
    apart = sampled - group_sums(share * sampled, population, count)[population]
    kept = 1 - xp.sum(normalised(weight) * share)  # of the variance, once the means are taken out
    within = ratio(mean((apart / noise) ** 2, weight), kept)
    # With one row to a population, only the scatter of the means is left to go by.
    absorbed = factors(given.strata.codes, [*map(len, given.strata.totals)], sizes).rank()
    whole = ratio(mean((sampled / noise) ** 2, weight), 1 - absorbed / present.sum())
    pooled = xp.where(kept > 1e-3, within, whole)
    of_rows = pooled * group_sums(thinning * (share * noise) ** 2, population, count)
    variance = (present * given.noise_left) * (of_rows + given.rate_variance)
    return group_sums(share * value, population, count), variance


def has_one_to_spare(effects: OwnEffects, exposure: Values, total: Values) -> Values:
    """Whether one contrast is all that is known of effects that would move this estimate."""
    of_a_mean = effects.spread + mean(effects.variance, 1.0 * (effects.variance > 0))
    return effects.are_possible & (effects.freedom == 1) & (exposure * of_a_mean > _MOVED * total)


def satterthwaite(effects: OwnEffects, exposure: Values, total: Values) -> Values:
    """The degrees of freedom of a variance `total` that holds `exposure` times τ².

    τ² is a difference of mean squares, so it is uncertain even when it adds little. Among K equal
    populations and J slopes, this gives K - J - 1. One population to spare often hides τ² by
    chance, so it gives 1 whatever it shows (Hartung and Knapp, 2001).
    """
    error = exposure * effects.spread_error
    freedom = xp.where(error > 0, xp.maximum(2 * ratio(total, error) ** 2, 1), np.inf)
    return xp.where(has_one_to_spare(effects, exposure, total), 1.0, freedom)
