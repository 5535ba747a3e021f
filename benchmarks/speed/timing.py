"""How the speed benchmarks measure time, memory and programs, and the rows that they run on."""

import contextlib
import multiprocessing
import resource
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np


def seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm(*functions, repeats=7):
    """Each function's median time. They take turns, so that a busy spell falls on all alike."""

    def rested(function):
        time.sleep(0.15)  # lets the other side's idle threads stop spinning
        return seconds(function)

    return np.median([[rested(f) for f in functions] for _ in range(repeats)], axis=0)


def peak_megabytes():
    """The resident memory of the whole process."""
    unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def numpy_megabytes(function):
    """The peak of what a call allocates."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def jax_megabytes(function, *arguments):
    """The buffers that XLA reserves for a call, besides its arguments."""
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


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


def apart(function, *arguments):
    """The function's result, from a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def tables(rows, columns, dtype=np.float32, seed=0, populations=2):
    """Two tables in random order, with so many rows between them."""
    rng = np.random.default_rng(seed)

    def table(outcome):
        x = rng.standard_normal((rows // 2, columns), dtype)
        k = rng.integers(populations, size=rows // 2)
        t = (rng.random(rows // 2) < 0.8 - 0.6 * k / (populations - 1)).astype(dtype)
        y = x[:, 0] + t * (1 + x[:, -1]) + rng.standard_normal(rows // 2, dtype)
        return x, y if outcome else t, k

    return table(True), table(False)
