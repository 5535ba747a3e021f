"""Labels and text as people really save them."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxuplift as ju
from tests.helpers import build, campaign, warns

SALES, ADS = campaign()
EMAILS = ADS.assign(t=np.where(ADS.t, "email", "none"))
DAYS = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(4000) % 365, "D")


def both(**columns):
    return SALES.assign(**columns), ADS.assign(**columns)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(["a", "b"], ["A ", "B"]), ([1, 2], ["1", "2.0"]), (["é", "z"], ["e\u0301", "Z"])],
)
def test_populations_match_whatever_their_case_or_type(ours, theirs):
    found = build(SALES.assign(k=np.array(ours)[SALES.k]), ADS.assign(k=np.array(theirs)[ADS.k]))
    same = np.asarray(found.outcomes.population)[0] == SALES.k[0]
    np.testing.assert_array_equal(found.treatments.population, ADS.k if same else 1 - ADS.k)


def test_a_small_population_on_one_side_is_dropped_and_a_large_one_is_refused():
    sales, ads = campaign(count=40, rates=lambda d: d.k / 40)
    with warns(r"\[7\] are on one side only"):
        assert len(build(sales, ads[ads.k != 7]).encoding.populations) == 39
    with pytest.raises(ValueError, match=r"Without a match: \[0, 1, 2, 3\]"):
        build(sales, ads[ads.k > 3])


def test_three_treatment_values_get_both_remedies():
    with pytest.raises(ValueError, match=r"\[0, 1, 2\].*dose=True.*untreated="):
        build(SALES, ADS.assign(t=ADS.index % 3))


def test_too_many_populations_or_treatments_are_refused():
    x, k = np.zeros(10_001), np.arange(10_001)
    with pytest.raises(ValueError, match=r"10,001 populations.*limit"):
        ju.separate_labels((x, x, k), (x, k % 2, k))
    with pytest.raises(ValueError, match=r"11 treatments.*limit"):
        ju.separate_labels((x, x, k % 2), (x, np.zeros((10_001, 11)), k % 2))


def test_a_label_that_the_first_data_lacked_is_refused():
    first = build(SALES, EMAILS, treated="email")
    with pytest.raises(ValueError, match=r"new label.*'sms'"):
        build(None, EMAILS.replace("none", "sms"), encoding=first.encoding)


@pytest.mark.parametrize(("other", "treated"), [("none", "none"), ("sms", "email")])
def test_moments_that_disagree_on_the_labels_do_not_merge(other, treated):
    parts = (
        build(None, EMAILS, treated="email"),
        build(None, EMAILS.replace("none", other), treated=treated),
    )
    with pytest.raises(ValueError, match="differ in their treatments"):
        ju.merge(*(ju.moments(part, ju.ConstantBasis()) for part in parts))


def test_a_level_that_one_table_lacks_is_reported():
    with warns("column 'vip', the level"):
        build(
            SALES.assign(vip=np.where(SALES.a > 0, "Y", "N")),
            ADS.assign(vip=np.where(ADS.a > 0, "yes", "no")),
        )


def test_a_weight_that_is_spelled_differently_is_refused():
    with pytest.raises(ValueError, match=r"Rename \['Weight '\]"):
        build(SALES.assign(weight=1.0), ADS.assign(**{"Weight ": 2.0}), weight="weight")


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ"])
def test_iso_dates_that_were_read_as_text_are_dates(form):
    found, wanted = (build(*both(day=days)) for days in (DAYS.strftime(form), DAYS))
    np.testing.assert_array_equal(found.outcomes.x, wanted.outcomes.x)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (DAYS.strftime("%d/%m/%Y"), "looks like dates.*Parse"),
        (DAYS.strftime("%b %d, %Y"), "looks like dates.*Parse"),
        ((18 + np.arange(4000) % 60).astype(str), "looks like whole numbers.*Read it as numbers"),
    ],
)
def test_text_that_is_something_else_is_reported(column, message):
    with warns(f"'odd' is text that {message}"):
        build(*both(odd=column))


def test_every_table_of_arrow_and_polars_is_read():
    def odd(frame):
        city = np.where(frame.a > 0, "Oslo", "Rome")
        wait = pd.to_timedelta(frame.index % 9, "D")
        return frame.assign(city=city, wait=wait, big=2**60 + 2**50 * (frame.index % 5))

    sales, ads = odd(SALES), odd(ADS)
    wanted = build(sales, ads)
    for convert in (
        pa.RecordBatch.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"big": pl.Int128}),
        lambda frame: pl.from_pandas(frame).to_arrow(compat_level=pl.CompatLevel.newest()),
    ):
        shuffled = convert(sales[sales.columns[::-1]])
        np.testing.assert_array_equal(wanted.encoding.features(shuffled), wanted.outcomes.x)
        assert wanted.encoding.features(shuffled[:0]).shape == (0, 7)
        np.testing.assert_array_equal(
            build(convert(sales), convert(ads)).outcomes.x, wanted.outcomes.x
        )


def test_many_levels_take_little_more_memory_than_their_flags():
    tables = both(shop=[f"shop {i % 1000}" for i in range(4000)])
    tracemalloc.start()
    data = build(*tables)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * 2 * data.outcomes.x.nbytes
