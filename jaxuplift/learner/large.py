"""The learner on a table that is not in memory: the rules from a sample, and the rest from sums.

It starts from a fit h₀ on a smaller sample, whose kernel and noise it keeps. A problem's label is
then what that fit leaves, and `start` is h₀ at its rows.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.arrays.linalg import as_counts, mean, or_one, ratio
from jaxuplift.arrays.values import Values, local
from jaxuplift.learner.noise import Noise, clip_bound, debias_winsorized, excess_sums
from jaxuplift.learner.problem import Problem, sample
from jaxuplift.learner.regression import Regression, fold_grams, shifted, stacked
from jaxuplift.learner.rules import RULES, fit_rules
from jaxuplift.learner.scaling import Columns
from jaxuplift.models.learned import Terms

_SEARCH_ROWS = 2**19


class Sums(NamedTuple):
    grams: Values  # by fold
    excess: Values
    weight: Values


class Structure(NamedTuple):
    """All of a regression but its coefficients."""

    terms: Terms
    freedom: Values
    noise: Noise
    bound: float  # of a residual, in units of its noise
    level: float = 0.0  # the constant h that is taken out
    label_size: float = 1.0
    multiplier_size: float = 1.0

    def standardised(self, raw: Problem, start: Values) -> tuple[Problem, Values]:
        """The winsorized problem at unit sizes, and what winsorizing took off its label."""
        noise = self.noise(raw.z)
        residual, multiplier = raw.label / noise, raw.multiplier / noise
        kept = np.clip(residual, -self.bound, self.bound)
        label = (kept + multiplier * (start - self.level)) / self.label_size
        standard = raw._replace(label=label, multiplier=multiplier / self.multiplier_size)
        return standard, (residual - kept) / self.label_size

    def sums(self, raw: Problem, start: Values) -> Sums:
        """The weights must count rows: over the table, they sum to its effective size."""
        problem, excess = self.standardised(raw, start)
        return Sums(fold_grams(self.terms, problem), excess_sums(problem, excess), raw.weight.sum())

    def solved(self, sums: Sums) -> tuple[Regression, float]:
        """The regression, and by how many standard errors held-out rows favour its shape."""
        found = stacked(self.terms, sums.grams, sums.weight, self.freedom, self.noise)
        variation = _variation(np.asarray(sums.grams), np.asarray(found.coefficients), sums.weight)
        unit = self.label_size / self.multiplier_size
        level = self.level + unit * debias_winsorized(sums.excess)
        return shifted(found, level, unit)._replace(unit=np.asarray(unit)), variation


def search(
    first: Regression, raw: Problem, start: Values, columns: Columns, share: float
) -> Structure:
    """From a weighted sample, which holds about this share of the table's large residuals."""
    raw = raw._replace(weight=as_counts(raw.weight))
    bound = float(clip_bound(raw.label / first.noise(raw.z), raw.weight, share))
    found = Structure(first.terms, first.freedom, first.noise, bound)
    plain = found.standardised(raw, start)[0]
    square = float(or_one(mean(plain.multiplier**2, raw.weight)))
    level = float(mean(plain.multiplier * plain.label, raw.weight)) / square
    size = or_one(np.sqrt(mean((plain.label - level * plain.multiplier) ** 2, raw.weight)))
    found = found._replace(level=level, label_size=float(size), multiplier_size=square**0.5)

    # Rows that were kept for their large residuals make a sum more precise than its weights say.
    # So the rules' prior is set in the noise of the sample as it is, which is the sandwich's.
    problem = found.standardised(raw, start)[0]
    scores = problem.weight * problem.multiplier * problem.label
    noise = float(or_one(np.sqrt(scores @ scores / problem.weight.sum())))
    searched = sample(problem._replace(label=problem.label / noise), columns, _SEARCH_ROWS)
    rules = local(fit_rules(searched, RULES))
    rules = rules._replace(intercept=noise * rules.intercept, size=noise * rules.size)
    return found._replace(terms=Terms(first.terms.kernel, rules))


def _variation(grams: np.ndarray, coefficients: np.ndarray, rows: Values) -> float:
    """The held-out score of each fold's shape, against the best constant, over its error."""
    whole, shapes = grams.sum(axis=0), np.pad(coefficients, ((0, 0), (0, 1)))
    shapes[:, 0] -= ratio(np.sum(grams[:, 0] * shapes), whole[0, 0])
    left = grams[:, -1] - grams[:, 0] * ratio(whole[0, -1], whole[0, 0])
    square = np.einsum("ka,kab,kb", shapes, grams, shapes) * whole[-1, -1] / rows
    return float(ratio(np.sum(shapes * left), np.sqrt(np.maximum(square, 0))))
