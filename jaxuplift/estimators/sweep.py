"""Cross-validation of bandwidths and penalties, from one pass over the rows per bandwidth."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data import checks
from jaxuplift.data.sampling import folds, seed_of
from jaxuplift.data.status import Status
from jaxuplift.data.tables import SeparateLabels, Table, check_complete
from jaxuplift.estimators.closed_form import linear_model
from jaxuplift.estimators.moment_checks import warn_if_tables_differ
from jaxuplift.learner.problem import FOLDS
from jaxuplift.models.bases import Basis, has_bandwidth, widened
from jaxuplift.models.model import Model
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import Values, local
from jaxuplift.paper.loss import LossRows
from jaxuplift.paper.moments import Moments, Sums, as_bases, table_sums
from jaxuplift.paper.residuals import residualize
from jaxuplift.paper.saddle import Saddle, solve_unchecked
from jaxuplift.paper.signals import Layout, on_lever, residualized, sources
from jaxuplift.paper.two_populations import fit_gap, gap_loss_rows

_SCALES = (0.35, 0.5, 0.7, 1.0, 1.4, 2.0, 4.0)
_RIDGE_F = tuple(np.logspace(-6, 0, 13))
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


def sweep(
    key: Array,
    data: SeparateLabels,
    basis: Basis,
    *,
    critic: Basis | None = None,
    scales: Any = None,
    ridge_f: Any = None,
    ridge_g: Any = None,
) -> Sweep:
    """Choose the bandwidth and both penalties of `fit_minimax` by four-fold cross-validation.

    `scales` multiply every bandwidth in the basis and the critic. Each grid has a default. The
    candidates are fitted to the labels as given, so `residualize` first. They are scored on
    held-out outcome rows by the loss of `held_out_loss`.

    >>> result = ju.sweep(key, ju.residualize(key, data), ju.gaussian_basis(key, data))
    >>> result.loss.shape
    (7, 13, 3)
    """
    check_complete(data)
    outcomes = data.outcome_table()
    grids = _grid(ridge_f, _RIDGE_F, "ridge_f"), _grid(ridge_g, _RIDGE_G, "ridge_g")
    gap = fit_gap(key, data) if outcomes.gap is None and data.is_papers_case else None
    return _selected(summarize(key, data, basis, gap=gap, critic=critic, scales=scales), *grids)


def _grid(values: Any, default: tuple[float, ...], name: str) -> Array:
    grid = checks.vector(
        np.array(default) if values is None else jnp.atleast_1d(jnp.asarray(values)), name
    )
    if not len(grid):
        raise ValueError(f"{name} is empty.")
    return checks.non_negative(grid, name)


def summarize(
    key: Array,
    data: SeparateLabels,
    basis: Basis,
    *,
    gap: Model | None = None,
    critic: Basis | None = None,
    scales: Any = None,
) -> Moments:
    """The first half of `sweep`: moments for each scale and fold, of one table or both.

    With two populations, the outcome table needs `gap`, the treatment table's `fit_gap`. With
    more, it needs a treatment side, such as fitted rates. Summaries can be saved and merged like
    any moments, and `select` finishes the sweep.

    >>> summary = ju.summarize(key, data, ju.LinearBasis(), gap=ju.fit_gap(key, data))
    >>> ju.select(summary).model.alpha.shape
    (5,)
    """
    check_complete(data, FOLDS)
    if data.has_cells and not on_lever(data):
        raise ValueError("Cells cannot be cut into folds. Call residualize first.")
    basis, critic = as_bases(basis, critic)
    tunable = any(map(has_bandwidth, jax.tree.leaves((basis, critic), is_leaf=has_bandwidth)))
    if scales is not None and not tunable:
        raise ValueError("scales needs a Gaussian or Fourier basis, which has a bandwidth.")
    scales = _grid(scales, _SCALES if tunable else (1.0,), "scales")
    checks.within(scales, 0, np.inf, "scales")
    (rows, layout), sums = sources(data), {}
    for name, source in rows.items():
        scored = _loss_rows(key, data, gap) if name == "outcomes" else None
        fold = folds(seed_of(key), data, "outcomes" if on_lever(data) else name, FOLDS)
        sums[name] = _fold_sums(name, source, layout, scored, fold, basis, critic, scales)
    zeros = optax.tree.zeros_like(sums)
    return Moments(sums, zeros, basis, critic, data.encoding, residualized(data), scales)


def _loss_rows(key: Array, data: SeparateLabels, gap: Model | None) -> LossRows:
    if data.is_papers_case:
        return gap_loss_rows(key, data, gap)
    found = data if on_lever(data) else residualize(key, data)
    table = local(found.outcome_table())
    assert table.levers is not None
    assert table.mean is not None
    return LossRows(table.x, table.label - table.mean, table.levers.lever, table.mass)


@compiled("name", "layout")
def _fold_sums(
    name: str,
    source: Table,
    layout: Layout,
    scored: LossRows | None,
    fold: Values,
    basis: Basis,
    critic: Basis | None,
    scales: Array,
) -> Sums:
    def at_scale(scale: Array) -> Sums:
        phi = widened(basis, scale)
        sums = table_sums(name, source, layout, phi, critic and widened(critic, scale), fold, FOLDS)
        return sums if scored is None else sums._replace(loss=scored.sums(phi, fold, FOLDS))

    return lax.map(at_scale, scales)


def select(summary: Moments, ridge_f: Any = None, ridge_g: Any = None) -> Sweep:
    """The second half of `sweep`: score every candidate of a `summarize` of both tables.

    It warns if the tables differ in x, which biases any fit from moments.

    >>> summary = ju.summarize(key, data, ju.LinearBasis(), gap=ju.fit_gap(key, data))
    >>> ju.select(summary, ridge_f=[1e-3, 1e-1]).loss.shape
    (1, 2, 3)
    """
    if not isinstance(summary, Moments) or summary.scales is None:
        raise ValueError("select takes the result of summarize, or a merge of several.")
    grids = _grid(ridge_f, _RIDGE_F, "ridge_f"), _grid(ridge_g, _RIDGE_G, "ridge_g")
    return _selected(summary, *grids, compare_tables=True)


def _selected(
    summary: Moments, ridge_f: Array, ridge_g: Array, compare_tables: bool = False
) -> Sweep:
    assert summary.scales is not None
    loss, best, pooled, saddle = _select(summary, ridge_f, ridge_g)
    model = linear_model(pooled, saddle)
    if compare_tables and not is_transformed(pooled):
        warn_if_tables_differ(pooled)
    return Sweep(model, loss, best, summary.scales, ridge_f, ridge_g)


@compiled()
def _select(
    summary: Moments, ridge_f: Array, ridge_g: Array
) -> tuple[Array, Array, Moments, Saddle]:
    assert summary.scales is not None
    # Row k sums every fold but k, and the last row sums them all for the refit.
    training = 1 - jnp.eye(FOLDS + 1, FOLDS)
    solve_grid = jax.vmap(jax.vmap(solve_unchecked, (None, None, 0)), (None, 0, None))
    plain = dataclasses.replace(summary, scales=None)

    def pool(sums: Any, kept: Array) -> Moments:
        def add(part: Array) -> Array:
            return dot(jnp.moveaxis(part, 0, -1), kept)

        pooled, errors = jax.tree.map(add, sums)
        return dataclasses.replace(plain, sums=pooled, errors=errors)

    def at_scale(sums: Any) -> tuple[Array, Saddle]:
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
