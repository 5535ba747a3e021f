"""A report as the treatment table, with a row for each cell that the encoding can tell apart."""

import dataclasses

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import distinct, positions, unique
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.reading.building import RawTable, build
from jaxuplift.reading.columns import FrameEncoding, encode
from jaxuplift.reading.matching import matched
from jaxuplift.reading.populations import Given
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.sums import summed
from jaxuplift.reading.series import read, read_labels


def with_cells(
    raw: dict[str, RawTable],
    outcomes: nw.DataFrame | None,
    report: Cells,
    encoding: FrameEncoding,
    population: str,
) -> SeparateLabels:
    kind = "doses" if report.noise is None else encoding.kind
    described = dataclasses.replace(encoding, treatments=report.treatments, kind=kind)
    if encoding.populations:
        check_same_treatments(encoding, described)
    called = f"Column {population!r} of the treatments (the population)"
    populations = read_labels(report.keys, population, called)
    labels, codes = distinct(populations, called)
    spelled = positions(labels, labels if len(labels) == 2 else unique(labels))
    x, controls = (
        encode(described.shared(part), report.keys, "treatments")
        for part in (described.columns, described.controls)
    )
    finer = [
        np.unique(read(report.keys.get_column(column)).values, return_inverse=True)[1]
        for column in report.keys.columns
        if outcomes is not None
        and column in outcomes.columns
        and column not in {population, *described.sources()}
    ]
    used = np.column_stack([x, controls, spelled[codes]])
    rows, rate, variance, people = summed(
        report, used, np.reshape(finer, (-1, len(used))).T, kind == "doses"
    )
    if not encoding.populations and not np.ptp(rate, axis=0).any():
        raise ValueError(
            f"The uplift is not identified: every cell has the rate {rate[0].tolist()}."
        )
    table = RawTable(
        Given(x[rows], "the report"),
        {name: Given(column, name) for name, column in zip(report.treatments, rate.T, strict=True)},
        Given(populations[rows], called),
        Given(people, "the report's people"),
        controls=checks.on_device(controls[rows]) if controls.shape[1] else None,
    )
    data = build(raw | {"treatments": table}, described, counted=True)
    noise = checks.on_device(variance)
    return matched(
        data.map_annexes(lambda name, a: a._replace(noise=noise) if name == "treatments" else a)
    )
