"""A report as the treatment table, with a row for each cell that the encoding can tell apart."""

import dataclasses
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import distinct
from jaxuplift.data.sampling import take
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.designs.panel.launches import marks_by_cell
from jaxuplift.numerics.values import pick
from jaxuplift.reading.building import RawTable, build
from jaxuplift.reading.columns import FrameEncoding, encoded_names
from jaxuplift.reading.marks import read_marks
from jaxuplift.reading.matching import matched, unlisted_remedy
from jaxuplift.reading.populations import Given
from jaxuplift.reading.reports.absent import (
    with_absent_bands,
    with_absent_cells,
)
from jaxuplift.reading.reports.cells import Cells, refuse_used_bands
from jaxuplift.reading.reports.places import Cut, cut_into_cells
from jaxuplift.reading.reports.sums import Totals, summed
from jaxuplift.reading.reports.values import check_sums, check_values, largest_noise
from jaxuplift.reading.reports.variance import rate_variance
from jaxuplift.reading.roles import listed

_FALSE_LAUNCH = 0.01  # the chance that the noise in some cell of a panel passes for an exposure


def with_cells(
    raw: dict[str, RawTable],
    outcomes: nw.DataFrame | None,
    report: Cells,
    given: FrameEncoding,
    population: str,
) -> SeparateLabels:
    kind = "doses" if report.noise is None else given.kind
    encoding = dataclasses.replace(given, treatments=report.treatments, kind=kind)
    if given.populations:
        check_same_treatments(given, encoding)
    placing = [population, *(stratum.name for stratum in encoding.strata)]
    shared = encoding.shared(encoding.columns + encoding.controls)
    used = listed([*placing, *(column.name for column in shared)])
    refuse_used_bands(report, used)
    in_both = [c for c in report.keys.columns if outcomes is not None and c in outcomes.columns]
    added = [c for c in listed([*report.bands, *in_both]) if c not in used]
    report = dataclasses.replace(report, by=(*used, *added))
    check_values(report, encoding)

    both = None if outcomes is None else (outcomes, raw["outcomes"])
    cut = cut_into_cells(report, both, encoding, used, added)
    totals = summed(report, cut)
    check_sums(totals, report, cut, kind)
    totals = with_absent_cells(with_absent_bands(totals, report, cut), report, cut)

    known = totals.people > 0
    labels = [
        Given(of_cells[known], f"column {column!r} of the report")
        for column, of_cells in zip(placing, cut.labels, strict=True)
    ]
    tested = _tested(report, cut, totals, encoding.tested) if encoding.is_panel else None
    data = _built(raw, report, cut.x[known], labels, *pick((totals, tested), known), encoding)
    return matched(data, raw.get("outcomes"), whole=not given.populations)


def _tested(report: Cells, cut: Cut, totals: Totals, column: Any) -> np.ndarray | None:
    """Each cell's mark, or with no such column, whether it was exposed beyond any added noise."""
    if column is None:
        return np.any(np.abs(totals.treated) > largest_noise(totals, _FALSE_LAUNCH), axis=1)
    marks = read_marks(report.shown_keys(), column, "report")
    return (
        None if marks is None else marks_by_cell(marks, cut.cell[report.shown], cut.cells, column)
    )


def _built(
    raw: dict[str, RawTable],
    report: Cells,
    x: np.ndarray,
    labels: list[Given],
    totals: Totals,
    tested: np.ndarray | None,
    encoding: FrameEncoding,
) -> SeparateLabels:
    rate = totals.treated / totals.people[:, None]
    if not encoding.populations and not np.ptp(rate, axis=0).any():
        raise ValueError(
            f"The uplift is not identified: every cell has the rate {rate[0].tolist()}."
            + unlisted_remedy(raw.get("outcomes"), distinct(*labels[0])[0])
        )
    x, controls = np.hsplit(x, [len(encoded_names(encoding.shared(encoding.columns)))])
    table = RawTable(
        Given(x, "the report"),
        {name: Given(v, str(name)) for name, v in zip(report.treatments, rate.T, strict=True)},
        labels[0],
        Given(totals.people, "the report's people"),
        controls=checks.on_device(controls) if controls.shape[1] else None,
        strata=tuple(labels[1:]),
    )
    data = build(raw | {"treatments": table}, encoding, counted=True)
    population = np.asarray(data.table_of("treatments").population)
    noise = checks.on_device(rate_variance(report, totals, population, encoding.kind == "doses"))
    marks = None if tested is None else checks.on_device(tested, bool)
    data = data.with_fields("treatments", noise=noise, tested=marks)
    # A cell of a population that the encoding lacks has no weight, and must match no row.
    return take(data, {"treatments": np.asarray(data.table_of("treatments").weight) > 0})
