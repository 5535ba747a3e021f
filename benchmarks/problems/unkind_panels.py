"""Panels that are drawn at random, from outside the estimator's model.

Sales multiply: a region's size, times the market's growth and seasons, times its own shocks. The
tested regions are drawn by lot, so an interval must cover whatever the sales do.
"""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxuplift as ju

_MARKED = ("going dark", "raised", "crossover", "switchback")  # these are passed with tested=
_TREATMENT_ROWS = 25  # in each cell, which is enough for a file
_MOST_SAMPLED_CELLS = 4000  # a larger panel has exact rates, which keeps a run short
_ROWS = 30_000  # of customers, unless there are over a third as many cells
_UPLIFT = 2.0


class Options(NamedTuple):
    regions: str
    earlier: str  # the number of periods before the test
    tested: str  # how many regions are
    pattern: str
    market: str
    shocks: str
    sizes: str
    outcome: str
    records: str
    side: str
    strata: str  # whether each tested region shares its shocks with some of the controls


class Simulated(NamedTuple):
    data: ju.SeparateLabels
    gains: np.ndarray  # by period: what the first treatment added to the outcome
    added: np.ndarray  # and how much of it the test added
    uplift: float  # of a customer whose x is not positive. The others' is twice that


def options(rng):
    def one_of(*levels):
        return levels[rng.integers(len(levels))]

    launches = "one launch", "one launch", "staggered", "several cells"
    pattern = one_of(*launches, *_MARKED, "always on")
    tested = one_of("one", "two to four", "half")
    outcome = one_of("amounts", "amounts", "counts", "customers who come and go", "a sample")
    records = one_of("whole", "start late", "have gaps")
    if records == "whole" and outcome in ("counts", "customers who come and go"):
        records = one_of("whole", "omit zeros")
    may_match = tested != "one" and pattern in (*launches, "going dark", "raised")
    return Options(
        regions=one_of("6-11", "12-39", "40-200"),
        earlier=one_of("8-19", "20-89", "90-400"),
        tested="all" if pattern in ("always on", "switchback") else tested,
        pattern=pattern,
        market=one_of("flat", "seasons", "growth and seasons"),
        shocks=one_of("white", "lasting", "random walk", "factors", "own trends", "heavy tails"),
        sizes=one_of("even", "skewed"),
        outcome=outcome,
        records=records,
        side=one_of("exact rates", "exact rates", "counts", "rows", "file"),
        # From a stream of its own, so that a panel without strata does not depend on the lot.
        strata="matched" if may_match and rng.spawn(1)[0].random() < 0.4 else "none",
    )


def _drawn_from(rng, span):
    low, high = map(int, span.split("-"))
    return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))


def _market(rng, kind, periods):
    period = np.arange(periods)
    slow = np.sin(2 * np.pi * (period / rng.uniform(12, 60) + rng.random()))
    seasons = 0.25 * slow + rng.normal(0, 0.1, 7)[period % 7] + rng.normal(0, 0.03, periods)
    growth = rng.choice([-0.6, 1, 1]) * rng.uniform(0.4, 1.2) * period / periods
    return np.exp({"flat": 0 * period, "seasons": seasons}.get(kind, growth + seasons))


def _shocks(rng, kind, regions, periods):
    white, period = rng.normal(size=(regions, periods)), np.arange(periods)
    if kind == "lasting":
        memory = rng.uniform(0.3, 0.95) ** np.abs(period[:, None] - period)
        return white @ np.linalg.cholesky(memory).T
    if kind == "random walk":
        return 0.5 * white + 0.3 * rng.normal(size=white.shape).cumsum(axis=1)
    if kind == "factors":
        paths = rng.normal(size=(3, periods))
        paths[1:] = 2 * paths[1:].cumsum(axis=1) / periods**0.5
        return 0.5 * white + rng.normal(size=(regions, 3)) @ paths
    if kind == "own trends":
        return white + 5 * rng.normal(size=(regions, 1)) * period / periods
    return rng.standard_t(3, white.shape) if kind == "heavy tails" else white


