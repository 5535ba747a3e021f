"""Time the core against the NumPy reference, on whatever backend JAX has."""

import itertools
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxuplift as ju
from benchmarks import report
from benchmarks.timing import jax_megabytes, numpy_megabytes, seconds, tables, warm
from jaxuplift import reference
from jaxuplift.numerics.linalg import dot
from jaxuplift.scenarios import SCENARIOS


def race(work, ours, arguments, theirs, view=np.asarray, repeats=7):
    """Time `ours(*arguments)` and `theirs()`, and compare the `view` of their results."""
    first = seconds(lambda: ours(*arguments))
    jax_time, numpy_time = warm(lambda: ours(*arguments), theirs, repeats=repeats)
    found, wanted = view(np.asarray(ours(*arguments))), view(theirs())
    return {
        "work": work,
        "speed-up": numpy_time / jax_time,
        "warm ms": 1e3 * jax_time,
        "NumPy ms": 1e3 * numpy_time,
        "compile ms": 1e3 * max(first - jax_time, 0),
        "MB": jax_megabytes(ours, *arguments),
        "NumPy MB": numpy_megabytes(theirs),
        "difference": float(np.abs(found - wanted).max() / np.abs(wanted).max()),
    }


def problem(rows, size=100, columns=10, dtype=np.float32, populations=2):
    """The tables, the data, both Gaussian bases, and predictions as a function of α."""
    both = tables(rows, columns, dtype, populations=populations)
    centers, bandwidth = both[0][0][:size], (2.0 * columns) ** 0.5
    plain = reference.gaussian(centers, bandwidth)
    basis = ju.GaussianBasis(jnp.asarray(centers), bandwidth)
    return both, ju.separate_labels(*both), basis, plain, lambda a: a @ plain(both[0][0][:500]).T


def closed_form(rows, size=100, columns=10, dtype=np.float32, repeats=7):
    with jax.enable_x64(dtype == np.float64):
        both, data, basis, plain, view = problem(rows, size, columns, dtype)
        return race(
            f"fit_minimax: {rows:,} rows, {size} centres, {dtype.__name__}",
            lambda data, basis: ju.fit_minimax(data, basis, adjust=False).alpha,
            (data, basis),
            lambda: reference.fit_minimax(*both, plain),
            view,
            repeats,
        )


def many_populations(rows, populations=50):
    both, data, basis, plain, _ = problem(rows, populations=populations)
    return race(
        f"moments: {rows:,} rows, {populations} populations",
        lambda data, basis: ju.moments(data, basis).A,
        (data, basis),
        lambda: reference.moments(*both, plain)[0],
    )


def prediction(rows):
    both, data, basis, plain, _ = problem(2 * rows)
    model = ju.fit_minimax(data, basis)
    alpha = np.asarray(model.alpha)
    return race(
        f"predict: {rows:,} rows",
        ju.predict,
        (model, data.outcomes.x),
        lambda: reference.predict(alpha, plain, both[0][0]),
    )


def solve_grid(moments, ridge_f, ridge_g):
    over_f = jax.vmap(ju.solve, (None, 0, None))
    return jax.vmap(over_f, (None, None, 0))(moments, ridge_f, ridge_g).alpha


def penalties():
    both, data, basis, plain, view = problem(100_000)
    exact, grid = reference.moments(*both, plain), np.logspace(-4, 0, 32, dtype=np.float32)
    return race(
        "32 by 32 penalties, from moments",
        jax.jit(solve_grid),
        (ju.moments(data, basis), grid, grid),
        lambda: np.array([[reference.solve(exact, f, g)[0] for f in grid] for g in grid]),
        view,
    )


def bandwidths():
    both, data, basis, _, _ = problem(100_000)
    centers, grid = both[0][0][:100], np.logspace(-4, 0, 8, dtype=np.float32)
    widths = np.geomspace(2, 8, 8, dtype=np.float32)
    bases = [reference.gaussian(centers, width) for width in widths]

    def ours(data, widths):
        # As in sweep, every pass over the rows comes before the first solve.
        stack = jax.lax.map(lambda w: ju.moments(data, ju.GaussianBasis(basis.centers, w)), widths)
        return jax.lax.map(lambda one: solve_grid(one, grid, grid), stack).reshape(8, 64, -1)

    def theirs():
        pairs = list(itertools.product(grid, grid))
        return np.array([[reference.fit_minimax(*both, b, f, g) for g, f in pairs] for b in bases])

    def view(alphas):
        return np.array([a @ b(centers).T for a, b in zip(alphas, bases, strict=True)])

    work = "8 bandwidths by 64 penalties, 100,000 rows"
    return race(work, jax.jit(ours), (data, widths), theirs, view, repeats=3)


