"""A wide table, in time that grows only linearly with its columns.

The kernel and the rules get the few columns that pass iterated sure independence screening (Fan and
Lv, 2008). A line on all columns, by partial least squares, then takes up many small effects, such
as those of a categorical column's levels. Left out, they could confound the lever.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.data.sampling import FOLDS, thinned
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.noise import COLUMN_SHAPES, clipped
from jaxuplift.learner.problem import CAPACITY, Problem
from jaxuplift.minimax.learned import Terms
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.least_squares import regression_slopes
from jaxuplift.numerics.linalg import dot, mean, ratio
from jaxuplift.numerics.values import Values, iterate, pick, xp

WIDE = 128  # columns: past these, most of a search's time goes on their square and cube
SEARCHED = 32  # columns of a wide table: more than its rules and kernel could resolve
_COMPONENTS = 8  # of the line, at most: conjugate gradients have all but converged by then
_HELPS = 2.5  # standard errors by which held-out rows must favour the line


def is_wide(z: Values) -> bool:
    return z.shape[1] > WIDE


def screened(problem: Problem, columns: Columns) -> tuple[Values, Columns]:
    """The positions of the most promising columns, and those columns.

    Any that chance could explain is set to 0. Chosen on every fold, it would look useful on each.
    """
    rows = pick(problem, thinned(problem.weight, CAPACITY))
    chance = 2 * np.log(rows.z.shape[1])  # the universal threshold, for a squared t
    first = _squared_scores(rows, _less_line(rows, rows.z[:, :0]))
    # A weaker column shows once the lines of the stronger ones are no longer noise to it.
    kept = xp.argsort(-first)[:SEARCHED]
    second = _squared_scores(rows, _less_line(rows, rows.z[:, kept] * (first[kept] > chance)[None]))
    scores = xp.maximum(first, second)
    kept = xp.argsort(-scores)[:SEARCHED]
    return kept, Columns(columns.z[:, kept], columns.nonlinear[kept]).only(scores[kept] > chance)


def _less_line(rows: Problem, z: Values) -> Values:
    design = xp.column_stack([xp.ones(len(z)), z]) * rows.multiplier[:, None]
    slopes = regression_slopes(design, rows.weight, rows.label)
    return clipped(rows.label - dot(design, slopes), rows.weight)


def _squared_scores(rows: Problem, residual: Values) -> Values:
    """Each column's largest squared t among a few shapes, with a robust variance."""
    score = (rows.weight * rows.multiplier * residual).astype(rows.z.dtype)
    information = (rows.weight * rows.multiplier**2).astype(rows.z.dtype)

    def of(values: Values) -> Values:
        centred = values - mean(values, information)[None]
        return ratio(dot(score, centred) ** 2, dot(score**2, centred**2))

    varies = rows.z.max(axis=0) > rows.z.min(axis=0)
    return varies * xp.stack([of(shape(rows.z)) for shape in COLUMN_SHAPES]).max(axis=0)


class _Path(NamedTuple):
    """The state of conjugate gradients, with a last axis for the fold that is left out."""

    slopes: Values
    fitted: Values
    direction: Values
    size: Values  # of the last gradient
    best: Values  # slopes
    gain: Values  # of those, in held-out loss


def line_of_all(problem: Problem) -> tuple[Values, Values]:
    """The intercept and slopes without each fold. Held-out rows stop the path, and shrink it."""
    z = problem.z
    fold = problem.fold[:, None] == np.arange(FOLDS)[None]
    information = problem.weight * problem.multiplier**2
    score = problem.weight * problem.multiplier * problem.label
    centre = mean(z, information.astype(z.dtype))
    # By the information, a column that varies only where the multiplier is tiny would look large.
    variance = mean((z - centre[None]) ** 2, problem.weight.astype(z.dtype))
    scale = ratio(1.0 * (z.max(axis=0) > z.min(axis=0)), variance)[:, None]

    def step(path: _Path) -> _Path:
        left = (~fold * (score[:, None] - information[:, None] * path.fitted)).astype(z.dtype)
        gradient = dot(z.T, left) - xp.outer(centre, left.sum(axis=0))
        size = xp.sum(scale * gradient**2, axis=0)
        direction = scale * gradient + ratio(size, path.size)[None] * path.direction
        change = dot(z, direction.astype(z.dtype)) - dot(centre, direction)[None]
        length = ratio(size, dot(information, ~fold * change**2))[None]
        slopes = path.slopes + length * direction
        fitted = path.fitted + length * change

        held_out = xp.sum(fold * fitted, axis=1)
        cross = dot(score, held_out)
        square = dot(information, held_out**2)
        part = xp.clip(ratio(cross, square), 0, 1)
        helps = cross > _HELPS * xp.sqrt(dot(score**2, held_out**2))
        gain = helps * part * (2 * cross - part * square)
        best = xp.where(gain > path.gain, part * slopes, path.best)
        return _Path(slopes, fitted, direction, size, best, xp.maximum(gain, path.gain))

    none = xp.zeros((z.shape[1], FOLDS))
    start = _Path(none, xp.zeros(fold.shape), none, xp.zeros(FOLDS), none, xp.zeros(()))
    slopes = iterate(step, start, _COMPONENTS).best
    return -dot(centre, slopes), slopes.T


def leading_columns(terms: Terms) -> Values:
    """The columns that a fit leans on most: all of them, unless the table is wide."""
    kernel, rules = terms
    if not is_wide(kernel.centers):
        return np.arange(len(kernel.slopes))
    swing = xp.abs(rules.size)[:, :, None, None] * rules.tables.std(axis=-1)
    in_rules = group_sums(swing.ravel(), rules.columns.ravel(), len(kernel.slopes))
    strength = ratio(kernel.slopes, kernel.slopes.max()) + (kernel.rates > 0)
    return xp.argsort(-strength - ratio(in_rules, in_rules.max()))[:SEARCHED]
