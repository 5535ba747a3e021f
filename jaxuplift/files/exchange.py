"""`fit_rates`: the treatment side as one file, which holds nobody's row or value."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.arrays.parameters import Parameters
from jaxuplift.arrays.tracing import host_only
from jaxuplift.arrays.values import Values
from jaxuplift.data import checks
from jaxuplift.data.inputs import counted_by_population, inputs
from jaxuplift.data.large import Data, LargeData, sample_of
from jaxuplift.data.sampling import seed_of, take
from jaxuplift.data.status import NOT_IDENTIFIED, is_identified, warn
from jaxuplift.data.tables import Annex, SeparateLabels, check_complete
from jaxuplift.lever.first_stage import first_stage_rows
from jaxuplift.lever.fixed_effects import fixed_effects
from jaxuplift.lever.strength import strength
from jaxuplift.paper.reweighting import effective_sizes
from jaxuplift.rates.at_rows import rates_at
from jaxuplift.rates.fitting import MIN_GROUP, Rates
from jaxuplift.reading.columns import Column, FrameEncoding
from jaxuplift.uplift.rows import FEWEST_ROWS
from jaxuplift.uplift.sources import rates_of


def fit_rates(key: Array, data: Data) -> Rates:
    """Reduce the treatment side to each population's rates and their uncertainty.

    Save the result and send it to whoever holds the outcomes, who passes it in place of the
    treatment table. Its size does not grow with the rows. It holds no row, no person's value, and
    no level or cell of fewer than 20 rows, but it is not differentially private. Print it for the
    first stage.

    >>> rates = ju.fit_rates(key, ju.separate_labels(treatments=draw.treatments))
    >>> ju.average_uplift(key, ju.separate_labels(draw.outcomes, rates)).target
    'all rows'
    """
    given, data = data, sample_of(data)
    host_only("fit_rates", key, data)
    check_complete(data, FEWEST_ROWS)
    if data.treatments is None:
        raise ValueError("fit_rates needs the treatment table, which the data lack.")
    if data.annex("treatments").known is not None:
        raise ValueError("A file cannot hold known policies. Leave them out, or use cells(rate=).")
    data = dataclasses.replace(data, outcomes=None, annexes=(Annex(), data.annex("treatments")))
    data = _without_small_cells(data) if data.has_cells else data
    if isinstance(data.encoding, FrameEncoding):
        data = _coarsened(data, data.encoding)
    data = data if data.has_cells else _without_rare_values(data)
    fitted_to: Data = data
    if isinstance(given, LargeData):
        given.verify()
        fitted_to = given.with_sample(data)
    rates = rates_of(seed_of(key), fitted_to)[0]
    rates = rates if data.encoding.is_panel else _with_strength(rates, data)
    small = [
        k for (_, k), size in effective_sizes(fitted_to).items() if 0 < round(size) < MIN_GROUP
    ]
    if small and _counts_people(data):
        warn(
            f"{len(small):,} population(s) have in effect fewer than {MIN_GROUP} rows, such as "
            f"{checks.show(small)}. Their rates can expose a person, so merge or drop them before "
            "you send this."
        )
    if rates.units is not None and _counts_people(data):
        _warn_of_small_units(rates, np.asarray(rates.units.rows))
    if not is_identified(rates.first_stage.strength).any():
        warn(NOT_IDENTIFIED)
    return checks.tree_on_device(rates)


def _warn_of_small_units(rates: Rates, rows: np.ndarray) -> None:
    if any(rates.encoding.has_role("crossed", "period")) and (
        few := np.sum(np.round(rows) < MIN_GROUP)
    ):
        warn(
            f"In {few:,} case(s), a population has fewer than {MIN_GROUP} rows in a stratum or "
            "period. Its rate there can expose a person, so merge or drop those before you "
            "send this."
        )


def _with_strength(rates: Rates, data: SeparateLabels) -> Rates:
    """The strength that the rates would have at outcome rows like the treatment side's own."""
    rows, count = inputs(data, "treatments"), len(data.encoding.populations)
    rows = rows if data.has_cells else counted_by_population(rows, count)
    found = rates_at(rates, rows, np.arange(len(rows.x)) if data.has_cells else None)
    mean_only = fixed_effects(rows.x, np.zeros(0, bool), rows, data.encoding)
    stage = first_stage_rows(found.rates.apart(), found, mean_only, rows.population, Parameters())
    summary = rates.first_stage._replace(strength=strength(stage, rows.weight, rates))
    return dataclasses.replace(rates, first_stage=summary)


def _counts_people(data: SeparateLabels) -> bool:
    """Exact rates that come with no sizes are a plan, and describe nobody."""
    return not data.has_cells or bool(np.any(np.asarray(data.tables()["treatments"].weight) != 1))


