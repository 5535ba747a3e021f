"""A cross-fit as a `Model`: its basis, its intervals, its scope and its report."""

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.sampling import sample_rows
from jaxuplift.data.status import Status
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.regression import Effort, Regression, evaluate, regress
from jaxuplift.learner.screening import leading_columns
from jaxuplift.minimax.bases import Basis, ConstantBasis
from jaxuplift.minimax.learned import Features, PerTreatment, Scaler, Terms
from jaxuplift.minimax.model import Model, Report, Scope
from jaxuplift.numerics.linalg import mean, or_one, ratio
from jaxuplift.numerics.values import Values, each, is_needed, local, pick, put, xp
from jaxuplift.stages.covariance import pointwise_covariance
from jaxuplift.stages.rows import CrossFit
from jaxuplift.stages.uplift import uplift_limit

_LARGEST_POWER = 40  # of two, in the coefficients: float32 then holds their covariance
_REPORT_ROWS = 512
_SHUFFLED_AT_ONCE = 4  # columns, which then fill one block of rows
_VARIES = 2.5  # standard errors by which held-out rows must favour the fitted shape over a constant
# Whether a row is identified is a label with no noise, so a small sample shows where. Fewer rows
# than these mark no place: they are the tail of the lever's own error.
_SCOPE_EFFORT = Effort(kernel_steps=3, max_rules=6, search_rows=2**13)
_FEWEST_UNKNOWN = 10
_LEAST_REACH = 1 / 8  # of half a column's range: a nearer end would tell a little of the last rows


def model_of(fitted: CrossFit, data: SeparateLabels) -> Model:
    """The mean of the folds' fits."""
    regressions = fitted.uplift.regressions
    scaler = fitted.residualized.scaler
    columns = fitted.rows.features
    alpha = regressions.coefficients.mean(axis=1)
    covariance, freedom = pointwise_covariance(fitted, data)
    sound = xp.isfinite(alpha).all() & xp.isfinite(fitted.rows.weight).all()
    report = _report(fitted, columns, alpha, data)
    terms, alpha, covariance = _in_range(regressions, alpha, covariance)
    if len(alpha) == 1:
        covariance = covariance[0]
        report = Report(report.rows, *pick(report[1:], 0))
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


def _scope(
    fitted: CrossFit, scaler: Scaler, columns: Columns, freedom: Values, data: SeparateLabels
) -> Scope:
    """Carry what the outcome rows show about identification over to any x."""
    x, weight = local((data.outcome_table().x, data.outcome_table().mass))
    ends = _coarse_ends(scaler, x, weight)
    unknown = 1.0 * ~fitted.rows.identified
    unknown = unknown * (xp.sum(unknown * (weight > 0)[:, None], axis=0) >= _FEWEST_UNKNOWN)[None]
    if not is_needed(unknown):
        return Scope(*ends, ConstantBasis(), xp.zeros((unknown.shape[1], 1)), freedom)
    anywhere = Columns(columns.z, columns.z.max(axis=0) > columns.z.min(axis=0))

    def learned(label: Values) -> Regression:
        return regress(anywhere, label, 1.0, weight, fitted.rows.fold, _SCOPE_EFFORT).regression

    regressions = each(learned, unknown.T)
    return Scope(
        *ends, _basis(scaler, regressions.terms), regressions.coefficients.mean(axis=1), freedom
    )


def _coarse_ends(scaler: Scaler, x: Values, weight: Values) -> tuple[Values, Values]:
    """Each column's range, widened to ends that are nobody's value.

    From the middle knot, the distance to the outer knots grows by steps of √2 until it holds all.
    A column that the model does not use, although it varies, has no ends.
    """
    x = xp.where(weight[:, None] > 0, x, x[xp.argmax(weight)][None])
    knots = scaler.knots[:, : x.shape[1]]
    middle = knots[len(knots) // 2]
    unit = (knots[-1] - knots[0]) / 2

    def reach(distance: Values) -> Values:
        steps = xp.ceil(2 * xp.log2(xp.maximum(ratio(distance, unit), _LEAST_REACH)))
        return xp.where((unit == 0) & (distance > 0), np.inf, unit * 2 ** (steps / 2))

    return middle - reach(middle - x.min(axis=0)), middle + reach(x.max(axis=0) - middle)


def _report(fitted: CrossFit, columns: Columns, alpha: Values, data: SeparateLabels) -> Report:
    residualized = fitted.residualized
    size = len(data.encoding.names)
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

    importance, average, spread = each(described, (fitted.uplift.regressions.terms, alpha))
    count = residualized.source.size(local(table.weight))
    return Report(
        rows=xp.stack([count, residualized.rates.first_stage.rows.sum()]),
        importance=importance * (fitted.uplift.variation > _VARIES)[:, None],
        average=average,
        spread=spread,
        gap=xp.sqrt(mean(residualized.policy_gap() ** 2, fitted.rows.weight)),
        gap_z=residualized.strength,
    )
