"""The result of every estimator, and prediction from it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.core.bases import Basis, basis_size
from jaxuplift.core.blocks import map_rows
from jaxuplift.core.compiling import compiled
from jaxuplift.core.encoding import Encoding
from jaxuplift.core.linalg import dot
from jaxuplift.core.status import Status, is_traced, raise_on_failure


class Report(NamedTuple):
    """What `fit` learned."""

    rows: Array  # in the outcome table and in the treatment table
    importance: Array  # per column: its share in the variation of the estimate
    average: Array  # of the estimate over the outcome rows
    spread: Array  # its standard deviation there
    gap: Array  # the root mean square of the policy gap
    gap_z: Array  # its strength, in standard errors


class History(NamedTuple):
    """The course of `fit_saddle`, one entry per check. `loss` is held out, where there is one."""

    step: Array
    objective: Array
    loss: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """An uplift model, `basis(x) @ alpha`. Pass it to `predict`; print it to read about it."""

    basis: Basis
    alpha: Array
    status: ArrayLike
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    limit: Array | None = None  # predictions are kept within ±limit
    covariance: Array | None = None  # of alpha
    report: Report | None = None
    history: History | None = None
    state: Any = None  # where `fit_saddle` stopped

    def __repr__(self) -> str:
        leaves = self.alpha, self.status, self.report
        if is_traced(leaves) or np.ndim(self.alpha) != 1:
            return f"Model(alpha of shape {np.shape(self.alpha)})"
        if self.status != Status.OK:
            return f"Model(failed: {Status(int(np.asarray(self.status))).name})"
        if self.report is None:
            return f"Model({type(self.basis).__name__} on {len(self.encoding.names)} column(s))"
        rows, importance, average, spread, gap, gap_z = map(np.asarray, self.report)
        matter = [i for i in np.argsort(-importance)[:6] if importance[i] >= 0.05]
        features = ", ".join(f"{self.encoding.names[i]} ({importance[i]:.0%})" for i in matter)
        return (
            f"Uplift model from {rows[0]:,} outcome rows and {rows[1]:,} treatment rows\n"
            f"  uplift: {average:.3g} on average, with a standard deviation of {spread:.3g}\n"
            f"  features that matter: {features or 'none stands out'}\n"
            f"  policy gap: {gap:.2f} (root mean square), {gap_z:.1f} standard errors from zero"
        )


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"Expected a Model (a sweep's is .model), not {type(model).__name__}.")
    if np.ndim(model.alpha) != 1:
        raise ValueError("This is a stack of models. Use jax.vmap, or take one with jax.tree.map.")
    raise_on_failure(model.status)


def predict(model: Model, x: Any) -> Array:
    """The estimated uplift of each row, shape (rows,). x is an array or a data frame.

    Under `jit`, a model whose `status` is a failure predicts NaN.

    >>> ju.predict(ju.fit_minimax(data, ju.LinearBasis()), draw.x_test).shape
    (4000,)
    """
    check_model(model)
    return predict_rows(model, model.encoding.features(x))


def predict_rows(model: Model, x: Array) -> Array:
    """`predict`, for rows that are encoded already."""
    return _predict(model.basis, model.alpha, model.limit, model.status, x)


@compiled()
def _predict(basis: Basis, alpha: Array, limit: Array | None, status: ArrayLike, x: Array) -> Array:
    alpha = jnp.where(status == Status.OK, alpha, jnp.nan)
    width = max(basis_size(basis, x.shape[1]), x.shape[1], 64)
    uplift = map_rows(lambda rows: dot(basis(rows), alpha), x, width)
    return uplift if limit is None else jnp.clip(uplift, -limit, limit)
