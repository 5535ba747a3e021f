import datetime
import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxuplift as ju
from tests.helpers import campaign, real_file

ROWS = 200
NAMES = {"outcome": "spend", "treatment": "mailed", "population": "wave"}


def frames():
    rng = np.random.default_rng(0)

    def people():
        return pd.DataFrame(
            {
                "age": np.where(rng.random(ROWS) < 0.1, np.nan, rng.integers(18, 80, ROWS)),
                "member": rng.random(ROWS) < 0.5,
                "city": rng.choice(["Oslo", "Rome", "São Paulo", None], ROWS),
                "joined": pd.Timestamp("2024-01-01")
                + pd.to_timedelta(rng.integers(0, 700, ROWS), "D"),
                "wave": np.resize(["spring", "autumn"], ROWS),
            }
        )

    mailed = np.resize(["Yes", "no ", "YES", "No", "yes", "No", "no", "no"], ROWS)
    return people().assign(spend=rng.normal(size=ROWS)), people().assign(mailed=mailed, own=1)


SALES, MAILINGS = frames()


def build(sales=SALES, mailings=MAILINGS, **options):
    return ju.from_frames(sales, mailings, **NAMES | options)


def test_the_encoding_is_the_one_described():
    data = build()
    cities = ("city is empty", "city=Oslo", "city=Rome", "city=São Paulo")
    assert data.encoding.names == ("age", "age is empty", "member", *cities, "joined")
    x = np.asarray(data.outcomes.x)
    median = pd.concat([SALES.age, MAILINGS.age]).median()
    np.testing.assert_array_equal(x[:, 0], SALES.age.fillna(median))
    np.testing.assert_array_equal(
        x[:, [1, 3, 5]].T, [SALES.age.isna(), SALES.city.isna(), SALES.city == "Rome"]
    )
    np.testing.assert_array_equal(x[:, 7], (SALES.joined - pd.Timestamp(0)).dt.days)
    assert data.treatments.label[:4].tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        pd.DataFrame.convert_dtypes,
        lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
        lambda f: f.astype(object),
        lambda f: f.astype({"city": "category", "wave": "category", "member": int}),
        lambda f: f.assign(city=f.city.str.upper().str.normalize("NFD").fillna("") + " "),
        lambda f: f.assign(joined=f.joined.dt.date),
        lambda f: f.assign(joined=f.joined.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda f: pl.from_pandas(f).cast({"joined": pl.Date, "city": pl.Categorical}),
        lambda f: f[f.columns[::-1]].set_axis(f.index[::-1]),
    ],
)
def test_every_way_to_hold_a_table_gives_the_same_numbers(convert):
    found, wanted = build(mailings=convert(MAILINGS)).treatments, build().treatments
    for field in ("x", "label", "population"):
        np.testing.assert_array_equal(getattr(found, field), getattr(wanted, field))


def test_a_large_offset_is_taken_out():
    seconds = 1.7e9 + np.arange(ROWS) / 7
    data = build(SALES.assign(at=seconds), MAILINGS.assign(at=seconds), features="at")
    np.testing.assert_allclose(np.diff(data.outcomes.x[:, 0]), 1 / 7, rtol=1e-4)
    with pytest.raises(ValueError, match="raw values of 'at'"):
        data.encoding.features(seconds)


@pytest.mark.filterwarnings("ignore:The penalty")
def test_predict_matches_columns_by_name():
    data = build()
    model = ju.fit_minimax(data, ju.LinearBasis(), 0.1, 0.1)
    wanted = ju.predict(model, data.outcomes.x)
    shuffled = pl.from_pandas(SALES[SALES.columns[::-1]].assign(extra="?"))
    np.testing.assert_array_equal(ju.predict(model, shuffled), wanted)
    one = {"age": [None], "member": [True], "city": ["Lima"], "joined": [datetime.date(2025, 1, 1)]}
    with pytest.warns(ju.UpliftWarning, match="'city' has the new level.*Lima"):
        assert np.isfinite(ju.predict(model, pd.DataFrame(one))).all()
    with pytest.raises(ValueError, match=r"lacks the column.*'age'"):
        ju.predict(model, SALES.drop(columns="age"))


