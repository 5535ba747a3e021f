"""What a policy is worth, from held-out separate labels alone."""

import functools
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.evaluation.ranking import predictions
from jaxuplift.answers.scores.means import check_request, row_scores
from jaxuplift.answers.scores.rows import ScoredRows
from jaxuplift.answers.scores.terms import Score, Term
from jaxuplift.answers.targeting.policies import Policy
from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate
from jaxuplift.data.supplied import at_rows, check_rule
from jaxuplift.data.tables import Data, Table


def evaluate_policy(
    key: Array, policy: Policy, holdout: Data, *, cost: Any = None, level: float = 0.95
) -> Estimate:
    """The policy's gain per row over treating nobody, net of cost, on held-out separate labels.

    If the cost varies by row, give the holdout's: a function of the encoded x, or values for the
    outcome rows. For a dose, the gain is that of the one more unit.

    Args:
        key: a JAX random key.
        policy: the result of `choose_policy`.
        holdout: data that the model was not fitted to; see `split`.
        cost: in the outcome's unit. It defaults to the policy's own.
        level: the coverage of the intervals.

    Returns:
        An `Estimate`.

    >>> train, holdout = ju.split(key, data)
    >>> policy = ju.choose_policy(ju.fit(key, train), draw.x_test, cost=0.5)
    >>> ju.evaluate_policy(key, policy, holdout).lower > 0
    True
    """
    check_request("evaluate_policy", key, holdout, None, level)
    if not isinstance(policy, Policy):
        raise ValueError(f"Expected the result of choose_policy, not {type(policy).__name__}.")
    rule = policy._replace(treat=policy.treat[:0])
    cost = check_rule(policy.cost_or(cost), holdout, "cost")
    encoding = holdout.encoding

    def decided(outcomes: Table) -> tuple[np.ndarray, np.ndarray]:
        costs = checks.non_negative(at_rows(cost, outcomes.x, encoding, "cost"), "cost")
        return rule.decide(predictions(rule.model, outcomes, encoding), costs), costs

    of_sample = decided(holdout.sample.outcome_table())
    given = np.flatnonzero(of_sample[0].any(axis=0)).tolist() or [0]
    scores = row_scores("evaluate_policy", key, holdout).with_values(decided, of_sample)
    domain = scores.domain(given)

    def terms(scored: ScoredRows) -> list[Term]:
        treat, costs = scored.supplied
        gains = (scored.gamma(j).plus(-costs[:, j]).times(treat[:, j]) for j in given)
        return [domain.term(scored, functools.reduce(Score.plus, gains))]

    return next(scores.measured(terms, level)).estimate
