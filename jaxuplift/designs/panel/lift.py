"""The lift on a panel. That of a test comes from its cells alone, with no model of the uplift."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.effects.groups import Groups, present_groups
from jaxuplift.answers.effects.lift import (
    TESTED,
    Lift,
    LiftQuestion,
    Lifts,
    Series,
    relative_of,
    times,
)
from jaxuplift.answers.effects.readout import Subject
from jaxuplift.answers.effects.whole_lift import whole_lift
from jaxuplift.answers.scores.contrasts import jointly
from jaxuplift.answers.scores.means import Scores, row_scores
from jaxuplift.answers.scores.terms import Measured
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate, Results
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.designs.panel.absent import rows_by_cell
from jaxuplift.designs.panel.adjusting import adjusted_for_features
from jaxuplift.designs.panel.comparison import Comparison
from jaxuplift.designs.panel.counting import comparison_of_sums, counts_rows
from jaxuplift.designs.panel.doses import regions_bend
from jaxuplift.designs.panel.doubts import panel_doubts
from jaxuplift.designs.panel.gains import Gains, Total
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.designs.panel.parts import groups_of_cells, periods_of, up_to
from jaxuplift.designs.panel.residuals import comparison_of
from jaxuplift.designs.panel.scores import PanelError, PanelScores, per_unit_in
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


def panel_lifts(key: Array, data: Data, question: LiftQuestion) -> list[Lift | Results]:
    """Each treatment's, or its groups'."""
    if question.until is not None:
        data = up_to(data, question.until)
    sample = data.sample
    treatments = range(len(data.encoding.treatments))
    is_always_on = sample.table_of("outcomes").tested is None
    if is_always_on and question.by is None and not counts_rows(sample):
        scores = row_scores("lift", key, data)
        return [_lift_of_budget(scores, j, question.level) for j in treatments]

    comparison = comparison_of_totals(key, data)
    tests = [_Test(Gains(comparison, j), sample, question.level) for j in treatments]
    if question.by is None:
        return [test.whole() for test in tests]
    groups = groups_of_cells(sample, comparison.grid, question.by)
    return [test.by_group(groups) for test in tests]


def comparison_of_totals(key: Array, data: Data) -> Comparison:
    """That of the cells alone, with no model of the uplift. It warns of any doubts."""
    sample = data.sample
    of_sums = counts_rows(sample)
    comparison = _comparison(key, data, of_sums)
    for doubt in *panel_doubts(comparison, sample), *doubts_of_the_table(sample, of_sums=of_sums):
        warn(doubt)
    return comparison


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
    is_exposed = np.asarray(cells.exposed) > 0
    actual, doses, gains = (
        np.sum(sums * is_exposed, axis=0) for sums in (cells.actual, cells.rate, cells.gain)
    )
    gains = gains + (lift.total.value - gains.sum()) * normalised(doses)
    columns = is_exposed.sum(axis=0), actual, actual - gains, doses, np.cumsum(gains)
    grid = comparison_of(scores.fitted.residualized).grid
    data = scores.data
    phases = np.where(is_exposed.any(axis=0), "flight", "")
    return dataclasses.replace(
        lift,
        series=_series(data, grid, phases, *columns, *_band_of(lift.total, gains)),
        notes=tuple(_assumptions(data)),
        subject=_subject(data, grid, treatment, is_exposed, lift.subject.added),
    )


class _Part(NamedTuple):
    lift: Lift
    total: Measured
    per_unit: Measured


class _Test:
    """One treatment's, which can be read in any set of cells."""

    def __init__(self, gains: Gains, data: SeparateLabels, level: float):
        self.gains = gains
        self.data = data
        self.level = level
        comparison = gains.comparison
        self.grid = comparison.grid
        rows = data.outcome_table()
        assert rows.strata is not None
        is_in_time = panel_of(data).is_in_time(len(data.encoding.strata[0].levels))
        is_wanted = (np.asarray(rows.weight) > 0) & is_in_time[np.asarray(rows.strata)[:, 0]]
        is_whole = np.all(self.grid.weight[: len(is_wanted)][is_wanted])
        self.target = TESTED if is_whole else "trimmed rows"
        findings = (_DRIFTED if bias.is_drift else _CHOSEN for bias in comparison.biases)
        self.notes = *findings, *_assumptions(data)
        if not is_identified(comparison.whole.strength[gains.treatment]):
            warn(
                f"The test added no {data.encoding.treatments[gains.treatment]!r} that can be told "
                "from noise, or from the other treatments. So its lift per unit is not identified."
            )

    def whole(self) -> Lift:
        lift = self._part(None).lift
        gains = self.gains
        bends = self.data.encoding.kind == "doses" and regions_bend(
            gains.comparison, gains.treatment
        )
        per_unit = lift.per_unit.on_a_curve(bends)
        return dataclasses.replace(lift, per_unit=per_unit, series=self._series(lift.total))

    def by_group(self, groups: Groups) -> Lifts:
        own = self.gains.own
        lacking = np.any(own & (groups.codes < 0) & (self.grid.size > 0), axis=1)
        if lacking.any():
            regions = (self.data.encoding.populations[r] for r in np.flatnonzero(lacking))
            raise ValueError(f"by= has no label for the tested region(s) {checks.show(regions)}.")
        present = present_groups(groups.codes[own & (groups.codes >= 0)])
        parts = [self._part(groups.codes == i) for i in present]
        totals = jointly(PanelScores, [part.total for part in parts], np.inf)
        returns = jointly(PanelScores, [part.per_unit for part in parts], np.inf)
        # Groups of whole regions are independent but for the controls.
        are_apart = bool(np.all(~own | (groups.codes == groups.codes.max(axis=1, keepdims=True))))
        return Lifts(
            ((groups.labels[i], part.lift) for i, part in zip(present, parts, strict=True)),
            groups.name,
            returns.p_value(are_apart),
            np.stack([totals.correlation(), returns.correlation(), totals.correlation()]),
        )

    def _part(self, group: np.ndarray | None) -> _Part:
        """In a group's cells, or in all."""
        gains = self.gains
        comparison = gains.comparison
        cells = np.ones(gains.own.shape, bool) if group is None else group
        per_unit, error = per_unit_in(comparison, group, gains.treatment, self.level)
        per_unit = per_unit._replace(target=self.target)
        added = float(np.sum(gains.amounts * cells))
        total = gains.total(cells)
        estimate = gains.estimate(total, self.target, self.level)
        if comparison.is_always_on and group is not None:
            estimate = times(per_unit, added)
        lift = Lift(
            total=estimate,
            per_unit=per_unit,
            relative=relative_of(estimate, gains.actual(cells)),
            placebo=comparison.placebo_or_none(),
            notes=self.notes,
            subject=_subject(self.data, self.grid, gains.treatment, gains.own & cells, added),
        )
        if comparison.is_always_on:
            return _Part(lift, Measured(estimate, error), Measured(per_unit, error))
        of_total = Measured(estimate, PanelError(np.zeros(0), total.errors))
        return _Part(self._with_phases(lift, cells, total), of_total, Measured(per_unit, error))

    def _with_phases(self, lift: Lift, cells: np.ndarray, total: Total) -> Lift:
        gains = self.gains
        encoding = self.data.encoding
        in_flight = gains.flight(cells)
        flight = lift.total
        cooldown = Estimate(0.0, 0.0, 0.0, 0.0, self.target, self.level)
        last_of_flight = None
        if np.any(gains.own & cells & ~in_flight):
            flight, cooldown = map(self._estimate, (in_flight, cells & ~in_flight))
            last = self.grid.periods[np.any(gains.own & in_flight, axis=0)][-1]
            last_of_flight = periods_of(encoding)[last]
        weights = gains.control_weights(total)
        controls = np.flatnonzero(gains.comparison.kriging.is_control)
        controls = controls[np.argsort(-weights[controls], kind="stable")]
        return dataclasses.replace(
            lift,
            flight=flight,
            cooldown=cooldown,
            flight_relative=relative_of(flight, gains.actual(in_flight)),
            controls={encoding.populations[r]: float(weights[r]) for r in controls},
            subject=dataclasses.replace(
                lift.subject, last_of_flight=last_of_flight, control_regions=len(controls)
            ),
        )

    def _estimate(self, cells: np.ndarray) -> Estimate:
        return self.gains.estimate(self.gains.total(cells), self.target, self.level)

    def _series(self, total: Estimate) -> Series:
        gains = self.gains
        periods = np.arange(len(self.grid.periods))
        in_test = gains.own.any(axis=0) if gains.own.any() else periods >= 0
        steps = np.linspace(1, in_test.sum() ** 0.5, _BAND_PERIODS) ** 2
        steps = np.unique(steps.round().astype(int))
        totals = [
            *(self._estimate(periods <= end) for end in periods[in_test][steps[:-1] - 1]),
            total,
        ]
        by_period = gains.by_cell.sum(axis=0)
        running = np.cumsum(by_period)
        lower, upper = (
            running + np.interp(np.cumsum(in_test), [0, *steps], [0, *reaches])
            for reaches in zip(
                *((t.lower - t.value, t.upper - t.value) for t in totals), strict=True
            )
        )
        shown = gains.people * gains.own.any(axis=1, keepdims=True)
        actual = np.sum(shown * gains.comparison.actual, axis=0)
        predicted = actual - np.where(in_test, by_period, np.sum(shown * gains.left, axis=0))
        in_flight = gains.own if gains.comparison.is_always_on else gains.flight(gains.own)
        phases = np.select(
            [in_flight.any(axis=0), gains.own.any(axis=0)], ["flight", "cool-down"], ""
        )
        columns = gains.own.sum(axis=0), actual, predicted, gains.amounts.sum(axis=0)
        return _series(self.data, self.grid, phases, *columns, running, lower, upper)


def _subject(
    data: SeparateLabels, grid: Grid, treatment: int, cells: np.ndarray, added: float
) -> Subject:
    encoding = data.encoding
    labels = periods_of(encoding)
    periods = grid.periods[cells.any(axis=0)] if cells.any() else grid.periods
    return Subject(
        outcome=panel_of(data).outcome,
        treatment=encoding.treatments[treatment],
        added=added,
        period=encoding.strata[0].name,
        first=labels[periods[0]],
        last=labels[periods[-1]],
        tested_regions=int(cells.any(axis=1).sum()),
    )


def _band_of(total: Estimate, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the periods share one effect, each has its share of the total's interval."""
    share = ratio(np.cumsum(gains), gains.sum())
    ends = np.where(share != 0, [[total.lower], [total.upper]], 0) * share
    return ends.min(axis=0), ends.max(axis=0)


def _series(data: SeparateLabels, grid: Grid, phases: np.ndarray, *columns: Values) -> Series:
    labels = periods_of(data.encoding)
    regions, actual, predicted, added, running, lower, upper = map(np.asarray, columns)
    return Series(
        [labels[s] for s in grid.periods],
        *(regions, actual, predicted, added, running, lower, upper),
        difference=actual - predicted,
        phase=phases.tolist(),
    )
