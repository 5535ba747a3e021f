"""A table as the nuisances read it, and the columns that describe whole populations."""

import numpy as np

from jaxuplift.data.sampling import thinned
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import as_counts, ratio
from jaxuplift.numerics.values import Values, as_columns, put, xp

_COMPARED_ROWS = 2**17
_ROWS_PER_POPULATION = 24  # that it takes to see whether populations follow one another


def inputs(data: SeparateLabels, name: str) -> Table:
    """One table's rows, `counted`. The treatments' label is rows by treatments, even for one."""
    table = data.table_of(name)
    return table.counted() if name == "outcomes" else counted_treatments(table)


def counted_treatments(table: Table) -> Table:
    rows = table.counted()
    return rows._replace(label=as_columns(rows.label))


def placed(rows: Table) -> Table:
    """Counted rows, with no weight on those that have no cell.

    Those of a population that a report lacks are filed under the first, which they say nothing of.
    """
    if rows.cell is None:
        return rows
    return rows._replace(weight=as_counts(rows.weight * (rows.cell >= 0)))


def counted_by_population(rows: Table, count: int) -> Table:
    """The rows, with counts that sum to each population's own effective number of rows.

    A population's total weight says whom it stands for, and not how well its rate is known.
    """
    part = ratio(rows.weight, group_sums(rows.weight, rows.population, count)[rows.population])
    return rows._replace(
        weight=ratio(part, group_sums(part**2, rows.population, count)[rows.population])
    )


def population_columns(rows: Table, count: int) -> Values:
    """Whether each column varies, yet is constant within every population."""
    counted = rows.weight > 0
    examples = put(xp.arange(len(counted)), xp.where(counted, rows.population, count), count + 1)

    def varies(example: Values) -> Values:
        return xp.any((rows.x != rows.x[example]) & counted[:, None], axis=0)

    return varies(xp.argmax(counted)[None]) & ~varies(examples[rows.population])


def separating_columns(rows: Table, count: int) -> Values:
    """Whether each population has a range of the column to itself, as with serial numbers."""
    kept = thinned(rows.weight, int(np.clip(_ROWS_PER_POPULATION * count, 2048, _COMPARED_ROWS)))
    kept = xp.asarray(kept)[np.random.default_rng(0).permutation(len(kept))]  # mixes tied rows
    population = rows.population[kept]
    ordered = population[xp.argsort(rows.x[kept], axis=0, stable=True)]
    changes, by_chance = (xp.sum(p[1:] != p[:-1], axis=0) for p in (ordered, population))
    present = xp.sum(group_sums(rows.weight, rows.population, count) > 0)
    return (changes < 2 * present) & (by_chance > _ROWS_PER_POPULATION / 2 * present)
