"""The average uplift, overall and by group."""

from functools import cached_property
from typing import Any

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.estimate import Estimate, Results, by_treatment, critical_value
from jaxuplift.answers.groups import MAX_GROUPS, Groups, groups_of
from jaxuplift.answers.panel import cells_of, per_unit_in
from jaxuplift.answers.scores import Mean, Measured, Scores, moment, response
from jaxuplift.answers.scoring import row_scores
from jaxuplift.arrays.linalg import as_diagonals, or_one, ratio
from jaxuplift.arrays.matrices import inverse
from jaxuplift.arrays.tracing import host_only
from jaxuplift.data import checks
from jaxuplift.data.status import IDENTIFIED, is_identified, warn
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.lever.centring import LEAST_OVERLAP, mean_diagonal, with_ridge
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.uplift.automatic import uplift_limit

CLEAR = 8.0  # standard errors from zero at which a lever can be divided by
TARGETS = ("all rows", "trimmed rows", "gap-weighted", "squared-gap-weighted")


def average_uplift(
    key: Array,
    data: SeparateLabels,
    *,
    by: Any = None,
    target: str | None = None,
    level: float = 0.95,
) -> Any:
    """The cross-fitted average uplift as an `Estimate`, or with `by` a dict of one per group.

    With several treatments, the result is a dict of those by treatment. A dict prints as a table,
    and that of groups has the `.p_value` of a test that they all have the same uplift.

    Args:
        by: the name of a feature or a stratum, a function of the encoded x that returns labels, or
            labels for the outcome rows. A row's group must follow from its features and strata.
            On a panel it may also be the region or the period, and gives the tested ones.
        target: "all rows", "trimmed rows", "gap-weighted" (the LATE) or "squared-gap-weighted".
            Left open, it is all rows of the outcome table if the data can bear that, and `.target`
            says what was chosen. The key has no part in the choice.

    The two sides are taken to be independent, unless the data have `clusters`.

    >>> average = ju.average_uplift(key, data)
    >>> average.lower < 0.5 < average.upper, average.target
    (True, 'all rows')
    >>> list(ju.average_uplift(key, data, by=lambda x: np.where(x[:, 0] > 0, "high", "low")))
    ['high', 'low']
    """
    check_request("average_uplift", key, data, target, level)
    groups = None if by is None else groups_of(data, by)
    scores = row_scores("average_uplift", key, data)
    results: list[Any] = []
    for j in range(len(data.encoding.treatments)):
        if groups is None:
            results.append(measure(scores, j, target, level).estimate)
        else:
            results.append(_by_group(scores, j, groups, target, level))
    return by_treatment(data.encoding.treatments, results)


def check_request(
    name: str, key: Array, data: SeparateLabels, target: str | None, level: float
) -> None:
    check_data(data)
    host_only(name, key, data)
    critical_value(level)
    if target is not None and target not in TARGETS:
        raise ValueError(f"target must be one of {list(TARGETS)}, not {target!r}.")
    if target in TARGETS[2:] and data.encoding.is_panel:
        raise ValueError(
            f"A panel has no target {target!r}. For the average that is weighted by the added "
            "treatment, see lift(...).per_unit."
        )


def measure(scores: Scores, treatment: int, target: str | None, level: float) -> Measured:
    """The average over the whole table."""
    found = overall(scores, treatment, target, level)
    if scores.data.clusters and np.isinf(found.estimate.std_error):
        warn("There are too few clusters for a standard error. Leave out cluster=, or add some.")
    return found


def overall(scores: Scores, treatment: int, target: str | None, level: float) -> Measured:
    """`measure`, with no warning."""
    return _Averages(scores, treatment, level).within(np.ones(len(scores.mass)), target)


