"""The rates π(x, k) as functions of x, from treatment rows.

Two models are stacked by their held-out loss. Random coefficients about a common curve serve any
number of populations. A fit of its own serves each large one, which may follow a rule of its own.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxuplift.data.tables import RowRates, Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.problem import CAPACITY
from jaxuplift.learner.regression import Effort, Regression, out_of_fold, regress
from jaxuplift.minimax.learned import Scaler, Terms
from jaxuplift.numerics.groups import (
    group_grams,
    group_products,
    group_sums,
)
from jaxuplift.numerics.linalg import dot, mean, normalised, ratio, unit_columns
from jaxuplift.numerics.values import Values, as_columns, each, is_needed, needed, pick, xp
from jaxuplift.stages.rates.deviations import (
    Deviations,
    by_treatment_label,
    fit_deviations,
)
from jaxuplift.stages.rates.layout import NO_INFLATION, Inflation, Layout
from jaxuplift.stages.rates.lines import line_fit
from jaxuplift.stages.rates.saved import Curves, Function, Mix, RateDesign, line_at, row_rates

# The common curve cancels in the lever, so a short search is enough for it.
_COMMON_EFFORT = Effort(kernel_steps=3, max_rules=3, search_rows=CAPACITY)
_OWN_EFFORT = Effort(kernel_steps=4, max_rules=4)
# A population gets a fit of its own if it is among so many largest, and has both this part of the
# table and this many rows. Below that, borrowing from the others does better.
_MOST_LEADERS = 24
_LEADER_ROWS = 200
_HELPS = 2.0  # standard errors by which held-out rows must favour it, or it only swells the file
# The covariance of the coefficients is kept for each population, so their features are rationed.
_COVARIANCE_CELLS = 2**19
_MOST_COLUMNS = 64
_FEW_COLUMNS = (
    32  # past these, a column's slope differs among the populations only if that is clear
)
_STEPPED_RATES = 256  # populations times treatments, up to which the common curve gets steps
_STEPS = np.linspace(-1.2, 1.2, 4)  # in its standard deviations
_STEP_SHARPNESS = 4.0
_FLAT = 0.05  # a common curve that varies by less than this part of t's spread is no guide
# Below this part of t's size, its variation may be rounding. Steps along that would get huge
# coefficients, and mean something else at another precision.
_CONSTANT = 1e-4


class RatedRows(NamedTuple):
    """Treatment rows, or cells, with their fitted rates."""

    rows: Table  # counted within each population
    net: Values  # (rows, treatments): t, less the strata's effects
    rates: RowRates
    design: Values  # ψ

    def residual(self) -> Values:
        return self.net - self.rates.own


class Smoothing(NamedTuple):
    """How far the fitted rates follow the very labels that they were fitted to."""

    leverage: Values  # (the sample's rows, treatments)
    freedom: Values  # (treatments,): the sum of squares of the hat matrix
    deviations: Deviations | None = None  # with a leading axis for the treatment
    inflation: Inflation = NO_INFLATION  # by a line on many columns
    free: Values | None = None  # the columns whose slopes may differ among the populations
    # By unit or cell: the sum of the leverages that its own coefficients give, and as in `Units`.
    reliability: Values | None = None
    common: Values | None = None


def fit_design(
    columns: Columns, rows: Table, common: Values, count: int, kept_for: int
) -> RateDesign:
    """For `count` populations. A covariance is `kept_for` so many groups, which may be more."""
    treatments = common.shape[1]
    width = rows.x.shape[1]
    centre = mean(common, rows.weight)
    spread, total = (
        xp.sqrt(mean((v - centre[None]) ** 2, rows.weight)) for v in (common, rows.label)
    )
    steps = _STEPS if kept_for * treatments <= _STEPPED_RATES else _STEPS[:0]
    room = (
        int((_COVARIANCE_CELLS / kept_for) ** 0.5 / treatments) - 1 - treatments * (1 + len(steps))
    )
    kept = min(width, _MOST_COLUMNS, max(room, min(width, 8) * (kept_for <= _MOST_LEADERS)))
    chosen: Values = xp.arange(width)
    if kept < width:
        residual = ratio(rows.label - common, total[None])
        chosen = columns_by_slope(residual, columns.z, rows, count)[:kept]
    sharpness = ratio(_STEP_SHARPNESS, xp.maximum(spread, _FLAT * total))
    sharpness = sharpness * (spread > _CONSTANT * xp.hypot(centre, total))
    size = xp.sqrt(centre**2 + spread**2)
    return RateDesign(size, centre[None] + steps[:, None] * spread[None], sharpness, chosen)


def _slope_squares(residual: Values, z: Values, rows: Table, count: int) -> tuple[Values, Values]:
    """How far the populations' residuals depend on each column, and whether chance would not do.

    Among few columns, all count. The luckiest of many would pass for signal, and put their noise
    into the lever in a way that the own-observation bias does not allow for.
    """
    residual = residual - mix_of(rows._replace(label=residual), count).overall[rows.population]
    pulls = residual * rows.weight[:, None]
    width = rows.x.shape[1]
    sizes = group_sums(rows.weight, rows.population, count)[:, None, None]
    slopes = group_products(pulls, z, rows.population, count)
    squares = xp.sum(ratio(slopes**2, sizes), axis=(0, 1))
    if width <= _FEW_COLUMNS:
        return squares, xp.ones(len(squares), bool)
    noise = group_products(pulls**2, z**2, rows.population, count)
    freedom = count * residual.shape[1]
    chance = special.chdtri(freedom, 1 / width) / freedom  # one idle column reaches it
    return squares, squares > chance * xp.sum(ratio(noise, sizes), axis=(0, 1))


def columns_by_slope(residual: Values, z: Values, rows: Table, count: int) -> Values:
    """The columns' positions, from the steepest. Those within chance keep their order."""
    squares, are_clear = _slope_squares(residual, z, rows, count)
    return xp.argsort(-(squares * are_clear)[: rows.x.shape[1]], stable=True)


