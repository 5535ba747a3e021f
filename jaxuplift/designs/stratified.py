"""Populations are compared only within their strata, each of which has a fixed effect."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import Source
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.pooled import Pooled
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.numerics.values import Values, iterate_while, put, xp
from jaxuplift.stages.effects import FixedEffects
from jaxuplift.stages.instrument import DivisionFit, fit_taper
from jaxuplift.stages.own_effects import PopulationMeans
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.residuals import DivisionRows
from jaxuplift.stages.rows import Residualized, ResidualRows, UpliftFit
from jaxuplift.stages.uplift import fit_uplift

_LOST_SHAPE = 0.07  # of the uplift's variation: less is not worth another fit, and pairs take four


class _Backfit(NamedTuple):
    label: Values  # ỹ, with what the strata's means took of the uplift put back
    uplift: Values
    residual: Values
    fit: UpliftFit
    lost: Values  # the part of the uplift's shape that is still in those means


@dataclasses.dataclass(frozen=True)
class Stratified(Pooled):
    has_many_effects = True

    def fit_division(self, source: Source[Any], given: DivisionRows, rates: Rates) -> DivisionFit:
        return fit_taper(source, given.lever, given.rates, given.fixed.strata, given.left)

    def fit_uplift(
        self, residualized: Residualized, two_valued: Values
    ) -> tuple[ResidualRows, UpliftFit]:
        """The strata's means of ỹ hold a part of the uplift's shape, so the two are fitted in turn.

        That part is a row's leverage h on the strata, and each pass multiplies what is lost by h.
        """
        rows = residualized.rows
        strata = residualized.fixed.strata
        # A row that is alone in its stratum has no lever, so pairs lose the most.
        leverage = xp.minimum(1 - mean(strata.left(), strata.weight), 0.5)

        def fitted_to(label: Values, lost: Values) -> _Backfit:
            fitted, fit = fit_uplift(residualized, rows._replace(label=label), two_valued)
            return _Backfit(label, fitted.uplift, fitted.residual, fit, lost)

        def restored(state: _Backfit) -> Values:
            return rows.label + strata.fitted(state.label - state.residual)

        last = iterate_while(
            lambda state: fitted_to(restored(state), state.lost * leverage),
            fitted_to(rows.label, leverage),
            lambda state: state.lost > _LOST_SHAPE,
        )
        label = restored(last)
        explained = last.label - last.residual
        return rows._replace(label=label, uplift=last.uplift, residual=label - explained), last.fit

    def population_means(
        self, residualized: Residualized, share: Values, encoding: Encoding
    ) -> PopulationMeans:
        means = super().population_means(residualized, share, encoding)
        return _means_within_strata(means, residualized.fixed, share, encoding)

    def doubts(self, residualized: Residualized, data: SeparateLabels) -> Iterator[str]:
        if residualized.has_small_strata() and is_identified(residualized.strength).any():
            names = checks.show(stratum.name for stratum in data.encoding.effective_strata())
            yield (
                f"Most levels of the strata {names} have too few treatment rows to show a lever of "
                "their own. So every answer weights them by their squared gaps, and any other "
                "target or total is unbounded. Coarser strata would avoid that."
            )
        yield from super().doubts(residualized, data)

    def with_overlap_weights(self, data: SeparateLabels) -> SeparateLabels:
        """Populations of different strata are never compared, so they need not overlap."""
        return data


def _means_within_strata(
    means: PopulationMeans, fixed: FixedEffects, part: Values, encoding: Encoding
) -> PopulationMeans:
    """`part` is each row's share of its population."""
    population = fixed.population
    count = len(fixed.basis)
    nested = fixed.strata.only(encoding.has_role("nested"))
    example = put(xp.arange(len(part)), xp.where(part > 0, population, count), count + 1)[:-1]
    means = means._replace(strata=nested._replace(codes=tuple(c[example] for c in nested.codes)))
    across = fixed.strata.only(encoding.has_role("crossed", "additive"))
    if not across.codes:
        return means

    others = across.left_of(population)
    of_rows = mean(across.left(), across.weight)
    # The part of τ² that is left is a trace, which takes one random probe (Hutchinson, 1989).
    probe = xp.asarray(np.random.default_rng(0).normal(size=count))[population]
    probe = probe - mean(probe, across.weight)
    left = group_sums(part * across.residuals(probe), population, count)[population]
    return means._replace(
        noise_left=ratio(group_sums(part * others, population, count), of_rows),
        spread_left=or_one(ratio(mean(left**2, across.weight), mean(probe**2, across.weight))),
    )
