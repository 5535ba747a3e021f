"""How far the populations' own effects could move the average."""

import dataclasses
import textwrap
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.effects.average import measure
from jaxuplift.answers.scores.means import check_request, row_scores
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate, by_treatment
from jaxuplift.data.printing import LINE_WIDTH, html_table, number
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.stages.uplift import uplift_limit


@dataclasses.dataclass(frozen=True, repr=False)
class Sensitivity:
    """Bounds on the average uplift, if the populations' own effects differ by at most `direct`."""

    lower: float
    upper: float
    breakdown: float  # the `direct` at which the bounds first hold zero
    direct: float
    reach: float  # how far each unit of `direct` can move the average
    average: Estimate

    def table(self) -> dict[str, list[Any]]:
        """One row, as columns for a pandas or Polars `DataFrame`."""
        return {name: [getattr(self, name)] for name in ("direct", "lower", "upper", "breakdown")}

    def _repr_html_(self) -> str:
        return html_table(self.table(), repr(self))

    def __repr__(self) -> str:
        verdict = (
            f"They would have to differ by {number(self.breakdown, 3)} to explain it away."
            if self.breakdown
            else "The interval holds zero even with no such effects."
        )
        return textwrap.fill(
            "If the populations' own effects on the outcome differ by at most "
            f"{number(self.direct, 3)}, the average uplift lies between {number(self.lower, 3)} "
            f"and {number(self.upper, 3)} ({100 * self.average.level:g}%; target: "
            f"{self.average.target}). {verdict}",
            LINE_WIDTH,
        )


def sensitivity(
    key: Array,
    data: SeparateLabels,
    direct: float = 0.0,
    *,
    target: str | None = None,
    level: float = 0.95,
) -> Any:
    """Widen the average's interval for effects that the populations may have of their own.

    `direct` is the most by which those effects differ at any x, in the outcome's unit. An average
    is a weighted sum of outcomes, so they move it by at most `direct` times the sum of the positive
    weights. With two populations that sum is E|1/Δ|.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        direct: the most by which the populations' own effects differ.
        target: as in `average_uplift`.
        level: the coverage of the intervals.

    Returns:
        A `Sensitivity`. With several treatments, a dict of those.

    >>> bounds = ju.sensitivity(key, data, direct=0.1)
    >>> bounds.lower < bounds.average.lower, 0.15 < bounds.breakdown < 0.3
    (True, True)
    """
    check_data(data)
    check_request("sensitivity", key, data, target, level)
    checks.within(direct, 0, np.inf, "direct", closed=True)
    scores = row_scores("sensitivity", key, data)
    limit = uplift_limit(data)
    results = []
    for average, error in measure(scores, target, level):
        reach = float(np.maximum(error.weights, 0).sum())
        ends = average.lower - direct * reach, average.upper + direct * reach
        lower, upper = np.clip(ends, -limit, limit).tolist()
        margin = max(average.lower, -average.upper, 0)
        results.append(
            Sensitivity(lower, upper, margin and margin / reach, float(direct), reach, average)
        )
    return by_treatment(data.encoding.treatments, results)
