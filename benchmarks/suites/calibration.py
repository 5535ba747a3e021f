"""Do intervals cover, and do tests and warnings fire, as often as they claim?"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.cases import PROBLEMS, from_counts, from_file, from_rows
from jaxuplift.scenarios import Study, constant, expit

LINEAR, WEAK, REGIONS, SHOCKED = (PROBLEMS[n] for n in ("linear", "weak", "regions", "shocked"))
DIRECT = 0.3


def with_region_columns(problem, draw, seed):
    described = np.random.default_rng([seed, 3]).normal(size=(problem.populations, 2))
    return ju.separate_labels(*((np.column_stack([x, described[k]]), v, k) for x, v, k in draw[:2]))


def three_of_ten_stores(problem, draw, seed):
    """Each store has a baseline and an uplift of its own."""
    rng, (x, y, k) = np.random.default_rng([seed, 4]), draw.outcomes
    stores = [rng.integers(10, size=len(table.x)) for table in draw[:2]]
    level, lift = rng.normal(size=(2, 10))[:, stores[0]]
    data = ju.separate_labels(
        (x, y + level + 0.3 * lift * draw.hidden_t, k), draw.treatments, clusters=stores
    )
    return ju.split(jax.random.key(seed), data)[1]


def with_a_direct_effect(problem, draw, seed):
    x, y, k = draw.outcomes
    return ju.separate_labels((x, y + DIRECT * (k == 0), k), draw.treatments)


def with_lightgbm(problem, draw, seed):
    """On rows sorted by population, where folds of the user's own would give that away."""
    from lightgbm import LGBMRegressor

    tables = ([part[np.argsort(table[2], kind="stable")] for part in table] for table in draw[:2])
    learner = LGBMRegressor(verbose=-1, n_jobs=1)
    return ju.with_nuisances(ju.separate_labels(*tables), outcome_mean=learner)


def apart(rng, n, sample):
    return rng.normal(size=(n, 5)) + np.array([0.5, 0.5, 0, 0, 0]) * (1 - 2 * (sample % 2))


class Case(NamedTuple):
    problem: Any
    data: Callable = from_rows
    ranked: bool = False  # whether the AUUC gain and the projection are checked too


ONE_CELL = replace(
    REGIONS, shared=0, shift=0.0, rows=(6000, 20_000), rates=lambda x, a: 0.8 * a[:, 0]
)
FEW_TREATED = replace(LINEAR, uplift=lambda x: 2 + 0.3 * x[:, 0], sizes=(3000, 3000, 200, 200))
NO_GAP = replace(
    WEAK,
    sizes=(2000,) * 4,
    uplift=constant(1.0),
    policies=(lambda x: expit(-0.22 + 0.5 * x[:, 0]), WEAK.policies[1]),
)
NO_GAP_IN_CELLS = replace(
    ONE_CELL,
    populations=2,
    rows=(2000, 4000),
    uplift=constant(1.0),
    rates=lambda x, a: 0.4 + 0.04 * a[:, 0],
)
PLAIN = ("choosers", "dose", "arms", "revenue", "outliers", "uneven", "constant", "small")
CASES = {
    "linear, by file": Case(LINEAR, from_file, True),
    "linear, with LightGBM": Case(LINEAR, with_lightgbm),
    "shifted, by file": Case(PROBLEMS["shifted"], from_file, True),
    "regions, by file": Case(REGIONS, from_file, True),
    "thin, by file": Case(PROBLEMS["thin"], from_file),
    "few treatment rows, by file": Case(FEW_TREATED, from_file),
    "shocked": Case(SHOCKED, ranked=True),
    "regions with two columns of their own": Case(REGIONS, with_region_columns),
    **{name: Case(PROBLEMS[name]) for name in PLAIN},
    "one cell per population": Case(ONE_CELL, from_counts),
    # The noise has a quarter of the rates' variance, which would shrink a plug-in by a fifth.
    "noised counts": Case(replace(ONE_CELL, uneven=0.0), partial(from_counts, noise=45.0)),
    "almost no gap, in counts": Case(NO_GAP_IN_CELLS, from_counts),
    "almost no gap, by file": Case(NO_GAP, from_file),
    **{
        f"{k} regions with effects of their own": Case(
            replace(ONE_CELL, populations=k, rows=(200 * k, 2000 * k), shocks=0.3), from_counts
        )
        for k in (3, 4, 6, 10)
    },
    "a holdout of 3 of 10 stores": Case(LINEAR, three_of_ten_stores),
    "a direct effect of 0.3": Case(replace(LINEAR, sizes=(1500,) * 4), with_a_direct_effect),
    "populations apart in two columns": Case(replace(LINEAR, covariates=apart, sizes=(3000,) * 4)),
}


def population_rows(problem, draw, seed):
    """Many rows from the outcome table's distribution."""
    rng = np.random.default_rng([seed, 1])
    if isinstance(problem, Study):  # its uplift ignores the one column in which populations differ
        return problem.covariates(rng, 200_000)
    sizes = 200_000 * np.array(problem.sizes[:2]) // sum(problem.sizes[:2])
    return np.concatenate([problem.covariates(rng, n, k) for k, n in enumerate(sizes)])


