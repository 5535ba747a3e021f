"""The paper's bounds on the mean squared error, as its Appendix E to G state them.

They hold for two populations and one flag only. They assume equal sample sizes within each table,
one p(x), and bounded functions and outcomes.

Throughout, `gap` is W = inf |E[w | x]|, the smallest policy gap, and `delta` is the chance that
the bound fails. The approximation errors ε cannot be computed from data, so the caller gives them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.minimax.bases import Basis, as_pytree, basis_size
from jaxuplift.numerics.blocks import sum_groups
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.values import Values


class Bound(NamedTuple):
    """A bound on E[(f - u)²]. `total` is the sum of `terms`, each divided by W² already."""

    total: Array
    terms: dict[str, Array]


def _bound(gap: float, **terms: Any) -> Bound:
    checks.within(gap, 0, np.inf, "gap")
    scaled = {name: jnp.asarray(term / gap**2) for name, term in terms.items()}
    return Bound(sum(scaled.values(), jnp.zeros(())), scaled)


def _confidence(rows: tuple[int, int], delta: float, *sizes: Any) -> Array:
    if len(rows) != 2:
        raise ValueError(
            "rows must be the sizes of the two tables. The bounds are for two populations."
        )
    checks.within(delta, 0, 1, "delta")
    checks.within(jnp.asarray(rows, float), 0, np.inf, "rows")
    checks.within(jnp.asarray(sizes, float), 0, np.inf, "Every size and error", closed=True)
    return jnp.sqrt(jnp.log(2 / delta))


def rademacher_complexity(
    key: Array, x: Values, basis: Basis, radius: float, draws: int = 64
) -> Array:
    """The empirical Rademacher complexity of {αᵀφ : ‖α‖ ≤ radius} on the rows x, by Monte Carlo.

    Args:
        key: a JAX random key.
        x: rows by features.
        basis: φ, the features of the uplift f.
        radius: the largest norm of α.
        draws: the number of random sign vectors.

    Returns:
        A scalar array.

    >>> 0.01 < float(ju.rademacher_complexity(key, data.outcomes.x, ju.LinearBasis(), 1.0)) < 0.03
    True
    """
    x = jnp.asarray(checks.matrix(x, "x"), float)
    basis = as_pytree(basis)
    signs = jax.random.rademacher(key, (draws, len(x)), float)
    width = basis_size(basis, x.shape[1])
    group = jnp.zeros(len(x), int)
    (sums,) = sum_groups(lambda rows, signs: dot(signs, basis(rows)), x, signs, group, 1, width)
    return radius * jnp.linalg.norm(sums, axis=1).mean() / len(x)


def rademacher_bound(
    *,
    objective: float,
    rows: tuple[int, int],
    gap: float,
    max_y: float,
    max_f: float,
    max_g: float,
    complexity_f: float,
    complexity_g: tuple[float, float],
    critic_error: float,
    delta: float = 0.05,
) -> Bound:
    """Theorem 2, for any f in a class F against a class G of critics.

    Args:
        objective: the largest Ĵ(f, g) over G, with no penalty.
        rows: n and ñ, the sizes of the outcome table and the treatment table.
        gap: the least absolute policy gap.
        max_y, max_f, max_g: the largest absolute outcome, and values in F and G.
        complexity_f: the Rademacher complexity of F on ñ rows.
        complexity_g: that of G on n rows, and on ñ rows.
        critic_error: ε_G(f), what G falls short of the best square-integrable critic.
        delta: the chance that the bound fails.

    Returns:
        A `Bound` on the mean squared error of the uplift.

    >>> sizes = dict(rows=(10**6, 10**6), gap=0.8, max_y=1, max_f=1, max_g=1, critic_error=0)
    >>> bound = ju.rademacher_bound(objective=0, complexity_f=0, complexity_g=(0, 0), **sizes)
    >>> round(float(bound.total), 3)
    0.015
    """
    root = _confidence(rows, delta, max_y, max_f, max_g, complexity_f, *complexity_g, critic_error)
    complexity = (
        2 * (max_f + 4 * max_y) * complexity_g[0]
        + 2 * (2 * max_f + max_g) * complexity_f
        + 2 * (max_f + max_g) * complexity_g[1]
    )
    return _bound(
        gap,
        objective=objective,
        complexity=complexity,
        outcome_sampling=(4 * max_y * max_g + max_g**2 / 2) * root / (2 * rows[0]) ** 0.5,
        treatment_sampling=(2 * max_f * max_g + max_g**2 / 2) * root / (2 * rows[1]) ** 0.5,
        critic_error=critic_error,
    )


def _linear_sampling(
    rows: tuple[int, int], max_y: float, max_f: float, max_g: float, root: Array
) -> tuple[Array, Array]:
    c_z = max_g**2 + 4 * max_g * max_y
    d_z = max_g**2 / 2 + 4 * max_g * max_y
    c_w = 2 * max_f**2 + 2 * max_f * max_g + max_g**2
    d_w = max_g**2 / 2 + 4 * max_f * max_g
    return (c_z * root + d_z) / (2 * rows[0]) ** 0.5, (c_w * root + d_w) / (2 * rows[1]) ** 0.5


def linear_bound(
    *,
    objective: float,
    rows: tuple[int, int],
    gap: float,
    max_y: float,
    max_f: float,
    max_g: float,
    critic_error: float,
    delta: float = 0.05,
) -> Bound:
    """Corollary 1: Theorem 2 for linear classes.

    `max_f` is r_F·Λ_F, the largest norm of φ(x) times the largest of α, and `max_g` likewise.

    Args:
        objective: the largest Ĵ(f, g) over the critics, with no penalty.
        rows: n and ñ, the sizes of the outcome table and the treatment table.
        gap: the least absolute policy gap.
        max_y: the largest absolute outcome.
        max_f: the same of f.
        max_g: the same of g.
        critic_error: ε_G, what the critics fall short of the best square-integrable one.
        delta: the chance that the bound fails.

    Returns:
        A `Bound` on the mean squared error of the uplift.

    >>> sizes = dict(rows=(10**6, 10**6), gap=0.8, max_y=1, max_f=1, max_g=1)
    >>> round(float(ju.linear_bound(objective=0, critic_error=0, **sizes).total), 3)
    0.031
    """
    root = _confidence(rows, delta, max_y, max_f, max_g, critic_error)
    outcome, treatment = _linear_sampling(rows, max_y, max_f, max_g, root)
    return _bound(
        gap,
        objective=objective,
        outcome_sampling=outcome,
        treatment_sampling=treatment,
        critic_error=critic_error,
    )


def estimator_bound(
    *,
    rows: tuple[int, int],
    gap: float,
    max_y: float,
    max_f: float,
    max_g: float,
    critic_error: float,
    model_error: float,
    delta: float = 0.05,
) -> Bound:
    """Theorem 3, for the minimax estimate within the linear classes of `linear_bound`.

    `critic_error` is the largest ε_G(f) over F, and `model_error` is ε_F, the least J(f) in F.

    Args:
        rows: n and ñ, the sizes of the outcome table and the treatment table.
        gap: the least absolute policy gap.
        max_y: the largest absolute outcome.
        max_f: the same of f.
        max_g: the same of g.
        critic_error: ε_G, what the critics fall short of the best square-integrable one.
        model_error: ε_F.
        delta: the chance that the bound fails.

    Returns:
        A `Bound` on the mean squared error of the uplift.

    >>> sizes = dict(rows=(10**6, 10**6), gap=0.8, max_y=1, max_f=1, max_g=1)
    >>> round(float(ju.estimator_bound(critic_error=0, model_error=0, **sizes).total), 2)
    0.12
    """
    root = _confidence(rows, delta, max_y, max_f, max_g, critic_error, model_error)
    outcome, treatment = _linear_sampling(rows, max_y, max_f, max_g, root)
    return _bound(
        gap,
        outcome_sampling=4 * outcome,
        treatment_sampling=4 * treatment,
        critic_error=2 * critic_error,
        model_error=model_error,
    )
