"""What makes data a panel: the period as a stratum of its own kind, and the tested cells."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Stratum, require_columns
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import Known
from jaxuplift.designs.panel.absent import check_absent, rows_by_cell, zero_cells
from jaxuplift.designs.panel.grid import cells_of_rows, grid_of
from jaxuplift.designs.panel.launches import marks_in_file, tested_cells
from jaxuplift.designs.panel.options import panel_of
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import as_columns
from jaxuplift.reading.exports import (
    check_declared_zeros,
    refuse_other_outcomes,
    refuse_repeated_totals,
    refuse_total_region,
)
from jaxuplift.reading.marks import check_marks_agree, read_marks
from jaxuplift.reading.periods import timeline, with_local_days
from jaxuplift.reading.populations import are_nested
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.stages.rates.result import Rates


def with_period(encoding: Known, period: Any, region: Any, tested: Any) -> Known:
    """The encoding of a panel, if it is one. One that is not new must be one already."""
    if period is None and not encoding.is_panel:
        if tested is not None:
            raise ValueError("tested= marks the cells of a panel, so it needs period=.")
        return encoding
    if not encoding.populations:
        encoding = dataclasses.replace(encoding, strata=(Stratum(period, role="period"),))
    elif not encoding.is_panel or period not in (None, encoding.strata[0].name):
        raise ValueError(
            f"period= is {period!r}, unlike in the encoding or the rates. Give the same period= "
            "where those are made."
        )
    tested = encoding.tested if tested is None else tested
    return dataclasses.replace(encoding, region=region, tested=tested)


def check_declarations(rows: Any, absent: Any, is_panel: bool) -> None:
    if not isinstance(rows, str) or rows not in ("counted", "fixed"):
        raise ValueError(f'rows= takes "counted" or "fixed", not {rows!r:.80}.')
    if absent is not None and (np.ndim(absent) or absent is False or absent not in (0, "missing")):
        raise ValueError(f'absent= takes 0 or "missing", not {absent!r:.80}.')
    if absent is not None and not is_panel:
        raise ValueError("absent= is about the cells of a panel, so it needs period=.")


def on_one_timeline(
    frames: Mapping[str, nw.DataFrame], side: Cells | Rates | None, encoding: Known
) -> tuple[dict[str, nw.DataFrame], Cells | None, Known]:
    """The frames, any report, and the encoding, which if it is new gets all periods in order.

    It also refuses whatever can be told before any cell is built.
    """
    report, rates = (side, None) if isinstance(side, Cells) else (None, side)
    tables = {**frames, **({"report": report.keys} if report else {})}
    if rates is not None and marks_in_file(rates, encoding) is None:
        rates = None
    if encoding.tested is not None and rates is None:
        present = dict.fromkeys(column for table in tables.values() for column in table.columns)
        require_columns([encoding.tested], present, "Each table", " tested= needs it in one.")
    region: Any = encoding.region
    (periods,) = encoding.strata
    tables = with_local_days(tables, periods.name, periods.levels)
    levels = timeline(tables, region, periods.name, periods.levels, isinstance(side, Rates))
    regions = [table.get_column(region).n_unique() for table in tables.values()]
    cells = max(len(encoding.populations), *regions) * len(levels)
    checks.refuse_past(checks.MAX_CELLS, cells, "cells, counting every region in every period,")
    if not encoding.populations:
        periods = dataclasses.replace(periods, levels=levels)
        encoding = dataclasses.replace(encoding, strata=(periods,))
    if report:
        report = dataclasses.replace(report, keys=tables.pop("report"))
    check_marks_agree(tables | ({"report": report.shown_keys()} if report else {}), rates, encoding)
    return tables, report, encoding


def with_tested_cells(
    data: SeparateLabels, frames: Mapping[str, nw.DataFrame], unlisted: Sequence[str] | None
) -> SeparateLabels:
    """Mark each table's rows. The outcomes get no marks if the budget is always on.

    Data with a new encoding must be a whole panel. `unlisted` are then the features by default, and
    otherwise None.
    """
    host_only("Reading a panel", data)
    encoding = data.encoding
    marks = {name: read_marks(frame, encoding.tested, name) for name, frame in frames.items()}
    _check_clusters(data)
    refuse_total_region(data)
    data = dataclasses.replace(data, clusters=0, nested=False)
    data = data.map(lambda _, table: table._replace(cluster=None))
    if data.treatments is not None and not data.has_cells:
        exposed = as_columns(np.asarray(data.treatments.label)).any(axis=1)
        data = _marked(
            data, "treatments", exposed if encoding.tested is None else marks["treatments"]
        )
    if data.outcomes is None or (data.treatments is None and data.rates is None):
        if data.has_cells:
            refuse_other_outcomes(data, unlisted or ())
        return data

    refuse_repeated_totals(data)
    tested = tested_cells(data, marks["outcomes"])
    cells = cells_of_rows(data, "outcomes")
    data = _marked(data, "outcomes", None if tested is None else tested.ravel()[cells])
    if panel_of(data).absent == 0:
        check_declared_zeros(data)
    if unlisted is not None:
        refuse_other_outcomes(data, unlisted)
        grid_of(data, zero_cells(data))
        if rows_by_cell(data).max() == 1:  # customers' gaps matter only to `lift`, which asks
            check_absent(data)
    return data


def _marked(data: SeparateLabels, name: str, marks: Any) -> SeparateLabels:
    marks = None if marks is None else checks.on_device(marks, bool)
    return data.with_fields(name, tested=marks)


def _check_clusters(data: SeparateLabels) -> None:
    """Regions are the units, which covers any cluster within one."""
    tables = [table for table in data.tables().values() if table.cluster is not None]
    kept = [(table, np.asarray(table.weight) > 0) for table in tables]
    if tables and not are_nested(
        [np.asarray(table.cluster)[rows] for table, rows in kept],
        [np.asarray(table.population)[rows] for table, rows in kept],
    ):
        raise ValueError(
            "On a panel the regions are the independent units, but some clusters span several. "
            "Leave out cluster=, or pass that column as population=."
        )
