"""What is taken out of the lever and the outcome exactly, and not by a learner.

Fixed effects are the same for a whole group of rows. So a regression on them needs only the groups'
means (Frisch, Waugh and Lovell), and never a matrix of rows by effects.
"""

from typing import NamedTuple

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import dot, normalised, ratio
from jaxuplift.arrays.matrices import orthonormal
from jaxuplift.arrays.values import Values, as_columns, needed, xp


class FixedEffects(NamedTuple):
    """The linear effects of the columns that describe whole populations."""

    population: Values  # (rows,)
    weight: Values  # (rows,), with a sum of 1
    basis: Values  # (populations, effects): centred and orthonormal over the rows, or else 0

    def fitted(self, values: Values) -> Values:
        """The least-squares fit to values by row, less their mean."""
        sums = group_sums(
            self.weight[:, None] * as_columns(values), self.population, len(self.basis)
        )
        return dot(self.basis, dot(self.basis.T, sums))[self.population].reshape(values.shape)

    def residuals(self, values: Values) -> Values:
        return values - self.fitted(values)

    def shares(self) -> Values:
        return group_sums(self.weight, self.population, len(self.basis))

    def leverages(self) -> Values:
        """Each population's, on the effects and the mean, per unit of its share."""
        return 1 + xp.sum(self.basis**2, axis=1)

    def contrasts(self) -> Values:
        """How many comparisons among the populations the effects leave."""
        return xp.sum(self.shares() > 0) - 1 - xp.sum(xp.any(self.basis != 0, axis=0))


def fixed_effects(
    z: Values, chosen: Values, population: Values, weight: Values, count: int
) -> FixedEffects:
    """Those of the chosen columns of z, among `count` populations."""
    weight, kept = normalised(weight), needed(chosen)
    shares = group_sums(weight, population, count)
    sums = group_sums(weight[:, None] * (z[:, kept] * chosen[None, kept]), population, count)
    return FixedEffects(population, weight, orthonormal(ratio(sums, shares[:, None]), shares))
