import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels, relative

solve_grid = jax.jit(jax.vmap(jax.vmap(ju.solve, (None, None, 0)), (None, 0, None)))


@pytest.mark.parametrize("name", ["linear", "weak"])
@pytest.mark.parametrize("bandwidth", [1.5, 4.0, 25.0])
@pytest.mark.slow
def test_float32_is_accurate_or_says_that_it_failed(name, bandwidth):
    draw = SCENARIOS[name].draw(0)
    centers, ridges = draw.outcomes.x[:100], np.array([0, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-1])
    exact = reference.moments(*draw[:2], basis := reference.gaussian(centers, bandwidth))
    grid = solve_grid(
        ju.moments(labels(draw), ju.GaussianBasis(centers, bandwidth)), ridges, ridges
    )
    features = basis(draw.x_test)
    for i, j in np.ndindex(grid.status.shape):
        wanted = features @ reference.solve(exact, ridges[i], ridges[j])[0]
        error = np.std(features @ np.asarray(grid.alpha[i, j]) - wanted) / np.sqrt(
            np.mean(wanted**2)
        )
        if min(ridges[i], ridges[j]) >= 1e-4:
            assert grid.status[i, j] == ju.Status.OK
            assert error < 1e-3
        else:
            assert grid.status[i, j] == ju.Status.SINGULAR or error < 0.1


def test_incomes_beside_flags_solve_in_float32():
    rng = np.random.default_rng(0)
    draw, units = SCENARIOS["sparse"].draw(0), 10.0 ** rng.integers(0, 6, 20)
    tables = [(x * units, label, k) for x, label, k in draw[:2]]
    wanted = draw.x_test * units @ reference.fit_minimax(*tables, lambda x: x)
    model = ju.fit_minimax(ju.separate_labels(*tables), ju.LinearBasis(), adjust=False)
    assert relative(ju.predict(model, draw.x_test * units), wanted) < 1e-3


def test_failure_raises_outside_jit_and_is_a_status_inside(data):
    basis = ju.concatenate(ju.LinearBasis(), ju.LinearBasis())
    with pytest.raises(ju.NumericalError, match="Raise ridge_f"):
        ju.fit_minimax(data, basis, 0.0, 0.0)
    model = jax.jit(ju.fit_minimax)(data, basis, 0.0, 0.0)
    assert model.status == ju.Status.SINGULAR
    assert jnp.isnan(jax.jit(ju.predict)(model, data.outcomes.x[:2])).all()
    with pytest.raises(ju.NumericalError):
        ju.predict(model, data.outcomes.x[:2])


@pytest.mark.parametrize("ridge", [-1.0, np.nan, [0.1, 0.2]])
def test_a_bad_penalty_is_refused(data, ridge):
    with pytest.raises(ValueError, match="ridge_f"):
        ju.fit_minimax(data, ju.LinearBasis(), ridge)


@pytest.mark.slow
def test_a_jit_may_close_over_its_data_and_moments(key, data):
    basis = ju.gaussian_basis(key, data, 10)
    moments = ju.moments(data, basis)
    wanted = reference.solve((moments.A, moments.b, moments.C), 0.1, 0.1)[0]
    for function in (
        lambda ridge: ju.solve(moments, ridge, ridge),
        lambda ridge: ju.fit_minimax(moments, ridge_f=ridge, ridge_g=ridge, adjust=False),
        lambda ridge: ju.fit_minimax(data, basis, ridge, ridge, adjust=False),
    ):
        assert relative(jax.jit(function)(0.1).alpha, np.asarray(wanted)) < 1e-3
    with pytest.raises(ValueError, match="use saddle_updates"):
        jax.jit(lambda: ju.fit_saddle(key, data))()
