"""A mean that the user supplies must follow from x alone, and not from the population."""

from collections.abc import Iterator

import numpy as np

from jaxuplift.arrays.linalg import ratio
from jaxuplift.arrays.values import Values, as_columns
from jaxuplift.data.inputs import inputs, population_columns
from jaxuplift.data.sampling import folds
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.scaling import Columns, fit_columns
from jaxuplift.lever.fixed_effects import fixed_effects
from jaxuplift.rates.curves import mix_of
from jaxuplift.uplift.rows import LEVER_SEED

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
    beyond, weights = _beyond_x(supplied, rows), rows[1][:, None] * lever
    bias = np.abs(beyond @ weights)
    clear, harmful = (ratio(bias, np.sqrt(part**2 @ weights**2)) for part in (beyond, residual))
    if np.any((clear > _CLEAR) & (harmful > _HARMFUL)):
        yield (
            f"{argument} differs between the populations at the same x, which biases the estimate. "
            "Predict from x alone, and shuffle the folds: on rows sorted by population, unshuffled "
            f"folds give the population away. Or leave out {argument}."
        )


def treatment_mean_doubts(data: SeparateLabels) -> Iterator[str]:
    """`leak_doubts` for any mean that the rates were fitted about."""
    table = data.treatments
    if table is None or table.mean is None or table.residualized:
        return
    rows, count = inputs(data, "treatments"), len(data.encoding.populations)
    columns = fit_columns(rows.x, rows.weight, described := population_columns(rows, count))[1]
    fixed = fixed_effects(columns.z, described, rows, data.encoding)
    given = (
        columns.only(columns.nonlinear),
        rows.weight,
        folds(LEVER_SEED, data, "treatments", FOLDS),
    )
    parts = as_columns(np.asarray(table.mean, float)), mix_of(rows, count).overall[rows.population]
    for label, supplied, rate in zip(
        rows.label.T, *(fixed.residuals(p).T for p in parts), strict=True
    ):
        residual, lever = fixed.residuals(label) - supplied, _beyond_x(rate, given)[:, None]
        yield from leak_doubts("treatment_mean", supplied, residual, lever, given)


def _beyond_x(values: Values, rows: tuple[Columns, Values, Values]) -> Values:
    columns, weight, fold = rows
    return values - regress(columns, values, 1.0, weight, fold, _EFFORT).held_out
