"""From the uplift of a sample to that of its whole table.

    the sample's f₀ -> exact fixed effects -> one step of f on all rows

With e the residual of f₀, that step regresses e + d·f₀ on each treatment's own lever d. It is a
Newton step of instrumental variables, so the rates' shrinkage does not bias it.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.data.design import Design
from jaxuplift.data.source import PlaceSums, place_sums
from jaxuplift.learner.from_sums import FoldSums, Structure, with_new_rules
from jaxuplift.learner.problem import Problem
from jaxuplift.learner.regression import Regression, each_out_of_fold
from jaxuplift.numerics.linalg import apply, mean, ratio
from jaxuplift.numerics.values import Values, pick, stack
from jaxuplift.stages.rows import Residualized, ResidualRows, UpliftFit
from jaxuplift.stages.uplift import each_shifted, own_stage, shrinkage_of, variation_of


class HeldOutUplift(NamedTuple):
    """What gives any rows their uplift and its residual. All but the first field are by place."""

    regressions: Regression
    absorbed: Values  # what a panel's effects have taken from the rates. f multiplies that too
    # The fixed effects that the whole table still shows in the sample's lever, rates and residual.
    on_lever: Values
    on_rates: Values
    on_residual: Values

    def apply(self, rows: ResidualRows) -> ResidualRows:
        absorbed, on_lever, on_rates, on_residual = rows.table.from_places(self[1:])
        stage = rows.first_stage
        lever = stage.lever - on_lever * (stage.lever != 0)
        unshrunk = stage.unshrunk - on_rates
        uplift = np.asarray(each_out_of_fold(self.regressions, rows.features.z, rows.fold), float)
        explained = np.sum((unshrunk + absorbed) * uplift, axis=1)
        residual = (rows.weight > 0) * (rows.label - explained - on_residual)
        return rows._replace(
            lever=rows.lever._replace(value=lever),
            first_stage=stage._replace(lever=lever, unshrunk=unshrunk),
            label=residual + np.sum(unshrunk * uplift, axis=1),
            uplift=uplift,
            residual=residual,
        )


def extend_to_all_rows(
    design: Design, residualized: Residualized, rows: ResidualRows, first: UpliftFit
) -> tuple[Residualized, UpliftFit]:
    """The table with its held-out uplift. If the sample is all of it, that is the sample's.

    Args:
        rows, first: the sample with its uplift, and the fit that gave it.
    """
    source = residualized.source
    if source.is_whole:
        variation = variation_of(rows, first.noise)
        return residualized.with_rows(rows), first._replace(variation=variation)
    state = _with_exact_effects(design, residualized, first.regressions, rows.uplift)
    before = state.apply(source.sample)
    regressions, variation, table_means = _newton_step(residualized, state)

    def calibration(now: ResidualRows) -> Values:
        """The difference estimator: the table's means before, plus the change in the sample."""
        in_sample = source.mean_by_place(before.residual[:, None], now.weight)
        return (now.weight > 0) * now.table.from_places(table_means - in_sample)[:, 0]

    def mean_residual(state: HeldOutUplift) -> Values:
        now = state.apply(source.sample)
        in_sample = source.mean_by_place(now.residual[:, None], now.weight)
        return now.table.from_places(in_sample)[:, 0] + calibration(now)

    shrunk = each_shifted(regressions, 0 * variation, shrinkage_of(residualized.strength))
    # The others' scores must be cleared of all of a weak treatment's effect.
    state = state._replace(regressions=shrunk if len(variation) == 1 else regressions)
    shift = design.level_shift(residualized, mean_residual(state))
    state = state._replace(regressions=each_shifted(state.regressions, shift))
    effects = source.by_place(design.absorb(residualized, mean_residual(state)))
    state = state._replace(on_residual=state.on_residual + effects)

    now = state.apply(source.sample)
    offset = calibration(now)
    sample = now._replace(label=now.label + offset, residual=now.residual + offset)
    fitted = dataclasses.replace(residualized, source=source.map(state.apply, sample))
    return fitted, UpliftFit(each_shifted(shrunk, shift), first.noise, variation, offset)


