"""Whom to treat, and with what."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.checks import RowsLike
from jaxuplift.data.printing import html_table, number
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.supplied import by_label, per_treatment
from jaxuplift.minimax.model import Model, check_model, encoded_rows, lazy_result, predict_rows
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import as_columns

_OVERSPEND = 2e-7  # of a budget: a cost of 0.1 is rounded up in float32
# Returns within this part of the hurdle are tied. It is a thousand times float32's rounding, which
# leaves room for sums that cancel, and far below any error of estimation.
_TIED = 1e-4


_FOR_AMOUNTS = "Each gets one unit. To divide a budget into amounts, see response and allocate"


class Policy(NamedTuple):
    """Treat a row if its predicted uplift is more than `hurdle` times its cost.

    `treat` is the decision for each row that the policy was chosen on, or rows by treatments: 1 or
    0, or for rows tied at the hurdle the chance `tie` with which to treat each, so that the budget
    is kept. Among arms, a row gets the one whose uplift exceeds that by most.

    A policy for the top rows has `is_top`. Its cost is 0, and its `hurdle` is itself an uplift.
    """

    treat: np.ndarray
    model: Model
    cost: float | tuple[float, ...] | None  # one, or one per treatment; None if it varied by row
    hurdle: float
    tie: float
    is_top: bool = False

    def __repr__(self) -> str:
        hurdle = number(self.hurdle, 3) + ("" if self.is_top else " times their cost")
        amounts = f". {_FOR_AMOUNTS}" * (self.model.encoding.kind == "doses")
        return f"Policy({self.summary()}: those whose uplift is over {hurdle}{amounts})"

    def table(self) -> dict[str, list[Any]]:
        """The decision for each row that it was chosen on, as columns for a `DataFrame`.

        The column is `treat`, or with several treatments there is one for each.
        """
        names = self.model.encoding.treatments
        headings = ["treat"] if len(names) == 1 else map(str, names)
        return dict(zip(headings, as_columns(self.treat).T.tolist(), strict=True))

    def _repr_html_(self) -> str:
        return html_table(self.table(), repr(self))

    def summary(self) -> str:
        names = self.model.encoding.treatments
        counts = np.atleast_1d(self.treat.sum(axis=0))
        parts = (
            f"{n:,.0f}" + f" with {name}" * (len(names) > 1)
            for name, n in zip(names, counts, strict=True)
        )
        return f"treats {' and '.join(parts)} of {len(self.treat):,} rows"

    def apply(self, x: RowsLike, cost: Any = None) -> Any:
        """The decisions for other rows, by the same hurdle. A cost by row must be given again.

        A table that is not loaded gives a lazy column `treat`, as in `predict`. A cost by row is
        then the name of its column.
        """
        host_only("Policy.apply", self.model, x)
        if checks.is_lazy(x):
            rule = self._replace(treat=self.treat[:0])
            cost = self.cost_or(cost)
            if not isinstance(cost, str):
                _costs(cost, self.model, None, 1)

            def decided(batch: Any) -> np.ndarray:
                of_rows = np.asarray(batch[cost]) if isinstance(cost, str) else cost
                return as_columns(rule.apply(batch, of_rows))

            others = [cost] if isinstance(cost, str) else []
            return lazy_result(self.model, x, decided, "treat", *others)
        uplift = np.asarray(predict_rows(self.model, encoded_rows(self.model, x)), float)
        costs = _costs(self.cost_or(cost), self.model, x, len(uplift))
        return self.shaped(self.decide(uplift, costs))

    def cost_or(self, cost: Any) -> Any:
        if cost is None and self.cost is None:
            raise ValueError("This policy's cost varies by row, so give these rows' as cost=.")
        return np.array(self.cost) if cost is None else cost

    def shaped(self, decisions: np.ndarray) -> np.ndarray:
        return decisions[:, 0] if decisions.shape[1] == 1 else decisions

    def offers(self, uplift: np.ndarray, cost: np.ndarray) -> "_Offers":
        exclusive = self.model.encoding.kind == "arms"
        return _top_offers(uplift, exclusive) if self.is_top else _offers(uplift, cost, exclusive)

    def decide(self, uplift: np.ndarray, cost: np.ndarray) -> np.ndarray:
        """The decisions for these uplifts and costs, in their shape."""
        offers = self.offers(as_columns(np.asarray(uplift)), as_columns(np.asarray(cost)))
        taken = 1.0 * (offers.returns > self.hurdle)
        if self.tie:
            taken[np.abs(offers.returns - self.hurdle) <= _tolerance(self, self.hurdle)] = self.tie
        return np.einsum("rs,rst->rt", taken, offers.change).reshape(np.shape(uplift))


class _Offers(NamedTuple):
    """Steps that can be bought for each row. Those of one row are taken best first."""

    returns: np.ndarray  # (rows, steps): uplift per unit of price
    price: np.ndarray
    change: np.ndarray  # (rows, steps, treatments): to the row's decision


def _returns(gain: np.ndarray, price: np.ndarray) -> np.ndarray:
    free = np.where((gain > 0) & (price == 0), np.inf, -np.inf)
    return np.divide(gain, price, out=free, where=price > 0)


def _offers(uplift: np.ndarray, cost: np.ndarray, exclusive: bool) -> _Offers:
    """Each flag is an offer. Arms are a ladder from none upwards, with falling returns."""
    count, treatments = uplift.shape
    eye = np.eye(uplift.shape[1])
    if not exclusive:
        return _Offers(_returns(uplift, cost), cost, np.broadcast_to(eye, (count, *eye.shape)))
    rows = np.arange(count)
    held = np.zeros(uplift.shape)
    steps = []
    last = np.full(count, np.inf)
    for _ in range(treatments):
        gain, price = (part - np.sum(held * part, axis=1, keepdims=True) for part in (uplift, cost))
        returns = _returns(gain, price)
        best = np.where(returns == returns.max(axis=1, keepdims=True), gain, -np.inf).argmax(axis=1)
        last = np.minimum(last, returns[rows, best])
        helps = returns[rows, best] > 0
        change = helps[:, None] * (eye[best] - held)
        steps.append((last, helps * price[rows, best], change))
        held = held + change
    return _Offers(*(np.stack(part, axis=1) for part in zip(*steps, strict=True)))


def _top_offers(uplift: np.ndarray, exclusive: bool) -> _Offers:
    """One offer per row, at a price of 1: its best treatment, with any other flags that help."""
    known = np.where(uplift.any(axis=0), uplift, -np.inf)  # one that is not identified is all 0
    chosen = np.arange(uplift.shape[1]) == known.argmax(axis=1)[:, None]
    if not exclusive:
        chosen |= uplift > 0
    value = np.sum(chosen * uplift, axis=1, keepdims=True)
    return _Offers(value, np.ones_like(value), 1.0 * chosen[:, None])


def _costs(cost: Any, model: Model, x: RowsLike, rows: int) -> np.ndarray:
    cost = by_label(cost, model.encoding.treatments)
    for part in cost.values() if isinstance(cost, Mapping) else [cost]:
        if hasattr(part, "iloc") and len(part) == rows:
            checks.same_rows({"x": x, "cost": part})
    costs = np.asarray(per_treatment(cost, rows, model.encoding, "cost"), float)
    return checks.non_negative(costs, "cost")


def _tolerance(policy: Policy, hurdle: float) -> float:
    """An uplift near 0 is rounded as finely as the model's typical one, and no more."""
    report = policy.model.report
    size = abs(hurdle)
    if policy.is_top and report is not None:
        size = max(size, np.hypot(*np.asarray([report.average, report.spread], float)).max())
    return _TIED * size


