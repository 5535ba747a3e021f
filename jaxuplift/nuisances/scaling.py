"""A monotone map that puts every column on one scale, whatever its unit, offset or tails."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jaxuplift.core.compiling import compiled
from jaxuplift.core.linalg import ratio

SAMPLE = 2048
LIMIT = 4.0
# Knots crowd into the tails, where a skewed column bends most.
_LEVELS = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2


class Scaler(NamedTuple):
    """A piecewise linear map per column, flat beyond the first and last knot."""

    knots: Array  # (knots, columns)
    values: Array  # (knots, columns)

    def __call__(self, x: Array) -> Array:
        def add_segment(z: Array, segment: tuple[Array, ...]) -> tuple[Array, None]:
            start, width, rise = (part[None] for part in segment)
            return z + rise * jnp.clip(ratio(x - start, width), 0, 1), None

        segments = self.knots[:-1], jnp.diff(self.knots, axis=0), jnp.diff(self.values, axis=0)
        return jax.lax.scan(add_segment, jnp.broadcast_to(self.values[0], x.shape), segments)[0]


@compiled()
def fit_scaler(sample: Array) -> Scaler:
    """Standardise the columns of a sample, moving to normal scores as their tails grow heavy."""
    ordered = jnp.sort(sample, axis=0)
    knots = ordered[np.round(_LEVELS * (len(sample) - 1)).astype(int)]
    # Measured from the median in units of the range, a time stamp cannot overflow its powers.
    plain = Scaler(knots, ratio(knots - knots[None, len(knots) // 2], knots[-1:] - knots[:1]))
    plain, kurtosis = _standardised(plain, sample)
    rank = jnp.mean(0.5 + 0.5 * jnp.sign(knots[:, None] - sample[None]), axis=1)
    normal, _ = _standardised(Scaler(knots, ndtri(jnp.clip(rank, 1e-3, 1 - 1e-3))), sample)
    heavy = jnp.clip((kurtosis - 4) / 3, 0, 1)[None]
    values = (1 - heavy) * plain.values + heavy * normal.values
    return Scaler(knots, jnp.clip(values, -LIMIT, LIMIT))


def _standardised(scaler: Scaler, sample: Array) -> tuple[Scaler, Array]:
    z = scaler(sample)
    centre, spread = z.mean(axis=0, keepdims=True), z.std(axis=0, keepdims=True)
    kurtosis = jnp.mean(ratio(z - centre, spread) ** 4, axis=0)
    return Scaler(scaler.knots, ratio(scaler.values - centre, spread)), kurtosis
