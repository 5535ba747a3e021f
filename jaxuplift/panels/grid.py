"""The outcome rows on the grid of regions by periods, and the cells that can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import ratio
from jaxuplift.arrays.values import Values
from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import Label
from jaxuplift.data.tables import SeparateLabels

# A period's regression has two terms, and with one degree of freedom left no interval is of use.
FEWEST_CONTROLS = 4
# Two earlier periods give a region's level and one change. The placebo test takes a third.
FEWEST_EARLIER = 3


class Grid(NamedTuple):
    cell: np.ndarray  # (rows,): a position in the flattened grid
    weight: np.ndarray  # (rows,): 0 where a row is left out. The table's others average 1
    size: np.ndarray  # (regions, periods): the sum of those weights
    tested: np.ndarray  # (regions, periods): none is, if the budget is always on
    periods: np.ndarray  # their positions among the encoding's. Those with no cell are left out

    def sums(self, values: Values) -> np.ndarray:
        sums = group_sums(np.asarray(values, float), self.cell, self.size.size)
        return sums.reshape(*self.size.shape, *values.shape[1:])

    def parts(self) -> np.ndarray:
        """Each row's share of its cell."""
        return ratio(self.weight, self.at_rows(self.size))

    def means(self, values: Values) -> np.ndarray:
        return self.sums((self.parts() * np.asarray(values).T).T)

    def at_rows(self, cells: np.ndarray) -> np.ndarray:
        return cells.reshape(self.size.size, *cells.shape[2:])[self.cell]

    def within_cells(self, values: Values) -> np.ndarray:
        return np.asarray(values) - self.at_rows(self.means(values))

    def by_region(self, values: Values) -> np.ndarray:
        return np.bincount(self.cell // self.size.shape[1], values, len(self.size))


def has_rate(data: SeparateLabels) -> np.ndarray:
    """Whether the treatment side has data for each outcome row."""
    annex = data.annex("outcomes")
    return np.asarray(annex.unit if annex.cell is None else annex.cell) >= 0


def grid_of(data: SeparateLabels) -> Grid:
    """Periods with too few untested regions are left out. A design that cannot work is refused."""
    rows, encoding = inputs(data, "outcomes"), data.encoding
    assert rows.strata is not None
    shape = len(encoding.populations), len(encoding.strata[0].levels)
    cell = np.ravel_multi_index((rows.population, rows.strata[:, 0]), shape)
    weight = np.asarray(rows.weight) * has_rate(data)
    size = np.bincount(cell, weight, shape[0] * shape[1]).reshape(shape)
    marks, tested = data.annex("outcomes").tested, np.zeros(shape, bool)
    if marks is not None:
        tested.flat[cell[np.asarray(marks) & (weight > 0)]] = True

    controls = np.sum((size > 0) & ~tested, axis=0)
    compared = controls >= FEWEST_CONTROLS
    _check_controls(controls, tested.sum(axis=0) > 0, always_on=marks is None)
    copies = 1 if rows.copies is None else rows.copies
    unit, period = weight.sum() / np.sum(copies * (weight > 0)), rows.strata[:, 0]
    size, tested = size[:, compared] / unit, tested[:, compared]
    _check_earlier_periods((size > 0) & ~tested, tested, encoding.populations)
    cell = rows.population * compared.sum() + np.maximum(np.cumsum(compared) - 1, 0)[period]
    return Grid(cell, weight * compared[period] / unit, size, tested, np.flatnonzero(compared))


def _check_controls(controls: np.ndarray, has_test: np.ndarray, always_on: bool) -> None:
    if not always_on and not has_test.any():
        raise ValueError(
            "No outcome row is in a tested cell. Check that the outcomes reach into the test, and "
            "any column given as tested=."
        )
    if (most := controls[has_test | always_on].max()) < FEWEST_CONTROLS:
        raise ValueError(
            f"There are too few control regions: at most {most} in a period of the test, where "
            f"{FEWEST_CONTROLS} are needed. If the report omits regions with no delivery, pass "
            "unlisted=0 to cells."
        )
    if (periods := np.sum(controls >= FEWEST_CONTROLS)) < FEWEST_EARLIER and always_on:
        raise ValueError(
            f"There are too few periods: {periods}, where {FEWEST_EARLIER} are needed. If the "
            "report omits the earlier periods, which had no delivery, pass unlisted=0 to cells."
        )


def _check_earlier_periods(
    untested: np.ndarray, tested: np.ndarray, regions: Sequence[Label]
) -> None:
    earlier = np.where(tested.any(axis=1), untested.sum(axis=1), FEWEST_EARLIER)
    if (fewest := earlier.min()) >= FEWEST_EARLIER:
        return
    listed = checks.show(regions[r] for r in np.flatnonzero(earlier == fewest).tolist())
    fault = (
        f"have too few earlier periods: {fewest}, where {FEWEST_EARLIER} are needed"
        if fewest
        else "are tested from their first period on, so they have no earlier period to compare with"
    )
    raise ValueError(
        f"The region(s) {listed} {fault}. Add earlier periods, or remove those regions. If the "
        "report omits periods with no delivery, pass unlisted=0 to cells. If a budget was running "
        "before the test, mark only the test's own cells with tested=."
    )


def nearest_earlier(observed: np.ndarray) -> np.ndarray:
    """For each cell, its region's latest observed period up to then, or else its first."""
    periods = np.where(observed, np.arange(observed.shape[1]), observed.argmax(axis=1)[:, None])
    return np.maximum.accumulate(periods, axis=1)


def before_any_test(untested: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """The cells that describe a region. Where possible, their periods are the same for all."""
    shared = untested & ~tested.any(axis=0)
    return np.where(shared.sum(axis=1, keepdims=True) >= FEWEST_EARLIER - 1, shared, untested)


def levels(outcome: np.ndarray, size: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Each region's mean outcome before any test."""
    weight = size * before_any_test((size > 0) & ~tested, tested)
    return ratio(np.sum(weight * outcome, axis=1), weight.sum(axis=1))
