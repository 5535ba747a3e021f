"""`average_uplift(basis=)`: an interval from the closed form, which a trace can compute."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.stats import chi2

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import (
    Estimate,
    Results,
    by_treatment,
    critical_value,
    traced_critical_value,
    traced_estimate,
)
from jaxuplift.data.status import IDENTIFIED, warn
from jaxuplift.data.tables import TABLES, SeparateLabels, Table, check_complete
from jaxuplift.data.treatments import cell_covariances
from jaxuplift.minimax.average import Averages, averages, whitening
from jaxuplift.minimax.bases import Basis
from jaxuplift.minimax.jackknife import (
    check_resampled,
    cluster_pulls,
    no_changes,
    resampled,
    table_pulls,
)
from jaxuplift.minimax.moments import as_bases, moments
from jaxuplift.numerics.compiling import compiled
from jaxuplift.numerics.groups import group_sums
from jaxuplift.numerics.linalg import dot, einsum, gram, mean, normalised, ratio, unit_columns
from jaxuplift.numerics.tracing import is_transformed
from jaxuplift.numerics.values import Values, as_columns, pick
from jaxuplift.stages.doubts import doubts_of_the_table
from jaxuplift.stages.events import row_freedom, size_of_a_rare_event, unseen_variance
from jaxuplift.stages.own_effects import DISAGREE, PopulationMeans, meta_regression, satterthwaite
from jaxuplift.stages.uplift import uplift_limit

# With more of the average left to the penalty or to the rates' noise, the data do not tell it.
_MOST_UNRESOLVED = 0.5


class _Interval(NamedTuple):
    """Each has an entry for each treatment."""

    value: Array
    std_error: Array
    lower: Array
    upper: Array
    freedom: Array


def closed_form_average(data: SeparateLabels, basis: Basis, level: float) -> Estimate | Results:
    """Over all outcome rows."""
    check_resampled(data, "average_uplift with basis=")
    check_complete(data)
    outcomes, treatments = data.both()
    if (
        data.encoding.strata
        or treatments.x.shape[1] != outcomes.x.shape[1]
        or outcomes.controls is not None
    ):
        raise ValueError(
            "The closed form has no strata, periods, controls or extra features. Leave out basis=."
        )
    if outcomes.residualized or treatments.residualized:
        raise ValueError("basis= takes the baseline out itself. Pass the data without residualize.")
    critical_value(level)
    interval, correlation = _interval(data, as_bases(basis, None)[0], level)
    if not is_transformed(interval):
        _warn_of_doubts(data, bool(np.isfinite(interval.std_error).all()))
    estimates = [
        traced_estimate(pick(interval[:4], j), "all rows", level, interval.freedom[j])
        for j in range(len(interval.value))
    ]
    return by_treatment(data.encoding.treatments, estimates, correlation)


def _warn_of_doubts(data: SeparateLabels, is_bounded: bool) -> None:
    for doubt in doubts_of_the_table(data):
        warn(doubt)
    if not is_bounded:
        warn(
            "Through this basis the average is not identified: the populations' rates differ too "
            "little for their noise, or there are too few clusters. Try it without basis=."
        )


@compiled("level")
def _interval(data: SeparateLabels, basis: Basis, level: float) -> tuple[_Interval, Array]:
    """Also returns the correlation of the treatments' averages."""
    outcomes, treatments = data.both()
    count = len(data.encoding.populations)
    white = whitening(basis, data.encoding.pooled(outcomes.x), outcomes.mass)
    noise = _rate_noise(treatments, data.encoding)

    def statistic(changes: dict[str, Array], y: Values) -> tuple[Array, Averages]:
        changed = resampled(data, changes).with_fields("outcomes", label=y)
        fitted = averages(moments(changed, white), noise)
        return fitted.value, fitted

    (slopes, on_outcomes), fitted = jax.jacrev(statistic, (0, 1), has_aux=True)(
        no_changes(data), outcomes.label
    )
    tables = table_pulls(data, slopes)
    on_outcomes = on_outcomes.T
    of_outcomes, of_rates = (tables[name].by_row for name in TABLES)
    copies = jnp.ones(len(on_outcomes))
    rare_event = size_of_a_rare_event(outcomes)
    unseen = jax.vmap(unseen_variance, (None, 1, None))(rare_event, on_outcomes, copies)
    by_row = jnp.sum(of_outcomes**2, axis=0) + jnp.sum(of_rates**2, axis=0) + unseen

    # The outcomes' noise follows from their pulls, which are their weights times their residuals.
    sizes = _effective_sizes(outcomes, count)
    outcome_noise = jnp.mean(
        ratio(jnp.sum(of_outcomes**2, axis=0), jnp.sum(on_outcomes**2, axis=0))
    )
    by_chance = (sizes > 0) * (ratio(outcome_noise, sizes) + fitted.rate_variance)
    given = PopulationMeans(
        fitted.lever, jnp.zeros((count, 0)), fitted.rate_variance, 0 * fitted.lever
    )
    effects = data.design.allowed_effects(
        meta_regression(*lax.stop_gradient((fitted.misfit, by_chance, given)))
    )
    exposure = jnp.sum(group_sums(on_outcomes, outcomes.population, count) ** 2, axis=0)
    with_effects = by_row + effects.spread * exposure
    freedom = satterthwaite(effects, exposure, with_effects)
    freedom = jnp.minimum(freedom, jax.vmap(row_freedom, (1, None))(on_outcomes, copies))
    is_clear = chi2.sf(effects.statistic, jnp.maximum(effects.freedom, 1)) < DISAGREE
    variance = jnp.where(is_clear, with_effects, by_row)

    pulls, clusters = cluster_pulls(tables.values(), data.clusters)
    clustering = jnp.ones(())
    if data.clusters:
        clustered = jnp.sum(pulls**2, axis=0) + unseen
        # Clusters see the populations' effects too, so the two variances are rivals and not terms.
        is_larger = (data.nested | (effects.spread > 0)) & (with_effects > clustered)
        left = clusters - 1 - data.nested * len(exposure)
        freedom = jnp.where(is_larger | (freedom <= 1), jnp.minimum(freedom, left), left)
        variance = jnp.where(is_larger, jnp.maximum(variance, clustered), clustered)
        with_effects = jnp.where(is_larger, with_effects, clustered)
        rates_alone = cluster_pulls([tables["treatments"]], data.clusters)[0]
        clustering = jnp.maximum(ratio(jnp.sum(rates_alone**2), jnp.sum(of_rates**2)), 1)

    divisor_variance = clustering * fitted.divisor_variance
    lower, upper = _fieller(
        fitted,
        with_effects,
        divisor_variance,
        traced_critical_value(level, freedom),
    )
    is_bounded = (
        fitted.is_sound
        & (divisor_variance * IDENTIFIED**2 < 1)
        & (fitted.unresolved < _MOST_UNRESOLVED)
        & (freedom >= 1)
        & jnp.isfinite(lower + upper)
    )
    limit = uplift_limit(data)
    interval = _Interval(
        value=jnp.clip(fitted.value, -limit, limit),
        std_error=jnp.where(is_bounded, jnp.sqrt(variance), jnp.inf),
        lower=jnp.clip(jnp.where(is_bounded, lower, -jnp.inf), -limit, limit),
        upper=jnp.clip(jnp.where(is_bounded, upper, jnp.inf), -limit, limit),
        freedom=freedom,
    )
    standard = unit_columns(pulls, jnp.ones(len(pulls)))
    return interval, dot(standard.T, standard) / len(pulls)


