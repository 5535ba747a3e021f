"""Each part of the error on a panel, against what the design implies."""

import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.stages.fit import residualized_outcomes
from tests.helpers import build, geos, panel_of, shoppers, with_exact_rates


def one_region(d):
    return 0.5 * (d.k == 12) * (d.week >= 6)


def test_who_is_treated_among_a_regions_rows_is_noise_in_the_return(key):
    sales, _ = shoppers(rate=one_region, uplift=lambda d: 20)
    found = ju.lift(key, with_exact_rates(sales, extra_features=[]))
    assert found.per_unit.std_error == pytest.approx(20 / 200**0.5, rel=0.1)
    assert found.total.std_error < 0.02 * found.total.value


def test_a_slope_in_one_tested_region_has_the_error_of_its_rows(key):
    sales, _ = shoppers(rate=one_region, uplift=lambda d: 0, shock=0)
    level = sales.groupby("k").y.transform("mean")
    noise = np.random.default_rng(0).normal(size=len(sales)) * np.where(sales.k == 12, 3, 1)
    noise -= sales.assign(noise=noise).groupby(["k", "week"]).noise.transform("mean")
    found = ju.linear_projection(key, with_exact_rates(sales.assign(y=level + noise)))["a"]
    assert found.std_error == pytest.approx(3 * (1 / 200 + 1 / 300) ** 0.5 / 0.5, rel=0.3)


def test_a_baseline_that_is_no_line_leaves_the_noise(key):
    sales, _ = shoppers()
    bent = sales.assign(y=sales.y + 5 * np.cos(2 * sales.a))
    plain, found = (ju.lift(key, with_exact_rates(table)).total for table in (sales, bent))
    assert found.std_error < 1.3 * plain.std_error


def panel_comparison(key, data):
    return residualized_outcomes(key, data).comparison


def test_a_segment_that_is_rare_in_the_tested_regions_gets_its_own_weight(key):
    sales, _ = shoppers()
    sales = sales[(sales.k >= 8) | (sales.a > 0) | (np.arange(len(sales)) % 4 == 0)]
    rows = ju.cross_fit(key, with_exact_rates(sales)).fitted.rows
    response = rows.divided().response()[:, 0, 0]
    assert [response[sales.a < -0.3].mean(), response[sales.a > 0.3].mean()] == pytest.approx(
        [1, 1], abs=0.15
    )


@pytest.mark.slow
def test_the_interval_along_a_column_of_the_regions_counts_their_lasting_shocks(key):
    sales, _ = shoppers(uplift=lambda d: 1, shape=(72, 10))
    after = np.random.default_rng(0).normal(size=72)[sales.k] * (sales.week >= 6)
    sales = sales.assign(y=sales.y + after, urban=sales.k % 2)
    model = ju.fit(key, with_exact_rates(sales, extra_features=["urban"], controls=["a"]))
    change = np.diff(np.asarray(model.basis(model.encoding.features([0, 1]))), axis=0)[0]
    error = (change @ np.asarray(model.covariance) @ change) ** 0.5
    assert error > 0.6 * (2 / 12 + 2 / 24) ** 0.5 / 0.7


def test_groups_of_an_always_on_budget_have_their_own_residuals(key):
    panel = geos(tested=30, launch=0)
    cost = panel.cost * np.random.default_rng(0).lognormal(0, 0.4, len(panel))
    panel = panel.assign(cost=cost, sales=panel.base + cost * np.where(panel.geo < 15, 2, 4))
    groups = ju.average_uplift(key, panel_of(panel), by=panel.geo < 15)
    assert [groups[1].value, groups[0].value] == pytest.approx([2, 4], abs=0.15)
    assert groups[1].std_error < 0.1


@pytest.mark.release
def test_rates_that_differ_by_noise_alone_have_a_strength_of_about_1(key):
    def strength(seed):
        data = build(*shoppers(seed, lambda d: 0.6, rows=2400), period="week", features=[])
        return panel_comparison(key, data).whole.strength[0]

    assert np.mean([strength(seed) ** 2 for seed in range(100)]) == pytest.approx(1, abs=0.42)


@pytest.mark.release
def test_more_tested_regions_than_controls_are_tested_for_one_effect(key):
    def p_value(seed, spread):
        panel = geos(seed, shape=(50, 20), tested=30)
        panel["sales"] += spread * (-1) ** panel.geo * panel.cost
        return ju.average_uplift(key, panel_of(panel), by="geo").p_value

    assert 0.25 < np.mean([p_value(seed, 0) for seed in range(12)]) < 0.75
    assert p_value(0, 0.3) < 0.001


def test_an_always_on_budgets_own_effect_is_no_part_of_the_regions_noise(key):
    panel = geos(tested=30, launch=0)
    cost = panel.cost * np.random.default_rng(0).lognormal(0, 0.4, len(panel))
    without, found = (
        panel_comparison(key, panel_of(panel.assign(cost=cost, sales=panel.base + u * cost)))
        for u in (0, 3)
    )
    ratios = found.kriging.scale / without.kriging.scale
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
