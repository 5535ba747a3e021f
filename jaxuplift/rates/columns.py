"""A table's columns, scaled for the learner."""

from jaxuplift.arrays.matrices import orthonormal
from jaxuplift.arrays.values import Values, needed, xp
from jaxuplift.data.inputs import Inputs, population_columns
from jaxuplift.learner.scaling import Columns, scaled, with_linear_columns
from jaxuplift.models.learned import Scaler


def scaled_columns(rows: Inputs, scaler: Scaler) -> tuple[Scaler, Columns, Values]:
    """The final scaler, the scaled table, and whether each column describes whole populations.

    Such a column enters raw and linearly: its normal scores would be another control.
    """
    described = population_columns(rows)
    scaler = with_linear_columns(scaler, described, rows.x, rows.weight)
    return scaler, scaled(scaler, rows.x).linear_in(described), described


def population_basis(z: Values, chosen: Values, weight: Values) -> Values:
    """`orthonormal`, of the chosen columns."""
    z = z[:, : len(chosen)]
    kept = (z * chosen[None])[:, needed(chosen)]
    return orthonormal(xp.asarray(kept, float), weight)
