"""A shop's customers by region and week, and a platform's report: problems that need `period=`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.scenarios.pairs import Field
from jaxuplift.scenarios.strata import FEATURES, MANY_ROWS, TEST_ROWS, Columns, usual_uplift

_PEOPLE = 100_000  # in each cell of a report of counts


class PanelDraw(NamedTuple):
    """Two tables as columns for a pandas or Polars `DataFrame`, and the truth behind them."""

    outcomes: Columns
    report: Columns
    cells: dict[str, str]  # the other arguments of `cells`
    roles: dict[str, Any]  # and of `from_frames`
    x_test: np.ndarray
    uplift_test: np.ndarray
    average: float  # of the uplift, over the outcome table's distribution
    total: float  # what the treatment added to the sum of the outcome rows


@dataclass(frozen=True)
class Panel:
    """The campaign goes where sales are high anyway. Regions feel the season in proportion to their
    level, and have shocks that last for weeks."""

    regions: int
    weeks: int
    rows: int
    launches: tuple[
        int, ...
    ] = ()  # the first weeks of equal groups; with none, a dose is always on
    treated: float = 1 / 3  # the share of regions that launch at all
    growth: float = 0.0  # of the effect with each week, as a part of the first week's
    drift: float = 0.0  # of those regions' outcomes in each week, which breaks the assumptions
    uplift: Field = usual_uplift

    def draw(self, seed: int, scale: float = 1.0) -> PanelDraw:
        rng = np.random.default_rng(seed)
        week = np.arange(self.weeks)
        shape = self.regions, self.weeks
        level = rng.normal(size=(self.regions, 1))
        season = np.sin(week / 4) + week / self.weeks
        lasting = np.linalg.cholesky(0.7 ** np.abs(week[:, None] - week))
        regional = level + season * (1 + 0.2 * level) + 0.15 * rng.normal(size=shape) @ lasting.T
        if self.launches:
            ranking = np.argsort(-level[:, 0] - rng.normal(size=self.regions))
            chosen = ranking[: int(self.treated * self.regions)]
            launch = np.full((self.regions, 1), self.weeks)
            launch[rng.permutation(chosen), 0] = np.resize(self.launches, len(chosen))
            rate = (week >= launch) * rng.uniform(0.5, 0.9, (self.regions, 1))
            power = 1 + self.growth * np.maximum(week - launch, 0)
            regional[chosen] += self.drift * week
        else:
            rate = np.exp(0.3 * level + 0.3 * season + 0.4 * rng.normal(size=shape))
            power = np.ones(shape)

        def people(rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            region, when = np.divmod(rng.permutation(rows) % rate.size, self.weeks)
            x = rng.normal(size=(rows, len(FEATURES)))
            x[:, -1] += 0.3 * level[region, 0]
            return x, region, when

        x, region, when = people(int(self.rows * scale))
        chance = rate[region, when]
        t = rng.random(len(x)) < chance if self.launches else rng.poisson(chance)
        effect = t * power[region, when] * self.uplift(x)
        baseline = 3 + np.sin(2 * x[:, 0]) + 1.5 * x[:, -1]
        y = baseline + regional[region, when] + 0.3 * season[when] * x[:, 1] + effect
        y = y + rng.normal(size=len(x))

        cells = np.indices(shape).reshape(2, -1)
        report: Columns = {"region": cells[0], "week": cells[1]}
        if self.launches:
            report["reached"] = rng.binomial(_PEOPLE, rate).ravel()
            report["people"] = np.full(rate.size, _PEOPLE)
        else:
            report["spend"] = rate.ravel()
        roles = {"outcome": "y", "population": "region", "period": "week", "rows": "fixed"}
        # Where the effect grows, the uplift is that of the weeks that were treated.
        many = people(MANY_ROWS)[0]
        typical = np.average(power, weights=rate)
        return PanelDraw(
            dict(zip(FEATURES, x.T, strict=True)) | {"region": region, "week": when, "y": y},
            report,
            {"count": "reached", "out_of": "people"} if self.launches else {"rate": "spend"},
            roles | {"extra_features": FEATURES},
            many[:TEST_ROWS],
            typical * self.uplift(many[:TEST_ROWS]),
            typical * self.uplift(many).mean(),
            effect.sum(),
        )


PANELS = {
    "campaign": Panel(60, 26, 80_000, launches=(18,)),
    # Two-way fixed effects use the early regions as controls for the late ones, and fall short.
    "rollout": Panel(60, 26, 80_000, launches=(6, 12, 18), treated=0.75, growth=0.1),
    # The budget follows both the region and the season.
    "always_on": Panel(100, 52, 80_000),
}
