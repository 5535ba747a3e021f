"""A panel's evidence on the curves of its doses.

Each measurement is a weighted sum of the tested regions' totals, so an effect may come late or
carry over, as in `lift`. The weights span the splines' rates over the regions' variances, which is
what generalised least squares would use. They also span the errors that the controls give to all
tested regions alike, so that the tiers are compared with each other too.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxuplift.answers.doses.bends import bow, is_clear
from jaxuplift.answers.doses.evidence import Evidence, Points, pilot
from jaxuplift.answers.doses.splines import Splines, splines_for
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.absent import rows_by_cell
from jaxuplift.designs.panel.comparison import Comparison, without_effects
from jaxuplift.designs.panel.counting import counts_rows
from jaxuplift.designs.panel.grid import on_the_grid
from jaxuplift.designs.panel.kriging import Kriging
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import or_one, ratio, unit_columns

# Of the largest: weaker combinations of the splines add time, and nothing that can be measured.
_LEAST_DIRECTION = 3e-3


class _Cells(NamedTuple):
    """The doses in a comparison's cells."""

    size: np.ndarray  # (regions,): in the unit of the cells' means
    doses: np.ndarray  # (regions, periods, treatments): per unit of size
    is_dosed: np.ndarray
    splines: Splines
    values: np.ndarray  # (dosed cells, coefficients): the splines, times the size

    def added(self, slopes: np.ndarray) -> np.ndarray:
        """What curves with these coefficients add to each cell's mean."""
        added = np.zeros(self.is_dosed.shape)
        added[self.is_dosed] = self.values @ slopes
        return added


def panel_evidence(
    comparison: Comparison, data: SeparateLabels, sizes: np.ndarray | None
) -> Evidence:
    grid = comparison.grid
    kriging = comparison.kriging
    cells = _cells(comparison, data, sizes)
    contrasts = np.array([*map(kriging.contrast, _targets(comparison, cells))])
    flat = contrasts.reshape(len(contrasts), -1)
    rates = contrasts[:, cells.is_dosed] @ cells.values
    outcomes = flat @ comparison.cell_outcomes().ravel()

    def whitener(covariance: np.ndarray) -> np.ndarray:
        variances, axes = np.linalg.eigh(covariance)
        return (axes / np.sqrt(np.maximum(variances, ROUNDING**2 * or_one(variances[-1])))).T

    # The errors' real size comes from the placebos, for the contrast that measures the curves.
    modelled = whitener(kriging.covariance(contrasts, np.ones(len(cells.size))))
    slopes = pilot(cells.splines, modelled @ rates, modelled @ outcomes).mean
    leading = np.tensordot(modelled.T @ modelled @ rates @ slopes, contrasts, 1)
    left = comparison.outcome - grid.at_rows(cells.added(slopes))
    residual = without_effects(left, grid, kriging.effects)
    errors = comparison.errors(leading, residual, comparison.whole.value)
    expected = kriging.variances(leading).real
    usual = ratio(errors.std_error() ** 2, expected.sum())
    factors = np.where(
        expected > ROUNDING * expected.mean(), ratio(errors.sizes**2, expected), usual
    )

    biases = [np.hypot(max(-b.least, b.most), b.std_error) * b.pattern for b in comparison.biases]
    patterns = np.dstack([comparison.slope_errors, *biases])
    shifts = np.tensordot(contrasts, patterns, 2)
    real = whitener(kriging.covariance(contrasts, factors) + shifts @ shifts.T)
    root = np.asarray(np.linalg.qr(real @ np.column_stack([rates, outcomes]), "r"))[
        : rates.shape[1]
    ]
    return Evidence(
        cells.splines,
        root[None, :, :-1],
        root[None, :, -1],
        np.zeros(1),
        errors.freedom,
        np.asarray(is_identified(comparison.whole.strength)),
        "a region's dose",
        panel_of(data).outcome,
        functools.partial(_points, comparison, cells, usual),
    )


def _cells(comparison: Comparison, data: SeparateLabels, sizes: np.ndarray | None) -> _Cells:
    grid = comparison.grid
    people = on_the_grid(data, np.asarray(data.outcome_table().mass, float))
    people = or_one(ratio(people.sum(axis=1), np.count_nonzero(people, axis=1)))
    if sizes is not None and panel_of(data).rows == "fixed" and rows_by_cell(data).max() > 1:
        raise ValueError("The rates of a sample of customers are per head already. Leave out per=.")
    size = (people if sizes is None else sizes) / (1 if counts_rows(data) else people)
    doses = grid.means(comparison.rates.value) / size[:, None, None]
    splines = splines_for(doses[grid.size > 0], data.encoding.treatments)
    is_dosed = np.any(doses > 0, axis=2)
    values = size[is_dosed.nonzero()[0], None] * splines.values(doses[is_dosed])
    return _Cells(size, doses, is_dosed, splines, values)


