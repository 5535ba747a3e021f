"""Whom to treat, and what that is worth."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.answers.estimate import Estimate, critical_value
from jaxuplift.answers.evaluation import predictions, scored_domain
from jaxuplift.core import checks
from jaxuplift.core.data import SeparateLabels
from jaxuplift.core.model import Model, predict
from jaxuplift.nuisances.adjustments import per_table


class Policy(NamedTuple):
    """Treat a row if its predicted uplift is more than `hurdle` times its cost.

    `treat` is the decision for each row that the policy was chosen on: 1 or 0, or for rows tied at
    the hurdle the chance `tie` with which to treat each, so that the budget is kept.
    """

    treat: np.ndarray
    model: Model
    cost: float | None  # None if it varied by row
    hurdle: float
    tie: float

    def __repr__(self) -> str:
        return (
            f"Policy(treats {self.treat.sum():,.0f} of {len(self.treat):,} rows: those whose "
            f"uplift is over {self.hurdle:.3g} times their cost)"
        )

    def decide(self, uplift: np.ndarray, cost: np.ndarray) -> np.ndarray:
        returns = _returns(uplift, cost)
        return np.where(returns == self.hurdle, self.tie, returns > self.hurdle)


def _returns(uplift: np.ndarray, cost: np.ndarray) -> np.ndarray:
    free = np.where(uplift > 0, np.inf, -np.inf)
    return np.divide(uplift, cost, out=free, where=cost > 0)


def _costs(cost: Array) -> np.ndarray:
    return np.asarray(checks.non_negative(cost, "cost"), float)


def choose_policy(model: Model, x: Any, cost: Any = 0.0, budget: float | None = None) -> Policy:
    """Treat the rows of x whose uplift exceeds their cost, the best returns first.

    `cost` is in the outcome's unit: one number, or one per row. `budget` is the most to spend on
    these rows in total.

    >>> policy = ju.choose_policy(ju.fit(key, data), draw.x_test, cost=0.5, budget=100)
    >>> int(policy.treat.sum())
    200
    """
    checks.same_rows({"x": x, "cost": cost if np.ndim(cost) else None})
    uplift = np.asarray(predict(model, x), float)
    costs = _costs(checks.per_row(cost, len(uplift), "cost"))
    policy = Policy(uplift, model, None if np.ndim(cost) else float(cost), hurdle=1.0, tie=0.0)
    if budget is not None:
        checks.within(budget, 0, np.inf, "budget", closed=True)
        if not costs.any():
            raise ValueError("A budget needs a cost: at a cost of 0, nothing is spent.")
        levels, position = np.unique(-_returns(uplift, costs), return_inverse=True)
        spend = np.bincount(position, costs)
        slack = budget * (1 + 2e-7) - np.cumsum(spend)  # a cost of 0.1 is rounded up in float32
        last = np.argmax(slack < 0)
        if slack[last] < 0 and -levels[last] > 1:
            tied = np.sum(position == last)
            tie = np.floor(tied * (1 + slack[last] / spend[last])) / tied
            policy = policy._replace(hurdle=float(-levels[last]), tie=float(tie))
    return policy._replace(treat=policy.decide(uplift, costs))


def evaluate_policy(
    key: Array, policy: Policy, holdout: SeparateLabels, *, cost: Any = None, level: float = 0.95
) -> Estimate:
    """The policy's gain per row over treating nobody, net of cost, on held-out separate labels.

    If the cost varies by row, give the holdout's: a function of the encoded x, or a pair of arrays
    for the outcome rows and the treatment rows.

    >>> train, holdout = ju.split(key, data)
    >>> policy = ju.choose_policy(ju.fit(key, train), draw.x_test, cost=0.5)
    >>> ju.evaluate_policy(key, policy, holdout).lower > 0
    True
    """
    critical_value(level)
    if not isinstance(policy, Policy):
        raise ValueError(f"Expected the result of choose_policy, not {type(policy).__name__}.")
    if cost is None and policy.cost is None:
        raise ValueError("This policy's cost varies by row, so give the holdout's as cost=.")
    uplift = predictions(policy.model, holdout)
    given = [_costs(c) for c in per_table(policy.cost if cost is None else cost, holdout, "cost")]
    scores, target, kept = scored_domain(key, holdout)
    costs, (gamma_y, gamma_t) = scores.fill(given), scores.gamma()
    treat_y, treat_t = map(policy.decide, scores.fill(uplift), costs)
    return scores.average((treat_y * (gamma_y - costs[0]), treat_t * gamma_t), kept, target, level)
