"""The outcome rows of a cross-section, with their lever d and their residual outcome ỹ."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import placed, population_columns, separating_columns
from jaxuplift.data.rarity import MIN_GROUP, levelled
from jaxuplift.data.sampling import FOLDS, folds, folds_by_identity
from jaxuplift.data.source import Source
from jaxuplift.data.tables import Data, Table
from jaxuplift.learner.columns import Columns, ColumnScaling, columns_of, fit_columns
from jaxuplift.minimax.scaling import linear_scaler
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.threads import concurrently
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.baseline import OutcomeRows, ResidualOutcome, fit_residual_outcome
from jaxuplift.stages.effects import FixedEffects, confounding_columns, fixed_effects
from jaxuplift.stages.first_stage import FirstStageFit, FirstStageRows, fit_first_stage, strength
from jaxuplift.stages.instrument import DivisionFit, in_levels_with_a_lever
from jaxuplift.stages.lever import Lever, LeverFit, LeverRows, fit_lever
from jaxuplift.stages.rates.at_rows import RatesAtRows, RatesForRows, fit_rates_for_rows
from jaxuplift.stages.rates.result import FittedRates, Rates
from jaxuplift.stages.rows import LEVER_SEED, Residualized, ResidualRows, Tick

_LEAST_IDENTIFIED = 0.05  # of the rows: fewer are what the learner leaves of a place that has none


class FeatureScaling(NamedTuple):
    """The features alone, as a model sees them. It may be saved, so it has nothing that is rare."""

    encoding: Encoding
    scaling: ColumnScaling

    def apply(self, table: Table) -> Columns:
        return self.scaling.apply(self.encoding.pooled(table.x))


def fit_features(
    rows: Table, described: Values, encoding: Encoding
) -> tuple[FeatureScaling, Columns]:
    """For counted rows, of whose columns the `described` are those of whole populations."""
    size = len(encoding.names)
    x = encoding.pooled(rows.x[:, :size])
    scaler = linear_scaler(levelled(x, rows.weight), rows.weight, described[:size], MIN_GROUP)
    features = columns_of(scaler, x, described[:size])
    return FeatureScaling(encoding, ColumnScaling(scaler, features.nonlinear)), features


class _Rated(NamedTuple):
    """Outcome rows with their rates, as the learner sees them."""

    table: Table  # as it was read
    rows: Table  # counted
    rates: RatesAtRows
    columns: Columns
    features: Columns
    lever_fold: Values
    fold: Values

    def covered(self) -> Table:
        return self.rows._replace(weight=self.rows.weight * self.rates.covered)

    def personal(self) -> Columns:
        return self.columns.only(self.columns.nonlinear)

    def for_the_lever(self) -> LeverRows:
        return LeverRows(self.covered(), self.rates.rates, self.columns, self.lever_fold)


class _Rating(NamedTuple):
    rates: RatesForRows
    columns: ColumnScaling
    features: FeatureScaling
    seed: Values

    def apply(self, table: Table) -> _Rated:
        rows = table.counted()
        columns = self.columns.apply(rows.x)
        both_folds = (
            folds_by_identity(seed, table, "outcomes") for seed in (LEVER_SEED, self.seed)
        )
        return _Rated(
            table, rows, self.rates.apply(rows), columns, self.features.apply(table), *both_folds
        )


def _fit_rating(
    seed: Values, data: Data, rates: Rates
) -> tuple[Source[_Rated], FeatureScaling, Values]:
    """Also returns which columns describe whole populations."""
    source = data.source("outcomes")
    rows = placed(source.sample.counted())
    for_rows, at_rows = fit_rates_for_rows(source, rows, rates, data.encoding)
    described = population_columns(rows, len(data.encoding.populations))
    scaler, columns = fit_columns(rows.x, rows.weight, described)
    of_features, features = fit_features(rows, described, data.encoding)
    both_folds = (
        folds(each_seed, data.sample, "outcomes", FOLDS) for each_seed in (LEVER_SEED, seed)
    )
    rated = _Rated(source.sample, rows, at_rows, columns, features, *both_folds)
    state = _Rating(for_rows, ColumnScaling(scaler, columns.nonlinear), of_features, seed)
    return source.map(state.apply, rated), of_features, described


class _Identification(NamedTuple):
    """Where the uplift can be told."""

    has_lever: Values  # by place: whether the row's levels of the categorical columns have one
    division: DivisionFit
    is_separated: Values  # whether a column gives the population away everywhere
    information: Values  # (treatments,): the lever's mean

    def apply(
        self, rated: _Rated, lever: Lever, first_stage: FirstStageRows, label: Values
    ) -> ResidualRows:
        rows = rated.covered()
        lever, division, has_lever = self.division.apply(
            lever, rows.from_places(self.has_lever), rows
        )
        is_possible = rated.rates.covered[:, None] & ~self.is_separated
        return ResidualRows(
            table=rated.table,
            rates=rated.rates.rates,
            covered=rated.rates.covered,
            lever=lever,
            first_stage=first_stage,
            division=division,
            identified=lever.is_informative(self.information) & has_lever & is_possible,
            label=label,
            weight=rows.weight,
            fold=rated.fold,
            features=rated.features,
            columns=rated.columns,
            uplift=xp.zeros(lever.value.shape),
            residual=label,
        )


class _Residualizing(NamedTuple):
    lever: LeverFit
    outcome: ResidualOutcome
    first_stage: FirstStageFit
    identification: _Identification

    def apply(self, rated: _Rated) -> ResidualRows:
        personal = rated.personal()
        lever = self.lever.apply(rated.for_the_lever())
        label = self.outcome.apply(OutcomeRows(rated.rows, personal, rated.fold))
        first_stage = self.first_stage.apply(lever.value, rated.rates, personal.z, rated.rows)
        return self.identification.apply(rated, lever, first_stage, label)


class DivisionRows(NamedTuple):
    """What a design chooses its division by V from. All are the sample's."""

    lever: Lever
    has_lever: Values
    weight: Values
    rates: RatesAtRows
    left: Values  # the part of its own rate that centring leaves to the row's group
    fixed: FixedEffects


