"""The search for a sparse Bayesian sum of rules, which finds thresholds and interactions."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.factors import FOLD_AXIS, KEPT, Residuals, Rule, blank, update
from jaxuplift.learner.problem import Sample
from jaxuplift.learner.shapes import BINS, LINE, WARP, dictionary
from jaxuplift.minimax.learned import Rules, bin_columns
from jaxuplift.numerics.blocks import map_live_blocks, sum_live_blocks
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.linalg import gram, ratio
from jaxuplift.numerics.values import Tree

RULES = 12
_REVISITS = 3  # earlier rules that are refitted after each new one
# These are in log evidence.
_TIE = 0.1  # a margin, so that rounding never decides between equal rules
_BENEFIT = 12  # by which a product may trail its columns' main effects together
_PROMISING = 0.5  # what the last rule needs for the search to go on
_HOPELESS = 0.0  # below this, refining a new product is a waste of time
_SEED_CHOICES = 5.0  # a seed costs as much as a choice among so many shapes for each column


class _From(enum.IntEnum):
    """The rule that an attempt starts from. The first three are blank, and fit a main effect."""

    RISING = enum.auto()
    FALLING = enum.auto()
    SAME_SIGN = enum.auto()  # as the rule that is being revisited
    LAST = enum.auto()  # the result of the attempt before
    SEED = enum.auto()
    PRODUCT = enum.auto()  # the best so far


# An attempt is where it starts, and the factor that it refits.
_EXPLORE = (
    (_From.RISING, 0),
    (_From.LAST, 1),
    (_From.FALLING, 0),
    (_From.LAST, 1),
    (_From.SEED, 0),
)
_REFINE = ((_From.PRODUCT, 2), (_From.PRODUCT, 0), (_From.PRODUCT, 1))
_FRESH = _EXPLORE + 2 * _REFINE
_REVISIT = ((_From.SAME_SIGN, 0), *_REFINE)


class _Found(NamedTuple):
    attempts: Array
    last: Rule
    main: Rule  # the best main effect
    product: Rule
    alone: Array  # each column's evidence as a main effect


def _per_fold(tree: Tree) -> Tree:
    """A loop's start, marked as differing by fold. Or else `vmap` traces the loop's body twice."""
    return jax.tree.map(lambda part: jnp.where(lax.axis_index(FOLD_AXIS) < 0, part, part), tree)


def _seed(z: Array, left: Residuals) -> Rule:
    """Start from the best product of two lines, which neither column shows alone."""
    pairs = sum_live_blocks(lambda b: gram(b[0].T, b[1], b[0].T), (z, left.score), left.live)
    pairs = jnp.abs(pairs) * (1 - jnp.eye(len(z))) * jnp.outer(left.nonlinear, left.nonlinear)
    line = jnp.asarray(dictionary()[0][:, [LINE]] ** np.array([[1, 2]]) / KEPT, float)
    rule = blank()
    return rule._replace(
        cost=rule.cost.at[1].set(jnp.log(_SEED_CHOICES * left.nonlinear.sum() + 1)),
        active=rule.active.at[1].set(left.nonlinear.sum() > 1),
        columns=rule.columns.at[1].set(pairs.max(axis=0).argmax().astype(jnp.int32)),
        tables=rule.tables.at[1].set(jnp.where(pairs.max() > 0, line, rule.tables[1])),
    )


def _best_rule(current: Rule, fresh: Array, z: Array, left: Residuals) -> Rule:
    """The best rule for what is left: a main effect, or a product that beats its columns' own."""
    seed = lax.cond(fresh, lambda: _seed(z, left), blank)
    choose = optax.tree.where
    plan = jnp.array(_FRESH + _REVISIT)

    def attempt(state: _Found) -> _Found:
        origin, factor = plan[state.attempts + jnp.where(fresh, 0, len(_FRESH))]
        is_main = origin <= _From.SAME_SIGN
        refines = origin == _From.PRODUCT
        sign = jnp.select(
            [origin == _From.RISING, origin == _From.FALLING], [1.0, -1.0], current.sign
        )
        start = choose(refines, state.product, choose(origin == _From.SEED, seed, state.last))
        rule, by_column = update(choose(is_main, blank()._replace(sign=sign), start), factor, left)
        beats_main, beats_product = (
            rule.evidence > r.evidence + _TIE for r in (state.main, state.product)
        )
        return _Found(
            state.attempts + 1,
            rule,
            choose(is_main & beats_main, rule, state.main),
            choose(refines | (~is_main & beats_product), rule, state.product),
            jnp.where(state.attempts == 0, jnp.maximum(by_column, 0), state.alone),
        )

    def unfinished(state: _Found) -> Array:
        hopeful = lax.pmean(state.product.evidence, FOLD_AXIS) > _HOPELESS
        planned = jnp.where(fresh, jnp.where(hopeful, len(_FRESH), len(_EXPLORE)), len(_REVISIT))
        return state.attempts < planned

    start = _Found(jnp.int32(0), *_per_fold((blank(), blank(), current, jnp.zeros(len(z)))))
    *_, main, product, alone = lax.while_loop(unfinished, attempt, start)
    # Unchecked, a greedy product would pass for the sum of two main effects.
    used = jnp.zeros(len(z), bool).at[product.columns[:, 0]].max(product.active)
    to_beat = jnp.maximum(main.evidence + _TIE, jnp.sum(alone, where=used) - _BENEFIT)
    return choose(product.evidence > to_beat, product, main)


