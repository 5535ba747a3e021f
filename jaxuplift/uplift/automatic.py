"""`fit`: the estimator with nothing to tune."""

import numpy as np
from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.large import Data, LargeData, sample_of
from jaxuplift.data.progress import progress_bar
from jaxuplift.data.sampling import sample_rows
from jaxuplift.data.status import Status, raise_on_failure
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.regression import Effort, Regression, evaluate, regress
from jaxuplift.learner.screening import leading_columns
from jaxuplift.minimax.bases import Basis, ConstantBasis
from jaxuplift.minimax.learned import Features, PerTreatment, Scaler, Terms
from jaxuplift.minimax.model import Model, Report, Scope
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import Values, each, is_needed, local, pick, put, xp
from jaxuplift.uplift.covariance import pointwise_covariance
from jaxuplift.uplift.crossfit import CrossFit, outcome_range
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.rows import policy_gap
from jaxuplift.uplift.sources import STAGES, fit_nuisances

_LARGEST_POWER = 40  # of two, in the coefficients: float32 then holds their covariance
_REPORT_ROWS = 512
_SHUFFLED_AT_ONCE = 4  # columns, which then fill one block of rows
_VARIES = 2.5  # standard errors by which held-out rows must favour the fitted shape over a constant
# Whether a row is identified is a label with no noise, so a small sample shows where. Fewer rows
# than these mark no place: they are the tail of the lever's own error.
_SCOPE_EFFORT = Effort(kernel_steps=3, max_rules=6, search_rows=2**13)
_FEWEST_UNKNOWN = 10
_LEAST_REACH = 1 / 8  # of half a column's range: a nearer end would tell a little of the last rows


def fit(key: Array, data: Data, *, progress: bool = True) -> Model:
    """Estimate the uplift, choosing everything from the data.

    It turns the treatment side into rates, and those into a lever on the outcome rows. It then
    stacks several models of the uplift by their held-out loss, and rescales the result by
    instrumental variables. It warns where the uplift is not identified.

    It is pure, so it runs under `jit` and `vmap`. There nothing is printed or raised: read
    `.status`, and `.report.gap_z`, which is below 3 when the uplift is not identified. It has
    no gradient, but `fit_minimax` on the result's `.basis` has.

    >>> model = ju.fit(key, data)
    >>> error = ju.predict(model, draw.x_test) - draw.uplift_test
    >>> bool(np.sqrt(np.mean(error**2)) < 0.3)
    True
    """
    data, sample = (
        data.with_progress(progress) if isinstance(data, LargeData) else data,
        sample_of(data),
    )
    with progress_bar(progress, "fit", total=STAGES + 1) as bar:
        fitted = fit_nuisances(key, data, bar.update)
        model = model_of(fitted, sample)
        raise_on_failure(model.status)
    if not is_transformed((key, data)):
        warn_of_doubts(fitted.rows, sample)
    return model


def model_of(fitted: CrossFit, data: SeparateLabels) -> Model:
    regressions = fitted.pilot.regressions
    scaler, columns = fitted.rows.scaler, fitted.rows.features
    alpha = regressions.coefficients.mean(axis=1)
    covariance, freedom = pointwise_covariance(fitted, columns, data)
    sound = xp.isfinite(alpha).all() & xp.isfinite(fitted.rows.weight).all()
    report = _report(fitted, columns, alpha, data)
    terms, alpha, covariance = _in_range(regressions, alpha, covariance)
    if len(alpha) == 1:
        covariance, report = covariance[0], Report(report.rows, *pick(report[1:], 0))
    model = Model(
        _basis(scaler, terms),
        alpha.ravel(),
        xp.where(sound, Status.OK, Status.SINGULAR),
        data.encoding,
        uplift_limit(data),
        covariance,
        report,
        scope=_scope(fitted, scaler, columns, freedom, data),
    )
    return checks.tree_on_device(model)


def _in_range(
    regressions: Regression, alpha: Values, covariance: Values
) -> tuple[Terms, Values, Values]:
    """Move a huge or tiny unit of the uplift from the coefficients into the terms."""
    power = xp.round(xp.log2(or_one(regressions.unit)))
    factor = 2.0 ** (power - xp.clip(power, -_LARGEST_POWER, _LARGEST_POWER))

    def times(part: Values) -> Values:
        return part * factor.reshape(-1, *[1] * (part.ndim - 1))

    kernel, rules = regressions.terms
    kernel = kernel._replace(
        intercept=times(kernel.intercept), slopes=times(kernel.slopes), mixing=times(kernel.mixing)
    )
    rules = rules._replace(intercept=times(rules.intercept), size=times(rules.size))
    return Terms(kernel, rules), alpha / factor[:, None], covariance / factor[:, None, None] ** 2


def _basis(scaler: Scaler, terms: Terms) -> Basis:
    """Of terms that have a leading axis for the treatment."""
    count = len(terms.kernel.slopes)
    if count == 1:
        return Features(scaler, pick(terms, 0))
    scalers = Scaler(*(xp.broadcast_to(part[None], (count, *part.shape)) for part in scaler))
    return PerTreatment(Features(scalers, terms))


