"""How well a cell's count tells its rate."""

import numpy as np

from jaxuplift.data import checks
from jaxuplift.numerics.groups import group_sums, row_codes
from jaxuplift.numerics.linalg import ratio
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.sums import Totals
from jaxuplift.reading.reports.values import is_whole
from jaxuplift.stages.rates.saved import segment_means

# A cell's own rate decides its variance only if it rests on well over this many people. Otherwise
# a chance rate of 0 would pass for an exact one.
_PEOPLE_FOR_A_VARIANCE = 30
# Per head. Spend in whole thousands stays far below this, and impressions or visits lie above.
_FEWEST_EVENTS = 0.1
_MATTERS = 0.02  # of the rates' variance: by that part, the wrong reading would move the uplift


def rate_variance(report: Cells, totals: Totals, population: np.ndarray, doses: bool) -> np.ndarray:
    people = totals.people[:, None]
    if report.noise is None:
        return np.zeros_like(totals.treated)
    rate = totals.treated / people
    added = totals.noise_variance[:, None] / people**2
    sampling = _sampling_variance(rate, people, added, population, doses)
    return added + (sampling * _counts_events(report, rate, sampling) if doses else sampling)


def _counts_events(report: Cells, rate: np.ndarray, poisson: np.ndarray) -> np.ndarray:
    """Whether each dose is a count. Poisson's variance would tie any other total to its unit."""
    assert report.noise is not None
    given = report.given[report.shown]
    noised = report.noise[report.shown] > 0
    whole = (is_whole(given) | noised[:, None]).all(axis=0)
    frequent = np.nansum(given, axis=0) >= _FEWEST_EVENTS * report.people[report.shown].sum()
    matters = poisson.mean(axis=0) > _MATTERS * rate.var(axis=0)
    unclear = np.flatnonzero(whole & ~frequent & matters)
    if unclear.size and not noised.any():
        raise ValueError(
            f"The totals of {checks.show(report.treatments[j] for j in unclear)} are so small for "
            "their people that they have two readings. If they are exact amounts, such as spend in "
            "thousands, pass them per head as rate=. If they count rare events in a sample, pass a "
            "column of their square roots as noise=."
        )
    return whole & frequent


def _sampling_variance(
    rate: np.ndarray, people: np.ndarray, added: np.ndarray, population: np.ndarray, doses: bool
) -> np.ndarray:
    """π(1 - π)/n, or a Poisson count's π/n for a dose.

    A cell's own estimate is unbiased but rough. So it leans on that of the cells of its size, which
    leans on that of all. One person shows no variance of a flag at all, and has no say in either.
    """
    kept = np.clip(rate, 0, np.inf if doses else 1)
    worth = 1 / (1 / people + 4 * added)  # the people whose exact count would be as precise
    per_person = kept
    freedom = worth
    if not doses:
        per_person = kept * (1 - kept) * people / np.maximum(people - 1, 1)
        freedom = worth * np.maximum(1 - 1 / people, 0)
    overall = ratio(np.sum(freedom * per_person, axis=0), freedom.sum())[None]
    if freedom.sum() < _PEOPLE_FOR_A_VARIANCE:
        overall = _leaning(overall, freedom.sum(), _within_populations(kept, population))
    alike = row_codes(np.floor(np.log2(people)))
    shown = group_sums(freedom, alike, len(alike))[alike]
    pooled = ratio(group_sums(freedom * per_person, alike, len(alike))[alike], shown)
    return _leaning(per_person, freedom, _leaning(pooled, shown, overall)) / people


def _leaning(measured: np.ndarray, freedom: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    trust = freedom / (freedom + _PEOPLE_FOR_A_VARIANCE)
    return trust * measured + (1 - trust) * pooled


def _within_populations(rate: np.ndarray, population: np.ndarray) -> np.ndarray:
    """The variance of the cells' rates within the populations, or else among them."""
    group = population if len(np.unique(population)) < len(population) else 0 * population
    left = rate - segment_means(rate, np.ones(len(rate)), row_codes(group[:, None]))
    return np.sum(left**2, axis=0) / max(len(rate) - len(np.unique(group)), 1)
