"""The minimax objective for any pair of functions, and the updates that seek its saddle point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxuplift.data.tables import TABLES, SeparateLabels
from jaxuplift.minimax.labels import (
    labelled_tables,
    on_lever,
    population_scale,
    residualized,
    with_labels,
)
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.values import PyTree, Values, as_columns

Apply = Any  # a callable pytree from parameters and rows to a value per row and treatment


class Rows(NamedTuple):
    x: Values
    label: Values  # z or w, with the axes of `Labelled.label`
    r: Array  # the weight of Appendix I, whose mean is 1


class Batch(NamedTuple):
    """Rows of both tables, as the objective sees them."""

    outcomes: Rows
    treatments: Rows

    def sample(self, key: Array, size: int) -> "Batch":
        """A minibatch of `size` rows from each table, drawn with replacement."""

        def draw(key: Array, rows: Rows) -> Rows:
            index = jax.random.randint(key, (size,), 0, len(rows.x))
            return jax.tree.map(lambda field: field[index], rows)

        return Batch(*map(draw, jax.random.split(key), self))


def batch(data: SeparateLabels) -> Batch:
    """Every row, with its label z or w and its weight r. `.sample(key, size)` draws a minibatch.

    Args:
        data: the result of `separate_labels` or `from_frames`.

    Returns:
        A `Batch`, for `batch_objective`.

    >>> ju.batch(data).sample(key, 256).outcomes.x.shape
    (256, 5)
    """
    labelled, layout = labelled_tables(data)
    check_batchable(data)

    def rows(name: str) -> Rows:
        x, label, group, weight, mass, _ = with_labels(name, labelled[name], layout)
        scale = population_scale(
            jax.ops.segment_sum(weight, group, layout.groups), name in residualized(data)
        )
        return Rows(x, label, len(x) * scale[group] * mass)

    return Batch(*map(rows, TABLES))


def check_batchable(data: SeparateLabels) -> None:
    """Raw labels of more populations have a critic each, which only moments can hold."""
    data.outcome_table()
    counts = len(data.encoding.populations), len(data.encoding.treatments)
    if counts != (2, 1) and not on_lever(data):
        raise ValueError(
            "With more than two populations or one treatment, saddle training needs residualize "
            "first."
        )


def output(apply: Apply, params: PyTree, x: Values, treatments: int) -> Array:
    """A function's values as rows by treatments. For one treatment it may return shape (rows,)."""
    values = apply(params, x)
    if values.ndim == 0 or as_columns(values).shape != (len(x), treatments):
        raise ValueError(
            f"A network must return one value per row{' and treatment' * (treatments > 1)}, "
            f"not shape {values.shape}."
        )
    return as_columns(values)


def batch_objective(f: Apply, g: Apply, params_f: PyTree, params_g: PyTree, batch: Batch) -> Array:
    """Ĵ(f, g) = 2·mean(r·fᵀw·g) - 4·mean(r·zᵀg) - mean(r·gᵀg), the last over both tables.

    `f(params_f, x)` and `g(params_g, x)` return one value per row, or rows by treatments. There is
    no penalty.

    Args:
        f: the uplift's `apply(params, x)`.
        g: the critic's.
        params_f: the uplift's parameters.
        params_g: the critic's.
        batch: the result of `batch`, or a sample of it.

    Returns:
        A scalar array.

    >>> def line(params, x):
    ...     return x @ params
    >>> float(ju.batch_objective(line, line, jnp.ones(5), jnp.zeros(5), ju.batch(data)))
    0.0
    """
    (x_y, z, r_y), (x_t, w, r_t) = batch
    chex.assert_equal_shape_prefix([x_y, z, r_y], 1)
    chex.assert_equal_shape_prefix([x_t, w, r_t], 1)
    z = as_columns(z)
    count = z.shape[1]
    g_y, g_t = (output(g, params_g, x, count) for x in (x_y, x_t))
    moved = jnp.sum(output(f, params_f, x_t, count)[:, :, None] * w.reshape(-1, count, count), 1)
    outcome = dot(r_y, g_y * (-4 * z - g_y / 2)).sum() / len(z)
    return outcome + dot(r_t, g_t * (2 * moved - g_t / 2)).sum() / len(w)


class SaddleState(NamedTuple):
    """Both players' parameters and their optimisers' states."""

    f: PyTree
    g: PyTree
    optimizer_f: optax.OptState
    optimizer_g: optax.OptState


class SaddleUpdates(NamedTuple):
    """`init(params_f, params_g)` makes a state; `step(state, *args)` gives the next, and Ĵ."""

    init: Callable[[Any, Any], SaddleState]
    step: Callable[..., tuple[SaddleState, Array]]


def saddle_updates(
    objective: Callable[..., Array],
    optimizer_f: optax.GradientTransformation,
    optimizer_g: optax.GradientTransformation,
    *,
    alternating: bool = False,
) -> SaddleUpdates:
    """Descend on f and ascend on g in `objective(params_f, params_g, *args)`.

    The players move at once, or if `alternating` the critic moves first and f answers it. Both
    functions are pure. To sweep learning rates, build the updates inside the function that you
    `vmap`.

    Args:
        objective: a function that returns a scalar.
        optimizer_f: an optax optimiser for the uplift.
        optimizer_g: one for the critic.
        alternating: whether the critic moves first.

    Returns:
        A pair of pure functions, as an optax optimiser is.

    >>> import optax
    >>> def penalised(alpha, beta, moments):
    ...     return ju.objective(ju.Saddle(alpha, beta), moments, 0.1, 0.1)
    >>> updates = ju.saddle_updates(penalised, optax.sgd(0.1), optax.sgd(0.1))
    >>> state = updates.init(jnp.zeros(5), jnp.zeros(5))
    >>> state, value = updates.step(state, ju.moments(data, ju.LinearBasis()))
    """

    def init(params_f: PyTree, params_g: PyTree) -> SaddleState:
        return SaddleState(
            params_f, params_g, optimizer_f.init(params_f), optimizer_g.init(params_g)
        )

    def step(state: SaddleState, *args: Any) -> tuple[SaddleState, Array]:
        value, (slope_f, slope_g) = jax.value_and_grad(objective, (0, 1))(state.f, state.g, *args)

        def loss_g(g: Any) -> Array:
            return -objective(state.f, g, *args)

        g, state_g = _move(
            optimizer_g, state.g, state.optimizer_g, loss_g, -value, optax.tree.scale(-1, slope_g)
        )

        def loss_f(f: Any) -> Array:
            return objective(f, g if alternating else state.g, *args)

        value_f, slope_f = jax.value_and_grad(loss_f)(state.f) if alternating else (value, slope_f)
        f, state_f = _move(optimizer_f, state.f, state.optimizer_f, loss_f, value_f, slope_f)
        return SaddleState(f, g, state_f, state_g), value

    return SaddleUpdates(init, step)


def _move(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    state: optax.OptState,
    loss: Callable[[Any], Array],
    value: Array,
    slope: PyTree,
) -> tuple[Any, optax.OptState]:
    """One player's update. Line searches and Polyak's step also need its loss."""
    change, state = optax.with_extra_args_support(optimizer).update(
        slope, state, params, value=value, grad=slope, value_fn=loss
    )
    return optax.apply_updates(params, change), state
