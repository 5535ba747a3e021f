"""Do the intervals on a panel cover the truth, on panels that are drawn at random?"""

import warnings
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

import jaxuplift as ju
from benchmarks import report

_MARKED = ("raised", "stopped", "switchback")
_TREATMENT_ROWS = 25  # in each cell, which is enough for a file


class Options(NamedTuple):
    pattern: str
    tested: str  # how many regions are
    periods: str
    shocks: str
    sizes: str  # if skewed, the season, the shocks and any dose follow them
    rows: str
    side: str
    missing: bool  # whether a tenth of the cells have no outcome row
    growing: bool  # whether the effect grows after the launch


def options(rng):
    def one_of(*levels):
        return levels[rng.integers(len(levels))]

    pattern = one_of("one launch", "one launch", "staggered", "always on", *_MARKED)
    tested = "all" if pattern in ("always on", "switchback") else one_of("1", "2-4", "a third")
    return Options(
        pattern=pattern,
        tested=tested,
        periods=one_of("8-15", "16-40", "41-100"),
        shocks=one_of("white", "lasting", "random walk", "a common factor", "heavy tails"),
        sizes=one_of("even", "skewed"),
        rows=one_of("totals", "totals", "customers"),
        side=one_of("exact rates", "exact rates", "counts", "rows", "file"),
        missing=rng.random() < 0.3,
        growing=pattern in ("one launch", "staggered") and rng.random() < 0.5,
    )


def _shocks(rng, kind, shape):
    white, week = rng.normal(size=shape), np.arange(shape[1])
    return {
        "white": white,
        "lasting": white @ np.linalg.cholesky(0.8 ** np.abs(week[:, None] - week)).T,
        "random walk": 0.5 * white + 0.4 * rng.normal(size=shape).cumsum(axis=1),
        "a common factor": white + np.outer(*(rng.normal(size=n) for n in shape)),
        "heavy tails": rng.standard_t(4, shape),
    }[kind]


