"""The answers on a panel. Their errors treat the regions as the independent units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.answers.estimate import Estimate, ratio_estimate
from jaxuplift.answers.scores import Measured, Score, Scores
from jaxuplift.arrays.linalg import gram, normalised
from jaxuplift.data.status import is_identified
from jaxuplift.panels.comparison import Comparison, PerUnit
from jaxuplift.panels.placebos import RegionErrors, covariance_of

TESTED = "tested cells"


class PanelError(NamedTuple):
    weights: np.ndarray  # on the rows' outcomes
    regions: RegionErrors

    def compact(self) -> "PanelError":
        return self._replace(weights=self.weights[:0])


def estimate_of(value: float, errors: RegionErrors, target: str, level: float) -> Estimate:
    covariance = np.diag([errors.std_error() ** 2, 0])
    return ratio_estimate(value, 1, covariance, target, level, errors.freedom)


class PanelScores(Scores):
    def comparison(self) -> Comparison:
        assert self.fitted.rows.panel is not None
        return self.fitted.rows.panel

    def average(
        self, score: Score, within: np.ndarray, target: str, level: float, strength: float
    ) -> Measured:
        """A score's level is that of least squares, so the kriging's is put in its place."""
        comparison, stage, pilot = (
            self.comparison(),
            self.fitted.rows.first_stage,
            self.fitted.pilot,
        )
        grid, part = comparison.grid, normalised(within * self.mass)
        weight, on_rows = normalised(grid.weight), part * score.on_outcome
        seen = gram(stage.lever, weight, stage.unshrunk)
        on_level = np.linalg.pinv(seen.T, rtol=0) @ (on_rows @ stage.unshrunk)
        least_squares = weight * (stage.lever @ on_level)
        own_bias = np.einsum("r,j,rjk,rk", weight, on_level, stage.own_bias, pilot.uplift)
        value = part @ score.value - least_squares @ pilot.residual - own_bias

        on_rows = on_rows - least_squares
        response = on_level @ (seen - np.tensordot(weight, stage.own_bias, 1))
        contrast = comparison.kriging.effects.contrast(grid.sums(on_rows))
        contrast += np.tensordot(response, comparison.whole.contrasts, 1)
        within_cells = comparison.within_cells(on_rows, pilot.residual, stage.lever)
        errors = comparison.errors(contrast, pilot.residual, pilot.uplift, within_cells)
        estimate = estimate_of(value, errors, target, level)
        weights = within_cells.on_rows + grid.at_rows(contrast) * grid.parts()
        return Measured(
            estimate if is_identified(strength) else estimate.unbounded(),
            PanelError(weights, errors),
        )

    def covariance_of_groups(
        self, errors: Sequence[Any], along: np.ndarray
    ) -> tuple[np.ndarray, float]:
        regions = [error.regions for error in errors]
        return covariance_of(regions), float(np.median([error.freedom for error in regions]))


def per_unit_in(
    comparison: Comparison, cells: np.ndarray | None, treatment: int, level: float
) -> Measured:
    """The effect per unit of treatment in some of the cells, with no model of its shape."""
    own: PerUnit = comparison.whole if cells is None else comparison.per_unit(cells)
    uplift = comparison.whole.value
    if cells is not None and comparison.is_always_on:
        uplift = np.where(comparison.grid.at_rows(cells)[:, None], *np.split(own.value, 2))
    residual = comparison.residuals(uplift)
    errors = comparison.errors(own.contrasts[treatment], residual, own.value[: len(own.strength)])
    estimate = estimate_of(own.value[treatment], errors, TESTED, level)
    if not is_identified(own.strength[treatment]):
        estimate = estimate.unbounded()
    return Measured(estimate, PanelError(np.zeros(0), errors))


def cells_of(groups: np.ndarray, comparison: Comparison) -> np.ndarray | None:
    """Each tested cell's group and -1 for the others, if the groups are made of whole cells."""
    grid, counted = comparison.grid, comparison.grid.weight > 0
    cells = np.full(grid.size.shape, -1)
    cells.flat[grid.cell[counted]] = groups[counted]
    if np.any((grid.at_rows(cells) != groups) & counted):
        return None
    return np.where(grid.tested | comparison.is_always_on, cells, -1)
