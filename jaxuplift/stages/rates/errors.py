"""What the outcome side must know about the errors of the rates.

The shrunk rates form the lever. One more Newton step on their residuals gives *unshrunk* rates π̂,
which are nearly unbiased and enter every estimate only linearly. The outcome side needs that step,
the covariance of π̂, and its covariance B with the shrunk rates, which have seen the same rows.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.source import Source
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.numerics.groups import (
    Tally,
    group_grams,
    group_lines,
    group_products,
    group_sums,
)
from jaxuplift.numerics.least_squares import ROUNDING, design_effect, inverse
from jaxuplift.numerics.linalg import (
    as_diagonals,
    diagonals,
    dot,
    einsum,
    mean,
    or_one,
    ratio,
)
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.curves import RatedRows, Smoothing, mix_of, one_less
from jaxuplift.stages.rates.deviations import Deviations
from jaxuplift.stages.rates.layout import Inflation, Layout
from jaxuplift.stages.rates.saved import FirstStage, RateErrors

# Rows for each feature but the constant. A large population hardly feels it. In a small one it
# keeps the step's noise from row to row below a quarter of the variance of t.
_STEP_RIDGE = 1.0


class Influence(NamedTuple):
    """Each cluster's influence on the steps of the units that it has treatment rows in.

    All but the first field have an entry for each such pair of a cluster and a unit.
    """

    solver: Values  # (units, features, features)
    products: Values  # (pairs, treatments, features): Σ w·e·ψ, for what the step leaves, e
    cluster: Values
    unit: Values

    def by_cluster(self, exposure: Values, clusters: int) -> Values:
        """Each cluster's pull on an estimate with these weights on the steps."""
        slopes = dot(exposure, self.solver)[self.unit]
        return group_sums(einsum("pjf,pjf->p", slopes, self.products), self.cluster, clusters)

    def on_steps(self, factor: Values) -> Values:
        """How the steps move if each cluster counts `factor` more: the transpose of the above."""
        products = factor[self.cluster, None, None] * self.products
        return dot(group_sums(products, self.unit, len(self.solver)), self.solver)


class ResidualSums(NamedTuple):
    """By population, with the design ψ and the residuals e. Those of several batches add up."""

    grams: Values  # G = Σ w·ψψᵀ
    products: Values  # Σ w·eψᵀ
    meat: Values  # M = Σ w²·(e⊗ψ)(e⊗ψ)ᵀ / (1 - h), as in HC2

    def pooled(self) -> Values:
        return self.grams.sum(axis=0) / self.grams[:, 0, 0].sum()

    def solver(self) -> Values:
        features = self.grams.shape[1]
        ridge = _STEP_RIDGE * features * (np.arange(features) > 0) * xp.diag(self.pooled())
        return inverse(
            self.grams + as_diagonals(ridge[None] + ROUNDING * diagonals(self.grams) + 1e-9)
        )


def _residual_sums(rated: RatedRows, noise: Values, units: int) -> ResidualSums:
    design = rated.design
    weight = rated.rows.weight
    unit = rated.rows.unit_or_population()
    size = or_one(xp.abs(noise).max(axis=0))  # its square may be beyond float32
    scores = (noise / size[None]).astype(design.dtype)[:, :, None] * design[:, None]
    meat = group_grams(scores.reshape(len(design), -1), weight**2, unit, units)
    sizes = xp.repeat(size, design.shape[1])
    return ResidualSums(
        group_grams(design, weight, unit, units),
        group_products(weight[:, None] * rated.residual(), design, unit, units),
        meat * xp.outer(sizes, sizes)[None],
    )


class PopulationSums(NamedTuple):
    """By population, of the counts c, and of t less a value near its mean, which is r."""

    rows: Values
    total: Values  # Σ c
    rate: Values  # (populations, treatments): Σ c·r
    shrunk: Values  # Σ c·π
    leverage: Values  # Σ h
    squares: Values  # (populations, 3, treatments): Σ c², Σ c²·r and Σ c²·r²

    def first_stage(self, origin: Values, clustering: Values | float) -> FirstStage:
        """Each population's means. Only `fit_rates` fills in the strength."""
        count = self.total[:, None]
        shift = ratio(self.rate, count)
        scatter = (
            self.squares[:, 2] - 2 * shift * self.squares[:, 1] + shift**2 * self.squares[:, 0]
        )
        std_error = ratio(xp.sqrt(clustering * xp.maximum(scatter, 0)), count)
        shrunk = ratio(self.shrunk, count)
        return FirstStage(self.rows, origin + shift, std_error, shrunk, strength=0 * origin[0])


