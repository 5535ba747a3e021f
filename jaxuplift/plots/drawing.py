"""What the plots share: axes, legends, and estimates with their intervals."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxuplift.data.labels import Label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1}
BAND: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError('Plots need matplotlib: install the extra "jaxuplift[plot]".') from error
    return matplotlib.pyplot


def labelled_axes(ax: "Axes | None", x_label: str, y_label: str) -> "Axes":
    ax = ax or pyplot().subplots(figsize=(5, 3.6), layout="constrained")[1]
    ax.set_xlabel(x_label, **PLAIN_TEXT)
    ax.set_ylabel(y_label, **PLAIN_TEXT)
    return ax


def add_legend(ax: "Axes", artists: list[Any], **options: Any) -> None:
    """Matplotlib would drop a label that starts with _, and set one with $ as a formula."""
    labels = [str(artist.get_label()) for artist in artists]
    for text in ax.legend(artists, labels, **options).get_texts():
        text.set(**PLAIN_TEXT)


def by_name(result: Any, label: str = "") -> Mapping[Any, Any]:
    return result if isinstance(result, Mapping) else {label: result}


def draw_points(ax: "Axes", along: Any, ends: Any, label: Label) -> Any:
    """An unbounded interval has a hollow point and no bar."""
    value, lower, upper = ends
    bounded = np.isfinite(upper - lower)
    errors = np.where(bounded, np.maximum([value - lower, upper - value], 0), np.nan)
    bars = ax.errorbar(along, value, errors, fmt="o", capsize=3)
    bars.set_label(str(label))
    if not bounded.all():
        ax.scatter(along[~bounded], value[~bounded], 16, "white", zorder=3)
    return bars


def draw_line(ax: "Axes", along: Any, ends: Any, label: Label) -> Any:
    value, lower, upper = ends
    (line,) = ax.plot(along, value, label=str(label))
    unbounded = np.isinf(upper - lower)
    style: dict[str, Any] = BAND | {"color": line.get_color()}
    ax.fill_between(along, lower, upper, ~unbounded, **style)
    if unbounded.any():
        ax.fill_between(along, 0, 1, unbounded, transform=ax.get_xaxis_transform(), **style)
    return line
