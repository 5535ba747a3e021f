"""The paper's pieces with many populations and treatments."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.minimax.networks import Network
from tests.helpers import assert_like_the_reference, labels, real_file, relative, rmse, study

LINE = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("channels", 6),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("regions", 20), ("dose", 2)]),
    ],
)
def test_moments_and_solution_match_the_reference(x64, name, count):
    draw = study(name, populations=count, rows=(3000, 3000)).draw(0)
    centers, data = draw.x_test[:8], ju.separate_labels(*draw[:2], dose=name == "dose")
    found = ju.moments(data, ju.GaussianBasis(centers, 4.0))
    wanted = reference.moments(*draw[:2], reference.gaussian(centers, 4.0))
    assert_like_the_reference(found, wanted)


def test_a_constant_basis_is_two_sample_two_stage_least_squares():
    draw = study("channels", uneven=0.7).draw(0)
    (_, y, k), (_, t, k_t) = draw[:2]
    rates = pd.DataFrame(t).groupby(k_t).mean().to_numpy()
    wanted = np.linalg.lstsq(np.c_[rates[k], np.ones(len(k))], y)[0][:3]
    ones = lambda x: np.ones((len(x), 1))  # noqa: E731
    assert relative(reference.fit_minimax(*draw[:2], ones, 0, 0), wanted) < 1e-9
    assert relative(ju.fit_minimax(labels(draw), ju.ConstantBasis(), 0.0, 0.0).alpha, wanted) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "names", "wanted"),
    [
        ("schooling.csv.gz", ("lwage", "education", "qob"), [0.102597]),
        ("canvassing.csv", ("turnout_98", ["visited", "phoned"], "assigned"), [0.129654, -0.18228]),
    ],
)
def test_real_data_give_their_two_stage_least_squares(x64, file, names, wanted):
    rows = pd.read_csv(real_file(file))
    data = ju.from_frames(rows, rows, *names, features=[], dose=len(wanted) == 1)
    found = ju.fit_minimax(data, ju.ConstantBasis(), 0.0, 0.0).alpha
    np.testing.assert_allclose(found, wanted, atol=5e-7)


@pytest.mark.slow
def test_a_stream_of_many_populations_is_the_whole(key):
    data = labels(study("channels", populations=6, rows=(3000, 3000)).draw(0))
    found, wanted = ju.stream_moments(ju.split(key, data), LINE), ju.moments(data, LINE)
    assert max(relative(getattr(found, name), getattr(wanted, name)) for name in "AbC") < 1e-4


@pytest.mark.slow
def test_gradients_match_finite_differences(x64):
    data = labels(study("arms", rows=(2000, 2000)).draw(0))

    def size(bandwidth):
        basis = ju.GaussianBasis(data.outcomes.x[:5], bandwidth)
        return ju.predict(ju.fit_minimax(data, basis), data.outcomes.x).var()

    up, down = jax.jit(jax.vmap(size))(np.array([3 + 1e-6, 3 - 1e-6]))
    assert relative(jax.jit(jax.grad(size))(3.0), (up - down) / 2e-6) < 1e-5


@pytest.mark.slow
def test_residual_labels_need_no_sums_per_population(key, regions, arms):
    for draw, data in (regions, arms):
        found = ju.moments(ju.residualize(key, data), LINE)
        assert found.groups == 1
        assert rmse(ju.fit_minimax(found, ridge_f=1e-4), draw) < 0.6 * draw.uplift_test.std()


@pytest.mark.release
def test_sweeps_and_networks_take_many_populations(key, regions, arms):
    draw, data = regions
    residual = ju.residualize(key, data)
    for model in (
        ju.sweep(key, residual, ju.gaussian_basis(key, data)).model,
        ju.fit_saddle(key, residual, steps=2000),
    ):
        assert rmse(model, draw) < 0.8 * draw.uplift_test.std()
    raw = ju.reweight(key, data)
    swept = ju.sweep(key, raw, LINE)
    # Under jit, since the penalty that suits raw labels is large enough for a warning.
    ridges = swept.ridge_f[swept.best[1]], swept.ridge_g[swept.best[2]]
    refitted = jax.jit(ju.fit_minimax)(raw, LINE, *ridges)
    assert relative(swept.model.alpha, np.asarray(refitted.alpha)) < 1e-3
    with pytest.raises(ValueError, match="needs residualize first"):
        ju.fit_saddle(key, labels(draw), adjust=False)


def test_a_network_predicts_each_of_several_treatments(arms):
    draw, data = arms
    slopes = np.random.default_rng(0).normal(size=(draw.x_test.shape[1], 2))
    network = Network(jax.tree_util.Partial(lambda slopes, x: x @ slopes), slopes)
    model = ju.Model(network, np.array([1.0, 3.0]), 0, data.encoding)
    assert relative(ju.predict(model, draw.x_test), draw.x_test @ slopes * [1, 3]) < 1e-3


@pytest.mark.release
def test_the_sweep_and_saddle_training_take_several_treatments(key, arms):
    draw, data = arms
    residual = ju.residualize(key, data)
    swept = ju.sweep(key, residual, LINE)
    ridges = swept.ridge_f[swept.best[1]], swept.ridge_g[swept.best[2]]
    assert (
        relative(swept.model.alpha, jax.jit(ju.fit_minimax)(residual, LINE, *ridges).alpha) < 1e-3
    )
    # Held out, the loss is a little above that of the refitted model on the same rows.
    assert 1 < swept.loss.min() / ju.held_out_loss(swept.model, data) < 1.01
    for given in (residual, data):
        wanted = ju.fit_minimax(given, LINE, 1e-4, 1e-4).alpha
        found = ju.fit_saddle(key, given, LINE, ridge_f=1e-4, ridge_g=1e-4).alpha
        assert relative(found, wanted) < 1e-3
    errors = np.asarray(ju.predict(ju.fit_saddle(key, residual), draw.x_test)) - draw.uplift_test
    swapped = draw.uplift_test[:, ::-1] - draw.uplift_test
    assert np.all(np.mean(errors**2, axis=0) < 0.4 * np.mean(swapped**2, axis=0))


@pytest.mark.slow
def test_the_objective_of_a_batch_is_that_of_its_moments(key, arms):
    residual, rng = ju.residualize(key, arms[1]), np.random.default_rng(0)
    alpha, beta = rng.normal(size=(2, 2, len(residual.encoding.names) + 1))

    def line(params, x):
        return jnp.matmul(LINE(x), params.T, precision="highest")

    found = ju.batch_objective(line, line, alpha, beta, ju.batch(residual))
    wanted = ju.objective(ju.Saddle(alpha.ravel(), beta), ju.moments(residual, LINE), 0, 0)
    assert found == pytest.approx(float(wanted), rel=1e-4)
