"""How well a cell's count tells its rate."""

import numpy as np

from jaxuplift.reading.reports.sums import Totals

# A cell's own rate decides its variance only if it rests on well over this many people. Otherwise
# a chance rate of 0 would pass for an exact one.
_PEOPLE_FOR_A_VARIANCE = 30


def rate_variance(totals: Totals, doses: bool) -> np.ndarray:
    people = totals.people[:, None]
    added = totals.noise_variance[:, None] / people**2
    return _sampling_variance(totals.treated / people, people, added, doses) + added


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
