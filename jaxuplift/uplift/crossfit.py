"""The slow part of every answer: the residualized rows, a held-out uplift, and own effects."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxuplift.arrays.groups import group_products, group_sums
from jaxuplift.arrays.linalg import apply, ratio
from jaxuplift.arrays.parameters import Parameters
from jaxuplift.arrays.tracing import host_only
from jaxuplift.arrays.values import Values, local, xp
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.tables import SeparateLabels, check_complete
from jaxuplift.panels.comparison import Comparison
from jaxuplift.rates.errors import Influence
from jaxuplift.rates.fitting import Rates, learn_rates
from jaxuplift.rates.panel import learn_panel_rates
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
    FEWEST_ROWS,
    LEVER_SEED,
    ResidualizedRows,
    Tick,
    cross_sectional_rows,
    feature_columns,
)

STAGES = 4  # how often `fit_nuisances` reports progress


class CrossFit(NamedTuple):
    rows: ResidualizedRows
    pilot: Pilot
    effects: Effects


def outcome_range(data: SeparateLabels) -> Values:
    """The distance between the outcome's two values, or infinity if it has more."""
    y, weight = local((data.outcome_table().label, data.outcome_table().weight))
    y = xp.where(weight > 0, y, y[xp.argmax(weight)])
    return xp.where(xp.all((y == y.min()) | (y == y.max())), xp.ptp(y), np.inf)


def residualized_rows(
    key: Array, data: SeparateLabels, tick: Tick = lambda: None
) -> ResidualizedRows:
    check_complete(data, FEWEST_ROWS)
    data.outcome_table()
    if data.encoding.is_panel:
        host_only("Fitting a panel", key, data)
    if data.fitted is not None:
        return local(data.fitted.rows)
    rates, influence = rates_of(data)
    return rows_of(seed_of(key), data, rates, Parameters(), tick)._replace(influence=influence)


def rates_of(data: SeparateLabels) -> tuple[Rates, Influence | None]:
    if data.rates is not None:
        return local(data.rates), None
    if data.encoding.is_panel:
        return learn_panel_rates(LEVER_SEED, data), None
    return learn_rates(LEVER_SEED, data)


def rows_of(
    seed: Values, data: SeparateLabels, rates: Rates, parameters: Parameters, tick: Tick
) -> ResidualizedRows:
    if not data.encoding.is_panel:
        return cross_sectional_rows(seed, data, rates, parameters, tick)
    return panel_rows(adjusted_for_features(seed, data, rates, parameters), data, parameters, tick)


def panel_comparison(key: Array, data: SeparateLabels) -> Comparison:
    """All that a test's lift needs, which has no model of the uplift's shape."""
    if data.fitted is not None:
        return data.fitted.rows.panel
    return adjusted_for_features(seed_of(key), data, rates_of(data)[0], Parameters()).comparison()


def fit_nuisances(key: Array, data: SeparateLabels, tick: Tick = lambda: None) -> CrossFit:
    """Estimate everything that the data do not carry yet, calling `tick` after each stage."""
    rows = residualized_rows(key, data, tick)
    if data.fitted is not None:
        return local(data.fitted)
    columns, two_valued = feature_columns(rows, data)[1], xp.isfinite(outcome_range(data))
    if rows.panel is not None:  # the regions' own effects are fixed ones there
        rows, pilot = fit_panel_pilot(rows, columns, two_valued)
        tick()
        return CrossFit(rows, pilot, no_effects(len(data.encoding.populations)))
    pilot = fit_pilot(rows, columns, two_valued)
    if data.encoding.strata:
        rows, pilot = backfitted_with_strata(rows, pilot, columns, two_valued)
    tick()
    return CrossFit(rows, pilot, _own_effects(rows, pilot, data.encoding))


def _own_effects(rows: ResidualizedRows, pilot: Pilot, encoding: Encoding) -> Effects:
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
    return fit_effects(pilot.residual, pilot.noise, rows.weight, stage.population, means)


def cross_fit(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Do the slow part of `fit` and of every answer once: the rates, the lever and the residuals.

    The result is accepted wherever data is, and the key of a later call then has no effect. A
    function that changes the rows, such as `split`, drops what was fitted.

    >>> fitted = ju.cross_fit(key, data)
    >>> ju.average_uplift(key, fitted) == ju.average_uplift(key, data)
    True
    """
    return dataclasses.replace(data, fitted=fit_nuisances(key, data))
