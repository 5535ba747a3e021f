"""The one learner behind every automatic fit: `label ≈ multiplier * h(x)`, cross-fitted.

Five candidates are fitted without each fold in turn: a constant, a linear model, a Gaussian
process, a sum of rules, and the rules plus a process on what they leave. They are then stacked by
their loss on the held-out folds.
"""

import itertools
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core.blocks import map_rows, sum_groups
from jaxuplift.core.compiling import compiled
from jaxuplift.core.linalg import add_ridge, dot, effective_size, gram, ratio
from jaxuplift.core.sampling import sample_rows
from jaxuplift.core.solvers import cholesky, unwhiten, whiten
from jaxuplift.nuisances.kernel import Kernel, fit_kernel
from jaxuplift.nuisances.rules import FOLD_AXIS, Rules, fit_rules
from jaxuplift.nuisances.scaling import SAMPLE, Scaler, fit_scaler

FOLDS = 4
# Structure is searched on at most this many rows. Coefficients and the stack use every row.
KERNEL_ROWS = 2**15
RULE_ROWS = 2**17


class Features(NamedTuple):
    """A learned basis: the kernel's features, then each fold's sum of rules."""

    scaler: Scaler
    kernel: Kernel
    rules: Rules  # with a leading axis for the fold

    def __call__(self, x: Array) -> Array:
        z = self.scaler(x)
        rules = jax.vmap(lambda rules: rules(z), out_axes=1)(self.rules)
        return jnp.concatenate([self.kernel(z), rules], axis=1)


class Regression(NamedTuple):
    features: Features
    coefficients: Array  # (FOLDS, features): row k was fitted without fold k
    stack: Array  # the weight of each candidate
    dissent: Array  # (candidates, features): each candidate's coefficients less the stack's
    unit: Array  # the size of an h whose effect on the label is as large as the noise

    def averaged(self) -> "Regression":
        """Every fold's coefficients replaced by their mean."""
        return self._replace(
            coefficients=dot(np.full((FOLDS, FOLDS), 1 / FOLDS), self.coefficients)
        )


@compiled()
def out_of_fold(regression: Regression, x: Array, fold: Array) -> Array:
    """h at each row, from the fit that left the row's fold out."""

    def block(rows: tuple[Array, Array]) -> Array:
        by_fold = dot(regression.features(rows[0]), regression.coefficients.T)
        return jnp.take_along_axis(by_fold, rows[1][:, None], axis=1)[:, 0]

    return map_rows(block, (x, fold), regression.coefficients.shape[1])


class Effort(NamedTuple):
    steps: int  # of gradient descent on the kernel's scales
    rules: int  # at most
    centers: int = 48  # alone among the three, a new value is compiled anew


def regress(
    x: Array, label: Array, multiplier: Array, weight: Array, fold: Array, effort: Effort
) -> Regression:
    steps, rules, size = effort
    problem, sample, centers, level, unit = _prepare(x, label, multiplier, weight, fold, size)
    scaler = fit_scaler(sample)
    kernel, freedom = _search_kernel(problem, scaler, centers, steps)
    features = Features(scaler, kernel, _search_rules(problem, scaler, rules))
    return _stack(problem, features, mixtures(), freedom, level, unit)


class _Problem(NamedTuple):
    """The rows, with the best constant removed and the label and multiplier of unit size."""

    x: Array
    label: Array
    multiplier: Array
    weight: Array  # sums to the effective number of rows
    fold: Array

    def thinned(self, most: int, scaler: Scaler) -> "_Problem":
        """At most so many rows, scaled."""
        if len(self.x) > most:
            rows = sample_rows(jnp.ones(len(self.x)), most)
            self = jax.tree.map(lambda field: field[rows], self)
        return self._replace(x=scaler(self.x))


