"""Where the data cannot tell, and whatever else voids the numbers."""

import warnings

import numpy as np
import pytest

import jaxuplift as ju
from tests.helpers import build, campaign, geos, panel_of, real_file, textbook_error, warns, within


def segment(d, rng):
    return d.assign(c=d.c > 0.5)


def check_the_segment_is_left_out(key, sales, ads, side, cause):
    error, data = textbook_error(build(sales[~sales.c], ads[~ads.c])), build(sales, side)
    data = ju.cross_fit(key, data)
    with warns(f"{cause}.*marked by.*'c'"):
        average, model = ju.average_uplift(key, data), ju.fit(key, data)
    assert average.target == "trimmed rows"
    assert average.share == pytest.approx(1 - sales.c.mean(), abs=0.02)
    assert f"trimmed rows ({100 * average.share:.1f}% of all)" in str(average)
    assert within(average, 1, error)
    unbounded = np.isinf(ju.predict_interval(model, sales)[1])
    assert np.mean(unbounded == sales.c) > 0.98
    assert np.isfinite(ju.predict(model, sales)).all()
    assert np.mean(ju.diagnose(key, data).identified_rows != sales.c) > 0.98


@pytest.mark.parametrize("count", [2, 6])
def test_a_segment_with_one_population_leaves_the_target(key, count):
    sales, ads = campaign(
        uplift=lambda d: 1 + 2 * d.c,
        rates=lambda d: 0.8 - 0.6 * d.k / (count - 1),
        change=lambda d, rng: segment(d, rng).assign(k=d.k * (d.c <= 0.5)),
        count=count,
    )
    check_the_segment_is_left_out(key, sales, ads, ads, "populations do not overlap")


@pytest.mark.parametrize("by_file", [False, True])
def test_a_segment_that_the_treatment_side_lacks_leaves_the_target(key, by_file):
    sales, ads = campaign(uplift=lambda d: 1 + 2 * d.c, change=segment)
    side = ju.fit_rates(key, build(None, ads[~ads.c])) if by_file else ads[~ads.c]
    check_the_segment_is_left_out(key, sales, ads, side, "treatment side has no data")


@pytest.mark.parametrize(
    "column", [lambda d, rng: 10 * d.k, lambda d, rng: 1000 * (d.k + rng.random(len(d)))]
)
def test_a_feature_that_gives_away_the_population_is_named(key, column):
    data = build(*campaign(change=lambda d, rng: d.assign(number=column(d, rng))))
    with warns(r"not identified.*\['number'\] give away"):
        assert np.isinf(ju.average_uplift(key, data).upper)


def test_a_dominant_weight_is_reported(key):
    sales, ads = campaign()
    with warns("outcomes hold most of the weight"):
        ju.fit(key, build(sales.assign(w=np.where(sales.index == 7, 100, 1)), ads, weight="w"))
    with pytest.raises(ValueError, match=r"treatments hold most of the weight.*Cap"):
        ju.fit(key, build(sales, ads.assign(w=np.where(ads.index == 7, 100, 1)), weight="w"))


def test_with_no_event_a_model_has_an_interval_and_a_panel_is_refused(key):
    sales, ads = campaign()
    with warns("only 0 event"):
        model = ju.fit(key, build(sales.assign(y=0.0), ads))
    assert np.all(ju.predict_interval(model, sales)[1] > 2 / (0.6 * 2000))
    with pytest.raises(ValueError, match=r"only 0 event.*control regions"):
        ju.lift(key, panel_of(geos().assign(sales=0.0)))


@pytest.mark.parametrize("events", [0, 5])
def test_an_outcome_with_few_events_is_reported(key, events):
    sales, ads = campaign()
    with warns(f"only {events} event"):
        ju.average_uplift(key, build(sales.assign(y=sales.index < events), ads))


def test_an_average_of_a_flag_stays_within_its_range(key):
    sales, ads = campaign(rates=lambda d: 0.6 - 0.2 * d.k)
    average = ju.average_uplift(key, build(sales.assign(y=(sales.k == 0) & (sales.a > 0)), ads))
    assert -1 <= average.lower <= average.value <= average.upper <= 1


def test_every_warning_points_at_the_callers_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        ju.fit_minimax(build(*campaign(0, rates=lambda d: 0.5)), ju.ConstantBasis())
        ju.fit_minimax(build(*campaign(1, rates=lambda d: 0.5)), ju.ConstantBasis())
    assert len({warning.lineno for warning in caught if warning.filename == __file__}) == 2


def test_a_penalty_that_swamps_the_gap_is_reported():
    with warns("ridge_f shrinks the answer by about [45]"):
        ju.fit_minimax(build(*campaign()), ju.ConstantBasis(), 0.36, adjust=False)


def shopper(shift):
    def columns(d, rng):
        return d.assign(b=3 * (d.b + shift * d.k))

    return columns


def test_a_control_cuts_the_error_and_is_not_needed_to_predict(key):
    sales, ads = campaign(uplift=lambda d: 0.2, change=shopper(0))
    ads = ads.drop(columns="b")
    data = ju.cross_fit(key, build(sales, ads, controls=["b"]))
    controlled, plain = (ju.average_uplift(key, d) for d in (data, build(sales, ads)))
    assert plain.std_error / controlled.std_error == pytest.approx(10**0.5, rel=0.1)
    assert ju.predict(ju.fit(key, data), ads).shape == (4000,)


def test_an_interval_spans_what_a_column_of_the_outcomes_alone_may_have_aimed(key):
    sales, ads = campaign(
        uplift=lambda d: 3, rates=lambda d: 0.5 * (d.k == 0) + 0.5 * (d.b > 0), change=shopper(0.5)
    )
    with warns(r"\['b'\], which only the outcomes have, predict the lever"):
        found = ju.average_uplift(key, build(sales, ads.drop(columns="b"), controls=["b"]))
    assert found.lower < 3 < found.value - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hillstrom", "welfare"])
def test_a_real_trial_raises_no_alarm(key, name):
    from benchmarks.problems import trials

    trial = getattr(trials, name)(real_file(f"{name}.csv.gz").parent)
    data = ju.separate_labels(*trials.split(trial, 0)[:2])
    assert ju.average_uplift(key, data).target == "all rows"
    assert ju.diagnose(key, data).warnings == ()


@pytest.mark.parametrize("role", ["features", "extra_features", "controls"])
def test_a_column_is_to_be_left_out_of_the_argument_that_lists_it(key, role):
    sales, ads = campaign()
    sales = sales.assign(size=3.0 * sales.k, note=[f"n{i}" for i in sales.index])
    ads = ads.assign(size=3.0 * ads.k, note=sales.note) if role == "features" else ads
    with pytest.raises(ValueError, match=f"Leave it out of {role}="):
        build(sales, ads, **{role: ["note"]})
    with warns(f"'size'.* leave them out of {role}="):
        ju.average_uplift(key, build(sales, ads, **{"features": [], role: ["size"]}))
