"""Density ratios, so that samples with different p(x) stand for one target (Appendix I and J)."""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.sampling import sample_rows, thinned
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import ROUNDING, inverse, standardised
from jaxuplift.numerics.linalg import add_ridge, as_counts, dot, gram, mean, ratio
from jaxuplift.numerics.passes import row_values
from jaxuplift.numerics.values import Values, iterate, sigmoid, xp

RATIO_ROWS = 2**13  # of each sample: the ratio is smooth, and more would hardly change it
_BUMPS = 24
_BUMP_HEIGHT = 4.0  # gives a bump about the variance of a column
_LOG_RANGE = (-12.0, 4.0)  # no row may stand for more than some fifty
_NEWTON_STEPS = 8
_LEAST_CURVATURE = 0.02  # of the logistic loss, which keeps a step short where samples are apart
# The prior precision of the intercept, and at first of the columns, their squares and the bumps.
_PRECISIONS = np.array([0.1, 10.0, 100.0, 1000.0])
_PRECISION_RANGE = (0.5, 1e6)
_PRIOR_FREEDOM = 0.1  # added to what each block uses, so that an idle one is shut off quickly


class _Features(NamedTuple):
    """Columns, their squares and bumps: the first two are exact for a shift of mean or spread."""

    centers: Values

    def __call__(self, z: Values) -> Values:
        distances = (
            xp.sum(z**2, axis=1)[:, None]
            + xp.sum(self.centers**2, axis=1)[None]
            - 2 * dot(z, self.centers.T)
        )
        bumps = _BUMP_HEIGHT * xp.exp(-distances / max(z.shape[1], 1))
        return xp.concatenate([xp.ones((len(z), 1), z.dtype), z, (z**2 - 1) / 2, bumps], axis=1)


def departures(z: Values, weight: Values, sample: Values, samples: int) -> Values:
    """By how many standard errors each sample departs from all rows, in its furthest feature."""
    features = standardised(_Features(z[sample_rows(weight, _BUMPS)])(z), weight)
    sums = group_sums(weight[:, None] * features, sample, samples)
    return ratio(xp.abs(sums).max(axis=1), xp.sqrt(group_sums(weight**2, sample, samples)))


def density_ratio(z: Values, weight: Values, target: Values, target_weight: Values) -> Values:
    """The target's density over the sample's, at each scaled row, with a weighted mean of 1.

    It is a logistic regression of one against the other. Each block of features has its prior set
    by the evidence, so that samples which do not differ get a flat ratio.
    """
    ours = thinned(weight, RATIO_ROWS)
    theirs = thinned(target_weight, RATIO_ROWS)
    rows = xp.concatenate([z[ours], target[theirs]])
    counts = [as_counts(weight[ours]), as_counts(target_weight[theirs])]
    count = xp.concatenate(counts)
    label = np.repeat([0.0, 1.0], [len(ours), len(theirs)])
    features = _Features(rows[sample_rows(count, _BUMPS)])
    design = features(rows)
    offset = xp.log(counts[1].sum() / xp.maximum(counts[0].sum(), 1))
    block = np.repeat(np.eye(len(_PRECISIONS)), [1, z.shape[1], z.shape[1], _BUMPS], axis=0)

    def newton(state: tuple[Values, Values]) -> tuple[Values, Values]:
        coefficients, precision = state
        chance = sigmoid(offset + dot(design, coefficients.astype(z.dtype)))
        curvature = count * xp.maximum(chance * (1 - chance), _LEAST_CURVATURE)
        hessian = gram(design, curvature.astype(z.dtype), design)
        covariance = inverse(add_ridge(hessian, precision + ROUNDING * xp.diag(hessian)))
        gradient = (
            dot((count * (label - chance)).astype(z.dtype), design) - precision * coefficients
        )
        coefficients = coefficients + dot(covariance, gradient)
        used = dot(1 - precision * xp.diag(covariance), block) + _PRIOR_FREEDOM
        learned = xp.clip(used / (dot(coefficients**2, block) + 1e-9), *_PRECISION_RANGE)
        return coefficients, dot(block, xp.where(np.arange(len(learned)) > 0, learned, _PRECISIONS))

    coefficients, _ = iterate(newton, (np.zeros(len(block)), block @ _PRECISIONS), _NEWTON_STEPS)
    values = xp.exp(xp.clip(_log_ratio((features, coefficients), z), *_LOG_RANGE))
    return values / xp.maximum(mean(values, weight), 1e-30)


@row_values(light=True)
def _log_ratio(shared: tuple[_Features, Values], z: Values) -> Values:
    features, coefficients = shared
    return dot(features(z), coefficients)
