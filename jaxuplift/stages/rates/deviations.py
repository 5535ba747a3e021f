"""Random coefficients: how each population's rate departs from the common one.

    label = φ(x)ᵀ(μ + b_k) + noise,    b_k ~ N(0, diag(λ))

Their posterior means make the best instrument, however few rows each population has.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.groups import group_forms, group_lines
from jaxuplift.numerics.least_squares import ROUNDING, inverse
from jaxuplift.numerics.linalg import add_ridge, apply, as_diagonals, diagonals, dot, or_one, ratio
from jaxuplift.numerics.values import Values, each, iterate, xp
from jaxuplift.stages.rates.saved import RateDesign

# MacKay's update raises λ quickly and lowers it slowly. So it starts low: at this part of the noise
# in a population's own coefficient.
_FIRST_PRIOR = 0.03
_ROUNDS = 12
# A feature's λ leans on those of its family as if by so many more populations. Two populations
# then share one λ among the columns, and cannot pick out the luckiest of many.
_POOLING = 8.0
_SHARED_RIDGE = 1e-3  # of the information in μ: keeps collinear features from cancelling wildly
_LEAST = 1e-7  # of the label's variance: the floor of λ and of the noise


class Absorbed(NamedTuple):
    """What the strata's effects, which have been taken out of the label, have used up."""

    contrasts: Values  # among the populations, for each feature or for all
    rows: Values  # degrees of freedom of the noise


class Deviations(NamedTuple):
    prior: Values  # (features,): λ
    noise: Values  # the variance of a row of weight 1
    shared: Values  # (features,): μ
    own: Values  # (populations, features): b_k
    solver: Values  # (populations, features, features): S_k, from Σ φ·label to b_k
    freedom: Values  # the sum of squares of the hat matrix
    reliability: Values  # (populations,): its trace, or the sum of the rows' leverages

    # With a leading axis for the treatment:

    def departure(self, design: Values, group: Values) -> Values:
        """φᵀ(μ + b_k), as rows by treatments."""
        coefficients = (self.shared[:, None] + self.own).swapaxes(0, 1)
        return group_lines(coefficients, (design, group))

    def leverage(self, design: Values, group: Values) -> Values:
        """φᵀS_kφ: how far the fit follows a row of weight 1, as rows by treatments."""
        return each(lambda solver: group_forms(solver, (design, group)), self.solver).T


def by_treatment_label(grams: Values, treatments: int) -> Values:
    """From the Gram matrices of φ and every treatment's label, those of φ and each one's."""
    features = grams.shape[1] - treatments
    kept = [np.append(np.arange(features), features + j) for j in range(treatments)]
    return xp.stack([grams[:, chosen][:, :, chosen] for chosen in kept])


def fit_deviations(
    grams: Values, design: RateDesign, free: Values, known_noise: bool, absorbed: Absorbed
) -> Deviations:
    """Each treatment's random coefficients, by empirical Bayes.

    Args:
        grams: (treatments, populations, features + 1, the same), of φ and then the label.
        free: whether each scaled column's slope may differ among the populations.
        known_noise: whether a row's variance is 1 / weight, or else only a multiple of that.
    """
    # Features of one family share a prior. The constant and each curve stand alone.
    alone = 1 + len(design.size)
    columns = len(design.columns)
    family = np.repeat(np.arange(alone + 2), [1] * alone + [design.steps.size, columns])
    is_free = xp.concatenate([xp.ones(len(family) - columns), 1.0 * free[design.columns]])
    is_level = xp.asarray(np.arange(len(family)) < alone)  # the slopes keep their contrasts
    on_levels = absorbed._replace(contrasts=absorbed.contrasts * is_level)
    return each(lambda sums: _empirical_bayes(sums, family, is_free, known_noise, on_levels), grams)


def _empirical_bayes(
    sums: Values, family: np.ndarray, free: Values, known_noise: bool, absorbed: Absorbed
) -> Deviations:
    """One treatment's, by MacKay's update of each prior variance: λ = Σ b² / Σ (what b uses)."""
    matrix = sums[:, :-1, :-1]
    vector = sums[:, :-1, -1]
    total = sums[:, -1, -1].sum()
    rows = matrix[:, 0, 0].sum()  # the first feature is a constant
    present = xp.sum(matrix[:, 0, 0] > 0)
    variance = or_one(ratio(total, rows))
    least = _LEAST * variance
    active = free * (diagonals(matrix).sum(axis=0) > 0)
    relatives = (family[:, None] == family[None]) * active[None]
    pooled = _POOLING * ratio(relatives, relatives.sum(axis=1, keepdims=True) * present)
    # μ takes up one population's worth of each feature.
    contrasts = ratio(xp.maximum(present - 1.0 - absorbed.contrasts, 0), 1.0 * present)

    def solve(prior: Values, noise: Values) -> Deviations:
        ridge = (noise / prior)[None] + ROUNDING * diagonals(matrix)
        solver = inverse(matrix + as_diagonals(ridge))
        # Each population informs μ by what its own coefficients do not take up.
        left = ridge[:, :, None] * solver
        information = dot(left, matrix).sum(axis=0)
        information = (information + information.T) / 2
        ridged = add_ridge(information, _SHARED_RIDGE * (xp.diag(information) + noise / variance))
        shared = dot(inverse(ridged), apply(left, vector).sum(axis=0))
        deviation = apply(solver, vector - dot(matrix, shared))
        return Deviations(
            prior,
            noise,
            shared,
            deviation,
            solver,
            freedom=0 * noise,
            reliability=0 * deviation[:, 0],
        )

    def update(state: Deviations) -> Deviations:
        used = xp.sum(state.solver * matrix, axis=(0, 2)) * contrasts
        square = xp.sum(state.own**2, axis=0)
        prior = free * ratio(square + dot(pooled, square), used + dot(pooled, used)) + least
        if known_noise:
            return solve(prior, state.noise)
        fitted = state.shared[None] + state.own
        misfit = total - xp.sum(fitted * (2 * vector - apply(matrix, fitted)))
        noise = xp.maximum(misfit, 0) / xp.maximum(rows - absorbed.rows - used.sum(), 1)
        return solve(prior, noise + least)

    noise = xp.ones(()) if known_noise else variance
    prior = free * _FIRST_PRIOR * ratio(noise * present, diagonals(matrix).sum(axis=0)) + least
    last = iterate(update, solve(prior, noise), _ROUNDS)
    hat = dot(last.solver, matrix)
    freedom = xp.sum(hat * hat.swapaxes(1, 2))
    return last._replace(freedom=freedom, reliability=diagonals(hat).sum(axis=1))
