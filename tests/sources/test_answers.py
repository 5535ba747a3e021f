"""Every answer on a table that is not loaded, against the same rows in memory.

The sample holds a sixth of the rows, which are sorted by population. An answer from the sample
alone would be off by over two standard errors, as a rule.
"""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from tests.helpers import build, courts, customers, parquet, report_of, shoppers, unloaded, warns

ROWS, SHOCKS = 100_000, np.random.default_rng(5).normal(size=10_000)


@pytest.fixture(autouse=True)
def _small_sample(sample_rows):
    sample_rows(2**14)


def regions(count, **options):
    return customers(count=count, rates=lambda d: 0.1 + 0.8 * d.k / count, **options)


def stores(each):
    def with_store(d, rng):
        return d.assign(store=each * d.k + rng.integers(each, size=len(d)))

    def rates(d):
        return 0.15 + d.k / 17 + 0.1 * np.tanh(SHOCKS[d.store])

    return customers(0, 12, rates, with_store, lambda d: 0.2 * SHOCKS[-d.store]), {
        "cluster": "store"
    }


def arms():
    sales, ads = regions(30)
    rng = np.random.default_rng(1)
    mailed = [rng.random(ROWS) < (SHOCKS[d.k] > 0) * 0.6 for d in (sales, ads)]
    return (sales.assign(y=sales.y + mailed[0] / 2), ads.assign(mail=mailed[1])), {}


def report():
    sales, ads = customers(count=40, rates=lambda d: d.k / 50 + 0.15 * (d.plan == "x"))
    counts = ads.groupby(["k", "plan"], as_index=False).t.agg(reached="sum", people="size")
    return (sales, ju.cells(counts, "reached", "people")), {"extra_features": [*"abc"]}


def always_on():
    sales = shoppers(rate=lambda d: d.budget, rows=ROWS, shock=0.02)[0]
    return (sales, report_of(sales)), {"extra_features": ["a"], "period": "week"}


def weighted(d, rng):
    return d.assign(w=rng.lognormal(0, 0.5, len(d)))


def judges(strata, **options):
    tables = courts(rows=(ROWS, ROWS), uplift=lambda d: 1 + d.a, **options)
    return tables, {"strata": strata, "features": ["a"]}


DESIGNS = {
    "two populations": lambda: (customers(rates=lambda d: (0.8 - 0.6 * d.k) / (1 + (d.b > 0))), {}),
    "small populations, weights": lambda: (regions(1000, change=weighted), {"weight": "w"}),
    "own effects": lambda: (regions(40, rest=lambda d: 0.05 * SHOCKS[d.k]), {}),
    "clusters": lambda: stores(20),
    "more clusters than codes": lambda: stores(600),
    "crossed strata": lambda: judges(["court", "year"], years=3),
    "thin strata": lambda: judges("court", shape=(1500, 3), gap=0.3),
    "two treatments": arms,
    "report": report,
    "panel": lambda: (shoppers(rows=ROWS, shock=0.02), {"features": ["a"], "period": "week"}),
    "always on": always_on,
}


def estimates(result):
    if isinstance(result, dict):
        return [estimate for part in result.values() for estimate in estimates(part)]
    if isinstance(result, ju.Lift):
        return [result.total, result.per_unit, result.relative]
    return [result.auuc_gain if isinstance(result, ju.Evaluation) else result]


def assert_alike(found, wanted, apart, error=0.1):
    for ours, theirs in zip(estimates(found), estimates(wanted), strict=True):
        assert ours.value == pytest.approx(theirs.value, abs=apart * theirs.std_error)
        assert ours.std_error == pytest.approx(theirs.std_error, rel=error)
        assert ours.target == theirs.target


