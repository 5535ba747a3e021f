"""The slow part of every answer: from rates to a lever, and from that to a held-out uplift."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxuplift.arrays.groups import group_products, group_sums
from jaxuplift.arrays.linalg import dot, gram, mean, normalised, ratio
from jaxuplift.arrays.matrices import diagonals
from jaxuplift.arrays.values import Values, local, xp
from jaxuplift.data.inputs import Inputs, inputs, separating_columns
from jaxuplift.data.sampling import folds, seed_of
from jaxuplift.data.tables import RowRates, SeparateLabels, check_complete
from jaxuplift.learner.problem import FOLDS
from jaxuplift.learner.scaling import Columns, fit_scaler, narrowed, round_width, widened
from jaxuplift.lever.centring import CentringInputs, Lever, fit_lever, lever_solver
from jaxuplift.lever.fixed_effects import FixedEffects, fixed_effects
from jaxuplift.models.learned import Scaler
from jaxuplift.rates.columns import scaled_columns
from jaxuplift.rates.errors import Influence
from jaxuplift.rates.fitting import Rates, RatesAtRows, learn_rates, reach
from jaxuplift.uplift.baseline import fit_baseline
from jaxuplift.uplift.effects import Effects, fit_effects
from jaxuplift.uplift.pilot import Pilot, fit_pilot

FEWEST_ROWS = FOLDS  # in each population of each table, if there are two
STAGES = 4  # how often `fit_nuisances` reports progress
# The rates and the lever decide what can be estimated, which must not hang on the key. So their
# folds come from this seed, and the key draws those of the outcome's regressions.
_LEVER_SEED = np.arange(1, 5, dtype=np.uint32)
_LEAST_IDENTIFIED = 0.05  # of the rows: fewer are what the learner leaves of a place that has none

Tick = Callable[[], Any]


class ResidualizedRows(NamedTuple):
    """The outcome rows with their lever and their residual label."""

    rates: Rates
    influence: Influence | None
    reach: RatesAtRows
    lever: Lever
    expected: Values  # (rows, treatments): the lever plus both steps of the rates
    identified: Values  # (rows, treatments)
    strength: Values  # (treatments,)
    baseline: Values  # E[y | x]
    label: Values  # ỹ
    weight: Values  # the rows' counts, or 0 where the treatment side has no data
    fold: Values
    scaler: Scaler
    columns: Columns  # features and controls; those of whole populations are not nonlinear
    fixed: FixedEffects


class CrossFit(NamedTuple):
    rows: ResidualizedRows
    pilot: Pilot
    effects: Effects
    overall: Lever | None = None  # of each population's overall rate, which few answers need


def _ground(
    data: SeparateLabels, columns: Columns, fixed: FixedEffects, weight: Values
) -> CentringInputs:
    z = columns.z
    is_flag = xp.all((z == z.min(axis=0)[None]) | (z == z.max(axis=0)[None]), axis=0)
    with_flags = Columns(z, is_flag | columns.nonlinear).only(is_flag | columns.nonlinear)
    fold = folds(_LEVER_SEED, data, "outcomes", FOLDS)
    personal, count = columns.only(columns.nonlinear), len(data.encoding.populations)
    return CentringInputs(personal, with_flags, fixed, weight, fold, count)


def _is_given_away(rows: Inputs, described: Values, given: CentringInputs) -> Values:
    """Whether a column names the population, or those of whole populations use them all up."""
    return (given.fixed.contrasts() <= 0) | xp.any(
        separating_columns(rows, given.populations) & ~described
    )


def _expected(
    lever: Values, found: RatesAtRows, rates: Rates, population: Values, given: CentringInputs
) -> Values:
    """The lever plus the steps of the rates, so that E[d·expected] estimates E[d·π].

    The steps achieve that for the whole of the rates. The columns of whole populations take a part
    away, and that part's covariance with π is known from the unshrunk rates, since it follows no
    one population's noise. What the steps got wrong there belongs to the lever.
    """
    fixed, weight, stage = given.fixed, given.weight, rates.first_stage
    steps = found.step + found.calibrated(rates.errors.calibration)
    stepped = rates.errors.stepped[found.group, None]
    unshrunk = xp.where(stepped, found.step, (stage.rate - stage.shrunk)[population])
    taken = fixed.fitted(found.apart())
    moved = dot(lever, dot(lever_solver(lever, weight), gram(taken, weight, steps - unshrunk)))
    return lever + fixed.residuals(steps) + moved


def residualized_rows(
    key: Array, data: SeparateLabels, tick: Tick = lambda: None
) -> ResidualizedRows:
    check_complete(data, FEWEST_ROWS)
    table = data.outcome_table()
    if data.fitted is not None:
        return local(data.fitted.rows)
    rates, influence = (
        learn_rates(_LEVER_SEED, data) if data.rates is None else (local(data.rates), None)
    )
    tick()
    rows = inputs(data, "outcomes")
    found = reach(rates, data, rows)
    weight = rows.weight * found.covered
    count = len(data.encoding.populations)
    scaler, columns, described = scaled_columns(rows, fit_scaler(rows.x, rows.weight), count)
    fixed = fixed_effects(columns.z, described, rows.population, weight, count)
    given = _ground(data, columns, fixed, weight)
    lever = fit_lever(found.rates, given)
    tick()

    fold = folds(seed_of(key), data, "outcomes", FOLDS)
    if table.mean is None:
        line = fixed.fitted(
            rows.label
        )  # which may dwarf the rest, and would be noise to the learner
        baseline = line + fit_baseline(given.personal, rows.label - line, rows.weight, fold)
    else:
        baseline = local(table.mean)
    label = fixed.residuals(rows.label - baseline)
    tick()

    identified = lever.identified(weight) & found.covered[:, None]
    identified = identified & ~_is_given_away(rows, described, given)
    kept = ratio(mean(lever.value**2, weight), mean(found.apart() ** 2, weight))
    strength = rates.first_stage.strength * xp.sqrt(xp.minimum(kept, 1))
    strength = strength * (mean(1.0 * identified, weight) > _LEAST_IDENTIFIED)
    return ResidualizedRows(
        rates=rates,
        influence=influence,
        reach=found,
        lever=lever,
        expected=_expected(lever.value, found, rates, rows.population, given),
        identified=identified,
        strength=strength,
        baseline=rows.label - label,
        label=label,
        weight=weight,
        fold=fold,
        scaler=scaler,
        columns=columns,
        fixed=fixed,
    )


def outcome_range(data: SeparateLabels) -> Values:
    """The distance between the outcome's two values, or infinity if it has more."""
    y, weight = local((data.outcome_table().label, data.outcome_table().weight))
    y = xp.where(weight > 0, y, y[xp.argmax(weight)])
    return xp.where(xp.all((y == y.min()) | (y == y.max())), xp.ptp(y), np.inf)


