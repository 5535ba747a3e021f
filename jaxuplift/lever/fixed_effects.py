"""What is taken out of the lever and the outcome exactly, and not by a learner.

Fixed effects are the same for a whole group of rows. So a regression on them needs only the groups'
means (Frisch, Waugh and Lovell), and never a matrix of rows by effects.
"""

from typing import NamedTuple

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING, orthonormal, principal_axes
from jaxuplift.numerics.linalg import dot, gram, normalised, ratio
from jaxuplift.numerics.values import Values, as_columns, needed, xp

_LEAST_LEFT = 0.01  # a row with less has no lever either


class FixedEffects(NamedTuple):
    """The strata's effects, and the linear ones of the columns that describe whole populations."""

    population: Values  # (rows,)
    weight: Values  # (rows,), with a sum of 1
    basis: Values  # (populations, effects): within the strata, orthonormal over the rows, or else 0
    means: Values  # the same: the populations' means of what the strata leave of the basis
    strata: Factors
    absorbed: Values  # how many of the contrasts among populations the strata take up

    def fitted(self, values: Values) -> Values:
        """The least-squares fit to values by row, less their mean."""
        on_strata = self.strata.fitted(values)
        within = self.weight[:, None] * as_columns(values - on_strata)
        sums = group_sums(within, self.population, len(self.basis))
        line = dot(self.basis, dot(self.basis.T, sums))[self.population].reshape(values.shape)
        return on_strata + (self.strata.residuals(line) if self.basis.shape[1] else line)

    def residuals(self, values: Values) -> Values:
        return values - self.fitted(values)

    def shares(self) -> Values:
        return group_sums(self.weight, self.population, len(self.basis))

    def leverages(self) -> Values:
        """Each population's, on the columns and the mean, per unit of its share."""
        return 1 + xp.sum(self.means**2, axis=1)

    def left(self) -> Values:
        """The part of each row's noise that the strata leave, kept from 0 where it is alone."""
        return xp.maximum(self.strata.left(), _LEAST_LEFT)

    def contrasts(self) -> Values:
        """How many comparisons among the populations the effects leave."""
        columns = xp.sum(xp.any(self.basis != 0, axis=0))
        return xp.sum(self.shares() > 0) - 1 - columns - self.absorbed


def fixed_effects(z: Values, chosen: Values, rows: Table, encoding: Encoding) -> FixedEffects:
    """Those of the rows' strata, and of the chosen columns of z."""
    population, count, kept = rows.population, len(encoding.populations), needed(chosen)
    weight = normalised(rows.weight)
    shares = group_sums(weight, population, count)
    strata = rows._replace(weight=weight).within(encoding)

    def means_of(values: Values) -> Values:
        return ratio(group_sums(weight[:, None] * values, population, count), shares[:, None])

    means = basis = orthonormal(means_of(z[:, kept] * chosen[None, kept]), shares)
    if strata.codes and len(kept):
        within = strata.residuals(basis[population])
        # Making the basis orthonormal has magnified the rounding of any column of whole strata.
        whitener = principal_axes(gram(within, weight, within), ROUNDING).whitener()
        basis, means = dot(basis, whitener), dot(means_of(within), whitener)
    absorbed = strata.only(encoding.has_role("nested")).rank()
    return FixedEffects(population, weight, basis, means, strata, absorbed)
