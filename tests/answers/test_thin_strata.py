"""Small populations in thin and crossed strata, against a split sample and an uplift of 1."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.stages.fit import residualized_outcomes
from tests.helpers import real_file, standard_errors_from

pytestmark = pytest.mark.filterwarnings("ignore::jaxuplift.UpliftWarning")


def matched(cases, rulings, names):
    """Without the labels that either table lacks."""
    before = None
    while before != (before := len(cases) + len(rulings)):
        for name in names:
            cases = cases[cases[name].isin(rulings[name])]
            rulings = rulings[rulings[name].isin(cases[name])]
    return cases, rulings


def drawn(rng, rate, usual, **columns):
    t = 1 * (rng.random(len(rate)) < rate)
    return pd.DataFrame(
        columns | {"rate": rate, "t": t, "y": usual + t + rng.normal(0, 0.2, len(t))}
    )


def examiners(seed, offices=600, each=4, rows=10_000):
    """Each serves three of eight years in one office, so the strata are thin and disconnected."""
    rng, count = np.random.default_rng(seed), offices * each
    lenient, busy = rng.uniform(0.2, 0.8, count), rng.lognormal(0, 0.9, count)
    start, shock = rng.integers(6, size=count), rng.uniform(-0.15, 0.15, offices * 8)

    def table():
        k = rng.choice(count, rows, p=busy / busy.sum())
        s = k // each * 8 + start[k] + rng.integers(3, size=rows)
        return drawn(rng, lenient[k] + shock[s], 5 * shock[s], k=k, s=s)

    return *matched(table(), table(), ["k", "s"]), ["s"]


def judges(seed, courts=60, each=2, years=5, rows=24_000, slope=0.0):
    """Judges lie within courts, and have one rate in all years. It may follow x."""
    rng = np.random.default_rng(seed)
    strict = rng.uniform(0.35, 0.65, courts)
    own, slopes = rng.uniform(-1, 1, (2, courts * each))

    def table():
        k, x = rng.integers(courts * each, size=rows), rng.normal(size=rows)
        rate = strict[k // each] + 0.22 * own[k] + slope * slopes[k] * np.tanh(x)
        year = rng.integers(years, size=rows)
        return drawn(rng, rate, 4 * strict[k // each], k=k, s=k // each, year=year, x=x)

    return table(), table(), ["s", "year"]


def few_cases(seed):
    """A judge's year has one or two cases."""
    return judges(seed, courts=300, each=10, years=6, rows=18_000)


def data_of(key, side, cases, rulings, strata, features=()):
    cases, roles = cases[["k", "y", *strata, *features]], {"population": "k", "strata": strata}
    if side == "counts":
        counts = rulings.groupby(["k", *strata], as_index=False).t.agg(["sum", "size"])
        return ju.from_frames(cases, ju.cells(counts, "sum", "size"), "y", **roles)
    rulings = rulings[["k", "t", *strata, *features]]
    if side == "rows":
        return ju.from_frames(cases, rulings, "y", "t", features=features, **roles)
    alone = ju.from_frames(None, rulings, treatment="t", features=features, **roles)
    return ju.from_frames(cases, ju.fit_rates(key, alone), "y", **roles)


def split_sample(cases, rulings, _):
    tables = (
        (None, cases.y.values, cases.k.values),
        (None, 1.0 * rulings.t.values, rulings.k.values),
    )
    strata = cases.s.values, rulings.s.values
    return reference.split_sample(*tables, strata, np.random.default_rng(0))


DESIGNS = [
    *[(examiners, side) for side in ("rows", "counts")],
    *[(few_cases, side) for side in ("rows", "counts")],
    *[(judges, side) for side in ("rows", "counts", "file")],
]


@pytest.mark.parametrize(("design", "side"), DESIGNS)
def test_the_average_is_that_of_a_split_sample(key, design, side):
    cases, rulings, strata = design(0)
    cases, rulings = matched(cases, rulings, ["k"])
    found = ju.average_uplift(key, data_of(key, side, cases, rulings, strata))
    assert found.std_error < 0.25
    assert abs(found.value - split_sample(cases, rulings, strata)) < 2.5 * found.std_error
    assert abs(found.value - 1) < 3 * found.std_error


@pytest.mark.release
@pytest.mark.parametrize(("design", "side"), DESIGNS)
def test_the_own_bias_is_the_real_one_in_any_strata(key, design, side):
    """Leaving B out, which is the control, would be off by many standard errors."""

    def both(seed):
        cases, rulings, strata = design(seed)
        cases, rulings = matched(cases, rulings, ["k"])
        rows = residualized_outcomes(key, data_of(key, side, cases, rulings, strata)).rows
        stage, weight = rows.first_stage, rows.weight / rows.weight.sum()
        real = weight @ (stage.lever[:, 0] * (stage.unshrunk[:, 0] - cases.rate.values))
        return real, weight @ stage.own_bias[:, 0, 0]

    real, found = np.transpose([*map(both, range(25))])
    assert abs(standard_errors_from(found - real, 0)) < 3
    assert abs(standard_errors_from(real, 0)) > 6


@pytest.mark.release
def test_a_pair_of_judges_whose_rates_cross_adds_no_bias(key):
    """Their V passes through 0 along x, so the taper must follow each row's own."""

    def average(seed):
        cases, rulings, _ = judges(seed, slope=0.12)
        return ju.average_uplift(key, data_of(key, "rows", cases, rulings, ["s"], ["x"])).value

    assert abs(standard_errors_from([*map(average, range(30))], 1)) < 3


@pytest.mark.slow
def test_halves_of_the_patents_give_the_joined_estimate(key):
    names = {"examiner": "k", "unit_year": "s", "granted": "t", "later": "y"}
    patents = pd.read_csv(real_file("patents.csv.gz")).rename(columns=names)

    def average(seed):
        half = np.random.default_rng(seed).random(len(patents)) < 0.5
        tables = matched(patents[half], patents[~half], ["k", "s"])
        return ju.average_uplift(key, data_of(key, "rows", *tables, ["s"]))

    found = [*map(average, range(10))]
    assert max(one.upper - one.lower for one in found) < 1
    assert sum(one.lower < 0.45 < one.upper for one in found) >= 8


def test_a_column_of_whole_populations_may_take_the_lever_of_some_strata(key):
    """Only the first court's judges differ much, and their size explains that."""
    rng = np.random.default_rng(0)
    size = np.r_[0.0, 8, rng.normal(size=38)]
    rate = 0.2 + 0.08 * size.clip(-1, 8) + rng.uniform(-0.08, 0.08, 40)

    def table():
        k = rng.integers(40, size=40_000)
        return drawn(rng, rate[k], size[k], k=k, s=k // 2, size=size[k])

    rows = residualized_outcomes(key, data_of(key, "rows", table(), table(), ["s"], ["size"])).rows
    squares = pd.Series(rows.lever.value[:, 0] ** 2).groupby(rows.table.strata[:, 0])
    np.testing.assert_allclose(
        rows.lever.information[:, 0], squares.transform("mean"), rtol=0.1, atol=1e-5
    )
