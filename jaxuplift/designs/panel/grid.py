"""The outcome rows on the grid of regions by periods, and the cells that can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import Label
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.options import RegionColumn, panel_of
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values, local

# A period's regression has two terms, and an interval needs a degree of freedom beyond those.
FEWEST_CONTROLS = 3
# Two earlier periods give a region's level and one change. The placebo test takes a third.
FEWEST_EARLIER = 3
_FEWEST_LINKS = 2  # regions that two periods share, which carry a line from one to the other


class Grid(NamedTuple):
    cell: np.ndarray  # (rows,): a position in the flattened grid
    weight: np.ndarray  # (rows,): 0 where a row is left out. The table's others average 1
    size: np.ndarray  # (regions, periods): the sum of those weights
    tested: np.ndarray  # (regions, periods): none is, if the budget is always on
    periods: np.ndarray  # their positions among the encoding's. Those with no cell are left out
    unit: float  # the weight in the table of a row whose weight is 1 here
    strata: np.ndarray | None = None  # (regions,): the codes of those that share their shocks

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

    def labelled(self, codes: np.ndarray) -> np.ndarray | None:
        """The code of each cell's rows, or -1 for no rows. None if some cell's rows differ."""
        cell = self.cell[: len(codes)]  # cells with no customer come after the table's rows
        counted = self.weight[: len(codes)] > 0
        cells = np.full(self.size.shape, -1)
        cells.flat[cell[counted]] = codes[counted]
        return None if np.any(cells.flat[cell[counted]] != codes[counted]) else cells

    def by_region(self, values: Values) -> np.ndarray:
        return np.bincount(self.cell // self.size.shape[1], values, len(self.size))


def has_rate(data: SeparateLabels) -> np.ndarray:
    """Whether the treatment side has data for each outcome row."""
    table = data.table_of("outcomes")
    return np.asarray(table.unit if table.cell is None else table.cell) >= 0


def cells_of_rows(data: SeparateLabels, name: str) -> np.ndarray:
    """Each row's position among all the encoding's regions by periods."""
    region = np.asarray(data.table_of(name).population)
    period = data.table_of(name).strata
    return region * len(data.encoding.strata[0].levels) + np.asarray(period)[:, 0]


def on_the_grid(data: SeparateLabels, values: Values) -> np.ndarray:
    """The sums of values by outcome row, as all the encoding's regions by periods."""
    shape = len(data.encoding.populations), len(data.encoding.strata[0].levels)
    return np.bincount(cells_of_rows(data, "outcomes"), values, shape[0] * shape[1]).reshape(shape)


class ZeroCells(NamedTuple):
    """Cells that have no row because nobody bought. Both are all regions by periods."""

    is_zero: np.ndarray
    is_tested: np.ndarray


def grid_of(data: SeparateLabels, zeros: ZeroCells | None = None) -> Grid:
    """Periods with too few untested regions are left out. A design that cannot work is refused.

    Any `zeros` count as recorded, though their size is 0.
    """
    rows = inputs(data, "outcomes")
    regions = data.encoding.populations
    assert rows.strata is not None
    weight = np.asarray(rows.weight) * has_rate(data)
    marks = data.table_of("outcomes").tested
    size = on_the_grid(data, weight)
    recorded = size > 0
    tested = on_the_grid(data, weight * np.asarray(marks, bool)) > 0
    if zeros is not None:
        recorded = recorded | zeros.is_zero
        tested = tested | (zeros.is_zero & zeros.is_tested)

    controls = np.sum(recorded & ~tested, axis=0)
    options = panel_of(data)
    is_in_time = options.is_in_time(len(controls))
    controls = controls * is_in_time
    tested = tested & is_in_time
    compared = controls >= FEWEST_CONTROLS
    _check_controls(controls, tested.sum(axis=0) > 0, always_on=marks is None)
    untested = (recorded & ~tested)[:, compared]
    tested = tested[:, compared]
    _check_earlier_periods(untested, tested, regions)
    _check_links(untested, tested, regions)
    if options.strata is not None:
        _check_strata(untested, tested, options.strata)

    copies = 1 if rows.copies is None else rows.copies
    period = rows.strata[:, 0]
    usual = weight.sum() / np.sum(copies * (weight > 0))
    in_table = np.asarray(local(data.outcome_table()).mass, float).sum() / rows.weight.sum()
    return Grid(
        cell=rows.population * compared.sum() + np.maximum(np.cumsum(compared) - 1, 0)[period],
        weight=weight * compared[period] / usual,
        size=size[:, compared] / usual,
        tested=tested,
        periods=np.flatnonzero(compared),
        unit=float(in_table * usual),
        strata=None if options.strata is None else np.array(options.strata.codes),
    )


