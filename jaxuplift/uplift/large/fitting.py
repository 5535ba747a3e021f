"""The cross-fit of an outcome table that is not in memory.

    the stages on the sample -> exact fixed effects -> one step of the uplift on all rows

With f₀ from the sample, and e its residual, that step regresses e + d·f₀ on each treatment's own
lever d. It is a Newton step of instrumental variables, so the rates' shrinkage does not bias it.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.data.large import Batch, PlaceMeans, Stream
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner import large as learner
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import Problem
from jaxuplift.learner.regression import shifted
from jaxuplift.numerics.linalg import mean, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, pick, stack
from jaxuplift.panels.comparison import Comparison, without_effects
from jaxuplift.rates.errors import Influence
from jaxuplift.rates.fitting import Rates
from jaxuplift.uplift.adjusting import Adjusted, adjusted_for_features
from jaxuplift.uplift.crossfit import CrossFit, fit_uplift, own_effects
from jaxuplift.uplift.large.calibration import ResidualSums, calibrated, place_means, residual_sums
from jaxuplift.uplift.large.carrier import Carried, Carrier
from jaxuplift.uplift.panel import panel_rows
from jaxuplift.uplift.pilot import Pilot, own_stage, shrinkage_of
from jaxuplift.uplift.rows import ResidualizedRows, Tick, cross_sectional_rows


class AllRows(NamedTuple):
    """What a cross-fit of a sample knows of its table."""

    carrier: Carrier
    rows: float
    variation: np.ndarray  # by how many standard errors held-out rows favour each uplift's shape


def fit_all_rows(
    seed: Values,
    data: SeparateLabels,
    stream: Stream,
    rates: tuple[Rates, Influence | None],
    tick: Tick,
) -> CrossFit:
    parameters = Parameters()
    if data.encoding.is_panel:
        adjusted = adjusted_panel(seed, data, stream, rates[0], parameters)
        rows = panel_rows(adjusted, data, parameters, tick)
    else:
        rows = cross_sectional_rows(seed, data, rates[0], parameters, tick)
    rows, first = rows._replace(influence=rates[1]), fit_uplift(rows, data)[1]
    carrier = _centred(seed, data, rows, first, parameters, stream)
    before = carrier.completed(data, rows, stream.place)

    structures = _searched(carrier, stream, rows.features)
    sizes = stream.powers.sum(axis=1)
    steps, sums = stream.total(functools.partial(_sums, carrier, structures, sizes))
    regressions, variation = zip(*map(learner.Structure.solved, structures, steps), strict=True)
    shrinkage = np.asarray(shrinkage_of(rows))
    shrunk = stack([shifted(one, 0.0, s) for one, s in zip(regressions, shrinkage, strict=True)])
    # The others' scores must be cleared of all of a weak treatment's effect.
    carrier = dataclasses.replace(
        carrier, regressions=shrunk if len(shrinkage) == 1 else stack([*regressions])
    )
    now = carrier.completed(data, rows, stream.place)
    if rows.panel is not None:  # the level is the kriging's
        residuals = rows.panel.grid.means(place_means(sums, before, now, stream))
        shift = rows.panel.whole.of(residuals - rows.panel.misfit)
        shrunk = stack([shifted(pick(shrunk, j), level) for j, level in enumerate(shift)])
        moved = [shifted(pick(carrier.regressions, j), level) for j, level in enumerate(shift)]
        carrier = dataclasses.replace(carrier, regressions=stack(moved))
        now = carrier.completed(data, rows, stream.place)
    effects = _effects(rows, place_means(sums, before, now, stream))
    carrier = dataclasses.replace(
        carrier, on_residual=carrier.on_residual + effects[stream.example]
    )
    now = carrier.completed(data, rows, stream.place)
    tick()

    residual = calibrated(sums, before, now, _weighted_lever(before, structures), stream)
    thinning = stream.thinning(np.asarray(rows.weight))
    rows = now.rows._replace(
        label=now.rows.label - now.residual + residual,
        panel=rows.panel and rows.panel._replace(thinning=thinning),
    )
    pilot = Pilot(shrunk, now.uplift, first.noise, residual)
    noise = first.noise * np.sqrt(np.where(thinning > 0, thinning, 1))
    found = own_effects(rows, pilot._replace(noise=noise), data)
    return CrossFit(rows, pilot, found, AllRows(carrier, sizes[0], np.array(variation)))


def adjusted_panel(
    seed: Values, data: SeparateLabels, stream: Stream, rates: Rates, parameters: Parameters
) -> Adjusted:
    """The sample's adjusted values, moved to the table's own means in each place."""
    found = adjusted_for_features(seed, data, rates, parameters)
    compact = parameters.compact(stream.example)

    def columns(own: Adjusted) -> np.ndarray:
        return np.column_stack([own.y, own.outcome, own.treatment, own.rates.value])

    def means(batch: Batch) -> PlaceMeans:
        with_rates = dataclasses.replace(batch.data, rates=rates)
        own = adjusted_for_features(seed, with_rates, rates, compact.at(batch.place))
        return batch.means(columns(own), own.weight > 0)

    shift = stream.total(means).value() - stream.sample_means(columns(found), found.weight)
    moved = columns(found) + shift[stream.place]
    treatment, value = np.hsplit(moved[:, 2:], 2)
    rates_at_rows = found.rates._replace(value=value)
    return found._replace(
        y=moved[:, 0], outcome=moved[:, 1], treatment=treatment, rates=rates_at_rows
    )


def large_comparison(
    seed: Values, data: SeparateLabels, stream: Stream, rates: Rates
) -> Comparison:
    adjusted = adjusted_panel(seed, data, stream, rates, Parameters())
    return adjusted.comparison()._replace(thinning=stream.thinning(adjusted.weight))


def _effects(rows: ResidualizedRows, values: np.ndarray) -> np.ndarray:
    """The fit of the fixed effects, and of the mean, to values by row."""
    if rows.panel is not None:
        return values - without_effects(values, rows.panel.grid, rows.panel.kriging.effects)
    return np.asarray(rows.fixed.fitted(values) + mean(values, rows.weight))


def _centred(
    seed: Values,
    data: SeparateLabels,
    rows: ResidualizedRows,
    first: Pilot,
    parameters: Parameters,
    stream: Stream,
) -> Carrier:
    """A carrier whose residual has no fixed effects left. Strata take a pass for that.

    A sample has few rows in each stratum. Its errors in the lever's effects and in the outcome's
    would multiply to a bias that no number of rows in the table would shrink.
    """
    example, zeros = stream.example, np.zeros((len(stream.example), first.uplift.shape[1]))
    taken = zeros
    if rows.panel is not None:
        taken = np.asarray(rows.panel.treatment - rows.first_stage.unshrunk)[example]
    compact = parameters.compact(example)
    carrier = Carrier(
        seed, rows.rates, compact, first.regressions, taken, zeros, zeros, zeros[:, 0]
    )
    if not rows.fixed.strata.codes:
        effects = _effects(rows, carrier.completed(data, rows, stream.place).residual)
        return dataclasses.replace(carrier, on_residual=effects[example])

    def means(batch: Batch) -> PlaceMeans:
        own = carrier(batch)
        stage = own.rows.first_stage
        return batch.means(np.c_[own.residual, stage.lever, stage.unshrunk], own.rows.weight > 0)

    effects = _effects(rows, stream.total(means).value()[stream.place])[example]
    on_lever, on_rates = np.hsplit(effects[:, 1:], 2)
    on_residual = effects[:, 0] + on_rates @ mean(first.uplift, rows.weight)
    return dataclasses.replace(
        carrier, on_lever=on_lever, on_rates=on_rates, on_residual=on_residual
    )


def _problems(found: Carried, weight: np.ndarray) -> list[tuple[Problem, np.ndarray]]:
    """For each treatment, the regression of the residual on its own lever, and f₀."""
    rows, own = found.rows, own_stage(found.rows)
    z, weight = rows.features.z, weight * (rows.weight > 0)
    # The residual has seen the lever's own noise, by B·f₀ on average.
    seen = own.lever * ratio(
        np.sum(own.own_bias * found.uplift[:, None], 2), rows.lever.information
    )
    return [
        (Problem(z, found.residual + seen[:, j], own.lever[:, j], weight, rows.fold), start)
        for j, start in enumerate(found.uplift.T)
    ]


def _searched(carrier: Carrier, stream: Stream, columns: Columns) -> list[learner.Structure]:
    parts = [_problems(carrier(batch), batch.weight()) for batch in stream.enriched]
    share = sum(len(batch.place) for batch in stream.enriched) / stream.powers[0].sum()

    def searched(j: int) -> learner.Structure:
        problem, start = jax.tree.map(
            lambda *own: np.concatenate(own), *(part[j] for part in parts)
        )
        return learner.search(pick(carrier.regressions, j), problem, start, columns, share)

    return [searched(j) for j in range(len(parts[0]))]


def _weighted_lever(found: Carried, structures: list[learner.Structure]) -> np.ndarray:
    """The weights of the residuals in a constant uplift. They matter only with clusters."""
    if not found.data.clusters:
        return np.zeros((len(found.residual), 0))
    z = found.rows.features.z
    noise = np.exp(np.mean([np.log(structure.noise(z)) for structure in structures], axis=0))
    return np.asarray(own_stage(found.rows).lever / noise[:, None] ** 2)


def _sums(
    carrier: Carrier, structures: list[learner.Structure], sizes: np.ndarray, batch: Batch
) -> tuple[list[learner.Sums], ResidualSums]:
    found, (rows, total, square) = carrier(batch), sizes
    problems = zip(structures, _problems(found, batch.weight() * total / square), strict=True)
    steps = [structure.sums(*problem, rows) for structure, problem in problems]
    return steps, residual_sums(found, batch, _weighted_lever(found, structures))
