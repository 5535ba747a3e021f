"""The slow part of every answer: the residualized rows, a held-out uplift, and own effects."""

from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.linalg import apply, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, local, xp
from jaxuplift.rates.fitting import Rates
from jaxuplift.uplift.adjusting import adjusted_for_features
from jaxuplift.uplift.effects import (
    Effects,
    PopulationMeans,
    fit_effects,
    means_within_strata,
    no_effects,
)
from jaxuplift.uplift.panel import fit_panel_pilot, panel_rows
from jaxuplift.uplift.pilot import Pilot, backfitted_with_strata, fit_pilot
from jaxuplift.uplift.rows import (
    ResidualizedRows,
    Tick,
    cross_sectional_rows,
)


class CrossFit(NamedTuple):
    rows: ResidualizedRows
    pilot: Pilot
    effects: Effects
    all_rows: Any = None  # if these rows are a sample, what is known of their table


def outcome_range(data: SeparateLabels) -> Values:
    """The distance between the outcome's two values, or infinity if it has more, or one."""
    y, weight = local((data.outcome_table().label, data.outcome_table().weight))
    y = xp.where(weight > 0, y, y[xp.argmax(weight)])
    has_two = xp.all((y == y.min()) | (y == y.max())) & (y.min() < y.max())
    return xp.where(has_two, xp.ptp(y), np.inf)


def rows_of(
    seed: Values, data: SeparateLabels, rates: Rates, parameters: Parameters, tick: Tick
) -> ResidualizedRows:
    if not data.encoding.is_panel:
        return cross_sectional_rows(seed, data, rates, parameters, tick)
    return panel_rows(adjusted_for_features(seed, data, rates, parameters), data, parameters, tick)


def fit_uplift(rows: ResidualizedRows, data: SeparateLabels) -> tuple[ResidualizedRows, Pilot]:
    """The held-out uplift, and the rows with any fixed effects fitted beside it."""
    columns, two_valued = rows.features, xp.isfinite(outcome_range(data))
    if rows.panel is not None:
        return fit_panel_pilot(rows, columns, two_valued)
    pilot = fit_pilot(rows, columns, two_valued)
    if data.encoding.strata:
        return backfitted_with_strata(rows, pilot, columns, two_valued)
    return rows, pilot


def own_effects(rows: ResidualizedRows, pilot: Pilot, data: SeparateLabels) -> Effects:
    encoding = data.encoding
    if rows.panel is not None:  # the regions' own effects are fixed ones there
        return no_effects(len(encoding.populations))
    stage, errors, count = rows.corrected(), rows.rates.errors, len(rows.fixed.basis)
    part = ratio(rows.weight, group_sums(rows.weight, stage.population, count)[stage.population])
    uplift = part[:, None] * pilot.uplift
    exposure = group_products(uplift, stage.design, stage.group, len(errors.step))
    means = PopulationMeans(
        lever=group_sums(part[:, None] * stage.lever, stage.population, count),
        columns=rows.fixed.means,
        rate_variance=group_sums(errors.group_variances(exposure), rows.rates.owners(), count),
        own_bias=group_sums(apply(stage.own_bias, uplift), stage.population, count),
    )
    if encoding.strata:
        means = means_within_strata(means, rows.fixed, part, encoding)
    effects = fit_effects(pilot.residual, pilot.noise, rows.weight, stage.population, means)
    return effects.ruled_out() if data.assigned == "rows" else effects
