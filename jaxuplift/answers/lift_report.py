"""A lift, and what its three figures and its table have in common."""

import dataclasses
import datetime
import textwrap
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.estimate import Estimate, Results, notes_on_freedom
from jaxuplift.data.labels import Label, iso_moment
from jaxuplift.data.printing import LINE_WIDTH, aligned, html_table, number
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.linalg import ratio
from jaxuplift.panels.grid import Grid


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
    relative: Estimate  # and over the size of the predicted outcome, as a fraction
    placebo: float | None = None  # the p-value of the same estimate before the test
    series: Series | None = dataclasses.field(default=None, compare=False)
    notes: tuple[str, ...] = ()  # what the figures count, and what they assume

    def table(self) -> dict[str, list[Any]]:
        """A row per period, or with no periods one per figure, as columns for a `DataFrame`."""
        if self.series is None:
            return self._figures().table()
        return {name: np.asarray(part).tolist() for name, part in self.series._asdict().items()}

    def _figures(self) -> Results:
        return Results({n: getattr(self, n) for n in ("total", "per_unit", "relative")}, "lift")

    def _report(self) -> tuple[dict[str, list[Any]], list[str]]:
        columns, total = self._figures().table(), self.total
        notes = [
            f"The intervals are at {100 * total.level:g}%, over the {total.described_target()}."
        ]
        notes += notes_on_freedom([total])
        if self.placebo is not None:
            p_value = number(self.placebo, 2)
            notes.append(f"The placebo test on the periods before gives p = {p_value}.")
        return {k: v for k, v in columns.items() if k not in ("target", "level")}, [
            *notes,
            *self.notes,
        ]

    def __repr__(self) -> str:
        columns, notes = self._report()
        return "\n".join([aligned(columns), *(textwrap.fill(n, LINE_WIDTH) for n in notes)])

    def _repr_html_(self) -> str:
        columns, notes = self._report()
        return html_table(columns, *notes) + (
            "" if self.series is None else html_table(self.table())
        )


def times(estimate: Estimate, factor: float) -> Estimate:
    value, error, *ends = (float(factor) * part if factor else part for part in estimate[:4])
    return estimate._replace(value=value, std_error=abs(error), lower=min(ends), upper=max(ends))


def relative_of(total: Estimate, actual: float) -> Estimate:
    """The actual outcome is known, so this is a function of the total alone, and has its sign."""
    ends = np.nan_to_num([total.value, total.lower, total.upper])
    value, lower, upper = ratio(ends, np.abs(actual - ends)).tolist()
    error = float(ratio(total.std_error * abs(actual), (actual - total.value) ** 2))
    found = total._replace(
        value=value, std_error=error, lower=min(lower, upper), upper=max(lower, upper)
    )
    return found.unbounded() if total.lower <= actual <= total.upper else found


def band_of(total: Estimate, gains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the periods share one effect, each has its share of the total's interval."""
    share = ratio(np.cumsum(gains), gains.sum())
    ends = np.where(share != 0, [[total.lower], [total.upper]], 0) * share
    return ends.min(axis=0), ends.max(axis=0)


def series_of(data: SeparateLabels, grid: Grid, *columns: np.ndarray) -> Series:
    labels = _as_dates(data.encoding.strata[0].levels)
    return Series([labels[s] for s in grid.periods], *columns)


def _as_dates(labels: tuple[Label, ...]) -> list[Any]:
    moments = [moment for label in labels if (moment := iso_moment(str(label)))]
    if len(moments) < len(labels):
        return [*labels]
    are_days = all(moment.time() == datetime.time() for moment in moments)
    return [moment.date() if are_days else moment for moment in moments]
