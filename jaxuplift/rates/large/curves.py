"""The rates of populations, from a treatment table that is not in memory.

The sample gives the curves. A first pass gives each unit's Gram matrix, from which the deviations
are fitted again, so that a small population has all its rows. A second sums the residuals.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxuplift.data.inputs import counted_by_population, inputs, population_columns
from jaxuplift.data.large import Batch, PlaceMeans, Stream
from jaxuplift.data.tables import RowRates, SeparateLabels, Table
from jaxuplift.learner.columns import scaled
from jaxuplift.minimax.scaling import with_width
from jaxuplift.numerics.groups import (
    Tally,
    group_grams,
    group_lines,
    group_products,
    group_sums,
    tally,
)
from jaxuplift.numerics.least_squares import design_effect
from jaxuplift.numerics.linalg import as_diagonals, diagonals, mean, or_one, ratio
from jaxuplift.numerics.values import Values, pick
from jaxuplift.rates.curves import Fitted, fit_all_deviations, mix_of, one_less
from jaxuplift.rates.errors import Influence, ResidualSums, errors_of, instruments, residual_sums
from jaxuplift.rates.fitting import Rates, learn_rates
from jaxuplift.rates.layout import Layout, layout_of
from jaxuplift.rates.saved import Curves, FirstStage, Mix, Units, curves_at, line_at
from jaxuplift.rates.units import fit_units, units_of


class _Model(NamedTuple):
    """What a batch needs. It gains the fields with defaults from the first pass."""

    curves: Curves
    mix: Mix
    scale: np.ndarray  # (populations,): from weights to counts, which sum to the effective size
    unit: np.ndarray  # (places,)
    units: int
    effects: np.ndarray  # (places, treatments): the strata's
    sizes: np.ndarray  # (treatments,): the root mean square of the lever times the label
    deviations: Values | None = None  # the units'
    leverage: np.ndarray | None = None  # (units, treatments): that of a row with a count of 1

    def rows(self, batch: Batch) -> Table:
        rows = inputs(batch.data, "treatments")
        return rows._replace(weight=batch.weight() * self.scale[rows.population])


def large_rates(
    seed: Values, data: SeparateLabels, stream: Stream
) -> tuple[Rates, Influence | None]:
    start, count = learn_rates(seed, data)[0], len(data.encoding.populations)
    assert isinstance(start.model, Curves)
    rows = inputs(data, "treatments")
    sizes, totals, squares = stream.by_group(rows.population, count)
    scale, weight = ratio(totals, squares), np.asarray(data.table_of("treatments").weight, float)
    prior_rows = _prior_rows(start.model, counted_by_population(rows, count), data)
    rows = rows._replace(weight=weight * scale[rows.population])
    layout = layout_of(rows, data.encoding, data.units)._replace(prior_rows=prior_rows)
    mix = mix_of(rows, count)
    apart = curves_at(start.model, rows.x, rows.population, mix)[0].apart()
    unit, typical = np.asarray(layout.unit)[stream.example], mean(apart**2, rows.weight)
    typical = np.sqrt(typical * mean((rows.label - mean(rows.label, weight)) ** 2, weight))
    model = _Model(start.model, mix, scale, unit, layout.units, np.zeros(0), typical)
    model, fitted, number = _with_deviations(model, rows, layout, stream)

    sums, means, pairs = stream.total(functools.partial(_residuals, model))
    across, within = (1.0, 1.0) if pairs is None else _design_effects(pairs, layout.units)
    inflation = layout.inflation()
    errors, noise = errors_of(sums, fitted.deviations, number, inflation, across, within)
    influence = None if pairs is None else _influence(pairs, sums, errors.step)

    rate, shrunk, first, second = ratio(means.swapaxes(0, 1), (scale * totals)[:, None])
    variance = ratio(np.maximum(second - 2 * rate * first + rate**2, 0), (scale * totals)[:, None])
    summary = FirstStage(sizes, rate, np.sqrt(across * variance), shrunk, strength=0 * rate[0])
    units = start.units
    if units is not None:
        units = Units(units.keys, sums.grams[:, 0, 0], noise, model.deviations)
        units = units_of(units, fitted, layout)
    changes = {"model": model.curves, "errors": errors, "first_stage": summary, "units": units}
    return dataclasses.replace(start, **changes), influence  # type: ignore[arg-type]


def _prior_rows(curves: Curves, sample: Table, data: SeparateLabels) -> Values:
    """The layout's, from the sample's rows as they are, and not as those that they stand for."""
    layout = layout_of(sample._replace(copies=None), data.encoding, data.units)
    common = curves.common(scaled(curves.scaler, sample.x).z)
    return layout.with_prior(sample.label - common).prior_rows


def _grams(model: _Model, batch: Batch) -> tuple[Values, PlaceMeans]:
    """Of the design φ and the label less the common curve: by unit, and as means by place."""
    rows = model.rows(batch)
    z = scaled(model.curves.scaler, rows.x).z
    common = model.curves.common(z)
    left = rows.label - common - line_at(model.curves.line, z)
    columns = np.column_stack([model.curves.design(z, common), left.astype(z.dtype)])
    grams = group_grams(columns, rows.weight, model.unit[batch.place], model.units)
    return grams, batch.means(columns)


def _with_deviations(
    model: _Model, rows: Table, layout: Layout, stream: Stream
) -> tuple[_Model, Fitted, Values]:
    """The model after the first pass, its fit to sigma points, and its number of instruments."""
    (grams, places), treatments = stream.total(functools.partial(_grams, model)), len(model.sizes)
    means, features = places.value(), grams.shape[1] - treatments
    effects = np.asarray(layout.effects(means[stream.place, features:]))[stream.example]
    net = means - np.pad(effects, ((0, 0), (features, 0)))
    counts = (places.weight * model.scale[rows.population[stream.example]])[:, None]
    for sign, centre in ((-1, means), (1, net)):
        grams = grams + sign * group_products(counts * centre, centre, model.unit, model.units)

    points, weight, unit = _sigma_points(np.asarray(grams))
    example = np.zeros(model.units, int)
    example[model.unit[counts[:, 0] > 0]] = stream.example[counts[:, 0] > 0]
    stand_ins = pick(rows._replace(x=rows.x[:, :0], copies=None), example[unit])
    stand_ins = stand_ins._replace(label=points[:, features:], weight=weight)
    strata = stand_ins.within(layout.encoding)
    own = layout._replace(strata=strata, population=stand_ins.population, unit=unit)

    curves, phi, label = model.curves, points[:, :features], stand_ins.label
    varies = scaled(curves.scaler, rows.x[:1]).nonlinear
    free = varies & ~with_width(population_columns(rows, layout.populations), len(varies))
    weights, absorbed = weight[:, None] + 0 * label, layout.absorbed()
    found, departure, leverage = fit_all_deviations(
        curves.design, phi, free, stand_ins, label, weights, layout.populations, False, absorbed
    )
    curves = curves._replace(shared=found.shared, deviations=found.own.swapaxes(0, 1))
    rates = RowRates(departure, departure, departure[:, :0], departure[:, :0])
    deviations, fitted = None, Fitted(rates, phi, leverage, found.freedom, found, free=free)
    if rows.unit is not None:
        owner = rows.population[example]
        deviations, fitted = fit_units(owner, curves.design, stand_ins, fitted, own)
    leverage = ratio(group_sums(np.asarray(fitted.leverage), unit, model.units), grams[:, :1, 0])
    model = model._replace(curves=curves, effects=effects, deviations=deviations, leverage=leverage)
    return model, fitted, instruments(stand_ins._replace(population=unit), fitted, model.units)


def _sigma_points(grams: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A few weighted rows for each group that have its Gram matrix (Julier and Uhlmann, 1997).

    The first column is a constant. Least squares on these rows is least squares on the group's own.
    """
    (groups, size, _), totals = grams.shape, grams[:, 0, 0]
    second = ratio(grams, totals[:, None, None])
    covariance = second - second[:, :, :1] * second[:, :1]
    unit = np.sqrt(or_one(diagonals(second)))
    values, vectors = np.linalg.eigh(covariance / unit[:, :, None] / unit[:, None])
    steps = as_diagonals(np.sqrt(size * np.maximum(values, 0))) @ vectors.swapaxes(1, 2)
    points = second[:, :1] + unit[:, None] * np.concatenate([steps, -steps], axis=1)
    group = np.repeat(np.arange(groups), 2 * size)
    return points.reshape(-1, size), totals[group] / (2 * size), group


