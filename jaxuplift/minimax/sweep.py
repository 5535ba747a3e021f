"""Cross-validation of bandwidths and penalties, from one pass over the rows per bandwidth."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.sampling import FOLDS, folds, seed_of
from jaxuplift.data.status import Status
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.minimax.bases import Basis, has_bandwidth, widened
from jaxuplift.minimax.closed_form import linear_model
from jaxuplift.minimax.doubts import warn_if_tables_differ
from jaxuplift.minimax.labels import Layout, label_shifts, labelled_tables, on_lever, residualized
from jaxuplift.minimax.loss import LossRows
from jaxuplift.minimax.model import Model
from jaxuplift.minimax.moments import Moments, bare
from jaxuplift.minimax.penalties import feature_sizes, squared_gaps
from jaxuplift.minimax.saddle import Saddle, posed, solution
from jaxuplift.minimax.sums import Sums, table_sums
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import PyTree, Values

_SCALES = (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)
_RIDGE_F = np.logspace(-5.5, 0.5, 13)  # times the squared policy gap
_RIDGE_G = (1e-4, 1e-3, 1e-2)


class Sweep(NamedTuple):
    """The refitted best `model`, and `loss[i, j, k]` for `scales[i], ridge_f[j], ridge_g[k]`.

    `best` holds the three indices of the winner. A candidate that failed has an infinite loss.
    """

    model: Model
    loss: Array
    best: Array
    scales: Array
    ridge_f: Array
    ridge_g: Array


def penalty_grids(
    ridge_f: ArrayLike | None, ridge_g: ArrayLike | None
) -> tuple[Array | None, Array]:
    """The user's grids, checked, or else the default ones. That of f waits for the policy gap."""
    of_f = None if ridge_f is None else _grid(ridge_f, (), "ridge_f")
    return of_f, _grid(ridge_g, _RIDGE_G, "ridge_g")


def scale_grid(scales: ArrayLike | None, basis: Basis, critic: Basis | None) -> Array:
    """The factors on the bandwidths. Bases that have none get the single factor 1."""
    parts = jax.tree.leaves((basis, critic), is_leaf=has_bandwidth)
    is_tunable = any(map(has_bandwidth, parts))
    if scales is not None and not is_tunable:
        raise ValueError("scales needs a Gaussian or Fourier basis, which has a bandwidth.")
    grid = _grid(scales, _SCALES if is_tunable else (1.0,), "scales")
    checks.within(grid, 0, np.inf, "scales")
    return grid


def fold_moments(
    key: Array,
    data: SeparateLabels,
    basis: Basis,
    critic: Basis | None,
    scales: Array,
    scored: LossRows | None,
) -> Moments:
    """Moments whose sums have two leading axes, for the scale and the fold.

    Args:
        scored: the outcome rows with their lever, by which `select` will judge each candidate.
            None if the data hold only the treatments.
    """
    tables, layout = labelled_tables(data)
    shifts = label_shifts(tables, layout)
    sums = {}
    for name, table in tables.items():
        fold = folds(seed_of(key), data, "outcomes" if on_lever(data) else name, FOLDS)
        losses = scored if name == "outcomes" else None
        sums[name] = _fold_sums(
            name, table, layout, shifts.get(name), losses, fold, basis, critic, scales
        )
    no_errors = optax.tree.zeros_like(sums)
    return Moments(
        sums, no_errors, basis, critic, data.encoding, residualized(data), scales, shifts
    )


def _grid(values: Any, default: tuple[float, ...], name: str) -> Array:
    grid = checks.vector(
        np.array(default) if values is None else jnp.atleast_1d(jnp.asarray(values)), name
    )
    if not len(grid):
        raise ValueError(f"{name} is empty.")
    return checks.non_negative(grid, name)


@compiled("name", "layout")
def _fold_sums(
    name: str,
    table: Table,
    layout: Layout,
    shift: Array | None,
    scored: LossRows | None,
    fold: Values,
    basis: Basis,
    critic: Basis | None,
    scales: Array,
) -> Sums:
    def at_scale(scale: Array) -> Sums:
        phi = widened(basis, scale)
        sums = table_sums(
            name, table, layout, shift, phi, critic and widened(critic, scale), fold, FOLDS
        )
        return sums if scored is None else sums._replace(loss=scored.sums(phi, fold, FOLDS))

    return lax.map(at_scale, scales)


