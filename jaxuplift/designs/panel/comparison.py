"""A panel's outcome and rates, each less its prediction, and the effect per unit that follows."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from jaxuplift.data.status import STRONGEST, is_identified
from jaxuplift.designs.panel.biases import Bias, placebo_test, selection
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.kriging import Kriging, fit_kriging
from jaxuplift.designs.panel.launches import cells_of_each
from jaxuplift.designs.panel.levels import earlier_shares, period_lines
from jaxuplift.designs.panel.placebos import RegionErrors, RegionParts, region_errors
from jaxuplift.designs.panel.two_way import TwoWay, two_way
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import mean, normalised, or_one, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rates.result import Rates

_NO_PART = 1e-3  # of the largest weight on a tested region: one with less is not in the estimate


class PanelRowRates(NamedTuple):
    """The rates at the outcome rows."""

    fitted: Rates
    group: np.ndarray  # each row's among the fitted rates' errors
    value: np.ndarray  # (rows, treatments)
    own_bias: np.ndarray  # (rows, treatments, treatments): their covariance with the cell's mean
    people: np.ndarray | float = 1.0  # what each row's rate has been multiplied by

    def variances(self, exposure: np.ndarray) -> np.ndarray:
        """By region, that of a sum of the rates with these weights by row and treatment."""
        errors = self.fitted.errors
        regions = len(self.fitted.encoding.populations)
        sums = group_sums((self.people * exposure.T).T, self.group, len(errors.step))
        return np.bincount(self.fitted.owners(), errors.group_variances(sums[:, :, None]), regions)


class PerUnit(NamedTuple):
    """Each treatment's effect per unit in some cells, by instrumental variables."""

    value: np.ndarray  # (treatments,)
    contrasts: np.ndarray  # (treatments, regions, periods): the weights on the cells that give it
    strength: np.ndarray  # by how many standard errors the added treatment stands from 0

    def of(self, cells: np.ndarray) -> np.ndarray:
        return np.tensordot(self.contrasts, cells, 2)


