"""The strata of a random design. They move the rates and the outcome together."""

import numpy as np

_NAMES = {
    "none": [],
    "nested": ["court"],
    "crossed": ["year"],
    "both": ["court", "year"],
    "thin": ["term"],
}
_ROWS = 5000  # about as many as a table has
_SERVED = 0.4  # of the years, by each population in thin strata


class Strata:
    """Courts hold whole populations. Years cut across them, each with a mix of its own.

    Thin strata are a court's terms, of a few rows each. A population serves in only some of them,
    and no term joins two courts.
    """

    def __init__(self, rng, kind, count, by_cell, uneven):
        self.rng, self.is_thin = rng, kind == "thin"
        self.names = _NAMES[kind]
        each = round(2 * 15 ** rng.random())
        courts = (
            max(count // each, 1 if self.is_thin else 2)
            if kind in ("nested", "both", "thin")
            else 1
        )
        self.court = rng.permutation(count) % courts
        if uneven:  # each keeps two populations
            chance = rng.dirichlet(np.full(courts, 0.7))
            self.court = np.r_[np.arange(2 * courts) % courts, rng.choice(courts, count, p=chance)]
            self.court = rng.permutation(self.court[:count])
        self.strictness = rng.uniform(0.7, 1, courts) if courts > 1 else np.ones(1)
        # A report has a cell for each population and year, so its years are few.
        most = 3 if by_cell else 40
        self.years = round(2 * (most / 2) ** rng.random()) if "year" in self.names else 1
        if self.is_thin:
            self.years = max(round(_ROWS / courts / rng.uniform(4, 15)), 3)
        self.trend = np.linspace(1, 0.6, self.years)
        self.tilt = rng.uniform(-0.5, 0.5, count)
        self.served = max(_SERVED, 1 - self.court.size / courts / 10) if self.is_thin else 1
        self.own, self.slope = rng.normal(size=(2, courts)) * (courts > 1)

    def flags(self):
        """Populations by courts."""
        return np.eye(len(self.strictness))[self.court]

    def placed(self, frame):
        """The frame with its strata, and the factor of each row's year on its rates."""
        place = self.rng.random(len(frame)) ** np.exp(0.4 * self.tilt[frame.k])
        place = self.served * place + (1 - self.served) * (self.tilt[frame.k] + 0.5)
        court, year = self.court[frame.k], (self.years * place).astype(int)
        return frame.assign(court=court, year=year, term=court * self.years + year), self.trend[
            year
        ]

    def effect(self, frame, scores):
        """On the outcome. That of a court varies with the first column."""
        court, first = frame.court.to_numpy(), scores[:, :1].sum(axis=1)
        level = 4 * (self.strictness[court] + self.trend[frame.year] - 2) + 0.5 * self.own[court]
        return level + 0.3 * self.slope[court] * first

    def matched(self, sales, ads):
        """Whether each row of each table stays, once those of labels on one side only are gone."""
        kept = np.ones(len(sales), bool), np.ones(len(ads), bool)
        before = None
        while before != (before := sum(map(np.sum, kept))):
            for name in ("k", *self.names):
                shared = np.intersect1d(sales[name][kept[0]], ads[name][kept[1]])
                kept = kept[0] & np.isin(sales[name], shared), kept[1] & np.isin(ads[name], shared)
        return kept
