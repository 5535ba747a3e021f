import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxuplift as ju
from tests.helpers import build, geos, panel_of, shoppers, warns

PANEL = geos()
MONDAYS = pd.date_range("2024-11-04", periods=20, freq="7D")
ISO_WEEKS = MONDAYS.isocalendar()
MONTHS = pd.date_range("2023-01", periods=20, freq="MS")


@pytest.fixture(scope="module")
def total(key):
    return pytest.approx(ju.lift(key, panel_of(PANEL)).total[:4], rel=1e-5)


def with_weeks(labels, panel=PANEL):
    return panel.assign(week=[labels[week] for week in panel.week])


@pytest.mark.parametrize(
    "labels",
    [
        MONDAYS,
        MONDAYS.date,
        MONDAYS.tz_localize("Europe/Oslo"),
        MONDAYS.strftime("%Y-%m-%d"),
        MONDAYS.strftime("%Y/%m/%d"),
        MONDAYS.to_period("W"),
        pd.period_range("2023-07", periods=20, freq="M"),
        [f"{year}-W{week}" for year, week in zip(ISO_WEEKS.year, ISO_WEEKS.week, strict=True)],
        [f"Week {i}" for i in range(20)],
        [str(i - 14) for i in range(20)],
        2020 + np.arange(20) / 4,
        np.arange(20) ** 2,
        MONDAYS.strftime("%Y%m%d").astype(int),
        100 * ISO_WEEKS.year.to_numpy(int) + ISO_WEEKS.week.to_numpy(int),
        [f"{year}.{week:02}" for year, week in zip(ISO_WEEKS.year, ISO_WEEKS.week, strict=True)],
    ],
    ids=lambda labels: str(labels[-1]),
)
def test_periods_of_any_type_and_rows_in_any_order_give_one_answer(key, total, labels):
    shuffled = with_weeks(labels).sample(frac=1, random_state=0)
    assert ju.lift(key, panel_of(shuffled)).total[:4] == total
    sparse = shuffled[shuffled.cost > 0][["geo", "week", "cost"]]
    assert ju.lift(key, panel_of(shuffled, sparse, unlisted=0)).total[:4] == total


@pytest.mark.parametrize(
    "labels",
    [
        MONDAYS,
        MONDAYS.strftime("%Y/%m/%d"),
        MONDAYS.tz_localize("Asia/Tokyo"),
        MONDAYS.tz_localize("America/New_York").map(pd.Timestamp.isoformat),
    ],
    ids=lambda labels: str(labels[-1]),
)
def test_the_tables_may_spell_their_days_differently(key, total, labels):
    report = pl.from_pandas(with_weeks(MONDAYS.strftime("%Y-%m-%d"))[["geo", "week", "cost"]])
    found = ju.lift(key, panel_of(with_weeks(labels), report))
    assert found.total[:4] == total
    assert found.table()["period"] == [*MONDAYS.date]


def test_hours_are_instants_unless_one_table_lacks_their_zone(key, total):
    hours = pd.date_range("2024-10-26 18:00", periods=20, freq="h", tz="Europe/Berlin")
    sales, report = with_weeks(hours), with_weeks(hours.tz_convert("UTC"))[["geo", "week", "cost"]]
    assert ju.lift(key, panel_of(sales, report)).total[:4] == total
    with pytest.raises(ValueError, match="time zone in one table and none"):
        panel_of(sales, report.assign(week=report.week.dt.tz_localize(None)))


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        (MONDAYS.strftime("%d/%m/%Y"), 'format="%d/%m/%Y"'),
        (MONDAYS.strftime("%b %d"), 'format="%b %d"'),
        (MONDAYS.strftime("%d.%m.%y"), 'format="%d.%m.%y"'),
        (MONTHS.strftime("%m/%d/%Y"), 'format="%d/%m/%Y" or format="%m/%d/%Y"'),
        (MONTHS.strftime("%m.%Y"), 'plain numbers, or.*format="%m.%Y"'),
        (MONTHS.strftime("%m.%Y").astype(float), "a month and a year"),
        ([f"2024.{week}" for week in range(1, 21)], "a year and a week"),
        (MONTHS.strftime("%m%y").astype(int), "before its year"),
        ([f"Q{i % 4 + 1}{2018 + i // 4}" for i in range(20)], "before its year"),
        (MONDAYS.strftime("%d%m%Y").astype(int), 'end with their year.*format="%d%m%Y"'),
        (ISO_WEEKS.week.tolist(), "weeks that start again"),
        ([f"KW {week}" for week in ISO_WEEKS.week], "weeks that start again"),
    ],
    ids=lambda value: str(value[-1]),
)
def test_an_order_that_is_not_clear_is_refused_until_it_is_declared(key, total, labels, said):
    panel = with_weeks(labels)
    with pytest.raises(ValueError, match=f"order in time is not clear.*{said}"):
        panel_of(panel)
    ordered = panel.assign(week=pd.Categorical(panel.week, labels, ordered=True))
    assert ju.lift(key, panel_of(ordered, panel[["geo", "week", "cost"]])).total[:4] == total


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_an_order_may_be_declared_in_any_library_and_travels_with_the_rates(key, total, library):
    panel, names = with_weeks(MONTHS.strftime("%b %Y")), [*MONTHS.strftime("%b %Y")]
    report = panel[["geo", "week", "cost"]]
    if library == "polars":
        report = pl.from_pandas(report).cast({"week": pl.Enum(names)})
    else:
        report = pa.table(report.astype({"week": pd.CategoricalDtype(names, ordered=True)}))
    rates = ju.fit_rates(key, panel_of(panel, report))
    data = ju.from_frames(panel, rates, "sales", population="geo")
    assert ju.lift(key, data).total[:4] == total


