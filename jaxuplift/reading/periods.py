"""Periods in the order of time, and whether two tables cut them alike."""

import re
from collections.abc import Sequence

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label, beyond, distinct, fold, iso_moment, positions, unique
from jaxuplift.reading.populations import Given

# The ratio of two tables' usual steps. Months of 28 and 31 days stay below it, and fortnights
# against months do not.
_OTHER_STEP = 1.4
_YEARS = range(1000, 3000)


def in_time(labels: Sequence[Label], name: str) -> list[Label]:
    """The labels from first to last."""
    times = _times(labels, name)
    return [labels[i] for i in sorted(range(len(labels)), key=times.__getitem__)]


def _times(labels: Sequence[Label], name: str) -> list[tuple[float, ...]]:
    """Numbers, ISO dates, or text that counts, such as "week 7" and "2024-W07"."""
    texts = [str(label) for label in labels]
    if all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts):
        return [(float(text),) for text in texts]
    if all(moments := [*map(iso_moment, texts)]):
        return [(seconds,) for seconds in np.array(moments, "M8[us]").astype(float) / 1e6]
    numbers = [tuple(map(float, re.findall(r"\d+", text))) for text in texts]
    alike = len({re.sub(r"\d+", "0", fold(text)) for text in texts}) == 1
    if alike and all(len(own) == 1 or (own and own[0] in _YEARS) for own in numbers):
        return numbers
    raise ValueError(
        f"{name} has the labels {checks.show(labels)}, whose order in time is not clear. Parse "
        "them as dates, giving their format, or number them."
    )


def periods_of(column: Given) -> list[Label]:
    labels = unique(distinct(*column)[0])
    checks.refuse_past(checks.MAX_PERIODS, len(labels), "periods")
    return in_time(labels, column.name)


def check_cut_alike(ours: list[Label], theirs: list[Label]) -> None:
    """Days in the outcomes and weeks in a report must not pass for days with no delivery."""
    if len(beyond(theirs, ours)) < len(theirs):
        everything = in_time([*ours, *beyond(theirs, ours)], "The period")
        times = np.array([own[-1] for own in _times(everything, "The period")])
        places = [positions(labels, everything) for labels in (ours, theirs)]
        start, end = max(own[0] for own in places), min(own[-1] for own in places)
        shared = [own[(own >= start) & (own <= end)] for own in places]
        if len(shared[0]) == len(shared[1]) == len(np.union1d(*shared)):
            return
        # Text with several numbers counts anew in each year, so those steps are negative.
        steps = [np.median(np.abs(np.diff(times[own]))) for own in places if len(own) > 1]
        in_common = len(np.intersect1d(*shared)) / min(map(len, shared))
        if max(steps) < _OTHER_STEP * min(steps) and in_common > 0.5:
            return
    raise ValueError(
        f"The periods are cut differently in the two tables: the outcomes have "
        f"{checks.show(ours, 4)} and the treatments {checks.show(theirs, 4)}. Add both up to the "
        "same days or weeks, with the same labels and time zone. If a period had no delivery, "
        "list it with a 0."
    )
