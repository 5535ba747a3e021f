"""Strata as codes, and how they lie to the populations."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, Stratum
from jaxuplift.data.inputs import inputs, placed
from jaxuplift.data.labels import positions
from jaxuplift.data.rarity import is_rare
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.data.treatments import Known
from jaxuplift.numerics.groups import group_sums, positions_among, row_keys
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.tracing import host_only, is_transformed
from jaxuplift.numerics.values import as_columns
from jaxuplift.reading.populations import Given, Kind, are_nested, label_codes

# Of the treatment rows, that may be alone in their unit. By Good and Turing's rule, that part of
# the outcome rows then falls in a unit with no treatment row at all.
_LONE_ROWS = 0.005
_MOST_UNITS = 2**16  # each has a covariance matrix


def with_strata(encoding: Known, names: Sequence[Any]) -> Known:
    """The encoding with these strata. One that is not new has its own, and they must agree."""
    checks.refuse_past(checks.MAX_STRATA, len(names), "columns of strata")
    if not encoding.populations:
        return dataclasses.replace(encoding, strata=tuple(map(Stratum, names)))
    known_names = [stratum.name for stratum in encoding.strata]
    if names and set(names) != set(known_names):
        raise ValueError(
            f"strata= is {list(names)}, but the encoding or the rates have {known_names}. Give the "
            "same strata where those are made."
        )
    return encoding


def strata_codes(
    columns: Mapping[str, Sequence[Given]],
    populations: list[np.ndarray],
    encoding: Encoding,
    *,
    of_cells: bool,
    of_report: bool,
    is_new: bool,
) -> tuple[Encoding, list[np.ndarray], list[np.ndarray]]:
    """The encoding with the strata's levels and roles, and each table's populations and levels.

    A row whose level the other side lacks gets a population of -1. An encoding that `is_new`
    learns its levels, and any periods that it lists give only their order.
    """
    host_only(
        "Reading strata",
        populations,
        [[c.values for c in of_table] for of_table in columns.values()],
    )
    strata = []
    codes = []
    for j, stratum in enumerate(encoding.strata):
        kind = Kind(f"{stratum.name!r} level", 1, checks.MAX_STRATUM_LEVELS)
        given = [of_table[j] for of_table in columns.values()]
        known = () if is_new else stratum.levels
        levels, rows = label_codes(
            given,
            known,
            kind,
            of_cells=of_cells,
            of_report=of_report,
            may_lack=encoding.omits_small_groups,
        )
        if stratum.role == "period":
            order = np.argsort(positions(levels, stratum.levels))
            rank = np.append(np.argsort(order), -1)
            levels = tuple(levels[i] for i in order)
            rows = [rank[of_table] for of_table in rows]
        if not known and stratum.role != "period":
            stratum = dataclasses.replace(stratum, has_rare_levels=_has_rare(rows, of_report))
        strata.append(dataclasses.replace(stratum, levels=levels))
        codes.append(rows)
    tables = [np.column_stack(of_table) for of_table in zip(*codes, strict=True)]
    populations = [
        np.where((table < 0).any(axis=1), -1, k)
        for table, k in zip(tables, populations, strict=True)
    ]
    if not strata[0].role:
        kept = [table[k >= 0] for k, table in zip(populations, tables, strict=True)]
        present = [k[k >= 0] for k in populations]
        _check_homes(present, kept, strata)
        roles = _roles(present, kept, of_cells)
        strata = [dataclasses.replace(s, role=r) for s, r in zip(strata, roles, strict=True)]
    effective = [stratum.role != "redundant" for stratum in strata]
    tables = [np.maximum(table[:, effective], 0) for table in tables]
    return dataclasses.replace(encoding, strata=tuple(strata)), populations, tables


def _has_rare(tables: list[np.ndarray], of_report: bool) -> bool:
    """Whether too few rows of a table have some level. A report's rows are not people."""
    of_people = tables[:-1] if of_report else tables
    return any(is_rare(np.bincount(rows[rows >= 0])).any() for rows in of_people)


