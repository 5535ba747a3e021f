"""A panel's rows, with their lever and residual outcome.

A shock is common to its cell, so it moves the level of the uplift and hardly its shape. The shape
is fitted on the instrument of the least-squares imputation estimator, which suits the rows' own
noise. The level is then that of the kriging, which suits the shocks.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxuplift.arrays.linalg import as_counts, gram, mean, normalised, ratio
from jaxuplift.arrays.matrices import gram_inverse
from jaxuplift.arrays.values import Values, local, pick, stack
from jaxuplift.data.inputs import Inputs, inputs, population_columns
from jaxuplift.data.sampling import folds, seed_of
from jaxuplift.data.tables import RowRates, SeparateLabels
from jaxuplift.learner.problem import CAPACITY, FOLDS
from jaxuplift.learner.regression import Effort, regress, shifted
from jaxuplift.learner.scaling import Columns, fit_columns
from jaxuplift.lever.centring import Lever, lever_of
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.lever.fixed_effects import fixed_effects
from jaxuplift.models.learned import Scaler
from jaxuplift.panels.comparison import Comparison, PanelRowRates, compared, without_effects
from jaxuplift.panels.grid import Grid, grid_of, has_rate, levels
from jaxuplift.panels.slopes import period_slopes
from jaxuplift.panels.two_way import TwoWay, two_way
from jaxuplift.rates.panel import learn_panel_rates
from jaxuplift.rates.saved import CellRates, PanelRates, panel_rates_at
from jaxuplift.uplift.baseline import fit_baseline
from jaxuplift.uplift.pilot import Pilot, fit_pilot, gain
from jaxuplift.uplift.rows import LEVER_SEED, ResidualizedRows, Tick

_FIRST_STAGE = Effort(kernel_steps=3, max_rules=4, search_rows=CAPACITY)
_ROUNDING = 1e-6  # of a column's variance: with less left by the effects, it describes them


class Adjusted(NamedTuple):
    """A comparison, and what went into it that the uplift's shape needs too."""

    comparison: Comparison
    effects: TwoWay  # by plain least squares, over the untested rows
    scaler: Scaler
    columns: Columns
    fold: np.ndarray


def adjusted_for_features(key: Array, data: SeparateLabels) -> Adjusted:
    grid, rows = grid_of(data), inputs(data, "outcomes")
    rows = rows._replace(weight=grid.weight)
    rates, y = _row_rates(data, rows, grid), np.asarray(rows.label)
    level = levels(grid.means(y), grid.size, grid.tested)
    effects = two_way(grid.size * ~grid.tested, level)
    described = population_columns(rows, len(grid.size))
    scaler, columns = fit_columns(rows.x, rows.weight, described)
    fold = np.asarray(folds(seed_of(key), data, "outcomes", FOLDS))

    untested = grid.weight * ~grid.at_rows(grid.tested)
    z = np.asarray(columns.z, float)
    within = without_effects(z, grid, effects)
    varies = columns.nonlinear & (mean(within**2, untested) > _ROUNDING)
    solver = gram_inverse(within * varies, untested)

    def line(values: np.ndarray) -> np.ndarray:
        left = without_effects(values, grid, effects)
        return z @ (solver @ ((untested[:, None] * within * varies).T @ left))

    treatment = rates.value - line(rates.value)
    supplied = local(data.outcome_table().mean)
    outcome = y - (line(y) if supplied is None else supplied)
    if supplied is None and varies.any():
        left = without_effects(outcome, grid, effects)
        outcome = outcome - fit_baseline(columns.only(varies), left, untested, fold)
    of_people = varies & (mean(grid.within_cells(z) ** 2, untested) > _ROUNDING)
    outcome = outcome - period_slopes(
        z[:, of_people], grid.within_cells(outcome), grid, level, fold % 2
    )
    comparison = compared(grid, rates, y, outcome, treatment - mean(treatment, untested))
    return Adjusted(comparison, effects, scaler, columns, fold)


def _row_rates(data: SeparateLabels, rows: Inputs, grid: Grid) -> PanelRowRates:
    rates = learn_panel_rates(LEVER_SEED, data) if data.rates is None else local(data.rates)
    annex, shared = data.annex("outcomes"), np.array(data.encoding.shared_columns(), int)
    group = np.maximum(np.asarray(annex.unit if annex.cell is None else annex.cell), 0)
    assert isinstance(rates.model, CellRates | PanelRates)
    value, slope = panel_rates_at(
        rates.model, rows.x[:, shared], group, rows.population, rows.weight
    )
    share = np.bincount(group, grid.parts())[group]  # of a report's band in its cell
    own_bias = (share[:, None] * slope)[:, None] * np.asarray(rates.errors.covariance)[group]
    return PanelRowRates(rates, group, np.where(grid.weight[:, None] > 0, value, 0), own_bias)


