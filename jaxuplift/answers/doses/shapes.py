"""What a curve is expected to look like, before the data: a usual shape, plus a rough departure.

    h = a·shape + ρ·size·Σ e_c·min(t, c) / min(c, 1) / √knots,     e_c standard normal

Doses are in units of the reference, where every shape is 1. The departure is a Brownian motion of
the marginal return, so any curve is possible. The data choose the shape and ρ by their evidence.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jaxuplift.answers.doses.splines import value_basis
from jaxuplift.numerics.linalg import normalised

ROUGHNESS = np.array([0.02, 0.08, 0.25, 0.8])  # ρ: from a shape that is about exact to any curve
# How likely each is. Smooth saturations are much alike, so one of those here is often near the
# truth. Corners, S-curves and ramps come in many more forms than these few.
_NEAR = np.array([8, 4, 2, 1]) / 15
_LOOSE = np.array([0, 1, 1, 2]) / 4
AMPLITUDE_PRIOR = 3.0  # the spread of a, over the curve's size: it rules out only the absurd

_SCALES = np.geomspace(0.03, 3, 14)  # the doses about which a shape bends
_INNER = np.geomspace(0.1, 0.9, 12)  # corners and steps, which must lie among the doses
# Where a ramp may start and end. Tested levels often double, so the widest gap is among high doses.
_RAMP_ENDS = np.append(np.linspace(0.05, 0.9, 8), np.inf)
_POINTS = 4  # in each span between knots, at which a shape is matched


class Shapes(NamedTuple):
    slopes: np.ndarray  # (shapes, knots)
    prior: np.ndarray  # (roughnesses, shapes)


def shapes(knots: np.ndarray) -> Shapes:
    """Half of the prior is on a line, or on the smooth saturation that marketing models assume.

    Most of the rest is on curves that rise late: S-curves, and ramps from a threshold to a cap.
    Data do not say where between two tested levels a curve rose, so with less the band would leave
    a true one out.
    """
    t = np.interp(np.linspace(0, len(knots) - 1, _POINTS * len(knots)), range(len(knots)), knots)
    t = np.append(t, 1)[:, None]
    start, end = np.transpose([*itertools.combinations(_RAMP_ENDS, 2)])
    families = [
        (0.15 * _NEAR, t),
        (0.17 * _NEAR, t / (t + _SCALES)),  # Michaelis and Menten's, which is Hill's with no S
        (0.06 * _NEAR, 1 - np.exp(-t / _SCALES)),
        (0.06 * _NEAR, np.tanh(t / _SCALES)),
        (0.06 * _NEAR, np.log1p(t / _SCALES)),
        (0.1 * _LOOSE, np.minimum(t, _INNER)),
        (0.08 * _LOOSE, t**2 / (t**2 + _INNER**2)),
        (0.3 * _LOOSE, np.clip(t, start, end) - start),
        (0.02 * _LOOSE, t ** np.array([0.5, 1.5, 2])),
    ]
    values = np.hstack([curves / curves[-1] for _, curves in families])
    prior = [np.outer(weight, normalised(np.ones(curves.shape[1]))) for weight, curves in families]
    return Shapes(np.linalg.lstsq(value_basis(knots, t[:, 0]), values)[0].T, np.hstack(prior))


def hinges(knots: np.ndarray) -> np.ndarray:
    """The departure's marginal returns at the knots, per unit of each e_c."""
    corners = np.append((knots[1:] + knots[:-1]) / 2, np.inf)
    return (knots[:, None] < corners) / np.minimum(corners, 1) / np.sqrt(len(knots))
