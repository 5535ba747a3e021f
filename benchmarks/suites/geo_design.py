"""`design` on real panels: its error on the periods that follow, against regions drawn by lot."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report
from benchmarks.suites.planted import SOURCES, lift_of, read

SHARE = 0.2
DAILY = "cities", "geos", "search"
RANDOM_SETS = 3  # for each draw


def draw_of(wide, length, seed):
    """Three quarters of the regions, up to some late period. The last `length` are held out."""
    rng = np.random.default_rng(seed)
    regions, periods = wide.shape
    end = rng.integers(max(int(0.75 * periods), 2 * length + 4), periods + 1)
    return wide[rng.permutation(regions)[: int(0.75 * regions)], :end]


def by_lot(past, rng):
    """Two or more regions that hold about the share."""
    level = past.mean(axis=1)
    while True:
        order = rng.permutation(len(level))
        held = np.cumsum(level[order]) / level.sum()
        count = np.argmin(np.abs(held - SHARE)) + 1
        if count >= 2 and abs(held[count - 1] / SHARE - 1) < 0.15:
            return order[:count]


def frame_of(past):
    places = pd.DataFrame(np.indices(past.shape).reshape(2, -1).T, columns=["region", "period"])
    return places.assign(y=past.ravel())


def designed(history, length, seed=0):
    key = jax.random.key(seed)
    return ju.design(key, history, "y", "region", "period", share=SHARE, periods=length)


def relative_lift(outcome, tested, length):
    on = np.zeros(outcome.shape, bool)
    on[tested, -length:] = True
    return lift_of(outcome, on).relative


def summary(name, wide, seeds):
    length = SOURCES[name].length
    draws = []
    for seed in tqdm(seeds, name, disable=None):
        outcome = draw_of(wide, length, seed)
        past = outcome[:, :-length]
        test = designed(frame_of(past), length, seed)
        lift = relative_lift(outcome, test.tested, length)
        rng = np.random.default_rng([seed, 1])
        others = [relative_lift(outcome, by_lot(past, rng), length) for _ in range(RANDOM_SETS)]
        draws.append(
            [
                lift.value**2,
                np.mean([other.value**2 for other in others]),
                test.std_error**2,
                lift.lower <= 0 <= lift.upper,
                lift.lower + test.detectable > 0,
            ]
        )
    ours, at_random, promised, covered, found = np.mean(draws, axis=0)
    return {
        "panel": name,
        "error over a random set's": (ours / at_random) ** 0.5,
        "promised over real": (promised / ours) ** 0.5,
        "covered": covered,
        "detectable lift found": found,
    }


def by_geox(past, length):
    """The regions that Meridian GeoX would test, with its own defaults."""
    import meridian_geox as geox

    frame = frame_of(past)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.period, "D")
    table = pd.DataFrame(
        {"date": days, "location": frame.region.astype(str), "conversions": frame.y}
    )
    config = geox.DesignConfig(experiment_duration=pd.Timedelta(days=length).to_pytimedelta())
    designs = geox.run_design(table, config, geox.Constraints(max_conversions_percent=SHARE))
    (cell,) = designs.designs[designs.design_metrics.design_id.iloc[0]].designs.values()
    return [*map(int, cell.treatment_geos)]


def beside_geox(name, wide, seeds):
    """GeoX asks for three times the test's length, so the test is at most a quarter of the draw."""
    draws = []
    for seed in tqdm(seeds, name, disable=None):
        outcome = draw_of(wide, SOURCES[name].length, seed)
        length = min(SOURCES[name].length, outcome.shape[1] // 4)
        past = outcome[:, :-length]
        start = time.process_time()
        ours = designed(frame_of(past), length, seed).tested
        middle = time.process_time()
        theirs = by_geox(past, length)
        times = middle - start, time.process_time() - middle
        rng = np.random.default_rng([seed, 1])
        sets = ours, theirs, *(by_lot(past, rng) for _ in range(10))
        errors = np.square([relative_lift(outcome, tested, length).value for tested in sets])
        draws.append([*errors[:2], errors[2:].mean(), *times])
    ours, theirs, at_random = np.mean(draws, axis=0)[:3] ** 0.5
    our_time, their_time = np.median(draws, axis=0)[3:]
    return {
        "panel": name,
        "our error over a random set's": ours / at_random,
        "GeoX's": theirs / at_random,
        "our CPU seconds": our_time,
        "GeoX's seconds": their_time,
    }


def seconds(regions, periods=90):
    """On a simulated history, from the frame to the result."""
    rng = np.random.default_rng(0)
    noise = 1 + 0.05 * rng.normal(size=(regions, periods))
    history = frame_of(rng.lognormal(6, 1, (regions, 1)) * noise)
    start = time.process_time()
    designed(history, 14)
    return {"regions": regions, "CPU seconds": time.process_time() - start}


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--draws", type=int, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--geox", action="store_true", help="compare with meridian-geox instead")
    given = parser.parse_args(arguments)
    folder = Path(os.environ["JAXUPLIFT_DATA"])
    seeds = range(given.first_seed, given.first_seed + given.draws)
    if given.geox:
        rows = [beside_geox(name, read(SOURCES[name], folder), seeds) for name in DAILY]
        report.publish({"Beside Meridian GeoX": rows}, given.json)
        return
    rows = [summary(name, read(source, folder), seeds) for name, source in SOURCES.items()]
    figures = pd.DataFrame(rows).drop(columns="panel")
    means = {c: stats.gmean(v) if "over" in c else v.mean() for c, v in figures.items()}
    times = [seconds(regions) for regions in (100, 1_000, 10_000)]
    report.publish({"Designs": [*rows, {"panel": "all"} | means], "Time": times}, given.json)
