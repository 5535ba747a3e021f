"""The treatment table without what would single out a person in a file of its rates."""

import dataclasses
from typing import Any

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs
from jaxuplift.data.rarity import MIN_GROUP, levelled
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.reading.columns import Column, FrameEncoding
from jaxuplift.stages.rates.curves import mix_of

# Rare levels that hold less of the rows than this can hardly confound. Where they hold more, the
# populations must not differ in them by so many standard errors, which chance gives once in 4,000.
_FEW_POOLED = 0.1
_DIFFER = 3.5


def without_rare_values(data: SeparateLabels) -> SeparateLabels:
    table = data.table_of("treatments")

    def on_host(matrix: Values) -> Values:
        return checks.on_device(levelled(np.asarray(matrix), np.asarray(table.weight)))

    controls = None if table.controls is None else on_host(table.controls)
    return data.with_fields("treatments", x=on_host(table.x), controls=controls)


def coarsened(data: SeparateLabels, encoding: FrameEncoding) -> SeparateLabels:
    """The treatment table in an encoding of its own columns that names no rare level."""
    table = data.table_of("treatments")

    def coarsen(columns: list[Column], matrix: Any) -> tuple[list[Column], Any]:
        if not columns:
            return columns, matrix
        ends = np.cumsum([len(column.names()) for column in columns])[:-1]
        coarse = [
            _without_rare_levels(column, x, data) if column.kind == "category" else (column, x)
            for column, x in zip(columns, np.split(np.asarray(matrix), ends, axis=1), strict=True)
        ]
        return [column for column, _ in coarse], checks.on_device(np.hstack([x for _, x in coarse]))

    columns, x = coarsen(encoding.shared(encoding.columns), table.x)
    controls, held = coarsen(encoding.shared(encoding.controls), table.controls)
    return dataclasses.replace(
        data,
        treatments=table._replace(x=x, controls=held),
        encoding=encoding.with_columns(columns, controls, columns + controls),
    )


def _without_rare_levels(
    column: Column, flags: np.ndarray, data: SeparateLabels
) -> tuple[Column, np.ndarray]:
    """Rare levels are pooled. If the pool is rare too, its rows count as the commonest level."""
    counted = np.asarray(data.table_of("treatments").weight) > 0
    people = MIN_GROUP * counted if data.has_cells else 1 * counted  # a cell is a group
    sizes = (people @ flags)[: len(column.levels)]
    common = np.flatnonzero(sizes >= MIN_GROUP)
    other = flags[:, common].sum(axis=1) == 0
    if np.average(other, weights=people) > _FEW_POOLED and not data.encoding.is_panel:
        _refuse_confounding(column, flags[other].argmax(axis=1), other, data)
    coarse = Column(column.name, column.kind, tuple(column.levels[i] for i in common))
    coarse = dataclasses.replace(coarse, flagged=bool(other.any()))
    flags = np.column_stack([flags[:, common], other][: 1 + coarse.flagged])
    if len(common) and 0 < people @ other < MIN_GROUP:
        coarse = dataclasses.replace(coarse, others_count_as=int(sizes[common].argmax()))
        flags[other] = np.arange(flags.shape[1]) == coarse.others_count_as
    return coarse, flags


def _refuse_confounding(
    column: Column, level: np.ndarray, is_pooled: np.ndarray, data: SeparateLabels
) -> None:
    """Nobody can adjust for pooled levels, so the populations must not differ in them.

    If they do, two rows of one level have alike rates. That is Zheng's (1996) test.
    """
    rows = inputs(data, "treatments")
    rates = mix_of(rows, len(data.encoding.populations)).overall[rows.population]
    rates = rows.within(data.encoding).residuals(rates)[is_pooled]
    weight = rows.weight[is_pooled]
    pulls = weight[:, None] * (rates - mean(rates, weight)[None])
    first, second, fourth = (
        group_sums(pulls**power, level, level.max() + 1) for power in (1, 2, 4)
    )
    products = np.sum(first**2 - second, axis=0)
    variance = 2 * np.sum(second**2 - fourth, axis=0)
    if np.any(ratio(products, np.sqrt(np.maximum(variance, 0))) > _DIFFER):
        raise ValueError(
            f"The populations differ in {len(np.unique(level)):,} levels of column {column.name!r} "
            f"that have under {MIN_GROUP} rows each. A file cannot list those, so nobody could "
            "adjust for them. Pass the column as strata=, whose levels a file need not list. If it "
            "does not move the outcome, leave it out."
        )
