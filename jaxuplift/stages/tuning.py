"""The paper's estimators that choose among candidates: `sweep` and `fit_saddle`.

Their objective is no measure of error. So each candidate is judged by the held-out loss, whose
lever and residual outcome are fitted here. The estimators themselves are in `minimax`.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.sampling import FOLDS, folds, seed_of, take
from jaxuplift.data.tables import TABLES, SeparateLabels, check_complete, check_data
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.labels import labelled_tables, on_lever, residualized
from jaxuplift.minimax.linear_training import train_linear
from jaxuplift.minimax.loss import LossRows
from jaxuplift.minimax.model import Model, check_model, predict_rows
from jaxuplift.minimax.moments import Moments, as_bases, moments
from jaxuplift.minimax.sweep import Sweep, best_of, fold_moments, penalty_grids, scale_grid
from jaxuplift.minimax.training import Schedule, check_resumable, new_game, train_networks
from jaxuplift.minimax.updates import check_batchable
from jaxuplift.numerics.linalg import mean
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import as_columns, local, pick
from jaxuplift.stages.doubts import warn_of_doubts
from jaxuplift.stages.fit import residualized_outcomes
from jaxuplift.stages.residualize import fit_gap, gap_loss_rows, residualize
from jaxuplift.stages.rows import ResidualRows

_HELD_OUT = 6  # in saddle training, one outcome row in this many


def sweep(
    key: Array,
    data: SeparateLabels,
    basis: Basis,
    *,
    critic: Basis | None = None,
    scales: ArrayLike | None = None,
    ridge_f: ArrayLike | None = None,
    ridge_g: ArrayLike | None = None,
    adjust: bool = True,
) -> Sweep:
    """Choose the bandwidth and both penalties of `fit_minimax` by four-fold cross-validation.

    `scales` multiply every bandwidth in the basis and the critic. Each grid has a default, and
    that of λ_f goes by the squared policy gap. The candidates are scored on held-out outcome rows
    by the loss of `held_out_loss`.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        basis: φ, the features of the uplift f.
        critic: ψ, the features of the critic g. It defaults to the basis.
        scales: the factors on every bandwidth to try.
        ridge_f: the values of λ_f to try.
        ridge_g: those of λ_g.
        adjust: as in `fit_minimax`.

    Returns:
        A `Sweep`, with the best model and every candidate's loss.

    >>> result = ju.sweep(key, data, ju.gaussian_basis(key, data))
    >>> result.loss.shape
    (7, 13, 3)
    """
    check_complete(data)
    outcomes = data.outcome_table()
    grids = penalty_grids(ridge_f, ridge_g)
    needs_gap = outcomes.gap is None and data.is_papers_case and not on_lever(data)
    gap = fit_gap(key, data) if needs_gap else None
    return best_of(
        summarize(key, data, basis, gap=gap, critic=critic, scales=scales), *grids, adjust
    )


def summarize(
    key: Array,
    data: SeparateLabels,
    basis: Basis,
    *,
    gap: Model | None = None,
    critic: Basis | None = None,
    scales: ArrayLike | None = None,
) -> Moments:
    """The first half of `sweep`: moments for each scale and fold, of one table or both.

    With two populations, the outcome table needs `gap`, the treatment table's `fit_gap`. With
    more, it needs a treatment side, such as fitted rates. Summaries can be saved and merged like
    any moments, and `select` finishes the sweep.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        basis: φ, the features of the uplift f.
        gap: with two populations, the result of `fit_gap`.
        critic: ψ, the features of the critic g. It defaults to the basis.
        scales: the factors on every bandwidth to try.

    Returns:
        `Moments`, with an axis for the scales and one for the folds.

    >>> summary = ju.summarize(key, data, ju.LinearBasis(), gap=ju.fit_gap(key, data))
    >>> ju.select(summary).model.alpha.shape
    (5,)
    """
    check_complete(data, FOLDS)
    if data.people().keys() != data.tables().keys() and not on_lever(data):
        raise ValueError("Cells cannot be cut into folds. Call residualize first.")
    basis, critic = as_bases(basis, critic)
    scales = scale_grid(scales, basis, critic)
    labelled_tables(data)  # refuses labels that need `residualize`, before anything is fitted
    scored = None if data.outcomes is None else _sweep_loss_rows(key, data, gap)
    return fold_moments(key, data, basis, critic, scales, scored)


def _sweep_loss_rows(key: Array, data: SeparateLabels, gap: Model | None) -> LossRows:
    if data.is_papers_case and not on_lever(data):
        return gap_loss_rows(key, data, gap)
    residual = data if on_lever(data) else residualize(key, data)
    table = local(labelled_tables(residual)[0]["outcomes"])
    assert table.mean is not None
    assert table.levers is not None
    return LossRows(table.x, table.label - table.mean, table.levers.lever, table.mass)


def fit_saddle(
    key: Array,
    data: SeparateLabels,
    f: Any = None,
    g: Any = None,
    *,
    optimizer_f: optax.GradientTransformation | None = None,
    optimizer_g: optax.GradientTransformation | None = None,
    ridge_f: float | None = None,
    ridge_g: float | None = None,
    alternating: bool = False,
    steps: int = 8000,
    batch_size: int = 256,
    patience: int | None = 2000,
    resume: Model | None = None,
    adjust: bool = True,
    progress: bool = True,
) -> Model:
    """Train f against a critic g by saddle updates.

    Networks train on minibatches, and the result is the moving average of f with the best
    held-out loss (`held_out_loss`). Two linear models run on their moments to a tolerance instead.
    `.history` records the run. Divergence raises `NumericalError`.

    Every array of floats in a module is trained. To keep one fixed, pass `concatenate(module)`. A
    network that cannot run without a key predicts the mean over 32 fixed masks. One that mixes
    rows, as batch normalisation does, is refused. Standardise x for a network of your own.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        f, g: each is None for a 64-64 MLP, a module of Flax or Equinox, `(apply, params)` for your
            own `apply(params, x)`, or a basis for a linear model. If f is a basis, g defaults to
            it. A network gives a value for each treatment. If it takes `key=` or `rngs=`, it gets
            a new key at each step, and None to predict.
        optimizer_f, optimizer_g: optax optimisers. Networks default to optimistic Adam.
        ridge_f, ridge_g: penalties on the squared parameters. Two bases have the defaults of
            `fit_minimax`. Otherwise they are 1e-3 for a basis, and 0 for a network.
        alternating: move the critic first, and not both players at once.
        steps: the most updates of this call. Networks take them in hundreds.
        batch_size: the rows of each table in one step of a network.
        patience: stop after this many steps without a better held-out loss; None never does.
        resume: a result to go on from. Pass the same key, data and players.
        adjust: whether the baseline is taken out. Two bases do that as `fit_minimax` does, and
            networks get residual labels. False keeps the paper's labels.
        progress: whether a long run shows a progress bar.

    Returns:
        A `Model`.

    >>> model = ju.fit_saddle(key, data, steps=300)
    >>> model.history.step.tolist()
    [100, 200, 300]
    """
    check_complete(data)
    if is_transformed((key, data)):
        raise ValueError(
            "fit_saddle runs on the host, outside jit and vmap. There, use saddle_updates."
        )
    checks.within(
        min(steps, batch_size, patience or 1), 0, np.inf, "steps, batch_size and patience"
    )
    game = new_game(key, data, (f, g), (optimizer_f, optimizer_g), (ridge_f, ridge_g), alternating)
    check_resumable(resume, game, data.encoding)
    if game.is_linear:
        reduced = moments(data, *game.players)
        ridges = ridge_f, ridge_g
        return train_linear(reduced, ridges, adjust, game.optimizers, alternating, steps, resume)
    if not adjust:
        check_batchable(data)
    data, training, held_out = _hold_out(key, data, adjust)
    schedule = Schedule(steps, batch_size, patience, progress)
    return train_networks(game, data, training, held_out, schedule, resume)


def _hold_out(
    key: Array, data: SeparateLabels, adjust: bool
) -> tuple[SeparateLabels, SeparateLabels, LossRows]:
    """All rows with their labels, those to train on, and the others for the held-out loss."""
    prepared = residualized_outcomes(key, data)
    warn_of_doubts(prepared, data)
    is_held = folds(seed_of(key), data, "outcomes", _HELD_OUT) == 0
    scored = checks.tree_on_device(pick(local(_loss_rows(prepared.rows)), is_held))
    outcomes = data.outcome_table()
    if on_lever(data) or (adjust and residualized(data) != TABLES):
        outcomes = prepared.on_lever(outcomes)
    elif not outcomes.residualized:
        outcomes = outcomes._replace(label=outcomes.label - mean(outcomes.label, outcomes.mass))
    data = dataclasses.replace(data, outcomes=outcomes)
    return data, take(data, {"outcomes": ~is_held}), scored


def held_out_loss(uplift: Any, holdout: SeparateLabels) -> Array:
    """The loss `mean (ỹ - dᵀf(x))²` of an uplift f, with the residual outcome ỹ and the lever d.

    It is a constant plus f's squared error, weighted by the lever's variance. So it ranks fits that
    have not seen these rows, which `objective` does not. It works under `jit`, `vmap` and `grad`.
    Whatever descends it has seen the rows, and a flexible basis soon overfits them. Stop such a
    search by the same loss on a third part of the data.

    Args:
        uplift: a Model, a function of the encoded x, or its values at the outcome rows.
        holdout: the result of `cross_fit`.

    Returns:
        A scalar array.

    >>> holdout = ju.cross_fit(key, data)
    >>> slope = jax.grad(lambda b: ju.held_out_loss(lambda x: 0.5 + b * x[:, 0], holdout))
    >>> bool(slope(0.0) < 0 < slope(1.0))
    True
    """
    check_data(holdout)
    if holdout.fitted is None:
        raise ValueError(
            "held_out_loss needs the result of cross_fit, which it can then use often."
        )
    rows = _loss_rows(holdout.fitted.rows)
    if isinstance(uplift, Model):
        check_model(uplift)
        check_agree(uplift.encoding, holdout.encoding)
        uplift = predict_rows(uplift, rows.x)
    values = jnp.asarray(uplift(rows.x) if callable(uplift) else uplift, float)
    if not values.ndim or as_columns(values).shape != rows.lever.shape:
        raise ValueError(
            f"The uplift has shape {values.shape}, but rows by treatments are {rows.lever.shape}."
        )
    return rows.loss(values)


def _loss_rows(rows: ResidualRows) -> LossRows:
    return LossRows(rows.table.x, rows.label, rows.lever.value, rows.weight)
