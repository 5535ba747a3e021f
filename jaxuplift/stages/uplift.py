"""The uplift on the lever, `ỹ ≈ dᵀf(x)`, fitted without each fold in turn."""

import numpy as np

from jaxuplift.data.status import IDENTIFIED
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Fit, Regression, regress, shifted
from jaxuplift.learner.rules import RULES
from jaxuplift.numerics.least_squares import gram_inverse
from jaxuplift.numerics.linalg import apply, diagonals, dot, ratio
from jaxuplift.numerics.values import Values, each, local, pick, stack, xp
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.rows import Residualized, ResidualRows, UpliftFit

EFFORT = Effort(kernel_steps=8, max_rules=RULES, robust=True)
# A first fit has only to take most of an uplift out of the way, as among several treatments.
_FIRST_EFFORT = Effort(kernel_steps=3, max_rules=3, search_rows=CAPACITY, robust=True)
MORE_CENTERS = 160  # on a long table, whose error would otherwise stop falling
LARGEST_GAIN = 3.0  # a first stage that is off by more is noise, and must not reverse a fit


def gain(seen: Values | float, real: Values, largest: float = LARGEST_GAIN) -> Values:
    """The ratio of the first stage that the lever implies to the real one, within bounds."""
    return ratio(seen, xp.clip(real, seen / largest, seen * largest))


def own_stage(rows: ResidualRows, instruments: Values) -> FirstStageRows:
    """The first stage for the part of each treatment's lever that no other shares."""
    corrected = rows.first_stage.corrected(instruments)
    return corrected.along(rows.lever.information[:, :, None] * rows.lever.precision)


def shrinkage_of(strength: Values) -> Values:
    """A lever that is mostly noise would make any estimate huge."""
    return xp.minimum(strength / IDENTIFIED, 1) ** 2


def outcome_range(data: SeparateLabels) -> Values:
    """The distance between the outcome's two values, or infinity if it has more, or one."""
    table = local(data.outcome_table())
    y = xp.where(table.weight > 0, table.label, table.label[xp.argmax(table.weight)])
    has_two = xp.all((y == y.min()) | (y == y.max())) & (y.min() < y.max())
    return xp.where(has_two, xp.ptp(y), np.inf)


def uplift_limit(data: SeparateLabels) -> Values:
    """A flag cannot move an outcome of two values by more than the distance between them."""
    return xp.asarray(np.inf) if data.encoding.kind == "doses" else outcome_range(data)


def fit_uplift(
    residualized: Residualized, rows: ResidualRows, two_valued: Values, *, is_rough: bool = False
) -> tuple[ResidualRows, UpliftFit]:
    """Regress ỹ on the lever, and rescale each treatment's fit by instrumental variables.

    Args:
        rows: the sample's, perhaps with another label.
        two_valued: whether the outcome has only two values.
        is_rough: whether a short search will do, since another fit follows.

    Returns:
        The rows with their held-out uplift and its residual, and the regressions.
    """
    stage = residualized.corrected(rows)
    own_part = own_stage(rows, residualized.rates.errors.instruments)
    lever = rows.lever.value
    shrinkage = shrinkage_of(residualized.strength)
    treatments = len(shrinkage)
    effort = _FIRST_EFFORT if is_rough else EFFORT
    if treatments == 1 and len(rows.label) > CAPACITY and not is_rough:
        effort = effort._replace(centers=MORE_CENTERS)
    # An outcome of two values is quiet where it is certain. Weights would let those rows set the
    # length scales, to the cost of all others.
    effort = effort._replace(weighted=xp.logical_not(two_valued))
    fits = _backfitted(rows, own_part.lever, shrinkage, effort)

    noise = xp.exp(xp.log(fits.noise).mean(axis=0))
    precision = rows.weight / noise**2
    gains = gain(
        dot(precision, own_part.lever * lever), dot(precision, diagonals(own_part.response()))
    )
    uplift = fits.held_out.T * gains[None]
    levels = 0 * gains
    if treatments > 1:  # one Newton step solves for the levels jointly
        moments = lever * rows.label[:, None] - apply(stage.response(), uplift)
        levels = dot(gram_inverse(lever, precision), dot(precision, moments))
    regressions = [
        shifted(pick(fits.regression, j), shrinkage[j] * levels[j], shrinkage[j] * gains[j])
        for j in range(treatments)
    ]
    # The others' scores must be cleared of all of a weak treatment's effect.
    uplift = (uplift + levels[None]) * (shrinkage[None] if treatments == 1 else 1)
    residual = rows.label - xp.sum(stage.unshrunk * uplift, axis=1)
    return rows._replace(uplift=uplift, residual=residual), UpliftFit(stack(regressions), noise)


def variation_of(rows: ResidualRows, noise: Values) -> Values:
    """By how many standard errors each held-out uplift's shape predicts what a constant leaves."""
    lever = rows.lever.value
    weight = (rows.weight / noise**2)[:, None] * lever
    level = ratio(xp.sum(weight * lever * rows.uplift, axis=0), xp.sum(weight * lever, axis=0))
    shape = rows.uplift - level[None]
    scores = weight * shape * (rows.residual[:, None] + lever * shape)
    return ratio(scores.sum(axis=0), xp.sqrt(xp.sum(scores**2, axis=0)))


def _backfitted(rows: ResidualRows, own_levers: Values, shrinkage: Values, effort: Effort) -> Fit:
    """Each treatment's fit, to what the others' leave. They start from their own levers."""
    d = rows.lever.value
    treatments = own_levers.shape[1]

    def fitted(label: Values, multiplier: Values, effort: Effort) -> Fit:
        return regress(rows.features, label, multiplier, rows.weight, rows.fold, effort)

    if treatments == 1:
        return stack([fitted(rows.label, d[:, 0], effort)])
    first = each(lambda column: fitted(rows.label, column, _FIRST_EFFORT).held_out, own_levers.T)
    uplifts = list(shrinkage[:, None] * first)
    fits = []
    for j in range(treatments):
        others = sum(d[:, i] * uplifts[i] for i in range(treatments) if i != j)
        fits.append(fitted(rows.label - others, d[:, j], effort))
        uplifts[j] = fits[j].held_out
    return stack(fits)


def each_shifted(
    regressions: Regression, levels: Values, gains: Values | float = 1.0
) -> Regression:
    """Each treatment's regression, times its gain and plus its level."""
    pairs = enumerate(np.broadcast(levels, gains))
    return stack([shifted(pick(regressions, j), level, gain) for j, (level, gain) in pairs])