FitDivision = Callable[[Source[Any], DivisionRows, Rates], DivisionFit]


def residualize_cross_section(
    seed: Values,
    data: Data,
    rates: FittedRates,
    by_lot: bool,
    fit_division: FitDivision,
    tick: Tick,
) -> Residualized:
    """d = π(x, k) - E[π | x] and ỹ = y - E[y | x], each within the fixed effects.

    Args:
        by_lot: whether people were put into the populations at random.
        tick: follows the rates at the rows, the lever and the baseline, and the first stage.
    """
    source, features, described = _fit_rating(seed, data, rates.rates)
    rated = source.sample
    rows = rated.covered()
    personal = rated.personal()
    tick()

    fixed = fixed_effects(rated.columns.z, described, rows, data.encoding)
    many = confounding_columns(personal, rated.rates.rates.apart(), rows, fixed, by_lot)
    (lever_fit, lever), (outcome_fit, label) = concurrently(
        lambda: fit_lever(source, rated.for_the_lever(), many),
        lambda: fit_residual_outcome(source, OutcomeRows(rated.rows, personal, rated.fold), many),
    )
    tick()

    stage_fit = fit_first_stage(source, rated.rates, rows, many)
    first_stage = stage_fit.apply(lever.value, rated.rates, personal.z, rows)
    has_lever = in_levels_with_a_lever(lever, rated.rates.noise, rows, described, data.encoding)
    left = rows.from_places(stage_fit.left)
    given = DivisionRows(lever, has_lever, rows.weight, rated.rates, left, fixed)
    division = fit_division(source, given, rates.rates)
    separating = separating_columns(rated.rows, len(data.encoding.populations))
    is_separated = xp.any(separating & ~described) | (fixed.contrasts() <= 0)
    information = mean(division.apply(lever, has_lever, rows)[0].information, rows.weight)
    identification = _Identification(
        source.by_place(has_lever), division, is_separated, information
    )
    sample = identification.apply(rated, lever, first_stage, label)
    has_rows = mean(1.0 * sample.identified, rows.weight) > _LEAST_IDENTIFIED
    overall = has_rows * strength(first_stage, rows.weight, rates.rates)
    tick()

    state = _Residualizing(lever_fit, outcome_fit, stage_fit, identification)
    scaler = features.scaling.scaler
    return Residualized(
        source.map(state.apply, sample), *rates, overall, scaler, fixed, many.confounding
    )
