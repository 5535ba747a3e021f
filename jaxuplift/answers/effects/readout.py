"""A lift in the words and number formats of a report to a manager."""

import dataclasses
import datetime
import textwrap
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data.estimate import Estimate
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import LINE_WIDTH, aligned, figures, html_table, html_text, number

_SMALLEST_P = 0.001  # tails beyond it say more of the model than of the data
_PASSES = 0.05


@dataclasses.dataclass(frozen=True)
class Subject:
    """What was tested, where and when. Data with no periods have only the first three."""

    outcome: Label
    treatment: Label
    added: float  # the amount of the treatment
    period: Label = ""  # the column's name
    first: Any = None  # the periods of the test
    last: Any = None
    last_of_flight: Any = None
    tested_regions: int = 0
    control_regions: int = 0

    def title(self) -> str:
        return f"Lift in {self.outcome} from {self.treatment}"

    def in_words(self) -> str:
        added = f"{'Added' if self.added >= 0 else 'Withheld'} {self.treatment}: "
        added += f"{number(abs(self.added))}."
        if not self.tested_regions:
            return added
        regions = f"{self.tested_regions:,} {'region' if self.tested_regions == 1 else 'regions'}"
        controls = f", against {self.control_regions:,} control regions" * bool(
            self.control_regions
        )
        where = f"Tested in {regions} from {self.named(self.first)} to {self.named(self.last)}"
        if self.last_of_flight in (None, self.last):
            return f"{where}{controls}. {added}"
        flight = (
            f"The flight ran to {self.named(self.last_of_flight)}, and the rest is the cool-down."
        )
        return f"{where}{controls}. {flight} {added}"

    def named(self, period: Any) -> str:
        """A date or a text speaks for itself, but 14 must be "week 14"."""
        return str(period) if isinstance(period, datetime.date | str) else f"{self.period} {period}"


class Figure(NamedTuple):
    """An estimate as text."""

    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"


def _figure(estimate: Estimate, texts: list[str]) -> Figure:
    value, lower, upper = texts
    is_bounded = np.isfinite(estimate.upper - estimate.lower)
    return Figure(
        "unknown" if np.isnan(estimate.value) else value,
        f"{lower} to {upper}" if is_bounded else "unbounded",
    )


def _ends(estimate: Estimate) -> np.ndarray:
    return np.array([estimate.value, estimate.lower, estimate.upper], float)


def as_amount(estimate: Estimate) -> Figure:
    return _figure(estimate, figures(_ends(estimate), 4))


def as_ratio(estimate: Estimate) -> Figure:
    return _figure(estimate, figures(_ends(estimate), 3))


def as_percentage(estimate: Estimate) -> Figure:
    texts = figures(100 * _ends(estimate), 2, fewest_decimals=1, sign="+")
    return _figure(estimate, [f"{text}%" for text in texts])


def as_inverse(ratio: Estimate) -> Figure:
    """Where a return may be 0, the cost of one unit of the outcome has no upper end."""
    if ratio.lower > 0 or ratio.upper < 0:
        value, upper, lower = 1 / _ends(ratio)
        return as_ratio(ratio._replace(value=value, lower=lower, upper=upper))
    if not 0 < ratio.upper < np.inf:
        return Figure("unknown", "unbounded")
    value = number(1 / ratio.value, 3) if ratio.value > 0 else "no return"
    return Figure(value, f"{number(1 / ratio.upper, 3)} or more")


def p_in_words(p_value: float) -> str:
    return f"p < {_SMALLEST_P}" if p_value < _SMALLEST_P else f"p = {number(p_value, 2)}"


def placebo_in_words(p_value: float) -> str:
    if p_value >= _PASSES:
        finding = "passes: a pretended launch before the real one shows no lift"
    else:
        finding = "fails: the tested regions were moving away from the controls before the launch"
    return f"The placebo test {finding} ({p_in_words(p_value)})."


class Readout(NamedTuple):
    heading: list[str]
    columns: dict[str, list[Any]]
    notes: list[str]

    def text(self) -> str:
        heading, notes = (
            "\n".join(textwrap.fill(line, LINE_WIDTH, break_on_hyphens=False) for line in lines)
            for lines in (self.heading, self.notes)
        )
        return "\n\n".join([heading, aligned(self.columns), notes])

    def html(self) -> str:
        return html_text(*self.heading) + html_table(self.columns, *self.notes)
