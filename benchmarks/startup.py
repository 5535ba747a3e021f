"""What compiling costs: a first run against an earlier release's, and programs for new shapes."""

import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxuplift as ju
from benchmarks import report
from benchmarks.timing import ROOT, apart, compilations, printed_in, tables

# The first release's README example, and then a warm fit. It prints the seconds of each.
EXAMPLE = """
import time
start = time.perf_counter()
import jax, pandas as pd, jaxuplift as ju
(x, y, k), (x_t, t, k_t), *_ = ju.scenarios.SCENARIOS["linear"].draw(seed=0)
columns = ["age", "income", "visits", "tenure", "basket"]
sales = pd.DataFrame(x, columns=columns).assign(wave=k, spend=y)
ads = pd.DataFrame(x_t, columns=columns).assign(wave=k_t, saw_ad=t)
key = jax.random.key(0)
data = ju.from_frames(sales, ads, outcome="spend", treatment="saw_ad", population="wave")
train, holdout = ju.split(key, data)
model = ju.fit(key, train)
uplift, (lower, upper) = ju.predict(model, sales), ju.predict_interval(model, sales)
policy = ju.choose_policy(model, sales, cost=0.5)
str([model, ju.evaluate(key, model, holdout), ju.evaluate_policy(key, policy, holdout)])
times = [start, time.perf_counter()]
for _ in range(4):
    jax.block_until_ready(ju.fit(key, data))
    times.append(time.perf_counter())
print(times[1] - times[0], (times[-1] - times[2]) / 3)
"""


def against(earlier, repeats=3):
    turns = [[printed_in(place, EXAMPLE) for place in (ROOT, earlier)] for _ in range(repeats)]
    ours, theirs = np.median(turns, axis=0)
    with tempfile.TemporaryDirectory() as cache:
        cached = [printed_in(ROOT, EXAMPLE, cache=cache) for _ in range(2)][-1]
    times = {
        "the example, in a new process": (ours[0], theirs[0]),
        "the same, with a filled cache": (cached[0], theirs[0]),
        "a warm fit": (ours[1], theirs[1]),
    }
    return [{"work": w, "ratio": a / b, "s": a, "earlier s": b} for w, (a, b) in times.items()]


def fitted(rows, columns=5):
    data = ju.separate_labels(*tables(2 * rows, columns))
    return ju.fit(jax.random.key(0), data, progress=False)


def programs():
    with compilations() as first:
        model = fitted(10_000)
    with compilations() as lengths:
        for rows in (1500, 2600, 4400, 7300, 12_000, 20_000):
            fitted(rows)
    with compilations() as batches:
        for rows in np.linspace(1, 4000, 50).astype(int):
            ju.predict(model, np.zeros((rows, 5)))
            ju.predict_interval(model, np.zeros((rows, 5)))
    counts = {"a first fit": first, "six more lengths": lengths, "fifty batch sizes": batches}
    return [{"work": work, "programs compiled": len(seen)} for work, seen in counts.items()]


def mappings(count):
    """Linux allows a process 65,530 memory mappings by default."""
    warnings.simplefilter("ignore", ju.UpliftWarning)
    most = 0
    for i in range(count):
        fitted(400 + 13 * i, 1 + 37 * i % count)
        most = max(most, len(Path("/proc/self/maps").read_text().splitlines()))
    return {"tables, each of another length and width": count, "most mappings": most}


def main():
    parser = report.options(__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--tables", type=int, default=100)
    given, results = parser.parse_args(), {}
    if given.against:
        results["Against the earlier release"] = against(given.against.resolve())
    results["New shapes"] = apart(programs)
    if sys.platform == "linux" and given.tables:
        results["One long process"] = [apart(mappings, given.tables)]
    report.publish(results, given.json)


if __name__ == "__main__":
    main()
