"""The held-out loss, by which every estimator chooses among its candidates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxuplift.minimax.bases import Basis, basis_size
from jaxuplift.numerics.blocks import sum_groups
from jaxuplift.numerics.linalg import gram, mean
from jaxuplift.numerics.values import Values, as_columns


class LossRows(NamedTuple):
    """Outcome rows, with what `mean (ỹ - dᵀf(x))²` needs."""

    x: Values
    label: Values  # ỹ
    lever: Values  # (rows, treatments)
    weight: Values

    def loss(self, uplift: Array) -> Array:
        misfit = self.label - jnp.sum(self.lever * as_columns(uplift), axis=1)
        return mean(misfit**2, jnp.asarray(self.weight))

    def sums(self, basis: Basis, fold: Values, folds: int) -> Array:
        """For each fold, the matrix whose quadratic form in (α, -1) is αᵀφ's summed loss."""

        def block(x: Array, values: Array) -> Array:
            (weight, label, *levers) = values
            features = basis(x)
            columns = jnp.column_stack([*(features * lever[:, None] for lever in levers), label])
            return gram(columns, weight, columns)

        values = jnp.vstack([self.weight, self.label, self.lever.T])
        width = basis_size(basis, self.x.shape[1]) * self.lever.shape[1]
        return sum_groups(block, self.x, values, fold, folds, width)
