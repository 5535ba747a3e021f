"""Matrix products and weighted means, in one place so that their precision is too."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def dot(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b` at full precision: accelerators otherwise round float32 to 10 or 7 bits."""
    return jnp.matmul(a, b, precision="highest")


def gram(left: Array, weight: Array, right: Array) -> Array:
    """The sum over rows of `weight * outer(left, right)`."""

    def product(a: Array, b: Array) -> Array:
        return dot((a * weight[:, None]).T, b)

    size = left.shape[1]
    if left is not right or size < 256:
        return product(left, right)
    # XLA does not see the symmetry, so compute strips of the upper triangle and mirror them.
    height = max(-(-size // 4), 128)
    strips = [
        jnp.pad(product(left[:, i : i + height], left[:, i:]), ((0, 0), (i, 0)))
        for i in range(0, size, height)
    ]
    upper = jnp.concatenate(strips)
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def add_ridge(matrix: Array, ridge: ArrayLike) -> Array:
    """Add one number, or one per row, to the diagonal."""
    return matrix + jnp.atleast_2d(ridge) * jnp.eye(len(matrix), dtype=matrix.dtype)


def ratio(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and 0 where `bottom` is 0, with a finite gradient there."""
    empty = bottom == 0
    return jnp.where(empty, 0, top / jnp.where(empty, 1, bottom))


def mean(values: Array, weight: Array) -> Array:
    """The weighted mean over rows."""
    return dot(ratio(weight, weight.sum()), values)


def effective_size(weight: Array) -> Array:
    """Kish's number of equally weighted rows that would give a mean the same variance."""
    return ratio(jnp.ones((), weight.dtype), jnp.sum(ratio(weight, weight.sum()) ** 2))
