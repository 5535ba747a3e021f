"""Which strata have a lever, and how to divide by a V(x, s) that has seen the rates' noise.

A row has none if its V is no more than a threshold c: what noise alone may give in its strata,
unless that is near the typical V. Above c, its score counts by ω = 1 - (c/V)⁴, so that the
instrument ω·V⁻¹d is continuous in the rates at every x. Stein's lemma then gives its
own-observation bias, for any number of populations in the stratum. That needs rates that are near
normal, so tiny strata share one V.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.status import IDENTIFIED
from jaxuplift.data.tables import Table
from jaxuplift.lever.centring import SMALL_LEVER, Lever, with_ridge
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import apply, diagonals, gram, mean, normalised, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, is_needed, xp
from jaxuplift.rates.at_rows import RatesAtRows

# The power in ω. A lower one takes more weight from weak strata, and so moves the target. A higher
# one leaves the correction to the few strata at the threshold, which is noisy.
_STEEPNESS = 4
_ALONE = 1e-4  # of a stratum: what rounding leaves beside its only population


class Taper(NamedTuple):
    """Its slopes are in the row's own rate, over the part of that which centring leaves."""

    factor: Values  # ω, (rows, treatments)
    slope: Values  # (rows, treatments): of ω against the own part of log V
    share: Values  # (rows,): of the row's group in V
    measured: Values  # whether most strata have the rows to measure their own V

    def instrument(self, stage: FirstStageRows, lever: Lever) -> FirstStageRows:
        """For ω·V⁻¹d, whose own-observation bias is B times its derivative in the own rate."""
        plain = stage.along(lever.precision)
        q, share = plain.lever, self.share[:, None]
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


def tapered(
    lever: Lever, found: RatesAtRows, strata: Factors, left: Values, parameters: Parameters
) -> tuple[Lever, Taper]:
    """The lever with the V to divide by, and its taper.

    `left` is the part of its own rate that centring leaves to a row's group.
    """

    has_rival = found.shares.max(axis=1) < 1 - _ALONE

    def in_all_strata() -> tuple[Values, Values]:
        least = SMALL_LEVER**2 * mean(lever.information, strata.weight)
        threshold, large = least[None] + 0 * lever.value, xp.ones(lever.value.shape, bool)
        for j, share in enumerate(found.shares.T):
            own, is_large = _in_levels(strata, j, lever.information, found.noise, share)
            threshold, large = xp.maximum(threshold, own), large & is_large
        return threshold, large

    def over_all_rows() -> tuple[Values, Values]:
        variance = gram(lever.value, normalised(strata.weight), lever.value)
        precision = inverse(with_ridge(variance[None], diagonals(variance)))
        return xp.all(mean(1.0 * large, strata.weight * has_rival) > 0.5), precision

    threshold, large = parameters.by_place("threshold of V", in_all_strata)
    measured, pooled = parameters.overall("pooled precision", over_all_rows)
    is_above = lever.information > threshold
    factor = is_above * (1 - ratio(threshold, is_above * lever.information) ** _STEEPNESS)
    share = ratio(found.shares.sum(axis=1), left)  # V is raked to every stratum
    slope = is_above * _STEEPNESS * (1 - factor) * share[:, None]
    lever = lever._replace(
        precision=xp.where(measured, lever.precision, pooled),
        information=xp.where(measured, lever.information, 1 / diagonals(pooled)),
    )
    factor = xp.where(measured, factor, (has_rival & (xp.abs(left) > _ALONE))[:, None])
    return lever, Taper(factor, measured * slope, measured * share, measured)


def in_levels_with_a_lever(
    lever: Lever, noise: Values, rows: Table, described: Values, encoding: Encoding
) -> Values:
    """The same test, in the levels of categorical columns that group whole populations."""
    found = xp.ones(lever.value.shape, bool)
    own = lever.information * apply(lever.precision, lever.value)
    for flags in map(np.array, encoding.categories()):
        x = rows.x[:, flags] > 0
        used = xp.any(x & (rows.weight > 0)[:, None], axis=0)
        if not is_needed(groups := xp.all(described[flags] | ~used)):
            continue
        code = xp.where(x.any(axis=1), x.argmax(axis=1), len(flags))
        levels = factors([code], [len(flags) + 1], rows.weight)
        share = levels.shares(rows.population)[:, 0]
        clear = levels.means(own**2, 0) > SMALL_LEVER**2 * mean(own**2, rows.weight)[None]
        threshold, _ = _in_levels(levels, 0, own**2, noise, share)
        found = found & (~groups | (clear & (levels.means(own**2, 0) > threshold)))
    return found
