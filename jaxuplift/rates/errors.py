"""What the outcome side must know about the errors of the rates.

The shrunk rates form the lever. One more Newton step on their residuals gives *unshrunk* rates π̂,
which are nearly unbiased and enter every estimate only linearly. The outcome side needs that step,
the covariance of π̂, and its covariance B with the shrunk rates, which have seen the same rows.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.tables import Table
from jaxuplift.numerics.groups import (
    group_grams,
    group_lines,
    group_products,
    group_sums,
    row_codes,
)
from jaxuplift.numerics.least_squares import ROUNDING, design_effect, inverse
from jaxuplift.numerics.linalg import (
    as_diagonals,
    diagonals,
    dot,
    mean,
    or_one,
    ratio,
    unit_columns,
)
from jaxuplift.numerics.values import Values, xp
from jaxuplift.rates.curves import Fitted, one_less
from jaxuplift.rates.deviations import Deviations
from jaxuplift.rates.layout import Inflation
from jaxuplift.rates.saved import RateErrors

# Rows for each feature but the constant. A large population hardly feels it. In a small one it
# keeps the step's noise from row to row below a quarter of the variance of t.
_STEP_RIDGE = 1.0


class Influence(NamedTuple):
    """Each treatment row's influence on its population's step, for clusters in both tables."""

    solver: Values  # (populations, features, features)
    design: Values
    residual: Values  # (rows, treatments), times the row's weight
    population: Values
    cluster: Values

    def by_cluster(self, exposure: Values, clusters: int) -> Values:
        slopes = group_lines(dot(exposure, self.solver), (self.design, self.population))
        return group_sums(xp.sum(slopes * self.residual, axis=1), self.cluster, clusters)

    def on_steps(self, factor: Values) -> Values:
        """How the steps move if each cluster counts `factor` more: the transpose of the above."""
        residual = factor[self.cluster, None] * self.residual
        sums = group_products(residual, self.design, self.population, len(self.solver))
        return dot(sums, self.solver)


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


def residual_sums(
    rows: Table, design: Values, residual: Values, noise: Values, count: int
) -> ResidualSums:
    """`noise` is the residual over √(1 - h)."""
    unit = or_one(xp.abs(noise).max(axis=0))  # its square may be beyond float32
    scores = (noise / unit[None]).astype(design.dtype)[:, :, None] * design[:, None]
    meat = group_grams(scores.reshape(len(design), -1), rows.weight**2, rows.population, count)
    units = xp.repeat(unit, design.shape[1])
    return ResidualSums(
        group_grams(design, rows.weight, rows.population, count),
        group_products(rows.weight[:, None] * residual, design, rows.population, count),
        meat * xp.outer(units, units)[None],
    )


def row_errors(
    rows: Table, fitted: Fitted, count: int, clusters: int, inflation: Inflation
) -> tuple[RateErrors, Values, Influence | None, Values]:
    """The errors, the clusters' design effect, the rows' influence, and the shrunk rates' noise.

    With strata, the populations here are the units.
    """
    design, residual = fitted.design, rows.label - fitted.rates.own
    noise = residual / xp.sqrt(one_less(fitted.leverage))
    sums = residual_sums(rows, design, residual, noise, count)
    across: Values = xp.ones(())
    within, cluster, influence = across, rows.cluster if clusters else None, None
    if cluster is not None:
        across, within = _design_effects(rows, cluster, clusters, fitted, noise)
    number = instruments(rows, fitted, count)
    errors, shrunk_noise = errors_of(sums, fitted.deviations, number, inflation, across, within)
    if cluster is not None:
        left = residual - group_lines(errors.step, (design, rows.population))
        weighted = rows.weight[:, None] * left
        influence = Influence(sums.solver(), design, weighted, rows.population, cluster)
    return errors, across, influence, shrunk_noise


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
    (count, treatments, features), grams = sums.products.shape, sums.grams
    solver, pooled = sums.solver(), sums.pooled()
    meat = inflation.noise[:, None, None] * sums.meat
    shrinker, prior = _shrinkage(deviations, count, treatments, features)
    unreached = np.eye(features)[None] - dot(solver, grams)
    total = _block_diagonal(solver[None] + dot(unreached[None], shrinker))
    bias = dot(unreached[None], np.eye(features)[None, None] - dot(shrinker, grams[None]))
    covariance = inflation.rate[:, None, None] * dot(dot(total, meat), total.swapaxes(1, 2))
    prior_part = _block_diagonal(dot(bias * prior[:, None, None], bias.swapaxes(2, 3)))
    shrunk = dot(_block_diagonal(shrinker), meat).reshape(count, *2 * (treatments, features))
    own_bias = xp.sum(shrunk * dot(pooled[None], solver)[:, None, :, None], axis=(2, 4))
    # Its form in ψ is pooled over the populations, so that a file need not hold each one's.
    blocks = xp.diagonal(shrunk, axis1=1, axis2=3).transpose(3, 0, 1, 2)
    bias_form = xp.sum(dot(blocks, solver[None]) * grams[None, :, :1, :1], axis=1)
    bias_form = ratio(bias_form, xp.abs(bias_form).max(axis=(1, 2), keepdims=True))
    spread = dot(pooled[None, None], shrinker).swapaxes(0, 1)[:, None].swapaxes(2, 3)
    shrunk_noise = diagonals(xp.sum(shrunk * spread, axis=(2, 4)))
    covariance, step = across * covariance + prior_part, dot(sums.products, solver)
    errors = RateErrors(step, covariance, within * own_bias, instruments, bias_form)
    return errors, within * shrunk_noise


def _shrinkage(
    deviations: Deviations | None, count: int, treatments: int, features: int
) -> tuple[Values, Values]:
    """Each treatment's S and the diagonal of its Λ. Both are 0 for what was not shrunk."""
    if deviations is None:
        return xp.zeros((treatments, count, features, features)), xp.zeros((treatments, features))
    solver, prior = deviations.solver, deviations.prior
    more, same = (0, features - prior.shape[1]), (0, 0)
    return xp.pad(solver, (same, same, more, more)), xp.pad(prior, (same, more))


