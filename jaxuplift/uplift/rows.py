"""The outcome rows, with their lever and their residual outcome."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import placed, population_columns, separating_columns
from jaxuplift.data.rarity import MIN_GROUP, levelled
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.tables import RowRates, SeparateLabels, Table
from jaxuplift.learner.columns import Columns, columns_of, fit_columns
from jaxuplift.learner.confounding import NO_CONFOUNDING, Confounding, line_slopes
from jaxuplift.lever.centring import Lever, fit_lever
from jaxuplift.lever.first_stage import FirstStageRows, first_stage_rows, left_of_own_rate
from jaxuplift.lever.fixed_effects import FixedEffects, fixed_effects
from jaxuplift.lever.lines import line_of
from jaxuplift.lever.strata import Taper, in_levels_with_a_lever, tapered
from jaxuplift.lever.strength import strength
from jaxuplift.minimax.learned import Scaler
from jaxuplift.minimax.scaling import linear_scaler
from jaxuplift.numerics.linalg import diagonals, dot, mean, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.threads import concurrently
from jaxuplift.numerics.values import Values, local, xp
from jaxuplift.panels.comparison import Comparison
from jaxuplift.rates.at_rows import rates_at_outcomes
from jaxuplift.rates.errors import Influence
from jaxuplift.rates.fitting import Rates
from jaxuplift.uplift.baseline import fit_baseline, strata_slopes

FEWEST_ROWS = FOLDS  # in each population of each table, if there are two
# The rates and the lever decide what can be estimated, which must not hang on the key. So their
# folds come from this seed, and the key draws those of the outcome's regressions.
LEVER_SEED = np.arange(1, 5, dtype=np.uint32)
_LEAST_IDENTIFIED = 0.05  # of the rows: fewer are what the learner leaves of a place that has none

Tick = Callable[[], Any]


class ResidualizedRows(NamedTuple):
    """Rows that had no part in the estimates have no `fixed` and no `panel`."""

    rates: Rates
    influence: Influence | None
    row_rates: RowRates
    covered: Values  # whether the treatment side has data there
    lever: Lever
    first_stage: FirstStageRows
    identified: Values  # (rows, treatments)
    strength: Values  # (treatments,)
    label: Values  # ỹ = y - E[y | x]
    weight: Values  # the rows' counts, or 0 where they are not covered
    fold: Values
    scaler: Scaler  # the model's
    features: Columns  # what that gives
    columns: Columns  # features and controls; those of whole populations enter only linearly
    fixed: FixedEffects
    taper: Taper | None  # with strata
    has_lever: Values  # (rows, treatments): whether the row's strata have one
    panel: Comparison | None = None
    confounding: Confounding = NO_CONFOUNDING

    def corrected(self) -> FirstStageRows:
        """The first stage, for one ratio of sums over the rows."""
        return self.first_stage.corrected(self.rates.errors.instruments)

    def left(self) -> Values:
        """The part of each row's noise that the strata and any line leave."""
        copies = self.fixed.strata.copies
        return self.fixed.left() * (1 - self.confounding.spent / (1 if copies is None else copies))

    def has_small_strata(self) -> bool:
        """Whether most strata have too few treatment rows to divide by their own V."""
        return self.taper is not None and not self.taper.measured

    def divided(self, parameters: Parameters) -> FirstStageRows:
        """The first stage for V⁻¹d: a ratio at each x, among the contrasts of the populations."""
        if self.taper is not None:
            return self.taper.instrument(self.first_stage, self.lever)

        def in_levels_with_one() -> Values:
            """V is a mean over the levels of any categorical column, though some have no lever."""
            square, weight = self.lever.value**2, self.weight[:, None] * self.has_lever
            kept = ratio(xp.sum(weight * square, axis=0), weight.sum(axis=0))
            return ratio(mean(square, self.weight), kept)

        scale = parameters.overall("scale of V", in_levels_with_one)[None] * self.has_lever
        coefficients = self.rates.errors.instruments
        stage = self.first_stage.corrected_at_each_x(self.contrasts(parameters), coefficients)
        return stage.along(scale[:, :, None] * self.lever.precision)

    def contrasts(self, parameters: Parameters) -> Values:
        return parameters.overall("contrasts", lambda: self.fixed.contrasts())


