"""The lift: what the treatment added in total, per unit, and relative to the rest."""

import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.estimate import Estimate, Results, by_treatment
from jaxuplift.answers.panel import TESTED, estimate_of, per_unit_in
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.terms import Score, Term
from jaxuplift.arrays.groups import group_lines, group_sums
from jaxuplift.arrays.linalg import normalised, ratio
from jaxuplift.arrays.values import Values
from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import Label, iso_moment
from jaxuplift.data.large import Data, sample_of
from jaxuplift.data.printing import aligned, html_table, number
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.tables import SeparateLabels, check_complete
from jaxuplift.panels.comparison import Comparison
from jaxuplift.panels.doubts import panel_doubts
from jaxuplift.panels.grid import Grid
from jaxuplift.uplift.doubts import doubts_of_the_table
from jaxuplift.uplift.sources import panel_comparison

# Periods at which the running total's band is computed, at a pass over the cells each. It is
# interpolated between them, and they lie closer at the start, where it bends most.
_BAND_PERIODS = 8


class Series(NamedTuple):
    """By period, summed over the tested regions."""

    period: list[Any]
    tested_regions: np.ndarray
    actual: np.ndarray
    predicted: np.ndarray
    added_treatment: np.ndarray
    running_total: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class Lift:
    """What the treatment added to the outcome of the tested cells. Print it for a report."""

    total: Estimate  # the actual outcome less the predicted one
    per_unit: Estimate  # that over the added treatment
    relative: Estimate  # and over the predicted outcome, as a fraction
    placebo: float | None = None  # the p-value of the same estimate before the test
    series: Series | None = dataclasses.field(default=None, compare=False)

    def table(self) -> dict[str, list[Any]]:
        """A row per period, or with no periods one per figure, as columns for a `DataFrame`."""
        if self.series is None:
            return self._figures().table()
        return {name: np.asarray(part).tolist() for name, part in self.series._asdict().items()}

    def _figures(self) -> Results:
        return Results({n: getattr(self, n) for n in ("total", "per_unit", "relative")}, "lift")

    def _report(self) -> tuple[dict[str, list[Any]], list[str]]:
        columns, total = self._figures().table(), self.total
        notes = [f"The intervals are at {100 * total.level:g}%, over the {total.target}."]
        if self.placebo is not None:
            p_value = number(self.placebo, 2)
            notes.append(f"The placebo test on the periods before gives p = {p_value}.")
        return {k: v for k, v in columns.items() if k not in ("target", "level")}, notes

    def __repr__(self) -> str:
        columns, notes = self._report()
        return "\n".join([aligned(columns), *notes])

    def _repr_html_(self) -> str:
        columns, notes = self._report()
        return html_table(columns, *notes) + (
            "" if self.series is None else html_table(self.table())
        )


def lift(key: Array, data: Data, *, level: float = 0.95) -> Any:
    """The added outcome in total, per unit of treatment and relative to the rest, as a `Lift`.

    On a panel, the tested cells' outcomes and rates are predicted from the untested cells, and the
    lift is what they exceed that by. Otherwise, and for a budget that is always on, it is what the
    whole treatment added to the outcome rows. Weights are scaled to average 1. With several
    treatments, the result is a dict.

    >>> found = ju.lift(key, data)
    >>> found.per_unit.lower > 0, found.placebo
    (True, None)
    """
    check_request("lift", key, data, None, level)
    check_complete(sample := sample_of(data))
    treatments = range(len(data.encoding.treatments))
    if sample.annex("outcomes").tested is None:
        scores = row_scores("lift", key, data)
        found = [_of_all_treatment(scores, j, level) for j in treatments]
    else:
        comparison = panel_comparison(key, data)
        for doubt in (*panel_doubts(comparison, sample), *doubts_of_the_table(sample)):
            warn(doubt)
        found = [_of_a_test(comparison, sample, j, level) for j in treatments]
    return by_treatment(data.encoding.treatments, found)


def _times(estimate: Estimate, factor: float) -> Estimate:
    value, error, *ends = (float(factor) * part if factor else part for part in estimate[:4])
    return estimate._replace(value=value, std_error=abs(error), lower=min(ends), upper=max(ends))


def _relative(total: Estimate, actual: float) -> Estimate:
    """The actual outcome is known, so this is a function of the total alone."""
    value, lower, upper = (
        float(ratio(t, actual - t)) for t in np.nan_to_num(total[:1] + total[2:4])
    )
    error = float(ratio(total.std_error * abs(actual), (actual - total.value) ** 2))
    found = total._replace(
        value=value, std_error=error, lower=min(lower, upper), upper=max(lower, upper)
    )
    return found.unbounded() if total.lower <= actual <= total.upper else found


