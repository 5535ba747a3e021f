"""Row scores whose means estimate E[a(x)·u(x)] for any weight a, from separate labels alone.

With the uplift f, half the gap δ̂ and the residuals all fitted on other rows,

    outcome rows:    Γ  = f + s̃·(ỹ - s̃·δ̂·f) / (v·δ̂)
    treatment rows:  Γ' = -ρ·f·s̃·(t̃ - s̃·δ̂) / (v·δ̂)

and mean(a·Γ) + mean(a·Γ') has a bias that is only the product of two errors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxuplift.answers.estimate import Estimate, ratio_estimate
from jaxuplift.core.data import SeparateLabels, Table
from jaxuplift.core.status import is_transformed
from jaxuplift.core.uncertainty import covariance
from jaxuplift.nuisances.regression import out_of_fold
from jaxuplift.nuisances.residuals import CrossFit, cross_fit, regression
from jaxuplift.nuisances.strength import IDENTIFIED, gap_scores

CLEAR = 8.0  # standard errors from zero at which a gap can be divided by
FEW = 0.02  # the share of rows with a small gap that the model may stand in for

Pair = Sequence[np.ndarray]  # one array for the outcome rows and one for the treatment rows


def host_cross_fit(key: Array, data: SeparateLabels) -> CrossFit:
    if is_transformed((key, data)):
        raise ValueError("This answer is worked out on the host, so call it outside jit and vmap.")
    return cross_fit(key, data)


def small_gap(outcomes: Table) -> float:
    """The size below which a gap is too small to divide by: a sixth of the typical one."""
    return float(np.sqrt(np.average(np.square(outcomes.gap), weights=outcomes.mass)) / 6)  # type: ignore[arg-type]


class Scores(NamedTuple):
    """The parts of Γ and Γ' on the host, for tables that may end in rows of no weight."""

    tables: tuple[Table, Table]
    clusters: int
    uplift: Pair  # f
    surprise: Pair  # s̃·(label - its prediction) / v, times ρ in the treatment table

    def fill(self, values: Sequence[Array | np.ndarray]) -> Pair:
        """Extend arrays for the real rows over the rows of no weight."""
        sizes = (len(table.x) for table in self.tables)
        pairs = zip(values, sizes, strict=True)
        return [np.pad(np.asarray(v, float), (0, n - len(v)), "edge") for v, n in pairs]

    def gaps(self) -> Pair:
        return [np.asarray(table.gap, float) for table in self.tables]

    def strength(self, within: Pair) -> np.ndarray:
        return np.asarray(gap_scores(self.tables[1], within[1], self.clusters))

    def domain(self, within: Pair) -> tuple[str, Pair]:
        """The target among these rows, and the rows that it keeps."""
        clear = [np.abs(gap) >= small_gap(self.tables[0]) for gap in self.gaps()]
        mass = self.tables[0].mass * within[0]
        if mass @ ~clear[0] <= FEW * mass.sum():
            return "all rows", within
        return "trimmed rows", [rows * kept for rows, kept in zip(within, clear, strict=True)]

    def gamma(self) -> Pair:
        floor = max(small_gap(self.tables[0]), 1e-6)
        half_y, half_t = (np.copysign(np.maximum(np.abs(g), floor), g) / 2 for g in self.gaps())
        (f_y, f_t), (surprise_y, surprise_t) = self.uplift, self.surprise
        return f_y + surprise_y / half_y, -f_t * surprise_t / half_t

    def ratio(self, top: Pair, bottom: Pair, target: str, level: float) -> Estimate:
        """The ratio of two sums of a mean over each table."""
        values = [np.stack(columns, axis=1) for columns in zip(top, bottom, strict=True)]
        y, t = (np.average(v, 0, table.mass) for v, table in zip(values, self.tables, strict=True))
        spread = np.asarray(covariance(self.tables, values, self.clusters), np.float64)  # type: ignore[arg-type]
        return ratio_estimate(y[0] + t[0], y[1] + t[1], spread, target, level, self.clusters)

    def average(self, values: Pair, within: Pair, target: str, level: float) -> Estimate:
        """The mean of scores such as a·Γ over the rows `within`."""
        top = [rows * value for rows, value in zip(within, values, strict=True)]
        estimate = self.ratio(top, (within[0], np.zeros_like(within[1])), target, level)
        if self.strength(within).max() < IDENTIFIED:
            return estimate._replace(lower=-np.inf, upper=np.inf)
        return estimate

    def gap_weighted(self, weight: Pair, target: str, level: float) -> Estimate:
        """E[h·δ·u] / E[h·δ], which divides by no single row's gap."""
        _, sign, variance = self.tables[0].residuals()
        explained = weight[0] * sign * self.tables[0].lever() / variance
        top = weight[0] * self.surprise[0] + explained * self.uplift[0], 0 * weight[1]
        return self.ratio(top, (explained, weight[1] * self.surprise[1]), target, level)


def row_scores(key: Array, data: SeparateLabels) -> Scores:
    rows = host_cross_fit(key, data)
    pilot = regression("uplift", rows.outcomes, rows.outcome_folds)
    on_treatments = pilot if data.clusters else pilot.averaged()
    f_y = np.asarray(out_of_fold(pilot, rows.outcomes.x, rows.outcome_folds), float)
    f_t = np.asarray(out_of_fold(on_treatments, rows.treatments.x, rows.treatment_folds), float)
    outcomes, treatments, *_, transport = jax.device_get(rows)

    def surprise(table: Table, effect: np.ndarray | float) -> np.ndarray:
        label, sign, variance = table.residuals()
        return np.asarray(sign * (label - table.lever() * effect) / variance, float)

    surprises = surprise(outcomes, f_y), np.asarray(transport) * surprise(treatments, 1.0)
    return Scores((outcomes, treatments), data.clusters, (f_y, f_t), surprises)