def saddle(steps=2000, rate=0.02):
    both, data, basis, plain, _ = problem(100_000)
    exact, start = reference.moments(*both, plain), np.zeros((2, 100), np.float32)

    def objective(alpha, beta, moments):
        return ju.objective(ju.Saddle(alpha, beta), moments, 1e-3, 1e-3)

    def ours(moments):
        updates = ju.saddle_updates(objective, optax.sgd(rate), optax.sgd(rate), alternating=True)
        state = updates.init(*start)
        return jax.lax.scan(lambda s, _: updates.step(s, moments), state, length=steps)[0].f

    def theirs():
        point = start
        for _ in range(steps):
            point = reference.saddle_step(*point, exact, 1e-3, 1e-3, rate, alternating=True)
        return point[0]

    return race(f"{steps:,} saddle updates", jax.jit(ours), (ju.moments(data, basis),), theirs)


def overheads(rows, fit_ms):
    """What the table leaves out, and how near the first case is to the machine's limit."""
    both, square = tables(rows, 10), jnp.ones((2048, 2048))
    product = jax.jit(lambda a: dot(a, a))
    build, transfer, multiply = warm(
        lambda: ju.separate_labels(*both), lambda: jax.device_put(both), lambda: product(square)
    )
    limit = 2 * 2048**3 / multiply
    return {
        "separate_labels ms": 1e3 * build,
        "transfer ms": 1e3 * transfer,
        "matrix product GFLOP/s": limit / 1e9,
        # One Gram product and one set of distances per row.
        "share of that in the first case": 2 * rows * 100 * (100 + 10) / (fit_ms / 1e3) / limit,
    }


def fitter(name):
    """A function that fits 20,000 rows, with `fit` or with the causal forest."""
    draw = SCENARIOS["linear"].draw(0)
    if name == "fit":
        return lambda: ju.fit(jax.random.key(0), ju.separate_labels(*draw[:2]), progress=False)
    import econml.dml  # noqa: F401 (imports are not timed, on either side)

    from benchmarks.rivals import econml_joined

    return lambda: econml_joined(*draw[:3])


def automatic():
    def fresh(name, **settings):
        code = f"from benchmarks.speed import *; print(seconds(fitter({name!r})))"
        return float(
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
        )

    names = "fit", "forest"
    first = np.median([[fresh(name) for name in names] for _ in range(3)], axis=0)
    times = {"warm": warm(*map(fitter, names), repeats=5), "first call in a new process": first}
    with tempfile.TemporaryDirectory() as folder:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        times["the same, with JAX's cache"] = (
            [fresh("fit", **cache) for _ in range(2)][-1],
            first[1],
        )
    return [
        {"fit, 20,000 rows": name, "speed-up": theirs / ours, "s": ours, "EconML s": theirs}
        for name, (ours, theirs) in times.items()
    ]


def explanation():
    key, data = jax.random.key(0), ju.separate_labels(*tables(20_000, 20))
    model, x = ju.fit(key, data), np.asarray(data.outcomes.x[:1000])
    explained, fitted = warm(
        lambda: ju.explain(model, x).values, lambda: ju.fit(key, data), repeats=3
    )
    return {"explain, 1,000 rows of 20 columns, s": explained, "fit, 20,000 rows, s": fitted}


def main():
    parser = report.options(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rivals", action="store_true", help='time fit too; needs "rivals"')
    given = parser.parse_args()
    core = [
        closed_form(given.rows),
        closed_form(given.rows, dtype=np.float64),
        closed_form(given.rows // 5, size=512),
        many_populations(given.rows),
        prediction(given.rows),
        penalties(),
        bandwidths(),
        saddle(),
    ]
    results = {"Against NumPy": core, "Overheads": [overheads(given.rows, core[0]["warm ms"])]}
    results["Explanations"] = [explanation()]
    if given.rivals:
        results["Against EconML"] = automatic()
    report.publish(results, given.json)


if __name__ == "__main__":
    main()
