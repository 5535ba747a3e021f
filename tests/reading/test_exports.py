"""Reports as platforms export them. Each must give the rates of the clean one, or say why not."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from tests.helpers import warns

AGES = ["18-34", "35-54", "55+"]
REGIONS = ["east", "holdout", "north", "south"]
CLEAN = pd.DataFrame([(k, age) for k in REGIONS for age in AGES], columns=["region", "age"]).assign(
    reached=[0, 300, 900, 0, 0, 0, 100, 500, 600, 400, 900, 1600],
    people=[1000, 2000, 3000, 1500, 1500, 2000, 500, 1000, 1500, 2000, 1800, 2200],
)
# One customer in a hundred people, so that the shop's shares are the census's.
SALES = CLEAN.loc[CLEAN.index.repeat(CLEAN.people // 100), ["region", "age"]].assign(y=1.0)
BY_REGION = CLEAN.groupby("region")[["reached", "people"]].sum()
REGION_RATES = (BY_REGION.reached / BY_REGION.people)[SALES.region].to_numpy()
CELL_RATES = (CLEAN.reached / CLEAN.people)[SALES.index].to_numpy()


def read(report, sales=SALES, *, bands=None, unlisted=None, **options):
    reach = ju.cells(report, "reached", "people", bands=bands, unlisted=unlisted)
    return ju.from_frames(sales, reach, "y", population="region", **options)


def rates(data):
    """At each outcome row, with NaN where it has no cell."""
    cell = np.asarray(data.table_of("outcomes").cell)
    return np.where(cell >= 0, np.asarray(data.treatments.label)[cell], np.nan)


def assert_rates(data, wanted):
    np.testing.assert_allclose(rates(data), wanted, rtol=1e-6, atol=1e-9)


def test_bands_are_added_up_whether_or_not_the_outcomes_have_them():
    by_hand = read(BY_REGION.reset_index())
    for found in read(CLEAN, SALES.drop(columns="age"), bands="age"), read(CLEAN, bands=["age"]):
        assert_rates(found, REGION_RATES)
        np.testing.assert_allclose(found.treatments.noise, by_hand.treatments.noise, rtol=1e-6)
    assert read(CLEAN, bands="age", extra_features=["age"]).encoding.shared_names == ()
    assert_rates(read(CLEAN), CELL_RATES)


def test_the_rates_of_bands_are_weighted_by_their_people():
    report = CLEAN.assign(share=CLEAN.reached / CLEAN.people)
    reach = ju.cells(report, rate="share", out_of="people", bands="age")
    assert_rates(ju.from_frames(SALES, reach, "y", population="region"), REGION_RATES)
    with pytest.raises(ValueError, match="bands= needs out_of="):
        ju.cells(report, rate="share", bands="age")


def test_the_noise_of_bands_adds_up():
    reach = ju.cells(CLEAN, "reached", "people", noise=20, bands="age")
    by_hand = ju.cells(BY_REGION.reset_index(), "reached", "people", noise=20 * 3**0.5)
    found, wanted = (
        ju.from_frames(None, side, population="region", features=[]) for side in (reach, by_hand)
    )
    np.testing.assert_allclose(found.treatments.noise, wanted.treatments.noise, rtol=1e-6)


def test_a_band_cannot_also_be_a_feature():
    with pytest.raises(ValueError, match=r"'age'.*extra_features="):
        read(CLEAN, bands="age", features=["age"])


def test_another_column_that_splits_a_cell_is_refused_by_name():
    days = pd.concat([CLEAN.assign(day=day, account="ours") for day in ("Mon", "Tue")])
    days = days.assign(clicks=range(24), y=range(24), status=["on"] * 20 + ["paused"] * 4)
    with pytest.raises(
        ValueError, match=r"region='east', age='18-34'\..*bands=\['day'\]"
    ) as caught:
        read(days)
    assert "clicks" not in str(caught.value)
    assert "account" not in str(caught.value)
    with pytest.raises(ValueError, match=r"differ in \['day'\]"):
        read(days, bands="age")


def with_unknown(label="Unknown", people=np.nan):
    """The platform could not tell the age of a quarter of those whom it reached."""
    unknown = (BY_REGION[["reached"]] // 4).reset_index().assign(age=label, people=people)
    return pd.concat([CLEAN.assign(reached=CLEAN.reached * 3 // 4), unknown], ignore_index=True)


@pytest.mark.parametrize(
    "report", [with_unknown(), with_unknown("AGE_UNDETERMINED"), with_unknown("Unbekannt", 0)]
)
def test_people_of_an_unknown_band_count_where_the_bands_are_added_up(report):
    assert_rates(read(report, features=[]), REGION_RATES)
    assert_rates(read(report, SALES.drop(columns="age"), bands="age"), REGION_RATES)


def test_people_of_an_unknown_band_are_shared_among_the_bands_that_are_features():
    assert_rates(read(with_unknown()), CELL_RATES)


def test_people_who_cannot_be_counted_are_named_with_their_share():
    with pytest.raises(ValueError, match=r"25.0% of its 'reached'.*'Total: all'.*remove them"):
        read(with_unknown("Total: all"), features=[])
    nowhere = pd.DataFrame({"region": ["Unknown"], "age": "55+", "reached": 5300})
    with pytest.raises(ValueError, match=r"50.0% of its 'reached'.*region='Unknown'"):
        read(pd.concat([CLEAN, nowhere]), bands="age")


def test_a_sum_with_a_suppressed_part_is_not_known():
    report = CLEAN.assign(reached=CLEAN.reached.mask(CLEAN.index == 0))
    with warns("22.6% of its 'reached'.*'east', age='18-34'.*unlisted=0"), warns("30.0% of all"):
        found = read(report, features=[])
    assert_rates(found, np.where(SALES.region == "east", np.nan, REGION_RATES))
    with pytest.raises(ValueError, match="blank or suppressed"):
        read(CLEAN.assign(reached=CLEAN.reached.mask(CLEAN.age == "18-34")), bands="age")


DELIVERED = CLEAN[CLEAN.reached > 0]
BLANK = CLEAN.assign(reached=CLEAN.reached.replace(0, np.nan))


@pytest.mark.parametrize("report", [DELIVERED, BLANK, BLANK.assign(people=DELIVERED.people)])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_unlisted_cells_have_the_declared_value(report, library):
    data = read(library(report), unlisted=0)
    assert_rates(data, CELL_RATES)
    assert data.encoding == read(CLEAN).encoding
    assert_rates(read(library(report), unlisted=0, features=[]), REGION_RATES)
    held = (SALES.region == "holdout").to_numpy()
    assert_rates(read(report, SALES[held], unlisted=0, encoding=data.encoding), CELL_RATES[held])


def test_an_unlisted_cell_is_a_listed_zero():
    even = CLEAN.assign(people=3000)
    found, wanted = read(even[even.reached > 0], unlisted=0), read(even)
    ours, theirs = (np.asarray(data.outcomes.cell) for data in (found, wanted))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a[ours], b[theirs], rtol=1e-6),
        *(data.treatments for data in (found, wanted)),
    )


def test_unlisted_may_be_another_count_or_rate():
    assert_rates(read(BLANK, unlisted=5), (BLANK.reached.fillna(5) / CLEAN.people)[SALES.index])
    with warns("30.0% of all.*'holdout'"):  # an absent count has nothing to be divided by
        read(DELIVERED, unlisted=5)
    spend = ju.cells(DELIVERED.drop(columns="people"), rate="reached", unlisted=7)
    found = ju.from_frames(SALES, spend, "y", population="region")
    assert_rates(found, CLEAN.reached.replace(0, 7)[SALES.index])


def test_without_unlisted_the_missing_populations_are_named():
    told = r"no rate for the population\(s\) \['holdout'\].*unlisted=0"
    for report in DELIVERED, BLANK:
        with warns(f"30.0% of all.*{told}"):
            assert_rates(read(report), np.where(CELL_RATES > 0, CELL_RATES, np.nan))
    with pytest.raises(ValueError, match=told):
        read(BY_REGION.loc[["east"]].reset_index(), SALES[SALES.region <= "holdout"])


def test_a_cell_that_lacks_only_its_people_is_not_unlisted():
    report = CLEAN.assign(people=CLEAN.people.mask(CLEAN.index == 2))
    with warns("have no people"), warns("15.0% of all"):
        assert_rates(read(report, unlisted=0), np.where(SALES.index == 2, np.nan, CELL_RATES))


def test_counts_in_a_band_that_has_no_people_anywhere_are_refused():
    report = pd.DataFrame({"region": [0, 1] * 2, "age": ["18+"] * 2 + ["xx"] * 2, "seen": 30})
    report = ju.cells(report.assign(n=[90, 60, np.nan, np.nan]), "seen", "n", bands="age")
    with pytest.raises(ValueError, match=r"No row of that 'age'.*name their band Unknown"):
        ju.from_frames(None, report, population="region")


def test_what_is_spelled_differently_is_not_unlisted():
    with pytest.raises(ValueError, match=r"\['N.'\] have no outcome rows.*'holdout', 'north'"):
        read(DELIVERED.replace({"north": "N."}), unlisted=0)
    with pytest.raises(ValueError, match="'age' is cut into different bands"):
        read(DELIVERED.replace({"55+": "55-64"}), unlisted=0)


def test_a_sum_that_lacks_a_band_is_refused():
    report = CLEAN[1:]
    with pytest.raises(
        ValueError,
        match=r"lacks the rows of 5.0% of the outcomes, such as region='east', age='18-34'",
    ):
        read(report, features=[])
    with pytest.raises(
        ValueError, match=r"lack a row for some level of \['age'\], such as region='east'"
    ):
        read(report, SALES.drop(columns="age"), bands="age", unlisted=0)
    towns = report.assign(age=report.region + report.age).rename(columns={"age": "town"})
    assert len(read(towns, bands="town").treatments.x) == 4


def test_a_column_that_splits_no_cell_does_not_make_rows_unlisted():
    report = BY_REGION.reset_index().assign(day=7)
    with pytest.raises(ValueError, match=r"added up over \['day'\].*drop it from the report"):
        read(report, SALES.assign(day=SALES.index % 8), unlisted=0, features=[])


def test_cells_that_no_outcome_row_can_fall_in_are_told(key):
    report = with_unknown(people=1000)
    with warns(r"has \['age=Unknown'\], so 4 of.* 16.7% of its people.*bands="):
        read(report)
    sales = SALES[SALES.region != "north"]
    with warns(r"population\(s\) \['north'\], so 3 of.* 15.0% of its people"):
        read(CLEAN, sales)
    alone = ju.from_frames(None, ju.cells(CLEAN, "reached", "people"), population="region")
    with warns(r"\['north'\].* 25.0% of its cells"):
        ju.from_frames(sales, ju.fit_rates(key, alone), "y", population="region")


def test_a_population_that_the_encoding_lacks_takes_no_other_ones_place():
    later = pd.concat([CLEAN, CLEAN[:3].assign(region="west", reached=7)])
    with warns(r"\['west'\].*20.0%"):
        assert_rates(read(later, encoding=read(CLEAN).encoding), CELL_RATES)


def test_people_of_an_unknown_band_cannot_outnumber_the_cell():
    report = with_unknown()
    with pytest.raises(ValueError, match="region='south' has a count of 7175 out of 6000"):
        read(report.assign(reached=report.reached.mask(report.index == 15, 5000)), bands="age")


def test_metrics_that_are_not_used_do_not_matter():
    assert_rates(read(CLEAN.assign(cost_per_head=5 / CLEAN.reached)), CELL_RATES)


def test_a_dot_for_thousands_is_refused_in_a_dose_and_in_an_outcome():
    def misread(numbers):
        return [float(f"{n:,}".replace(",", ".")) for n in numbers]

    impressions = CLEAN.assign(reached=misread(3 * CLEAN.reached + 1))
    with pytest.raises(ValueError, match=r"'reached' of the report.*2.701.*thousands=\"\.\""):
        read(impressions, dose=True)
    spend = np.random.default_rng(0).lognormal(6.5, 1, len(SALES))
    with pytest.raises(ValueError, match=r"'y' of the outcomes.*thousands="):
        read(CLEAN, SALES.assign(y=misread(spend.astype(int))))
    kilograms = np.where(spend < 400, 2, 1 + spend / 1000).round(3)
    assert_rates(read(CLEAN, SALES.assign(y=kilograms)), CELL_RATES)


def test_a_stray_outcome_row_does_not_pass_for_a_holdout():
    def with_row(region):
        return pd.concat([SALES, SALES[-1:].assign(region=region)])

    with pytest.raises(ValueError, match=r"outcomes have a row of totals, \['Total'\]"):
        read(DELIVERED, with_row("Total"), unlisted=0)
    with warns(r"\['suoth'\] count as unlisted, but have only 1"):
        read(DELIVERED, with_row("suoth"), unlisted=0)
    many = pd.concat(
        [SALES[SALES.region != "holdout"]] * 10 + [SALES[SALES.region == "holdout"][::8]]
    )
    assert np.sum(rates(read(DELIVERED, many, unlisted=0, features=[])) == 0) == 7


@pytest.mark.parametrize("label", ["unknown", None])
def test_customers_whom_the_shop_cannot_place_are_not_unlisted(label):
    sales = pd.concat([SALES, SALES[-4:].assign(age=label)])
    with warns("lacks the cells of 4 outcome row"):
        assert_rates(read(DELIVERED, sales, unlisted=0), [*CELL_RATES, *[np.nan] * 4])
    found = read(DELIVERED, sales, unlisted=0, features=[])
    assert_rates(found, [*REGION_RATES, *REGION_RATES[-4:]])


def test_a_regions_size_that_is_repeated_for_each_band_is_refused():
    report = CLEAN.assign(people=BY_REGION.people[CLEAN.region].to_numpy())
    with pytest.raises(ValueError, match="same 'people' in all its rows"):
        read(report, bands="age")
