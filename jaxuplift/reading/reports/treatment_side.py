"""A report as the treatment table, with a row for each cell that the encoding can tell apart."""

import dataclasses
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.arrays.values import pick
from jaxuplift.data import checks
from jaxuplift.data.labels import beyond, distinct, label_key, positions, unique
from jaxuplift.data.sampling import take
from jaxuplift.data.status import warn
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import check_same_treatments
from jaxuplift.reading.building import RawTable, build
from jaxuplift.reading.columns import FrameEncoding, encode, encoded_names
from jaxuplift.reading.matching import check_bands, matched, row_keys, unlisted_remedy
from jaxuplift.reading.populations import DROPPABLE, Given, spelled_once
from jaxuplift.reading.reports.absent import (
    Outcomes,
    absent_rate,
    with_absent_bands,
    with_absent_cells,
)
from jaxuplift.reading.reports.cells import Cells, refuse_used_bands
from jaxuplift.reading.reports.levels import TOTALS, UNKNOWN, describe, split_by
from jaxuplift.reading.reports.sums import Cut, Totals, summed
from jaxuplift.reading.reports.values import check_values, refuse_impossible
from jaxuplift.reading.reports.variance import rate_variance
from jaxuplift.reading.roles import listed
from jaxuplift.reading.series import read_labels

_STRAY = 0.1  # of the smallest listed population's rows: a holdout is seldom so much smaller


class _Places(NamedTuple):
    """What decides the cell of each of some rows."""

    x: np.ndarray  # the encoded features and controls that the report has
    population: np.ndarray  # a position among the labels of both tables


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
    used = [population, *(c.name for c in encoding.shared(encoding.columns + encoding.controls))]
    refuse_used_bands(report, used)
    in_both = [c for c in report.keys.columns if outcomes is not None and c in outcomes.columns]
    added = [c for c in listed([*report.bands, *in_both]) if c not in used]
    report = dataclasses.replace(report, by=(*used, *added))
    check_values(report, encoding)

    # Only to tell which rows the report lacks are the outcomes needed before `matched`.
    fills = absent_rate(report) is not None
    table = raw.get("outcomes") if added or fills else None
    labels, sides = _places(report, table, encoding, population)
    codes, rows = row_keys(*map(np.column_stack, sides)), None
    if table is not None and outcomes is not None:
        weight = checks.weights(table.weight.values, len(outcomes), table.weight.name)
        rows = Outcomes(outcomes, codes[1], np.asarray(weight))
        if fills:
            _check_unlisted(labels, sides[0], sides[1], encoding)

    first = np.unique(np.concatenate(codes), return_index=True)[1]
    cut = Cut(_cell_of_every_row(report, codes[0], rows, used), len(first), used, added)
    totals = summed(report, cut)
    if report.noise is not None and not report.shown.all():  # people of no band may be too many
        refuse_impossible(
            totals,
            kind,
            lambda bad: describe(report.keys, used, np.argmax(cut.cell == bad.argmax())),
            report.out_of,
        )
    totals = with_absent_cells(with_absent_bands(totals, report, cut, rows), report, cut, rows)
    known = totals.people > 0
    x, position = (np.concatenate(parts)[first[known]] for parts in zip(*sides, strict=True))
    populations = Given(labels[position], f"column {population!r} of the report")
    data = _built(raw, report, x, populations, pick(totals, known), encoding)
    return matched(data, raw.get("outcomes"), whole=not given.populations)


def _places(
    report: Cells, outcomes: RawTable | None, encoding: FrameEncoding, population: str
) -> tuple[np.ndarray, list[_Places]]:
    """The populations' labels, and the places of the shown rows and then of any outcomes."""
    keys, called = report.shown_keys(), f"Column {population!r} of the report (the population)"
    x = encode(encoding.shared(encoding.columns + encoding.controls), keys, "treatments")
    labels, codes = distinct(read_labels(keys, population, called), called)
    known = spelled_once(labels)
    sides = [_Places(x, positions(labels, known)[codes])]
    if outcomes is not None:
        labels, codes = distinct(*outcomes.population)
        known += unique(beyond(labels, known))
        x = np.hstack([part for part in (outcomes.x.values, outcomes.controls) if part is not None])
        sides.append(_Places(x[:, encoding.shared_columns()], positions(labels, known)[codes]))
    return np.array(known, object), sides


