"""All that the data say of the curves, in a form that no longer shows the design.

If a dose t adds h(t) = Σ β_j·g_j(t), each g_j is a treatment with a rate of its own. A design
turns its comparisons into measurements z = Rβ + noise, where the noise is standard normal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxuplift.answers.doses.shapes import AMPLITUDE_PRIOR, hinges, shapes
from jaxuplift.answers.doses.splines import Splines
from jaxuplift.data import checks
from jaxuplift.data.estimate import critical_value
from jaxuplift.data.labels import Label
from jaxuplift.numerics.linalg import or_one, ratio
from jaxuplift.numerics.values import Values

_MOST_SIGNAL = 1e3  # standard errors. A spline is no more exact than that, and nor is float32
_TOGETHER = 0.98  # the R² of a treatment's doses on the others', from which on it is refused
_LEVEL = 0.95  # at which the noise is widened to Student's quantile
_BENDS = 2  # directions that the test looks in: a bow, and an S
_LEAST_BEND = 0.01  # of the line's signal: a direction with less was not tested


class Points(NamedTuple):
    """What each region or population shows by itself."""

    doses: Values  # (points, treatments)
    misfit: np.ndarray  # its outcome less the curves', per unit of size
    std_error: np.ndarray


class Evidence(NamedTuple):
    """The first axis is over a few sizes that the populations' own effects may have."""

    splines: Splines
    design: np.ndarray  # R: (spreads, measurements, coefficients)
    measured: np.ndarray  # z: (spreads, measurements)
    log_weight: np.ndarray  # each spread's prior, and its part in the likelihood that no β changes
    freedom: float  # of the noise's own size
    is_identified: np.ndarray  # (treatments,): whether its doses differ by more than noise
    target: str  # whose dose it is
    outcome: Label
    points: Callable[[np.ndarray], Points]  # from the coefficients

    def tempered(self) -> "Evidence":
        """With the noise as wide as its degrees of freedom ask."""
        factor = critical_value(_LEVEL) / critical_value(_LEVEL, max(self.freedom, 1))
        signal = np.linalg.norm(self.measured, axis=1, keepdims=True)
        factors = factor * _MOST_SIGNAL / np.maximum(signal, _MOST_SIGNAL)
        return self._replace(
            design=factors[:, :, None] * self.design, measured=factors * self.measured
        )

    def lines(self, spread: int) -> np.ndarray:
        """Measurements by treatments: what a straight line in each would give."""
        return self.design[spread].reshape(-1, *self.splines.knots.shape).sum(axis=2)


class Pilot(NamedTuple):
    """The coefficients' posterior under one wide prior."""

    mean: np.ndarray
    root: np.ndarray  # of its covariance


def pilot(splines: Splines, design: np.ndarray, measured: np.ndarray) -> Pilot:
    """Each curve may be as large as it would have to be to explain everything by itself."""
    lines = design.reshape(len(design), *splines.knots.shape).sum(axis=2)
    size = (
        AMPLITUDE_PRIOR
        * np.hypot(np.linalg.norm(measured), 1)
        / or_one(np.linalg.norm(lines, axis=0))
    )
    prior = linalg.block_diag(*(s * hinges(k) for s, k in zip(size, splines.knots, strict=True)))
    padding = (0, max(len(prior) - len(design), 0))
    left, gains, right = np.linalg.svd(np.pad(design @ prior, (padding, (0, 0))), False)
    root = prior @ right.T / np.hypot(gains, 1)
    mean = root @ (gains / np.hypot(gains, 1) * (measured @ left[: len(design)]))
    return Pilot(mean, root @ right)  # turned back, so that it is free of the axes' signs


def refuse_together(evidence: Evidence, names: Sequence[Label]) -> None:
    lines = evidence.lines(0)
    lines = ratio(lines, np.linalg.norm(lines, axis=0))
    together = [
        name
        for j, name in enumerate(names)
        if np.sum((linalg.orth(np.delete(lines, j, axis=1)).T @ lines[:, j]) ** 2) > _TOGETHER
    ]
    if together:
        raise ValueError(
            f"The doses of {checks.show(together)} move together, so their curves cannot be told "
            "apart. Draw each one's level by lot, or add them up into one treatment."
        )


def bend_p_value(evidence: Evidence, treatment: int, slopes: np.ndarray, spread: int) -> float:
    """Wald's test of a straight line, against the main directions in which the shapes leave it.

    The other treatments are free along a line and along their fitted `slopes`.
    """
    design = evidence.design[spread].reshape(-1, *slopes.shape)
    lines = evidence.lines(spread)
    others = np.delete(np.einsum("mck,ck->mc", design, slopes), treatment, axis=1)
    free = np.hstack([lines, others])
    free = linalg.orth(ratio(free, np.linalg.norm(free, axis=0)))
    usual = shapes(evidence.splines.knots[treatment])
    bends = design[:, treatment] @ (usual.slopes.T * np.sqrt(usual.prior.sum(axis=0)))
    directions, sizes, _ = np.linalg.svd(bends - free @ (free.T @ bends), False)
    is_tested = sizes > _LEAST_BEND * np.linalg.norm(lines[:, treatment])
    scores = (evidence.measured[spread] @ directions[:, is_tested])[:_BENDS]
    if not len(scores):
        return 1.0
    freedom = np.clip(evidence.freedom, 1, 1e6)
    return float(special.fdtrc(len(scores), freedom, np.mean(scores**2)))