@compiled("centers")
def _prepare(
    x: Array, label: Array, multiplier: Array, weight: Array, fold: Array, centers: int
) -> tuple[_Problem, Array, Array, Array, Array]:
    share = ratio(weight, weight.sum())
    size = jnp.sqrt(dot(share, multiplier**2))
    multiplier = ratio(multiplier, size)
    level = dot(share * multiplier, label)
    label = label - level * multiplier
    noise = jnp.sqrt(dot(share, label**2))
    problem = _Problem(x, ratio(label, noise), multiplier, share * effective_size(weight), fold)

    sample = x[sample_rows(weight, SAMPLE)]
    # Each cell of a centre comes from a different row, so a model holds nobody's row.
    cells = np.random.default_rng(0).integers(SAMPLE, size=(centers, x.shape[1]))
    points = sample[cells, np.arange(x.shape[1])[None]]
    return problem, sample, points, ratio(level, size), ratio(noise, size)


@compiled()
def _search_kernel(
    problem: _Problem, scaler: Scaler, centers: Array, steps: int
) -> tuple[Kernel, Array]:
    z, label, multiplier, weight, _ = problem.thinned(KERNEL_ROWS, scaler)
    return fit_kernel(z, label, multiplier, weight, scaler(centers), steps)


@compiled()
def _search_rules(problem: _Problem, scaler: Scaler, most: int) -> Rules:
    z, label, multiplier, weight, fold = problem.thinned(RULE_ROWS, scaler)

    def without(held: Array) -> Rules:
        kept = jnp.where(fold == held, 0, weight * multiplier)
        return fit_rules(z, kept * label, kept * multiplier, most)

    return jax.vmap(without, axis_name=FOLD_AXIS)(jnp.arange(FOLDS))


@cache
def mixtures() -> np.ndarray:
    """A grid on the simplex of the five candidates' weights."""
    steps = 6
    grid = np.array(list(itertools.product(range(steps + 1), repeat=5)))
    return grid[grid.sum(axis=1) == steps] / steps


@compiled()
def _stack(
    problem: _Problem,
    features: Features,
    grid: np.ndarray,
    freedom: Array,
    level: Array,
    unit: Array,
) -> Regression:
    x, label, multiplier, weight, fold = problem
    lines, smooth = 1 + x.shape[1], 1 + x.shape[1] + len(features.kernel.centers)

    def block_sums(x: Array, values: Array) -> Array:
        weight, multiplier, label = values
        columns = jnp.column_stack([features(x) * multiplier[:, None], label])
        return gram(columns, weight, columns)

    values = jnp.stack([weight, multiplier, label])
    held = sum_groups(block_sums, x, values, fold, FOLDS, smooth + FOLDS)

    def candidates(train: Array, own_rules: Array) -> Array:
        # The last term keeps the matrix definite when rounding outgrows the unit prior.
        matrix = train[:smooth, :smooth]
        factor = cholesky(add_ridge(matrix, 1 + 1e-6 * jnp.diag(matrix)))
        rights = jnp.stack(
            [train[:smooth, -1], train[:smooth, -1] - dot(train[:smooth, :-1], own_rules)]
        )
        # The leading block of a Cholesky factor is that of the smaller model.
        white, order = whiten(factor, rights.T), jnp.arange(smooth)
        parts = [white[:, 0] * (order < size) for size in (1, lines, smooth, 0)] + [white[:, 1]]
        fitted = jnp.pad(unwhiten(factor, jnp.stack(parts, axis=1)).T, ((0, 0), (0, FOLDS)))
        return fitted + jnp.outer(jnp.array([0.0, 0, 0, 1, 1]), own_rules)

    fits = jax.vmap(candidates)(held.sum(axis=0)[None] - held, jnp.eye(smooth + FOLDS)[smooth:])
    errors = jnp.pad(fits, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    products = dot(dot(errors, held), errors.swapaxes(1, 2)).sum(axis=0)

    # The stack is the mean of the grid, each point weighted by its held-out likelihood.
    loss = jnp.sum(dot(grid, products) * grid, axis=1)
    variance = jnp.maximum(ratio(loss.min(), weight.sum()), 1e-4)
    optimism = freedom * dot(grid, jnp.array([0, 0.5, 1, 0, 0.5]))
    stack = dot(jax.nn.softmax((loss.min() - loss) / (2 * variance) - optimism), grid)
    coefficients = unit * dot(stack, fits)
    intercept = features.kernel(jnp.zeros((1, x.shape[1])))[0, 0]
    dissent = (unit * fits - coefficients[:, None]).mean(axis=0)
    return Regression(features, coefficients.at[:, 0].add(level / intercept), stack, dissent, unit)
