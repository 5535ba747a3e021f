"""A geo test's plan, from a frame of the outcome's history."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.geo_tests import GeoTest
from jaxuplift.data import checks
from jaxuplift.data.labels import Label, beyond, positions
from jaxuplift.data.sampling import host_generator
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.panel.absent import inner_gaps, may_be_zero, rows_by_cell, zeros_of
from jaxuplift.designs.panel.grid import FEWEST_EARLIER, on_the_grid
from jaxuplift.designs.panel.kriging import fit_kriging
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.designs.panel.planning.backtests import SPARE_PERIODS, PastOutcome
from jaxuplift.designs.panel.planning.candidates import Brief
from jaxuplift.designs.panel.planning.forecast import forecast
from jaxuplift.numerics.tracing import host_only
from jaxuplift.reading.exports import refuse_repeated_totals
from jaxuplift.reading.frames import from_frames
from jaxuplift.reading.roles import listed
from jaxuplift.reading.series import required_frame

_MATTERS = 0.5  # of the standard error, as for the gaps in a test
_MOST_CANDIDATES = 100  # each takes a search and its backtests


def design(
    key: Array,
    history: Any,
    outcome: str,
    population: str | Sequence[str],
    period: str,
    *,
    periods: int | Sequence[int],
    share: float | Sequence[float] | None = None,
    regions: int | Sequence[int] | None = None,
    include: Sequence[Any] | None = None,
    exclude: Sequence[Any] | None = None,
    tiers: Sequence[float] | None = None,
    per_unit: float | None = None,
    absent: int | str | None = None,
    level: float = 0.95,
    power: float = 0.8,
) -> GeoTest:
    """Choose the regions of a geo test from their history, and say what it will be able to detect.

    It searches for the set that `lift` will measure best. The promised error comes from backtests,
    in which the same search sees only the periods before. Give `share` or `regions`, or with
    neither, `include` alone to judge a set of your own.

    Args:
        key: a JAX random key, for the search and the tiers.
        history: a frame with a total for each region and period, or with a row for each sale. It
            needs four periods more than the test, and no test may have run in it.
        outcome, population, period: its columns, as in `from_frames`.
        periods: the length of the test, or a list of lengths.
        share: the part of the outcome that the tested regions hold, or a list. It is met to within
            a tenth of itself.
        regions: in place of that, the number of regions to test, or a list.
        include: regions that must be tested.
        exclude: regions that must not be. They still serve as controls.
        tiers: levels of spend for a region's size, such as [1, 2, 4], which `response` needs. They
            are drawn by lot among tested regions of like size.
        per_unit: the return that you expect on each unit of spend, which gives the budget.
        absent: what a cell with no row means, as in `from_frames`.
        level: the coverage of the test's interval.
        power: the chance of detecting the smallest detectable lift.

    Returns:
        A `GeoTest`. Its `.table()` has a row for each combination of a size and a length.

    >>> import pandas as pd
    >>> sales = pd.DataFrame(ju.scenarios.PANELS["campaign"].draw(0, scale=0.1).outcomes)
    >>> test = ju.design(key, sales[sales.week < 18], "y", "region", "week", regions=10, periods=4)
    >>> len(test.tested), test.detectable > 2 * test.std_error
    (10, True)
    """
    host_only("design", key)
    checks.within([level, power], 0, 1, "level and power")
    lengths = [checks.whole_number(length, "periods") for length in listed(periods)]
    checks.within(lengths or 0, 0, np.inf, "periods")
    if per_unit is not None:
        checks.within(per_unit, 0, np.inf, "per_unit")
    levels = listed(tiers) or [1]
    checks.within(levels, 0, np.inf, "tiers")

    frame = required_frame(history, "history").to_native()
    data = from_frames(frame, None, outcome, None, population, [], period=period, absent=absent)
    past = _history_of(data, max(lengths))
    labels = data.encoding.populations
    included, excluded = _constraints(include, exclude, labels, _is_current(past, max(lengths)))
    is_known = past.recorded.sum(axis=1) >= FEWEST_EARLIER
    brief = Brief(
        PastOutcome(past.outcome[is_known], past.recorded[is_known]),
        tuple(labels[r] for r in np.flatnonzero(is_known)),
        included[is_known],
        excluded[is_known],
        levels,
        per_unit,
        level,
        power,
    )
    requests = [brief.wanted(*size) for size in _sizes(share, regions, int(included.sum()))]
    checks.refuse_past(_MOST_CANDIDATES, len(requests) * len(lengths), "candidates")
    candidates = tuple(
        brief.candidate(wanted, length, host_generator(key))
        for wanted in requests
        for length in lengths
    )
    best = min(candidates, key=lambda candidate: candidate.detectable)
    if absent is None:
        _check_gaps(brief, best)
    return dataclasses.replace(best, candidates=candidates)


def _history_of(data: SeparateLabels, length: int) -> PastOutcome:
    refuse_repeated_totals(data)
    recorded = rows_by_cell(data) > 0
    if panel_of(data).absent == 0:
        recorded |= zeros_of(recorded)
    if recorded.shape[1] < length + SPARE_PERIODS:
        raise ValueError(
            f"The history is too short: it has {recorded.shape[1]} periods, and a test of {length} "
            f"needs {length + SPARE_PERIODS}. Add earlier periods, or shorten the test."
        )
    return PastOutcome(
        on_the_grid(data, np.asarray(data.table_of("outcomes").label, float)), recorded
    )


def _is_current(history: PastOutcome, length: int) -> np.ndarray:
    """Whether a region has a past that `lift` can use, and records that have not ended."""
    recorded = history.recorded
    return (recorded.sum(axis=1) >= FEWEST_EARLIER) & (recorded[:, -length:].sum(axis=1) > 0)


def _constraints(
    include: Any, exclude: Any, labels: tuple[Label, ...], is_current: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each region must be tested, and whether it must not."""

    def marks(given: Any, name: str) -> np.ndarray:
        if unknown := beyond(listed(given), labels):
            raise ValueError(
                f"{name}= has region(s) that the history lacks: {checks.show(unknown)}. It has "
                f"{checks.show(labels)}."
            )
        return np.isin(np.arange(len(labels)), positions(listed(given), labels))

    included = marks(include, "include")
    excluded = marks(exclude, "exclude")
    faults = {"also in exclude=": excluded, "without recent records, or a past": ~is_current}
    for fault, is_faulty in faults.items():
        if np.any(included & is_faulty):
            regions = (labels[r] for r in np.flatnonzero(included & is_faulty))
            raise ValueError(f"The region(s) {checks.show(regions)} of include= are {fault}.")
    return included, excluded | ~is_current


