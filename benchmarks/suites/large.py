"""Time, peak memory and rounding on large data. Each case runs in a process of its own."""

import warnings

import jax
import numpy as np
import pandas as pd

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.cases import frame
from benchmarks.speed.timing import apart, peak_megabytes, seconds, tables, warm
from jaxuplift.scenarios.strata import Courts

BATCH, KEY = 500_000, jax.random.key(0)


def streamed(rows, dtype):
    """Moments of rows that are drawn as they are needed. Drawing them is part of the time."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    first, found = tables(BATCH, 10), []
    encoding, basis = ju.separate_labels(*first).encoding, ju.GaussianBasis(first[0][0][:100], 4.5)

    def run(count):
        stream = (ju.separate_labels(*tables(BATCH, 10, seed=i), encoding=encoding) for i in count)
        found.append(ju.stream_moments(stream, basis, progress=False))
        return found[-1]

    run(range(2))
    time = seconds(lambda: run(range(rows // BATCH)))
    row = {"rows": f"{rows:,}", "dtype": dtype, "ns per row": 1e9 * time / rows}
    return row | {"peak MB": peak_megabytes()}, [np.asarray(getattr(found[-1], m)) for m in "AbC"]


def fitted(rows, columns=20, populations=2):
    data = ju.separate_labels(*tables(rows, columns, populations=populations))
    first, again = (seconds(lambda: ju.fit(KEY, data, progress=False)) for _ in range(2))
    sizes = {"rows": f"{rows:,}", "columns": columns, "populations": f"{populations:,}"}
    return sizes | {"first s": first, "warm s": again, "peak MB": peak_megabytes()}


def stratified(strata):
    """The same rows, with or without their 3,000 courts of 3 judges."""
    draw = Courts(3000, 3, (90_000, 90_000)).draw(0)
    frames = pd.DataFrame(draw.outcomes), pd.DataFrame(draw.treatments)
    warnings.simplefilter("ignore", ju.UpliftWarning)

    def run():
        data = ju.from_frames(*frames, **draw.roles | {"strata": strata})
        return ju.fit(KEY, data, progress=False)

    first, *again = (seconds(run) for _ in range(4))
    found = {"first s": first, "warm s": np.median(again), "peak MB": peak_megabytes()}
    return {"strata": strata or "none"} | found


def panel(regions, periods):
    """A total for each cell. A fifth of the regions are tested in the last fifth of the periods."""
    rng, (region, period) = np.random.default_rng(0), np.indices((regions, periods)).reshape(2, -1)
    cost = 1.0 * (region < regions / 5) * (period >= 0.8 * periods)
    sales = rng.lognormal(size=regions)[region] * rng.normal(10, 1, len(cost)) + cost
    table = pd.DataFrame({"region": region, "period": period, "cost": cost, "sales": sales})

    def read():
        spend = ju.cells(table, rate="cost")
        return ju.from_frames(table, spend, "sales", population="region", period="period")

    data = read()
    calls = read, lambda: ju.lift(KEY, data).total, lambda: ju.fit(KEY, data, progress=False)
    times = dict(zip(("read s", "lift s", "fit s"), warm(*calls, repeats=3), strict=True))
    return {"regions": regions, "periods": periods} | times | {"peak MB": peak_megabytes()}


def shortcuts():
    """A report's size does not matter, and cross-fitted data are not fitted again."""
    (x, y, k), (_, t, k_t) = tables(40_000, 5, populations=1000)
    sales, rates = frame(x, y=y, k=k), np.bincount(k_t, t) / np.bincount(k_t)
    extra = [f"x{i}" for i in range(5)]

    def answer(treatments, **names):
        data = ju.from_frames(sales, treatments, "y", population="k", extra_features=extra, **names)
        return ju.average_uplift(KEY, data)

    counts = pd.DataFrame({"k": range(1000), "reached": 1e6 * rates, "people": 1e6})
    rows = pd.DataFrame({"k": range(1000), "t": np.arange(1000) < 500})
    data = ju.separate_labels(*tables(20_000, 5))
    done = ju.cross_fit(KEY, data)
    pairs = {
        "a billion people in 1,000 cells, over 1,000 rows": (
            lambda: answer(ju.cells(counts, "reached", "people")),
            lambda: answer(rows, treatment="t"),
        ),
        "average_uplift after cross_fit, over without": (
            lambda: ju.average_uplift(KEY, done),
            lambda: ju.average_uplift(KEY, data),
        ),
    }
    warnings.simplefilter("ignore", ju.UpliftWarning)
    return [
        {"time of": name, "ratio": np.divide(*warm(*pair, repeats=3))}
        for name, pair in pairs.items()
    ]


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="of the longer stream")
    given = parser.parse_args(arguments)
    cases = (given.rows // 10, "float32"), (given.rows, "float32"), (given.rows, "float64")
    streams, (_, single, double) = zip(*(apart(streamed, *case) for case in cases), strict=True)
    streams[1]["difference from float64"] = max(
        np.abs(a - b).max() / np.abs(b).max() for a, b in zip(single, double, strict=True)
    )
    fits = [apart(fitted, rows) for rows in (20_000, 200_000, 2_000_000)]
    fits += [apart(fitted, 40_000, 6, populations) for populations in (2, 2000)]
    strata = [apart(stratified, name) for name in (None, "court")]
    panels = [apart(panel, *shape) for shape in ((210, 365), (10_000, 200), (1000, 2000))]
    results = {"stream_moments": streams, "fit": fits, "Strata": strata, "Panels": panels}
    results["Shortcuts"] = shortcuts()
    report.publish(results, given.json)
