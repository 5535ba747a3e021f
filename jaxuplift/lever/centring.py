"""The lever: how far a row's population moves its treatment, beyond what its x foretells.

    d = π(x, k) - E[π | x],    V(x) = E[d dᵀ | x],    so that    E[ỹ | x, k] = dᵀu(x).

V is the one measure of what the data can tell at x. It is small where the rates barely differ, and
also where one population has the place to itself.
"""

from typing import NamedTuple

from jaxuplift.arrays.linalg import add_ridge, gram, mean, or_one, ratio
from jaxuplift.arrays.matrices import apply, as_diagonals, diagonals, inverse
from jaxuplift.arrays.ranking import sums_from_the_top
from jaxuplift.arrays.values import Values, each, xp
from jaxuplift.data.tables import RowRates
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, regress
from jaxuplift.learner.scaling import Columns
from jaxuplift.lever.fixed_effects import FixedEffects

SMALL_LEVER = 1 / 6  # of the typical one: dividing by less would drown an average in noise
# V as a part of what it would be if x told nothing of the population. Below this, one population
# in two has under 3% of the place, which the learner cannot tell from none.
LEAST_OVERLAP = 0.1
# With this ridge, a treatment whose lever is a mix of the others' keeps 2% of its variance.
_MIXED_RIDGE, _MIXED = 0.01, 0.03
_RIDGE = 1e-3
_CENTRING = Effort(kernel_steps=4, max_rules=8)
_OVERLAP = Effort(kernel_steps=2, max_rules=4, search_rows=CAPACITY)


class CentringInputs(NamedTuple):
    """The outcome rows on which a lever is centred."""

    personal: Columns  # those that vary within populations
    with_flags: Columns  # and flags of whole populations, which may mark where one stands alone
    fixed: FixedEffects
    weight: Values
    fold: Values
    populations: int


class Lever(NamedTuple):
    """Each field is rows by treatments."""

    value: Values  # d
    dual: Values  # V⁻¹d, with V kept from zero
    information: Values  # the variance at x of the part of d that is the treatment's own
    overlap: Values
    mixed: Values  # whether the lever is a mix of the other treatments'

    def identified(self, weight: Values) -> Values:
        clear = self.information > SMALL_LEVER**2 * mean(self.information, weight)[None]
        return clear & (self.overlap >= LEAST_OVERLAP) & ~self.mixed


def lever_solver(lever: Values, weight: Values) -> Values:
    """The inverse of Σ weight·d dᵀ, with a ridge for treatments that move together."""
    matrix = gram(lever, weight, lever)
    return inverse(add_ridge(matrix, _RIDGE * or_one(xp.diag(matrix))))


def _confirmed(rows: tuple[Values, Values, Values]) -> Values:
    """The predicted overlap, raised where it is low but the rows themselves show enough.

    A regression overshoots in the tails. So of the rows that it calls alone, the most extreme
    are believed only for as long as their squared scores stay small on average.
    """
    overlap, square, weight = rows
    low = overlap < LEAST_OVERLAP
    _, surplus = sums_from_the_top(-overlap, weight * (square - LEAST_OVERLAP))
    alone = overlap <= xp.max(xp.where(low & (surplus <= 0), overlap, -xp.inf))
    shown = xp.maximum(mean(square, weight * (low & ~alone)), LEAST_OVERLAP)
    return xp.where(low & ~alone, shown, xp.maximum(overlap, 0))


def fit_lever(rates: RowRates, given: CentringInputs) -> Lever:
    """Centre the rates on x. The learner has only to find what x tells of the population."""
    weight, apart = given.weight, rates.own - rates.centre
    own = given.fixed.residuals(apart)
    left = xp.sqrt(ratio(mean(own**2, weight), mean(apart**2, weight)))
    left = xp.where(left**2 > _RIDGE, left, 0)
    variance = rates.variance * xp.outer(left, left)[None]
    spread = xp.sqrt(xp.maximum(diagonals(variance), 0))
    typical = mean(spread**2, weight)
    # Where the rates nearly agree, their standard scores are noise.
    trusted = weight[:, None] * ratio(spread**2, spread**2 + SMALL_LEVER**2 * typical[None])
    score = ratio(own, xp.maximum(spread, _RIDGE * xp.sqrt(typical)[None]))

    def given_x(columns: Columns, values: Values, effort: Effort) -> Values:
        def one(column: tuple[Values, Values]) -> Values:
            return regress(columns, column[0], 1.0, column[1], given.fold, effort).held_out

        return each(one, (values.T, trusted.T)).T

    centre = given_x(given.personal, score, _CENTRING)
    if given.populations == 2:  # the score has two values, whose product is -1
        other = ratio(-1.0, score)
        overlap = xp.where(score == 0, 1, (score - centre) * (centre - other))
        centre = xp.clip(centre, xp.minimum(score, other), xp.maximum(score, other))
    else:
        overlap = given_x(given.with_flags, (score - centre) ** 2, _OVERLAP)
    overlap = each(_confirmed, (overlap.T, (score - centre).T ** 2, trusted.T)).T
    value = given.fixed.residuals(spread * (score - centre))
    value = value * (weight > 0)[:, None] * (overlap >= LEAST_OVERLAP)

    root = xp.sqrt(xp.maximum(overlap, LEAST_OVERLAP))
    variance = variance * root[:, :, None] * root[:, None]
    diagonal = xp.maximum(diagonals(variance), 0)
    floor = 1e-6 * or_one(typical)[None]

    def own_part(ridge: float) -> Values:
        return 1 / diagonals(inverse(variance + as_diagonals(ridge * diagonal + floor)))

    information = own_part(_RIDGE)
    lift = xp.maximum(SMALL_LEVER**2 * mean(information, weight)[None] - information, 0)
    dual = apply(inverse(variance + as_diagonals(_RIDGE * diagonal + floor + lift)), value)
    mixed = own_part(_MIXED_RIDGE) < _MIXED * diagonal
    return Lever(value, dual, information * (typical > 0)[None], overlap, mixed)
