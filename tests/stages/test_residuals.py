import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels, rmse, tables


def test_residuals_leave_only_the_noise(draw, residual):
    scenario, x = SCENARIOS["linear"], draw.outcomes.x
    treated = sum(policy(x) for policy in scenario.policies) / 2
    wanted = scenario.baseline(x) + treated * scenario.uplift(x)
    assert np.std(residual.outcomes.mean - wanted) < 0.1 < 2 < np.std(wanted)


def test_a_rows_own_label_does_not_reach_its_mean(key, draw, residual):
    x, y, k = draw.outcomes
    noise = np.random.default_rng(0).normal(size=len(y))
    found = ju.residualize(key, ju.separate_labels((x, noise, k), draw.treatments)).outcomes.mean
    assert np.corrcoef(found, noise)[0, 1] < 3 / len(y) ** 0.5


def test_the_gap_is_estimated(key, draw, data):
    first, second = (policy(draw.x_test) for policy in SCENARIOS["linear"].policies)
    error = ju.predict(ju.fit_gap(key, data), draw.x_test) - (first - second)
    assert np.sqrt(np.mean(error**2)) < 0.4 * np.std(first - second)


def test_known_nuisances_are_used(key, draw, data):
    policies = dict(enumerate(SCENARIOS["linear"].policies))
    baseline = SCENARIOS["linear"].baseline(draw.outcomes.x)
    known = ju.with_nuisances(data, policies=policies, outcome_mean=baseline)
    np.testing.assert_allclose(ju.residualize(key, known).outcomes.mean, baseline, rtol=1e-6)
    gap = policies[0](draw.outcomes.x) - policies[1](draw.outcomes.x)
    np.testing.assert_allclose(ju.diagnose(key, known).gap, gap, atol=1e-6)
    assert rmse(ju.fit(key, known), draw) < 0.17


def test_the_minimax_step_corrects_a_wrong_gap(key):
    draw = SCENARIOS["constant"].draw(0)
    wrong = ju.with_nuisances(labels(draw), policies={0: 0.9, 1: 0.1})  # the true gap is near 0.5
    assert np.mean(ju.predict(ju.fit(key, wrong), draw.x_test)) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"policies": {"a": 0.5, "b": 0.1}}, r"keys \[0, 1\]"),
        ({"policies": {0: 70, 1: 10}}, r"must be in \[0, 1\]"),
        ({"outcome_mean": np.zeros(3)}, "3 rows"),
    ],
)
def test_bad_nuisances_are_refused(data, known, message):
    with pytest.raises(ValueError, match=message):
        ju.with_nuisances(data, **known)


def test_too_few_rows_are_refused(key):
    with pytest.raises(ValueError, match="too small"):
        ju.fit(key, ju.separate_labels(*tables(rows=(6, 50))))
