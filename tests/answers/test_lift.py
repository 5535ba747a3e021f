import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from tests.helpers import build, campaign, courts, geos, panel_of, real_file, warns, within_courts


def is_near(estimate, truth, at_most):
    """Within 3.5 of its standard errors, which are at most this part of the truth."""
    return abs(estimate.value - truth) < 3.5 * estimate.std_error < 3.5 * at_most * abs(truth)


def truth_of(panel, cells):
    added = (panel.sales - panel.base)[cells].sum()
    return added, added / panel.base[cells].sum()


def test_without_noise_the_three_figures_are_exact_where_two_way_effects_are_not(key):
    panel = geos(noise=0)
    data = ju.cross_fit(key, panel_of(panel))
    found, (total, relative) = ju.lift(key, data), truth_of(panel, panel.cost > 0)
    values = [found.total.value, found.per_unit.value, found.relative.value]
    assert values == pytest.approx([total, 3, relative], rel=1e-4)
    assert ju.average_uplift(key, data).value == pytest.approx(3, rel=1e-4)
    assert abs(ju.diagnose(key, data).two_stage.value - 3) > 0.5


def test_the_figures_and_the_table_agree(key):
    panel = geos()
    found = ju.lift(key, panel_of(panel), level=0.9)
    table, tested = pd.DataFrame(found.table()), panel[panel.cost > 0]
    assert table.period.tolist() == [*range(20)]
    assert table.tested_regions.tolist() == [0] * 14 + [8] * 6
    assert table.actual.tolist() == pytest.approx(panel[panel.geo < 8].groupby("week").sales.sum())
    assert (table.actual - table.predicted)[14:].cumsum().tolist() == pytest.approx(
        table.running_total[14:]
    )
    assert table.predicted[:14].tolist() == pytest.approx(table.actual[:14], rel=0.02)
    assert table.added_treatment.sum() == pytest.approx(tested.cost.sum())
    assert table.iloc[-1][["running_total", "lower", "upper"]].tolist() == pytest.approx(
        [found.total.value, found.total.lower, found.total.upper]
    )
    assert np.array(found.per_unit[:4]) * tested.cost.sum() == pytest.approx(found.total[:4], 1e-4)
    assert found.relative.upper == pytest.approx(
        found.total.upper / (tested.sales.sum() - found.total.upper)
    )
    assert "90%" in repr(found)
    assert "placebo" in repr(found)


def test_the_band_at_each_period_is_the_interval_of_a_test_that_ended_there(key):
    panel = geos(shape=(60, 20), tested=3)
    table, early = (
        ju.lift(key, panel_of(panel)).table(),
        ju.lift(key, panel_of(panel[panel.week < 16])),
    )
    assert table["upper"][15] - table["lower"][15] == pytest.approx(
        early.total.upper - early.total.lower, 0.15
    )


@pytest.mark.parametrize(
    ("unit", "offset", "cost"), [(1e-12, 0, 1e12), (1e12, 0, 1e-9), (-1, 2000, -1)]
)
def test_units_and_an_offset_change_only_the_unit(key, unit, offset, cost):
    panel = geos()
    usual = ju.lift(key, panel_of(panel))
    found = ju.lift(
        key, panel_of(panel.assign(sales=unit * panel.sales + offset, cost=cost * panel.cost))
    )
    assert found.total.value / unit == pytest.approx(usual.total.value, 1e-3)
    assert found.per_unit.std_error / abs(unit / cost) == pytest.approx(
        usual.per_unit.std_error, 1e-2
    )
    assert found.placebo == pytest.approx(usual.placebo, abs=0.01)


def test_an_effect_that_grows_and_carries_over_is_counted_in_full(key):
    panel = geos(shape=(40, 24), tested=15, launch=[6, 12, 18] * 5, noise=0.005)
    since = panel.groupby("geo").cost.transform(lambda cost: (cost > 0).cumsum())
    panel = panel.assign(sales=panel.base + panel.cost * since / 2, cost=panel.cost * (since <= 4))
    found, (total, _) = ju.lift(key, panel_of(panel)), truth_of(panel, since > 0)
    assert is_near(found.total, total, 0.02)
    assert is_near(found.per_unit, total / panel.cost.sum(), 0.02)


@pytest.mark.parametrize("factor", [0, 2])
def test_a_running_budget_may_be_stopped_or_raised_for_a_while(key, factor):
    panel = geos(tested=30, launch=0)
    usual = panel.cost * (1 + 0.3 * np.sin(panel.week))
    test = (panel.geo < 8) & panel.week.between(10, 15)
    cost = usual * np.where(test, factor, 1)
    panel = panel.assign(cost=cost, sales=panel.base + 3 * cost, test=test)
    found = ju.lift(key, panel_of(panel, tested="test"))
    assert is_near(found.total, 3 * (cost - usual).sum(), 0.05)
    assert is_near(found.per_unit, 3, 0.05)
    assert is_near(
        found.relative, 3 * (cost - usual).sum() / (panel.base + 3 * usual)[test].sum(), 0.06
    )