@compiled()
def fit_rules(sample: Sample, most: int) -> Rules:
    """For each fold, at most so many rules fitted without it. The folds stop growing together."""
    bins = bin_columns(sample.z.T, WARP, BINS)
    State = tuple[Rule, Array]  # every rule, stacked, and the score that they leave at each row

    def without(held: Array) -> tuple[Array, Rule]:
        kept = jnp.where(sample.fold == held, 0, sample.weight * sample.multiplier)
        weight = kept * sample.multiplier
        count = weight.sum()

        def shifted(score: Array, rule: Rule, sign: float) -> Array:
            def block(rows: tuple[Array, ...]) -> Array:
                return rows[1] + sign * rows[2] * rule.value(rows[0])

            return map_live_blocks(block, (bins, score, weight), sample.live, score)

        def visit(state: State, index: Array, fresh: Array) -> State:
            rules, score = state
            current = jax.tree.map(lambda part: part[index], rules)
            score = shifted(score, current, 1.0)
            centred = score - weight * ratio(score.sum(), count)
            noise = ratio(jnp.sum(centred**2), count)
            left = Residuals(bins, centred, weight, sample.live, sample.nonlinear, count, noise)
            best = _best_rule(current, fresh, sample.z, left)
            rules = jax.tree.map(lambda stack, one: stack.at[index].set(one), rules, best)
            return rules, shifted(score, best, -1.0)

        def grow(carry: tuple[Array, State]) -> tuple[Array, State]:
            """Add a rule, then revisit earlier ones, taking them in turn."""
            size, state = carry

            def turn(i: Array, state: State) -> State:
                earlier = (_REVISITS * (size + 1) + i) % jnp.maximum(size, 1)
                return visit(state, jnp.where(i < 0, size, earlier), i < 0)

            return size + 1, lax.fori_loop(-1, jnp.minimum(size, _REVISITS), turn, state)

        def promising(carry: tuple[Array, State]) -> Array:
            size, (rules, _) = carry
            evidence = lax.pmean(rules.evidence[size - 1], FOLD_AXIS)
            return (size < most) & sample.nonlinear.any() & ((size == 0) | (evidence > _PROMISING))

        empty = jax.tree.map(lambda part: jnp.broadcast_to(part, (RULES, *part.shape)), blank())
        _, (rules, score) = lax.while_loop(
            promising, grow, (jnp.int32(0), (_per_fold(empty), kept * sample.label))
        )
        return ratio(score.sum(), count), rules

    intercept, rules = jax.vmap(without, axis_name=FOLD_AXIS)(jnp.arange(FOLDS))
    return Rules(
        jnp.asarray(WARP), intercept, rules.shrunk_size(), rules.columns, rules.tables[..., 0]
    )
