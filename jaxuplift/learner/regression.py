"""The one learner behind every automatic fit: `label ≈ multiplier * h(x)`, cross-fitted.

It winsorizes the label, and searches a sample for a kernel and for rules. One pass then gives each
fold's Gram matrix, from which the candidates are fitted and stacked by their held-out loss.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.data.sampling import FOLDS, sample_rows
from jaxuplift.learner.candidates import fit_candidates, stack_candidates
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.kernel import fit_kernel, usual_slope
from jaxuplift.learner.noise import (
    Noise,
    Winsorized,
    clipped,
    debias_winsorized,
    even_noise,
    excess_sums,
    winsorize,
)
from jaxuplift.learner.problem import CAPACITY, Problem, sample
from jaxuplift.learner.rules import fit_rules
from jaxuplift.learner.screening import is_wide, line_of_all, screened
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.learned import Kernel, Rules, Terms
from jaxuplift.minimax.scaling import SAMPLE
from jaxuplift.numerics.groups import by_group
from jaxuplift.numerics.linalg import as_counts, dot, gram, mean, or_one, ratio
from jaxuplift.numerics.passes import row_sums, row_values
from jaxuplift.numerics.threads import concurrently
from jaxuplift.numerics.values import Values, each, local, xp

_CENTER_GRID = 0.25  # standard deviations: far below any length scale, yet nobody's own value


class Effort(NamedTuple):
    """How hard a regression searches."""

    kernel_steps: int  # of gradient descent on the kernel's scales
    max_rules: int
    search_rows: int = 4 * CAPACITY  # for the structure. Coefficients use every row
    centers: int = 48  # alone among these, a new value is compiled anew
    robust: bool = False  # whether the label may have uneven noise and outliers
    weighted: Values | bool = True  # whether a robust fit also weights the rows by their noise
    after_line: bool = False  # whether rules are spared the linear part, which may have many terms


class Regression(NamedTuple):
    terms: Terms
    coefficients: Values  # (FOLDS, features): row k was fitted without fold k
    stack: Values  # the weight of each candidate
    bias: Values  # (features,): the stack's coefficients less the largest candidate's
    unit: Values  # the size of an h whose effect on the label is as large as the noise
    freedom: Values  # that the search for the kernel used
    noise: Noise

    def alpha(self) -> Values:
        return self.coefficients.mean(axis=0)


class Fit(NamedTuple):
    """A regression, and what it says of its own rows."""

    regression: Regression
    held_out: Values  # h, from the fit that left the row's fold out
    noise: Values  # σ(x), up to a factor


def regress(
    columns: Columns,
    label: Values,
    multiplier: Values | float,
    weight: Values,
    fold: Values,
    effort: Effort,
) -> Fit:
    """Fit h. Weights are sampling weights, and `multiplier` may be one number."""
    ones = xp.ones(len(label))
    # Fourth powers are summed in float32, so the units are taken out first.
    top, bottom = (or_one(mean(xp.abs(part * ones), weight * ones)) for part in (label, multiplier))
    raw = Problem(
        columns.z, label * ones / top, multiplier * ones / bottom, as_counts(weight * ones), fold
    )
    fit = _regress_wide if is_wide(raw.z) else _regress
    regression, values, noise = fit(raw, columns, effort)
    # With no columns there is nothing to overfit, and means of other folds would only add noise.
    constant = regression.alpha()[0] * regression.terms.kernel.intercept
    values = xp.where(columns.z.any(), values, constant)
    unit = top / bottom
    regression = shifted(regression, 0.0, unit)._replace(unit=unit * regression.unit)
    return Fit(regression, unit * values, noise)


def _regress(raw: Problem, columns: Columns, effort: Effort) -> Fit:
    ones = xp.ones(len(raw.label))
    winsorized = (
        winsorize(raw, effort.weighted)
        if effort.robust
        else Winsorized(even_noise(raw.z), ones, raw.label, 0 * ones, 0 * ones)
    )
    even = raw._replace(
        label=winsorized.label / winsorized.noise, multiplier=raw.multiplier / winsorized.noise
    )
    problem, level, unit = _standardised(even)

    def search_kernel() -> tuple[Kernel, Values]:
        searched = sample(problem, columns, min(effort.search_rows, CAPACITY))
        return fit_kernel(searched, _centers(problem, effort.centers), effort.kernel_steps)

    def search_rules() -> Rules:
        if not effort.after_line:
            return fit_rules(sample(problem, columns, effort.search_rows), effort.max_rules)
        beyond, _, size = _standardised(
            even._replace(label=even.label - winsorized.line / winsorized.noise)
        )
        rules = local(fit_rules(sample(beyond, columns, effort.search_rows), effort.max_rules))
        factor = ratio(size, unit).astype(rules.size.dtype)
        return rules._replace(intercept=factor * rules.intercept, size=factor * rules.size)

    (kernel, freedom), rules = concurrently(search_kernel, search_rules)
    terms = local(Terms(kernel, rules))

    held = fold_grams(terms, problem)
    stacked_fit = stacked(terms, held, problem.weight.sum(), local(freedom), winsorized.model)
    if effort.robust:
        level = level + debias_winsorized(excess_sums(even, winsorized.excess / winsorized.noise))
    regression = shifted(stacked_fit, level, unit)._replace(unit=unit)
    return Fit(regression, out_of_fold(regression, columns.z, raw.fold), winsorized.noise)


def _regress_wide(raw: Problem, columns: Columns, effort: Effort) -> Fit:
    """The regression on the screened columns, plus a line on all of them for what it leaves."""
    kept, few = screened(raw, columns)
    narrow = _regress(raw._replace(z=few.z), few, effort)
    residual = (raw.label - raw.multiplier * narrow.held_out) / narrow.noise
    left = raw._replace(
        label=clipped(residual, raw.weight), multiplier=raw.multiplier / narrow.noise
    )
    regression = _widened(narrow.regression, kept, *line_of_all(left))
    return Fit(regression, out_of_fold(regression, raw.z, raw.fold), narrow.noise)


def _widened(narrow: Regression, kept: Values, intercept: Values, slopes: Values) -> Regression:
    """A regression on the kept columns as one on all, with each fold's line added."""
    kernel, rules = narrow.terms
    width = slopes.shape[1]
    place = (kept[:, None] == np.arange(width)[None]).astype(kernel.slopes.dtype)
    # A column that was not searched has the prior that the line shows, or else the usual one.
    usual = xp.maximum(xp.sqrt(xp.mean(ratio(slopes, narrow.unit) ** 2)), usual_slope(width))
    scales = xp.maximum(dot(kernel.slopes, place), usual.astype(place.dtype))

    def spread(coefficients: Values, intercept: Values, slopes: Values) -> Values:
        first, line, rest = xp.split(coefficients, [1, 1 + len(kept)], axis=1)
        line = (dot(line * kernel.slopes[None], place) + slopes) / scales[None]
        return xp.hstack([first + intercept[:, None] / kernel.intercept, line, rest])

    wide = kernel._replace(
        slopes=scales, rates=dot(kernel.rates, place), centers=dot(kernel.centers, place)
    )
    of_noise = dot(narrow.noise.slopes.reshape(-1, len(kept)), place).ravel()
    return narrow._replace(
        terms=Terms(wide, rules._replace(columns=kept[rules.columns].astype(np.int32))),
        coefficients=spread(narrow.coefficients, intercept, slopes),
        bias=spread(narrow.bias[None], 0 * intercept[:1], 0 * slopes[:1])[0],
        noise=narrow.noise._replace(slopes=of_noise),
    )


