"""The lever: how far a row's population moves its treatment, beyond what its x foretells.

    d = π(x, k) - E[π | x],    V(x) = E[d dᵀ | x],    so that    E[ỹ | x, k] = dᵀu(x).

V is the one measure of what the data can tell at x. It is the rates' covariance over the
populations, times the *overlap*: the part of it that is left once x is known. So it is small where
the rates barely differ, and also where one population has the place to itself.
"""

from typing import NamedTuple

from jaxuplift.data.tables import RowRates
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, evaluate, held_out, regress
from jaxuplift.lever.fixed_effects import FixedEffects
from jaxuplift.lever.lines import Line
from jaxuplift.numerics.groups import sums_from_the_top
from jaxuplift.numerics.least_squares import inverse
from jaxuplift.numerics.linalg import as_diagonals, diagonals, mean, or_one, ratio
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, each, xp
from jaxuplift.rates.within import raking

SMALL_LEVER = 1 / 6  # of the typical one: dividing by less would drown an average in noise
# Below this, one population in two has under 3% of the place, which the learner cannot tell from
# none.
LEAST_OVERLAP = 0.1
_RIDGE = 1e-3  # of a variance: with less to itself, a treatment is a mix of others in float32
_CENTRING = Effort(kernel_steps=4, max_rules=8)
_OVERLAP = Effort(kernel_steps=2, max_rules=4, search_rows=CAPACITY)


class Lever(NamedTuple):
    value: Values  # d, (rows, treatments)
    precision: Values  # V⁻¹, with V kept from zero where the uplift is not identified
    information: Values  # (rows, treatments): the variance of the part of d that is its own
    overlap: Values  # (rows, treatments)

    def identified(self, weight: Values, parameters: Parameters) -> Values:
        typical = parameters.overall("information", lambda: mean(self.information, weight))
        return (self.information > SMALL_LEVER**2 * typical[None]) & (self.overlap >= LEAST_OVERLAP)


def fit_lever(
    rates: RowRates,
    columns: Columns,
    line: Line,
    weight: Values,
    fold: Values,
    parameters: Parameters,
) -> Lever:
    """Centre the rates on the fixed effects, and then on x.

    The learner gets their standard score, so it has only to find what x tells of the population.
    """
    apart, fixed = rates.apart(), line.fixed
    within = apart - parameters.by_place("effects on the rates", lambda: fixed.fitted(apart))
    kept = parameters.overall(
        "kept", lambda: ratio(mean(within**2, weight), mean(apart**2, weight))
    )
    kept = xp.sqrt(xp.where(kept > _RIDGE, kept, 0))
    variance = rates.variance * xp.outer(kept, kept)[None]
    if parameters.overall("is raked", lambda: bool(fixed.strata.codes and fixed.basis.size)):
        factor = parameters.by_place(
            "raking to the effects", lambda: _raked(within, variance, fixed)
        )
        variance = factor * variance
    spread = xp.sqrt(xp.maximum(diagonals(variance), 0))
    typical = parameters.overall("variance", lambda: mean(spread**2, weight))[None]
    score = ratio(within, xp.maximum(spread, _RIDGE * xp.sqrt(typical)))
    counted = weight[:, None] * (spread > _RIDGE * xp.sqrt(typical))  # or else there is no score

    def given_x(name: str, columns: Columns, values: Values, effort: Effort) -> Values:
        def one(column: tuple[Values, Values]) -> Fit:
            return regress(columns, column[0], 1.0, column[1], fold, effort)

        return held_out(parameters, name, lambda: each(one, (values.T, counted.T)), columns.z, fold)

    personal = columns.only(columns.nonlinear)
    centre = given_x("centre", personal, score, _CENTRING).T
    is_pair = parameters.overall(
        "is a pair", lambda: len(fixed.basis) == 2 and not fixed.strata.codes
    )
    has_line = line.confounding.spent > 0
    overlap: Values = xp.ones(score.shape)
    # A line on many columns overshoots in its tails, where a pair's formula would see no overlap.
    if not is_pair or line.confounding.needs_line():
        used = parameters.overall("with flags", lambda: _with_flags(columns))
        with_flags = Columns(columns.z, used).only(used)
        overlap = given_x("overlap", with_flags, (score - centre) ** 2, _OVERLAP).T
    if is_pair:  # the score has two values, whose product is -1
        other = ratio(-1.0, score)
        exact = xp.where(score == 0, 1, (score - centre) * (centre - other))
        overlap = xp.where(has_line, overlap, exact)
        centre = xp.clip(centre, xp.minimum(score, other), xp.maximum(score, other))
    shown = overlap.T, (score - centre).T ** 2, counted.T
    alone, raised = parameters.overall("calibration", lambda: each(_calibration, shown))
    is_raised = (overlap < LEAST_OVERLAP) & (overlap > alone[None])
    overlap = xp.where(is_raised, raised[None], xp.maximum(overlap, 0))

    if line.confounding.needs_line():
        # The line takes out one function of x exactly, and not one for each fold.
        fits = parameters.of_table["centre"]
        whole = each(lambda fit: evaluate(fit.terms, fit.alpha(), personal.z), fits).T
        centre = xp.where(has_line, whole, centre)
    centred = spread * (score - centre)
    value = centred - parameters.by_place("effects on the lever", lambda: fixed.fitted(centred))
    value = line.residuals("the lever", value) * (weight > 0)[:, None] * (overlap >= LEAST_OVERLAP)
    root = xp.sqrt(xp.maximum(overlap, LEAST_OVERLAP) * (1 - line.confounding.spent))
    variance = variance * root[:, :, None] * root[:, None]
    return lever_of(value, variance, overlap, typical > 0, weight, parameters)


