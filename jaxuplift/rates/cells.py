"""The rates of a report's cells. Nothing is held out: each cell's variance is known."""

from jaxuplift.arrays.groups import group_sums, row_codes
from jaxuplift.arrays.linalg import mean, or_one
from jaxuplift.arrays.values import Values, xp
from jaxuplift.data.inputs import Inputs
from jaxuplift.learner.scaling import Columns
from jaxuplift.rates.curves import Fitted, fit_all_deviations, fit_design
from jaxuplift.rates.saved import CellRates, cell_rates_at, segment_means

# Of the rates' variance: the least by which a cell is taken to depart from its population's line,
# so that exact rates have finite weights.
_LEAST_DEPARTURE = 1e-4


def fit_cell_rates(
    columns: Columns, cells: Inputs, noise: Values, count: int
) -> tuple[CellRates, Fitted]:
    """Random coefficients about each segment's mean, and then an effect of each cell's own."""
    segment = row_codes(cells.x * columns.nonlinear[None, : cells.x.shape[1]])
    common = segment_means(cells.label, cells.weight, segment)
    spread = mean((cells.label - mean(cells.label, cells.weight)[None]) ** 2, cells.weight)
    least = _LEAST_DEPARTURE * or_one(spread)[None]
    weight = (cells.weight > 0)[:, None] / (noise + least)
    design = fit_design(columns, cells, common, count)
    phi = design(columns.z, common)
    found, fitted = fit_all_deviations(
        design, phi, columns.nonlinear, cells, cells.label - common, weight, count, True
    )

    residual, leverage = cells.label - common - fitted, xp.clip(found.leverage.T, 0, 1)
    excess = xp.sum(weight * (residual**2 - (1 - leverage) * noise), axis=0) / weight.sum(axis=0)
    departure = xp.maximum(excess, 0)[None] + least
    trust = departure / (departure + noise)
    table = CellRates(cells.x, cells.population, segment, cells.label - (1 - trust) * residual)
    leverage = leverage + trust * (1 - leverage)
    rates = cell_rates_at(
        table, xp.arange(len(segment)), group_sums(cells.weight, cells.population, count)
    )
    freedom = xp.maximum(found.freedom, xp.sum(leverage**2, axis=0))
    ones = xp.ones((len(segment), 1))
    return table, Fitted(rates, ones, leverage, freedom, None)
