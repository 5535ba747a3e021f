"""What the outcome side must know about the errors of the rates.

An estimate Σ wᵢ·yᵢ moves by -Σ wᵢ·fᵀ(π̂ - π)(xᵢ, kᵢ). So it needs a nearly unbiased guess at
π - π̂, the *step*, and that guess's covariance. The step enters only linearly. The shrunk rates
always form the lever, since unshrunk ones would bias it.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.groups import group_grams, group_lines, group_products, group_sums, row_codes
from jaxuplift.arrays.linalg import (
    add_ridge,
    dot,
    gram,
    mean,
    or_one,
    ratio,
    unit_columns,
)
from jaxuplift.arrays.matrices import as_diagonals, diagonals, inverse, without
from jaxuplift.arrays.values import Values, xp
from jaxuplift.data.inputs import Inputs
from jaxuplift.rates.curves import Fitted
from jaxuplift.rates.saved import RateErrors
from jaxuplift.rates.strength import Contrast, Noise

FEW_POPULATIONS = 16
_STEP_ROWS = 100  # among many populations, a smaller one gets no step of its own
# Nor does one whose own noise is over this part of the lever's variance. A step puts that noise
# back, and the calibration takes it out again only for the treatment side's mix of populations.
_STEP_NOISE = 0.03
_STEP_RIDGE = 0.25  # rows for each feature: hardly a penalty, but enough for a short, wide sample
_FREE_FITS = 2.0  # a ratio of fitted sums is about unbiased with this many degrees of freedom
_LEAST_V = 0.15  # of the typical V: dividing by less would add more noise than it removes bias


class Influence(NamedTuple):
    """Each treatment row's pull on its population's step, for clusters that span both tables."""

    solver: Values  # (populations, features, features)
    design: Values
    residual: Values  # (rows, treatments), times the row's weight
    population: Values
    cluster: Values

    def by_cluster(self, exposure: Values, clusters: int) -> Values:
        pull = group_lines(dot(exposure, self.solver), (self.design, self.population))
        return group_sums(xp.sum(pull * self.residual, axis=1), self.cluster, clusters)

    def on_steps(self, factor: Values) -> Values:
        """How the steps move if each cluster counts `factor` more: the transpose of the above."""
        pull = factor[self.cluster, None] * self.residual
        return dot(
            group_products(pull, self.design, self.population, len(self.solver)), self.solver
        )


def row_noise(rows: Inputs, fitted: Fitted, clusters: int) -> Noise:
    root = (rows.label - fitted.rates.own) / xp.sqrt(xp.maximum(1 - fitted.leverage, 1e-3))
    if not clusters:
        return Noise(0 * root, root, 1)
    pulls = unit_columns((fitted.rates.own - fitted.rates.centre) * root, rows.weight).sum(axis=1)
    # The lever has seen each row's own noise, so the pulls have a mean that is no cluster's doing.
    pull = rows.weight * (pulls - mean(pulls, rows.weight))
    pairs = row_codes(xp.column_stack([rows.cluster, rows.population]))
    effects = _design_effect(pull, rows.cluster, clusters), _design_effect(pull, pairs, len(pairs))
    return Noise(0 * root, root, 1, *effects)


def _design_effect(pull: Values, group: Values, groups: int) -> Values:
    """Kish's: the factor by which these groups raise the variance of a sum."""
    totals = group_sums(pull, group, groups)
    present = xp.sum(totals != 0)
    clustered = xp.sum(totals**2) * present / xp.maximum(present - 1, 1)
    return xp.maximum(ratio(clustered, xp.sum(pull**2)), 1)


def cell_noise(rate: Values, variance: Values, people: Values, exclusive: bool) -> Noise:
    """The rates of arms, which exclude one another, have a covariance of -π_a·π_b / people."""
    root = exclusive * xp.clip(rate, 0, 1) * xp.sqrt(ratio(1.0, people))[:, None]
    own = variance + root**2
    # A pooled variance may be too small for that, and the matrix must stay positive.
    excess = xp.maximum(xp.sum(ratio(root**2, own), axis=1, keepdims=True), 1)
    return Noise(own, root / xp.sqrt(excess), -1)


def well_measured(rows: Inputs, fitted: Fitted, noise: Noise, fixed: Values, count: int) -> Values:
    """Whether each population's rates are known well enough for a step of their own.

    `fixed` is an orthonormal basis of the columns of whole populations.
    """
    lever = without(fixed, fitted.rates.own - fitted.rates.centre, rows.weight)
    seen = rows.weight[:, None] * fitted.leverage * noise.along(np.eye(lever.shape[1]))
    allowed = _STEP_NOISE * rows.weight[:, None] * mean(lever**2, rows.weight)[None]
    is_quiet = xp.all(group_sums(allowed - seen, rows.population, count) >= 0, axis=1)
    return is_quiet | (count <= FEW_POPULATIONS)


