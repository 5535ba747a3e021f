"""Rows that are spread over the devices of a mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxuplift.arrays.tracing import is_eager
from jaxuplift.arrays.values import Tree, length


def gathered(tree: Any) -> Any:
    """In a plain call, arrays that are spread over several devices come to the host."""

    def whole(array: Any) -> Any:
        is_spread = isinstance(array, Array) and len(array.sharding.device_set) > 1
        return np.asarray(array) if is_spread else array

    return jax.tree.map(whole, tree) if is_eager() else tree


def unsharded(tree: Any) -> Any:
    """Traced arrays, whole on each device of their mesh: a loop takes rows from anywhere."""

    def whole(array: Any) -> Any:
        sharding = jax.typeof(array).sharding
        if not any(sharding.spec):
            return array
        return jax.sharding.reshard(array, sharding.update(spec=jax.P()))

    return jax.tree.map(whole, tree)


def map_shards(function: Callable[[Any, Any], Tree], shared: Any, rows: Any) -> Tree:
    """`function(shared, rows)` in a trace, with each device taking only its own rows."""
    mesh, spec = (sharding := jax.typeof(jax.tree.leaves(rows)[0]).sharding).mesh, sharding.spec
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
