"""`response` against known curves, and `allocate` against the best possible budget."""

import warnings

import jax
import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from jaxuplift.scenarios.doses import DOSES, Frequency, Tiers

OTHER_SHAPES = {
    "a corner, people": Frequency(30, lambda t: 0.6 * np.minimum(t, 3)),
    "an S, people": Frequency(30, lambda t: 2.5 / (1 + np.exp(4 - t)) - 2.5 / (1 + np.exp(4))),
    "a late S, people": Frequency(30, lambda t: 3 * np.exp(-6 * np.exp(-t / 3)) - 3 * np.exp(-6)),
    "a slow start, people": Frequency(30, lambda t: 2 * (1 - np.exp(-((t / 5) ** 2.5)))),
    "a threshold, regions": Tiers(80, {"spend": lambda t: 2 * np.clip(t - 0.7, 0, 2.2)}),
    "wear-out, people": Frequency(30, lambda t: t * np.exp(-t / 6)),
    "a corner, regions": Tiers(80, {"spend": lambda t: 3 * np.minimum(t, 1.5)}),
    "an S, regions": Tiers(80, {"spend": lambda t: 6 * t**3 / (t**3 + 1.5**3)}),
    "two steps, regions": Tiers(
        80, {"spend": lambda t: 3 * (1 - np.exp(-(t**3))) + 3 * t**8 / (t**8 + 2.5**8)}
    ),
    "a threshold and a bow, people": Frequency(30, lambda t: np.sqrt(np.maximum(t - 2.5, 0))),
    "a root, regions": Tiers(80, {"spend": lambda t: 2.5 * t**0.7}),
    "straight, regions": Tiers(80, {"spend": lambda t: 1.5 * t}),
    "no effect, regions": Tiers(80, {"spend": lambda t: 0 * t}),
}
BUDGET = 4  # for each household and day


def data_of(draw):
    treatments = pd.DataFrame(draw.treatments)
    side = treatments if draw.cells is None else ju.cells(treatments, **draw.cells)
    return ju.from_frames(pd.DataFrame(draw.outcomes), side, **draw.roles)


def curves_of(draw, seed=0):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The placebo test fails")
        found = ju.response(jax.random.key(seed), data_of(draw), per=draw.per)
    return found if isinstance(found, dict) else dict.fromkeys(draw.curves, found)


def share_covered(estimates, truths):
    return np.mean(
        [(e.lower <= t) & (t <= e.upper) for e, t in zip(estimates, truths, strict=True)]
    )


def summary(name, problem, seeds):
    draws = []
    for seed in tqdm(seeds, name, disable=None):
        draw = problem.draw(seed)
        curves = curves_of(draw, seed).values()
        truth = np.array([curve(draw.doses) for curve in draw.curves.values()])
        slopes = (
            np.array([curve(draw.doses + 1e-6) for curve in draw.curves.values()]) - truth
        ) / 1e-6
        added = [curve.at(draw.doses) for curve in curves]
        draws.append(
            [
                np.mean((np.array([one.value for one in added]) - truth) ** 2)
                / (np.mean(truth**2) or np.nan),
                share_covered(added, truth),
                share_covered([curve.marginal(draw.doses) for curve in curves], slopes),
                np.mean([curve.p_value < 0.05 for curve in curves]),
                np.mean([curve.is_concave for curve in curves]),
            ]
        )
    squared_error, *shares = np.mean(draws, axis=0)
    names = "covered", "marginal covered", "bend found", "concave"
    return {"problem": name, "error": squared_error**0.5} | dict(zip(names, shares, strict=True))


def budgets(seeds):
    """On `mix`, whose best budget is the same for every household."""
    draws = []
    for seed in tqdm(seeds, "budgets", disable=None):
        draw = DOSES["mix"].draw(seed)
        households = np.array([*draw.per.values()])
        spend = ju.allocate(curves_of(draw, seed), draw.per, budget=BUDGET * households.sum())
        table = spend.table()
        gain = sum(households @ h(table[name] / households) for name, h in draw.curves.items())
        first, second = draw.curves.values()
        split = np.linspace(0, BUDGET, 4001)
        best = households.sum() * np.max(first(split) + second(BUDGET - split))
        draws.append([gain / best, spend.gain.lower <= gain <= spend.gain.upper])
    earned, covered = np.mean(draws, axis=0)
    return {
        "part of the best gain": earned,
        "its least": np.min(draws, axis=0)[0],
        "gain covered": covered,
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--budget-draws", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args(arguments)
    seeds = range(given.first_seed, given.first_seed + given.draws)
    rows = [summary(name, problem, seeds) for name, problem in DOSES.items()]
    figures = pd.DataFrame(rows)
    overall = {
        "problem": "all",
        "error": stats.gmean(figures.error),
        "covered": figures.covered.mean(),
    }
    tables = {
        "Curves": [*rows, overall],
        "Other shapes": [summary(name, problem, seeds) for name, problem in OTHER_SHAPES.items()],
        "Budgets": [budgets(range(given.first_seed, given.first_seed + given.budget_draws))],
    }
    report.publish(tables, given.json)
