"""What a pass has seen of a table. Neither the rows' order nor a float's last bits change it."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from jaxuplift.sources.words import joined, uniform, words_of

# How far a value may move, in units of its precision. A sum of n terms in another order moves by
# about √n of them. Even in float32, this still shows one changed value among 100 million.
_ROUNDINGS = {pa.float64(): 1e6, pa.float32(): 300.0, pa.float16(): 1.0}


@dataclasses.dataclass(frozen=True)
class Checksum:
    """Everything but floats is summed as words, exactly. Floats are summed as numbers.

    They are multiplied by a random factor that the rest of their row decides, and by the next float
    of the row, so values that trade rows are seen too.
    """

    rows: int = 0
    words: int = 0
    sums: Any = 0.0
    squares: Any = 0.0  # of what rounding may have moved each term by

    def __add__(self, other: "Checksum") -> "Checksum":
        words = (self.words + other.words) % 2**64
        return Checksum(
            self.rows + other.rows, words, self.sums + other.sums, self.squares + other.squares
        )

    def agrees_with(self, other: "Checksum") -> bool:
        if (self.rows, self.words) != (other.rows, other.words):
            return False
        return bool(np.all(np.abs(self.sums - other.sums) <= np.sqrt(self.squares)))


def checksum(table: "pa.Table") -> Checksum:
    floats = [i for i, column in enumerate(table.columns) if column.type in _ROUNDINGS]
    exact = (words_of(column) for i, column in enumerate(table.columns) if i not in floats)
    words = joined(exact, len(table))
    sums, squares = np.zeros((2, table.num_columns, 2))
    factor = uniform(words) - 0.5
    before = np.zeros(len(table))
    blur_before = 0.0
    for i in floats:
        values = table.column(i).to_numpy()
        blur = _ROUNDINGS[table.column(i).type] * float(np.finfo(values.dtype).eps)
        values = np.nan_to_num(values.astype(float), nan=np.pi, posinf=0, neginf=0)
        for j, (terms, tolerance) in enumerate([(factor, blur), (before, max(blur, blur_before))]):
            terms = terms * values
            sums[i, j] = terms.sum()
            squares[i, j] = tolerance**2 * np.einsum("i,i", terms, terms)
        before = factor * values
        blur_before = blur
    return Checksum(len(table), int(words.sum()), sums, squares)
