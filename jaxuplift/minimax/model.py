"""The result of every estimator, and prediction from it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.printing import gap_line, number
from jaxuplift.data.status import Status, raise_on_failure, warn
from jaxuplift.engines.choice import lazily, lazy_table
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.learned import Features, PerTreatment
from jaxuplift.numerics.blocks import is_on_accelerator, map_rows
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot
from jaxuplift.numerics.passes import map_blocks
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import PyTree, Values, local, xp

_LISTED_FEATURES = 6
_LISTED_IMPORTANCE = 0.05
_NARROWEST = 64  # features that a row is taken to need, for a network's hidden layers


class Report(NamedTuple):
    """What `fit` learned. With several treatments, all but `rows` have a leading axis for them."""

    rows: Values  # in the outcome table and on the treatment side
    importance: Values  # per column: its part in the variation of the estimate, if that is real
    average: Values  # of the estimate over the outcome rows
    spread: Values  # its standard deviation there
    gap: Values  # the root mean square of the policy gap, or twice that of the lever
    gap_z: Values  # its strength, in standard errors


class History(NamedTuple):
    """The course of `fit_saddle`, one entry per check. `loss` is held out, where there is one."""

    step: Values
    objective: Values
    loss: Values | None


class Scope(NamedTuple):
    """Where a model from `fit` has the support of data."""

    lowest: Values  # of each column in the outcome table, or a little beyond
    highest: Values
    basis: Basis  # with `alpha`, the chance that the uplift is not identified at x
    alpha: Values
    freedom: Values  # (treatments,): the degrees of freedom of the intervals

    def beyond(self, x: Values) -> Values:
        """Whether each value lies more than its column's whole range outside that range."""
        x, lowest, highest = local((x, self.lowest, self.highest))
        return (x < (2 * lowest - highest)[None]) | (x > (2 * highest - lowest)[None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """An uplift model, `basis(x) @ alpha`. Pass it to `predict`; print it to read about it.

    With several treatments, `alpha` holds one block of coefficients after another.
    """

    basis: Basis
    alpha: Values
    status: ArrayLike
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    limit: Values | None = None  # predictions are kept within ±limit
    covariance: Values | None = None  # of alpha, or of each of its blocks
    report: Report | None = None
    history: History | None = None
    state: PyTree = None  # where `fit_saddle` stopped
    scope: Scope | None = None

    def __repr__(self) -> str:
        leaves = self.alpha, self.status, self.report
        if is_traced(leaves) or np.ndim(self.alpha) != 1:
            return f"Model(alpha of shape {np.shape(self.alpha)})"
        status = int(np.asarray(self.status))
        if status != Status.OK:
            return f"Model(failed: {Status(status).name})"
        if self.report is None:
            return f"Model({type(self.basis).__name__} on {len(self.encoding.names)} column(s))"
        rows, *parts = map(np.asarray, self.report)
        lines = [f"Uplift model from {rows[0]:,.0f} outcome rows and {rows[1]:,.0f} treatment rows"]
        if len(self.encoding.treatments) == 1:
            return "\n".join(lines + _described(self.encoding, *parts))
        for name, *figures in zip(self.encoding.treatments, *parts, strict=True):
            lines += [f"{name}:", *_described(self.encoding, *figures)]
        return "\n".join(lines)


def _described(
    encoding: Encoding, importance: Any, average: PyTree, spread: Any, *gap: Any
) -> list[str]:
    order = np.argsort(-importance)[:_LISTED_FEATURES]
    matter = [
        f"{encoding.names[i]} ({importance[i]:.0%})"
        for i in order
        if importance[i] >= _LISTED_IMPORTANCE
    ]
    if importance.any():
        variation = f", with a standard deviation of {number(spread, 3)}"
        features = f"features that matter: {', '.join(matter) or 'none stands out'}"
    else:
        variation = ""
        features = "held-out rows show no sign that it varies from row to row"
    uplift = f"  uplift: {number(average, 3)} on average{variation}"
    return [uplift, f"  {features}", gap_line(*gap)]


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"Expected a Model (a sweep's is .model), not {type(model).__name__}.")
    if np.ndim(model.alpha) != 1:
        raise ValueError("This is a stack of models. Use jax.vmap, or take one with jax.tree.map.")
    raise_on_failure(model.status)


def predict(model: Model, x: RowsLike) -> Any:
    """The estimated uplift: (rows,), or (rows, treatments) for several. x is an array or a frame.

    A table that is not loaded gives a lazy result of its own engine: for Dask a series, and
    otherwise the table with a column `uplift`. Several treatments get a column each.

    Under `jit`, a model whose `status` is a failure predicts NaN.

    An Arrow result is a scanner, which can be read once. In DuckDB the other columns pass through
    as text, so select only those that you need.

    Args:
        model: a fitted `Model`.
        x: rows by features: an array, or a frame with the model's columns.

    Returns:
        An array of (rows,), or (rows, treatments) for several.

    >>> ju.predict(ju.fit_minimax(data, ju.LinearBasis()), draw.x_test).shape
    (4000,)
    """
    check_model(model)
    if isinstance(x, Array) and is_on_accelerator(x):
        uplift, is_usual = _on_the_device(model, x)
        if not is_usual:  # only then do the rows come to the host, for the message
            checked_rows(model, x)
        return uplift
    if not checks.is_lazy(x):
        return as_result(predict_rows(model, checked_rows(model, x)))

    def predicted(batch: Any) -> np.ndarray:
        return np.asarray(predict_rows(model, encoded_rows(model, batch)))

    return lazy_result(model, x, predicted, "uplift")


@compiled()
def _on_the_device(model: Model, x: Array) -> tuple[Array, Array]:
    """The uplift, and whether `checked_rows` would have nothing to say."""
    rows = checked_rows(model, x)
    is_usual = jnp.isfinite(rows).all()
    if model.scope is not None:
        is_usual &= ~model.scope.beyond(rows).any()
    return as_result(predict_rows(model, rows)), is_usual


def lazy_result(
    model: Model, x: RowsLike, compute: Callable[[Any], np.ndarray], name: str, *others: str
) -> Any:
    """A column for each treatment, which the engine of a table that is not loaded will compute.

    `compute` gets the model's columns, and the `others`. Any that is missing fails now, and not
    when the table is first read.
    """
    table = lazy_table(x)
    assert table is not None
    if not model.encoding.by_name():
        raise ValueError("This model knows no column's name, so it takes only rows in memory.")
    features = model.encoding.sources()[: len(model.encoding.names)]
    columns = [*dict.fromkeys([*features, *others])]
    require_columns(columns, table.columns, "x")
    return lazily(table, compute, columns, name, model.encoding.treatments)


def as_result(values: Values) -> Array:
    """Rows by treatments as users get them: a JAX array, with no axis for a single treatment."""
    return checks.on_device(values[:, 0] if values.shape[1] == 1 else values)


def encoded_rows(model: Model, x: RowsLike) -> Values:
    return local(checked_rows(model, x))


def checked_rows(model: Model, x: RowsLike) -> Values:
    """The model's features of x, left where they are. It warns of rows far from any it has seen."""
    rows = model.encoding.matrix(x, "x")
    if model.scope is not None and not is_traced((rows, model.scope)):
        beyond = model.scope.beyond(rows)
        if not is_traced(beyond) and beyond.any():
            names = [model.encoding.names[i] for i in np.flatnonzero(beyond.any(axis=0))]
            warn(
                f"{beyond.any(axis=1).sum():,} row(s) lie far outside the training range of "
                f"{checks.show(names)}, so their uplift is a guess. Check the columns' units."
            )
    return rows


def predict_rows(model: Model, x: Values) -> Values:
    """The uplift of encoded rows, as rows by treatments."""
    alpha = local(model.alpha).reshape(len(model.encoding.treatments), -1)
    alpha = xp.where(local(model.status) == Status.OK, alpha, np.nan)
    uplift = combine(model.basis, alpha, model.encoding.pooled(x))
    limit = np.inf if model.limit is None else local(model.limit)
    return xp.clip(uplift, -limit, limit)


def combine(basis: Basis, alpha: Values, x: Values) -> Values:
    """The features at x, times each treatment's row of `alpha`."""
    return map_blocks(_combine, (basis, alpha), x)


@compiled()
def _combine(shared: tuple[Basis, Array], x: Array) -> Array:
    basis, alpha = shared

    def block(rows: Array) -> Array:
        if isinstance(basis, Features):
            return jnp.asarray(basis.combined(alpha, rows))
        if isinstance(basis, PerTreatment):
            pairs = basis.bases, alpha[:, None]
            return jax.lax.map(lambda pair: pair[0].combined(pair[1], rows)[:, 0], pairs).T
        features = basis(rows)
        if features.ndim == 3:  # each treatment has features of its own, as from a network
            return jnp.sum(features * alpha[None], axis=2)
        return dot(alpha[0], features.T)[:, None] if len(alpha) == 1 else dot(alpha, features.T).T

    return map_rows(block, x, max(alpha.shape[1], x.shape[1], _NARROWEST))