def _raked(within: Values, variance: Values, fixed: FixedEffects) -> Values:
    """Columns of whole populations take more of the rates in some strata, and add in others."""
    factor = raking(within, diagonals(variance), fixed.strata)
    return xp.where(xp.any(fixed.basis != 0), factor, 1)


def lever_of(
    value: Values,
    variance: Values,
    overlap: Values,
    varies: Values,
    weight: Values,
    parameters: Parameters,
) -> Lever:
    """The lever d with this V. A treatment has no information unless its lever `varies`."""
    ridged = with_ridge(variance, parameters.overall("V", lambda: mean_diagonal(variance, weight)))
    information = varies / diagonals(inverse(ridged))
    typical = parameters.overall("own part of V", lambda: mean(information, weight))
    floor = xp.maximum(SMALL_LEVER**2 * typical[None] - information, 0)
    return Lever(value, inverse(ridged + as_diagonals(floor)), information, overlap)


def mean_diagonal(variance: Values, weight: Values) -> Values:
    return mean(xp.maximum(diagonals(variance), 0), weight)


def with_ridge(variance: Values, typical: Values) -> Values:
    """A covariance at each row, made safe to invert. `typical` is its `mean_diagonal`."""
    diagonal = xp.maximum(diagonals(variance), 0)
    return variance + as_diagonals(_RIDGE * (diagonal + _RIDGE * or_one(typical)[None]))


def _with_flags(columns: Columns) -> Values:
    """The columns of people, and flags of whole populations, which may mark a lone one."""
    z = columns.z
    is_flag = xp.all((z == z.min(axis=0)[None]) | (z == z.max(axis=0)[None]), axis=0)
    return columns.nonlinear | is_flag


def _calibration(rows: tuple[Values, Values, Values]) -> tuple[Values, Values]:
    """The predicted overlap up to which rows are alone, and what other low ones are raised to.

    A regression overshoots in the tails. So, as in isotonic calibration, the rows that it calls
    alone are believed only as far up its ranking as their mean squared score stays low.
    """
    overlap, square, weight = rows
    low = overlap < LEAST_OVERLAP
    _, surplus = sums_from_the_top(-overlap, weight * (square - LEAST_OVERLAP))
    alone = xp.max(xp.where(low & (surplus <= 0), overlap, -xp.inf))
    return alone, xp.maximum(mean(square, weight * (low & (overlap > alone))), LEAST_OVERLAP)
