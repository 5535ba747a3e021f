"""The rows of a regression, and the sample of them on which its structure is searched."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data.sampling import thinned
from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.blocks import padded_length
from jaxuplift.numerics.values import Values, pick, xp

# A sample has room for this many rows, or for four times as many, whatever it holds. Only a very
# wide one gets less, so that its padding stays within the cells below.
CAPACITY = 2**15
_PADDING_CELLS = 2**22


class Problem(NamedTuple):
    """`label ≈ multiplier * h(z)`, with an entry per row."""

    z: Values
    label: Values
    multiplier: Values
    weight: Values
    fold: Values


class Sample(NamedTuple):
    """A problem as a compiled search takes it: rows lie last, and only the first `live` count."""

    z: Array  # (columns, capacity)
    label: Array
    multiplier: Array
    weight: Array
    fold: Array
    live: Any  # a number, but not a static one
    varying: Array  # (columns,)
    nonlinear: Array


def sample(problem: Problem, columns: Columns, most: int) -> Sample:
    """At most so many of the problem's rows, padded so that their number compiles nothing."""
    rows = pick(problem, thinned(problem.weight, most))
    live = len(rows.label)
    dtype = jnp.result_type(float)
    capacity = _capacity(live, rows.z.shape[1])

    def padded(values: Values) -> Array:
        widths = [(0, 0)] * (values.ndim - 1) + [(0, capacity - live)]
        return xp.pad(values.T.astype(dtype), widths)

    varying = rows.z.max(axis=0) > rows.z.min(axis=0)
    z, label, multiplier, weight, fold = map(padded, rows)
    return Sample(
        z, label, multiplier, weight, fold, np.int32(live), varying, varying & columns.nonlinear
    )


def _capacity(rows: int, width: int) -> int:
    capacity = CAPACITY
    while capacity * width > _PADDING_CELLS:
        capacity //= 4
    while capacity < rows:
        capacity *= 4
    return padded_length(rows, capacity)
