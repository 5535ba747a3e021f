"""Time, accuracy and coverage as a table gains columns, or one column gains levels."""

import functools
import warnings
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
from scipy import stats

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.tables import sparse_among
from benchmarks.speed.timing import warm
from jaxuplift.scenarios import expit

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


def with_stores(levels, rows=5000, seed=0, lean=0.0, strata=None):
    """Every store has sales of its own, to which one wave may `lean`. The true average is 1."""
    rng = np.random.default_rng(seed)
    usual = rng.normal(size=levels)

    def table():
        store = rng.integers(levels, size=rows)
        wave = 1 * (rng.random(rows) < expit(lean * usual[store]))
        age, ad = rng.normal(size=rows), rng.random(rows) < 0.2 + 0.6 * wave
        spend = usual[store] + age + ad * (1 + age) + rng.normal(size=rows)
        columns = {"store": [f"s{i}" for i in store], "age": age, "wave": wave}
        return pd.DataFrame(columns | {"ad": ad, "spend": spend})

    sales, ads = table().drop(columns="ad"), table().drop(columns="spend")
    return ju.from_frames(sales, ads, "spend", "ad", "wave", strata=strata)


def by_levels(counts):
    calls = [functools.partial(ju.average_uplift, KEY, with_stores(count)) for count in counts]
    found, times = [call() for call in calls], warm(*calls, repeats=3)
    return [
        {"levels": count, "warm s": time, "ratio": time / times[0]}
        | {"average": float(average.value), "standard error": float(average.std_error)}
        for count, time, average in zip(counts, times, found, strict=True)
    ]


def with_columns(width, seed, confounders=0):
    """So many columns, besides the six, each move the outcome and the population a little."""
    sparse, small = sparse_among(width), np.zeros(width)
    small[100 : 100 + confounders] = 0.05
    problem = replace(
        sparse,
        covariates=lambda rng, n, sample: rng.normal(size=(n, width)) + small * (-1) ** sample,
        baseline=lambda x: sparse.baseline(x) + x @ small,
    )
    return ju.separate_labels(*problem.draw(seed)[:2])


def with_weak_confounders(seed, width=200, rows=2000):
    """The populations differ a little in every column, and each moves the outcome a little."""
    rng, k = np.random.default_rng(seed), np.arange(rows) % 2
    x, other = rng.normal(size=(2, rows, width)) + 0.07 * (k[:, None] - 0.5)
    t, seen = rng.random((2, rows)) < 0.2 + 0.6 * k
    y = 0.07 * x.sum(axis=1) + t + rng.normal(size=rows)
    return ju.separate_labels((x, y, k), (other, seen, k))


SPARSE_AVERAGE = 0.5 + 1.2 * stats.norm.sf(0.3)
DESIGNS = {
    "2,000 columns": (functools.partial(with_columns, 2000), SPARSE_AVERAGE),
    "200 columns": (functools.partial(with_columns, 200), SPARSE_AVERAGE),
    "of which 90 confound": (functools.partial(with_columns, 200, confounders=90), SPARSE_AVERAGE),
    "200 weak confounders": (with_weak_confounders, 1.0),
    "400 on 400 rows": (functools.partial(with_weak_confounders, width=400, rows=400), 1.0),
    "300 levels that confound": (functools.partial(with_stores, 300, lean=0.7), 1.0),
    "as strata": (functools.partial(with_stores, 300, lean=0.7, strata="store"), 1.0),
}


def coverage(name, draws):
    data, truth = DESIGNS[name]

    def one_draw(seed):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ju.UpliftWarning)
            found = ju.average_uplift(jax.random.key(seed), data(seed=seed))
        return {
            "covered": found.lower <= truth <= found.upper,
            "bias in standard errors": (found.value - truth) / found.std_error,
            "standard error": found.std_error,
        }

    return {"design": name} | pd.DataFrame(map(one_draw, range(draws))).mean().to_dict()


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--draws", type=int, default=0, help="for the coverage of each design")
    given = parser.parse_args(arguments)
    results = {
        "fit, 5,000 rows to a table": by_columns((20, 200, 2000), given.seeds),
        "average_uplift, 5,000 rows to a table": by_levels((3, 30, 300, 1000)),
    }
    if given.draws:
        results["95% intervals of the average"] = [coverage(name, given.draws) for name in DESIGNS]
    report.publish(results, given.json)
