"""A learner of the user's own, for the outcome's and the treatment's mean."""

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import STUDIES
from tests.helpers import (
    build,
    campaign,
    courts,
    labels,
    shoppers,
    with_exact_rates,
    within_courts,
)

SALES, ADS = (frame.sort_values("k") for frame in campaign(uplift=lambda d: 2))


class Line:
    """Least squares, which records what each copy of it is given."""

    def __init__(self, calls=None):
        self.record = (lambda *call: calls.append(call)) if calls is not None else lambda *_: None

    def fit(self, x, y, sample_weight=None):
        self.record(x, y, sample_weight)
        root = np.ones(len(x)) if sample_weight is None else np.sqrt(sample_weight)
        self.slopes = np.linalg.lstsq(root[:, None] * np.c_[np.ones(len(x)), x], root * y)[0]

    def predict(self, x):
        return self.slopes[0] + x @ self.slopes[1:]


def test_each_row_is_predicted_by_the_copy_that_did_not_see_it(key):
    own = Line(calls := [])
    data = ju.with_nuisances(build(SALES, ADS), outcome_mean=own)
    x, y, k, _ = map(np.asarray, data.outcomes[:4])
    wanted = np.full(len(y), np.nan)
    for seen, *_ in calls:
        held = ~np.isin(x[:, 0], seen[:, 0])
        assert abs(k[held].mean() - k.mean()) < 0.002  # although the rows are sorted
        line = Line()
        line.fit(x[~held], y[~held])
        wanted[held] = line.predict(x[held])
    np.testing.assert_allclose(data.outcomes.mean, wanted, atol=1e-4)
    average = ju.average_uplift(key, data)
    assert average.lower < 2 < average.upper
    assert len(calls) == 4
    assert not hasattr(own, "slopes")


def test_it_gets_the_weights_and_no_column_of_whole_populations():
    sales, ads = campaign(count=6, rates=lambda d: 0.1 + d.k / 7)
    sales, ads = (frame.assign(size=frame.k**2, w=1 + (frame.a > 0)) for frame in (sales, ads))
    data = build(sales, ads, features=["a", "size", "b"], weight="w")
    ju.with_nuisances(data, outcome_mean=Line(calls := []), treatment_mean=Line(calls))
    assert len(calls) == 8
    for x, _, weight in calls:
        assert x.shape[1] == 2
        np.testing.assert_allclose(weight / weight.min(), 1 + (x[:, 0] > 0), rtol=1e-6)


def test_it_is_spared_the_strata_and_a_panels_tested_cells(key):
    sales, rulings = courts()
    data = within_courts(sales.assign(y=sales.y + 100 * sales.court), rulings)
    data = ju.with_nuisances(data, outcome_mean=Line(calls := []))
    assert all(y.std() < 1.6 for _, y, _ in calls)
    average = ju.average_uplift(key, data)
    assert abs(average.value - 1) < 3 * average.std_error < 0.3

    sales, _ = shoppers()
    data = ju.with_nuisances(with_exact_rates(sales), outcome_mean=Line(calls := []))
    assert sum(len(x) for x, *_ in calls) == 3 * (sales.rate == 0).sum()
    average = ju.average_uplift(key, data)
    assert abs(average.value - 1) < 3 * average.std_error < 0.3


def test_a_supplied_mean_is_used_although_our_learner_could_not_have_found_it(key):
    rng = np.random.default_rng(0)

    def table():
        x, k = rng.normal(size=(4000, 2)), rng.integers(2, size=4000)
        wave = 5 * np.sin(200 * x[:, 0])
        dose = wave + k + rng.normal(size=4000) / 2
        return x, 2 * dose + rng.normal(size=4000), dose, k, wave + 0.5

    (x, y, _, k, mean), (x_t, _, t, k_t, mean_t) = table(), table()
    data = ju.separate_labels((x, y, k), (x_t, t, k_t), dose=True)
    one = ju.with_nuisances(data, outcome_mean=2 * mean)
    both = ju.average_uplift(key, ju.with_nuisances(one, treatment_mean=mean_t))
    # The outcome's noise has a variance of 2, and the dose's adds 2² / 4. The lever's is 1/4.
    assert both.std_error == pytest.approx((3 / 4000 * 4) ** 0.5, rel=0.15)
    assert abs(both.value - 2) < 3 * both.std_error
    assert ju.average_uplift(key, one).std_error > 3 * both.std_error


