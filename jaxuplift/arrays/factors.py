"""Least squares on categorical columns whose effects add up, by group means alone.

One factor takes one pass. Several take conjugate gradients, with each level's mean as the
preconditioner: alternating projections, accelerated. No matrix of rows by levels is built.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import mean, ratio
from jaxuplift.arrays.values import Values, as_columns, is_eager, iterate_while, xp

# Balanced factors need about five steps, and a chain of n levels that only neighbours join needs n.
_MOST_STEPS = 2000
_TOLERANCE = 0.6  # the power of the precision: 7e-5 in float32, and 4e-10 in float64
_NEAR_ENOUGH = 1e3  # times the square of that: a search that rounding stalls there has not failed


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

    def means(self, values: Values, factor: int) -> Values:
        """At each row, the mean of rows by columns over its level of one factor."""
        code, total = self.codes[factor], self.totals[factor]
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

    def solve(self, sums: Values, whole: Values | float = 0.0, ridge: float = 0.0) -> Values:
        """Effects whose weighted sums are these: a solution of the normal equations.

        The search stops at a tiny part of the `whole` sum of squares. Where there is nothing to
        fit, it would otherwise chase rounding into the effects' null space. Sums that need not
        agree with one another take a `ridge`, as a part of each level's weight. A search that fails
        raises an error, or under `jit` gives NaN.
        """
        totals = xp.concatenate(self.totals)[:, None]
        first = ratio(sums, totals)
        if len(self.codes) == 1:
            return first
        size = xp.sum(sums * first, axis=0)
        enough = xp.maximum(size, whole) * np.finfo(size.dtype).eps ** (2 * _TOLERANCE)

        def step(state: _Search) -> _Search:
            image = self.sums(self.weight[:, None] * sum(self.at_rows(state.direction)))
            image = image + ridge * totals * state.direction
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

    def parts(self, values: Values) -> list[Values]:
        """Each factor's part of the fit to rows by columns, less their mean."""
        centred = values - mean(values, self.weight)[None]
        unit = xp.abs(centred).max(axis=0, initial=0)[None]  # its square may be beyond float32
        centred = ratio(xp.asarray(centred, float), unit)
        weighted = self.weight[:, None] * centred
        effects = self.solve(self.sums(weighted), xp.sum(weighted * centred, axis=0))
        return self.at_rows(effects * unit)

    def fitted(self, values: Values) -> Values:
        """The least-squares fit to values by row, less their mean."""
        if not self.codes:
            return xp.zeros_like(values)
        return xp.reshape(sum(self.parts(as_columns(values))), values.shape)

    def residuals(self, values: Values) -> Values:
        """What the fit leaves. With any factor, that has a mean of 0."""
        if not self.codes:
            return values
        return values - mean(values, self.weight)[None] - self.fitted(values)

    def own_weight(self) -> Values:
        return self.weight if self.copies is None else self.weight / self.copies

    def left(self) -> Values:
        """1 - h, for the leverage h of each row. Exact for one factor."""
        found, own = xp.ones(len(self.weight)), self.own_weight()
        for code, total in zip(self.codes, self.totals, strict=True):
            found = found * xp.clip(1 - ratio(own, total[code]), 0, 1)
        return found

    def finest(self) -> int:
        """The factor with the most levels."""
        return int(np.argmax([*map(len, self.totals)]))

    def rank(self) -> Values:
        """How many effects there are besides the mean, if the factors are connected."""
        return xp.asarray(sum(xp.sum(total > 0) - 1 for total in self.totals))


NO_FACTORS = Factors((), (), np.ones(0))


def factors(codes: Sequence[Values], levels: Sequence[int], weight: Values) -> Factors:
    totals = (group_sums(weight, code, count) for code, count in zip(codes, levels, strict=True))
    return Factors(tuple(codes), tuple(totals), weight)
