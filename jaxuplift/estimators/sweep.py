"""Cross-validation of bandwidths and penalties, from one pass over the rows per bandwidth."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxuplift.core import checks
from jaxuplift.core.bases import Basis, as_pytree, basis_size, has_bandwidth, widened
from jaxuplift.core.blocks import sum_groups
from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import TABLES, SeparateLabels, Table, check_complete
from jaxuplift.core.encoding import check_agree
from jaxuplift.core.linalg import dot, gram
from jaxuplift.core.minimax import Saddle, solve_unchecked
from jaxuplift.core.model import Model, check_model, predict_rows
from jaxuplift.core.moments import Moments, Sums, from_sums, table_sums
from jaxuplift.core.sampling import folds
from jaxuplift.core.status import Status
from jaxuplift.estimators.closed_form import linear_model
from jaxuplift.nuisances.regression import FOLDS
from jaxuplift.nuisances.residuals import fit_gap, residualize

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
    held-out outcome rows, with δ̂ half the policy gap, by

        L(f) = mean (ỹ - s̃·δ̂(x)·f(x))².

    >>> result = ju.sweep(key, ju.residualize(key, data), ju.gaussian_basis(key, data))
    >>> result.loss.shape
    (7, 13, 3)
    """
    check_complete(data)
    outcomes, _ = data.both()
    grids = _grid(ridge_f, _RIDGE_F, "ridge_f"), _grid(ridge_g, _RIDGE_G, "ridge_g")
    gap = fit_gap(key, data) if outcomes.gap is None else None
    return select(summarize(key, data, basis, gap=gap, critic=critic, scales=scales), *grids)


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

    The outcome table needs `gap`, the treatment table's `fit_gap`. Summaries can be saved and
    merged like any moments, and `select` finishes the sweep.

    >>> summary = ju.summarize(key, data, ju.LinearBasis(), gap=ju.fit_gap(key, data))
    >>> ju.select(summary).model.alpha.shape
    (5,)
    """
    check_complete(data, FOLDS)
    basis, critic = as_pytree(basis), None if critic is None else as_pytree(critic)
    tunable = any(map(has_bandwidth, jax.tree.leaves((basis, critic), is_leaf=has_bandwidth)))
    if scales is not None and not tunable:
        raise ValueError("scales needs a Gaussian or Fourier basis, which has a bandwidth.")
    scales = _grid(scales, _SCALES if tunable else (1.0,), "scales")
    checks.within(scales, 0, np.inf, "scales")
    sums = {}
    for name, table in data.tables().items():
        scored = _scored(key, data, gap) if name == "outcomes" else None
        fold = folds(key, TABLES.index(name), table, FOLDS, data.clusters)
        sums[name] = _fold_sums(name, table, scored, fold, basis, critic, scales)
    return dataclasses.replace(from_sums(sums, data, basis, critic), scales=scales)


def _scored(key: Array, data: SeparateLabels, gap: Model | None) -> Table:
    """The outcome table with the residuals and the gap that the loss needs."""
    table = residualize(key, dataclasses.replace(data, treatments=None)).tables()["outcomes"]
    if gap is not None:
        check_model(gap)
        check_agree(gap.encoding, data.encoding, labels=True)
        return table._replace(gap=predict_rows(gap, table.x))
    if table.gap is None:
        raise ValueError("A summary of the outcomes needs gap=, the treatment table's fit_gap.")
    return table


@compiled("name")
def _fold_sums(
    name: str,
    table: Table,
    scored: Table | None,
    fold: Array,
    basis: Basis,
    critic: Basis | None,
    scales: Array,
) -> Sums:
    def at_scale(scale: Array) -> Sums:
        phi = widened(basis, scale)
        sums = table_sums(name, table, phi, critic and widened(critic, scale), fold, FOLDS)
        return sums if scored is None else sums._replace(loss=_loss_sums(scored, phi, fold))

    return lax.map(at_scale, scales)


def _loss_sums(table: Table, basis: Basis, fold: Array) -> Array:
    def block(x: Array, values: Array) -> Array:
        mass, lever, label = values
        columns = jnp.column_stack([basis(x) * lever[:, None], label])
        return gram(columns, mass, columns)

    values = jnp.stack([table.mass, table.lever(), table.residuals()[0]])
    return sum_groups(block, table.x, values, fold, FOLDS, basis_size(basis, table.x.shape[1]))


def select(summary: Moments, ridge_f: Any = None, ridge_g: Any = None) -> Sweep:
    """The second half of `sweep`: score every candidate of a `summarize` of both tables."""
    if not isinstance(summary, Moments) or summary.scales is None:
        raise ValueError("select takes the result of summarize, or a merge of several.")
    grids = _grid(ridge_f, _RIDGE_F, "ridge_f"), _grid(ridge_g, _RIDGE_G, "ridge_g")
    loss, best, pooled, saddle = _select(summary, *grids)
    return Sweep(linear_model(pooled, saddle), loss, best, summary.scales, *grids)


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
