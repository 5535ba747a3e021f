"""How the treatment side's rows lie among the populations and the strata.

A stratum's effect on the rates cancels in the lever. So it is taken out of t first: each population
is then shrunk towards its stratum's mean, and no file has to hold those effects.
"""

from typing import NamedTuple

from jaxuplift.arrays.factors import Factors
from jaxuplift.arrays.linalg import mean, or_one
from jaxuplift.arrays.values import Values, xp
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import Inputs


class Layout(NamedTuple):
    encoding: Encoding
    strata: Factors
    population: Values
    unit: Values  # the population, if there are no strata or the rows are cells
    units: int

    @property
    def populations(self) -> int:
        return len(self.encoding.populations)

    def with_role(self, *roles: str) -> Factors:
        return self.strata.only(self.encoding.has_role(*roles))

    def groups(self) -> int:
        """The most units, or levels of a stratum, that each get a matrix."""
        return max([self.populations, self.units, *map(len, self.strata.totals)])

    def absorbed(self) -> Values:
        """How many of the populations' contrasts the strata take up."""
        return self.with_role("nested").rank()

    def effects(self, label: Values) -> Values:
        """The strata's part of the label. Those that cut across a group are fitted beside it."""
        found = 0 * label
        beside = {
            "additive": (self.unit, self.units),
            "crossed": (self.population, self.populations),
        }
        for role, groups in beside.items():
            if (strata := self.with_role(role)).codes:
                found = found + sum(strata.beside(*groups).parts(label - found)[1:])
        return found + self.with_role("nested").fitted(label - found)

    def inflation(self, lever: Values) -> Values:
        """The factor by which additive strata raise a unit's variance over what its rows show.

        They take up a part of the lever, and a part of the residuals' degrees of freedom.
        """
        additive, weight = self.with_role("additive"), self.strata.weight
        if not additive.codes:
            return xp.ones(())
        before = self.with_role("nested", "crossed").residuals(lever)
        kept = mean(self.strata.residuals(lever) ** 2, weight) / or_one(mean(before**2, weight))
        return 1 / or_one(kept.mean() * mean(additive.left(), weight))


def layout_of(rows: Inputs, encoding: Encoding, units: Values | None) -> Layout:
    strata = rows.within(encoding)
    if units is None or rows.unit is None:
        return Layout(encoding, strata, rows.population, rows.population, len(encoding.populations))
    return Layout(encoding, strata, rows.population, xp.maximum(rows.unit, 0), len(units))
