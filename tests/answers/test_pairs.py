"""Panels whose regions share their shocks in pairs or groups."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from tests.helpers import covers, geos, is_near, panel_of, real_file


def grouped(seed=0, members=2, strata=15, tested=None, walk=0.05, late=0.0, even=False):
    """One geo of each of the first `tested` strata gets a budget. A stratum wanders as a whole.

    `late` is a shock to the tested strata that begins with the test.
    """
    tested = tested or strata
    panel = geos(seed, shape=(members * strata, 20), tested=tested)
    rng = np.random.default_rng([seed, 26])
    pair = panel.geo % strata
    walks = rng.normal(0, walk, (strata, 20)).cumsum(axis=1)[pair, panel.week]
    walks = walks + late * (pair < tested) * (panel.week >= 14)
    size = panel.groupby("geo").base.transform("mean")
    to_even = size.groupby(pair).transform("first") / size if even else 1
    cost = to_even * panel.cost
    return panel.assign(
        pair=pair, cost=cost, sales=to_even * (panel.base + size * walks) + 3 * cost
    )


@pytest.mark.parametrize("even", [True, False])
def test_pairs_take_out_what_they_share(key, even):
    panel = grouped(even=even)
    paired, plain = (ju.lift(key, panel_of(panel, strata=s)).per_unit for s in ("pair", None))
    assert is_near(paired, 3, plain.std_error)


def test_a_shock_that_the_past_never_showed_is_taken_out_too(key):
    panel = grouped(members=4, strata=8, tested=4, walk=0, late=0.1, even=True)
    assert is_near(ju.lift(key, panel_of(panel, strata="pair")).per_unit, 3, 0.3)
    assert not covers(ju.lift(key, panel_of(panel)).per_unit, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"walk": 0},
        {"strata": 5},
        {"members": 6, "strata": 5},
        {"members": 4, "strata": 8, "tested": 2},
    ],
    ids=str,
)
def test_the_interval_covers(key, options):
    lifts = [ju.lift(key, panel_of(grouped(seed, **options), strata="pair")) for seed in range(60)]
    assert np.mean([covers(lift.per_unit, 3) for lift in lifts]) >= 0.88
    assert np.mean([covers(lift.per_unit, 5) for lift in lifts]) < 0.5


def test_a_control_that_lacks_a_week_only_widens_the_interval(key):
    panel = grouped(even=True)
    panel = panel[(panel.geo != 16) | (panel.week != 17)]
    assert is_near(ju.lift(key, panel_of(panel, strata="pair", absent="missing")).per_unit, 3, 0.3)


def test_strata_that_cannot_work_are_refused():
    panel = grouped()
    with pytest.raises(ValueError, match=r"stratum\(s\) \[0\] of 'pair' have no control"):
        panel_of(panel.assign(pair=panel.pair.where(panel.geo != 15, 1)), strata="pair")
    with pytest.raises(ValueError, match=r"one value for each region.*\[3\]"):
        panel_of(
            panel.assign(pair=panel.pair.where((panel.geo != 3) | (panel.week > 5), 1)),
            strata="pair",
        )
    with pytest.raises(ValueError, match="Only one stratum"):
        panel_of(grouped(strata=2, tested=1), strata="pair")


@pytest.mark.slow
def test_googles_paired_example(key):
    """Trimmed Match gives 0.212 for its four weeks."""
    rows = pd.read_csv(real_file("pairs.csv.gz"), parse_dates=["date"])
    rows["test"] = (rows.date >= "2020-11-04") & (rows.assignment == 1)
    spend = ju.cells(rows[["date", "geo", "cost"]], rate="cost")
    place = {"population": "geo", "period": "date", "strata": "pair", "tested": "test"}
    data = ju.from_frames(rows.drop(columns="cost"), spend, "response", **place)
    per_unit = ju.lift(key, data, until="2020-12-01").per_unit
    assert covers(per_unit, 0.212)
    assert per_unit.std_error < 0.2
