"""The closed form with its baseline taken out, and its default penalties."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels, relative, rmse, warns

LINE = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
POINTS = np.array([[-1.0, 0.5], [0.0, 0.0], [1.0, -0.5]])


def drawn(count=2, kind="flags", apart=(0.0, 0.0), rows=3000, gap=0.6, seed=0):
    """The uplift is 1 + x0 for each treatment. In each table, x0 rises by `apart` with the rate."""
    rng = np.random.default_rng(seed)
    level = np.linspace(-0.5, 0.5, count)

    def table(apart):
        k = rng.integers(count, size=rows)
        x = rng.normal(size=(rows, 2)) + apart * level[k, None] * [1, 0]
        rate = 0.5 + gap * np.c_[level, np.cos(7 * level) / 2][k, : 1 + (kind == "several")]
        t = rng.poisson(4 * rate) if kind == "doses" else rng.random(rate.shape) < rate
        y = 5 + 3 * x[:, 0] + (1 + x[:, 0]) * t.sum(axis=1) + rng.normal(size=rows)
        return x, y, 1.0 * t.squeeze(), k

    (x, y, _, k), (x_t, _, t, k_t) = map(table, apart)
    return (x, y, k, rng.uniform(0.5, 2, rows)), (x_t, t, k_t)


def as_data(tables, **options):
    return ju.separate_labels(*tables, dose=bool(tables[1][1].max() > 1), **options)


def at_points(data, basis=LINE, *ridges, **options):
    return np.asarray(ju.predict(ju.fit_minimax(data, basis, *ridges, **options), POINTS))


CASES = [(2, "flags"), (2, "doses"), (5, "several"), (20, "flags")]


@pytest.mark.parametrize(("count", "kind"), CASES)
def test_it_matches_the_reference(count, kind):
    tables = drawn(count, kind, apart=(0.5, -0.3))
    centers = tables[0][0][:8]
    plain = reference.gaussian(centers, 1.5)
    wanted = reference.predict(reference.fit_adjusted(*tables, plain), plain, POINTS)
    found = at_points(as_data(tables), ju.GaussianBasis(centers, 1.5), 1e-3, 1e-3)
    assert relative(found, wanted) < 1e-3


def test_a_critic_of_its_own_matches_the_reference():
    tables = drawn(3, "doses", apart=(0.5, -0.3))
    centers = tables[0][0][:8]
    exact = reference.adjusted_moments(*tables, lambda x: x, reference.gaussian(centers, 1.5))
    critic = ju.GaussianBasis(centers, 1.5)
    model = ju.fit_minimax(as_data(tables), ju.LinearBasis(), 1e-3, 1e-3, critic=critic)
    assert relative(model.alpha, reference.solve(exact, 1e-3, 1e-3)[0]) < 1e-3


def test_without_it_the_estimator_is_the_papers():
    data = as_data(drawn(2, "doses"))
    wanted = ju.solve(ju.moments(data, LINE), 1e-3, 1e-3).alpha
    np.testing.assert_array_equal(ju.fit_minimax(data, LINE, adjust=False).alpha, wanted)


@pytest.mark.parametrize("apart", [(0.8, 0.8), (1.5, 0.0)], ids=["populations", "tables"])
def test_samples_that_differ_in_x_leave_no_bias(apart):
    data = as_data(drawn(apart=apart, rows=60_000))
    assert np.abs(at_points(data) - [0, 1, 2]).max() < 0.1
    assert np.abs(at_points(data, adjust=False) - [0, 1, 2]).max() > 1


def test_an_offset_in_y_moves_nothing(key, draw, data):
    basis = ju.gaussian_basis(key, data)
    x, y, k = draw.outcomes
    raised = ju.separate_labels((x, y + 1000, k), draw.treatments)
    before, after = (ju.predict(ju.fit_minimax(one, basis), draw.x_test) for one in (data, raised))
    assert relative(after, before) < 1e-3


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_no_unit_matters_to_the_defaults(unit):
    (x, y, k, w), (x_t, t, k_t) = drawn(3, "doses")
    wanted = at_points(as_data([(x, y, k, w), (x_t, t, k_t)]))
    columns = np.array([unit**0.5, 1])
    data = ju.separate_labels((x * columns, y, k, w), (x_t * columns, t * unit, k_t), dose=True)
    assert relative(unit * ju.predict(ju.fit_minimax(data, LINE), POINTS * columns), wanted) < 1e-3


def test_the_defaults_shrink_no_more_when_the_gap_is_small(key):
    def fitted(gap, **options):
        x, k = (
            np.random.default_rng(0).normal(size=(2000, 2)).repeat(2, axis=0),
            np.arange(4000) % 2,
        )
        rate = 0.5 + gap * (k - 0.5)
        data = ju.separate_labels((x, rate * (1 + x[:, 0]), k), (x, rate, k), dose=True)
        return at_points(data, ju.gaussian_basis(key, data, 20), **options)

    assert relative(fitted(0.01), fitted(0.8)) < 0.01
    with warns("ridge_f shrinks|not identified"):
        assert relative(fitted(0.01, adjust=False), fitted(0.8)) > 0.5


def test_a_constant_is_not_penalised():
    data = as_data(drawn(rows=20_000))
    assert at_points(data, LINE, 1e4) == pytest.approx([1, 1, 1], abs=0.1)


def test_a_penalty_may_be_a_vector_or_a_matrix():
    tables = drawn()
    moments = ju.moments(as_data(tables), LINE)
    A, b, C = reference.moments(*tables, lambda x: np.c_[np.ones(len(x)), x])
    matrix = np.array([[0.2, 0.1, 0], [0.1, 0.3, 0], [0, 0, 0]])
    vector = np.array([0, 0.1, 0.4])
    for of_f, of_g in [(matrix, vector), (vector, matrix)]:
        P, Q = (np.diag(one) if one.ndim == 1 else one for one in (of_f, of_g))
        critic = np.linalg.inv(C + Q)
        saddle = ju.solve(moments, of_f, of_g)
        assert (
            relative(saddle.alpha, 2 * np.linalg.solve(A @ critic @ A.T + P, A @ critic @ b)) < 1e-4
        )
        slopes = jax.grad(ju.objective, allow_int=True)(saddle, moments, of_f, of_g)
        assert np.abs(np.r_[slopes.alpha, slopes.beta]).max() < 1e-4
    with pytest.raises(ValueError, match="positive semi-definite"):
        ju.solve(moments, np.array([[1, 2, 0], [2, 1, 0], [0, 0, 1.0]]), 0.1)


@pytest.mark.parametrize(("count", "kind"), CASES[1:3])
def test_moments_that_were_merged_streamed_or_saved_give_the_same_fit(tmp_path, count, kind):
    tables = drawn(count, kind)
    data = as_data(tables)

    def part(side, is_high):
        """Parts with unlike labels have unlike shifts."""
        label = tables[side][1].reshape(3000, -1)[:, 0]
        rows = tuple(field[(label > label.mean()) == is_high] for field in tables[side])
        return ju.separate_labels(*(None, rows) if side else (rows,), encoding=data.encoding)

    parts = [part(side, is_high) for is_high in (True, False) for side in (0, 1)]
    ju.save(tmp_path / "half.npz", ju.stream_moments(parts[:2], LINE))
    whole = ju.stream_moments(parts[2:], LINE, start=ju.load(tmp_path / "half.npz"))
    assert relative(at_points(whole, None), at_points(data)) < 1e-4
    assert relative(whole.b, ju.moments(data, LINE).b) < 1e-4
    assert relative(at_points(ju.sharded_moments(data, LINE), None), at_points(data)) < 1e-4


def test_the_moments_of_an_older_file_are_adjusted_within_their_own_span():
    data = as_data(drawn(apart=(0.8, 0.8)))
    new = ju.moments(data, LINE).about({})
    sums, errors = (
        {n: s._replace(totals=None) for n, s in part.items()} for part in (new.sums, new.errors)
    )
    old = dataclasses.replace(new, sums=sums, errors=errors)
    for moments in (old, ju.merge(ju.moments(data, LINE), old)):
        assert relative(at_points(moments, None), at_points(data)) < 0.02


def test_linear_saddle_training_reaches_the_same_fit(key):
    data = as_data(drawn(apart=(0.8, 0.8)))
    assert relative(ju.predict(ju.fit_saddle(key, data, LINE), POINTS), at_points(data)) < 1e-3


@pytest.mark.slow
def test_the_sweep_and_the_networks_need_no_residualize(key):
    draw = SCENARIOS["shifted"].draw(0)
    data = labels(draw)
    basis = ju.gaussian_basis(key, data, 40)
    assert rmse(ju.sweep(key, data, basis).model, draw) < 0.4
    assert rmse(ju.fit_saddle(key, data, steps=1500), draw) < 0.7
    assert rmse(ju.fit_saddle(key, data, steps=1500, adjust=False), draw) > 1
    assert rmse(ju.fit_minimax(data, basis, adjust=False), draw) > 1


def test_cross_fitted_data_bring_their_lever(key):
    data = as_data(drawn(3, apart=(0.8, 0.8)))
    wanted = at_points(ju.residualize(key, data), adjust=False)
    assert relative(at_points(ju.cross_fit(key, data), adjust=False), wanted) < 1e-5
    assert relative(at_points(data, adjust=False), wanted) > 0.5


@pytest.mark.parametrize("fitted_by", [ju.residualize, ju.cross_fit])
def test_a_fixed_lever_refuses_new_treatment_weights(key, fitted_by):
    fixed = fitted_by(key, as_data(drawn(3)))

    def model(weight, data=fixed):
        return ju.fit_minimax(
            dataclasses.replace(data, treatments=data.treatments._replace(weight=weight)), LINE
        )

    weights = jnp.asarray(np.random.default_rng(0).poisson(1, (2, 3000)), float)
    for ask in (
        lambda: jax.grad(lambda weight: model(weight).alpha[0])(weights[0]),
        lambda: jax.vmap(model)(weights),
        lambda: model(weights[0]),
    ):
        with pytest.raises(ValueError, match="fixed in the lever"):
            ask()
    statuses = [
        jax.jit(model)(weight, fixed).status for weight in (fixed.treatments.weight, weights[0])
    ]
    assert statuses == [ju.Status.OK, ju.Status.SINGULAR]


def test_a_gradient_through_bounds_is_refused(data):
    with pytest.raises(ValueError, match="no gradient with bounds="):
        jax.grad(lambda ridge: ju.fit_minimax(data, LINE, ridge, bounds=(0, 1)).alpha[0])(0.1)


def test_the_defaults_solve_at_any_bandwidth(key, draw, data):
    basis = ju.gaussian_basis(key, data, 20)

    def fitted(scale):
        return ju.fit_minimax(data, ju.GaussianBasis(basis.centers, scale * basis.bandwidth))

    assert max(rmse(fitted(scale), draw) for scale in (1, 2, 4, 8, 30, 1000)) < 0.8


@pytest.mark.parametrize("offset", [150, 2000, 1e5])
def test_columns_that_float32_cannot_tell_from_a_constant_are_refused(offset):
    (x, *outcomes), (x_t, *treatments) = drawn()
    with pytest.raises(ju.NumericalError, match="centre and scale"):
        ju.fit_minimax(as_data([(x + offset, *outcomes), (x_t + offset, *treatments)]), LINE)
