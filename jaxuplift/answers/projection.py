"""The best linear summary of the uplift."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.average import check_request
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.terms import Term
from jaxuplift.data import checks
from jaxuplift.data.estimate import Results, by_treatment
from jaxuplift.data.large import Data
from jaxuplift.numerics.least_squares import ROUNDING, principal_axes
from jaxuplift.numerics.linalg import gram, mean, ratio


def linear_projection(
    key: Array, data: Data, on: Sequence[str] | str | None = None, *, level: float = 0.95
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
    encoding = data.encoding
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
    scores, treatments = row_scores("linear_projection", key, data), range(len(encoding.treatments))
    # The columns are measured from near their means, where their products do not cancel.
    centres = [
        mean(_values(scores, columns), scores.mass * scores.domain([j])[1]) for j in treatments
    ]

    def grams(scores: Scores) -> Iterator[np.ndarray]:
        for j, centre in enumerate(centres):
            centred, gamma = _values(scores, columns) - centre, scores.gamma(j).value
            design = np.column_stack([np.ones(len(gamma)), centred, gamma])
            yield gram(design, scores.mass * scores.domain([j])[1], design)

    lines = [
        _line(matrix, centres[j], names, scores.domain([j])[0])
        for j, matrix in enumerate(scores.total(lambda scores: [*grams(scores)]))
    ]

    def terms(scores: Scores) -> Iterator[Term]:
        for j, line in enumerate(lines):
            yield from line.terms(scores, j, _values(scores, columns))

    estimates = (found.estimate for found in scores.measured(terms, level))
    headings = ["intercept", *names]
    results = [
        Results(zip(headings, islice(estimates, len(headings)), strict=True), "term") for _ in lines
    ]
    return by_treatment(encoding.treatments, results)


def _values(scores: Scores, columns: list[int]) -> np.ndarray:
    x, origins = np.asarray(scores.data.outcome_table().x), np.array(scores.data.encoding.origins())
    return x[:, columns].astype(float) + origins[columns]


class _Line(NamedTuple):
    centre: np.ndarray  # the columns' means
    solver: np.ndarray  # the inverse of their covariance
    average: float
    slopes: np.ndarray

    def terms(self, scores: Scores, treatment: int, values: np.ndarray) -> Iterator[Term]:
        """Each coefficient is the mean of the scores, weighted by a combination of the columns."""
        target, kept = scores.domain([treatment])
        centred, strength = values - self.centre, float(scores.fitted.rows.strength[treatment])
        residual = scores.gamma(treatment).plus(-self.average - centred @ self.slopes)
        on_slopes = centred @ self.solver
        weights = [1 - on_slopes @ self.centre, *on_slopes.T]
        coefficients = [self.average - self.centre @ self.slopes, *self.slopes]
        for weight, value in zip(weights, coefficients, strict=True):
            yield Term(residual.times(weight).plus(value + 0 * weight), kept, target, strength)


def _line(sums: np.ndarray, origin: np.ndarray, names: list[str], target: str) -> _Line:
    """From the Gram matrix of 1, the columns less their `origin`, and the score."""
    means = sums[0, 1:] / sums[0, 0]
    covariance = sums[1:, 1:] / sums[0, 0] - np.outer(means, means)
    variance = np.diag(covariance)[:-1]
    spread = np.sqrt(variance * (variance > ROUNDING**2 * np.diag(sums)[1:-1] / sums[0, 0]))
    axes = principal_axes(ratio(covariance[:-1, :-1], np.outer(spread, spread)), ROUNDING)
    if (tied := np.sum(axes.directions[:, axes.lengths == 0] ** 2, axis=1) > 1e-3).any():
        listed = checks.show(names[i] for i in np.flatnonzero(tied))
        raise ValueError(
            f"Among the {target}, {listed} are constant or collinear. Leave one out of on=."
        )
    solver = np.asarray(axes.inverse()) / np.outer(spread, spread)
    return _Line(origin + means[:-1], solver, means[-1], solver @ covariance[:-1, -1])
