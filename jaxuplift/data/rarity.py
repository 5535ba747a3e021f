"""What too few rows stand behind to be kept in anything that may be saved and sent."""

from typing import Any

from jaxuplift.data.sampling import sample_rows
from jaxuplift.numerics.values import Values, is_needed, xp

MIN_GROUP = 20  # rows: a common floor for published counts, and few enough to cost no accuracy
_VOTERS = 8 * MIN_GROUP + 1  # rows, whose median is the usual value if few rows have another


def is_rare(rows: Any) -> Any:
    return (rows > 0) & (rows < MIN_GROUP)


def stands_out(x: Values, usual: Values, weight: Values) -> Values:
    """Whether only a few rows depart from each column's `usual` value, so that it marks them."""
    counted = weight > 0
    departing = xp.sum((x != usual[None]) & counted[:, None], axis=0)
    return is_rare(departing) & (2 * departing < counted.sum())


def usual_values(x: Values, weight: Values) -> Values:
    """The value that all but a few rows have in each column, if there is one."""
    return xp.sort(x[sample_rows(1.0 * (weight > 0), _VOTERS)], axis=0)[_VOTERS // 2]


def levelled(x: Values, weight: Values) -> Values:
    """With each column that marks a few rows made constant: its mean would give theirs away."""
    usual = usual_values(x, weight)
    marks = stands_out(x, usual, weight)
    return xp.where(marks[None], usual[None], x) if is_needed(marks) else x
