"""`fit` on folders of Parquet files: its time, memory and error, and a needle in 50 million rows.

Each case runs in a process of its own. The files take about 5 GB in the temporary folder.
"""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

import jaxuplift as ju
from benchmarks import report
from benchmarks.speed.timing import apart, peak_megabytes

COLUMNS, FILE_ROWS, KEY = [f"x{i}" for i in range(20)], 500_000, jax.random.key(0)
NEEDLE_RATES, NEEDLE_GAIN = np.linspace(0, 0.9, 40), 0.0004


def features(rng, rows):
    return pd.DataFrame(rng.standard_normal((len(COLUMNS), rows), np.float32).T, columns=COLUMNS)


def uplift(d):
    return 0.5 + 0.4 * d.x0 + 0.5 * (d.x1 > 0.3) * np.tanh(d.x2)


def customers(seed, rows, label):
    """Ten regions, whose rates run from about 0.2 to 0.8. `label` is "y" or "t"."""
    rng = np.random.default_rng([*np.ravel(seed), label == "y"])
    d = features(rng, rows).assign(k=rng.integers(10, size=rows))
    t = rng.random(rows) < 0.2 + d.k / 15 + 0.1 * np.tanh(d.x3)
    y = d.x0 + np.sin(d.x4) + t * uplift(d) + rng.standard_normal(rows)
    return d.assign(**{label: y if label == "y" else t})


def in_segment(d):
    return d.x7 > 0.8416  # a fifth of the rows


def conversions(seed, rows, label):
    rng = np.random.default_rng(seed)
    d = features(rng, rows).assign(k=rng.integers(len(NEEDLE_RATES), size=rows))
    t = rng.random(rows) < NEEDLE_RATES[d.k]
    chance = 0.002 * (1 + 0.5 * np.tanh(d.x0)) + NEEDLE_GAIN * t * in_segment(d)
    return d.assign(**{label: rng.random(rows) < chance})


def write(folder, draw, rows, label, seed=0):
    (folder / label).mkdir()
    for i in range(rows // FILE_ROWS):
        table = pa.Table.from_pandas(draw([seed, i], FILE_ROWS, label))
        pq.write_table(table, folder / label / f"{i:04}.parquet", use_dictionary=False)


def first_files(folder, rows):
    return ds.dataset(sorted(folder.iterdir())[: rows // FILE_ROWS])


def growth(folder, rows):
    """Of two tables with so many rows between them."""
    start = time.perf_counter()
    data = ju.from_frames(*(first_files(folder / n, rows // 2) for n in "yt"), "y", "t", "k")
    read = time.perf_counter()
    model = ju.fit(KEY, data, progress=False)
    found = {"rows": rows, "from_frames s": read - start, "fit s": time.perf_counter() - read}
    fresh = features(np.random.default_rng(1), 100_000)
    error = np.asarray(ju.predict(model, fresh)) - uplift(fresh)
    return found | {"peak MB": peak_megabytes(), "RMSE": np.sqrt(np.mean(error**2))}


def answer(folder, rows):
    data = ju.from_frames(*(first_files(folder / n, rows // 2) for n in "yt"), "y", "t", "k")
    data, times = ju.cross_fit(KEY, data), []
    for _ in range(2):
        start = time.perf_counter()
        ju.average_uplift(KEY, data)
        times.append(time.perf_counter() - start)
    return 1e6 * times[-1] / (rows // 2)


def regions(seed, rows, _):
    """Ten columns in 30 regions, whose rates a report gives."""
    rng = np.random.default_rng(seed)
    d = features(rng, rows)[COLUMNS[:10]].astype(float).assign(k=rng.integers(30, size=rows))
    return d.assign(y=d.x0 + (rng.random(rows) < d.k / 30) * uplift(d) + rng.standard_normal(rows))


def memory(folder, rows):
    spend = ju.cells(pd.DataFrame({"k": range(30), "rate": np.arange(30) / 30}), rate="rate")
    sales = first_files(folder / "y", rows)
    data = ju.from_frames(sales, spend, "y", population="k", extra_features=COLUMNS[:10])
    read = peak_megabytes()
    ju.average_uplift(KEY, data)
    return {"rows": rows, "peak MB once read": read, "after the average": peak_megabytes()}


def needle(folder, rows):
    rates = pd.DataFrame({"k": range(len(NEEDLE_RATES)), "rate": NEEDLE_RATES})
    sales, spend = first_files(folder / "y", rows), ju.cells(rates, rate="rate")
    data = ju.from_frames(sales, spend, "y", population="k", extra_features=COLUMNS)
    model, fresh = ju.fit(KEY, data, progress=False), features(np.random.default_rng(1), 100_000)
    found, inside = np.asarray(ju.predict(model, fresh), float), in_segment(fresh).to_numpy()
    return {
        "points inside": 100 * found[inside].mean(),
        "points outside": 100 * found[~inside].mean(),
        "of the top fifth, inside": inside[found.argsort()[-len(found) // 5 :]].mean(),
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000, help="in the longest case")
    parser.add_argument("--needles", type=int, default=3, help="how many draws of that problem")
    given, results = parser.parse_args(arguments), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label in "yt":
            write(folder, customers, given.rows // 2, label)
        sizes = given.rows // 10, given.rows
        short, long = results["Growth"] = [apart(growth, folder, rows) for rows in sizes]
        more = sum(long[part] - short[part] for part in ("from_frames s", "fit s"))
        costs = {"from_frames and fit": 1e6 * more / (long["rows"] - short["rows"])}
        costs["an answer, per outcome row"] = apart(answer, folder, sizes[0])
        results["Each further row"] = [{"work": work, "µs": cost} for work, cost in costs.items()]
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), regions, 20_000_000, "y")
        results["Memory"] = [apart(memory, Path(name), rows) for rows in (2_000_000, 20_000_000)]
    for seed in range(given.needles):
        with tempfile.TemporaryDirectory() as name:
            write(Path(name), conversions, given.rows, "y", seed)
            found = {"seed": seed} | apart(needle, Path(name), given.rows)
            results.setdefault("A gain of 0.04 points in a fifth of the rows", []).append(found)
    report.publish(results, given.json)
