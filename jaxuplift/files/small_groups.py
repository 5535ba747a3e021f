"""Populations and strata with too few treatment rows for their rates to be sent."""

import dataclasses

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.rarity import MIN_GROUP, is_rare
from jaxuplift.data.sampling import take
from jaxuplift.data.status import warn
from jaxuplift.data.tables import Data, SeparateLabels, check_complete, sample_of
from jaxuplift.reading.populations import DROPPABLE
from jaxuplift.reading.strata import with_units

_MOST_LEFT_OUT = 0.5  # of the rows: without more, the rates would be of another study


def without_small_cells(data: SeparateLabels) -> SeparateLabels:
    people = np.asarray(data.table_of("treatments").weight)
    # Exact rates that come with no sizes are a plan, and describe nobody.
    small = (people < MIN_GROUP) & np.any(people != 1)
    if small.any():
        warn(
            f"{small.sum():,} cell(s) of fewer than {MIN_GROUP} people are left out of the rates: "
            f"{np.average(small, weights=people):.1%} of the people. Merge them into larger cells."
        )
    kept = take(data, {"treatments": ~small})
    check_complete(kept)
    return kept


def _in_small_groups(data: Data) -> np.ndarray:
    """Whether each row's unit, or else its population, has in effect too few rows."""
    source = data.source("treatments")
    mass = np.asarray(source.sample.mass)
    group = np.asarray(source.sample.unit_or_population())
    sizes = source.weight_sums(mass, group, group.max() + 1).effective_size()
    return (mass > 0) & (np.round(sizes) < MIN_GROUP)[group]


def without_small_groups(data: SeparateLabels) -> SeparateLabels:
    """Rows in memory, with small groups pooled or left out. If they are most, they stay."""
    data, small = _pooled_over_strata(data)
    table = data.table_of("treatments")
    counted = np.asarray(table.weight) > 0
    share = small.sum() / counted.sum()
    kept = counted & ~small
    if not small.any() or share > _MOST_LEFT_OUT or np.ptp(np.asarray(table.population)[kept]) == 0:
        return data
    populations = [data.encoding.populations[k] for k in np.unique(table.population[small])]
    warn(
        f"{share:.1%} of the treatment rows are left out of the rates, since in effect under "
        f"{MIN_GROUP} rows share their population{_within(data)}, and their rate could expose a "
        f"person. They are in {checks.show(populations)}. Merge such groups to keep them."
    )
    return _with_labels_in_use(take(data, {"treatments": kept}))


def _pooled_over_strata(data: SeparateLabels) -> tuple[SeparateLabels, np.ndarray]:
    """Crossed strata become additive, from the last, while their units are often too small."""
    strata = list(data.encoding.strata)
    for j in reversed([j for j, stratum in enumerate(strata) if stratum.role == "crossed"]):
        if _in_small_groups(data).mean() < DROPPABLE:
            break
        strata[j] = dataclasses.replace(strata[j], role="additive")
        encoding = dataclasses.replace(data.encoding, strata=tuple(strata))
        data = with_units(dataclasses.replace(data, encoding=encoding))
    return data, _in_small_groups(data)


def _with_labels_in_use(data: SeparateLabels) -> SeparateLabels:
    """Without the labels of the populations and levels that have no row. Periods keep theirs."""
    table = data.table_of("treatments")
    used, population = np.unique(table.population, return_inverse=True)
    labels = tuple(data.encoding.populations[k] for k in used)
    data = dataclasses.replace(
        data,
        treatments=table._replace(population=checks.on_device(population, np.int32)),
        encoding=dataclasses.replace(data.encoding, populations=labels, omits_small_groups=True),
    )
    if not data.encoding.strata:
        return data
    return with_units(data if data.encoding.is_panel else _with_levels_in_use(data))


def _with_levels_in_use(data: SeparateLabels) -> SeparateLabels:
    strata = list(data.encoding.strata)
    codes = np.array(data.table_of("treatments").strata)
    effective = [j for j, stratum in enumerate(strata) if stratum.role != "redundant"]
    for column, j in enumerate(effective):
        used, codes[:, column] = np.unique(codes[:, column], return_inverse=True)
        levels = tuple(strata[j].levels[i] for i in used)
        has_rare = bool(is_rare(np.bincount(codes[:, column])).any())
        strata[j] = dataclasses.replace(strata[j], levels=levels, has_rare_levels=has_rare)
    data = data.with_fields("treatments", strata=checks.on_device(codes, np.int32))
    encoding = dataclasses.replace(data.encoding, strata=tuple(strata))
    return dataclasses.replace(data, encoding=encoding)


def exposure_of(data: Data) -> str:
    """Why the rates of these rows must not be saved, or nothing."""
    sample = sample_of(data)
    small = _in_small_groups(data)
    if not small.any():
        return ""
    population = np.asarray(sample.table_of("treatments").population)
    labels = [sample.encoding.populations[k] for k in np.unique(population[small])]
    return (
        f"These rates cannot be saved, since they could expose a person: in {checks.show(labels)}, "
        f"in effect under {MIN_GROUP} treatment rows share a population{_within(sample)}. Merge or "
        "drop such groups, or cap their weights, and call fit_rates again."
    )


def _within(data: SeparateLabels) -> str:
    roles = {stratum.role for stratum in data.encoding.strata}
    return " and period" * ("period" in roles) + " and stratum" * ("crossed" in roles)
