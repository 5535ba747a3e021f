"""The functions that saddle training adjusts: a small MLP, a linear model, or the user's own."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.arrays.linalg import dot
from jaxuplift.estimators.updates import Apply, output
from jaxuplift.models.bases import Basis, as_pytree
from jaxuplift.models.learned import Scaler

_HIDDEN = (64, 64)


class Network(NamedTuple):
    """A function and its parameters, as a basis of one feature."""

    apply: Apply
    params: Any

    def __call__(self, x: Array) -> Array:
        return output(self.apply, self.params, x)[:, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Partitioned:
    """`apply`, for parameters whose leaves that cannot be trained have been replaced by None."""

    apply: Apply
    frozen: tuple[Any, ...]  # arrays of integers, by position among the leaves
    static: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    def __call__(self, params: Any, x: Array) -> Array:
        leaves, structure = jax.tree.flatten(params, is_leaf=lambda leaf: leaf is None)
        whole = [
            next((part for part in parts if part is not None), None)
            for parts in zip(leaves, self.frozen, self.static, strict=True)
        ]
        return self.apply(jax.tree.unflatten(structure, whole), x)


def own_network(apply: Apply, params: Any) -> Network:
    """The user's network. Its parameters may be a module that also holds functions and settings."""

    def is_array(leaf: Any) -> bool:
        return isinstance(leaf, Array | np.ndarray)

    def is_trained(leaf: Any) -> bool:
        return isinstance(leaf, float | np.floating) or (
            is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        )

    if all(map(is_trained, jax.tree.leaves(params))):
        return Network(as_pytree(apply), params)
    leaves, structure = jax.tree.flatten(params, is_leaf=lambda leaf: leaf is None)
    trained = [leaf if is_array(leaf) and is_trained(leaf) else None for leaf in leaves]
    frozen = tuple(leaf if is_array(leaf) and not is_trained(leaf) else None for leaf in leaves)
    static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    return Network(
        _Partitioned(as_pytree(apply), frozen, static), jax.tree.unflatten(structure, trained)
    )


def call(module: Any, x: Array) -> Array:
    return module(x)


def call_per_row(module: Any, x: Array) -> Array:
    return jax.vmap(module)(x)


def as_network(given: Any, columns: int) -> Any:
    """A module that gives a value per row, or for one row, as `(apply, params)`. Others stay."""
    if not callable(given) or not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(given)):
        return given
    rows = columns + 2  # no other axis has this length

    def shape(apply: Apply) -> tuple[int, ...] | None:
        try:
            return jax.eval_shape(lambda x: apply(given, x), jnp.zeros((rows, columns))).shape
        except (TypeError, ValueError, IndexError):  # it takes its rows in the other way
            return None

    if (found := shape(call)) is not None and found[:1] == (rows,):
        return (call, given) if len(found) == 1 else given
    return (call_per_row, given) if shape(call_per_row) in ((rows,), (rows, 1)) else given


class Perceptron(NamedTuple):
    """The built-in MLP. It scales its inputs, and its output to the labels' size."""

    scaler: Scaler
    unit: Array

    def __call__(self, layers: Any, x: Array) -> Array:
        hidden = self.scaler(x)
        for weight, bias in layers[:-1]:
            hidden = jax.nn.silu(dot(hidden, weight) + bias[None])
        return self.unit * (dot(hidden, layers[-1][0]) + layers[-1][1][None])


def perceptron(key: Array, scaler: Scaler, unit: Array) -> Network:
    """An MLP that starts as the zero function."""
    sizes = (scaler.knots.shape[1], *_HIDDEN)
    layers = [
        (jax.random.normal(k, shape) * (2 / shape[0]) ** 0.5, jnp.zeros(shape[1]))
        for k, shape in zip(
            jax.random.split(key, len(_HIDDEN)), itertools.pairwise(sizes), strict=True
        )
    ]
    return Network(Perceptron(scaler, unit), (*layers, (jnp.zeros((sizes[-1], 1)), jnp.zeros(1))))


class Linear(NamedTuple):
    """A linear model whose parameters have unit curvature and the labels' size."""

    basis: Basis
    whitener: Array

    def coefficients(self, params: Array) -> Array:
        return dot(self.whitener, params)

    def __call__(self, params: Array, x: Array) -> Array:
        return dot(self.basis(x), self.coefficients(params))
