"""What the moments alone show about a fit: a weak gap, a strong penalty, or unlike tables."""

from typing import Any

import jax
import numpy as np
from scipy import special

from jaxuplift.data.status import IDENTIFIED, is_identified, warn
from jaxuplift.minimax.moments import Moments
from jaxuplift.numerics.least_squares import ROUNDING, principal_axes
from jaxuplift.numerics.linalg import normalised, or_one, ratio

_MUCH_SHRINKAGE = 0.25
# The tables differ if a second moment of the leading whitened features does by so much, and by so
# many times one over the root of the rows.
_LEADING = 12
_DIFFERENT = 0.12
_CLEARLY_DIFFERENT = 8.0


def _totals(moments: Moments, table: str) -> Any:
    parts = moments.sums[table], moments.errors[table]
    return jax.tree.map(lambda total, error: np.asarray(total, float) + np.asarray(error), *parts)


def _whitener(gram: np.ndarray) -> np.ndarray:
    """Directions, the leading one first, along which ψ is uncorrelated and of unit size."""
    scale = ratio(1.0, np.sqrt(np.diag(gram)))
    axes = principal_axes(gram * np.outer(scale, scale), ROUNDING)  # the sums may be float32's
    return scale[:, None] * np.asarray(axes.whitener())[:, np.flatnonzero(axes.lengths)[::-1]]


def moment_strength(moments: Moments) -> float:
    """How many standard errors the populations' treatments differ by, as the critic sees them.

    It is the best of chi-squared tests along the leading 1, 4, 16, ... directions of ψ.
    """
    sums = _totals(moments, "treatments")
    encoding = moments.encoding
    if moments.groups <= len(encoding.treatments):
        return 0.0
    present = sums.weight > 0
    size = sums.weight[present]
    signal = sums.signal[present].reshape(len(size), len(encoding.treatments), -1)
    noise = sums.noise[present].reshape(len(size), -1)
    gram = sums.gram[present]
    if moments.groups == 2 and (encoding.kind != "doses" or "treatments" in moments.residualized):
        r = np.full(2, 1 / size.sum()) if "treatments" in moments.residualized else 1 / (2 * size)
        signal = r @ signal[:, 0]
        noise = r**2 @ noise[:, 0]
        gram = np.tensordot(r, gram, 1)
        # A plain gap shows along the sum of the features, which spares the decomposition.
        if signal.sum() ** 2 > (2 * IDENTIFIED) ** 2 * noise * gram.sum() > 0:
            return float(abs(signal.sum()) / np.sqrt(noise * gram.sum()))
        return _best_test(ratio((signal @ _whitener(gram)) ** 2, noise), 1)
    if moments.groups == 2:
        signal = signal * np.array([1, -1])[:, None, None]
    # Each population's signal, less what one regression for all of them explains.
    whitener = _whitener(gram.sum(axis=0))
    left = (signal - (signal.sum(axis=0) @ whitener @ whitener.T) @ gram) @ whitener
    variance = noise / size[:, None] ** 2
    variance = np.maximum(variance, (normalised(size) * size @ variance)[None] / size[:, None])
    squares = ratio(left**2, (variance * size[:, None] ** 2 / size.sum())[:, :, None]).sum(axis=0)
    return min(_best_test(one, len(size) - 1) for one in squares)


def _best_test(squares: np.ndarray, freedom_each: int) -> float:
    if not len(squares):
        return 0.0
    directions = np.unique(np.minimum(4 ** np.arange(7), len(squares)))
    tail = special.chdtrc(directions * freedom_each, np.cumsum(squares)[directions - 1])
    return float(-special.ndtri(tail.min()))


def warn_of_moments(moments: Moments, shrinkage: Any = 0.0) -> None:
    """`shrinkage` is the part of the fit that the penalty on f has taken."""
    is_tested = moments.groups == 1  # a lever is tested when it is made
    if not is_tested and not is_identified(moment_strength(moments)):
        warn(
            "The uplift is not identified: through this basis, the populations' treatment policies "
            "cannot be told apart, so the estimate is noise. If diagnose finds a gap, use a basis "
            "that can see it: add a ConstantBasis, or for policies that cross, a richer one."
        )
    elif (part := float(shrinkage)) > _MUCH_SHRINKAGE:
        warn(
            f"The penalty ridge_f shrinks the answer by about {part:.0%}, because it is large "
            "against the squared policy gap. Lower it, or let sweep choose it."
        )


def warn_if_tables_differ(moments: Moments) -> None:
    """The closed form takes both tables to share one p(x), and moments cannot be reweighted."""
    if moments.groups == 1:
        return
    outcomes, treatments = (_totals(moments, table) for table in ("outcomes", "treatments"))
    first, second = (sums.gram.sum(axis=0) / sums.weight.sum() for sums in (outcomes, treatments))
    whitener = _whitener((first + second) / 2)[:, :_LEADING]
    difference = np.abs(whitener.T @ (first - second) @ whitener)
    # Weights have no scale, so the rows are counted from the noise of w, whose size is about 1.
    rows = float(treatments.weight.sum() ** 2 / or_one(np.mean(treatments.noise.sum(axis=0))))
    rows = min(rows, max(float(outcomes.weight.sum()), 100.0))
    if difference[:1].max(initial=0) > max(_DIFFERENT, _CLEARLY_DIFFERENT / np.sqrt(max(rows, 1))):
        warn(
            "The two tables differ in their distribution of x, which biases a fit from moments. "
            "Send fit_rates in their place, or have each side reweight to one target first."
        )
