"""The same rows give the same answer in memory and on every engine, in whatever order they come."""

import itertools
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import jaxuplift as ju

ROWS, LINE = 3000, ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
CODINGS = [
    ((0, 1), {}),
    ((1, 2), {"treated": 2}),
    ((False, True), {}),
    (("control", "Mailed"), {"treated": "mailed"}),
    ((0.0, -5.0), {"dose": True}),
]


def tables(seed):
    """Two tables with a column of every kind, and the arguments that read them."""
    rng = np.random.default_rng(seed)
    codes, declared = CODINGS[seed % len(CODINGS)]
    stores = [uuid.uuid5(uuid.NAMESPACE_OID, str(i)).bytes for i in range(60)]
    zone = rng.choice(["Europe/Berlin", "America/New_York", "UTC"])

    def table():
        a, k, days = rng.normal(size=ROWS), rng.integers(2, size=ROWS), rng.integers(90, size=ROWS)
        t = 1 * (rng.random(ROWS) < 0.2 + 0.6 * k)
        columns = {
            "a.b": a,
            "seen": pd.Timestamp("2024-03-01", tz=zone) + pd.to_timedelta(days, "D"),
            "tenure": pd.to_timedelta(rng.integers(1000, size=ROWS), "h"),
            "quarter": pd.period_range("2024-01", periods=3, freq="Q")[days % 3],
            "band": pd.cut(rng.integers(18, 80, ROWS), [0, 30, 50, 99]),
            "store": np.array(stores, object)[rng.integers(60, size=ROWS)],
            "k": k,
            "t": np.array(codes)[t],
            "y": a + days / 50 + t * (1 + a / 2) + rng.normal(size=ROWS),
        }
        return pd.DataFrame(columns)

    return table().drop(columns="t"), table().drop(columns="y"), declared | {"cluster": "store"}


def portable(frame):
    """Only Arrow and Dask can hold pandas' own types."""
    return frame.astype({"quarter": str, "band": str})


def in_arrow(frame, _):
    table = pa.table(frame)
    store = table["store"].cast(pa.binary(16)).cast(pa.uuid())
    return ds.dataset(table.set_column(table.column_names.index("store"), "store", store))


def in_polars(frame, _):
    table, seeds = pl.from_pandas(portable(frame)), itertools.count()
    return pl.defer(
        lambda: table.sample(fraction=1, shuffle=True, seed=next(seeds)), schema=table.schema
    )


def in_duckdb(frame, _):
    rows = duckdb.connect().from_arrow(pa.table(portable(frame)))
    return rows.select("* replace (hex(store)::uuid as store)").order("random()")


def in_dask(frame, request):
    """The second partition's types have drifted."""
    dd = pytest.importorskip("dask.dataframe")
    request.getfixturevalue("client")

    def part(number):
        own = frame[number::2].sample(frac=1)
        return own.astype({"k": float, "band": str}) if number else own

    with pytest.importorskip("dask").config.set({"dataframe.convert-string": False}):
        return dd.from_map(part, range(2), meta=frame[:0], enforce_metadata=False)


def in_spark(frame, request):
    spark = request.getfixturevalue("spark")
    rows = spark.createDataFrame(pa.table(portable(frame))).coalesce(1)
    return (
        rows.selectExpr("*", "reflect('java.lang.Math', 'random') lot")
        .sortWithinPartitions("lot")
        .drop("lot")
    )


def cases(engine, seeds, *marks):
    name = engine.__name__.removeprefix("in_")
    return [pytest.param(engine, seed, marks=marks, id=f"{name}-{seed}") for seed in seeds]


@pytest.mark.parametrize(
    ("engine", "seed"),
    [
        *cases(in_polars, [0]),
        *cases(in_arrow, [1], pytest.mark.slow),
        *cases(in_duckdb, [2], pytest.mark.slow),
        *cases(in_dask, [3], pytest.mark.slow),
        *cases(in_spark, [4], pytest.mark.slow),
        *(
            case
            for engine in (in_arrow, in_polars, in_duckdb, in_dask)
            for case in cases(engine, range(5, 10), pytest.mark.release)
        ),
    ],
)
def test_the_same_rows_give_the_same_answer(key, engine, seed, request, sample_rows):
    sample_rows(1000)
    sales, ads, options = tables(seed)
    lazy = [engine(frame, request) for frame in (sales, ads)]
    if engine is in_spark:  # whose time stamps are the session's local ones
        sales, ads = (
            f.assign(seen=f.seen.dt.tz_convert("Asia/Tokyo").dt.tz_localize(None))
            for f in (sales, ads)
        )
    wanted = ju.from_frames(sales, ads, "y", "t", "k", **options)
    found = ju.from_frames(*lazy, "y", "t", "k", **options)
    assert found.encoding.names == wanted.encoding.names
    assert found.sample.clusters == 60

    # In one encoding the closed form is a sum over the same numbers, so it must agree closely.
    same = ju.from_frames(*lazy, "y", "t", "k", encoding=wanted.encoding, **options)
    ours, theirs = (ju.moments(data, LINE) for data in (same, wanted))
    np.testing.assert_allclose(ours.C, theirs.C, rtol=1e-3, atol=1e-3)
    ours, theirs = (ju.average_uplift(key, data) for data in (found, wanted))
    assert ours.value == pytest.approx(theirs.value, abs=theirs.std_error)
    assert ours.std_error == pytest.approx(theirs.std_error, rel=0.25)
