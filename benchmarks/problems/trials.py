"""Real randomized trials cut into separate labels. docs/accuracy.md credits the data."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxuplift.scenarios import Rows, expit


class Trial(NamedTuple):
    x: np.ndarray
    t: np.ndarray
    y: np.ndarray


def hillstrom(folder: Path) -> Trial:
    """The women's e-mail against no e-mail; the outcome is a visit."""
    rows = pd.read_csv(folder / "hillstrom.csv.gz").query("segment != 'Mens E-Mail'")
    features = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    return _trial(pd.get_dummies(rows[features]), rows.segment != "No E-Mail", rows.visit)


def welfare(folder: Path) -> Trial:
    """The survey-wording experiment, without the two years that were not split evenly."""
    rows = pd.read_csv(folder / "welfare.csv.gz").query("year not in [1987, 2006]").dropna()
    return _trial(rows.drop(columns=["w", "y"]), rows.w, rows.y)


def jobs(folder: Path) -> Trial:
    """National Supported Work: the outcome is 1978 earnings. The incomplete re74 is left out."""
    rows = pd.read_csv(folder / "jobs.csv")
    return _trial(rows.drop(columns=["trt", "re74", "re78"]), rows.trt, rows.re78)


def split(trial: Trial, seed: int) -> tuple[Rows, Rows, Trial]:
    """Outcomes, treatments and a jointly labelled test set, from a trial split 50/50."""
    x, t, y = trial
    rng = np.random.default_rng(seed)
    part = rng.choice(5, len(x), p=[0.25, 0.25, 0.1, 0.1, 0.3])
    population = part % 2
    first = (x[:, 0] - x[:, 0].mean()) / x[:, 0].std()
    policy = expit(np.where(population == 0, 1.5, -1.5) + 0.5 * first)
    kept = rng.random(len(x)) < np.where(t == 1, policy, 1 - policy)
    outcome, treatment, test = kept & (part < 2), kept & np.isin(part, (2, 3)), part == 4
    return (
        Rows(x[outcome], y[outcome], population[outcome]),
        Rows(x[treatment], t[treatment], population[treatment]),
        Trial(x[test], t[test], y[test]),
    )


def _trial(x: pd.DataFrame, t: pd.Series, y: pd.Series) -> Trial:
    return Trial(x.to_numpy(float), t.to_numpy(float), y.to_numpy(float))
