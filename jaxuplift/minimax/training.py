"""The training loop of `fit_saddle`, around the saddle updates."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, check_agree
from jaxuplift.data.printing import progress_bar
from jaxuplift.data.rarity import MIN_GROUP, levelled
from jaxuplift.data.status import Status, raise_on_failure, status_unless
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.minimax.bases import as_pytree
from jaxuplift.minimax.learned import Scaler
from jaxuplift.minimax.loss import LossRows
from jaxuplift.minimax.model import History, Model
from jaxuplift.minimax.modules import as_player, in_training
from jaxuplift.minimax.moments import moments
from jaxuplift.minimax.networks import Linear, Network, perceptron
from jaxuplift.minimax.penalties import PAPERS_RIDGE
from jaxuplift.minimax.scaling import fit_scaler
from jaxuplift.minimax.updates import (
    Batch,
    SaddleState,
    batch,
    batch_objective,
    saddle_updates,
)
from jaxuplift.numerics.blocks import map_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import add_ridge, mean, or_one, ratio
from jaxuplift.numerics.solvers import cholesky, whitener
from jaxuplift.numerics.values import PyTree, as_columns, local

_RATE_F, _RATE_G = 1e-3, 5e-3  # the critic must keep ahead of f
_CHECK_EVERY = 100
_AVERAGING = 0.005  # the weight of the newest iterate
_RUNAWAY = 100  # times the loss of predicting zero


class _Run(NamedTuple):
    """What a run carries, and `resume` picks up."""

    saddle: SaddleState
    average: PyTree
    best: PyTree
    steps: Array


class Game(NamedTuple):
    """The two players and how they move. Each pair is of f and then of the critic g."""

    # Each is None for the built-in network, a basis, or `(apply, params)`.
    players: tuple[Any, Any]
    optimizers: tuple[optax.GradientTransformation | None, optax.GradientTransformation | None]
    ridges: tuple[float, float]
    alternating: bool
    keys: Array  # for f, for g and for the minibatches

    @property
    def is_linear(self) -> bool:
        return all(map(callable, self.players))


class Schedule(NamedTuple):
    steps: int
    batch_size: int
    patience: int | None  # steps without a better held-out loss, after which training stops
    progress: bool


def new_game(
    key: Array,
    data: SeparateLabels,
    players: tuple[Any, Any],
    optimizers: tuple[optax.GradientTransformation | None, optax.GradientTransformation | None],
    ridges: tuple[float | None, float | None],
    alternating: bool,
) -> Game:
    """The arguments of `fit_saddle`, checked, and with their defaults filled in."""
    keys = jax.random.split(key, 3)
    sizes = len(data.encoding.names), len(data.encoding.treatments)
    f = as_player(keys[0], players[0], *sizes, "f")
    g = as_player(keys[1], players[1], *sizes, "g")
    if g is None and callable(f):
        g = f
    ridge_f, ridge_g = (
        PAPERS_RIDGE * callable(player) if ridge is None else ridge
        for player, ridge in zip((f, g), ridges, strict=True)
    )
    checks.within(np.array([ridge_f, ridge_g]), 0, np.inf, "ridge_f and ridge_g", closed=True)
    return Game((f, g), optimizers, (ridge_f, ridge_g), alternating, keys)


def check_resumable(resume: Model | None, game: Game, encoding: Encoding) -> None:
    if resume is None:
        return
    check_agree(resume.encoding, encoding)
    if not isinstance(resume.state, SaddleState if game.is_linear else _Run):
        raise ValueError("resume needs an unsaved result of fit_saddle with the same players.")


def train_networks(
    game: Game,
    data: SeparateLabels,
    training: SeparateLabels,
    held_out: LossRows,
    schedule: Schedule,
    resume: Model | None,
) -> Model:
    """Saddle updates on minibatches, and the moving average of f with the best held-out loss.

    Args:
        data: all rows, which set the scale of the players' inputs.
        training: the rows to draw minibatches from.
        held_out: outcome rows that are not among those.
    """
    rows = batch(training)
    unit_f, unit_g = _units(rows, data.encoding.kind == "doses")
    f = _player(game.keys[0], game.players[0], data, unit_f, game.ridges[0])
    g = _player(game.keys[1], game.players[1], data, unit_g, game.ridges[1])
    optimizers = game.optimizers[0] or _adam(_RATE_F), game.optimizers[1] or _adam(_RATE_G)
    first = saddle_updates(batch_objective, *optimizers).init(f.params, g.params)
    run = resume.state if resume else _Run(first, first.f, first.f, jnp.int32(0))
    log = list(zip(*map(np.asarray, resume.history), strict=True)) if resume else []  # type: ignore[arg-type]
    largest_loss = _RUNAWAY * mean(held_out.label**2, held_out.weight)
    largest_objective = _RUNAWAY**2 * unit_g @ unit_g
    rules = (f.apply, g.apply), game.ridges, optimizers, game.alternating, schedule.batch_size
    with progress_bar(schedule.progress, "fit_saddle", total=schedule.steps) as bar:
        for _ in range(-(-schedule.steps // _CHECK_EVERY)):
            run, value, (loss, latest_loss) = _advance(game.keys[2], run, rows, held_out, *rules)
            is_sound = (latest_loss <= largest_loss) & (jnp.abs(value) <= largest_objective)
            raise_on_failure(status_unless(is_sound, Status.DIVERGED))
            log.append((int(run.steps), float(value), float(loss)))
            best_step = min(log, key=lambda entry: entry[2])[0]
            if best_step == run.steps:
                run = run._replace(best=run.average)
            bar.update(_CHECK_EVERY)
            if schedule.patience and run.steps - best_step >= schedule.patience:
                break
    history = History(*(jnp.array(column) for column in zip(*log, strict=True)))
    basis = Network(f.apply, run.best)
    alpha = jnp.ones(len(unit_f))
    return Model(basis, alpha, jnp.int32(0), data.encoding, history=history, state=run)


@cache
def _adam(rate: float) -> optax.GradientTransformation:
    """Cached, because a new optimiser object would compile the loop again."""
    return optax.optimistic_adam_v2(rate, b1=0.5)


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


def _size(apply: Any, params: PyTree) -> Array:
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

    def objective(params_f: PyTree, params_g: PyTree, minibatch: Batch, keys: Array) -> Array:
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

    def loss(params: PyTree) -> Array:
        return held.loss(map_rows(lambda x: f(params, x), held.x, 64))

    run, values = lax.scan(step, run, length=_CHECK_EVERY)
    return run, values.mean(), (loss(run.average), loss(run.saddle.f))
