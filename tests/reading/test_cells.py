import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from benchmarks.problems.cases import from_counts
from tests.helpers import build, campaign, rmse, study, textbook_error, warns, within

BANDS = np.array(["18-34", "35-54", "55+"])
SALES, ADS = campaign(
    rates=lambda d: (0.1 + 0.08 * d.k) * np.where(d.age == "55+", 0.7, 1),
    change=lambda d, rng: d.assign(age=rng.choice(BANDS, len(d))),
    count=10,
)
REPORT = ADS.groupby(["k", "age"], as_index=False).t.agg(people="size", reached="sum")


def counted(report=REPORT, sales=SALES, noise=0.0, **options):
    reach = ju.cells(report, count="reached", out_of="people", noise=noise)
    return ju.from_frames(sales, reach, "y", population="k", controls=["b"], **options)


@pytest.fixture(scope="module")
def average(key):
    return ju.average_uplift(key, counted())


def test_counts_agree_with_the_rows_behind_them(key, average):
    wanted = ju.average_uplift(key, build(SALES, ADS[["k", "age", "t"]], controls=["b"]))
    assert average.value == pytest.approx(wanted.value, abs=wanted.std_error / 2)
    assert average.std_error == pytest.approx(wanted.std_error, rel=0.1)
    assert within(average, 1, textbook_error(build(SALES, ADS)))


def test_the_order_and_the_library_of_a_report_do_not_matter(key, average):
    found = ju.average_uplift(key, counted(pl.from_pandas(REPORT[::-1])))
    np.testing.assert_allclose(found[:4], average[:4], rtol=1e-3)


def test_a_billion_people_are_exact_rates(key):
    huge = REPORT.assign(people=REPORT.people * 250_000, reached=REPORT.reached * 250_000)
    exact = ju.cells(
        REPORT[["k", "age"]].assign(cents=100 * REPORT.reached / REPORT.people), rate="cents"
    )
    found = ju.average_uplift(
        key, ju.from_frames(SALES, exact, "y", population="k", controls=["b"])
    )
    wanted = ju.average_uplift(key, counted(huge))
    np.testing.assert_allclose(100 * np.array(found[:2]), wanted[:2], rtol=0.02)


@pytest.mark.slow
def test_declared_noise_removes_the_bias_of_noised_counts(key):
    problem = study("regions", populations=400, shared=0, shift=0.0, uneven=0.0, rows=(30_000,) * 2)
    draw = problem.draw(0)
    noised = from_counts(problem, draw, noise=17.0)
    average, k = ju.average_uplift(key, noised), draw.outcomes.population
    counted_rates = np.bincount(noised.treatments.population, noised.treatments.label)
    plugged_in = np.polyfit(counted_rates[k], draw.outcomes.label, 1)[0]
    # Bekker's variance, for 75 rows of each table to a population and outcomes of unit noise.
    signal, noise = (
        np.var(np.bincount(k, draw.hidden_rates) / np.bincount(k)),
        17**2 / 75**2 + 0.2 / 75,
    )
    from_rates = noise * draw.average**2
    error = (
        np.sqrt(((signal + noise) * (from_rates + 1.2 / 75) + noise * from_rates) / 400) / signal
    )
    assert within(average, draw.average, error)
    assert not within(average, plugged_in, error)


def test_rows_of_a_suppressed_cell_leave_the_target(key):
    lacking = (SALES.k == 3) & (SALES.age == "55+") | (SALES.k == 9)
    report = REPORT[REPORT.k < 9].assign(reached=lambda d: d.reached.mask(d.index == 11))
    with warns(f"{lacking.sum()} outcome row.*{lacking.mean():.1%}|treatment side has no data"):
        found = ju.average_uplift(key, counted(report, SALES))
    assert found.target == "trimmed rows"
    assert within(found, 1, textbook_error(build(SALES[~lacking], ADS[ADS.k < 9])))


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (
            REPORT.assign(reached=REPORT.reached.mask(REPORT.index == 4, -2)),
            "k=1, age='35-54'.*noise=",
        ),
        (REPORT.assign(reached=REPORT.reached * 3), "out of .*dose=True"),
        (pd.concat([REPORT, REPORT[5:6]]), "duplicate cells.*k=1, age='55"),
        (pd.concat([REPORT, REPORT[:1].assign(age="Total")]), "row of totals.*'age'"),
        (pd.concat([REPORT, REPORT[:1].assign(k="TOTAL")]), "row of totals.*'k'"),
        (REPORT.replace({"18-34": "18-24", "35-54": "25-54"}), "'age' is cut into different bands"),
        (REPORT.assign(reached=0), "not identified"),
        (REPORT.drop(columns="people"), "lacks the column.*'people'"),
    ],
)
def test_a_bad_report_gets_an_error_that_names_the_cause(report, message):
    with pytest.raises(ValueError, match=message):
        counted(report)


