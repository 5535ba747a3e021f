"""The average uplift, overall and by group."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
from jax import Array

from jaxuplift.answers.effects.closed_form import closed_form_average
from jaxuplift.answers.effects.groups import Groups, groups_of, present_groups
from jaxuplift.answers.effects.targets import Averaging, choose, instruments_of
from jaxuplift.answers.scores.contrasts import jointly, of_treatments
from jaxuplift.answers.scores.means import Scores, check_request, row_scores
from jaxuplift.answers.scores.rows import ScoredRows
from jaxuplift.answers.scores.terms import Measured, Term, share_of
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate, Results, by_treatment
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import number
from jaxuplift.data.status import warn
from jaxuplift.data.supplied import check_rule
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.minimax.bases import Basis
from jaxuplift.stages.uplift import uplift_limit


def average_uplift(
    key: Array,
    data: Data,
    *,
    by: Any = None,
    target: str | None = None,
    basis: Basis | None = None,
    level: float = 0.95,
) -> Any:
    """The cross-fitted average uplift as an `Estimate`, or with `by` a dict of one per group.

    A dict prints as a table, and that of groups has the `.p_value` of a test that they all have the
    same uplift. `.difference(a, b)` compares two treatments or two groups.

    The two sides are taken to be independent, unless the data have `clusters`.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        by: the name of a feature or a stratum, a function of the encoded x that returns labels, or
            labels for the outcome rows. A row's group must follow from its features and strata.
            On a panel it may also be the region or the period, and gives the tested ones.
        target: "all rows", "trimmed rows", "gap-weighted" (the LATE) or "squared-gap-weighted".
            Left open, it is all rows of the outcome table if the data can bear that, and `.target`
            says what was chosen. The key has no part in the choice.
        basis: with one, the average over all rows comes from the closed form on that basis alone,
            and works under `jit`, `vmap` and `grad`. The basis must suit the uplift. If the
            populations differ in x, it and a line in x must suit the baseline. No key is used.
        level: the coverage of the intervals.

    Returns:
        An `Estimate`, or with `by` a dict of one per group. With several treatments, a dict of
        those.

    >>> average = ju.average_uplift(key, data)
    >>> average.lower < 0.5 < average.upper, average.target
    (True, 'all rows')
    >>> list(ju.average_uplift(key, data, by=lambda x: np.where(x[:, 0] > 0, "high", "low")))
    ['high', 'low']
    """
    if basis is not None:
        if by is not None or target not in (None, "all rows"):
            raise ValueError("basis= gives the average over all rows. For another, see jackknife.")
        return closed_form_average(cast(SeparateLabels, data), basis, level)
    check_request("average_uplift", key, data, target, level)
    if by is None:
        scores = row_scores("average_uplift", key, data)
        averages = zip(measure(scores, target, level), scores.bends(), strict=True)
        return of_treatments(
            scores, [Measured(e.on_a_curve(b), error) for (e, error), b in averages]
        )
    groups = groups_of(data.sample.outcome_table(), data.encoding, check_rule(by, data, "by"))
    checks.refuse_past(data.sample.design.most_labels, len(groups.labels), "groups")
    return _by_group(
        row_scores("average_uplift", key, data), GroupQuestion(by, groups, target, level)
    )


def measure(scores: Scores, target: str | None, level: float) -> list[Measured]:
    """Each treatment's average over the whole table."""
    averages = overall(scores, target, level)
    if scores.data.clusters and any(estimate.degrees_of_freedom < 1 for estimate, _ in averages):
        warn("There are too few clusters for a standard error. Leave out cluster=, or add some.")
    return averages


