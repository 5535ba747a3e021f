"""The RMSE of `fit` and the coverage of the average on `STRATA`, with `strata=` and without."""

import warnings

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from jaxuplift.scenarios import STRATA


def one_draw(problem, seed, within):
    draw, key = problem.draw(seed), jax.random.key(seed)
    roles = draw.roles if within else draw.roles | {"strata": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        data = ju.from_frames(pd.DataFrame(draw.outcomes), pd.DataFrame(draw.treatments), **roles)
        data = ju.cross_fit(key, data)
        average, model = ju.average_uplift(key, data), ju.fit(key, data, progress=False)
        lower, upper = np.asarray(ju.predict_interval(model, draw.x_test))
    return {
        "square": np.mean((np.asarray(ju.predict(model, draw.x_test)) - draw.uplift_test) ** 2),
        "covered": average.lower <= draw.average <= average.upper,
        "bias": average.value - draw.average,
        "standard error": average.std_error,
        "all rows": average.target == "all rows",
        "test points covered": np.mean((lower <= draw.uplift_test) & (draw.uplift_test <= upper)),
        "warned": bool(caught),
    }


def summary(name, seeds, within):
    seeds = tqdm(seeds, name, disable=None)
    draws = pd.DataFrame([one_draw(STRATA[name], seed, within) for seed in seeds])
    means = draws.mean()
    row = {"problem": name, "draws": len(draws), "RMSE": means.pop("square") ** 0.5}
    return row | means.to_dict() | {"spread": draws.bias.std()}


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--problems", nargs="+", choices=STRATA, default=STRATA)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--controls", type=int, default=20, help="the draws without strata=")
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args(arguments)
    runs = {"With strata=": (given.draws, True), "Without": (given.controls, False)}
    tables = {
        title: [
            summary(name, range(given.first_seed, given.first_seed + draws), within)
            for name in given.problems
        ]
        for title, (draws, within) in runs.items()
        if draws
    }
    report.publish(tables, given.json)
