"""The periods of a panel's tables, on one timeline."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label, beyond, distinct, label_key, label_of, positions, unique
from jaxuplift.reading.reports.levels import TOTALS
from jaxuplift.reading.series import read_labels
from jaxuplift.reading.time_order import times_of, unclear_order

# The ratio of two tables' usual steps. Months of 28 and 31 days stay below it, and fortnights
# against months do not.
_OTHER_STEP = 1.4
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)([T ]\d.*)?")
_LAST_WEEKS = 52, 53


def called(period: Label, table: str) -> str:
    return f"Column {period!r} of the {table} (the period)"


def _as_written(label: Label) -> datetime.datetime | None:
    """The moment that a label names with its year first, in its own time zone if it has one."""
    parts = _DATE.fullmatch(str(label).strip())
    if not parts:
        return None
    year, month, day, time = parts.groups("")
    try:
        return datetime.datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{time}")
    except ValueError:
        return None


def with_local_days(
    frames: Mapping[str, nw.DataFrame], period: Any, known: Sequence[Label]
) -> dict[str, nw.DataFrame]:
    """If every period is a whole day, each table's are dates, whatever their zone or separator.

    Other moments are compared as instants.
    """
    labels = {}
    moments = {}
    for table, frame in frames.items():
        labels[table] = frame.get_column(period).drop_nulls().unique().to_list()
        checks.refuse_past(checks.MAX_PERIODS, len(labels[table]), "periods")
        moments[table] = [m for label in labels[table] if (m := _as_written(label))]
    of_known = [moment for label in known if (moment := _as_written(label))]
    everything = sum(moments.values(), of_known)
    spellings = sum(labels.values(), [*known])
    if len(everything) < len(spellings) or all("/" in str(label) for label in spellings):
        return dict(frames)
    if any(moment.time() != datetime.time() for moment in everything):
        _check_zones(moments, period)
        return dict(frames)

    def as_days(table: str, column: nw.Series) -> nw.Series:
        if column.dtype == nw.Datetime:
            return column.dt.replace_time_zone(None)
        days = {k: m.date().isoformat() for k, m in zip(labels[table], moments[table], strict=True)}
        if all(str(label) == day for label, day in days.items()):
            return column
        return nw.new_series(period, [*map(days.get, column)], backend=column.implementation)

    return {
        t: frame.with_columns(as_days(t, frame.get_column(period))) for t, frame in frames.items()
    }


def _check_zones(moments: Mapping[str, list[datetime.datetime]], period: Label) -> None:
    """A time with no zone is read as UTC, which must not hide that it is the other's local time."""
    everything = [moment for of_table in moments.values() for moment in of_table]
    local = {moment.replace(tzinfo=None) for moment in everything if moment.utcoffset()}
    if local & {moment for moment in everything if moment.tzinfo is None}:
        raise ValueError(
            f"Column {period!r} (the period) has a time zone in one table and none in the other, "
            "whose times may be local or UTC. Give both a zone, with .dt.tz_localize in pandas."
        )


def timeline(
    frames: Mapping[str, nw.DataFrame],
    region: Any,
    period: Any,
    known: Sequence[Label],
    of_rates: bool,
) -> tuple[Label, ...]:
    """The labels of all the tables from first to last. The treatment side is the last of them.

    An encoding's `known` periods are in order already. Those `of_rates` are the treatment side.
    """
    sides = []
    declared = known
    for table, frame in frames.items():
        once = frame.get_column(period).drop_nulls().unique().to_frame()
        name = called(period, table)
        sides.append(unique(distinct(read_labels(once, period, name), name)[0]))
        totals = [label for label in sides[-1] if label_key(label) in TOTALS]
        if totals:
            raise ValueError(f"{name} has rows of totals, {checks.show(totals)}. Remove them.")
        declared = _declared_order(frame.get_column(period)) or declared
    if not declared:
        _check_new_year(next(iter(frames.values())), region, period, name)
    if of_rates:
        sides.append([*known])
    new = beyond(sides[-1], sides[0])
    if len(new) == len(sides[-1]):
        raise _cut_differently(sides[0], sides[-1])
    labels = [*sides[0], *new]
    times = times_of(labels, name, declared)
    order = sorted(range(len(labels)), key=times.__getitem__)
    in_time = tuple(labels[i] for i in order)
    _check_cut_alike(sides[0], sides[-1], in_time, np.array([times[i][-1] for i in order]))
    return in_time


def _declared_order(column: nw.Series) -> list[Label]:
    """That of an ordered category, but not the alphabet's, with "week 10" before "week 2"."""
    if isinstance(column.dtype, nw.Enum):
        levels = [*column.dtype.categories]
    elif column.implementation.is_pyarrow() and nw.is_ordered_categorical(column):
        levels = column.to_arrow().dictionary.to_pylist()
    else:
        return []
    is_alphabetical = all(isinstance(level, str) for level in levels) and levels == sorted(levels)
    has_digits = any(character.isdigit() for character in str(levels))
    return [] if is_alphabetical and has_digits else [*map(label_of, levels)]


def _check_new_year(frame: nw.DataFrame, region: Any, period: Any, name: str) -> None:
    """A whole year of week numbers has no jump. Only its rows show that it began in mid-year."""
    weeks = frame.get_column(period)
    if not weeks.dtype.is_integer() or weeks.max() not in _LAST_WEEKS:
        return
    regions = frame.get_column(region)
    of_one_region = weeks.filter(regions == regions[0]).unique(maintain_order=True).to_numpy()
    jumps = np.diff(of_one_region.astype(int))[np.diff(of_one_region) != 1]
    if len(of_one_region) >= weeks.max() and len(jumps) == 1 and jumps[0] < 0:
        raise unclear_order(
            of_one_region.tolist(), name, "weeks that start again at 1, as in a new year"
        )


def _check_cut_alike(
    ours: list[Label], theirs: list[Label], in_time: Sequence[Label], times: np.ndarray
) -> None:
    """Days in the outcomes and weeks in a report must not pass for days with no delivery."""
    places = [np.sort(positions(labels, in_time)) for labels in (ours, theirs)]
    start = max(of_table[0] for of_table in places)
    end = min(of_table[-1] for of_table in places)
    shared = [of_table[(of_table >= start) & (of_table <= end)] for of_table in places]
    if len(shared[0]) == len(shared[1]) == len(np.union1d(*shared)):
        return
    # Text with several numbers counts anew in each year, so those steps are negative.
    steps = [
        np.median(np.abs(np.diff(times[of_table]))) for of_table in places if len(of_table) > 1
    ]
    in_common = len(np.intersect1d(*shared)) / min(map(len, shared))
    if max(steps) >= _OTHER_STEP * min(steps) or in_common <= 0.5:
        raise _cut_differently(ours, theirs)


def _cut_differently(ours: list[Label], theirs: list[Label]) -> ValueError:
    return ValueError(
        "The periods are cut differently in the two tables, or spelled so: the outcomes have "
        f"{checks.show(ours, 4)} and the treatments {checks.show(theirs, 4)}. Parse both as dates "
        "in one time zone, and add them up to the same days or weeks. If a period had no delivery, "
        "list it with a 0."
    )