def _block_diagonal(blocks: Values) -> Values:
    """From treatments by groups by matrices, one matrix for each group."""
    treatments, groups, size, _ = blocks.shape
    spread = blocks.swapaxes(0, 1)[:, :, :, None] * np.eye(treatments)[None, :, None, :, None]
    return spread.reshape(groups, treatments * size, treatments * size)


def _design_effects(
    rows: Table, cluster: Values, clusters: int, fitted: Fitted, noise: Values
) -> tuple[Values, Values]:
    """Kish's factors by which clusters raise the variance of Σ d·t, and of a population's rate."""
    scores = unit_columns(fitted.rates.apart() * noise, rows.weight).sum(axis=1)
    # The lever has seen each row's own noise, so the scores have a mean that is no cluster's doing.
    scores = rows.weight * (scores - mean(scores, rows.weight))
    pairs = row_codes(xp.column_stack([cluster, rows.population]))
    by_cluster, by_pair = (
        group_sums(scores, cluster, clusters),
        group_sums(scores, pairs, len(pairs)),
    )
    return design_effect(by_cluster, dot(scores, scores)), design_effect(
        by_pair, dot(scores, scores)
    )


def instruments(rows: Table, fitted: Fitted, count: int) -> Values:
    """(tr H)² / tr H² for the hat matrix H, less the part that all populations share."""
    present = xp.sum(group_sums(rows.weight, rows.population, count) > 0)
    return (1 - 1 / present) * ratio(fitted.leverage.sum(axis=0) ** 2, fitted.freedom)


def cell_covariances(rate: Values, variance: Values, people: Values, exclusive: bool) -> Values:
    """The rates of arms, which exclude one another, have a covariance of -π_a·π_b / people."""
    root = exclusive * xp.clip(rate, 0, 1) * xp.sqrt(ratio(1.0, people))[:, None]
    own = variance + root**2
    # A pooled variance may be too small for that, and the matrix must stay positive.
    root = root / xp.sqrt(xp.maximum(xp.sum(ratio(root**2, own), axis=1, keepdims=True), 1))
    return as_diagonals(own) - root[:, :, None] * root[:, None]


def cell_errors(cells: Table, fitted: Fitted, covariance: Values, count: int) -> RateErrors:
    """A cell's step leads back to what was counted there."""
    step, own_bias = cells.label - fitted.rates.own, fitted.leverage[:, :, None] * covariance
    return RateErrors(step[:, :, None], covariance, own_bias, instruments(cells, fitted, count))
