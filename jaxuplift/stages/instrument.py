"""The instrument V⁻¹d, and where there is a lever to divide by.

A row has none if its V is no more than a threshold c: what noise alone may give in its strata,
unless that is near the typical V. Within strata, V(x, s) has seen the rates' noise. So above c a
score counts by ω = 1 - (c/V)⁴, and the instrument ω·V⁻¹d is continuous in the rates at every x.
Stein's lemma then gives its own-observation bias, for any number of populations in the stratum.
That needs rates that are near normal, so tiny strata share one V.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import Source
from jaxuplift.data.status import IDENTIFIED
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import apply, diagonals, gram, mean, normalised, ratio
from jaxuplift.numerics.values import Values, is_needed, xp
from jaxuplift.stages.effects import FixedEffects
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.lever import SMALL_LEVER, Lever, with_ridge
from jaxuplift.stages.rates.at_rows import RatesAtRows
from jaxuplift.stages.rates.result import Rates

# The power in ω. A lower one takes more weight from weak strata, and so moves the target. A higher
# one leaves the correction to the few strata at the threshold, which is noisy.
_STEEPNESS = 4
_ALONE = 1e-4  # of a stratum: what rounding leaves beside its only population


class Division(Protocol):
    """How some rows' lever is divided by V."""

    @property
    def is_local(self) -> Values:
        """Whether each row has a V of its own. If not, all share one."""

    def instrument(self, stage: FirstStageRows, lever: Lever) -> FirstStageRows:
        """The first stage for V⁻¹d, with that instrument's own-observation bias."""


class DivisionFit(Protocol):
    def apply(self, lever: Lever, has_lever: Values, rows: Table) -> tuple[Lever, Division, Values]:
        """The lever with the V to divide by, the division, and which rows still have a lever."""


class Ratios(NamedTuple):
    """The division with no strata: a ratio at each x, among the contrasts of the populations."""

    scale: Values  # (rows, treatments)
    contrasts: Values
    coefficients: Values  # (treatments,): the effective number in the lever

    @property
    def is_local(self) -> Values:
        return np.ones((), bool)

    def instrument(self, stage: FirstStageRows, lever: Lever) -> FirstStageRows:
        corrected = stage.corrected_at_each_x(self.contrasts, self.coefficients)
        return corrected.along(self.scale[:, :, None] * lever.precision)


class RatiosFit(NamedTuple):
    scale: Values  # (treatments,)
    contrasts: Values
    coefficients: Values

    def apply(self, lever: Lever, has_lever: Values, rows: Table) -> tuple[Lever, Ratios, Values]:
        ratios = Ratios(self.scale[None] * has_lever, self.contrasts, self.coefficients)
        return lever, ratios, has_lever


def fit_ratios(
    lever: Lever, has_lever: Values, weight: Values, fixed: FixedEffects, rates: Rates
) -> RatiosFit:
    """V is a mean over the levels of any categorical column, though some have no lever."""
    square = lever.value**2
    with_lever = weight[:, None] * has_lever
    among_those = ratio(xp.sum(with_lever * square, axis=0), with_lever.sum(axis=0))
    scale = ratio(mean(square, weight), among_those)
    return RatiosFit(scale, fixed.contrasts(), rates.errors.instruments)


class Taper(NamedTuple):
    """The division within strata.

    Its slopes are in the row's own rate, over the part of that which centring leaves.
    """

    factor: Values  # ω, (rows, treatments)
    slope: Values  # (rows, treatments): of ω against the own part of log V
    share: Values  # (rows,): of the row's group in V
    is_local: Values  # whether most strata have the rows to measure their own V

    def instrument(self, stage: FirstStageRows, lever: Lever) -> FirstStageRows:
        """For ω·V⁻¹d, whose own-observation bias is B times its derivative in the own rate."""
        plain = stage.along(lever.precision)
        q = plain.lever
        share = self.share[:, None]
        size = xp.sum(q * stage.lever, axis=1, keepdims=True)
        direct = self.factor * (1 - share * size) + 2 * self.slope * lever.information * q**2
        across = apply(stage.own_bias.swapaxes(1, 2), q)
        own_bias = (
            direct[:, :, None] * plain.own_bias
            - (self.factor * share * q)[:, :, None] * across[:, None]
        )
        return plain._replace(lever=self.factor * q, own_bias=own_bias)


