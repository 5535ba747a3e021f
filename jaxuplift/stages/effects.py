"""What is taken out of the lever and the outcome exactly, and not by a learner.

Fixed effects are the same for a whole group of rows. So a regression on them needs only the groups'
means (Frisch, Waugh and Lovell), and never a matrix of rows by effects. Where the populations
differ in many columns, a line on those is taken out in the same way.
"""

from typing import Any, NamedTuple

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.source import Source
from jaxuplift.data.tables import Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import (
    NO_CONFOUNDING,
    Confounding,
    find_confounding,
    line_slopes,
    may_confound,
)
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import (
    ROUNDING,
    orthonormal,
    principal_axes,
    regression_slopes,
)
from jaxuplift.numerics.linalg import dot, gram, mean, normalised, ratio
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
    population = rows.population
    count = len(encoding.populations)
    kept = needed(chosen)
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
        basis = dot(basis, whitener)
        means = dot(means_of(within), whitener)
    absorbed = strata.only(encoding.has_role("nested")).rank()
    return FixedEffects(population, weight, basis, means, strata, absorbed)


def effects_on(z: Values, label: Values, fixed: FixedEffects) -> Values:
    """The fixed effects, fitted beside a line on x, of which strata would otherwise take a part."""
    if not fixed.strata.codes:
        return fixed.fitted(label)
    within = fixed.strata.residuals(xp.asarray(z, float))
    slopes = line_slopes(within, fixed.weight, label[:, None])[:, 0]
    return fixed.fitted(label - dot(z, slopes))


class Line(NamedTuple):
    """What the confounding columns explain of some values, beyond the fixed effects."""

    slopes: Values | None = None  # (columns, k), or None if no line is needed
    effects: Values | None = None  # by place: the fixed effects' part of the line

    def removed(self, values: Values, z: Values, rows: Table) -> Values:
        if self.slopes is None or self.effects is None:
            return values
        return values - (dot(z, self.slopes) - rows.from_places(self.effects)).reshape(values.shape)


class ConfoundingColumns(NamedTuple):
    """The sample's columns of people, to which lines are fitted if they confound."""

    confounding: Confounding
    fixed: FixedEffects
    z: Values
    within: Values | None  # what the fixed effects leave of z, if a line is needed

    def fit_line(self, source: Source[Any], values: Values) -> Line:
        if self.within is None:
            return Line()
        slopes = line_slopes(self.within, self.fixed.weight, as_columns(values))
        slopes = slopes * (self.confounding.spent > 0)
        line = dot(self.z, slopes)
        return Line(slopes, source.by_place(line - _centred_residuals(self.fixed, line)))


def _centred_residuals(fixed: FixedEffects, values: Values) -> Values:
    left = fixed.residuals(xp.asarray(values, float))
    return left - mean(left, fixed.weight)[None]


def confounding_columns(
    columns: Columns, apart: Values, rows: Table, fixed: FixedEffects, by_lot: bool
) -> ConfoundingColumns:
    """`apart` are the rates less their mean at x. Rows that were assigned `by_lot` need no line."""
    confounding = NO_CONFOUNDING
    if may_confound(columns) and not by_lot:
        contrast = fixed.residuals(apart)
        label = _centred_residuals(fixed, rows.label[:, None])
        label = label - dot(contrast, regression_slopes(contrast, fixed.weight, label))
        absorbed = fixed.strata.rank()
        confounding = find_confounding(
            columns, contrast, label, fixed.weight, absorbed, rows.copies
        )
    within = _centred_residuals(fixed, columns.z) if confounding.needs_line() else None
    return ConfoundingColumns(confounding, fixed, columns.z, within)
