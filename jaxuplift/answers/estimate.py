"""A number with its uncertainty, and the target that it is a number for."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxuplift.core import checks


class Estimate(NamedTuple):
    """`lower` and `upper` are infinite when the data cannot bound it.

    `target` says what it is an average over: "all rows" of the outcome table, "trimmed rows"
    (those whose policy gap is not too small), or rows weighted by the gap, "gap-weighted" or
    "squared-gap-weighted".
    """

    value: float
    std_error: float
    lower: float
    upper: float
    target: str
    level: float

    def __repr__(self) -> str:
        return (
            f"{self.value:.4g} (standard error {self.std_error:.2g}; {100 * self.level:g}% "
            f"interval {self.lower:.4g} to {self.upper:.4g}; target: {self.target})"
        )


def critical_value(level: float, clusters: int = 0) -> float:
    """The normal quantile of a two-sided interval, or Student's when there are clusters."""
    checks.within(level, 0, 1, "level")
    if not 0 < clusters <= 10_000:
        return NormalDist().inv_cdf((1 + level) / 2)
    # With t = √ν·tan(angle), the density of the angle is proportional to cos^(ν - 1).
    angle = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angle[1:] + angle[:-1]) / 2) ** (clusters - 2))
    return float(np.tan(np.interp(level * mass[-1], mass, angle[1:])) * (clusters - 1) ** 0.5)


def ratio_estimate(
    top: float, bottom: float, covariance: np.ndarray, target: str, level: float, clusters: int
) -> Estimate:
    """Fieller's interval: every θ at which `top - θ·bottom` is not significantly far from 0."""
    if bottom == 0:
        return Estimate(np.nan, np.inf, -np.inf, np.inf, target, level)
    value, critical = top / bottom, critical_value(level, clusters) ** 2
    # The quadratic is written about the estimate, where it does not cancel.
    at_value = max(np.array([1, -value]) @ covariance @ np.array([1, -value]), 0)
    curvature = bottom**2 - critical * covariance[1, 1]
    slope = critical * (value * covariance[1, 1] - covariance[0, 1])
    lower, upper = -np.inf, np.inf
    if curvature > 0:
        half = np.sqrt(slope**2 + curvature * critical * at_value)
        lower, upper = (value + (slope + side * half) / curvature for side in (-1, 1))
    error = np.sqrt(at_value) / abs(bottom)
    return Estimate(float(value), float(error), float(lower), float(upper), target, level)
