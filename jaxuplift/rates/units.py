"""A population's rates in each level of the strata that it spans: a second level of deviations."""

import numpy as np

from jaxuplift.arrays.groups import group_grams, group_sums
from jaxuplift.arrays.linalg import dot
from jaxuplift.arrays.values import Values, xp
from jaxuplift.data.inputs import Inputs
from jaxuplift.learner.scaling import Columns
from jaxuplift.rates.curves import Fitted, fit_all_deviations
from jaxuplift.rates.layout import Layout
from jaxuplift.rates.saved import Design


def fit_units(
    owner: Values, design: Design, columns: Columns, rows: Inputs, fitted: Fitted, layout: Layout
) -> tuple[Values | None, Fitted]:
    """The units' deviations from their `owner` population, and what is then `fitted` by unit.

    With a unit's Gram matrix G, its rates follow its rows by S_unit + (I - S_unit·G)·S_population.
    """
    rates, above, deviations = fitted.rates, fitted.deviations, None
    if above is not None:
        above = above._replace(solver=above.solver[:, owner])
        fitted = fitted._replace(deviations=above)
    if above is not None and (crossed := layout.with_role("crossed")).codes:
        phi, weight = fitted.design[:, : above.prior.shape[1]], rows.weight[:, None] + 0 * rates.own
        by_unit, left = rows._replace(population=layout.unit), rows.label - rates.own
        absorbed = crossed.rank() + layout.populations - 1
        found, departure, leverage = fit_all_deviations(
            design, phi, columns.nonlinear, by_unit, left, weight, layout.units, False, absorbed
        )
        grams = group_grams(phi, rows.weight, layout.unit, layout.units)
        passed = np.eye(phi.shape[1])[None, None] - dot(found.solver, grams[None])
        deviations = found.own.swapaxes(0, 1)
        fitted = fitted._replace(
            leverage=leverage + (1 - leverage) * fitted.leverage,
            freedom=found.freedom + fitted.freedom,
            deviations=found._replace(solver=found.solver + dot(passed, above.solver)),
        )
        # What all units share is no part of the saved rates, so their steps must take it up.
        rates = rates._replace(own=rates.own + departure - dot(phi, found.shared.T))
    if above is not None:
        # What a unit's rates do not take from its own rows, they take from its stratum's mean.
        reliability = group_sums(fitted.leverage, layout.unit, layout.units)[layout.unit]
        on_strata = 1 - layout.with_role("nested", "crossed").left()
        borrowed = on_strata[:, None] * xp.maximum(1 - reliability, 0)
        fitted = fitted._replace(leverage=fitted.leverage + borrowed)
    centre = rates.own - layout.strata.residuals(rates.apart())
    return deviations, fitted._replace(rates=rates._replace(centre=xp.asarray(centre)))
