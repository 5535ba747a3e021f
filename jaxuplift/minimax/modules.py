"""The user's own network as `apply(params, x)`, in whichever library it was written.

No such library is imported before a module of its own arrives. A network is known by its leaves,
its signature and what it returns.
"""

import dataclasses
import inspect
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.minimax.bases import as_pytree
from jaxuplift.minimax.networks import Network
from jaxuplift.minimax.updates import Apply, output
from jaxuplift.numerics.values import PyTree

_KEYWORDS = ("key", "rngs")  # by which Equinox and Flax take a key
_LIBRARIES = ("flax", "equinox")
# Dropout that cannot be switched off is averaged over so many masks, which leaves 3% of its
# variance (Gal and Ghahramani, 2016).
_MASKS = 32


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserNetwork:
    """`apply`, for parameters whose leaves that cannot be trained have been replaced by None."""

    apply: Apply
    frozen: tuple[Any, ...]  # arrays of integers and keys, by position among the leaves
    static: tuple[Any, ...] = _static(())  # the leaves that are no arrays
    keyword: str | None = _static(None)  # by which it takes a key
    takes_one_row: bool = _static(False)
    is_always_random: bool = _static(False)

    def sample(self, key: Array | None, params: PyTree, x: Array) -> Array:
        """Its values in training. The key also renews any that the parameters hold."""
        if not self.takes_one_row:
            return self._run(key, params, x)
        keys = None if key is None else jax.random.split(key, len(x))
        return jax.vmap(self._run, (0, None, 0))(keys, params, x)

    def __call__(self, params: PyTree, x: Array) -> Array:
        if not self.is_always_random:
            return self.sample(None, params, x)
        keys = jax.random.split(jax.random.key(0), _MASKS)

        def masked(key: Array) -> Array:
            """Every row gets the same mask, so that its value depends on no other row."""
            return jax.vmap(lambda row: self.sample(key, params, row[None])[0])(x)

        return jax.lax.map(masked, keys).mean(axis=0)

    def _run(self, key: Array | None, params: PyTree, x: Array) -> Array:
        leaves, structure = jax.tree.flatten(params, is_leaf=lambda leaf: leaf is None)
        whole = [
            next((part for part in parts if part is not None), None)
            for parts in zip(leaves, self.frozen, self.static, strict=True)
        ]
        if key is not None:
            whole = [jax.random.fold_in(key, i) if _is_key(v) else v for i, v in enumerate(whole)]
        options = {} if self.keyword is None else {self.keyword: key}
        return self.apply(jax.tree.unflatten(structure, whole), x, **options)


def in_training(apply: Apply, key: Array) -> Apply:
    """The function to train, with a key for its dropout."""
    return jax.tree_util.Partial(apply.sample, key) if isinstance(apply, UserNetwork) else apply


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray)