def test_bands_that_are_no_feature_are_added_up():
    found = counted(features=[]).treatments
    by_population = found.label[np.argsort(found.population)]
    np.testing.assert_allclose(by_population, ADS.groupby("k").t.mean(), rtol=1e-6)


@pytest.mark.slow
def test_the_uplift_may_vary_with_the_shops_own_columns(key):
    draw = study("cells").draw(100)
    data = ju.cross_fit(key, from_counts(study("cells"), draw))
    assert rmse(ju.fit(key, data), draw) < 0.25 * draw.uplift_test.std()
    train, holdout = ju.split(key, data)
    assert ju.evaluate(key, ju.fit(key, train), holdout).auuc_gain.lower > 0


def test_a_reports_columns_may_be_named_by_numbers():
    report = REPORT.rename(columns={"reached": 8, "people": 0})
    found = ju.from_frames(SALES, ju.cells(report, 8, 0), "y", population="k")
    np.testing.assert_array_equal(found.treatments.label, counted().treatments.label)
    with pytest.raises(ValueError, match="noise=8 may be"):
        ju.cells(report, 8, 0, noise=8)


@pytest.mark.parametrize(
    ("typed", "arguments"),
    [
        (["<10", "--", "1234"], {"na_values": ["<10", "--"]}),
        (["1,234", "1,234,567", "5.5"], {"thousands": ","}),
        (["*", "1.234.567", "0,5"], {"na_values": ["*"], "thousands": ".", "decimal": ","}),
        (["1 234", "12", "0"], {"thousands": " "}),
    ],
)
def test_the_refusal_of_text_gives_the_arguments_that_read_it(typed, arguments):
    saved = pd.DataFrame({"k": [0, 1, 2], "rate": typed}).to_csv(index=False)
    with pytest.raises(ValueError, match="must hold numbers") as caught:
        ju.cells(pd.read_csv(io.StringIO(saved)), rate="rate")
    offered = str(caught.value).split("pandas.read_csv, pass ")[1].removesuffix(".")
    assert eval(f"dict({offered})") == arguments
    assert pd.read_csv(io.StringIO(saved), **arguments).rate.dtype.kind in "if"


def coded(column, code):
    return REPORT.assign(**{column: REPORT[column].mask(REPORT.index == 4, code)})


def test_a_count_far_outside_its_noise_is_refused():
    for code in (-999_999, 999_999):
        with pytest.raises(ValueError, match=rf"k=1, age='35-54'.*na_values=\[{code}\]"):
            counted(coded("reached", code), noise=20)
    assert counted(coded("reached", -150), noise=20).treatments.label.min() < 0


@pytest.mark.parametrize("code", [-1, -98, -666_666_666, 999.9, 2**31 - 1])
def test_a_rate_that_is_a_code_is_refused(code):
    report = REPORT.assign(rate=(REPORT.reached / REPORT.people).mask(REPORT.index == 4, code))
    with pytest.raises(ValueError, match=rf"k=1, age='35-54'.*suppressed.*na_values=\[{code}\]"):
        ju.from_frames(SALES, ju.cells(report, rate="rate"), "y", population="k")


@pytest.mark.parametrize(
    "rates", [[-1, 0, 1], [-500, -99, 300], [0, 999, 400], [0, 0, 999], [0.001, 5, 0]]
)
def test_rates_that_may_well_be_real_are_taken(rates):
    report = pd.DataFrame({"k": range(3), "rate": rates})
    found = ju.from_frames(None, ju.cells(report, rate="rate"), population="k", features=[])
    np.testing.assert_allclose(np.sort(found.treatments.label), np.sort(rates), rtol=1e-6)


def test_a_size_that_is_a_code_is_refused():
    with pytest.raises(ValueError, match="'people' of the report has 99999"):
        counted(coded("people", 99_999))


