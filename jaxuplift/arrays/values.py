"""Light arithmetic that is written once, and compiles nothing in a plain call.

The heavy passes over rows are compiled programs of fixed shapes. The algebra between them has
shapes that change with every table, so it is written against `xp`: NumPy in a plain call, and
`jax.numpy` under a transformation. This module holds what the two cannot spell alike.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from jaxuplift.arrays.blocks import map_rows
from jaxuplift.arrays.linalg import dot, gram
from jaxuplift.arrays.solvers import cholesky, principal_directions, whiten
from jaxuplift.arrays.tracing import is_eager

Values = Any  # a NumPy array in a plain call, and a JAX array under a transformation

_CHUNK_ROWS = 2**15  # so that a chunk's features take megabytes, however long the table is
_CHUNK_CELLS = 2**22


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if is_eager() else jnp, name)


xp: Any = _Namespace()


def local(tree: Any) -> Any:
    """The same pytree, holding arrays of `xp`."""
    return jax.tree.map(xp.asarray, tree)


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *trees)


def pick(tree: Any, index: Any) -> Any:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def each(function: Callable[[Any], Any], items: Any) -> Any:
    """The stacked results for each entry of the first axis. A trace holds the code once."""
    count = len(jax.tree.leaves(items)[0])
    if is_eager() or count == 1:
        return stack([function(pick(items, i)) for i in range(count)])
    return lax.map(function, local(items))


def iterate(function: Callable[[Any], Any], state: Any, times: int) -> Any:
    if is_eager():
        return functools.reduce(lambda state, _: function(state), range(times), state)
    return lax.fori_loop(0, times, lambda _, state: function(state), local(state))


def map_chunks(function: Callable[[Any], Any], rows: Any) -> Any:
    """`function(rows)`, whose results have an entry per row, a chunk of rows at a time."""
    if not is_eager():
        return map_rows(function, local(rows), _CHUNK_CELLS // _CHUNK_ROWS)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(function, _chunks(rows)))


def sum_chunks(function: Callable[[Any, Values], Any], rows: Any, weight: Values) -> Any:
    """`function(rows, weight)`, a sum over rows to which a weight of 0 adds nothing."""
    if is_eager():
        parts = (function(*chunk) for chunk in _chunks((rows, weight)))
        total = jax.tree.map(lambda part: np.asarray(part, float), next(parts))
        return functools.reduce(lambda a, b: jax.tree.map(np.add, a, b), parts, total)
    if len(weight) <= _CHUNK_ROWS:
        return function(rows, weight)
    rows, weight = local((rows, weight))

    def one(start: Values) -> Any:
        index = start + jnp.arange(_CHUNK_ROWS)
        inside = jnp.minimum(index, len(weight) - 1)
        return function(pick(rows, inside), jnp.where(index == inside, weight[inside], 0))

    parts = lax.map(one, jnp.arange(0, len(weight), _CHUNK_ROWS))
    return jax.tree.map(lambda part: part.sum(axis=0), parts)


def _chunks(rows: Any) -> Any:
    starts = range(0, max(len(jax.tree.leaves(rows)[0]), 1), _CHUNK_ROWS)
    return (pick(rows, slice(start, start + _CHUNK_ROWS)) for start in starts)


def group_sums(values: Values, group: Values, groups: int) -> Values:
    """The sum of `values` over the rows of each group."""
    if not is_eager():
        return jax.ops.segment_sum(jnp.asarray(values, float), group, groups)
    rows = len(group)
    member = sparse.csc_array((np.ones(rows), group, np.arange(rows + 1)), (groups, rows))
    flat = values.reshape(rows, np.prod(values.shape[1:], dtype=int))
    return (member @ flat).reshape(groups, *values.shape[1:])


def row_codes(x: Values) -> Values:
    """A code from 0 for each row, which equal rows share."""
    if not x.shape[1]:
        return xp.zeros(len(x), np.int32)
    order = xp.lexsort(x.T)
    starts = xp.any(x[order][1:] != x[order][:-1], axis=1)
    return xp.pad(xp.cumsum(starts), (1, 0))[xp.argsort(order)].astype(np.int32)


def group_grams(features: Values, weight: Values, group: Values, groups: int) -> Values:
    """`gram(features, weight, features)` over the rows of each group."""
    if is_eager():
        order, ends = _by_group(group, groups)
        scaled = features[order] * np.sqrt(weight[order, None]).astype(features.dtype)
        return np.stack([rows.T @ rows for rows in np.split(scaled, ends)]).astype(float)
    if groups <= features.shape[1]:
        return lax.map(
            lambda k: gram(features, weight * (group == k), features), jnp.arange(groups)
        )

    def line(column: Values) -> Values:
        return group_sums(features * (weight * column)[:, None], group, groups)

    return lax.map(line, features.T).swapaxes(0, 1)


def group_forms(matrices: Values, features: Values, group: Values) -> Values:
    """φᵀMφ at each row, with the matrix of the row's group."""
    if not is_eager():

        def block(rows: tuple[Values, Values]) -> Values:
            return jnp.sum(apply(jnp.asarray(matrices)[rows[1]], rows[0]) * rows[0], axis=1)

        return map_rows(block, local((features, group)), features.shape[1] ** 2)
    order, ends = _by_group(group, len(matrices))
    parts = zip(np.split(features[order], ends), matrices, strict=True)
    forms = np.empty(len(group))
    forms[order] = np.concatenate([np.einsum("ij,ij->i", rows @ m, rows) for rows, m in parts])
    return forms


def _by_group(group: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(group, kind="stable")
    return order, np.searchsorted(group[order], np.arange(1, groups))


def inverse(matrices: Values) -> Values:
    """The inverse of a positive definite matrix, or of each in a stack."""
    if is_eager():
        size = np.sqrt(np.abs(diagonals(matrices)))  # so that no row's unit decides the pivots
        sizes = size[..., None] * size[..., None, :]
        return np.linalg.inv(matrices / sizes) / sizes

    def one(matrix: Values) -> Values:
        root = whiten(cholesky(matrix), jnp.eye(len(matrix)))
        return dot(root.T, root)

    if matrices.shape[-1] == 1:
        return 1 / matrices
    return jax.vmap(one)(matrices.reshape(-1, *matrices.shape[-2:])).reshape(matrices.shape)


def eigenpairs(matrix: Values) -> tuple[Values, Values]:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    return np.linalg.eigh(matrix) if is_eager() else principal_directions(matrix)


def diagonals(matrices: Values) -> Values:
    return xp.diagonal(matrices, axis1=-2, axis2=-1)


def as_diagonals(vectors: Values) -> Values:
    eye = np.eye(vectors.shape[-1]).reshape((1,) * (vectors.ndim - 1) + vectors.shape[-1:] * 2)
    return vectors[..., None] * eye


def apply(matrices: Values, vectors: Values) -> Values:
    """Each matrix times its own vector."""
    return xp.sum(matrices * vectors[..., None, :], axis=-1)


def as_columns(values: Values) -> Values:
    """Rows by columns, from that or from one value per row."""
    return values[:, None] if values.ndim == 1 else values


def sigmoid(values: Values) -> Values:
    return (1 + xp.tanh(values / 2)) / 2
