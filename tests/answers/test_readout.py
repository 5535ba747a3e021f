"""The parts of a lift, its groups, and its report to a manager."""

import datetime

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from tests.helpers import build, campaign, covers, geos, is_near, panel_of, unloaded

START = pd.Timestamp("2025-01-06")


def with_cooldown(seed=0, carried=0.5, **options):
    """The flight is weeks 14 to 16. In week 17, a part of its effect carries over."""
    panel = geos(seed, **options)
    effect = 3 * panel.cost * ((panel.week < 17) + carried * (panel.week == 17))
    return panel.assign(cost=panel.cost * (panel.week < 17), sales=panel.base + effect)


def added(panel, rows):
    return (panel.sales - panel.base)[rows].sum()


def dated(panel):
    return panel.assign(week=START + pd.to_timedelta(7 * panel.week, "D"))


def two_arms(seed=0, returns=(2, 4)):
    panel = geos(seed, tested=12)
    arm = np.select([panel.geo < 6, panel.geo < 12], ["low", "high"], None)
    return panel.assign(arm=arm, sales=panel.base + np.where(panel.geo < 6, *returns) * panel.cost)


def test_the_flight_and_the_cooldown_are_the_two_parts_of_the_total(key):
    panel = with_cooldown()
    lift = ju.lift(key, panel_of(panel))
    assert lift.flight.value + lift.cooldown.value == pytest.approx(lift.total.value)
    assert is_near(lift.flight, added(panel, panel.week < 17), 0.05 * lift.flight.value)
    assert is_near(lift.cooldown, added(panel, panel.week >= 17), 0.1 * lift.flight.value)
    in_flight = panel.cost > 0
    assert covers(lift.flight_relative, added(panel, in_flight) / panel.base[in_flight].sum())
    assert lift.relative.upper < lift.flight_relative.lower
    assert lift.table()["phase"] == [""] * 14 + ["flight"] * 3 + ["cool-down"] * 3


def test_a_running_budget_that_goes_dark_has_a_flight_too(key):
    panel = geos(tested=0)
    rng = np.random.default_rng(0)
    budget = 0.05 * panel.groupby("geo").base.transform("mean") * rng.uniform(0.9, 1.1, len(panel))
    marked = (panel.geo < 8) & (panel.week >= 14)
    cost = budget * ~(marked & (panel.week < 18))
    panel = panel.assign(cost=cost, sales=panel.base + 3 * cost, test=marked)
    lift = ju.lift(key, panel_of(panel, tested="test"))
    assert lift.table()["phase"][13:] == [""] + ["flight"] * 4 + ["cool-down"] * 2
    assert covers(lift.flight, 3 * (cost - budget).sum())
    assert "Withheld cost" in repr(lift)


@pytest.mark.parametrize(
    "until",
    [
        "2025-04-28",
        "2025/04/28",
        "2025-05-01",
        datetime.date(2025, 4, 28),
        pd.Timestamp("2025-04-28"),
        np.datetime64("2025-04-28"),
    ],
)
def test_until_gives_what_a_shorter_file_would(key, until):
    panel = with_cooldown()
    lift = ju.lift(key, panel_of(dated(panel)), until=until)
    wanted = ju.lift(key, panel_of(panel[panel.week <= 16]))
    assert lift.total[:4] == pytest.approx(wanted.total[:4])
    assert (lift.total.target, lift.cooldown.value) == ("tested cells", 0)


