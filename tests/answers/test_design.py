"""Planning a geo test from its history."""

import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from jaxuplift.designs.panel.planning.forecast import forecast
from jaxuplift.designs.panel.planning.search import Wanted, best_set
from tests.helpers import covers, geos, panel_of, unloaded

HISTORY = geos(tested=0)[["geo", "week", "sales"]]


def design(history=HISTORY, seed=0, **options):
    options = {"periods": 4} | options
    return ju.design(jax.random.key(seed), history, "sales", "geo", "week", **options)


def market(seed, regions=60, weeks=40, unevenness=0.7):
    """Some geos are much noisier than others. Tails are heavy, and half share a random walk."""
    rng = np.random.default_rng([seed, 27])
    size = rng.lognormal(6, 0.5, (regions, 1))
    noise = rng.lognormal(-4, unevenness, (regions, 1)) * rng.standard_t(5, (regions, weeks))
    shared = (np.arange(regions) % 2)[:, None] * rng.normal(0, 0.005, weeks).cumsum()
    sales = size * (1 + 0.2 * np.sin(np.arange(weeks) / 3) + noise + shared)
    places = pd.DataFrame(np.indices(sales.shape).reshape(2, -1).T, columns=["geo", "week"])
    return places.assign(sales=sales.ravel())


def lift_in(key, panel, tested, lift=0.0):
    on = panel.geo.isin(tested) & (panel.week >= panel.week.max() - 3)
    return ju.lift(key, panel_of(panel.assign(cost=1.0 * on, sales=panel.sales * (1 + lift * on))))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The placebo test fails")
@pytest.mark.parametrize(("unevenness", "most"), [(0.7, 0.7), (0.0, 1.2)])
def test_the_promise_holds_on_later_periods(key, unevenness, most):
    """With even noise there is only luck to select, and the promise must not count on it."""
    draws = []
    for seed in range(40):
        panel = market(seed, unevenness=unevenness)
        test = design(panel[panel.week < 36], share=0.2)
        lift = lift_in(key, panel, test.tested, test.detectable)
        by_lot = lift_in(key, panel, range(12)).relative.value
        error = lift.relative.value - test.detectable
        draws.append(
            [
                error,
                by_lot,
                test.std_error,
                covers(lift.relative, test.detectable),
                lift.p_value < 0.05,
            ]
        )
    error, by_lot, promised, covered, found = np.array(draws).T
    assert np.linalg.norm(error) < most * np.linalg.norm(by_lot)
    assert 0.75 < np.linalg.norm(promised) / np.linalg.norm(error) < 1.35
    assert covered.mean() >= 0.85
    assert 0.65 <= found.mean() <= 0.95


def test_the_forecast_of_white_noise_is_that_of_a_difference_in_differences():
    outcome = 100 + np.random.default_rng(0).normal(size=(400, 40))
    expected = forecast(outcome, np.ones(outcome.shape, bool), 10)
    wanted = (100 + 100**2 / 300) * (10 + 10**2 / 40)
    assert expected.total_variance(np.arange(400) < 100) == pytest.approx(wanted, rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_trying_every_set_does(seed):
    outcome = market(seed, regions=12).sales.to_numpy().reshape(12, -1)
    expected = forecast(outcome, np.ones(outcome.shape, bool), 4)
    shares = expected.outcome / expected.outcome.sum()
    nobody = np.zeros(12, bool)
    found = best_set(expected, shares, Wanted(None, 4, nobody, nobody, 2), np.random.default_rng(0))
    sets = (np.isin(np.arange(12), one) for one in itertools.combinations(range(12), 4))
    assert expected.relative_error(found) <= 1.02 * min(map(expected.relative_error, sets))


def test_a_share_and_the_constraints_are_met():
    test = design(share=0.3, include=[5], exclude=range(20, 30))
    sales = HISTORY.groupby("geo").sales.sum()
    assert test.share == pytest.approx(sales[test.tested].sum() / sales.sum(), rel=1e-4)
    assert 0.27 <= test.share <= 0.33
    assert 5 in test.tested
    assert max(test.tested) < 20
    assert design(include=["7", 3]).tested == [3, 7]


def test_each_size_and_length_is_a_candidate():
    test = design(regions=[3, 8], periods=[2, 6])
    table = pd.DataFrame(test.table())
    assert [*zip(table.regions, table.periods, strict=True)] == [(3, 2), (3, 6), (8, 2), (8, 6)]
    assert test.detectable == table.detectable.min()
    assert design(regions=3, periods=6).tested == table.tested[1]
    ax = ju.plot_power(test)
    assert len(ax.get_legend().get_texts()) == 4
    plt.close(ax.figure)
    assert test.power_at(test.detectable) == pytest.approx(0.8, abs=1e-3)
    assert test.power_at(0) <= 0.05 + 1e-9


def test_the_budget_buys_the_detectable_lift_in_tiers():
    test = design(regions=9, tiers=[1, 2, 4], per_unit=3)
    recent = HISTORY[HISTORY.week >= 16].groupby("geo").sales.sum()[test.tested]
    assert 3 * test.budget == pytest.approx(test.detectable * recent.sum(), rel=1e-4)
    tiers, spend = pd.Series(test.tiers), pd.Series(test.spend)
    assert spend.sum() == pytest.approx(test.budget)
    assert np.ptp(spend / recent / tiers) < 1e-4 * np.mean(spend / recent)
    by_size = tiers[recent.sort_values().index].to_numpy().reshape(3, 3)
    assert np.all(np.sort(by_size, axis=1) == [1, 2, 4])
    assert design(regions=9).budget is None


def test_units_engines_dates_and_single_sales_give_the_same_plan():
    wanted = design(share=0.2)
    halves = [HISTORY.assign(sales=HISTORY.sales * part) for part in (0.25, 0.75)]
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * HISTORY.week, "D")).astype(str)
    for history in (
        HISTORY.assign(sales=HISTORY.sales * 1e-9),
        pl.from_pandas(HISTORY.sample(frac=1, random_state=0)),
        HISTORY.assign(week=dates),
        pd.concat([*halves, *(half.assign(sales=0.0) for half in halves)]),
    ):
        test = design(history, share=0.2)
        assert (test.tested, test.std_error) == (
            wanted.tested,
            pytest.approx(wanted.std_error, rel=0.01),
        )


