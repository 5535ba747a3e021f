"""`fit_saddle`: the training loop around the saddle updates."""

import dataclasses
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data import checks
from jaxuplift.data.encoding import check_agree
from jaxuplift.data.progress import progress_bar
from jaxuplift.data.rarity import MIN_GROUP, levelled
from jaxuplift.data.sampling import folds, seed_of, take
from jaxuplift.data.status import Status, raise_on_failure, status_unless
from jaxuplift.data.tables import SeparateLabels, check_complete
from jaxuplift.estimators.linear_saddle import train_linear
from jaxuplift.estimators.modules import as_player, in_training
from jaxuplift.estimators.networks import Linear, Network, perceptron
from jaxuplift.estimators.updates import (
    Batch,
    SaddleState,
    batch,
    batch_objective,
    check_batchable,
    saddle_updates,
)
from jaxuplift.learner.scaling import fit_scaler
from jaxuplift.models.bases import as_pytree
from jaxuplift.models.learned import Scaler
from jaxuplift.models.model import History, Model
from jaxuplift.numerics.blocks import map_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import add_ridge, mean, or_one, ratio
from jaxuplift.numerics.solvers import cholesky, whitener
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import as_columns, local, pick
from jaxuplift.paper.loss import LossRows, loss_rows
from jaxuplift.paper.moments import moments
from jaxuplift.paper.signals import residualized
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.sources import residualized_rows

_RATE_F, _RATE_G = 1e-3, 5e-3  # the critic must keep ahead of f
_BASIS_RIDGE = 1e-3  # that of `fit_minimax`
_CHECK_EVERY = 100
_HELD_OUT = 6  # one outcome row in this many
_AVERAGING = 0.005  # the weight of the newest iterate
_RUNAWAY = 100  # times the loss of predicting zero