def _tested_cells(rng, drawn, regions, earlier, periods):
    """Those of the first group of regions, and those of a second, which may have none."""
    count = {"one": 1, "two to four": rng.integers(2, 5), "half": regions // 2, "all": regions}
    count = min(count[drawn.tested], regions if drawn.tested == "all" else regions // 2)
    rank, period = rng.permutation(regions)[:, None], np.arange(periods)
    first = (rank < count) & (period >= earlier)
    second = np.zeros_like(first)
    if drawn.pattern == "staggered":
        first &= period >= rng.integers(earlier, periods, (regions, 1))
    elif drawn.pattern == "several cells":
        second = (rank >= max(count // 2, 1)) & (rank < max(count, 2)) & (period >= earlier)
        first &= ~second
    elif drawn.pattern == "crossover":
        start = earlier if regions - 2 * count < 4 or rng.random() < 0.5 else 0
        is_late = period >= (start + periods) // 2
        first = np.where(is_late, (rank >= count) & (rank < 2 * count), rank < count)
        first &= period >= start
    elif drawn.pattern == "switchback":
        first = np.column_stack([rng.permutation(regions) < regions // 3 for _ in period])
    elif drawn.pattern == "always on":
        first |= True
    elif drawn.pattern in _MARKED:
        first &= period < periods - rng.integers(2)
    return first, second


def _matched(rng, is_tested, periods):
    """Each region's stratum, which has one tested region, and the factor of its shared shocks."""
    count = is_tested.sum()
    order = np.lexsort([rng.random(len(is_tested)), ~is_tested])
    stratum = np.argsort(order) % count
    return stratum, np.exp(0.04 * _shocks(rng, "random walk", count, periods))[stratum]


def _recorded(rng, drawn, tested, earlier):
    """Every tested region keeps some untested periods."""
    regions, periods = tested.shape
    if drawn.records == "have gaps":
        return rng.random(tested.shape) > rng.uniform(0.02, 0.12)
    if drawn.records != "start late":
        return np.ones(tested.shape, bool)
    latest = min(earlier - 4, periods // 4 if drawn.pattern == "crossover" else periods)
    start = (rng.random(regions) < 0.4) * rng.integers(latest + 1, size=regions)
    return np.arange(periods) >= start[:, None]


def simulate(rng, drawn):
    regions, earlier = _drawn_from(rng, drawn.regions), _drawn_from(rng, drawn.earlier)
    periods = earlier + rng.integers(4, min(earlier, 30) + 1)
    size = rng.lognormal(0, 1.0 if drawn.sizes == "skewed" else 0.15, (regions, 1))
    spread = 0.04 * size**-0.3 * rng.lognormal(0, 0.4, size.shape)
    shocks = _shocks(rng, drawn.shocks, regions, periods)
    demand = size * _market(rng, drawn.market, periods) * np.exp(np.clip(spread * shocks, -2, 2))

    tested, second = _tested_cells(rng, drawn, regions, earlier, periods)
    budget = rng.uniform(0.3, 0.45, tested.shape)
    usual = budget * (drawn.pattern in ("going dark", "raised"))
    rate = np.where(tested, 2 * budget * (drawn.pattern != "going dark"), usual)
    if drawn.pattern == "always on":
        rate = rng.uniform(0.1, 0.9, tested.shape)
    other = 2 * budget * second
    is_sampled = tested.size <= _MOST_SAMPLED_CELLS and not second.any()
    side = drawn.side if is_sampled else "exact rates"
    if side == "exact rates" and drawn.outcome in ("amounts", "counts"):  # spend follows size
        rate, usual, other = rate * size, usual * size, other * size

    places = pd.DataFrame(np.indices(tested.shape).reshape(2, -1).T, columns=["region", "week"])
    roles = {"population": "region", "period": "week"}
    if drawn.strata == "matched":
        stratum, shared = _matched(rng, (tested | second).any(axis=1), periods)
        places["pair"], roles["strata"], demand = stratum[places.region], "pair", demand * shared
    cells = places.assign(demand=demand.ravel(), rate=rate.ravel(), usual=usual.ravel())
    cells = cells.assign(other=other.ravel())[_recorded(rng, drawn, tested, earlier).ravel()]
    sales, declared = _sales(rng, drawn, cells)
    gains, added = (np.bincount(sales.week, sales[name], periods) for name in ("gain", "added"))
    sales = sales[sales.is_listed].drop(columns=["rate", "other"])

    if drawn.pattern in _MARKED:
        places["test"], roles["tested"] = tested.ravel(), "test"
    rates = {"rate": rate.ravel()} | ({"other": other.ravel()} if second.any() else {})
    treatments, named = _treatment_side(rng, side, places, rates, roles)
    data = ju.from_frames(sales, treatments, "y", features=[], **roles, **declared, **named)
    return Simulated(data, gains, added, _UPLIFT)


def _sales(rng, drawn, cells):
    """The outcome rows with their truth, and what their owner would declare of them.

    A row that is not listed counts only towards the truth.
    """
    absent = {"absent": 0 if drawn.records == "omit zeros" else "missing"}
    cells = cells.assign(added=cells.rate - cells.usual, is_listed=True)
    if drawn.outcome == "amounts":
        y = 20 * cells.demand + _UPLIFT * (cells.rate + cells.other)
        return cells.assign(y=y, gain=_UPLIFT * cells.added), {}
    if drawn.outcome == "counts":
        typical = 2 if drawn.records == "omit zeros" else 20
        shared = rng.poisson(_UPLIFT * np.minimum(cells.rate, cells.usual))
        gain = np.sign(cells.added) * rng.poisson(_UPLIFT * cells.added.abs())
        y = rng.poisson(typical * cells.demand + _UPLIFT * cells.other) + shared + gain.clip(0)
        listed = (y > 0) | (drawn.records != "omit zeros")
        return cells.assign(y=y, gain=gain, is_listed=listed), absent
    per_cell = max(_ROWS / len(cells), 3)
    if drawn.outcome == "a sample":
        rows = cells.loc[cells.index.repeat(1 + rng.poisson(per_cell, len(cells)))]
        x, chance = rng.normal(size=len(rows)), rng.random(len(rows))
        uplift = _UPLIFT * (1 + (x > 0))
        t, without = 1 * (chance < rows.rate), 1 * (chance < rows.usual)
        y = 20 * rows.demand + 2 * x + rng.normal(size=len(rows)) + (t + rows.other) * uplift
        declared = {"extra_features": ["x"], "rows": "fixed"}
        return rows.assign(x=x, y=y, gain=(t - without) * uplift), declared
    return _customers(rng, drawn, cells, 3 if drawn.records == "omit zeros" else per_cell), absent


def _customers(rng, drawn, cells, per_cell):
    """The campaign brings new customers, in proportion to its rate, and changes no basket."""
    expected = per_cell * cells.demand / cells.demand.mean()
    regulars = rng.poisson(expected) + (drawn.records != "omit zeros")
    usual = cells.loc[cells.index.repeat(regulars)].assign(need=0.0)
    # Each of the others comes if the rate is above their need.
    potential = 0.3 * expected.groupby(cells.region).transform("mean")
    others = cells.loc[cells.index.repeat(rng.poisson(potential))]
    rows = pd.concat([usual, others.assign(need=rng.random(len(others)))])
    comes, would_come = (rate + rows.other >= rows.need for rate in (rows.rate, rows.usual))
    y = rng.gamma(4, 2.5, len(rows))
    gain = y * (1 * comes - would_come)
    return rows.assign(y=y, gain=gain, added=np.nan, is_listed=comes)


def _treatment_side(rng, side, places, rates, roles):
    if side == "exact rates":
        return ju.cells(places.assign(**rates), rate=[*rates]), {}
    rate = rates["rate"]
    if side == "counts":
        return ju.cells(places.assign(seen=rng.binomial(60, rate), of=60), "seen", "of"), {}
    rows = places.loc[places.index.repeat(_TREATMENT_ROWS)]
    rows = rows.assign(t=rng.random(len(rows)) < rate.repeat(_TREATMENT_ROWS))
    if side == "rows":
        return rows, {"treatment": "t"}
    alone = ju.from_frames(None, rows, treatment="t", **roles)
    return ju.fit_rates(jax.random.key(0), alone), {}
