"""Random coefficients: how each population's rate departs from the common one.

    label = φ(x)ᵀ(μ + b_k) + noise,    b_k ~ N(0, diag(λ))

Their posterior means make the best instrument, however few rows each population has.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.numerics.groups import group_grams
from jaxuplift.numerics.least_squares import ROUNDING, inverse
from jaxuplift.numerics.linalg import add_ridge, apply, as_diagonals, diagonals, dot, or_one, ratio
from jaxuplift.numerics.values import Values, iterate, xp

# MacKay's update raises λ quickly and lowers it slowly. So it starts low: at this part of the noise
# in a population's own coefficient.
_FIRST_PRIOR, _ROUNDS = 0.03, 12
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


def fit_deviations(
    design: Values,
    family: np.ndarray,
    free: Values,
    label: Values,
    weight: Values,
    population: Values,
    count: int,
    known_noise: bool,
    absorbed: Absorbed,
) -> Deviations:
    """Empirical Bayes for `count` populations. Only the `free` features differ among them.

    A row's noise has a variance of 1 / weight if that is known, and otherwise a multiple of it.
    """
    sums = group_grams(xp.column_stack([design, label]), weight, population, count)
    matrix, vector, total = sums[:, :-1, :-1], sums[:, :-1, -1], sums[:, -1, -1].sum()
    present = xp.sum(matrix[:, 0, 0] > 0)
    variance = or_one(ratio(total, weight.sum()))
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
        own = apply(solver, vector - dot(matrix, shared))
        return Deviations(prior, noise, shared, own, solver, freedom=0 * noise)

    def update(state: Deviations) -> Deviations:
        used = xp.sum(state.solver * matrix, axis=(0, 2)) * contrasts
        square = xp.sum(state.own**2, axis=0)
        prior = free * ratio(square + dot(pooled, square), used + dot(pooled, used)) + least
        if known_noise:
            return solve(prior, state.noise)
        fitted = state.shared[None] + state.own
        misfit = total - xp.sum(fitted * (2 * vector - apply(matrix, fitted)))
        noise = xp.maximum(misfit, 0) / xp.maximum(weight.sum() - absorbed.rows - used.sum(), 1)
        return solve(prior, noise + least)

    noise = xp.ones(()) if known_noise else variance
    prior = free * _FIRST_PRIOR * ratio(noise * present, diagonals(matrix).sum(axis=0)) + least
    found = iterate(update, solve(prior, noise), _ROUNDS)
    hat = dot(found.solver, matrix)
    return found._replace(freedom=xp.sum(hat * hat.swapaxes(1, 2)))
