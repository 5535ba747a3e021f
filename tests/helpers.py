import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS

ROOT = Path(__file__).parent.parent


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


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that JAX lowers."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
