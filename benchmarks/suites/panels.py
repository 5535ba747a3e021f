"""The RMSE of `fit` on `PANELS`, the answers' coverage, and the placebo test's level and power."""

import dataclasses
import warnings

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from jaxuplift.scenarios import PANELS

DRIFT = 0.03  # in each week, which over the 26 moves the tested regions by about the uplift


def data_of(draw):
    cells = ju.cells(pd.DataFrame(draw.report), **draw.cells)
    return ju.from_frames(pd.DataFrame(draw.outcomes), cells, **draw.roles)


def covers(estimate, truth):
    return estimate.lower <= truth <= estimate.upper


def one_draw(problem, seed, drifting):
    draw, key = problem.draw(seed), jax.random.key(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        data = ju.cross_fit(key, data_of(draw))
        average, model = ju.average_uplift(key, data), ju.fit(key, data, progress=False)
        lift = ju.lift(key, data)
        lower, upper = np.asarray(ju.predict_interval(model, draw.x_test))
        found = {
            "square": np.mean((np.asarray(ju.predict(model, draw.x_test)) - draw.uplift_test) ** 2),
            "average covered": covers(average, draw.average),
            "bias": average.value - draw.average,
            "standard error": average.std_error,
            "total covered": covers(lift.total, draw.total),
            "test points covered": np.mean(
                (lower <= draw.uplift_test) & (draw.uplift_test <= upper)
            ),
            "warned": bool(caught),
        }
        if problem.launches:
            found["placebo rejects"] = lift.placebo < 0.05
        if problem.launches and drifting:
            drifted = data_of(dataclasses.replace(problem, drift=DRIFT).draw(seed))
            found["and with a drift"] = ju.lift(key, drifted).placebo < 0.05
    return found


def summary(name, first, count, drifting):
    seeds = tqdm(range(count), name, disable=None)
    draws = pd.DataFrame([one_draw(PANELS[name], first + i, i < drifting) for i in seeds])
    means = draws.astype(float).mean()
    row = {"problem": name, "draws": count, "RMSE": means.pop("square") ** 0.5}
    row["of the first four"] = draws.square[:4].mean() ** 0.5
    return row | means.to_dict() | {"spread": draws.bias.std()}


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--problems", nargs="+", choices=PANELS, default=PANELS)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--drifting", type=int, default=50, help="the draws also run with a drift")
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args(arguments)
    rows = [summary(name, given.first_seed, given.draws, given.drifting) for name in given.problems]
    report.publish({"Panels": rows}, given.json)
