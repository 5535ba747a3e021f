"""`fit` and the answers on customers by region and week."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from tests.helpers import build, geos, panel_of, report_of, shoppers, warns, with_exact_rates

POINTS = pd.DataFrame({"a": np.linspace(-1.5, 1.5, 31)})
# Of a difference in differences of unit shocks, in 24 of 72 regions and 4 of 10 weeks. The
# controls' part grows by 0.73 for reaching the tested regions' level.
ERROR_OF_SHOCKS = np.sqrt((1 / 24 + 1.73 / 48) * (1 / 4 + 1 / 6)) / 0.7


def error_of(model):
    return np.sqrt(np.mean((ju.predict(model, POINTS) - (1 + POINTS.a.to_numpy())) ** 2))


def is_near(estimate, truth, at_most):
    return abs(estimate.value - truth) < 3.5 * estimate.std_error < 3.5 * at_most


@pytest.fixture(scope="module")
def launched(key):
    sales, _ = shoppers()
    return sales, ju.cross_fit(key, with_exact_rates(sales))


def test_the_uplift_is_found_although_regions_and_weeks_have_slopes_of_their_own(key, launched):
    sales, data = launched
    model = ju.fit(key, data)
    lower, upper = ju.predict_interval(model, POINTS)
    assert error_of(model) < 0.1
    assert np.all((lower < 1 + POINTS.a.to_numpy()) & (1 + POINTS.a.to_numpy() < upper))
    assert np.mean(upper - lower) < 0.6
    assert is_near(ju.linear_projection(key, data)["a"], 1, 0.07)
    assert (
        error_of(ju.fit(key, with_exact_rates(sales[sales.week == 8], period=None, features=[])))
        > 0.3
    )


def test_tested_regions_may_have_another_mix_of_people(key):
    """The weeks' slopes then look like an effect, and the lift per unit is not the average."""
    sales, _ = shoppers()
    sales = sales.assign(y=sales.y + 0.2 * sales.week * sales.a)
    sales = sales[(sales.k >= 8) | (sales.a > -0.5) | (np.arange(len(sales)) % 4 == 0)]
    data = ju.cross_fit(key, with_exact_rates(sales, rows="fixed"))
    average, lift = ju.average_uplift(key, data), ju.lift(key, data)
    assert is_near(average, 1 + sales.a.mean(), 0.1)
    assert is_near(ju.linear_projection(key, data)["a"], 1, 0.1)
    assert is_near(lift.total, sales.effect.sum(), 80)
    assert lift.per_unit.value - average.value == pytest.approx(
        sales.a[sales.k < 8].mean() - sales.a.mean(), abs=0.06
    )
    assert lift == ju.lift(key, with_exact_rates(sales, rows="fixed"))


def test_the_errors_are_those_of_the_regions_and_not_of_the_rows(key):
    data = ju.cross_fit(key, with_exact_rates(shoppers(shock=1.0, shape=(72, 10))[0]))
    error = ERROR_OF_SHOCKS
    average = ju.average_uplift(key, data)  # above, it also spans the choice of large regions
    assert average.value - average.lower == pytest.approx(2 * error, rel=0.35)
    lower, upper = ju.predict_interval(ju.fit(key, data), POINTS)
    assert np.min(upper - lower) > 2.5 * error
    groups = ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0)
    assert groups[0].value - groups[0].lower == pytest.approx(2 * error, rel=0.35)
    assert groups.p_value < 1e-4  # the shocks cancel in the difference


def test_a_shock_to_one_segment_of_a_region_counts_too(key):
    sales, _ = shoppers(uplift=lambda d: 1, shape=(72, 10))
    shocks = np.random.default_rng(0).normal(size=(72, 10))[sales.k, sales.week]
    data = ju.cross_fit(key, with_exact_rates(sales.assign(y=sales.y + shocks * sales.a)))
    error = ERROR_OF_SHOCKS
    assert ju.linear_projection(key, data)["a"].std_error == pytest.approx(error, rel=0.35)


