"""The built-in functions that saddle training adjusts: a small MLP, and a linear model."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.learned import Scaler
from jaxuplift.minimax.updates import Apply
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.values import PyTree, as_columns

_HIDDEN = (64, 64)


class Network(NamedTuple):
    """A function and its parameters, as a basis of one feature for each treatment."""

    apply: Apply
    params: PyTree

    def __call__(self, x: Array) -> Array:
        values = as_columns(self.apply(self.params, x))
        return values if values.shape[1] == 1 else values[:, :, None]


class Perceptron(NamedTuple):
    """The built-in MLP. It scales its inputs, and its output to the labels' size."""

    scaler: Scaler
    unit: Array  # of each output, or of all

    def __call__(self, layers: Any, x: Array) -> Array:
        hidden = self.scaler(x)
        for weight, bias in layers[:-1]:
            hidden = jax.nn.silu(dot(hidden, weight) + bias[None])
        output = dot(hidden, layers[-1][0]) + layers[-1][1][None]
        return jnp.reshape(self.unit, (1, -1)) * output


def perceptron(key: Array, scaler: Scaler, unit: Array) -> Network:
    """An MLP that starts as the zero function."""
    sizes = (scaler.knots.shape[1], *_HIDDEN)
    layers = [
        (jax.random.normal(k, shape) * (2 / shape[0]) ** 0.5, jnp.zeros(shape[1]))
        for k, shape in zip(
            jax.random.split(key, len(_HIDDEN)), itertools.pairwise(sizes), strict=True
        )
    ]
    last = jnp.zeros((sizes[-1], len(unit))), jnp.zeros(len(unit))
    return Network(Perceptron(scaler, unit), (*layers, last))


class Linear(NamedTuple):
    """A linear model whose parameters have unit curvature and the labels' size."""

    basis: Basis
    whitener: Array
    unit: Array | None = None  # of each output, unless the whitener holds it

    def coefficients(self, params: Array) -> Array:
        plain = dot(self.whitener, params)
        return plain if self.unit is None else plain * self.unit[None]

    def __call__(self, params: Array, x: Array) -> Array:
        return dot(self.basis(x), self.coefficients(params))