def test_a_later_table_needs_the_first_encoding():
    first, later = build(), (SALES.dropna(), MAILINGS.dropna())
    moments = ju.moments(first, ju.ConstantBasis())
    ju.merge(moments, ju.moments(build(*later, encoding=first.encoding), ju.ConstantBasis()))
    with pytest.raises(ValueError, match="encoding="):
        ju.merge(moments, ju.moments(build(*later), ju.ConstantBasis()))


def both(**columns):
    return SALES.assign(**columns), MAILINGS.assign(**columns)


COMMAS = [f"{i},5" for i in range(ROWS)]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ((SALES.drop(columns="wave"), MAILINGS), r"outcomes lacks the column.*'wave'.*'age'"),
        ((SALES.assign(spend=SALES.age), MAILINGS), "'spend'.*empty cell.*first at row"),
        ((SALES.assign(spend=COMMAS), MAILINGS), "'spend'.*'0,5'"),
        ((SALES, MAILINGS.assign(mailed=MAILINGS.city)), "'mailed'.*empty label"),
        ((SALES, MAILINGS.assign(mailed=["yes", " "] * 100)), "'mailed'.*empty label.*row 1"),
        ((SALES, MAILINGS.assign(mailed=MAILINGS.wave)), "'mailed'.*'autumn', 'spring'.*treated="),
        ((SALES, MAILINGS.replace("autumn", "fall")), "'wave'.*'autumn'.*'fall'"),
        ((SALES, MAILINGS.assign(age=COMMAS)), "'age' is number in outcomes.*text.*'0,5'"),
        ((SALES, MAILINGS.assign(age=np.nan)), "'age' is wholly empty in treatments"),
        ((SALES, MAILINGS.assign(age=np.inf)), "'age' has infinity"),
        (both(price=np.resize(COMMAS[:9], ROWS)), "'price' is text that looks like numbers.*'0,5'"),
        (both(email=[f"{i}@x" for i in range(ROWS)]), "'email' looks like an identifier.*'0@x'"),
        (both(row=np.arange(ROWS)), "'row' looks like an identifier"),
        (both(customer_id=np.arange(ROWS) ** 3), "'customer_id' looks like an identifier"),
        (
            both(**{f"c{i}": np.resize([f"v{j}" for j in range(90)], ROWS) for i in range(30)}),
            "limit",
        ),
        ((SALES.to_dict("list"), MAILINGS), "in memory"),
        ((SALES[:0], MAILINGS), "empty"),
        ((SALES, MAILINGS.rename(columns={"age": "Age "})), "'age'.*spelled 'Age '.*Rename"),
        ((SALES.assign(zip_code=1), MAILINGS.assign(ZipCode=1)), "'zip_code'.*spelled 'ZipCode'"),
    ],
)
def test_a_bad_table_gets_an_error_that_names_the_cause(tables, message):
    with pytest.raises(ValueError, match=message):
        build(*tables)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
def test_a_separator_at_the_end_of_each_line_adds_no_feature(read_csv):
    def saved(frame):
        text = frame.drop(columns="joined").to_csv(index=False, lineterminator="\n")
        return read_csv(io.StringIO(text.replace("\n", ",\n")))

    assert build(saved(SALES), saved(MAILINGS)).encoding.names == build().encoding.names[:-1]


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
def test_blank_lines_are_no_rows(read_csv):
    text = SALES.to_csv(index=False, lineterminator="\n")
    blank = "\n" + "," * (SALES.shape[1] - 1) + "\n"
    found, wanted = (build(read_csv(io.StringIO(t)), MAILINGS) for t in (text + blank, text))
    assert found.encoding == wanted.encoding
    np.testing.assert_array_equal(found.outcomes.x, wanted.outcomes.x)


