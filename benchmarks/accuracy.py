"""RMSE on simulated problems, and AUUC gain on the real trials in the folder JAXUPLIFT_DATA."""

import os
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report, trials
from benchmarks.problems import TABLES
from jaxuplift.scenarios import SCENARIOS, Rows

METHODS = {
    "paper": lambda key, data: ju.fit_minimax(
        data, ju.GaussianBasis(ju.gaussian_basis(key, data).centers, 25.0), 0.005, 0.005
    ),
    "sweep": lambda key, data: ju.sweep(key, data, ju.gaussian_basis(key, data)).model,
    "networks": partial(ju.fit_saddle, progress=False),
    "fit": partial(ju.fit, progress=False),
}


def predictors(seed, outcomes, treatments, hidden_t, methods, rivals):
    key, data = jax.random.key(seed), ju.separate_labels(outcomes, treatments)
    # With the same key, `fit` would compute these very residuals itself.
    residual = ju.residualize(key, data) if set(methods) - {"paper"} else data
    for name in methods:
        yield name, partial(ju.predict, METHODS[name](key, data if name == "paper" else residual))
    for name, rival in rivals.items():
        yield name, rival(outcomes, treatments, hidden_t)


def simulated(scenarios, seeds, scale, *methods):
    rows = []
    for name, scenario in tqdm(scenarios.items(), disable=None):
        jax.clear_caches()  # or the compiled programs outgrow Linux's limit on memory mappings
        errors = {}
        for seed in range(seeds):
            draw = scenario.draw(seed, scale)
            for method, predict in predictors(seed, *draw[:3], *methods):
                error = np.asarray(predict(draw.x_test)) - draw.uplift_test
                errors.setdefault(method, []).append(np.mean(error**2))
        rows.append({"scenario": name} | {m: np.sqrt(np.mean(e)) for m, e in errors.items()})
    means = {m: np.exp(np.mean([np.log(row[m]) for row in rows])) for m in errors}
    return [*rows, {"scenario": "geometric mean"} | means]


def real(folder, seeds, *methods):
    rows = []
    for load in (trials.hillstrom, trials.welfare, trials.jobs):
        jax.clear_caches()
        trial, gains = load(folder), {}
        for seed in range(seeds):
            outcomes, treatments, test = trials.split(trial, seed)
            hidden_t = trials.split(trial._replace(y=trial.t), seed)[0].label
            for method, predict in predictors(
                seed, Rows(*outcomes), treatments, hidden_t, *methods
            ):
                gains.setdefault(method, []).append(
                    float(ju.auuc_gain(predict(test.x), test.y, test.t))
                )
        error = np.mean([np.std(g, ddof=1) for g in gains.values()]) / seeds**0.5
        means = {method: np.mean(g) for method, g in gains.items()}
        rows.append({"trial": load.__name__} | means | {"standard error": error})
    return rows


def main():
    parser = report.options(__doc__)
    parser.add_argument("--sets", nargs="+", choices=["suite", "tables", "trials"])
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=["paper", "sweep", "fit"])
    parser.add_argument("--rivals", action="store_true", help='needs the extra "rivals"')
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the simulated sizes")
    given = parser.parse_args()
    warnings.simplefilter("ignore", ju.UpliftWarning)
    rivals = {}
    if given.rivals:
        from benchmarks.rivals import RIVALS as rivals
    sets, tables = given.sets or ["suite", "tables", "trials"], {}
    for name, scenarios in (("suite", SCENARIOS), ("tables", TABLES)):
        if name in sets:
            tables[f"RMSE: {name}"] = simulated(
                scenarios, given.seeds, given.scale, given.methods, rivals
            )
    if "trials" in sets and (folder := os.environ.get("JAXUPLIFT_DATA")):
        tables["AUUC gain: trials"] = real(Path(folder), given.seeds, given.methods, rivals)
    elif "trials" in sets:
        print("The real trials are skipped: JAXUPLIFT_DATA is not set.")
    report.publish(tables, given.json)


if __name__ == "__main__":
    main()
