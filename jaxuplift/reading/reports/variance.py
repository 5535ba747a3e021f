"""How well a cell's count tells its rate."""

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.status import warn
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.sums import Totals
from jaxuplift.reading.reports.values import is_whole

# A cell's own rate decides its variance only if it rests on well over this many people. Otherwise
# a chance rate of 0 would pass for an exact one.
_PEOPLE_FOR_A_VARIANCE = 30
# Per head. Spend in whole thousands stays far below this, and impressions or visits lie above.
_FEWEST_EVENTS = 0.1
_MATTERS = 0.02  # of the rates' variance: by that part, the wrong reading would move the uplift


def rate_variance(report: Cells, totals: Totals, doses: bool) -> np.ndarray:
    people = totals.people[:, None]
    if report.noise is None:
        return np.zeros_like(totals.treated)
    rate, added = totals.treated / people, totals.noise_variance[:, None] / people**2
    sampling = _sampling_variance(rate, people, added, doses)
    return added + (sampling * _counts_events(report, rate, sampling) if doses else sampling)


def _counts_events(report: Cells, rate: np.ndarray, poisson: np.ndarray) -> np.ndarray:
    """Whether each dose is a count. Poisson's variance would tie any other total to its unit."""
    assert report.noise is not None
    given, noised = report.given[report.shown], report.noise[report.shown] > 0
    whole = (is_whole(given) | noised[:, None]).all(axis=0)
    frequent = np.nansum(given, axis=0) >= _FEWEST_EVENTS * report.people[report.shown].sum()
    matters = poisson.mean(axis=0) > _MATTERS * rate.var(axis=0)
    if (unclear := np.flatnonzero(whole & ~frequent & matters)).size and not noised.any():
        warn(
            f"The totals of {checks.show(report.treatments[j] for j in unclear)} are so small for "
            "their people that they are taken as exact amounts, such as spend in thousands. If "
            "they are, pass them per head as rate=. If they count rare events in a sample, pass a "
            "column of their square roots as noise=."
        )
    return whole & frequent


def _sampling_variance(
    rate: np.ndarray, people: np.ndarray, added: np.ndarray, doses: bool
) -> np.ndarray:
    """π(1 - π)/n, or a Poisson count's π/n for a dose."""
    kept = np.clip(rate, 0, np.inf if doses else 1)
    own = kept if doses else kept * (1 - kept) * people / np.maximum(people - 1, 1)
    worth = 1 / (1 / people + 4 * added)  # the people whose exact count would be as precise
    trust = worth / (worth + _PEOPLE_FOR_A_VARIANCE)
    pooled = np.sum(worth * own, axis=0) / worth.sum() if people.max() > 1 else kept.var(axis=0)
    return (trust * own + (1 - trust) * pooled) / people
