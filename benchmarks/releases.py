"""Time this checkout against earlier commits, which take turns with it in new processes."""

import io
import subprocess
import tarfile
import tempfile

import numpy as np

from benchmarks import report
from benchmarks.timing import ROOT, printed_in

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


def against(commit, call, rows, repeats):
    program = TIMED.format(call=call, rows=rows)
    archive = subprocess.check_output(["git", "archive", commit, "jaxuplift"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as earlier, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(earlier, filter="data")
        turns = [[printed_in(place, program) for place in (ROOT, earlier)] for _ in range(repeats)]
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
