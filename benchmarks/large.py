"""Time, peak memory and rounding on large data. Each case runs in a process of its own."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import jaxuplift as ju
from benchmarks import report
from benchmarks.timing import seconds, tables

BATCH = 500_000


def peak_megabytes():
    unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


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


def fitted(rows):
    data = ju.separate_labels(*tables(rows, 20))
    first, warm = (seconds(lambda: ju.fit(jax.random.key(0), data, progress=False)) for _ in "12")
    return {"rows": f"{rows:,}", "first s": first, "warm s": warm, "peak MB": peak_megabytes()}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = report.options(__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="of the longer stream")
    given = parser.parse_args()
    cases = (given.rows // 10, "float32"), (given.rows, "float32"), (given.rows, "float64")
    streams, (_, single, double) = zip(*(apart(streamed, *case) for case in cases), strict=True)
    streams[1]["difference from float64"] = max(
        np.abs(a - b).max() / np.abs(b).max() for a, b in zip(single, double, strict=True)
    )
    fits = [apart(fitted, rows) for rows in (20_000, 200_000, 2_000_000)]
    report.publish({"stream_moments": streams, "fit on 20 columns": fits}, given.json)


if __name__ == "__main__":
    main()
