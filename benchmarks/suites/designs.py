"""Do the intervals of the average uplift and the total lift cover the truth on random designs?"""

import warnings

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.problems.random_designs import Options, options, simulate


def outcome(seed):
    """The design's options, and how one of its treatments' averages fares."""
    row = {"seed": seed} | options(np.random.default_rng([seed, 20]))[0]._asdict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        try:
            design, key = simulate(seed), jax.random.key(seed)
            data = ju.cross_fit(key, design.data)
            found, lift = ju.average_uplift(key, data), ju.lift(key, data)
        except ValueError as error:
            return row | {"said": f"Refused: {error}", "answered": False, "error": np.nan}
    said = [str(w.message) for w in caught if w.category is ju.UpliftWarning]
    treatment = seed % design.uplift.shape[1]
    if isinstance(found, dict):
        found, lift = ([*results.values()][treatment] for results in (found, lift))
    identified = None
    if "trimmed rows" in (found.target, lift.total.target):
        identified = ju.diagnose(key, data).identified_rows
        identified = identified.reshape(len(identified), -1)[:, treatment]
    miss = found.value - design.truth(treatment, found.target, identified)
    half_width = found.value - found.lower if miss > 0 else found.upper - found.value
    kept = identified if lift.total.target == "trimmed rows" else 1
    total = np.sum(kept * design.weight * design.added[:, treatment])
    is_bounded = bool(np.isfinite(found.std_error) and np.isfinite(found.upper - found.lower))
    return row | {
        "said": " ".join(dict.fromkeys(said)),
        "answered": is_bounded,
        "error": abs(miss) / half_width,
        "score": miss / found.std_error,
        "target": found.target,
        "total covered": lift.total.lower <= total <= lift.total.upper,
    }


def summary(rows):
    """`error` is in half-widths of the interval. A design that gets no interval is not covered."""
    return {
        "designs": len(rows),
        "covered": (rows.error <= 1).mean(),
        "total covered": rows["total covered"].eq(True).mean(),
        "beyond twice the half-width": (rows.error > 2).sum(),
        "refused or unbounded": 1 - rows.answered.mean(),
        "warned": (rows.said != "").mean(),
    }


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--designs", type=int, default=1500)
    parser.add_argument("--first", type=int, default=300_000, help="the first design's seed")
    given = parser.parse_args(arguments)
    seeds = range(given.first, given.first + given.designs)
    rows = pd.DataFrame([*map(outcome, tqdm(seeds, disable=None))])
    flagged = rows[(rows.error > 2) | ~rows.answered][["seed", "error", "said"]]
    tables = report.by_option(rows, Options._fields, summary) | {
        "By pair": report.by_pair(rows, Options._fields, rows.error <= 1),
        "Flagged": flagged.to_dict("records"),
    }
    report.publish(tables, given.json)