def panel_rows(key: Array, data: SeparateLabels, tick: Tick) -> ResidualizedRows:
    comparison, effects, scaler, columns, fold = adjusted_for_features(key, data)
    grid, rates, rows = comparison.grid, comparison.rates, inputs(data, "outcomes")
    weight, covered = as_counts(grid.weight), has_rate(data)
    tick()
    treatment = without_effects(comparison.treatment, grid, effects)
    lever_fold = np.asarray(folds(LEVER_SEED, data, "outcomes", FOLDS))
    lever, variance, own_bias = _lever(comparison, effects, treatment, columns, lever_fold)
    tick()
    constant = np.ones((len(weight), 1))
    plain = dataclasses.replace(data.encoding, strata=())
    mean_only = rows._replace(weight=weight, strata=None)
    tick()
    return ResidualizedRows(
        rates=rates.fitted,
        influence=None,
        row_rates=RowRates(rates.value, rates.value - treatment, variance, variance),
        covered=covered,
        lever=lever,
        first_stage=FirstStageRows(
            lever.value, treatment, own_bias, constant, rates.group, rows.population
        ),
        identified=lever.identified(weight) & covered[:, None],
        strength=comparison.whole.strength,
        label=without_effects(comparison.outcome, grid, effects),
        weight=weight,
        fold=fold,
        scaler=scaler,
        columns=columns,
        fixed=fixed_effects(rows.x, np.zeros(0, bool), mean_only, plain),
        taper=None,
        has_lever=np.ones(treatment.shape, bool),
        panel=comparison,
    )


def _lever(
    comparison: Comparison,
    effects: TwoWay,
    treatment: np.ndarray,
    columns: Columns,
    fold: np.ndarray,
) -> tuple[Lever, np.ndarray, np.ndarray]:
    """The rates' regression on the instruments at each x, its variance V, and its own bias B."""
    grid, weight = comparison.grid, normalised(comparison.grid.weight)
    contrasts = np.stack([*map(effects.contrast, comparison.targets(effects))], axis=2)
    instruments = grid.at_rows(ratio(contrasts, grid.size[:, :, None])) * (weight > 0)[:, None]
    own_bias = comparison.own_bias(effects)
    response = gram(instruments, weight, treatment) - np.tensordot(weight, own_bias, 1)
    size = np.sqrt(mean(instruments**2, weight))
    standard = ratio(instruments, size)
    slopes = np.linalg.pinv(gram(standard, weight, standard)) @ ratio(response, size[:, None])
    lever, own_bias = standard @ slopes, ratio(slopes, size[:, None]).T @ own_bias

    factor, spread = np.ones((2, *lever.shape))
    for j in range(lever.shape[1] * bool(columns.z.any())):
        d = lever[:, j]
        own = regress(columns, treatment[:, j], d, weight, fold, _FIRST_STAGE).held_out
        factor[:, j] = own * gain(1.0, ratio(weight @ (d * treatment[:, j]), weight @ d**2))
        square = regress(columns, ratio(d**2, weight @ d**2), 1.0, weight, fold, _FIRST_STAGE)
        spread[:, j] = np.sqrt(np.maximum(square.held_out, 0))
    spread = spread * np.abs(factor)
    variance = gram(lever, weight, lever) * spread[:, :, None] * spread[:, None]
    varies = np.asarray(lever.any(axis=0))
    found = lever_of(factor * lever, variance, np.ones(lever.shape), varies, weight)
    return found, variance, factor[:, :, None] * own_bias


def fit_panel_pilot(
    rows: ResidualizedRows, columns: Columns, two_valued: Values
) -> tuple[ResidualizedRows, Pilot]:
    """The rates are more than their lever, and the rest times the uplift is noise to the first fit.

    So the second fits what the first leaves, plus the lever times its uplift.
    """
    assert rows.panel is not None
    comparison, stage = rows.panel, rows.first_stage
    pilot = fit_pilot(rows, columns, two_valued, is_rough=True)
    if columns.z.any():
        label = comparison.residuals(pilot.uplift) + np.sum(stage.lever * pilot.uplift, axis=1)
        exact = stage._replace(unshrunk=stage.lever, own_bias=0 * stage.own_bias)
        pilot = fit_pilot(rows._replace(label=label, first_stage=exact), columns, two_valued)

    level = mean(pilot.uplift, rows.weight)
    shape = np.sum(comparison.treatment * (pilot.uplift - level), axis=1)
    shift = comparison.whole.of(comparison.grid.means(comparison.outcome - shape)) - level
    regressions = stack([shifted(pick(pilot.regressions, j), s) for j, s in enumerate(shift)])
    uplift = pilot.uplift + shift
    residual = comparison.residuals(uplift)
    rows = rows._replace(label=residual + np.sum(stage.unshrunk * uplift, axis=1))
    return rows, Pilot(regressions, uplift, pilot.noise, residual)