@pytest.mark.parametrize(
    ("counts", "unit"),
    [
        (REPORT.reached / REPORT.people, "shares: pass them as rate="),
        (REPORT.reached / 10, "in thousands"),
        (REPORT.reached * 100.37, "unit of 'people'"),
    ],
)
def test_counts_that_are_not_whole_are_refused(counts, unit):
    report = REPORT.assign(reached=counts, people=REPORT.people * 200)
    with pytest.raises(ValueError, match=f"not whole.*{unit}"):
        counted(report)


def test_arms_cannot_add_up_to_more_than_the_people():
    def arms(mail, call, names=("mail", "call"), **options):
        report = pd.DataFrame({"k": range(3), "none": 1, "mail": mail, "call": call, "n": 1001})
        side = ju.cells(report, names, "n")
        return ju.from_frames(None, side, population="k", features=[], **options)

    with pytest.raises(ValueError, match=r"k=2, the arms add up to 1700 out of 1001.*untreated="):
        arms([0, 800, 800], [0, 0, 900], untreated="none")
    assert arms([0, 800, 800], [0, 0, 900]).encoding.kind == "flags"
    assert arms([0, 800, 501], [0, 0, 501], untreated="none").encoding.kind == "arms"  # rounded
    with pytest.raises(ValueError, match="count= lists 'none'"):
        arms([0, 800, 0], 0, names=("none", "mail"), untreated="None")


def dose_variance(totals, people=1000, **options):
    report = pd.DataFrame({"k": range(len(totals)), "total": totals, "people": people})
    side = ju.cells(report, "total", "people", **options)
    data = ju.from_frames(None, side, population="k", features=[], dose=True)
    return np.asarray(data.treatments.noise)[np.argsort(data.treatments.population), 0]


def test_only_a_count_of_events_has_poisson_variance():
    counts = np.array([1_000_000, 3_000_000, 2_000_001])
    np.testing.assert_allclose(dose_variance(counts, 1e6), counts / 1e12, rtol=1e-3)
    for unit in (1e-12, 1e-6, 1e-3):
        assert not dose_variance(unit * (counts + 500), 1e6).any()
    with pytest.raises(ValueError, match=r"two readings.*rate=.*noise="):
        dose_variance([0, 4, 12])
    np.testing.assert_allclose(dose_variance([0, 4, 12], noise=2), 4e-6, rtol=1e-6)


def test_exact_rates_are_no_small_sample(key):
    report = ADS.groupby("k", as_index=False).t.mean().assign(people=8)

    def told(side):
        found = ju.diagnose(key, ju.from_frames(SALES, side, "y", population="k", controls=["b"]))
        return "effective rows" in " ".join(found.warnings)

    assert not told(ju.cells(report, rate="t"))
    assert told(ju.cells(report.assign(t=(8 * report.t).round()), "t", "people"))


def test_a_suppressed_population_leaves_a_column_of_whole_populations_as_it_is(key):
    sales = SALES.assign(size=(SALES.k * 7) % 10)
    report = REPORT[REPORT.k < 9]

    def average(sales):
        side = ju.cells(report, "reached", "people")
        data = ju.from_frames(sales, side, "y", population="k", controls=["b", "size"])
        return ju.average_uplift(key, data)

    with warns("suppresses or lacks|treatment side has no data"):
        found = average(sales)
    wanted = average(sales[sales.k < 9])
    assert found.value == pytest.approx(wanted.value, abs=wanted.std_error / 4)
    assert found.std_error == pytest.approx(wanted.std_error, rel=0.05)


@pytest.mark.parametrize("sizes", [(1,), (1, 1, 1, 2)], ids=["only ones", "ones and pairs"])
def test_cells_of_one_person_have_the_variance_of_cells_like_them(sizes):
    rng, (judge, day) = np.random.default_rng(0), np.indices((100, 80)).reshape(2, -1)
    rate, people = rng.uniform(0.05, 0.95, 100)[judge], rng.choice(sizes, 8000)
    report = pd.DataFrame(
        {"judge": judge, "day": day, "t": rng.binomial(people, rate), "n": people}
    )
    data = ju.from_frames(None, ju.cells(report, "t", "n"), population="judge", strata="day")
    found = data.table_of("treatments").noise[:, 0] * data.treatments.weight
    assert np.mean(found) == pytest.approx(np.mean(rate * (1 - rate)), rel=0.07)
