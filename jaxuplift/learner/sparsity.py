"""A spike-and-slab prior for the slopes of a line, which finds the few columns that matter."""

import numpy as np

from jaxuplift.numerics.least_squares import ROUNDING, inverse
from jaxuplift.numerics.linalg import apply, as_diagonals, diagonals
from jaxuplift.numerics.values import Values, iterate, xp

# The prior is a mean over every pair of these: the part of the columns that matter, and the
# standard deviation of their slopes in units of the noise.
_SHARES, _SIZES = (grid.ravel() for grid in np.meshgrid([0.03, 0.15, 0.5, 0.97], [0.02, 0.06, 0.2]))
_ROUNDS = 3  # in which correlated columns settle which of them gets the slope
_LEAST_KEPT, _MOST_KEPT = 1e-4, 0.9999  # of a slope's estimate, so that its ridge is finite


def sparse_ridges(matrix: Values, vector: Values, slopes: Values) -> Values:
    """For each fold, the ridges that shrink each slope as far as that prior's posterior does.

    The features are an intercept, and then the columns times `slopes`. The noise has a size of 1.
    """
    used = slopes > 0
    scale = xp.where(slopes > 0, slopes, 1)[None]

    def update(ridge: Values) -> Values:
        lift = ROUNDING * diagonals(matrix)
        covariance = inverse(matrix + as_diagonals(ridge + lift))
        variances = diagonals(covariance)
        # What the rows say of each slope without its own prior, when the others keep theirs.
        precision = xp.maximum(1 / variances - ridge, lift + 1e-12)[:, 1:]
        square = (apply(covariance, vector) / variances)[:, 1:] ** 2 / precision
        kept = xp.clip(_kept(square, precision / scale**2, used), _LEAST_KEPT, _MOST_KEPT)
        ridges = xp.where(used[None], precision * (1 / kept - 1), 1)
        return xp.concatenate([ridge[:, :1], ridges], axis=1)

    return iterate(update, xp.ones(vector.shape), _ROUNDS)


def _kept(square: Values, information: Values, used: Values) -> Values:
    """The posterior mean over the estimate, given each estimate's squared t and its precision."""
    share = _SHARES[:, None, None]
    odds = _SIZES[:, None, None] ** 2 * information[None]
    slab = np.log(share) + (square[None] * odds / (1 + odds) - xp.log1p(odds)) / 2
    either = xp.logaddexp(slab, np.log(1 - share))
    evidence = xp.sum(either * used[None, None], axis=2, keepdims=True)
    weight = xp.exp(evidence - evidence.max(axis=0, keepdims=True))
    kept = xp.exp(slab - either) * odds / (1 + odds)
    return xp.sum(weight * kept, axis=0) / weight.sum(axis=0)