def test_the_noise_of_a_running_budget_is_in_the_total_but_not_in_the_return(key):
    panel = geos(tested=30, launch=0, noise=0.001)
    test = (panel.geo < 3) & (panel.week >= 14)
    cost = panel.cost * np.random.default_rng(0).uniform(0.5, 1.5, len(panel)) * ~test
    found = ju.lift(
        key,
        panel_of(panel.assign(cost=cost, sales=panel.base + 3 * cost, test=test), tested="test"),
    )
    assert is_near(found.per_unit, 3, 0.01)
    assert found.total.std_error > 0.04 * abs(found.total.value)


def test_a_missing_cell_is_not_a_zero(key):
    panel = geos()
    kept = panel[np.random.default_rng(0).random(len(panel)) > 0.15]
    found = ju.lift(key, panel_of(kept, panel[["geo", "week", "cost"]]))
    assert is_near(found.total, truth_of(kept, kept.cost > 0)[0], 0.04)


def test_periods_with_no_control_left_are_told_and_left_out(key):
    panel = geos(tested=30, launch=[8, 12, 16] * 10)
    with warns(r"\[16, 17, 18, 19\] have fewer than 3 control regions.*20.0%"):
        found = ju.lift(key, panel_of(panel))
    assert is_near(found.total, truth_of(panel, panel.week < 16)[0], 0.03)
    assert found.total.target == "trimmed rows"


def test_a_switchback_test_has_every_region_as_a_control(key):
    panel = geos(tested=30, launch=0)
    test = np.random.default_rng(0).random(len(panel)) < 0.4
    panel = panel.assign(
        cost=panel.cost * test, sales=panel.base + 3 * panel.cost * test, test=test
    )
    assert is_near(ju.lift(key, panel_of(panel, tested="test")).per_unit, 3, 0.02)


def test_a_budget_that_is_always_on_gives_all_that_it_added(key):
    panel = geos(tested=30, launch=0)
    cost = (
        panel.cost * np.random.default_rng(0).lognormal(0, 0.4, len(panel)) * (1 + panel.week / 20)
    )
    found = ju.lift(key, panel_of(panel.assign(cost=cost, sales=panel.base + 3 * cost)))
    assert is_near(found.total, 3 * cost.sum(), 0.01)
    assert is_near(found.relative, 3 * cost.sum() / panel.base.sum(), 0.015)
    assert found.table()["running_total"][-1] == pytest.approx(found.total.value)
    assert found.placebo is None


def test_a_budget_that_never_changes_is_not_identified(key):
    with warns("not identified.*add earlier periods"):
        found = ju.lift(key, panel_of(geos(tested=25, launch=0)))
    assert found.total.lower == found.per_unit.lower == found.relative.lower == -np.inf


def test_a_marked_test_that_added_nothing_has_a_total_but_no_return(key):
    panel = geos(tested=30, launch=0)
    with warns("added no 'cost'"):
        found = ju.lift(
            key, panel_of(panel.assign(test=(panel.geo < 8) & (panel.week > 13)), tested="test")
        )
    assert found.total.lower < 0 < found.total.upper < np.inf
    assert found.per_unit.upper == np.inf


@pytest.mark.parametrize("apart", ["regions", "launches", "amounts"])
def test_two_channels_each_get_their_lift(key, apart):
    panel = geos(shape=(40, 20), tested=16, launch=10)
    share = {
        "regions": panel.geo % 2,
        "launches": 0.5 * (panel.week > 14),
        "amounts": panel.geo / 15,
    }
    panel = panel.assign(tv=panel.cost * share[apart], web=1e6 * panel.cost * (1 - share[apart]))
    sales = panel[["geo", "week"]].assign(sales=panel.base + 5 * panel.tv + 2e-6 * panel.web)
    spend = ju.cells(panel[["geo", "week", "tv", "web"]], rate=["tv", "web"])
    data = ju.from_frames(sales, spend, "sales", population="geo", period="week")
    found, average = ju.lift(key, data), ju.average_uplift(key, data)
    for name, uplift in {"tv": 5, "web": 2e-6}.items():
        assert is_near(found[name].total, uplift * panel[name].sum(), 0.08)
        assert average[name][:2] == pytest.approx(found[name].per_unit[:2], 0.02)
        assert found[name].table()["upper"][-1] == pytest.approx(found[name].total.upper)


def test_a_drift_before_the_test_is_told(key):
    panel = geos(shape=(60, 20), tested=20)
    with warns("placebo test fails"):
        ju.lift(
            key,
            panel_of(panel.assign(sales=panel.sales * (1 + 0.01 * panel.week * (panel.geo < 20)))),
        )