def test_a_category_in_the_alphabets_order_does_not_put_week_10_before_week_2(key, total):
    panel = with_weeks([f"week {i}" for i in range(20)])
    assert (
        ju.lift(key, panel_of(panel.assign(week=pd.Categorical(panel.week, ordered=True)))).total[
            :4
        ]
        == total
    )


def test_a_whole_year_of_week_numbers_that_began_in_summer_is_refused():
    with pytest.raises(ValueError, match="weeks that start again"):
        panel_of(
            with_weeks((np.arange(52) + 26) % 52 + 1, geos(shape=(8, 52), tested=2, launch=44))
        )


@pytest.mark.parametrize("unlisted", [None, 0])
@pytest.mark.parametrize("fault", ["weekly report", "daily report", "sundays", "numbers", "months"])
def test_periods_that_are_cut_differently_are_refused(fault, unlisted):
    daily = with_weeks(
        pd.date_range("2024-11-04", periods=140), geos(shape=(8, 140), tested=2, launch=98)
    )
    weekly = daily[daily.week.dt.day_of_week == 0]
    sales, report = {
        "weekly report": (daily, weekly),
        "daily report": (weekly, daily),
        "sundays": (weekly, daily[daily.week.dt.day_of_week == 6]),
        "numbers": (weekly, weekly.assign(week=weekly.week.dt.isocalendar().week)),
        "months": (weekly, daily[daily.week.dt.day == 1]),
    }[fault]
    report = report[(report.cost > 0) | (unlisted is None)][["geo", "week", "cost"]]
    with pytest.raises(ValueError, match="periods are cut differently"):
        panel_of(sales, report, unlisted)


def test_a_period_that_only_the_report_has_is_told_and_left_out(key):
    with warns(r"No outcome row has the 'week' level\(s\) \[5, 19\]"):
        data = panel_of(kept := PANEL[~PANEL.week.isin([5, 19])], PANEL[["geo", "week", "cost"]])
    assert ju.lift(key, data).total[:4] == pytest.approx(ju.lift(key, panel_of(kept)).total[:4])


@pytest.mark.parametrize(
    ("panel", "cause"),
    [
        (geos(launch=[0] + [14] * 7), r"\[0\] are tested from their first period on"),
        (geos(launch=0), "are tested from their first period on"),
        (geos(launch=2), "too few earlier periods: 2"),
        (geos(tested=28), "too few control regions: at most 2"),
        (geos(tested=30), "too few control regions: at most 0"),
        (PANEL[(PANEL.geo > 0) | (PANEL.week > 13)], r"\[0\] are tested from their first"),
    ],
)
def test_a_design_that_cannot_work_is_refused_with_its_cause(panel, cause):
    with pytest.raises(ValueError, match=cause):
        panel_of(panel)


def test_a_report_without_its_zeros_is_pointed_to_unlisted():
    report = PANEL[PANEL.cost > 0][["geo", "week", "cost"]]
    with warns("unlisted=0"):
        panel_of(PANEL, report)
    with warns("unlisted=0"), pytest.raises(ValueError, match=r"first period on.*unlisted=0"):
        panel_of(PANEL, PANEL[PANEL.week >= 14][["geo", "week", "cost"]])


