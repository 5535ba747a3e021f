"""Many columns in which the populations differ, which only plain least squares adjusts for.

The learner shrinks small effects. What it leaves of the populations' differences, times what it
leaves of the label's, is the *regularisation bias* (Chernozhukov et al., 2018). With k columns and
n rows it can reach k / (3√n) standard errors. An unshrunk line on every column leaves none, and
costs the part k / n of the information. So it is fitted only where the columns show a need for it.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.least_squares import regression_slopes
from jaxuplift.numerics.linalg import dot, effective_size, mean, normalised, ratio
from jaxuplift.numerics.values import Values, is_needed, xp

_FEW_COLUMNS = 32  # whose bias is under half a standard error on all but a few hundred rows
_MOST_COLUMNS = 0.8  # of the rows: with more, the line would widen an interval more than the bound
_LARGEST_SCORE = 3.0  # of one column, in standard errors: a few strong ones are learned well enough
# Standard errors, by which a sum over the columns must stand out. Chance passes in one table in 15,
# and then costs only the line's information. What stays under it is a small bias.
_STANDS_OUT = 2.2
_ABSORBED = 1e-3  # of a column's spread: all that fixed effects leave of one that they explain
_FLIPS = 64  # random signs for the rows, which show chance however the columns are correlated


class Confounding(NamedTuple):
    """At most one of these is above 0."""

    spent: Values  # the part of the sample's information that the line takes, if there is one
    bound: Values  # on the bias, in standard errors, if the columns are too many for a line

    def needs_line(self) -> bool:
        return self is not NO_CONFOUNDING and is_needed(self.spent > 0)


NO_CONFOUNDING = Confounding(np.zeros(()), np.zeros(()))


def may_confound(columns: Columns) -> bool:
    """By the table's width alone, so that a narrow one traces none of this."""
    return columns.z.shape[1] > _FEW_COLUMNS


def find_confounding(
    columns: Columns,
    contrast: Values,
    label: Values,
    weight: Values,
    absorbed: Values,
    copies: Values | None,
) -> Confounding:
    """Whether the populations differ in many columns, or in many that also move the label.

    Args:
        contrast: rows by treatments, of the populations' rates less their fixed effects.
        label: the same shape or one column, less its fixed effects and its slope on the contrast.
        absorbed: the degrees of freedom that those effects have used.
        copies: in a sample, how many rows of its table each row stands for.
    """
    count = columns.nonlinear.sum()
    rows = effective_size(weight)
    # A sample leaves a sample's bias, beside the standard error of its whole table.
    longer = 1.0 if copies is None else dot(1.0 * (weight > 0), copies) / xp.sum(weight > 0)
    are_many = (count > _FEW_COLUMNS) & (longer * count**2 > rows)
    if not is_needed(are_many):
        return NO_CONFOUNDING

    part = normalised(weight).astype(columns.z.dtype)
    z = (columns.z - mean(columns.z, part)[None]) * columns.nonlinear[None]
    flips = np.random.default_rng(0).choice([-1.0, 1.0], (len(z), _FLIPS + 1))
    flips[:, 0] = 1
    of_contrast = _scores(z, part[:, None] * contrast, xp.asarray(flips))
    of_label = _scores(z, part[:, None] * label, xp.ones((len(z), 1)))
    squares, products = (xp.sum(of_contrast * other, axis=0) for other in (of_contrast, of_label))
    excess = squares[:, 0] - squares[:, 1:].mean(axis=1)
    differ = excess > _STANDS_OUT * squares[:, 1:].std(axis=1)
    align = xp.abs(products[:, 0]) > _STANDS_OUT * products[:, 1:].std(axis=1)
    confound = are_many & xp.any(differ | align)

    spent = count / xp.maximum(rows - absorbed, 1)
    # Shrinking leaves the label at most half of its slopes' own noise, along any direction.
    bound = xp.sqrt(xp.maximum(excess.max(), 0) * xp.minimum(spent, 1) * longer) / 2
    has_line = spent < _MOST_COLUMNS
    return Confounding(confound * has_line * spent, confound * ~has_line * bound)


def _scores(z: Values, values: Values, signs: Values) -> Values:
    """Columns by values by signs: the t statistic of each sum over the rows, within bounds."""
    values = ratio(values, xp.abs(values).max(axis=0)[None]).astype(z.dtype)
    signed = (values[:, :, None] * signs[:, None].astype(z.dtype)).reshape(len(z), -1)
    sums = dot(z.T, signed).reshape(z.shape[1], values.shape[1], -1)
    scores = ratio(sums, xp.sqrt(dot((z**2).T, values**2))[:, :, None])
    return xp.clip(scores, -_LARGEST_SCORE, _LARGEST_SCORE)


def line_slopes(within: Values, weight: Values, values: Values) -> Values:
    """Columns by values. `within` is what the fixed effects leave of the columns."""
    part = normalised(weight)
    within = within * (mean(within**2, part) > _ABSORBED**2)[None]
    return regression_slopes(within, part, values)
