"""More simulated problems: wide, skewed tables, and shapes that the suite lacks."""

import numpy as np

from jaxuplift.scenarios import WIDE_GAP, Scenario, expit, normal


def table(columns):
    """Correlated columns, a quarter of them skewed, a quarter flags and an eighth counts."""

    def covariates(rng, n, sample):
        x = rng.normal(size=(n, columns))
        x[:, 1 : columns // 2] += 0.4 * x[:, :1]
        x[:, 1::4] = np.exp(1.2 * x[:, 1::4] + 3)
        x[:, 2::4] = x[:, 2::4] > 0.6
        x[:, 3::8] = np.floor(np.exp(0.7 * x[:, 3::8]))
        return x

    return covariates


BY_FLAG = (lambda x: expit(1.5 + 0.5 * x[:, 0]), lambda x: expit(-1.5 + x[:, 2]))

TABLES = {
    "wide": Scenario(
        table(80),
        baseline=lambda x: 0.6 * np.log(x[:, 1]) + x[:, 2] + 0.5 * x[:, 4] + (x[:, 8] > 0),
        uplift=lambda x: 0.3 + 1.5 * (x[:, 5] > 30) + x[:, 6] * (x[:, 12] > 0),
        policies=BY_FLAG,
        sizes=(1500, 1500, 3000, 3000),
    ),
    "additive": Scenario(
        table(24),
        baseline=lambda x: np.log(x[:, 1]) + x[:, 2] * x[:, 0],
        uplift=lambda x: 0.4 * np.log(x[:, 5] / 20) + 0.6 * x[:, 10] - 0.5 * (x[:, 3] >= 2),
        policies=BY_FLAG,
    ),
    "dense": Scenario(
        normal(30),
        baseline=lambda x: 0.5 * x @ np.cos(np.arange(30)),
        uplift=lambda x: 0.5 + 0.2 * x @ np.sin(2 * np.arange(30)),
        policies=WIDE_GAP,
    ),
    "radial": Scenario(
        normal(6),
        baseline=lambda x: x[:, 0] * x[:, 1] + np.tanh(x[:, 2] - x[:, 3]),
        uplift=lambda x: 2 * np.exp(-np.sum(x[:, :3] ** 2, axis=1) / 3),
        policies=WIDE_GAP,
    ),
    # A baseline of many terms, and an uplift that grows in the tails of skewed counts.
    "counts": Scenario(
        table(40),
        baseline=lambda x: (
            x[:, 0::4] @ np.cos(np.arange(10))
            + x[:, 2::4] @ np.sin(np.arange(10))
            + 0.3 * x[:, 3] ** 2
        ),
        uplift=lambda x: 0.5 + 0.15 * x[:, 11] ** 2 + 1.2 * (x[:, 8] > 0.5),
        policies=BY_FLAG,
        sizes=(2000, 2000, 2000, 2000),
    ),
    "cuts": Scenario(
        table(48),
        baseline=lambda x: (x[:, 0::4] > 0.3) @ (1 + np.cos(np.arange(12))) + x[:, 4] * x[:, 6],
        uplift=lambda x: 2.0 * (x[:, 9] > 25) * (x[:, 16] < 0.5) - x[:, 14] + 0.4 * x[:, 20],
        policies=BY_FLAG,
        sizes=(2000, 2000, 2000, 2000),
    ),
}


def sparse_among(columns):
    """Six columns matter, however many there are."""
    return Scenario(
        normal(columns),
        baseline=lambda x: x[:, 0] + np.abs(x[:, -1]) + (x[:, 7] > 0),
        uplift=lambda x: 0.5 + 0.6 * x[:, 3] + 1.2 * (x[:, -2] > 0.3) - 0.4 * x[:, 11],
        policies=WIDE_GAP,
        sizes=(2500, 2500, 2500, 2500),
    )
