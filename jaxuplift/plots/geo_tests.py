"""Plots of a geo test, from its plan to its result."""

import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuplift.answers.effects.lift import Lift
from jaxuplift.answers.effects.readout import as_percentage, as_ratio
from jaxuplift.answers.geo_tests import GeoTest
from jaxuplift.data.printing import number
from jaxuplift.plots.drawing import GUIDE, PLAIN_TEXT, add_legend, draw_line, labelled_axes, pyplot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED_PERIODS = 8  # more ticks of text would overlap
_SHADES = {"flight": "#fde9c8", "cool-down": "0.92"}


def plot_lift(lift: Any, ax: "Axes | None" = None) -> "Axes":
    """A panel's actual and predicted outcome, their difference, and its running total.

    The flight and the cool-down are shaded, and the title has the result. `ax` gives up its lower
    part to the two further panels. With several treatments, pass one treatment's lift.

    Args:
        lift: the result of `lift` on a panel.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The upper axes.

    >>> import pandas as pd
    >>> geo = ju.scenarios.PANELS["campaign"].draw(0, scale=0.1)
    >>> sales, reach = pd.DataFrame(geo.outcomes), ju.cells(pd.DataFrame(geo.report), **geo.cells)
    >>> ju.plot_lift(ju.lift(key, ju.from_frames(sales, reach, **geo.roles))).get_ylabel()
    'y in the\\ntested regions'
    """
    if not isinstance(lift, Lift) or (series := lift.series) is None:
        raise ValueError(
            "plot_lift takes one treatment's lift, from data that have period=, and with no by=."
        )
    ax = ax or pyplot().subplots(figsize=(7, 6.4), layout="constrained")[1]
    place = ax.get_subplotspec()
    assert place is not None
    thirds = place.subgridspec(3, 1, height_ratios=(3, 2, 2))
    ax.set_subplotspec(thirds[0])
    running, differences = (ax.figure.add_subplot(thirds[i], sharex=ax) for i in (2, 1))

    is_text = isinstance(series.period[0], str)
    along: Any = np.arange(len(series.period)) if is_text else np.array(series.period)
    drawn: list[Any] = ax.plot(along, series.actual, label="actual")
    drawn += ax.plot(along, series.predicted, "--", label="predicted without the test")
    differences.plot(along, series.difference, drawstyle="steps-mid")
    draw_line(running, along, (series.running_total, series.lower, series.upper), "running total")
    outcome = lift.subject.outcome
    names = (
        f"{outcome} in the\ntested regions",
        "actual less\npredicted",
        f"added {outcome},\nin total",
    )
    for panel, name in zip((ax, differences, running), names, strict=True):
        shades = _shade(panel, np.asarray(panel.convert_xunits(along), float), series.phase)
        panel.set_ylabel(name, **PLAIN_TEXT)
        panel.tick_params(labelbottom=panel is running)
        _plain_numbers(panel.yaxis)
    for panel in differences, running:
        panel.axhline(0, **GUIDE)

    if is_text:
        step = -(-len(along) // _NAMED_PERIODS)
        running.set_xticks(along[::step], series.period[::step], rotation=30, **PLAIN_TEXT)
    elif isinstance(series.period[0], int):
        running.locator_params("x", integer=True)
    elif isinstance(series.period[0], datetime.date):
        from matplotlib import dates

        running.xaxis.set_major_formatter(
            dates.ConciseDateFormatter(running.xaxis.get_major_locator())
        )
    running.set_xlabel(str(lift.subject.period), **PLAIN_TEXT)
    legend = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "frameon": False}
    add_legend(ax, drawn + shades, borderaxespad=0, columnspacing=1, **legend)
    ax.set_title(_result(lift), loc="center", pad=24, fontsize="medium", **PLAIN_TEXT)
    return ax


def _result(lift: Lift) -> str:
    over = " over the flight" * (lift.flight is not None)
    return (
        f"{lift.subject.title()}: {as_percentage(lift.flight_relative or lift.relative)}{over}\n"
        f"Return {as_ratio(lift.per_unit)}. The intervals are at {100 * lift.total.level:g}%."
    )


def _shade(ax: "Axes", along: np.ndarray, phases: list[str]) -> list[Any]:
    """Each period reaches halfway to its neighbours, so that even a single one shows."""
    middles = (along[1:] + along[:-1]) / 2
    edges = np.column_stack([np.append(along[0], middles), np.append(middles, along[-1])]).ravel()
    style: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "linewidth": 0, "zorder": 0}
    return [
        ax.fill_between(
            edges, 0, 1, np.repeat(phases, 2) == phase, color=color, label=phase, **style
        )
        for phase, color in _SHADES.items()
        if phase in phases
    ]


def _plain_numbers(axis: Any) -> None:
    """1,500,000, and not 1.5 under a 1e6 in the corner."""
    axis.set_major_formatter(lambda value, _: number(value, 6))


def plot_power(test: GeoTest, ax: "Axes | None" = None) -> "Axes":
    """Each candidate's chance of finding a lift, by its size. A dot marks the detectable one.

    Args:
        test: the result of `design`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> import pandas as pd
    >>> sales = pd.DataFrame(ju.scenarios.PANELS["campaign"].draw(0, scale=0.1).outcomes)
    >>> test = ju.design(key, sales[sales.week < 18], "y", "region", "week", regions=10, periods=4)
    >>> ju.plot_power(test).get_ylabel()
    'chance of finding it'
    """
    if not isinstance(test, GeoTest):
        raise ValueError("plot_power takes the result of design.")
    ax = labelled_axes(ax, "real lift in the tested regions", "chance of finding it")
    candidates = test.candidates or (test,)
    lifts = np.linspace(0, 1.5 * max(candidate.detectable for candidate in candidates), 200)
    drawn = []
    for one in candidates:
        name = f"{len(one.tested):,} regions, {one.periods:,} periods"
        drawn += ax.plot(
            lifts, one.power_at(lifts), label=f"{name}: {number(100 * one.detectable, 2)}%"
        )
        ax.plot(one.detectable, one.power, "o", color=drawn[-1].get_color())
    ax.axhline(test.power, **GUIDE)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(lambda value, _: f"{number(100 * value)}%")
    ax.set_title(f"The smallest lift that is found {test.power:.0%} of the time", fontsize="medium")
    add_legend(ax, drawn, loc="lower right", fontsize="small")
    return ax
