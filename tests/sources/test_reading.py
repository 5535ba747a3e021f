"""The census and the sample of a table that is not loaded. Nothing is fitted here."""

import inspect

import duckdb
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from jaxuplift.reading.unloaded import census, witnesses
from tests.helpers import build, customers, parquet, relative, unloaded

LINE = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
SALES, ADS = customers(count=5, rows=6000)


@pytest.fixture(autouse=True)
def _small_sample(sample_rows):
    sample_rows(600)


def engines(frame, folder):
    dataset = parquet(folder, frame[:2500], frame[:0], frame[2500:])
    files = f"{folder}/*.parquet"
    return dataset, pl.scan_parquet(files), duckdb.connect().read_parquet(files)


def test_a_short_table_is_its_own_sample(sample_rows, tmp_path):
    sample_rows(6000)
    wanted = build(SALES, ADS)
    for table in engines(SALES, tmp_path):
        found = build(table, ADS).sample
        assert found.encoding == wanted.encoding
        jax.tree.map(np.testing.assert_array_equal, found, wanted)


@pytest.mark.slow
def test_the_closed_form_has_every_row(tmp_path):
    sales = SALES.assign(w=np.random.default_rng(0).lognormal(size=len(SALES)))
    wanted = ju.moments(build(sales, ADS, weight="w"), LINE)
    for table in engines(sales, tmp_path):
        data = build(table, unloaded(ADS), weight="w")
        found = ju.moments(data, LINE)
        assert max(relative(getattr(found, m), getattr(wanted, m)) for m in "AbC") < 1e-4
    assert relative(ju.moments(data.sample, LINE).b, wanted.b) > 0.01
    assert relative(ju.fit_minimax(data, LINE).alpha, ju.fit_minimax(wanted).alpha) < 1e-3


def test_what_only_the_last_file_has_is_in_the_encoding(tmp_path):
    last = {"k": 9, "plan": "rare", "c": np.nan}
    sales, ads = (pd.concat([f, f[:1].assign(**last)], ignore_index=True) for f in (SALES, ADS))
    tables = (parquet(tmp_path / n, f[:-1], f[-1:]) for n, f in (("y", sales), ("t", ads)))
    found, wanted = build(*tables), build(sales, ads)
    assert found.encoding.names == wanted.encoding.names
    assert {"plan=rare", "c is empty"} < {*found.encoding.names}
    assert found.encoding.populations == (0, 1, 2, 3, 4, 9)
    assert ju.effective_sizes(found) == pytest.approx(ju.effective_sizes(wanted))
    ends = [np.ptp(data.outcomes.x[:, :2], axis=0) for data in (found.sample, wanted)]
    np.testing.assert_array_equal(*ends)


def test_the_samples_weights_stand_for_the_table():
    rng = np.random.default_rng(0)
    sales = SALES.assign(w=rng.lognormal(size=len(SALES)) * (SALES.c > -1), y=SALES.b > 2.5)
    data = build(unloaded(sales), ADS, weight="w")
    table = jax.device_get(data.sample.outcomes)
    assert 500 < len(table.x) < 800
    totals = np.bincount(table.population, table.weight)
    assert totals == pytest.approx(sales.groupby("k").w.sum().to_numpy(), rel=1e-5)
    # Events and the columns' ends are kept on purpose, so unweighted rows show too many of them.
    wanted = np.average(sales.y, weights=sales.w)
    assert np.average(table.label, weights=table.weight) == pytest.approx(wanted, abs=0.015)
    assert table.label.mean() > wanted + 0.015

    (enriched,) = data.source("outcomes").enriched()
    is_event, weight = enriched.label == 1, enriched.weight.astype(float)
    assert weight[is_event].sum() == pytest.approx(sales.w[sales.y].sum())
    assert weight[~is_event].sum() == pytest.approx(sales.w[~sales.y].sum(), rel=0.15)


def test_equal_rows_fall_independently(key):
    sales = pd.DataFrame({"k": np.arange(6000) // 3000, "y": 1.0})
    data = build(unloaded(sales), ADS[ADS.k < 2], features=[])
    assert 500 < len(data.sample.outcomes.x) < 750
    train, held = ju.split(key, data, 0.25)
    assert train.rows["outcomes"] + held.rows["outcomes"] == 6000
    assert held.rows["outcomes"] == pytest.approx(1500, abs=4 * (6000 * 0.25 * 0.75) ** 0.5)


@pytest.mark.parametrize("stores", [40, 3000])
def test_a_split_keeps_each_cluster_whole_in_both_tables(key, stores, sample_rows):
    """One table spells the stores as numbers, and the other as text. Column c tells the store."""
    store = np.random.default_rng(0).integers(stores, size=len(SALES))
    sales, ads = SALES.assign(store=store, c=store), ADS.assign(store=store.astype(str), c=store)
    data = build(unloaded(sales), unloaded(ads), cluster="store", features=["c"])
    assert data.sample.clusters == min(stores, witnesses.MOST_CLUSTERS)
    sample_rows(6000)
    train, held = ([{*t.x[:, 0].tolist()} for t in p.sample.both()] for p in ju.split(key, data))
    assert train[0] == train[1]
    assert held[0] == held[1] == {*store} - train[0]
    assert len(held[0]) / len({*store}) == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        (0, {"y": np.nan}, "'y' of the outcomes has an empty cell"),
        (0, {"a": np.inf}, "'a' has infinity"),
        (0, {"a": "n/a"}, "'a' is double in the dataset"),
        (0, {"w": -1.0}, "'w' of the outcomes has a negative"),
        (0, {"k": None}, "'k' of the outcomes has an empty label"),
        (1, {"t": 2}, "'t' of the treatments has the labels"),
    ],
)
def test_a_bad_value_names_its_column_and_its_file(table, change, message, tmp_path):
    tables = [SALES.assign(w=1.0), ADS]
    good = tables[table]
    tables[table] = parquet(tmp_path, good[:3000], good[:1].assign(**change), good[3000:])
    with pytest.raises(ValueError, match=f"{message}.*part1.parquet"):
        build(*tables, weight="w")


