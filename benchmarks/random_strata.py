"""The strata of a random design. They move the rates and the outcome together."""

import numpy as np

_NAMES = {"none": [], "nested": ["court"], "crossed": ["year"], "both": ["court", "year"]}


class Strata:
    """Courts hold whole populations. Years cut across them, each with a mix of its own."""

    def __init__(self, rng, kind, count, by_cell):
        self.rng = rng
        self.names = _NAMES[kind]
        courts = max(count // rng.integers(5, 30), 2) if "court" in self.names else 1
        self.court = rng.permutation(count) % courts
        self.strictness = rng.uniform(0.7, 1, courts) if courts > 1 else np.ones(1)
        # A report has a cell for each population and year, so its years are few.
        most = 3 if by_cell else 40
        self.years = round(2 * (most / 2) ** rng.random()) if "year" in self.names else 1
        self.trend = np.linspace(1, 0.6, self.years)
        self.tilt = rng.uniform(-0.5, 0.5, count)
        self.own, self.slope = rng.normal(size=(2, courts)) * (courts > 1)

    def flags(self):
        """Populations by courts."""
        return np.eye(len(self.strictness))[self.court]

    def placed(self, frame):
        """The frame with its strata, and the factor of each row's year on its rates."""
        place = self.rng.random(len(frame)) ** np.exp(0.4 * self.tilt[frame.k])
        year = (self.years * place).astype(int)
        return frame.assign(court=self.court[frame.k], year=year), self.trend[year]

    def effect(self, frame, scores):
        """On the outcome. That of a court varies with the first column."""
        court, first = frame.court.to_numpy(), scores[:, :1].sum(axis=1)
        level = 4 * (self.strictness[court] + self.trend[frame.year] - 2) + 0.5 * self.own[court]
        return level + 0.3 * self.slope[court] * first
