"""E[y | x], out of fold. Whatever it misses is noise in every estimate of the uplift."""

from jaxuplift.arrays.linalg import add_ridge, dot, gram, mean, normalised, ratio
from jaxuplift.arrays.matrices import inverse
from jaxuplift.arrays.values import Values, is_needed, xp
from jaxuplift.learner.candidates import weight_of_rules
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.rules import RULES
from jaxuplift.learner.scaling import Columns

# The first fit suits many linear terms and wild rows. The second suits many steps and steep tails.
_FIRST = Effort(kernel_steps=5, max_rules=5, after_line=True, robust=True)
_SECOND = Effort(kernel_steps=4, max_rules=RULES)
_HAS_STEPS = 0.5  # the weight of rules in the first fit, from which a second is worth its time
_RIDGE = 1e-5  # of a standardised column's variance: keeps collinear ones solvable in float32


def fit_baseline(columns: Columns, label: Values, weight: Values, fold: Values) -> Values:
    first = regress(columns, label, 1.0, weight, fold, _FIRST)
    has_steps = weight_of_rules(first.regression.stack) > _HAS_STEPS
    if not is_needed(has_steps):
        return first.held_out
    change = regress(columns, label, 1.0, weight, fold, _SECOND).held_out - first.held_out
    blend = ratio(dot(weight, change * (label - first.held_out)), dot(weight, change**2))
    return first.held_out + has_steps * xp.clip(blend, 0, 1) * change


def population_line(fixed: Values, personal: Values, label: Values, weight: Values) -> Values:
    """The part of a linear fit on all columns that is due to those of whole populations.

    It may dwarf the rest, as a region's earlier sales do, and would be noise to the learner.
    """
    if not fixed.shape[1]:
        return 0 * label
    design = xp.column_stack([fixed, personal - mean(personal, weight)[None]])
    solver = inverse(add_ridge(gram(design, normalised(weight), design), _RIDGE))
    slopes = dot(solver, dot(normalised(weight) * (label - mean(label, weight)), design))
    return dot(fixed, slopes[: fixed.shape[1]])