def test_by_region_gives_the_tested_ones(key):
    panel = geos(uplift=0)
    data = ju.cross_fit(key, panel_of(panel.assign(sales=panel.base + panel.geo * panel.cost)))
    regions = ju.average_uplift(key, data, by="geo")
    assert [*regions] == [*range(8)]
    assert all(is_near(estimate, geo, 0.3) for geo, estimate in regions.items())
    assert regions.p_value < 1e-4
    assert ju.average_uplift(key, data, by=panel.geo) == regions
    assert [*ju.average_uplift(key, data, by="week")] == [*range(14, 20)]
    assert ju.average_uplift(key, panel_of(geos()), by="geo").p_value > 0.01


def test_a_column_of_the_regions_may_be_a_feature(key):
    panel = geos(shape=(40, 20), tested=16, uplift=0).eval("urban = geo % 2")
    panel = panel.assign(sales=panel.base + (2 + 2 * panel.urban) * panel.cost)
    data = ju.cross_fit(key, panel_of(panel, extra_features=["urban"]))
    groups = ju.average_uplift(key, data, by="urban")
    assert is_near(groups[0], 2, 0.15)
    assert is_near(groups[1], 4, 0.15)
    assert is_near(ju.linear_projection(key, data)["urban"], 2, 0.3)
    assert np.asarray(ju.predict(ju.fit(key, data), [0, 1])) == pytest.approx([2, 4], abs=0.3)


def targeted(d):
    return (0.2 + 0.6 * (d.a > 0)) * (d.k < 8) * (d.week >= 6)


def always_on(d):
    return d.budget * (0.6 + 1.2 * (d.a > 0))


@pytest.mark.parametrize("rate", [targeted, always_on])
@pytest.mark.slow
def test_treatment_rows_and_their_file_know_who_was_reached_within_a_cell(key, tmp_path, rate):
    sales, ads = shoppers(rate=rate, uplift=lambda d: 2 + 2 * (d.a > 0), rows=24_000)
    ju.save(tmp_path / "rates.npz", ju.fit_rates(key, build(None, ads, period="week")))
    file = ju.load(tmp_path / "rates.npz")
    for data in (build(sales, ads, period="week"), build(sales, file)):
        data = ju.cross_fit(key, data)
        groups = ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0)
        assert is_near(groups[0], 2, 0.4)
        assert is_near(groups[1], 4, 0.25)
        assert is_near(ju.lift(key, data).total, sales.effect.sum(), 0.06 * sales.effect.sum())


def test_a_reports_bands_have_their_own_rates_and_its_file_gives_the_same(key):
    sales, _ = shoppers(rate=targeted, uplift=lambda d: 2 + 2 * (d.a > 0))
    sales = sales.assign(band=np.where(sales.a > 0, "high", "low"))
    report = report_of(sales, ["band"])
    file = ju.fit_rates(key, build(None, report, period="week"))
    rows, filed = (
        ju.average_uplift(key, build(sales, side, period="week", controls=["a"]), by="band")
        for side in (report, file)
    )
    assert is_near(rows["low"], 2, 0.4)
    assert is_near(rows["high"], 4, 0.2)
    assert filed["low"][:4] == pytest.approx(rows["low"][:4], 1e-3)


def test_the_noise_of_few_treatment_rows_does_not_flatten_an_always_on_budget(key):
    sales, ads = shoppers(
        rate=lambda d: 2 * d.budget, uplift=lambda d: 2, shape=(60, 40), rows=12_000
    )
    data = ju.cross_fit(key, build(sales, ads, period="week", features=[]))
    assert is_near(ju.average_uplift(key, data), 2, 0.2)
    assert ju.diagnose(key, data).two_stage.upper < 1.4


def test_the_rates_noise_is_in_the_return_but_not_in_the_total(key):
    sales, ads = shoppers(uplift=lambda d: 10, rows=24_000)
    ads = ads.groupby(["k", "week"]).head(8)
    found = ju.lift(key, build(sales, ads, period="week", features=[]))
    assert found.total.std_error < 0.01 * found.total.value
    error = 10 / 0.7 * np.sqrt(0.7 * 0.3 * (1 / 256 + 1 / 3200))
    assert found.per_unit.std_error == pytest.approx(error, rel=0.3)


def test_a_launch_that_few_treatment_rows_show_needs_its_marks(key):
    sales, ads = shoppers(rate=targeted)
    with pytest.raises(ValueError, match=r"seen late.*tested="):
        ju.lift(key, build(sales, ads[:600], period="week", features=[]))
    marked = sales.assign(test=sales.rate > 0)
    with warns("no treatment row"):
        found = ju.lift(key, build(marked, ads[:600], period="week", features=[], tested="test"))
    assert found.total.target == "trimmed rows"


