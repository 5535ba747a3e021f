"""The plots of Shapley values: one row's as a waterfall, and all rows' as a swarm."""

from typing import TYPE_CHECKING

import numpy as np

from jaxuplift.answers.targeting.shapley import Explanation
from jaxuplift.data.printing import number
from jaxuplift.numerics.groups import sums_from_the_top
from jaxuplift.plots.drawing import GUIDE, PLAIN_TEXT, labelled_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_COLUMNS, _SHOWN_ROWS = 12, 1000  # more would overlap


def plot_explanation(why: Explanation, ax: "Axes | None" = None, row: int | None = None) -> "Axes":
    """Every row's Shapley values by column, or the steps from the base to one `row`'s uplift.

    `row` is a position among the rows that were explained. With several treatments, pass one
    treatment's explanation.

    Args:
        why: the result of `explain`.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.
        row: the one row to show, if not all.

    Returns:
        The axes.

    >>> why = ju.explain(ju.fit_minimax(data, ju.LinearBasis()), draw.x_test[:50])
    >>> ju.plot_explanation(why).get_xlabel(), ju.plot_explanation(why, row=0).get_xlabel()
    ('part of the predicted uplift', 'predicted uplift')
    """
    if not isinstance(why, Explanation):
        raise ValueError("plot_explanation takes one treatment's result of explain.")
    if row is not None and row not in range(-len(why.values), len(why.values)):
        raise ValueError(f"row must be a position among {len(why.values):,} rows, not {row!r}.")
    ax = labelled_axes(ax, "part of the " * (row is None) + "predicted uplift", "")
    labels = _swarm(ax, why) if row is None else _waterfall(ax, why, row)
    ax.set_yticks(range(len(labels)), labels, **PLAIN_TEXT)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    return ax


def _swarm(ax: "Axes", why: Explanation) -> list[str]:
    """Points are coloured by the rank of the column's value. A category has none, and is grey."""
    shown = slice(None, None, -(-len(why.x) // _SHOWN_ROWS))
    encoding = why.encoding
    order = why.order()[:_SHOWN_COLUMNS]
    coloured = None
    for place, i in enumerate(order):
        values = why.values[shown, i]
        first = encoding.columns_of(why.names[i])[0]
        heights = place + np.random.default_rng(0).uniform(-0.3, 0.3, len(values))
        if first in encoding.levels():
            ax.scatter(values, heights, 6, "0.5")
            continue
        ranks = np.mean(sums_from_the_top(-why.x[shown, first], np.ones(len(values))), axis=0)
        coloured = ax.scatter(
            values, heights, 6, ranks / len(values), cmap="coolwarm", vmin=0, vmax=1
        )
    if coloured is not None:
        bar = ax.figure.colorbar(coloured, ax=ax, label="the column's value", aspect=40)
        bar.set_ticks([0, 1], labels=["low", "high"])
    ax.axvline(0, **GUIDE)
    return [why.names[i] for i in order]


def _waterfall(ax: "Axes", why: Explanation, row: int) -> list[str]:
    order = np.argsort(-np.abs(why.values[row]), kind="stable")
    shown = order[:_SHOWN_COLUMNS]
    rest = order[_SHOWN_COLUMNS:]
    labels = [f"{why.names[i]} = {_value(why, row, i)}" for i in shown]
    steps = why.values[row, shown]
    if len(rest):
        labels = [*labels, f"{len(rest):,} more"]
        steps = np.append(steps, why.values[row, rest].sum())
    ends = why.base + np.cumsum(steps)
    ax.use_sticky_edges = False
    ax.barh(range(len(steps)), steps, 0.7, ends - steps, color=np.where(steps > 0, "C3", "C0"))
    ax.axvline(why.base, **GUIDE)
    ax.axvline(ends[-1], color="k", linewidth=1)
    ax.set_title(f"from {number(why.base, 3)} on average to {number(ends[-1], 3)}")
    return labels


def _value(why: Explanation, row: int, column: int) -> str:
    """As the user would write it."""
    encoding = why.encoding
    features = encoding.columns_of(why.names[column])
    levels = encoding.levels()
    values = why.x[row, features]
    if features[0] in levels:
        return (levels[features[values.argmax()]] or "(empty)") if values.any() else "(unknown)"
    if values[1:].any():
        return "(empty)"
    label = encoding.label_at(features[0], values[0])
    return label if isinstance(label, str) else number(label)
