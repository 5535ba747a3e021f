"""Light arithmetic that is written once, and compiles nothing in a plain call.

The algebra between two passes over the rows has shapes that change with every table. So it is
written against `xp`: NumPy in a plain call, and `jax.numpy` under a transformation. This folder
holds what the two cannot spell alike, and no code outside it asks which one is running.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax

from jaxuplift.numerics.threads import concurrent_map
from jaxuplift.numerics.tracing import is_eager

Values = np.ndarray | jax.Array
Same = TypeVar("Same", bound=Values)  # marks a result of the same kind as an argument
PyTree = Any  # of arrays. JAX has no type for one
Tree = TypeVar("Tree")  # the same, where a function returns the kind that it was given


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(np if is_eager() else jnp, name)


if TYPE_CHECKING:
    xp = jnp
else:
    xp = _Namespace()


def local(tree: Tree) -> Tree:
    """The same pytree, holding arrays of `xp`."""
    return jax.tree.map(xp.asarray, tree)


def stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *trees)


def pick(tree: Tree, index: Values | slice | int) -> Tree:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def length(tree: PyTree) -> int:
    """That of the arrays' leading axis."""
    return jax.tree.leaves(tree)[0].shape[0]


def each(function: Callable[[Any], Tree], items: Any, *, concurrent: bool = False) -> Tree:
    """The stacked results for each entry of the first axis. A trace holds the code once.

    A function that runs compiled programs is worth running `concurrent` on several cores.
    """
    if is_eager() or length(items) == 1:
        entries = [pick(items, i) for i in range(length(items))]
        return stack(concurrent_map(function, entries) if concurrent else [*map(function, entries)])
    return lax.map(function, local(items))


def iterate(function: Callable[[Tree], Tree], state: PyTree, times: int) -> Tree:
    if is_eager():
        return functools.reduce(lambda state, _: function(state), range(times), state)
    return lax.fori_loop(0, times, lambda _, state: function(state), local(state))


def iterate_while(
    function: Callable[[Tree], Tree], state: PyTree, goes_on: Callable[[Tree], Any]
) -> Tree:
    if not is_eager():
        return lax.while_loop(goes_on, function, local(state))
    while goes_on(state):
        state = function(state)
    return state


def needed(mask: Values) -> np.ndarray:
    """The positions at which work is needed. A trace cannot see the mask, so there it is all.

    This only saves time: the caller must get the same result from a position that is not marked.
    """
    return np.flatnonzero(mask) if is_eager() else np.arange(np.size(mask))


def is_needed(mask: Values) -> bool:
    """Whether `needed` has any position."""
    return not is_eager() or bool(np.any(mask))


def put(values: Values, index: Values, size: int) -> Values:
    """An array of so many zeros, with the values at the index. Of several at one, any is kept."""
    if not is_eager():
        return jnp.zeros(size, values.dtype).at[index].set(values)
    whole = np.zeros(size, values.dtype)
    whole[index] = values
    return whole


def interpolated(x: Values, knots: Values, values: Values) -> Values:
    """`numpy.interp`, of each column with its own knots."""
    if not x.shape[1]:
        return x
    return each(lambda column: xp.interp(*column), (x.T, knots.T, values.T)).T


def normal_quantile(chance: Values) -> Values:
    return (scipy.special.ndtri if is_eager() else jax.scipy.special.ndtri)(chance)


def as_columns(values: Same) -> Same:
    """Rows by columns, from that or from one value per row."""
    return cast(Same, values[:, None]) if values.ndim == 1 else values


def sigmoid(values: Values) -> Values:
    return (1 + xp.tanh(values / 2)) / 2
