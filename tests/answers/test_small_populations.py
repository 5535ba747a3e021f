"""Noisy rates bias the textbook estimate towards zero. They must not bias ours."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju

COUNT = 2000


def tables(followed):
    """The small populations hold most outcome rows, and the rates follow the column s so much."""
    rng = np.random.default_rng(0)
    s, people = rng.uniform(-1, 1, COUNT), rng.integers(4, 40, COUNT)
    rate = 0.5 + followed * s + rng.uniform(-0.2, 0.2, COUNT)
    k = np.append(range(COUNT), rng.choice(COUNT, 15_000, p=people**-1.0 / np.sum(people**-1.0)))
    y = followed * s[k] + rng.binomial(1, rate[k]) + 0.2 * rng.normal(size=len(k))
    treated = np.repeat(range(COUNT), people)
    ads = pd.DataFrame({"k": treated, "s": s[treated], "t": rng.binomial(1, rate[treated])})
    return pd.DataFrame({"k": k, "s": s[k], "y": y}), ads


@pytest.mark.slow
@pytest.mark.parametrize("route", ["rows", "counts"])
@pytest.mark.parametrize("column", ["none", "shared", "the outcomes'"])
def test_the_uplift_of_1_is_found(key, route, column):
    sales, ads = tables(0.3 * (column != "none"))
    controls = ["s"] * (column != "none")
    plugged_in = sales[controls].assign(one=1, rate=ads.groupby("k").t.mean()[sales.k].to_numpy())
    keys, options = ["k", *["s"] * (column == "shared")], {"features": [], "controls": controls}
    if route == "rows":
        data = ju.from_frames(sales, ads[[*keys, "t"]], "y", "t", "k", **options)
    else:
        report = ads.groupby(keys, as_index=False).t.agg(["sum", "size"])
        data = ju.from_frames(
            sales, ju.cells(report, "sum", "size"), "y", population="k", **options
        )
    data = ju.cross_fit(key, data)
    found = ju.average_uplift(key, data)
    assert ju.fit(key, data).report.average == pytest.approx(found.value, abs=found.std_error / 4)
    assert found.std_error < 0.1
    weighted = ju.average_uplift(key, data, target="gap-weighted")  # with no x, the same ratio
    assert found[:2] == pytest.approx(weighted[:2], rel=0.02)
    assert abs(found.value - 1) < 3 * found.std_error
    assert np.linalg.lstsq(plugged_in, sales.y)[0][-1] < 0.6


def test_clusters_that_cut_across_the_populations_and_do_nothing_change_nothing(key):
    sales, ads = (frame.assign(week=np.arange(len(frame)) % 50) for frame in tables(0))
    plain, found = (
        ju.average_uplift(key, ju.from_frames(sales, ads, "y", "t", "k", [], cluster=cluster))
        for cluster in (None, "week")
    )
    assert found.value == pytest.approx(plain.value, abs=plain.std_error / 4)
    assert found.std_error == pytest.approx(plain.std_error, rel=0.2)
