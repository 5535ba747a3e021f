"""What estimating the strata's effects adds to the own-observation bias B.

Strata that cut across the populations are fitted to the same rows as the rates. So a row's noise
reaches other populations' rates, by as many paths as the strata have. No formula follows those.
Random signs in place of the noise do: they go through the real fit here, and through the real
centring of the outcome rows there (Hutchinson, 1989; Ramani, Blu and Unser, 2008).

With z the shrunk rates and e the error of the unshrunk ones, and z₀ and e₀ the same if the effects
were known, only the difference is probed:

    z·e - z₀·e₀ = (z - z₀)·e + z₀·(e - e₀).

It vanishes as the strata grow. The signs stand for no row's treatment, so a file may hold them.
"""

from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.layout import Layout
from jaxuplift.stages.rates.saved import Probes


def fit_probes(layout: Layout, owner: Values, reliability: Values, common: Values) -> Probes:
    """The other arguments have an entry for each unit.

    Args:
        owner: a code for its population.
        reliability: the sum of its rows' leverages.
        common: as in `Units`.
    """
    places = layout.merged()._replace(prior_rows=layout.prior_rows.mean()[None])
    strata = places.strata
    size = group_sums(strata.weight, places.unit, layout.units)

    def unit_means(values: Values) -> Values:
        sums = group_sums(strata.weight[:, None] * values, places.unit, layout.units)
        return ratio(sums, size[:, None])

    def shrunk(values: Values) -> Values:
        of_unit = xp.minimum(reliability, 1)[:, None] * unit_means(
            values
        )  # the rest is its slopes'
        shared = common[:, None] * of_unit
        return of_unit - shared + group_sums(shared, owner, layout.units)[owner]

    noise = strata.noise_of(xp.arange(len(strata.weight)))
    # The centring cancels any other stratum's effect on the unshrunk rates.
    parts = zip(strata.parts(noise), layout.encoding.has_role("additive"), strict=True)
    taken = sum((part for part, is_additive in parts if is_additive), 0 * noise)
    errors = xp.column_stack([unit_means(noise - taken), -unit_means(taken)])
    return Probes(
        xp.column_stack([-shrunk(places.effects(noise)), shrunk(noise)]),
        ratio(size, reliability)[:, None] * errors / noise.shape[1],
    )
