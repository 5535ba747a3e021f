"""The rates of a report's cells. Nothing is held out: each cell's variance is known."""

from jaxuplift.data.tables import RowRates, Table
from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.groups import group_grams, row_codes
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.stages.rates.curves import Smoothing, fit_design, mix_of
from jaxuplift.stages.rates.deviations import Absorbed, fit_deviations
from jaxuplift.stages.rates.saved import CellRates, cell_rates_at, segment_means

# Of the rates' variance: the least by which a cell is taken to depart from its population's line,
# so that exact rates have finite weights.
_LEAST_DEPARTURE = 1e-4


def fit_cell_rates(
    columns: Columns, cells: Table, noise: Values, count: int, absorbed: Absorbed
) -> tuple[CellRates, RowRates, Smoothing]:
    """Random coefficients about each segment's mean, and then an effect of each cell's own."""
    segment = row_codes(cells.x * columns.nonlinear[None, : cells.x.shape[1]])
    common = segment_means(cells.label, cells.weight, segment)
    spread = mean((cells.label - mean(cells.label, cells.weight)[None]) ** 2, cells.weight)
    least = _LEAST_DEPARTURE * or_one(spread)[None]
    typical = _typical_noise(noise, cells.weight)
    weight = (cells.weight > 0)[:, None] / (typical + least)
    design = fit_design(columns, cells, common, count, count)
    phi = design(columns.z, common)

    def grams(treatment: tuple[Values, Values]) -> Values:
        label, precision = treatment
        return group_grams(xp.column_stack([phi, label]), precision, cells.population, count)

    sums = each(grams, ((cells.label - common).T, weight.T))
    deviations = fit_deviations(sums, design, columns.nonlinear, True, absorbed)
    residual = cells.label - common - deviations.departure(phi, cells.population)
    leverage = xp.clip(weight * deviations.leverage(phi, cells.population), 0, 1)
    excess = xp.sum(weight * (residual**2 - (1 - leverage) * noise), axis=0) / weight.sum(axis=0)
    departure = xp.maximum(excess, 0)[None] + least
    reliability = departure / (departure + typical)
    shrunk = cells.label - (1 - reliability) * residual
    table = CellRates(cells.x, cells.population, segment, shrunk)
    by_population = (1 - reliability) * leverage
    leverage = by_population + reliability
    rates = cell_rates_at(table, xp.arange(len(segment)), mix_of(cells, count))
    freedom = xp.maximum(deviations.freedom, xp.sum(leverage**2, axis=0))
    common = ratio(by_population, leverage).mean(axis=1)
    smoothing = Smoothing(leverage, freedom, reliability=leverage.mean(axis=1), common=common)
    return table, rates, smoothing


def _typical_noise(noise: Values, size: Values) -> Values:
    """That of the cells whose size is within a doubling.

    A cell's own variance follows its count. Shrinking by it would let the lever see the count's
    noise in a way that the own-observation bias does not allow for.
    """
    size = or_one(size)[:, None]
    alike = row_codes(xp.round(xp.log2(size / size.max())))
    return segment_means(noise * size, xp.ones(len(alike)), alike) / size
