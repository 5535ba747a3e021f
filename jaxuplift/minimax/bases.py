"""Bases: callable pytrees that map rows by columns to rows by features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxuplift.data import checks
from jaxuplift.data.rarity import MIN_GROUP, stands_out
from jaxuplift.data.tables import Data, SeparateLabels, Table, sample_of
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import dot, mean
from jaxuplift.numerics.values import Values

Basis = Any  # a callable pytree from rows by columns to rows by features
# The rows among which a centre's group is found. Among more, groups are tighter but no more useful.
_NEIGHBOURS = 4096


def _rows(x: Values) -> Array:
    x = jnp.asarray(x, float)
    return x[:, None] if x.ndim == 1 else x


def _inverse_bandwidth(bandwidth: ArrayLike, x: Array, columns: int) -> Array:
    if x.shape[1] != columns or np.shape(bandwidth) not in ((), (1,), (columns,)):
        raise ValueError(
            f"The basis has {columns} column(s) and a bandwidth of shape {np.shape(bandwidth)}, "
            f"but x has shape {x.shape}."
        )
    return jnp.broadcast_to(1 / jnp.asarray(bandwidth, float), (columns,))


def expanded_gaussian(a: Values, b: Values) -> Array:
    """`exp(-‖a - b‖²)` for every pair of rows, by one product. Centre them first."""
    squares = jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1)[None]
    return jnp.exp(jnp.minimum(dot(2 * a, b.T) - squares, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GaussianBasis:
    """`exp(-‖(x - center) / bandwidth‖²)` for each centre, as in the paper's Appendix K.

    `centers` is size by columns. `bandwidth` is a scalar, or one per column.

    >>> ju.GaussianBasis([[0.0], [2.0]], bandwidth=2.0)([[0.0]]).tolist()  # doctest: +ELLIPSIS
    [[1.0, 0.3678...]]
    """

    centers: Array
    bandwidth: Array | float

    def __post_init__(self) -> None:
        # To JAX a list is a container, and a data frame is nothing.
        for name, value in vars(self).items():
            if isinstance(value, list | tuple) or hasattr(value, "to_numpy"):
                object.__setattr__(self, name, jnp.asarray(checks.numbers(value, name)))

    def __call__(self, x: Array) -> Array:
        x = _rows(x)
        centers = _rows(self.centers)
        rate = _inverse_bandwidth(self.bandwidth, x, centers.shape[1])
        origin = centers.mean(axis=0, keepdims=True)
        # A CPU is faster with the rows last, and a caller that transposes back gets them so.
        return expanded_gaussian((centers - origin) * rate[None], (x - origin) * rate[None]).T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FourierBasis:
    """Random Fourier features of the Gaussian kernel. It holds no row; see `fourier_basis`."""

    frequencies: Array  # (size, columns)
    phases: Array  # (size,)
    origin: Array  # (columns,)
    bandwidth: Array | float

    def __call__(self, x: Array) -> Array:
        x = _rows(x)
        rate = _inverse_bandwidth(self.bandwidth, x, self.frequencies.shape[1])
        z = (x - self.origin[None]) * rate[None]
        return jnp.cos(dot(z, self.frequencies.T) + self.phases[None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinearBasis:
    """The columns themselves, with no intercept: concatenate a `ConstantBasis` for one.

    >>> ju.LinearBasis()([[2.0, 3.0]]).tolist()
    [[2.0, 3.0]]
    """

    def __call__(self, x: Array) -> Array:
        return _rows(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ConstantBasis:
    """One column of ones. With no penalty it gives the Wald ratio, or two-stage least squares.

    >>> ju.ConstantBasis()([[2.0, 3.0]]).tolist()
    [[1.0]]
    """

    def __call__(self, x: Array) -> Array:
        return jnp.ones((_rows(x).shape[0], 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Concatenation:
    parts: tuple[Basis, ...]

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([part(_rows(x)) for part in self.parts], axis=1)


def concatenate(*bases: Basis) -> Basis:
    """One basis with the features of all, side by side.

    Args:
        bases: any number of them.

    Returns:
        A basis.

    >>> ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())([[2.0, 3.0]]).tolist()
    [[1.0, 2.0, 3.0]]
    """
    if not bases:
        raise ValueError("concatenate needs at least one basis.")
    return Concatenation(tuple(as_pytree(basis) for basis in bases))


def as_pytree(function: Any) -> Any:
    """Let a callable that is, or holds, plain functions pass through `jit`."""
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"Expected a callable such as LinearBasis(), not {function!r:.60}.")
    return jax.tree.map(lambda f: jax.tree_util.Partial(f) if callable(f) else f, function)


def basis_size(basis: Basis, columns: int) -> int:
    """The number of features, found without computing any."""
    shape = jax.eval_shape(lambda: basis(jnp.zeros((3, columns)))).shape
    if len(shape) != 2 or shape[0] != 3 or shape[1] == 0:
        raise ValueError(f"A basis must return rows by features, but 3 rows gave shape {shape}.")
    checks.refuse_past(checks.MAX_BASIS_SIZE, shape[1], "basis functions")
    return shape[1]


def has_bandwidth(basis: Basis) -> bool:
    return isinstance(basis, GaussianBasis | FourierBasis)


def widened(basis: Basis, factor: Array) -> Basis:
    """The basis with every bandwidth in it multiplied by `factor`."""

    def widen(part: Any) -> Any:
        if not has_bandwidth(part):
            return part
        return dataclasses.replace(part, bandwidth=part.bandwidth * factor)

    return jax.tree.map(widen, basis, is_leaf=has_bandwidth)


@compiled()
def _location_and_spread(tables: list[Table]) -> tuple[Array, Array]:
    """Each column's mean and standard deviation over the tables, infinite if it is constant."""
    origin = next(table.x[jnp.argmax(table.mass)] for table in tables)[None]
    shift = jnp.stack([mean(table.x - origin, table.mass) for table in tables]).mean(axis=0)
    # Dividing by the mean deviation first keeps the square of a time stamp finite.
    unit = jnp.stack([mean(jnp.abs(table.x - origin), table.mass) for table in tables]).sum(axis=0)
    safe = jnp.where(unit > 0, unit, 1)[None]
    square = sum(mean(((t.x - origin - shift[None]) / safe) ** 2, t.mass) for t in tables)
    spread = safe[0] * jnp.sqrt(jnp.where(unit > 0, square / len(tables), 1))
    return origin[0] + shift, jnp.where(unit > 0, spread, jnp.inf)


