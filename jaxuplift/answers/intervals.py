"""Pointwise intervals for the uplift."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxuplift.answers.estimate import critical_value
from jaxuplift.core.bases import Basis
from jaxuplift.core.blocks import map_rows
from jaxuplift.core.compiling import compiled
from jaxuplift.core.linalg import dot
from jaxuplift.core.model import Model, check_model, predict_rows
from jaxuplift.nuisances.strength import IDENTIFIED


def predict_interval(model: Model, x: Any, level: float = 0.95) -> tuple[Array, Array]:
    """The lower and upper ends of an interval for each row's uplift, for a model from `fit`.

    It counts the noise of both tables and the prior's share. Its coverage holds on average over
    rows, not at each one, and is lower beside a step. It is unbounded if the uplift is not
    identified.

    >>> lower, upper = ju.predict_interval(ju.fit(key, data), draw.x_test)
    >>> bool(np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.85)
    True
    """
    check_model(model)
    return interval_rows(model, model.encoding.features(x), level)


def interval_rows(model: Model, x: Array, level: float) -> tuple[Array, Array]:
    """`predict_interval`, for rows that are encoded already."""
    if model.covariance is None or model.report is None or model.limit is None:
        raise ValueError("Only a model from fit has intervals.")
    half = critical_value(level) * _std_error(model.basis, model.covariance, x)
    half = jnp.where(model.report.gap_z < IDENTIFIED, jnp.inf, half)
    centre = predict_rows(model, x)
    return jnp.maximum(centre - half, -model.limit), jnp.minimum(centre + half, model.limit)


@compiled()
def _std_error(basis: Basis, covariance: Array, x: Array) -> Array:
    def variance(rows: Array) -> Array:
        features = basis(rows)
        return jnp.sum(dot(features, covariance) * features, axis=1)

    return jnp.sqrt(jnp.maximum(map_rows(variance, x, len(covariance)), 0))
