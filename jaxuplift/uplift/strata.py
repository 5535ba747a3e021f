"""What there is to say of strata: those with no lever, and columns that should have been some."""

import numpy as np
from scipy import special

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import Table
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import line_basis, without
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values
from jaxuplift.uplift.rows import ResidualizedRows

_CHANCE = 1e-4  # that codes which mean nothing seem to explain the disagreement


def strata_without_a_lever(rows: ResidualizedRows, unknown: Values, encoding: Encoding) -> str:
    """A sentence for each stratum that has levels in which no row is identified."""
    strata, said = rows.fixed.strata, ""
    if not strata.codes:
        return said
    for stratum, code, total in zip(encoding.effective_strata(), *strata[:2], strict=True):
        known = np.bincount(code, strata.weight * ~unknown, len(total))
        if len(levels := np.flatnonzero((total > 0) & (known == 0))):
            listed = checks.show(stratum.levels[i] for i in levels)
            said += f"{len(levels):,} level(s) of {stratum.name!r} have no lever: {listed}. "
    return said


def small_strata(encoding: Encoding) -> str:
    names = checks.show(stratum.name for stratum in encoding.effective_strata())
    return (
        f"Most levels of the strata {names} have too few treatment rows to show a lever of their "
        "own. So every answer weights them by their squared gaps, and any other target or total is "
        "unbounded. Coarser strata would avoid that."
    )


def refuse_codes(rows: ResidualizedRows, outcomes: Table, encoding: Encoding) -> None:
    """Whole numbers that group the populations enter as a slope. Do the groups explain the rest?

    The test is a one-way analysis of variance of the populations' mean residuals.
    """
    width, present = outcomes.x.shape[1], rows.fixed.shares() > 0
    described = (~rows.columns.nonlinear & rows.columns.z.any(axis=0))[:width]
    if not described.any():
        return
    values = np.column_stack([np.ones(len(rows.label)), rows.label, rows.lever.value])
    sums = group_sums(rows.weight[:, None] * values, outcomes.population, len(present))[present]
    size, means = np.ones(len(sums)), sums[:, 1:] / sums[:, :1]
    line = line_basis(means[:, 1:], size)
    misfit = without(line, means[:, :1], size)[:, 0]
    example = np.zeros(len(present), int)
    example[outcomes.population[rows.weight > 0]] = np.flatnonzero(rows.weight > 0)
    for j in np.flatnonzero(described):
        column = outcomes.x[example[present], j]
        levels, code, counts = np.unique(column, return_inverse=True, return_counts=True)
        if np.any(levels % 1) or not 2 < len(levels) <= len(column) / 2:
            continue
        between = np.sum(np.bincount(code, misfit) ** 2 / counts)
        freedom = len(levels) - 2, len(column) - len(levels)
        statistic = ratio(between * freedom[1], (misfit @ misfit - between) * freedom[0])
        if special.fdtrc(*freedom, statistic) < _CHANCE:
            raise ValueError(
                f"Column {encoding.sources()[j]!r} enters as a slope, but its {len(levels):,} "
                "values group the populations and explain their disagreement. A line does not "
                "adjust for that, so pass it as strata=."
            )
