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
from jaxuplift.minimax.moments import Moments, bare, moments
from jaxuplift.minimax.saddle import Saddle, checked_penalties, solution
from jaxuplift.numerics.tracing import is_traced, is_transformed, without_gradient


def fit_minimax(
    data: Data | Moments,
    basis: Basis | None = None,
    ridge_f: ArrayLike | None = None,
    ridge_g: ArrayLike | None = None,
    bounds: tuple[Any, Any] | None = None,
    *,
    critic: Basis | None = None,
    adjust: bool = True,
) -> Model:
    """The exact saddle point of linear models, as a model for `predict`.

    The baseline E[y | x] is first taken out of the moments, by a regression on the critic's
    features and a constant. That removes most of the paper's noise, and its bias where the samples
    differ in x. It works under `jit`, `vmap` and `grad`.

    Args:
        data: the two tables, or moments that were streamed or merged, which bring their own basis.
        basis: φ, the features of f.
        ridge_f, ridge_g: the penalties λ_f and λ_g, as in `solve`, except that one number spares a
            constant feature. The defaults go by each feature's variance and by the squared policy
            gap, so no unit matters.
        bounds: `(lower, upper)`, to keep f in that range at every training row (Appendix H). For
            a 0/1 outcome they are (-1, 1). This works under `jit` and `vmap` but not `grad`, and
            `.status` says whether it converged.
        critic: ψ, the features of g. It defaults to the basis.
        adjust: False gives the paper's estimator, `solve(moments(...))`. Its penalties default
            to 1e-3.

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
    ridges = checked_penalties(reduced, ridge_f, ridge_g)
    if isinstance(data, Moments) and not adjust and not is_transformed(reduced):
        warn_if_tables_differ(reduced)
    if bounds is None or not isinstance(data, SeparateLabels):
        return linear_model(reduced, *solution(reduced, *ridges, adjust=adjust))
    if len(data.encoding.treatments) > 1:
        raise ValueError("bounds takes one treatment.")
    x = jnp.concatenate([table.x for table in labelled_tables(data)[0].values()])
    without_gradient(
        (reduced, x, ridges, bounds),
        "fit_minimax has no gradient with bounds=, which it meets by a search. Differentiate it "
        "without them, and clip the predictions.",
    )
    saddle = solve_within(bare(reduced), reduced.basis, x, *ridges, adjust, *_checked(bounds))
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
