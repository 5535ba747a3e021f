"""What each ingredient of `fit` contributes: the error with that one ingredient taken out."""

import dataclasses
from unittest.mock import patch

import jax
import numpy as np
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems import TABLES
from jaxuplift.estimators.automatic import corrected
from jaxuplift.nuisances import regression, residuals
from jaxuplift.scenarios import SCENARIOS


def models(key, data):
    rows, grid = residuals.cross_fit(key, data), regression.mixtures()

    def pilot(rows=rows):
        return residuals.regression("uplift", rows.outcomes, rows.outcome_folds)

    def fitted(rows=rows):
        return corrected(pilot(rows), rows, data)

    def flattened(table, field):
        values = getattr(table, field)
        return table._replace(**{field: 0 * values + np.average(values, weights=table.mass)})

    yield "nothing", (full := fitted())
    yield "residual outcomes", fitted(rows._replace(outcomes=flattened(rows.outcomes, "mean")))
    gaps = {name: flattened(getattr(rows, name), "gap") for name in data.tables()}
    yield "a gap that varies with x", fitted(rows._replace(**gaps))
    # The candidates are a constant, a line, a process, rules, and rules with a process.
    dropped = {"rules": [3, 4], "the Gaussian process": [2, 4], "stacking": [0, 1, 2, 3]}
    for name, candidates in dropped.items():
        kept = grid[~grid[:, candidates].any(axis=1)]
        with patch.object(regression, "mixtures", return_value=kept):
            yield name, fitted()
    with patch.dict(residuals.EFFORT, uplift=residuals.EFFORT["uplift"]._replace(steps=0)):
        yield "learned scales", fitted()
    yield "the minimax step", dataclasses.replace(full, alpha=pilot().coefficients.mean(axis=0))


def main():
    parser = report.options(__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    given, errors = parser.parse_args(), {}
    for name, scenario in tqdm((SCENARIOS | TABLES).items(), disable=None):
        for seed in range(given.seeds):
            draw = scenario.draw(seed)
            for without, model in models(jax.random.key(seed), ju.separate_labels(*draw[:2])):
                # A fit can fail without an ingredient: `crossing` has no gap on average.
                found = np.inf if model.status else ju.predict(model, draw.x_test)
                error = np.mean((found - draw.uplift_test) ** 2)
                errors.setdefault(without, {}).setdefault(name, []).append(error)
        jax.clear_caches()
    table = []
    for without, found in errors.items():
        change = {n: np.sqrt(np.mean(e) / np.mean(errors["nothing"][n])) for n, e in found.items()}
        worst = max(change, key=change.get)
        table.append(
            {
                "without": without,
                "geometric mean": np.exp(np.ma.masked_invalid(np.log([*change.values()])).mean()),
                "worst": change[worst],
                "on": worst,
            }
        )
    report.publish({"RMSE over that of the whole": table[1:]}, given.json)


if __name__ == "__main__":
    main()