def _with_exact_effects(
    design: Design, residualized: Residualized, regressions: Regression, uplift: Values
) -> HeldOutUplift:
    """A state whose residual has no fixed effects left. Strata take a pass for that.

    A sample has few rows in each stratum. Its errors in the lever's effects and in the outcome's
    would multiply to a bias that no number of rows in the table would shrink.
    """
    source = residualized.source
    sample = source.sample
    places = source.places()
    absorbed = source.by_place(design.absorbed_rates(residualized))
    zeros = np.zeros(absorbed.shape)
    state = HeldOutUplift(regressions, absorbed, zeros, zeros, zeros[:, 0])
    if not design.has_many_effects:
        effects = design.absorb(residualized, state.apply(sample).residual)
        return state._replace(on_residual=source.by_place(effects))

    def sums(batch: ResidualRows) -> PlaceSums:
        rows = state.apply(batch)
        columns = np.c_[rows.residual, rows.first_stage.lever, rows.first_stage.unshrunk]
        return place_sums(rows.table.place, places, rows.mass(), columns)

    means = sample.table.from_places(source.sum(sums).means())
    effects = source.by_place(design.absorb(residualized, means))
    on_lever, on_rates = np.hsplit(effects[:, 1:], 2)
    on_residual = effects[:, 0] + on_rates @ mean(uplift, sample.weight)
    return state._replace(on_lever=on_lever, on_rates=on_rates, on_residual=on_residual)


def _newton_step(
    residualized: Residualized, state: HeldOutUplift
) -> tuple[Regression, Values, Values]:
    """New rules from the enriched sample, and their coefficients from one pass.

    Returns:
        The regressions; by how many standard errors held-out rows favour their shapes; and the
        table's mean residual in each place, before the step.
    """
    source = residualized.source
    table = source.sample.table
    instruments = residualized.rates.errors.instruments
    weights = pick(source.weight_sums(table.weight, 0 * table.population, 1), 0)
    places = source.places()

    enriched = [_problems(state.apply(rows), instruments, 1.0) for rows in source.enriched()]
    share = sum(len(problems[0][1]) for problems in enriched) / float(weights.rows)
    structures = []
    for j, parts in enumerate(zip(*enriched, strict=True)):
        problem, start = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
        first = pick(state.regressions, j)
        structures.append(with_new_rules(first, problem, start, source.sample.features, share))

    def sums(batch: ResidualRows) -> tuple[list[FoldSums], PlaceSums]:
        rows = state.apply(batch)
        problems = _problems(rows, instruments, weights.counts_per_weight())
        steps = [
            structure.sums(*problem, float(weights.rows))
            for structure, problem in zip(structures, problems, strict=True)
        ]
        return steps, place_sums(rows.table.place, places, rows.mass(), rows.residual[:, None])

    steps, residuals = source.sum(sums)
    regressions, variation = zip(*map(Structure.solved, structures, steps), strict=True)
    return stack([*regressions]), np.array(variation), residuals.means()


def _problems(
    rows: ResidualRows, instruments: Values, counts_per_weight: Values | float
) -> list[tuple[Problem, Values]]:
    """For each treatment, the regression of the residual on its own lever, and f₀."""
    stage = own_stage(rows, instruments)
    weight = rows.mass() * counts_per_weight
    # The residual has seen the lever's own noise, by B·f₀ on average.
    seen = stage.lever * ratio(apply(stage.own_bias, rows.uplift), rows.lever.information)
    labels = rows.residual[:, None] + seen
    return [
        (Problem(rows.features.z, label, lever, weight, rows.fold), start)
        for label, lever, start in zip(labels.T, stage.lever.T, rows.uplift.T, strict=True)
    ]
