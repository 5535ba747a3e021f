"""Many populations, several treatments, doses and cells: the second accuracy suite."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from jaxuplift.scenarios.pairs import Field, Rows

# The expected treatment, from the features and from four traits in (0, 1) of each row's population.
Rates = Callable[[np.ndarray, np.ndarray], np.ndarray]


class StudyDraw(NamedTuple):
    """Two tables to learn from, and the truth behind them."""

    outcomes: Rows
    treatments: Rows  # its x has only the first `shared` columns
    hidden_t: np.ndarray  # what the outcome rows received: for joint-label baselines only
    hidden_rates: np.ndarray  # its expectation, given their features and population
    x_test: np.ndarray
    uplift_test: np.ndarray  # (rows,), or (rows, treatments)
    average: np.ndarray  # of the uplift, over the outcome table's distribution


@dataclass(frozen=True)
class Study:
    """Each population has four traits, from which its rates follow."""

    populations: int
    covariates: Callable[[np.random.Generator, int], np.ndarray]
    baseline: Field
    uplift: Field
    rates: Rates
    # "flags" may be given together; "arms" exclude one another; a "dose" is a count.
    kind: Literal["flags", "arms", "dose"] = "flags"
    rows: tuple[int, int] = (20_000, 20_000)
    uneven: float = 0.0  # the spread of the log population sizes, drawn anew for each table
    shift: float = 0.0  # how far a population's mean of the last column follows its first trait
    shocks: float = 0.0  # the spread of each population's own effect on the outcome
    confounding: float = 0.0  # how far an unseen cause of the treatment moves the outcome
    shared: int | None = None

    def draw(self, seed: int, scale: float = 1.0) -> StudyDraw:
        """Draw both tables, with their sizes multiplied by `scale`."""
        rng = np.random.default_rng(seed)
        count = self.populations
        traits = np.stack([(rng.permutation(count) + 0.5) / count for _ in range(4)], axis=1)
        shock = self.shocks * rng.normal(size=count)
        shares = np.exp(self.uneven * rng.normal(size=(2, count)))
        shares /= shares.sum(axis=1, keepdims=True)

        def people(rows: int, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            everyone = np.tile(np.arange(count), 4)  # so that no population is absent
            k = rng.permutation(np.append(everyone, rng.choice(count, rows - 4 * count, p=share)))
            x = self.covariates(rng, rows)
            x[:, -1] += self.shift * (2 * traits[k, 0] - 1)
            return x, k

        (x, k), (x_t, k_t) = (
            people(int(n * scale), s) for n, s in zip(self.rows, shares, strict=True)
        )
        rates = self.rates(x, traits[k])
        unseen = rng.normal(size=len(x))
        t = self._treat(rng, rates, unseen)
        effect = (t * self.uplift(x)).reshape(len(x), -1).sum(axis=1)
        mean = self.baseline(x) + effect + shock[k] + self.confounding * unseen
        y = mean + rng.normal(size=len(x))
        t_t = self._treat(rng, self.rates(x_t, traits[k_t]), rng.normal(size=len(x_t)))
        many, _ = people(200_000, np.bincount(k) / len(k))
        uplift = self.uplift(many)
        treatments = Rows(x_t[:, : self.shared], t_t, k_t)
        return StudyDraw(
            Rows(x, y, k), treatments, t, rates, many[:4000], uplift[:4000], uplift.mean(axis=0)
        )

    def _treat(self, rng: np.random.Generator, rates: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        if self.kind == "dose":
            return rng.poisson(rates).astype(float)
        if self.kind == "arms":
            return (
                np.diff(ndtr(unseen)[:, None] < rates.cumsum(axis=1), axis=1, prepend=False) * 1.0
            )
        return 1.0 * ((ndtr(unseen) if rates.ndim == 1 else rng.random(rates.shape)) < rates)


def count_cells(rows: Rows) -> tuple[np.ndarray, ...]:
    """A treatment table as a platform reports it: x, the population, people, and those treated."""
    cells, cell = np.unique(np.column_stack([rows.x, rows.population]), axis=0, return_inverse=True)
    return cells[:, :-1], cells[:, -1].astype(int), np.bincount(cell), np.bincount(cell, rows.label)


def normal(columns: int) -> Callable[[np.random.Generator, int], np.ndarray]:
    return lambda rng, n: rng.normal(size=(n, columns))


def shoppers(rng: np.random.Generator, n: int) -> np.ndarray:
    """An age band and a sex, which the platform knows, then four columns that only the shop has."""
    return np.column_stack(
        [rng.integers(6, size=n), rng.integers(2, size=n), rng.normal(size=(n, 4))]
    )


def _baseline(x: np.ndarray) -> np.ndarray:
    return 3 + np.sin(2 * x[:, 0]) + 1.5 * x[:, -1]


def _uplift(x: np.ndarray) -> np.ndarray:
    return 0.5 + np.tanh(x[:, 0]) + 0.6 * (x[:, 2] > 0.5)


def _reach(x: np.ndarray, traits: np.ndarray) -> np.ndarray:
    return traits[:, 0] * expit(1.5 + x[:, 1])


STUDIES = {
    # Each wave targets other people, and all treat about half: no split into high and low works.
    "waves": Study(
        6,
        normal(6),
        _baseline,
        _uplift,
        lambda x, a: expit((5 * (a[:, 1:] - 0.5) * x[:, 1:4]).sum(axis=1) + a[:, 0] - 0.5),
    ),
    # Each wave has its own cut-off on one score.
    "thresholds": Study(
        8,
        normal(6),
        _baseline,
        _uplift,
        lambda x, a: np.where(x[:, 1] > 3 * a[:, 0] - 1.5, 0.9, 0.1),
    ),
    "regions": Study(50, normal(6), _baseline, _uplift, _reach, uneven=0.7, shift=0.5),
    # The rates were assigned at random to regions that differ anyway: a geo experiment.
    "shocked": Study(60, normal(6), _baseline, _uplift, _reach, uneven=0.5, shocks=0.3),
    # Six treatment rows to a population: plugging in their means halves the uplift.
    "thin": Study(2000, normal(6), _baseline, _uplift, _reach, rows=(30_000, 12_000)),
    # People choose for a reason that also moves the outcome, so joined labels alone would mislead.
    "choosers": Study(
        5,
        normal(6),
        _baseline,
        _uplift,
        lambda x, a: expit(4 * a[:, 0] - 2 + 0.5 * x[:, 1]),
        confounding=1.0,
    ),
    "dose": Study(
        10,
        normal(6),
        _baseline,
        lambda x: 0.2 * _uplift(x),
        lambda x, a: 6 * a[:, 0] * np.exp(0.3 * x[:, 1]),
        kind="dose",
    ),
    "arms": Study(
        8,
        normal(6),
        _baseline,
        lambda x: np.column_stack([_uplift(x), 0.4 - 0.7 * x[:, 0] + 0.4 * x[:, 3]]),
        lambda x, a: a[:, :1] * np.column_stack([a[:, 1], 1 - a[:, 1]]) * expit(2 + x[:, 1:2]),
        kind="arms",
        rows=(40_000, 20_000),
    ),
    # Three channels whose rates rise together, and one that does nothing.
    "channels": Study(
        40,
        normal(6),
        _baseline,
        lambda x: np.column_stack([_uplift(x), 0.8 * (x[:, 3] > 0), np.zeros(len(x))]),
        lambda x, a: (0.7 * a[:, 1:] + 0.3 * a[:, :1]) * expit(2 + x[:, 1:4]),
        rows=(40_000, 20_000),
    ),
    # To be given as `count_cells(draw.treatments)`.
    "cells": Study(
        30,
        shoppers,
        lambda x: 3 + 0.2 * x[:, 0] + 2 * x[:, 2] + np.abs(x[:, 3]),
        lambda x: 1 - 0.2 * x[:, 0] + 0.5 * x[:, 1] + 0.7 * np.tanh(x[:, 2]),
        lambda x, a: a[:, 0] * (0.9 - 0.08 * x[:, 0]),
        rows=(20_000, 200_000),
        uneven=0.5,
        shared=2,
    ),
}