def _population_sums(rated: RatedRows, leverage: Values, origin: Values) -> PopulationSums:
    rows = rated.rows
    count = rows.weight[:, None]
    rate = count * (rows.label - origin[rows.population])
    squares = xp.stack([count**2 + 0 * rate, count * rate, rate**2], axis=1)
    parts = rows.weight > 0, rows.weight, rate, count * rated.rates.own, leverage, squares
    return PopulationSums(*(group_sums(part, rows.population, len(origin)) for part in parts))


class _PairSums(NamedTuple):
    """Over the rows that a cluster has in a unit, of the counts c and a score s."""

    total: Values  # Σ c
    score: Values  # Σ c·s
    squares: Values  # (pairs, 3): Σ c², Σ c²·s and Σ c²·s²
    design: Values  # Σ c·ψ
    products: Values  # (pairs, treatments, features): Σ c·e·ψ


def _pair_sums(rated: RatedRows, score: Values) -> Tally[_PairSums]:
    rows = rated.rows
    assert rows.cluster is not None
    count = rows.weight
    weighted = count * score
    design = count.astype(rated.design.dtype)[:, None] * rated.design
    products = rated.residual().astype(design.dtype)[:, :, None] * design[:, None]
    squares = xp.stack([count**2, count * weighted, weighted**2], axis=1)
    keys = xp.column_stack([rows.cluster, rows.unit_or_population()])
    return Tally(keys, _PairSums(count, weighted, squares, design, products))


class _Residuals(NamedTuple):
    """What a pass over the residuals needs to know besides the rows."""

    leverage: Values  # by place, that of a row with a count of 1
    origin: Values  # (populations, treatments): the sample's mean t
    units: int
    score_size: Values | None  # (treatments,), if clusters cut across the populations

    def sums(
        self, rated: RatedRows
    ) -> tuple[ResidualSums, PopulationSums, Tally[_PairSums] | None]:
        leverage = rated.rows.weight[:, None] * rated.rows.from_places(self.leverage)
        noise = _unbiased_noise(rated, leverage)
        pairs = None
        if self.score_size is not None:
            score = ratio(rated.rates.apart() * noise, self.score_size[None]).sum(axis=1)
            pairs = _pair_sums(rated, score)
        by_population = _population_sums(rated, leverage, self.origin)
        return _residual_sums(rated, noise, self.units), by_population, pairs


def _unbiased_noise(rated: RatedRows, leverage: Values) -> Values:
    """The residual over √(1 - h), as in HC2."""
    return rated.residual() / xp.sqrt(one_less(leverage))


class RowErrors(NamedTuple):
    errors: RateErrors
    first_stage: FirstStage
    influence: Influence | None
    counts: Values  # (units,): their effective rows
    noise: Values  # (units, treatments): the variance of their shrunk rates


def row_errors(
    source: Source[RatedRows], smoothing: Smoothing, layout: Layout, clusters: int
) -> RowErrors:
    """The errors of rates that were fitted to treatment rows, from one pass over their residuals.

    Args:
        clusters: their number, if they cut across the populations, and otherwise 0.
    """
    rated = source.sample
    weight = rated.rows.weight
    per_count = ratio(smoothing.leverage, layout.strata.own_weight()[:, None])
    score_size = None
    if clusters:
        scores = rated.rates.apart() * _unbiased_noise(rated, smoothing.leverage)
        score_size = xp.sqrt(mean(scores**2, weight))
    origin = mix_of(rated.rows, layout.populations).overall
    state = _Residuals(source.mean_by_place(per_count, weight), origin, layout.units, score_size)
    sums, by_population, pairs = source.sum(state.sums)

    across, within = (1.0, 1.0) if pairs is None else _design_effects(pairs, clusters)
    counts = sums.grams[:, 0, 0]
    number = instruments(by_population.leverage.sum(axis=0), smoothing.freedom, counts)
    inflation = smoothing.inflation
    if smoothing.deviations is not None:  # known rates take nothing from the residuals
        inflation = layout.inflation().times(inflation)
    errors, noise = errors_of(sums, smoothing.deviations, number, inflation, across, within)
    influence = None if pairs is None else _influence(pairs, sums.solver(), errors.step)
    return RowErrors(errors, by_population.first_stage(origin, across), influence, counts, noise)


def _influence(pairs: Tally[_PairSums], solver: Values, step: Values) -> Influence:
    """Each entry's rows are taken to lie at their mean ψ, which is exact for a single row."""
    sums = pairs.sums
    mean_design = ratio(sums.design, sums.total.astype(sums.design.dtype)[:, None])
    stepped = group_lines(step, (mean_design, pairs.keys[:, 1])).astype(sums.design.dtype)
    left = Tally(pairs.keys, sums.products - stepped[:, :, None] * sums.design[:, None]).merged()
    return Influence(solver, left.sums, *left.keys.T)