def test_a_column_of_the_cells_is_adjusted_for(key):
    panel = geos()
    price = np.random.default_rng(0).normal(size=len(panel)) - 2 * (panel.cost > 0)
    panel = panel.assign(price=price, sales=panel.sales - 20 * price)
    assert is_near(ju.lift(key, panel_of(panel, controls=["price"])).per_unit, 3, 0.05)
    assert ju.lift(key, panel_of(panel)).per_unit.lower > 3.5


def test_a_column_that_an_always_on_budget_follows_is_adjusted_for(key):
    panel, rng = geos(tested=30, launch=0), np.random.default_rng(0)
    price = rng.normal(size=len(panel))
    cost = 30 + 5 * price + 3 * rng.normal(size=len(panel))
    panel = panel.assign(price=price, cost=cost, sales=panel.base + 3 * cost - 20 * price)
    assert is_near(ju.lift(key, panel_of(panel, controls=["price"])).per_unit, 3, 0.03)


def test_with_a_holdout_and_no_period_the_total_is_the_difference_in_means(key):
    sales, ads = campaign(rates=lambda d: 0.6 * d.k)
    found = ju.lift(key, build(sales, ads, features=[]))
    groups = sales.groupby("k").y.agg(["mean", "sem", "size"])
    total = groups["size"][1] * np.array([groups["mean"].diff()[1], np.hypot(*groups["sem"])])
    assert found.total[:2] == pytest.approx(total, 0.01)
    wald = ju.average_uplift(key, build(sales, ads, features=[]))
    assert found.per_unit[:2] == pytest.approx(wald[:2], 0.01)
    assert found.relative.value == pytest.approx(groups["mean"][1] / groups["mean"][0] - 1, 0.01)
    assert found.table()["lift"] == ["total", "per_unit", "relative"]
    weighted = ju.lift(key, build(sales.assign(w=7), ads, features=[], weight="w"))
    assert weighted.total[:4] == pytest.approx(7 * np.array(found.total[:4]), 1e-4)


def test_the_total_weights_each_row_by_its_own_rate(key):
    def rates(d):
        return (0.15 + 0.6 * (d.a > 0)) * (0.2 + d.k)

    sales, ads = campaign(uplift=lambda d: 4 * (d.a > 0), rates=rates)
    found, truth = ju.lift(key, build(sales, ads)), rates(sales) @ (4 * (sales.a > 0))
    assert is_near(found.total, truth, 0.05)
    assert is_near(found.per_unit, truth / rates(sales).sum(), 0.05)
    assert found.per_unit.lower > 2.5  # the average uplift is 2


@pytest.mark.slow
def test_the_total_within_strata_counts_the_rates_that_the_strata_set(key):
    def high(d):
        return 1 * (d.groupby("court").rate.transform("mean") > 0.5)

    sales, ads = (
        d.assign(high=high(d))
        for d in courts(shape=(8, 5), rows=(40_000, 40_000), uplift=lambda d: 8 * high(d))
    )
    found = ju.lift(key, within_courts(sales, ads, features=["high"]))
    assert is_near(found.total, 8 * sales.rate @ sales.high, 0.03)
    assert found.total.lower > 8 * sales.rate.mean() * sales.high.sum()


def real_lift(key, name, region, period, outcome, on):
    panel = pd.read_csv(real_file(name)).eval(f"on = {on}")
    report = ju.cells(panel[[region, period, "on"]], rate="on")
    return ju.lift(key, ju.from_frames(panel, report, outcome, population=region, period=period))


def test_googles_experiment_straight_from_its_file(key):
    days = pd.read_csv(real_file("geos.csv")).query("date <= '2015-03-15'")
    spend = ju.cells(days, rate="cost")
    found = ju.lift(key, ju.from_frames(days, spend, "sales", population="geo", period="date"))
    assert found.per_unit.lower < 2.947 < found.per_unit.upper < found.per_unit.lower + 0.9
    assert found.total.lower < 147_337 < found.total.upper
    with pytest.raises(ValueError, match="as period="):
        ju.average_uplift(key, ju.from_frames(days, spend, "sales", population="geo"))


def test_the_published_answers_lie_in_the_intervals(key):
    on = "location.isin(['chicago', 'portland']) & (date >= '2021-04-01')"
    cities = real_lift(key, "cities.csv.gz", "location", "date", "Y", on)
    assert cities.total.lower < 4667 < 7086 < cities.total.upper
    packs = real_lift(key, "cigarettes.csv", "State", "Year", "PacksPerCapita", "treated").per_unit
    assert packs.lower < -15.6 < packs.upper


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:The placebo test fails")
@pytest.mark.parametrize("tested", [1, 10])
def test_the_total_is_covered(key, tested):
    panels = [geos(seed, tested=tested) for seed in range(400)]
    found = [ju.lift(key, panel_of(panel)).total for panel in panels]
    truths = [3 * panel.cost.sum() for panel in panels]
    covered = [e.lower < truth < e.upper for e, truth in zip(found, truths, strict=True)]
    assert stats.binomtest(sum(covered), len(covered), 0.95).pvalue > 0.003