class _Run(NamedTuple):
    """What a run carries, and `resume` picks up."""

    saddle: SaddleState
    average: Any
    best: Any
    steps: Array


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
    progress: bool = True,
) -> Model:
    """Train f against a critic g by saddle updates. Use `residualize` first.

    Args:
        f, g: each is None for a 64-64 MLP, a module of Flax or Equinox, `(apply, params)` for your
            own `apply(params, x)`, or a basis for a linear model. If f is a basis, g defaults to
            it. A network gives a value for each treatment. If it takes `key=` or `rngs=`, it gets
            a new key at each step, and None to predict.
        optimizer_f, optimizer_g: optax optimisers. Networks default to optimistic Adam.
        ridge_f, ridge_g: penalties on the squared parameters: 1e-3 for a basis, 0 for a network.
        alternating: move the critic first, and not both players at once.
        steps: the most updates of this call. Networks take them in hundreds.
        patience: stop after this many steps without a better held-out loss; None never does.
        resume: a result to go on from. Pass the same key, data and players.

    Networks train on minibatches, and the result is the moving average of f with the best
    held-out loss (`held_out_loss`). Two linear models run on their moments to a tolerance instead.
    `.history` records the run. Divergence raises `NumericalError`.

    >>> model = ju.fit_saddle(key, ju.residualize(key, data), steps=300)
    >>> model.history.step.tolist()
    [100, 200, 300]
    """
    check_complete(data)
    if is_transformed((key, data)):
        raise ValueError(
            "fit_saddle runs on the host, outside jit and vmap. There, use saddle_updates."
        )
    key_f, key_g, key_batches = jax.random.split(key, 3)
    sizes = len(data.encoding.names), len(data.encoding.treatments)
    f, g = as_player(key_f, f, *sizes, "f"), as_player(key_g, g, *sizes, "g")
    checks.within(
        min(steps, batch_size, patience or 1), 0, np.inf, "steps, batch_size and patience"
    )
    g = f if g is None and callable(f) else g
    ridges = [
        _BASIS_RIDGE * callable(p) if r is None else r for p, r in ((f, ridge_f), (g, ridge_g))
    ]
    checks.within(np.array(ridges), 0, np.inf, "ridge_f and ridge_g", closed=True)
    linear = callable(f) and callable(g)
    if resume is not None:
        check_agree(resume.encoding, data.encoding)
        if not isinstance(resume.state, SaddleState if linear else _Run):
            raise ValueError("resume needs an unsaved result of fit_saddle with the same players.")
    if linear:
        given = optimizer_f, optimizer_g
        return train_linear(moments(data, f, g), ridges, given, alternating, steps, resume)

    check_batchable(data)
    training, held = _hold_out(key, data)
    rows = batch(training)
    unit_f, unit_g = _units(rows, data.encoding.kind == "doses")
    players = _player(key_f, f, data, unit_f, ridges[0]), _player(key_g, g, data, unit_g, ridges[1])
    optimizers = optimizer_f or _adam(_RATE_F), optimizer_g or _adam(_RATE_G)
    applies = tuple(player.apply for player in players)
    first = saddle_updates(batch_objective, *optimizers).init(*(p.params for p in players))
    run = resume.state if resume else _Run(first, first.f, first.f, jnp.int32(0))
    log = list(zip(*map(np.asarray, resume.history), strict=True)) if resume else []  # type: ignore[arg-type]
    ceiling = _RUNAWAY * mean(held.label**2, held.weight)

    with progress_bar(progress, "fit_saddle", total=steps) as bar:
        for _ in range(-(-steps // _CHECK_EVERY)):
            run, value, (loss, latest) = _advance(
                key_batches, run, rows, held, applies, ridges, optimizers, alternating, batch_size
            )
            sound = (latest <= ceiling) & (jnp.abs(value) <= _RUNAWAY**2 * unit_g @ unit_g)
            raise_on_failure(status_unless(sound, Status.DIVERGED))
            log.append((int(run.steps), float(value), float(loss)))
            best_step = min(log, key=lambda entry: entry[2])[0]
            if best_step == run.steps:
                run = run._replace(best=run.average)
            bar.update(_CHECK_EVERY)
            if patience and run.steps - best_step >= patience:
                break
    history = History(*(jnp.array(column) for column in zip(*log, strict=True)))
    basis, alpha = Network(applies[0], run.best), jnp.ones(len(unit_f))
    return Model(basis, alpha, jnp.int32(0), data.encoding, history=history, state=run)


@cache
def _adam(rate: float) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the loop again."""
    return optax.optimistic_adam_v2(rate, b1=0.5)


def _hold_out(key: Array, data: SeparateLabels) -> tuple[SeparateLabels, LossRows]:
    """The rows to train on, and outcome rows with what the held-out loss needs."""
    rows, outcomes = residualized_rows(key, data), data.outcome_table()
    warn_of_doubts(rows, data)
    held = folds(seed_of(key), data, "outcomes", _HELD_OUT) == 0
    scored = checks.tree_on_device(pick(local(loss_rows(rows, data)), held))
    if "outcomes" not in residualized(data):
        centred = outcomes._replace(label=outcomes.label - mean(outcomes.label, outcomes.mass))
        data = dataclasses.replace(data, outcomes=centred)
    return take(data, {"outcomes": ~held}), scored


def _units(rows: Batch, are_doses: bool) -> tuple[Array, Array]:
    """The size of each output of f and of g. That of f is per unit of its dose."""
    (_, z, r_y), (_, w, r_t) = rows
    unit = jnp.sqrt(mean(as_columns(z) ** 2, r_y))
    dose = jnp.sqrt(mean(jnp.sum(w.reshape(len(w), len(unit), -1) ** 2, axis=2), r_t))
    return (unit / or_one(dose) if are_doses else unit), unit


def _player(key: Array, given: Any, data: SeparateLabels, unit: Array, ridge: float) -> Network:
    if given is None:
        table = local(data.outcome_table())
        x = levelled(data.encoding.pooled(table.x), table.mass)
        fitted = fit_scaler(x, table.mass, MIN_GROUP)
        scaler = Scaler(*(part[:, : table.x.shape[1]] for part in fitted))
        return perceptron(key, checks.tree_on_device(scaler), unit)
    if not callable(given):
        return Network(*given)
    factor = cholesky(add_ridge(moments(data, given).C, ridge))
    linear = Linear(as_pytree(given), whitener(factor), unit)
    return Network(linear, jnp.zeros((len(factor), len(unit))))


def _size(apply: Any, params: Any) -> Array:
    """What the ridge multiplies: for a linear model, the squares of the plain coefficients."""
    plain = apply.coefficients(params) if isinstance(apply, Linear) else params
    return optax.tree.norm(plain, squared=True)


@compiled("optimizers", "alternating", "size")
def _advance(
    key: Array,
    run: _Run,
    rows: Batch,
    held: LossRows,
    applies: Any,
    ridges: Any,
    optimizers: Any,
    alternating: bool,
    size: int,
) -> tuple[_Run, Array, tuple[Array, Array]]:
    """Train to the next check. Returns the mean Ĵ, and the loss of the average and the latest f."""
    f, g = applies

    def objective(params_f: Any, params_g: Any, minibatch: Batch, keys: Array) -> Array:
        penalty = ridges[0] * _size(f, params_f) - ridges[1] * _size(g, params_g)
        noisy_f, noisy_g = map(in_training, applies, keys)
        return batch_objective(noisy_f, noisy_g, params_f, params_g, minibatch) + penalty

    updates = saddle_updates(objective, *optimizers, alternating=alternating)

    def step(run: _Run, _: None) -> tuple[_Run, Array]:
        keys = jax.random.split(jax.random.fold_in(key, run.steps), 3)
        saddle, value = updates.step(run.saddle, rows.sample(keys[0], size), keys[1:])
        rate = jnp.maximum(_AVERAGING, ratio(jnp.ones(()), run.steps + 1.0))
        average = optax.incremental_update(saddle.f, run.average, rate)
        return _Run(saddle, average, run.best, run.steps + 1), value

    def loss(params: Any) -> Array:
        return held.loss(map_rows(lambda x: f(params, x), held.x, 64))

    run, values = lax.scan(step, run, length=_CHECK_EVERY)
    return run, values.mean(), (loss(run.average), loss(run.saddle.f))
