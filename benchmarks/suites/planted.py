"""Campaigns planted in real panels, so that the noise is real and the truth is known."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import optimize, stats
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report

PLANTED = 0.03  # of each treated cell's own value


class Source(NamedTuple):
    file: str
    region: str
    period: str
    outcome: str
    untouched: str  # a query for the rows that no real treatment reached
    length: int  # of the planted campaign, in periods


SOURCES = {
    "cities": Source("cities.csv.gz", "location", "date", "Y", "date < '2021-04-01'", 15),
    "geos": Source("geos.csv", "geo", "date", "sales", "date < '2015-02-16'", 14),
    "wages": Source("wages.csv", "state", "year", "log_wage", "year > 0", 10),
    "cigarettes": Source(
        "cigarettes.csv", "State", "Year", "PacksPerCapita", "State != 'California'", 12
    ),
    "search": Source("paid_search.csv.gz", "dma", "date", "revenue", "`search stays on` == 1", 28),
    "jobless": Source("labour.csv.gz", "state", "year", "urate", "year > 0", 10),
    "hours": Source("labour.csv.gz", "state", "year", "hours", "year > 0", 6),
    "gdp": Source("gdp.csv.gz", "country", "year", "log_gdp", "year > 0", 10),
}
CUTS = 10, 20  # each panel is also cut to so many regions


class Planted(NamedTuple):
    outcome: np.ndarray  # (regions, periods)
    on: np.ndarray
    total: float


def read(source, folder):
    """Regions by periods. These exports leave out the days without sales."""
    rows = pd.read_csv(folder / source.file).query(source.untouched)
    wide = rows.pivot(index=source.region, columns=source.period, values=source.outcome)
    return wide.fillna(0).to_numpy(float)


def plant(wide, length, few, seed):
    """Treat two regions, or a quarter of them, for the last periods."""
    regions, periods = wide.shape
    chosen = np.random.default_rng(seed).permutation(regions) < (2 if few else regions // 4)
    on = np.outer(chosen, np.arange(periods) >= periods - length)
    effect = PLANTED * on * wide
    return Planted(wide + effect, on, float(effect.sum()))


def _simplex_weights(columns, target, ridge):
    """Weights of sum 1, and a free intercept, with which the columns come nearest to the target."""
    columns, target = columns - columns.mean(axis=0), target - target.mean()
    count, firm = columns.shape[1], 1e3 * np.linalg.norm(columns)
    matrix = np.vstack([columns, ridge * len(target) ** 0.5 * np.eye(count), np.full(count, firm)])
    return optimize.nnls(matrix, np.r_[target, np.zeros(count), firm], maxiter=100 * count)[0]


def synthetic_differences(outcome, on):
    """The total by synthetic difference-in-differences (Arkhangelsky et al., 2021)."""
    treated, during = on.any(axis=1), on.any(axis=0)
    before = outcome[~treated][:, ~during]
    noise = np.diff(before).std(ddof=1)
    regions = _simplex_weights(
        before.T, outcome[treated][:, ~during].mean(axis=0), on.sum() ** 0.25 * noise
    )
    periods = _simplex_weights(before, outcome[~treated][:, during].mean(axis=1), 1e-6 * noise)
    gap = outcome[treated].mean(axis=0) - regions @ outcome[~treated]
    return on.sum() * (gap[during].mean() - periods @ gap[~during])


def scaled_synthetic_differences(outcome, on):
    """The same on each region over its earlier mean, which is the stronger rival."""
    size, treated = outcome[:, ~on.any(axis=0)].mean(axis=1), on.any(axis=1)
    scaled = outcome / size[:, None]
    scaled[treated] = np.average(scaled[treated], axis=0, weights=size[treated])  # as in a total
    return synthetic_differences(scaled, on) * size[treated].mean()


def lift_of(outcome, on):
    places = pd.DataFrame(np.indices(on.shape).reshape(2, -1).T, columns=["region", "period"])
    sales, spend = (
        places.assign(y=outcome.ravel()),
        ju.cells(places.assign(on=on.ravel()), rate="on"),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The placebo test fails")
        data = ju.from_frames(sales, spend, "y", population="region", period="period")
        return ju.lift(jax.random.key(0), data)


def cut(wide, regions, seed):
    return wide[np.random.default_rng([seed, 1]).permutation(len(wide))[:regions]]


def summary(name, wide, few, seeds, regions=None):
    draws = []
    for seed in tqdm(seeds, name, disable=None):
        panel = wide if regions is None else cut(wide, regions, seed)
        outcome, on, truth = plant(panel, SOURCES[name].length, few, seed)
        lift = lift_of(outcome, on)
        rivals = synthetic_differences(outcome, on), scaled_synthetic_differences(outcome, on)
        errors = np.array([lift.total.value, *rivals]) - truth
        draws.append(
            [*errors**2, lift.total.lower <= truth <= lift.total.upper, lift.placebo < 0.05]
        )
    ours, plain, scaled, covered, rejected = np.mean(draws, axis=0)
    return {
        "panel": name,
        "treated": "two" if few else "a quarter",
        "error over SDID's": (ours / plain) ** 0.5,
        "scaled SDID's over SDID's": (scaled / plain) ** 0.5,
        "covered": covered,
        "placebo rejects": rejected,
    }


def overall(name, rows):
    """The mean of the shares, and the geometric mean of the errors."""
    table = pd.DataFrame(rows).select_dtypes(float)
    return {"panel": name} | {
        column: stats.gmean(values) if "SDID" in column else values.mean()
        for column, values in table.items()
    }


def published(folder):
    """The real campaigns in these files, beside synthetic difference-in-differences."""
    days = pd.read_csv(folder / "geos.csv").query("date <= '2015-03-15'")
    data = ju.from_frames(
        days, ju.cells(days, rate="cost"), "sales", population="geo", period="date"
    )
    found = {"geos": (ju.lift(jax.random.key(0), data), np.nan)}
    for name in ("cities", "cigarettes"):
        source = SOURCES[name]
        rows = pd.read_csv(folder / source.file)
        rows["on"] = ~rows.eval(source.untouched) & (
            rows.location.isin(["chicago", "portland"]) if name == "cities" else rows.treated > 0
        )
        panel = (
            rows.pivot(index=source.region, columns=source.period, values=c)
            for c in (source.outcome, "on")
        )
        outcome, on = (part.to_numpy() for part in panel)
        found[name] = lift_of(outcome, on), synthetic_differences(1.0 * outcome, on)
    return [
        {"panel": name, "SDID": rival}
        | {part: getattr(lift, part) for part in ("total", "per_unit", "relative", "placebo")}
        for name, (lift, rival) in found.items()
    ]


def main(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    given, folder = parser.parse_args(arguments), Path(os.environ["JAXUPLIFT_DATA"])
    seeds = range(given.first_seed, given.first_seed + given.draws)
    panels = {name: read(source, folder) for name, source in SOURCES.items()}
    rows = [summary(n, wide, few, seeds) for n, wide in panels.items() for few in (True, False)]
    means = {"the first four": rows[:8], "the last four": rows[8:], "all": rows}
    tables = {"Planted": rows + [overall(name, own) for name, own in means.items()]}
    for regions in CUTS:
        rows = [summary(n, wide, False, seeds, regions) for n, wide in panels.items()]
        tables[f"Cut to {regions} regions"] = [*rows, overall("all", rows)]
    tables["Real"] = published(folder)
    report.publish(tables, given.json)
