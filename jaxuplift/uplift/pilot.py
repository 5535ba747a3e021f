"""The uplift on the lever, `ỹ ≈ dᵀf(x)`, fitted without each fold in turn."""

from typing import NamedTuple

from jaxuplift.arrays.linalg import dot, ratio
from jaxuplift.arrays.values import Values, each, pick, stack, xp
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, Regression, regress, shifted
from jaxuplift.learner.rules import RULES
from jaxuplift.learner.scaling import Columns
from jaxuplift.lever.centring import Lever, lever_solver
from jaxuplift.rates.strength import IDENTIFIED

EFFORT = Effort(kernel_steps=8, max_rules=RULES, robust=True)
# Among several treatments, a first fit has only to take most of each out of the others' way.
_FIRST_EFFORT = Effort(kernel_steps=3, max_rules=3, search_rows=CAPACITY, robust=True)
MORE_CENTERS = 160  # on a long table, whose error would otherwise stop falling
LARGEST_GAIN = 3.0  # the last step may multiply or divide the pilot by no more


class Pilot(NamedTuple):
    regressions: Regression  # with a leading axis for the treatment
    uplift: Values  # (rows, treatments), held out
    noise: Values  # σ(x), up to a factor
    residual: Values  # what it leaves of ỹ


def gain(seen: Values, real: Values) -> Values:
    """The factor that undoes an error in the lever's size, within bounds that do no great harm."""
    return ratio(seen, xp.clip(real, seen / LARGEST_GAIN, seen * LARGEST_GAIN))


def fit_pilot(
    columns: Columns,
    label: Values,
    lever: Lever,
    expected: Values,
    strength: Values,
    weight: Values,
    fold: Values,
    two_valued: Values,
) -> Pilot:
    """`expected` is the lever plus the steps of the rates, which is unbiased where it is shrunk."""
    d, treatments = lever.value, lever.value.shape[1]
    is_long = len(label) > CAPACITY and treatments == 1
    effort = EFFORT._replace(centers=MORE_CENTERS) if is_long else EFFORT
    # An outcome of two values is quiet where it is certain. Weights would let those rows set the
    # length scales, to the cost of all others.
    effort = effort._replace(weighted=xp.logical_not(two_valued))
    # A lever that is mostly noise would make any estimate huge.
    trust = xp.minimum(strength / IDENTIFIED, 1) ** 2

    def fitted(label: Values, multiplier: Values) -> Fit:
        return regress(columns, label, multiplier, weight, fold, effort)

    if treatments == 1:
        fits = [fitted(label, d[:, 0])]
    else:
        # Each treatment starts from the part of its lever that no other shares. Then each in turn
        # is fitted to what the others leave, which also uses the part that they do share.
        first = each(
            lambda own: regress(columns, label, own, weight, fold, _FIRST_EFFORT).held_out,
            (lever.dual * lever.information).T,
        )
        uplifts, fits = list(trust[:, None] * first), []
        for j in range(treatments):
            others = sum(d[:, i] * uplifts[i] for i in range(treatments) if i != j)
            fits.append(fitted(label - others, d[:, j]))
            uplifts[j] = fits[j].held_out
    found = stack(fits)
    noise = xp.exp(xp.log(found.noise).mean(axis=0))
    precision = weight / noise**2

    # The minimax solution over multiples of the pilot, for the lever as the critic.
    critic = lever.dual * lever.information
    gains = gain(dot(precision, critic * d), dot(precision, critic * expected))
    uplift = found.held_out.T * gains[None]
    levels = xp.zeros(1)
    if treatments > 1:
        left = label - xp.sum(expected * uplift, axis=1)
        levels = dot(lever_solver(d, precision), dot(precision * left, d))
    uplift = uplift + levels[None]
    regressions = [
        shifted(pick(found.regression, j), trust[j] * levels[j], trust[j] * gains[j])
        for j in range(treatments)
    ]
    if treatments == 1:
        uplift = trust[None] * uplift
    return Pilot(stack(regressions), uplift, noise, label - xp.sum(expected * uplift, axis=1))
