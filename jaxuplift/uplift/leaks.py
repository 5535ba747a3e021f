"""A mean that the user supplies must follow from x alone, and not from the population."""

from collections.abc import Iterator

import numpy as np

from jaxuplift.arrays.linalg import ratio
from jaxuplift.arrays.values import Values
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.scaling import Columns

_EFFORT = Effort(kernel_steps=3, max_rules=3)  # whatever this misses only makes the test less sharp
_CLEAR = 3.5  # standard errors, which chance exceeds once in 2,000
_HARMFUL = 0.5  # of the estimate's standard error: a smaller bias leaves 92% coverage


def leak_doubts(
    argument: str,
    supplied: Values,
    residual: Values,
    lever: Values,
    rows: tuple[Columns, Values, Values],
) -> Iterator[str]:
    """Whether the part of a mean that x does not explain follows any column of the lever."""
    columns, weight, fold = rows
    beyond = supplied - regress(columns, supplied, 1.0, weight, fold, _EFFORT).held_out
    weights = weight[:, None] * lever
    bias = np.abs(beyond @ weights)
    clear, harmful = (ratio(bias, np.sqrt(part**2 @ weights**2)) for part in (beyond, residual))
    if np.any((clear > _CLEAR) & (harmful > _HARMFUL)):
        yield (
            f"{argument} differs between the populations at the same x, which biases the estimate. "
            "Predict from x alone, and shuffle the folds: on rows sorted by population, unshuffled "
            f"folds give the population away. Or leave out {argument}."
        )