def _within(policy: Policy, offers: _Offers, budget: float, least: float) -> Policy:
    """Raise the hurdle from `least` until the offers that clear it fit the budget."""
    levels, position, counts = np.unique(
        -offers.returns.ravel(), return_inverse=True, return_counts=True
    )
    levels = -levels
    spend = np.bincount(position, offers.price.ravel())
    slack = budget * (1 + _OVERSPEND) - np.cumsum(spend)
    if not np.any(slack < 0) or levels[first := int(np.argmax(slack < 0))] <= least:
        return policy
    tolerance = _tolerance(policy, levels[first])
    near = np.abs(levels - levels[first]) <= tolerance
    # Equal rows form a segment, and rounding may have split it. They share what is left.
    if np.any((near & (counts > 1))[max(first - 1, 0) : first + 1]):
        tied = counts[near].sum()
        last = np.flatnonzero(near)[-1]
        tie = np.floor(tied * (1 + slack[last] / spend[near].sum())) / tied
        if tie > 0:
            return policy._replace(hurdle=float(levels[first]), tie=float(tie))
        first = int(near.argmax())
    # The hurdle lies between two returns, where rounding carries neither across it.
    gap = levels[first - 1] - levels[first] if first else np.inf
    return policy._replace(hurdle=float(levels[first] + min(gap / 2, tolerance)), tie=0.0)