def test_the_marks_may_be_on_either_side_in_any_form(key, total):
    marked = PANEL.assign(test=np.where(PANEL.cost > 0, "Yes", "no "))
    report = PANEL[["geo", "week", "cost"]].assign(test=PANEL.cost > 0)
    for sides in (
        (marked, None),
        (PANEL, report),
        (marked, report),
        (marked, report[report.test], 0),
    ):
        assert ju.lift(key, panel_of(*sides, tested="test")).total[:4] == total


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        (PANEL.week, "other than yes/no"),
        (PANEL.geo < 8, "tested from their first period on"),
        (PANEL.geo < 0, "No outcome row is in a tested cell"),
    ],
)
def test_marks_that_mark_no_test_are_refused(marks, cause):
    with pytest.raises(ValueError, match=cause):
        panel_of(PANEL.assign(test=marks), tested="test")


def test_arguments_that_do_not_go_with_a_panel_are_refused(key):
    sales, ads = shoppers(rows=1200)
    with pytest.raises(ValueError, match="both yes and no"):
        build(sales.assign(test=sales.a > 0), ads, period="week", tested="test")
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['test'\]"):
        build(sales, ads, period="week", tested="test")
    with pytest.raises(ValueError, match="takes only the region"):
        ju.from_frames(sales, ads, "y", "t", ["k", "week"], period="week")
    with pytest.raises(ValueError, match="needs period="):
        build(sales.assign(test=True), ads, tested="test")
    sales, ads = (table.assign(state=table.k // 4, store=2 * table.k) for table in (sales, ads))
    with pytest.raises(ValueError, match="takes one column"):
        build(sales, ads, period="week", strata=["state", "store"])
    with pytest.raises(ValueError, match="clusters span several"):
        build(sales, ads, period="week", cluster="state", features=[])
    data = build(sales, ads, period="week", cluster="store", features=[])
    with pytest.raises(ValueError, match="use from_frames"):
        ju.separate_labels(([0.0], [1.0], [0]), encoding=data.encoding)
    with pytest.raises(ValueError, match="those of its cells"):
        ju.with_nuisances(data, treatment_mean=0.5)


@pytest.mark.parametrize(
    ("regions", "periods", "limit"), [(2, 2001, "2,000"), (1001, 2000, "2,000,000")]
)
def test_a_panel_past_a_limit_is_refused(regions, periods, limit):
    rows = np.arange(max(regions, periods))
    panel = pd.DataFrame({"geo": rows % regions, "week": rows % periods, "cost": rows, "sales": 1})
    with pytest.raises(ValueError, match=f"past the limit of {limit}\\."):
        panel_of(panel)


def test_noise_that_is_declared_is_no_launch(key):
    rng, panel = np.random.default_rng(0), PANEL.assign(people=1000, cost=500 * (PANEL.cost > 0))
    report = panel[["geo", "week", "people"]].assign(
        reached=panel.cost + rng.laplace(0, 7, len(panel))
    )
    reach = ju.cells(report, "reached", "people", noise=10)
    data = ju.from_frames(PANEL, reach, "sales", population="geo", period="week")
    assert np.array_equal(data.table_of("outcomes").tested, PANEL.cost > 0)


def test_a_file_keeps_its_own_marks_or_takes_those_of_the_outcomes(key, total):
    marked = PANEL.assign(test=PANEL.cost > 0)
    report = ju.cells(marked[["geo", "week", "cost", "test"]], rate="cost")
    roles = {"population": "geo", "period": "week"}
    with_marks = ju.fit_rates(key, ju.from_frames(None, report, tested="test", **roles))
    assert ju.lift(key, ju.from_frames(PANEL, with_marks, "sales", **roles)).total[:4] == total
    for data in (panel_of(PANEL), panel_of(marked, tested="test")):
        rates = ju.fit_rates(key, data)
        found = ju.lift(key, ju.from_frames(marked, rates, "sales", tested="test", **roles))
        assert found.total[:4] == total
        with pytest.raises(ValueError, match="tested= needs it"):
            ju.from_frames(PANEL, rates, "sales", tested="test", **roles)


def test_a_region_that_is_mistyped_once_is_told(key):
    regions = ("r" + PANEL.geo.astype(str)).mask(PANEL.index == 3, "r0.")
    with warns(r"\['r0\.'\] have only one period"):
        ju.lift(key, panel_of(PANEL.assign(geo=regions)))


def test_a_gap_in_a_year_of_weeks_is_no_new_year():
    panel = geos(shape=(8, 53), tested=2, launch=44).drop(index=20)
    assert panel_of(panel).encoding.strata[0].levels == tuple(range(53))
