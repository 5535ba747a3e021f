"""E[y | x], out of fold. Whatever it misses is noise in every estimate of the uplift."""

from jaxuplift.arrays.linalg import dot, ratio
from jaxuplift.arrays.values import Values, is_needed, xp
from jaxuplift.learner.candidates import weight_of
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.rules import RULES
from jaxuplift.learner.scaling import Columns

# The first fit suits many linear terms and wild rows. The second suits many steps and steep tails.
# What a longer search would add is a small part of the outcome's noise.
_FIRST = Effort(kernel_steps=5, max_rules=5, search_rows=CAPACITY, after_line=True, robust=True)
_SECOND = Effort(kernel_steps=4, max_rules=RULES, search_rows=CAPACITY)
_HAS_STEPS = 0.5  # the weight of rules in the first fit, from which a second is worth its time


def fit_baseline(columns: Columns, label: Values, weight: Values, fold: Values) -> Values:
    first = regress(columns, label, 1.0, weight, fold, _FIRST)
    has_steps = weight_of(first.regression.stack, "rules") > _HAS_STEPS
    if not is_needed(has_steps):
        return first.held_out
    change = regress(columns, label, 1.0, weight, fold, _SECOND).held_out - first.held_out
    blend = ratio(dot(weight, change * (label - first.held_out)), dot(weight, change**2))
    return first.held_out + has_steps * xp.clip(blend, 0, 1) * change
