"""A panel's rows, with their lever and residual outcome.

A shock is common to its cell, so it moves the level of the uplift and hardly its shape. The shape
is fitted on the instrument of the least-squares imputation estimator, which suits the rows' own
noise. The level is then that of the kriging, which suits the shocks.
"""

import dataclasses

import numpy as np

from jaxuplift.data.inputs import inputs
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.tables import RowRates, SeparateLabels
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, held_out, regress, shifted
from jaxuplift.lever.centring import Lever, lever_of
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.lever.fixed_effects import FixedEffects, fixed_effects
from jaxuplift.numerics.linalg import as_counts, gram, mean, normalised, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, pick, stack
from jaxuplift.panels.comparison import Comparison, without_effects
from jaxuplift.panels.grid import has_rate
from jaxuplift.panels.two_way import TwoWay
from jaxuplift.uplift.adjusting import Adjusted, plain_effects
from jaxuplift.uplift.pilot import Pilot, fit_pilot, gain
from jaxuplift.uplift.rows import LEVER_SEED, ResidualizedRows, Tick, fit_features

_FIRST_STAGE = Effort(kernel_steps=3, max_rules=4, search_rows=CAPACITY)


def panel_rows(
    adjusted: Adjusted, data: SeparateLabels, parameters: Parameters, tick: Tick
) -> ResidualizedRows:
    grid, rates, rows = adjusted.grid, adjusted.rates, inputs(data, "outcomes")
    comparison = parameters.unkept(adjusted.comparison)
    effects = parameters.unkept(lambda: plain_effects(grid, adjusted.y))
    weight, covered = as_counts(adjusted.weight), has_rate(data)

    def within(name: str, values: np.ndarray) -> np.ndarray:
        fitted = parameters.by_place(name, lambda: values - without_effects(values, grid, effects))
        return ((weight > 0) * (values - fitted).T).T

    def mean_only() -> FixedEffects:
        plain = dataclasses.replace(data.encoding, strata=())
        counted = rows._replace(weight=weight, strata=None)
        return fixed_effects(rows.x, np.zeros(0, bool), counted, plain)

    tick()
    treatment = within("effects on the rates", adjusted.treatment)
    instrument, own_bias = parameters.by_place(
        "instrument", lambda: _instrument(comparison, effects, treatment)
    )
    tick()
    lever_fold = np.asarray(folds(LEVER_SEED, data, "outcomes", FOLDS))
    lever, variance, factor = _lever(
        instrument * (weight > 0)[:, None], treatment, adjusted, lever_fold, parameters
    )
    own_bias, constant = factor[:, :, None] * own_bias, np.ones((len(weight), 1))
    scaler, features = fit_features(rows, data.encoding, parameters)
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
        identified=lever.identified(weight, parameters) & covered[:, None],
        strength=parameters.overall("strength", lambda: comparison.whole.strength),
        label=within("effects on the outcome", adjusted.outcome),
        weight=weight,
        fold=adjusted.fold,
        scaler=scaler,
        features=features,
        columns=adjusted.columns,
        fixed=parameters.unkept(mean_only),
        taper=None,
        has_lever=np.ones(treatment.shape, bool),
        panel=comparison,
    )


def _instrument(
    comparison: Comparison, effects: TwoWay, treatment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rates' regression on the imputation estimator's instruments, and its own bias B."""
    grid, weight = comparison.grid, normalised(comparison.grid.weight)
    contrasts = np.stack([*map(effects.contrast, comparison.targets(effects))], axis=2)
    instruments = grid.at_rows(ratio(contrasts, grid.size[:, :, None])) * (weight > 0)[:, None]
    own_bias = comparison.own_bias(effects)
    response = gram(instruments, weight, treatment) - np.tensordot(weight, own_bias, 1)
    size = np.sqrt(mean(instruments**2, weight))
    standard = ratio(instruments, size)
    slopes = np.linalg.pinv(gram(standard, weight, standard)) @ ratio(response, size[:, None])
    return standard @ slopes, ratio(slopes, size[:, None]).T @ own_bias


def _lever(
    instrument: np.ndarray,
    treatment: np.ndarray,
    adjusted: Adjusted,
    fold: np.ndarray,
    parameters: Parameters,
) -> tuple[Lever, np.ndarray, np.ndarray]:
    """The instrument times the rates' slope on it at each x, its variance V, and that slope."""
    columns, weight = adjusted.columns, normalised(adjusted.weight)
    second, response = parameters.overall(
        "instrument's moments",
        lambda: (gram(instrument, weight, instrument), weight @ (instrument * treatment)),
    )

    def given_x(name: str, label: np.ndarray, multiplier: np.ndarray | float) -> Values:
        arguments = columns, label, multiplier, weight, fold, _FIRST_STAGE
        return held_out(parameters, name, lambda: regress(*arguments), columns.z, fold)

    factor, spread = np.ones((2, *instrument.shape))
    for j in range(len(second) * parameters.overall("has x", lambda: bool(columns.z.any()))):
        d, size = instrument[:, j], second[j, j]
        own = given_x(f"first stage {j}", treatment[:, j], d)
        factor[:, j] = own * gain(1.0, ratio(response[j], size))
        spread[:, j] = np.sqrt(np.maximum(given_x(f"square {j}", ratio(d**2, size), 1.0), 0))
    spread = spread * np.abs(factor)
    variance, varies = second * spread[:, :, None] * spread[:, None], np.diag(second) > 0
    ones = np.ones(instrument.shape)
    lever = lever_of(factor * instrument, variance, ones, varies, weight, parameters)
    return lever, variance, factor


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
    shift = comparison.whole.of(comparison.cell_outcomes() - comparison.grid.means(shape)) - level
    regressions = stack([shifted(pick(pilot.regressions, j), s) for j, s in enumerate(shift)])
    uplift = pilot.uplift + shift
    residual = comparison.residuals(uplift)
    rows = rows._replace(label=residual + np.sum(stage.unshrunk * uplift, axis=1))
    return rows, Pilot(regressions, uplift, pilot.noise, residual)
