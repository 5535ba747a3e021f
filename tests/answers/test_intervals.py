import dataclasses

import numpy as np
import pytest
from scipy import stats

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS, constant
from tests.helpers import build, campaign, labels, rmse, variant, warns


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


def test_candidates_that_disagree_about_the_shape_widen_the_interval(key, draw, fitted):
    """One candidate's slope in x0 is said to be 1 off, which adds its variance."""
    pilot = fitted.fitted.pilot

    def variance(candidate_deviations):
        regressions = pilot.regressions._replace(
            candidate_deviations=candidate_deviations, stack=np.full((1, 5), 0.2)
        )
        changed = fitted.fitted._replace(pilot=pilot._replace(regressions=regressions))
        model = ju.fit(key, dataclasses.replace(fitted, fitted=changed))
        return (np.ptp(ju.predict_interval(model, draw.x_test, 0.6827), axis=0) / 2) ** 2

    candidate_deviations = np.zeros_like(pilot.regressions.candidate_deviations)
    before = variance(candidate_deviations)
    candidate_deviations[0, 0, 1] = 1 / pilot.regressions.terms.kernel.slopes[0, 0]
    assert np.mean(variance(candidate_deviations) - before) == pytest.approx(0.2, rel=0.1)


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


@pytest.mark.slow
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