def test_a_holdout_has_customers_of_every_cell_and_scores_a_policy(key, launched):
    train, holdout = ju.split(key, launched[1])
    assert len(holdout.outcomes.x) == 0.3 * 12_000
    assert np.all(np.bincount(holdout.outcomes.population) == 150)
    model, holdout = ju.fit(key, train), ju.cross_fit(key, holdout)
    assert is_near(ju.evaluate(key, model, holdout).auuc_gain, 1 / (2 * np.pi**0.5), 0.04)
    policy = ju.choose_policy(model, POINTS, cost=1)
    assert is_near(ju.evaluate_policy(key, policy, holdout), (2 * np.pi) ** -0.5, 0.08)
    # The controls' weights add up to the tested regions', and a few of them are negative.
    assert 2 / 0.7 < ju.sensitivity(key, holdout, 0.1).reach < 3 / 0.7


def test_a_holdout_of_totals_has_whole_regions_of_both_kinds(key):
    train, holdout = ju.split(key, panel_of(geos(tested=10)))
    regions = [set(np.asarray(part.outcomes.population).tolist()) for part in (train, holdout)]
    assert not regions[0] & regions[1]
    assert (len(regions[1]), len(regions[1] & {*range(10)})) == (9, 3)
    assert is_near(ju.lift(key, train).per_unit, 3, 0.2)


def test_the_diagnosis_has_the_placebo_and_two_way_fixed_effects(key, launched):
    sales, data = launched
    found = ju.diagnose(key, data)
    assert found.placebo == ju.lift(key, data).placebo
    assert found.identified
    assert found.warnings == ()
    assert "placebo test" in repr(found)
    design = np.column_stack([sales.rate, sales.a, np.eye(24)[sales.k], np.eye(10)[sales.week]])
    solver = np.linalg.pinv(design)
    pulls = np.bincount(sales.k, solver[0] * (sales.y - design @ (solver @ sales.y)))
    assert found.two_stage[:2] == pytest.approx([solver[0] @ sales.y, np.linalg.norm(pulls)], 1e-3)
    assert found.populations.lever[:, 0] == pytest.approx([0.7] * 8 + [0] * 16, abs=0.01)


def test_the_closed_form_takes_a_residualized_panel(key, launched):
    model = ju.fit_minimax(
        ju.residualize(key, launched[1]), ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
    )
    assert np.asarray(model.alpha) == pytest.approx([1, 1], abs=0.2)


def test_what_a_panel_cannot_do_is_refused(key, launched):
    with pytest.raises(ValueError, match="Fitting a panel runs on the host"):
        jax.jit(ju.fit)(key, launched[1])
    with pytest.raises(ValueError, match=r"lift\(...\).per_unit"):
        ju.average_uplift(key, launched[1], target="gap-weighted")


@pytest.mark.parametrize(
    "roles",
    [{}, {"strata": "week"}, {"controls": ["week"]}, {"population": ["geo", "week"]}],
    ids=str,
)
def test_a_panel_passed_as_a_plain_report_is_pointed_to_period(key, roles):
    def average(panel):
        spend, sales = (
            ju.cells(panel[["geo", "week", "cost"]], rate="cost"),
            panel.drop(columns="cost"),
        )
        return ju.average_uplift(
            key, ju.from_frames(sales, spend, "sales", **{"population": "geo"} | roles)
        )

    panel = geos(shape=(40, 12), tested=20, launch=8)
    with pytest.raises(ValueError, match="as period="):
        average(panel)
    with warnings.catch_warnings(record=True) as caught:  # equal budgets, drawn at random
        warnings.simplefilter("always")
        average(panel.assign(cost=20 * (panel.cost > 0)))
    assert not any("period=" in str(warning.message) for warning in caught)


def test_a_huge_control_region_does_not_hide_that_budgets_follow_size(key):
    panel = geos(shape=(40, 12), tested=20, launch=8)
    panel["sales"] *= 1 + 30 * (panel.geo == 39)
    spend = ju.cells(panel[["geo", "week", "cost"]], rate="cost")
    with pytest.raises(ValueError, match="as period="):
        ju.average_uplift(key, ju.from_frames(panel, spend, "sales", population="geo"))
