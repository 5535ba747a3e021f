"""Two-population problems whose outcomes are as rough as real revenue: the third accuracy suite."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from jaxuplift.scenarios.pairs import WIDE_GAP, Scenario, normal


@dataclass(frozen=True)
class Rough(Scenario):
    """`scatter(rng, x, mean)` draws the outcomes, and keeps their mean."""

    scatter: Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray] | None = None

    def _sample(self, rng: np.random.Generator, n: int, sample: int) -> tuple[np.ndarray, ...]:
        assert self.scatter is not None
        x = self.covariates(rng, n, sample)
        t = (rng.random(n) < self.policies[sample % 2](x)).astype(float)
        y = self.scatter(rng, x, self.baseline(x) + t * self.uplift(x))
        return x, t, y, np.full(n, sample % 2)


def skewed(rng: np.random.Generator, n: int, sample: int) -> np.ndarray:
    """Ten counts with long tails, and ten flags."""
    counts = rng.poisson(rng.gamma(0.7, 2.0, size=(n, 10)))
    return np.column_stack([counts, rng.random((n, 10)) < 0.2])


def _steps(x: np.ndarray) -> np.ndarray:
    return 1.5 * (x[:, 3] > 0.3) * (x[:, 4] < 1) - 0.5 * (x[:, 0] < -0.8)


ROUGH = {
    # Most people buy nothing, and big customers vary far more than small ones.
    "revenue": Rough(
        normal(8),
        baseline=lambda x: 10 * np.exp(0.8 * x[:, 0]),
        uplift=lambda x: 1 + 6 * expit(3 * x[:, 1]) * (x[:, 2] > -0.5),
        policies=WIDE_GAP,
        sizes=(20000, 20000, 5000, 5000),
        scatter=lambda rng, x, mean: (
            mean * (rng.random(len(x)) < 0.3) / 0.3 * rng.lognormal(-0.32, 0.8, len(x))
        ),
    ),
    # One row in two thousand is off by about a hundred standard deviations.
    "outliers": Rough(
        normal(8),
        baseline=lambda x: x[:, 1] + np.abs(x[:, 2]),
        uplift=_steps,
        policies=WIDE_GAP,
        scatter=lambda rng, x, mean: (
            mean + rng.normal(size=len(x)) * np.where(rng.random(len(x)) < 5e-4, 100, 1)
        ),
    ),
    # The noise is thirty times as large at one end of a column as at the other.
    "uneven": Rough(
        normal(8),
        baseline=lambda x: x[:, 1] + np.abs(x[:, 2]),
        uplift=_steps,
        policies=WIDE_GAP,
        scatter=lambda rng, x, mean: mean + rng.normal(size=len(x)) * np.exp(0.85 * x[:, 5]),
    ),
    # The baseline and the uplift grow in the tails of skewed columns, and treatment rows are few.
    "tails": Rough(
        skewed,
        baseline=lambda x: 0.02 * x[:, 0] ** 3 + x[:, 1] + 2 * x[:, 10],
        uplift=lambda x: 1 + 0.1 * x[:, 2] ** 2 + 3 * (x[:, 3] > 1) * x[:, 11],
        policies=(lambda x: expit(1.5 + 0.1 * x[:, 4]), lambda x: expit(-1.8 + 0.1 * x[:, 4])),
        sizes=(2000, 2000, 500, 500),
        scatter=lambda rng, x, mean: mean + rng.standard_t(3, len(x)),
    ),
}
