"""The lift: what the treatment added in total, per unit, and relative to the rest."""

import dataclasses
import operator
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.effects.readout import (
    Figure,
    Readout,
    Subject,
    as_amount,
    as_inverse,
    as_percentage,
    as_ratio,
    p_in_words,
    placebo_in_words,
)
from jaxuplift.answers.scores.means import check_request
from jaxuplift.data.estimate import (
    Estimate,
    Results,
    by_treatment,
    critical_value,
    difference_of,
    notes_on_bends,
    notes_on_freedom,
)
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import number
from jaxuplift.data.tables import Data, check_complete
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values

TESTED = "tested cells"  # the target
_FIGURES = "total", "per_unit", "relative"


def lift(key: Array, data: Data, *, until: Any = None, by: Any = None, level: float = 0.95) -> Any:
    """The added outcome in total, per unit of treatment and relative to the rest, as a `Lift`.

    On a panel, the tested cells' sums and rates are predicted from the untested cells, and the lift
    is what they exceed that by. So it counts any customers that the test brought, unless the data
    have `rows="fixed"`. With no periods, and for a budget that is always on, it is what the whole
    treatment added. A weighted total is over the people that the rows stand for.

    The band of the running total is exact at 8 periods, and interpolated between them.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        until: on a panel, the last period to read. Later ones are left out.
        by: on a panel, a column with one label for each region, such as its arm of the test. It
            may also be the region's or the period's column, or a dict of labels by region.
        level: the coverage of the intervals.

    Returns:
        A `Lift`. With `by`, a dict of one per tested group, whose `.difference(a, b)` compares two
        and whose `.p_value` tests that all have the same return. With several treatments, a dict of
        those.

    >>> lift = ju.lift(key, data)
    >>> lift.per_unit.lower > 0, lift.placebo
    (True, None)
    """
    check_request("lift", key, data, None, level)
    check_complete(data.sample)
    lifts = data.sample.design.lifts(key, data, LiftQuestion(until, by, level))
    return by_treatment(data.encoding.treatments, [*lifts])


class LiftQuestion(NamedTuple):
    until: Any
    by: Any
    level: float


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
    difference: np.ndarray  # the actual outcome less the predicted one
    phase: list[str]  # "flight", "cool-down", or "" outside the test


