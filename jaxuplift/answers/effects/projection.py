"""The best linear summary of the uplift."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.scores.means import check_request, row_scores
from jaxuplift.answers.scores.rows import Domain, ScoredRows
from jaxuplift.answers.scores.terms import Term
from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Results, by_treatment
from jaxuplift.data.tables import Data
from jaxuplift.numerics.least_squares import ROUNDING, principal_axes
from jaxuplift.numerics.linalg import gram, mean, ratio
from jaxuplift.numerics.values import Values


def linear_projection(
    key: Array, data: Data, on: Sequence[str] | str | None = None, *, level: float = 0.95
) -> Any:
    """The least-squares line through the uplift, as a dict of one `Estimate` per term.

    `on` names the features, and defaults to all. The keys are "intercept" and the encoding's
    names, with the first level of a category left out. Slopes are per unit of the column, or per
    day of a date. The uplift need not be linear: this is the line that is nearest to it over the
    target's rows.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        on: the names of the features.
        level: the coverage of the intervals.

    Returns:
        A dict of `Estimate`s by term. With several treatments, a dict of those.

    >>> slope = ju.linear_projection(key, data, on=["x0", "x2"], level=0.99)["x0"]
    >>> slope.lower < 0.6 < slope.upper
    True
    """
    check_request("linear_projection", key, data, None, level)
    encoding = data.encoding
    columns = _columns_on(on, encoding)
    names = [encoding.names[i] for i in columns]
    if "intercept" in names:
        raise ValueError('A feature is called "intercept", which the result needs. Rename it.')
    scores = row_scores("linear_projection", key, data)
    features = _Features(columns, np.array(encoding.origins())[columns])
    domains = [scores.domain([j]) for j in scores.treatments()]
    # The columns are measured from near their means, where their products do not cancel.
    sample = scores.source.sample
    origins = [mean(features.at(sample), sample.mass * domain.kept(sample)) for domain in domains]

    def gram_of(scored: ScoredRows, j: int) -> Values:
        gamma = scored.gamma(j).value
        design = np.column_stack([np.ones(len(gamma)), features.at(scored) - origins[j], gamma])
        return gram(design, scored.mass * domains[j].kept(scored), design)

    grams = scores.source.sum(lambda scored: [gram_of(scored, j) for j in range(len(domains))])
    lines = [_line(sums, origins[j], names, domains[j]) for j, sums in enumerate(grams)]

    def terms(scored: ScoredRows) -> Iterator[Term]:
        for line in lines:
            yield from line.terms(scored, features.at(scored))

    estimates = (measured.estimate for measured in scores.measured(terms, level))
    headings = ["intercept", *names]
    results = [
        Results(zip(headings, islice(estimates, len(headings)), strict=True), "term") for _ in lines
    ]
    return by_treatment(encoding.treatments, results)


def _columns_on(on: Sequence[str] | str | None, encoding: Encoding) -> list[int]:
    sources = encoding.sources()
    levels = encoding.levels()
    if on is None:
        on = [*dict.fromkeys(sources[: len(encoding.names)])]
    chosen = []
    for feature in [on] if isinstance(on, str) else on:
        columns = encoding.columns_of(feature)
        is_category = columns[0] in levels and sources[columns[0]] == feature
        chosen += columns[1:] if is_category else columns
    return list(dict.fromkeys(chosen))


class _Features(NamedTuple):
    columns: list[int]
    origins: Values  # what the encoding has taken from each

    def at(self, scored: ScoredRows) -> Values:
        return scored.rows.table.x[:, self.columns].astype(float) + self.origins


class _Line(NamedTuple):
    domain: Domain
    centre: Values  # the columns' means
    solver: Values  # the inverse of their covariance
    average: Values
    slopes: Values

    def terms(self, scored: ScoredRows, values: Values) -> Iterator[Term]:
        """Each coefficient is the mean of the scores, weighted by a combination of the columns."""
        (treatment,) = self.domain.treatments
        centred = values - self.centre
        residual = scored.gamma(treatment).plus(-self.average - centred @ self.slopes)
        on_slopes = centred @ self.solver
        weights = [1 - on_slopes @ self.centre, *on_slopes.T]
        coefficients = [self.average - self.centre @ self.slopes, *self.slopes]
        for weight, value in zip(weights, coefficients, strict=True):
            yield self.domain.term(scored, residual.times(weight).plus(value + 0 * weight))


def _line(sums: Values, origin: Values, names: list[str], domain: Domain) -> _Line:
    """From the Gram matrix of 1, the columns less their `origin`, and the score."""
    means = sums[0, 1:] / sums[0, 0]
    covariance = sums[1:, 1:] / sums[0, 0] - np.outer(means, means)
    variance = np.diag(covariance)[:-1]
    spread = np.sqrt(variance * (variance > ROUNDING**2 * np.diag(sums)[1:-1] / sums[0, 0]))
    axes = principal_axes(ratio(covariance[:-1, :-1], np.outer(spread, spread)), ROUNDING)
    tied = np.sum(axes.directions[:, axes.lengths == 0] ** 2, axis=1) > 1e-3
    if tied.any():
        listed = checks.show(names[i] for i in np.flatnonzero(tied))
        raise ValueError(
            f"Among the {domain.target}, {listed} are constant or collinear. Leave one out of on=."
        )
    solver = np.asarray(axes.inverse()) / np.outer(spread, spread)
    return _Line(domain, origin + means[:-1], solver, means[-1], solver @ covariance[:-1, -1])