def overall(scores: Scores, target: str | None, level: float) -> list[Measured]:
    """`measure`, with no warning."""
    instruments = instruments_of(scores)
    sample = Averaging(scores.source.sample, instruments)
    everywhere = np.ones(len(scores.mass))
    choices = [choose(scores, sample, j, everywhere, target) for j in scores.treatments()]

    def terms(scored: ScoredRows) -> Iterator[Term]:
        averaging = Averaging(scored, instruments)
        return (averaging.term(choice, np.ones(len(scored.mass))) for choice in choices)

    limit = float(uplift_limit(scores.data))
    return [_clipped(average, limit) for average in scores.measured(terms, level)]


def _clipped(average: Measured, limit: float) -> Measured:
    estimate = average.estimate
    ends = estimate.value, estimate.lower, estimate.upper
    value, lower, upper = np.clip(ends, -limit, limit).tolist()
    return average._replace(estimate=estimate._replace(value=value, lower=lower, upper=upper))


class GroupQuestion(NamedTuple):
    by: Any  # as the user gave it
    groups: Groups  # of the sample's rows
    target: str | None
    level: float


class GroupAverages(NamedTuple):
    present: np.ndarray  # the positions of the groups that have an average
    measured: Iterator[Measured]  # those of the first treatment, then those of the next
    are_apart: bool = False  # whether only the scale of their covariance is estimated
    need_errors: bool = True  # whether one with no standard error is worth a warning


def means_by_group(scores: Scores, question: GroupQuestion) -> GroupAverages:
    """Each group's mean of the scores."""
    by, groups, target, level = question
    present = present_groups(groups.codes[scores.mass > 0])
    instruments = instruments_of(scores)
    sample = Averaging(scores.source.sample, instruments)
    choices = [
        (i, choose(scores, sample, j, 1.0 * (groups.codes == i), target))
        for j in scores.treatments()
        for i in present
    ]
    labels = groups.labels
    encoding = scores.data.encoding
    may_miss_groups = not scores.source.is_whole

    def terms(scored: ScoredRows) -> Iterator[Term]:
        codes = groups_of(scored.rows.table, encoding, by).among(labels)
        if may_miss_groups:
            yield share_of(~np.isin(codes, present), len(encoding.treatments))
        averaging = Averaging(scored, instruments)
        yield from (averaging.term(choice, 1.0 * (codes == i)) for i, choice in choices)

    measured = scores.measured(terms, level)
    missed = next(measured).estimate.value if may_miss_groups else 0.0
    if missed > 0:
        warn(
            f"Some groups are too rare to be in the table's sample, and are left out: they "
            f"hold {number(100 * missed, 2)}% of the rows. Merge them with others."
        )
    limit = float(uplift_limit(scores.data))
    return GroupAverages(present, (_clipped(average, limit) for average in measured))


def _by_group(scores: Scores, question: GroupQuestion) -> Results:
    averages = scores.data.design.group_averages(scores, question)
    labels = [question.groups.labels[i] for i in averages.present]
    limit = float(uplift_limit(scores.data))
    results = []
    of_each_treatment = []
    for _ in scores.treatments():
        measured = [
            Measured(estimate, error.compact())
            for estimate, error in islice(averages.measured, len(labels))
        ]
        estimates = dict(zip(labels, (estimate for estimate, _ in measured), strict=True))
        if averages.need_errors:
            _warn_of_missing_errors(estimates)
        joint = jointly(scores, measured, limit)
        p_value = joint.p_value(averages.are_apart)
        results.append(Results(estimates, question.groups.name, p_value, joint.correlation()))
        of_each_treatment.append(measured)
    within_groups = [
        jointly(scores, group, limit).correlation()
        for group in zip(*of_each_treatment, strict=True)
    ]
    return by_treatment(scores.data.encoding.treatments, results, np.stack(within_groups))


def _warn_of_missing_errors(estimates: dict[Label, Estimate]) -> None:
    lacking = [
        label
        for label, estimate in estimates.items()
        if estimate.degrees_of_freedom < 1 or np.isnan(estimate.value)
    ]
    if lacking:
        warn(
            f"The group(s) {checks.show(lacking)} have no standard error: each has too few "
            "clusters or rows, or no lever."
        )