def _without_small_cells(data: SeparateLabels) -> SeparateLabels:
    people = np.asarray(data.tables()["treatments"].weight)
    small = (people < MIN_GROUP) & _counts_people(data)
    if small.any():
        warn(
            f"{small.sum():,} cell(s) of fewer than {MIN_GROUP} people are left out of the rates: "
            f"{np.average(small, weights=people):.1%} of the people. Merge them into larger cells."
        )
    kept = take(data, {"treatments": ~small})
    check_complete(kept)
    return kept


def _without_rare_values(data: SeparateLabels) -> SeparateLabels:
    """Make a column constant if few rows depart from the rest: its mean would give theirs away."""
    table, annex = data.tables()["treatments"], data.annex("treatments")
    counted = np.asarray(table.weight) > 0

    def levelled(matrix: Values) -> Values:
        x = np.asarray(matrix)[counted]
        usual = np.quantile(x, 0.5, axis=0, method="lower")
        rare = np.sum(x != usual, axis=0) < min(MIN_GROUP, len(x) / 2)
        return checks.on_device(np.where(rare, usual, matrix)) if rare.any() else matrix

    controls = None if annex.controls is None else levelled(annex.controls)
    return dataclasses.replace(
        data,
        treatments=table._replace(x=levelled(table.x)),
        annexes=(Annex(), annex._replace(controls=controls)),
    )


def _coarsened(data: SeparateLabels, encoding: FrameEncoding) -> SeparateLabels:
    """The treatment table in an encoding of its own columns that gives nobody away."""
    table, annex = data.tables()["treatments"], data.annex("treatments")
    counted = np.asarray(table.weight) > 0
    people = MIN_GROUP * counted if data.has_cells else counted  # a cell is a group

    def coarsen(columns: list[Column], matrix: Any) -> tuple[list[Column], Any]:
        if not columns:
            return columns, matrix
        ends = np.cumsum([len(column.names()) for column in columns])[:-1]
        found = [
            _without_rare_levels(c, x, people)
            if c.kind == "category"
            else _with_common_fill(c, x, people)
            for c, x in zip(columns, np.split(np.asarray(matrix), ends, axis=1), strict=True)
        ]
        return [column for column, _ in found], checks.on_device(np.hstack([x for _, x in found]))

    columns, x = coarsen(encoding.shared(encoding.columns), table.x)
    controls, held = coarsen(encoding.shared(encoding.controls), annex.controls)
    return dataclasses.replace(
        data,
        treatments=table._replace(x=x),
        annexes=(Annex(), annex._replace(controls=held)),
        encoding=encoding.with_columns(columns, controls, columns + controls),
    )


def _without_rare_levels(
    column: Column, flags: np.ndarray, people: np.ndarray
) -> tuple[Column, np.ndarray]:
    """Rare levels are pooled. If the pool is rare too, its rows count as the commonest level."""
    sizes = (people @ flags)[: len(column.levels)]
    common = np.flatnonzero(sizes >= MIN_GROUP)
    other = flags[:, common].sum(axis=1, keepdims=True) == 0
    flagged = bool(other.any())
    coarse = dataclasses.replace(
        column, levels=tuple(column.levels[i] for i in common), flagged=flagged
    )
    flags = np.hstack([flags[:, common], other[:, : int(flagged)]])
    if len(common) and people @ other[:, 0] < MIN_GROUP:
        flags[other[:, 0]] = np.arange(flags.shape[1]) == sizes[common].argmax()
    return coarse, flags


def _with_common_fill(
    column: Column, x: np.ndarray, people: np.ndarray
) -> tuple[Column, np.ndarray]:
    """A median is one person's value. Unless a group shares it, take the mean of one about it."""
    empty = x[:, 1:].any(axis=1)
    values = x[~empty & (people > 0), 0].astype(float)
    median = np.float32(column.fill - column.origin)
    if people.max() >= MIN_GROUP or np.sum(values == median) >= MIN_GROUP or not len(values):
        return column, x
    if len(values) < MIN_GROUP:
        warn(f"Column {column.name!r} has under {MIN_GROUP} values, so the rates leave them out.")
        return dataclasses.replace(column, fill=0.0, origin=0.0), np.hstack(
            [0 * x[:, :1], x[:, 1:]]
        )
    nearest = values[np.argsort(np.abs(values - median))[: max(MIN_GROUP, len(values) // 10)]]
    fill = float(nearest.mean()) + column.origin
    origin = fill if column.origin else 0.0
    value = np.where(empty, fill - origin, x[:, 0].astype(float) + (column.origin - origin))
    return dataclasses.replace(column, fill=fill, origin=origin), np.column_stack([value, x[:, 1:]])
