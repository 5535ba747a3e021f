"""A sparse Bayesian sum of rules, for thresholds, interactions and tables of idle columns.

A rule is a coefficient times three factors, and a factor is one shape (a line, step, ramp or bump,
or nothing) of one column. Each factor holds a posterior over every column and shape, found by
coordinate ascent from histograms of the rows. So an uncertain threshold comes out as a ramp, and a
rule must have enough evidence to pay for the search that found it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxuplift.core.linalg import dot, gram, ratio
from jaxuplift.nuisances.shapes import BINS, LINE, NOTHING, bin_columns, dictionary

RULES = 12
FACTORS = 3
KEPT = 3  # a factor keeps only its most probable columns
FOLD_AXIS = "folds"
_REVISITS = 3
_TIE = 0.1  # a margin of log evidence, so that rounding never decides between equal rules
_BENEFIT = 12  # the log evidence by which a product may trail its columns' main effects together


class Rules(NamedTuple):
    """`intercept + sum(size * product of factors)`; a factor adds up look-ups in its tables."""

    intercept: Array  # ()
    size: Array  # (RULES,)
    columns: Array  # (RULES, FACTORS, KEPT)
    tables: Array  # (RULES, FACTORS, KEPT, BINS)

    def __call__(self, z: Array) -> Array:
        bins = bin_columns(z)

        def add(total: Array, rule: tuple[Array, ...]) -> tuple[Array, None]:
            size, columns, tables = rule
            return total + size * _product(bins, columns, tables), None

        return lax.scan(add, jnp.full(len(z), self.intercept), tuple(self[1:]))[0]


class _Rule(NamedTuple):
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
        return self.shrunk_size() * _product(bins, self.columns, self.tables[..., 0])


def _product(bins: Array, columns: Array, tables: Array) -> Array:
    """The product of the given factors at each row."""

    def take(array: Array, index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    # Unrolled, the look-ups fuse into one loop over the rows.
    product = jnp.ones(())
    for kept, table in zip(columns, tables, strict=True):
        product *= sum(take(table[k], take(bins, kept[k])) for k in range(KEPT))
    return product


def _histograms(bins: Array, values: Array) -> Array:
    """Sums of k by rows `values`, as k by columns by bins. One scatter serves every fold."""
    every = lax.all_gather(values, FOLD_AXIS)
    rows = every.reshape(-1, bins.shape[1]).T

    def histogram(column: Array) -> Array:
        empty = jnp.zeros((BINS, rows.shape[1]), rows.dtype).at[column]
        return empty.add(rows, mode="promise_in_bounds", wrap_negative_indices=False)

    sums = jnp.moveaxis(lax.map(histogram, bins), 2, 0)
    return sums.reshape(*every.shape[:2], len(bins), BINS)[lax.axis_index(FOLD_AXIS)]


def _update(
    rule: _Rule, factor: Array, bins: Array, score: Array, weight: Array
) -> tuple[_Rule, Array]:
    """Refit one factor's posterior, given the others. Also returns each column's evidence."""
    shapes, log_prior = (jnp.asarray(part, score.dtype) for part in dictionary())
    others = (factor + jnp.arange(1, FACTORS)) % FACTORS
    first, second = (
        _product(bins, rule.columns[others], rule.tables[others, ..., moment]) for moment in (0, 1)
    )
    rows = [rule.sign * score * first, weight * first, weight * second, score**2 * second]
    sums = _histograms(bins, jnp.stack(rows))
    (signal, total), (square, scatter) = dot(sums[:2], shapes), dot(sums[2:], shapes**2)

    # The intercept is profiled out. Noise is measured under each shape too, so that a few
    # outliers cannot pass for a rule. The prior on the size has heavy tails.
    spread = jnp.maximum(square - ratio(total**2, weight.sum()), 1e-3 * square)
    noise = jnp.maximum(ratio(jnp.sum(score**2), weight.sum()), ratio(scatter, square)) + 1e-8
    estimate = jnp.maximum(signal, 0) / (spread + 1e-3)
    odds = (0.15**2 + jnp.minimum(estimate**2 / 4, 0.5)) * spread / noise
    size = estimate * odds / (1 + odds)
    log_factor = (size * signal / noise - jnp.log1p(odds)) / 2
    log_joint = log_factor + log_prior[None] - np.log(len(bins))
    by_column = jax.nn.logsumexp(log_joint, axis=1)
    evidence = jax.nn.logsumexp(by_column)
    posterior = jnp.exp(log_joint - evidence)

    share = posterior * size
    nothing = share[:, NOTHING].sum()  # the same shape, whichever the column
    _, columns = lax.top_k(jnp.pad(share[:, NOTHING + 1 :].sum(axis=1), (0, KEPT)), KEPT)
    share = share.at[columns].get(mode="fill", fill_value=0).at[:, NOTHING].set(nothing / KEPT)
    mass = share.sum()
    tables = jnp.stack([dot(ratio(share, mass), shapes.T**power) for power in (1, 2)], axis=-1)
    updated = _Rule(
        sign=rule.sign,
        size=rule.sign * mass,
        evidence=evidence - rule.cost[others].sum(),
        cost=rule.cost.at[factor].set(jnp.sum(posterior * log_factor) - evidence),
        active=rule.active.at[factor].set(nothing < mass / 2),
        columns=rule.columns.at[factor].set(jnp.minimum(columns, len(bins) - 1)),
        tables=rule.tables.at[factor].set(tables),
    )
    return updated, by_column


def _blank() -> _Rule:
    return _Rule(
        sign=jnp.ones(()),
        size=jnp.zeros(()),
        evidence=jnp.full((), -jnp.inf, float),
        cost=jnp.zeros(FACTORS),
        active=jnp.zeros(FACTORS, bool),
        columns=jnp.zeros((FACTORS, KEPT), jnp.int32),
        tables=jnp.full((FACTORS, KEPT, BINS, 2), 1 / KEPT, float),
    )


def _seeded(z: Array, score: Array) -> _Rule:
    """Start from the best product of two lines, which neither column shows alone."""
    blank, columns = _blank(), z.shape[1]
    pairs = jnp.abs(gram(z, score, z)) * (1 - jnp.eye(columns))
    line = jnp.asarray(dictionary()[0][:, [LINE]] ** np.array([[1, 2]]) / KEPT, float)
    return blank._replace(
        cost=blank.cost.at[1].set(np.log(5.0 * columns).item()),
        active=blank.active.at[1].set(True),
        columns=blank.columns.at[1].set(pairs.max(axis=0).argmax().astype(jnp.int32)),
        tables=blank.tables.at[1].set(line),
    )


def _choose(flag: Array, first: _Rule, second: _Rule) -> _Rule:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), first, second)


def _search(
    current: _Rule, fresh: Array, z: Array, bins: Array, score: Array, weight: Array
) -> _Rule:
    """The best rule for the score: a main effect, or a product that beats its columns' own.

    A fresh search fits a main effect of each sign, and gives each a second factor. It also tries
    a seed, and ends by refining the best of those three products twice. Otherwise only the main
    effect of the current sign is fitted, and the current rule is refined.
    """
    seeded = lax.cond(fresh, lambda: _seeded(z, score), _blank)
    order = jnp.array([0, 1, 0, 1, 0, 2, 0, 1, 2, 0, 1])  # the factor that each attempt refits
    Best = tuple[_Rule, _Rule, _Rule, Array]  # the last, main effect, product; columns' evidence

    def attempt(i: Array, carry: Best) -> Best:
        last, main, product, alone = carry
        i = jnp.where(fresh | (i == 0), i, i + 4)
        is_main, refining = (i == 0) | (i == 2), i > 4
        sign = jnp.where(fresh, 1 - i, current.sign).astype(score.dtype)
        start = _choose(refining, product, _choose(i == 4, seeded, last))
        start = _choose(is_main, _blank()._replace(sign=sign), start)
        rule, by_column = _update(start, order[i], bins, score, weight)
        return (
            rule,
            _choose(is_main & (rule.evidence > main.evidence + _TIE), rule, main),
            _choose(refining | ~is_main & (rule.evidence > product.evidence + _TIE), rule, product),
            jnp.where(i == 0, jnp.maximum(by_column, 0), alone),
        )

    start = _blank(), _blank(), current, jnp.zeros(len(bins))
    _, main, product, alone = lax.fori_loop(0, jnp.where(fresh, len(order), 4), attempt, start)
    # Unchecked, a greedy product would pass for the sum of two main effects.
    used = jnp.zeros(len(bins), bool).at[product.columns[:, 0]].max(product.active)
    to_beat = jnp.maximum(main.evidence + _TIE, jnp.sum(alone, where=used) - _BENEFIT)
    return _choose(product.evidence > to_beat, product, main)


def fit_rules(z: Array, target: Array, weight: Array, most: int) -> Rules:
    """At most `most` rules h that make `sum(weight * h**2 - 2 * target * h)` small.

    The noise should be of about unit size. Call it under a `vmap` whose axis is named FOLD_AXIS:
    the folds stop growing together.
    """
    bins = bin_columns(z)
    State = tuple[_Rule, Array]  # every rule, stacked, and their sum at each row

    def visit(state: State, index: Array, fresh: Array) -> State:
        rules, fitted = state
        current = jax.tree.map(lambda part: part[index], rules)
        fitted -= current.value(bins)
        score = target - weight * fitted
        score -= weight * ratio(score.sum(), weight.sum())
        best = _search(current, fresh, z, bins, score, weight)
        rules = jax.tree.map(lambda stack, one: stack.at[index].set(one), rules, best)
        return rules, fitted + best.value(bins)

    def grow(carry: tuple[Array, State]) -> tuple[Array, State]:
        """Add a rule, then revisit up to _REVISITS earlier ones, taking them in turn."""
        count, state = carry

        def turn(i: Array, state: State) -> State:
            earlier = (_REVISITS * (count + 1) + i) % jnp.maximum(count, 1)
            return visit(state, jnp.where(i < 0, count, earlier), i < 0)

        return count + 1, lax.fori_loop(-1, jnp.minimum(count, _REVISITS), turn, state)

    def promising(carry: tuple[Array, State]) -> Array:
        count, (rules, _) = carry
        evidence = lax.pmean(rules.evidence[count - 1], FOLD_AXIS)
        return (count == 0) | (count < most) & (evidence > 0.5)

    start = jax.tree.map(lambda part: jnp.stack([part] * RULES), _blank()), jnp.zeros_like(target)
    _, (rules, fitted) = lax.while_loop(promising, grow, (jnp.int32(0), start))
    intercept = ratio(jnp.sum(target - weight * fitted), weight.sum())
    return Rules(intercept, rules.shrunk_size(), rules.columns, rules.tables[..., 0])
