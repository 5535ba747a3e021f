"""Saddle updates for two linear models: full batch, on their moments, to a tolerance."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxuplift.data.status import Status, raise_on_failure, status_unless
from jaxuplift.minimax.closed_form import linear_model
from jaxuplift.minimax.model import History, Model
from jaxuplift.minimax.moments import Moments, bare
from jaxuplift.minimax.saddle import checked_penalties, posed
from jaxuplift.minimax.updates import SaddleState, saddle_updates
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot, penalised, times_penalty
from jaxuplift.numerics.solvers import cholesky, whiten, whitener

_CHECK_EVERY = 10
_TOLERANCE = 1e-5  # of the whitened gradient: about what float32 can reach
_RUNAWAY = 1e4  # times its first size
_RATE = 0.2  # whitened, every direction converges at this rate


_posed = compiled("adjust")(posed)


def train_linear(
    moments: Moments,
    ridges: tuple[ArrayLike | None, ArrayLike | None],
    adjust: bool,
    optimizers: tuple[Any, Any],
    alternating: bool,
    steps: int,
    resume: Model | None,
) -> Model:
    """Each player is whitened by its own curvature, so one learning rate suits every problem.

    On raw Gaussian features, plain and optimistic descent both diverge or crawl.
    """
    problem, on_f, _, _ = _posed(bare(moments), *checked_penalties(moments, *ridges), adjust)
    factor = cholesky(penalised(dot(problem.design.T, problem.design), on_f))
    raise_on_failure(status_unless(problem.sound & jnp.isfinite(factor).all(), Status.SINGULAR))
    to_plain = whitener(factor)
    coupling = whiten(factor, problem.design.T)
    penalty = dot(times_penalty(on_f, to_plain.T), to_plain)
    unit = jnp.linalg.norm(dot(coupling, problem.target)) + jnp.finfo(factor.dtype).tiny

    def objective(f: Array, g: Array) -> Array:
        """Ĵ over unit², at α = unit·to_plain @ f and β = unit·L⁻ᵀg."""
        return dot(2 * (dot(f, coupling) - problem.target / unit) - g, g) + dot(dot(f, penalty), f)

    optimizer_f, optimizer_g = (given or optax.sgd(_RATE) for given in optimizers)
    updates = saddle_updates(objective, optimizer_f, optimizer_g, alternating=alternating)

    @jax.jit
    def advance(state: SaddleState) -> tuple[SaddleState, Array, Array]:
        state, values = lax.scan(lambda s, _: updates.step(s), state, length=_CHECK_EVERY)
        slopes = jax.grad(objective, (0, 1))(state.f, state.g)
        error = optax.tree.norm(slopes) / (1 + jnp.linalg.norm(state.g))
        return state, values[-1] * unit**2, error

    state = resume.state if resume else updates.init(*map(jnp.zeros, coupling.shape))
    values = list(np.asarray(resume.history.objective)) if resume and resume.history else []
    for _ in range(-(-steps // _CHECK_EVERY)):
        state, value, error = advance(state)
        values.append(float(value))
        raise_on_failure(status_unless(error < _RUNAWAY, Status.DIVERGED))
        if error < _TOLERANCE:
            break
    status = status_unless(error < _TOLERANCE, Status.NOT_CONVERGED)
    model = linear_model(moments, problem.saddle(unit * dot(to_plain, state.f), status))
    history = History(_CHECK_EVERY * jnp.arange(1, len(values) + 1), jnp.array(values), None)
    return dataclasses.replace(model, history=history, state=state)
