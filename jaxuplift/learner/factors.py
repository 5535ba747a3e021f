"""One rule, and the update of one of its factors.

A rule is a coefficient times three factors, and a factor is one shape (a line, step, ramp or bump,
or nothing) of one column. Each factor holds a posterior over every column and shape, found from
histograms of the rows. So an uncertain threshold comes out as a ramp, and a rule must have enough
evidence to pay for the search that found it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxuplift.learner.shapes import BINS, NOTHING, dictionary
from jaxuplift.minimax.learned import look_up
from jaxuplift.numerics.blocks import live_block
from jaxuplift.numerics.groups import add_group_sums
from jaxuplift.numerics.linalg import dot, ratio
from jaxuplift.numerics.values import Values

FACTORS = 3
KEPT = 3  # a factor keeps only its most probable columns
FOLD_AXIS = "folds"

# The prior variance of a rule's size, in units of the noise, is that of a small effect plus a part
# of the estimate's own square. That gives it heavy tails, so a clear rule is hardly shrunk.
_SMALL_EFFECT = 0.15
_TAIL = 0.25
_LARGEST_TAIL = 0.5
_NEARLY_CONSTANT = 1e-3  # a shape that varies less than this cannot be told from the intercept


class Rule(NamedTuple):
    sign: Array
    size: Array
    evidence: Array  # the log Bayes factor against having no rule
    cost: Array  # (FACTORS,): each posterior's divergence from the prior
    active: Array  # (FACTORS,): whether the factor is more likely something than nothing
    columns: Array  # (FACTORS, KEPT)
    tables: Array  # (FACTORS, KEPT, BINS, 2): the posterior mean and mean square

    def shrunk_size(self) -> Array:
        return self.size * jax.nn.sigmoid(self.evidence)

    def value(self, bins: Array) -> Array:
        return self.shrunk_size() * look_up(bins, self.columns, self.tables[..., 0])


def blank() -> Rule:
    return Rule(
        sign=jnp.ones(()),
        size=jnp.zeros(()),
        evidence=jnp.full((), -jnp.inf, float),
        cost=jnp.zeros(FACTORS),
        active=jnp.zeros(FACTORS, bool),
        columns=jnp.zeros((FACTORS, KEPT), jnp.int32),
        tables=jnp.full((FACTORS, KEPT, BINS, 2), 1 / KEPT, float),
    )


class Residuals(NamedTuple):
    """What the other rules leave. A rule h should make `sum(weight·h² - 2·score·h)` small."""

    bins: Values  # (columns, rows)
    score: Array
    weight: Array
    live: Array  # rows
    nonlinear: Array  # (columns,)
    total: Array  # the sum of the weights
    noise: Array  # the variance of the score, per unit of weight


def _histograms(rule: Rule, others: Array, left: Residuals) -> Array:
    """Four sums by column and bin, over the product of the other factors. Folds share a pass."""
    block = live_block(left.score)
    folds = lax.axis_size(FOLD_AXIS)
    columns, tables = lax.all_gather((rule.columns[others], rule.tables[others]), FOLD_AXIS)
    table = left.bins, *lax.all_gather((left.score, left.weight), FOLD_AXIS)
    searched = jnp.argsort(~left.nonlinear, stable=True)

    def add_block(i: Array, sums: Array) -> Array:
        bins, score, weight = (lax.dynamic_slice_in_dim(a, i * block, block, -1) for a in table)
        product = look_up(bins, columns, tables)
        first = product[..., 0]
        second = product[..., 1]
        values = jnp.stack([score * first, weight * first, weight * second, score**2 * second], 1)
        rows = values.reshape(-1, block).T

        def add_column(j: Array, sums: Array) -> Array:
            return add_group_sums(sums, searched[j] * BINS, rows, bins[searched[j]], BINS)

        return lax.fori_loop(0, left.nonlinear.sum(), add_column, sums)

    empty = jnp.zeros((len(left.bins) * BINS, 4 * folds))
    sums = lax.fori_loop(0, -(-left.live // block), add_block, empty)
    return sums.T.reshape(folds, 4, len(left.bins), BINS)[lax.axis_index(FOLD_AXIS)]


def update(rule: Rule, factor: Array, left: Residuals) -> tuple[Rule, Array]:
    """Refit one factor's posterior, given the others. Also returns each column's evidence."""
    shapes, log_prior = (jnp.asarray(part, float) for part in dictionary())
    others = (factor + jnp.arange(1, FACTORS)) % FACTORS
    sums = _histograms(rule, others, left)
    signal, total = dot(sums[:2], shapes)
    square, scatter = dot(sums[2:], shapes**2)
    signal = rule.sign * signal

    # The intercept is profiled out. Noise is measured under each shape too, so that a few
    # outliers cannot pass for a rule.
    spread = jnp.maximum(square - ratio(total**2, left.total), _NEARLY_CONSTANT * square)
    noise = jnp.maximum(left.noise, ratio(scatter, square)) + 1e-8
    estimate = jnp.maximum(signal, 0) / (spread + _NEARLY_CONSTANT)
    odds = (_SMALL_EFFECT**2 + jnp.minimum(_TAIL * estimate**2, _LARGEST_TAIL)) * spread / noise
    size = estimate * odds / (1 + odds)
    log_factor = (size * signal / noise - jnp.log1p(odds)) / 2
    column_prior = jnp.log(left.nonlinear / jnp.maximum(left.nonlinear.sum(), 1) + 1e-30)
    log_joint = log_factor + log_prior[None] + column_prior[:, None]
    by_column = jax.nn.logsumexp(log_joint, axis=1)
    evidence = jax.nn.logsumexp(by_column)
    posterior = jnp.exp(log_joint - evidence)

    part = posterior * size
    nothing = part[:, NOTHING].sum()  # the same shape, whichever the column
    _, columns = lax.top_k(part[:, NOTHING + 1 :].sum(axis=1), KEPT)
    part = part[columns].at[:, NOTHING].set(nothing / KEPT)
    mass = part.sum()
    tables = jnp.stack([dot(ratio(part, mass), shapes.T**power) for power in (1, 2)], axis=-1)
    updated = Rule(
        sign=rule.sign,
        size=rule.sign * mass,
        evidence=evidence - rule.cost[others].sum(),
        cost=rule.cost.at[factor].set(jnp.sum(posterior * log_factor) - evidence),
        active=rule.active.at[factor].set(nothing < mass / 2),
        columns=rule.columns.at[factor].set(columns),
        tables=rule.tables.at[factor].set(tables),
    )
    return updated, by_column
