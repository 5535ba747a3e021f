"""Problems with two populations and one flag: the first accuracy suite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Field = Callable[[np.ndarray], np.ndarray]
Covariates = Callable[[np.random.Generator, int, int], np.ndarray]


class Rows(NamedTuple):
    """One table, in the form that `separate_labels` takes."""

    x: np.ndarray
    label: np.ndarray
    population: np.ndarray


class Draw(NamedTuple):
    """Two tables to learn from, and the true uplift at test points."""

    outcomes: Rows
    treatments: Rows
    hidden_t: np.ndarray  # what the outcome rows received: for joint-label baselines only
    x_test: np.ndarray
    uplift_test: np.ndarray


@dataclass(frozen=True)
class Scenario:
    """Samples 0 and 1 hold the outcomes of the two populations, 2 and 3 their treatments."""

    covariates: Covariates
    baseline: Field
    uplift: Field
    policies: tuple[Field, Field]
    noise: float | None = 1.0  # None: a 0/1 outcome
    sizes: tuple[int, int, int, int] = (5000, 5000, 5000, 5000)

    def draw(self, seed: int, scale: float = 1.0) -> Draw:
        """Draw the four samples, with their sizes multiplied by `scale`."""
        rng = np.random.default_rng(seed)
        samples = [self._sample(rng, int(n * scale), i) for i, n in enumerate(self.sizes)]
        xo, hidden_t, y, ko = map(np.concatenate, zip(*samples[:2], strict=True))
        xt, t, _, kt = map(np.concatenate, zip(*samples[2:], strict=True))
        x_test = np.concatenate([self.covariates(rng, 2000, i) for i in (0, 1)])
        return Draw(Rows(xo, y, ko), Rows(xt, t, kt), hidden_t, x_test, self.uplift(x_test))

    def _sample(self, rng: np.random.Generator, n: int, sample: int) -> tuple[np.ndarray, ...]:
        x = self.covariates(rng, n, sample)
        t = (rng.random(n) < self.policies[sample % 2](x)).astype(float)
        mean = self.baseline(x) + t * self.uplift(x)
        if self.noise is None:
            y = (rng.random(n) < mean).astype(float)
        else:
            y = mean + self.noise * rng.normal(size=n)
        return x, t, y, np.full(n, sample % 2)


def expit(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def normal(dimension: int, scale: float = 1.0) -> Covariates:
    return lambda rng, n, sample: scale * rng.normal(size=(n, dimension))


def constant(value: float) -> Field:
    return lambda x: np.full(len(x), value)


def customers(rng: np.random.Generator, n: int, sample: int) -> np.ndarray:
    """Months since the last order, past spend, two flags and a one-hot region."""
    return np.column_stack(
        [
            rng.integers(1, 13, n),
            rng.lognormal(5, 1, n),
            rng.random(n) < 0.5,
            rng.random(n) < 0.3,
            np.eye(3)[rng.choice(3, n, p=[0.45, 0.4, 0.15])],
        ]
    )


def drifting(rng: np.random.Generator, n: int, sample: int) -> np.ndarray:
    """A different covariate distribution in each of the four samples."""
    x = rng.normal(size=(n, 5))
    x[:, 0] += (0.4, -0.4, 0.2, -0.1)[sample]
    x[:, 2] += (0.0, 0.3, -0.3, 0.0)[sample]
    return x


WIDE_GAP = (lambda x: expit(1.2 + 0.5 * x[:, 0]), lambda x: expit(-1.2 + 0.5 * x[:, 1]))

SCENARIOS = {
    "logistic": Scenario(
        normal(2, 10**0.5),
        baseline=lambda x: expit(10 * x[:, 0] + 10 * x[:, 1]),
        uplift=lambda x: expit(10 * x[:, 0] - 10 * x[:, 1]) - expit(10 * x[:, 0] + 10 * x[:, 1]),
        policies=(lambda x: expit(x[:, 1] + 5), lambda x: expit(x[:, 1])),
        noise=None,
    ),
    "linear": Scenario(
        normal(5),
        baseline=lambda x: 10 + 2 * x[:, 0] + x[:, 1] - x[:, 3],
        uplift=lambda x: 0.5 + 0.6 * x[:, 0] - 0.4 * x[:, 2],
        policies=WIDE_GAP,
    ),
    "smooth": Scenario(
        normal(4),
        baseline=lambda x: np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] ** 2,
        uplift=lambda x: np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2],
        policies=WIDE_GAP,
    ),
    "sparse": Scenario(
        normal(20),
        baseline=lambda x: 0.6 * x[:, :5].sum(axis=1) + np.abs(x[:, 5]),
        uplift=lambda x: 2 * expit(3 * x[:, 0]) * expit(3 * x[:, 7]),
        policies=WIDE_GAP,
    ),
    "segments": Scenario(
        normal(8),
        baseline=lambda x: 2.0 * (x[:, 1] > 0) + x[:, 2],
        uplift=lambda x: 1.5 * (x[:, 3] > 0.3) * (np.abs(x[:, 4]) < 1) - 0.5 * (x[:, 0] < -0.8),
        policies=(lambda x: np.where(x[:, 2] > -0.5, 0.9, 0.5), constant(0.1)),
    ),
    "crossing": Scenario(
        normal(5),
        baseline=lambda x: 2 + x[:, 0] + x[:, 1],
        uplift=lambda x: np.tanh(x[:, 0]) + 0.5 * x[:, 2],
        policies=(lambda x: expit(2 * x[:, 1]), lambda x: expit(-2 * x[:, 1])),
    ),
    "weak": Scenario(
        normal(5),
        baseline=lambda x: 1 + x[:, 0],
        uplift=lambda x: 1 + 0.8 * x[:, 1],
        policies=(lambda x: expit(0.3 + 0.5 * x[:, 0]), lambda x: expit(-0.3 + 0.5 * x[:, 0])),
    ),
    "shifted": Scenario(
        drifting,
        baseline=lambda x: 3 + 2 * x[:, 0] + np.cos(x[:, 2]),
        uplift=lambda x: 0.5 + np.tanh(x[:, 0] + x[:, 1]),
        policies=WIDE_GAP,
        sizes=(8000, 3000, 2000, 6000),
    ),
    "conversion": Scenario(
        customers,
        baseline=lambda x: 0.02 + 0.06 * expit(np.log(x[:, 1]) - 4 - 0.2 * x[:, 0]),
        uplift=lambda x: 0.05 * x[:, 2] + 0.03 * (x[:, 0] <= 4) - 0.01,
        policies=(constant(0.7), constant(0.0)),
        noise=None,
        sizes=(30000, 30000, 5000, 5000),
    ),
    "small": Scenario(
        normal(3),
        baseline=lambda x: 1 + x[:, 0],
        uplift=lambda x: 1 + np.tanh(2 * x[:, 1]),
        policies=WIDE_GAP,
        sizes=(250, 250, 250, 250),
    ),
    "constant": Scenario(
        normal(5),
        baseline=lambda x: 5 + np.sin(2 * x[:, 0]) + x[:, 1],
        uplift=constant(1.0),
        policies=WIDE_GAP,
    ),
}
