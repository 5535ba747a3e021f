"""Can the populations' rates be told apart? If not, the uplift is not identified."""

from typing import Any, NamedTuple

from jaxuplift.arrays.linalg import add_ridge, dot, gram, ratio
from jaxuplift.arrays.matrices import as_diagonals, eigenpairs
from jaxuplift.arrays.values import Values, xp

IDENTIFIED = 3.0  # standard errors that the rates' differences must stand from zero
NOT_IDENTIFIED = (
    "The uplift is not identified: the populations' treatment policies cannot be told apart, "
    "so the estimate is noise. Use populations whose policies differ more, or more treatment rows."
)
_STRONGEST = 1e4  # exact rates have no standard error, but a report should hold a number
# A treatment is mixed up with others if this much of it lies along a direction that the rates do
# not move in: a small part, plus what three standard errors of that direction would explain.
_MIXED, _MIXED_AT_MOST = 0.002, 0.3


def is_identified(strength: Any) -> Any:
    return strength >= IDENTIFIED


class Noise(NamedTuple):
    """The treatment labels' noise. A row's covariance is `diag(own) + sign·outer(root, root)`.

    A row has only its residual as the root. The counts of a cell's arms are multinomial.
    """

    own: Values  # (rows, treatments)
    root: Values
    sign: int
    clustering: Values = 1.0  # the factor by which clusters raise a variance
    own_clustering: Values = 1.0  # and that of one population's rate, which is what its fit sees

    def along(self, directions: Values) -> Values:
        """Each row's variance along each column of `directions`."""
        shared = self.sign * dot(self.root, directions) ** 2
        return self.clustering * xp.maximum(dot(self.own, directions**2) + shared, 0)

    def covariances(self) -> Values:
        shared = self.sign * self.root[:, :, None] * self.root[:, None]
        return self.clustering * (as_diagonals(self.own) + shared)


class Contrast(NamedTuple):
    """An estimate of how each row's rates depart from the mean of all populations'."""

    lever: Values  # (rows, treatments)
    leverage: Values  # how far it follows the row's own label
    freedom: Values  # (treatments,)

    def luck(self, weight: Values, noise: Noise) -> Values:
        """What the sum of lever·t gains because the lever has seen t's own noise."""
        shared = noise.sign * gram(self.leverage * noise.root, weight, noise.root)
        return noise.own_clustering * add_ridge(shared, dot(weight, self.leverage * noise.own))

    def variance(self, weight: Values, noise: Noise, directions: Values) -> Values:
        """Of that sum along each direction: a part linear in the noise, and one in its square."""
        linear = dot(weight**2, dot(self.lever, directions) ** 2 * noise.along(directions))
        luck = xp.sum(dot(self.luck(weight, noise), directions) * directions, axis=0)
        roughness = len(self.freedom) * ratio(self.freedom.sum(), self.leverage.sum() ** 2)
        return linear + roughness * luck**2


def strength(contrast: Contrast, residual: Values, weight: Values, noise: Noise) -> Values:
    """By how many standard errors each treatment's own part of its lever stands from 0."""
    products = gram(contrast.lever, weight, residual) - contrast.luck(weight, noise)
    unit = ratio(1.0, xp.sqrt(dot(weight, residual**2)))
    values, vectors = eigenpairs((products + products.T) / 2 * xp.outer(unit, unit))
    variance = contrast.variance(weight, noise, unit[:, None] * vectors)
    z = xp.maximum(values, 0) / xp.sqrt(variance + (values.max() / _STRONGEST) ** 2 + 1e-30)

    moves, loading = is_identified(z), vectors**2
    unmoved = dot(loading, 1.0 * ~moves)
    explained = dot(loading, ratio(moves * IDENTIFIED**2, z**2))
    part = loading * ratio(1.0 * moves, values)[None]
    clear = xp.sqrt(ratio(part.sum(axis=1), dot(part, ratio(1.0, z**2))))
    mixed = unmoved > xp.minimum(_MIXED + explained, _MIXED_AT_MOST)
    return xp.where(mixed, ratio(dot(loading, z * ~moves), unmoved), clear)
