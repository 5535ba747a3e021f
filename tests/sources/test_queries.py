"""Tables that come from joins and sums, and engines that are left as they were found."""

import sys
import types

import duckdb
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import jaxuplift as ju
from jaxuplift.data.printing import progress_bar
from jaxuplift.sources.checksums import checksum
from tests.helpers import build, customers, relative, unloaded

LINE = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
SALES, ADS = customers(rows=6000)


@pytest.fixture(scope="module")
def model():
    return ju.fit_minimax(build(SALES, ADS), LINE)


def as_a_sum_gives(frame):
    """Each pass has another order, and other last bits."""
    table, rng = pl.from_pandas(frame), np.random.default_rng(0)

    def rows():
        blurred = table.with_columns(y=pl.col("y") * (1 + 1e-15 * rng.normal(size=len(table))))
        return blurred[rng.permutation(len(table))]

    return pl.defer(rows, schema=table.schema)


def test_thin_strata_keep_their_rows_in_any_order(key, sample_rows):
    sample_rows(1500)
    store, usual = np.arange(6000) % 300, np.random.default_rng(0).normal(0, 3, 300)
    sales, ads = SALES.assign(store=store, y=SALES.y + usual[store]), ADS.assign(store=store)
    found, wanted = (
        ju.average_uplift(key, build(table, ads, features=[], strata="store"))
        for table in (as_a_sum_gives(sales), sales)
    )
    assert found.value == pytest.approx(wanted.value, abs=wanted.std_error / 2)


def test_distinct_rows_keep_their_fold_and_their_part_in_any_order(key, sample_rows):
    sample_rows(600)
    data = build(as_a_sum_gives(SALES), ADS)

    def in_one_fold(batch):
        return np.sum(batch.x[:, 0] * (batch.identity % 4 == 0))

    first, second = (data.source("outcomes").sum(in_one_fold) for _ in range(2))
    assert first == pytest.approx(second, abs=1e-2)
    parts = [ju.moments(part, LINE).sums["outcomes"].gram for part in (*ju.split(key, data), data)]
    assert relative(parts[0] + parts[1], parts[2]) < 1e-5


def test_a_split_of_equal_rows_names_the_order_that_it_needs(key, sample_rows):
    sample_rows(600)
    data = build(as_a_sum_gives(SALES[["k"]].assign(y=1.0 * (SALES.y > 6))), ADS)
    with pytest.raises(ValueError, match=r"same order.*sort.*cluster="):
        ju.split(key, data)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_checksum_ignores_rounding_and_sees_one_change(dtype):
    rng = np.random.default_rng(0)
    table = SALES.astype(dict.fromkeys("abcy", dtype))
    wanted, order = checksum(pa.table(table)), rng.permutation(6000)
    blur = (1 + 20 * np.finfo(dtype).eps * rng.normal(size=6000)).astype(dtype)
    again = pa.table(table.assign(y=table.y * blur)).take(order)
    assert wanted.agrees_with(checksum(again[:100]) + checksum(again[100:]))
    alike = table.index[(table.k == 0) & (table.plan == "x")][:2]
    for rows, values in [(alike[:1], dtype(0)), (alike, table.y[alike[::-1]].to_numpy())]:
        changed = table.copy()
        changed.loc[rows, "y"] = values
        assert not wanted.agrees_with(checksum(pa.table(changed)))


def test_a_refusal_leaves_the_duckdb_connection_free():
    connection = duckdb.connect()
    table = connection.sql("select i / 7 a, i % 2 k, null::double y from range(400000) r(i)")
    with pytest.raises(ValueError, match="an empty cell") as kept:  # as a notebook keeps it
        build(table, ADS)
    assert connection.sql("select 1").fetchall() == [(1,)], kept


def test_duckdbs_predictions_belong_to_its_connection_and_change_no_value(model):
    connection = duckdb.connect()
    connection.sql("set timezone = 'America/New_York'")
    connection.from_df(SALES).to_table("sales")
    extras = """12345678901234567.891 price, timestamptz '2024-01-01 22:00:00' seen, null::int gap,
        9007199254740993 big, 'nan'::double odd, '' blank, ['a,b', null] tags, '\\xff'::blob raw"""
    table = connection.sql(f"select *, {extras} from sales")
    found = ju.predict(model, table)
    assert connection.sql("select 1").fetchall() == [(1,)]
    found.to_table("scored")
    differing = f"select * exclude uplift from scored except all select *, {extras} from sales"
    assert connection.sql(differing).fetchall() == []
    assert found.types[:-1] == table.types
    uplift = connection.sql("select uplift from scored").df().uplift.to_numpy()
    assert relative(uplift, np.asarray(ju.predict(model, SALES))) < 1e-6
    with pytest.raises(ValueError, match="needs the column name"):
        ju.predict(model, table.select('*, 1 as "Uplift"'))


def test_a_dataset_keeps_its_scan_options_and_its_filter(tmp_path):
    path = tmp_path / "sales.parquet"
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    pq.write_table(pa.table(SALES), path, row_group_size=1000, **options)
    assert build(ds.dataset(path).filter(ds.field("a") > 0), ADS).rows["outcomes"] == sum(
        SALES.a > 0
    )
    content = bytearray(path.read_bytes())
    content[content.find(SALES.y.to_numpy()[100].tobytes()) + 6] ^= 0x10
    path.write_bytes(content)
    checked = ds.ParquetFragmentScanOptions(page_checksum_verification=True)
    table = ds.dataset(path, format=ds.ParquetFileFormat(default_fragment_scan_options=checked))
    with pytest.raises(ValueError, match=r"^The table cannot be read.*CRC"):
        build(table, ADS)


def test_pandas_periods_in_parquet_are_a_panels_periods(key, tmp_path):
    rng, (region, week) = np.random.default_rng(0), np.indices((20, 12)).reshape(2, -1)
    cells = pd.DataFrame(
        {"k": region, "week": pd.period_range("2024-11", periods=12, freq="W")[week]}
    )
    spend = 1.0 * (region < 5) * (week > 8)
    sales, report = cells.assign(y=rng.normal(10, 1, 240) + spend), cells.assign(spend=spend)
    sales.to_parquet(tmp_path / "sales.parquet")

    def total(table):
        data = ju.from_frames(
            table, ju.cells(report, rate="spend"), "y", population="k", period="week"
        )
        return ju.lift(key, data).total.value

    assert total(ds.dataset(tmp_path)) == pytest.approx(total(sales))


def test_a_pass_follows_the_default_device(sample_rows):
    sample_rows(500)
    seen, device = set(), jax.devices()[-1]
    with jax.default_device(device):
        build(unloaded(SALES), ADS).source("outcomes").sum(
            lambda _: seen.add(jax.default_device.value)
        )
    assert seen == {device}


def test_a_log_gets_no_progress_bar_because_pyspark_has_imported_ipykernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    assert progress_bar(True, "outcomes").disable


def test_a_duckdb_that_would_spoil_its_results_is_refused(monkeypatch, model):
    monkeypatch.setattr(duckdb, "__version__", "1.5.6")
    with pytest.raises(ValueError, match=r"DuckDB 2\.0 or later"):
        ju.predict(model, duckdb.connect().from_df(SALES))
