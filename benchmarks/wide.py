"""Time and accuracy as a table gains columns, or one column gains levels."""

import functools

import jax
import numpy as np
import pandas as pd

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems import sparse_among
from benchmarks.timing import warm

KEY = jax.random.key(0)


def by_columns(widths, seeds):
    draws = [[sparse_among(width).draw(seed) for seed in range(seeds)] for width in widths]

    def fit(draw):
        return ju.fit(KEY, ju.separate_labels(*draw[:2]), progress=False)

    def error(draw):
        return np.sqrt(np.mean((ju.predict(fit(draw), draw.x_test) - draw.uplift_test) ** 2))

    errors = [np.mean([error(draw) for draw in some]) for some in draws]
    times = warm(*(functools.partial(fit, some[0]) for some in draws), repeats=3)
    return [
        {"columns": width, "warm s": time, "ratio": time / times[1], "RMSE": float(rmse)}
        for width, time, rmse in zip(widths, times, errors, strict=True)
    ]


def with_stores(levels, rows=5000, seed=0):
    """Every store has sales of its own, and the true average uplift is 1."""
    rng = np.random.default_rng(seed)
    usual = rng.normal(size=levels)

    def table():
        store, wave = rng.integers(levels, size=rows), rng.integers(2, size=rows)
        age, ad = rng.normal(size=rows), rng.random(rows) < 0.2 + 0.6 * wave
        spend = usual[store] + age + ad * (1 + age) + rng.normal(size=rows)
        columns = {"store": [f"s{i}" for i in store], "age": age, "wave": wave}
        return pd.DataFrame(columns | {"ad": ad, "spend": spend})

    sales, ads = table().drop(columns="ad"), table().drop(columns="spend")
    return ju.from_frames(sales, ads, outcome="spend", treatment="ad", population="wave")


def by_levels(counts):
    calls = [functools.partial(ju.average_uplift, KEY, with_stores(count)) for count in counts]
    found, times = [call() for call in calls], warm(*calls, repeats=3)
    return [
        {"levels": count, "warm s": time, "ratio": time / times[0]}
        | {"average": float(average.value), "standard error": float(average.std_error)}
        for count, time, average in zip(counts, times, found, strict=True)
    ]


def main():
    parser = report.options(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    results = {
        "fit, 5,000 rows to a table": by_columns((20, 200, 2000), given.seeds),
        "average_uplift, 5,000 rows to a table": by_levels((3, 30, 300, 1000)),
    }
    report.publish(results, given.json)


if __name__ == "__main__":
    main()
