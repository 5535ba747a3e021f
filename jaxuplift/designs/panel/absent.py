"""A panel's cells that have no outcome row: were they lost, or did nobody buy?"""

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.grid import ZeroCells, grid_of, has_rate, on_the_grid
from jaxuplift.designs.panel.kriging import Kriging, fit_kriging
from jaxuplift.designs.panel.launches import delivery, tested_cells
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.designs.panel.placebos import RegionParts, region_errors
from jaxuplift.numerics.linalg import ratio

# A run of absent cells at either end is no run of zeros if its chance would be under this. The
# records then start late or end early.
_LEAST_CHANCE = 1e-8
_UNSEEN = 0.02  # zeros that a region with no gap is given, so that a run of about three is too long
_NEAR_ZERO = 3.0  # of a region's standard deviations, within which a 0 may be one of its values
_OTHER_SIGN = 0.1  # of the cells: fewer with the rarer sign are stray ones, such as refunds
_LISTED = 0.1  # zeros for each gap, from which on an export is seen to list its zeros
_MATTERS = 0.5  # standard errors of the total


def inner_gaps(has_rows: np.ndarray) -> np.ndarray:
    """The absent cells between a region's first record and its last."""
    since, until = (np.maximum.accumulate(has_rows[:, ::way], axis=1)[:, ::way] for way in (1, -1))
    return since & until & ~has_rows


def zeros_of(has_rows: np.ndarray) -> np.ndarray:
    """The cells that `absent=0` fills, in the periods that any region has."""
    listed = has_rows.any(axis=0)
    zeros = listed & inner_gaps(has_rows)
    chance = ratio(zeros.sum(axis=1) + _UNSEEN, np.sum(zeros | has_rows, axis=1))
    for way in (1, -1):
        run = listed & ~np.maximum.accumulate(has_rows[:, ::way], axis=1)[:, ::way]
        zeros |= run & (chance ** run.sum(axis=1) > _LEAST_CHANCE)[:, None]
    return zeros & has_rows.any(axis=1, keepdims=True)


def rows_by_cell(data: SeparateLabels) -> np.ndarray:
    return on_the_grid(data, np.asarray(data.table_of("outcomes").weight) > 0)


def _as_zero_cells(data: SeparateLabels, is_zero: np.ndarray) -> ZeroCells:
    marks = data.table_of("outcomes").tested
    tested = None if marks is None else tested_cells(data, np.asarray(marks))
    return ZeroCells(is_zero, np.zeros_like(is_zero) if tested is None else tested)


def zero_cells(data: SeparateLabels) -> ZeroCells | None:
    """Those that the user has declared, and that have not been given a row."""
    if panel_of(data).absent != 0:
        return None
    has_rate_in = on_the_grid(data, has_rate(data)).any(axis=1, keepdims=True)
    is_zero = zeros_of(rows_by_cell(data) > 0) & has_rate_in
    return _as_zero_cells(data, is_zero) if is_zero.any() else None


def check_absent(data: SeparateLabels) -> None:
    """Ask for `absent=` if some gaps may well be zeros, and that would change the total."""
    rows = rows_by_cell(data)
    gaps = inner_gaps(rows > 0) & rows.any(axis=0)
    if panel_of(data).absent is not None or not gaps.any():
        return
    grid = grid_of(data)
    table = data.outcome_table()
    sums = grid.sums(grid.weight * np.asarray(table.label))
    recorded = grid.size > 0
    gaps = gaps[:, grid.periods]
    if rows.max() == 1 and np.sum(recorded & (sums == 0)) >= _LISTED * gaps.sum():
        return
    kriging = fit_kriging(sums, sums, 1.0 * recorded, grid.tested)
    zeros = gaps & may_be_zero(sums, recorded, kriging)
    if not zeros.any():
        return

    usual_size = ratio(grid.size.sum(axis=1), recorded.sum(axis=1))
    amounts = usual_size[:, None] * delivery(data).amounts[:, grid.periods, 0]
    tested = grid.tested | (zeros & _as_zero_cells(data, rows == 0).is_tested[:, grid.periods])
    total, std_error = _total(kriging, sums, grid.tested, amounts)
    filled = fit_kriging(sums, sums, 1.0 * (recorded | zeros), tested)
    if abs(_total(filled, sums, tested, amounts)[0] - total) > _MATTERS * std_error:
        regions = (data.encoding.populations[r] for r in np.flatnonzero(zeros.any(axis=1)))
        raise ValueError(
            f"{zeros.sum():,} cell(s) have no outcome row, in the region(s) "
            f"{checks.show(regions)}, whose outcome may well be 0. The lift depends on what they "
            "are. Pass absent=0 to "
            'from_frames if the export leaves out its zeros, or absent="missing" if they were lost.'
        )


def may_be_zero(sums: np.ndarray, recorded: np.ndarray, kriging: Kriging) -> np.ndarray:
    """Where 0 is within the region's noise, or is one step below a count that the region has."""
    residuals = kriging.effects.residuals(sums)
    untested = kriging.effects.weight > 0
    spread = np.sqrt(ratio(np.sum(untested * residuals**2, axis=1), untested.sum(axis=1)))
    spread = np.maximum(spread, kriging.scale / np.sqrt(2))  # the scale is that of a change
    values = np.unique(np.abs(sums[recorded]))
    step = values[1] - values[0] if len(values) > 1 else values[0]
    least = np.min(np.abs(sums), axis=1, where=recorded, initial=np.inf)
    is_near = np.abs(sums - residuals) < _NEAR_ZERO * spread[:, None]
    # An outcome that is often of either sign is not one that an export omits when it is 0.
    has_one_sign = np.abs(np.sign(sums).sum()) > np.count_nonzero(sums) * (1 - 2 * _OTHER_SIGN)
    return has_one_sign & (is_near | np.isclose(least, step, 1e-3, 0)[:, None])


def _total(
    kriging: Kriging, sums: np.ndarray, tested: np.ndarray, amounts: np.ndarray
) -> tuple[float, float]:
    """With its standard error. For a budget that is always on, it is the lift per unit."""
    effects = kriging.effects
    residuals = kriging.effects.residuals(sums)
    contrast = kriging.contrast(tested if tested.any() else effects.weight * amounts)
    if not tested.any():
        contrast = ratio(contrast, np.sum(contrast * amounts))
        residuals = residuals - np.sum(contrast * sums) * effects.residuals(amounts)
    parts = RegionParts(contrast, kriging.parts(contrast, residuals), np.zeros(len(sums)))
    return float(np.sum(contrast * sums)), region_errors(kriging, parts).std_error()
