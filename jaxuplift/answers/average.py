"""The average uplift, overall and by group."""

from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.estimate import Estimate, critical_value
from jaxuplift.answers.scores import CLEAR, Pair, Scores, row_scores
from jaxuplift.core import checks
from jaxuplift.core.data import SeparateLabels, check_data
from jaxuplift.core.encoding import Label, distinct
from jaxuplift.nuisances.strength import IDENTIFIED, warn_if_weak

MAX_GROUPS = 1_000


def average_uplift(key: Array, data: SeparateLabels, *, by: Any = None, level: float = 0.95) -> Any:
    """The cross-fitted average uplift as an `Estimate`, or with `by` a dict of one per group.

    `by` is a function of the encoded x that returns labels, or a pair of label arrays for the
    outcome rows and the treatment rows. A row's group must follow from its features.

    With a clear gap the target is all rows of the outcome table. Otherwise it is trimmed or
    gap-weighted, `.target` says which, and the interval may be unbounded. The tables are taken to
    be independent, unless the data have `clusters`.

    >>> average = ju.average_uplift(key, data)
    >>> average.lower < 0.5 < average.upper, average.target
    (True, 'all rows')
    >>> list(ju.average_uplift(key, data, by=lambda x: np.where(x[:, 0] > 0, "high", "low")))
    ['high', 'low']
    """
    check_data(data)
    critical_value(level)
    labels, codes = _groups(data, (lambda x: np.zeros(len(x))) if by is None else by)
    scores = row_scores(key, data)
    warn_if_weak(scores.strength([np.ones(len(t.x)) for t in scores.tables]).max())
    estimates = {
        label: average_within(scores, scores.fill([rows == i for rows in codes]), level)
        for i, label in enumerate(labels)
    }
    return estimates[0] if by is None else estimates


def _groups(data: SeparateLabels, by: Any) -> tuple[list[Label], list[np.ndarray]]:
    tables = data.both()
    columns = [by(np.asarray(table.x)) for table in tables] if callable(by) else by
    if not isinstance(columns, tuple | list) or len(columns) != 2:
        raise ValueError("by must be a function of x, or one array of labels for each table.")
    found = []
    for table, column in zip(tables, columns, strict=True):
        checks.same_rows({"the table": table.x, "by": column})
        found.append(distinct(checks.flat(column, "by"), "by"))
    (labels, codes), (other_labels, other_codes) = found
    checks.refuse_past(MAX_GROUPS, len(labels), "groups")
    if labels != other_labels:
        raise ValueError(
            f"Each group needs rows in both tables, but by has {checks.show(labels)} in the "
            f"outcomes and {checks.show(other_labels)} in the treatments."
        )
    return labels, [codes, other_codes]


def average_within(scores: Scores, within: Pair, level: float) -> Estimate:
    plain, fitted = scores.strength(within)
    if max(plain, fitted) >= CLEAR:
        target, kept = scores.domain(within)
        return scores.average(scores.gamma(), kept, target, level)
    if fitted < max(IDENTIFIED, plain + 1):
        return scores.gap_weighted(within, "gap-weighted", level)
    weight = [rows * gap for rows, gap in zip(within, scores.gaps(), strict=True)]
    return scores.gap_weighted(weight, "squared-gap-weighted", level)
