"""The held-out loss, by which every estimator chooses among its candidates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxuplift.data.encoding import check_agree
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.models.bases import Basis, basis_size
from jaxuplift.models.model import Model, check_model, predict_rows
from jaxuplift.numerics.blocks import sum_groups
from jaxuplift.numerics.linalg import gram, mean
from jaxuplift.numerics.values import Values, as_columns
from jaxuplift.uplift.rows import ResidualizedRows


class LossRows(NamedTuple):
    """Outcome rows, with what `mean (ỹ - dᵀf(x))²` needs."""

    x: Any
    label: Any  # ỹ
    lever: Any  # (rows, treatments)
    weight: Any

    def loss(self, uplift: Array) -> Array:
        misfit = self.label - jnp.sum(self.lever * as_columns(uplift), axis=1)
        return mean(misfit**2, jnp.asarray(self.weight))

    def sums(self, basis: Basis, fold: Values, folds: int) -> Array:
        """For each fold, the matrix whose quadratic form in (α, -1) is αᵀφ's summed loss."""

        def block(x: Array, values: Array) -> Array:
            (weight, label, *levers), features = values, basis(x)
            columns = jnp.column_stack([*(features * lever[:, None] for lever in levers), label])
            return gram(columns, weight, columns)

        values = jnp.vstack([self.weight, self.label, self.lever.T])
        width = basis_size(basis, self.x.shape[1]) * self.lever.shape[1]
        return sum_groups(block, self.x, values, fold, folds, width)


def loss_rows(rows: ResidualizedRows, data: SeparateLabels) -> LossRows:
    table = data.outcome_table()
    return LossRows(table.x, rows.label, rows.lever.value, rows.weight)


def held_out_loss(uplift: Any, holdout: SeparateLabels) -> Array:
    """The loss `mean (ỹ - dᵀf(x))²` of an uplift f, with the residual outcome ỹ and the lever d.

    It is a constant plus f's squared error, weighted by the lever's variance. So on rows that f was
    not fitted to, descending it improves f, which descending `objective` does not. It works under
    `jit`, `vmap` and `grad`.

    Args:
        uplift: a Model, a function of the encoded x, or its values at the outcome rows.
        holdout: the result of `cross_fit`.

    >>> holdout = ju.cross_fit(key, data)
    >>> slope = jax.grad(lambda b: ju.held_out_loss(lambda x: 0.5 + b * x[:, 0], holdout))
    >>> bool(slope(0.0) < 0 < slope(1.0))
    True
    """
    check_data(holdout)
    if holdout.fitted is None:
        raise ValueError(
            "held_out_loss needs the result of cross_fit, which it can then use often."
        )
    rows = loss_rows(holdout.fitted.rows, holdout)
    if isinstance(uplift, Model):
        check_model(uplift)
        check_agree(uplift.encoding, holdout.encoding)
        uplift = predict_rows(uplift, rows.x)
    values = jnp.asarray(uplift(rows.x) if callable(uplift) else uplift, float)
    if not values.ndim or as_columns(values).shape != rows.lever.shape:
        raise ValueError(
            f"The uplift has shape {values.shape}, but rows by treatments are {rows.lever.shape}."
        )
    return rows.loss(values)
