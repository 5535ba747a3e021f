"""A report that should have been passed as a panel."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import JOINT, in_order
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import ratio

_CHANCE = 0.001  # every answer is refused below this p-value, so chance must seldom reach it
_QUIET = 0.02  # of the rates' later variance among regions: with less, no test has begun
_FEWEST_REGIONS = 8  # for a regression across them


def refuse_hidden_periods(
    data: SeparateLabels, rate: np.ndarray, residual: np.ndarray, weight: np.ndarray
) -> None:
    """Refuse a report that is a panel, whose later rates predict its earlier outcomes.

    All are by outcome row. The test is the classical one, across the regions.
    """
    for name, period, region in _candidates(data):
        if any(_is_contradicted(period, region, column, residual, weight) for column in rate.T):
            raise ValueError(
                f"The report is a panel: its rates differ only at later values of {name}, yet the "
                "populations' outcomes follow those rates at the earlier values already. That "
                "difference would pass for uplift. Pass that column as period=, with the region "
                "alone as population=."
            )


def _candidates(data: SeparateLabels) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """What may be the period: a shared column, a stratum, or a part of a joint population."""
    rows = inputs(data, "outcomes")
    encoding = data.encoding
    population = np.asarray(rows.population)
    flags = encoding.categories()
    for i in encoding.shared_columns():
        if not any(i in category for category in flags):
            yield repr(encoding.sources()[i]), np.asarray(rows.x[:, i]), population
    for category in flags:
        if category[0] in encoding.shared_columns():
            yield (
                repr(encoding.sources()[category[0]]),
                np.argmax(rows.x[:, category], axis=1),
                population,
            )
    for j, stratum in enumerate(encoding.effective_strata()):
        assert rows.strata is not None
        yield repr(stratum.name), np.asarray(rows.strata[:, j]), population
    parts = [str(label).split(JOINT) for label in encoding.populations]
    if {*map(len, parts)} == {2}:
        first, second = (_ranks(category)[population] for category in zip(*parts, strict=True))
        yield "the population's second column", second, first
        yield "the population's first column", first, second


def _ranks(texts: Any) -> np.ndarray:
    labels = [int(text) if text.isdecimal() else text for text in texts]
    rank = {label: i for i, label in enumerate(in_order(labels))}
    return np.array([rank[label] for label in labels])


def _is_contradicted(
    period: np.ndarray,
    region: np.ndarray,
    rate: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
) -> bool:
    def means(values: np.ndarray, group: np.ndarray, rows: Any = True) -> np.ndarray:
        sums = group_sums(
            (weight * rows)[:, None] * np.c_[values, 1 + 0 * values], group, group.max() + 1
        )
        return np.where(sums[:, 1] > 0, ratio(sums[:, 0], sums[:, 1]), np.nan)

    period = np.unique(period, return_inverse=True)[1]
    apart = np.nan_to_num(rate - means(rate, period)[period])
    spread = np.nan_to_num(means(apart**2, period))
    earlier = period < np.argmax(spread > _QUIET * spread.max())
    x = means(apart, region, ~earlier)
    y = means(residual, region, earlier)
    both = ~np.isnan(x + y)
    # Where budgets follow size, a few large control regions may hide that among all regions.
    exposed = both & (x > np.min(x, where=both, initial=np.inf) + _QUIET * spread.max() ** 0.5)
    return any(_are_correlated(x[among], y[among]) for among in (both, exposed))


def _are_correlated(x: np.ndarray, y: np.ndarray) -> bool:
    if len(x) < _FEWEST_REGIONS:
        return False
    x = x - x.mean()
    y = y - y.mean()
    explained = ratio((x @ y) ** 2, x @ x)
    statistic = ratio(explained * (len(x) - 2), abs(y @ y - explained))
    return bool(special.fdtrc(1, len(x) - 2, statistic) < _CHANCE)
