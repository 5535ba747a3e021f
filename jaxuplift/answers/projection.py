"""The best linear summary of the uplift."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.estimate import Results, by_treatment
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.arrays.linalg import gram, mean, normalised, ratio
from jaxuplift.data import checks
from jaxuplift.data.tables import SeparateLabels

_COLLINEAR = 1e-5  # an eigenvalue of the columns' correlations that float32 cannot tell from 0


def linear_projection(
    key: Array, data: SeparateLabels, on: Sequence[str] | str | None = None, *, level: float = 0.95
) -> Any:
    """The least-squares line through the uplift, as a dict of one `Estimate` per term.

    `on` names the features, and defaults to all. The keys are "intercept" and the encoding's
    names, with the first level of a category left out. Slopes are per unit of the column, or per
    day of a date. The uplift need not be linear: this is the line that is nearest to it over the
    target's rows. With several treatments, the result is a dict of those by treatment.

    >>> slope = ju.linear_projection(key, data, on=["x0", "x2"], level=0.99)["x0"]
    >>> slope.lower < 0.6 < slope.upper
    True
    """
    check_request("linear_projection", key, data, None, level)
    encoding, x = data.encoding, np.asarray(data.outcome_table().x)
    sources, levels, columns = encoding.sources(), encoding.levels(), []
    if on is None:
        on = [*dict.fromkeys(sources[: len(encoding.names)])]
    for feature in [on] if isinstance(on, str) else on:
        found = encoding.columns_of(feature)
        columns += found[1:] if found[0] in levels and sources[found[0]] == feature else found
    columns = list(dict.fromkeys(columns))
    names = [encoding.names[i] for i in columns]
    if "intercept" in names:
        raise ValueError('A feature is called "intercept", which the result needs. Rename it.')
    values = x[:, columns].astype(float) + np.array(encoding.origins())[columns]
    scores = row_scores("linear_projection", key, data)
    lines = [_project(scores, j, values, names, level) for j in range(len(encoding.treatments))]
    return by_treatment(encoding.treatments, lines)


def _project(
    scores: Scores, treatment: int, values: np.ndarray, names: list[str], level: float
) -> Results:
    every = np.ones(len(values))
    target, kept = scores.domain([treatment], every)
    weight = normalised(scores.mass * kept)
    centre = mean(values, weight)
    centred = values - centre
    spread = np.sqrt(weight @ centred**2) * (np.ptp(values[weight > 0], axis=0) > 0)
    standard = ratio(centred, spread)
    sizes, directions = np.linalg.eigh(gram(standard, weight, standard))
    if (tied := np.sum(directions[:, sizes < _COLLINEAR] ** 2, axis=1) > 1e-3).any():
        listed = checks.show(names[i] for i in np.flatnonzero(tied))
        raise ValueError(
            f"Among the {target}, {listed} are constant or collinear. Leave one out of on=."
        )
    # Each coefficient is the mean of the scores, weighted by one of these columns.
    slopes = standard @ (directions / sizes) @ directions.T / spread
    weights = np.column_stack([1 - slopes @ centre, slopes])
    gamma, strength = scores.gamma(treatment), scores.strength(treatment, every)
    coefficients = (weight * gamma.value) @ weights
    residual = gamma.plus(-coefficients[0] - values @ coefficients[1:])
    terms = (
        residual.times(column).plus(value + 0 * column)
        for column, value in zip(weights.T, coefficients, strict=True)
    )
    estimates = (scores.average(term, kept, target, level, strength).estimate for term in terms)
    return Results(zip(["intercept", *names], estimates, strict=True), "term")
