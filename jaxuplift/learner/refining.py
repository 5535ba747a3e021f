"""The sample's rules, refined on all rows by one Gauss–Newton step.

A rule is linear in each factor's table. So the strongest factors each get a few features: the other
factors times the table moved by some bins, which can move a threshold, and times linear splines,
which can bend it. Without them, the error of a sharp uplift would stay that of the sample.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxuplift.data.sampling import FOLDS
from jaxuplift.minimax.learned import Rules, Terms, bin_columns
from jaxuplift.numerics.values import Values, pick

_FACTORS = 6  # that are refined: the Gram matrix then takes about twice as long
_SHIFTS = np.arange(-2, 3)  # bins, by which a threshold from half a million rows may be off
_KNOTS = 7
_BEND = 0.2  # the prior size of a spline, as a part of its factor's range
# The sizes of the prior, among which held-out rows choose. At 0, the rules stay as they are.
_PRIORS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)
_LEAST_RIDGE = 1e-6  # of the diagonal of a Gram matrix that was summed in float32


class Refinable(NamedTuple):
    """Terms, followed by those features."""

    terms: Terms
    others: Rules  # a sum for each refined factor, of its rule with 1 in that factor's place
    places: Values  # (factors,): that place
    changes: Values  # (factors, bins, features): to its table

    def __call__(self, z: Values) -> Values:
        return jnp.concatenate([self.terms(z), self.more(z)], axis=1)

    def more(self, z: Values) -> Values:
        columns = self.others.columns[jnp.arange(_FACTORS), 0, self.places, 0]
        bins = bin_columns(z[:, columns], self.others.warp, self.changes.shape[1]).T
        changes = jnp.asarray(self.changes)[jnp.arange(_FACTORS)[None], bins]
        return (self.others(z)[:, :, None] * changes).reshape(len(z), -1)


def refinable(terms: Terms) -> Refinable:
    """The features come from the first fold's rules, and serve every fold."""
    size, columns, tables = (np.asarray(part[0]) for part in terms.rules[2:])
    leading = tables[:, :, 0]
    bins = np.arange(tables.shape[-1])
    strength = np.abs(size)[:, None] * leading.std(axis=2)
    rule, place = np.unravel_index(np.argsort(-strength, axis=None)[:_FACTORS], strength.shape)
    of_rule = leading[rule, place]
    others = tables[rule]
    others[np.arange(_FACTORS), place] = (np.arange(tables.shape[2]) == 0)[:, None]

    moved = of_rule[:, np.clip(bins[:, None] + _SHIFTS, 0, bins[-1])]
    hats = np.maximum(1 - np.abs(bins[:, None] / bins[-1] * (_KNOTS - 1) - np.arange(_KNOTS)), 0)
    changes = np.dstack([moved, _BEND * np.ptp(of_rule, axis=1)[:, None, None] * hats[None]])
    alone = pick((size[rule], columns[rule], others), np.s_[:, None])  # type: ignore[arg-type]
    rules = Rules(terms.rules.warp, np.zeros(_FACTORS, size.dtype), *alone)
    return Refinable(terms, rules, place, changes.astype(size.dtype))


def refined(features: Refinable, held: np.ndarray) -> tuple[Terms, np.ndarray]:
    """The terms with each fold's rules refitted without it, and their Gram matrices by fold."""
    kernel = held.shape[1] - 1 - FOLDS - _FACTORS * features.changes.shape[2]
    fits = [_fitted(held, kernel, prior) for prior in _PRIORS]
    best = min(fits, key=lambda fit: np.einsum("ka,kab,kb", fit, held, fit))

    rules = features.terms.rules
    others = features.others
    kept = np.diag(best[:, kernel : kernel + FOLDS])
    steps = best[:, kernel + FOLDS : -1].reshape(FOLDS, _FACTORS, -1)
    tables = np.repeat(np.asarray(others.tables).swapaxes(0, 1), FOLDS, axis=0)
    tables[:, np.arange(_FACTORS), features.places, 0] = np.einsum(
        "fbi,kfi->kfb", features.changes, steps
    )
    size = np.asarray(others.size).T * steps.any(axis=2)
    columns = np.repeat(np.asarray(others.columns).swapaxes(0, 1), FOLDS, axis=0)
    current = kept[:, None] * rules.size, rules.columns, rules.tables
    parts = (
        np.concatenate(pair, axis=1) for pair in zip(current, (size, columns, tables), strict=True)
    )
    improved = Rules(rules.warp, kept * rules.intercept, *parts)
    improved = Rules(
        *(np.asarray(new, old.dtype) for new, old in zip(improved, rules, strict=True))
    )

    identity = np.eye(held.shape[1])
    sums = best.copy()
    sums[:, :kernel] = 0
    sums[:, -1] = 0
    combination = np.vstack([identity[:kernel], sums, identity[-1:]])
    return features.terms._replace(rules=improved), combination @ held @ combination.T


def _fitted(held: np.ndarray, kernel: int, prior: float) -> np.ndarray:
    """Each fold's ridge regression about its own rules, with -1 for the label."""
    train = held.sum(axis=0) - held
    size = held.shape[1]
    start = np.eye(size)[kernel : kernel + FOLDS] - np.eye(size)[-1]
    scale = np.where(np.arange(size) < kernel, 1, prior) * np.ones((FOLDS, 1))
    scale[:, kernel : kernel + FOLDS] *= np.eye(FOLDS)
    scale[:, -1] = 0
    matrix = scale[:, :, None] * train * scale[:, None]
    matrix = matrix + np.eye(size) * (1 + _LEAST_RIDGE * matrix)
    return (
        start
        - scale * np.linalg.solve(matrix, scale[:, :, None] * train @ start[:, :, None])[:, :, 0]
    )
