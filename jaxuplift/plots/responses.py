"""The plot of a dose's curve."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuplift.answers.doses.curves import Response
from jaxuplift.plots.drawing import add_legend, by_name, draw_line, labelled_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_response(curve: Any, ax: "Axes | None" = None) -> "Axes":
    """What each dose adds, with its band, over the measured points.

    A point is the mean of the regions or populations with like doses, with its own noise as a bar
    of two standard errors. Each is set on the curve at its mean dose, and moved by its misfit.

    Args:
        curve: the result of `response`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    >>> import pandas as pd
    >>> geo = ju.scenarios.DOSES["tiers"].draw(0)
    >>> report = ju.cells(pd.DataFrame(geo.treatments), **geo.cells)
    >>> tiers = ju.from_frames(pd.DataFrame(geo.outcomes), report, **geo.roles)
    >>> ju.plot_response(ju.response(key, tiers, per=geo.per)).get_ylabel()
    'added sales'
    """
    curves = [*by_name(curve).values()]
    if not all(isinstance(one, Response) for one in curves):
        raise ValueError("plot_response takes the result of response.")
    first = curves[0]
    names = ", ".join(str(one.treatment) for one in curves)
    ax = labelled_axes(ax, f"{names} ({first.target})", f"added {first.outcome}")
    drawn = []
    for one in curves:
        doses = np.linspace(0, float(one.knots[-1]), 200)
        added = one.at(doses)
        ends = [*map(np.asarray, (added.value, added.lower, added.upper))]
        drawn.append(draw_line(ax, doses, ends, one.treatment))
        dose, measured, std_error = np.asarray(one.points).T
        style: dict[str, Any] = {"markersize": 4, "elinewidth": 0.8, "color": drawn[-1].get_color()}
        ax.errorbar(dose, measured, 2 * std_error, fmt="o", **style)
    if len(drawn) > 1:
        add_legend(ax, drawn)
    return ax