def _in_levels(
    strata: Factors, j: int, variance: Values, noise: Values, share: Values
) -> tuple[Values, Values]:
    """c in the levels of one stratum, and whether each has the rows to show an average lever.

    The arguments are each row's V, its rates' noise, and its group's share of the level.
    """
    variance, noise = (strata.means(v, j) for v in (variance, (1 - share[:, None]) * noise))
    contrasts = xp.maximum(ratio(1.0, strata.means(share[:, None], j)) - 1, 1)
    spread = 2 / (9 * contrasts)
    chance = (1 - spread + IDENTIFIED * xp.sqrt(spread)) ** 3  # Wilson and Hilferty's χ² quantile
    average = mean(variance, strata.weight)
    typical = ratio(mean(variance**2, strata.weight), average)
    threshold = xp.minimum(chance * noise, SMALL_LEVER * typical[None])
    # The concentration parameter, which is the square of a strength, against the usual bar.
    return threshold, contrasts * (average[None] - noise) >= IDENTIFIED**2 * noise


class TaperFit(NamedTuple):
    threshold: Values  # by place: c
    share: Values  # by place: of the row's group in V
    is_compared: Values  # by place: whether the row's group has any other in its strata
    is_local: Values
    pooled: Values  # (1, treatments, treatments): the V⁻¹ that tiny strata share

    def apply(self, lever: Lever, has_lever: Values, rows: Table) -> tuple[Lever, Taper, Values]:
        threshold, share, is_compared = rows.from_places(self[:3])
        is_local = self.is_local
        is_above = lever.information > threshold
        factor = is_above * (1 - ratio(threshold, is_above * lever.information) ** _STEEPNESS)
        slope = is_above * _STEEPNESS * (1 - factor) * share[:, None]
        factor = xp.where(is_local, factor, is_compared[:, None])
        lever = lever._replace(
            precision=xp.where(is_local, lever.precision, self.pooled),
            information=xp.where(is_local, lever.information, 1 / diagonals(self.pooled)),
        )
        taper = Taper(factor, is_local * slope, is_local * share, is_local)
        return lever, taper, has_lever & (factor > 0)


def fit_taper(
    source: Source[Any], lever: Lever, rates: RatesAtRows, strata: Factors, left: Values
) -> TaperFit:
    """`left` is the part of its own rate that centring leaves to each sampled row's group."""
    least = SMALL_LEVER**2 * mean(lever.information, strata.weight)
    threshold = least[None] + 0 * lever.value
    is_large = xp.ones(lever.value.shape, bool)
    for j, share in enumerate(rates.shares.T):
        of_stratum, has_rows = _in_levels(strata, j, lever.information, rates.noise, share)
        threshold = xp.maximum(threshold, of_stratum)
        is_large = is_large & has_rows
    has_rival = rates.shares.max(axis=1) < 1 - _ALONE
    is_local = xp.all(mean(1.0 * is_large, strata.weight * has_rival) > 0.5)
    variance = gram(lever.value, normalised(strata.weight), lever.value)
    pooled = inverse(with_ridge(variance[None], diagonals(variance)))
    share = ratio(rates.shares.sum(axis=1), left)  # V is raked to every stratum
    is_compared = has_rival & (xp.abs(left) > _ALONE)
    return TaperFit(*source.by_place((threshold, share, is_compared)), is_local, pooled)


def in_levels_with_a_lever(
    lever: Lever, noise: Values, rows: Table, described: Values, encoding: Encoding
) -> Values:
    """The same test, in the levels of categorical columns that group whole populations."""
    has_lever = xp.ones(lever.value.shape, bool)
    own_lever = lever.information * apply(lever.precision, lever.value)
    for flags in map(np.array, encoding.categories()):
        x = rows.x[:, flags] > 0
        used = xp.any(x & (rows.weight > 0)[:, None], axis=0)
        groups = xp.all(described[flags] | ~used)
        if not is_needed(groups):
            continue
        code = xp.where(x.any(axis=1), x.argmax(axis=1), len(flags))
        levels = factors([code], [len(flags) + 1], rows.weight)
        share = levels.shares(rows.population)[:, 0]
        clear = (
            levels.means(own_lever**2, 0) > SMALL_LEVER**2 * mean(own_lever**2, rows.weight)[None]
        )
        threshold, _ = _in_levels(levels, 0, own_lever**2, noise, share)
        has_lever = has_lever & (~groups | (clear & (levels.means(own_lever**2, 0) > threshold)))
    return has_lever
