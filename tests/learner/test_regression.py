import numpy as np

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.columns import scaled
from jaxuplift.learner.regression import Effort, evaluate, regress
from jaxuplift.minimax.scaling import fit_scaler

ROWS = 6000
RNG = np.random.default_rng(1)
X, NOISE, FOLD = RNG.normal(size=(ROWS, 4)), RNG.normal(size=ROWS), np.arange(ROWS) % FOLDS
TRUTH = 2 + np.tanh(X[:, 0]) + (X[:, 1] > 0.4)


def fitted(label, multiplier=1.0, robust=True):
    columns = scaled(fit_scaler(X, np.ones(ROWS)), X)
    found = regress(
        columns,
        label,
        multiplier,
        np.ones(ROWS),
        FOLD,
        Effort(kernel_steps=6, max_rules=6, robust=robust),
    )
    return found, evaluate(found.regression.terms, found.regression.alpha(), columns.z)


def error(values):
    return np.sqrt(np.mean((values - TRUTH) ** 2))


def test_the_multiplier_is_divided_out():
    multiplier = 2 * X[:, 3]
    found, values = fitted(multiplier * TRUTH + NOISE, multiplier)
    assert error(values) < error(found.held_out) < 0.15


def test_held_out_values_do_not_follow_their_own_noise():
    found, values = fitted(TRUTH + NOISE)
    held_out, inside = (np.mean((v - TRUTH) * NOISE) * ROWS for v in (found.held_out, values))
    assert held_out < inside / 2


def test_outliers_and_uneven_noise_do_little_harm():
    label = TRUTH + NOISE * np.exp(X[:, 2]) + 300 * np.resize([1, -1, -1], ROWS) * (X[:, 3] > 3.1)
    assert error(fitted(label)[1]) < 0.6 * error(fitted(label, robust=False)[1])
