"""How far the samples of the populations and the tables differ in each feature."""

import numpy as np

from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import mean, ratio
from jaxuplift.arrays.values import Values
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import Inputs, inputs, placed, population_columns
from jaxuplift.data.tables import SeparateLabels

_ROUNDING = 1e-10  # of a variance: all that strata leave of a column that describes them
FEW_ROWS = 100  # a smaller sample's mean is too rough to show anything


def imbalance(data: SeparateLabels) -> dict[str, float]:
    """For each shared feature, the widest difference between samples, in standard deviations."""
    outcomes, names, count = (
        placed(data, "outcomes"),
        data.encoding.names,
        len(data.encoding.populations),
    )
    shared = np.array([i for i in data.encoding.shared_columns() if i < len(names)], int)
    origin = outcomes.x[:1, shared].astype(float)
    samples = [_sample_moments(outcomes, outcomes.x[:, shared] - origin, data.encoding)]
    if data.treatments is not None and not data.has_cells:
        rows = inputs(data, "treatments")
        samples.append(_sample_moments(rows, rows.x[:, : len(shared)] - origin, data.encoding))
    means, variances = map(np.concatenate, zip(*samples, strict=True))
    if not len(means):
        return {}
    # The second term keeps the ratio finite for a column that is constant within each sample.
    spread = np.sqrt(np.maximum(variances.mean(axis=0), 0) + 1e-6 * means.var(axis=0))
    # Columns of whole populations differ by their nature.
    described = population_columns(outcomes, count) & (count > 2)
    widest = zip(shared, ratio(np.ptp(means, axis=0), spread).tolist(), strict=True)
    return {names[i]: difference for i, difference in widest if not described[i]}


def _sample_moments(rows: Inputs, x: Values, encoding: Encoding) -> tuple[Values, Values]:
    """The means and variances of x in each population that is large enough, within any strata."""
    weight, count, strata = rows.weight[:, None], len(encoding.populations), rows.within(encoding)
    if strata.codes:
        within = strata.residuals(x)
        varies = mean(within**2, rows.weight) > _ROUNDING * mean(x**2, rows.weight)
        x = mean(x, rows.weight) + varies * within
    size, first, second = (
        group_sums(part, rows.population, count) for part in (weight, weight * x, weight * x**2)
    )
    large = (size[:, 0] >= FEW_ROWS) | (count == 2)
    means = ratio(first, size)[large]
    return means, ratio(second, size)[large] - means**2
