"""How a learned basis turns rows into features. Saved models depend on this file, so it is frozen.

Nothing here has a tuning constant: every number that gives a model its meaning is one of its
fields. A learner that needs other features adds a class and a tag, and leaves these as they are.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxuplift.minimax.bases import expanded_gaussian
from jaxuplift.numerics.linalg import dot, ratio
from jaxuplift.numerics.values import Values


class Scaler(NamedTuple):
    """A piecewise linear map per column, flat beyond the first and last knot."""

    knots: Values  # (knots, columns)
    values: Values  # (knots, columns)

    def __call__(self, x: Values) -> Values:
        def add_segment(z: Values, segment: tuple[Values, ...]) -> tuple[Values, None]:
            start, rate, rise = (part[None] for part in segment)
            return z + rise * jnp.clip((x - start) * rate, 0, 1), None

        rates = ratio(1.0, jnp.diff(self.knots, axis=0))
        segments = self.knots[:-1], rates, jnp.diff(self.values, axis=0)
        # Unrolled, the segments fuse into one loop over the rows.
        return lax.scan(add_segment, self.values[:1] + jnp.zeros_like(x), segments, unroll=True)[0]


class Kernel(NamedTuple):
    """An intercept, the columns and Nyström features, scaled so that a unit prior suits them."""

    intercept: Values  # (): the value of the first feature
    slopes: Values  # (columns,): the prior scale of each linear term
    rates: Values  # (columns,): one over each length scale
    centers: Values  # (centres, columns)
    mixing: Values  # (centres, centres)

    def __call__(self, z: Values) -> Values:
        # A CPU is faster with the rows last, and a caller that transposes back gets them so.
        bumps = expanded_gaussian(self.centers * self.rates[None], z * self.rates[None])
        first = jnp.full((1, z.shape[0]), self.intercept)
        return jnp.concatenate([first, z.T * self.slopes[:, None], dot(self.mixing.T, bumps)]).T


class Rules(NamedTuple):
    """Several sums of rules, each `intercept + sum(size * product of factors)` and one feature.

    A factor adds up look-ups in its tables, by the bins of its columns.
    """

    warp: Values  # (): see `bin_columns`
    intercept: Values  # (sums,)
    size: Values  # (sums, rules)
    columns: Values  # (sums, rules, factors, look-ups)
    tables: Values  # (sums, rules, factors, look-ups, bins)

    def __call__(self, z: Values) -> Values:
        bins = bin_columns(z, self.warp, self.tables.shape[-1])

        def add(total: Values, rule: tuple[Values, ...]) -> tuple[Values, None]:
            size, columns, tables = rule

            def value() -> Values:
                return size[:, None] * look_up(bins, columns, tables)

            return lax.cond(jnp.any(size != 0), lambda: total + value(), lambda: total), None

        start = self.intercept[:, None] + jnp.zeros_like(z[None, :, 0])
        rules = tuple(part.swapaxes(0, 1) for part in (self.size, self.columns, self.tables))
        return lax.scan(add, start, rules)[0].T


def bin_columns(z: Values, warp: Any, bins: int) -> Values:
    """Each value's bin, as columns by rows. Bins are even in sigmoid(z / warp)."""
    return jnp.clip(jax.nn.sigmoid(z.T / warp) * bins, 0, bins - 1).astype(jnp.int32)


def look_up(bins: Values, columns: Values, tables: Values) -> Values:
    """The product of the given factors at each row.

    Any axes before that of the factors, and any of the tables after that of the bins, are kept.
    """

    def take(array: Values, index: Values) -> Values:
        at = jnp.asarray(array).at[index]
        return at.get(mode="promise_in_bounds", wrap_negative_indices=False)

    # One gather from all the tables, laid end to end, is twice as fast as one from each.
    count, *values = tables.shape[columns.ndim :]
    starts = count * jnp.arange(columns.size).reshape(*columns.shape, 1)
    entries = take(tables.reshape(-1, *values), take(bins, columns) + starts)
    parts = functools.partial(jnp.unstack, axis=columns.ndim - 2)
    factors = [functools.reduce(jnp.add, parts(factor)) for factor in parts(entries)]
    return functools.reduce(jnp.multiply, factors)


class Terms(NamedTuple):
    """The kernel's features and then the rules', of scaled columns."""

    kernel: Kernel
    rules: Rules

    def __call__(self, z: Values) -> Values:
        return jnp.concatenate([self.kernel(z).T, self.rules(z).T]).T

    def combined(self, coefficients: Values, z: Values) -> Values:
        """`self(z) @ coefficients.T`. Mixing the coefficients first spares most arithmetic."""
        kernel = self.kernel
        ends = np.cumsum([1 + z.shape[1], kernel.mixing.shape[1]])
        line, process, rules = jnp.split(coefficients, ends, axis=1)
        mixed = self._replace(kernel=kernel._replace(mixing=dot(kernel.mixing, process.T)))
        return dot(jnp.hstack([line, jnp.eye(len(coefficients)), rules]), mixed(z).T).T


class Features(NamedTuple):
    """A learned basis. Its scaler may have more columns than x, and those count as 0."""

    scaler: Scaler
    terms: Terms

    def __call__(self, x: Values) -> Values:
        return self.terms(self._scaled(x))

    def combined(self, coefficients: Values, x: Values) -> Values:
        """`self(x) @ coefficients.T`."""
        return self.terms.combined(coefficients, self._scaled(x))

    def _scaled(self, x: Values) -> Values:
        x = jnp.asarray(x, float)
        missing = self.scaler.knots.shape[1] - x.shape[1]
        return self.scaler(jnp.pad(x, ((0, 0), (0, missing))))


class PerTreatment(NamedTuple):
    """A stack of bases, one per treatment, which gives rows by treatments by features."""

    bases: Any

    def __call__(self, x: Values) -> Values:
        return lax.map(lambda basis: basis(x), self.bases).swapaxes(0, 1)
