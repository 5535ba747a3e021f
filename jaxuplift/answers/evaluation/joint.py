"""Metrics for a jointly labelled trial, in outcome units (the paper's Appendix A and B).

Each takes the outcomes y and treatments t of the same rows. `propensity` is the chance of
treatment, one number or one per row; it defaults to the share treated. `weight` holds sampling
weights. Tied scores are pooled, and the cost is that of one sort.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.printing import html_table
from jaxuplift.data.treatments import treatment_indicator
from jaxuplift.numerics.groups import ranking
from jaxuplift.numerics.linalg import dot, mean, ratio
from jaxuplift.numerics.tracing import is_traced


class Curve(NamedTuple):
    """The mean outcome gained, over all rows, by treating the top `share` of them.

    `lower` and `upper` are a pointwise band, where there is one.
    """

    share: Any
    value: Any
    lower: Any = None
    upper: Any = None

    def table(self) -> dict[str, list[Any]]:
        """A row per point, as columns for a pandas or Polars `DataFrame`."""
        return {k: np.asarray(v).tolist() for k, v in self._asdict().items() if v is not None}

    def _repr_html_(self) -> str:
        return html_table(self.table())


class _Trial(NamedTuple):
    score: Array
    y: Array
    weight: Array  # these sum to 1
    treated: Array  # the weight over the chance of treatment, or 0 if untreated
    control: Array

    def effect(self) -> Array:
        """Terms that sum to the average uplift. Centring y leaves them free of its offset."""
        return (self.y - mean(self.y, self.weight)) * (self.treated - self.control)


def _trial(
    name: str, score: Any, y: Any, t: Any, propensity: Any, weight: Any, treated: Any
) -> _Trial:
    per_row = {"propensity": propensity if np.ndim(propensity) else None, "weight": weight}
    checks.same_rows({name: score, "y": y, "t": t, **per_row})
    if not len(y):
        raise ValueError("The trial is empty: it has 0 rows.")
    score, y = (checks.numbers(checks.flat(v, n), n) for v, n in ((score, name), (y, "y")))
    if name == "score" and not is_traced(score):
        score = np.unique(score, return_inverse=True)[1]  # rounding must not make ties
    t = jnp.asarray(treatment_indicator(t, treated, "t", both=True))
    weight = checks.weights(weight, len(t), "weight")
    checks.within(jnp.stack([dot(weight, t), dot(weight, 1 - t)]), 0, np.inf, "Each arm's weight")
    weight = weight / weight.sum()
    chance = checks.per_row(
        dot(weight, t) if propensity is None else propensity, len(t), "propensity"
    )
    checks.within(chance, 0, 1, "propensity")
    y = jnp.asarray(y - y[0], float)
    return _Trial(
        jnp.asarray(score), y, weight, weight * t / chance, weight * (1 - t) / (1 - chance)
    )


def _from_the_top(score: Array, *columns: Array) -> list[Array]:
    """Running sums down the ranking, each taken at the end of its row's tie, after a leading 0."""
    order = ranking(score, jnp.column_stack(columns))
    return [*jnp.pad(order.sums(order.falling)[1], ((1, 0), (0, 0))).T]


