import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.problems import trials
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import identical_policies, labels, real_file, textbook_error, within

UPLIFT = SCENARIOS["linear"].uplift
SPREAD = np.hypot(0.6, 0.4)


def test_evaluation_finds_the_known_curve(key, holdout):
    gain, curve, calibration = ju.evaluate(key, UPLIFT, holdout, level=0.9995)
    error = textbook_error(holdout) / 12**0.5  # the rows are weighted by their uniform ranks
    assert within(gain, SPREAD / (2 * np.pi**0.5), error)
    assert not within(gain, 0, error)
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


@pytest.mark.slow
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