@pytest.mark.slow
def test_until_serves_fitted_data_unloaded_tables_and_budgets_that_are_always_on(key):
    panel = with_cooldown()
    wanted = ju.lift(key, panel_of(panel[panel.week <= 16])).total.value
    spend = ju.cells(panel[["geo", "week", "cost"]], rate="cost")
    sales = unloaded(panel[["geo", "week", "sales"]])
    large = ju.from_frames(sales, spend, "sales", population="geo", period="week")
    for data in ju.cross_fit(key, panel_of(panel)), large:
        assert ju.lift(key, data, until=16).total.value == pytest.approx(wanted, rel=1e-3)

    cost = 0.1 * panel.base * np.random.default_rng(0).random(len(panel))
    panel = panel.assign(cost=cost, sales=panel.base + np.where(panel.geo < 15, 2, 4) * cost)
    lift = ju.lift(key, panel_of(panel), until=9)
    assert lift.total.value / lift.per_unit.value == pytest.approx(cost[panel.week <= 9].sum())
    halves = ju.lift(key, panel_of(panel), by={geo: geo // 15 for geo in range(30)})
    assert is_near(halves[0].per_unit, 2, 0.3)
    assert is_near(halves[1].total, 4 * cost[panel.geo >= 15].sum(), 0.1 * halves[1].total.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": "2025-02-03"}, "before the test, which began in 2025-04-14"),
        ({"until": "04/05/2025"}, "not a period.*2025-01-06"),
        ({"by": "colour"}, "no column with one label for each region.*arm"),
        ({"by": {0: "a", 99: "b"}}, r"lack: \[99\]"),
        ({"by": {0: "a"}}, "no label for the tested region"),
        ({"by": [1, 2]}, "name of a column, or a dict"),
    ],
)
def test_a_part_that_the_panel_lacks_is_refused(key, options, message):
    with pytest.raises(ValueError, match=message):
        ju.lift(key, panel_of(dated(two_arms())), **options)


def test_parts_need_a_panel(key):
    with pytest.raises(ValueError, match="period="):
        ju.lift(key, build(*campaign()), by="a")


def test_each_arm_has_its_own_lift(key):
    panel = two_arms()
    data = panel_of(panel)
    arms = ju.lift(key, data, by="arm")
    assert [*arms] == ["high", "low"]
    for name, wanted in ("low", 2), ("high", 4):
        rows = (panel.arm == name) & (panel.week >= 14)
        assert is_near(arms[name].per_unit, wanted, 0.3)
        assert covers(arms[name].relative, added(panel, rows) / panel.base[rows].sum())
    assert sum(arm.total.value for arm in arms.values()) == pytest.approx(
        ju.lift(key, data).total.value
    )
    assert is_near(arms.difference("high", "low").per_unit, 2, 0.3)
    assert arms.p_value < 0.001
    by_dict = ju.lift(key, data, by=panel.groupby("geo").arm.first())
    in_report = ju.lift(
        key,
        panel_of(panel.drop(columns="arm"), panel[["geo", "week", "cost", "arm"]].fillna("none")),
        by="arm",
    )
    assert by_dict["low"].total == in_report["low"].total == arms["low"].total
    assert [*ju.lift(key, data, by="geo")] == [*range(12)]
    assert [*ju.lift(key, data, by="week")] == [*range(14, 20)]


@pytest.mark.slow
def test_the_difference_of_two_arms_covers(key):
    draws = [ju.lift(key, panel_of(two_arms(seed, (3, 3))), by="arm") for seed in range(100)]
    differences = [arms.difference("high", "low").per_unit for arms in draws]
    assert np.mean([covers(one, 0) for one in differences]) >= 0.89
    assert np.mean([covers(one, 0.6) for one in differences]) < 0.5
    assert np.mean([arms.p_value < 0.05 for arms in draws]) <= 0.11


def test_the_p_value_is_that_of_the_interval(key):
    data = panel_of(geos(uplift=0.1))
    lift = ju.lift(key, data)
    total = lift.total
    wanted = 2 * stats.t.sf(abs(total.value) / total.std_error, total.degrees_of_freedom)
    assert 0.001 < lift.p_value == pytest.approx(wanted)
    at_the_edge = ju.lift(key, data, level=1 - lift.p_value).total
    assert min(abs(at_the_edge.lower), abs(at_the_edge.upper)) < 1e-6 * total.std_error


def test_a_controls_weight_is_what_its_sales_take_from_the_lift(key):
    panel = geos()
    lift = ju.lift(key, panel_of(panel))
    assert ({*lift.controls}, sum(lift.controls.values())) == ({*range(8, 30)}, pytest.approx(1))
    geo, weight = next(iter(lift.controls.items()))
    nudged = panel.assign(sales=panel.sales + 0.1 * ((panel.geo == geo) & (panel.week >= 14)))
    change = ju.lift(key, panel_of(nudged)).total.value - lift.total.value
    assert change == pytest.approx(-0.1 * 8 * 6 * weight, rel=0.1)


def test_the_readout_says_what_where_and_when(key):
    panel = dated(with_cooldown())
    lift = ju.lift(key, panel_of(panel))
    text = " ".join(repr(lift).split())
    for part in (
        "Lift in sales from cost",
        "8 regions from 2025-04-14 to 2025-05-19, against 22 control regions",
        "The flight ran to 2025-04-28",
        f"Added cost: {panel.cost.sum():,.1f}",
        f"lift over the flight {lift.flight_relative.value:+.1%}",
        f"lift over flight and cool-down {lift.relative.value:+.1%}",
        f"sales per unit of cost {lift.per_unit.value:.2f} {lift.per_unit.lower:.2f} to",
        f"added sales {1 / lift.per_unit.value:.3f} {1 / lift.per_unit.upper:.3f} to",
        "The placebo test passes",
    ):
        assert part in text
    unclear = repr(ju.lift(key, panel_of(geos(uplift=0.02))))
    assert "or more" in unclear
    assert "may be chance" in unclear
    assert "from week 14 to week 19" in unclear


@pytest.mark.slow
def test_a_panels_diagnosis_prints_no_two_way_estimate(key):
    diagnosis = ju.diagnose(key, panel_of(geos()))
    assert diagnosis.two_stage.target not in repr(diagnosis)
    assert "inf" not in repr(diagnosis).split()
