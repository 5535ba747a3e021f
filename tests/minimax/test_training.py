import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels, relative, rmse, tables


def line(params, x):
    return x @ params


@pytest.mark.parametrize("alternating", [False, True])
def test_steps_match_the_reference(x64, alternating):
    def objective(alpha, beta, batch):
        penalty = 0.1 * alpha @ alpha - 0.2 * beta @ beta
        return ju.batch_objective(line, line, alpha, beta, batch) + penalty

    exact, batch = (
        reference.moments(*tables(), lambda x: x),
        ju.batch(ju.separate_labels(*tables())),
    )
    updates = ju.saddle_updates(objective, *[optax.sgd(0.05)] * 2, alternating=alternating)
    wanted = np.random.default_rng(0).normal(size=(2, 3))
    state = updates.init(*jnp.asarray(wanted))
    for _ in range(3):
        state, value = jax.jit(updates.step)(state, batch)
        assert value == pytest.approx(reference.objective(*wanted, exact, 0.1, 0.2), rel=1e-10)
        wanted = reference.saddle_step(*wanted, exact, 0.1, 0.2, 0.05, alternating)
        assert relative(np.stack(state[:2]), np.stack(wanted)) < 1e-10


@pytest.mark.slow
def test_a_loop_can_be_mapped_and_differentiated(x64, key):
    batch = ju.batch(ju.separate_labels(*tables()))

    def run(rate, key):
        updates = ju.saddle_updates(partial(ju.batch_objective, line, line), *[optax.sgd(rate)] * 2)
        start, keys = updates.init(jnp.zeros(3), jnp.zeros(3)), jax.random.split(key, 20)
        return jax.lax.scan(lambda s, k: updates.step(s, batch.sample(k, 64)), start, keys)[0].f[2]

    rates, keys, mapped = jnp.array([0.02, 0.1]), jax.random.split(key), jax.jit(jax.vmap(run))
    differences = (mapped(rates + 1e-6, keys) - mapped(rates - 1e-6, keys)) / 2e-6
    assert relative(jax.jit(jax.vmap(jax.grad(run)))(rates, keys), differences) < 1e-6


@pytest.mark.parametrize(
    "name", ["linear", *(pytest.param(n, marks=pytest.mark.slow) for n in ("weak", "logistic"))]
)
@pytest.mark.parametrize(("ridge", "adjust"), [(1e-4, False), (1e-2, False), (1e-2, True)])
@pytest.mark.slow
def test_linear_models_reach_the_closed_form(key, name, ridge, adjust):
    data = labels(draw := SCENARIOS[name].draw(0))
    basis = ju.gaussian_basis(key, data)
    model = ju.fit_saddle(key, data, basis, ridge_f=ridge, ridge_g=ridge, adjust=adjust)
    wanted = ju.predict(ju.fit_minimax(data, basis, ridge, ridge, adjust=adjust), draw.x_test)
    assert relative(ju.predict(model, draw.x_test), wanted) < 1e-3


@pytest.mark.slow
def test_linear_models_report_divergence_and_too_few_steps(key, data):
    with pytest.raises(ju.NumericalError, match="Lower the learning rates"):
        ju.fit_saddle(key, data, ju.LinearBasis(), optimizer_g=optax.sgd(5.0))
    with pytest.raises(ju.NumericalError, match="more steps"):
        ju.fit_saddle(key, data, ju.LinearBasis(), steps=10)


@pytest.mark.slow
def test_resuming_equals_one_longer_run(key, draw, residual):
    train = partial(ju.fit_saddle, key, residual)
    whole, resumed = train(steps=1000), train(steps=600, resume=train(steps=400))
    np.testing.assert_array_equal(whole.history.loss, resumed.history.loss)
    np.testing.assert_array_equal(ju.predict(whole, draw.x_test), ju.predict(resumed, draw.x_test))
    assert rmse(whole, draw) < 0.6 * draw.uplift_test.std()


@pytest.mark.slow
def test_own_networks_train_and_stop_early(key, draw, residual):
    def affine(params, x):
        return x @ params["slope"] + params["level"]

    own = affine, {"slope": jnp.zeros((5, 1)), "level": jnp.zeros(())}
    critic = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
    model = ju.fit_saddle(key, residual, own, critic, steps=10**5, patience=500, alternating=True)
    assert rmse(model, draw) < 0.3
    assert model.history.step[-1] == model.history.step[np.argmin(model.history.loss)] + 500
    with pytest.raises(ju.NumericalError, match="diverged"):
        ju.fit_saddle(key, residual, own, own, optimizer_g=optax.sgd(3.0))


@pytest.mark.release
def test_default_networks_learn_smooth(key):
    draws = [SCENARIOS["smooth"].draw(seed) for seed in range(3)]
    errors = [rmse(ju.fit_saddle(key, ju.residualize(key, labels(d))), d) for d in draws]
    assert np.sqrt(np.mean(np.square(errors))) <= 0.44


@pytest.mark.release
@pytest.mark.parametrize(
    "name", ["logistic", "linear", "sparse", "segments", "crossing", "conversion"]
)
def test_default_networks_beat_the_best_constant(key, name):
    draw = SCENARIOS[name].draw(0)
    with warnings.catch_warnings(action="ignore", category=ju.UpliftWarning):
        model = ju.fit_saddle(key, ju.residualize(key, labels(draw)))
    assert rmse(model, draw) < 0.9 * draw.uplift_test.std()
