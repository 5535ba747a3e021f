"""A table's columns, scaled for the learner."""

import numpy as np

from jaxuplift.arrays.linalg import dot, gram, mean, normalised, ratio
from jaxuplift.arrays.tracing import is_eager
from jaxuplift.arrays.values import Values, eigenpairs, xp
from jaxuplift.data.inputs import Inputs, population_columns
from jaxuplift.learner.scaling import Columns, linear_in, scaled
from jaxuplift.models.learned import Scaler

# A direction whose spread is below this part of the columns' is their float32 rounding.
_ROUNDING = 3e-5
_RANK = 1000  # roundings, at the working precision, of the largest eigenvalue


def scaled_columns(rows: Inputs, scaler: Scaler) -> tuple[Scaler, Columns, Values]:
    """The final scaler, the scaled table, and whether each column describes whole populations.

    Such a column enters raw and linearly: its normal scores would be another control.
    """
    described = population_columns(rows)
    scaler = linear_in(scaler, described, rows.x, rows.count)
    return scaler, scaled(scaler, rows.x).straight(described), described


def orthonormal(columns: Values, weight: Values) -> Values:
    """Centred combinations of the columns with unit variance and no correlation, or else 0."""
    if not columns.shape[1]:
        return columns
    centred = columns - mean(columns, weight)[None]
    spread = xp.sqrt(mean(centred**2, weight))
    varies = spread > _ROUNDING * xp.sqrt(mean(columns**2, weight))
    centred = ratio(centred, (varies * spread)[None])
    values, vectors = eigenpairs(gram(centred, normalised(weight), centred))
    least = max(_ROUNDING**2, _RANK * np.finfo(values.dtype).eps) * values[-1]
    size = xp.sqrt(xp.where(values > least, values, 0))
    return dot(centred, ratio(vectors, size[None]))


def population_basis(z: Values, chosen: Values, weight: Values) -> Values:
    """`orthonormal`, of the chosen columns."""
    z = z[:, : len(chosen)]
    kept = z[:, np.flatnonzero(chosen)] if is_eager() else z * chosen[None]
    return orthonormal(xp.asarray(kept, float), weight)


def without(basis: Values, values: Values, weight: Values) -> Values:
    """What a linear regression on an orthonormal basis leaves of rows by k values."""
    return values - dot(basis, gram(basis, normalised(weight), values))