def uplift_limit(data: SeparateLabels) -> Values:
    """A flag cannot move an outcome of two values by more than the distance between them."""
    return xp.asarray(np.inf) if data.encoding.kind == "doses" else outcome_range(data)


def _scope(
    fitted: CrossFit, scaler: Scaler, columns: Columns, freedom: Values, data: SeparateLabels
) -> Scope:
    """Carry what the outcome rows show about identification over to any x."""
    x, weight = local((data.outcome_table().x, data.outcome_table().mass))
    ends, unknown = _coarse_ends(scaler, x, weight), 1.0 * ~fitted.rows.identified
    unknown = unknown * (xp.sum(unknown * (weight > 0)[:, None], axis=0) >= _FEWEST_UNKNOWN)[None]
    if not is_needed(unknown):
        return Scope(*ends, ConstantBasis(), xp.zeros((unknown.shape[1], 1)), freedom)
    anywhere = Columns(columns.z, columns.z.max(axis=0) > columns.z.min(axis=0))

    def learned(label: Values) -> Regression:
        return regress(anywhere, label, 1.0, weight, fitted.rows.fold, _SCOPE_EFFORT).regression

    found = each(learned, unknown.T)
    return Scope(*ends, _basis(scaler, found.terms), found.coefficients.mean(axis=1), freedom)


def _coarse_ends(scaler: Scaler, x: Values, weight: Values) -> tuple[Values, Values]:
    """Each column's range, with_width to ends that are nobody's value.

    From the middle knot, the distance to the outer knots grows by steps of √2 until it holds all.
    A column that the model does not use, although it varies, has no ends.
    """
    x = xp.where(weight[:, None] > 0, x, x[xp.argmax(weight)][None])
    knots = scaler.knots[:, : x.shape[1]]
    middle, unit = knots[len(knots) // 2], (knots[-1] - knots[0]) / 2

    def reach(distance: Values) -> Values:
        steps = xp.ceil(2 * xp.log2(xp.maximum(ratio(distance, unit), _LEAST_REACH)))
        return xp.where((unit == 0) & (distance > 0), np.inf, unit * 2 ** (steps / 2))

    return middle - reach(middle - x.min(axis=0)), middle + reach(x.max(axis=0) - middle)


def _report(fitted: CrossFit, columns: Columns, alpha: Values, data: SeparateLabels) -> Report:
    rows, size = fitted.rows, len(data.encoding.names)
    table = data.outcome_table()
    sample = columns.z[sample_rows(local(table.mass), _REPORT_ROWS)]
    shuffled = sample[np.random.default_rng(0).permutation(_REPORT_ROWS)]
    width = sample.shape[1]

    def described(treatment: tuple[Terms, Values]) -> tuple[Values, ...]:
        terms, alpha = treatment

        def shuffling(chosen: Values) -> Values:
            mask = chosen[:, None, None] == np.arange(width)[None, None]
            z = xp.where(mask, shuffled[None], sample[None]).reshape(-1, width)
            return evaluate(terms, alpha, z)

        # The first of these shuffles no column.
        kept = leading_columns(terms)[:size]
        shuffles = xp.pad(kept, (1, -(len(kept) + 1) % _SHUFFLED_AT_ONCE), constant_values=-1)
        estimates = each(shuffling, shuffles.reshape(-1, _SHUFFLED_AT_ONCE))
        estimates = xp.asarray(estimates, float).reshape(-1, _REPORT_ROWS)
        of_kept = xp.mean((estimates[1 : len(kept) + 1] - estimates[:1]) ** 2, axis=1)
        # The other columns of a wide table enter only by their slopes.
        slopes = alpha[1 : width + 1] * terms.kernel.slopes
        of_lines = xp.mean((shuffled - sample) ** 2, axis=0) * xp.asarray(slopes, float) ** 2
        change = (of_lines + put(of_kept - of_lines[kept], kept, width))[:size]
        return ratio(change, change.sum()), estimates[0].mean(), estimates[0].std()

    importance, average, spread = each(described, (fitted.pilot.regressions.terms, alpha))
    if fitted.all_rows is None:
        count, variation = xp.sum(local(table.weight) > 0), _variation(fitted)
    else:
        count, variation = fitted.all_rows.rows, fitted.all_rows.variation
    return Report(
        rows=xp.stack([count, rows.rates.first_stage.rows.sum()]),
        importance=importance * (variation > _VARIES)[:, None],
        average=average,
        spread=spread,
        gap=xp.sqrt(mean(policy_gap(rows) ** 2, rows.weight)),
        gap_z=rows.strength,
    )


def _variation(fitted: CrossFit) -> Values:
    """By how many standard errors each held-out uplift's shape predicts what a constant leaves."""
    pilot, lever = fitted.pilot, fitted.rows.lever.value
    weight = (fitted.rows.weight / pilot.noise**2)[:, None] * lever
    level = ratio(xp.sum(weight * lever * pilot.uplift, axis=0), xp.sum(weight * lever, axis=0))
    shape = pilot.uplift - level[None]
    scores = weight * shape * (pilot.residual[:, None] + lever * shape)
    return ratio(scores.sum(axis=0), xp.sqrt(xp.sum(scores**2, axis=0)))
