"""A table's columns, scaled for the learner."""

from jaxuplift.arrays.values import Values
from jaxuplift.data.inputs import Inputs, population_columns
from jaxuplift.learner.scaling import Columns, scaled, with_linear_columns
from jaxuplift.models.learned import Scaler


def scaled_columns(rows: Inputs, scaler: Scaler, count: int) -> tuple[Scaler, Columns, Values]:
    """The final scaler, the scaled table, and whether each column describes whole populations.

    Such a column enters raw and linearly: its normal scores would be another control.
    """
    described = population_columns(rows, count)
    scaler = with_linear_columns(scaler, described, rows.x, rows.weight)
    return scaler, scaled(scaler, rows.x).linear_in(described), described