@dataclasses.dataclass(frozen=True, repr=False)
class Lift:
    """What the treatment added to the outcome of the tested cells. Print it for a report.

    Attributes:
        total: the actual outcome less the predicted one.
        per_unit: that over the added treatment: the return.
        relative: that over the predicted outcome in the same cells, as a fraction.
        placebo: the p-value of the same estimate for a pretended launch before the test.
        flight: the part of the total that came while the treatment was running.
        cooldown: the part that came after it had stopped.
        flight_relative: `relative`, over the flight alone.
        controls: each control region's weight in the prediction. They add up to 1.
        notes: what the figures count, and what they assume.
    """

    total: Estimate
    per_unit: Estimate
    relative: Estimate
    placebo: float | None = None
    series: Series | None = dataclasses.field(default=None, compare=False)
    notes: tuple[str, ...] = ()
    flight: Estimate | None = None
    cooldown: Estimate | None = None
    flight_relative: Estimate | None = None
    controls: dict[Label, float] | None = dataclasses.field(default=None, compare=False)
    subject: Subject = dataclasses.field(kw_only=True, compare=False)

    @property
    def p_value(self) -> float:
        """That of no lift. It is under 1 - level exactly when the total's interval leaves out 0."""
        total = self.total
        reach = total.value - total.lower if total.value > 0 else total.upper - total.value
        if not (total.value and np.isfinite(reach)):
            return 1.0
        freedom = total.degrees_of_freedom
        score = critical_value(total.level, freedom) * abs(total.value) / reach if reach else np.inf
        return float(2 * special.stdtr(freedom, -score))

    def table(self) -> dict[str, list[Any]]:
        """A row per period, or with no periods one per figure, as columns for a `DataFrame`."""
        if self.series is None:
            return Results({name: getattr(self, name) for name in _FIGURES}, "lift").table()
        return {name: np.asarray(part).tolist() for name, part in self.series._asdict().items()}

    def has_cooldown(self) -> bool:
        return self.subject.last_of_flight not in (None, self.subject.last)

    def _figures(self) -> dict[str, Figure]:
        outcome = self.subject.outcome
        treatment = self.subject.treatment
        rows = {f"added {outcome}": as_amount(self.total)}
        if self.flight and self.cooldown and self.flight_relative and self.has_cooldown():
            rows["  in the flight"] = as_amount(self.flight)
            rows["  in the cool-down"] = as_amount(self.cooldown)
            rows["lift over the flight"] = as_percentage(self.flight_relative)
            rows["lift over flight and cool-down"] = as_percentage(self.relative)
        else:
            rows["lift" + " over the flight" * bool(self.flight)] = as_percentage(self.relative)
        rows[f"return: {outcome} per unit of {treatment}"] = as_ratio(self.per_unit)
        rows[f"{treatment} per unit of added {outcome}"] = as_inverse(self.per_unit)
        return rows

    def _cautions(self) -> list[str]:
        total = self.total
        target = [f"The figures are over the {total.described_target()}."] * (
            total.target != TESTED
        )
        placebo = [] if self.placebo is None else [placebo_in_words(self.placebo)]
        return [
            *placebo,
            *target,
            *notes_on_freedom([total]),
            *notes_on_bends([self.per_unit]),
            *self.notes,
        ]

    def _readout(self) -> Readout:
        figures = self._figures()
        columns = {
            "": [*figures],
            "estimate": [figure.value for figure in figures.values()],
            f"{100 * self.total.level:g}% interval": [f.interval for f in figures.values()],
        }
        verdict = "stands out from" if self.p_value < 1 - self.total.level else "may be"
        chance = f"The lift {verdict} chance ({p_in_words(self.p_value)})."
        heading = [self.subject.title(), self.subject.in_words()]
        return Readout(heading, columns, [chance, *self._cautions()])

    def __repr__(self) -> str:
        return self._readout().text()

    def _repr_html_(self) -> str:
        return self._readout().html()


class Lifts(Results):
    """A `Lift` for each group. Their correlation has a first axis for the three figures."""

    def difference(self, first: Any, second: Any) -> Results:
        """The first's `total`, `per_unit` and `relative` less the second's."""
        a, b, correlations = self._pair(first, second)
        differences = {
            name: difference_of(getattr(a, name), getattr(b, name), correlation)
            for name, correlation in zip(_FIGURES, correlations, strict=True)
        }
        return Difference(differences, "difference")

    def _readout(self) -> Readout:
        lifts: list[Lift] = [*self.values()]
        subjects = [lift.subject for lift in lifts]
        columns = {
            str(self.heading): [*map(str, self)],
            "regions": [f"{subject.tested_regions:,}" for subject in subjects],
            f"added {subjects[0].treatment}": [number(subject.added) for subject in subjects],
            f"added {subjects[0].outcome} ": [str(as_amount(lift.total)) for lift in lifts],
            "lift": [str(as_percentage(lift.relative)) for lift in lifts],
            "return": [str(as_ratio(lift.per_unit)) for lift in lifts],
        }
        notes = [f"The intervals in brackets are at {100 * lifts[0].total.level:g}%."]
        if any(lift.has_cooldown() for lift in lifts):
            notes.append("The figures are over the flight and the cool-down together.")
        if self.p_value is not None:
            notes.append(
                f"The test that all have the same return gives {p_in_words(self.p_value)}."
            )
        heading = [f"{subjects[0].title()}, by {self.heading}"]
        return Readout(heading, columns, [*notes, *lifts[0]._cautions()])

    def __repr__(self) -> str:
        return self._readout().text()

    def _repr_html_(self) -> str:
        return self._readout().html()


class Difference(Results):
    """Between two lifts. Its figures can be read as a lift's are."""

    total = property(operator.itemgetter("total"))
    per_unit = property(operator.itemgetter("per_unit"))
    relative = property(operator.itemgetter("relative"))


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