@pytest.mark.parametrize("length", [1, 2, 16])
def test_four_periods_more_than_the_test_are_enough(length):
    test = design(HISTORY[HISTORY.week < length + 4], share=0.2, periods=length)
    assert 0.001 < test.std_error < 0.02


def test_regions_whose_records_have_ended_or_only_begun_are_not_tested():
    best = design(regions=4).tested
    ended = (HISTORY.geo == best[0]) & (HISTORY.week > 12)
    new = (HISTORY.geo == best[1]) & (HISTORY.week < 18)
    assert not {*best[:2]} & {*design(HISTORY[~ended & ~new], regions=4).tested}
    with pytest.raises(ValueError, match="without recent records"):
        design(HISTORY[~ended], include=best)


def test_gaps_that_may_be_zeros_and_matter_are_refused():
    rng = np.random.default_rng(0)
    sparse = HISTORY.assign(sales=rng.choice([0, 1, 1, 1.1], len(HISTORY)))
    with pytest.raises(ValueError, match="absent=0"):
        design(
            sparse[sparse.sales > 0].assign(sales=lambda d: np.where(d.index == 7, 2, 1)), regions=5
        )
    full, exported = (
        design(sparse, regions=5),
        design(sparse[sparse.sales > 0], regions=5, absent=0),
    )
    assert exported.std_error == pytest.approx(full.std_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0.2, "periods": 17}, "too short: it has 20 periods, and a test of 17 needs 21"),
        ({"share": 0.001}, "No set of regions has share=0.001.*nearest holds"),
        ({"share": 0.1, "include": range(10)}, "include= hold .* already"),
        ({"share": 0.8, "exclude": range(20)}, "outside exclude= hold only"),
        ({"share": 20}, "share"),
        ({"regions": 2, "include": [1, 2, 3]}, "include= has 3"),
        ({"regions": 28}, "At most 27 of the 30"),
        ({"regions": 1}, "too few"),
        ({"regions": 2, "tiers": [1, 2, 4]}, "one for each of its tiers"),
        ({"regions": 4, "include": [1], "exclude": [1]}, r"\[1\] of include= are also in exclude="),
        ({"include": ["Oslo"]}, r"lacks: \['Oslo'\]"),
        ({"share": 0.2, "regions": 4}, "not both"),
        ({}, "Say how much"),
        ({"share": 0.2, "periods": 0}, "periods"),
        ({"share": 0.2, "per_unit": 0}, "per_unit"),
        ({"share": 0.2, "history": pd.concat([HISTORY, HISTORY])}, "duplicate rows"),
        ({"share": 0.2, "history": HISTORY.assign(sales=5.0)}, "never varies"),
        ({"share": 0.2, "history": unloaded(HISTORY)}, "^design does not take a table that is not"),
    ],
)
def test_a_request_that_cannot_be_met_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        design(**options)


def test_plan_points_to_design():
    with pytest.raises(ValueError, match="not for panels"):
        ju.plan(HISTORY, HISTORY, [0, 1], uplift=1, noise=1)