def true_average(problem, data, many, estimate, j, key):
    """Of the estimate's own target. One that depends on the fit is known only at the rows drawn."""

    def uplift(x):
        return problem.uplift(x).reshape(len(x), -1)[:, j]

    x = np.asarray(data.outcomes.x)
    if estimate.target == "all rows" or not np.ptp(uplift(x)):
        return uplift(many).mean()
    diagnosis = ju.diagnose(key, data)
    if estimate.target == "trimmed rows":
        return uplift(x)[diagnosis.identified_rows.reshape(len(x), -1)[:, j]].mean()
    gap = problem.policies[0](x) - problem.policies[1](x)
    return np.average(
        uplift(x), weights=gap * (1 if estimate.target == "gap-weighted" else diagnosis.gap)
    )


def one_draw(case, seed):
    """(estimate, true value) for each kind of estimate, and the rates of whatever else may fire."""
    problem, key, draw = case.problem, jax.random.key(seed), case.problem.draw(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        data = ju.cross_fit(key, case.data(problem, draw, seed))
        averages, model = ju.average_uplift(key, data), ju.fit(key, data, progress=False)
        doubts = [warning for warning in caught if "can expose a person" not in str(warning)]
        events = {"warned": bool(doubts), "lists features": "features that matter" in str(model)}
        many = population_rows(problem, draw, seed)
        found, averages = averages, averages.values() if isinstance(averages, dict) else [averages]
        pairs = {}
        for j, estimate in enumerate(averages):
            name = "average" + f" {j + 1}" * (len(averages) > 1)
            pairs[name] = estimate, true_average(problem, data, many, estimate, j, key)
        if len(averages) == 2:
            truth = pairs["average 1"][1] - pairs["average 2"][1]
            pairs["difference"] = found.difference(*found), truth
        if len(data.encoding.names) == draw.x_test.shape[1]:
            lower, upper = np.asarray(ju.predict_interval(model, draw.x_test))
            events["test points covered"] = np.mean(
                (lower <= draw.uplift_test) & (draw.uplift_test <= upper)
            )
        if isinstance(problem, Study) and problem.populations > 3:
            events["agreement under 0.05"] = ju.diagnose(key, data).agreement < 0.05
        elif not np.ptp(draw.uplift_test) and pairs["average"][0].target == "all rows":
            groups = ju.average_uplift(key, data, by=lambda x: np.digitize(x[:, 0], [-0.5, 0.5]))
            events["groups differ at 0.05"] = groups.p_value < 0.05
        if case.data is with_a_direct_effect:
            bounds, truth = ju.sensitivity(key, data, DIRECT), pairs["average"][1]
            events["sensitivity covers"] = bounds.lower <= truth <= bounds.upper
        if case.ranked:
            events["planned error"] = _planned(problem, draw)
        if case.ranked and pairs["average"][0].target == "all rows":
            pairs |= _ranking_and_slope(problem, data, many, key)
    return pairs, events


def _planned(problem, draw):
    """From the true rates and uplift, in segments of the two columns that they depend on most."""
    x, _, k = draw.outcomes
    segment = 3 * np.digitize(x[:, 0], [-0.43, 0.43]) + np.digitize(x[:, 1], [-0.43, 0.43])
    if isinstance(problem, Study):
        true = draw.hidden_rates
    else:
        true = np.where(k == 0, *(policy(x) for policy in problem.policies))
    rates = pd.Series(true).groupby([k, segment]).mean().unstack().T.ffill().bfill().T
    design = ju.plan(
        len(x),
        len(draw.treatments.x),
        rates.to_numpy(),
        uplift=np.bincount(segment, problem.uplift(x)) / np.bincount(segment),
        noise=1.0,
        spread=getattr(problem, "shocks", 0.0),
        shares=np.bincount(k),
        segments=np.bincount(segment),
    )
    return float(design.std_error)


def _ranking_and_slope(problem, data, many, key):
    uplift = problem.uplift(many)

    def score(x):
        return problem.uplift(x) + 0.3 * uplift.std() * np.sin(3 * x[:, 1])

    rank = (np.argsort(np.argsort(score(many))) + 0.5) / len(many)
    line = np.linalg.lstsq(np.column_stack([np.ones(len(many)), many[:, [0, 2]]]), uplift)[0]
    return {
        "AUUC gain": (ju.evaluate(key, score, data).auuc_gain, np.mean((rank - 0.5) * uplift)),
        "slope": (ju.linear_projection(key, data, ["x0", "x2"])["x0"], line[1]),
    }


def summarised(name, results):
    """Rows for the table of intervals, and one for the table of events."""
    intervals, (all_pairs, events) = [], zip(*results, strict=True)
    for kind in all_pairs[0]:
        value, error, lower, upper, truth = np.array(
            [(*p[kind][0][:4], p[kind][1]) for p in all_pairs if kind in p]
        ).T
        intervals.append(
            {
                "case": name,
                "estimate": kind,
                "draws": len(value),
                "covered": np.mean((lower <= truth) & (truth <= upper)),
                "standard error": np.sqrt(np.mean(error**2)),
                "spread": np.std(value - truth),
                "bias": np.mean(value - truth),
                "unbounded": np.mean(np.isinf(upper)),
            }
        )
    return intervals, {"case": name} | {
        e: np.mean([d[e] for d in events if e in d]) for e in events[0]
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args(arguments)
    seeds = range(given.first_seed, given.first_seed + given.draws)
    found = [
        summarised(n, [one_draw(CASES[n], s) for s in tqdm(seeds, n, disable=None)])
        for n in given.cases
    ]
    tables = {
        "95% intervals": [row for rows, _ in found for row in rows],
        "Shares of the draws": [row for _, row in found],
    }
    report.publish(tables, given.json)
