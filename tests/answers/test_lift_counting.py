"""What a panel's lift counts: its customers, their weights, and each treatment's own cells."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from tests.helpers import covers, geos, panel_of, unloaded, warns

PLACE = ["geo", "week"]
REACH = geos(shape=(40, 12), tested=10, launch=8).eval("cost = 0.7 * (cost > 0)")[[*PLACE, "cost"]]


def customers(report=REACH, usual=50, new=20, seed=0):
    """Reach brings new customers, and changes nobody's basket of about 10."""
    rng = np.random.default_rng(seed)
    regulars, brought = rng.poisson(usual, len(report)), rng.poisson(new * report.cost)
    rows = report.loc[report.index.repeat(regulars + brought)]
    return rows.assign(sales=rng.gamma(25, 0.4, len(rows))), 10 * brought.sum()


def summed(rows, report=REACH):
    sums = rows.groupby(PLACE, as_index=False)[["sales", "cost"]].sum()
    return report[PLACE].merge(sums, how="left").fillna(0)


def figures(lift):
    return [*lift.total[:4], *lift.per_unit[:2], *lift.relative[:4], lift.placebo]


def test_customers_give_the_lift_of_their_sums(key):
    rows, truth = customers()
    found, totals = ju.lift(key, panel_of(rows, REACH)), ju.lift(key, panel_of(summed(rows)))
    assert covers(found.total, truth)
    assert found.total[:4] == pytest.approx(totals.total[:4], rel=1e-3)
    assert found.relative[:4] == pytest.approx(totals.relative[:4], rel=1e-3)
    assert found.per_unit.value == pytest.approx(totals.per_unit.value, rel=1e-3)
    assert "new customers" in repr(found)
    assert found == ju.lift(key, ju.cross_fit(key, panel_of(rows, REACH)))


def test_fixed_rows_and_the_averages_are_about_the_rows_as_given(key):
    rows, truth = customers()
    found = ju.lift(key, panel_of(rows, REACH, rows="fixed"))
    assert found.total.lower < 0 < found.total.upper < 0.1 * truth
    assert "are a sample or a roster (" in repr(found)
    assert ju.average_uplift(key, panel_of(rows, REACH)).value == pytest.approx(0, abs=0.3)


@pytest.mark.slow
def test_customers_that_are_not_loaded_are_counted_exactly(key):
    rows, _ = customers(usual=700)
    sales, reach = unloaded(rows.drop(columns="cost")), ju.cells(REACH, rate="cost")
    data = ju.from_frames(sales, reach, "sales", population="geo", period="week")
    assert data.streams
    expected = ju.lift(key, panel_of(rows, REACH))
    assert ju.lift(key, data).total[:4] == pytest.approx(expected.total[:4], rel=1e-3)


def test_an_always_on_budget_does_not_take_the_counts_noise_for_its_return(key):
    report = REACH.assign(cost=np.random.default_rng(1).uniform(0.1, 0.9, len(REACH)))
    for new in (0, 20):
        rows, truth = customers(report, new=new)
        found = ju.lift(key, panel_of(rows, report)).total
        assert abs(found.value - truth) < 3 * found.std_error < 12_000


def test_a_price_is_adjusted_for_in_the_sums(key):
    rows, truth = customers()
    price = np.random.default_rng(2).normal(size=len(REACH)) - 3 * (REACH.cost > 0)
    rows = rows.assign(price=price, sales=rows.sales - price[rows.index].to_numpy())
    truth *= 1.3  # the new customers pay the low price too, and so buy 13
    assert covers(ju.lift(key, panel_of(rows, REACH, controls=["price"])).total, truth)
    assert ju.lift(key, panel_of(rows, REACH)).total.lower > truth


def test_a_weighted_total_is_over_the_people_that_the_rows_stand_for(key):
    panel = geos().eval("stores = 2 + geo % 3")
    truth, found = 3 * panel.cost @ panel.stores, ju.lift(key, panel_of(panel, weight="stores"))
    assert found.total.value == pytest.approx(truth, rel=0.05)
    assert sum(found.table()["added_treatment"]) == pytest.approx(truth / 3, rel=1e-4)


def test_a_gain_on_a_loss_is_a_positive_relative_lift(key):
    panel = geos(noise=0).eval("sales = 3 * cost - base")
    truth = 3 * panel.cost.sum() / panel.base[panel.cost > 0].sum()
    assert ju.lift(key, panel_of(panel)).relative.value == pytest.approx(truth, rel=1e-3)


def lifts_of_two(key, panel, **options):
    spend = ju.cells(panel[[*PLACE, "tv", "radio"]], rate=["tv", "radio"])
    sales = panel.drop(columns=["tv", "radio"])
    return ju.lift(
        key, ju.from_frames(sales, spend, "sales", population="geo", period="week", **options)
    )