def _default_bandwidth(spread: Array) -> Array:
    varying = jnp.isfinite(spread)
    width = jnp.where(varying, spread, 0) * jnp.sqrt(2.0 * varying.sum())
    # A constant column gets a width so large that it is ignored, yet finite in gradients.
    return jnp.where(varying, width, 1e30)


def _with_every_column(data: SeparateLabels) -> list[Table]:
    """The tables, but for a treatment table that lacks the extra features."""
    tables = (t for t in data.tables().values() if t.x.shape[1] == len(data.encoding.names))
    return [table._replace(x=data.encoding.pooled(table.x)) for table in tables]


def _check_size(size: int) -> None:
    checks.within(size, 1, checks.MAX_BASIS_SIZE, "size (see the limits)", closed=True)


def gaussian_basis(key: Array, data: Data, size: int = 100) -> GaussianBasis:
    """A Gaussian basis about `size` rows of the data (or all, if fewer), drawn by weight.

    A centre is the mean of the 20 rows nearest to one, so that it is nobody's own. Each column's
    bandwidth is its standard deviation times `sqrt(2 * columns)`, the typical distance between
    rows, so no unit or offset matters.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        size: the number of centres.

    Returns:
        A `GaussianBasis`.

    >>> ju.gaussian_basis(key, data, size=20)(data.outcomes.x[:3]).shape
    (3, 20)
    """
    data = sample_of(data)
    _check_size(size)
    tables = _with_every_column(data)
    return _gaussian_basis(key, tables, min(size, sum(len(table.x) for table in tables)))


@compiled("size")
def _gaussian_basis(key: Array, tables: list[Table], size: int) -> GaussianBasis:
    x = jnp.concatenate([table.x for table in tables])
    mass = jnp.concatenate([table.mass / table.mass.mean() for table in tables])
    # The largest Gumbel scores are a weighted sample without replacement.
    draws = jnp.log(mass) + jax.random.gumbel(key, mass.shape, jnp.float32)
    scores, rows = jax.lax.top_k(draws, min(max(size, _NEIGHBOURS), len(x)))
    counts = scores > -jnp.inf
    drawn = x[jnp.where(counts, rows, rows[0])]

    usual = jnp.quantile(drawn, 0.5, axis=0, method="lower")
    marks = jnp.stack([stands_out(table.x, usual, table.mass) for table in tables]).any(axis=0)
    spread = jnp.where(marks, jnp.inf, _location_and_spread(tables)[1])
    offsets = (drawn - usual[None]) * ~marks[None]
    z = offsets / spread[None]
    nearness = dot(2 * z[:size], z.T) - jnp.where(counts, jnp.sum(z**2, axis=1), jnp.inf)[None]
    _, group = jax.lax.top_k(nearness, min(MIN_GROUP, len(drawn)))
    centers = usual[None] + jax.vmap(mean)(offsets[group], 1.0 * counts[group])
    return GaussianBasis(centers, _default_bandwidth(spread))


def fourier_basis(key: Array, data: Data, size: int = 100) -> FourierBasis:
    """Random Fourier features with the bandwidth of `gaussian_basis`.

    The frequencies come from the key alone. Of the data it holds only each column's mean and
    standard deviation, so one party can make it and send it to the other.

    Args:
        key: a JAX random key.
        data: the result of `separate_labels` or `from_frames`.
        size: the number of features.

    Returns:
        A `FourierBasis`.

    >>> ju.fourier_basis(key, data, size=20)(data.outcomes.x[:3]).shape
    (3, 20)
    """
    data = sample_of(data)
    _check_size(size)
    origin, spread = _location_and_spread(_with_every_column(data))
    # Drawn in float32, so that the key gives the same basis at either precision.
    first, second = jax.random.split(key)
    frequencies = 2**0.5 * jax.random.normal(first, (size, len(origin)), jnp.float32)
    phases = jax.random.uniform(second, (size,), jnp.float32, maxval=2 * np.pi)
    return FourierBasis(
        frequencies.astype(float), phases.astype(float), origin, _default_bandwidth(spread)
    )
