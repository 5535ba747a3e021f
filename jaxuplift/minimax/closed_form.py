"""The paper's estimator for linear models, solved exactly."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.status import raise_on_failure
from jaxuplift.data.tables import Data, SeparateLabels, sample_of
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.constrained import solve_within
from jaxuplift.minimax.doubts import warn_if_tables_differ, warn_of_moments
from jaxuplift.minimax.labels import labelled_tables
from jaxuplift.minimax.model import Model
from jaxuplift.minimax.moments import Moments, moments
from jaxuplift.minimax.saddle import Saddle, bare, check_solvable, solve_with_shrinkage
from jaxuplift.numerics.tracing import is_traced, is_transformed


def fit_minimax(
    data: Data | Moments,
    basis: Basis | None = None,
    ridge_f: ArrayLike = 1e-3,
    ridge_g: ArrayLike = 1e-3,
    bounds: tuple[Any, Any] | None = None,
    *,
    critic: Basis | None = None,
) -> Model:
    """`moments`, then `solve`, as a model for `predict`.

    Args:
        data: the two tables, or moments that were streamed or merged, which bring their own basis.
        basis: φ, the features of f.
        ridge_f, ridge_g: the penalties λ_f and λ_g.
        bounds: `(lower, upper)`, to keep f in that range at every training row (Appendix H). For
            a 0/1 outcome they are (-1, 1). This works under `jit` and `vmap` but not `grad`, and
            `.status` says whether it converged.
        critic: ψ, the features of g. It defaults to the basis.

    Returns:
        A `Model`.

    >>> basis = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
    >>> model = ju.fit_minimax(data, basis, bounds=(0.0, 1.0))
    >>> bool(ju.predict(model, data.outcomes.x).min() > -1e-3)
    True
    """
    if isinstance(data, Moments):
        if basis is not None or critic is not None or bounds is not None:
            raise ValueError("Moments bring their own basis and critic, and no rows to bound.")
        reduced = data
    elif bounds is not None and sample_of(data) is not data:
        raise checks.needs_memory("fit_minimax with bounds=")
    else:
        reduced = moments(data, basis, critic)
    check_solvable(reduced, ridge_f, ridge_g)
    if isinstance(data, Moments) and not is_transformed(reduced):
        warn_if_tables_differ(reduced)
    if bounds is None or not isinstance(data, SeparateLabels):
        return linear_model(reduced, *solve_with_shrinkage(reduced, ridge_f, ridge_g))
    if len(data.encoding.treatments) > 1:
        raise ValueError("bounds takes one treatment.")
    x = jnp.concatenate([table.x for table in labelled_tables(data)[0].values()])
    saddle = solve_within(bare(reduced), reduced.basis, x, ridge_f, ridge_g, *_checked(bounds))
    return linear_model(reduced, saddle)


def linear_model(reduced: Moments, saddle: Saddle, shrinkage: ArrayLike = 0.0) -> Model:
    """The model of a solution. Outside `jit`, a failure raises and a doubt warns."""
    raise_on_failure(saddle.status)
    if not is_transformed(reduced):
        warn_of_moments(reduced, 0.0 if is_traced(shrinkage) else shrinkage)
    return Model(reduced.basis, saddle.alpha, saddle.status, reduced.encoding)


def _checked(bounds: Any) -> Any:
    pair = jnp.asarray(bounds, float)
    if pair.shape != (2,) or (not is_traced(bounds) and not np.less(*np.asarray(bounds, float))):
        raise ValueError(f"bounds must be two numbers, the lower one first, not {bounds}.")
    return pair
