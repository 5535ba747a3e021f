"""Draws of the curves, given the evidence. It is pure JAX.

Given the other treatments' curves, one treatment's posterior is a mixture of normals: one for each
shape, roughness and spread of own effects. So a single treatment's draws are exact, and several
take a few sweeps of Gibbs sampling, in one chain for each draw.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxuplift.answers.doses.shapes import AMPLITUDE_PRIOR, ROUGHNESS
from jaxuplift.numerics.linalg import dot, einsum
from jaxuplift.numerics.solvers import singular_directions

_SWEEPS = 5  # the chains start from a wider posterior, so too few would err on the wide side


class CurveProblem(NamedTuple):
    """The axes are h: spreads, m: measurements, c: treatments, k: knots and s: shapes.

    Each treatment's coefficients are in units of its curve's size.
    """

    design: Array  # (h, m, c, k)
    measured: Array  # (h, m)
    log_weight: Array  # (h,)
    shapes: Array  # (c, s, k)
    shape_prior: Array  # (roughnesses, s)
    hinges: Array  # (c, k, k)


class _Axes(NamedTuple):
    """The hinges of one treatment, turned so that the data measure each apart from the others."""

    left: Array  # (h, m, k): from the measurements to those of the axes
    gains: Array  # (h, k): the signal that a unit along each axis gives
    right: Array  # (h, k, k): from the hinges to the axes
    to_slopes: Array  # (h, k, k)
    shapes: Array  # (h, s, k): the signal of each shape


def _axes(design: Array, shapes: Array, hinges: Array) -> _Axes:
    left, gains, right = jax.vmap(singular_directions)(dot(design, hinges))
    of_shapes = einsum("hma,hmk,sk->hsa", left, design, shapes)
    return _Axes(left, gains, right, einsum("kj,haj->hka", hinges, right), of_shapes)


@functools.partial(jax.jit, static_argnames="draws")
def posterior_draws(
    key: Array, problem: CurveProblem, start: Array, draws: int
) -> tuple[Array, Array]:
    """Draws by treatments by knots, and the posterior chance of each spread.

    Args:
        start: chains by treatments by knots. One treatment needs a single chain, of any values.
    """
    treatments = len(problem.shapes)
    axes = jax.vmap(_axes, (2, 0, 0))(problem.design, problem.shapes, problem.hinges)

    def conditional(key: Array, slopes: Array, c: Array | int) -> tuple[Array, Array]:
        others = einsum("hmck,dck->dhm", problem.design, slopes.at[:, c].set(0))
        own = jax.tree.map(lambda part: part[c], axes)
        return _draw(key, problem.measured[None] - others, own, problem.shapes[c], problem, draws)

    if treatments == 1:
        slopes, chances = conditional(key, start, 0)
        return slopes[:, None], chances

    def step(slopes: Array, turn: Array) -> tuple[Array, Array]:
        drawn, chances = conditional(jax.random.fold_in(key, turn), slopes, turn % treatments)
        return slopes.at[:, turn % treatments].set(drawn), chances

    slopes, chances = jax.lax.scan(step, start, jnp.arange(_SWEEPS * treatments))
    return slopes, chances[-1]


def _draw(
    key: Array, left: Array, axes: _Axes, shapes: Array, problem: CurveProblem, draws: int
) -> tuple[Array, Array]:
    """One treatment's slopes, from what the others have `left`: chains by spreads by measurements.

    Along axis a, z = amplitude·φ + gain·ρ·e + noise, so its variance beyond the shape's part is
    1 + (gain·ρ)². The axis r is over the roughness ρ.
    """
    along = einsum("dhm,hma->dha", left, axes.left)
    elsewhere = jnp.sum((left - einsum("dha,hma->dhm", along, axes.left)) ** 2, axis=2)
    roughness = jnp.asarray(ROUGHNESS, left.dtype)
    precision = 1 / (1 + einsum("r,ha->hra", roughness, axes.gains) ** 2)
    information = einsum("hra,hsa->hrs", precision, axes.shapes**2) + AMPLITUDE_PRIOR**-2
    score = einsum("dha,hrsa->dhrs", along, precision[:, :, None] * axes.shapes[:, None])

    unexplained = elsewhere[:, :, None] + einsum("hra,dha->dhr", precision, along**2)
    of_roughness = jnp.log(precision).sum(axis=2) / 2
    log_prior = (problem.log_weight[:, None] + of_roughness)[:, :, None] - jnp.log(information) / 2
    log_prior = log_prior + jnp.log(problem.shape_prior)[None]
    log_evidence = log_prior[None] + (score**2 / information[None] - unexplained[..., None]) / 2
    weights = jnp.exp(log_evidence - log_evidence.max(axis=(1, 2, 3), keepdims=True))

    of_model, of_amplitude, of_departure = jax.random.split(key, 3)
    chain = jnp.arange(draws) % len(left)
    pair = _categorical(of_model, weights.sum(axis=3).reshape(len(left), -1)[chain])
    h, r = jnp.divmod(pair, len(roughness))
    s = _categorical(jax.random.fold_in(of_model, 1), weights[chain, h, r])

    spread = information[h, r, s] ** -0.5
    amplitude = spread * (spread * score[chain, h, r, s] + jax.random.normal(of_amplitude, [draws]))
    misfit = along[chain, h] - amplitude[:, None] * axes.shapes[h, s]
    expected = precision[h, r] * axes.gains[h] * roughness[r, None] * misfit
    # Drawn for each hinge, since the axes' signs are LAPACK's choice and vary with the processor.
    noise = einsum("dak,dk->da", axes.right[h], jax.random.normal(of_departure, misfit.shape))
    departure = expected + jnp.sqrt(precision[h, r]) * noise
    rough = einsum("dka,da->dk", axes.to_slopes[h], roughness[r, None] * departure)
    return amplitude[:, None] * shapes[s] + rough, jnp.bincount(h, length=len(axes.gains)) / draws


def _categorical(key: Array, weights: Array) -> Array:
    """One index for each row, from a single random number."""
    running = jnp.cumsum(weights, axis=1)
    return jnp.sum(running < jax.random.uniform(key, (len(weights), 1)) * running[:, -1:], axis=1)
