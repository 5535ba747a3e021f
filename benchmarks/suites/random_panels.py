"""Do the intervals on a panel cover the truth, on panels that are drawn at random?"""

import warnings

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.unkind_panels import Options, options, simulate

_MOST_FITTED_ROWS = 40_000  # the averages need a fit, which would take most of a run
_ANSWERS = ["total", "per_unit", "average", "segment"]


def _answers(key, drawn, panel):
    """Each answer with its truth, and the placebo's p-value."""
    data = panel.data
    is_fitted = drawn.outcome == "a sample" and len(data.outcomes.x) <= _MOST_FITTED_ROWS
    data = ju.cross_fit(key, data) if is_fitted else data

    def first(results):
        return results["rate"] if drawn.pattern == "several cells" else results

    lift = first(ju.lift(key, data))
    compared = lift.table()["period"]
    total, added = panel.gains[compared].sum(), panel.added[compared].sum()
    found = {"total": (lift.total, total)}
    if np.isfinite(added):
        per_unit = panel.uplift * (1.5 if drawn.outcome == "a sample" else 1)
        found["per_unit"] = lift.per_unit, per_unit
    if is_fitted:
        segments = first(ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0))
        found["average"] = first(ju.average_uplift(key, data)), 1.5 * panel.uplift
        found["segment"] = segments[1], 2 * panel.uplift
    return found, lift.placebo


def outcome(seed):
    """Each answer's error, as a part of its interval's reach towards the truth."""
    rng = np.random.default_rng([seed, 34])
    drawn = options(rng)
    row = {"seed": seed} | drawn._asdict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        try:
            found, placebo = _answers(jax.random.key(seed), drawn, simulate(rng, drawn))
        except ValueError as error:
            return row | {"refusal": str(error)}
    for name, ((value, _, lower, upper, *_), truth) in found.items():
        reach = upper - value if truth > value else value - lower
        row[name] = 0.0 if np.isinf(upper - lower) else abs(truth - value) / reach
    warned = any(warning.category is ju.UpliftWarning for warning in caught)
    return row | {"placebo": placebo, "warned": warned, "refusal": ""}


def summary(rows):
    errors = rows.reindex(columns=_ANSWERS)
    covered = {f"{name} covered": (own.dropna() <= 1).mean() for name, own in errors.items()}
    return {
        "panels": len(rows),
        **covered,
        "unbounded": (rows.total == 0).mean(),
        "beyond twice the reach": (errors > 2).any(axis=1).sum(),
        "placebo rejects": (rows.placebo.dropna() < 0.05).mean(),
        "warned": rows.warned.astype(float).mean(),
        "refused": (rows.refusal != "").mean(),
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--panels", type=int, default=2000)
    parser.add_argument("--first", type=int, default=200_000, help="the first panel's seed")
    given = parser.parse_args(arguments)
    seeds = range(given.first, given.first + given.panels)
    rows = pd.DataFrame([*map(outcome, tqdm(seeds, disable=None))])
    tables = report.by_option(rows, Options._fields, summary)
    refused = rows[rows.refusal != ""][["seed", "refusal"]].to_dict("records")
    answered = rows.dropna(subset="total")
    pairs = report.by_pair(answered, Options._fields, answered.total <= 1)
    report.publish(tables | {"By pair": pairs, "Refused": refused}, given.json)
