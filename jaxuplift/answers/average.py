"""The average uplift, overall and by group."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.contrasts import jointly, of_treatments
from jaxuplift.answers.groups import MAX_GROUPS, Groups, groups_of
from jaxuplift.answers.panel import cells_of, per_unit_in
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.terms import Measured, Term, moment, response, share_of
from jaxuplift.data import checks
from jaxuplift.data.estimate import Results, by_treatment, critical_value
from jaxuplift.data.large import Data, check_rule, sample_of
from jaxuplift.data.printing import number
from jaxuplift.data.status import IDENTIFIED, warn
from jaxuplift.lever.centring import LEAST_OVERLAP, mean_diagonal, with_ridge
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import as_diagonals, or_one
from jaxuplift.numerics.tracing import host_only
from jaxuplift.uplift.automatic import uplift_limit

CLEAR = 8.0  # standard errors from zero at which a lever can be divided by
TARGETS = ("all rows", "trimmed rows", "gap-weighted", "squared-gap-weighted")


def average_uplift(
    key: Array,
    data: Data,
    *,
    by: Any = None,
    target: str | None = None,
    level: float = 0.95,
) -> Any:
    """The cross-fitted average uplift as an `Estimate`, or with `by` a dict of one per group.

    With several treatments, the result is a dict of those by treatment. A dict prints as a table,
    and that of groups has the `.p_value` of a test that they all have the same uplift.
    `.difference(a, b)` compares two treatments or two groups.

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
    groups = None if by is None else groups_of(sample_of(data), check_rule(by, data, "by"))
    scores = row_scores("average_uplift", key, data)
    if groups is None:
        return of_treatments(scores, measure(scores, target, level))
    return _by_group(scores, by, groups, target, level)


def check_request(name: str, key: Array, data: Data, target: str | None, level: float) -> None:
    host_only(name, key, sample_of(data))
    critical_value(level)
    if target is not None and target not in TARGETS:
        raise ValueError(f"target must be one of {list(TARGETS)}, not {target!r}.")
    if target in TARGETS[2:] and data.encoding.is_panel:
        raise ValueError(
            f"A panel has no target {target!r}. For the average that is weighted by the added "
            "treatment, see lift(...).per_unit."
        )


def measure(scores: Scores, target: str | None, level: float) -> list[Measured]:
    """Each treatment's average over the whole table."""
    found = overall(scores, target, level)
    if scores.data.clusters and any(estimate.degrees_of_freedom < 1 for estimate, _ in found):
        warn("There are too few clusters for a standard error. Leave out cluster=, or add some.")
    return found


def overall(scores: Scores, target: str | None, level: float) -> list[Measured]:
    """`measure`, with no warning."""

    def terms(scores: Scores) -> Iterator[Term]:
        for j in range(len(scores.data.encoding.treatments)):
            yield _Averages(scores, j).term("all", np.ones(len(scores.mass)), target)

    limit = float(uplift_limit(scores.data))
    return [_clipped(found, limit) for found in scores.measured(terms, level)]


def _clipped(found: Measured, limit: float) -> Measured:
    estimate = found.estimate
    ends = estimate.value, estimate.lower, estimate.upper
    value, lower, upper = np.clip(ends, -limit, limit).tolist()
    return found._replace(estimate=estimate._replace(value=value, lower=lower, upper=upper))


