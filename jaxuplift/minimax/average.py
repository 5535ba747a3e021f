"""The average uplift from the closed form alone, with no key and no search.

Let m be the mean of φ over the outcome rows, and M = A C̃⁻¹Aᵀ. The fit's own average mᵀα has the
bias of its penalty, which one more step takes out:

    θ = mᵀα + uᵀ·A C̃⁻¹(2b - Aᵀα),    u = (M + ε)⁻¹m.

M also holds the square of the rates' noise: N for each instrument to spare. That pulls θ towards 0,
and is taken out as in bias-corrected two-stage least squares (Nagar, 1959).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxuplift.data.tables import TABLES
from jaxuplift.minimax.adjusting import BASELINE_RIDGE, Objective, compared, table_residuals
from jaxuplift.minimax.bases import Basis, LinearBasis, basis_size, concatenate
from jaxuplift.minimax.moments import Moments, critic_weights
from jaxuplift.minimax.penalties import RIDGE_F
from jaxuplift.minimax.saddle import eliminate_critic
from jaxuplift.numerics.blocks import sum_groups
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import add_ridge, dot, einsum, gram, normalised, or_one, ratio
from jaxuplift.numerics.solvers import cholesky, solve_definite, unwhiten, whiten, whitener
from jaxuplift.numerics.values import Values, pick

# An average needs far less smoothing than a fit at each x, and a penalty's bias is in no interval.
# So these are as small as float32 bears.
_STEP = 1e-3  # ε, as a part of the penalty on f
_CRITIC_RIDGE = 3e-5
_CARRYING_RIDGE = 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whitening:
    """A constant, a basis and the columns of x, each made uncorrelated with those before it.

    In float32, the plain features' sums would hide the directions in which a bias is left.
    The columns are for the baseline alone. Populations that differ in x differ most in its tails,
    where a local basis has nothing.
    """

    features: Basis
    centre: Array
    to_white: Array  # (features, features)
    penalty: Array  # on the new coefficients, that of `fit_minimax` on the old ones

    def __call__(self, x: Array) -> Array:
        white = dot(self.to_white, self.features(x).T - self.centre[:, None])
        return jnp.concatenate([jnp.ones((1, len(x)), white.dtype), white]).T


def whitening(basis: Basis, x: Values, mass: Values) -> Whitening:
    functions = basis_size(basis, x.shape[1])
    size = functions + x.shape[1]
    features = concatenate(basis, LinearBasis())
    weight = normalised(jnp.asarray(mass))
    # Measured from one row's features, no square cancels.
    origin = features(jnp.asarray(x)[jnp.argmax(mass)][None]).astype(weight.dtype)[0]

    def block(rows: Array, weight: Array) -> tuple[Array, Array]:
        apart = features(rows).T - origin[:, None]
        return dot(apart, weight[0]), gram(apart, weight[0], apart, 1)

    shift, second = pick(sum_groups(block, x, weight[None], jnp.zeros(len(x), int), 1, size), 0)
    covariance = second - jnp.outer(shift, shift)
    variance = jnp.diag(covariance)
    varies = variance > (ROUNDING / 10 * origin) ** 2
    scale = varies * lax.rsqrt(jnp.where(varies, variance, 1))
    ridge = BASELINE_RIDGE * size**0.5 * or_one(jnp.diag(second) * scale**2) + ~varies
    inverse_root = whitener(cholesky(add_ridge(covariance * jnp.outer(scale, scale), ridge))).T
    penalty = jnp.pad(functions * dot(inverse_root, inverse_root.T), ((1, 0), (1, 0)))
    return Whitening(features, origin + shift, inverse_root * scale[None], penalty)


class Averages(NamedTuple):
    """Each has a leading axis for the treatment, unless it says otherwise."""

    value: Array
    # The average is a ratio, whose divisor is 1 here. These are its variance from the rates' noise,
    # and its covariance with the error of the value.
    divisor_variance: Array
    divisor_covariance: Array
    unresolved: Array  # the part of the divisor that ε or the rates' noise has had to fill in
    is_sound: Array  # ()
    misfit: Array  # (populations,): the mean of what the baseline and the uplift leave of y
    lever: Array  # (populations, treatments): that of what the baseline leaves of t
    rate_variance: Array  # (populations,): what the rates' noise adds to the misfit's


def averages(reduced: Moments, noise: Array) -> Averages:
    """From the moments of a `Whitening`.

    Args:
        noise: (populations, treatments, treatments), the covariance of each one's mean of w.
    """
    white = reduced.basis
    width = len(white.penalty)
    size = width - len(reduced.encoding.names)  # the uplift's and the critic's
    on_basis = white.penalty[:size, :size]
    treatments = len(reduced.encoding.treatments)
    outcomes, rates = (table_residuals(reduced, table) for table in TABLES)
    # The moments have a constant of their own, so that of the features is held still.
    carrying = jnp.pad(_CARRYING_RIDGE * white.penalty, ((1, 0), (1, 0))).at[1, 1].set(1)
    A, b, C = compared(reduced, outcomes, rates, carrying)
    of_uplift = np.flatnonzero(np.arange(treatments * width) % width < size)
    objective = Objective(A[..., of_uplift, :size], b[..., :size], C[:size, :size])
    problem = eliminate_critic(objective, _CRITIC_RIDGE * on_basis)
    design = problem.design
    information = dot(design.T, design)
    gaps = or_one(jnp.diag(information)[::size])
    penalty = jnp.kron(jnp.diag(RIDGE_F * gaps), on_basis)
    totals = reduced.of("outcomes").totals
    assert totals is not None
    means = jnp.kron(
        jnp.eye(treatments), (totals.critic[:, :size].sum(axis=0) / totals.mass.sum())[:, None]
    )

    alpha = solve_definite(information + penalty, dot(problem.target, design))
    stepped = solve_definite(information + _STEP * penalty, jnp.column_stack([means, information]))
    representer = stepped[:, :treatments]  # u
    step = dot(dot(problem.target - dot(design, alpha), design), representer)

    share = reduced.shares()
    comparisons = jnp.maximum(jnp.sum(share > 0) - 1, 1)
    of_rates = einsum("k,kij->ij", critic_weights(share) * (1 - share), noise) / comparisons
    per_instrument = jnp.kron(of_rates, objective.C)  # N
    instruments = comparisons * jnp.trace(
        unwhiten(problem.factor, whiten(problem.factor, objective.C))
    )
    coefficients = jnp.trace(stepped[:, treatments:])
    # One ratio costs one instrument more than it has coefficients. Here there is one at each x.
    spare = jnp.maximum(instruments - coefficients - 1, 0) - (coefficients / treatments - 1)
    reach = jnp.sum(representer * means, axis=0)
    seen = jnp.sum(dot(design, representer) ** 2, axis=0)
    on_noise = dot(per_instrument, representer)
    noise_share = ratio(jnp.sum(on_noise * representer, axis=0), reach)
    bias = dot(alpha, on_noise)
    left = jnp.maximum(1 - spare * noise_share, 0.1)
    value = dot(alpha, means) + (step + spare * bias) / left

    uplift = alpha.reshape(treatments, size)
    of_treatments = rates.products[:, of_uplift, 0]
    return Averages(
        value=value,
        divisor_variance=ratio(seen, reach) * noise_share / left**2,
        divisor_covariance=ratio(seen, reach) * bias / left,
        unresolved=1 - ratio(seen, reach) + jnp.abs(spare) * noise_share,
        is_sound=problem.sound & jnp.isfinite(value).all(),
        misfit=outcomes.products[:, 0, 0] - dot(of_treatments, alpha) / 2,
        lever=of_treatments[:, ::size] / 2,
        rate_variance=einsum("kij,ij->k", noise, dot(dot(uplift, objective.C), uplift.T)) / 4,
    )
