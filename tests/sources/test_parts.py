"""The pieces of a fit on all rows, against their definitions."""

import numpy as np
import pytest

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner import from_sums
from jaxuplift.learner.columns import fit_columns
from jaxuplift.learner.problem import Problem
from jaxuplift.learner.refining import refinable, refined
from jaxuplift.learner.regression import Effort, evaluate, fold_grams, regress
from jaxuplift.numerics.groups import ranking
from tests.helpers import relative

RNG, ROWS = np.random.default_rng(0), 40_000
X, NOISE = RNG.normal(size=(ROWS, 3)), RNG.normal(size=ROWS)
FOLD, WEIGHT = RNG.integers(FOLDS, size=ROWS, dtype=np.int32), np.ones(ROWS)
TRUTH = (X[:, 0] > 0.3) * np.tanh(2 * X[:, 1])


@pytest.fixture(scope="module")
def rough():
    """The scaled columns, and a fit to a twentieth of the rows."""
    columns = fit_columns(X, WEIGHT, np.zeros(3, bool))[1]
    few = 1.0 * (np.arange(ROWS) < ROWS // 20)
    return columns, regress(columns, TRUTH + NOISE / 2, 1.0, few, FOLD, Effort(3, 3))


@pytest.mark.slow
def test_refined_rules_have_the_gram_matrix_that_is_claimed_and_fit_better(rough):
    columns, (first, *_) = rough
    problem = Problem(columns.z, (TRUTH + NOISE / 2) / first.unit, WEIGHT, WEIGHT, FOLD)
    features = refinable(first.terms)
    terms, held = refined(features, fold_grams(features, problem))
    assert relative(held, fold_grams(terms, problem)) < 1e-4

    def least_error(own):
        """With the kernel's features, which take over part of the rules' work."""
        design = np.asarray(own(columns.z), float)
        return np.mean((design @ np.linalg.lstsq(design, TRUTH)[0] - TRUTH) ** 2)

    assert least_error(terms) < 0.8 * least_error(first.terms)


@pytest.mark.slow
def test_a_gram_matrix_from_a_part_of_the_rows_changes_little(rough, monkeypatch):
    columns, (first, start, _) = rough
    raw = Problem(columns.z, TRUTH + NOISE / 2 - start, WEIGHT, WEIGHT, FOLD)
    structure = from_sums.with_new_rules(first, raw, start, columns, 1.0)
    exact = structure.sums(raw, start, ROWS)
    wanted = fold_grams(structure.features, structure.standardised(raw, start)[0])
    assert relative(exact.grams, wanted) < 1e-4

    monkeypatch.setattr(from_sums, "_GRAM_ROWS", ROWS // 4)
    fits = (structure.solved(sums)[0] for sums in (exact, structure.sums(raw, start, ROWS)))
    whole, part = (evaluate(fit.terms, fit.alpha(), columns.z) for fit in fits)
    assert 0 < np.std(part - whole) < np.std(whole - TRUTH) / 2 < np.std(start - TRUTH) / 3


def test_a_score_that_rounding_has_moved_keeps_its_tie():
    order = ranking(np.array([0.3, 0.1, 0.3, 0.2]), np.full(4, 0.25))
    above, through = order.sums(order.nearest(np.array([0.3 + 1e-8, 0.3 - 1e-8, -5])))
    assert (above.tolist(), through.tolist()) == ([0, 0, 0.75], [0.5, 0.5, 1])
