"""The line on many confounding columns, taken out of the outcome rows as fixed effects are."""

from typing import NamedTuple

from jaxuplift.data.tables import Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import (
    NO_CONFOUNDING,
    Confounding,
    find_confounding,
    line_slopes,
    may_confound,
)
from jaxuplift.lever.fixed_effects import FixedEffects
from jaxuplift.numerics.least_squares import regression_slopes
from jaxuplift.numerics.linalg import dot, mean
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, as_columns, xp


class Line(NamedTuple):
    confounding: Confounding
    z: Values
    fixed: FixedEffects
    parameters: Parameters

    def residuals(self, name: str, values: Values) -> Values:
        """The values less what the columns explain beyond the fixed effects, if they confound."""
        if not self.confounding.needs_line():
            return values
        fixed, columns = self.fixed, as_columns(values)

        def within(values: Values) -> Values:
            left = fixed.residuals(xp.asarray(values, float))
            return left - mean(left, fixed.weight)[None]

        slopes = self.parameters.overall(
            f"line of {name}", lambda: line_slopes(within(self.z), fixed.weight, columns)
        )
        line = dot(self.z, slopes) * (self.confounding.spent > 0)
        effects = self.parameters.by_place(
            f"effects on the line of {name}", lambda: line - within(line)
        )
        return values - (line - effects).reshape(values.shape)


def line_of(
    columns: Columns,
    apart: Values,
    rows: Table,
    fixed: FixedEffects,
    by_lot: bool,
    parameters: Parameters,
) -> Line:
    """`apart` are the rates less their mean at x. Rows that were assigned `by_lot` need no line."""

    def found() -> Confounding:
        contrast, label = fixed.residuals(apart), fixed.residuals(rows.label[:, None])
        label = label - mean(label, fixed.weight)[None]
        slope = regression_slopes(contrast, fixed.weight, label)
        label, absorbed = label - dot(contrast, slope), fixed.strata.rank()
        return find_confounding(columns, contrast, label, fixed.weight, absorbed, rows.copies)

    confounding = NO_CONFOUNDING
    if may_confound(columns) and not by_lot:
        confounding = parameters.overall("confounding", found)
    return Line(confounding, columns.z, fixed, parameters)
