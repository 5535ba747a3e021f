"""One tested city among a few, as in the comparison of geo tools that Recast published."""

from typing import NamedTuple

import numpy as np
from scipy import signal
from tqdm import tqdm

from benchmarks import report
from benchmarks.suites.planted import lift_of

DAYS, LIFT = 15, 0.075  # of the test


class Case(NamedTuple):
    controls: int = 20
    earlier: int = 90
    enlarged: float = 1.0  # the tested city's mean, over that of the median city
    is_calm: bool = False  # whether it keeps the median city's noise, as a part of its sales


CASES = {
    "20 controls, 90 days before": Case(),
    "a tested city five times as large": Case(enlarged=5),
    "the same, with the median city's noise": Case(enlarged=5, is_calm=True),
    "9 controls": Case(controls=9),
    "30 days before": Case(earlier=30),
}


def draw(case, seed):
    """Cities by days with no campaign, and the cells of the test."""
    rng, day = np.random.default_rng([seed, 35]), np.arange(case.earlier + DAYS)
    mean = np.sort(rng.lognormal(np.log(4000), 0.6, case.controls + 1))
    is_tested = np.arange(len(mean)) == len(mean) // 2
    mean, before = np.where(is_tested, case.enlarged, 1) * mean, mean
    size = before if case.is_calm else mean
    market = 1.001**day * (1 + 0.1 * np.sin(2 * np.pi * day / 7))
    innovations = (
        0.2 * np.sqrt(size / size.mean())[:, None] * rng.normal(size=(len(mean), len(day)))
    )
    noise = signal.lfilter([1], [1, -0.3], innovations)
    return np.outer(mean, market) * np.exp(noise), np.outer(is_tested, day >= case.earlier)


def excludes_zero(case, seed, lift):
    sales, on = draw(case, seed)
    total = lift_of(sales * (1 + lift * on), on).total
    return total.lower > 0 or (not lift and total.upper < 0)


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args(arguments)
    seeds = range(given.first_seed, given.first_seed + given.draws)
    rows = [
        {"case": name}
        | {
            figure: np.mean([excludes_zero(case, s, lift) for s in tqdm(seeds, name, disable=None)])
            for figure, lift in {"false positives": 0, "power": LIFT}.items()
        }
        for name, case in CASES.items()
    ]
    report.publish({"One tested city": rows}, given.json)
