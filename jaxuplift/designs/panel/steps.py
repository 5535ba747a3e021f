"""Whether a running budget was changed in several regions at once, as in a test."""

import numpy as np

from jaxuplift.designs.panel.shocks import carried_forward
from jaxuplift.numerics.linalg import ratio

_FEWEST_PERIODS = 4  # which have three changes
_LONGEST_WINDOW = 7  # periods on each side of a step: a week of days
_MOST = 2.5  # times a region's usual amount, beyond which one period's spike counts no further
_NO_CHANGE = 1e-6  # of a squared relative change, in float32
# By chance, the largest of many mean squares of n values is within about exp(this / √n) of the
# third. Simulated budgets with no test seldom pass that, nor the second number if it is larger.
_BY_CHANCE = 4.2
_LEAST_RATIO = 1.7


def common_step(amounts: np.ndarray, is_listed: np.ndarray) -> int | None:
    """The period at which the regions' budgets moved apart far more than they do at others.

    A test has a start and perhaps an end, so the largest change is compared with the third. A
    budget that is set anew every month has many like them.
    """
    regions = np.sum(amounts.any(axis=1))
    periods = amounts.shape[1]
    if not regions or periods < _FEWEST_PERIODS:
        return None
    relative = carried_forward(amounts, is_listed)
    relative = ratio(relative, relative.mean(axis=1, keepdims=True))
    relative = np.minimum(ratio(relative, relative.mean(axis=0)), _MOST)
    sums = np.pad(np.cumsum(relative, axis=1), ((0, 0), (1, 0)))

    step = np.arange(1, periods)
    for window in range(1, min(max(periods // 8, 1), _LONGEST_WINDOW) + 1):
        before = np.minimum(window, step)
        after = np.minimum(window, periods - step)
        change = (sums[:, step + after] - sums[:, step]) / after
        change -= (sums[:, step] - sums[:, step - before]) / before
        spread = change.var(axis=0) / (1 / before + 1 / after)
        others = spread.copy()
        for _ in range(2):
            others[np.abs(step - step[others.argmax()]) < window] = 0
        by_chance = max(np.exp(_BY_CHANCE / np.sqrt(regions)), _LEAST_RATIO)
        if spread.max() > by_chance * others.max() + _NO_CHANGE:
            return int(step[spread.argmax()])
    return None
