"""Sums over the rows of each group, and running sums down a ranking."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxuplift.numerics.blocks import block_rows, map_rows
from jaxuplift.numerics.linalg import apply, gram, module_of, or_one
from jaxuplift.numerics.passes import row_sums, row_values
from jaxuplift.numerics.settings import platform
from jaxuplift.numerics.tracing import is_eager
from jaxuplift.numerics.values import (
    PyTree,
    Same,
    Tree,
    Values,
    as_columns,
    each,
    needed,
    pick,
    put,
    xp,
)

# Up to so many groups, a product for each is faster than scattering every row's outer product. Past
# so many features, a block of those would not fit in memory.
_FEW_GROUPS = 8
_MANY_FEATURES = 128


def group_sums(values: Same, group: Values, groups: int) -> Same:
    """The sum of `values` over the rows of each group."""
    if not is_eager():
        add = _by_indicators if _suits_a_product(len(group), groups) else jax.ops.segment_sum
        return cast(Same, add(jnp.asarray(values, float), group, groups))
    flat = np.asarray(values).reshape(len(group), math.prod(values.shape[1:]))
    if flat.shape[1] == 1:
        sums = np.bincount(group, flat[:, 0], groups).astype(float, copy=False)
    else:
        sums = _members(np.ones(len(group)), group, groups) @ flat
    return cast(Same, sums.reshape(groups, *values.shape[1:]))


def _members(weight: Values, group: Values, groups: int) -> sparse.csc_array:
    """Groups by rows, with each row's weight in its own group."""
    rows = len(group)
    return sparse.csc_array((weight, group, np.arange(rows + 1, dtype=np.int32)), (groups, rows))


def add_group_sums(sums: Array, first: Array, values: Array, group: Array, groups: int) -> Array:
    """Add `group_sums` to the rows of `sums` from `first` on. Every group must be in range."""
    if _suits_a_product(len(group), groups):
        added = lax.dynamic_slice_in_dim(sums, first, groups) + group_sums(values, group, groups)
        return lax.dynamic_update_slice_in_dim(sums, added, first, axis=0)
    place = sums.at[first + group]
    return place.add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _suits_a_product(rows: int, groups: int) -> bool:
    """A scatter is fastest on a CPU. A GPU's can keep the order of its sums only row by row."""
    return platform() != "cpu" and rows <= block_rows(max(groups, 1))


def _by_indicators(values: Array, group: Values, groups: int) -> Array:
    indicators = jax.nn.one_hot(group, groups, dtype=values.dtype)
    return jnp.tensordot(indicators, values, (0, 0), precision="highest")


def row_codes(x: Values) -> Values:
    """A code from 0 for each row, which equal rows share."""
    if not x.shape[1]:
        return xp.zeros(len(x), np.int32)
    order = xp.lexsort(x.T)
    starts = xp.any(x[order][1:] != x[order][:-1], axis=1)
    return xp.pad(xp.cumsum(starts), (1, 0))[xp.argsort(order)].astype(np.int32)


def group_grams(features: Values, weight: Values, group: Values, groups: int) -> Values:
    """`gram(features, weight, features)` over the rows of each group."""
    return _group_grams(None, (features, group), weight, groups)


@row_sums(light=True)
def _group_grams(_: None, rows: tuple[Values, Values], weight: Values, groups: int) -> Values:
    features, group = rows
    if is_eager():
        order, ends = _by_group(group, groups)
        scaled = features[order] * np.sqrt(weight[order, None]).astype(features.dtype)
        return np.stack([rows.T @ rows for rows in np.split(scaled, ends)]).astype(float)
    if groups <= _FEW_GROUPS or features.shape[1] > _MANY_FEATURES:
        return lax.map(
            lambda k: gram(features, weight * (group == k), features), jnp.arange(groups)
        )
    return group_sums((weight[:, None] * features)[:, :, None] * features[:, None], group, groups)


def group_products(left: Values, right: Values, group: Values, groups: int) -> Values:
    """The sum of `outer(left, right)` over the rows of each group."""
    if is_eager():
        right = np.asarray(right, float)
        return np.stack([_members(column, group, groups) @ right for column in left.T], axis=1)
    unit = or_one(xp.abs(left).max(axis=0, initial=0))  # its size may be beyond float32
    rows = left / unit[None], right, group
    return _group_products(None, rows, xp.ones(len(group)), groups) * unit[None, :, None]


@row_sums()
def _group_products(_: None, rows: tuple[Values, ...], weight: Values, groups: int) -> Values:
    left, right, group = rows
    return group_sums((weight[:, None] * left)[:, :, None] * right[:, None], group, groups)


@row_values(light=True)
def group_lines(coefficients: Values, rows: tuple[Values, Values]) -> Values:
    """Mφ at each row, from rows of (φ, group) and a matrix M for each group."""
    features, group = rows
    return apply(coefficients[group], features)


