"""The uplift on the lever, `ỹ ≈ dᵀf(x)`, fitted without each fold in turn."""

from typing import NamedTuple

from jaxuplift.data.status import IDENTIFIED
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, Regression, regress, shifted
from jaxuplift.learner.rules import RULES
from jaxuplift.lever.first_stage import FirstStageRows
from jaxuplift.numerics.least_squares import gram_inverse
from jaxuplift.numerics.linalg import apply, diagonals, dot, mean, ratio
from jaxuplift.numerics.values import Values, each, iterate_while, pick, stack, xp
from jaxuplift.uplift.rows import ResidualizedRows

EFFORT = Effort(kernel_steps=8, max_rules=RULES, robust=True)
# A first fit has only to take most of an uplift out of the way, as among several treatments.
_FIRST_EFFORT = Effort(kernel_steps=3, max_rules=3, search_rows=CAPACITY, robust=True)
MORE_CENTERS = 160  # on a long table, whose error would otherwise stop falling
LARGEST_GAIN = 3.0  # a first stage that is off by more is noise, and must not reverse a fit
_LOST_SHAPE = 0.07  # of the uplift's variation: less is not worth another fit, and pairs take four


class Pilot(NamedTuple):
    regressions: Regression  # with a leading axis for the treatment
    uplift: Values  # (rows, treatments), held out
    noise: Values  # σ(x), up to a factor
    residual: Values  # ỹ - π̂ᵀf


def gain(seen: Values | float, real: Values, largest: float = LARGEST_GAIN) -> Values:
    """The ratio of the first stage that the lever implies to the real one, within bounds."""
    return ratio(seen, xp.clip(real, seen / largest, seen * largest))


def own_stage(rows: ResidualizedRows) -> FirstStageRows:
    """For the part of each treatment's lever that no other shares."""
    return rows.corrected().along(rows.lever.information[:, :, None] * rows.lever.precision)


def shrinkage_of(rows: ResidualizedRows) -> Values:
    """A lever that is mostly noise would make any estimate huge."""
    return xp.minimum(rows.strength / IDENTIFIED, 1) ** 2


def fit_pilot(
    rows: ResidualizedRows, columns: Columns, two_valued: Values, *, is_rough: bool = False
) -> Pilot:
    """Regress ỹ on the lever, and rescale each treatment's fit by instrumental variables."""
    stage, lever, own, shrinkage = rows.corrected(), rows.lever, own_stage(rows), shrinkage_of(rows)
    effort = _FIRST_EFFORT if is_rough else EFFORT
    if len(shrinkage) == 1 and len(rows.label) > CAPACITY and not is_rough:
        effort = effort._replace(centers=MORE_CENTERS)
    # An outcome of two values is quiet where it is certain. Weights would let those rows set the
    # length scales, to the cost of all others.
    effort = effort._replace(weighted=xp.logical_not(two_valued))
    found = _backfitted(rows, columns, own.lever, shrinkage, effort)
    noise = xp.exp(xp.log(found.noise).mean(axis=0))
    precision = rows.weight / noise**2

    gains = gain(dot(precision, own.lever * lever.value), dot(precision, diagonals(own.response())))
    uplift, levels = found.held_out.T * gains[None], 0 * gains
    if len(gains) > 1:  # one Newton step solves for the levels jointly
        moments = lever.value * rows.label[:, None] - apply(stage.response(), uplift)
        levels = dot(gram_inverse(lever.value, precision), dot(precision, moments))
    regressions = [
        shifted(pick(found.regression, j), shrinkage[j] * levels[j], shrinkage[j] * gains[j])
        for j in range(len(gains))
    ]
    # The others' scores must be cleared of all of a weak treatment's effect.
    uplift = (uplift + levels[None]) * (shrinkage[None] if len(gains) == 1 else 1)
    residual = rows.label - xp.sum(stage.unshrunk * uplift, axis=1)
    return Pilot(stack(regressions), uplift, noise, residual)


def backfitted_with_strata(
    rows: ResidualizedRows, pilot: Pilot, columns: Columns, two_valued: Values
) -> tuple[ResidualizedRows, Pilot]:
    """The strata's means of ỹ hold a part of the uplift's shape, so the two are fitted in turn.

    That part is a row's leverage h on the strata, and each pass multiplies what is lost by h.
    """
    strata = rows.fixed.strata
    # A row that is alone in its stratum has no lever, so pairs lose the most.
    leverage = xp.minimum(1 - mean(strata.left(), strata.weight), 0.5)

    def again(state: tuple[Values, Pilot, Values]) -> tuple[Values, Pilot, Values]:
        label, pilot, lost = state
        label = rows.label + strata.fitted(label - pilot.residual)
        return label, fit_pilot(rows._replace(label=label), columns, two_valued), lost * leverage

    start = rows.label, pilot, leverage
    label, pilot, _ = iterate_while(again, start, lambda state: state[2] > _LOST_SHAPE)
    explained = label - pilot.residual
    rows = rows._replace(label=rows.label + strata.fitted(explained))
    return rows, pilot._replace(residual=rows.label - explained)


def _backfitted(
    rows: ResidualizedRows, columns: Columns, own: Values, shrinkage: Values, effort: Effort
) -> Fit:
    """Each treatment's fit, to what the others' leave. They start from their `own` levers."""
    d, treatments = rows.lever.value, own.shape[1]

    def fitted(label: Values, multiplier: Values, effort: Effort) -> Fit:
        return regress(columns, label, multiplier, rows.weight, rows.fold, effort)

    if treatments == 1:
        return stack([fitted(rows.label, d[:, 0], effort)])
    first = each(lambda column: fitted(rows.label, column, _FIRST_EFFORT).held_out, own.T)
    uplifts, fits = list(shrinkage[:, None] * first), []
    for j in range(treatments):
        others = sum(d[:, i] * uplifts[i] for i in range(treatments) if i != j)
        fits.append(fitted(rows.label - others, d[:, j], effort))
        uplifts[j] = fits[j].held_out
    return stack(fits)
