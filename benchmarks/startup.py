"""What compiling costs: `fit` under `jit`, and the programs for new shapes."""

import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxuplift as ju
from benchmarks import report
from benchmarks.timing import apart, compilations, seconds, tables, warm
from jaxuplift.scenarios import SCENARIOS


def traced():
    jax.config.update("jax_enable_compilation_cache", False)
    key, data = jax.random.key(0), ju.separate_labels(*SCENARIOS["linear"].draw(0)[:2])
    fit = jax.jit(ju.fit)
    first = seconds(lambda: fit(key, data))
    (later,) = warm(lambda: fit(key, data), repeats=3)
    return {"work": "jit(fit), 20,000 rows", "first call s": first, "warm s": later}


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
    parser.add_argument("--tables", type=int, default=100)
    given = parser.parse_args()
    results = {"Under jit": [apart(traced)], "New shapes": apart(programs)}
    if sys.platform == "linux" and given.tables:
        results["One long process"] = [apart(mappings, given.tables)]
    report.publish(results, given.json)


if __name__ == "__main__":
    main()
