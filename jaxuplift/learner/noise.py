"""Noise that varies with x, and residuals too large to be let near a search for structure."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxuplift.data.sampling import thinned
from jaxuplift.learner.problem import CAPACITY, Problem
from jaxuplift.numerics.least_squares import ROUNDING, inverse
from jaxuplift.numerics.linalg import add_ridge, dot, gram, mean, or_one, ratio
from jaxuplift.numerics.passes import row_values
from jaxuplift.numerics.values import Values, iterate, pick, xp

# Residuals are clipped at 1.5 times their 99.5th percentile, which leaves Gaussian noise alone.
_CLIP_QUANTILE = 0.995
_CLIP_FACTOR = 1.5
# But so many rows at least and at most lie above it: a short table has outliers too, and in a long
# one a rare event is common enough to learn from.
_FEWEST_OUTSIDE = 2
_MOST_OUTSIDE = 100
_HUBER_ROUNDS = 3  # each takes out most of what a wild row did to the one before
_HUBER_RIDGE = 3.0  # rows per column
_NOISE_STEPS = 8
_LARGEST_STEP = 0.7  # in the log of the noise, per standard deviation of a feature
_QUIETEST = 0.35  # of the typical noise, lest a few quiet rows get all the weight
_LOUDEST = 30.0  # times the typical noise: such a row has next to no weight already
_CHANCE = 4.0  # a direction's squared t must exceed the largest among its rivals by about this
# A trend, a bowl, a step and the upper tail of each column.
COLUMN_SHAPES: tuple[Callable[[Values], Values], ...] = (
    lambda z: z,
    lambda z: xp.abs(z),
    lambda z: xp.tanh(3 * z),
    lambda z: xp.maximum(z - 1, 0),
)


class Noise(NamedTuple):
    """σ(z), with a typical value of 1."""

    slopes: Values
    centre: Values

    def __call__(self, z: Values) -> Values:
        return _noise_of(_log_noise_at(self.slopes, z), self.centre)


def even_noise(z: Values) -> Noise:
    return Noise(xp.zeros(_noise_features(z[:1]).shape[1]), xp.zeros(()))


def _noise_of(log_noise: Values, centre: Values) -> Values:
    return xp.clip(xp.exp(log_noise - centre), _QUIETEST, _LOUDEST)


class Winsorized(NamedTuple):
    """A label split into a part that is safe to search on, and the excess."""

    model: Noise
    noise: Values  # its values
    label: Values
    excess: Values
    line: Values  # the label's robust linear fit


def clip_bound(residual: Values, weight: Values, share: float = 1.0) -> Values:
    """That of a whole table, from these rows, which are such a share of it."""
    size = xp.sort(xp.where(weight > 0, xp.abs(residual), 0))
    rows = xp.sum(weight > 0)
    outside = xp.maximum(
        xp.minimum((1 - _CLIP_QUANTILE) * rows, share * _MOST_OUTSIDE), _FEWEST_OUTSIDE
    )
    return _CLIP_FACTOR * size[xp.maximum(len(size) - 1 - outside.astype(int), 0)]


def clipped(residual: Values, weight: Values) -> Values:
    bound = clip_bound(residual, weight)
    return xp.clip(residual, -bound, bound)


def winsorize(problem: Problem, weighted: Values | bool = True) -> Winsorized:
    """Fit a line and the size of what it leaves, and clip the residuals in units of that size."""
    rows = pick(problem, thinned(problem.weight, CAPACITY))
    coefficients = _huber_line(rows)
    level = coefficients[0]
    slopes = coefficients[1:].astype(rows.z.dtype)
    line = problem.multiplier * (level + dot(problem.z, slopes))
    residual = rows.label - rows.multiplier * (level + dot(rows.z, slopes))
    slopes = weighted * _log_noise(rows.z, xp.abs(clipped(residual, rows.weight)), rows.weight)
    log_noise = _log_noise_at(slopes, problem.z)
    model = Noise(slopes, mean(log_noise, problem.weight))
    noise = _noise_of(log_noise, model.centre)
    label = line + noise * clipped((problem.label - line) / noise, problem.weight)
    return Winsorized(model, noise, label, problem.label - label, line)


def _huber_line(rows: Problem) -> Values:
    """Huber's regression, by refitting to winsorized residuals."""
    design = xp.column_stack([xp.ones(len(rows.z)), rows.z]) * rows.multiplier[:, None]
    ridge = _HUBER_RIDGE * mean(rows.multiplier**2, rows.weight) * (np.arange(design.shape[1]) > 0)
    matrix = gram(design, rows.weight, design)
    solver = inverse(add_ridge(matrix, ridge + ROUNDING * or_one(xp.diag(matrix))))

    def refit(coefficients: Values) -> Values:
        fitted = dot(design, coefficients)
        label = fitted + clipped(rows.label - fitted, rows.weight)
        return dot(solver, dot(rows.weight * label, design))

    level = ratio(dot(rows.weight, rows.multiplier * rows.label), matrix[0, 0])
    return iterate(refit, level * (np.arange(len(matrix)) == 0), _HUBER_ROUNDS)


