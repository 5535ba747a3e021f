"""Noisy rates: the own-observation bias, against formulas and a known truth of 1."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.reference import two_stage
from tests.helpers import reference_table, variant


def small_populations(people, spread=0.0, seed=0, rows=20):
    """So many treatment rows in each population, and `rows` outcomes."""
    rng, count = np.random.default_rng(seed), len(people)
    rate = rng.uniform(0.3, 0.7, count)
    k, treated = np.repeat(range(count), rows), np.repeat(range(count), people)
    y = rate[k] + spread * rng.normal(size=count)[k] + 0.1 * rng.normal(size=len(k))
    ads = pd.DataFrame({"k": treated, "t": rng.binomial(1, rate[treated])})
    return pd.DataFrame({"k": k, "y": y}), ads


def data_of(sales, ads, route):
    if route == "rows":
        return ju.from_frames(sales, ads, "y", "t", "k", [])
    report = ads.groupby("k", as_index=False).t.agg(["sum", "size"])
    return ju.from_frames(sales, ju.cells(report, "sum", "size"), "y", population="k")


@pytest.mark.parametrize("route", ["rows", "counts"])
def test_equal_populations_give_the_jackknife_estimate_and_bekkers_error(key, route):
    count, people = 600, 12
    sales, ads = small_populations(np.full(count, people))
    outcome, rate = sales.groupby("k").y.mean(), ads.groupby("k").t.mean()
    noise = np.mean(rate * (1 - rate)) / (people - 1)
    signal = rate.var() - noise  # which is the covariance of t with the other rows' mean
    value = np.cov(outcome, rate)[0, 1] / signal
    linear = rate.var() * (noise * value**2 + 0.1**2 / 20)
    error = np.sqrt((linear + (noise * value) ** 2) / count) / signal
    assert error > 1.2 * np.sqrt(linear / count) / signal

    data = ju.cross_fit(key, data_of(sales, ads, route))
    for target in ("all rows", "gap-weighted", "squared-gap-weighted"):
        found = ju.average_uplift(key, data, target=target)
        assert found.value == pytest.approx(value, abs=0.15 * error), target
        assert found.std_error == pytest.approx(error, rel=0.1), target
    assert ju.fit(key, data).report.average == pytest.approx(value, abs=0.15 * error)
    assert ju.diagnose(key, data).gap_z == pytest.approx(value / error, rel=0.1)
    basis = ju.ConstantBasis()
    closed = ju.fit_minimax(ju.residualize(key, data), basis, 0, 0)
    assert closed.alpha[0] == pytest.approx(value, abs=0.15 * error)


def test_two_treatments_with_noisy_rates_do_not_take_up_each_others_effect(key):
    """Each treatment's rates are shrunk alone, so the levers are less correlated than the rates."""
    rng, count = np.random.default_rng(0), 3000
    rates = rng.uniform(0, 0.5, (count, 1)) + rng.uniform(0, 0.5, (count, 2))
    k = np.repeat(range(count), 8)
    y, t = rates[k] @ [1.0, 0] + 0.1 * rng.normal(size=len(k)), rng.binomial(1, rates[k])
    data = ju.cross_fit(key, ju.separate_labels((0 * k, y, k), (0 * k, t, k)))
    found = ju.average_uplift(key, data).values()
    for estimate, fitted, truth in zip(
        found, ju.fit(key, data).report.average, (1, 0), strict=True
    ):
        assert max(abs(estimate.value - truth), abs(fitted - truth)) < 3 * estimate.std_error < 0.15


def test_groups_of_small_and_of_large_populations_each_get_their_own_correction(key):
    sales, ads = small_populations(np.repeat([15, 300], [1500, 100]))
    groups = ju.average_uplift(key, data_of(sales, ads, "counts"), by=sales.k < 1500)
    for group in groups.values():
        assert abs(group.value - 1) < 3 * group.std_error < 0.25


def test_counts_are_not_shrunk_by_their_own_estimated_variance(key):
    found = ju.average_uplift(key, data_of(*small_populations(np.full(9000, 6), rows=2), "counts"))
    assert abs(found.value - 1) < 3 * found.std_error < 0.2


def test_the_rates_noise_hides_no_effects_of_the_populations_own(key):
    sales, ads = small_populations(np.full(2000, 10), spread=0.15, rows=5)
    found = ju.diagnose(key, data_of(sales, ads, "counts")).population_spread
    assert found == pytest.approx(0.15, rel=0.15)


def test_two_populations_get_no_correction_and_give_the_wald_ratio(key):
    sales, ads = small_populations([300, 500], rows=200)
    wald = np.diff(sales.groupby("k").y.mean())[0] / np.diff(ads.groupby("k").t.mean())[0]
    data = ju.cross_fit(key, data_of(sales, ads, "rows"))
    assert ju.diagnose(key, data).gap_z < 7  # so the whole of B would add 2%
    for target in ("all rows", "gap-weighted", "squared-gap-weighted"):
        assert ju.average_uplift(key, data, target=target).value == pytest.approx(wald, rel=0.002)


def test_the_strength_of_two_populations_is_their_squared_gap_less_its_noise(key):
    sales, ads = small_populations([300, 500], rows=200)
    means = ads.groupby("k").t.agg(["mean", "sem"])
    square, noise = np.diff(means["mean"])[0] ** 2, means["sem"] ** 2
    wanted = (square - noise.sum()) / np.sqrt(square * noise.sum() + np.sum(noise**2))
    assert 3 < wanted < 0.98 * np.sqrt(square / noise.sum())
    data = data_of(sales, ads, "rows")
    assert ju.diagnose(key, data).gap_z == pytest.approx(wanted, rel=0.005)
    assert ju.fit_rates(key, data).first_stage.strength[0] == pytest.approx(wanted, rel=0.005)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:.*not identified")
def test_a_rule_that_both_populations_follow_is_no_lever(key):
    """One population's own fit may learn it better than the common curve does."""

    def rule(x):
        return 0.5 + 0.4 * np.sin(2 * x[:, 0]) * np.tanh(x[:, 1] + x[:, 2])

    problem = variant("weak", policies=(rule, rule), sizes=(1000,) * 4)
    tables = [ju.separate_labels(treatments=problem.draw(seed).treatments) for seed in range(80)]
    found = [ju.fit_rates(key, table) for table in tables]
    assert np.mean([rates.model.own is not None for rates in found]) > 0.3
    assert sum(rates.first_stage.strength[0] >= 3 for rates in found) <= 3


def test_the_gap_weighted_target_is_the_wald_ratio_where_the_policies_cross(key):
    rng = np.random.default_rng(0)

    def table():
        x, k = rng.normal(size=8000), rng.integers(2, size=8000)
        t = rng.binomial(1, np.where(k == 1, 0.4, np.where(x > -0.7, 0.9, 0.05)))
        return pd.DataFrame(
            {"x": x, "k": k, "t": t, "y": t * (2 + x) + 0.1 * rng.normal(size=8000)}
        )

    sales, ads = table().drop(columns="t"), table().drop(columns="y")
    data = ju.cross_fit(key, ju.from_frames(sales, ads, "y", "t", "k"))
    value, error = two_stage(reference_table(sales, "y", ["x"]), reference_table(ads, "t", ["x"]))
    assert ju.average_uplift(key, data, target="gap-weighted").value == pytest.approx(
        value, abs=error
    )
    assert ju.average_uplift(key, data, target="squared-gap-weighted").value < value - 5 * error
