"""Time the core against the NumPy reference, on whatever backend JAX has."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxuplift as ju
from benchmarks.speed.timing import jax_megabytes, numpy_megabytes, seconds, tables, warm
from jaxuplift import reference
from jaxuplift.numerics.linalg import dot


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


def bandwidths(rows):
    both, data, basis, _, _ = problem(rows)
    centers, grid = both[0][0][:100], np.logspace(-4, 0, 8, dtype=np.float32)
    widths = np.geomspace(2, 8, 8, dtype=np.float32)
    bases = [reference.gaussian(centers, width) for width in widths]

    def ours(data, widths):
        # As in sweep, every pass over the rows comes before the first solve.
        stack = jax.lax.map(lambda w: ju.moments(data, ju.GaussianBasis(basis.centers, w)), widths)
        return jax.lax.map(lambda one: solve_grid(one, grid, grid), stack).reshape(8, 64, -1)

    def theirs():
        pairs = list(itertools.product(grid, grid))
        stack = [reference.moments(*both, one) for one in bases]
        return np.array([[reference.solve(one, f, g)[0] for g, f in pairs] for one in stack])

    def view(alphas):
        return np.array([a @ b(centers).T for a, b in zip(alphas, bases, strict=True)])

    work = f"8 bandwidths by 64 penalties, {rows:,} rows"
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


def measure(quick):
    rows, repeats = (100_000, 3) if quick else (1_000_000, 7)
    races = [
        closed_form(rows, repeats=repeats),
        closed_form(rows, dtype=np.float64, repeats=repeats),
        closed_form(2000, repeats=repeats),
        prediction(rows),
        bandwidths(rows // 10),
    ]
    if not quick:
        races += [closed_form(rows // 5, size=512), many_populations(rows), penalties(), saddle()]
    return {"Against NumPy": races, "Overheads": [overheads(rows, races[0]["warm ms"])]}