@pytest.mark.parametrize("rows", [600, 6000])
@pytest.mark.parametrize(
    "change",
    [
        lambda d: d[:-1],
        lambda d: d.assign(y=d.y[::-1].to_numpy()),
        lambda d: d.assign(a=d.a.where(d.index != 7, 0)),
        lambda d: d.assign(k=d.k + 1),
    ],
)
def test_a_table_that_changes_between_passes_is_an_error(change, rows, sample_rows, tmp_path):
    sample_rows(rows)
    data = build(parquet(tmp_path, SALES), ADS)
    parquet(tmp_path, change(SALES))
    with pytest.raises(ValueError, match="has changed"):
        ju.moments(data, LINE)


def test_limits_and_empty_tables_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="outcomes is empty"):
        build(unloaded(SALES[:0]), ADS)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['spend'\]"):
        ju.from_frames(unloaded(SALES), ADS, "spend", "t", "k")
    with pytest.raises(ValueError, match=r"'plan' .* identifier"):
        build(unloaded(SALES.assign(plan=SALES.index.astype(str) + "a")), ADS)
    monkeypatch.setattr(census, "MAX_PLACES", 14)
    with pytest.raises(ValueError, match=r"15 combinations of \['k', 'plan'\]"):
        build(unloaded(SALES), ADS, strata="plan")


TAKE_IT = {
    *("fit", "fit_rates", "cross_fit", "diagnose", "average_uplift", "linear_projection", "lift"),
    *("split", "evaluate", "evaluate_policy", "compare", "moments", "fit_minimax"),
    *("gaussian_basis", "fourier_basis", "effective_sizes", "from_frames", "predict", "response"),
}


def test_every_other_function_refuses_by_its_name(key):
    table = unloaded(SALES)
    data, model = build(table, ADS), ju.fit_minimax(build(SALES, ADS), LINE)
    given = {"key": key, "model": model, "basis": LINE, "x": table, "data": data, "holdout": data}
    given |= {"batches": [data], "feature": "a", "radius": 1.0, "table": table, "size": 8}
    given |= {"y": "y", "t": "t", "policies": (0.8, 0.2), "f": LINE, "g": LINE, "uplift": model}
    given |= {"statistic": len}
    refused = []
    for name in {*ju.__all__} - TAKE_IT:
        function = getattr(ju, name)
        if not inspect.isfunction(function):
            continue
        parameters = inspect.signature(function).parameters
        if {*parameters} & {"data", "holdout", "batches", "x", "table"}:
            required = [n for n, p in parameters.items() if p.default is p.empty]
            with pytest.raises(ValueError, match=f"^{name} does not take a table that is not"):
                function(**{n: given[n] for n in required})
            refused.append(name)
    assert {"sweep", "sensitivity", "choose_policy", "with_nuisances"} < {*refused}
    with pytest.raises(ValueError, match=r"^cells does not take"):
        ju.cells(table, rate="a")


def test_options_that_need_the_rows_are_refused(key):
    data = build(unloaded(SALES), ADS)
    with pytest.raises(ValueError, match="fit_minimax with bounds="):
        ju.fit_minimax(data, LINE, bounds=(0, 1))
    with pytest.raises(ValueError, match="by cannot be values by row"):
        ju.average_uplift(key, data, by=SALES.plan)
    with pytest.raises(ValueError, match="the score cannot be values by row"):
        ju.evaluate(key, SALES.a.to_numpy(), data)
    with pytest.raises(ValueError, match="fit runs on the host"):
        jax.jit(ju.fit)(key, data)


def test_predictions_and_decisions_are_lazy_in_each_engines_form(tmp_path):
    model = ju.fit_minimax(build(SALES, ADS), LINE)
    sales = SALES.assign(price=1 + SALES.c**2)
    policy = ju.choose_policy(model, sales, cost=sales.price)
    collect = (lambda r: r.to_table(), lambda r: r.collect(), lambda r: r.to_arrow_table())
    for table, collected in zip(engines(sales, tmp_path), collect, strict=True):
        found = collected(ju.predict(model, table))
        assert np.array_equal(found["y"], SALES.y)
        assert relative(found["uplift"], np.asarray(ju.predict(model, SALES))) < 1e-6
        assert np.array_equal(collected(policy.apply(table, "price"))["treat"], policy.treat)
    result = ju.predict(model, table)
    assert len(result.fetchall()) == len(result.fetchall()) == len(SALES)
    with pytest.raises(ValueError, match=r"lacks the column\(s\) \['a'\]"):
        ju.predict(model, unloaded(SALES.drop(columns="a")))