class _Averages:
    """Averages of one treatment's uplift, which share the work that does not depend on the rows."""

    def __init__(self, scores: Scores, treatment: int, level: float):
        self.scores, self.treatment, self.level = scores, treatment, level
        self.gamma, self.limit = scores.gamma(treatment), float(uplift_limit(scores.data))

    def within(self, rows: np.ndarray, target: str | None) -> Measured:
        scores, j = self.scores, self.treatment
        strength = scores.strength(j, rows)
        possible, kept = scores.domain([j], rows)
        if target is None and scores.fitted.rows.has_small_strata():
            target = "squared-gap-weighted"
        elif target is None and (strength >= CLEAR or scores.data.encoding.is_panel):
            target = possible
        elif target is None:
            # Policies that cross have an average gap near zero, but not a squared one.
            plain = scores.strength_of(self._overall, rows)[j]
            crossing = strength >= max(IDENTIFIED, plain + 1)
            target = "squared-gap-weighted" if crossing else "gap-weighted"

        if target == "all rows":  # unbounded, if some of them are not identified
            strength *= possible == target
            estimate, error = scores.average(self.gamma, rows, target, self.level, strength)
        elif target == "trimmed rows":
            identified = rows * scores.fitted.rows.identified[:, j]
            kept = identified if scores.mass @ identified else kept
            estimate, error = scores.average(self.gamma, kept, target, self.level, strength)
        else:
            estimate, error = self._weighted(rows, target, strength)
        ends = estimate.value, estimate.lower, estimate.upper
        value, lower, upper = np.clip(ends, -self.limit, self.limit).tolist()
        return Measured(estimate._replace(value=value, lower=lower, upper=upper), error)

    @cached_property
    def _overall(self) -> FirstStageRows:
        """For the instrument C·V⁻¹d, where C(x) is the rates' covariance with the overall ones.

        That is the part of each population's overall rate which moves the treatment at x.
        """
        rows = self.scores.fitted.rows
        slopes = rows.row_rates.with_overall @ inverse(
            with_ridge(rows.row_rates.variance, mean_diagonal(rows.row_rates.variance, rows.weight))
        )
        return self._balanced.along(slopes)

    @cached_property
    def _balanced(self) -> FirstStageRows:
        """For the instrument d / overlap, which weights rows as if x told nothing of k."""
        rows = self.scores.fitted.rows
        return rows.first_stage.along(
            as_diagonals(1 / np.maximum(rows.lever.overlap, LEAST_OVERLAP))
        )

    def _weighted(self, within: np.ndarray, target: str, strength: float) -> Measured:
        """An instrumental-variables estimate, which divides by no single row's lever."""
        scores, j, rows = self.scores, self.treatment, self.scores.fitted.rows
        if target == "gap-weighted":
            stage = self._overall.corrected(rows.fixed.contrasts())
        else:
            stage = self._balanced.corrected(rows.rates.errors.instruments)
        weight = within * scores.mass
        left, right = (or_one(np.abs(part).max(axis=0)) for part in stage[:2])
        solver = np.linalg.pinv(np.tensordot(weight, stage.response(), 1) / np.outer(left, right))
        solver = solver / np.outer(right, left)
        stage = stage.along(solver[None])  # each instrument is now blind to the other treatments
        others = (weight * rows.label) @ stage.lever * (np.arange(len(solver)) != j)
        parts = moment(stage, j, rows.label, others[None]), response(stage, j, j)
        means = (scores.mean(part, within) for part in parts)
        found = scores.ratio(*_given_the_rows(*means), target, self.level)
        # Fieller's interval needs no strength, unless the same noise has chosen the instrument.
        many = len(scores.data.encoding.populations) > 2 or len(solver) > 1
        chosen = many or target != "gap-weighted"
        if not strength or (chosen and not is_identified(strength)):
            return found._replace(estimate=found.estimate.unbounded())
        return found


def _given_the_rows(top: Mean, bottom: Mean) -> tuple[Mean, Mean]:
    """The same ratio and error, with a denominator that is in doubt only through the rates.

    Or else a few large regions, whose levers are known exactly, would leave it unbounded.
    """
    pulls = top.error.rows - ratio(top.value, bottom.value) * bottom.error.rows
    return (
        top._replace(error=top.error._replace(rows=pulls)),
        bottom._replace(error=bottom.error._replace(rows=0 * pulls)),
    )


def _by_group(
    scores: Scores, treatment: int, groups: Groups, target: str | None, level: float
) -> Results:
    averages = _Averages(scores, treatment, level)
    found = {}
    panel = scores.fitted.rows.panel
    if (cells := panel and cells_of(groups.codes, panel)) is None:
        present = np.flatnonzero(np.bincount(groups.codes, scores.mass) > 0)
    else:
        present = np.unique(cells[cells >= 0])
    checks.refuse_past(MAX_GROUPS, len(present), "groups")
    for i in present:
        if panel is None or cells is None:
            estimate, error = averages.within(1.0 * (groups.codes == i), target)
        else:
            estimate, error = per_unit_in(panel, cells == i, treatment, level)
        found[groups.labels[i]] = Measured(estimate, error.compact())
    if lone := [label for label, (estimate, _) in found.items() if np.isinf(estimate.std_error)]:
        warn(
            f"The group(s) {checks.show(lone)} have no standard error: each has too few clusters "
            "or rows, or no lever."
        )
    estimates: dict[Any, Estimate] = {label: estimate for label, (estimate, _) in found.items()}
    # Groups of whole regions are independent but for the controls, so only a scale is estimated.
    are_apart = cells is not None and bool(
        np.all((cells < 0) | (cells == cells.max(axis=1)[:, None]))
    )
    p_value = _p_value(scores, [*found.values()], averages.limit, are_apart)
    return Results(estimates, groups.name, p_value)


def _p_value(scores: Scores, groups: list[Measured], limit: float, are_apart: bool) -> float | None:
    """Wald's test that the groups which have an interval all have the same uplift."""
    groups = [g for g in groups if g.estimate.upper - g.estimate.lower < 2 * limit]
    if len(groups) < 2:
        return None
    errors, contrast = [group.error for group in groups], np.diff(np.eye(len(groups)), axis=0)
    covariance, freedom = scores.covariance_of_groups(errors, contrast[0])
    differences, tested = contrast @ [group.estimate.value for group in groups], len(contrast)
    statistic = differences @ np.linalg.pinv(contrast @ covariance @ contrast.T) @ differences
    if np.isinf(freedom):
        return float(special.chdtrc(tested, statistic))
    if are_apart:
        return float(special.fdtrc(tested, freedom, statistic / tested))
    # Hotelling's correction, for a covariance that rests on few clusters or populations.
    left = freedom - tested + 1
    if left < 1:
        return None
    return float(special.fdtrc(tested, left, statistic * left / (freedom * tested)))