def _check_unlisted(
    labels: np.ndarray, report: _Places, outcomes: _Places, encoding: FrameEncoding
) -> None:
    """Labels and bands that the two tables write differently must not pass for unlisted ones."""
    placed = np.array([not UNKNOWN.search(label_key(label)) for label in labels])
    spare = ~np.isin(report.population, outcomes.population) & placed[report.population]
    is_listed = np.isin(outcomes.population, report.population)
    if spare.mean() >= DROPPABLE and not is_listed.all() and not encoding.populations:
        ours, theirs = (
            checks.show(labels[np.unique(codes)], 20)
            for codes in (report.population[spare], outcomes.population[~is_listed])
        )
        raise ValueError(
            f"The report's population(s) {ours} have no outcome rows, while the outcomes' {theirs} "
            "would count as unlisted. Spell them alike, or remove the former."
        )
    if is_listed.any():
        check_bands(encoding, outcomes.x[is_listed], report.x)
    rows, new = np.bincount(outcomes.population), np.unique(outcomes.population[~is_listed])
    if totals := [label for label in labels[new] if label_key(label) in TOTALS]:
        raise ValueError(f"The outcomes have a row of totals, {checks.show(totals)}. Remove it.")
    fewest = rows[outcomes.population[is_listed]].min(initial=len(is_listed))
    stray = new[(rows[new] < _STRAY * fewest) & placed[new]]
    if len(stray) and not encoding.populations:
        warn(
            f"The population(s) {checks.show(labels[stray], 20)} count as unlisted, but have only "
            f"{rows[stray].sum():,} outcome row(s). If they are mistyped or totals, mend them."
        )


def _cell_of_every_row(
    report: Cells, shown_cell: np.ndarray, outcomes: Outcomes | None, used: list[Any]
) -> np.ndarray:
    """The encoding has not met the rows that are not shown, so they go by their labels."""
    if report.shown.all():
        return shown_cell
    frames = [report.keys] if outcomes is None else [report.keys, outcomes.frame]
    labels = split_by([np.zeros(len(frame)) for frame in frames], frames, used)
    by_label = np.full(sum(map(len, frames)), -1)
    if outcomes is not None:
        by_label[labels[1]] = outcomes.cell
    by_label[labels[0][report.shown]] = shown_cell
    cell = by_label[labels[0]]
    cell[report.shown] = shown_cell
    return cell


def _built(
    raw: dict[str, RawTable],
    report: Cells,
    x: np.ndarray,
    population: Given,
    totals: Totals,
    encoding: FrameEncoding,
) -> SeparateLabels:
    rate = totals.treated / totals.people[:, None]
    if not encoding.populations and not np.ptp(rate, axis=0).any():
        raise ValueError(
            f"The uplift is not identified: every cell has the rate {rate[0].tolist()}."
            + unlisted_remedy(raw.get("outcomes"), distinct(*population)[0])
        )
    x, controls = np.hsplit(x, [len(encoded_names(encoding.shared(encoding.columns)))])
    table = RawTable(
        Given(x, "the report"),
        {name: Given(v, str(name)) for name, v in zip(report.treatments, rate.T, strict=True)},
        population,
        Given(totals.people, "the report's people"),
        controls=checks.on_device(controls) if controls.shape[1] else None,
    )
    data = build(raw | {"treatments": table}, encoding, counted=True)
    noise = checks.on_device(rate_variance(report, totals, encoding.kind == "doses"))
    data = data.map_annexes(lambda name, a: a._replace(noise=noise) if name == "treatments" else a)
    # A cell of a population that the encoding lacks has no weight, and must match no row.
    return take(data, {"treatments": np.asarray(data.tables()["treatments"].weight) > 0})
