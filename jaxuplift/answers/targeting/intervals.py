"""Pointwise intervals for the uplift."""

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.estimate import critical_value, traced_critical_value
from jaxuplift.data.status import is_identified
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.model import (
    Model,
    as_result,
    check_model,
    checked_rows,
    combine,
    predict_rows,
)
from jaxuplift.numerics.blocks import map_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot, or_one
from jaxuplift.numerics.passes import map_blocks
from jaxuplift.numerics.values import Values, local, xp


def predict_interval(model: Model, x: RowsLike, level: float = 0.95) -> tuple[Array, Array]:
    """The lower and upper ends of an interval for each row's uplift, for a model from `fit`.

    It counts the noise of both tables, the populations' own effects and the prior's part. Its
    coverage holds on average over rows, not at each one, and is lower beside a step. It is
    unbounded where the uplift is not identified, and far outside the training rows.

    Args:
        model: a fitted `Model`.
        x: rows by features: an array, or a frame with the model's columns.
        level: the coverage of the intervals.

    Returns:
        The lower and the upper ends, each in the shape that `predict` gives.

    >>> lower, upper = ju.predict_interval(ju.fit(key, data), draw.x_test)
    >>> bool(np.mean((lower < draw.uplift_test) & (draw.uplift_test < upper)) > 0.85)
    True
    """
    checks.refuse_lazy(x)
    check_model(model)
    if not has_intervals(model):
        raise ValueError("Only a model from fit has intervals.")
    rows = checked_rows(model, x)
    error = map_blocks(_std_error, (model.basis, model.covariance), rows)
    lower, upper = interval(model, predict_rows(model, rows), error, is_unknown(model, rows), level)
    return as_result(lower), as_result(upper)


def has_intervals(model: Model) -> bool:
    return model.covariance is not None and model.report is not None and model.limit is not None


def is_unknown(model: Model, x: Values) -> Values:
    """Whether the data cannot tell the uplift, as rows by treatments."""
    assert model.report is not None
    unknown = ~is_identified(local(model.report.gap_z)).reshape(1, -1)
    if model.scope is None:
        return unknown
    marked = combine(model.scope.basis, local(model.scope.alpha), x) > 0.5
    return unknown | marked | xp.any(model.scope.beyond(x), axis=1, keepdims=True)


def interval(
    model: Model, centre: Values, error: Values, unknown: Values, level: float
) -> tuple[Values, Values]:
    """The interval about estimates with these standard errors. All are rows by treatments."""
    critical = critical_value(level)
    if model.scope is not None:
        critical = traced_critical_value(level, local(model.scope.freedom))[None]
    half = xp.where(unknown, np.inf, critical * error)
    limit = np.inf if model.limit is None else local(model.limit)
    return xp.maximum(centre - half, -limit), xp.minimum(centre + half, limit)


def std_error_of(features: Values, covariance: Values) -> Values:
    """Rows by treatments, from the features of one treatment or of each."""
    if features.ndim == 2:
        features = features[:, None]
        covariance = covariance[None]
    features = features.swapaxes(0, 1)
    size = or_one(xp.abs(features).max(axis=2))  # the variance itself may be too large for float32
    features = features / size[:, :, None]
    return (size * (dot(features, covariance) * features).sum(axis=2).clip(0) ** 0.5).T


@compiled()
def _std_error(shared: tuple[Basis, Array], x: Array) -> Array:
    basis, covariance = shared
    return map_rows(lambda rows: std_error_of(basis(rows), covariance), x, covariance.shape[-1])
