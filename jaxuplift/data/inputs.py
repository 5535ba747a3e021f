"""A table as the nuisances read it, and the columns that describe whole populations."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.sampling import thinned
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.fixed_effects import Factors, factors
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import as_counts, ratio
from jaxuplift.numerics.values import Values, as_columns, local, put, xp

_COMPARED_ROWS = 2**17
_ROWS_PER_POPULATION = 24  # that it takes to see whether populations follow one another


class Inputs(NamedTuple):
    x: Values  # the features, and then the controls
    label: Values  # rows by treatments, in the treatment table
    population: Values
    weight: Values  # the mass, scaled so that it sums to the effective number of rows
    cluster: Values | None
    strata: Values | None = None
    unit: Values | None = None
    copies: Values | None = None

    def within(self, encoding: Encoding) -> Factors:
        """The strata, as factors over these rows and weights."""
        levels = [len(stratum.levels) for stratum in encoding.effective_strata()]
        codes = [] if self.strata is None else [*self.strata.T]
        return factors(codes, levels, self.weight)._replace(copies=self.copies)


def inputs(data: SeparateLabels, name: str) -> Inputs:
    annex = data.annex(name)
    table, controls = local((data.tables()[name], annex.controls))
    x = table.x if controls is None else xp.concatenate([table.x, controls], axis=1)
    label = xp.asarray(table.label, float)
    label = label if name == "outcomes" else as_columns(label)
    weight = as_counts(xp.asarray(table.mass, float))
    others = local((annex.strata, annex.unit, annex.copies))
    return Inputs(x, label, table.population, weight, table.cluster, *others)


def placed(data: SeparateLabels, name: str) -> Inputs:
    """`inputs`, with no weight on the rows that have no cell.

    Those of a population that a report lacks are filed under the first, which they say nothing of.
    """
    rows, cell = inputs(data, name), local(data.annex(name).cell)
    return rows if cell is None else rows._replace(weight=as_counts(rows.weight * (cell >= 0)))


def counted_by_population(rows: Inputs, count: int) -> Inputs:
    """The rows, with counts that sum to each population's own effective number of rows.

    A population's total weight says whom it stands for, and not how well its rate is known.
    """
    part = ratio(rows.weight, group_sums(rows.weight, rows.population, count)[rows.population])
    return rows._replace(
        weight=ratio(part, group_sums(part**2, rows.population, count)[rows.population])
    )


def population_columns(rows: Inputs, count: int) -> Values:
    """Whether each column varies, yet is constant within every population."""
    counted = rows.weight > 0
    examples = put(xp.arange(len(counted)), xp.where(counted, rows.population, count), count + 1)

    def varies(example: Values) -> Values:
        return xp.any((rows.x != rows.x[example]) & counted[:, None], axis=0)

    return varies(xp.argmax(counted)[None]) & ~varies(examples[rows.population])


def separating_columns(rows: Inputs, count: int) -> Values:
    """Whether each population has a range of the column to itself, as with serial numbers."""
    kept = thinned(rows.weight, int(np.clip(_ROWS_PER_POPULATION * count, 2048, _COMPARED_ROWS)))
    kept = xp.asarray(kept)[np.random.default_rng(0).permutation(len(kept))]  # mixes tied rows
    population = rows.population[kept]
    ordered = population[xp.argsort(rows.x[kept], axis=0, stable=True)]
    changes, by_chance = (xp.sum(p[1:] != p[:-1], axis=0) for p in (ordered, population))
    present = xp.sum(group_sums(rows.weight, rows.population, count) > 0)
    return (changes < 2 * present) & (by_chance > _ROWS_PER_POPULATION / 2 * present)