def _check_homes(
    populations: list[np.ndarray], tables: list[np.ndarray], strata: Sequence[Stratum]
) -> None:
    """If each table keeps every population within one level, it must be the same level."""
    for j, stratum in enumerate(strata):
        levels = [table[:, j] for table in tables]
        in_each = all(
            are_nested([k], [level]) for k, level in zip(populations, levels, strict=True)
        )
        if in_each and not are_nested(populations, levels):
            raise ValueError(
                f"Each population lies in one level of {stratum.name!r}, but the two tables put "
                "some in different ones. Label the levels alike in both."
            )


def _roles(populations: list[np.ndarray], tables: list[np.ndarray], of_cells: bool) -> list[str]:
    """The treatment side is the last table."""
    columns = [[table[:, j] for table in tables] for j in range(tables[0].shape[1])]
    roles = [""] * len(columns)
    unit = populations[-1]
    for j, column in enumerate(columns):
        others = (c for i, c in enumerate(columns) if i != j and roles[i] != "redundant")
        if any(are_nested(other, column) for other in others):
            roles[j] = "redundant"
        elif are_nested(populations, column):
            roles[j] = "nested"
        else:
            (finer,) = row_keys(np.column_stack([unit, column[-1]]))
            sizes = np.bincount(finer)
            is_measured = np.sum(sizes == 1) <= _LONE_ROWS * len(unit) and len(sizes) <= _MOST_UNITS
            roles[j], unit = ("crossed", finer) if of_cells or is_measured else ("additive", unit)
    return roles


def with_units(data: SeparateLabels) -> SeparateLabels:
    """The data with the units that the treatment rows have, and each row's among them."""
    of_units = data.encoding.has_role("nested", "crossed", "period")
    keys = {
        name: np.column_stack(
            [table.population, np.asarray(data.table_of(name).strata)[:, of_units]]
        )
        for name, table in data.tables().items()
    }
    if data.treatments is not None:
        counted = keys["treatments"][np.asarray(data.treatments.weight) > 0]
        units = counted[np.unique(row_keys(counted)[0], return_index=True)[1]]
    elif data.rates is not None and data.rates.units is not None:
        units = np.asarray(data.rates.units.keys)
    else:
        return data

    unit_of = {n: checks.on_device(positions_among(k, units), np.int32) for n, k in keys.items()}
    data = data.map(lambda name, table: table._replace(unit=unit_of[name]))
    return dataclasses.replace(data, units=checks.on_device(units, np.int32))


def check_variation(data: SeparateLabels) -> None:
    """Refuse strata within which no populations differ."""
    if is_transformed(data) or data.encoding.is_panel:
        return
    names = checks.show(stratum.name for stratum in data.encoding.strata)
    for name in data.tables():
        rows = placed(inputs(data, name))
        strata = rows.within(data.encoding)
        cause = "each lies within one population"
        values = np.random.default_rng(0).random(len(data.encoding.populations))[rows.population]
        if name == "treatments" and _varies(strata, values):
            (place,) = row_keys(np.column_stack([rows.population, *strata.codes]))
            sums = group_sums(rows.weight[:, None] * rows.label, place, len(place))
            values = ratio(sums, np.bincount(place, rows.weight, len(place))[:, None])[place]
            cause = "the populations within each have the same rates"
        if not _varies(strata, values):
            raise ValueError(
                f"The strata {names} leave no variation in the rates: in the {name}, {cause}. "
                "The uplift is not identified. Use coarser strata, or fewer."
            )


def _varies(strata: Any, values: Any) -> bool:
    left, size = (
        mean(as_columns(v) ** 2, strata.weight) for v in (strata.residuals(values), values)
    )
    return bool(np.any(left > ROUNDING**2 * size))