class _Averages:
    """Averages of one treatment's uplift, which share the work that does not depend on the rows."""

    def __init__(self, scores: Scores, treatment: int):
        self.scores, self.treatment, self.gamma = scores, treatment, scores.gamma(treatment)

    def term(self, name: Any, rows: np.ndarray, target: str | None) -> Term:
        """The average in the rows that go by this name."""
        name, identified = f"{name}, {self.treatment}", self.scores.fitted.rows.identified
        chosen, strength, is_trimmed = self.scores.parameters.overall(
            f"choice in {name}", lambda: self._choice(rows, target)
        )
        if chosen in TARGETS[2:]:
            return self._weighted(name, rows, chosen, strength)
        kept = rows * identified[:, self.treatment] if is_trimmed else rows
        return Term(self.gamma, kept, chosen, strength, among=rows)

    def _choice(self, rows: np.ndarray, target: str | None) -> tuple[str, float, bool]:
        """The target, its strength, and whether it leaves out the rows that are not identified."""
        scores, j = self.scores, self.treatment
        strength, possible = scores.strength(j, rows), scores.target([j], rows)
        if target is None and scores.fitted.rows.has_small_strata():
            target = "squared-gap-weighted"
        elif target is None and (strength >= CLEAR or scores.data.encoding.is_panel):
            target = possible
        elif target is None:
            # Policies that cross have an average gap near zero, but not a squared one.
            plain = scores.strength_of(self._overall, rows)[j]
            crossing = strength >= max(IDENTIFIED, plain + 1)
            target = "squared-gap-weighted" if crossing else "gap-weighted"
        if target == "all rows" or (target == "trimmed rows" and possible in TARGETS[2:]):
            strength *= possible == target  # unbounded, if the data cannot bear that target
        has_any = scores.mass @ (rows * scores.fitted.rows.identified[:, j]) > 0
        return target, strength, target == "trimmed rows" and bool(has_any)

    @cached_property
    def _overall(self) -> FirstStageRows:
        """For the instrument C·V⁻¹d, where C(x) is the rates' covariance with the overall ones.

        That is the part of each population's overall rate which moves the treatment at x.
        """
        rows = self.scores.fitted.rows
        variance = rows.row_rates.variance
        typical = self.scores.parameters.overall(
            "rates' variance", lambda: mean_diagonal(variance, rows.weight)
        )
        slopes = rows.row_rates.with_overall @ inverse(with_ridge(variance, typical))
        return self._balanced.along(slopes)

    @cached_property
    def _balanced(self) -> FirstStageRows:
        """For the instrument d / overlap, which weights rows as if x told nothing of k."""
        rows = self.scores.fitted.rows
        return rows.first_stage.along(
            as_diagonals(1 / np.maximum(rows.lever.overlap, LEAST_OVERLAP))
        )

    def _weighted(self, name: str, within: np.ndarray, target: str, strength: float) -> Term:
        """An instrumental-variables estimate, which divides by no single row's lever."""
        scores, j, rows = self.scores, self.treatment, self.scores.fitted.rows
        if target == "gap-weighted":
            stage = self._overall.corrected(rows.contrasts(scores.parameters))
        else:
            stage = self._balanced.corrected(rows.rates.errors.instruments)

        def solved() -> tuple[np.ndarray, np.ndarray]:
            """What makes each instrument blind to the other treatments, and those ones' uplifts."""
            weight = within * scores.mass
            left, right = (or_one(np.abs(part).max(axis=0)) for part in stage[:2])
            matrix = np.tensordot(weight, stage.response(), 1) / np.outer(left, right)
            solver = np.linalg.pinv(matrix) / np.outer(right, left)
            uplifts = solver @ ((weight * rows.label) @ stage.lever)
            return solver, uplifts * (np.arange(len(solver)) != j)

        solver, others = scores.parameters.overall(f"instruments in {name}", solved)
        blind = stage.along(solver[None])
        # Fieller's interval needs no strength, unless the same noise has chosen the instrument.
        is_pair = len(scores.data.encoding.populations) == 2 and len(solver) == 1
        if strength and is_pair and target == "gap-weighted":
            strength = np.inf
        score = moment(blind, j, rows.label, others[None])
        return Term(score, within, target, strength, divisor=response(blind, j, j))


def _by_group(scores: Scores, by: Any, groups: Groups, target: str | None, level: float) -> Results:
    panel, treatments = scores.fitted.rows.panel, range(len(scores.data.encoding.treatments))
    cells = None if panel is None else cells_of(groups.codes, panel)
    counted = groups.codes[scores.mass > 0] if cells is None else cells[cells >= 0]
    present, labels, limit = np.unique(counted), groups.labels, float(uplift_limit(scores.data))
    checks.refuse_past(MAX_GROUPS, len(present), "groups")
    is_sample = scores.over_table is not None

    def terms(scores: Scores) -> Iterator[Term]:
        codes = groups_of(scores.data, by).among(labels)
        if is_sample:
            yield share_of(~np.isin(codes, present), len(treatments))
        for averages in (_Averages(scores, j) for j in treatments):
            yield from (averages.term(i, 1.0 * (codes == i), target) for i in present)

    found: Iterator[Measured]
    if panel is None or cells is None:
        measured = scores.measured(terms, level)
        if is_sample and (missed := next(measured).estimate.value) > 0:
            warn(
                f"Some groups are too rare to be in the table's sample, and are left out: they "
                f"hold {number(100 * missed, 2)}% of the rows. Merge them with others."
            )
        found = (_clipped(one, limit) for one in measured)
    else:
        found = (per_unit_in(panel, cells == i, j, level) for j in treatments for i in present)
    # Groups of whole regions are independent but for the controls, so only a scale is estimated.
    are_apart = cells is not None and bool(
        np.all((cells < 0) | (cells == cells.max(axis=1)[:, None]))
    )
    names, results, kept = [labels[i] for i in present], [], []
    for _ in treatments:
        own = [Measured(one.estimate, one.error.compact()) for one in islice(found, len(present))]
        estimates = dict(zip(names, (estimate for estimate, _ in own), strict=True))
        lone = [
            label
            for label, estimate in estimates.items()
            if estimate.degrees_of_freedom < 1 or np.isnan(estimate.value)
        ]
        if lone and cells is None:  # cells with no spend simply have no return
            warn(
                f"The group(s) {checks.show(lone)} have no standard error: each has too few "
                "clusters or rows, or no lever."
            )
        joint = jointly(scores, own, limit)
        results.append(
            Results(estimates, groups.name, joint.p_value(are_apart), joint.correlation())
        )
        kept.append(own)
    within_groups = [jointly(scores, one, limit).correlation() for one in zip(*kept, strict=True)]
    return by_treatment(scores.data.encoding.treatments, results, np.stack(within_groups))