def fit_curves(
    scaler: Scaler, columns: Columns, rows: Table, fold: Values, layout: Layout
) -> tuple[Curves, RatedRows, Smoothing, Layout]:
    """t = m(x) + the strata's effects + φ(x)ᵀ(μ + b_k) + noise, on a sample.

    The common curve m is the user's E[t | x], if the rows have one. Columns that describe whole
    populations enter only through μ.

    Returns:
        The curves; the rows with their held-out rates; how far those follow the labels; and the
        layout, with the prior that gave the strata's effects.
    """
    personal = columns.only(columns.nonlinear)
    count = layout.populations
    common = _fit_common_curve(personal, rows, fold, layout)
    layout = layout.with_prior(common.label - common.held_out)
    net = common.label - layout.effects(common.label - common.held_out)
    net_rows = rows._replace(label=net)
    beyond_common = net - common.held_out

    design = fit_design(columns, net_rows, common.whole, count, layout.groups())
    phi = design(columns.z, common.whole)
    free = columns.nonlinear
    if rows.x.shape[1] > _FEW_COLUMNS:
        standard = unit_columns(beyond_common, rows.weight)
        free = free & _slope_squares(standard, columns.z, net_rows, count)[1]
    grams = group_grams(xp.column_stack([phi, beyond_common]), rows.weight, rows.population, count)
    grams = by_treatment_label(grams, net.shape[1])
    deviations = fit_deviations(grams, design, free, False, layout.absorbed())
    by_population = deviations.own.swapaxes(0, 1)
    curves = Curves(
        scaler, design, common.curve, deviations.shared, by_population, line=common.line
    )

    leverage = rows.weight[:, None] * deviations.leverage(phi, rows.population)
    residual = beyond_common - deviations.departure(phi, rows.population)
    left_out = net - residual / one_less(leverage)
    curves, own_fits = _with_own_fits(curves, common.may_differ, net_rows, fold, left_out)
    mix = mix_of(net_rows, count)
    rates, psi = row_rates(curves, phi, common.held_out, own_fits, rows.population, mix)
    smoothing = Smoothing(leverage, deviations.freedom, deviations, common.inflation, free)
    return curves, RatedRows(rows, net, rates, psi), smoothing, layout


class _CommonCurve(NamedTuple):
    curve: Function
    line: Values | None  # on many confounding columns
    label: Values  # t, or with a supplied mean its residual plus the curve
    held_out: Values  # the curve plus the line
    # φ must be one function of x in both tables. Of held-out values, it would tell the folds apart.
    whole: Values
    inflation: Inflation
    may_differ: Columns  # those that a population's own fit may use