def feature_columns(rows: ResidualizedRows, data: SeparateLabels) -> tuple[Scaler, Columns]:
    """The scaler and the columns of the features alone, without the controls."""
    size = len(data.encoding.names)
    if not data.encoding.control_names:
        return rows.scaler, rows.columns
    parts = (widened(part[..., :size], round_width(size)) for part in rows.columns)
    return narrowed(rows.scaler, size), Columns(*parts)


def policy_gap(rows: ResidualizedRows, data: SeparateLabels) -> Values:
    """π_0 - π_1 at each row. Among more populations, twice their rates' standard deviation."""
    rates, population = rows.reach.rates, local(data.outcome_table().population)
    if (known := data.outcome_table().gap) is not None:
        return local(known)[:, None]
    if len(data.encoding.populations) > 2:
        return 2 * xp.sqrt(xp.maximum(diagonals(rates.variance), 0))
    # The two rates lie on either side of their mean, and the distances multiply to the variance.
    apart = rows.reach.apart()
    return (1 - 2 * population)[:, None] * (apart + ratio(diagonals(rates.variance), apart))


def fit_nuisances(key: Array, data: SeparateLabels, tick: Tick = lambda: None) -> CrossFit:
    """Estimate everything that the data do not carry yet, calling `tick` after each stage."""
    rows = residualized_rows(key, data, tick)
    if data.fitted is not None:
        return local(data.fitted)
    columns = feature_columns(rows, data)[1]
    two_valued = xp.isfinite(outcome_range(data))
    levers = rows.lever, rows.expected, rows.strength
    pilot = fit_pilot(columns, rows.label, *levers, rows.weight, rows.fold, two_valued)
    tick()

    population, errors = local(data.outcome_table().population), rows.rates.errors
    count = len(data.encoding.populations)
    part = ratio(rows.weight, group_sums(rows.weight, population, count)[population])
    exposure = group_products(
        part[:, None] * pilot.uplift, rows.reach.design, rows.reach.group, len(errors.step)
    )
    rate_variance = group_sums(errors.group_variances(exposure), errors.owner, count)
    regressors = xp.concatenate([rows.lever.value, rows.fixed.basis[population]], axis=1)
    effects = fit_effects(
        pilot.residual, pilot.noise, regressors, rows.weight, population, rate_variance
    )
    return CrossFit(rows, pilot, effects)


def overall_lever(fitted: CrossFit, data: SeparateLabels) -> Lever:
    """The lever of each population's overall rate, whose dual gives the gap-weighted average."""
    if fitted.overall is not None:
        return fitted.overall
    rows, population = fitted.rows, local(data.outcome_table().population)
    rate = rows.rates.first_stage.shrunk
    if rate.shape == (2, 1):  # any two values give the same average, and the rates may be equal
        rate = np.array([[1.0], [0.0]])
    shares = normalised(group_sums(rows.weight, population, len(rate)))
    centre = mean(rate, shares)[None]
    variance = gram(rate - centre, shares, rate - centre)[None]
    own = xp.asarray(rate)[population]
    rates = RowRates(own, centre + 0 * own, variance + 0 * own[:, None])
    return fit_lever(rates, _ground(data, rows.columns, rows.fixed, rows.weight))


def cross_fit(key: Array, data: SeparateLabels) -> SeparateLabels:
    """Do the slow part of `fit` and of every answer once: the rates, the lever and the residuals.

    The result is accepted wherever data is, and the key of a later call then has no effect. A
    function that changes the rows, such as `split`, drops what was fitted.

    >>> fitted = ju.cross_fit(key, data)
    >>> ju.average_uplift(key, fitted) == ju.average_uplift(key, data)
    True
    """
    fitted = fit_nuisances(key, data)
    return dataclasses.replace(data, fitted=fitted._replace(overall=overall_lever(fitted, data)))