def _fieller(
    fitted: Averages, variance: Array, divisor_variance: Array, critical: Values
) -> tuple[Array, Array]:
    """The ends at which δ² = c²·(variance + 2δ·covariance + δ²·divisor_variance)."""
    curvature = 1 - critical**2 * divisor_variance
    is_open = curvature <= 0
    curvature = jnp.where(is_open, 1, curvature)
    slope = critical**2 * fitted.divisor_covariance
    half = jnp.where(is_open, jnp.inf, jnp.sqrt(slope**2 + curvature * critical**2 * variance))
    return fitted.value + (slope - half) / curvature, fitted.value + (slope + half) / curvature


def _effective_sizes(table: Table, count: int) -> Array:
    total, square = (group_sums(table.mass**power, table.population, count) for power in (1, 2))
    return jnp.asarray(ratio(total**2, square))


def _rate_noise(table: Table, encoding: Encoding) -> Array:
    """The covariance of each population's mean of w = 2t - 1."""
    count = len(encoding.populations)
    t = as_columns(table.label)
    share = ratio(table.mass, group_sums(table.mass, table.population, count)[table.population])
    if table.noise is None:
        apart = t - group_sums(share[:, None] * t, table.population, count)[table.population]
        sizes = _effective_sizes(table, count)
        within = group_sums(
            share[:, None, None] * apart[:, :, None] * apart[:, None], table.population, count
        )
        # A small population's own scatter is too rough, so all share theirs.
        pooled = ratio(einsum("k,kij->ij", sizes, within), jnp.sum(jnp.maximum(sizes - 1, 0)))
        pooled = jnp.where(
            jnp.any(sizes > 1.5),
            pooled,
            gram(t - mean(t, table.mass)[None], normalised(table.mass), t),
        )
        return 4 * ratio(pooled[None], sizes[:, None, None])
    of_cells = cell_covariances(t, as_columns(table.noise), table.weight, encoding.kind == "arms")
    return 4 * jnp.asarray(
        group_sums(share[:, None, None] ** 2 * of_cells, table.population, count)
    )
