"""Which cells of a panel were tested, and what an export holds besides its cells."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.designs.panel.steps import common_step
from tests.helpers import covers, geos, panel_of, real_file

PANEL = geos()
PLACE = ["geo", "week"]
ROLES = {"population": "geo", "period": "week"}


def marks_of(data):
    return np.asarray(data.table_of("outcomes").tested)


@pytest.mark.parametrize("where", ["week == 3", "geo >= 8 and week >= 14", "week >= 0"])
def test_a_trifle_starts_no_test(key, where):
    panel = PANEL.assign(cost=PANEL.cost + 0.01 * PANEL.eval(where))
    assert np.array_equal(marks_of(panel_of(panel)), PANEL.cost > 0)
    rates = ju.fit_rates(key, panel_of(panel))
    assert np.array_equal(marks_of(ju.from_frames(PANEL, rates, "sales", **ROLES)), PANEL.cost > 0)


def test_a_tiny_regions_own_budget_is_no_trifle():
    factor = np.where(PANEL.geo == 0, 1e-4, 1)
    for cost in (factor * PANEL.cost, 1.0 * (PANEL.cost > 0)):
        data = panel_of(PANEL.assign(sales=factor * PANEL.sales, cost=cost))
        assert np.array_equal(marks_of(data), PANEL.cost > 0)


@pytest.mark.parametrize("factor", [0, 2])
def test_a_step_in_a_running_budget_needs_its_marks(key, factor):
    test, usual = (
        PANEL.cost > 0,
        0.02 * PANEL.base * np.random.default_rng(0).uniform(0.9, 1.1, 600),
    )
    panel = PANEL.assign(cost=usual * np.where(test, factor, 1)).eval("sales = base + 3 * cost")
    with pytest.raises(ValueError, match=r"together in the period 14.*tested="):
        panel_of(panel)
    assert covers(ju.lift(key, panel_of(panel.assign(test=test), tested="test")).per_unit, 3)
    assert "always on" in repr(ju.lift(key, panel_of(panel.assign(test=True), tested="test")))


def test_a_launch_beside_a_channel_that_is_always_on_needs_its_marks():
    panel = PANEL.assign(search=np.random.default_rng(0).uniform(5, 10, 600))
    with pytest.raises(ValueError, match=r"changed 'cost' together in the period 14"):
        ju.from_frames(
            PANEL,
            ju.cells(panel[[*PLACE, "search", "cost"]], rate=["search", "cost"]),
            "sales",
            **ROLES,
        )


def test_ups_and_downs_are_seldom_taken_for_a_step():
    def budgets(seed):
        rng = np.random.default_rng(seed)
        noise = rng.normal(size=(rng.integers(6, 60), rng.integers(12, 100)))
        by_month = noise[:, np.arange(noise.shape[1]) * 6 // noise.shape[1]]
        return np.exp([0.4 * noise, 0.1 * noise.cumsum(axis=1), 0.3 * by_month][seed % 3])

    assert sum(common_step(own, own > 0) is not None for own in map(budgets, range(300))) <= 5


def test_googles_paired_test_is_not_read_as_always_on(key):
    days = pd.read_csv(real_file("pairs.csv.gz")).query("date < '2020-12-02'")

    def data(**options):
        spend = ju.cells(days[["geo", "date", "cost"]], rate="cost")
        return ju.from_frames(days, spend, "response", population="geo", period="date", **options)

    with pytest.raises(ValueError, match=r"2020-11-04.*tested="):
        data()
    days["test"] = (days.date >= "2020-11-04") & (days.cost > 0)
    assert covers(ju.lift(key, data(tested="test")).per_unit, 0.212)


@pytest.mark.parametrize("wider", ["outcomes", "report"])
def test_tables_that_disagree_on_the_marks_are_refused(key, wider):
    marks = [PANEL.eval("geo < 12 and week >= 14"), PANEL.cost > 0][
        :: 1 if wider == "outcomes" else -1
    ]
    sales, report = PANEL.assign(test=marks[0]), PANEL[[*PLACE, "cost"]].assign(test=marks[1])
    with pytest.raises(ValueError, match=r"disagree on column 'test'.*24 cell"):
        panel_of(sales, report, tested="test")
    alone = ju.from_frames(None, ju.cells(report, rate="cost"), tested="test", **ROLES)
    with pytest.raises(ValueError, match="disagree on column 'test'"):
        ju.from_frames(sales, ju.fit_rates(key, alone), "sales", **ROLES)


@pytest.mark.parametrize(("label", "share"), [("Total", 1), ("USA", 1), ("North total", 0.4)])
def test_a_row_of_totals_in_both_tables_is_no_region(label, share):
    totals = share * PANEL.groupby("week")[["sales", "cost"]].sum().round()
    panel = pd.concat([PANEL.astype({"geo": str}), totals.reset_index().assign(geo=label)])
    with pytest.raises(ValueError, match=f"'{label}'.* are totals"):
        panel_of(panel)


def test_a_row_of_totals_is_no_period():
    totals = PANEL.groupby("geo", as_index=False)[["sales", "cost"]].sum().assign(week="Total")
    with pytest.raises(ValueError, match=r"has rows of totals, \['Total'\]"):
        panel_of(pd.concat([PANEL.astype({"week": str}), totals]))


@pytest.mark.parametrize(
    "again",
    [PANEL, PANEL[PANEL.week > 17], PANEL[5:6], PANEL[PANEL.week == 19].eval("sales = sales + 1")],
    ids=["all", "the last weeks", "one", "a restated week"],
)
def test_totals_that_were_exported_twice_are_refused(again):
    with pytest.raises(ValueError, match="duplicate rows"):
        panel_of(pd.concat([PANEL, again]), PANEL[[*PLACE, "cost"]])


def test_orders_that_each_count_as_one_are_no_repeats(key):
    orders = PANEL.loc[PANEL.index.repeat(1 + np.random.default_rng(0).poisson(0.5, 600))]
    assert covers(ju.lift(key, panel_of(orders.assign(sales=1), PANEL[[*PLACE, "cost"]])).total, 0)


def test_one_export_as_both_tables_must_say_what_its_other_columns_are(key):
    export = PANEL.drop(columns="base").eval("orders = sales / 7").eval("north = geo % 2")
    with pytest.raises(ValueError, match=r"\['orders'\].*features=\[\]"):
        panel_of(export, export)
    with pytest.raises(ValueError, match="'orders'"):
        ju.from_frames(None, ju.cells(export, rate="cost"), **ROLES)
    expected = pytest.approx(ju.lift(key, panel_of(PANEL)).total[:4], rel=1e-4)
    assert ju.lift(key, panel_of(export, export, features=[])).total[:4] == expected
    export = export.drop(columns="orders")
    assert ju.lift(key, panel_of(export, export)).total[:4] == expected


def test_keys_that_differ_only_in_case_are_named():
    with pytest.raises(ValueError, match=r"'k0[xX]', 'k0[xX]'.*differ only in case"):
        panel_of(PANEL.assign(geo=[f"k{geo // 2}{'xX'[geo % 2]}" for geo in PANEL.geo]))
