"""The learner on a table that is not in memory: the rules from a sample, and the rest from sums.

It starts from a fit h₀ on a smaller sample, whose kernel and noise it keeps. A problem's label is
then what that fit leaves, and `start` is h₀ at its rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.data.sampling import FOLDS, thinned
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.noise import Noise, clip_bound, debias_winsorized, excess_sums
from jaxuplift.learner.problem import Problem, sample
from jaxuplift.learner.refining import Refinable, refinable, refined
from jaxuplift.learner.regression import Regression, fold_grams, shifted, stacked
from jaxuplift.learner.rules import RULES, fit_rules
from jaxuplift.minimax.learned import Terms
from jaxuplift.numerics.linalg import as_counts, gram, mean, or_one, ratio
from jaxuplift.numerics.passes import row_sums
from jaxuplift.numerics.values import Values, local, pick

_SEARCH_ROWS = 2**19
# The Gram matrix of the features takes this share of the rows, and at least so many. Its error then
# adds a few hundredths of the starting fit's.
_GRAM_SHARE = 1 / 16
_GRAM_ROWS = 2**20


class FoldSums(NamedTuple):
    grams: Values  # by fold
    excess: Values
    weight: Values


class Structure(NamedTuple):
    """All of a regression but its coefficients."""

    features: Refinable
    freedom: Values
    noise: Noise
    bound: float  # of a residual, in units of its noise
    level: float = 0.0  # the constant h that is taken out
    label_size: float = 1.0
    multiplier_size: float = 1.0

    def standardised(self, raw: Problem, start: Values) -> tuple[Problem, Values, Values]:
        """The winsorized problem at unit sizes, its label's residual part, and the excess."""
        noise = self.noise(raw.z)
        residual = raw.label / noise
        multiplier = raw.multiplier / noise
        kept = np.clip(residual, -self.bound, self.bound)
        label = (kept + multiplier * (start - self.level)) / self.label_size
        standard = raw._replace(label=label, multiplier=multiplier / self.multiplier_size)
        return standard, kept / self.label_size, (residual - kept) / self.label_size

    def sums(self, raw: Problem, start: Values, rows: float) -> FoldSums:
        """Of a batch of a table of so many rows, whose weights sum to its effective size.

        Only products with the residual hold noise, and need every row. The others are taken from
        a part of them, as in a subsampled Newton method (Byrd, Chin, Neveitt and Nocedal, 2011).
        """
        problem, residual, excess = self.standardised(raw, start)
        fitted = problem._replace(label=problem.label - residual)
        share = max(_GRAM_SHARE, _GRAM_ROWS / rows)
        present = int(np.count_nonzero(raw.weight))
        part = pick(fitted, thinned(raw.weight, math.ceil(share * max(present, 1))))
        grams = np.asarray(fold_grams(self.features, part)) * present / len(part.label)

        by_fold = (raw.weight * residual)[:, None] * (raw.fold[:, None] == np.arange(FOLDS)[None])
        products = _products(self.features, (raw.z, by_fold), problem.multiplier)
        products = np.column_stack([products, by_fold.T @ (fitted.label + residual / 2)])
        grams[:, -1] += products
        grams[:, :, -1] += products
        return FoldSums(grams, excess_sums(problem, excess), raw.weight.sum())

    def solved(self, sums: FoldSums) -> tuple[Regression, float]:
        """The regression, and by how many standard errors held-out rows favour its shape."""
        terms, grams = refined(self.features, np.asarray(sums.grams))
        regression = stacked(terms, grams, sums.weight, self.freedom, self.noise)
        variation = _variation(grams, np.asarray(regression.coefficients), sums.weight)
        unit = self.label_size / self.multiplier_size
        level = self.level + unit * debias_winsorized(sums.excess)
        return shifted(regression, level, unit)._replace(unit=np.asarray(unit)), variation


@row_sums()
def _products(features: Refinable, rows: tuple[Values, Values], weight: Values) -> Values:
    """Of the features with a value for each fold. A gradient gives them at a prediction's cost."""
    z = rows[0]
    values = weight[:, None] * rows[1]
    zeros = jnp.zeros((FOLDS, jax.eval_shape(lambda: features.terms(z)).shape[1]))
    of_terms = jax.grad(lambda c: jnp.sum(values * features.terms.combined(c, z)))(zeros)
    return jnp.hstack([of_terms, gram(rows[1], weight, features.more(z))])


def structure_of(first: Regression, raw: Problem, start: Values, share: float) -> Structure:
    """From a weighted sample, which holds about this share of the table's large residuals."""
    bound = float(clip_bound(raw.label / first.noise(raw.z), raw.weight, share))
    structure = Structure(refinable(first.terms), first.freedom, first.noise, bound)
    plain = structure.standardised(raw, start)[0]
    square = float(or_one(mean(plain.multiplier**2, raw.weight)))
    level = float(mean(plain.multiplier * plain.label, raw.weight)) / square
    size = or_one(np.sqrt(mean((plain.label - level * plain.multiplier) ** 2, raw.weight)))
    return structure._replace(level=level, label_size=float(size), multiplier_size=square**0.5)


def with_new_rules(
    first: Regression, raw: Problem, start: Values, columns: Columns, share: float
) -> Structure:
    """`structure_of`, with new rules from that sample."""
    raw = raw._replace(weight=as_counts(raw.weight))
    structure = structure_of(first, raw, start, share)
    # Rows that were kept for their large residuals make a sum more precise than its weights say.
    # So the rules' prior is set in the noise of the sample as it is, which is the sandwich's.
    problem = structure.standardised(raw, start)[0]
    scores = problem.weight * problem.multiplier * problem.label
    noise = float(or_one(np.sqrt(scores @ scores / problem.weight.sum())))
    searched = sample(problem._replace(label=problem.label / noise), columns, _SEARCH_ROWS)
    rules = local(fit_rules(searched, RULES))
    rules = rules._replace(intercept=noise * rules.intercept, size=noise * rules.size)
    return structure._replace(features=refinable(Terms(first.terms.kernel, rules)))


def _variation(grams: np.ndarray, coefficients: np.ndarray, rows: Values) -> float:
    """The held-out score of each fold's shape, against the best constant, over its error."""
    whole = grams.sum(axis=0)
    shapes = np.pad(coefficients, ((0, 0), (0, 1)))
    shapes[:, 0] -= ratio(np.sum(grams[:, 0] * shapes), whole[0, 0])
    left = grams[:, -1] - grams[:, 0] * ratio(whole[0, -1], whole[0, 0])
    square = np.einsum("ka,kab,kb", shapes, grams, shapes) * whole[-1, -1] / rows
    return float(ratio(np.sum(shapes * left), np.sqrt(np.maximum(square, 0))))