@pytest.mark.parametrize("running", [0, 1])
def test_each_cell_of_a_test_has_its_own_regions(key, running):
    panel, rng = geos(tested=10, noise=0.002), np.random.default_rng(0)
    usual = running * 0.01 * panel.base * rng.uniform(0.8, 1.2, (2, len(panel)))[0]
    panel = panel.assign(tv=panel.cost * (panel.geo < 4), radio=panel.cost * (panel.geo >= 4))
    panel = panel.assign(sales=panel.base + 3 * panel.tv + panel.radio + 4 * usual)
    own, marked = panel[panel.tv > 0], {"tested": "test"} if running else {}
    panel = panel.assign(tv=panel.tv + usual, radio=panel.radio + usual, test=panel.cost > 0)
    found = lifts_of_two(key, panel, **marked)["tv"]
    assert found.table()["tested_regions"] == [0] * 14 + [4] * 6
    truth = 3 * own.tv.sum() / (own.sales - 3 * own.tv).sum()
    assert found.relative.value == pytest.approx(truth, rel=0.04)


def test_each_treatments_series_is_measured_and_a_period_with_no_spend_has_no_return(key):
    panel = geos(tested=10, noise=0)
    flight = panel.cost * (panel.week < 17)  # the effect lasts to the end
    panel = panel.assign(tv=flight * (panel.geo < 4), radio=flight * (panel.geo >= 4))
    table = pd.DataFrame(lifts_of_two(key, panel)["tv"].table())
    gains = 3 * panel[panel.geo < 4].groupby("week").cost.sum()
    assert (table.actual - table.predicted).tolist() == pytest.approx(gains.tolist(), abs=0.01)
    weeks = ju.average_uplift(key, panel_of(panel.assign(cost=flight)), by="week")
    assert [week.value for week in weeks.values()] == pytest.approx(
        [3] * 3 + [np.nan] * 3, 1e-3, nan_ok=True
    )


def without_zeros(seed=0):
    report = geos(shape=(40, 40), tested=15, launch=25).eval("cost = 1.0 * (cost > 0)")
    return report.assign(sales=np.random.default_rng(seed).poisson(0.7 + report.cost))


@pytest.mark.parametrize("marked", [{}, {"tested": "test"}], ids=["launched", "marked"])
def test_absent_totals_that_may_be_zeros_must_be_declared(key, marked):
    panel = without_zeros().eval("test = cost > 0")
    export, report = panel[panel.sales > 0], panel[[*PLACE, "cost"]]
    with pytest.raises(ValueError, match=r'absent=0.*absent="missing"'):
        panel_of(export, report, **marked)
    whole, filled = panel_of(panel, **marked), panel_of(export, report, absent=0, **marked)
    assert figures(ju.lift(key, filled)) == pytest.approx(figures(ju.lift(key, whole)), rel=1e-4)
    assert ju.average_uplift(key, filled)[:2] == pytest.approx(
        ju.average_uplift(key, whole)[:2], 1e-3
    )
    lost = ju.lift(key, panel_of(export, report, absent="missing", **marked)).total
    assert lost.upper < panel.cost.sum()


def test_a_cell_that_both_tables_lack_is_zero_in_both(key):
    panel = without_zeros()
    panel = panel.assign(cost=panel.cost * (panel.sales > 0))
    found = ju.lift(key, panel_of(panel[panel.sales > 0], absent=0))
    assert figures(found) == pytest.approx(figures(ju.lift(key, panel_of(panel))), rel=1e-4)


def test_cells_with_no_customer_are_zeros_for_the_lift_alone(key):
    report = without_zeros()[[*PLACE, "cost"]]
    rows, _ = customers(report, usual=1, new=1)
    data = panel_of(rows, report)
    with pytest.raises(ValueError, match="absent=0"):
        ju.lift(key, data)
    assert covers(ju.average_uplift(key, data), 0)
    found, totals = (
        panel_of(rows, report, absent=0),
        panel_of(summed(rows, report).assign(cost=report.cost)),
    )
    found, totals = ju.lift(key, found).total, ju.lift(key, totals).total
    assert found.value == pytest.approx(totals.value, rel=1e-3)
    assert found.std_error == pytest.approx(totals.std_error, rel=0.1)
    with pytest.raises(ValueError, match="Pass one of the two"):
        panel_of(rows, report, absent=0, rows="fixed")


def test_gaps_need_no_word_where_the_zeros_are_listed(key):
    panel = without_zeros()
    kept = panel[np.random.default_rng(1).random(len(panel)) > 0.1]
    assert covers(ju.lift(key, panel_of(kept)).total, kept.cost.sum())


def test_records_that_start_late_are_no_run_of_zeros(key):
    panel = geos().query("geo > 2 or week >= 8")
    with warns(r"\[0, 1, 2\] start late"):
        data = panel_of(panel, absent=0)
    assert ju.lift(key, data) == ju.lift(key, panel_of(panel))


@pytest.mark.parametrize(
    "options", [{"rows": True}, {"rows": "all"}, {"absent": 1}, {"absent": "0"}, {"absent": [0]}]
)
def test_a_declaration_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}= takes"):
        panel_of(geos(), **options)