class _Pairs(NamedTuple):
    """Sums over the rows that a cluster has in a unit, of the counts c and a score s."""

    tally: Tally  # of c, of c·s, and of c·residual·ψ
    squares: np.ndarray  # over all rows: of c², c²·s and c²·s²


def _residuals(model: _Model, batch: Batch) -> tuple[ResidualSums, Values, _Pairs | None]:
    assert model.leverage is not None
    rows, unit = model.rows(batch), model.unit[batch.place]
    rates, design = curves_at(model.curves, rows.x, rows.population, model.mix)
    if model.deviations is not None:
        phi = design[:, : model.deviations.shape[2]]
        rates = rates._replace(own=rates.own + group_lines(model.deviations, (phi, unit)))
    counts, label = np.asarray(rows.weight)[:, None], rows.label
    residual = label - model.effects[batch.place] - rates.own
    noise = residual / np.sqrt(one_less(counts * model.leverage[unit]))
    sums = residual_sums(rows._replace(population=unit), design, residual, noise, model.units)
    values = counts[:, None] * np.stack([label, rates.own, counts * label, counts * label**2], 1)
    means = group_sums(values, rows.population, len(model.scale))
    if rows.cluster is None or batch.data.nested:
        return sums, means, None
    score = ratio(rates.apart() * noise, model.sizes).sum(axis=1, keepdims=True)
    products = (residual[:, :, None] * design[:, None]).reshape(len(score), -1)
    pair = np.asarray(rows.cluster, np.int64) * model.units + unit
    by_pair = tally(pair, counts * np.column_stack([np.ones(len(score)), score, products]))
    return sums, means, _Pairs(by_pair, counts[:, 0] ** 2 @ score ** np.arange(3)[None])


def _design_effects(pairs: _Pairs, units: int) -> tuple[float, float]:
    counts, scores = pairs.tally.sums[:, :2].T
    centre = scores.sum() / counts.sum()
    totals, square = scores - centre * counts, pairs.squares @ [centre**2, -2 * centre, 1]
    by_cluster = np.bincount(pairs.tally.keys // units, totals)
    return float(design_effect(by_cluster, square)), float(design_effect(totals, square))


def _influence(pairs: _Pairs, sums: ResidualSums, step: Values) -> Influence:
    """Each pair stands for a row of each treatment, whose design is its sum of residual·ψ."""
    (cluster, unit), (_, treatments, features) = np.divmod(pairs.tally.keys, len(step)), step.shape
    taken = ratio(step @ sums.grams, sums.grams[:, :1, :1])[unit] * pairs.tally.sums[:, :1, None]
    design = pairs.tally.sums[:, 2:].reshape(-1, features) - taken.reshape(-1, features)
    residual = np.tile(np.eye(treatments), (len(unit), 1))
    return Influence(sums.solver(), design, residual, *np.repeat([unit, cluster], treatments, 1))
