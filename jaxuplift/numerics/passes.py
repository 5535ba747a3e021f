"""Passes over all rows: compiled kernels that return sums, or a few values for each row.

A plain call feeds a kernel blocks of fixed sizes, so no program depends on the number of rows, and
no matrix of features comes back from the device. `shared` is whatever is not by row.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.numerics.blocks import (
    is_on_accelerator,
    map_rows,
    map_shards,
    pad_rows,
    padded_length,
    step_rows,
    sum_live_blocks,
    unsharded,
)
from jaxuplift.numerics.compiling import Function, compiled
from jaxuplift.numerics.threads import concurrent_map
from jaxuplift.numerics.tracing import is_eager
from jaxuplift.numerics.values import PyTree, Tree, Values, length, local, pick

# One request, a batch, and a long table: each is about the most whose time is still overhead for
# the next.
_BLOCKS = (128, 2048, 65_536)
_CHUNK_CELLS = 2**19  # in one call of a sum: so few that padding a short table costs nothing
_ROW_CELLS = 128  # about the most numbers that a kernel makes of one row


def map_blocks(program: Callable[[Any, Any], Tree], shared: PyTree, rows: PyTree) -> Tree:
    """`program(shared, rows)`, whose results have an entry per row. A plain call gives NumPy's."""
    if not is_eager():
        return map_shards(program, shared, local(rows))
    shared = jax.device_put(shared)
    count = length(rows)
    small, medium, large = _BLOCKS
    size = small if count <= small else medium if count < large else large
    if is_on_accelerator(rows):
        results = [program(shared, block) for block in _blocks_on_device(rows, size)]
    else:
        rows = local(rows)  # on a CPU, this view copies nothing

        def block(start: int) -> Tree:
            return program(shared, _padded_chunk(rows, start, size, repeat=True))

        results = concurrent_map(block, range(0, max(count, 1), size))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def _padded_chunk(rows: Tree, start: int, size: int, repeat: bool) -> Tree:
    chunk = pick(rows, slice(start, start + size))
    return jax.device_put(jax.tree.map(lambda part: pad_rows(part, size, repeat=repeat), chunk))


@compiled("size")
def _blocks_on_device(rows: Tree, size: int) -> list[Tree]:
    count = -(-max(length(rows), 1) // size)
    rows = _with_zeros(unsharded(rows), count * size)
    return [pick(rows, slice(i * size, (i + 1) * size)) for i in range(count)]


def _is_short(rows: PyTree) -> bool:
    """Whether NumPy would finish a light kernel before XLA had compiled it."""
    return is_eager() and length(rows) < _BLOCKS[-1]


def row_values(*, light: bool = False) -> Callable[[Function], Function]:
    """Make a pass of `kernel(shared, rows)`, whose results have an entry per row.

    A `light` kernel is written against `xp`, and a short table is not worth compiling it.
    """

    def decorate(kernel: Function) -> Function:
        @compiled()
        @functools.wraps(kernel)
        def program(shared: PyTree, rows: PyTree) -> Any:
            return map_rows(functools.partial(kernel, shared), rows, _ROW_CELLS)

        @functools.wraps(kernel)
        def run(shared: PyTree, rows: PyTree) -> Any:
            if light and _is_short(rows):
                return kernel(shared, rows)
            return map_blocks(program, shared, rows)

        return cast(Function, run)

    return decorate


def row_sums(*, light: bool = False) -> Callable[[Function], Function]:
    """Make a pass of `kernel(shared, rows, weight, *static)`, which returns sums over the rows.

    A row of zeros with no weight must add nothing. A plain call adds up its chunks in float64.
    """

    def decorate(kernel: Function) -> Function:
        def looped(shared: PyTree, rows: PyTree, live: Any, static: tuple[Any, ...]) -> Any:
            return sum_live_blocks(lambda block: kernel(shared, *block, *static), rows, live, 0)

        looped.__name__ = kernel.__name__
        program = compiled("static")(looped)

        @functools.wraps(kernel)
        def run(shared: PyTree, rows: PyTree, weight: Values, *static: Any) -> Any:
            if light and _is_short(weight):
                return kernel(shared, rows, weight, *static)
            count = len(weight)
            rows = local((rows, weight))
            if not is_eager():
                return program(
                    shared, _with_zeros(rows, padded_length(count, 0)), np.int32(count), static
                )
            size = _chunk_rows(rows)
            shared = jax.device_put(shared)

            def chunk_sums(start: int) -> Any:
                chunk = _padded_chunk(rows, start, size, repeat=False)
                return program(shared, chunk, np.int32(min(size, count - start)), static)

            parts = concurrent_map(chunk_sums, range(0, max(count, 1), size))
            return jax.tree.map(lambda *sums: sum(np.asarray(s, float) for s in sums), *parts)

        return cast(Function, run)

    return decorate


def _chunk_rows(rows: PyTree) -> int:
    width = max(int(np.prod(part.shape[1:])) for part in jax.tree.leaves(rows))
    step = step_rows()
    return step * max(_CHUNK_CELLS // (step * max(width, 16)), 1)


def _with_zeros(rows: Tree, total: int) -> Tree:
    missing = total - length(rows)
    return jax.tree.map(lambda a: jnp.pad(a, [(0, missing)] + [(0, 0)] * (a.ndim - 1)), rows)