def _of_a_test(comparison: Comparison, data: SeparateLabels, treatment: int, level: float) -> Lift:
    grid, kriging, is_alone = comparison.grid, comparison.kriging, comparison.added.shape[2] == 1
    size, y = grid.size * grid.tested, comparison.actual
    target = TESTED if np.all(grid.weight[inputs(data, "outcomes").weight > 0]) else "trimmed rows"
    per_unit = per_unit_in(comparison, None, treatment, level).estimate._replace(target=target)
    added = np.sum(size * comparison.added[:, :, treatment], axis=0)
    differences = kriging.differences(grid.means(comparison.outcome))
    if not is_identified(comparison.whole.strength[treatment]):
        warn(
            f"The test added no {data.encoding.treatments[treatment]!r} that can be told from "
            "noise, or from the other treatments. So its lift per unit is not identified."
        )
    if is_alone:
        gains = np.sum(size * differences, axis=0)
        total, half_widths = _running_total(comparison, gains, target, level)
        band = np.cumsum(gains) - half_widths, np.cumsum(gains) + half_widths
    else:
        total, gains = _times(per_unit, added.sum()), per_unit.value * added
        band = _band(total, gains)

    shown = grid.size * grid.tested.any(axis=1, keepdims=True)
    fit = np.where(grid.tested.any(axis=0), gains, np.sum(shown * differences, axis=0))
    actual, counts = np.sum(shown * y, axis=0), grid.tested.sum(axis=0)
    series = _series(data, grid, counts, actual, actual - fit, added, np.cumsum(gains), *band)
    placebo = comparison.placebo_or_none()
    return Lift(total, per_unit, _relative(total, np.sum(size * y)), placebo, series)


def _running_total(
    comparison: Comparison, gains: np.ndarray, target: str, level: float
) -> tuple[Estimate, np.ndarray]:
    """The total, and the half-width of the interval up to each period."""
    grid, uplift = comparison.grid, comparison.whole.value
    # What a running budget would have brought is a part of what has to be predicted.
    running = ~grid.tested * (comparison.added @ uplift)
    residual = comparison.residuals(uplift) + grid.at_rows(running)

    def up_to(last: int) -> Estimate:
        weights = grid.size * grid.tested * (np.arange(len(gains)) <= last)
        errors = comparison.errors(
            comparison.kriging.contrast(weights), residual, uplift, is_total=True
        )
        return estimate_of(gains[: last + 1].sum(), errors, target, level)

    in_test = grid.tested.any(axis=0)
    steps = np.linspace(1, in_test.sum() ** 0.5, _BAND_PERIODS) ** 2
    steps = np.unique(steps.round().astype(int))
    totals = [up_to(last) for last in np.flatnonzero(in_test)[steps - 1]]
    widths = [total.upper - total.value for total in totals]
    return totals[-1], np.interp(np.cumsum(in_test), [0, *steps], [0, *widths])


