"""The lift of a test on a panel, from its cells alone."""

import numpy as np

from jaxuplift.answers.lift_report import Lift, relative_of, series_of
from jaxuplift.answers.panel import TESTED, estimate_of, per_unit_in
from jaxuplift.data.estimate import Estimate
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.panels.comparison import Comparison

# Periods at which the running total's band is computed, at a pass over the cells each. It is
# interpolated between them, and they lie closer at the start, where it bends most.
_BAND_PERIODS = 8
_DRIFTED = "The intervals are wider by the drift that the placebo saw, in case it went on."
_CHOSEN = (
    "The tested regions differ in level from the controls. The intervals allow for their being "
    "chosen by size, or by recent sales."
)


class _Gains:
    """What one treatment added to each cell's sum.

    That is its effect per unit times its amount, plus its share of what all the effects leave of
    the cell's difference. So in a cell that it has to itself, it is the measured difference.
    """

    def __init__(self, comparison: Comparison, treatment: int):
        self.comparison, self.treatment = comparison, treatment
        grid, uplift = comparison.grid, comparison.whole.value
        self.people = grid.unit * grid.size
        if comparison.is_always_on:
            amounts = grid.means(comparison.rates.value[:, treatment])
            self.own, self.share = amounts != 0, np.zeros(grid.size.shape)
        else:
            amounts, self.own = comparison.added[:, :, treatment], comparison.own[:, :, treatment]
            self.share = grid.unit * comparison.targets(comparison.kriging.effects)[treatment]
        self.amounts = self.people * self.own * amounts
        differences = comparison.kriging.differences(comparison.cell_outcomes())
        self.left = differences - grid.tested * (comparison.added @ uplift)
        self.by_period = np.sum(uplift[treatment] * self.amounts + self.share * self.left, axis=0)

    def is_measured(self) -> bool:
        """Whether it shares no cell, so that its total needs no effect per unit."""
        owners = self.comparison.own.sum(axis=2)
        return bool(self.own.any() and np.all(owners[self.own] == 1))

    def running_totals(self, ends: np.ndarray, target: str, level: float) -> list[Estimate]:
        """The total up to each of these periods."""
        comparison, j, uplift = self.comparison, self.treatment, self.comparison.whole.value
        grid, residual = comparison.grid, comparison.residuals(uplift)
        if not comparison.is_always_on:
            # What a running budget would have brought is a part of what has to be predicted.
            residual = residual + grid.at_rows(~grid.tested * comparison.added[:, :, j] * uplift[j])
        totals = []
        for end in ends:
            so_far = np.arange(len(self.by_period)) <= end
            on_uplift = -np.tensordot(self.share * so_far, comparison.added, 2)
            on_uplift[j] += np.sum(self.amounts * so_far)
            contrast = comparison.kriging.contrast(self.share * so_far)
            contrast += np.tensordot(on_uplift, comparison.whole.contrasts, 1)
            errors = comparison.errors(contrast, residual, uplift, is_total=self.is_measured())
            totals.append(estimate_of(self.by_period @ so_far, errors, target, level))
        return totals


def panel_lift(comparison: Comparison, data: SeparateLabels, treatment: int, level: float) -> Lift:
    grid, gains = comparison.grid, _Gains(comparison, treatment)
    has_weight = np.asarray(data.outcome_table().weight) > 0
    target = TESTED if np.all(grid.weight[: len(has_weight)][has_weight]) else "trimmed rows"
    per_unit = per_unit_in(comparison, None, treatment, level).estimate._replace(target=target)

    in_test = gains.own.any(axis=0) if gains.own.any() else np.ones(len(grid.periods), bool)
    steps = np.linspace(1, in_test.sum() ** 0.5, _BAND_PERIODS) ** 2
    steps = np.unique(steps.round().astype(int))
    totals = gains.running_totals(np.flatnonzero(in_test)[steps - 1], target, level)
    if not is_identified(comparison.whole.strength[treatment]):
        warn(
            f"The test added no {data.encoding.treatments[treatment]!r} that can be told from "
            "noise, or from the other treatments. So its lift per unit is not identified."
        )
        totals = totals if gains.is_measured() else [total.unbounded() for total in totals]
    running = np.cumsum(gains.by_period)
    lower, upper = (
        running + np.interp(np.cumsum(in_test), [0, *steps], [0, *reaches])
        for reaches in zip(*((t.lower - t.value, t.upper - t.value) for t in totals), strict=True)
    )

    shown = gains.people * gains.own.any(axis=1, keepdims=True)
    actual = np.sum(shown * comparison.actual, axis=0)
    predicted = actual - np.where(in_test, gains.by_period, np.sum(shown * gains.left, axis=0))
    columns = gains.own.sum(axis=0), actual, predicted, gains.amounts.sum(axis=0)
    return Lift(
        total=totals[-1],
        per_unit=per_unit,
        relative=relative_of(totals[-1], np.sum(gains.people * gains.own * comparison.actual)),
        placebo=comparison.placebo_or_none(),
        series=series_of(data, grid, *columns, running, lower, upper),
        notes=tuple(_DRIFTED if bias.is_drift else _CHOSEN for bias in comparison.biases),
    )
