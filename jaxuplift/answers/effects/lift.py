"""The lift: what the treatment added in total, per unit, and relative to the rest."""

import dataclasses
import textwrap
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.scores.means import check_request
from jaxuplift.data.estimate import Estimate, Results, by_treatment, notes_on_freedom
from jaxuplift.data.printing import LINE_WIDTH, aligned, html_table, number
from jaxuplift.data.tables import Data, check_complete
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values

TESTED = "tested cells"  # the target


def lift(key: Array, data: Data, *, level: float = 0.95) -> Any:
    """The added outcome in total, per unit of treatment and relative to the rest, as a `Lift`.

    On a panel, the tested cells' sums and rates are predicted from the untested cells, and the lift
    is what they exceed that by. So it counts any customers that the test brought, unless the data
    have `rows="fixed"`. With no periods, and for a budget that is always on, it is what the whole
    treatment added. A weighted total is over the people that the rows stand for.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        level: the coverage of the intervals.

    Returns:
        A `Lift`. With several treatments, a dict of those.

    >>> lift = ju.lift(key, data)
    >>> lift.per_unit.lower > 0, lift.placebo
    (True, None)
    """
    check_request("lift", key, data, None, level)
    check_complete(data.sample)
    return by_treatment(data.encoding.treatments, data.sample.design.lifts(key, data, level))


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
        columns = self._figures().table()
        total = self.total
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


def times(estimate: Estimate, factor: Values | float) -> Estimate:
    value, error, *ends = (float(factor) * part if factor else part for part in estimate[:4])
    return estimate._replace(value=value, std_error=abs(error), lower=min(ends), upper=max(ends))


def relative_of(total: Estimate, actual: float) -> Estimate:
    """The actual outcome is known, so this is a function of the total alone, and has its sign."""
    ends = np.nan_to_num([total.value, total.lower, total.upper])
    value, lower, upper = ratio(ends, np.abs(actual - ends)).tolist()
    error = float(ratio(total.std_error * abs(actual), (actual - total.value) ** 2))
    relative = total._replace(
        value=value, std_error=error, lower=min(lower, upper), upper=max(lower, upper)
    )
    return relative.unbounded() if total.lower <= actual <= total.upper else relative