def _is_key(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_weight(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _comes_from(given: Any, *libraries: str) -> bool:
    return any(kind.__module__.split(".")[0] in libraries for kind in type(given).__mro__)


def _call(module: Any, x: Array, **options: Any) -> Array:
    return module(x, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NNXGraph:
    """`apply` for a Flax NNX module's state. As a pytree, a module unties its shared layers."""

    graph: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, state: PyTree, x: Array, **options: Any) -> Array:
        from flax import nnx

        if options.get("rngs") is not None:  # from a bare key, every dropout would draw one mask
            options["rngs"] = nnx.Rngs(options["rngs"])
        return nnx.merge(self.graph, state, copy=True)(x, **options)


def _apply_and_params(module: Any) -> tuple[Apply, Any]:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(module, nnx.Module):
        return _call, module
    graph, state = nnx.split(module)
    return _NNXGraph(graph), state


def as_player(key: Array, given: Any, columns: int, treatments: int, name: str) -> Any:
    """A module or a pair as `(apply, params)`, ready to train. None and a basis stay."""
    x = jnp.zeros((max(columns, treatments) + 2, columns))  # no other axis has as many entries
    if hasattr(given, "init") and hasattr(given, "apply"):  # as in Flax Linen
        given = given.apply, given.init(key, x)
    if given is None or (callable(given) and _comes_from(given, "jaxuplift")):
        return given
    if callable(given):
        network = _module(given, x, treatments, name)
    elif isinstance(given, tuple | list) and len(given) == 2 and callable(given[0]):
        network = _partitioned(given[0], given[1], _keyword(given[0]))
    else:
        raise ValueError(f"{name} must be None, a basis, a module or a pair (apply, params).")
    return given if network is None else tuple(_checked(network, x, treatments, name))


def _module(given: Any, x: Array, treatments: int, name: str) -> Network | None:
    """It is a basis instead if it has no weights, or is no library's and gives several features."""
    is_declared = _comes_from(given, *_LIBRARIES)
    network = None
    if is_declared or any(map(_is_weight, jax.tree.leaves(given))):
        network = _partitioned(*_apply_and_params(given), _keyword(given.__call__))
        shape = _shape(network, x)
        if shape is None or shape[:1] != (len(x),):
            by_row = _with(network, takes_one_row=True)
            return network if _shape(by_row, x) is None else by_row
        if shape[1:] not in ((), (treatments,)):
            if is_declared:
                raise ValueError(
                    f"{name} gives {np.prod(shape[1:])} values per row, for {treatments} "
                    "treatment(s), so it cannot be trained. To use it as a fixed basis, pass "
                    "concatenate(module)."
                )
            return None
    return network


def _keyword(function: Any) -> str | None:
    return next((k for k in _KEYWORDS if k in inspect.signature(function).parameters), None)


def _partitioned(apply: Apply, params: PyTree, keyword: str | None) -> Network:
    """Plain numbers are trained too, unless the parameters also hold functions or settings."""
    leaves, structure = jax.tree.flatten(params, is_leaf=lambda leaf: leaf is None)
    is_plain = all(_is_weight(v) or isinstance(v, float | np.floating | None) for v in leaves)
    trained = [leaf if is_plain or _is_weight(leaf) else None for leaf in leaves]
    frozen = tuple(leaf if _is_array(leaf) and not _is_weight(leaf) else None for leaf in leaves)
    static = tuple(None if is_plain or _is_array(leaf) else leaf for leaf in leaves)
    network = UserNetwork(as_pytree(apply), frozen, static, keyword)
    return Network(network, jax.tree.unflatten(structure, trained))


def _with(network: Network, **changes: Any) -> Network:
    return network._replace(apply=dataclasses.replace(network.apply, **changes))


def _shape(network: Network, x: Array, has_key: bool = True) -> tuple[int, ...] | None:
    key = jax.random.key(0) if has_key else None
    try:
        return jax.eval_shape(network.apply.sample, key, network.params, x).shape
    except Exception:  # each library has its own errors for a call in the wrong form
        return None


def _checked(network: Network, x: Array, treatments: int, name: str) -> Network:
    if not jax.tree.leaves(network.params):
        raise ValueError(f"{name} has no weights that JAX can see. Pass a pair (apply, params).")
    training = in_training(network.apply, jax.random.key(0))
    try:  # if rows are mixed, a NaN in one reaches the others
        plain, spoiled = (
            output(training, network.params, rows, treatments)[0]
            for rows in (x, x.at[-1].set(jnp.nan))
        )
    except Exception as error:
        raise ValueError(
            f"{name} cannot be run on rows of {x.shape[1]} encoded column(s): {error}"
        ) from error
    if jnp.isnan(spoiled).any() and not jnp.isnan(plain).any():
        raise ValueError(
            f"{name} mixes the rows of a batch, as batch normalisation does, so it is no function "
            "of one row. Use layer normalisation."
        )
    holds_keys = any(map(_is_key, network.apply.frozen))
    return _with(network, is_always_random=holds_keys or _shape(network, x, False) is None)
