"""Strata and joint populations as users type them, and as they mistype them."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from jaxuplift.data import checks
from tests.helpers import build, courts, warns, within_courts

OUTCOMES, TREATMENTS = courts(shape=(30, 2), rows=(1200, 2400), years=2)


def assert_same_codes(found, wanted):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_each_stratum_gets_its_role():
    tables = [
        table.assign(state=table.court // 10, day=np.arange(len(table)) % 397)
        for table in (OUTCOMES, TREATMENTS)
    ]
    found = within_courts(*tables, ["state", "court", "year", "day"]).encoding.strata
    assert [stratum.role for stratum in found] == ["redundant", "nested", "crossed", "additive"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda c: c + 10, lambda c: c + 10.0),
        (lambda c: c + 10, lambda c: (c + 10).astype(str).astype("category")),
        (lambda c: c.map("Court {:02}".format), lambda c: c.map(" court {:02}".format)),
        (lambda c: pd.to_datetime(c, unit="D"), lambda c: pd.to_datetime(c, unit="D").dt.date),
    ],
)
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.from_pandas])
def test_a_stratum_may_have_any_type_and_spelling(ours, theirs, frame):
    tables = (
        OUTCOMES.assign(court=ours(OUTCOMES.court)),
        TREATMENTS.assign(court=theirs(TREATMENTS.court)),
    )
    assert_same_codes(within_courts(*map(frame, tables)), within_courts(OUTCOMES, TREATMENTS))


def test_arrays_take_strata_too():
    tables = [(t[["a"]], t[label], t.k) for t, label in ((OUTCOMES, "y"), (TREATMENTS, "t"))]
    wanted = within_courts(OUTCOMES, TREATMENTS, ["court", "year"])
    named = OUTCOMES[["court", "year"]], TREATMENTS[["year", "court"]]
    plain = [table[["court", "year"]].to_numpy() for table in (OUTCOMES, TREATMENTS)]
    for strata in named, plain:
        assert_same_codes(ju.separate_labels(*tables, strata=strata), wanted)
    with pytest.raises(ValueError, match="one array for each"):
        ju.separate_labels(*tables, strata=OUTCOMES.court)
    with pytest.raises(ValueError, match="pass strata="):
        ju.separate_labels(*tables, encoding=ju.separate_labels(*tables, strata=plain).encoding)


def test_several_columns_make_one_population():
    treatments = TREATMENTS.assign(seat=1.0 * TREATMENTS.seat)
    data = ju.from_frames(OUTCOMES, treatments, "y", "t", ["court", "seat"], ["a"])
    labels = np.array(data.encoding.populations)[data.treatments.population]
    assert labels.tolist() == [f"{k // 2} / {k % 2}" for k in TREATMENTS.k]


def test_the_parts_of_a_population_cannot_run_together():
    parts = pd.DataFrame({"p": ["a / b", "a"] * 4, "q": ["c", "b / c"] * 4, "t": [0, 1] * 4})
    data = ju.from_frames(None, parts, treatment="t", population=["p", "q"], features=[])
    assert len(data.encoding.populations) == 2


def test_a_stratum_is_a_feature_only_if_it_is_listed():
    tables = OUTCOMES[["k", "court", "a", "y"]], TREATMENTS[["k", "court", "a", "t"]]
    assert build(*tables, strata="court").encoding.names == ("a",)
    assert within_courts(*tables, features=["a", "court"]).encoding.names == ("a", "court")


def test_a_later_table_takes_the_strata_of_its_encoding():
    data = within_courts(OUTCOMES, TREATMENTS)
    assert_same_codes(build(OUTCOMES, TREATMENTS, encoding=data.encoding), data)
    with pytest.raises(ValueError, match=r"strata= is \['year'\], but .* have \['court'\]"):
        build(OUTCOMES, TREATMENTS, encoding=data.encoding, strata="year")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(court=d.court.mask(d.index == 7)), "'court' of the treatments.*empty"),
        (lambda d: d.drop(columns="court"), "treatments.*'court'"),
        (lambda d: d.assign(court=d.court + 10), "the same 'court' levels"),
        (lambda d: d.assign(t=d.court % 2), "leave no variation.*the same rates"),
    ],
)
def test_a_bad_stratum_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        within_courts(OUTCOMES, change(TREATMENTS))


def test_strata_that_each_hold_one_population_are_refused():
    with pytest.raises(ValueError, match=r"leave no variation.*each lies within one population"):
        within_courts(OUTCOMES, TREATMENTS, "k")


def test_a_rare_level_that_one_table_lacks_is_dropped():
    outcomes = OUTCOMES.assign(court=OUTCOMES.court.mask(OUTCOMES.index < 5, 99))
    with warns(r"'court' level\(s\) \[99\] are on one side only"):
        data = within_courts(outcomes, TREATMENTS)
    assert np.count_nonzero(data.outcomes.weight) == len(outcomes) - 5


def test_a_file_pools_a_population_over_strata_in_which_it_has_few_rows(key):
    data = within_courts(None, TREATMENTS, ["court", "year"])
    before, after = (own.encoding.strata[1].role for own in (data, ju.fit_rates(key, data)))
    assert (before, after) == ("crossed", "additive")


def test_the_limits_are_refused(monkeypatch):
    tables = [
        t.assign(**{f"s{j}": t.court % (j + 2) for j in range(9)}) for t in (OUTCOMES, TREATMENTS)
    ]
    with pytest.raises(ValueError, match="columns of strata"):
        within_courts(*tables, [f"s{j}" for j in range(9)])
    monkeypatch.setattr(checks, "MAX_STRATUM_LEVELS", 29)
    with pytest.raises(ValueError, match="'court' levels"):
        within_courts(OUTCOMES, TREATMENTS)


def test_a_column_of_too_many_levels_is_pointed_to_strata():
    def with_units(count):
        return [
            t.assign(unit=[f"u{i % count}" for i in range(len(t))]) for t in (OUTCOMES, TREATMENTS)
        ]

    with pytest.raises(ValueError, match=r"'unit' looks like an identifier.*strata="):
        build(*with_units(1100), features=[], controls=["unit"])


def test_levels_that_differ_in_a_late_decimal_stay_apart():
    sales, ads = (table.assign(court=6037206.01 + table.court / 100) for table in courts())
    assert len(within_courts(sales, ads).encoding.strata[0].levels) == sales.court.nunique()


def test_decimal_levels_match_whichever_precision_holds_them():
    sales, ads = (table.assign(court=(1 + table.court) / 3) for table in courts())
    data = within_courts(sales, ads.astype({"court": "float32"}))
    assert len(data.encoding.strata[0].levels) == sales.court.nunique()
    assert all(np.all(table.weight) for table in data.tables().values())


def test_levels_that_the_tables_number_differently_are_named():
    sales, ads = courts()
    with pytest.raises(ValueError, match="one level of 'court', but the two tables"):
        within_courts(sales, ads.assign(court=(ads.court + 1) % ads.court.nunique()))