def cross_sectional_rows(
    seed: Values, data: SeparateLabels, rates: Rates, parameters: Parameters, tick: Tick
) -> ResidualizedRows:
    """A `tick` follows the rates at the rows, the lever and baseline, and the first stage."""
    encoding, count, rows = data.encoding, len(data.encoding.populations), placed(data, "outcomes")
    found = rates_at_outcomes(rates, data, rows, parameters)
    weight = rows.weight * found.covered
    covered = rows._replace(weight=weight)
    tick()

    described = parameters.overall("described", lambda: population_columns(rows, count))
    columns = fit_columns(rows.x, rows.weight, described, parameters=parameters)[1]
    scaler, features = fit_features(rows, encoding, parameters)
    fixed = parameters.unkept(lambda: fixed_effects(columns.z, described, covered, encoding))
    lever_fold, fold = (folds(own, data, "outcomes", FOLDS) for own in (LEVER_SEED, seed))

    personal, by_lot = columns.only(columns.nonlinear), data.assigned == "rows"
    line = line_of(personal, found.rates.apart(), covered, fixed, by_lot, parameters)

    def less_baseline() -> Values:
        supplied = local(data.outcome_table().mean)
        if supplied is not None:  # any strata take up its level too
            return fixed.strata.residuals(rows.label - supplied)
        net = rows._replace(label=line.residuals("the outcome", rows.label))
        return _less_baseline(net, personal, fixed, fold, parameters)

    lever, left = concurrently(
        lambda: fit_lever(found.rates, columns, line, weight, lever_fold, parameters),
        less_baseline,
    )
    tick()
    left = line.residuals("the residual", left)
    own_bias = (1 - line.confounding.spent) * found.own_bias
    found = found._replace(step=line.residuals("the step", found.step), own_bias=own_bias)
    first_stage = first_stage_rows(lever.value, found, fixed, rows.population, parameters)
    is_separated = parameters.overall(
        "is separated",
        lambda: xp.any(separating_columns(rows, count) & ~described) | (fixed.contrasts() <= 0),
    )
    has_lever = parameters.by_place(
        "has a lever",
        lambda: in_levels_with_a_lever(lever, found.noise, covered, described, encoding),
    )
    taper = None
    if encoding.strata:
        strata, own = fixed and fixed.strata, left_of_own_rate(found, fixed, parameters)
        lever, taper = tapered(lever, found, strata, own, parameters)
        has_lever = has_lever & (taper.factor > 0)
    identified = lever.identified(weight, parameters) & has_lever
    identified = identified & found.covered[:, None] & ~is_separated

    def overall_strength() -> Values:
        has_rows = mean(1.0 * identified, weight) > _LEAST_IDENTIFIED
        return has_rows * strength(first_stage, weight, rates)

    tick()
    return ResidualizedRows(
        rates=rates,
        influence=None,
        row_rates=found.rates,
        covered=found.covered,
        lever=lever,
        first_stage=first_stage,
        identified=identified,
        strength=parameters.overall("strength", overall_strength),
        label=left - parameters.by_place("effects on the residual", lambda: fixed.fitted(left)),
        weight=weight,
        fold=fold,
        scaler=scaler,
        features=features,
        columns=columns,
        fixed=fixed,
        taper=taper,
        has_lever=has_lever,
        confounding=line.confounding,
    )


def _less_baseline(
    rows: Table, columns: Columns, fixed: FixedEffects, fold: Values, parameters: Parameters
) -> Values:
    # The effects may dwarf the rest, and be noise to the learner.
    left = rows.label - parameters.by_place(
        "effects on the outcome", lambda: effects_on(columns.z, rows.label, fixed)
    )
    left = left - fit_baseline(columns, left, rows.weight, fold, parameters)
    if rows.strata is None:
        return left
    return left - strata_slopes(columns.z, left, fixed, rows.strata, fold, parameters)


def effects_on(z: Values, label: Values, fixed: FixedEffects) -> Values:
    """The fixed effects, fitted beside a line on x, of which strata would otherwise take a part."""
    if not fixed.strata.codes:
        return fixed.fitted(label)
    within = fixed.strata.residuals(xp.asarray(z, float))
    slopes = line_slopes(within, fixed.weight, label[:, None])[:, 0]
    return fixed.fitted(label - dot(z, slopes))


def fit_features(rows: Table, encoding: Encoding, parameters: Parameters) -> tuple[Scaler, Columns]:
    """The features alone, as a model sees them. It may be saved, so it has nothing that is rare."""
    size = len(encoding.names)
    x, described = encoding.pooled(rows.x[:, :size]), parameters.of_table["described"][:size]
    scaler = parameters.overall(
        "scaler of the features",
        lambda: linear_scaler(levelled(x, rows.weight), rows.weight, described, MIN_GROUP),
    )
    return scaler, columns_of(scaler, x, described)


def policy_gap(rows: ResidualizedRows) -> Values:
    """π_0 - π_1 at each row. Among more populations, twice their rates' standard deviation."""
    rates, population = rows.row_rates, rows.fixed.population
    if len(rows.fixed.basis) > 2:
        return 2 * xp.sqrt(xp.maximum(diagonals(rates.variance), 0))
    # The two rates lie on either side of their mean, and the distances multiply to the variance.
    apart = rates.apart()
    return (1 - 2 * population)[:, None] * (apart + ratio(diagonals(rates.variance), apart))
