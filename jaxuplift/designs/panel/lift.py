"""The lift on a panel. That of a test comes from its cells alone, with no model of the uplift."""

import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.effects.lift import TESTED, Lift, Series, relative_of
from jaxuplift.answers.effects.whole_lift import whole_lift
from jaxuplift.answers.scores.means import Scores, row_scores
from jaxuplift.data.estimate import Estimate
from jaxuplift.data.labels import Label, iso_moment
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.designs.panel.absent import rows_by_cell
from jaxuplift.designs.panel.adjusting import adjusted_for_features
from jaxuplift.designs.panel.comparison import Comparison
from jaxuplift.designs.panel.counting import comparison_of_sums, sizes_change
from jaxuplift.designs.panel.doubts import panel_doubts
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.designs.panel.residuals import comparison_of
from jaxuplift.designs.panel.scores import estimate_of, per_unit_in
from jaxuplift.numerics.linalg import normalised, ratio
from jaxuplift.numerics.values import Values, local
from jaxuplift.stages.doubts import doubts_of_the_table
from jaxuplift.stages.rows import LEVER_SEED

# Periods at which the running total's band is computed, at a pass over the cells each. It is
# interpolated between them, and they lie closer at the start, where it bends most.
_BAND_PERIODS = 8
_DRIFTED = "The intervals are wider by the drift that the placebo saw, in case it went on."
_CHOSEN = (
    "The tested regions differ in level from the controls. The intervals allow for their being "
    "chosen by size, or by recent sales."
)


def panel_lifts(key: Array, data: Data, level: float) -> list[Lift]:
    """Each treatment's."""
    sample = data.sample
    treatments = range(len(data.encoding.treatments))
    of_sums = panel_of(sample).rows != "fixed" and sizes_change(sample)
    if of_sums or sample.table_of("outcomes").tested is not None:
        comparison = _comparison(key, data, of_sums)
        doubts = [*panel_doubts(comparison, sample), *doubts_of_the_table(sample, of_sums=of_sums)]
        for doubt in doubts:
            warn(doubt)
        lifts = [_lift_of_test(comparison, sample, j, level) for j in treatments]
    else:
        scores = row_scores("lift", key, data)
        lifts = [_lift_of_budget(scores, j, level) for j in treatments]
    notes = tuple(_assumptions(sample))
    return [dataclasses.replace(lift, notes=lift.notes + notes) for lift in lifts]


def _comparison(key: Array, data: Data, of_sums: bool) -> Comparison:
    data.check_readable(key)
    if data.fitted is None:
        rates = data.sample.side.rates(LEVER_SEED, data).rates
    else:
        residualized = local(data.fitted.residualized)
        rates = residualized.rates
    if of_sums:
        return comparison_of_sums(data, rates)
    if data.fitted is None:
        return adjusted_for_features(seed_of(key), data, rates).comparison
    return comparison_of(residualized)


def _assumptions(data: SeparateLabels) -> Iterator[str]:
    if panel_of(data).rows == "fixed":
        yield 'The rows are a sample or a roster (rows="fixed"), so new customers are not counted.'
    elif rows_by_cell(data).max() > 1:
        yield (
            "The total counts any change in the number of rows, such as new customers. If they "
            'are a sample or a roster, pass rows="fixed".'
        )
    if data.table_of("outcomes").tested is None:
        yield (
            "The budget was always on, so there was no test. This assumes that its ups and downs "
            "did not follow each region's demand, that its return is the same at every amount, "
            "and that nothing carries over."
        )


def _lift_of_budget(scores: Scores, treatment: int, level: float) -> Lift:
    """That of a budget which was always on, from the fitted uplift."""
    lift, cells = whole_lift(scores, treatment, level)
    is_exposed = cells.exposed > 0
    actual, doses, gains = (
        np.sum(sums * is_exposed, axis=0) for sums in (cells.actual, cells.rate, cells.gain)
    )
    gains = gains + (lift.total.value - gains.sum()) * normalised(doses)
    columns = is_exposed.sum(axis=0), actual, actual - gains, doses, np.cumsum(gains)
    grid = comparison_of(scores.fitted.residualized).grid
    series = _series(scores.data, grid, *columns, *_band_of(lift.total, gains))
    return dataclasses.replace(lift, series=series)


class _Gains:
    """What one treatment added to each cell's sum.

    That is its effect per unit times its amount, plus its share of what all the effects leave of
    the cell's difference. So in a cell that it has to itself, it is the measured difference.
    """

    def __init__(self, comparison: Comparison, treatment: int):
        self.comparison = comparison
        self.treatment = treatment
        grid = comparison.grid
        uplift = comparison.whole.value
        self.people = grid.unit * grid.size
        if comparison.is_always_on:
            amounts = grid.means(comparison.rates.value[:, treatment])
            self.own = amounts != 0
            self.share = np.zeros(grid.size.shape)
        else:
            amounts = comparison.added[:, :, treatment]
            self.own = comparison.own[:, :, treatment]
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
        comparison = self.comparison
        j = self.treatment
        uplift = self.comparison.whole.value
        grid = comparison.grid
        residual = comparison.residuals(uplift)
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


def _lift_of_test(
    comparison: Comparison, data: SeparateLabels, treatment: int, level: float
) -> Lift:
    grid = comparison.grid
    gains = _Gains(comparison, treatment)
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
        series=_series(data, grid, *columns, running, lower, upper),
        notes=tuple(_DRIFTED if bias.is_drift else _CHOSEN for bias in comparison.biases),
    )


def _band_of(total: Estimate, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the periods share one effect, each has its share of the total's interval."""
    share = ratio(np.cumsum(gains), gains.sum())
    ends = np.where(share != 0, [[total.lower], [total.upper]], 0) * share
    return ends.min(axis=0), ends.max(axis=0)


def _series(data: SeparateLabels, grid: Grid, *columns: Values) -> Series:
    labels = _as_dates(data.encoding.strata[0].levels)
    return Series([labels[s] for s in grid.periods], *map(np.asarray, columns))


def _as_dates(labels: tuple[Label, ...]) -> list[Any]:
    moments = [moment for label in labels if (moment := iso_moment(str(label)))]
    if len(moments) < len(labels):
        return [*labels]
    are_days = all(moment.time() == datetime.time() for moment in moments)
    return [moment.date() if are_days else moment for moment in moments]
