"""The answers on a panel. Their errors treat the regions as the independent units."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.answers.scores import Scores
from jaxuplift.answers.terms import Measured, Term
from jaxuplift.data.estimate import Estimate, critical_value
from jaxuplift.data.status import is_identified
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import gram, normalised, or_one, ratio
from jaxuplift.panels.comparison import Comparison, PerUnit
from jaxuplift.panels.placebos import RegionErrors, covariance_of

TESTED = "tested cells"


class PanelError(NamedTuple):
    weights: np.ndarray  # on the rows' outcomes
    regions: RegionErrors

    def compact(self) -> "PanelError":
        return self._replace(weights=self.weights[:0])


def estimate_of(value: float, errors: RegionErrors, target: str, level: float) -> Estimate:
    """Where the interval spans a possible bias, the standard error is one that gives its width."""
    critical, value = float(critical_value(level, errors.freedom)), float(value)
    below, above = errors.reach(critical)
    std_error = (below + above) / (2 * critical)
    estimate = Estimate(value, std_error, value - below, value + above, target, level)
    return estimate.resting_on(errors.freedom)


class PanelScores(Scores):
    def comparison(self) -> Comparison:
        assert self.fitted.rows.panel is not None
        return self.fitted.rows.panel

    def cell_sums(self, values: np.ndarray) -> np.ndarray:
        cell = self.parameters.by_place("cell", lambda: self.comparison().grid.cell)
        shape = self.parameters.overall("grid", lambda: self.comparison().grid.size.shape)
        return group_sums(values, cell, shape[0] * shape[1]).reshape(*shape, *values.shape[1:])

    def _by_cell(self, weights: np.ndarray) -> np.ndarray:
        """The sums of weights by row, and then those of the weights times the residual."""
        weighted = (weights.T * self.fitted.pilot.residual).T
        return np.stack([self.cell_sums(weights), self.cell_sums(weighted)])

    def shared_sums(self) -> np.ndarray:
        rows = self.fitted.rows
        weight = (self.mass * (rows.weight > 0))[:, None]
        return self._by_cell(np.column_stack([weight, weight * rows.first_stage.lever]))

    def sums(self, term: Term) -> tuple[np.ndarray, ...]:
        part = term.within * self.mass
        on_rows = part * term.score.on_outcome
        totals = np.array([part.sum(), part @ term.score.value])
        return totals, on_rows @ self.fitted.rows.first_stage.unshrunk, self._by_cell(on_rows)

    def measure(self, term: Term, sums: Any, shared: Any, level: float) -> Measured:
        """A score's level is that of least squares, so the kriging's is put in its place."""
        comparison, pilot = self.comparison(), self.fitted.pilot
        grid, stage = comparison.grid, self.fitted.rows.first_stage
        (_, value), on_rates, of_score = (part / or_one(sums[0][0]) for part in sums)
        shared, weight = shared / shared[0, :, :, 0].sum(), normalised(grid.weight)
        seen = gram(stage.lever, weight, stage.unshrunk)
        on_level = np.linalg.pinv(seen.T, rtol=0) @ on_rates
        least_squares = shared[..., 1:] @ on_level
        own_bias = np.einsum("r,j,rjk,rk", weight, on_level, stage.own_bias, pilot.uplift)
        value = value - least_squares[1].sum() - own_bias

        on_cells, products = of_score - least_squares
        response = on_level @ (seen - np.tensordot(weight, stage.own_bias, 1))
        contrast = comparison.kriging.effects.contrast(on_cells)
        contrast += np.tensordot(response, comparison.whole.contrasts, 1)
        on_rows = normalised(term.within * self.mass) * term.score.on_outcome
        within_cells = comparison.within_cells(
            on_rows - weight * (stage.lever @ on_level),
            products - on_cells * ratio(shared[1, :, :, 0], shared[0, :, :, 0]),
            shared[0, :, :, 1:],
        )
        errors = comparison.errors(contrast, pilot.residual, pilot.uplift, within_cells)
        estimate = estimate_of(value, errors, term.target, level)
        weights = within_cells.on_rows + grid.at_rows(contrast) * grid.parts()
        return Measured(
            estimate if is_identified(term.strength) else estimate.unbounded(),
            PanelError(weights, errors),
        )

    def target(self, treatments: Sequence[int], within: Any = 1.0) -> str:
        """Periods with too few controls have no mass here, but they are rows of the table."""
        weight = np.asarray(self.data.outcome_table().weight) * within
        return (
            "trimmed rows" if weight @ (self.mass == 0) > 0 else super().target(treatments, within)
        )

    def joint_tails(self, errors: Sequence[Any]) -> float:
        return float(np.median([error.regions.tails() for error in errors]))

    def joint_covariance(self, errors: Sequence[Any]) -> tuple[np.ndarray, float]:
        regions = [error.regions for error in errors]
        uncertainty = float(np.mean([1 / error.freedom for error in regions]))
        return covariance_of(regions), 1 / uncertainty if uncertainty else np.inf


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
    if not own.strength[treatment]:  # nothing was added, or only together with another treatment
        estimate = Estimate(np.nan, np.inf, -np.inf, np.inf, TESTED, level)
    elif not is_identified(own.strength[treatment]):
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
