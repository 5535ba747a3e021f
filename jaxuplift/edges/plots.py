"""Plots. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxuplift.answers.diagnostics import Diagnosis
from jaxuplift.answers.estimate import critical_value
from jaxuplift.answers.evaluation import Evaluation
from jaxuplift.answers.joint import Curve
from jaxuplift.core import checks
from jaxuplift.core.linalg import dot
from jaxuplift.core.model import Model, check_model, predict_rows
from jaxuplift.estimators.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1}


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError('Plots need matplotlib: install the extra "jaxuplift[plot]".') from error
    return matplotlib.pyplot


def _axes(ax: "Axes | None", x_label: str, y_label: str) -> "Axes":
    ax = ax or pyplot().subplots(figsize=(5, 3.6), layout="constrained")[1]
    ax.set_xlabel(x_label, parse_math=False, usetex=False)
    ax.set_ylabel(y_label)
    return ax


def plot_curve(curve: Curve | Evaluation, ax: "Axes | None" = None, label: str = "model") -> "Axes":
    """An uplift or Qini curve, with its band if it has one, against a random ranking."""
    share, value, lower, upper = curve.curve if isinstance(curve, Evaluation) else curve
    ax = _axes(ax, "share treated, best first", "outcome gained per row")
    if not ax.lines:
        ax.plot([0, 1], [0, value[-1]], label="random", **_GUIDE)
    (line,) = ax.plot(share, value, label=label)
    if lower is not None:
        ax.fill_between(share, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    for text in ax.legend(ax.lines, [str(line.get_label()) for line in ax.lines]).get_texts():
        text.set_parse_math(False)
    return ax


def plot_calibration(evaluation: Evaluation, ax: "Axes | None" = None) -> "Axes":
    """The measured uplift against the predicted, by quantile, with intervals."""
    predicted, measured, lower, upper = evaluation.calibration
    ax = _axes(ax, "predicted uplift", "measured uplift")
    ends = [predicted.min(), predicted.max()]
    ax.plot(ends, ends, **_GUIDE)
    ax.errorbar(predicted, measured, [measured - lower, upper - measured], fmt="o", capsize=3)
    return ax


def plot_feature(
    model: Model, x: Any, feature: str | int, ax: "Axes | None" = None, level: float = 0.95
) -> "Axes":
    """The mean uplift over the rows x as one feature is varied, with a band for `fit`'s models."""
    check_model(model)
    rows, names = np.asarray(model.encoding.features(x)), model.encoding.names
    name = names[feature] if isinstance(feature, int) and 0 <= feature < len(names) else feature
    column = next((c for c in getattr(model.encoding, "columns", ()) if c.name == name), None)
    if column and column.levels:
        varied, settings = [names.index(n) for n in column.names()], np.eye(len(column.levels))
    elif name in names:
        varied = [names.index(name)]
        values = np.quantile(rows[:, varied[0]], np.linspace(0.01, 0.99, 50), method="nearest")
        settings = np.unique(values)[:, None]
    else:
        raise ValueError(f"There is no feature {feature!r} among {checks.show(names, 30)}.")
    sample = jnp.asarray(rows[:: len(rows) // 500 + 1])
    stacked = jnp.concatenate([sample.at[:, varied].set(setting[None]) for setting in settings])
    uplift = np.asarray(predict_rows(model, stacked)).reshape(len(settings), -1).mean(axis=1)
    half = np.zeros_like(uplift)
    if model.covariance is not None:
        means = model.basis(stacked).reshape(len(settings), len(sample), -1).mean(axis=1)
        half = critical_value(level) * np.sqrt(np.sum(dot(means, model.covariance) * means, axis=1))

    ax = _axes(ax, str(name), "uplift")
    if column and column.levels:
        ax.errorbar(range(len(uplift)), uplift, half, fmt="o", capsize=3)
        ticks = [level or "(empty)" for level in column.levels]
        ax.set_xticks(range(len(uplift)), ticks, parse_math=False, usetex=False)
        return ax
    along = settings[:, 0].astype(float) + (column.origin if column else 0)
    along = (along * 86_400).astype("datetime64[s]") if column and column.kind == "date" else along
    (line,) = ax.plot(along, uplift)
    ax.fill_between(
        along, uplift - half, uplift + half, color=line.get_color(), alpha=0.2, linewidth=0
    )
    return ax


def plot_gap(diagnosis: Diagnosis, ax: "Axes | None" = None) -> "Axes":
    """The estimated policy gap over the outcome rows, with the zone where it is too small."""
    ax = _axes(ax, "policy gap", "outcome rows")
    ax.hist(diagnosis.gap, bins=np.linspace(-1, 1, 81).tolist())
    ax.axvspan(-diagnosis.small_gap, diagnosis.small_gap, color="C3", alpha=0.2, label="too small")
    ax.legend()
    return ax


def plot_sweep(result: Sweep, ax: "Axes | None" = None) -> "Axes":
    """The held-out loss over bandwidth and `ridge_f`, at the best `ridge_g`. Failures are blank."""
    row, column, depth = np.asarray(result.best)
    loss = np.ma.masked_invalid(np.asarray(result.loss)[:, :, depth])
    ax = _axes(ax, "ridge_f", "bandwidth scale")
    excess = loss - loss.min()
    top = np.ma.median(excess) * 2 or None
    image = ax.imshow(excess, origin="lower", aspect="auto", cmap="viridis_r", vmin=0, vmax=top)
    ax.figure.colorbar(image, ax=ax, label="loss above the best", extend="max")
    ax.plot(column, row, "r*", markersize=12)
    for axis, grid in ((ax.xaxis, result.ridge_f), (ax.yaxis, result.scales)):
        ticks = range(0, len(grid), -(-len(grid) // 7))
        axis.set_ticks(ticks, [f"{grid[i]:.2g}" for i in ticks])
    return ax


def plot_history(model: Model, ax: "Axes | None" = None) -> "Axes":
    """The held-out loss of `fit_saddle` and the step that it kept, or for linear models Ĵ."""
    if model.history is None:
        raise ValueError("Only a model from fit_saddle has a history.")
    step, objective, loss = model.history
    ax = _axes(ax, "step", "objective" if loss is None else "held-out loss")
    ax.plot(step, objective if loss is None else loss)
    if loss is not None:
        ax.plot(step[np.argmin(loss)], loss.min(), "r*", markersize=12, label="kept")
        ax.legend()
    return ax