def test_weights_clusters_and_a_named_treatment():
    sales, mailings = both(w=np.arange(ROWS) + 1.0, store=np.arange(ROWS) % 9)
    mailings = mailings.assign(mailed=np.resize(["card", "none", "none"], ROWS))
    data = build(sales, mailings, weight="w", cluster="store", treated="card")
    assert data.encoding.names == build().encoding.names
    assert (data.clusters, data.outcomes.weight[2], data.treatments.label[0]) == (9, 3, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "outcome", "treatment", "treated", "drop"),
    [
        ("hillstrom.csv.gz", "visit", "segment", "Womens E-Mail", ["conversion", "spend"]),
        ("jobs.csv", "re78", "trt", 1, []),
        ("welfare.csv.gz", "y", "w", 1, []),
    ],
)
def test_real_files_fit_alike_from_pandas_and_polars(key, file, outcome, treatment, treated, drop):
    raw = pd.read_csv(real_file(file))
    rng, arm = np.random.default_rng(0), (raw[treatment] == treated).to_numpy()
    wave = np.where(rng.random(len(raw)) < np.where(arm, 0.85, 0.15), "a", "b")
    side, usable = rng.random(len(raw)) < 0.5, (raw[treatment] != "Mens E-Mail").to_numpy()
    ours = raw.drop(columns=drop).assign(wave=wave)
    theirs = pl.read_csv(real_file(file), infer_schema_length=None)
    theirs = theirs.drop(drop).with_columns(wave=wave)
    predictions = []
    for frame, pick in ((ours, ours.__getitem__), (theirs, theirs.filter)):
        tables = pick(side & usable), pick(~side & usable)
        data = ju.from_frames(*tables, outcome, treatment, "wave", treated=treated)
        predictions.append(ju.predict(ju.fit(key, data), frame))
    assert np.isfinite(predictions).all()
    np.testing.assert_allclose(*predictions, rtol=1e-6)


def test_a_list_where_one_column_is_needed_is_refused_by_name():
    sales, ads = campaign()
    with pytest.raises(ValueError, match=r"outcome= takes one column.*once for each"):
        ju.from_frames(sales, ads, ["y", "a"], "t", "k")
    for argument in ("weight", "cluster"):
        with pytest.raises(ValueError, match=f"{argument}= takes the name of one column"):
            ju.from_frames(sales, ads, "y", "t", "k", **{argument: ["a"]})
    np.testing.assert_allclose(ju.from_frames(sales, ads, ["y"], "t", "k").outcomes.label, sales.y)


@pytest.mark.parametrize("argument", ["weight", "cluster", "period", "tested"])
def test_false_is_not_taken_for_the_column_0(argument):
    sales, ads = (table.rename(columns={"a": 0}) for table in campaign())
    with pytest.raises(ValueError, match=f"{argument}= takes the name of one column, or None"):
        ju.from_frames(sales, ads, "y", "t", "k", **{argument: False})


def test_labels_may_be_in_columns_that_are_named_by_numbers():
    sales, ads = (table.assign(w=2 + table.index % 3, s=table.index % 9) for table in campaign())
    wanted = ju.from_frames(sales, ads, "y", "t", "k", weight="w", cluster="s")
    numbers = {"s": 0, "k": 1, "w": 2, "y": 2024, "t": 2025}
    sales, ads = sales.rename(columns=numbers), ads.rename(columns=numbers)
    found = ju.from_frames(sales, ads, 2024, 2025, 1, weight=2, cluster=0)
    for name, table in wanted.tables().items():
        jax.tree.map(np.testing.assert_array_equal, found.table_of(name), table)
    with pytest.raises(ValueError, match=r"must be text, unlike \[2\]"):
        ju.from_frames(sales, ads, 2024, 2025, 1, features=2)
