import numpy as np
import pytest

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import Problem
from jaxuplift.learner.regression import Effort, evaluate, regress
from jaxuplift.learner.screening import WIDE, leading_columns, line_of_all, screened

ROWS, WIDTH = 4000, WIDE + 32
RNG = np.random.default_rng(2)
Z, NOISE = RNG.normal(size=(ROWS, WIDTH)).astype(np.float32), RNG.normal(size=ROWS)
MULTIPLIER, FOLD = RNG.choice([-1.0, 1.0], ROWS), np.arange(ROWS) % FOLDS
COLUMNS = Columns(Z, np.ones(WIDTH, bool))


def problem(h):
    return Problem(Z, MULTIPLIER * h + NOISE, MULTIPLIER, np.ones(ROWS), FOLD)


def passing(h):
    kept, few = screened(problem(h), COLUMNS)
    return set(kept[few.z.any(axis=0)])


def test_a_trend_a_bowl_and_a_step_pass_the_screen_and_noise_does_not():
    found = passing(Z[:, 3] + np.abs(Z[:, 90]) + (Z[:, 150] > 0))
    assert found >= {3, 90, 150}
    assert len(found) <= 5
    assert len(passing(0.0)) <= 2


def test_a_weak_column_shows_once_the_strong_ones_are_taken_out():
    assert passing(10 * Z[:, 3] + 0.15 * Z[:, 90]) >= {3, 90}


def test_the_line_is_least_squares_where_every_column_matters():
    rows = problem(2 + Z @ np.cos(np.arange(WIDTH)))
    intercept, slopes = line_of_all(rows._replace(z=Z + 1))
    for fold in range(FOLDS):
        used, centred = fold != FOLD, Z - Z.mean(axis=0)
        design = (centred * MULTIPLIER[:, None])[used]
        wanted = np.linalg.lstsq(design, rows.label[used])[0]
        np.testing.assert_allclose(slopes[fold], wanted, atol=0.02)
        assert intercept[fold] == pytest.approx(-(Z + 1).mean(axis=0) @ slopes[fold], abs=1e-3)


def test_noise_gets_no_line():
    assert not line_of_all(problem(0.0))[1].any()


@pytest.mark.slow
def test_a_wide_regression_has_both_the_few_shapes_and_the_many_slopes():
    shapes, line = 2 * (Z[:, 150] > 0.3) + np.abs(Z[:, 90]), 0.05 * Z @ np.cos(np.arange(WIDTH))
    rows = problem(shapes + line)
    found = regress(COLUMNS, *rows[1:], Effort(kernel_steps=6, max_rules=6, robust=True))
    values = evaluate(found.regression.terms, found.regression.alpha(), Z)
    assert np.std(values - shapes - line) < 0.7 * min(np.std(line), np.std(shapes))
    assert {90, 150} <= set(leading_columns(found.regression.terms))
