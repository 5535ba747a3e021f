import numpy as np
import pytest
from scipy import stats

import jaxuplift as ju
from benchmarks.suites.calibration import CASES, one_draw
from jaxuplift.data.estimate import ratio_estimate
from jaxuplift.scenarios import SCENARIOS, normal
from tests.helpers import identical_policies, labels, variant, warns


def covers(estimate, truth):
    return estimate.lower < truth < estimate.upper


def test_groups_get_their_own_average(key, draw, fitted):
    high = draw.outcomes.x[:, 0] > 0
    groups = ju.average_uplift(key, fitted, by=high, level=0.999)
    for label, sign in ((0, -1), (1, 1)):
        assert covers(groups[label], 0.5 + sign * 0.6 * np.sqrt(2 / np.pi))
        assert not covers(groups[label], 0.5)


@pytest.mark.parametrize("treatment_rows", [10_000, 7000])
def test_values_by_row_are_for_the_outcome_rows_alone(key, draw, fitted, model, treatment_rows):
    pair = np.ones(10_000), np.ones(treatment_rows)
    with pytest.raises(ValueError, match=r"by (has 2 rows|must be one array)"):
        ju.average_uplift(key, fitted, by=pair)
    with pytest.raises(ValueError, match=r"score .* must (have one value per row|be one array)"):
        ju.evaluate(key, pair, fitted)
    with pytest.raises(ValueError, match=r"cost must (have one value per row|be one array)"):
        ju.evaluate_policy(key, ju.choose_policy(model, draw.x_test), fitted, cost=pair)


def test_scaling_the_weights_changes_nothing(key, draw):
    weight = np.random.default_rng(0).uniform(0.2, 3, 10_000)
    first, second = (
        ju.average_uplift(key, ju.separate_labels(*((*t, c * weight) for t in draw[:2])))
        for c in (1, 1024)
    )
    np.testing.assert_allclose(first[:4], second[:4], rtol=1e-4)


@pytest.mark.slow
def test_clusters_undo_the_false_precision_of_repeated_rows(key, draw):
    people = np.tile(np.arange(0, 10_000, 4), 4)
    repeated = [[part[people] for part in table] for table in draw[:2]]
    plain = ju.average_uplift(key, ju.separate_labels(*repeated))
    data = ju.separate_labels(*repeated, clusters=(people, people))
    once = ju.separate_labels(*((*table, np.arange(10_000) < 2500) for table in repeated))
    wanted = ju.average_uplift(key, once).std_error
    assert ju.average_uplift(key, data).std_error == pytest.approx(wanted, rel=0.1)
    assert plain.std_error < 0.7 * wanted
    widths = [
        np.mean(np.diff(ju.predict_interval(ju.fit(key, d), draw.x_test), axis=0))
        for d in (data, labels(draw))
    ]
    assert widths[0] > 1.3 * widths[1]


def test_rows_with_no_gap_are_trimmed_and_the_target_says_so(key):
    data = labels(variant("logistic", covariates=normal(5, 3.0)).draw(0))
    with warns(r"barely differ.*'x1'"):
        average, diagnosis = ju.average_uplift(key, data, level=0.999), ju.diagnose(key, data)
    uplift = SCENARIOS["logistic"].uplift(np.asarray(data.outcomes.x))
    assert average.target == "trimmed rows"
    assert covers(average, uplift[diagnosis.identified_rows].mean())
    assert not covers(average, uplift.mean())
    assert "barely differ" in str(diagnosis)


def test_no_gap_gives_an_unbounded_interval(key):
    with pytest.warns(ju.UpliftWarning, match="not identified"):
        average = ju.average_uplift(key, labels(identical_policies().draw(0)))
    assert (average.lower, average.upper, average.target) == (-np.inf, np.inf, "gap-weighted")


def test_fiellers_interval_is_the_set_that_the_test_accepts():
    covariance, theta = np.array([[0.04, 0.01], [0.01, 0.02]]), np.linspace(-20, 20, 400_001)
    variance = 0.04 - 0.02 * theta + 0.02 * theta**2
    accepted = theta[(1 - 0.5 * theta) ** 2 <= stats.chi2.ppf(0.95, 1) * variance]
    found = ratio_estimate(1, 0.5, covariance, "", 0.95, np.inf)
    np.testing.assert_allclose(found[2:4], accepted[[0, -1]], atol=1e-3)


@pytest.mark.release
@pytest.mark.parametrize(
    "case",
    [
        "linear, by file",
        "shifted, by file",
        "few treatment rows, by file",
        "small",
        "shocked",
        "noised counts",
        "almost no gap, in counts",
    ],
)
def test_intervals_cover(case):
    draws = [one_draw(CASES[case], seed)[0] for seed in range(3000, 3030)]
    for name in draws[0]:
        pairs = [draw[name] for draw in draws]
        assert sum(covers(*pair) for pair in pairs) >= stats.binom.ppf(0.002, 30, 0.95)
        if not case.startswith("almost no gap"):
            squares = sum(((e.value - truth) / e.std_error) ** 2 for e, truth in pairs)
            assert stats.chi2.ppf(0.001, 30) < squares < stats.chi2.ppf(0.999, 30)
            assert sum(covers(e, truth + 4 * e.std_error) for e, truth in pairs) < 10
