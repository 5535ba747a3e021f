"""What there is to say of a cross-section."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import separating_columns
from jaxuplift.data.status import NOT_IDENTIFIED
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.designs.hidden_periods import refuse_hidden_periods
from jaxuplift.designs.one_sided import one_sided_columns
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import line_basis, without
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.stages.doubts import column_list, explained_by_columns
from jaxuplift.stages.leaks import refuse_leak
from jaxuplift.stages.rates.saved import CellRates, Curves
from jaxuplift.stages.rows import Residualized

_GIVES_AWAY = 0.6  # the part of the rates' variance that a column explains, from which it is named
_CHANCE = 1e-4  # that codes which mean nothing seem to explain the disagreement


def cross_section_doubts(
    residualized: Residualized, data: SeparateLabels, by_lot: bool
) -> Iterator[str]:
    """A doubt that would make the numbers wrong is raised."""
    rows = residualized.rows
    rates = residualized.rates
    if isinstance(rates.model, CellRates):
        rate = (rates.model.rate + rates.errors.step[:, :, 0])[rows.first_stage.group]
        refuse_hidden_periods(data, *map(np.asarray, (rate, rows.label, rows.weight)))
    one_sided = one_sided_columns(residualized, data.encoding, by_lot).columns
    if one_sided.any():
        yield (
            f"The column(s) {column_list(data, one_sided)}, which only the outcomes have, "
            "predict the lever: the populations differ in them. The treatment may have been aimed "
            "by them too, so an answer's interval spans what that could do. Have the treatment "
            "side add them, or assign the populations at random."
        )
    _refuse_leaking_mean(residualized)
    _refuse_codes(residualized, data.encoding)


def why_not_identified(residualized: Residualized, data: SeparateLabels, j: int) -> str:
    """The likeliest cause, for treatment j."""
    rates = residualized.rates
    outcomes = residualized.rows.table.counted()
    count = len(data.encoding.populations)
    if rates.first_stage.rows.max() == 1 and isinstance(rates.model, Curves):
        return (
            "each population has one treatment row, so its rate cannot be told from noise. If the "
            "rows are exact rates, pass them as cells(rate=)."
        )
    rate = rates.first_stage.rate[outcomes.population, j]
    telling = (
        residualized.rows.describes_populations()[: outcomes.x.shape[1]]
        | separating_columns(outcomes, count)
        | (explained_by_columns(outcomes, rate) > _GIVES_AWAY)
    )
    if telling.any():
        arguments = dict.fromkeys(map(data.encoding.argument_of, np.flatnonzero(telling).tolist()))
        return (
            f"the column(s) {column_list(data, telling)} give away the population, or the rates "
            "follow them, so populations do not overlap and nothing is left to compare. If they "
            f"do not move the outcome, leave them out of {' and '.join(arguments)}."
        )
    if mean(1.0 * residualized.rows.covered, outcomes.weight) < 0.5:
        return "the two tables do not overlap in x."
    treatments = len(residualized.strength)
    if treatments == 1:
        return NOT_IDENTIFIED.partition(": ")[2]
    return (
        f"the {count:,} populations do not vary its rate apart from the other treatments'. "
        f"{treatments} treatments need at least {treatments + 1} populations, with rates that do "
        "not move together."
    )


def _refuse_leaking_mean(residualized: Residualized) -> None:
    rows = residualized.rows
    table = rows.table
    # `residualize` has fitted the mean itself, or else has tested it.
    if table.mean is None or table.residualized or table.levers is not None:
        return
    supplied = residualized.fixed.residuals(np.asarray(table.mean, float))
    within = rows.columns.only(rows.columns.nonlinear), rows.weight, rows.fold
    refuse_leak("outcome_mean", supplied, rows.label, rows.lever.value, within)


def _refuse_codes(residualized: Residualized, encoding: Encoding) -> None:
    """Whole numbers that group the populations enter as a slope. Do the groups explain the rest?

    The test is a one-way analysis of variance of the populations' mean residuals.
    """
    rows = residualized.rows
    described = rows.describes_populations()
    if not described.any():
        return
    outcomes = rows.table.counted()
    present = residualized.fixed.shares() > 0
    values = np.column_stack([np.ones(len(rows.label)), rows.label, rows.lever.value])
    sums = group_sums(rows.weight[:, None] * values, outcomes.population, len(present))[present]
    means = sums[:, 1:] / sums[:, :1]
    equal = np.ones(len(sums))
    misfit = without(line_basis(means[:, 1:], equal), means[:, :1], equal)[:, 0]
    example = np.zeros(len(present), int)
    example[outcomes.population[rows.weight > 0]] = np.flatnonzero(rows.weight > 0)
    for j in np.flatnonzero(described[: outcomes.x.shape[1]]):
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
