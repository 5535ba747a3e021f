"""Residual labels for the paper's estimators."""

import dataclasses

from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.tables import LeverLabels, SeparateLabels, check_complete
from jaxuplift.numerics.least_squares import eigenpairs
from jaxuplift.numerics.linalg import dot, gram, mean, normalised, ratio
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import local, xp
from jaxuplift.paper.two_populations import with_residual_labels
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.rows import FEWEST_ROWS, ResidualizedRows
from jaxuplift.uplift.sources import residualized_rows

_LEAST_LEVER = 1e-4  # of the largest variance: a weaker direction of the levers is noise


def residualize(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Replace the paper's labels by residual ones, which carry far less noise.

    Each table is regressed on x alone, out of fold. With ỹ, t̃ and s̃ the residuals of the labels and
    of the population's sign, and v(x) the variance of that sign,

        z = s̃·ỹ / v(x),    w = 2·s̃·t̃ / v(x).

    The result is accepted wherever data is, and with two populations it may hold just one table.
    With more populations or treatments, cells or fitted rates, the lever takes the place of s̃/v.

    >>> ju.residualize(key, data).outcomes.residualized
    True
    """
    check_complete(data, FEWEST_ROWS)
    if data.is_papers_case:
        return with_residual_labels(key, data)
    rows = residualized_rows(key, data)
    if not is_transformed((key, data)):
        warn_of_doubts(rows, data)
    return dataclasses.replace(_on_lever(rows, data), fitted=data.fitted)


def _on_lever(rows: ResidualizedRows, data: SeparateLabels) -> SeparateLabels:
    lever = rows.lever.value
    scale = ratio(1.0, xp.sqrt(mean(lever**2, rows.weight)))[None]
    values, vectors = eigenpairs(gram(lever * scale, normalised(rows.weight), lever * scale))
    sizes = xp.sqrt(xp.where(values > _LEAST_LEVER * values[-1], values, 0))
    whitened = rows.corrected().along((dot(ratio(vectors, sizes[None]), vectors.T) * scale)[None])
    levers = LeverLabels(*map(checks.on_device, (lever, whitened.lever, whitened.response())))
    baseline = checks.on_device(local(data.outcome_table().label) - rows.label)
    return data.with_fields("outcomes", mean=baseline, levers=levers)
