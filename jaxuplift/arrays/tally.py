"""Sums by a key whose values are not known beforehand."""

import dataclasses

import numpy as np

from jaxuplift.arrays.groups import group_sums


@dataclasses.dataclass(frozen=True)
class Tally:
    keys: np.ndarray  # rising
    sums: np.ndarray

    def __add__(self, other: "Tally") -> "Tally":
        if np.array_equal(self.keys, other.keys):
            return Tally(self.keys, self.sums + other.sums)
        return tally(np.append(self.keys, other.keys), np.concatenate([self.sums, other.sums]))


def tally(keys: np.ndarray, values: np.ndarray) -> Tally:
    distinct, position = np.unique(keys, return_inverse=True)
    return Tally(distinct, group_sums(values, position, len(distinct)))
