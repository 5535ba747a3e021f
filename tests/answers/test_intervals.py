import dataclasses

import numpy as np
import pytest
from scipy import stats

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS, constant
from tests.helpers import build, campaign, labels, relative, rmse, textbook_error, variant, warns


def test_pointwise_intervals_cover_and_grow_with_the_level(draw, data, model):
    lower, upper = ju.predict_interval(model, draw.x_test)
    assert np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.93
    narrow = np.diff(ju.predict_interval(model, draw.x_test, 0.6827), axis=0)[0]
    # They are no wider than they need be: half the narrow one is about the real error.
    assert 0.55 < rmse(model, draw) / np.sqrt(np.mean((narrow / 2) ** 2)) < 1.4
    np.testing.assert_allclose((upper - lower) / narrow, 1.96, rtol=1e-3)
    with pytest.raises(ValueError, match="level"):
        ju.predict_interval(model, draw.x_test, 95)
    with pytest.raises(ValueError, match="Only a model from fit"):
        ju.predict_interval(ju.fit_minimax(data, ju.ConstantBasis()), draw.x_test)


def test_with_nothing_to_vary_the_interval_is_that_of_a_difference_in_means(key):
    rng, k = np.random.default_rng(0), np.arange(4000) % 2
    x, y = np.zeros(4000), 0.2 * k + rng.normal(size=4000)
    lower, upper = ju.predict_interval(ju.fit(key, ju.separate_labels((x, y, k), (x, k, k))), x[:1])
    assert (upper - lower)[0] / 2 == pytest.approx(1.96 * 2 / 4000**0.5, rel=0.1)


def variance_with(key, fitted, x, **changes):
    """The intervals' variance, if the uplift's regression had these parts."""
    uplift = fitted.fitted.uplift
    uplift = uplift._replace(regressions=uplift.regressions._replace(**changes))
    model = ju.fit(key, dataclasses.replace(fitted, fitted=fitted.fitted._replace(uplift=uplift)))
    return (np.ptp(ju.predict_interval(model, x, 0.6827), axis=0) / 2) ** 2


def test_the_distance_to_the_largest_candidate_counts_as_a_bias(key, draw, fitted):
    regression, x = fitted.fitted.uplift.regressions, draw.x_test
    bias = np.zeros_like(regression.bias)
    before = variance_with(key, fitted, x, bias=bias)
    bias[0, 1] = 1 / regression.terms.kernel.slopes[0, 0]  # a slope of 1 in x0
    assert relative(variance_with(key, fitted, x, bias=bias) - before, 2 * x[:, 0] ** 2) < 0.15


def test_folds_that_disagree_add_their_jackknife_variance(key, draw, fitted):
    regression, slopes = fitted.fitted.uplift.regressions, np.array([0.3, -0.3, 0.1, -0.1])
    coefficients = np.repeat(regression.coefficients.mean(axis=1, keepdims=True), 4, axis=1)
    before = variance_with(key, fitted, draw.x_test, coefficients=coefficients)
    coefficients[0, :, 1] += slopes / regression.terms.kernel.slopes[0, 0]
    added = variance_with(key, fitted, draw.x_test, coefficients=coefficients) - before
    np.testing.assert_allclose(added, 3 / 4 * np.sum(slopes**2), rtol=0.1)


def test_the_shape_is_in_doubt_unless_the_stack_has_ruled_out_a_constant(key, draw, fitted):
    constant_only, process, rules = (
        variance_with(key, fitted, draw.x_test, stack=np.eye(5)[[i]]) for i in (0, 2, 3)
    )
    # Five slopes alone have five times the variance of the level.
    assert np.mean(process - rules) > 3 * textbook_error(fitted) ** 2
    assert relative(constant_only - rules, 5 * (process - rules)) < 1e-3


def test_the_first_stages_error_counts_in_proportion_to_the_uplift(key):
    sales, ads = campaign(uplift=lambda d: 4)
    data = build(sales, ads[:400], features=[])
    error = ju.average_uplift(key, data).std_error
    half = np.ptp(ju.predict_interval(ju.fit(key, data), sales[:1], 0.6827)) / 2
    assert half == pytest.approx(error, rel=0.05)


def test_own_effects_widen_the_slope_of_a_column_that_describes_populations(key):
    def width(spread):
        own, size = np.random.default_rng(0).normal(size=(2, 40))
        sales, ads = campaign(
            count=40, rates=lambda d: 0.9 * (d.k % 2), change=lambda d, rng: d.assign(a=size[d.k])
        )
        data = ju.cross_fit(
            key, build(sales.assign(y=sales.y + spread * own[sales.k]), ads, features=["a"])
        )
        middle, end = variance_with(
            key, data, np.array([[size.mean()], [size.max()]]), stack=np.eye(5)[[3]]
        )
        return end - middle

    assert width(0.5) > 5 * width(0.0)


def test_few_clusters_get_students_quantile(key):
    sales, ads = campaign(change=lambda d, rng: d.assign(store=rng.integers(5, size=len(d))))
    model = ju.fit(key, build(sales, ads, cluster="store"))
    wide, narrow = (np.diff(ju.predict_interval(model, sales, q), axis=0) for q in (0.95, 0.5))
    np.testing.assert_allclose(
        wide / narrow, stats.t.ppf(0.975, 4) / stats.t.ppf(0.75, 4), rtol=1e-3
    )


def test_far_outside_the_data_the_interval_is_unbounded(draw, model):
    far = draw.x_test[:3] + np.outer([0, 0, 1], [20, 0, 0, 0, 0])
    with warns("1 row.*far outside.*x0"):
        assert np.isinf(ju.predict_interval(model, far)[1]).tolist() == [False, False, True]


@pytest.mark.release
@pytest.mark.parametrize(("name", "draws"), [("linear", 8), ("small", 40), ("segments", 8)])
def test_pointwise_errors_are_neither_too_large_nor_too_small(key, name, draws):
    scores = []
    for seed in range(2000, 2000 + draws):
        draw = SCENARIOS[name].draw(seed)
        lower, upper = ju.predict_interval(ju.fit(key, labels(draw)), draw.x_test, 0.6827)
        scores.append((lower + upper - 2 * draw.uplift_test) / (upper - lower))
    assert 0.55 < np.sqrt(np.mean(np.square(scores))) < 1.4


@pytest.mark.slow
def test_a_wholly_treated_population_gives_finite_intervals(key, model):
    draw = variant("linear", policies=(constant(1.0), constant(0.0))).draw(0)
    lower, upper = ju.predict_interval(ju.fit(key, labels(draw)), draw.x_test)
    assert np.isfinite(upper - lower).all()
    assert np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.9
    # The gap is about twice that of `model`, on the same uplift.
    usual = np.ptp(np.array(ju.predict_interval(model, draw.x_test)), axis=0)
    assert np.median(upper - lower) < 0.75 * np.median(usual)
