"""A draw of any problem as data, in each of the forms that a treatment side can take."""

import jax
import numpy as np
import pandas as pd

import jaxuplift as ju
from benchmarks.problems.tables import TABLES
from jaxuplift.scenarios import ROUGH, SCENARIOS, STUDIES, count_cells

SUITES = {"suite": SCENARIOS, "studies": STUDIES, "rough": ROUGH, "tables": TABLES}
PROBLEMS = {name: problem for suite in SUITES.values() for name, problem in suite.items()}


def frame(x, **columns):
    return pd.DataFrame(x, columns=[f"x{i}" for i in range(x.shape[1])]).assign(**columns)


def from_rows(problem, draw, seed=0):
    if getattr(problem, "shared", None) is not None:
        return from_counts(problem, draw)
    return ju.separate_labels(*draw[:2], dose=getattr(problem, "kind", None) == "dose")


def from_file(problem, draw, seed=0):
    """Through `fit_rates`, whose result is what a file holds."""
    key = jax.random.key(seed + 1)
    if getattr(problem, "shared", None) is not None:
        return _with_sales(draw, ju.fit_rates(key, from_counts(problem, draw)), problem.shared)
    return ju.separate_labels(draw.outcomes, ju.fit_rates(key, from_rows(problem, draw)))


def from_counts(problem, draw, seed=0, noise=0.0):
    """The treatment rows as a report by population and by their first `shared` columns."""
    x, k, people, reached = count_cells(draw.treatments)
    reached = reached + noise * np.random.default_rng([seed, 2]).normal(size=len(k))
    report = ju.cells(
        frame(x, k=k, people=people, reached=reached), "reached", "people", noise=noise
    )
    return _with_sales(draw, report, problem.shared)


def _with_sales(draw, treatments, shared):
    x, y, k = draw.outcomes
    extra = [f"x{i}" for i in range(shared, x.shape[1])]
    return ju.from_frames(frame(x, y=y, k=k), treatments, "y", population="k", extra_features=extra)
