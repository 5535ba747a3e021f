"""Passes over all rows: compiled kernels that return sums, or a few values for each row.

A plain call feeds a kernel blocks of fixed sizes, so no program depends on the number of rows, and
no matrix of features comes back from the device. `shared` is whatever is not by row.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxuplift.arrays.blocks import (
    LIVE_BLOCK,
    map_rows,
    pad_rows,
    padded_length,
    sum_live_blocks,
    unsharded,
)
from jaxuplift.arrays.compiling import Function, compiled
from jaxuplift.arrays.tracing import is_eager
from jaxuplift.arrays.values import Tree, Values, length, local, pick

# One request, a batch, and a long table: each is about the most whose time is still overhead for
# the next.
_BLOCKS = (128, 2048, 65_536)
_CHUNK_CELLS = 2**19  # in one call of a sum: so few that padding a short table costs nothing
# About the most numbers that a kernel makes of one row. On a CPU that gives blocks which XLA leaves
# to one core, so that batches on several threads do not get in each other's way.
_ROW_CELLS = 512


def map_blocks(program: Callable[[Any, Any], Tree], shared: Any, rows: Any) -> Tree:
    """`program(shared, rows)`, whose results have an entry per row. A plain call gives NumPy's."""
    if not is_eager():
        return program(shared, unsharded(local(rows)))
    rows, shared, count = local(rows), jax.device_put(shared), length(rows)
    small, medium, large = _BLOCKS
    size = small if count <= small else medium if count < large else large
    results = [program(shared, block) for block in _padded_chunks(rows, size, repeat=True)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)


def _padded_chunks(rows: Tree, size: int, repeat: bool) -> Iterator[Tree]:
    for start in range(0, max(length(rows), 1), size):
        chunk = pick(rows, slice(start, start + size))
        yield jax.tree.map(lambda part: pad_rows(part, size, repeat=repeat), chunk)


def _is_short(rows: Any) -> bool:
    """Whether NumPy would finish a light kernel before XLA had compiled it."""
    return is_eager() and length(rows) < _BLOCKS[-1]


def row_values(*, light: bool = False) -> Callable[[Function], Function]:
    """Make a pass of `kernel(shared, rows)`, whose results have an entry per row.

    A `light` kernel is written against `xp`, and a short table is not worth compiling it.
    """

    def decorate(kernel: Function) -> Function:
        @compiled()
        @functools.wraps(kernel)
        def program(shared: Any, rows: Any) -> Any:
            return map_rows(functools.partial(kernel, shared), rows, _ROW_CELLS, LIVE_BLOCK)

        @functools.wraps(kernel)
        def run(shared: Any, rows: Any) -> Any:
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
        def looped(shared: Any, rows: Any, live: Any, static: tuple[Any, ...]) -> Any:
            return sum_live_blocks(lambda block: kernel(shared, *block, *static), rows, live, 0)

        looped.__name__ = kernel.__name__
        program = compiled("static")(looped)

        @functools.wraps(kernel)
        def run(shared: Any, rows: Any, weight: Values, *static: Any) -> Any:
            if light and _is_short(weight):
                return kernel(shared, rows, weight, *static)
            count, rows = len(weight), local((rows, weight))
            if not is_eager():
                return program(shared, _whole_blocks(rows), np.int32(count), static)
            size, shared = _chunk_rows(rows), jax.device_put(shared)
            parts = [
                program(shared, chunk, np.int32(min(size, count - i * size)), static)
                for i, chunk in enumerate(_padded_chunks(rows, size, repeat=False))
            ]
            return jax.tree.map(lambda *sums: sum(np.asarray(s, float) for s in sums), *parts)

        return cast(Function, run)

    return decorate


def _chunk_rows(rows: Any) -> int:
    width = max(int(np.prod(part.shape[1:])) for part in jax.tree.leaves(rows))
    return LIVE_BLOCK * max(_CHUNK_CELLS // (LIVE_BLOCK * max(width, 16)), 1)


def _whole_blocks(rows: Tree) -> Tree:
    missing = padded_length(length(rows), 0) - length(rows)
    return jax.tree.map(lambda a: jnp.pad(a, [(0, missing)] + [(0, 0)] * (a.ndim - 1)), rows)
