"""`fit` against EconML's forest, and what compiling costs. A first call has a new process."""

import importlib.util
import tempfile

import jax
import numpy as np

import jaxuplift as ju
from benchmarks.speed.timing import apart, compilations, seconds, tables, warm
from jaxuplift.scenarios import SCENARIOS


def fitter(name):
    """A function that fits 20,000 rows, with `fit` or with the causal forest."""
    draw = SCENARIOS["linear"].draw(0)
    if name == "fit":
        return lambda: ju.fit(jax.random.key(0), ju.separate_labels(*draw[:2]), progress=False)
    import econml.dml  # noqa: F401 (imports are not timed, on either side)

    from benchmarks.rivals import econml_joined

    return lambda: econml_joined(*draw[:3])


def first_call(name, cache=None):
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return seconds(fitter(name))


def against_the_forest(repeats):
    """Without the extra `rivals`, only `fit` is timed."""
    names = ["fit"] + ["forest"] * bool(importlib.util.find_spec("econml"))
    first = np.median([[apart(first_call, name) for name in names] for _ in range(repeats)], axis=0)
    with tempfile.TemporaryDirectory() as cache:
        apart(first_call, "fit", cache)
        cached = apart(first_call, "fit", cache)
    times = {
        "warm": warm(*map(fitter, names), repeats=2 + repeats),
        "first call in a new process": first,
        "the same, with JAX's cache": [cached, *first[1:]],
    }
    return [
        {"fit, 20,000 rows": name, "s": ours}
        | ({"EconML s": theirs[0], "speed-up": theirs[0] / ours} if theirs else {})
        for name, (ours, *theirs) in times.items()
    ]


def traced():
    jax.config.update("jax_compilation_cache_dir", None)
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
    with compilations() as longer:
        fitted(150_000)
    with compilations() as batches:
        for rows in np.linspace(1, 4000, 50).astype(int):
            ju.predict(model, np.zeros((rows, 5)))
            ju.predict_interval(model, np.zeros((rows, 5)))
    counts = {"a first fit": first, "six more lengths": lengths, "a long table": longer}
    counts["fifty batch sizes"] = batches
    return [{"work": work, "programs compiled": float(len(seen))} for work, seen in counts.items()]


def measure(quick):
    results = {"Against EconML": against_the_forest(1 if quick else 3)}
    if not quick:
        results |= {"Under jit": [apart(traced)], "New shapes": apart(programs)}
    return results