def _sizes(share: Any, regions: Any, included: int) -> list[tuple[float | None, int | None]]:
    """A share or a count for each."""
    shares = listed(share)
    counts = listed(regions)
    if shares and counts:
        raise ValueError("Give share= or regions=, and not both.")
    if shares:
        checks.within(shares, 0, 1, "share")
        return [(float(one), None) for one in shares]
    if not (counts or included):
        raise ValueError("Say how much to test, with share= or regions=, or name it in include=.")
    return [(None, checks.whole_number(count, "regions")) for count in counts or [included]]


def _check_gaps(brief: Brief, test: GeoTest) -> None:
    """Ask for `absent=` if some gaps may well be zeros, and that would change the promise."""
    outcome, recorded = brief.history
    gaps = inner_gaps(recorded)
    if not gaps.any():
        return
    kriging = fit_kriging(outcome, outcome, 1.0 * recorded, np.zeros_like(recorded))
    zeros = gaps & may_be_zero(outcome, recorded, kriging)
    is_tested = np.isin(np.arange(len(outcome)), positions(test.tested, brief.labels))
    as_missing, as_zeros = (
        forecast(outcome, cells, test.periods).relative_error(is_tested)
        for cells in (recorded, recorded | zeros)
    )
    if abs(as_zeros - as_missing) > _MATTERS * as_missing:
        regions = (brief.labels[r] for r in np.flatnonzero(zeros.any(axis=1)))
        raise ValueError(
            f"{zeros.sum():,} cell(s) have no row, in the region(s) {checks.show(regions)}, whose "
            "outcome may well be 0. The test's error depends on what they are. Pass absent=0 if "
            'the export leaves out its zeros, or absent="missing" if they were lost.'
        )