def row_errors(
    rows: Inputs, fitted: Fitted, noise: Noise, measured: Values
) -> tuple[RateErrors, Influence]:
    """A ridge regression of each large population's residuals, with its sandwich covariance."""
    design, residual = fitted.design, rows.label - fitted.rates.own
    treatments, features, count = residual.shape[1], design.shape[1], len(measured)
    matrix = group_grams(design, rows.weight, rows.population, count)
    sizes = matrix[:, 0, 0]
    is_large = (sizes >= _STEP_ROWS) | (count <= FEW_POPULATIONS) | (fitted.posterior is None)
    stepped = (sizes > 0) & is_large & measured
    ridge = (
        _STEP_RIDGE * features * (np.arange(features) > 0)[None] + 1e-5 * diagonals(matrix) + 1e-9
    )
    solver = stepped[:, None, None] * inverse(matrix + as_diagonals(ridge))
    pull = rows.weight[:, None] * residual
    step = dot(group_products(pull, design, rows.population, count), solver)

    scores = noise.root[:, :, None].astype(design.dtype) * design[:, None]
    meat = group_grams(scores.reshape(len(design), -1), rows.weight**2, rows.population, count)
    bread = _block_diagonal(xp.broadcast_to(solver[None], (treatments, *solver.shape)))
    covariance = dot(dot(bread, meat), bread)
    if fitted.posterior is not None:
        covariance = xp.where(stepped[:, None, None], covariance, _block_diagonal(fitted.posterior))
    errors = RateErrors(step, noise.clustering * covariance, stepped, xp.arange(count))
    left = pull - rows.weight[:, None] * group_lines(step, (design, rows.population))
    influence = Influence(solver, design, left, rows.population, rows.cluster)
    return _calibrated(errors, rows, rows.population, fitted, noise, count), influence


def cell_errors(cells: Inputs, fitted: Fitted, noise: Noise, measured: Values) -> RateErrors:
    """A cell's step leads back to what was counted there. Without one, it has its posterior."""
    stepped, group = measured[cells.population], xp.arange(len(cells.label))
    step = stepped[:, None] * (cells.label - fitted.rates.own)
    root = xp.where(stepped[:, None], 1, xp.sqrt(fitted.leverage))
    covariance = noise.covariances() * root[:, :, None] * root[:, None]
    errors = RateErrors(step[:, :, None], covariance, stepped, cells.population)
    return _calibrated(errors, cells, group, fitted, noise, len(measured))


def _block_diagonal(blocks: Values) -> Values:
    """From treatments by groups by matrices, one matrix for each group."""
    treatments, groups, size, _ = blocks.shape
    spread = blocks.swapaxes(0, 1)[:, :, :, None] * np.eye(treatments)[None, :, None, :, None]
    return spread.reshape(groups, treatments * size, treatments * size)


def fitted_contrast(fitted: Fitted) -> Contrast:
    return Contrast(fitted.rates.own - fitted.rates.centre, fitted.leverage, fitted.freedom)


def _calibrated(
    errors: RateErrors, rows: Inputs, group: Values, fitted: Fitted, noise: Noise, count: int
) -> RateErrors:
    """Regress what the steps leave on the lever, less the part that the lever owes to luck."""
    contrast = fitted_contrast(fitted)
    lever, treatments = contrast.lever, rows.label.shape[1]
    left = rows.label - fitted.rates.own - group_lines(errors.step, (fitted.design, group))

    def slopes(weight: Values, lucky: Values) -> tuple[Values, Values]:
        second = gram(lever, weight, lever)
        least = 1e-12 * weight.sum() * or_one(mean(rows.label**2, weight))
        solver = inverse(add_ridge(second, 1e-3 * xp.diag(second) + least))
        products = gram(lever, weight, left) - lucky * contrast.luck(weight, noise)
        return dot(solver, products).T, solver

    # As in two-stage least squares, a ratio is unbiased with one fit more than it has treatments.
    # A single ratio is allowed those once, and a division by V(x) is allowed them at every x.
    fits = contrast.leverage.sum(axis=0)
    calibration, solver = slopes(
        rows.weight, ratio(xp.maximum(fits - _FREE_FITS, 0), fits)[:, None]
    )
    contrasts = xp.sum(group_sums(rows.weight, rows.population, count) > 0) - 1
    variance = diagonals(fitted.rates.variance)
    size = ratio(variance, mean(variance, rows.weight)[None]).sum(axis=1)
    over_v = rows.weight / xp.maximum(ratio(size, mean(size, rows.weight)), _LEAST_V)
    dual_calibration, _ = slopes(over_v, 1 - (treatments + 1) / xp.maximum(contrasts, treatments))

    # Its variance is whatever the groups' own covariances leave out of the whole.
    exposure = group_products(rows.weight[:, None] * lever, fitted.design, group, len(errors.step))
    counted = xp.stack(
        [errors.group_variances(exposure * own[None, :, None]).sum() for own in np.eye(treatments)]
    )
    missing = xp.maximum(contrast.variance(rows.weight, noise, np.eye(treatments)) - counted, 0)
    covariance = ratio(missing, dot(rows.weight, lever**2))[:, None, None] * solver[None]
    return errors._replace(
        calibration=calibration,
        calibration_covariance=covariance,
        dual_calibration=dual_calibration - calibration,
    )
