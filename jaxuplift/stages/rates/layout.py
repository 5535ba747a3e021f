"""How the treatment side's rows lie among the populations and the strata.

A stratum's effect on the rates cancels in the lever. So it is taken out of t first: each population
is then shrunk towards its stratum's mean, and no file has to hold those effects.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import Factors, random_signs
from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.linalg import dot, mean, normalised, or_one, ratio, unit_columns
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.deviations import Absorbed


class Inflation(NamedTuple):
    """For each unit, the factors on what its residuals show."""

    noise: Values  # of a row
    rate: Values  # and besides, the variance of its rate

    def times(self, other: "Inflation") -> "Inflation":
        return Inflation(self.noise * other.noise, self.rate * other.rate)


NO_INFLATION = Inflation(np.ones(1), np.ones(1))


class Layout(NamedTuple):
    encoding: Encoding
    strata: Factors
    population: Values
    unit: Values  # the population, if there are no strata or the rows are cells
    units: int
    prior_rows: Values = np.zeros(
        1
    )  # (treatments,): σ²/λ, or the rows that a group's prior is worth

    @property
    def populations(self) -> int:
        return len(self.encoding.populations)

    def with_role(self, *roles: str) -> Factors:
        return self.strata.only(self.encoding.has_role(*roles))

    def groups(self) -> int:
        """The most units, or levels of a stratum, that each get a matrix."""
        return max([self.populations, self.units, *map(len, self.strata.totals)])

    def is_cut_across(self) -> bool:
        return any(self.encoding.has_role("crossed", "additive"))

    def merged(self) -> "Layout":
        """With one row for all those of a unit that share their levels."""
        place = row_codes(xp.column_stack([self.unit, *self.strata.codes]))
        strata, example = self.strata.merged(place)
        return self._replace(
            strata=strata, population=self.population[example], unit=self.unit[example]
        )

    def absorbed(self) -> Absorbed:
        """Nested strata take whole contrasts among the populations.

        Those that cut across take a part of each of the others, which is how much less of the
        populations' random effects is found again.
        """
        nested = self.with_role("nested").rank()
        if not self.is_cut_across():
            return Absorbed(nested, nested)
        places = self.merged()
        strata = places.strata
        weight = places.strata.weight
        prior_rows = self.prior_rows.mean()
        effects = places.with_role("nested").residuals(
            random_signs(self.populations)[places.population]
        )
        effects = effects - mean(effects, weight)[None]
        fitted = _mixed(strata, places.population, self.populations, effects, prior_rows)[0]
        size = group_sums(weight, places.population, self.populations)
        of_population = size[places.population]
        kept = ratio(
            dot(ratio(weight, of_population), effects * fitted).sum(),
            dot(ratio(weight, of_population + prior_rows), effects**2).sum(),
        )
        others = xp.sum(size > 0) - 1 - nested
        return Absorbed(nested + others * xp.clip(1 - kept, 0, 1), strata.rank())

    def with_prior(self, label: Values, *, of_cells: bool = False) -> "Layout":
        """With the `prior_rows` that this label shows, by Henderson's third method.

        What the strata leave of it has a sum of squares over the rows, and one over the groups.
        Each is linear in the variances σ² of a row's noise and λ of the groups' effects.
        """
        if not self.is_cut_across():
            return self
        strata = self.strata
        group, count = self._spanning()
        weight = strata.weight
        size = group_sums(strata.weight, group, count)

        def squares(values: Values) -> tuple[Values, Values]:
            left = strata.residuals(unit_columns(values, weight))
            sums = group_sums(weight[:, None] * left, group, count)
            return dot(weight, left**2), dot(ratio(1.0, size), sums**2)

        over_rows, over_groups = squares(label)
        left_of_group = weight * strata.left_of(group)
        noise_over_rows = dot(1.0 * (weight > 0) if of_cells else weight, strata.left())
        noise_over_groups = ratio(left_of_group, size[group]).sum()
        probed = squares(random_signs(count)[group])
        between = or_one(ratio(probed[1].sum(), probed[0].sum()))  # of the effects' sum of squares

        noise = ratio(
            between * over_rows - over_groups, between * noise_over_rows - noise_over_groups
        )
        noise = xp.clip(noise, 0, ratio(over_rows, noise_over_rows))
        # Effects that are within the error of their own estimate are not taken to be 0.
        effects = xp.maximum(
            over_groups - noise * noise_over_groups, noise * xp.sqrt(2 * noise_over_groups)
        )
        return self._replace(prior_rows=ratio(noise * between * left_of_group.sum(), effects))

    def _spanning(self) -> tuple[Values, int]:
        """The groups that strata cut across, and their number."""
        if any(self.encoding.has_role("additive")):
            return self.unit, self.units
        return self.population, self.populations

    def effects(self, label: Values) -> Values:
        """The strata's part of the label.

        Those that cut across the groups are fitted beside random effects of the groups, by
        Henderson's equations. Beside fixed effects, thin strata would be mostly noise.
        """
        fitted = 0 * label
        if self.is_cut_across():
            fitted = fitted + sum(
                _mixed(self.strata, *self._spanning(), label, self.prior_rows)[1:]
            )
        return fitted + self.with_role("nested").fitted(label - fitted)

    def inflation(self) -> Inflation:
        """Additive strata take a part of a unit's residuals, and of what tells its rate."""
        additive = self.with_role("additive")
        if not additive.codes:
            return NO_INFLATION
        size = group_sums(additive.weight, self.unit, self.units)

        def by_unit(values: Values) -> Values:
            return ratio(group_sums(additive.weight * values, self.unit, self.units), size)

        telling = size * ratio(by_unit(additive.left_of(self.unit)), 1 - normalised(size))
        return Inflation(
            ratio(1.0, by_unit(additive.left())),
            ratio(size + self.prior_rows.mean(), telling + self.prior_rows.mean()),
        )


def _mixed(
    strata: Factors, group: Values, count: int, values: Values, prior_rows: Values
) -> list[Values]:
    """The random effects of `count` groups, and then each stratum's fixed ones, at each row."""
    both = strata.beside(group, count)
    is_group = np.arange(sum(map(len, both.totals))) < count
    return both.parts(values, is_group[:, None] * xp.reshape(prior_rows, (1, -1)))


def layout_of(rows: Table, encoding: Encoding, units: Values | None) -> Layout:
    """That of counted treatment rows, given the data's `units`."""
    strata = rows.within(encoding)
    if units is None or rows.unit is None:
        return Layout(encoding, strata, rows.population, rows.population, len(encoding.populations))
    return Layout(encoding, strata, rows.population, xp.maximum(rows.unit, 0), len(units))
