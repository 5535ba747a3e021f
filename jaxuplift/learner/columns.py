"""A table as the learner sees it."""

from typing import NamedTuple

from jaxuplift.minimax.learned import Scaler
from jaxuplift.minimax.scaling import linear_scaler, with_width
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.passes import map_blocks
from jaxuplift.numerics.values import Values, xp


class Columns(NamedTuple):
    """A table as the learner sees it: scaled, and padded with zeros to a round width."""

    z: Values
    nonlinear: Values  # whether each column may enter other than linearly

    def only(self, kept: Values) -> "Columns":
        """The table with every other column set to 0."""
        kept = with_width(kept, self.z.shape[1])
        return Columns(self.z * kept[None], self.nonlinear & kept)


class ColumnScaling(NamedTuple):
    """What turns any rows of a table into `Columns`."""

    scaler: Scaler
    nonlinear: Values

    def apply(self, x: Values) -> Columns:
        return Columns(scaled(self.scaler, x).z, self.nonlinear)


def fit_columns(
    x: Values, weight: Values, linear: Values, group_size: int = 1
) -> tuple[Scaler, Columns]:
    """The scaler and the scaled table. The `linear` columns may enter only by a slope."""
    scaler = linear_scaler(x, weight, linear, group_size)
    return scaler, columns_of(scaler, x, linear)


def columns_of(scaler: Scaler, x: Values, linear: Values) -> Columns:
    z, varies = scaled(scaler, x)
    return Columns(z, varies & ~with_width(linear, z.shape[1]))


def scaled(scaler: Scaler, x: Values) -> Columns:
    z = map_blocks(_scale, scaler, with_width(x, scaler.knots.shape[1]))
    return Columns(z, xp.asarray(scaler.values[-1]) > xp.asarray(scaler.values[0]))


@compiled()
def _scale(scaler: Scaler, x: Values) -> Values:
    return scaler(x)
