"""A coarse map of where the treatment rows lie, to tell where the rates know nothing.

It says which bins of each column are nearly empty: among all rows, within each of a few
populations, and within the lower and upper half of each of the first columns.
"""

import numpy as np

from jaxuplift.data.sampling import thinned
from jaxuplift.data.tables import FEW_POPULATIONS, Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.values import Values, each, is_needed, pick, xp
from jaxuplift.stages.rates.saved import Support

_BINS, _BIN_WIDTH = 32, 0.2  # standard deviations: fine enough to part the codes 0 to 9
_HALVED_COLUMNS = 16
_ROWS = 2**17
_NEARLY_EMPTY = 3  # rows
# A stretch of such bins is a hole if the outcome rows would put this many treatment rows there,
# besides those that its bins may hold. Chance does that less than once in a million.
_MISSING_ROWS = 20
_PER_DOUBLING = 2  # rows, for twice the columns and so twice the chances (Bonferroni's correction)


def fit_support(rows: Table, count: int) -> Support | None:
    if not rows.x.shape[1]:
        return None
    x, population, weight = pick(
        (rows.x, rows.population, rows.weight), thinned(rows.weight, _ROWS)
    )
    counted = 1.0 * (weight > 0)
    origin = x[xp.argmax(weight)]
    shift = mean(x - origin[None], counted)
    width = _BIN_WIDTH * xp.sqrt(mean((x - (origin + shift)[None]) ** 2, counted))
    sizes = group_sums(counted, population, count)[: count * (count <= FEW_POPULATIONS)]
    sizes = xp.concatenate([counted.sum()[None], sizes])
    slices = len(sizes) + 2 * min(x.shape[1], _HALVED_COLUMNS)
    support = Support(origin + shift, width, sizes, np.zeros((x.shape[1], _BINS, slices), bool))
    return support._replace(empty=support.counts(x, population, counted) < _NEARLY_EMPTY)


def find_holes(support: Support, x: Values, population: Values, weight: Values) -> Values:
    """The bins, by column and slice, that have these outcome rows but no treatment data."""
    some_x, some_population, some_weight = pick((x, population, weight), thinned(weight, _ROWS))
    counts = support.counts(some_x, some_population, 1.0 * (some_weight > 0))
    rate = ratio(support.rows, counts[0].sum(axis=0)[: len(support.rows)])
    rate = xp.concatenate([rate, xp.full(counts.shape[2] - len(rate), rate[0])])
    # By the binomial law, an outcome row divides the chance of no treatment row by only 1 + rate.
    rate = xp.minimum(rate, xp.log2(1 + rate))
    surplus = support.empty * (counts * rate[None, None] - (_NEARLY_EMPTY - 1) * (counts > 0))
    enough = _MISSING_ROWS + _PER_DOUBLING * np.log2(max(x.shape[1] / _HALVED_COLUMNS, 1))

    def holes_of(column: tuple[Values, Values]) -> Values:
        empty, surplus = column
        stretch = xp.cumsum(~empty, axis=0)
        together = xp.sum((stretch[:, None] == stretch[None]) * surplus[None], axis=1)
        return empty & (together > enough)

    return each(holes_of, (support.empty, surplus))


def is_supported(support: Support, holes: Values, x: Values, population: Values) -> Values:
    """Whether the treatment side has data at each outcome row."""
    if not is_needed(holes):
        return np.ones(len(x), bool)
    slices = support.slices(x, population)
    inside = each(
        lambda column: xp.any(column[0][column[1]] & slices, axis=1), (holes, support.bins(x))
    )
    return ~xp.any(inside, axis=0)
