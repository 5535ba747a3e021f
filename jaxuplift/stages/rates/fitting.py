"""The rates of a cross-section, from treatment rows or from the cells of a report."""

import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.data.inputs import (
    counted_by_population,
    counted_treatments,
    inputs,
    population_columns,
)
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.source import InMemory, PlaceSums, Source, place_sums
from jaxuplift.data.tables import Data, SeparateLabels, Table
from jaxuplift.data.treatments import cell_covariances
from jaxuplift.learner.columns import fit_columns, scaled
from jaxuplift.numerics.groups import group_grams, group_products, group_sums
from jaxuplift.numerics.linalg import diagonals, ratio
from jaxuplift.numerics.values import Values, as_columns, local, xp
from jaxuplift.stages.rates.cells import fit_cell_rates
from jaxuplift.stages.rates.curves import RatedRows, Smoothing, fit_curves, fit_design, mix_of
from jaxuplift.stages.rates.deviations import by_treatment_label, fit_deviations
from jaxuplift.stages.rates.errors import cell_errors, row_errors
from jaxuplift.stages.rates.layout import NO_INFLATION, Layout, layout_of
from jaxuplift.stages.rates.result import FittedRates, KnownRates, RateModel, Rates
from jaxuplift.stages.rates.saved import Curves, FirstStage, Mix, Units, line_at
from jaxuplift.stages.rates.support import fit_support
from jaxuplift.stages.rates.units import fit_units, units_of


class PopulationRates(NamedTuple):
    """The populations' fitted rates, for any treatment rows."""

    model: RateModel
    mix: Mix
    counts_per_weight: Values  # (populations,)
    effects: Values  # by place, the strata's

    def apply(self, table: Table) -> RatedRows:
        rows = _counted(table, self.counts_per_weight)
        net = rows.label - rows.from_places(self.effects)
        return RatedRows(rows, net, *self.model.at(rows, self.mix))


def _counted(table: Table, counts_per_weight: Values) -> Table:
    counts = table.weight * counts_per_weight[table.population]
    return counted_treatments(table)._replace(weight=counts)


class _Fit(NamedTuple):
    """The populations' rates, before any stratum's units."""

    model: Curves | KnownRates
    source: Source[RatedRows]
    smoothing: Smoothing
    layout: Layout


def rates_of_rows(seed: Values, data: Data) -> FittedRates:
    """Curves for the populations, deviations for their units, and the errors of both."""
    sample = data.sample
    table = data.source("treatments")
    populations = len(data.encoding.populations)
    rows = counted_by_population(counted_treatments(table.sample), populations)
    model, source, smoothing, layout = _fit_populations(seed, sample, table, rows)
    deviations = None
    if sample.units is not None:
        owner = local(sample.units)[:, 0]
        source, deviations, smoothing = fit_units(source, model.design, owner, smoothing, layout)
    errors = row_errors(source, smoothing, layout, sample.clusters * (not sample.nested))
    units = None
    if sample.units is not None:
        units = Units(local(sample.units), errors.counts, errors.noise, deviations)
        units = units_of(units, smoothing, layout)
    support = fit_support(rows, populations) if rows.known is None else None
    rates = Rates(model, errors.errors, support, errors.first_stage, data.encoding, units)
    return FittedRates(rates, errors.influence)


def _fit_populations(seed: Values, data: SeparateLabels, table: Source[Table], rows: Table) -> _Fit:
    """`rows` are those of the sample, counted as they are and not as those that they stand for."""
    count = len(data.encoding.populations)
    scaler, columns = fit_columns(rows.x, rows.weight, population_columns(rows, count), MIN_GROUP)
    layout = layout_of(rows._replace(copies=None), data.encoding, data.units)
    if rows.known is not None:
        design = fit_design(columns, rows, rows.known.centre, count, layout.groups())
        rated = RatedRows(rows, rows.label, rows.known, design(columns.z, rows.known.centre))
        no_smoothing = Smoothing(leverage=0 * rows.known.own, freedom=0 * rows.known.own[0])
        return _Fit(KnownRates(scaler, design), InMemory(rated), no_smoothing, layout)
    fold = folds(seed, data, "treatments", FOLDS)
    curves, rated, smoothing, layout = fit_curves(scaler, columns, rows, fold, layout)
    if table.is_whole:
        return _Fit(curves, InMemory(rated), smoothing, layout)
    return _refitted_to_all_rows(table, data, curves, smoothing, layout.prior_rows)


