"""Answers from many populations, doses and several treatments."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxuplift as ju
from tests.helpers import (
    build,
    campaign,
    covers,
    jit_once,
    labels,
    real_file,
    rmse,
    small_study,
    study,
    textbook_error,
    warns,
    within,
)


@pytest.fixture(scope="module")
def shocked(key):
    draw = small_study(shocks=0.5).draw(0)
    return draw, ju.cross_fit(key, labels(draw))


def test_many_populations_give_the_uplift_and_agree(key, regions):
    draw, data = regions
    assert rmse(ju.fit(key, data), draw) < 0.4 * draw.uplift_test.std()
    assert within(ju.average_uplift(key, data), draw.average, textbook_error(data))
    diagnosis = ju.diagnose(key, data)
    assert diagnosis.agreement > 0.01
    assert diagnosis.standouts == ()
    _, t, k = draw.treatments
    np.testing.assert_allclose(diagnosis.table()["rate"], np.bincount(k, t) / np.bincount(k), 1e-5)


def test_two_populations_cannot_be_tested(key, fitted):
    assert ju.diagnose(key, fitted).agreement is None


def test_effects_of_the_populations_own_widen_the_error_to_that_of_their_means(
    key, regions, shocked
):
    draw, data = shocked
    diagnosis, k = ju.diagnose(key, data), draw.outcomes.population
    assert diagnosis.agreement < 1e-6
    assert diagnosis.population_spread == pytest.approx(0.5, rel=3 / 58**0.5)
    rates = np.bincount(k, draw.hidden_rates) / np.bincount(k)
    wanted = diagnosis.population_spread / (rates.std() * 30**0.5)
    assert ju.average_uplift(key, data).std_error == pytest.approx(wanted, rel=0.2)
    assert ju.average_uplift(key, regions[1]).std_error < wanted / 3
    widths = [
        np.ptp(ju.predict_interval(ju.fit(key, d), draw.x_test), 0) for _, d in (shocked, regions)
    ]
    assert widths[0].mean() > 1.7 * widths[1].mean()


def test_the_population_as_the_cluster_does_not_count_its_effect_twice(key, shocked):
    draw, data = shocked
    clustered = ju.separate_labels(*draw[:2], clusters=[table.population for table in draw[:2]])
    found, wanted = (ju.average_uplift(key, d).std_error for d in (clustered, data))
    assert found == pytest.approx(wanted, rel=0.25)


def test_a_population_that_stands_out_is_named(key, regions):
    (x, y, k), treatments = regions[0][:2]
    diagnosis = ju.diagnose(key, ju.separate_labels((x, y + (k == 7), k), treatments))
    assert diagnosis.standouts == (7,)
    assert "[7] stand out" in str(diagnosis)


def test_columns_of_whole_populations_do_not_absorb_the_lever(key, regions):
    draw, plain = regions
    described = np.random.default_rng(0).normal(size=(30, 2))
    (x, y, k), (x_t, t, k_t) = ((np.column_stack([x, described[k]]), v, k) for x, v, k in draw[:2])
    average = ju.average_uplift(key, ju.separate_labels((x, y + x[:, -1], k), (x_t, t, k_t)))
    assert within(average, draw.average, textbook_error(plain))
    assert average.std_error < 1.2 * ju.average_uplift(key, plain).std_error


@pytest.mark.slow
def test_thin_populations_are_not_biased_as_their_plain_means_would_be(key):
    draw = study("thin", populations=1000, rows=(20_000, 5000)).draw(0)
    average = ju.average_uplift(key, labels(draw))
    (_, y, k), (_, t, k_t) = draw[:2]
    plugged_in = np.polyfit((np.bincount(k_t, t) / np.bincount(k_t))[k], y, 1)[0]
    error = textbook_error(labels(draw)) * draw.average / plugged_in  # undoing the bias costs that
    assert within(average, draw.average, error)
    assert not within(average, plugged_in, error)


def test_a_dose_has_an_uplift_per_unit_whatever_the_unit(key):
    draw = study("dose", populations=30, rows=(6000, 4500)).draw(0)
    x, t, k = draw.treatments
    first, second = (
        ju.average_uplift(key, ju.separate_labels(draw.outcomes, (x, unit * t, k), dose=True))
        for unit in (1, 1024)
    )
    assert within(first, draw.average, textbook_error(ju.separate_labels(*draw[:2], dose=True)))
    np.testing.assert_allclose(first[:4], 1024 * np.array(second[:4]), rtol=1e-3)


def test_arms_are_estimated_apart_and_by_name(key, arms):
    draw, data = arms
    assert data.encoding.treatments == ("call", "card")
    averages, model = ju.average_uplift(key, data), ju.fit(key, data)
    assert all(map(within, averages.values(), draw.average, errors := textbook_error(data)))
    assert rmse(model, draw) < 0.5 * draw.uplift_test.std()
    lower, upper = ju.predict_interval(model, draw.x_test)
    assert np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.85
    assert ju.evaluate(key, model, data)["card"].auuc_gain.lower > 0
    assert ju.compare(key, model, lambda x: x[:, [5, 5]], data)["call"].lower > 0
    groups = ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0)
    assert pd.DataFrame(groups.table()).treatment.tolist() == ["call", "call", "card", "card"]
    assert within(ju.linear_projection(key, data, ["x0"])["call"]["x0"], -0.7, errors[0])
    assert ju.sensitivity(key, data, 0.1)["card"].lower < averages["card"].lower


@pytest.mark.slow
def test_treatments_that_move_together_are_named_and_the_other_is_estimated(key):
    draw = study(
        "channels", populations=30, rows=(9000, 4500), rates=lambda x, a: a[:, [0, 1, 1]]
    ).draw(0)
    data = ju.cross_fit(key, labels(draw))
    with warns("uplift of 't[12]' is not identified"):
        averages = ju.average_uplift(key, data)
    assert ju.diagnose(key, data).unidentified == ("t1", "t2")
    assert within(averages["t0"], draw.average[0], textbook_error(data)[0])
    assert [np.isfinite(average.upper) for average in averages.values()] == [True, False, False]


@pytest.mark.release
@pytest.mark.parametrize("name", ["waves", "thresholds"])
@pytest.mark.filterwarnings("ignore:.*the policies barely differ")
def test_large_populations_may_each_follow_a_rule_of_their_own(key, name):
    draw = study(name).draw(100)
    assert rmse(ju.fit(key, labels(draw)), draw) < 0.2 * draw.uplift_test.std()


@pytest.mark.release
def test_fit_is_pure_with_many_populations_and_treatments(key):
    draw = study("arms", populations=5, rows=(3000, 1500)).draw(0)
    data = labels(draw)

    def predictions(key, data):
        return ju.predict(ju.fit(key, data), draw.x_test)

    found = jit_once(jax.vmap(predictions, (0, None)))(jax.random.split(key), data)
    assert np.std(found[1] - predictions(jax.random.split(key)[1], data)) < 0.03


@pytest.mark.slow
def test_hillstroms_three_arms_in_three_waves(key):
    trial = pd.read_csv(real_file("hillstrom.csv.gz")).drop(columns=["conversion", "spend"])
    men, women = "Mens E-Mail", "Womens E-Mail"
    waves = [{men: a, women: b} for a, b in ((0.8, 0.1), (0.1, 0.8), (0.1, 0.1))]
    data = ju.split_trial(key, trial, "visit", "segment", waves, untreated="No E-Mail")
    data = ju.cross_fit(key, data)
    averages = ju.average_uplift(key, data, level=0.99)
    for arm, effect in ((men, 0.0766), (women, 0.0452)):
        assert 0 < averages[arm].lower < effect < averages[arm].upper
    policy = ju.choose_policy(ju.fit(key, data), trial, cost={men: 0.03, women: 0.01})
    assert policy.treat.sum(axis=1).max() == 1
    assert policy.treat.mean(axis=0).min() > 0.05


def three_regions(seed, spread, **options):
    rng, region = np.random.default_rng(seed), np.arange(600) % 3
    y = (
        rng.normal(0, spread, 3)[region]
        + rng.binomial(1, 0.1 + 0.4 * region)
        + rng.normal(size=600)
    )
    reach = ju.cells(pd.DataFrame({"k": range(3), "reach": [0.1, 0.5, 0.9]}), rate="reach")
    sales = pd.DataFrame({"k": region, "y": y})
    return sales, ju.from_frames(sales, reach, "y", population="k", **options)


@pytest.mark.parametrize("spread", [0, 0.5])
def test_one_population_to_spare_has_one_degree_of_freedom_unless_rows_were_assigned(key, spread):
    sales, data = three_regions(0, spread)
    found, by_lot = (
        ju.average_uplift(key, d) for d in (data, three_regions(0, spread, assigned="rows")[1])
    )
    assert found.upper - found.value == pytest.approx(12.706 * found.std_error, rel=1e-3)
    line = stats.linregress(0.1 + 0.4 * sales.k, sales.y)
    assert by_lot.value == pytest.approx(line.slope, abs=0.01)
    assert by_lot.upper - by_lot.value == pytest.approx(1.96 * line.stderr, rel=0.05)
    ends = re.search(r'1 degree.*; (\S+) to (\S+) with assigned="rows"', repr(found)).groups()
    assert [*map(float, ends)] == pytest.approx(by_lot[2:4], abs=0.005)
    assert "degree" not in repr(by_lot)
    assert 'pass assigned="rows"' in repr(ju.lift(key, data))


@pytest.mark.release
def test_three_regions_with_effects_of_their_own_are_covered(key):
    def covered(**options):
        draws = (three_regions(seed, 0.15, **options)[1] for seed in range(200))
        return np.mean([covers(ju.average_uplift(key, data), 1) for data in draws])

    assert covered() > 0.92
    assert covered(assigned="rows") < 0.8


def test_an_average_without_a_population_says_so(key):
    sales, ads = campaign(count=30, rates=lambda d: 0.03 * d.k)
    with warns("on one side only"):
        data = build(sales, ads[ads.k != 29], features=[])
    assert ju.average_uplift(key, data).target == "trimmed rows"


@pytest.mark.parametrize("events", [0, 2])
def test_few_events_give_agresti_and_caffos_error(key, events):
    sales = pd.DataFrame(
        {"k": np.arange(1000) // 500, "y": 1.0 * (np.arange(1000) >= 1000 - events)}
    )
    reach = ju.cells(pd.DataFrame({"k": [0, 1], "reach": [0.0, 1.0]}), rate="reach")
    with warns(f"only {events} event"):
        found = ju.average_uplift(key, ju.from_frames(sales, reach, "y", population="k"))
    assert found.std_error == pytest.approx((events + 2) ** 0.5 / 500, rel=0.02)
    assert found.upper > (events + 2.5) / 500


def test_what_is_not_identified_has_no_standard_error_and_treats_nobody(key):
    sales, ads = campaign(rates=lambda d: 0.5 + 0 * d.k, uplift=lambda d: 5)
    with warns("not identified"):
        data = ju.cross_fit(key, build(sales, ads))
        model, average = ju.fit(key, data), ju.average_uplift(key, data)
    assert average.std_error == np.inf
    for options in ({}, {"top_share": 0.5}):
        with warns("gives that to nobody"):
            policy = ju.choose_policy(model, sales, **options)
        assert not policy.treat.any()
        assert not policy.apply(sales).any()
