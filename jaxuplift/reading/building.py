"""Checked data, from the columns that `separate_labels` and `from_frames` have picked out."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuplift.data import checks, treatments
from jaxuplift.data.design import Design, TreatmentSide
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label
from jaxuplift.data.tables import SeparateLabels, Table, check_complete
from jaxuplift.designs.panel.design import Panel
from jaxuplift.designs.pooled import Pooled
from jaxuplift.designs.stratified import Stratified
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.reading.populations import POPULATIONS, Given, are_nested, cluster_codes, label_codes
from jaxuplift.reading.strata import check_variation, strata_codes, with_units
from jaxuplift.sources.treatment_sides import RatesFile, ReportCells, TreatmentRows
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import CellRates


class RawTable(NamedTuple):
    """One table's columns. Only x and the controls are encoded already."""

    x: Given
    labels: dict[Label, Given]  # the outcome, or each treatment column by its name
    population: Given
    weight: Given
    cluster: Given | None = None
    controls: Any = None
    strata: tuple[Given, ...] = ()  # in the order of the encoding


def check_encoding(encoding: Encoding) -> None:
    if not isinstance(encoding, Encoding):
        raise ValueError("encoding must be the .encoding of earlier data or of a model.")


def build(
    raw: dict[str, RawTable],
    encoding: Encoding,
    rates: Rates | None = None,
    *,
    counted: bool = False,
) -> SeparateLabels:
    """An encoding with no populations yet is a new one: it learns them, and the data must be whole.

    If the treatment table is `counted`, its rows are cells and its labels are their rates.
    """
    first = not encoding.populations
    of_cells = counted or (rates is not None and isinstance(rates.model, CellRates))
    labels, populations = label_codes(
        [table.population for table in raw.values()],
        encoding.populations,
        POPULATIONS,
        of_cells=of_cells,
        of_report=counted,
        may_lack=encoding.omits_small_groups,
    )
    encoding = dataclasses.replace(encoding, populations=labels)
    strata: dict[str, Any] = {}
    if encoding.strata:
        columns = {name: table.strata for name, table in raw.items()}
        encoding, populations, levels = strata_codes(
            columns, populations, encoding, of_cells=of_cells, of_report=counted, is_new=first
        )
        strata = {n: checks.on_device(v, np.int32) for n, v in zip(raw, levels, strict=True)}
    given = {name: table.cluster for name, table in raw.items() if table.cluster is not None}
    count, codes = cluster_codes([*given.values()]) if given else (0, [])
    clusters = dict(zip(given, codes, strict=True))

    tables = {}
    dropped = 0.0
    for (name, table), population in zip(raw.items(), populations, strict=True):
        x = checks.narrow(*table.x)
        if name == "outcomes":
            ((values, called),) = table.labels.values()
            label = checks.narrow(checks.numbers(checks.flat(values, called), called), called)
        elif counted:
            label = checks.on_device(np.column_stack([v for v, _ in table.labels.values()]))
            label = label[:, 0] if len(table.labels) == 1 else label
        else:
            label, encoding = treatments.encode(table.labels, encoding, first)
        weight = checks.weights(table.weight.values, len(x), table.weight.name)
        cell = None
        if is_traced(population):  # nothing can be raised, so a third label makes the result NaN
            weight = jnp.where(population < 0, jnp.nan, weight)
            population = jnp.maximum(population, 0)
        elif of_cells and name == "outcomes":
            population, cell = np.maximum(population, 0), np.minimum(population, 0)
        elif population.min() < 0:
            if name == "outcomes":
                dropped = float(
                    np.average(population < 0, weights=None if is_traced(weight) else weight)
                )
            weight = weight * (population >= 0)
            population = np.maximum(population, 0)
        population = checks.on_device(population, np.int32)
        cluster, cell = (
            None if codes is None else checks.on_device(codes, np.int32)
            for codes in (clusters.get(name), cell)
        )
        tables[name] = Table(
            x, label, population, weight, cluster, table.controls, strata.get(name), cell=cell
        )

    nested = bool(given) and are_nested(populations[: len(codes)], codes)
    both = tables.get("outcomes"), tables.get("treatments")
    data = SeparateLabels(
        *both,
        encoding,
        _design_of(encoding),
        _side_of(rates, counted),
        count,
        rates,
        nested=nested,
        dropped=dropped,
    )
    if first:
        check_complete(data)
    if first and strata:
        check_variation(data)
    return with_units(data) if strata and not of_cells else data


def _design_of(encoding: Encoding) -> Design:
    if encoding.is_panel:
        return Panel()
    return Stratified() if encoding.strata else Pooled()


def _side_of(rates: Rates | None, is_report: bool) -> TreatmentSide:
    if rates is not None:
        return RatesFile()
    return ReportCells() if is_report else TreatmentRows()


def with_assignment(data: SeparateLabels, assigned: Any) -> SeparateLabels:
    if not isinstance(assigned, str) or assigned not in ("populations", "rows"):
        raise ValueError(f'assigned= takes "populations" or "rows", not {assigned!r:.80}.')
    if assigned == "populations":
        return data
    if not isinstance(data.design, Pooled):
        raise ValueError('A panel compares whole regions, so it cannot have assigned="rows".')
    return dataclasses.replace(data, design=dataclasses.replace(data.design, by_lot=True))