class Comparison(NamedTuple):
    grid: Grid
    rates: PanelRowRates
    outcome: np.ndarray  # (rows,): less what x explains of it in the untested cells
    treatment: np.ndarray  # (rows, treatments): the rates, likewise
    kriging: Kriging
    added: np.ndarray  # (regions, periods, treatments): the rates less their prediction
    own: np.ndarray  # (regions, periods, treatments): the cells in which each was tested
    placebo: float
    actual: np.ndarray  # (regions, periods): the mean outcome
    misfit: np.ndarray  # (regions, periods): what a wrong level or slope puts into its differences
    biases: list[Bias]  # and what else may be in them
    slope_errors: np.ndarray  # (regions, periods, patterns): the noise of adjusting for a price
    whole: Any = None  # the PerUnit of all cells
    stretch: float = 1.0  # of every error, where a running budget's effect is a part of the level
    # If the rows are a sample with the table's means in each cell: the part of the noise within the
    # cells that is left in the table.
    thinning: Values | float = 1.0

    @property
    def is_always_on(self) -> bool:
        return not self.grid.tested.any()

    def placebo_or_none(self) -> float | None:
        return None if np.isnan(self.placebo) else float(self.placebo)

    def cell_outcomes(self) -> np.ndarray:
        return self.grid.means(self.outcome) - self.misfit

    def targets(self, effects: TwoWay) -> np.ndarray:
        """For each treatment, the weights on the cells' differences that make its instrument.

        A tested cell counts by its size. It is shared among the treatments that were tested in it,
        as its region's amounts so far are. If the budget is always on, the instrument is what the
        effects leave of it.
        """
        if self.is_always_on:
            rates = np.moveaxis(self.grid.means(self.treatment), 2, 0)
            varies = np.reshape(self.added.any(axis=(0, 1)), (-1, 1, 1))
            return varies * np.stack([effects.weight * effects.residuals(rate) for rate in rates])
        size = self.grid.size * self.grid.tested
        so_far = np.abs(np.cumsum(size[:, :, None] * self.added, axis=1))
        so_far = self.own * (ratio(so_far, so_far.max(axis=(0, 1))) + ROUNDING**2)
        return np.moveaxis(ratio(so_far, so_far.sum(axis=2, keepdims=True)), 2, 0) * size

    def own_bias(self, effects: TwoWay) -> np.ndarray:
        """At each row, the covariance of the rates with an instrument that has seen their noise."""
        periods = or_one(np.sum(effects.weight > 0, axis=1, keepdims=True))
        left = self.is_always_on * (1 - effects.leverage()) * (1 - 1 / periods)
        return self.grid.at_rows(left)[:, None, None] * self.rates.own_bias

    def per_unit(self, cells: np.ndarray | None = None) -> PerUnit:
        """In the marked cells, or in all.

        An always-on budget's other cells are the controls, so they get effects of their own too.
        Those come after the marked cells'.
        """
        grid = self.grid
        effects = self.kriging.effects
        everywhere = np.ones(grid.size.shape, bool)
        parts = [everywhere] if cells is None else [cells, ~cells][: 1 + self.is_always_on]
        targets = self.targets(effects)
        biases = grid.means(self.own_bias(effects))
        contrasts = np.stack(
            [self.kriging.contrast(p * target) for p in parts for target in targets]
        )
        own_bias = linalg.block_diag(*(np.tensordot(p * effects.weight, biases, 2) for p in parts))

        def applied(weights: np.ndarray, rates: np.ndarray) -> np.ndarray:
            masks = parts if self.is_always_on else [everywhere]
            return np.hstack([np.tensordot(weights * mask, rates, 2) for mask in masks])

        response = applied(contrasts, grid.means(self.treatment)) - own_bias
        gross = applied(np.abs(contrasts), np.abs(grid.means(self.rates.value)))
        response = response * (np.abs(response) > ROUNDING * gross)
        left = or_one(np.abs(contrasts).sum(axis=(1, 2)))
        right = np.tile(or_one(mean(np.abs(self.rates.value), grid.weight)), len(parts))
        solver = np.linalg.pinv(response / np.outer(left, right), ROUNDING) / np.outer(right, left)
        contrasts = np.tensordot(solver, contrasts, 1)
        is_solved = np.isclose(np.diag(solver @ response), 1, 1e-3)[: len(targets)]
        value = np.tensordot(contrasts, self.cell_outcomes(), 2)
        return PerUnit(value, contrasts, is_solved * self._strengths(contrasts))

    def _strengths(self, contrasts: np.ndarray) -> np.ndarray:
        """Each contrast of its own treatment's rates is 1, so this is one over that's error."""
        grid = self.grid
        units = np.eye(self.treatment.shape[1])
        noise = [
            self.rates.variances(np.outer(grid.at_rows(contrast) * grid.parts(), unit)).sum()
            for contrast, unit in zip(contrasts, units, strict=False)
        ]
        # An instrument that holds the same noise doubles its variance (Bekker, 1994).
        return ((1 + self.is_always_on) * np.array(noise) + STRONGEST**-2) ** -0.5

    def residuals(self, uplift: Values) -> np.ndarray:
        """What an uplift, by row or the same for all, and the two-way effects leave of y."""
        left = self.outcome - np.sum(self.treatment * uplift, axis=1)
        return without_effects(left, self.grid, self.kriging.effects)

    def errors(
        self,
        contrast: np.ndarray,
        residual: Values,
        uplift: Values,
        within_cells: "WithinCells | None" = None,
        *,
        is_total: bool = False,
    ) -> RegionErrors:
        """Those of an estimate with these weights on the cells' means, and any within the cells.

        The tested regions also have noise in their rates, and in who is treated among the outcome
        rows. A total has none from either, since it is what really happened to those rows.
        """
        grid = self.grid
        inner = np.sqrt(self.thinning) * grid.within_cells(residual)
        on_rows, by_region = within_cells or (0.0, 0.0)
        amounts = np.abs(ratio(self.added, np.abs(self.added).max(axis=(0, 1)))).sum(axis=2)
        on_cells = grid.at_rows(contrast) * grid.parts()
        tested = grid.at_rows(grid.tested)
        usual = ratio(*(grid.by_region(~tested * grid.weight * v) for v in (inner**2, 1)))
        excess = grid.by_region(tested * (on_cells * inner) ** 2)
        excess = np.maximum(excess - usual * grid.by_region(tested * on_cells**2), 0)
        on_test = np.abs(contrast * grid.tested).sum(axis=1)
        parts = RegionParts(
            contrast,
            value=self.kriging.parts(contrast, grid.means(residual)) + by_region,
            dose=np.sum(contrast * grid.tested * amounts, axis=1)
            * (on_test > _NO_PART * on_test.max()),
            row_variance=grid.by_region((on_rows * inner) ** 2),
            tested_variance=excess + self.rates.variances((on_cells + on_rows)[:, None] * uplift),
        )
        errors = region_errors(self.kriging, parts, is_total=is_total)
        biases = np.reshape([bias.of(contrast) for bias in self.biases], (-1, 3))
        of_slopes = np.sum(np.tensordot(contrast, self.slope_errors, 2) ** 2)
        sizes = np.sqrt(errors.sizes**2 + of_slopes * normalised(errors.sizes**2))
        return errors._replace(sizes=self.stretch * sizes, biases=self.stretch * biases)

    def within_cells(
        self, on_rows: np.ndarray, sums: np.ndarray, levers: np.ndarray
    ) -> "WithinCells":
        """What is left of weights on the rows, once those on their cells' means are set apart.

        By cell, `sums` are those of what is left times the residual, and `levers` of the lever.
        A period may move the outcome differently at each x. That cancels in the estimate, but not
        in one region's part of it, so it is fitted among the untested cells and taken out.
        """
        grid = self.grid
        on_rows = on_rows - grid.at_rows(grid.sums(on_rows)) * grid.parts()
        for instrument in np.moveaxis(levers, 2, 0):
            untested = instrument * ~grid.tested
            effects = two_way(untested**2, self.kriging.level)
            sums = sums - instrument * effects.fitted(untested * sums)
        return WithinCells(on_rows, sums.sum(axis=1))


