"""A mean that the user supplies must follow from x alone, and not from the population."""

import numpy as np

from jaxuplift.data.inputs import inputs, population_columns
from jaxuplift.data.sampling import FOLDS, folds
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.columns import Columns, fit_columns
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.values import Values, as_columns
from jaxuplift.stages.effects import fixed_effects
from jaxuplift.stages.rates.curves import mix_of
from jaxuplift.stages.rows import LEVER_SEED

_EFFORT = Effort(kernel_steps=3, max_rules=3)  # whatever this misses only makes the test less sharp
_CLEAR = 3.5  # standard errors, which chance exceeds once in 2,000
_HARMFUL = 0.5  # of the estimate's standard error: a smaller bias leaves 92% coverage


def _leaks(
    supplied: Values, residual: Values, lever: Values, rows: tuple[Columns, Values, Values]
) -> bool:
    """Whether the part of a mean that x does not explain follows any column of the lever."""
    beyond = _beyond_x(supplied, rows)
    weights = rows[1][:, None] * lever
    bias = np.abs(beyond @ weights)
    clear, harmful = (ratio(bias, np.sqrt(part**2 @ weights**2)) for part in (beyond, residual))
    return bool(np.any((clear > _CLEAR) & (harmful > _HARMFUL)))


def leak_message(argument: str, consequence: str) -> str:
    return (
        f"{argument} differs between the populations at the same x, {consequence}. Predict from x "
        "alone, and shuffle the folds: on rows sorted by population, unshuffled folds give the "
        f"population away. Or leave out {argument}."
    )


def refuse_leak(
    argument: str,
    supplied: Values,
    residual: Values,
    lever: Values,
    rows: tuple[Columns, Values, Values],
) -> None:
    """Against the fitted lever, which also shows policies that differ only at some x."""
    if _leaks(supplied, residual, lever, rows):
        raise ValueError(leak_message(argument, "which would bias the estimate"))


def knows_the_population(data: SeparateLabels, name: str, mean: Values) -> bool:
    """Whether a mean for this table follows the populations' mean labels, beyond x."""
    rows = inputs(data, name)
    count = len(data.encoding.populations)
    described = population_columns(rows, count)
    columns = fit_columns(rows.x, rows.weight, described)[1]
    fixed = fixed_effects(columns.z, described, rows, data.encoding)
    given = columns.only(columns.nonlinear), rows.weight, folds(LEVER_SEED, data, name, FOLDS)
    by_rates = inputs(data, name if data.treatments is None else "treatments")
    overall = mix_of(by_rates._replace(label=as_columns(by_rates.label)), count).overall
    rates = fixed.residuals(overall[rows.population])
    lever = np.column_stack([_beyond_x(rate, given) for rate in rates.T])
    labels, means = (fixed.residuals(as_columns(np.asarray(v, float))) for v in (rows.label, mean))
    return any(_leaks(m, y - m, lever, given) for y, m in zip(labels.T, means.T, strict=True))


def _beyond_x(values: Values, rows: tuple[Columns, Values, Values]) -> Values:
    columns, weight, fold = rows
    return values - regress(columns, values, 1.0, weight, fold, _EFFORT).held_out