@pytest.mark.parametrize(
    "design",
    [
        pytest.param(name, marks=pytest.mark.release if i else pytest.mark.slow)
        for i, name in enumerate(DESIGNS)
    ],
)
def test_each_answer_is_that_of_the_rows_in_memory(key, design):
    tables, options = DESIGNS[design]()
    names = "y", ["t", "mail"] if design == "two treatments" else "t", "k"
    loaded, large = (
        ju.cross_fit(key, ju.from_frames(*given, *names, **options))
        for given in (tables, map(unloaded, tables))
    )
    models, x = [ju.fit(key, data) for data in (large, loaded)], tables[0][::50]
    policy = ju.choose_policy(models[1], x, cost=1.0)

    def both(answer, *arguments, **options):
        return [answer(key, *arguments, data, **options) for data in (large, loaded)]

    assert_alike(*both(ju.average_uplift), apart=0.25)
    assert_alike(*both(ju.lift), apart=0.25)
    assert_alike(*both(ju.evaluate_policy, policy), apart=0.5)
    assert_alike(*both(ju.average_uplift, by=lambda x: x[:, -1] > 0), apart=0.5)
    assert_alike(*both(ju.linear_projection, on="a"), apart=0.5, error=0.3)
    assert_alike(*both(ju.evaluate, models[1]), apart=0.5, error=0.3)
    ours, theirs = both(ju.diagnose)
    if "period" not in options:
        assert_alike(*both(ju.average_uplift, target="gap-weighted"), apart=0.5)
        assert ours.first_stage_f == pytest.approx(theirs.first_stage_f, rel=1e-5)
    assert_alike(ours.two_stage, theirs.two_stage, apart=1e-3, error=0.05)
    assert [w[:30] for w in ours.warnings] == [w[:30] for w in theirs.warnings]
    assert ours.effective_sizes == pytest.approx(theirs.effective_sizes, rel=1e-4)

    assert np.array_equal(*(model.report.rows for model in models))
    (lower, upper), wanted = ju.predict_interval(models[0], x), ju.predict(models[1], x)
    assert np.mean((lower < wanted) & (wanted < upper)) > 0.95
    width = np.median(np.diff(ju.predict_interval(models[1], x), axis=0))
    assert 0.7 < np.median(upper - lower) / width < 2


@pytest.mark.release
def test_a_file_of_rates_has_every_treatment_row(key, tmp_path):
    sales, ads = regions(1000)
    ads = ads.assign(
        plan=ads.plan.where(ads.index >= 19, "rare").where(ads.index < ROWS - 20, "few")
    )
    sales = sales.assign(plan=sales.plan.where(sales.index < ROWS - 20, "few"))
    large, loaded = (ju.fit_rates(key, build(None, table)) for table in (unloaded(ads), ads))
    assert large.encoding.names == loaded.encoding.names
    assert "plan=few" in large.encoding.names
    assert "plan=rare" not in large.encoding.names
    for column in ("rows", "rate", "std_error"):
        assert large.table()[column] == pytest.approx(loaded.table()[column], rel=1e-4)
    ju.save(tmp_path / "rates.npz", large)
    found = ju.average_uplift(key, build(unloaded(sales), ju.load(tmp_path / "rates.npz")))
    assert_alike(found, ju.average_uplift(key, build(sales, loaded)), apart=0.25)


@pytest.mark.release
def test_a_model_from_one_part_is_accurate():
    """One draw's error ranges from 0.07 to 0.12, so it takes several to tell."""

    def error(seed):
        key = jax.random.key(seed)
        sales, ads = regions(10, seed=seed)
        model = ju.fit(key, ju.split(key, build(unloaded(sales), ads))[0])
        truth = 1 + sales.a / 2 + (sales.b > 0)
        return np.sqrt(np.mean((np.asarray(ju.predict(model, sales)) - truth) ** 2))

    assert np.mean([error(seed) for seed in range(10)]) < 0.1


@pytest.mark.release
def test_a_model_from_one_part_is_saved_and_scored_on_the_other(key, tmp_path):
    sales, ads = regions(10)
    train, holdout = ju.split(key, build(unloaded(sales), ads))
    ju.save(tmp_path / "model.npz", ju.fit(key, train))
    model = ju.load(tmp_path / "model.npz")
    truth = 1 + sales.a / 2 + (sales.b > 0)
    assert model.report.importance[:2].min() > 0.3
    gain = ju.evaluate(key, model, holdout).auuc_gain
    wanted = np.mean((truth.rank(pct=True) - 0.5) * truth)
    assert gain.value == pytest.approx(wanted, abs=3.5 * gain.std_error)
    assert gain.std_error < wanted / 10


@pytest.mark.release
def test_a_rare_level_has_all_its_rows_and_a_rare_number_a_warning(key):
    sales, ads = regions(
        10, change=lambda d, _: d.assign(plan=d.plan.where(d.index % 700 > 0, "r"))
    )
    large, loaded = (ju.cross_fit(key, build(t, ads)) for t in (unloaded(sales), sales))
    assert_alike(*(ju.average_uplift(key, d, by="plan") for d in (large, loaded)), 0.5, 0.2)
    unseen = np.setdiff1d(loaded.outcomes.x[:, 0], large.sample.outcomes.x[:, 0])[:5]
    with warns(r"too rare to be in the table's sample.* 0.005% of the rows"):
        ju.average_uplift(key, large, by=lambda x: np.isin(x[:, 0], unseen))


