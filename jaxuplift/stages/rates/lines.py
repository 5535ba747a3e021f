"""The rates, where the populations differ in many columns.

Those columns then tell a part of the population, so a curve of t on them would hold a part of the
gap, and would shrink their own effects. So the common curve is fitted within the populations, and
only to what is clear. An unshrunk line takes the many small effects. It is no part of the design φ,
into which it would carry each row's own noise.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.tables import Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import Confounding, find_confounding, line_slopes, may_confound
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.linalg import dot, mean, or_one, ratio
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.layout import Inflation, Layout


class LineFit(NamedTuple):
    confounding: Confounding
    z: Values
    within: Values  # what the populations and the strata leave of z
    contrast: Values  # (rows, treatments): the populations' mean labels, net of the strata
    strata: Factors

    def for_the_curve(self, label: Values) -> Values:
        """The label without the populations' means and the small slopes, if columns confound."""
        weight = self.strata.weight
        has_line = self.confounding.spent > 0
        label = label - has_line * self.contrast
        slopes = line_slopes(self.within, weight, label)
        noise = mean((label - mean(label, weight)[None]) ** 2, weight)
        squares = dot(weight, self.within**2)[:, None] * slopes**2
        is_small = squares < 2 * np.log(len(slopes)) * noise[None]  # the universal threshold
        return label - dot(self._centred(), has_line * is_small * slopes)

    def line(self, residual: Values) -> Values:
        """The intercept and then the slopes through what the common curve leaves."""
        weight = self.strata.weight
        slopes = (self.confounding.spent > 0) * line_slopes(self.within, weight, residual)
        return xp.vstack([-dot(mean(self.z, weight), slopes)[None], slopes])

    def inflation(self) -> Inflation:
        """The line takes its part of the residuals, and its own error is as large again.

        That is more where the populations differ beyond chance: the variance inflation factor.
        """
        weight = self.strata.weight
        left = 1 - self.confounding.spent
        across = self.strata.residuals(self._centred())
        unexplained = self.contrast - dot(across, line_slopes(across, weight, self.contrast))
        kept = ratio(mean(unexplained**2, weight), mean(self.contrast**2, weight)).min()
        beyond_chance = xp.maximum((left < 1) * left / or_one(kept), 1)
        return Inflation(left[None] ** -2, beyond_chance[None])

    def _centred(self) -> Values:
        return self.z - mean(self.z, self.strata.weight)[None]


def line_fit(columns: Columns, label: Values, rows: Table, layout: Layout) -> LineFit | None:
    """For a label that is net of the strata. None if no line is needed."""
    if not may_confound(columns):
        return None
    groups = layout.with_role("crossed", "additive").beside(layout.population, layout.populations)
    centred = label - mean(label, rows.weight)[None]
    contrast = groups.means(centred, 0)
    confounding = find_confounding(
        columns, contrast, centred - contrast, rows.weight, groups.rank(), rows.copies
    )
    if not confounding.needs_line():
        return None
    z = xp.asarray(columns.z, float)
    return LineFit(
        confounding, z, groups.residuals(z), layout.strata.residuals(contrast), layout.strata
    )
