"""Do the intervals of the average uplift and the total lift cover the truth on random designs?"""

import re
import warnings

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.random_designs import Options, options, simulate

# This one is about what a file gives away, and not about the estimate.
_PRIVACY = "can expose a person"
# A design with suppressed cells is to be told of them.
_SUPPRESSED = re.compile("suppresses or lacks|the treatment side has no data")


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
            return row | {"said": f"Refused: {error}", "error": np.nan, "score": np.nan}
    said = [str(w.message) for w in caught if w.category is ju.UpliftWarning]
    if row["export"] == "suppressed":
        said = [message for message in said if not _SUPPRESSED.search(message)]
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
    said += ["The interval is unbounded."] * bool(np.isinf(found.upper - found.lower))
    return row | {
        "said": " ".join(dict.fromkeys(message for message in said if _PRIVACY not in message)),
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
        "warned, refused or unbounded": (rows.said != "").mean(),
    }


def main():
    parser = report.options(__doc__)
    parser.add_argument("--designs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=100_000, help="the first design's seed")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.designs)
    rows = pd.DataFrame([*map(outcome, tqdm(seeds, disable=None))])
    flagged = rows[(rows.error > 2) | (rows.said != "")][["seed", "error", "said"]]
    tables = report.by_option(rows, Options._fields, summary) | {
        "Flagged": flagged.to_dict("records")
    }
    report.publish(tables, given.json)


if __name__ == "__main__":
    main()
