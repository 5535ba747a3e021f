"""Row scores whose weighted means estimate E[a(x)·u(x)].

With the uplift f and the residual ỹ fitted on other rows, and the first stage R,

    Γ = f + V⁻¹(d·ỹ - R·f).

The bias of mean(a·Γ) is only a product of two errors.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.answers.scores.terms import Score, Term, moment
from jaxuplift.data.source import Source
from jaxuplift.data.status import is_identified
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.values import Values
from jaxuplift.stages.rows import CrossFit, ResidualRows
from jaxuplift.stages.uplift import LARGEST_GAIN, gain

# A score that is scaled too little leans on the fitted uplift, and hides its own noise. So with a
# real lever, this only keeps a mean of 0 or less from reversing it.
_LARGEST_SCALE = 100.0


class ScoreLayout(NamedTuple):
    """What a design says of each row."""

    is_counted: Values  # whether it is in any target
    leverage: Values  # on the levers and the fixed effects
    cell: Values  # its position in the grid of regions by periods. A cross-section has one cell


class ScoredRows(NamedTuple):
    """Those of the sample, or of any batch of the table."""

    rows: ResidualRows
    layout: ScoreLayout
    grid_shape: tuple[int, ...]
    scale: np.ndarray  # (treatments,): V is only an estimate, so this makes V⁻¹R average 1
    mass: np.ndarray
    supplied: Any = None  # an answer's own values by row: see `Scores.with_values`

    def gamma(self, treatment: int) -> Score:
        """Γ, for one treatment."""
        rows = self.rows
        correction = moment(rows.divided(), treatment, rows.label, rows.uplift)
        return correction.times(self.scale[treatment]).plus(rows.uplift[:, treatment])

    def cell_sums(self, values: np.ndarray) -> np.ndarray:
        """Of values by row, by region and period."""
        sums = group_sums(values, self.layout.cell, math.prod(self.grid_shape))
        return sums.reshape(*self.grid_shape, *values.shape[1:])


class _Scoring(NamedTuple):
    layout: ScoreLayout  # by place
    grid_shape: tuple[int, ...]
    scale: np.ndarray

    def apply(self, rows: ResidualRows) -> ScoredRows:
        return self.given(rows, rows.table.from_places(self.layout))

    def given(self, rows: ResidualRows, layout: ScoreLayout) -> ScoredRows:
        mass = np.asarray(rows.table.mass, float) * layout.is_counted
        return ScoredRows(rows, layout, self.grid_shape, self.scale, mass)


def scored_rows(
    fitted: CrossFit, layout: ScoreLayout, grid_shape: tuple[int, ...] = (1, 1)
) -> Source[ScoredRows]:
    """The outcome table, given the `layout` of its sample."""
    source = fitted.residualized.source
    rows = fitted.rows
    stage = rows.divided()

    def scale_of(j: int) -> Values:
        largest = _LARGEST_SCALE if is_identified(fitted.residualized.strength[j]) else LARGEST_GAIN
        own_response = stage.lever[:, j] * stage.unshrunk[:, j] - stage.own_bias[:, j, j]
        return gain(1.0, mean(own_response, rows.weight * rows.identified[:, j]), largest)

    scale = np.array([scale_of(j) for j in range(stage.lever.shape[1])])
    state = _Scoring(source.by_place(layout), grid_shape, scale)
    return source.map(state.apply, state.given(rows, layout))


class Domain(NamedTuple):
    """The rows over which an answer about some treatments is a mean."""

    treatments: list[int]
    target: str
    strength: float  # of the weakest of their levers

    def kept(self, scored: ScoredRows) -> np.ndarray:
        """1 or 0 at each row."""
        identified = scored.rows.identified[:, self.treatments].all(axis=1)
        return 1.0 * np.asarray(identified | (self.target == "all rows"))

    def term(self, scored: ScoredRows, score: Score) -> Term:
        return Term(score, self.kept(scored), self.target, self.strength)
