"""The parts of a panel that a question names: its periods up to one, and groups of its cells."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxuplift.answers.effects.groups import Groups, groups_of
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import beyond, in_order, iso_moment, label_of, positions, unique
from jaxuplift.data.tables import Data, SeparateLabels
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.options import RegionColumn, panel_of


def periods_of(encoding: Encoding) -> list[Any]:
    """Their labels, as dates if that is what they are."""
    labels = encoding.strata[0].levels
    moments = [moment for label in labels if (moment := iso_moment(str(label)))]
    if len(moments) < len(labels):
        return [*labels]
    are_days = all(moment.time() == datetime.time() for moment in moments)
    return [moment.date() if are_days else moment for moment in moments]


def up_to(data: Data, until: Any) -> Data:
    """The data, of which only the periods through `until` are read."""
    sample = data.sample
    periods = periods_of(data.encoding)
    count = _periods_through(until, periods)
    outcomes = sample.table_of("outcomes")
    assert outcomes.strata is not None
    is_tested = slice(None) if outcomes.tested is None else np.asarray(outcomes.tested, bool)
    launch = np.asarray(outcomes.strata)[is_tested, 0].min()
    if count <= launch:
        raise ValueError(f"until={until!r} is before the test, which began in {periods[launch]}.")
    design: Any = panel_of(sample)
    return data.with_design(dataclasses.replace(design, periods=count))


def _periods_through(until: Any, periods: list[Any]) -> int:
    label = label_of(until)
    moment = iso_moment(str(label).replace("/", "-"))
    if moment and isinstance(periods[0], datetime.date):
        is_day = moment.time() == datetime.time()  # which counts to its end
        moments = np.array([*periods, moment], "datetime64[D]" if is_day else "datetime64[us]")
        return int(np.sum(moments[:-1] <= moments[-1]))
    position = positions([label], map(label_of, periods))[0]
    if position >= 0:
        return int(position) + 1
    are_numbers = all(isinstance(value, int | float) for value in (label, *periods))
    if are_numbers and periods == sorted(periods):
        return sum(period <= label for period in periods)
    raise ValueError(
        f"until={until!r} is not a period. Write it as they are: they run from "
        f"{str(periods[0])!r} to {str(periods[-1])!r}."
    )


def groups_of_cells(data: SeparateLabels, grid: Grid, by: Any) -> Groups:
    """Their codes are regions by periods, and -1 in a cell of no group."""
    encoding = data.encoding
    everywhere = np.ones(grid.size.shape, int)
    if isinstance(by, Mapping) or hasattr(by, "iloc"):
        column = _from_labels(dict(by), encoding)
        return Groups("group", [*column.labels], everywhere * np.array(column.codes)[:, None])
    if not isinstance(by, str | int):
        raise ValueError("by= takes the name of a column, or a dict of labels by region.")
    if by == encoding.strata[0].name:
        return Groups(str(by), periods_of(encoding), everywhere * grid.periods)
    columns = {column.name: column for column in reversed(panel_of(data).columns)}
    if by in columns:
        codes = np.array(columns[by].codes)[:, None]
        return Groups(str(by), [*columns[by].labels], everywhere * codes)
    known = dict.fromkeys([encoding.region, encoding.strata[0].name, *columns, *encoding.sources()])
    if by not in known:
        raise ValueError(
            f"by={by!r} is no column with one label for each region. There are {checks.show(known)}"
            ". You can also pass a dict of labels by region."
        )
    groups = groups_of(data.outcome_table(), encoding, by)
    of_cells = grid.labelled(groups.codes)
    if of_cells is None:
        raise ValueError(
            f"by={by!r} differs within a region and period, whose lift is measured as a whole. For "
            "the uplift of such groups, see average_uplift(by=)."
        )
    return groups._replace(codes=of_cells)


def _from_labels(by_region: dict[Any, Any], encoding: Encoding) -> RegionColumn:
    regions = positions(by_region, encoding.populations)
    if np.any(regions < 0):
        unknown = beyond([*by_region], encoding.populations)
        raise ValueError(f"by= has region(s) that the data lack: {checks.show(unknown)}.")
    labels = unique(label for label in in_order(map(label_of, by_region.values())) if label != "")
    codes = np.full(len(encoding.populations), -1)
    codes[regions] = positions(by_region.values(), labels)
    return RegionColumn("group", tuple(labels), tuple(codes.tolist()))
