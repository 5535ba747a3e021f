"""Regions of very different sizes, with their earlier sales as the control."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from jaxuplift.reference import two_stage
from tests.helpers import real_file, reference_table, warns


def data_of(regions, controls=("before",)):
    spend = ju.cells(regions[["geo", "cost"]], rate="cost")
    sales = regions.drop(columns="cost")
    return ju.from_frames(sales, spend, "sales", population="geo", controls=list(controls))


def least_squares(regions, controls=("before",)):
    outcomes = reference_table(regions, "sales", controls, "geo")
    return two_stage(outcomes, reference_table(regions, "cost", population="geo"))


def experiment(seed):
    """Half of 60 regions get a budget that follows their size. It returns 3."""
    rng = np.random.default_rng(seed)
    before = 1000 * rng.lognormal(0, 1.2, 60)
    cost = 0.05 * before * (rng.permutation(60) % 2)
    sales = 1.1 * before + np.sqrt(before) * rng.normal(size=60) + 3 * cost
    return pd.DataFrame({"geo": range(60), "before": before, "cost": cost, "sales": sales})


def test_a_skewed_control_gives_least_squares_with_its_hc3_error(key):
    regions = experiment(0)
    data, design = ju.cross_fit(key, data_of(regions)), regions[["cost", "before"]].assign(one=1)
    solver = np.linalg.pinv(design)
    hat = design.to_numpy() @ solver
    residual = regions.sales - hat @ regions.sales
    spread = ju.diagnose(key, data).population_spread
    error = np.sqrt(solver[0] ** 2 @ ((residual / (1 - np.diag(hat))) ** 2 + spread**2))
    found = ju.average_uplift(key, data)
    assert found.value == pytest.approx(least_squares(regions)[0], abs=0.05 * error)
    assert found.std_error == pytest.approx(error, rel=0.02)
    freedom = np.sum(solver[0] ** 2) ** 2 / np.sum(solver[0] ** 4) - 1  # a few regions decide it
    assert found.upper - found.value == pytest.approx(stats.t.ppf(0.975, freedom) * error, rel=0.02)
    weighted = ju.average_uplift(key, data, target="gap-weighted")
    assert weighted[:4] == pytest.approx(found[:4], abs=0.05 * error)


def test_the_lift_is_that_slope_times_the_cost(key):
    regions = experiment(0)
    data = ju.cross_fit(key, data_of(regions))
    average, total = ju.average_uplift(key, data), ju.lift(key, data).total
    assert total[:4] == pytest.approx(regions.cost.sum() * np.array(average[:4]), rel=0.01)


def test_two_controls_that_nearly_agree_are_both_adjusted_for(key):
    regions, growth = experiment(1), np.random.default_rng(2).normal(size=60)
    growth = growth + 0.01 * regions.cost
    regions = regions.assign(later=regions.before + 3 * growth, sales=regions.sales + 100 * growth)
    value, error = least_squares(regions, ("before", "later"))
    found = ju.average_uplift(key, data_of(regions, ("before", "later")))
    assert found.value == pytest.approx(value, abs=0.1 * error)
    assert abs(least_squares(regions)[0] - value) > 3 * error


def test_a_report_passed_as_treatment_rows_is_pointed_to_cells(key):
    sales, spend = (experiment(0).drop(columns=name) for name in ("cost", "sales"))
    with warns(r"one treatment row.*cells\(rate=\)"):
        found = ju.average_uplift(
            key, ju.from_frames(sales, spend, "sales", "cost", "geo", dose=True)
        )
    assert np.isinf(found.upper)


def test_googles_geo_experiment(key):
    days = pd.read_csv(real_file("geos.csv"), parse_dates=["date"])
    tested = days[days.date.between("2015-02-16", "2015-03-15")]
    regions = tested.groupby("geo")[["sales", "cost"]].mean()
    before = days[days.date < "2015-02-16"].groupby("geo").sales.mean()
    regions = regions.assign(before=before).reset_index()
    assert least_squares(regions)[0] == pytest.approx(2.96, abs=0.005)
    data = ju.cross_fit(key, data_of(regions))
    assert ju.average_uplift(key, data).value == pytest.approx(2.96, abs=0.02)
    assert float(ju.fit(key, data).report.average) == pytest.approx(2.96, abs=0.02)


@pytest.mark.release
def test_intervals_cover_where_the_plain_sandwich_does_not(key):
    draws = [*map(experiment, range(400))]
    found = [ju.average_uplift(key, data_of(regions)) for regions in draws]
    chance = 3 * (0.95 * 0.05 / len(draws)) ** 0.5
    assert np.mean([e.lower < 3 < e.upper for e in found]) == pytest.approx(0.95, abs=chance)
    plain = np.array([*map(least_squares, draws)])
    assert np.mean(np.abs(plain[:, 0] - 3) < 1.96 * plain[:, 1]) < 0.95 - chance