def _targets(comparison: Comparison, cells: _Cells) -> np.ndarray:
    """Weights on the cells' differences, as measurements by regions by periods."""
    kriging = comparison.kriging
    effects = kriging.effects
    if comparison.is_always_on:
        directions = _main_directions(
            cells.values / kriging.scale[cells.is_dosed.nonzero()[0], None]
        )
        return np.array([effects.weight * effects.residuals(cells.added(d)) for d in directions.T])

    tested = comparison.grid.tested
    untested = effects.weight > 0
    periods = tested.sum(axis=1, keepdims=True)
    since = tested - periods * ratio(1.0 * untested, untested.sum(axis=1, keepdims=True))
    region = cells.is_dosed.nonzero()[0]
    rates = group_sums(since[cells.is_dosed][:, None] * cells.values, region, len(tested))
    precision = ratio(1.0, kriging.scale[:, None] * _spreads(kriging, tested)[:, None])
    columns = [precision * rates, precision * periods * effects.covariates]
    weights = linalg.orth(
        np.hstack(
            [unit_columns(part @ _main_directions(part), np.ones(len(part))) for part in columns]
        ),
        _LEAST_DIRECTION,
    )
    return (precision * weights).T[:, :, None] * tested


def _spreads(kriging: Kriging, cells: np.ndarray) -> np.ndarray:
    """The error of each region's sum over the marked cells, in units of its scale."""
    return np.linalg.norm(kriging.hidden * (cells @ kriging.root), axis=1)


def _main_directions(columns: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(columns.T @ columns)
    return axes[:, variances > _LEAST_DIRECTION**2 * variances[-1]]


def _points(comparison: Comparison, cells: _Cells, factor: float, slopes: np.ndarray) -> Points:
    """Each tested region's mean over its flight. For a budget that is always on, each cell."""
    kriging = comparison.kriging
    grid = comparison.grid
    left = (
        kriging.differences(comparison.cell_outcomes() - cells.added(slopes)) / cells.size[:, None]
    )
    noise = np.sqrt(factor or 1.0) * kriging.scale / cells.size
    if comparison.is_always_on:
        recorded = grid.size > 0
        of_a_cell = noise[recorded.nonzero()[0]] * kriging.root[-1, -1]
        return Points(cells.doses[recorded], left[recorded], of_a_cell)
    flight = grid.tested & cells.is_dosed
    flight = np.where(flight.any(axis=1, keepdims=True), flight, grid.tested)
    periods = flight.sum(axis=1)
    shown = periods > 0
    doses = np.einsum("rs,rsj->rj", flight, cells.doses)[shown] / periods[shown, None]
    misfit, std_error = np.sum(grid.tested * left, axis=1), noise * _spreads(kriging, grid.tested)
    return Points(doses, misfit[shown] / periods[shown], std_error[shown] / periods[shown])


def regions_bend(comparison: Comparison, treatment: int) -> bool:
    """Whether the tested regions' returns differ by their dose. Their level stands in for size."""
    grid = comparison.grid
    kriging = comparison.kriging
    own = comparison.own[:, :, treatment]
    periods = own.sum(axis=1)
    size = np.abs(kriging.level)
    doses = ratio(np.sum(own * comparison.added[:, :, treatment], axis=1), periods * size)
    weight = ratio(periods * size, kriging.scale * _spreads(kriging, own)) ** 2
    direction = bow(doses, weight) if weight.any() else weight
    if not direction.any():
        return False
    contrast = kriging.contrast(own * ratio(weight * direction, periods * size)[:, None])
    uplift = comparison.whole.value
    contrast -= np.tensordot(
        np.tensordot(contrast, grid.means(comparison.treatment), 2), comparison.whole.contrasts, 1
    )
    value = float(np.sum(contrast * comparison.cell_outcomes()))
    # The errors must not count the bend itself as scatter.
    bowed = own * (size * direction)[:, None]
    left = comparison.residuals(uplift) - grid.at_rows(
        bowed * ratio(value, np.sum(contrast * bowed))
    )
    errors = comparison.errors(contrast, left, uplift)
    return is_clear(value, errors.std_error(), errors.freedom)
