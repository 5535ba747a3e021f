import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.data.source import InMemory
from jaxuplift.scenarios import SCENARIOS, STUDIES
from jaxuplift.stages.rates.at_rows import fit_rates_for_rows

ROOT = Path(__file__).parent.parent


def jit_once(function):
    """`jax.jit` for a large program that runs once on few rows, and so is not worth optimising."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def labels(draw):
    return ju.separate_labels(draw.outcomes, draw.treatments)


def variant(name, **changes):
    return dataclasses.replace(SCENARIOS[name], **changes)


def identical_policies(name="linear"):
    return variant(name, policies=SCENARIOS[name].policies[:1] * 2)


def rmse(model, draw):
    return np.sqrt(np.mean((np.asarray(ju.predict(model, draw.x_test)) - draw.uplift_test) ** 2))


def relative(found, wanted):
    return np.abs(np.asarray(found) - wanted).max() / np.abs(wanted).max()


def standard_errors_from(values, truth):
    return abs(np.mean(values) - truth) / (np.std(values, ddof=1) / len(values) ** 0.5)


def tables(seed=0, rows=(700, 500), columns=3):
    """Weighted tables of unequal sizes, in random order."""
    rng = np.random.default_rng(seed)

    def table(n, outcome):
        x, k = rng.normal(size=(n, columns)), (rng.random(n) < 0.4).astype(int)
        t = (rng.random(n) < np.where(k == 0, 0.8, 0.2)).astype(float)
        y = x[:, 0] + t * (1 + x[:, -1]) + rng.normal(size=n)
        return x, y if outcome else t, k, rng.uniform(0.5, 2, n)

    return table(rows[0], True), table(rows[1], False)


def real_file(name):
    folder = os.environ.get("JAXUPLIFT_DATA")
    if not folder:
        pytest.skip("JAXUPLIFT_DATA does not name the folder of real data")
    return Path(folder) / name


def start_python(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=280)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def reference_table(frame, label, columns=(), population="k"):
    """A frame as `reference.two_stage` takes it, with the column w as its weight if it has one."""
    parts = frame[list(columns)], frame[label], frame[population]
    return [part.to_numpy() for part in (*parts, *([frame.w] if "w" in frame else []))]


def textbook_error(data):
    """The reference's standard error for a constant uplift, worked out apart from the estimator."""
    tables = [(t.x, t.label, t.population, t.weight) for t in data.tables().values()]
    return reference.two_stage(*([*map(np.asarray, table)] for table in tables))[1]


def within(estimate, truth, error):
    """Whether it is near the truth, by a standard error that the test has worked out itself.

    Its own must be like that one, so that a fault which inflates it cannot pass.
    """
    assert 0.7 < estimate.std_error / error < 1.4, (estimate, error)
    return abs(estimate.value - truth) < 3.5 * error


def study(name, **changes):
    return dataclasses.replace(STUDIES[name], **changes)


def small_study(**changes):
    """Thirty regions, each too small for a fit of its own, which keeps a test quick."""
    return study("regions", **{"populations": 30, "rows": (9000, 4500), "uneven": 0.0} | changes)


def campaign(seed=0, uplift=lambda d: 1, rates=lambda d: 0.8 - 0.6 * d.k, change=None, count=2):
    """Frames of outcomes and of treatments, with the columns a, b and c and the population k."""
    rng, rows = np.random.default_rng(seed), 4000

    def table():
        d = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
        d = d.assign(k=rng.integers(count, size=rows))
        d = change(d, rng) if change else d
        d["t"] = 1 * (rng.random(rows) < rates(d))
        return d.assign(y=d.b + d.t * uplift(d) + rng.normal(size=rows))

    return table().drop(columns="t"), table().drop(columns="y")


def build(outcomes, treatments, **options):
    return ju.from_frames(outcomes, treatments, "y", "t", "k", **options)


def warns(text):
    return pytest.warns(ju.UpliftWarning, match=text)


def assert_like_the_reference(found, wanted):
    """The moments, their solution and its objective."""
    saddle, solution = ju.solve(found, 1e-3, 2e-3), reference.solve(wanted, 1e-3, 2e-3)
    for ours, theirs in zip(
        (found.A, found.b, found.C, *saddle[:2]), wanted + solution, strict=True
    ):
        assert relative(ours, theirs) < 1e-8
    value = reference.objective(*solution, wanted, 1e-3, 2e-3)
    assert relative(ju.objective(saddle, found, 1e-3, 2e-3), value) < 1e-8


