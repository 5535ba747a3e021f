"""Categorical columns whose levels are too thin for a regression to adjust for.

The lever's centring and the baseline each shrink a level's mean, and leave a part of it. Those
parts multiply to the *regularisation bias* of an estimate (Chernozhukov et al., 2018). With k
levels in which the populations differ and n rows, it can reach about k / (3√n) standard errors.
"""

from collections.abc import Iterator

import numpy as np

from jaxuplift.arrays.linalg import normalised, ratio
from jaxuplift.arrays.matrices import line_basis, without
from jaxuplift.arrays.values import Values
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import Inputs
from jaxuplift.uplift.rows import ResidualizedRows

_MOST_LEVELS = 1.5  # times √n: a bias of half a standard error, at which 95% intervals cover 92%
_DIFFER = 2.5  # standard errors: chance gives that in under 1% of columns, and a miss is silent


def thin_levels(rows: ResidualizedRows, outcomes: Inputs, encoding: Encoding) -> Iterator[str]:
    """The flags of whole populations are left out, since they are adjusted for exactly."""
    columns = [flags for flags in encoding.categories() if rows.columns.nonlinear[flags].any()]
    count = np.count_nonzero(rows.weight)
    # A sample leaves a sample's bias, beside the standard error of its whole table.
    in_table = count if outcomes.copies is None else float((rows.weight > 0) @ outcomes.copies)
    most = _MOST_LEVELS * count / np.sqrt(max(in_table, 1))
    if sum(map(len, columns)) <= most:
        return
    weight = normalised(np.asarray(rows.weight, float))
    # Levels may differ only through a number, such as their customers' age, which is soon learned.
    numbers = np.delete(rows.columns.z, np.concatenate(columns), axis=1).astype(float)
    lever = without(line_basis(numbers, weight), rows.row_rates.apart(), weight)
    thin = [own for own in columns if between_levels(outcomes.x[:, own], lever, weight) > _DIFFER]
    if (levels := sum(map(len, thin))) > most:
        names = checks.show(encoding.sources()[flags[0]] for flags in thin)
        yield (
            f"The populations differ in the column(s) {names}, whose {levels:,} levels are too "
            f"many for a regression on {count:,} outcome rows to adjust for. If they also move the "
            "outcome, the answer is biased. Pass those columns as strata=, or merge levels."
        )


def between_levels(flags: Values, values: Values, weight: Values) -> float:
    """By how many standard errors the products of two rows of one level exceed 0, in any column.

    That is Zheng's (1996) test for a mean of 0 in every level. It allows for uneven variances.
    """
    pulls, size = weight[:, None] * values, (weight @ flags)[:, None]
    first, second, fourth = (flags.T @ pulls**power for power in (1, 2, 4))
    products = ratio(first**2 - second, size).sum(axis=0)
    variance = 2 * ratio(np.maximum(second**2 - fourth, 0), size**2).sum(axis=0)
    return float(ratio(products, np.sqrt(variance)).max())