def stacked(terms: Terms, held: Values, rows: Values, freedom: Values, noise: Noise) -> Regression:
    """The regression of a standardised problem, from each fold's Gram matrix."""
    fits = fit_candidates(held, terms.kernel)
    stack = stack_candidates(held, fits, rows, freedom)
    coefficients = dot(stack, fits)
    bias = (coefficients - fits[:, -1]).mean(axis=0)
    return Regression(terms, coefficients, stack, bias, xp.ones(()), freedom, noise)


def _standardised(problem: Problem) -> tuple[Problem, Values, Values]:
    """The problem less its best constant, at unit sizes; that constant; and the unit of h."""
    size = xp.sqrt(mean(problem.multiplier**2, problem.weight))
    multiplier = ratio(problem.multiplier, size)
    level = mean(multiplier * problem.label, problem.weight)
    label = problem.label - level * multiplier
    noise = xp.sqrt(mean(label**2, problem.weight))
    standard = problem._replace(label=ratio(label, noise), multiplier=multiplier)
    return standard, ratio(level, size), ratio(noise, size)


def _centers(problem: Problem, count: int) -> Values:
    """Each coordinate of a centre is rounded from a different row, so a model holds nobody's."""
    width = problem.z.shape[1]
    places = np.random.default_rng(0).integers(SAMPLE, size=(width, count)).T
    cells = problem.z[sample_rows(problem.weight, SAMPLE)[places], np.arange(width)[None]]
    return (xp.round(cells / _CENTER_GRID) * _CENTER_GRID).astype(jnp.result_type(float))


def fold_grams(terms: Basis, problem: Problem) -> Values:
    rows = problem.z, problem.multiplier, problem.label
    total = functools.partial(feature_gram, jax.device_put(terms))
    return by_group(total, rows, problem.weight, problem.fold, FOLDS)


@row_sums()
def feature_gram(terms: Basis, rows: tuple[Values, ...], weight: Values) -> Values:
    """Of the multiplied features and the label, from rows of (z, multiplier, label)."""
    z, multiplier, label = rows
    lines = jnp.vstack([terms(z).T * multiplier[None], label])
    return gram(lines, weight, lines, axis=1)


def shifted(
    regression: Regression, level: Values | float, gain: Values | float = 1.0
) -> Regression:
    """The regression of `level + gain·h`."""
    is_intercept = np.arange(regression.coefficients.shape[1])[None] == 0
    added = is_intercept * level / regression.terms.kernel.intercept
    return regression._replace(
        coefficients=gain * regression.coefficients + added, bias=gain * regression.bias
    )


def out_of_fold(regression: Regression, z: Values, fold: Values) -> Values:
    """h at each row, from the fit that left the row's fold out."""
    return _predict((regression.terms, regression.coefficients), (z, fold))


def each_out_of_fold(regressions: Regression, z: Values, fold: Values) -> Values:
    """`out_of_fold` for a stack of regressions, as rows by regressions."""
    return each(lambda regression: out_of_fold(regression, z, fold), regressions).T


def evaluate(terms: Terms, alpha: Values, z: Values) -> Values:
    """h at rows that had no part in the fit, which can use the mean of every fold's."""
    return _predict((terms, xp.tile(alpha, (FOLDS, 1))), (z, xp.zeros(len(z), np.int32)))


@row_values()
def _predict(shared: tuple[Terms, Values], rows: tuple[Values, Values]) -> Values:
    terms, coefficients = shared
    z, fold = rows
    return jnp.take_along_axis(terms.combined(coefficients, z), fold[:, None], axis=1)[:, 0]
