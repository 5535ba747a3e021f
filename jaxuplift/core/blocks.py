"""Loops over blocks of rows, so that no rows-by-features matrix is ever whole in memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def block_rows(width: int) -> int:
    """Rows per block: a block fits a CPU's cache, or fills an accelerator."""
    cells = 2**20 if jax.default_backend() == "cpu" else 2**25
    return max(1024, cells // width)


def map_rows(function: Callable[[Any], Any], rows: Any, width: int) -> Any:
    """Apply `function` to a pytree of row arrays. `width` is the size of its widest row."""
    n, block = len(jax.tree.leaves(rows)[0]), block_rows(width)
    if n <= block:
        return function(rows)
    count = -(-n // block)

    @jax.checkpoint
    def one(start: Array) -> Any:
        return function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, block), rows))

    def join(blocks: Array) -> Array:
        whole = blocks[:-1].reshape(-1, *blocks.shape[2:])
        return jnp.concatenate([whole, blocks[-1, count * block - n :]])

    # The last block steps back to end at the last row, which spares a padded copy of the input.
    return jax.tree.map(join, lax.map(one, jnp.minimum(jnp.arange(count) * block, n - block)))


def add_exactly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Add pytrees, keeping in `error` what rounding drops from `total` (Knuth's two-sum)."""

    def dropped(a: Array, b: Array, rounded: Array, error: Array) -> Array:
        part = rounded - a
        return error + lax.stop_gradient((a - (rounded - part)) + (b - part))

    rounded = jax.tree.map(jnp.add, total, term)
    return rounded, jax.tree.map(dropped, total, term, rounded, error)


def sum_groups(
    function: Callable[[Any, Array], Any],
    x: Any,
    values: Array,
    group: Array,
    groups: int,
    width: int,
) -> Any:
    """Sum `function(x, values)` over the rows of each group; results gain a leading group axis.

    `values` is k by rows, and a row whose values are all 0 must add nothing. Each block is
    gathered from a single group, so groups cost no more than one pass over the rows.
    """
    n = len(group)
    block = min(block_rows(width), -(-n // (4 * groups)) if groups > 1 else n)
    count = -(-n // block) + groups - 1
    order, owner = _arrange(group, groups, block, count)
    values = values.at[:, order].get(mode="fill", fill_value=0).swapaxes(0, 1)

    @jax.checkpoint
    def one(rows: Array, values: Array) -> Any:
        return function(jax.tree.map(lambda part: part.at[rows].get(mode="clip"), x), values)

    def add(carry: tuple[Any, Any], job: tuple[Array, Array, Array]) -> tuple[Any, None]:
        rows, values, owner = job
        total, error = jax.tree.map(lambda sums: sums[owner], carry)
        added = add_exactly(total, error, one(rows, values))
        return jax.tree.map(lambda sums, new: sums.at[owner].set(new), carry, added), None

    shapes = jax.eval_shape(one, order[0], values[0])
    zero = jax.tree.map(lambda s: jnp.zeros((groups, *s.shape), s.dtype), shapes)
    (total, error), _ = lax.scan(add, (zero, zero), (order, values, owner))
    return jax.tree.map(jnp.add, total, error)


def _arrange(group: Array, groups: int, block: int, count: int) -> tuple[Array, Array]:
    """Row numbers as blocks by rows, padded past n, and the group that owns each block."""
    n = len(group)
    if groups == 1:
        return jnp.arange(count * block).reshape(count, block), jnp.zeros(count, jnp.int32)
    member = group[None] == jnp.arange(groups, dtype=group.dtype)[:, None]
    rank = jnp.cumsum(member, axis=1, dtype=jnp.int32)
    blocks = -(-rank[:, -1] // block)
    ends = jnp.cumsum(blocks)
    place = jnp.sum(jnp.where(member, ((ends - blocks) * block)[:, None] + rank - 1, 0), axis=0)
    order = jnp.full(count * block, n, jnp.int32)
    order = order.at[place].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
    owner = jnp.sum(jnp.arange(count)[:, None] >= ends[None, :-1], axis=1)
    return order.reshape(count, block), owner
