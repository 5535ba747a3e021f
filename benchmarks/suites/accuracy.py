"""RMSE on simulated problems, and AUUC gain on the real trials in the folder JAXUPLIFT_DATA."""

import os
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems import trials
from benchmarks.problems.cases import SUITES, from_file, from_rows
from jaxuplift.scenarios import Draw

SEEDS = {"suite": 8, "studies": 4, "rough": 6, "tables": 8, "trials": 8}
MAIN_METHODS = ("fit", "by file")  # the others, and the rivals, are for two populations


def paper(key, data):
    basis = ju.GaussianBasis(ju.gaussian_basis(key, data).centers, 25.0)
    return ju.fit_minimax(data, basis, 0.005, 0.005, adjust=False)


def closed_form(key, data):
    return ju.fit_minimax(data, ju.gaussian_basis(key, data))


def swept(key, data):
    return ju.sweep(key, data, ju.gaussian_basis(key, data)).model


def networks(key, data):
    return ju.fit_saddle(key, data, progress=False)


METHODS = {
    "fit": (from_rows, partial(ju.fit, progress=False)),
    "by file": (from_file, partial(ju.fit, progress=False)),
    "closed form": (from_rows, closed_form),
    "sweep": (from_rows, swept),
    "networks": (from_rows, networks),
    "paper": (from_rows, paper),
}


def predictions(problem, draw, seed, methods, rivals):
    """Each method's predictions at the test points, and what else is measured of `fit`."""
    found, extras = {}, {}
    for name in methods:
        form, method = METHODS[name]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ju.UpliftWarning)
            model = method(jax.random.key(seed), form(problem, draw, seed))
            found[name] = np.asarray(ju.predict(model, draw.x_test))
            if name == "fit" and draw.uplift_test is not None:
                lower, upper = np.asarray(ju.predict_interval(model, draw.x_test))
                covered = (lower <= draw.uplift_test) & (draw.uplift_test <= upper)
                extras = {"covered": covered.mean(), "warned": bool(caught)}
    return found | {name: rival(*draw[:3])(draw.x_test) for name, rival in rivals.items()}, extras


def simulated(problems, seeds, scale, methods, rivals):
    rows = []
    for name, problem in tqdm(problems.items(), disable=None):
        errors, extras = defaultdict(list), defaultdict(list)
        for seed in seeds:
            draw = problem.draw(seed, scale)
            found, more = predictions(problem, draw, seed, methods, rivals)
            found["a constant"] = draw.uplift_test.mean(axis=0)
            for method, values in found.items():
                errors[method].append(np.mean((values - draw.uplift_test) ** 2))
            for what, value in more.items():
                extras[what].append(value)
        row = {"problem": name} | {method: np.sqrt(np.mean(e)) for method, e in errors.items()}
        if "fit" in errors and min(errors["a constant"]) > 0:
            row["worst over a constant"] = np.sqrt(
                max(np.divide(errors["fit"], errors["a constant"]))
            )
        rows.append(row | {what: np.mean(values) for what, values in extras.items()})
    means = {m: np.exp(np.mean([np.log(row[m]) for row in rows])) for m in [*methods, *rivals]}
    return [*rows, {"problem": "geometric mean"} | means]


def real(folder, seeds, methods, rivals):
    rows = []
    for load in (trials.hillstrom, trials.welfare, trials.jobs):
        trial, gains = load(folder), defaultdict(list)
        for seed in seeds:
            outcomes, treatments, test = trials.split(trial, seed)
            hidden_t = trials.split(trial._replace(y=trial.t), seed)[0].label
            draw = Draw(outcomes, treatments, hidden_t, test.x, None)
            for method, values in predictions(None, draw, seed, methods, rivals)[0].items():
                gains[method].append(float(ju.auuc_gain(values, test.y, test.t)))
        error = np.mean([np.std(g, ddof=1) for g in gains.values()]) / len(seeds) ** 0.5
        means = {method: np.mean(g) for method, g in gains.items()}
        rows.append({"trial": load.__name__} | means | {"standard error": error})
    return rows


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SEEDS, default=SEEDS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=MAIN_METHODS)
    parser.add_argument("--rivals", action="store_true", help='needs the extra "rivals"')
    parser.add_argument("--seeds", type=int, help="in place of each set's own number")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the simulated sizes")
    given, tables, rivals = parser.parse_args(arguments), {}, {}
    if given.rivals:
        from benchmarks.rivals import RIVALS as rivals
    for name in given.sets:
        seeds = range(given.first_seed, given.first_seed + (given.seeds or SEEDS[name]))
        compared = given.methods, rivals
        if name == "studies":
            compared = [method for method in given.methods if method in MAIN_METHODS], {}
        if name in SUITES:
            tables[f"RMSE: {name}"] = simulated(SUITES[name], seeds, given.scale, *compared)
        elif folder := os.environ.get("JAXUPLIFT_DATA"):
            tables["AUUC gain: trials"] = real(Path(folder), seeds, *compared)
        else:
            print("The real trials are skipped: JAXUPLIFT_DATA is not set.")
    report.publish(tables, given.json)
