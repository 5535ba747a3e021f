import numpy as np
import pytest

import jaxuplift as ju
from benchmarks import trials
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import identical_policies, labels, real_file

UPLIFT = SCENARIOS["linear"].uplift
SPREAD = np.hypot(0.6, 0.4)


@pytest.fixture(scope="module")
def holdout():
    return labels(SCENARIOS["linear"].draw(1))


def within(estimate, truth):
    return abs(estimate.value - truth) < 3.5 * estimate.std_error


def test_evaluation_finds_the_known_curve(key, holdout):
    gain, curve, calibration = ju.evaluate(key, UPLIFT, holdout, level=0.9995)
    assert within(gain, SPREAD / (2 * np.pi**0.5))
    assert not within(gain, 0)
    ranked = np.sort(UPLIFT(np.asarray(holdout.outcomes.x)))[::-1]
    truth = np.r_[0, np.cumsum(ranked)][::500] / 10_000
    assert np.all((curve.lower <= truth) & (truth <= curve.upper))
    assert np.all(
        (calibration.lower < calibration.predicted) & (calibration.predicted < calibration.upper)
    )
    assert np.all(np.diff(calibration.predicted) > 0)


def test_a_constant_score_gains_exactly_nothing(key, holdout):
    gain, curve, _ = ju.evaluate(key, lambda x: np.ones(len(x)), holdout)
    assert gain.lower == gain.value == gain.upper == 0
    np.testing.assert_allclose(curve.value, curve.share * curve.value[-1], atol=1e-9)


@pytest.mark.slow
def test_a_paired_comparison_is_tighter_than_two_evaluations(key, model, holdout):
    ours, best = (ju.evaluate(key, score, holdout).auuc_gain for score in (model, UPLIFT))
    difference = ju.compare(key, model, UPLIFT, holdout)
    assert difference.value == pytest.approx(ours.value - best.value, abs=1e-9)
    assert difference.std_error < ours.std_error / 3


def test_a_policys_value_is_its_true_net_gain(key, draw, model, holdout):
    policy = ju.choose_policy(model, draw.x_test, cost=0.5)
    np.testing.assert_array_equal(policy.treat, ju.predict(model, draw.x_test) > 0.5)
    value = ju.evaluate_policy(key, policy, holdout)
    assert within(value, np.mean(policy.treat * (draw.uplift_test - 0.5)))
    assert not within(value, np.mean(policy.treat * draw.uplift_test))


def test_a_budget_goes_to_the_best_returns(key, draw, model, holdout):
    cost = np.exp(draw.x_test[:, 1]) / 4
    policy, uplift = ju.choose_policy(model, draw.x_test, cost, 200), ju.predict(model, draw.x_test)
    order = np.argsort(-np.asarray(uplift) / cost)
    np.testing.assert_array_equal(policy.treat[order], np.cumsum(cost[order]) <= 200)
    value = ju.evaluate_policy(key, policy, holdout, cost=lambda x: np.exp(x[:, 1]) / 4)
    assert within(value, np.mean(policy.treat * (draw.uplift_test - cost)))
    with pytest.raises(ValueError, match="varies by row"):
        ju.evaluate_policy(key, policy, holdout)


def test_tied_rows_share_the_budget(draw, data):
    flat = ju.fit_minimax(data, ju.ConstantBasis())
    np.testing.assert_allclose(ju.choose_policy(flat, draw.x_test, 0.1, budget=100).treat, 0.25)


def test_pointwise_intervals_cover_and_grow_with_the_level(draw, data, model):
    lower, upper = ju.predict_interval(model, draw.x_test)
    assert np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.85
    narrow = np.diff(ju.predict_interval(model, draw.x_test, 0.6827), axis=0)[0]
    np.testing.assert_allclose((upper - lower) / narrow, 1.96, rtol=1e-3)
    assert np.mean(narrow) / 2 < 0.25
    with pytest.raises(ValueError, match="level"):
        ju.predict_interval(model, draw.x_test, 95)
    with pytest.raises(ValueError, match="Only a model from fit"):
        ju.predict_interval(ju.fit_minimax(data, ju.ConstantBasis()), draw.x_test)


@pytest.mark.parametrize("name", ["linear", "crossing", "weak"])
def test_diagnose_accepts_identified_designs(key, name):
    diagnosis = ju.diagnose(key, labels(SCENARIOS[name].draw(0)))
    assert diagnosis.identified
    assert "not identified" not in str(diagnosis)
    assert "No data can check" in str(diagnosis)
    assert bool(diagnosis.warnings) == (name == "crossing")


@pytest.mark.slow
def test_diagnose_names_each_fault(key):
    diagnosis = ju.diagnose(key, labels(identical_policies("shifted").draw(0)))
    assert not diagnosis.identified
    assert "not identified" in str(diagnosis)
    assert "differ in x0, x2." in diagnosis.warnings[1]
    assert diagnosis.imbalance["x0"] == pytest.approx(0.8, abs=0.1)
    assert diagnosis.effective_sizes["treatments", 0] == pytest.approx(2000, rel=1e-3)


@pytest.mark.slow
def test_the_hillstrom_curve_agrees_with_the_joint_one(key):
    trial = trials.hillstrom(real_file("hillstrom.csv.gz").parent)
    outcomes, treatments, _ = trials.split(trial, 0)

    def score(x):
        return x[:, 3] - x[:, 2] + 0.01 * x[:, 0]

    curve = ju.evaluate(key, score, ju.separate_labels(outcomes, treatments), level=0.995).curve
    joint = np.interp(curve.share, *ju.uplift_curve(score(trial.x), trial.y, trial.t)[:2])
    assert np.all((curve.lower <= joint) & (joint <= curve.upper))
    assert curve.lower[-1] > 0
