"""Equal rows of several tables, on the host."""

import numpy as np


def row_keys(*tables: np.ndarray) -> list[np.ndarray]:
    """For each table, a code per row that is the same for equal rows of any of them."""
    joined = np.ascontiguousarray(np.concatenate(tables).astype(np.float32) + 0)  # -0 becomes 0
    as_bytes = joined.view(f"V{joined.itemsize * joined.shape[1]}")[:, 0]
    return np.split(
        np.unique(as_bytes, return_inverse=True)[1], np.cumsum([*map(len, tables)])[:-1]
    )


def positions_among(rows: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Where each row stands among the known ones, or -1."""
    ours, theirs = row_keys(rows, known)
    position = np.full(len(rows) + len(known), -1)
    position[theirs] = np.arange(len(known))
    return position[ours]