class WithinCells(NamedTuple):
    on_rows: np.ndarray  # weights whose sum is 0 in each cell
    by_region: np.ndarray  # each region's part in their sum with the residuals


def without_effects(values: np.ndarray, grid: Grid, effects: TwoWay) -> np.ndarray:
    """Values by row, less the effects that are fitted to their cells' means."""
    if values.ndim == 2:
        columns = [without_effects(column, grid, effects) for column in values.T]
        return np.reshape(columns, values.T.shape).T
    if not values.any():  # as in the columns that only pad a table
        return np.zeros(len(values))
    means = grid.means(values)
    return (grid.weight > 0) * (values - grid.at_rows(means - effects.residuals(means)))


def compared(
    grid: Grid,
    rates: PanelRowRates,
    y: np.ndarray,
    outcome: np.ndarray,
    treatment: np.ndarray,
    slope_errors: np.ndarray,
) -> Comparison:
    actual = grid.means(y)
    gross = np.abs(rates.value).max(axis=0)
    placebo = placebo_test(grid.means(outcome), actual, grid)
    budgets = np.einsum(
        "rs,rsj->jr", earlier_shares(grid.size, grid.tested), grid.means(rates.value)
    )

    def net_of(effects: np.ndarray) -> Comparison:
        """The levels and the shocks are those of the outcome without these effects per unit."""
        values = grid.means(outcome - treatment @ effects)
        without = grid.means(rates.value @ effects)
        kriging = fit_kriging(values, actual - without, grid.size, grid.tested, grid.strata)
        added = np.stack([kriging.differences(grid.means(rate)) for rate in treatment.T], axis=2)
        added = added * (np.abs(added).max(axis=(0, 1)) > ROUNDING * gross)
        choice = selection(kriging, actual, grid.tested, [*budgets])
        comparison = Comparison(
            grid=grid,
            rates=rates,
            outcome=outcome,
            treatment=treatment,
            kriging=kriging,
            added=added,
            own=cells_of_each(added, grid, actual),
            placebo=placebo.p_value,
            actual=actual,
            misfit=choice.chosen,
            slope_errors=slope_errors,
            biases=choice.biases + placebo.carried_forward(kriging, grid.tested),
        )
        slopes = period_lines(kriging.effects, actual - without, kriging.level)[1]
        in_level = budgets[:, :, None] * (slopes - choice.flattening)
        return _with_budgets_out_of_the_level(comparison, in_level, effects)

    comparison = net_of(0 * gross)
    if not (comparison.is_always_on and is_identified(comparison.whole.strength).any()):
        return comparison
    # An always-on budget's effect would pass for noise and for a part of the level. The weights
    # would then favour regions in which it happens to be small. So this is two-step generalised
    # least squares. An effect that is not identified is wild, and would put the rates' noise into
    # the weights.
    return net_of(comparison.whole.value * is_identified(comparison.whole.strength))


def _with_budgets_out_of_the_level(
    comparison: Comparison, in_level: np.ndarray, taken: np.ndarray
) -> Comparison:
    """A running budget's effect is a part of the level, but does not grow with the market.

    For each treatment, `in_level` is the region's earlier mean rate times the period's slope on the
    level. The effects that were `taken` out of the level are off by some d, and so the estimate is
    off by K·d, where K is its contrast of `in_level`. One step of Newton's method removes that.
    """
    whole = comparison.per_unit()
    is_known = is_identified(whole.strength)
    if not (in_level.any() and is_known.any()):
        return comparison._replace(whole=whole)
    feedback = np.tensordot(whole.contrasts, in_level, ((1, 2), (1, 2))) * np.outer(
        is_known, is_known
    )
    solver = np.linalg.inv(np.eye(len(taken)) - feedback)
    step = solver @ (is_known * (whole.value - taken))
    comparison = comparison._replace(
        misfit=comparison.misfit - np.tensordot(step, in_level, 1),
        stretch=max(float(np.abs(np.diag(solver)).max()), 1),
    )
    return comparison._replace(whole=whole._replace(value=whole.of(comparison.cell_outcomes())))
