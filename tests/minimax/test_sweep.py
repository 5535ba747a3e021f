import dataclasses

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.data.sampling import folds, seed_of
from tests.helpers import relative, rmse


@pytest.fixture(scope="module")
def basis(key, data):
    return ju.gaussian_basis(key, data)


@pytest.fixture(scope="module")
def result(key, residual, basis):
    return ju.sweep(key, residual, basis)


def candidate(data, basis, result, index):
    i, j, k = index
    wider = ju.GaussianBasis(basis.centers, basis.bandwidth * result.scales[i])
    return ju.fit_minimax(data, wider, result.ridge_f[j], result.ridge_g[k])


def test_the_sweep_beats_the_papers_settings(draw, data, basis, result):
    paper = ju.fit_minimax(data, ju.GaussianBasis(basis.centers, 25.0), 0.005, 0.005)
    assert rmse(result.model, draw) < 0.25 < 0.5 < rmse(paper, draw)


@pytest.mark.slow
def test_the_model_is_the_best_candidate_refitted(draw, residual, basis, result):
    assert result.loss[tuple(result.best)] == result.loss.min()
    wanted = ju.predict(candidate(residual, basis, result, result.best), draw.x_test)
    assert relative(ju.predict(result.model, draw.x_test), wanted) < 1e-2


@pytest.mark.slow
def test_the_loss_is_that_of_refitting_on_each_fold(key, residual, basis, result):
    fold = {name: folds(seed_of(key), residual, name, 4) for name in residual.tables()}
    table, index, errors = residual.outcomes, (3, 8, 1), []
    y, sign, _ = table.residuals()
    lever = sign * ju.predict(ju.fit_gap(key, residual), table.x) / 2
    for k in range(4):
        train = residual.map(lambda n, t, k=k: t._replace(weight=t.weight * (fold[n] != k)))
        uplift = ju.predict(candidate(train, basis, result, index), table.x)
        errors.append((y - lever * uplift)[fold["outcomes"] == k])
    assert result.loss[index] == pytest.approx(np.mean(np.concatenate(errors) ** 2), rel=1e-4)


def test_an_offset_or_a_unit_changes_nothing(key, draw, result):
    unit = np.array([1000, 1, 1, 0.01, 1])
    (x, y, k), (x_t, *rest) = draw[:2]
    data = ju.separate_labels((x * unit, y + 1000, k), (x_t * unit, *rest))
    model = ju.sweep(key, ju.residualize(key, data), ju.gaussian_basis(key, data)).model
    wanted = ju.predict(result.model, draw.x_test)
    assert relative(ju.predict(model, draw.x_test * unit), wanted) < 5e-3


@pytest.mark.slow
def test_a_failed_candidate_is_never_chosen(key, residual):
    singular = ju.concatenate(ju.LinearBasis(), ju.LinearBasis())
    result = ju.sweep(key, residual, singular, ridge_f=[1e-3], ridge_g=[0, 1e-3])
    assert np.isinf(result.loss[0, 0, 0])
    assert result.best.tolist() == [0, 0, 1]
    with pytest.raises(ju.NumericalError):
        ju.sweep(key, residual, singular, ridge_f=[1e-3], ridge_g=[0, 0])


@pytest.mark.slow
def test_users_can_sweep_with_vmap(draw, data, basis):
    def predictions(scale, ridge):
        wider = dataclasses.replace(basis, bandwidth=basis.bandwidth * scale)
        return ju.predict(ju.fit_minimax(data, wider, ridge), draw.x_test)

    scales, ridges = np.array([0.5, 2]), np.array([1e-3, 1e-1])
    grid = jax.jit(jax.vmap(jax.vmap(predictions, (None, 0)), (0, None)))(scales, ridges)
    assert relative(grid[1, 0], predictions(2.0, 1e-3)) < 1e-3