def _fit_common_curve(personal: Columns, rows: Table, fold: Values, layout: Layout) -> _CommonCurve:
    """m(x), which all populations share."""

    def regressed(label: Values) -> tuple[Function, Values]:
        fit = regress(personal, label, 1.0, rows.weight, fold, _COMMON_EFFORT)
        return Function(fit.regression.terms, fit.regression.alpha()), fit.held_out

    supplied = None if rows.mean is None or rows.residualized else as_columns(rows.mean)
    guide = rows.label if supplied is None else supplied
    guide = guide - layout.with_prior(guide).effects(guide)
    many = line_fit(personal, guide, rows, layout)
    guide = guide if many is None else many.for_the_curve(guide)
    curve, held_out = each(regressed, guide.T, concurrent=True)
    held_out = held_out.T
    whole = curve(personal.z)
    label = rows.label
    if supplied is not None:
        # It is known only at these rows, so a curve through it takes its place in the label. That
        # leaves the residuals as they are, and moves every population's rate alike.
        held_out = whole
        label = label - supplied + whole
    if many is None:
        return _CommonCurve(curve, None, label, held_out, whole, NO_INFLATION, personal)
    line = many.line(label - held_out)
    held_out = held_out + line_at(line, personal.z)
    # A fit of a population's own would shrink the columns that the line has not.
    may_differ = personal.only(personal.nonlinear & (many.confounding.spent == 0))
    return _CommonCurve(curve, line, label, held_out, whole, many.inflation(), may_differ)


def _with_own_fits(
    curves: Curves, columns: Columns, rows: Table, fold: Values, left_out: Values
) -> tuple[Curves, Values | None]:
    """Stack in the large populations' own fits that beat the leave-one-out rates `left_out`.

    Also returns their held-out values, as rows by leaders by treatments.
    """
    count, treatments, _ = curves.deviations.shape
    sizes = group_sums(rows.weight, rows.population, count)
    leaders = xp.argsort(-sizes, stable=True)[:_MOST_LEADERS]
    large = (sizes[leaders] >= _LEADER_ROWS) & (sizes[leaders] * _MOST_LEADERS >= sizes.sum())
    large = large & columns.nonlinear.any()  # or else a fit of its own is the population's mean
    if not is_needed(large):
        return curves, None
    leaders, large = pick((leaders, large), needed(large))

    def fitted(job: tuple[Values, Values]) -> tuple[Regression, Values]:
        weight = rows.weight * (rows.population == job[0])
        table = columns.z, rows.label[:, job[1]], left_out[:, job[1]], weight, fold
        z, label, rival, weight, own_fold = pick(table, needed(weight > 0))
        fit = regress(columns._replace(z=z), label, 1.0, weight, own_fold, _OWN_EFFORT)
        change = fit.held_out - rival
        gains = weight * change * (label - rival)
        sums = xp.stack([gains.sum(), dot(gains, gains), dot(weight, change**2)])
        return _compact(fit.regression), sums

    jobs = xp.repeat(leaders, treatments), xp.tile(xp.arange(treatments), len(leaders))
    regressions, sums = each(fitted, jobs, concurrent=True)
    gain, variance, size = sums.T.reshape(3, len(leaders), treatments)
    helps = large & xp.any(gain > _HELPS * xp.sqrt(variance), axis=1)
    if not is_needed(helps):
        return curves, None
    blend = xp.clip(ratio(dot(1.0 * helps, gain), dot(1.0 * helps, size)), 0, 1)
    leaders, blend = pick((leaders, helps[:, None] * blend[None]), needed(helps))
    regressions = pick(regressions, needed(xp.repeat(helps, treatments)))
    own_fits = each(lambda regression: out_of_fold(regression, columns.z, fold), regressions)
    function = Function(regressions.terms, regressions.coefficients.mean(axis=1))
    curves = curves._replace(leaders=leaders, own=function, blend=blend)
    return curves, own_fits.T.reshape(len(fold), *blend.shape)


def _compact(regression: Regression) -> Regression:
    """Three digits are enough for the tables of rules, which are most of a file."""
    kernel, rules = regression.terms
    tables = rules.tables.astype(np.float16).astype(rules.tables.dtype)
    return regression._replace(terms=Terms(kernel, rules._replace(tables=tables)))


def one_less(leverage: Values) -> Values:
    """1 - h, kept from zero where a row alone decides its fit."""
    return xp.maximum(1 - leverage, 1e-3)


def mix_of(rows: Table, count: int) -> Mix:
    sums = group_sums(rows.weight[:, None] * rows.label, rows.population, count)
    sizes = group_sums(rows.weight, rows.population, count)
    return Mix(normalised(sizes), ratio(sums, sizes[:, None]))
