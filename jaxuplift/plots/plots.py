"""Plots. Each draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuplift.answers.diagnostics.diagnosis import Diagnosis
from jaxuplift.answers.effects.sensitivity import Sensitivity
from jaxuplift.answers.evaluation.joint import Curve
from jaxuplift.answers.evaluation.ranking import Evaluation
from jaxuplift.answers.targeting.intervals import has_intervals, interval, is_unknown, std_error_of
from jaxuplift.data.printing import number
from jaxuplift.minimax.model import Model, check_model, encoded_rows, predict_rows
from jaxuplift.minimax.sweep import Sweep
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, as_columns
from jaxuplift.plots.drawing import (
    BAND,
    GUIDE,
    PLAIN_TEXT,
    add_legend,
    by_name,
    draw_line,
    draw_points,
    labelled_axes,
)
from jaxuplift.reading.columns import SECONDS_PER_DAY

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AVERAGED_ROWS = 500
_IN_LEGEND = "uplift-curve"  # marks the lines that a later call on the same axes lists again
_MOST_POINTS, _NAMED_POPULATIONS, _BINS = 100, 8, 25  # more bars or names would overlap


def plot_curve(curve: Any, ax: "Axes | None" = None, label: str = "model") -> "Axes":
    """An uplift or Qini curve, with its band if it has one, against a random ranking.

    It takes a `Curve`, an `Evaluation`, or a dict of them by treatment.

    Args:
        curve: what to draw.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.
        label: its name in the legend.

    Returns:
        The axes.

    >>> ju.plot_curve(ju.uplift_curve([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0])).get_ylabel()
    'outcome gained per row'
    """
    ax = labelled_axes(ax, "share treated, best first", "outcome gained per row")
    named: list[Any] = [line for line in ax.lines if line.get_gid() == _IN_LEGEND]
    for name, one in by_name(curve, label).items():
        share, value, lower, upper = one.curve if isinstance(one, Evaluation) else Curve(*one)
        if not named:
            named += ax.plot([0, 1], [0, value[-1]], label="random", gid=_IN_LEGEND, **GUIDE)
        elif isinstance(curve, Mapping):
            ax.plot([0, 1], [0, value[-1]], **GUIDE)
        named += ax.plot(share, value, label=str(name), gid=_IN_LEGEND)
        if lower is not None:
            ax.fill_between(share, lower, upper, color=named[-1].get_color(), **BAND)
    add_legend(ax, named)
    return ax


def plot_calibration(evaluation: Any, ax: "Axes | None" = None) -> "Axes":
    """The measured uplift against the predicted, by quantile, with intervals.

    Args:
        evaluation: the result of `evaluate`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_calibration(ju.evaluate(key, SCENARIOS["linear"].uplift, data)).get_xlabel()
    'predicted uplift'
    """
    calibrations = {name: one.calibration for name, one in by_name(evaluation).items()}
    ax = labelled_axes(ax, "predicted uplift", "measured uplift")
    predicted = np.concatenate([one.predicted for one in calibrations.values()])
    ax.plot(*2 * [[predicted.min(), predicted.max()]], **GUIDE)
    drawn = [draw_points(ax, one.predicted, one[1:], name) for name, one in calibrations.items()]
    if len(drawn) > 1:
        add_legend(ax, drawn)
    return ax


def plot_feature(
    model: Model, x: Any, feature: str | int, ax: "Axes | None" = None, level: float = 0.95
) -> "Axes":
    """The mean uplift over the rows x as one feature is varied, with a band for `fit`'s models.

    A category or a column of two values is drawn as points. Where the uplift is mostly not
    identified, the band fills the axes.

    Args:
        model: a fitted `Model`.
        x: rows by features: an array, or a frame with the model's columns.
        feature: the name of the one to vary.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.
        level: the coverage of the intervals.

    Returns:
        The axes.

    >>> ju.plot_feature(ju.fit_minimax(data, ju.LinearBasis()), draw.x_test, "x0").get_xlabel()
    'x0'
    """
    host_only("plot_feature", model, x)
    check_model(model)
    encoding = model.encoding
    rows = np.asarray(encoded_rows(model, x))
    varied = encoding.columns_of(feature)
    levels = encoding.levels()
    name = feature if isinstance(feature, str) else encoding.names[varied[0]]
    ticks = None
    if varied[0] in levels and encoding.sources()[varied[0]] == name:
        settings = np.eye(len(varied))
        ticks = [levels[i] or "(empty)" for i in varied]
    else:
        varied, values = varied[:1], np.unique(rows[:, varied[0]])
        if len(values) <= 2:
            ticks = [str(encoding.label_at(varied[0], value)) for value in values]
        else:
            values = np.unique(
                np.quantile(rows[:, varied[0]], np.linspace(0.01, 0.99, 50), method="nearest")
            )
        settings = values[:, None]
    uplift, lower, upper = _partial_dependence(model, rows, varied, settings, level)
    curves = zip(encoding.treatments, uplift.T, lower.T, upper.T, strict=True)

    ax = labelled_axes(ax, name, "uplift")
    if ticks is not None:
        drawn = [
            draw_points(ax, np.arange(len(ticks)), ends, treatment) for treatment, *ends in curves
        ]
        ax.set_xticks(range(len(ticks)), ticks, **PLAIN_TEXT)
    else:
        along = settings[:, 0].astype(float) + encoding.origins()[varied[0]]
        if isinstance(encoding.label_at(varied[0], settings[0, 0]), str):
            along = (along * SECONDS_PER_DAY).astype("datetime64[s]")
        drawn = [draw_line(ax, along, ends, treatment) for treatment, *ends in curves]
    if len(drawn) > 1:
        add_legend(ax, drawn)
    return ax


def _partial_dependence(
    model: Model, rows: np.ndarray, varied: list[int], settings: np.ndarray, level: float
) -> tuple[Values, ...]:
    """The mean uplift and its interval, as settings by treatments."""
    sample = rows[:: len(rows) // _AVERAGED_ROWS + 1]
    stacked = np.tile(sample, (len(settings), 1))
    stacked[:, varied] = np.repeat(settings, len(sample), axis=0)

    def means(values: Any) -> np.ndarray:
        return (
            np.asarray(values).reshape(len(settings), len(sample), *values.shape[1:]).mean(axis=1)
        )

    uplift = means(predict_rows(model, stacked))
    if not has_intervals(model):
        return uplift, uplift, uplift
    error = np.asarray(std_error_of(means(model.basis(stacked)), np.asarray(model.covariance)))
    unknown = (
        means(np.broadcast_to(is_unknown(model, stacked), (len(stacked), uplift.shape[1]))) > 0.5
    )
    return uplift, *interval(model, uplift, error, unknown, level)


def plot_gap(diagnosis: Diagnosis, ax: "Axes | None" = None) -> "Axes":
    """The estimated policy gap over the outcome rows, with the zone where it is too small.

    Args:
        diagnosis: the result of `diagnose`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_gap(ju.diagnose(key, data)).get_xlabel()
    'policy gap'
    """
    ax = labelled_axes(ax, "policy gap", "outcome rows")
    gap = as_columns(diagnosis.gap)
    bins = (np.linspace(-1, 1, 81) * max(np.abs(gap).max(), 1)).tolist()
    names = diagnosis.populations.treatments if diagnosis.populations else ("",)
    drawn: list[Any] = []
    for name, column in zip(names, gap.T, strict=True):
        ax.hist(column, bins=bins, alpha=1 if len(names) == 1 else 0.5, label=str(name))
        drawn += ax.patches[-len(bins) + 1 :][: len(names) > 1]
    zone = ax.axvspan(
        -diagnosis.small_gap, diagnosis.small_gap, color="C3", label="too small", **BAND
    )
    add_legend(ax, [*drawn, zone])
    return ax


def plot_populations(diagnosis: Diagnosis, ax: "Axes | None" = None) -> "Axes":
    """Each population's mean residual outcome against its mean lever, with the fitted line.

    Populations that tell one story lie on the line, within their bars of two standard errors.
    Those that stand out are named. With several treatments, the others' parts are taken out.
    Over 100 populations are drawn as the means of bins, with no names.

    Args:
        diagnosis: the result of `diagnose`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_populations(ju.diagnose(key, data)).get_ylabel()
    'mean residual outcome'
    """
    populations = diagnosis.populations
    if populations is None:
        raise ValueError("plot_populations takes the result of diagnose.")
    ax = labelled_axes(ax, "mean lever", "mean residual outcome")
    drawn = []
    left = populations.outcome - populations.lever @ populations.slope
    few = len(populations.labels) <= _MOST_POINTS
    for name, lever, slope in zip(
        populations.treatments, populations.lever.T, populations.slope, strict=True
    ):
        outcome = left + slope * lever
        points = lever, outcome, populations.std_error
        along, heights, errors = points if few else _binned(*points, diagnosis.population_spread)
        bars = ax.errorbar(along, heights, 2 * errors, fmt="o", markersize=4, elinewidth=0.7)
        ends = np.array([along.min(), along.max()])
        color = bars.lines[0].get_color()
        drawn += ax.plot(ends, slope * ends, color=color, label=f"{name}: slope {number(slope, 3)}")
        for label in diagnosis.standouts[: _NAMED_POPULATIONS * few]:
            k = populations.labels.index(label)
            point = lever[k], outcome[k]
            ax.annotate(str(label), point, (4, 2), textcoords="offset points", **PLAIN_TEXT)
    if not few:
        ax.set_title(f"{len(populations.labels):,} populations in {_BINS} bins")
    add_legend(ax, drawn)
    return ax


def _binned(lever: Any, outcome: Any, error: Any, spread: float) -> tuple[Any, Any, Any]:
    """Means by precision, in bins of the lever that are equally precise, and their errors."""
    order = np.argsort(lever)
    order = order[(error[order] > 0) & ~np.isnan(outcome[order])]
    precision = 1 / (error[order] ** 2 + spread**2)
    bins = (_BINS * (np.cumsum(precision) - precision / 2) / precision.sum()).astype(int)
    total, along, heights = (
        np.bincount(bins, precision * v) for v in (1, lever[order], outcome[order])
    )
    filled = total > 0
    return along[filled] / total[filled], heights[filled] / total[filled], total[filled] ** -0.5


def plot_sensitivity(bounds: Any, ax: "Axes | None" = None) -> "Axes":
    """The bounds on the average as the populations' own effects grow, and where they reach zero.

    Args:
        bounds: the result of `sensitivity`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_sensitivity(ju.sensitivity(key, data, direct=0.1)).get_ylabel()
    'average uplift'
    """
    by_treatment: Mapping[Any, Sensitivity] = by_name(bounds, "average")
    ax = labelled_axes(
        ax, "largest difference between the populations' own effects", "average uplift"
    )
    direct = np.linspace(
        0, 1.3 * max(max(b.direct, b.breakdown) for b in by_treatment.values()) or 1, 50
    )
    drawn = []
    for name, one in by_treatment.items():
        value, _, lower, upper = one.average[:4]
        ends = value + 0 * direct, lower - one.reach * direct, upper + one.reach * direct
        drawn.append(draw_line(ax, direct, ends, name))
        drawn += ax.plot(one.breakdown, 0, "o", color=drawn[-1].get_color(), label="breakdown")
    ax.axhline(0, **GUIDE)
    add_legend(ax, drawn)
    return ax


def plot_sweep(result: Sweep, ax: "Axes | None" = None) -> "Axes":
    """The held-out loss over bandwidth and `ridge_f`, at the best `ridge_g`. Failures are blank.

    Args:
        result: that of `sweep` or `select`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_sweep(ju.sweep(key, data, ju.LinearBasis())).get_xlabel()
    'ridge_f'
    """
    row, column, depth = np.asarray(result.best)
    loss = np.ma.masked_invalid(np.asarray(result.loss)[:, :, depth])
    ax = labelled_axes(ax, "ridge_f", "bandwidth scale")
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
    """The held-out loss of `fit_saddle` and the step that it kept, or for linear models Ĵ.

    Args:
        model: the result of `fit_saddle`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> ju.plot_history(ju.fit_saddle(key, data, ju.LinearBasis())).get_xlabel()
    'step'
    """
    if model.history is None:
        raise ValueError("Only a model from fit_saddle has a history.")
    step, objective, loss = model.history
    ax = labelled_axes(ax, "step", "objective" if loss is None else "held-out loss")
    ax.plot(step, objective if loss is None else loss)
    if loss is not None:
        ax.plot(step[np.argmin(loss)], loss.min(), "r*", markersize=12, label="kept")
        ax.legend()
    return ax