def choose_policy(
    model: Model,
    x: RowsLike,
    cost: Any = 0.0,
    budget: float | None = None,
    *,
    top_share: float | None = None,
    top_rows: int | None = None,
) -> Policy:
    """Treat the rows of x whose uplift exceeds their cost, the best returns first.

    A row gets at most one arm, or any set of flags. For a dose, the choice is whether to give one
    more unit: for amounts, use `allocate`. The policy can be saved, and `.apply` decides for other
    rows. A treatment whose uplift is not identified goes to nobody.

    Args:
        model: a fitted `Model`.
        x: rows by features: an array, or a frame with the model's columns.
        cost: in the outcome's unit: one number, or one per row. For several treatments, also one
            for each in their order, a dict by name, or rows by treatments. Labels, as on a Series
            or a frame, must be the treatments' names.
        budget: the most to spend on these rows in total.
        top_share, top_rows: in place of both, treat this part or this number of the rows.

    Returns:
        A `Policy`, whose `.treat` has the decision for each row of x.

    >>> policy = ju.choose_policy(ju.fit(key, data), draw.x_test, cost=0.5, budget=100)
    >>> int(policy.treat.sum())
    200
    """
    host_only("choose_policy", model, x, cost, budget)
    check_model(model)
    model, is_known = _without_unknown_uplifts(model)
    uplift = np.asarray(predict_rows(model, encoded_rows(model, x)), float)
    costs = _costs(cost, model, x, len(uplift))
    names = model.encoding.treatments
    if top_share is None and top_rows is None:
        policy = Policy(
            uplift, model, _fixed_cost(by_label(cost, names), costs), hurdle=1.0, tie=0.0
        )
        if budget is not None:
            checks.within(budget, 0, np.inf, "budget", closed=True)
            if costs.size and not costs.any():
                raise ValueError("A budget needs a cost: at 0, nothing is spent. Or use top_rows=.")
            policy = _within(policy, policy.offers(uplift, costs), budget, 1.0)
    elif costs.any() or budget is not None or None not in (top_share, top_rows):
        raise ValueError("Give top_share= or top_rows= alone, with no cost or budget.")
    else:
        policy = Policy(uplift, model, 0.0, hurdle=-np.inf, tie=0.0, is_top=True)
        # Each row costs 1, and half a row more keeps rounding from dropping the last.
        room = _top_count(top_share, top_rows, len(uplift)) / (1 + _OVERSPEND) + 0.5
        policy = _within(policy, policy.offers(uplift, costs), room, -np.inf)
    if not is_known.any():
        policy = policy._replace(hurdle=np.inf, tie=0.0)
    treat = policy.decide(uplift, costs)
    if model.encoding.kind == "doses" and budget and policy.hurdle == 1:
        spent = number(np.sum(treat * costs))
        warn(
            f"The policy spends {spent} of {number(budget)} on the rows it treats. {_FOR_AMOUNTS}."
        )
    return policy._replace(treat=policy.shaped(treat))


def _without_unknown_uplifts(model: Model) -> tuple[Model, np.ndarray]:
    """The model with an uplift of 0 for each treatment that is not identified, and which are."""
    names = model.encoding.treatments
    strength = np.inf if model.report is None else np.asarray(model.report.gap_z)
    is_known = np.broadcast_to(is_identified(strength), len(names))
    if is_known.all():
        return model, is_known
    unknown = [name for name, known in zip(names, is_known, strict=True) if not known]
    warn(f"The uplift of {unknown} is not identified, so the policy gives that to nobody.")
    alpha = (np.asarray(model.alpha).reshape(len(names), -1) * is_known[:, None]).ravel()
    return dataclasses.replace(model, alpha=checks.on_device(alpha)), is_known


def _top_count(share: float | None, count: int | None, rows: int) -> int:
    if share is None:
        return checks.whole_number(count, "top_rows")
    checks.within(share, 0, 1, "top_share", closed=True)
    return round(share * rows)


def _fixed_cost(given: Any, costs: np.ndarray) -> float | tuple[float, ...] | None:
    if isinstance(given, Mapping):
        is_fixed = not any(map(np.ndim, given.values()))
    elif not np.ndim(given):
        return float(given)
    else:
        is_fixed = costs.shape[1] > 1 and np.shape(given) == costs.shape[1:]
    if not is_fixed or not len(costs):
        return None
    return tuple(costs[0].tolist()) if costs.shape[1] > 1 else float(costs[0, 0])
