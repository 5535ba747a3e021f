"""A panel's rows, with their lever and residual outcome.

A shock is common to its cell, so it moves the level of the uplift and hardly its shape. The shape
is fitted on the instrument of the least-squares imputation estimator, which suits the rows' own
noise. The level is then that of the kriging, which suits the shocks.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.data.sampling import FOLDS, folds, folds_by_identity
from jaxuplift.data.tables import Data, RowRates
from jaxuplift.designs.panel.adjusting import AdjustedRows, adjusted_for_features
from jaxuplift.designs.panel.comparison import Comparison, without_effects
from jaxuplift.designs.panel.two_way import TwoWay
from jaxuplift.designs.panel.untested import plain_effects
from jaxuplift.learner.confounding import NO_CONFOUNDING
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, Regression, each_out_of_fold, regress
from jaxuplift.numerics.linalg import as_counts, gram, mean, normalised, ratio
from jaxuplift.numerics.values import Values, stack
from jaxuplift.stages.effects import fixed_effects
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.instrument import RatiosFit, fit_ratios
from jaxuplift.stages.lever import Inversion, fit_inversion
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.residuals import FeatureScaling, fit_features
from jaxuplift.stages.rows import LEVER_SEED, Residualized, ResidualRows, Tick, UpliftFit
from jaxuplift.stages.uplift import each_shifted, fit_uplift, gain

_FIRST_STAGE = Effort(kernel_steps=3, max_rules=4, search_rows=CAPACITY)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PanelResidualized(Residualized):
    comparison: Comparison


def comparison_of(residualized: Residualized) -> Comparison:
    assert isinstance(residualized, PanelResidualized)
    return residualized.comparison


def _instrument(
    comparison: Comparison, effects: TwoWay, treatment: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rates' regression on the imputation estimator's instruments, and its own bias B."""
    grid = comparison.grid
    weight = normalised(comparison.grid.weight)
    contrasts = np.stack([*map(effects.contrast, comparison.targets(effects))], axis=2)
    instruments = grid.at_rows(ratio(contrasts, grid.size[:, :, None])) * (weight > 0)[:, None]
    own_bias = comparison.own_bias(effects)
    response = gram(instruments, weight, treatment) - np.tensordot(weight, own_bias, 1)
    size = np.sqrt(mean(instruments**2, weight))
    standard = ratio(instruments, size)
    slopes = np.linalg.pinv(gram(standard, weight, standard)) @ ratio(response, size[:, None])
    return standard @ slopes, ratio(slopes, size[:, None]).T @ own_bias


class _AtEachX(NamedTuple):
    """Each is rows by treatments."""

    slope: Values  # of the rates on the instrument
    square: Values  # the instrument's mean square, over that of all rows


class _LeverFit(NamedTuple):
    """The lever is the instrument times the rates' slope on it at each x."""

    second: np.ndarray  # (treatments, treatments): the instrument's second moments
    gain: Values  # (treatments,): makes the mean slope 1
    regressions: tuple[Regression, Regression] | None  # of `_AtEachX`, or None if there is no x

    def at(self, z: Values, fold: Values) -> _AtEachX:
        if self.regressions is None:
            return _AtEachX(*np.ones((2, len(z), len(self.gain))))
        return _AtEachX(*(each_out_of_fold(fits, z, fold) for fits in self.regressions))

    def slope_and_variance(self, at_x: _AtEachX) -> tuple[np.ndarray, np.ndarray]:
        slope = np.asarray(at_x.slope, float) * self.gain
        spread = np.sqrt(np.maximum(at_x.square, 0)) * np.abs(slope)
        return slope, self.second * spread[:, :, None] * spread[:, None]


def _fit_lever(
    instrument: np.ndarray, treatment: np.ndarray, rows: AdjustedRows, fold: Values
) -> tuple[_LeverFit, _AtEachX]:
    weight = normalised(rows.weight)
    second = gram(instrument, weight, instrument)
    sizes = np.diag(second)
    if not rows.columns.z.any():
        state = _LeverFit(second, np.ones(len(second)), regressions=None)
        return state, state.at(rows.columns.z, fold)

    def given_x(label: np.ndarray, multiplier: np.ndarray | float) -> Fit:
        return regress(rows.columns, label, multiplier, weight, fold, _FIRST_STAGE)

    slopes = stack([*map(given_x, treatment.T, instrument.T)])
    squares = stack([given_x(square, 1.0) for square in ratio(instrument**2, sizes).T])
    gains = gain(1.0, ratio(weight @ (instrument * treatment), sizes))
    state = _LeverFit(second, gains, (slopes.regression, squares.regression))
    return state, _AtEachX(slopes.held_out.T, squares.held_out.T)


class _OfCells(NamedTuple):
    """What the cells alone decide. Each is by place."""

    on_outcome: Values  # the regions' and the periods' effects
    on_rates: Values
    instrument: Values
    own_bias: Values


