"""The search for the set of tested regions with the smallest relative error.

With a region's membership relaxed to a fraction, the variance is convex. So the method of Frank and
Wolfe comes near the best set in time that is linear in the regions. Random swaps then finish it.
"""

from typing import NamedTuple

import numpy as np

from jaxuplift.designs.panel.grid import FEWEST_CONTROLS
from jaxuplift.designs.panel.planning.forecast import Forecast
from jaxuplift.numerics.linalg import or_one

SHARE_TOLERANCE = 0.1  # as a part of the share. Regions are lumps, so few sets hold it exactly
_RELAXED_STEPS = 20
_MOVES = 256  # that are tried at once, of which the best is taken
_MOST_ROUNDS = 60
_PATIENCE = 4  # rounds with no gain, after which the search ends


class Wanted(NamedTuple):
    """A `share` of the outcome or a number of `regions`, and the constraints on the set."""

    share: float | None
    regions: int | None
    included: np.ndarray
    excluded: np.ndarray
    fewest: int

    def is_free(self) -> np.ndarray:
        return ~(self.included | self.excluded)

    def among(self, regions: np.ndarray) -> "Wanted":
        return self._replace(included=self.included[regions], excluded=self.excluded[regions])

    def miss(self, share: np.ndarray, count: np.ndarray) -> np.ndarray:
        """How far sets of these sizes are from being allowed, or 0."""
        if self.share is None:
            return np.abs(count - self.regions)
        most = len(self.included) - FEWEST_CONTROLS
        off = np.maximum(np.abs(share / self.share - 1) - SHARE_TOLERANCE, 0)
        return off + np.maximum(self.fewest - count, 0) + np.maximum(count - most, 0)


def best_set(
    forecast: Forecast, shares: np.ndarray, wanted: Wanted, rng: np.random.Generator
) -> np.ndarray:
    """Whether each region is tested. If no set is allowed, it is the nearest that was found."""
    if not wanted.is_free().any():
        return wanted.included.copy()
    membership = _filled(rng.permutation(len(shares)), shares, wanted) / 2 + wanted.included / 2
    for step in range(_RELAXED_STEPS):
        order = np.argsort(_marginal_costs(forecast, shares, wanted, membership))
        membership += (_filled(order, shares, wanted) - membership) * 2 / (step + 3)
    is_tested = _filled(np.argsort(-membership, kind="stable"), shares, wanted)
    return _after_swaps(forecast, shares, wanted, is_tested, rng)


def _filled(order: np.ndarray, shares: np.ndarray, wanted: Wanted) -> np.ndarray:
    """The included regions, and then the free ones in this order, as far as they fit."""
    is_tested = wanted.included.copy()
    order = order[wanted.is_free()[order]]
    if wanted.regions is not None:
        is_tested[order[: max(wanted.regions - is_tested.sum(), 0)]] = True
        return is_tested
    room = wanted.share - shares @ is_tested
    most = len(shares) - FEWEST_CONTROLS
    while len(order := order[shares[order] <= room]) and is_tested.sum() < most:
        fitting = np.searchsorted(np.cumsum(shares[order]), room, "right")
        taken, order = np.split(order, [min(fitting, most - is_tested.sum())])
        is_tested[taken] = True
        room -= shares[taken].sum()
    return is_tested


def _marginal_costs(
    forecast: Forecast, shares: np.ndarray, wanted: Wanted, membership: np.ndarray
) -> np.ndarray:
    """What each region adds to the variance, beside what it adds to the tested outcome."""
    slopes = np.linalg.solve(forecast.information(1 - membership), membership @ forecast.traits)
    gradient = (forecast.variance + forecast.traits @ slopes) ** 2 / forecast.variance
    if wanted.regions is None:
        return np.divide(gradient, shares, out=np.full(len(shares), np.inf), where=shares > 0)
    return gradient * (shares @ membership) - 2 * forecast.total_variance(membership) * shares


def _after_swaps(
    forecast: Forecast,
    shares: np.ndarray,
    wanted: Wanted,
    is_tested: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """A move takes up to two regions out, and puts up to two in. The first move is to stay."""
    is_free = wanted.is_free()
    idle_rounds = 0
    for _ in range(_MOST_ROUNDS):
        region, sign = _random_moves(is_free & is_tested, is_free & ~is_tested, wanted, rng)
        share = shares @ is_tested + np.sum(sign * shares[region], axis=1)
        miss = wanted.miss(share, is_tested.sum() + sign.sum(axis=1))
        kept = np.flatnonzero(miss == miss.min())
        # A set gains nothing from lying at the upper end of the shares that are allowed.
        size = share[kept] ** (2 if wanted.share is None else 1)
        errors = _variances_after(forecast, is_tested, region[kept], sign[kept]) / or_one(size)
        best = kept[np.argmin(errors)]
        is_tested[region[best][sign[best] != 0]] ^= True
        idle_rounds = 0 if sign[best].any() or miss[best] else idle_rounds + 1
        if idle_rounds == _PATIENCE:
            break
    return is_tested


def _random_moves(
    may_leave: np.ndarray, may_join: np.ndarray, wanted: Wanted, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Moves by four regions, and for each of those -1 to leave, 1 to join or 0 to stay."""
    regions = []
    signs = []
    for marks, sign in (may_leave, -1), (may_join, 1):
        pair = rng.choice(np.flatnonzero(marks) if marks.any() else 1, (_MOVES, 2))
        number = 1 if wanted.share is None else rng.choice([0, 1, 1, 2], (_MOVES, 1))
        moves = marks[pair] & (np.arange(2) < number)
        moves[:, 1] &= pair[:, 0] != pair[:, 1]
        moves[0] = False
        regions.append(pair)
        signs.append(sign * moves)
    return np.hstack(regions), np.hstack(signs)


def _variances_after(
    forecast: Forecast, is_tested: np.ndarray, region: np.ndarray, sign: np.ndarray
) -> np.ndarray:
    """`Forecast.total_variance` after each move, from the changes alone."""
    traits = forecast.traits[region]
    variance = forecast.variance[region]
    tested = is_tested @ forecast.traits + np.einsum("mr,mra->ma", sign, traits)
    lost = (traits * (sign / variance)[:, :, None]).swapaxes(1, 2) @ traits
    slopes = np.linalg.solve(forecast.information(~is_tested) - lost, tested[:, :, None])[:, :, 0]
    own = is_tested @ forecast.variance + np.sum(sign * variance, axis=1)
    return own + np.sum(tested * slopes, axis=1)