def select(
    summary: Moments,
    ridge_f: ArrayLike | None = None,
    ridge_g: ArrayLike | None = None,
    *,
    adjust: bool = True,
) -> Sweep:
    """The second half of `sweep`: score every candidate of a `summarize` of both tables.

    Args:
        summary: the result of `summarize`, merged over both tables.
        ridge_f: the values of λ_f to try.
        ridge_g: those of λ_g.
        adjust: as in `fit_minimax`. Without it, there is a warning if the tables differ in x.

    Returns:
        A `Sweep`, with the best model and every candidate's loss.

    >>> summary = ju.summarize(key, data, ju.LinearBasis(), gap=ju.fit_gap(key, data))
    >>> ju.select(summary, ridge_f=[1e-3, 1e-1]).loss.shape
    (1, 2, 3)
    """
    if not isinstance(summary, Moments) or summary.scales is None:
        raise ValueError("select takes the result of summarize, or a merge of several.")
    return best_of(summary, *penalty_grids(ridge_f, ridge_g), adjust, compare_tables=not adjust)


def best_of(
    summary: Moments,
    ridge_f: Array | None,
    ridge_g: Array,
    adjust: bool,
    compare_tables: bool = False,
) -> Sweep:
    """The candidate with the least held-out loss, refitted on all folds."""
    assert summary.scales is not None
    if ridge_f is None:
        ridge_f = _default_grid(bare(summary))
    loss, best, pooled, saddle = _select(summary, ridge_f, ridge_g, adjust)
    model = linear_model(pooled, saddle)
    if compare_tables and not is_transformed(pooled):
        warn_if_tables_differ(pooled)
    return Sweep(model, loss, best, summary.scales, ridge_f, ridge_g)


@compiled()
def _default_grid(summary: Moments) -> Array:
    """The gap is measured on all folds, at the middle scale."""
    sums, errors = jax.tree.map(
        lambda part: part[len(part) // 2].sum(axis=0), (summary.sums, summary.errors)
    )
    pooled = dataclasses.replace(summary, sums=sums, errors=errors, scales=None)
    design = posed(pooled, 0.0, None, adjust=True).whitened.design
    gaps = squared_gaps(design, feature_sizes(pooled)[0])
    return jnp.exp(jnp.log(gaps).mean()) * jnp.asarray(_RIDGE_F, float)


@compiled("adjust")
def _select(
    summary: Moments, ridge_f: Array, ridge_g: Array, adjust: bool
) -> tuple[Array, Array, Moments, Saddle]:
    assert summary.scales is not None
    # Row k sums every fold but k, and the last row sums them all for the refit.
    training = 1 - jnp.eye(FOLDS + 1, FOLDS)

    def solve_one(pooled: Moments, of_f: Array, of_g: Array) -> Saddle:
        return solution(pooled, of_f, of_g, adjust=adjust).saddle

    solve_grid = jax.vmap(jax.vmap(solve_one, (None, None, 0)), (None, 0, None))
    plain = dataclasses.replace(summary, scales=None)

    def pool(sums: PyTree, kept: Array) -> Moments:
        def add(part: Array) -> Array:
            return dot(jnp.moveaxis(part, 0, -1), kept)

        pooled, errors = jax.tree.map(add, sums)
        return dataclasses.replace(plain, sums=pooled, errors=errors)

    def at_scale(sums: PyTree) -> tuple[Array, Saddle]:
        saddles = lax.map(lambda kept: solve_grid(pool(sums, kept), ridge_f, ridge_g), training)
        held = dataclasses.replace(plain, sums=sums[0], errors=sums[1])
        e = jnp.pad(saddles.alpha[:FOLDS], [(0, 0)] * 3 + [(0, 1)], constant_values=-1)
        loss = jnp.sum(dot(e, held.total("outcomes", "loss")[:, None]) * e, axis=(0, 3))
        sound = jnp.all(saddles.status == Status.OK, axis=0) & (loss >= 0)
        loss = jnp.where(sound, loss / held.total("outcomes", "weight").sum(), jnp.inf)
        return loss, jax.tree.map(lambda part: part[FOLDS], saddles)

    sums = summary.sums, summary.errors
    loss, refits = lax.map(at_scale, sums)
    best = jnp.unravel_index(jnp.argmin(loss), loss.shape)
    saddle = jax.tree.map(lambda part: part[best], refits)
    status = jnp.where(jnp.isfinite(loss[best]), saddle.status, jnp.int32(Status.SINGULAR))
    pooled = pool(jax.tree.map(lambda part: part[best[0]], sums), training[FOLDS])
    pooled = dataclasses.replace(pooled, basis=widened(summary.basis, summary.scales[best[0]]))
    return loss, jnp.stack(best), pooled, saddle._replace(status=status)
