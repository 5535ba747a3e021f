"""The populations' own effects, against the formulas of meta-regression."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from jaxuplift.stages.own_effects import PopulationMeans, Residuals, fit_own_effects, satterthwaite

SIZES = np.array([30, 200, 80, 500, 40, 120, 60])
RATES = np.linspace(0.1, 0.8, 7)
RATE_VARIANCE = np.array([0.02, 0, 0.01, 0.001, 0.03, 0, 0.005])


def effects_of(seed, spread, sizes=SIZES, rate_variance=RATE_VARIANCE):
    rng, k = np.random.default_rng(seed), np.repeat(np.arange(7), sizes)
    y = spread * rng.normal(size=7)[k] + rng.normal(size=len(k))
    means = PopulationMeans(RATES[:, None], np.zeros((7, 0)), rate_variance, np.zeros((7, 1)))
    return y, k, fit_own_effects(Residuals(y, 1 + 0 * y, 1 + 0 * y, k), means)


def test_the_spread_is_dersimonian_and_lairds():
    y, k, found = effects_of(0, 0.4)
    means = np.bincount(k, y) / SIZES
    within = np.sum((y - means[k]) ** 2) / (len(y) - 7)
    W, X = np.diag(1 / (within / SIZES + RATE_VARIANCE)), np.column_stack([np.ones(7), RATES])
    P = W - W @ X @ np.linalg.solve(X.T @ W @ X, X.T @ W)
    assert found.freedom == 5
    assert found.statistic == pytest.approx(means @ P @ means)
    assert found.spread == pytest.approx((means @ P @ means - 5) / np.trace(P))
    product = P @ (np.linalg.inv(W) + found.spread * np.eye(7))
    assert found.spread_error == pytest.approx(
        (2 * np.trace(product @ product)) ** 0.5 / np.trace(P)
    )


def test_equal_populations_leave_their_number_less_the_lines():
    found = effects_of(0, 0.2, np.full(7, 100), np.zeros(7))[2]
    assert 0 < found.spread < 5 * found.variance[0]
    assert satterthwaite(found, 3.0, 3 * (found.spread + found.variance[0])) == pytest.approx(5)
    assert satterthwaite(found._replace(spread_error=0.0), 3.0, 1.0) == np.inf


def regions(seed, count, effects):
    rng, k = np.random.default_rng(seed), np.repeat(np.arange(count), 200)
    share = np.linspace(0.1, 0.9, count)
    y = effects(rng)[k] + rng.binomial(1, share[k]) + rng.normal(size=len(k))
    report = ju.cells(pd.DataFrame({"k": range(count), "rate": share}), rate="rate")
    return ju.from_frames(pd.DataFrame({"k": k, "y": y}), report, "y", population="k")


def test_the_noise_of_counted_rates_is_no_effect_of_the_populations_own(key):
    rng, k = np.random.default_rng(0), np.repeat(np.arange(12), 1000)
    share = np.linspace(0.1, 0.9, 12)
    sales = pd.DataFrame({"k": k, "y": 5 * rng.binomial(1, share[k]) + rng.normal(size=len(k))})
    report = pd.DataFrame({"k": range(12), "people": 100, "reached": rng.binomial(100, share)})

    def agreement(side):
        return ju.diagnose(key, ju.from_frames(sales, side, "y", population="k")).agreement

    assert agreement(ju.cells(report, "reached", "people")) > 0.01
    exact = report[["k"]].assign(rate=report.reached / 100)
    assert agreement(ju.cells(exact, rate="rate")) < 1e-4


def test_four_regions_with_effects_of_their_own_have_two_degrees_of_freedom(key):
    data = ju.cross_fit(key, regions(0, 4, lambda _: 0.15 * np.array([1, -1, -1, 1])))
    found = ju.average_uplift(key, data)
    critical = (found.upper - found.value) / found.std_error
    assert critical == pytest.approx(stats.t.ppf(0.975, 2), rel=0.1)
    assert ju.fit(key, data).scope.freedom[0] == pytest.approx(2, rel=0.15)


@pytest.mark.release
def test_intervals_from_five_regions_cover_where_normal_ones_do_not(key):
    draws = 600
    found = [
        ju.average_uplift(key, regions(seed, 5, lambda rng: rng.normal(0, 0.3, 5)))
        for seed in range(draws)
    ]
    chance = 3 * (0.95 * 0.05 / draws) ** 0.5
    assert np.mean([e.lower < 1 < e.upper for e in found]) == pytest.approx(0.95, abs=chance)
    assert np.mean([abs(e.value - 1) < 1.96 * e.std_error for e in found]) < 0.95 - chance