def errors_of(
    sums: ResidualSums,
    deviations: Deviations | None,
    instruments: Values,
    inflation: Inflation,
    across: Values | float,
    within: Values | float,
) -> tuple[RateErrors, Values]:
    """The errors, and the shrunk rates' noise. The last three arguments are design effects.

    With Gram matrix G, a population's shrunk coefficients are S·Σψt and its step is R·Σψe, for
    R = (G + ridge)⁻¹. Together they are T·Σψt, for T = S + R - RGS. With the sandwich's meat M and
    the prior's covariance Λ,

        covariance = T M Tᵀ + (I - TG) Λ (I - TG)ᵀ,    B = mean over rows of ψᵀ S M R ψ.
    """
    # Axes: u is the unit, j and k are treatments, and f and g are features.
    units, treatments, features = sums.products.shape
    grams = sums.grams
    solver = sums.solver()
    pooled = sums.pooled()
    meat = inflation.noise[:, None, None] * sums.meat
    shrinker, prior = _shrinkage(deviations, units, treatments, features)

    unreached = np.eye(features)[None] - dot(solver, grams)
    total = _block_diagonal(solver[None] + dot(unreached[None], shrinker))
    sampling = inflation.rate[:, None, None] * dot(dot(total, meat), total.swapaxes(1, 2))
    bias = dot(unreached[None], np.eye(features)[None, None] - dot(shrinker, grams[None]))
    of_prior = _block_diagonal(dot(bias * prior[:, None, None], bias.swapaxes(2, 3)))
    covariance = across * sampling + of_prior

    shrunk_meat = dot(_block_diagonal(shrinker), meat).reshape(units, *2 * (treatments, features))
    own_bias = einsum("ujfkg,ufg->ujk", shrunk_meat, dot(pooled[None], solver))
    own_meat = xp.einsum("ujfjg->jufg", shrunk_meat)
    noise = einsum("jufg,jufg->uj", own_meat, dot(pooled[None, None], shrinker))
    # B's form in ψ is pooled over the populations, so that a file need not hold each one's.
    bias_form = einsum("jufg,u->jfg", dot(own_meat, solver[None]), grams[:, 0, 0])
    bias_form = ratio(bias_form, xp.abs(bias_form).max(axis=(1, 2), keepdims=True))
    step = dot(sums.products, solver)
    return RateErrors(step, covariance, within * own_bias, instruments, bias_form), within * noise


def _shrinkage(
    deviations: Deviations | None, count: int, treatments: int, features: int
) -> tuple[Values, Values]:
    """Each treatment's S and the diagonal of its Λ. Both are 0 for what was not shrunk."""
    if deviations is None:
        return xp.zeros((treatments, count, features, features)), xp.zeros((treatments, features))
    solver = deviations.solver
    prior = deviations.prior
    more = (0, features - prior.shape[1])
    same = (0, 0)
    return xp.pad(solver, (same, same, more, more)), xp.pad(prior, (same, more))


def _block_diagonal(blocks: Values) -> Values:
    """From treatments by groups by matrices, one matrix for each group."""
    treatments, groups, size, _ = blocks.shape
    spread = blocks.swapaxes(0, 1)[:, :, :, None] * np.eye(treatments)[None, :, None, :, None]
    return spread.reshape(groups, treatments * size, treatments * size)


def _design_effects(pairs: Tally[_PairSums], clusters: int) -> tuple[Values, Values]:
    """Kish's factors by which clusters raise the variance of Σ d·t, and of a population's rate."""
    sums = pairs.sums
    # The lever has seen each row's own noise, so the scores have a mean that is no cluster's doing.
    centre = ratio(sums.score.sum(), sums.total.sum())
    totals = sums.score - centre * sums.total
    square = dot(sums.squares.sum(axis=0), xp.stack([centre**2, -2 * centre, xp.ones(())]))
    by_cluster = group_sums(totals, pairs.keys[:, 0], clusters)
    by_pair = Tally(pairs.keys, totals).merged().sums
    return design_effect(by_cluster, square), design_effect(by_pair, square)


def instruments(leverage: Values, freedom: Values, counts: Values) -> Values:
    """(tr H)² / tr H² for the hat matrix H, less the part that all the groups share.

    Args:
        leverage, freedom: tr H and tr H², for each treatment.
        counts: each group's rows.
    """
    return (1 - 1 / xp.sum(counts > 0)) * ratio(leverage**2, freedom)


def cell_errors(
    cells: Table, rates: RowRates, smoothing: Smoothing, covariance: Values, count: int
) -> RateErrors:
    """A cell's step leads back to what was counted there."""
    step = cells.label - rates.own
    own_bias = smoothing.leverage[:, :, None] * covariance
    sizes = group_sums(cells.weight, cells.population, count)
    number = instruments(smoothing.leverage.sum(axis=0), smoothing.freedom, sizes)
    return RateErrors(step[:, :, None], covariance, own_bias, number)
