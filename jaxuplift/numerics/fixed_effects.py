"""Least squares on categorical columns whose effects add up, by group means alone.

One factor takes one pass. Several take conjugate gradients, with each level's mean as the
preconditioner: alternating projections, accelerated. No matrix of rows by levels is built.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.linalg import dot, mean, ratio
from jaxuplift.numerics.tracing import is_eager
from jaxuplift.numerics.values import Values, as_columns, iterate_while, needed, put, xp

# Balanced factors need about five steps, and a chain of n levels that only neighbours join needs n.
_MOST_STEPS = 2000
_TOLERANCE = 0.6  # the power of the precision: 7e-5 in float32, and 4e-10 in float64
_NEAR_ENOUGH = 1e3  # times the square of that: a search that rounding stalls there has not failed
# Random signs measure a correction to the own-observation bias. With P of them, the luck of that
# adds less than 1/P to the smallest term of an estimate's variance.
_PROBES = 8


class _Search(NamedTuple):
    solution: Values
    residual: Values
    direction: Values
    size: Values  # of the preconditioned residual, for each column
    steps: Values


class Factors(NamedTuple):
    """There may be none, and then nothing is fitted."""

    codes: tuple[Values, ...]  # each row's level in each factor
    totals: tuple[Values, ...]  # each level's weight
    weight: Values
    copies: Values | None = None  # in a sample, how many rows of the table each stands for

    def only(self, chosen: Sequence[bool]) -> "Factors":
        codes, totals = (
            tuple(part for part, kept in zip(parts, chosen, strict=True) if kept)
            for parts in (self.codes, self.totals)
        )
        return self._replace(codes=codes, totals=totals)

    def beside(self, code: Values, levels: int) -> "Factors":
        """With one more factor, which comes first."""
        total = group_sums(self.weight, code, levels)
        return self._replace(codes=(code, *self.codes), totals=(total, *self.totals))

    def merged(self, place: Values) -> tuple["Factors", Values]:
        """With one row for each place, whose rows share their levels. Also an example of each."""
        present = needed(group_sums(xp.ones(len(place)), place, len(place)) > 0)
        example = put(xp.arange(len(place)), place, len(place))[present]
        weight = group_sums(self.weight, place, len(place))[present]
        return Factors(tuple(code[example] for code in self.codes), self.totals, weight), example

    def means(self, values: Values, factor: int) -> Values:
        """At each row, the mean of rows by columns over its level of one factor."""
        code = self.codes[factor]
        total = self.totals[factor]
        sums = group_sums(self.weight[:, None] * values, code, len(total))
        return ratio(sums, total[:, None])[code]

    def sums(self, values: Values) -> Values:
        """Of rows by columns, over every level of every factor in turn."""
        pairs = zip(self.codes, self.totals, strict=True)
        return xp.concatenate([group_sums(values, code, len(total)) for code, total in pairs])

    def at_rows(self, effects: Values) -> list[Values]:
        """Each factor's part of effects that are laid out as `sums` are."""
        starts = np.cumsum([0, *map(len, self.totals)])
        return [effects[start + code] for start, code in zip(starts, self.codes, strict=False)]

    def solve(
        self, sums: Values, whole: Values | float = 0.0, ridge: Values | float = 0.0
    ) -> Values:
        """Effects whose weighted sums are these: a solution of the normal equations.

        The search stops at a tiny part of the `whole` sum of squares. Where there is nothing to
        fit, it would otherwise chase rounding into the effects' null space. A `ridge` is
        added to each level's weight. A search that fails raises an error, or under `jit` gives NaN.
        """
        totals = xp.concatenate(self.totals)[:, None] + ridge
        first = ratio(sums, totals)
        if len(self.codes) == 1:
            return first
        size = xp.sum(sums * first, axis=0)
        enough = xp.maximum(size, whole) * np.finfo(size.dtype).eps ** (2 * _TOLERANCE)

        def step(state: _Search) -> _Search:
            image = self.sums(self.weight[:, None] * sum(self.at_rows(state.direction)))
            image = image + ridge * state.direction
            length = (state.size > enough) * ratio(state.size, xp.sum(state.direction * image, 0))
            residual = state.residual - length[None] * image
            descent = ratio(residual, totals)
            size = xp.sum(residual * descent, axis=0)
            direction = descent + ratio(size, state.size)[None] * state.direction
            solution = state.solution + length[None] * state.direction
            return _Search(solution, residual, direction, size, state.steps + 1)

        def goes_on(state: _Search) -> Values:
            return xp.any(state.size > enough) & (state.steps < _MOST_STEPS)

        start = _Search(0 * first, sums, first, size, xp.zeros((), np.int32))
        last = iterate_while(step, start, goes_on)
        has_failed = xp.any(last.size > _NEAR_ENOUGH * enough)
        if is_eager() and has_failed:
            raise ValueError(
                f"The strata's effects were not found in {_MOST_STEPS:,} steps: their levels are "
                "joined by too few rows. Use fewer strata, or coarser ones."
            )
        return xp.where(has_failed, np.nan, last.solution)

    def parts(self, values: Values, ridge: Values | float = 0.0) -> list[Values]:
        """Each factor's part of the fit to rows by columns, less their mean."""
        centred = values - mean(values, self.weight)[None]
        unit = xp.abs(centred).max(axis=0, initial=0)[None]  # its square may be beyond float32
        centred = ratio(xp.asarray(centred, float), unit)
        weighted = self.weight[:, None] * centred
        effects = self.solve(self.sums(weighted), xp.sum(weighted * centred, axis=0), ridge)
        return self.at_rows(effects * unit)

    def fitted(self, values: Values) -> Values:
        """The least-squares fit to values by row, less their mean."""
        if not self.codes:
            return xp.zeros_like(values)
        if len(self.codes) == 1:
            centred = as_columns(values - mean(values, self.weight)[None])
            return self.means(centred, 0).reshape(values.shape)
        return xp.reshape(sum(self.parts(as_columns(values))), values.shape)

    def residuals(self, values: Values) -> Values:
        """What the fit leaves. With any factor, that has a mean of 0."""
        if not self.codes:
            return values
        return values - mean(values, self.weight)[None] - self.fitted(values)

    def own_weight(self) -> Values:
        return self.weight if self.copies is None else self.weight / self.copies

    def shares(self, group: Values) -> Values:
        """Rows by factors: the part of the row's level that its own group holds."""

        def share(code: Values, total: Values) -> Values:
            pair = row_codes(xp.column_stack([group, code]))
            return ratio(group_sums(self.weight, pair, len(pair))[pair], total[code])

        return xp.stack([*map(share, self.codes, self.totals)], axis=1)

    def left_of(self, group: Values) -> Values:
        """At each row, what the fit leaves of a 1 in all rows of its group, and 0 elsewhere."""
        group = row_codes(group[:, None])
        size = group_sums(self.weight, group, len(group))[group]
        return self._left(self.shares(group), ratio(self.weight, size), group)

    def left(self) -> Values:
        """1 - h, for the leverage h of each row."""
        if not self.codes:
            return xp.ones(len(self.weight))
        row_weight = self.own_weight()
        pairs = zip(self.codes, self.totals, strict=True)
        shares = xp.stack(
            [xp.minimum(ratio(row_weight, total[code]), 1) for code, total in pairs], axis=1
        )
        return self._left(shares, ratio(self.weight, row_weight), None)

    def _left(self, shares: Values, groups: Values, group: Values | None) -> Values:
        """1 - leverage, from each row's `shares` of its levels. Each row is so many `groups`.

        The largest share is always taken, which is all that one factor does. The others would be
        taken from the rest if the factors were unrelated, and not at all if they were nested. Where
        they really lie between, as thin and disconnected ones do, follows from the trace.
        """
        by_largest = 1 - shares.max(axis=1)
        if len(self.codes) == 1:
            return by_largest
        if_unrelated = by_largest - xp.prod(1 - shares, axis=1)
        by_others = dot(groups, shares.sum(axis=1) - 1 + by_largest) - self._overlap(group)
        factor = xp.maximum(ratio(by_others, dot(groups, if_unrelated)), 0)
        return xp.maximum(by_largest - factor * if_unrelated, 0)

    def _overlap(self, group: Values | None) -> Values:
        """By how much the groups' leverages on each factor alone add up to more than on all.

        It is a trace, so random signs measure it (Hutchinson, 1989), and the signs' own luck
        cancels if the factors are unrelated. With no `group`, each row is one.
        """
        # Rows with the same group and levels give the same trace as one row, in any order.
        keys = xp.column_stack(self.codes if group is None else [group, *self.codes])
        places, example = self.merged(row_codes(keys))
        group = xp.arange(len(example)) if group is None else row_codes(group[example, None])
        probes = places.noise_of(group)
        probes = probes - mean(probes, places.weight)[None]
        alone = sum(places.means(probes, factor) for factor in range(len(self.codes)))
        twice = dot(places.weight, probes * (alone - places.fitted(probes))).mean()
        return twice + len(self.codes) - 1  # each of them holds the mean

    def noise_of(self, group: Values) -> Values:
        """Rows by probes: a random sign for each group, at the size of its mean's noise."""
        size = group_sums(self.weight, group, len(group))
        return (random_signs(len(group)) * xp.sqrt(ratio(1.0, size))[:, None])[group]

    def finest(self) -> int:
        """The factor with the most levels."""
        return int(np.argmax([*map(len, self.totals)]))

    def rank(self) -> Values:
        """How many effects there are besides the mean."""
        levels = xp.asarray(sum(xp.sum(total > 0) for total in self.totals))
        if len(self.codes) < 2:
            return levels - len(self.codes)
        return levels - 1 - xp.round(self._overlap(None))


def random_signs(count: int) -> Values:
    """`count` by probes. They are fixed, so that no answer depends on a key through them."""
    return xp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (count, _PROBES)))


NO_FACTORS = Factors((), (), np.ones(0))


def factors(codes: Sequence[Values], levels: Sequence[int], weight: Values) -> Factors:
    totals = (group_sums(weight, code, count) for code, count in zip(codes, levels, strict=True))
    return Factors(tuple(codes), tuple(totals), weight)
