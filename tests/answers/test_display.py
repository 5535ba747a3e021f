"""Tables in a notebook, and the table of balance."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.answers.diagnostics.balance import imbalance
from tests.helpers import build, campaign, courts, geos, shoppers, with_exact_rates, within_courts

TEXT = '<b x="$1">&_$2'


def parsed(result):
    return ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")


@pytest.mark.slow
def test_every_table_displays_and_the_users_text_stays_text(key):
    def named(frame):
        frame = frame.assign(
            k=frame.k.map({0: TEXT, 1: "other"}), plan=np.where(frame.c > 0, TEXT, "b")
        )
        return frame.rename(columns={"a": TEXT + "a"}).drop(columns="c")

    sales, ads = map(named, campaign())
    data = ju.cross_fit(key, build(sales, ads))
    model = ju.fit(key, data)
    with_text = [
        ju.average_uplift(key, data, by="plan"),
        ju.linear_projection(key, data),
        ju.diagnose(key, data),
        ju.fit_rates(key, data),
        ju.explain(model, sales[:5]),
        ju.Results({TEXT: ju.sensitivity(key, data)}),
    ]
    for result in with_text:
        assert TEXT in "".join(parsed(result).itertext())
        assert parsed(result).find(".//b") is None
    evaluation = ju.evaluate(key, model, data)
    plan = ju.plan(1000, 1000, [0.2, 0.8], uplift=1.0, noise=1.0)
    policy = ju.choose_policy(model, sales[:5])
    others = [evaluation, *evaluation, plan, policy, ju.sensitivity(key, data)]
    for result in with_text[:-1] + others:
        rows = parsed(result).find("table/tbody")
        assert len(rows) == len(next(iter(result.table().values())))
    panel = geos().rename(columns={"sales": TEXT})
    spend = ju.cells(panel[["geo", "week", "cost"]], rate="cost")
    place = {"population": "geo", "period": "week"}
    readouts = [ju.lift(key, ju.from_frames(panel[["geo", "week", TEXT]], spend, TEXT, **place))]
    for result in readouts:
        assert TEXT in "".join(parsed(result).itertext())
    history = geos(tested=0).assign(geo=lambda d: TEXT + d.geo.astype(str))
    test = ju.design(key, history, "sales", **place, regions=3, periods=4)
    assert TEXT in "".join(parsed(test).itertext())
    tiers = ju.scenarios.DOSES["tiers"].draw(0)
    report = pd.DataFrame(tiers.treatments).rename(columns={"spend": TEXT})
    data = ju.from_frames(pd.DataFrame(tiers.outcomes), ju.cells(report, rate=TEXT), **tiers.roles)
    curve = ju.response(key, data, per=tiers.per)
    spend = ju.allocate(curve, tiers.per, budget=1e4)
    for result in curve, spend:
        assert TEXT in "".join(parsed(result).itertext())
    others += [*readouts, test, curve, spend]
    kinds = [kind for name in ju.__all__ if hasattr(kind := getattr(ju, name), "table")]
    assert {*kinds} == {*map(type, with_text + others)}


def test_a_long_table_is_cut_short():
    page = parsed(ju.Curve(np.arange(1000.0), np.arange(1000.0)))
    assert (len(page.find("table/tbody")), page.find("p").text) == (60, "... and 940 more")


def test_balance_is_each_features_correlation_with_the_lever(key):
    sales, ads = campaign(change=lambda d, rng: d.assign(b=d.b + d.k / 4))
    diagnosis = ju.diagnose(key, build(sales, ads))
    assert list(diagnosis.balance) == ["a", "b", "c"]
    for name, found in diagnosis.balance.items():
        assert found.value == pytest.approx(-sales[name].corr(sales.k), abs=0.003)
        assert found.std_error == pytest.approx(len(sales) ** -0.5, rel=0.05)
    assert diagnosis.balance["b"].upper < 0
    assert repr(diagnosis).split("correlation with lever")[1].splitlines()[1].split()[0] == "b"


def test_a_feature_of_whole_strata_differs_only_as_the_tables_do():
    sales, rulings = (f.assign(b=f.year**2) for f in courts(years=3))
    data = within_courts(sales, rulings, "year", features=["a", "b"])
    spread = np.sqrt((sales.b.var() + rulings.b.var()) / 2)
    wanted = abs(sales.b.mean() - rulings.b.mean()) / spread
    assert imbalance(data)["b"] == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
def test_balance_is_within_the_strata_and_a_panels_effects(key):
    sales, rulings = (
        f.assign(a=f.a + 20 * f.groupby("court").rate.transform("mean")) for f in courts()
    )
    within, across = (
        ju.diagnose(key, within_courts(sales, rulings, strata)).balance["a"]
        for strata in ("court", None)
    )
    assert within.lower < 0 < within.upper
    assert across.value > 0.2
    sales = shoppers()[0].assign(a=lambda d: d.a + (d.k < 8) + d.week / 5)
    steady, moved = (
        ju.diagnose(key, with_exact_rates(frame)).balance["a"]
        for frame in (sales, sales.assign(a=sales.a + sales.rate))
    )
    assert steady.lower < 0 < steady.upper
    assert moved.lower > 0
