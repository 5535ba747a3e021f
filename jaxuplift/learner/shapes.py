"""The dictionary of one-column shapes that rules are made of, on a fixed grid of bins."""

from functools import cache
from typing import Any

import numpy as np

BINS = 128
NOTHING, LINE = 0, 1  # the positions of these two shapes
WARP = 0.9  # bins are even in sigmoid(z / WARP), so they are narrow where rows are many
# A skewed column arrives as normal scores, in which its powers are exponentials of these rates.
_GROWTHS = np.array([-1.0, 0.7, 1.0, 1.4, 1.9])


@cache
def dictionary() -> tuple[np.ndarray, np.ndarray]:
    """Every shape's value in every bin, (BINS, shapes), and each shape's log prior."""

    def position(bins: np.ndarray) -> np.ndarray:
        return WARP * np.log(bins / (BINS - bins))

    z = position(np.arange(BINS) + 0.5)
    edges = position(np.arange(1, BINS))
    grid = np.linspace(-1.8, 1.8, 13)
    shift = z - grid[:, None]
    # A family is its prior mass, its members, and where on the column each is placed. Lines and
    # steps, the shapes that people build into their rules, get most of the mass.
    signed: list[tuple[float, Any, Any]] = [
        (0.30, [z[None] / 2], [0.0]),  # a line
        (0.03, [np.stack([z**2 / 3, np.abs(z)])], [0.0, 0.0]),  # bowls
        (0.03, [np.stack([np.exp(rate * z - 2 * abs(rate)) for rate in _GROWTHS])], 0 * _GROWTHS),
        (0.07, [np.maximum(shift, 0), np.maximum(-shift, 0)], grid),  # ramps
        (0.07, [0.7 * np.sin(rate * shift) for rate in (1.0, 1.5, 2.2)], grid),  # waves
    ]
    bounded = [
        (0.25, [1.0 * (z > edges[:, None])], edges),  # steps
        (0.20, [(1 + np.tanh(shift / width)) / 2 for width in (0.3, 0.6, 1.1)], grid),  # soft ones
        (0.08, [np.exp(-((shift / width) ** 2)) for width in (0.5, 0.9, 1.5)], grid),  # bumps
    ]
    shapes = [np.ones((1, BINS))]
    prior = [np.full(1, 0.5)]
    for top, families in enumerate((signed, bounded)):
        for mass, members, places in families:
            family = np.concatenate(members)
            density = np.tile(np.exp(-np.square(places) / 4), 2 * len(members))
            shapes += [family, top - family]
            prior.append(mass * density / density.sum())
    masses = np.concatenate(prior)
    return np.concatenate(shapes).T, np.log(masses / masses.sum())
