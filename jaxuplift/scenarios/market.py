"""A market to try a geo test in: the usual export of `date, geo, sales, cost`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

_HISTORY, _FLIGHT, _COOLDOWN = 112, 28, 7  # days
_DELAY = np.array([0.6, 0.2, 0.1, 0.06, 0.04])  # the parts of an effect, from the day of the spend


@dataclass(frozen=True)
class Market:
    """Daily sales in regions of uneven size, with a week, a trend and shocks that some share.

    A spend of d for each household and day adds 0.12·log(1 + d / 0.02) to each household's sales,
    of which 40% come in the next four days. So the first unit returns 6, and later ones less.
    """

    regions: int = 80
    seed: int = 0

    @property
    def households(self) -> dict[str, float]:
        sizes = np.random.default_rng([self.seed, 0]).lognormal(0, 0.6, self.regions)
        return {f"G{r + 1:02}": float(np.round(20_000 * size)) for r, size in enumerate(sizes)}

    def history(self) -> dict[str, np.ndarray]:
        """Sixteen weeks with no campaign."""
        return self._export({}, _HISTORY)

    def after(self, spend: Mapping[str, float]) -> dict[str, np.ndarray]:
        """The history, four weeks in which each region spends its amount, and a week more."""
        return self._export(spend, _HISTORY + _FLIGHT + _COOLDOWN)

    def _export(self, spend: Mapping[str, float], days: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.seed, 1])
        day = np.arange(_HISTORY + _FLIGHT + _COOLDOWN)
        names, sizes = map(np.array, zip(*self.households.items(), strict=True))
        lasting = np.linalg.cholesky(0.7 ** np.abs(day[:, None] - day))
        shared = rng.normal(size=(self.regions, 3)) @ rng.normal(size=(3, len(day)))
        shocks = (0.02 * shared + 0.03 * rng.normal(size=shared.shape)) @ lasting.T
        season = 0.15 * np.sin(2 * np.pi * day / 7) + day / 1500
        usual = rng.lognormal(0.4, 0.15, (self.regions, 1)) * np.exp(season + shocks)

        in_flight = (day >= _HISTORY) & (day < _HISTORY + _FLIGHT)
        cost = np.outer([spend.get(name, 0) / _FLIGHT for name in names], in_flight)
        effect = 0.12 * np.log1p(cost / sizes[:, None] / 0.02)
        added = np.array([np.convolve(row, _DELAY)[: len(day)] for row in effect])
        sales = sizes[:, None] * (usual + added)

        when, region = np.indices((days, self.regions)).reshape(2, -1)
        return {
            "date": np.datetime64("2026-01-05") + when.astype("timedelta64[D]"),
            "geo": names[region],
            "sales": sales[region, when].round(2),
            "cost": cost[region, when].round(2),
        }
