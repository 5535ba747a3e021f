"""Can the two policies be told apart? If not, the uplift is not identified."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import Table, minimax_label
from jaxuplift.core.linalg import dot, mean
from jaxuplift.core.moments import Moments
from jaxuplift.core.solvers import principal_directions
from jaxuplift.core.status import is_traced, warn
from jaxuplift.core.uncertainty import covariance

IDENTIFIED = 3.0  # standard errors that the gap must stand from zero
NOT_IDENTIFIED = (
    "The uplift is not identified: the two populations' treatment policies cannot be told apart, "
    "so the estimate is noise. Use populations whose policies differ more, or more treatment rows."
)


@compiled("clusters")
def gap_scores(treatments: Table, within: Array | np.ndarray, clusters: int) -> Array:
    """Two z-scores for a gap in the rows `within`: on average, and along the fitted gap.

    The second finds policies that cross, whose average gap is zero.
    """
    assert treatments.gap is not None
    signal = within * minimax_label("treatments", treatments)
    values = jnp.stack([signal, signal * treatments.gap], axis=1)
    variance = covariance([treatments], [values], clusters)
    plain, fitted = mean(values, treatments.mass) / jnp.sqrt(jnp.diag(variance) + 1e-30)
    return jnp.stack([jnp.abs(plain), jnp.maximum(fitted, 0)])


def warn_if_weak(strength: Array | float) -> None:
    if not is_traced(strength) and strength < IDENTIFIED:
        warn(NOT_IDENTIFIED)


def moment_strength(moments: Moments) -> float:
    """How many standard errors mean(r·w·ψ) stands from zero, for moments on the host.

    It is the best of chi-squared tests along the leading 1, 4, 16, ... directions of ψ.
    """
    signal, spread, noise = (np.asarray(part, float) for part in _by_direction(moments))
    kept = np.flatnonzero(spread > 1e-5 * spread[-1])[::-1]
    if not len(kept) or noise <= 0:
        return 0.0
    squares = np.cumsum(signal[kept] ** 2 / (noise * spread[kept]))
    freedom = np.unique(np.minimum(4 ** np.arange(7), len(kept)))
    # Wilson and Hilferty's cube root makes a chi-squared variable nearly normal.
    variance = 2 / (9 * freedom)
    return float(np.max((np.cbrt(squares[freedom - 1] / freedom) - 1 + variance) / variance**0.5))


@compiled()
def _by_direction(moments: Moments) -> tuple[Array, Array, Array]:
    """The signal and the mean square of ψ along its principal directions, and the noise."""
    signal, gram = moments.mean("treatments", "signal"), moments.mean("treatments", "gram")
    noise = moments.mean("treatments", "noise", power=2)
    scale = jnp.sqrt(jnp.where(jnp.diag(gram) > 0, jnp.diag(gram), 1))
    # NumPy's eigh would wake a second pool of BLAS threads, and wait 0.1 s for JAX's to sleep.
    spread, directions = principal_directions(gram / jnp.outer(scale, scale))
    return dot(signal / scale, directions), spread, noise
