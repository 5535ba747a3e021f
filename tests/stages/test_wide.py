"""Tables of more columns than the learner searches."""

import jax
import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.problems.tables import sparse_among
from benchmarks.suites.wide import with_stores
from jaxuplift.data.tables import Table
from jaxuplift.stages.rates.curves import columns_by_slope
from jaxuplift.stages.rates.support import find_holes, fit_support
from tests.helpers import jit_once, labels, rmse, textbook_error, within

WIDTH = 160


@pytest.fixture(scope="module")
def wide(key):
    draw = sparse_among(WIDTH).draw(7)
    return draw, ju.fit(key, labels(draw))


@pytest.mark.slow
def test_the_few_columns_that_matter_are_found_and_reported(wide):
    draw, model = wide
    assert rmse(model, draw) < 0.4 * draw.uplift_test.std()
    assert set(np.argsort(-np.asarray(model.report.importance))[:3]) == {3, 11, WIDTH - 2}


@pytest.mark.slow
def test_a_wide_model_covers_the_truth_and_is_saved_whole(wide, tmp_path):
    draw, model = wide
    ju.save(tmp_path / "wide.npz", model)
    lower, upper = ju.predict_interval(ju.load(tmp_path / "wide.npz"), draw.x_test)
    np.testing.assert_array_equal(lower, ju.predict_interval(model, draw.x_test)[0])
    assert np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.9
    # A band about a constant would cover too, but only at the uplift's own spread.
    assert np.mean(upper - lower) < 0.7 * np.ptp(np.quantile(draw.uplift_test, [0.025, 0.975]))


@pytest.mark.slow
def test_a_column_of_many_levels_leaves_the_noise(key):
    data = with_stores(WIDTH - 2)
    assert within(ju.average_uplift(key, data), 1.0, textbook_error(data))


@pytest.mark.parametrize("populations", [2, 40])
def test_only_columns_that_beat_chance_go_first_in_the_rates(populations):
    rng = np.random.default_rng(0)
    z, k = rng.normal(size=(4000, 500)), np.arange(4000) % populations
    residual = 7 * (rng.normal(size=4000) + (-1) ** k * (0.3 * z[:, 400] + 0.2 * z[:, 300]))
    order = columns_by_slope(residual[:, None], z, Table(z, k, k, np.ones(4000), None), populations)
    assert order[:2].tolist() == [400, 300]
    # One idle column is expected to pass, and over five would pass in one draw of 1,700.
    assert np.all(np.diff(order[7:]) > 0)


@pytest.mark.release
def test_idle_columns_do_not_weaken_the_first_stage(key):
    """The outcome is the rate itself, so all of the error is the treatment side's."""
    problem = sparse_among(1500)
    (x, _, k), treatments = problem.draw(3)[:2]
    rates = np.stack([policy(x) for policy in problem.policies])
    data = ju.separate_labels((x, rates[k, np.arange(len(k))], k), treatments)
    gap = rates[0] - rates[1]
    gap = np.maximum(gap, gap.mean() / 6)  # rows with less are not identified
    error = np.sqrt(np.mean(2 * np.sum(rates * (1 - rates), axis=0) / gap**2) / len(treatments.x))
    assert within(ju.average_uplift(key, data), 1.0, error)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width"), [((5000, 5000), 2000), ((10_000, 1000), 200)])
def test_many_columns_give_no_holes_by_chance_and_hide_no_real_one(rows, width):
    rng = np.random.default_rng(0)
    treated, other = ((rng.normal(size=(n, width)), np.arange(n) % 2, np.ones(n)) for n in rows)
    x, population, weight = treated
    x[:, 150] = np.minimum(x[:, 150], 1.5)
    holes = find_holes(fit_support(Table(x, weight, population, weight, None), 2), *other)
    assert np.flatnonzero(holes.any(axis=(1, 2))).tolist() == [150]


@pytest.mark.release
def test_a_wide_table_is_fitted_under_jit(key, wide):
    draw, model = wide
    traced = jax.device_get(jit_once(ju.fit)(key, labels(draw)))
    assert rmse(traced, draw) == pytest.approx(rmse(model, draw), rel=0.1)