def courts(
    seed=0, shape=(8, 5), rows=(6000, 6000), *, years=1, gap=0.25, uplift=lambda d: 1, own=0.0
):
    """Frames of outcomes and of treatments, for judges k in a `shape` of courts by seats.

    The court and the year move the rate and the outcome together. `gap` may differ by court, and
    `own` is the spread of the judges' own effects.
    """
    rng = np.random.default_rng([seed, 23])
    level, trend = rng.uniform(0.35, 0.65, shape[0]), rng.uniform(-0.05, 0.05, years)
    lenience = np.reshape(gap, (-1, 1)) * np.linspace(-1, 1, shape[1])[None] * np.ones(shape)
    effects = own * rng.normal(size=shape)

    def table(size):
        k = rng.permutation(size) % lenience.size
        d = pd.DataFrame({"k": k, "court": k // shape[1], "seat": k % shape[1]})
        d = d.assign(a=rng.normal(size=size), year=rng.integers(years, size=size))
        d["rate"] = level[d.court] + trend[d.year] + lenience[d.court, d.seat]
        d["t"] = 1 * (rng.random(size) < d.rate)
        rest = d.a + 12 * (level[d.court] + trend[d.year]) + effects[d.court, d.seat]
        return d.assign(y=rest + d.t * uplift(d) + rng.normal(size=size))

    return table(rows[0]).drop(columns="t"), table(rows[1]).drop(columns="y")


def within_courts(outcomes, treatments, strata="court", features=("a",), **options):
    return build(outcomes, treatments, features=[*features], strata=strata, **options)


def courts_reference(outcomes, treatments, strata=("court",), columns=("a",), **options):
    """`reference.two_stage` for those frames."""
    tables = reference_table(outcomes, "y", columns), reference_table(treatments, "t", columns)
    levels = [frame[[*strata]].to_numpy() for frame in (outcomes, treatments)]
    return reference.two_stage(*tables, strata=levels if strata else None, **options)


def covers(estimate, truth):
    return estimate.lower <= truth <= estimate.upper


def is_near(estimate, truth, distance):
    """Whether the value is, and its interval says so: it covers, and is no wider than that."""
    return covers(estimate, truth) and estimate.upper - estimate.lower < 2 * distance


def geos(seed=0, shape=(30, 20), tested=8, launch=14, uplift=3.0, noise=0.01):
    """A total of sales and a cost for each geo and week. Budgets and the season follow size.

    `launch` may be one week for each tested geo. `base` is the sales without the cost.
    """
    rng, week = np.random.default_rng([seed, 24]), np.arange(shape[1])
    size = rng.lognormal(6, 0.8, (shape[0], 1))
    shocks = rng.normal(size=shape) @ np.linalg.cholesky(0.6 ** abs(week[:, None] - week)).T
    first = np.full((shape[0], 1), shape[1])
    first[:tested, 0] = launch
    base, cost = size * (1 + 0.2 * np.sin(week / 3) + noise * shocks), 0.05 * size * (week >= first)
    panel = pd.DataFrame(np.indices(shape).reshape(2, -1).T, columns=["geo", "week"])
    return panel.assign(base=base.ravel(), cost=cost.ravel(), sales=(base + uplift * cost).ravel())


def panel_of(panel, report=None, unlisted=None, **options):
    """Data from one frame like that, or from its sales and another report."""
    report = panel[["geo", "week", "cost"]] if report is None else report
    spend, sales = ju.cells(report, rate="cost", unlisted=unlisted), panel.drop(columns="cost")
    return ju.from_frames(sales, spend, "sales", population="geo", period="week", **options)


def shoppers(seed=0, rate=None, uplift=lambda d: 1 + d.a, shape=(24, 10), rows=12_000, shock=0.05):
    """Frames of outcomes and of treatments, by region k and week, with the feature a.

    By default, a third of the regions reach 70% from week 6 on. Regions and weeks have slopes in a.
    """
    rng = np.random.default_rng([seed, 25])
    level, shocks = np.linspace(1, -1, shape[0]) + rng.normal(size=shape[0]), rng.normal(size=shape)
    budget = rng.uniform(0.1, 0.5, shape)

    def table():
        k, week = np.divmod(rng.permutation(rows) % shocks.size, shape[1])
        d = pd.DataFrame(
            {"k": k, "week": week, "a": rng.normal(size=rows), "budget": budget[k, week]}
        )
        d["rate"] = rate(d) if rate else 0.7 * (k < shape[0] // 3) * (week >= 6)
        d["t"] = 1 * (rng.random(rows) < d.rate)
        rest = (level[k] + 0.2 * week) * (1 + 0.3 * d.a) + shock * shocks[k, week]
        d["effect"] = d.t * uplift(d)
        return d.assign(y=10 + rest + d.effect + 0.5 * rng.normal(size=rows))

    return table().drop(columns="t"), table()[["k", "week", "a", "t"]]


def report_of(sales, columns=()):
    keys = ["k", "week", *columns]
    return ju.cells(sales.groupby(keys, as_index=False).rate.mean(), rate="rate")


def with_exact_rates(sales, **options):
    options = {"extra_features": ["a"], "period": "week"} | options
    return build(sales, report_of(sales), **options)


def unloaded(frame):
    """A frame as an Arrow dataset in memory. Anything else stays as it is."""
    if not isinstance(frame, pd.DataFrame):
        return frame
    return ds.dataset(pa.Table.from_pandas(frame, preserve_index=False))


def parquet(folder, *frames):
    """A folder with a file for each frame, as a dataset."""
    folder.mkdir(exist_ok=True)
    for i, frame in enumerate(frames):
        frame.to_parquet(folder / f"part{i}.parquet", index=False)
    return ds.dataset(folder)


def customers(seed=0, count=2, rates=None, change=None, rest=lambda d: 0, rows=100_000):
    """Long frames like `campaign`'s, sorted by k, with a plan and an uplift that has a step."""
    rng = np.random.default_rng([seed, 26])

    def table():
        d = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
        d = d.assign(k=np.sort(rng.integers(count, size=rows)), plan=rng.choice([*"xyz"], rows))
        d = change(d, rng) if change else d
        d["t"] = 1 * (rng.random(rows) < (rates(d) if rates else 0.8 - 0.6 * d.k / (count - 1)))
        effect = d.t * (1 + d.a / 2 + (d.b > 0))
        return d.assign(y=5 + d.b + np.sin(d.c) + effect + rest(d) + rng.normal(size=rows))

    return table().drop(columns="t"), table().drop(columns="y")


def rates_at(rates, rows, encoding=None):
    """Fitted rates, carried to the rows of a table."""
    return fit_rates_for_rows(InMemory(rows), rows, rates, encoding or rates.encoding)[1]
