"""Many columns, or one column of many levels, that move the outcome and follow the rates."""

import numpy as np
import pandas as pd
from scipy import special

CONFOUNDERS = ("none", "columns", "levels")


class Confounders:
    """Each is too weak to see. Together they shift a population by up to a standard deviation."""

    def __init__(self, rng, kind, lever):
        self.rng, self.kind = rng, kind
        self.count = round(40 * 7.5 ** rng.random())
        self.lean = rng.uniform(0.1, 0.5) * lever / lever.std()  # by population
        self.size, self.effects = rng.uniform(0.3, 1), rng.normal(size=self.count)
        numbers = [f"c{i}" for i in range(self.count)]
        self.names = {"none": [], "columns": numbers, "levels": ["shop"]}[kind]

    def added(self, frame):
        """The frame with these columns, and the index through which they act."""
        lean = self.lean[frame.k]
        if self.kind == "none":
            return frame, 0 * lean
        if self.kind == "levels":
            place = special.ndtr(self.rng.normal(size=len(frame)) + lean)
            level = np.argsort(self.effects)[(place * self.count).astype(int) % self.count]
            return frame.assign(shop=[f"s{i}" for i in level]), self.size * self.effects[level]
        direction = self.effects / np.linalg.norm(self.effects)
        x = self.rng.normal(size=(len(frame), self.count)) + np.outer(lean, direction)
        return frame.join(pd.DataFrame(x, columns=self.names)), self.size * x @ direction