def policy_value(
    policy: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Array:
    """E[u(x)·π(x)], the gain over treating nobody. `policy` is each row's chance of treatment.

    Args:
        policy: (rows,): each one's chance of treatment.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A scalar array.

    >>> float(ju.policy_value([1, 1, 0, 0], y=[3, 1, 2, 2], t=[1, 0, 1, 0]))
    1.0
    """
    trial = _trial("policy", policy, y, t, propensity, weight, treated)
    checks.within(trial.score, 0, 1, "policy", closed=True)
    return dot(trial.score, trial.effect())


def uplift_curve(
    score: Any,
    y: Any,
    t: Any,
    propensity: Any = None,
    *,
    weight: Any = None,
    treated: Any = None,
    local: bool = False,
) -> Curve:
    """The value of treating the top rows by score, with a point per row. Its area is `auuc`.

    With `local`, each point is instead its share times the difference between the two arms' means
    among those rows. scikit-uplift's `uplift_curve` is that one, times the number of rows.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.
        local: whether each point compares the arms among its own rows.

    Returns:
        A `Curve` of the value against the share treated.

    >>> ju.uplift_curve([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]).value.tolist()
    [0.0, 1.0, 1.0, 1.0, 1.0]
    """
    trial = _trial("score", score, y, t, propensity, weight, treated)
    if not local:
        return Curve(*_from_the_top(trial.score, trial.weight, trial.effect()))
    share, _, difference = _arm_means(trial)
    return Curve(share, share * difference)


def _arm_means(trial: _Trial) -> tuple[Array, Array, Array]:
    """Down the ranking: the share of rows, that of the treated, and the difference in means."""
    arms = trial.treated, trial.control
    share, treated, control, y_treated, y_control = _from_the_top(
        trial.score, trial.weight, *arms, *(arm * trial.y for arm in arms)
    )
    difference = ratio(y_treated, treated) - ratio(y_control, control)
    return share, treated / treated[-1], jnp.where(treated * control > 0, difference, 0)


def qini_curve(
    score: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Curve:
    """Radcliffe's Qini curve per treated row. scikit-uplift's is this times the number treated.

    It is 0 until the top rows hold both arms.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A `Curve` of the value against the share treated.

    >>> ju.qini_curve([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]).value.tolist()
    [0.0, 1.0, 1.0, 1.0, 1.0]
    """
    share, reached, difference = _arm_means(
        _trial("score", score, y, t, propensity, weight, treated)
    )
    return Curve(share, reached * difference)


def _gain(share: Array, value: Array) -> Array:
    """The area between a curve and its chord, which is exactly 0 for a single tie."""
    above = value - value[-1] * (share / share[-1])
    return dot(jnp.diff(share), above[1:] + above[:-1]) / 2


def auuc_gain(
    score: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Array:
    """`auuc` less that of a random ranking, which is half the average uplift.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A scalar array.

    >>> float(ju.auuc_gain([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]))
    0.25
    """
    return _gain(*uplift_curve(score, y, t, propensity, weight=weight, treated=treated)[:2])


def auuc(
    score: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Array:
    """The area under the uplift curve, E[1[f(x) ≤ f(x')]·u(x')], with ties counting half.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A scalar array.

    >>> float(ju.auuc([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]))
    0.75
    """
    share, value = uplift_curve(score, y, t, propensity, weight=weight, treated=treated)[:2]
    return _gain(share, value) + value[-1] / 2


def rank_score(
    score: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Array:
    """The paper's Rank, E[1[f(x') ≤ f(x)]·(u(x) - u(x'))], which is twice `auuc_gain`.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A scalar array.

    >>> float(ju.rank_score([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]))
    0.5
    """
    return 2 * auuc_gain(score, y, t, propensity, weight=weight, treated=treated)


def qini(
    score: Any, y: Any, t: Any, propensity: Any = None, *, weight: Any = None, treated: Any = None
) -> Array:
    """The area between `qini_curve` and its chord. Nothing is divided by a perfect curve's.

    Args:
        score: (rows,): higher for those to treat first.
        y: (rows,): the outcomes of a trial.
        t: (rows,): its treatments.
        propensity: the trial's chance of treatment, for all or by row. It defaults to the share
            treated.
        weight: (rows,): sampling weights.
        treated: the treated label, unless t is 0/1, ±1, booleans or yes/no.

    Returns:
        A scalar array.

    >>> float(ju.qini([2, 2, 1, 1], y=[3, 1, 2, 2], t=[1, 0, 1, 0]))
    0.25
    """
    return _gain(*qini_curve(score, y, t, propensity, weight=weight, treated=treated)[:2])
