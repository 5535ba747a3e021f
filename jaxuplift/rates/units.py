"""A population's rates in each level of the strata that it spans: a second level of deviations."""

import numpy as np

from jaxuplift.data.tables import Table
from jaxuplift.numerics.groups import group_forms, group_grams, group_sums, row_codes
from jaxuplift.numerics.linalg import dot, ratio
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.rates.curves import Fitted, fit_all_deviations
from jaxuplift.rates.deviations import Absorbed
from jaxuplift.rates.layout import Layout
from jaxuplift.rates.probes import fit_probes
from jaxuplift.rates.saved import Design, Units


def fit_units(
    owner: Values, design: Design, rows: Table, fitted: Fitted, layout: Layout
) -> tuple[Values | None, Fitted]:
    """The units' deviations from their `owner` population, and what is then `fitted` by unit.

    With a unit's Gram matrix G, its rates follow its rows by S_unit + (I - S_unit·G)·S_population.
    """
    rates, above, deviations = fitted.rates, fitted.deviations, None
    if above is not None:
        above = above._replace(solver=above.solver[:, owner])
        fitted = fitted._replace(deviations=above)
    if above is not None and (crossed := layout.with_role("crossed")).codes:
        assert fitted.free is not None
        phi, weight = fitted.design[:, : above.prior.shape[1]], rows.weight[:, None] + 0 * rates.own
        by_unit, left = rows._replace(population=layout.unit), rows.label - rates.own
        absorbed = Absorbed(crossed.rank() + layout.populations - 1, layout.strata.rank())
        found, departure, _ = fit_all_deviations(
            design, phi, fitted.free, by_unit, left, weight, layout.units, False, absorbed
        )
        grams = group_grams(phi, rows.weight, layout.unit, layout.units)
        passed = np.eye(phi.shape[1])[None, None] - dot(found.solver, grams[None])
        deviations = found.own.swapaxes(0, 1)
        by_population = dot(passed, above.solver)
        solver = found.solver + by_population
        common, whole = (xp.sum(s * grams[None], axis=(2, 3)) for s in (by_population, solver))
        fitted = fitted._replace(
            leverage=weight * each(lambda one: group_forms(one, (phi, layout.unit)), solver).T,
            freedom=found.freedom + fitted.freedom,
            deviations=found._replace(solver=solver),
            common=xp.clip(ratio(common, whole).mean(axis=0), 0, 1),
        )
        # What all units share is no part of the saved rates, so their steps must take it up.
        rates = rates._replace(own=rates.own + departure - dot(phi, found.shared.T))
    if above is not None:
        # What a unit's rates do not take from its own rows, they take from its stratum's mean.
        reliability = group_sums(fitted.leverage, layout.unit, layout.units)
        on_strata = 1 - layout.with_role("nested", "crossed").left()
        borrowed = on_strata[:, None] * xp.maximum(1 - reliability, 0)[layout.unit]
        fitted = fitted._replace(
            leverage=fitted.leverage + borrowed, reliability=reliability.mean(axis=1)
        )
    centre = rates.own - layout.strata.residuals(rates.apart())
    return deviations, fitted._replace(rates=rates._replace(centre=xp.asarray(centre)))


def units_of(units: Units, fitted: Fitted, layout: Layout) -> Units:
    """The units, with how their errors are linked.

    So far their `noise` is what each one's own rows add to its shrunk rates.
    """
    if not layout.is_cut_across() or fitted.reliability is None:
        return units
    owner = row_codes(units.keys[:, :1])
    common = xp.zeros(len(owner)) if fitted.common is None else fitted.common
    shared = common[:, None] ** 2 * units.noise
    return units._replace(
        noise=units.noise - shared + group_sums(shared, owner, len(owner))[owner],
        common=fitted.common,
        probes=fit_probes(layout, owner, fitted.reliability, common),
    )