def _rates(rng, drawn, size, periods):
    """The tested cells, and the rates with the test and without it."""
    regions, week = len(size), np.arange(periods)
    count = {"1": 1, "2-4": rng.integers(2, 5), "a third": regions // 3, "all": regions}
    chosen = np.argsort(np.argsort(-np.log(size[:, 0]) - 2 * rng.normal(size=regions)))
    launch = rng.integers(periods // 2, periods - 1, regions if drawn.pattern == "staggered" else 1)
    tested = (chosen < count[drawn.tested])[:, None] & (week >= launch[:, None])
    budget = rng.uniform(0.3, 0.45, tested.shape)
    if drawn.pattern == "always on":
        return tested | True, rng.uniform(0.1, 0.9, tested.shape), 0 * budget
    if drawn.pattern == "switchback":
        tested = (np.arange(regions)[:, None] + week + rng.integers(3, size=periods)) % 2 == 0
        tested = tested & (week % 3 > 0)
    elif drawn.pattern in _MARKED:
        tested = tested & (week < periods - 1)
    usual = budget * (drawn.pattern in ("raised", "stopped"))
    return tested, np.where(tested, 2 * budget * (drawn.pattern != "stopped"), usual), usual


def simulate(seed):
    """The options, the data, and the true total, effect per unit, and averages."""
    rng = np.random.default_rng([seed, 24])
    drawn = options(rng)
    shape = rng.integers(15, 80), rng.integers(*map(int, drawn.periods.split("-")), endpoint=True)
    size = rng.lognormal(0, 0.9 if drawn.sizes == "skewed" else 0.1, (shape[0], 1))
    season = 1 + 0.2 * np.sin(np.arange(shape[1]) / 3) + 0.05 * rng.normal(size=shape[1])
    base = 20 * size * season + 0.3 * size**0.8 * _shocks(rng, drawn.shocks, shape)
    tested, rate, usual = _rates(rng, drawn, size, shape[1])
    is_dose = drawn.side == "exact rates" and drawn.rows == "totals"
    rate, usual = (part * (size if is_dose else 1) for part in (rate, usual))
    power = 1 + drawn.growing * 0.1 * tested.cumsum(axis=1)

    present = np.flatnonzero(rng.random(rate.size) >= 0.1 * drawn.missing)
    is_total = drawn.rows == "totals"
    cell = present if is_total else rng.choice(present, max(8 * len(present), 6000))
    x = rng.normal(size=len(cell))
    uplift = power.flat[cell] * (1 + (not is_total) * (x > 0))
    chance, draw = (rate.flat[cell], usual.flat[cell]), rng.random(len(cell))
    t, without = chance if is_total else (1.0 * (draw < part) for part in chance)
    own = 0 if is_total else x * (1 + season[cell % shape[1]]) + rng.normal(size=len(cell))
    places = pd.DataFrame(np.indices(shape).reshape(2, -1).T, columns=["region", "week"])
    sales = places.iloc[cell].assign(x=x, y=base.flat[cell] + own + t * uplift)

    roles = {"population": "region", "period": "week"}
    if drawn.pattern in _MARKED:
        places["test"], roles["tested"] = tested.ravel(), "test"
    side, declared = _treatment_side(rng, drawn.side, places, rate.ravel(), roles)
    features = ["x"] * (not is_total)
    data = ju.from_frames(sales, side, "y", extra_features=features, **roles, **declared)
    added = (rate - usual).flat[cell]
    typical = np.average(power.flat[cell], weights=added)
    truth = {"total": (t - without) @ uplift, "per_unit": typical * (1 if is_total else 1.5)}
    return drawn, data, truth | {"average": truth["per_unit"], "segment": 2 * typical}


def _treatment_side(rng, side, places, rate, roles):
    if side == "exact rates":
        return ju.cells(places.assign(rate=rate), rate="rate"), {}
    if side == "counts":
        return ju.cells(places.assign(seen=rng.binomial(60, rate), of=60), "seen", "of"), {}
    rows = places.loc[places.index.repeat(_TREATMENT_ROWS)]
    rows = rows.assign(t=rng.random(len(rows)) < rate.repeat(_TREATMENT_ROWS))
    if side == "rows":
        return rows, {"treatment": "t"}
    alone = ju.from_frames(None, rows, treatment="t", **roles)
    return ju.fit_rates(jax.random.key(0), alone), {}


def outcome(seed):
    """Each answer's error, in half-widths of its interval."""
    row, key = (
        {"seed": seed} | options(np.random.default_rng([seed, 24]))._asdict(),
        jax.random.key(seed),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ju.UpliftWarning)
        try:
            drawn, data, truth = simulate(seed)
        except ValueError as error:
            return row | {"said": f"Refused: {error}"}
        data = ju.cross_fit(key, data) if drawn.rows == "customers" else data
        lift = ju.lift(key, data)
        found = {"total": lift.total, "per_unit": lift.per_unit}
        if drawn.rows == "customers":
            found["average"] = ju.average_uplift(key, data)
            found["segment"] = ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0)[1]
    for name, (value, _, lower, upper, *_) in found.items():
        row[name] = abs(value - truth[name]) / ((upper - lower) / 2)
    said = " ".join(str(w.message) for w in caught if w.category is ju.UpliftWarning)
    return row | {"placebo": lift.placebo, "said": said}


def summary(rows):
    errors = rows[["total", "per_unit", "average", "segment"]]
    covered = {f"{name} covered": (own.dropna() <= 1).mean() for name, own in errors.items()}
    return (
        {"panels": len(rows)}
        | covered
        | {
            "beyond twice the half-width": (errors > 2).any(axis=1).sum(),
            "placebo rejects": (rows.placebo.dropna() < 0.05).mean(),
            "warned or refused": (rows.said != "").mean(),
        }
    )


def main():
    parser = report.options(__doc__)
    parser.add_argument("--panels", type=int, default=1000)
    parser.add_argument("--first", type=int, default=100_000, help="the first panel's seed")
    given = parser.parse_args()
    seeds = range(given.first, given.first + given.panels)
    rows = pd.DataFrame([*map(outcome, tqdm(seeds, disable=None))])
    flagged = rows[rows.said != ""][["seed", "total", "said"]].to_dict("records")
    report.publish(
        report.by_option(rows, Options._fields, summary) | {"Flagged": flagged}, given.json
    )


if __name__ == "__main__":
    main()