def _check_controls(controls: np.ndarray, has_test: np.ndarray, always_on: bool) -> None:
    if not always_on and not has_test.any():
        raise ValueError(
            "No outcome row is in a tested cell. Check that the outcomes reach into the test, and "
            "any column given as tested=."
        )
    most = controls[has_test | always_on].max()
    if most < FEWEST_CONTROLS:
        raise ValueError(
            f"There are too few control regions: at most {most} in a period of the test, where "
            f"{FEWEST_CONTROLS} are needed. If the report omits regions with no delivery, pass "
            "unlisted=0 to cells. If the controls had some of the treatment too, mark only the "
            "test's own cells with tested=."
        )
    periods = np.sum(controls >= FEWEST_CONTROLS)
    if periods < FEWEST_EARLIER and always_on:
        raise ValueError(
            f"There are too few periods: {periods}, where {FEWEST_EARLIER} are needed. If the "
            "report omits the earlier periods, which had no delivery, pass unlisted=0 to cells."
        )


def _check_earlier_periods(
    untested: np.ndarray, tested: np.ndarray, regions: Sequence[Label]
) -> None:
    earlier = np.where(tested.any(axis=1), untested.sum(axis=1), FEWEST_EARLIER)
    fewest = earlier.min()
    if fewest >= FEWEST_EARLIER:
        return
    listed = checks.show(regions[r] for r in np.flatnonzero(earlier == fewest).tolist())
    fault = (
        f"have too few earlier periods: {fewest}, where {FEWEST_EARLIER} are needed"
        if fewest
        else "are tested from their first period on, so they have no earlier period to compare with"
    )
    raise ValueError(
        f"The region(s) {listed} {fault}. Add earlier periods, or remove those regions. If the "
        "report omits periods with no delivery, pass unlisted=0 to cells, and if the outcomes omit "
        "their zeros, absent=0 to from_frames. If a budget was running before the test, mark only "
        "the test's own cells with tested=."
    )


def _check_links(untested: np.ndarray, tested: np.ndarray, regions: Sequence[Label]) -> None:
    """A tested cell needs controls that were also recorded in an untested period of its region."""
    untested = untested.astype(np.float32)
    are_linked = untested.T @ untested >= _FEWEST_LINKS  # periods by periods
    cut_off = np.any(tested & (untested @ are_linked == 0), axis=1)
    if cut_off.any():
        raise ValueError(
            "No control regions link the test to the earlier periods of the region(s) "
            f"{checks.show(regions[r] for r in np.flatnonzero(cut_off).tolist())}: {_FEWEST_LINKS} "
            "must be recorded, and untested, at both times. Add the controls' earlier periods."
        )


def _check_strata(untested: np.ndarray, tested: np.ndarray, strata: RegionColumn) -> None:
    """A stratum's shocks need a control to show them, and the error needs strata to compare."""
    codes = np.array(strata.codes)
    controls, tests = (
        group_sums(1.0 * cells, codes, len(strata.labels)) for cells in (untested, tested)
    )
    lacking = tests.any(axis=1) & ~np.any(tests * controls, axis=1)
    if lacking.any():
        raise ValueError(
            f"The stratum(s) {checks.show(strata.labels[s] for s in np.flatnonzero(lacking))} of "
            f"{strata.name!r} have no control region in the test, so their shocks would count as "
            "lift. Merge them with others, remove their regions, or leave out strata=."
        )
    is_control = untested.any(axis=1) & ~tested.any(axis=1)
    spare = np.maximum(np.bincount(codes, is_control) - 1, 0).sum()
    if tests.any(axis=1).sum() == 1 and spare < FEWEST_CONTROLS:
        raise ValueError(
            f"Only one stratum of {strata.name!r} is tested, and too few controls share a stratum "
            "to show its error. Leave out strata=."
        )


def nearest_earlier(observed: np.ndarray) -> np.ndarray:
    """For each cell, its region's latest observed period up to then, or else its first."""
    periods = np.where(observed, np.arange(observed.shape[1]), observed.argmax(axis=1)[:, None])
    return np.maximum.accumulate(periods, axis=1)