def _noise_features(z: Values) -> Values:
    return xp.concatenate([shape(z) for shape in COLUMN_SHAPES], axis=1)


@row_values(light=True)
def _log_noise_at(slopes: Values, z: Values) -> Values:
    return dot(_noise_features(z), slopes.astype(z.dtype))


def _log_noise(z: Values, size: Values, weight: Values) -> Values:
    """A sparse log-linear model of the residuals' size: Newton steps along the clearest feature."""
    features = _noise_features(z)
    weight = weight.astype(z.dtype)
    features = features - mean(features, weight)[None]
    squares = features**2
    information = dot(weight, squares)
    chance = _CHANCE + 2 * xp.log(xp.maximum(xp.sum(information > 0), 1))

    def step(slopes: Values) -> Values:
        relative = size * xp.exp(-dot(features, slopes.astype(z.dtype)))
        score = (weight * (ratio(relative, mean(relative, weight)) - 1)).astype(z.dtype)
        gradient = dot(score, features)
        square = ratio(gradient**2, dot(score**2, squares))
        kept = (np.arange(len(square)) == xp.argmax(square)) * _beyond_chance(square, chance)
        change = kept * ratio(gradient, information)
        largest = _LARGEST_STEP * xp.sqrt(ratio(weight.sum(), information))
        return slopes + xp.clip(change, -largest, largest)

    return iterate(step, xp.zeros(features.shape[1]), _NOISE_STEPS)


def _beyond_chance(square: Values, chance: Values | float) -> Values:
    """The part of an estimate to keep, given its squared t and what chance would give."""
    return xp.where(square > chance, 1 - ratio(chance, square) ** 2, 0)


def excess_sums(problem: Problem, excess: Values) -> Values:
    """Those of the part of the label that winsorizing took off, which `debias_winsorized` needs."""
    weighted = problem.weight * excess
    influence = weighted * problem.multiplier
    information = problem.weight * problem.multiplier**2
    parts = influence, xp.abs(influence), influence**2, weighted, xp.abs(weighted), information
    return xp.stack([part.sum() for part in parts])


def debias_winsorized(sums: Values) -> Values:
    """What the level of h gains from the excess.

    The target is the mean, so an effect that works through rare large values must get through.
    """
    influence, size, square, excess, excess_size, information = sums
    # One row alone shows nothing about a mean. Several do, even if they disagree.
    concentration = ratio(square, size**2)
    # Large values of one sign are the outcome's own tail. Those of both signs are more likely
    # errors, and count only if they follow the multiplier beyond chance.
    one_sided = ratio(excess, excess_size) ** 2
    clear = _beyond_chance(ratio(influence**2, square), _CHANCE)
    return (1 - concentration**2) * xp.maximum(one_sided, clear) * ratio(influence, information)
