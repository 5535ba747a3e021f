"""Matrix products and weighted means, in one place so that their precision is too."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_STRIP = 256  # features: a thinner strip runs well below the full rate of a product


def module_of(*arrays: Any) -> Any:
    """NumPy arrays stay on the host, where a new shape compiles nothing."""
    return jnp if any(isinstance(array, Array) for array in arrays) else np


def dot(a: Any, b: Any) -> Any:
    """`a @ b` at full precision: accelerators otherwise round float32 to 10 or 7 bits."""
    return a @ b if module_of(a, b) is np else jnp.matmul(a, b, precision="highest")


def gram(left: Any, weight: Any, right: Any) -> Any:
    """The sum over rows of `weight * outer(left, right)`."""

    def product(a: Array, b: Array) -> Array:
        if module_of(a, weight, b) is np:
            return (a * weight[:, None]).T @ b
        # Written as a transpose, the left factor would be copied into one.
        return jnp.tensordot(a * weight[:, None], b, (0, 0), precision="highest")

    size = left.shape[1]
    if left is not right or size <= _STRIP or module_of(left) is np:
        return product(left, right)
    # XLA does not see the symmetry, so compute strips of the upper triangle and mirror them.
    whole = jnp.zeros((size, size), jnp.result_type(left, weight))
    for i in range(0, size, _STRIP):
        strip = product(left[:, i : i + _STRIP], left[:, i:])
        whole = whole.at[i:, i : i + _STRIP].set(strip.T).at[i : i + _STRIP, i:].set(strip)
    return whole


def add_ridge(matrix: Any, ridge: Any) -> Any:
    """Add one number, or one per row, to the diagonal."""
    module = module_of(matrix, ridge)
    return matrix + module.atleast_2d(ridge) * module.eye(len(matrix), dtype=matrix.dtype)


def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, and 0 where `bottom` is 0, with a finite gradient there."""
    where, empty = module_of(top, bottom).where, bottom == 0
    return where(empty, 0, top / where(empty, 1, bottom))


def or_one(size: Any) -> Any:
    """A size to scale a floor or a ridge by. Where it is 0 there is no unit, so 1 serves."""
    return module_of(size).where(size > 0, size, 1)


def unit_columns(values: Any, weight: Any) -> Any:
    """Each column over its root mean square, so that columns in any units can be mixed."""
    return ratio(values, mean(values**2, weight)[None] ** 0.5)


def normalised(weight: Any) -> Any:
    """Weights that sum to 1."""
    return ratio(weight, weight.sum())


def mean(values: Any, weight: Any) -> Any:
    """The weighted mean over rows."""
    return dot(normalised(weight), values)


def effective_size(weight: Any) -> Any:
    """Kish's number of equally weighted rows that would give a mean the same variance."""
    return ratio(1.0, (normalised(weight) ** 2).sum())


def as_counts(weight: Any) -> Any:
    """Weights that sum to their effective size, so that each counts as so many rows."""
    return normalised(weight) * effective_size(weight)
