"""Means of scores on a panel. Their errors treat the regions as the independent units."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.answers.effects.average import GroupAverages, GroupQuestion
from jaxuplift.answers.effects.groups import present_groups
from jaxuplift.answers.effects.lift import TESTED
from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.rows import ScoredRows, ScoreLayout, scored_rows
from jaxuplift.answers.scores.terms import Measured, Term
from jaxuplift.data.estimate import Estimate, critical_value
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.comparison import Comparison, PerUnit
from jaxuplift.designs.panel.placebos import RegionErrors, covariance_of
from jaxuplift.designs.panel.residuals import comparison_of
from jaxuplift.numerics.linalg import gram, normalised, or_one, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rows import CrossFit


class PanelError(NamedTuple):
    weights: np.ndarray  # on the rows' outcomes
    regions: RegionErrors

    def compact(self) -> "PanelError":
        return self._replace(weights=self.weights[:0])


def estimate_of(value: float, errors: RegionErrors, target: str, level: float) -> Estimate:
    """Where the interval spans a possible bias, the standard error is one that gives its width."""
    critical = float(critical_value(level, errors.freedom))
    value = float(value)
    below, above = errors.reach(critical)
    std_error = (below + above) / (2 * critical)
    estimate = Estimate(value, std_error, value - below, value + above, target, level)
    return estimate.resting_on(errors.freedom)


class _CellSums(NamedTuple):
    """By region and period: those of weights by row, and of the weights times the residual."""

    weights: np.ndarray
    products: np.ndarray


def _cell_sums(scored: ScoredRows, weights: np.ndarray) -> _CellSums:
    products = (weights.T * scored.rows.residual).T
    return _CellSums(scored.cell_sums(weights), scored.cell_sums(products))


class _TermSums(NamedTuple):
    """Weighted by p = within·mass."""

    totals: np.ndarray  # Σ p, and Σ p·score
    on_rates: np.ndarray  # (treatments,): of the weights on the outcome, times the rates
    by_cell: _CellSums  # of those weights


class _TableSums(NamedTuple):
    """Those that every term needs."""

    mass: _CellSums
    lever: _CellSums


class _Summation(NamedTuple):
    def of_term(self, scored: ScoredRows, term: Term) -> _TermSums:
        weight = term.within * scored.mass
        on_rows = weight * term.score.on_outcome
        return _TermSums(
            totals=np.array([weight.sum(), weight @ term.score.value]),
            on_rates=on_rows @ scored.rows.first_stage.unshrunk,
            by_cell=_cell_sums(scored, on_rows),
        )

    def of_table(self, scored: ScoredRows) -> _TableSums:
        weight = scored.mass * (scored.rows.weight > 0)
        lever = weight[:, None] * scored.rows.first_stage.lever
        return _TableSums(_cell_sums(scored, weight), _cell_sums(scored, lever))


class PanelScores(Scores):
    def summation(self) -> _Summation:
        return _Summation()

    def measure(self, term: Term, sums: _TermSums, shared: _TableSums, level: float) -> Measured:
        """A score's level is that of least squares, so the kriging's is put in its place."""
        comparison = comparison_of(self.fitted.residualized)
        grid = comparison.grid
        rows = self.fitted.rows
        stage = rows.first_stage
        weight = normalised(grid.weight)
        sums = jax.tree.map(lambda part: part / or_one(sums.totals[0]), sums)
        shared = jax.tree.map(lambda part: part / shared.mass.weights.sum(), shared)

        # The combination of the levers that gives the same level as the score does.
        seen = gram(stage.lever, weight, stage.unshrunk)
        on_level = np.linalg.pinv(seen.T, rtol=0) @ sums.on_rates
        least_squares = _CellSums(*(part @ on_level for part in shared.lever))
        own_bias = np.einsum("r,j,rjk,rk", weight, on_level, stage.own_bias, rows.uplift)
        value = sums.totals[1] - least_squares.products.sum() - own_bias

        on_cells = sums.by_cell.weights - least_squares.weights
        products = sums.by_cell.products - least_squares.products
        response = on_level @ (seen - np.tensordot(weight, stage.own_bias, 1))
        contrast = comparison.kriging.effects.contrast(on_cells)
        contrast += np.tensordot(response, comparison.whole.contrasts, 1)
        on_rows = normalised(term.within * self.mass) * term.score.on_outcome
        within_cells = comparison.within_cells(
            on_rows - weight * (stage.lever @ on_level),
            products - on_cells * ratio(shared.mass.products, shared.mass.weights),
            shared.lever.weights,
        )
        errors = comparison.errors(contrast, rows.residual, rows.uplift, within_cells)
        estimate = estimate_of(value, errors, term.target, level)
        weights = within_cells.on_rows + grid.at_rows(contrast) * grid.parts()
        return Measured(
            estimate if is_identified(term.strength) else estimate.unbounded(),
            PanelError(weights, errors),
        )

    def target(self, treatments: Sequence[int], within: Values | float = 1.0) -> str:
        """Periods with too few controls have no mass here, but they are rows of the table."""
        weight = self.fitted.rows.table.weight * within
        if weight @ (self.mass == 0) > 0:
            return "trimmed rows"
        return super().target(treatments, within)

    @staticmethod
    def joint_tails(errors: Sequence[PanelError]) -> float:
        return float(np.median([error.regions.tails() for error in errors]))

    @staticmethod
    def joint_covariance(errors: Sequence[PanelError]) -> tuple[np.ndarray, float]:
        regions = [error.regions for error in errors]
        uncertainty = float(np.mean([1 / error.freedom for error in regions]))
        return covariance_of(regions), 1 / uncertainty if uncertainty else np.inf


def panel_scores(fitted: CrossFit, data: SeparateLabels) -> PanelScores:
    rows = fitted.rows
    grid = comparison_of(fitted.residualized).grid
    is_counted = (rows.weight > 0) | ~rows.covered  # periods left out have been warned of
    layout = ScoreLayout(is_counted, leverage=np.zeros(len(is_counted)), cell=grid.cell)
    return PanelScores(fitted, data, scored_rows(fitted, layout, grid.size.shape))


def per_unit_in(
    comparison: Comparison, cells: np.ndarray | None, treatment: int, level: float
) -> Measured:
    """The effect per unit of treatment in some of the cells, with no model of its shape."""
    per_unit: PerUnit = comparison.whole if cells is None else comparison.per_unit(cells)
    uplift = comparison.whole.value
    if cells is not None and comparison.is_always_on:
        uplift = np.where(comparison.grid.at_rows(cells)[:, None], *np.split(per_unit.value, 2))
    residual = comparison.residuals(uplift)
    errors = comparison.errors(
        per_unit.contrasts[treatment], residual, per_unit.value[: len(per_unit.strength)]
    )
    estimate = estimate_of(per_unit.value[treatment], errors, TESTED, level)
    if not per_unit.strength[treatment]:  # none was added, or only with another treatment
        estimate = Estimate(np.nan, np.inf, -np.inf, np.inf, TESTED, level)
    elif not is_identified(per_unit.strength[treatment]):
        estimate = estimate.unbounded()
    return Measured(estimate, PanelError(np.zeros(0), errors))


def per_unit_by_group(scores: Scores, question: GroupQuestion) -> GroupAverages | None:
    """The effect in each group's tested cells, or None if the groups are not of whole cells."""
    comparison = comparison_of(scores.fitted.residualized)
    grid = comparison.grid
    cells = grid.labelled(question.groups.codes)
    if cells is None:
        return None
    cells = np.where(grid.tested | comparison.is_always_on, cells, -1)
    present = present_groups(cells[cells >= 0])
    return GroupAverages(
        present,
        measured=(
            per_unit_in(comparison, cells == i, j, question.level)
            for j in scores.treatments()
            for i in present
        ),
        # Groups of whole regions are independent but for the controls.
        are_apart=bool(np.all((cells < 0) | (cells == cells.max(axis=1)[:, None]))),
        need_errors=False,  # cells with no spend simply have no return
    )