def _band(total: Estimate, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the periods share one effect, each has its share of the total's interval."""
    share = ratio(np.cumsum(gains), gains.sum())
    ends = np.where(share != 0, [[total.lower], [total.upper]], 0) * share
    return ends.min(axis=0), ends.max(axis=0)


def _series(data: SeparateLabels, grid: Grid, *columns: np.ndarray) -> Series:
    labels = _as_dates(data.encoding.strata[0].levels)
    return Series([labels[s] for s in grid.periods], *columns)


def _as_dates(labels: tuple[Label, ...]) -> list[Any]:
    moments = [moment for label in labels if (moment := iso_moment(str(label)))]
    if len(moments) < len(labels):
        return [*labels]
    are_days = all(moment.time() == datetime.time() for moment in moments)
    return [moment.date() if are_days else moment for moment in moments]


class _Added(NamedTuple):
    """Values by row, or their weighted sums."""

    rows: Any  # 1 in the target
    rate: Any
    gain: Any  # the rate times the fitted uplift
    correction: Any  # the score's, at E[π | x]
    exposed: Any
    actual: Any  # the outcome, where the population is exposed


def _of_all_treatment(scores: Scores, treatment: int, level: float) -> Lift:
    """Σ π·u: the fitted uplift at each row's own rate, plus its score's correction at E[π | x]."""
    target = TESTED if (found := scores.domain([treatment])[0]) == "all rows" else found
    of_strata = _rates_of_strata(scores)
    by_cell, (rows, mass) = scores.total(lambda scores: _added_sums(scores, treatment, of_strata))
    sums = _Added(*by_cell.sum(axis=0) * rows / mass)  # the weights average 1
    slope = ratio(sums.gain + sums.correction, sums.rate)

    def terms(scores: Scores) -> Iterator[Term]:
        """The rates are those of these very rows, so their scatter is no error."""
        fitted, kept = scores.fitted, scores.domain([treatment])[1]
        rates = _rates(scores) + of_strata[scores.population]
        score = _correction(scores, treatment, rates).plus(sums.gain / sums.rows)
        unit, strength = np.eye(len(fitted.rows.strength))[treatment], fitted.rows.strength
        for factor in (
            fitted.pilot.uplift[:, treatment],
            fitted.pilot.uplift[:, treatment] - slope,
        ):
            own = score._replace(on_rates=score.on_rates + np.outer(factor, unit))
            yield Term(own, kept, target, float(strength[treatment]))

    total, per_unit = (found.estimate for found in scores.measured(terms, level))
    total, per_unit = _times(total, sums.rows), _times(per_unit, ratio(sums.rows, sums.rate))
    lifted = Lift(total, per_unit, _relative(total, sums.actual))
    if (panel := scores.fitted.rows.panel) is None:
        return lifted
    cells = _Added(*(by_cell * rows / mass).T.reshape(-1, *panel.grid.size.shape))
    actual, doses, gains = (
        np.sum(part * (cells.exposed > 0), axis=0)
        for part in (cells.actual, cells.rate, cells.gain)
    )
    gains = gains + (total.value - gains.sum()) * normalised(doses)
    counts = np.sum(cells.exposed > 0, axis=0)
    columns = counts, actual, actual - gains, doses, np.cumsum(gains), *_band(total, gains)
    return dataclasses.replace(lifted, series=_series(scores.data, panel.grid, *columns))


def _added_sums(
    scores: Scores, treatment: int, of_strata: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Those of `_Added` in each cell, and the table's number of rows and its weight."""
    rows, weight = scores.fitted.rows, scores.domain([treatment])[1]
    rates = _rates(scores) + of_strata[scores.population]
    exposed = rows.rates.first_stage.rate[scores.population, treatment] != 0
    values = _Added(
        np.ones(len(rates)),
        rates[:, treatment],
        rates[:, treatment] * scores.fitted.pilot.uplift[:, treatment],
        np.asarray(_correction(scores, treatment, rates).value),
        exposed,
        exposed * np.asarray(scores.data.outcome_table().label, float),
    )
    sums = scores.cell_sums((weight * scores.mass)[:, None] * np.column_stack(values))
    totals = np.array([np.count_nonzero(scores.mass), scores.mass.sum()])
    return sums.reshape(-1, len(values)), totals


def _correction(scores: Scores, treatment: int, rates: np.ndarray) -> Score:
    """Γ - f, times E[π | x], which says how much the uplift at x counts in the total."""
    rows = scores.fitted.rows
    expected = rates - rows.first_stage.unshrunk

    def set_aside() -> Values:
        if rows.panel is not None:
            return rows.panel.treatment - rows.first_stage.unshrunk
        features = len(scores.data.encoding.names)
        if (~rows.columns.nonlinear & rows.columns.z.any(axis=0))[:features].any():
            return 0 * expected
        # The uplift does not vary with a control, and a region's size as a weight would add noise.
        return rows.fixed.fitted(expected) - rows.fixed.strata.fitted(expected)

    expected = expected - scores.parameters.by_place("effects on E[π | x]", set_aside)
    uplift = scores.fitted.pilot.uplift[:, treatment]
    return scores.gamma(treatment).plus(-uplift).times(expected[:, treatment])


def _rates(scores: Scores) -> np.ndarray:
    """The unshrunk rates at the outcome rows, less any strata's effects."""
    rows, stage = scores.fitted.rows, scores.fitted.rows.first_stage
    step = group_lines(rows.rates.errors.step, (stage.design, stage.group))
    return np.asarray(rows.row_rates.own + step, float)


def _rates_of_strata(scores: Scores) -> np.ndarray:
    """What those effects add in each population, whose mean rate is known."""
    known = np.asarray(scores.fitted.rows.rates.first_stage.rate, float)
    if not scores.fitted.rows.fixed.strata.codes:
        return 0 * known

    def sums(scores: Scores) -> np.ndarray:
        weight = (scores.mass * (scores.fitted.rows.weight > 0))[:, None]
        return group_sums(
            np.hstack([weight, weight * _rates(scores)]), scores.population, len(known)
        )

    total, rates = np.hsplit(scores.total(sums), [1])
    return known - ratio(rates, total)
