"""Clustered errors, groups, projections and plans, against the reference's digits."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from jaxuplift.reference import two_stage
from tests.helpers import build, campaign, reference_table

STORES = 150


def reference(sales, ads, clustered=False):
    tables = reference_table(sales, "y"), reference_table(ads, "t")
    clusters = [sales.store.to_numpy(), ads.store.to_numpy()] if clustered else None
    return np.array(two_stage(*tables, clusters=clusters))


@pytest.fixture(scope="module")
def stores():
    """Each store belongs to one population, and moves both its rate and its outcomes."""
    own = np.random.default_rng(1).uniform(-0.18, 0.18, (2, STORES))

    def in_stores(d, rng):
        store = rng.integers(STORES, size=len(d))
        return d.assign(store=store, k=store % 2, b=own[1, store], c=1 * (d.c > 0.4))

    return campaign(
        uplift=lambda d: 4 + d.c,
        rates=lambda d: 0.8 - 0.6 * d.k + own[0, d.store],
        change=in_stores,
    )


def test_clusters_that_span_the_tables_give_the_references_error(key, stores):
    value, error = reference(*stores, clustered=True)
    found = ju.average_uplift(key, build(*stores, features=[], cluster="store"))
    assert found.value == pytest.approx(value, abs=0.05 * error)
    assert found.std_error == pytest.approx(error * (STORES / (STORES - 1)) ** 0.5, rel=0.01)
    # A store's rate moves both tables, and so cancels. Taken as two stores, it would count twice.
    sales, ads = stores
    assert reference(sales, ads.assign(store=ads.store + STORES), clustered=True)[1] > 1.3 * error


def test_the_test_of_two_clustered_groups_is_that_of_their_slope(key, stores):
    data = ju.cross_fit(key, build(*stores, features=["c"], cluster="store"))
    slope, groups = ju.linear_projection(key, data)["c"], ju.average_uplift(key, data, by="c")
    wanted = 2 * stats.t.sf(abs(slope.value) / slope.std_error, STORES - 1)
    assert groups.p_value == pytest.approx(wanted, rel=0.02)


def test_a_projection_on_a_flag_is_the_line_through_two_wald_ratios(key):
    sales, ads = campaign(
        uplift=lambda d: 1 + d.c, change=lambda d, rng: d.assign(b=0, c=2 + (d.c > 0.4))
    )
    low, high = (reference(sales[sales.c == c], ads[ads.c == c]) for c in (2, 3))
    line = ju.linear_projection(key, build(sales, ads, features=["c"]))
    for term, (a, b) in {"intercept": (3, -2), "c": (-1, 1)}.items():
        error = np.hypot(a * low[1], b * high[1])
        assert line[term].value == pytest.approx(a * low[0] + b * high[0], abs=0.15 * error)
        assert line[term].std_error == pytest.approx(error, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flags", "arms"])
@pytest.mark.parametrize("spread", [0.0, 0.3])
def test_a_plan_is_the_references_error_on_tables_with_exactly_its_moments(kind, spread):
    rates = np.array([[0.1, 0.2], [0.6, 0.1], [0.2, 0.7], [0.3, 0.3]])
    rates = rates if kind == "arms" else rates[:, :1]
    shares, uplift = np.array([1, 2, 3, 4]), np.array([2.0, -1.0])[: rates.shape[1]]

    def table(times):
        counts = np.round(times * shares[:, None] * np.c_[1 - rates.sum(axis=1), rates]).astype(int)
        k, arm = np.divmod(np.repeat(range(counts.size), counts.ravel()), counts.shape[1])
        return np.zeros((len(k), 0)), np.eye(counts.shape[1])[arm, 1:], k

    x, t, k = table(200)
    y = t @ uplift + 1.5 * (-1) ** np.arange(len(k))
    error = two_stage((x, y, k), table(50), spread=spread)[1]
    design = ju.plan(
        2000, 500, rates[:, None], uplift=uplift, noise=1.5, spread=spread, shares=shares, kind=kind
    )
    np.testing.assert_allclose(design.std_error, error, rtol=1e-3)


def test_a_negative_average_breaks_down_where_its_bound_reaches_zero(key):
    data = ju.cross_fit(key, build(*campaign(uplift=lambda d: -1), features=[]))
    found = ju.sensitivity(key, data)
    assert found.breakdown == pytest.approx(-found.average.upper * 0.6, rel=0.05)  # the gap is 0.6
    assert ju.sensitivity(key, data, found.breakdown).upper == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_groups_need_memory_for_themselves_plus_the_clusters(key):
    groups, clusters = 200, 8000
    sales, ads = campaign()
    sales, ads = sales.assign(store=range(4000)), ads.assign(store=range(4000, clusters))
    data = ju.cross_fit(key, build(sales, ads, features=["a"], cluster="store"))
    tracemalloc.start()
    found = ju.average_uplift(key, data, by=pd.qcut(sales.a, groups, labels=False))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < found.p_value < 1
    assert peak < 8 * groups * clusters / 2
