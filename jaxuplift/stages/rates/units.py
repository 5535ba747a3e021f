"""A population's rates in each level of the strata that it spans, and their linked errors."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.source import Source
from jaxuplift.numerics.groups import group_grams, group_lines, group_sums, row_codes
from jaxuplift.numerics.linalg import dot, ratio
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.curves import RatedRows, Smoothing
from jaxuplift.stages.rates.deviations import Absorbed, by_treatment_label, fit_deviations
from jaxuplift.stages.rates.layout import Layout
from jaxuplift.stages.rates.probes import fit_probes
from jaxuplift.stages.rates.saved import RateDesign, Units


class UnitRates(NamedTuple):
    """What the units add to their populations' rates, and the strata take from the lever."""

    deviations: Values | None  # (units, treatments, features), if any stratum is crossed
    effects: Values = np.zeros(0)  # by place: the part of the rates' differences between strata

    def apply(self, rated: RatedRows) -> RatedRows:
        own_rates = self.own_rates(rated)
        centre = rated.rates.centre + rated.rows.from_places(self.effects)
        return rated._replace(rates=rated.rates._replace(own=own_rates, centre=centre))

    def own_rates(self, rated: RatedRows) -> Values:
        if self.deviations is None:
            return rated.rates.own
        phi = rated.design[:, : self.deviations.shape[2]]
        unit = rated.rows.unit_or_population()
        return rated.rates.own + group_lines(self.deviations, (phi, unit))


def fit_units(
    source: Source[RatedRows],
    design: RateDesign,
    owner: Values,
    smoothing: Smoothing,
    layout: Layout,
) -> tuple[Source[RatedRows], Values | None, Smoothing]:
    """A second level of random coefficients, for each unit about its `owner` population.

    Returns:
        The rows with their units' rates; the units' deviations; and the smoothing, by unit.
    """
    rated = source.sample
    state = UnitRates(deviations=None)
    above = smoothing.deviations
    if above is not None:  # or else the rates are known
        above = above._replace(
            solver=above.solver[:, owner], reliability=above.reliability[:, owner]
        )
        smoothing = smoothing._replace(deviations=above)
        if layout.with_role("crossed").codes:
            state, smoothing = _fit_crossed(source, design, smoothing, layout)
        smoothing = _with_borrowing(smoothing, layout)
    # What all units share is no part of the saved rates, so their steps must take it up.
    own_rates = state.own_rates(rated)
    centred = layout.strata.residuals(own_rates - rated.rates.centre)
    state = state._replace(effects=source.by_place(own_rates - rated.rates.centre - centred))
    rated = rated._replace(rates=rated.rates._replace(own=own_rates, centre=own_rates - centred))
    return source.map(state.apply, rated), state.deviations, smoothing


def _fit_crossed(
    source: Source[RatedRows], design: RateDesign, smoothing: Smoothing, layout: Layout
) -> tuple[UnitRates, Smoothing]:
    """With a unit's Gram matrix G, it follows its rows by S_unit + (I - S_unit·G)·S_population."""
    above = smoothing.deviations
    assert above is not None
    assert smoothing.free is not None
    treatments, features = above.prior.shape
    units = layout.units

    def gram_by_unit(rated: RatedRows) -> Values:
        columns = xp.column_stack([rated.design[:, :features], rated.residual()])
        return group_grams(columns, rated.rows.weight, rated.rows.unit_or_population(), units)

    grams = source.sum(gram_by_unit)
    contrasts = layout.with_role("crossed").rank() + layout.populations - 1
    absorbed = Absorbed(contrasts, layout.strata.rank())
    by_label = by_treatment_label(grams, treatments)
    deviations = fit_deviations(by_label, design, smoothing.free, False, absorbed)

    of_design = grams[None, :, :features, :features]
    passed_on = np.eye(features)[None, None] - dot(deviations.solver, of_design)
    through_population = dot(passed_on, above.solver)
    solver = deviations.solver + through_population
    reliability = xp.sum(solver * of_design, axis=(2, 3))
    common = ratio(xp.sum(through_population * of_design, axis=(2, 3)), reliability)
    deviations = deviations._replace(solver=solver, reliability=reliability)
    leverage = deviations.leverage(source.sample.design[:, :features], layout.unit)
    return UnitRates(deviations.own.swapaxes(0, 1)), smoothing._replace(
        leverage=layout.strata.own_weight()[:, None] * leverage,
        freedom=deviations.freedom + smoothing.freedom,
        deviations=deviations,
        common=xp.clip(common.mean(axis=0), 0, 1),
    )


def _with_borrowing(smoothing: Smoothing, layout: Layout) -> Smoothing:
    """What a unit's rates do not take from its own rows, they take from its stratum's mean."""
    assert smoothing.deviations is not None
    reliability = smoothing.deviations.reliability.T
    on_strata = 1 - layout.with_role("nested", "crossed").left()
    borrowed = on_strata[:, None] * xp.maximum(1 - reliability, 0)[layout.unit]
    leverage = smoothing.leverage + borrowed
    return smoothing._replace(leverage=leverage, reliability=reliability.mean(axis=1))


def units_of(units: Units, smoothing: Smoothing, layout: Layout) -> Units:
    """The units, with how their errors are linked.

    So far their `noise` is what each one's own rows add to its shrunk rates.
    """
    if not layout.is_cut_across() or smoothing.reliability is None:
        return units
    owner = row_codes(units.keys[:, :1])
    common = xp.zeros(len(owner)) if smoothing.common is None else smoothing.common
    shared = common[:, None] ** 2 * units.noise
    return units._replace(
        noise=units.noise - shared + group_sums(shared, owner, len(owner))[owner],
        common=smoothing.common,
        probes=fit_probes(layout, owner, smoothing.reliability, common),
    )