def test_what_cannot_give_a_mean_is_refused():
    class Unweighted(Line):
        def fit(self, x, y):
            super().fit(x, y)

    class Chances(Line):
        predict_proba = Line.predict

    class Classes(Line):
        classes_ = (0, 1)

    data = build(SALES.assign(w=1 + SALES.k), ADS.assign(w=1), weight="w")
    faults = {
        "must be an instance": Line,
        "must take sample_weight": Unweighted(),
        "is a classifier": Chances(),
        "no probabilities": Classes(),
    }
    for message, estimator in faults.items():
        with pytest.raises(ValueError, match=message):
            ju.with_nuisances(data, outcome_mean=estimator)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda data: ju.with_nuisances(data, outcome_mean=Line()))(data)


@pytest.mark.slow
def test_real_estimators_give_chances_for_each_arm_and_repeat_exactly(key):
    trees, lightgbm = pytest.importorskip("sklearn.ensemble"), pytest.importorskip("lightgbm")
    draw = STUDIES["arms"].draw(0)
    learners = {
        "outcome_mean": trees.ExtraTreesRegressor(10, min_samples_leaf=20),
        "treatment_mean": lightgbm.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1),
    }
    first, second = (ju.with_nuisances(labels(draw), **learners) for _ in range(2))
    np.testing.assert_array_equal(first.outcomes.mean, second.outcomes.mean)
    chances, t = map(np.asarray, (first.treatments.mean, first.treatments.label))
    np.testing.assert_allclose(chances.mean(axis=0), t.mean(axis=0), atol=0.01)
    assert len(np.unique(chances)) > 100
    for found, truth in zip(ju.average_uplift(key, first).values(), draw.average, strict=True):
        assert abs(found.value - truth) < 3 * found.std_error


@pytest.mark.slow
def test_a_pipeline_gets_the_weights_and_a_frozen_estimator_is_refused():
    pytest.importorskip("sklearn")
    from sklearn import dummy, frozen, pipeline, preprocessing

    sales, ads = campaign()
    sales["w"] = np.where(sales.y > sales.y.median(), 3, 1)
    data = build(sales, ads, weight="w")
    learner = pipeline.make_pipeline(preprocessing.StandardScaler(), dummy.DummyRegressor())
    found = ju.with_nuisances(data, outcome_mean=learner).outcomes.mean
    assert np.mean(found) == pytest.approx(np.average(sales.y, weights=sales.w), abs=0.01)
    seen = frozen.FrozenEstimator(dummy.DummyRegressor().fit(sales[["a"]], sales.y))
    for learner in (seen, pipeline.make_pipeline(preprocessing.StandardScaler(), seen)):
        with pytest.raises(ValueError, match="outcome_mean is frozen"):
            ju.with_nuisances(data, outcome_mean=learner)


@pytest.mark.slow
def test_a_regressor_for_counts_serves_with_strata(key):
    linear, rng = pytest.importorskip("sklearn.linear_model"), np.random.default_rng(0)
    sales, ads = (table.assign(store=table.index // 2 % 7) for table in campaign())
    sales["y"] = rng.poisson(sales.store + np.exp(sales.a / 2) + 0.6 * (sales.k == 0))
    data = build(sales, ads, strata="store")
    data = ju.with_nuisances(data, outcome_mean=linear.PoissonRegressor(alpha=0))
    assert np.corrcoef(data.outcomes.mean, np.exp(sales.a / 2))[0, 1] > 0.9
    found = ju.average_uplift(key, data)
    assert found.value == pytest.approx(1, abs=3 * found.std_error)