class _Residualizing(NamedTuple):
    of_cells: _OfCells
    features: FeatureScaling
    lever: _LeverFit
    inversion: Inversion
    ratios: RatiosFit

    def apply(self, adjusted: AdjustedRows) -> ResidualRows:
        fold = folds_by_identity(LEVER_SEED, adjusted.table, "outcomes")
        return self.given(adjusted, self.lever.at(adjusted.columns.z, fold))

    def given(self, adjusted: AdjustedRows, at_x: _AtEachX) -> ResidualRows:
        table = adjusted.table
        rates = adjusted.rates
        counted = adjusted.weight > 0
        cells = table.from_places(self.of_cells)
        slope, variance = self.lever.slope_and_variance(at_x)
        value = slope * cells.instrument * counted[:, None]
        lever = self.inversion.apply(value, variance, np.ones(value.shape))
        division = self.ratios.apply(lever, np.ones(value.shape, bool), table)[1]
        treatment = counted[:, None] * (adjusted.treatment - cells.on_rates)
        own_bias = slope[:, :, None] * cells.own_bias
        constant = np.ones((len(value), 1))
        label = counted * (adjusted.outcome - cells.on_outcome)
        covered = table.is_matched()
        return ResidualRows(
            table=table,
            rates=RowRates(rates.value, rates.value - treatment, variance, variance),
            covered=covered,
            lever=lever,
            first_stage=FirstStageRows(
                value, treatment, own_bias, constant, rates.group, table.population
            ),
            division=division,
            identified=lever.is_informative(self.inversion.information) & covered[:, None],
            label=label,
            weight=as_counts(adjusted.weight),
            fold=adjusted.fold,
            features=self.features.apply(table),
            columns=adjusted.columns,
            uplift=np.zeros(value.shape),
            residual=label,
        )


def residualize_panel(seed: Values, data: Data, rates: Rates, tick: Tick) -> PanelResidualized:
    """The rates and the outcome within the two-way effects, and the lever."""
    source, comparison, described = adjusted_for_features(seed, data, rates)
    adjusted = source.sample
    grid = comparison.grid
    effects = plain_effects(grid, adjusted.y)
    tick()

    outcome = without_effects(adjusted.outcome, grid, effects)
    treatment = without_effects(adjusted.treatment, grid, effects)
    instrument, own_bias = _instrument(comparison, effects, treatment)
    of_cells = _OfCells(
        adjusted.outcome - outcome, adjusted.treatment - treatment, instrument, own_bias
    )
    tick()

    fold = np.asarray(folds(LEVER_SEED, data.sample, "outcomes", FOLDS))
    lever_fit, at_x = _fit_lever(instrument, treatment, adjusted, fold)
    slope, variance = lever_fit.slope_and_variance(at_x)
    everywhere = np.ones(slope.shape)
    varies = np.diag(lever_fit.second) > 0
    weight = as_counts(adjusted.weight)
    inversion, lever = fit_inversion(slope * instrument, variance, everywhere, varies, weight)
    tick()

    rows = adjusted.table.counted()
    features = fit_features(rows, described, data.encoding)[0]
    # The two-way effects are gone by now, so the later stages have only the mean to allow for.
    no_strata = dataclasses.replace(data.encoding, strata=())
    fixed = fixed_effects(
        rows.x, np.zeros(0, bool), rows._replace(weight=weight, strata=None), no_strata
    )
    ratios = fit_ratios(lever, everywhere, weight, fixed, rates)
    state = _Residualizing(source.by_place(of_cells), features, lever_fit, inversion, ratios)
    return PanelResidualized(
        source=source.map(state.apply, state.given(adjusted, at_x)),
        rates=rates,
        influence=None,
        strength=comparison.whole.strength,
        scaler=features.scaling.scaler,
        fixed=fixed,
        confounding=NO_CONFOUNDING,
        comparison=comparison,
    )


def fit_panel_uplift(
    residualized: Residualized, two_valued: Values
) -> tuple[ResidualRows, UpliftFit]:
    """The rates are more than their lever, and the rest times the uplift is noise to the first fit.

    So the second fits what the first leaves, plus the lever times its uplift.
    """
    comparison = comparison_of(residualized)
    stage = residualized.rows.first_stage
    rows, fit = fit_uplift(residualized, residualized.rows, two_valued, is_rough=True)
    if rows.features.z.any():
        label = comparison.residuals(rows.uplift) + np.sum(stage.lever * rows.uplift, axis=1)
        exact = stage._replace(unshrunk=stage.lever, own_bias=0 * stage.own_bias)
        rows, fit = fit_uplift(
            residualized, rows._replace(label=label, first_stage=exact), two_valued
        )

    level = mean(rows.uplift, rows.weight)
    shape = np.sum(comparison.treatment * (rows.uplift - level), axis=1)
    shift = comparison.whole.of(comparison.cell_outcomes() - comparison.grid.means(shape)) - level
    uplift = rows.uplift + shift
    residual = comparison.residuals(uplift)
    label = residual + np.sum(stage.unshrunk * uplift, axis=1)
    rows = rows._replace(first_stage=stage, label=label, uplift=uplift, residual=residual)
    return rows, fit._replace(regressions=each_shifted(fit.regressions, shift))
