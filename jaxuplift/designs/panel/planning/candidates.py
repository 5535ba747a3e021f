"""One planned test: the request checked, its regions chosen, and its promise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuplift.answers.geo_tests import GeoTest
from jaxuplift.data.estimate import critical_value
from jaxuplift.data.labels import Label
from jaxuplift.designs.panel.grid import FEWEST_CONTROLS
from jaxuplift.designs.panel.planning.backtests import PastOutcome, calibration
from jaxuplift.designs.panel.planning.forecast import forecast
from jaxuplift.designs.panel.planning.search import Wanted, best_set
from jaxuplift.designs.panel.shocks import carried_forward
from jaxuplift.numerics.linalg import normalised, ratio

FEWEST_TESTED = 2  # unless the user chooses it: a single region says next to nothing of the others


class Brief(NamedTuple):
    """What all the candidates share."""

    history: PastOutcome
    labels: tuple[Label, ...]
    included: np.ndarray
    excluded: np.ndarray
    tiers: Sequence[float]
    per_unit: float | None
    level: float
    power: float

    def wanted(self, share: float | None, count: int | None) -> Wanted:
        """Constraints that contradict each other are refused."""
        included = int(self.included.sum())
        fewest = max(1 if included else FEWEST_TESTED, len(self.tiers))
        most = min(np.sum(~self.excluded), len(self.labels) - FEWEST_CONTROLS)
        if count is not None and count < included:
            raise ValueError(f"regions={count}, but include= has {included} regions.")
        if count is not None and count < fewest:
            raise ValueError(
                f"regions={count} is too few: a test needs {FEWEST_TESTED}, and one for each of "
                "its tiers. To judge a single region, name it in include=."
            )
        if max(count or fewest, included) > most:
            raise ValueError(
                f"At most {max(most, 0)} of the {len(self.labels)} regions can be tested, and not "
                f"{max(count or fewest, included)}: {FEWEST_CONTROLS} must stay as controls, and "
                f"{self.excluded.sum()} are in exclude= or have no recent records."
            )
        return Wanted(share, count, self.included, self.excluded, fewest)

    def candidate(self, wanted: Wanted, length: int, rng: np.random.Generator) -> GeoTest:
        shares = self.history.shares()
        expected = forecast(*self.history, length)
        is_tested = best_set(expected, shares, wanted, rng)
        if wanted.miss(shares @ is_tested, is_tested.sum()):
            raise _no_such_set(wanted, shares, shares @ is_tested)

        multiples = calibration(self.history, wanted, length, self.level, rng)
        std_error, reach = np.multiply(multiples, expected.relative_error(is_tested)).tolist()
        significant = max(reach, critical_value(self.level) * std_error)
        detectable = float(significant + special.ndtri(self.power) * std_error)

        tested = [self.labels[r] for r in np.flatnonzero(is_tested)]
        sizes = np.abs(carried_forward(*self.history)[is_tested, -length:].sum(axis=1))
        tiers = _tiers_by_lot(sizes, self.tiers, rng)
        budget = spend = None
        if self.per_unit is not None:
            budget = float(detectable * sizes.sum() / self.per_unit)
            spend = dict(zip(tested, (budget * normalised(tiers * sizes)).tolist(), strict=True))
        return GeoTest(
            tested=tested,
            periods=length,
            share=float(shares @ is_tested),
            std_error=std_error,
            significant=float(significant),
            detectable=detectable,
            power=self.power,
            budget=budget,
            correlation=_correlation(self.history, is_tested),
            size=float(shares @ is_tested / is_tested.mean()),
            tiers=dict(zip(tested, tiers.tolist(), strict=True)),
            spend=spend,
        )


def _no_such_set(wanted: Wanted, shares: np.ndarray, nearest: float) -> ValueError:
    assert wanted.share is not None
    if shares @ wanted.included > wanted.share:
        cause = f"the regions of include= hold {shares @ wanted.included:.1%} already"
    elif shares @ ~wanted.excluded < wanted.share:
        cause = f"the regions outside exclude= hold only {shares @ ~wanted.excluded:.1%}"
    else:
        cause = (
            f"with at least {wanted.fewest} tested regions and {FEWEST_CONTROLS} controls, the "
            f"nearest holds {nearest:.1%}"
        )
    return ValueError(
        f"No set of regions has share={wanted.share:g} of the outcome: {cause}. Ask for another "
        "share, or for a number with regions=."
    )


def _tiers_by_lot(
    sizes: np.ndarray, tiers: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Regions of like size form blocks, and each block has every tier once."""
    blocks = np.tile(tiers, (-(-len(sizes) // len(tiers)), 1))
    by_rank = rng.permuted(blocks, axis=1).ravel()
    return by_rank[np.argsort(np.argsort(-sizes))]


def _correlation(history: PastOutcome, is_tested: np.ndarray) -> float:
    sums = np.stack([is_tested, ~is_tested]) @ carried_forward(*history)
    covariance = np.cov(sums)
    return float(ratio(covariance[0, 1], np.sqrt(covariance[0, 0] * covariance[1, 1])))
