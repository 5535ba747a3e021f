"""The comparison of tested regions with controls, where the two are not alike."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from benchmarks.suites import one_city
from tests.helpers import covers, geos, panel_of, unloaded, warns

pytestmark = pytest.mark.filterwarnings("ignore:The placebo test fails")


def frame_of(sales, cost):
    geo, week = np.indices(sales.shape).reshape(2, -1)
    return pd.DataFrame({"geo": geo, "week": week, "sales": sales.ravel(), "cost": cost.ravel()})


def growing(seed, budget):
    """The market doubles, and a unit of cost returns 2."""
    rng, week = np.random.default_rng(seed), np.arange(24)
    size = rng.lognormal(5, 1, (30, 1))
    cost = 0.05 * size * budget(np.arange(30)[:, None], week, rng)
    return frame_of(size * np.exp(0.03 * week + rng.normal(0, 0.005, (30, 24))) + 2 * cost, cost)


def test_tested_regions_may_have_a_shorter_past_in_a_growing_market(key):
    panel = growing(0, lambda geo, week, _: (geo < 8) & (week >= 16))
    found = ju.lift(key, panel_of(panel.query("geo >= 8 or week >= 10"))).per_unit
    assert covers(found, 2)
    assert found.std_error < 0.1


def test_a_crossover_in_a_growing_market(key):
    panel = growing(0, lambda geo, week, _: geo // 10 == week // 12).eval("test = cost > 0")
    found = ju.lift(key, panel_of(panel, tested="test")).per_unit
    assert covers(found, 2)
    assert found.std_error < 0.1


def test_budgets_with_trends_of_their_own_in_a_growing_market(key):
    def budget(geo, week, rng):
        return np.exp(rng.normal(0, 0.3, (30, 24)) + rng.normal(0, 0.03, (30, 1)) * week)

    found = ju.lift(key, panel_of(growing(0, budget)))
    assert found.per_unit.value == pytest.approx(2, abs=0.05)
    assert "always on" in repr(found)


def test_a_running_budgets_effect_does_not_grow_with_the_market(key):
    """With that effect left in the level, these are 1.7 and 2.6."""
    ramp = growing(0, lambda geo, week, _: 1 + (geo < 10) * week / 12)
    assert ju.lift(key, panel_of(ramp)).per_unit.value == pytest.approx(2, abs=0.08)
    dark = growing(0, lambda geo, week, _: (geo < 10) & (week < 16))
    found = ju.lift(key, panel_of(dark.eval("test = geo < 10 and week >= 16"), tested="test"))
    assert found.per_unit.value == pytest.approx(2, abs=0.15)
    assert found.total.value == pytest.approx(-dark.cost.sum(), rel=0.075)


@pytest.mark.slow
def test_the_error_of_a_budget_that_ramps_up_counts_its_part_in_the_level(key):
    ramps = (growing(seed, lambda geo, week, _: 1 + (geo < 10) * week / 8) for seed in range(60))
    values, errors = np.array([ju.lift(key, panel_of(ramp)).per_unit[:2] for ramp in ramps]).T
    assert np.std((values - 2) / errors) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("rows", [1, pytest.param(400, marks=pytest.mark.slow)])
def test_going_dark_where_the_budget_was_all_that_set_regions_apart(key, rows):
    """The plain slope on the level would put all of the fall down to regression to the mean."""
    rng, cost = np.random.default_rng(0), np.outer(np.arange(30) < 10, np.arange(24) < 16)
    sales = rng.normal(10, 0.1, (30, 1)) + rng.normal(0, 0.3, cost.shape) + 2 * cost
    panel = frame_of(sales, 1.0 * cost).eval("test = geo < 10 and week >= 16")
    spend = ju.cells(panel.drop(columns="sales"), rate="cost")
    sales = panel.loc[panel.index.repeat(rows), ["geo", "week", "sales"]]
    sales["sales"] += rng.normal(0, 0.01, len(sales))
    data = ju.from_frames(
        unloaded(sales), spend, "sales", population="geo", period="week", tested="test"
    )
    per_unit, std_error, *_ = ju.lift(key, data).per_unit
    assert std_error < 2
    assert per_unit == pytest.approx(2, abs=0.4)
    assert ju.average_uplift(key, data).value == pytest.approx(per_unit, abs=0.02)


def test_controls_that_begin_with_the_test_link_it_to_nothing():
    with pytest.raises(ValueError, match="No control regions link"):
        panel_of(geos().query("geo < 8 or week >= 14"))


def chosen_by(rule, seed):
    """Ten of 40 regions, whose noise is as large as their differences. The cost returns 0."""
    rng = np.random.default_rng(seed)
    size = rng.normal(10, 1, (40, 1))
    sales = size + rng.normal(size=(40, 12))
    ranking = size[:, 0] if rule == "size" else sales[:, 5:8].mean(axis=1)
    return frame_of(sales, 1.0 * np.outer(ranking > np.sort(ranking)[-11], np.arange(12) >= 8))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["size", "recent sales"])
def test_the_largest_regions_may_be_chosen_by_size_or_by_recent_sales(key, rule):
    """The plain slope is 0.4 too high for one, and the corrected one too low for the other."""
    found = [ju.lift(key, panel_of(chosen_by(rule, seed))) for seed in range(60)]
    assert np.mean([one.per_unit.value for one in found]) == pytest.approx(0, abs=0.15)
    assert np.mean([covers(one.per_unit, 0) for one in found]) > 0.9
    assert "chosen by size" in repr(found[0])


def test_the_interval_spans_a_drift_that_the_placebo_saw(key):
    rng, week, is_tested = np.random.default_rng(0), np.arange(24), np.arange(200)[:, None] < 50
    sales = rng.normal(10, 1, (200, 1)) + rng.normal(0, 0.2, (200, 24)) + 0.01 * week * is_tested
    data = panel_of(frame_of(sales, 1.0 * is_tested * (week >= 18)))
    with warns("wider by that drift"):
        found = ju.lift(key, data)
    assert covers(found.total, 0)
    assert found.total.value > 2 * (found.total.upper - found.total.value)  # which alone would fail
    assert "wider by the drift" in repr(found)
    assert covers(ju.average_uplift(key, data), 0)


@pytest.mark.parametrize("copies", [1, 2], ids=["totals", "customers"])
def test_a_control_that_varies_only_in_the_test_is_refused(key, copies):
    panel = geos().eval("promotion = geo < 8 and week >= 17")
    sales = pd.concat([panel, panel[::3].assign(sales=1.0)][:copies])
    data = panel_of(sales, panel[["geo", "week", "cost"]], controls=["promotion"])
    with pytest.raises(ValueError, match=r"\['promotion'\] vary only in the tested cells"):
        ju.lift(key, data)


@pytest.mark.parametrize("rows", [1, 2], ids=["totals", "customers"])
def test_the_slope_of_a_control_that_moves_with_the_test_has_an_error(key, rows):
    rng, cost = np.random.default_rng(0), np.outer(np.arange(200) < 50, np.arange(12) >= 8)
    panel = frame_of(rng.normal(size=cost.shape), 1.0 * cost)
    panel = panel.assign(price=rng.normal(size=len(panel)) - 30 * panel.cost)
    sales = pd.concat([panel, panel[::5].assign(sales=0.0)][:rows])
    data = panel_of(sales, panel[["geo", "week", "cost"]], controls=["price"])
    error = 30 / (200 * 11 - 50 * 4) ** 0.5 * cost.sum()
    assert ju.lift(key, data).total.std_error == pytest.approx(error, rel=0.2)


def test_a_control_is_adjusted_for_far_beyond_its_usual_range(key):
    panel = geos()
    price = np.random.default_rng(0).normal(size=len(panel)) - 15 * (panel.cost > 0)
    panel = panel.assign(price=price, sales=panel.sales - 20 * price)
    assert ju.lift(key, panel_of(panel, controls=["price"])).per_unit.value == pytest.approx(
        3, abs=0.4
    )


def test_an_average_without_some_periods_says_so(key):
    with warns("fewer than 3 control regions"):
        found = ju.average_uplift(key, panel_of(geos(tested=30, launch=[8, 12, 16] * 10)))
    assert found.target == "trimmed rows"


@pytest.mark.release
def test_a_long_past_with_few_controls_gives_no_false_lift():
    case = one_city.CASES["9 controls"]
    assert np.mean([one_city.excludes_zero(case, seed, 0) for seed in range(400)]) < 0.08
    assert np.mean([one_city.excludes_zero(case, seed, 0.4) for seed in range(40)]) > 0.8


@pytest.mark.release
def test_regions_of_unequal_noise_that_respond_alike_are_seldom_said_to_differ(key):
    def rejects(seed, spread):
        rng, cost = np.random.default_rng(seed), np.outer(np.arange(50) < 30, np.arange(9) >= 5)
        noise = rng.lognormal(0, 0.7, (50, 1)) * rng.normal(0, 0.2, cost.shape)
        sales = rng.normal(10, 1, (50, 1)) + noise + cost * rng.normal(1, spread, (50, 1))
        return (
            ju.average_uplift(key, panel_of(frame_of(sales, 1.0 * cost)), by="geo").p_value < 0.05
        )

    assert np.mean([rejects(seed, 0) for seed in range(300)]) < 0.085
    assert np.mean([rejects(seed, 0.4) for seed in range(20)]) > 0.7
