"""Matrix products and weighted means, in one place so that their precision is too."""

from typing import Any, cast, overload

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.numerics.values import Same, Values, xp

_STRIP = 256  # features: a thinner strip runs well below the full rate of a product


def module_of(*arrays: Any) -> Any:
    """NumPy arrays stay on the host, where a new shape compiles nothing."""
    return jnp if any(isinstance(array, Array) for array in arrays) else np


def dot(a: Same, b: Values) -> Same:
    """`a @ b` at full precision: accelerators otherwise round float32 to 10 or 7 bits."""
    return cast(Same, a @ b if module_of(a, b) is np else jnp.matmul(a, b, precision="highest"))


@overload
def einsum(axes: str, *arrays: Array) -> Array: ...
@overload
def einsum(axes: str, *arrays: Values) -> Values: ...
def einsum(axes: str, *arrays: Values) -> Values:
    """A product over named axes, at the precision of `dot`."""
    if module_of(*arrays) is np:
        return np.einsum(axes, *arrays)
    return jnp.einsum(axes, *arrays, precision="highest")


def gram(left: Same, weight: Values, right: Values, axis: int = 0) -> Same:
    """The sum over rows of `weight * outer(left, right)`. XLA is faster if their `axis` is 1."""

    def product(a: Values, b: Values) -> Any:
        a = a * (weight[None] if axis else weight[:, None])
        if module_of(a, b) is np:
            return a @ b.T if axis else a.T @ b
        # Written as a transpose, a factor would be copied into one.
        return jnp.tensordot(a, b, (axis, axis), precision="highest")

    def features(start: int, stop: int) -> Values:
        return left[start:stop] if axis else left[:, start:stop]

    if left is right and module_of(left, weight) is np and np.all(weight >= 0):
        return cast(Same, _symmetric_gram(left.T if axis else left, weight))
    size = left.shape[1 - axis]
    if left is not right or size <= _STRIP or module_of(left) is np:
        return product(left, right)
    # XLA does not see the symmetry, so compute strips of the upper triangle and mirror them.
    whole = jnp.zeros((size, size), jnp.result_type(left, weight))
    for i in range(0, size, _STRIP):
        strip = product(features(i, i + _STRIP), features(i, size))
        whole = whole.at[i:, i : i + _STRIP].set(strip.T).at[i : i + _STRIP, i:].set(strip)
    return cast(Same, whole)


def _symmetric_gram(features: Any, weight: Any) -> Any:
    """BLAS does half the work for an array times its own transpose. `features` has rows first."""
    if len(weight) and np.all(weight == weight[0]) and features.dtype.kind == "f":
        return weight[0] * (features.T @ features)
    scaled = features * np.sqrt(weight)[:, None]
    return scaled.T @ scaled


def penalised(matrix: Array, penalty: ArrayLike) -> Array:
    """Plus a penalty that is a matrix, a diagonal, or one number for the whole diagonal."""
    return matrix + penalty if np.ndim(penalty) == 2 else add_ridge(matrix, penalty)


def times_penalty(penalty: ArrayLike, values: Array) -> Array:
    """Such a penalty, applied along the last axis."""
    if np.ndim(penalty) == 2:
        return dot(values, jnp.asarray(penalty))
    return jnp.broadcast_to(penalty, values.shape) * values


def add_ridge(matrix: Same, ridge: ArrayLike) -> Same:
    """Add one number, or one per row, to the diagonal."""
    module = module_of(matrix, ridge)
    return matrix + module.atleast_2d(ridge) * module.eye(len(matrix), dtype=matrix.dtype)


@overload
def ratio(top: Same, bottom: Values | float) -> Same: ...
@overload
def ratio(top: float, bottom: Same) -> Same: ...
@overload
def ratio(top: float, bottom: float) -> float: ...
def ratio(top: Any, bottom: Any) -> Any:
    """`top / bottom`, and 0 where `bottom` is 0, with a finite gradient there."""
    where = module_of(top, bottom).where
    empty = bottom == 0
    if where is np.where and not np.any(empty):
        return np.asarray(np.divide(top, bottom))
    return where(empty, 0, top / where(empty, 1, bottom))


def or_one(size: Same) -> Same:
    """A size to scale a floor or a ridge by. Where it is 0 there is no unit, so 1 serves."""
    return module_of(size).where(size > 0, size, 1)


def unit_columns(values: Same, weight: Values) -> Same:
    """Each column over its root mean square, so that columns in any units can be mixed."""
    return ratio(values, mean(values**2, weight)[None] ** 0.5)


def normalised(weight: Same) -> Same:
    """Weights that sum to 1."""
    return ratio(weight, weight.sum())


def mean(values: Same, weight: Values) -> Same:
    """The weighted mean over rows."""
    return cast(Same, dot(normalised(weight), values))


def effective_size(weight: Same) -> Same:
    """Kish's number of equally weighted rows that would give a mean the same variance."""
    return cast(Same, ratio(1.0, (normalised(weight) ** 2).sum()))


def as_counts(weight: Same) -> Same:
    """Weights that sum to their effective size, so that each counts as so many rows."""
    return cast(Same, normalised(weight) * effective_size(weight))


def diagonals(matrices: Same) -> Same:
    return cast(Same, xp.diagonal(matrices, axis1=-2, axis2=-1))


def as_diagonals(vectors: Values) -> Values:
    eye = np.eye(vectors.shape[-1]).reshape((1,) * (vectors.ndim - 1) + vectors.shape[-1:] * 2)
    return vectors[..., None] * eye


def apply(matrices: Values, vectors: Same) -> Same:
    """Each matrix times its own vector."""
    return cast(Same, xp.sum(matrices * vectors[..., None, :], axis=-1))