@row_values(light=True)
def group_forms(matrices: Values, rows: tuple[Values, Values]) -> Values:
    """φᵀMφ, likewise."""
    features, group = rows
    if is_eager():
        order, ends = _by_group(group, len(matrices))
        parts = zip(np.split(features[order], ends), matrices, strict=True)
        forms = np.concatenate([np.einsum("ij,ij->i", rows @ m, rows) for rows, m in parts])
        return put(forms, order, len(group))

    def block(rows: tuple[Values, Values]) -> Values:
        return jnp.sum(apply(matrices[rows[1]], rows[0]) * rows[0], axis=1)

    return map_rows(block, rows, features.shape[1] ** 2)


def by_group(
    total: Callable[[Any, Values], Tree], rows: PyTree, weight: Values, group: Values, groups: int
) -> Tree:
    """The sums `total(rows, weight)` over each of a few groups, stacked."""

    def one(k: Values) -> Tree:
        kept = needed(group == k)
        return total(pick(rows, kept), (weight * (group == k))[kept])

    return each(one, np.arange(groups), concurrent=True)


def _by_group(group: Values, groups: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(group, kind="stable")
    return order, np.searchsorted(group[order], np.arange(1, groups))


@dataclasses.dataclass(frozen=True)
class Tally(Generic[Tree]):
    """Sums by a key whose values are not known beforehand. A key may repeat until it is merged."""

    keys: Values  # (entries,), or (entries, parts) for a key of several numbers
    sums: Tree

    def merged(self) -> "Tally[Tree]":
        """With each key once, rising. In a trace, entries of zeros follow them."""
        code = row_codes(as_columns(self.keys))
        entries = len(code)
        present = needed(group_sums(xp.ones(entries), code, entries) > 0)
        example = put(xp.arange(entries), code, entries)[present]
        sums = jax.tree.map(lambda values: group_sums(values, code, len(present)), self.sums)
        return Tally(self.keys[example], sums)

    def __add__(self, other: "Tally[Tree]") -> "Tally[Tree]":
        both = (self.keys, self.sums), (other.keys, other.sums)
        return Tally(*jax.tree.map(lambda *parts: np.concatenate(parts), *both)).merged()


def tally(keys: np.ndarray, values: np.ndarray) -> Tally[np.ndarray]:
    """`Tally(keys, values).merged()`, faster on the host for keys of one number."""
    distinct, position = np.unique(keys, return_inverse=True)
    return Tally(distinct, group_sums(values, position, len(distinct)))


class Ranking(NamedTuple):
    falling: Values  # the scores
    running: Values  # the mass before each, and last the whole

    def sums(self, score: Values) -> tuple[Any, Any]:
        """For each score, the mass that scores higher, and that which scores no lower."""
        above, through = (_search(-self.falling, -score, side) for side in ("left", "right"))
        return self.running[above], self.running[through]

    def nearest(self, score: Values) -> Any:
        """The ranked score that is nearest to each, so that rounding cannot break a tie."""
        return self.falling[_search(-(self.falling[:-1] + self.falling[1:]) / 2, -score, "left")]


def _search(rising: Values, wanted: Values, side: Any) -> Values:
    """`searchsorted`. Values that are sought in order find their way in the cache."""
    if module_of(rising, wanted) is jnp:
        return jnp.searchsorted(rising, wanted, side)
    order = np.argsort(wanted)
    return put(np.searchsorted(rising, wanted[order], side), order, len(order))


def ranking(score: Values, mass: Values) -> Ranking:
    module = module_of(score, mass)
    order = module.argsort(-score)
    running = module.cumsum(mass[order], axis=0)
    return Ranking(
        score[order],
        module.concatenate([module.zeros((1, *mass.shape[1:]), running.dtype), running]),
    )


def sums_from_the_top(score: Values, mass: Values) -> tuple[Any, Any]:
    return ranking(score, mass).sums(score)


def sparse_row(values: Values) -> sparse.csr_array:
    """An array's entries in one row, for sums of which most are 0."""
    return sparse.csr_array(values.reshape(1, -1))


def row_keys(*tables: np.ndarray) -> list[np.ndarray]:
    """For each table, a code per row that is the same for equal rows of any of them."""
    joined = np.ascontiguousarray(np.concatenate(tables).astype(np.float32) + 0)  # -0 becomes 0
    as_bytes = joined.view(f"V{joined.itemsize * joined.shape[1]}")[:, 0]
    return np.split(
        np.unique(as_bytes, return_inverse=True)[1], np.cumsum([*map(len, tables)])[:-1]
    )


def positions_among(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each row stands among the known ones, or -1."""
    ours, theirs = row_keys(rows, known)
    position = np.full(len(rows) + len(known), -1)
    position[theirs] = np.arange(len(known))
    return position[ours]