@pytest.mark.release
def test_a_rare_outcomes_segment_is_found_from_its_events(key, sample_rows):
    """The plain sample holds 80 events, which could show nothing."""
    rng, rows = np.random.default_rng(0), 1_500_000
    sales = pd.DataFrame(rng.normal(size=(rows, 4)), columns=[*"abcd"])
    sales = sales.assign(k=rng.integers(10, size=rows))
    inside = (sales.c > 0.84).to_numpy()
    sales["y"] = rng.random(rows) < 0.005 + 0.005 * inside * (rng.random(rows) < sales.k / 10)
    rates = ju.cells(pd.DataFrame({"k": range(10), "rate": np.arange(10) / 10}), rate="rate")
    model = ju.fit(key, build(unloaded(sales), rates, extra_features=[*"abcd"]))
    found = np.asarray(ju.predict(model, sales[:50_000]))
    assert found[inside[:50_000]].mean() - found[~inside[:50_000]].mean() > 0.003
    assert np.argmax(jax.device_get(model.report.importance)) == 2


@pytest.mark.release
def test_files_that_are_empty_tiny_or_weightless_and_any_type_of_column(key, tmp_path):
    def typed(d, rng):
        day = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=len(d)), "D")
        more = {"day": day.date, "when": day.tz_localize("UTC"), "member": d.c > 0}
        more |= {"plan": d.plan.astype("category"), "w": 1.0 * (d.index >= 500), "nothing": None}
        return d.assign(**more, visits=pd.array(np.where(d.c > 2, None, d.index % 7), "Int64"))

    def named(d):
        d = d.assign(k=np.where(d.index == ROWS - 1, "last", "region " + d.k.astype(str)))
        return d.assign(t=d.t.map({0: "No", 1: "yes "})) if "t" in d else d

    tables = [*map(named, regions(10, change=typed))]
    files = [
        parquet(tmp_path / name, d[:500], d[:0], d[500:-1], d[-1:])
        for name, d in zip("yt", tables, strict=True)
    ]
    large, loaded = (ju.cross_fit(key, build(*given, weight="w")) for given in (files, tables))
    assert large.encoding.names == loaded.encoding.names
    for by in (None, "plan", "visits"):
        assert_alike(
            *(ju.average_uplift(key, d, by=by) for d in (large, loaded)), 0.25 + 0.25 * bool(by)
        )


@pytest.mark.release
@pytest.mark.parametrize("design", ["report", "panel"])
def test_a_reports_or_a_panels_rates_and_parts_serve_too(key, design):
    (sales, side), options = DESIGNS[design]()
    own = {"features": ["plan"]} if design == "report" else options
    rates = ju.fit_rates(key, build(None, unloaded(side), **own))
    found, wanted = (ju.lift(key, build(t, rates, **options)) for t in (unloaded(sales), sales))
    assert_alike(found, wanted, apart=0.25)
    # A part is a sample of the rows, so their number in a cell is no outcome.
    parts = ju.split(key, build(unloaded(sales), side, rows="fixed", **options), 0.5)
    totals = [ju.lift(key, part).total for part in parts]
    assert sum(part.value for part in totals) == pytest.approx(
        wanted.total.value, abs=wanted.total.std_error
    )


@pytest.mark.release
def test_rows_of_a_level_that_the_rates_never_met_leave_the_target(key):
    sales, ads = regions(10)
    sales = sales.assign(y=sales.y + 5 * (sales.plan == "z") * sales.k)
    rates = ju.fit_rates(key, build(None, ads[ads.plan != "z"]))
    with warns("new level|lack the level|no data"):
        found, wanted = (ju.average_uplift(key, build(t, rates)) for t in (unloaded(sales), sales))
    assert found.target == "trimmed rows"
    assert_alike(found, wanted, apart=0.25)


@pytest.mark.release
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_no_unit_matters(key, unit):
    sales, ads = regions(10, change=weighted, rows=40_000)

    def average(unit):
        tables = sales.assign(y=sales.y * unit, w=sales.w * unit), ads.assign(t=ads.t / unit**0.5)
        return ju.average_uplift(key, build(*map(unloaded, tables), dose=True, weight="w"))

    found = average(unit)
    found = found._replace(value=found.value / unit**1.5, std_error=found.std_error / unit**1.5)
    assert_alike(found, average(1.0), apart=0.1, error=0.02)
