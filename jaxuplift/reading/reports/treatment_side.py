"""A report as the treatment table, with a row for each cell that the encoding can tell apart."""

import dataclasses
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.arrays.values import pick
from jaxuplift.data import checks
from jaxuplift.data.labels import distinct, positions, unique
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.reading.building import RawTable, build
from jaxuplift.reading.columns import FrameEncoding, encode, encoded_names
from jaxuplift.reading.matching import matched, row_keys
from jaxuplift.reading.populations import Given
from jaxuplift.reading.reports.cells import Cells, refuse_used_bands
from jaxuplift.reading.reports.levels import split_by
from jaxuplift.reading.reports.sums import Cut, Totals, summed
from jaxuplift.reading.reports.values import refuse_impossible
from jaxuplift.reading.reports.variance import rate_variance
from jaxuplift.reading.roles import listed
from jaxuplift.reading.series import read_labels


class _Places(NamedTuple):
    """What decides the cell of each of some rows."""

    x: np.ndarray  # the encoded features and controls that the report has
    population: np.ndarray  # labels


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
    columns = encoding.shared(encoding.columns + encoding.controls)
    used = [population, *(column.name for column in columns)]
    refuse_used_bands(report, used)
    in_both = [c for c in report.keys.columns if outcomes is not None and c in outcomes.columns]
    added = [c for c in listed([*report.bands, *in_both]) if c not in used]
    report = dataclasses.replace(report, by=(*used, *added))
    if report.noise is not None:
        refuse_impossible(report, kind == "doses")

    keys, called = report.shown_keys(), f"Column {population!r} of the report (the population)"
    places = _Places(encode(columns, keys, "treatments"), read_labels(keys, population, called))
    labels, codes = distinct(places.population, called)
    spelled = positions(labels, labels if len(labels) == 2 else unique(labels))
    (shown_cell,) = row_keys(np.column_stack([places.x, spelled[codes]]))
    cell = _cell_of_every_row(report, shown_cell, used)
    totals = summed(report, Cut(cell, shown_cell.max() + 1, added))
    known = totals.people > 0
    places = pick(places, np.unique(shown_cell, return_index=True)[1][known])
    return matched(_built(raw, report, places, pick(totals, known), encoding, called))


def _cell_of_every_row(report: Cells, shown_cell: np.ndarray, used: list[Any]) -> np.ndarray:
    """The encoding has not met the rows that are not shown, so they go by their labels."""
    if report.shown.all():
        return shown_cell
    (labels,) = split_by([np.zeros(len(report.keys))], [report.keys], used)
    by_label = np.full(len(labels), -1)
    by_label[labels[report.shown]] = shown_cell
    cell = by_label[labels]
    cell[report.shown] = shown_cell
    return cell


def _built(
    raw: dict[str, RawTable],
    report: Cells,
    cells: _Places,
    totals: Totals,
    encoding: FrameEncoding,
    called: str,
) -> SeparateLabels:
    rate = totals.treated / totals.people[:, None]
    if not encoding.populations and not np.ptp(rate, axis=0).any():
        raise ValueError(
            f"The uplift is not identified: every cell has the rate {rate[0].tolist()}."
        )
    x, controls = np.hsplit(cells.x, [len(encoded_names(encoding.shared(encoding.columns)))])
    table = RawTable(
        Given(x, "the report"),
        {name: Given(v, str(name)) for name, v in zip(report.treatments, rate.T, strict=True)},
        Given(cells.population, called),
        Given(totals.people, "the report's people"),
        controls=checks.on_device(controls) if controls.shape[1] else None,
    )
    data = build(raw | {"treatments": table}, encoding, counted=True)
    variance = 0 * rate if report.noise is None else rate_variance(totals, encoding.kind == "doses")
    noise = checks.on_device(variance)
    return data.map_annexes(lambda name, a: a._replace(noise=noise) if name == "treatments" else a)
