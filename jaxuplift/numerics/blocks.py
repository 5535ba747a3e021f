"""Loops over blocks of rows, and over the devices of a mesh.

No matrix of rows by features is ever whole in memory.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.settings import platform
from jaxuplift.numerics.tracing import is_eager
from jaxuplift.numerics.values import PyTree, Tree, Values, length

_FEW_GROUPS = 16  # up to here, a running count per group is faster than a sort
_BLOCKS_PER_GROUP = 4  # at least, since half of each group's last block is wasted
_RUN = 32  # rows that one small product counts through
# The rows of one step of a sum. On a CPU a short table wastes little of its last block. On an
# accelerator each step costs a launch, and the rows cost almost nothing.
_CPU_STEP, _ACCELERATOR_STEP = 2**10, 2**15
_CPU_CELLS, _ACCELERATOR_CELLS = 2**18, 2**25  # a block fits one core's cache, or fills a device
# A block's sums are as many as its width squared. With fewer rows than these for each feature, or
# in all, adding them up takes longer than making them.
_ROWS_PER_FEATURE = 16
_ENOUGH_ROWS = 4096


def step_rows() -> int:
    """The rows in a block of `sum_live_blocks`."""
    return _CPU_STEP if platform() == "cpu" else _ACCELERATOR_STEP


def block_rows(width: int) -> int:
    return max(_CPU_STEP, (_CPU_CELLS if platform() == "cpu" else _ACCELERATOR_CELLS) // width)


def map_rows(function: Callable[[Any], Any], rows: PyTree, width: int) -> PyTree:
    """Apply `function` to a pytree of row arrays. `width` is the size of its widest row."""
    n = jax.tree.leaves(rows)[0].shape[0]
    block = block_rows(width)
    if jax.export.is_symbolic_dim(n) or n <= block:
        return function(rows)
    count = -(-n // block)

    @jax.checkpoint
    def one(start: Array) -> PyTree:
        return function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, block), rows))

    def join(blocks: Array) -> Array:
        whole = blocks[:-1].reshape(-1, *blocks.shape[2:])
        return jnp.concatenate([whole, blocks[-1, count * block - n :]])

    # The last block steps back to end at the last row, which spares a padded copy of the input.
    return jax.tree.map(join, lax.map(one, jnp.minimum(jnp.arange(count) * block, n - block)))


def round_size(rows: int) -> int:
    """The next of a few sizes per doubling, so that similar tables share compiled code."""
    step = max(256, 2 ** (rows.bit_length() - 3))
    return -(-rows // step) * step if is_eager() else rows


def padded_length(rows: int, plain: int) -> int:
    """The `plain` length that many tables share, but in a trace only the next whole live block."""
    if is_eager():
        return plain
    step = step_rows()
    return rows if rows <= step else -(-rows // step) * step


def pad_rows(array: Values, rows: int, *, repeat: bool = True) -> PyTree:
    """Extend an array to so many rows on the host, with its last row or with zeros."""
    if len(array) == rows:
        return array
    array = np.asarray(array)
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    if repeat and len(array):
        padded[len(array) :] = array[-1]
    return padded


def sum_live_blocks(
    function: Callable[[Any], Any], rows: PyTree, live: Values, axis: int = -1
) -> PyTree:
    """The sum of `function` over the blocks that hold the first `live` rows, which is traced.

    Rows lie on `axis`. Those past `live` must add nothing, and cost no arithmetic.
    """
    block = live_block(rows, axis)

    def add(i: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, function(_block_at(rows, i, block, axis)))

    # Tracing the function once more for its shapes would double the time to trace it.
    function = jax.jit(function)
    shapes = jax.eval_shape(function, _block_at(rows, 0, block, axis))
    return lax.fori_loop(0, -(-live // block), add, optax.tree.zeros_like(shapes))


def map_live_blocks(
    function: Callable[[Any], Array], rows: PyTree, live: Array, out: Array
) -> Array:
    """`out`, with `function` of the rows written into the blocks of `sum_live_blocks`."""
    block = live_block(rows)

    def write(i: Array, out: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(
            out, function(_block_at(rows, i, block)), i * block, -1
        )

    return lax.fori_loop(0, -(-live // block), write, out)


def live_block(rows: PyTree, axis: int = -1) -> int:
    return min(jax.tree.leaves(rows)[0].shape[axis], step_rows())


def _block_at(rows: PyTree, index: Any, block: int, axis: int = -1) -> PyTree:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, index * block, block, axis), rows)


def add_exactly(total: PyTree, error: PyTree, term: PyTree) -> tuple[Any, Any]:
    """Add pytrees, keeping in `error` what rounding drops from `total` (Knuth's two-sum)."""

    def dropped(a: Array, b: Array, rounded: Array, error: Array) -> Array:
        part = rounded - a
        return error + lax.stop_gradient((a - (rounded - part)) + (b - part))

    rounded = jax.tree.map(jnp.add, total, term)
    return rounded, jax.tree.map(dropped, total, term, rounded, error)


def sum_groups(
    function: Callable[[Any, Array], Any],
    x: Values,
    values: Array,
    group: Values,
    groups: int,
    width: int,
) -> PyTree:
    """Sum `function(x, values)` over the rows of each group; results gain a leading group axis.

    `values` is k by rows, and a row whose values are all 0 must add nothing. Each block is
    gathered from a single group, so groups cost no more than one pass over the rows.
    """
    n = len(group)
    most = max(block_rows(width), min(_ROWS_PER_FEATURE * width, _ENOUGH_ROWS))
    block = min(most, -(-n // (_BLOCKS_PER_GROUP * groups)) if groups > 1 else n)
    count = -(-n // block) + groups - 1
    order, owner = _arrange(group, groups, block, count)
    values = values.at[:, order].get(mode="fill", fill_value=0).swapaxes(0, 1)

    @jax.checkpoint
    def one(rows: Array, values: Array) -> PyTree:
        return function(jax.tree.map(lambda part: part.at[rows].get(mode="clip"), x), values)

    def add(carry: tuple[Any, Any], job: tuple[Array, Array, Array]) -> tuple[Any, None]:
        rows, values, owner = job
        total, error = jax.tree.map(lambda sums: sums[owner], carry)
        added = add_exactly(total, error, one(rows, values))
        return jax.tree.map(lambda sums, new: sums.at[owner].set(new), carry, added), None

    if count * max(block, width) <= most:  # a loop would take longer than the arithmetic
        parts = jax.vmap(one)(order, values)
        return jax.tree.map(lambda part: jax.ops.segment_sum(part, owner, groups), parts)
    shapes = jax.eval_shape(one, order[0], values[0])
    # Inside a `shard_map`, the start must vary over the devices as the rows do.
    varying = 0 * sum(jnp.isnan(part.ravel()[0]) for part in jax.tree.leaves((x, values, group)))
    zero = jax.tree.map(lambda s: jnp.full((groups, *s.shape), varying, s.dtype), shapes)
    (total, error), _ = lax.scan(add, (zero, zero), (order, values, owner))
    return jax.tree.map(jnp.add, total, error)


def _running_counts(flags: Array) -> Array:
    """The cumulative sum along each line. On a CPU, a product does most of it faster."""
    lines, n = flags.shape
    runs = jnp.pad(flags, ((0, 0), (0, -n % _RUN))).reshape(-1, _RUN).astype(jnp.float32)
    within = (
        dot(runs, jnp.tri(_RUN, dtype=jnp.float32).T).astype(jnp.int32).reshape(lines, -1, _RUN)
    )
    before = jnp.cumsum(within[:, :, -1:], axis=1) - within[:, :, -1:]
    return (before + within).reshape(lines, -1)[:, :n]


def _arrange(group: Values, groups: int, block: int, count: int) -> tuple[Array, Array]:
    """Row numbers as blocks by rows, padded past n, and the group that owns each block."""
    n = len(group)
    if groups == 1:
        return jnp.arange(count * block).reshape(count, block), jnp.zeros(count, jnp.int32)
    search = "compare_all" if groups <= _FEW_GROUPS else "scan"
    if groups <= _FEW_GROUPS:
        member = group[None] == jnp.arange(groups, dtype=group.dtype)[:, None]
        running = _running_counts(member)
        sizes = running[:, -1]
        rank = jnp.sum(jnp.where(member, running - 1, 0), axis=0)
    else:
        sizes = jnp.bincount(group, length=groups)
        by_group = jnp.argsort(group)
        rank = jnp.zeros(n, jnp.int32).at[by_group].set(jnp.arange(n, dtype=jnp.int32))
        rank -= (jnp.cumsum(sizes) - sizes)[group]
    blocks = -(-sizes // block)
    ends = jnp.cumsum(blocks)
    place = ((ends - blocks) * block)[group] + rank
    order = jnp.full(count * block, n, jnp.int32)
    order = order.at[place].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
    owner = jnp.searchsorted(ends[:-1], jnp.arange(count), side="right", method=search)
    return order.reshape(count, block), owner


def is_on_accelerator(rows: PyTree) -> bool:
    """Whether a plain call would have to fetch these arrays from a device."""
    is_placed = all(isinstance(part, Array) for part in jax.tree.leaves(rows))
    return is_eager() and platform() != "cpu" and is_placed


def gathered(tree: PyTree) -> PyTree:
    """In a plain call, arrays that are spread over several devices come to the host."""

    def whole(array: Values) -> PyTree:
        is_spread = isinstance(array, Array) and len(array.sharding.device_set) > 1
        return np.asarray(array) if is_spread else array

    return jax.tree.map(whole, tree) if is_eager() else tree


def unsharded(tree: PyTree) -> PyTree:
    """Traced arrays, whole on each device of their mesh: a loop takes rows from anywhere."""

    def whole(array: Values) -> PyTree:
        sharding = jax.typeof(array).sharding
        if not any(sharding.spec):
            return array
        return jax.sharding.reshard(array, sharding.update(spec=jax.P()))

    return jax.tree.map(whole, tree)


def map_shards(function: Callable[[Any, Any], Tree], shared: PyTree, rows: PyTree) -> Tree:
    """`function(shared, rows)` in a trace, with each device taking only its own rows."""
    sharding = jax.typeof(jax.tree.leaves(rows)[0]).sharding
    mesh = sharding.mesh
    spec = sharding.spec
    explicit = spec[0] if isinstance(spec[0], tuple) else (spec[0],) if spec[0] else ()
    axes = explicit or mesh.auto_axes  # a type does not say which automatic axes the rows are on
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if devices == 1 or mesh.manual_axes or any(spec[1:]) or length(rows) % devices:
        return function(shared, unsharded(rows))
    by_row = jax.P(axes)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=(jax.P(), by_row), out_specs=by_row, check_vma=False
    )
    return mapped(unsharded(shared), rows)
