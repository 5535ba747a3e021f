"""Time this checkout against earlier commits, which take turns with it in new processes."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import report

ROOT = Path(__file__).parent.parent
FIRST, SECOND = "e59ebdf", "5751e03"  # releases 0.1 and 0.2

# Prints the seconds of a first call and of a warm one, with names that every release has.
TIMED = """
import time, jax, numpy as np, jaxuplift as ju
draw = ju.scenarios.SCENARIOS["linear"].draw(seed=0, scale={rows} / 20_000)
key, data, call = jax.random.key(0), ju.separate_labels(*draw[:2]), {call}
times = [time.perf_counter()]
for _ in range(4):
    jax.block_until_ready(call(key, data))
    times.append(time.perf_counter())
print(times[1] - times[0], np.median(np.diff(times[1:])))
"""


def timed(checkout, call, rows):
    environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    command = [sys.executable, "-c", TIMED.format(call=call, rows=rows)]
    printed = subprocess.check_output(command, cwd=checkout, env=environment)
    return [*map(float, printed.split())]


def against(commit, call, rows, repeats):
    archive = subprocess.check_output(["git", "archive", commit, "jaxuplift"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as earlier, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(earlier, filter="data")
        turns = [[timed(place, call, rows) for place in (ROOT, earlier)] for _ in range(repeats)]
    return [
        {"call": call, "rows": rows, "against": commit, "state": state}
        | {"ratio": ours / theirs, "s": ours, "earlier s": theirs}
        for state, (ours, theirs) in zip(("cold", "warm"), np.median(turns, axis=0).T, strict=True)
    ]


def main():
    parser = report.options(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    rows = against(FIRST, "jax.jit(ju.fit)", 20_000, given.repeats)
    rows += against(SECOND, "ju.fit", 200_000, given.repeats)
    report.publish({"Against earlier releases": rows}, given.json)


if __name__ == "__main__":
    main()
