import numpy as np
import pytest
from scipy import stats

import jaxuplift as ju
from tests.helpers import build, campaign, warns


def stores(count):
    return campaign(change=lambda d, rng: d.assign(store=rng.integers(count, size=len(d))))


@pytest.fixture(scope="module")
def forty(key):
    sales, ads = stores(40)
    return sales, ju.cross_fit(key, build(sales, ads, cluster="store"))


def test_a_holdout_counts_its_own_clusters(key):
    _, holdout = ju.split(key, build(*stores(10), cluster="store"))
    average = ju.average_uplift(key, holdout)
    quantile = (average.upper - average.lower) / (2 * average.std_error)
    assert quantile == pytest.approx(stats.t.ppf(0.975, 2))


def test_a_group_of_few_clusters_keeps_its_gap(key, forty):
    sales, data = forty
    groups = ju.average_uplift(key, data, by=sales.store // 4)
    assert {group.target for group in groups.values()} == {"all rows"}
    assert np.median([group.upper - group.lower for group in groups.values()]) < 1.6


def test_a_group_of_one_cluster_has_no_standard_error(key, forty):
    sales, data = forty
    with warns("too few clusters"):
        groups = ju.average_uplift(key, data, by=sales.store == 7)
    assert groups[0].std_error < groups[1].std_error == np.inf


@pytest.mark.parametrize(
    "spell",
    [
        lambda weeks: weeks.astype("M8[us]"),
        lambda weeks: weeks.astype("M8[D]").astype(str),
        lambda weeks: weeks.astype("M8[D]").tolist(),
    ],
)
def test_one_week_is_one_cluster_however_it_is_held(spell):
    sales, ads = campaign()
    weeks = (np.datetime64("2026-01-05") + (np.arange(4000) % 10).astype("m8[W]")).astype("M8[ns]")
    data = build(sales.assign(week=weeks), ads.assign(week=spell(weeks)), cluster="week")
    assert data.clusters == 10