def _refitted_to_all_rows(
    table: Source[Table],
    data: SeparateLabels,
    curves: Curves,
    smoothing: Smoothing,
    prior_rows: Values,
) -> _Fit:
    """The sample's curves with new deviations, so that a small population has all its rows."""
    count, treatments, features = curves.deviations.shape
    sums = table.weight_sums(table.sample.weight, table.sample.population, count)
    counts_per_weight = sums.counts_per_weight()
    rows = _counted(table.sample, counts_per_weight)
    layout = layout_of(rows, data.encoding, data.units)._replace(prior_rows=prior_rows)
    kernel = functools.partial(_beyond_common_curve, curves, counts_per_weight, table.places())
    grams, by_place = table.sum(kernel)

    # The strata's effects follow from the places' means. Taking them out of the label changes only
    # the part of the Gram matrices that lies between the places.
    means = by_place.means()
    effects = table.by_place(layout.effects(rows.from_places(means[:, features:])))
    net_means = means - np.pad(effects, ((0, 0), (features, 0)))
    owner = table.by_place(rows.population)
    grams = grams - group_products(by_place.weight[:, None] * means, means, owner, count)
    grams = grams + group_products(by_place.weight[:, None] * net_means, net_means, owner, count)

    assert smoothing.free is not None
    by_label = by_treatment_label(grams, treatments)
    deviations = fit_deviations(by_label, curves.design, smoothing.free, False, layout.absorbed())
    curves = curves._replace(shared=deviations.shared, deviations=deviations.own.swapaxes(0, 1))
    state = PopulationRates(curves, mix_of(rows, count), counts_per_weight, effects)
    rated = state.apply(table.sample)
    leverage = deviations.leverage(rated.design[:, :features], rows.population)
    smoothing = smoothing._replace(
        leverage=layout.strata.own_weight()[:, None] * leverage,
        freedom=deviations.freedom,
        deviations=deviations,
        inflation=NO_INFLATION,
    )
    return _Fit(curves, table.map(state.apply, rated), smoothing, layout)


def _beyond_common_curve(
    curves: Curves, counts_per_weight: Values, places: int, table: Table
) -> tuple[Values, PlaceSums]:
    """Of the design φ and of t less the common curve: Gram matrices, and sums by place."""
    rows = _counted(table, counts_per_weight)
    z = scaled(curves.scaler, rows.x).z
    common = curves.common(z)
    beyond = rows.label - common - line_at(curves.line, z)
    columns = np.column_stack([curves.design(z, common), beyond.astype(z.dtype)])
    grams = group_grams(columns, rows.weight, rows.population, len(counts_per_weight))
    return grams, place_sums(rows.place, places, rows.weight, columns)


def rates_of_cells(data: SeparateLabels) -> FittedRates:
    """Nothing is held out, since each cell's variance is known."""
    cells = inputs(data, "treatments")
    people = local(data.table_of("treatments").weight)
    count = len(data.encoding.populations)
    variance = as_columns(xp.asarray(cells.noise, float))
    _, columns = fit_columns(cells.x, cells.weight, population_columns(cells, count))
    layout = layout_of(cells, data.encoding, None).with_prior(cells.label, of_cells=True)
    net = cells._replace(label=cells.label - layout.effects(cells.label))
    model, rates, smoothing = fit_cell_rates(columns, net, variance, count, layout.absorbed())
    covariance = cell_covariances(cells.label, variance, people, data.encoding.kind == "arms")
    errors = cell_errors(net, rates, smoothing, covariance, count)
    summary = _summary_of_cells(cells, people, rates.own, diagonals(covariance), count)
    units = None
    if cells.strata is not None:
        noise = smoothing.leverage**2 * diagonals(covariance)
        keys = xp.column_stack([cells.population, cells.strata])
        by_cell = layout._replace(unit=xp.arange(len(keys)), units=len(keys))
        units = units_of(Units(keys, people, noise, None), smoothing, by_cell)
    return FittedRates(Rates(model, errors, None, summary, data.encoding, units), influence=None)


def _summary_of_cells(
    cells: Table, people: Values, shrunk: Values, variance: Values, count: int
) -> FirstStage:
    """Each population's means. Only `fit_rates` fills in the strength: `fit` measures its own."""
    totals = group_sums(cells.weight, cells.population, count)
    share = ratio(cells.weight, totals[cells.population])[:, None]
    rate, square, shrunk = (
        group_sums(share * values, cells.population, count)
        for values in (cells.label, share * variance, shrunk)
    )
    sizes = group_sums(people, cells.population, count)
    return FirstStage(sizes, rate, xp.sqrt(square), shrunk, strength=0 * rate[0])
