"""Is the uplift identified, and where?"""

import dataclasses
import itertools
import textwrap
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.answers.scores import CLEAR, FEW, host_cross_fit, small_gap
from jaxuplift.core.data import SeparateLabels
from jaxuplift.nuisances.adjustments import POOR_OVERLAP, effective_sizes, overlap, with_ratios
from jaxuplift.nuisances.strength import IDENTIFIED, NOT_IDENTIFIED, gap_scores

_IMBALANCE = 0.25  # standard deviations between two samples' means
_FEW_ROWS = 100
_ASSUMPTION = (
    "No data can check this assumption: given x, the populations differ in the outcome only "
    "because they differ in who is treated. A different season, region or offer breaks it."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What the data can support. Print it for a report."""

    identified: bool
    gap_z: float  # how many standard errors the policy gap stands from zero
    gap: np.ndarray  # the estimated gap at each outcome row
    typical_gap: float  # its root mean square
    small_gap: float  # rows with a smaller one are those that an estimate may trim
    small_share: float
    imbalance: dict[str, float]  # per column: the widest standardised difference between samples
    overlap: dict[
        tuple[str, Any], float
    ]  # the effective share left by weighting to the pooled rows
    effective_sizes: dict[tuple[str, Any], float]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        column = max(self.imbalance, key=self.imbalance.__getitem__, default="no column")
        lines = [
            f"The uplift is {'identified' if self.identified else 'not identified'}.",
            f"  policy gap: {self.typical_gap:.2f} (root mean square), "
            f"{self.gap_z:.1f} standard errors from zero",
            f"  rows whose gap is too small (below {self.small_gap:.2f}): {self.small_share:.1%}",
            f"  balance: samples differ most in {column}, "
            f"by {self.imbalance.get(column, 0):.2f} standard deviations",
            *(
                f"  {name} of population {label!r}: {size:,.0f} effective rows, "
                f"{self.overlap[name, label]:.0%} overlap"
                for (name, label), size in self.effective_sizes.items()
            ),
        ]
        notes = [*(f"Warning: {warning}" for warning in self.warnings), _ASSUMPTION]
        return "\n".join(
            lines + [textwrap.fill(note, 90, subsequent_indent="  ") for note in notes]
        )


def diagnose(key: Array, data: SeparateLabels) -> Diagnosis:
    """Measure the policy gap, and the balance, overlap and effective sizes of the four samples.

    >>> ju.diagnose(key, data).identified
    True
    """
    rows = host_cross_fit(key, data)
    outcomes, _ = data.both()
    gap, mass = np.asarray(rows.outcomes.gap)[: len(outcomes.x)], np.asarray(outcomes.mass)
    gap_z = float(gap_scores(rows.treatments, jnp.ones(()), data.clusters).max())
    threshold = small_gap(rows.outcomes)
    found = Diagnosis(
        identified=gap_z >= IDENTIFIED,
        gap_z=gap_z,
        gap=gap,
        typical_gap=float(np.sqrt(np.average(gap**2, weights=mass))),
        small_gap=threshold,
        small_share=float(np.average(np.abs(gap) < threshold, weights=mass)),
        imbalance=_imbalance(data),
        overlap=overlap(with_ratios(data)),
        effective_sizes=effective_sizes(data),
        warnings=(),
    )
    return dataclasses.replace(found, warnings=_warnings(found))


def _imbalance(data: SeparateLabels) -> dict[str, float]:
    means, variances = [], []
    for table, k in itertools.product(data.both(), (0, 1)):
        own = np.asarray(table.population) == k
        x = np.asarray(table.x)[own].astype(float) - np.asarray(data.both()[0].x[:1], float)
        mass = np.asarray(table.mass)[own]
        means.append(np.average(x, axis=0, weights=mass))
        variances.append(np.average((x - means[-1]) ** 2, axis=0, weights=mass))
    spread = np.sqrt(np.mean(variances, axis=0) + np.var(means, axis=0) * 1e-6)
    widest = np.ptp(means, axis=0) / np.where(spread > 0, spread, 1)
    return dict(zip(data.encoding.names, widest.tolist(), strict=True))


def _warnings(found: Diagnosis) -> tuple[str, ...]:
    fewest = min(found.effective_sizes.values())
    # Chance alone spreads four means over a few standard errors.
    uneven = [c for c, d in found.imbalance.items() if d > max(_IMBALANCE, 6 / fewest**0.5)]
    raised = {
        NOT_IDENTIFIED: not found.identified,
        "The policy gap is weak, so only a gap-weighted average is well measured. Add treatment "
        "rows, or make the policies differ more.": IDENTIFIED <= found.gap_z < CLEAR,
        f"The policies barely differ on {found.small_share:.0%} of the rows, where a prediction is "
        "only an extrapolation. Find them with .gap, and vary the policy there.": (
            found.identified and found.small_share > FEW
        ),
        f"The samples differ in {', '.join(uneven[:5])}. fit adjusts for that; call reweight "
        "before fit_minimax, sweep or fit_saddle.": bool(uneven),
        "The samples overlap poorly. Restrict the tables to the range of x that all four cover.": (
            min(found.overlap.values()) < POOR_OVERLAP
        ),
        f"One sample has only {fewest:.0f} effective rows, so intervals are rough. Add rows, or "
        "cap the largest weights.": fewest < _FEW_ROWS,
    }
    return tuple(warning for warning, applies in raised.items() if applies)
