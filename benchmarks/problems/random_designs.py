"""Designs drawn at random, in which every assumption holds and the truth is known.

`options` draws what kind of design it is, and `simulate` its tables. To cover a new argument of
`from_frames` or `cells`, add a field to `Options`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

import jaxuplift as ju
from benchmarks.problems.exports import EXPORTS, exported
from benchmarks.problems.random_confounders import CONFOUNDERS, Confounders
from benchmarks.problems.random_strata import Strata

POPULATIONS = {
    "2": (2, 2),
    "3-4": (3, 4),
    "5-10": (5, 10),
    "11-100": (11, 100),
    "101+": (101, 2000),
}
COLUMNS = {"none": (0, 0), "few": (1, 4), "many": (8, 20)}
SIDES = ("rows", "file", "counts", "noised counts", "exact rates", "file of counts")
_ROWS = SIDES[:2]
KINDS = {"flag": 1, "labelled flag": 1, "dose": 1, "arms": 2, "two flags": 2}  # how many treatments
_LEAST_SPREAD = 0.1  # of the rates, along any direction: below it, no design is meant to be run
_STORES = ("within populations", "across populations")  # clusters that move rates and outcomes
_DOSE = 3.0  # the mean dose at a rate of 1


class Options(NamedTuple):
    populations: str
    sizes: str  # of the populations
    side: str
    kind: str
    columns: str
    population_column: str  # a column of whole populations, which the rates and the outcome follow
    own_effects: bool
    weights: str
    clusters: str
    outcome: str
    one_row: bool  # of outcomes to a population
    shifted: bool  # whether the populations differ in x
    units: bool  # whether every number has a unit from 1e-12 to 1e12
    strata: str  # whether they hold whole populations, cut across them, both, or are thin
    confounders: str
    assigned: str
    export: str  # what a platform did to the report, if the side is one
    encoding: bool  # whether the data are built from an earlier encoding


class Design(NamedTuple):
    options: Options
    data: ju.SeparateLabels
    uplift: np.ndarray  # (outcome rows, treatments)
    weight: np.ndarray
    lever: np.ndarray  # (outcome rows, treatments): the part that the population sets
    strength: np.ndarray  # and the factor on it that x sets
    added: np.ndarray  # (outcome rows, treatments): the uplift times the rate

    def truth(self, treatment, target, identified):
        """The average uplift over the outcome rows, as the target weights them."""
        square = self.lever[:, treatment] ** 2
        weight = {
            "all rows": 1,
            "trimmed rows": identified,
            "gap-weighted": square * self.strength,
            "squared-gap-weighted": square * self.strength**2,
        }[target]
        return np.average(self.uplift[:, treatment], weights=self.weight * weight)


def options(rng):
    """The options, and the number of populations. Each is drawn among those that the rest allow."""

    def one_of(*levels):
        return levels[rng.integers(len(levels))]

    populations = one_of(*POPULATIONS)
    count = round(np.exp(rng.uniform(*np.log(POPULATIONS[populations]))))
    kind = one_of(*(kind for kind, treatments in KINDS.items() if treatments < count))
    spare = count - 1 - KINDS[kind]  # contrasts that the uplift does not use up
    side, one_row = one_of("rows", *SIDES), count >= 30 and rng.random() < 0.3
    described = ("feature", "control", "outcomes' control")[: 3 * (spare >= 2)]
    clusters = ["within populations", "across populations"] * (not one_row)
    clusters += ["populations"] * (spare >= 4)
    may_cross = not one_row and (side in _ROWS or count <= 100)
    strata = ["nested"] * (count >= 12) + ["crossed"] * may_cross
    strata += ["both"] * 3 * (len(strata) == 2)  # which few designs allow
    strata += ["thin"] * 2 * (not one_row and side in (*_ROWS, "counts"))
    strata = one_of(*strata) if strata and rng.random() < 0.6 else "none"
    # A file cannot list rare levels, and a report has no columns.
    confounders = CONFOUNDERS[: {"rows": 3, "file": 2}.get(side, 1)] if not one_row else ["none"]
    confounders = one_of(*confounders, *confounders[2:])
    own_effects, clusters = count >= 5 and rng.random() < 0.5, one_of("none", "none", *clusters)
    is_by_lot = not own_effects and confounders == "none" and clusters in ("none", _STORES[1])
    is_clean = side in _ROWS or strata == "thin"
    drawn = Options(
        populations=populations,
        sizes=one_of("even", "uneven"),
        side=side,
        kind=kind,
        columns=one_of(*list(COLUMNS)[: 2 if one_row and count < 300 else 3]),
        population_column=one_of("none", *described),
        own_effects=own_effects,
        weights=one_of("none", "by row", "by population"),
        clusters=clusters,
        outcome=one_of("linear", "smooth", "rough", *["binary"] * (not one_row)),
        one_row=one_row,
        shifted=rng.random() < 0.4,
        units=rng.random() < 0.5,
        strata=strata,
        confounders=confounders,
        assigned=one_of("populations", "rows") if is_by_lot else "populations",
        export=one_of(*EXPORTS[: 4 if count > 10 else 3]) if not is_clean else "clean",
        encoding=rng.random() < 0.3,
    )
    return drawn, count


class _Column(NamedTuple):
    name: str
    shape: str  # "normal", "skewed", "categorical" or "with gaps"
    role: str  # "features", "extra_features" or "controls"
    shared: bool  # whether the treatment side has it
    unit: float

    def seen(self, z):
        """What a row with this normal score shows, and the score that its effects follow."""
        if self.shape == "categorical":
            level = np.digitize(z, [-0.5, 0.5])
            return np.array(["low", "middle", "high"])[level], 1.1 * (level - 1)
        if self.shape == "with gaps":
            empty = (z * 1000) % 1 < 0.1
            return np.where(empty, np.nan, self.unit * z), np.where(empty, 0, z)
        return self.unit * (np.exp(z) if self.shape == "skewed" else z), z


class _World:
    """What both tables of one design are drawn from."""

    def __init__(self, rng, drawn, count):
        self.rng, self.options, self.count = rng, drawn, count
        self.by_cell = drawn.side not in _ROWS
        self.columns = [
            *map(self._column, range(rng.integers(*COLUMNS[drawn.columns], endpoint=True)))
        ]
        self.shares = self._lognormal(0.7 * (drawn.sizes == "uneven"), count)
        self.shares /= self.shares.sum()
        self.weights = self._lognormal(0.8 * (drawn.weights == "by population"), (2, count))
        self.described, self.described_as = self._population_column()
        self.strata = Strata(rng, drawn.strata, count, self.by_cell, drawn.sizes == "uneven")
        self.rates, self.lever = self._rates()
        self.confounders = Confounders(rng, drawn.confounders, self.lever[:, 0])
        self.shift = 0.2 * drawn.shifted * rng.normal(size=count)
        self.own = drawn.own_effects * rng.choice([0.1, 0.3]) * rng.normal(size=count)
        self.slopes = rng.normal(size=len(self.columns)) / max(len(self.columns), 1) ** 0.5
        self.levels, self.gains = rng.uniform(0.5, 1.5, (2, KINDS[drawn.kind]))
        self.gains = self.gains * rng.choice([0, 0.5])
        self.stores = max(
            rng.integers(30, 200), 6 * count * (drawn.clusters == "within populations")
        )
        self.store_effects = 0.4 * rng.normal(size=self.stores)

    def unit(self):
        return 10 ** self.rng.uniform(-12, 12) if self.options.units else 1.0

    def _lognormal(self, sigma, size):
        return np.exp(sigma * np.clip(self.rng.normal(size=size), -3, 3))

    def _column(self, i):
        shape = self.rng.choice(["normal", "skewed", "categorical", "with gaps"])
        shared, role = (
            self.rng.random() < 0.7,
            self.rng.choice(["features", "features", "controls"]),
        )
        if self.by_cell:  # a report has at most one band, and none if its cells would be tiny
            shared = shared and i == 0 and self.count <= 100 and self.options.strata != "thin"
            shape = "categorical" if shared else shape
        role = "extra_features" if role == "features" and not shared else role
        return _Column(f"x{i}", shape, role, shared, self.unit())

    def _population_column(self):
        """Its effect on the rates and the outcome, and its values: sizes, or three types."""
        if self.count >= 10 and self.rng.random() < 0.3:
            kind = self.rng.permutation(self.count) % 3
            return self._lognormal(1.0, 3)[kind], np.array(["town", "city", "rural"])[kind]
        size = self._lognormal(self.rng.choice([0.2, 1.2]), self.count)
        return size, self.unit() * size

    def _rates(self):
        """Each population's rates, and the part of them that its own column does not explain."""
        treatments, follows = KINDS[self.options.kind], self.options.population_column != "none"
        regressors = np.column_stack([self.strata.flags(), follows * self.described])
        share = self.shares * self.weights[0]
        root = np.sqrt(share / share.sum())[:, None]
        held_out = self.rng.permutation(self.count)[: -(-self.count // 5)]
        held_out = held_out[: self.count * (self.options.export == "unlisted")]
        for least in _LEAST_SPREAD * 0.999 ** np.arange(10_000):
            if self.options.kind == "arms":
                rates = self.rng.dirichlet([0.5] * 3, self.count)[:, 1:]
            else:
                rates = self.rng.beta(0.6, 0.6, (self.count, treatments))
            rates = 0.02 + 0.75 * rates * (1 - follows * 0.6 / (1 + self.described[:, None]))
            rates = rates * self.strata.strictness[self.strata.court, None]
            rates[held_out] = 0
            lever = rates - regressors @ np.linalg.lstsq(root * regressors, root * rates)[0]
            if np.linalg.svd(root * lever)[1].min() > least:
                break
        return rates, lever

    def people(self, k):
        """A frame of people in these populations, their scores, and the factor on their rates."""
        frame, scores = pd.DataFrame({"k": k}), np.zeros((len(k), len(self.columns)))
        strength = np.ones(len(k))
        for i, column in enumerate(self.columns):
            z = self.rng.normal(size=len(k)) + self.shift[k] * (column.shared and i < 2)
            frame[column.name], scores[:, i] = column.seen(z)
            if column.shared and i == 0:
                strength = 1 + 0.2 * np.tanh(scores[:, 0])
        within = k + self.count * self.rng.integers(self.stores // self.count or 1, size=len(k))
        stores = {"within populations": within, "populations": k}
        frame["store"] = stores.get(
            self.options.clusters, self.rng.integers(self.stores, size=len(k))
        )
        if self.options.clusters in _STORES:
            strength = strength * (0.85 + 0.15 * np.tanh(2 * self.store_effects[frame.store]))
        frame, factor = self.strata.placed(frame)
        frame, index = self.confounders.added(frame)
        return frame.assign(usual=index), scores, strength * factor * (1 + 0.05 * np.tanh(index))

    def treated(self, rates):
        if self.options.kind == "dose":
            return 1.0 * self.rng.poisson(_DOSE * rates)
        if self.options.kind == "arms":
            draw, top = self.rng.random((len(rates), 1)), np.cumsum(rates, axis=1)
            return 1.0 * ((top - rates <= draw) & (draw < top))
        return 1.0 * (self.rng.random(rates.shape) < rates)

    def weight(self, table, k):
        by_row = self._lognormal(0.6 * (self.options.weights == "by row"), len(k))
        return self.weights[table, k] * by_row

    def members(self, rows, fewest):
        spare = self.rng.choice(self.count, max(rows - fewest * self.count, 0), p=self.shares)
        return self.rng.permutation(np.concatenate([np.repeat(range(self.count), fewest), spare]))

    def outcomes(self):
        """The frame with its outcome, each row's uplift, and the factor on its rates."""
        drawn, rng = self.options, self.rng
        rows = self.count if drawn.one_row else max(rng.integers(1500, 8000), 3 * self.count)
        frame, scores, strength = self.people(k := self.members(rows, 1))
        modifiers = [i for i, c in enumerate(self.columns) if c.role != "controls"][:2]
        bend = np.sign if drawn.outcome == "rough" else np.tanh
        uplift = self.levels + self.gains * bend(scores[:, modifiers].sum(axis=1, keepdims=True))
        if drawn.population_column == "feature" and self.count >= 30:
            uplift = uplift + self.gains * self.described[k, None] / self.described.max()
        uplift = uplift / (_DOSE if drawn.kind == "dose" else 1)
        effect = np.sum(uplift * self.treated(self.rates[k] * strength[:, None]), axis=1)
        skewed = np.array([column.shape == "skewed" for column in self.columns], bool)
        raw = np.where(skewed, np.exp(scores), scores)
        rest = (raw if drawn.outcome == "linear" else bend(scores)) @ self.slopes + self.own[k]
        rest = rest + self.strata.effect(frame, scores) + frame.usual.to_numpy()
        if drawn.clusters in _STORES:
            rest = rest + self.store_effects[frame.store]
        described = (drawn.population_column != "none") * self.described[k]
        if drawn.outcome == "binary":
            chance = 0.2 + 0.15 * np.tanh(rest / 2) + 0.2 * described / self.described.max()
            frame["y"] = 1.0 * (rng.random(len(k)) < chance + 0.1 * effect)
            return frame, 0.1 * uplift, strength
        noise = rng.normal(size=len(k))
        if drawn.outcome == "rough":
            noise = rng.standard_t(5, len(k)) * np.exp(0.4 * scores[:, :1].sum(axis=1))
        noise = noise * (0.3 if drawn.one_row else 1)
        frame["y"] = rng.choice([0, 20]) + rest + 2 * described + effect + noise
        return frame, uplift, strength

    def treatments(self):
        """The frame of treatment rows, and their rates."""
        rows = max(self.rng.integers(2500, 8000), 5 * self.count)
        fewest = 40 if self.options.side == "file" else 1  # it leaves out smaller populations
        if (
            self.by_cell and self.options.strata != "thin"
        ):  # a file leaves out cells of under 20 people
            small = 20 if "file" in self.options.side else 8
            rows, fewest = 4 * rows, small if self.count > 100 else 150 * self.strata.years
        frame, _, strength = self.people(k := self.members(rows, fewest))
        return frame, self.rates[k] * strength[:, None]


def simulate(seed):
    rng = np.random.default_rng([seed, 20])
    drawn, count = options(rng)
    world = _World(rng, drawn, count)
    (sales, uplift, strength), (ads, rates) = world.outcomes(), world.treatments()
    kept, seen = world.strata.matched(sales, ads)
    sales, uplift, strength = sales[kept].reset_index(drop=True), uplift[kept], strength[kept]
    ads, rates = ads[seen].reset_index(drop=True), rates[seen]
    y_unit, sales_k = world.unit(), sales.k.to_numpy()
    sales["y"] *= y_unit

    roles: dict[str, Any] = {
        role: [c.name for c in world.columns if c.role == role]
        for role in ("features", "extra_features", "controls")
    }
    shared = [c.name for c in world.columns if c.shared]
    roles[("features", "controls")[seed % 2]] += world.confounders.names
    shared += world.confounders.names
    if drawn.population_column != "none":
        sales["size"], ads["size"] = world.described_as[sales.k], world.described_as[ads.k]
        roles["features" if drawn.population_column == "feature" else "controls"].append("size")
        shared += ["size"] * (drawn.population_column != "outcomes' control")
    if world.strata.names:
        roles["strata"] = world.strata.names
        shared += world.strata.names
    weight = world.weight(0, sales_k)
    if drawn.weights != "none":
        weight = world.unit() * weight
        sales["w"], ads["w"] = weight, world.unit() * world.weight(1, ads.k)
        roles["weight"] = "w"
    if drawn.clusters != "none":
        roles["cluster"] = "store"

    side, declared, t_units = (_report if world.by_cell else _rows)(world, ads, rates, shared)
    if "file" in drawn.side:
        theirs = {
            role: [c for c in roles[role] if c in shared] for role in ("features", "controls")
        }
        theirs["strata"] = roles.get("strata")
        if not world.by_cell:
            theirs |= {role: roles.get(role) for role in ("weight", "cluster")}
        alone = ju.from_frames(None, side, population="k", **theirs, **declared)
        side, declared = ju.fit_rates(jax.random.key(seed), alone), {}
    roles["assigned"] = drawn.assigned
    data = ju.from_frames(sales, side, "y", population="k", **roles, **declared)
    if drawn.encoding:
        roles["encoding"] = data.encoding
        data = ju.from_frames(sales, side, "y", population="k", **roles, **declared)
    added = (
        y_unit
        * uplift
        * world.rates[sales_k]
        * strength[:, None]
        * (_DOSE if drawn.kind == "dose" else 1)
    )
    uplift = uplift * y_unit / t_units
    weight = weight * (np.asarray(data.outcomes.weight) > 0)  # a file may have left some out
    return Design(drawn, data, uplift, weight, world.lever[sales_k], strength, added)


def _rows(world, ads, rates, shared):
    """The treatment side, the arguments that declare its treatments, and their units."""
    kind, t = world.options.kind, world.treated(rates)
    ads = ads[["k", "store", *shared, *["w"] * ("w" in ads)]]
    if kind == "two flags":
        return ads.assign(a=t[:, 0], b=t[:, 1]), {"treatment": ["a", "b"]}, 1
    if kind == "dose":
        unit = world.unit()
        return ads.assign(t=unit * t[:, 0]), {"treatment": "t", "dose": True}, unit
    if kind == "flag":
        return ads.assign(t=t[:, 0]), {"treatment": "t"}, 1
    labels = np.array(["none", "a", "b"])[(t @ [1, 2][: t.shape[1]]).astype(int)]
    named = {"untreated": "none"} if kind == "arms" else {"treated": "a"}
    return ads.assign(t=labels), {"treatment": "t"} | named, 1


def _report(world, ads, rates, shared):
    """The same for a report by population and band."""
    kind, side, names = world.options.kind, world.options.side, ["a", "b"][: rates.shape[1]]
    exact = side == "exact rates"
    values = rates * (_DOSE if kind == "dose" else 1) if exact else world.treated(rates)
    table = ads[["k", *shared]].assign(people=1, **dict(zip(names, values.T, strict=True)))
    table = table.groupby(["k", *shared], as_index=False).sum()
    if exact:
        units = np.array([world.unit() for _ in names])
        table[names] = table[names].to_numpy() * units / table.people.to_numpy()[:, None]
    table, options = exported(world.rng, table, names, world.options.export, side)
    if exact:
        people = "people" if "bands" in options else None
        return ju.cells(table, rate=names, out_of=people, **options), {}, units
    table["noise"] = (side == "noised counts") * 0.5 * np.sqrt(table.people.fillna(0))
    table[names] += table.noise.to_numpy()[:, None] * world.rng.normal(
        size=(len(table), len(names))
    )
    declared = {"dose": {"dose": True}, "arms": {"untreated": "none"}}.get(kind, {})
    return ju.cells(table, names, "people", noise="noise", **options), declared, 1
