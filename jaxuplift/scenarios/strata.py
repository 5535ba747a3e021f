"""Judges within courts, and lotteries within cohorts: problems that need `strata=`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from jaxuplift.scenarios.pairs import Field

Columns = dict[str, np.ndarray]
FEATURES = ["x0", "x1", "x2", "x3", "x4"]
TEST_ROWS = 4000
MANY_ROWS = 200_000


class DesignDraw(NamedTuple):
    """Two tables as columns for a pandas or Polars `DataFrame`, and the truth behind them."""

    outcomes: Columns
    treatments: Columns
    roles: dict[str, Any]  # the other arguments of `from_frames`
    x_test: np.ndarray
    uplift_test: np.ndarray
    average: float  # of the uplift, over the outcome table's distribution


def usual_uplift(x: np.ndarray) -> np.ndarray:
    return 0.5 + np.tanh(x[:, 0]) + 0.6 * (x[:, 2] > 0.5)


@dataclass(frozen=True)
class Courts:
    """Cases go to judges at random within a court. Strict courts also have other outcomes."""

    courts: int
    judges: int  # in each court
    rows: tuple[int, int]
    years: int = 1  # more than one makes a second stratum, which cuts across the courts
    lottery: bool = False  # the same two "judges" everywhere, drawn with each court's own chance
    uplift: Field = usual_uplift

    def draw(self, seed: int, scale: float = 1.0) -> DesignDraw:
        rng = np.random.default_rng(seed)
        strict = rng.normal(size=self.courts)
        trend = np.linspace(-0.5, 0.5, self.years)
        of_court = 0.8 * strict + 0.6 * rng.normal(size=self.courts)
        lenient = 1.1 * rng.normal(size=(self.courts, self.judges))
        if self.lottery:
            lenient = np.tile([-1.5, 1.5], (self.courts, 1))

        def people(rows: int) -> tuple[Columns, np.ndarray, np.ndarray, np.ndarray]:
            seat = rng.permutation(rows) % (self.courts * self.judges)
            court, judge = np.divmod(seat, self.judges)
            year = rng.integers(self.years, size=rows)
            if self.lottery:
                judge = 1 * (rng.random(rows) < expit(strict[court]))
            x = rng.normal(size=(rows, len(FEATURES)))
            x[:, -1] += 0.4 * strict[court]
            rate = expit(0.7 * strict[court] + lenient[court, judge] + trend[year] + 0.5 * x[:, 1])
            t = 1.0 * (rng.random(rows) < rate)
            baseline = 3 + np.sin(2 * x[:, 0]) + 1.5 * x[:, -1]
            untreated = baseline + of_court[court] * (1 + 0.3 * x[:, 0]) + 2 * trend[year]
            labels = {"judge": judge if self.lottery else seat, "court": court, "year": year}
            columns = dict(zip(FEATURES, x.T, strict=True)) | labels
            return columns, x, t, untreated + rng.normal(size=rows)

        (first, x, t, untreated), (second, _, given, _) = (
            people(int(n * scale)) for n in self.rows
        )
        many = people(MANY_ROWS)[1]
        roles: dict[str, Any] = {"outcome": "y", "treatment": "t", "population": "judge"}
        roles |= {"features": FEATURES, "strata": ["court", "year"] if self.years > 1 else "court"}
        return DesignDraw(
            first | {"y": untreated + t * self.uplift(x)},
            second | {"t": given},
            roles,
            many[:TEST_ROWS],
            self.uplift(many[:TEST_ROWS]),
            self.uplift(many).mean(),
        )


STRATA = {
    "courts": Courts(25, 8, (40_000, 40_000)),
    # Twelve treatment rows to an examiner, and years that cut across the units.
    "examiners": Courts(300, 10, (60_000, 36_000), years=6),
    "lottery": Courts(40, 2, (20_000, 10_000), lottery=True),
}
