"""Real engines on loopback: a Dask cluster of two processes, and Spark with retries."""

import os

import jax
import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest

import jaxuplift as ju
from benchmarks.suites import warehouse
from jaxuplift.engines.choice import lazy_table
from tests.helpers import build, customers, relative

pytestmark = pytest.mark.slow
LINE = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
SALES, ADS = customers(count=5, rows=6000)


@pytest.fixture(params=["dask", "spark"])
def engine(request):
    """From pandas frames to a table with a partition for each, which first runs any `before`."""
    running = request.getfixturevalue("client" if request.param == "dask" else "spark")

    def table(*frames, before=lambda: None):
        def part(number):
            before()
            return frames[number]

        if request.param == "dask":
            import dask.dataframe as dd

            return dd.from_map(part, range(len(frames)), meta=frames[0][:0])
        numbers = running.range(len(frames), numPartitions=len(frames))
        schema = running.createDataFrame(frames[0][:1]).schema
        return numbers.mapInPandas(lambda ids: (part(i.id[0]) for i in ids), schema)

    return table


@pytest.mark.release
def test_two_million_rows_agree_in_memory_and_on_every_engine(key, client, spark, tmp_path):
    import dask.dataframe as dd

    for label in "yt":
        warehouse.write(tmp_path, warehouse.customers, 1_000_000, label)
    fresh = warehouse.features(np.random.default_rng(1), 20_000)

    def answers(read, key=key):
        tables = (read(str(tmp_path / label)) for label in "yt")
        data = ju.cross_fit(key, ju.from_frames(*tables, "y", "t", "k"))
        error = np.asarray(ju.predict(ju.fit(key, data), fresh)) - warehouse.uplift(fresh)
        return ju.average_uplift(key, data), np.sqrt(np.mean(error**2))

    in_memory = [answers(pd.read_parquet, jax.random.key(seed)) for seed in range(2)]
    (wanted, _), errors = in_memory[0], [error for _, error in in_memory]
    assert wanted.value == pytest.approx(0.5, abs=3.5 * wanted.std_error)
    for read in (
        ds.dataset,
        lambda path: dd.read_parquet(path).repartition(npartitions=7),
        lambda path: spark.read.parquet(path).repartition(3, "k").persist(),
    ):
        found, error = answers(read)
        assert found.value == pytest.approx(wanted.value, abs=wanted.std_error / 4)
        assert found.std_error == pytest.approx(wanted.std_error, rel=0.05)
        assert error < max(errors) + np.ptp(errors)


@pytest.mark.release
def test_a_worker_that_is_killed_during_a_pass_changes_nothing(engine, sample_rows, tmp_path):
    sample_rows(600)
    trigger = tmp_path / "die once"

    def die():
        try:
            trigger.unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), 9)

    data = build(engine(SALES[:2000], SALES[:0], SALES[2000:], before=die), ADS)
    wanted = ju.moments(data, LINE).b
    assert relative(wanted, ju.moments(build(SALES, ADS), LINE).b) < 1e-4
    trigger.touch()
    np.testing.assert_array_equal(ju.moments(data, LINE).b, wanted)
    assert not trigger.exists()


def test_a_bad_value_names_its_column_and_its_partition(engine):
    with pytest.raises(ValueError, match=r"'y' of the outcomes has an empty cell.*partition 1"):
        build(engine(SALES, SALES[:9].assign(y=np.nan), SALES), ADS)


def test_a_pass_tells_of_its_rows(engine):
    ticks, table = [], lazy_table(engine(SALES[:2000], SALES[2000:]))
    assert table.total(lambda batch, _: len(batch), ["y"], ticks.append) == sum(ticks) == 6000


def test_predictions_are_lazy_in_the_engines_form(engine):
    model, table = (
        ju.fit_minimax(build(SALES, ADS), LINE),
        engine(SALES[:50], SALES[:0], SALES[50:]),
    )
    policy = ju.choose_policy(model, SALES, cost=1.5)
    for result, wanted, name in (
        (ju.predict(model, table), ju.predict(model, SALES), "uplift"),
        (policy.apply(table), policy.treat, "treat"),
    ):
        found = result.compute() if hasattr(result, "compute") else result.toPandas()[name]
        assert found.name == name
        assert relative(found.to_numpy(), np.asarray(wanted)) < 1e-6


def test_dasks_own_scheduler_serves_at_either_precision(x64, sample_rows):
    dask, dd = map(pytest.importorskip, ("dask", "dask.dataframe"))
    sample_rows(600)
    with dask.config.set(scheduler="threads"):
        found = ju.moments(build(dd.from_pandas(SALES, npartitions=11), ADS), LINE)
        mixed = dd.from_map(
            lambda a: SALES.assign(a=a), [0.5, "n/a"], meta=SALES[:0], enforce_metadata=False
        )
        with pytest.raises(ValueError, match=r"'a' .* in partition 0, but text in partition 1"):
            build(mixed, ADS)
    assert relative(found.b, ju.moments(build(SALES, ADS), LINE).b) < 1e-10


def test_spark_predicts_from_a_time_stamp_as_from_its_own_pandas_frame(spark):
    def table(frame):
        seen = "timestamp_seconds(1704067200 + cast(10800 * a as long)) as `last.seen`"
        return spark.createDataFrame(frame).selectExpr(seen, "k", frame.columns[-1])

    model = ju.fit_minimax(build(table(SALES).toPandas(), table(ADS).toPandas()), LINE)
    rows = table(SALES[:100])
    found = ju.predict(model, rows).toPandas()
    pd.testing.assert_frame_equal(found.drop(columns="uplift"), rows.toPandas())
    np.testing.assert_allclose(found.uplift, ju.predict(model, rows.toPandas()), atol=1e-3)


@pytest.mark.release
@pytest.mark.parametrize(("columns", "rows", "partitions"), [(100, 600_000, 1), (1900, 36_000, 8)])
def test_the_sample_fits_sparks_default_driver(spark, columns, rows, partitions):
    names = [f"x{i}" for i in range(columns)]
    drawn = (f"rand({1000 * i + 100}) {name}" for i, name in enumerate(names))
    table = spark.range(rows, numPartitions=partitions).selectExpr("id % 5 k", "rand(0) y", *drawn)
    assert build(table, ADS, extra_features=names).rows["outcomes"] == rows


def test_a_frame_of_spark_connect_is_refused():
    """Its class cannot be imported without gRPC, so one of the same module and parent stands in."""
    parent = pytest.importorskip("pyspark.sql").DataFrame
    connect = type("DataFrame", (parent,), {"__module__": "pyspark.sql.connect.dataframe"})
    with pytest.raises(ValueError, match=r"Spark Connect.*Parquet"):
        build(object.__new__(connect), ADS)


def test_a_worker_in_another_process_keeps_float64(client, x64, key):
    import dask.dataframe as dd

    data = build(SALES, ADS)
    model = ju.fit_minimax(data, ju.gaussian_basis(key, data, 20), 1e-9, 1e-9)
    found = ju.predict(model, dd.from_pandas(SALES, npartitions=1)).compute()
    np.testing.assert_allclose(found, ju.predict(model, SALES), atol=1e-9, rtol=0)
