"""`fit`: the estimator with nothing to tune."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxuplift.core.blocks import sum_groups
from jaxuplift.core.compiling import compiled
from jaxuplift.core.data import SeparateLabels, Table
from jaxuplift.core.linalg import add_ridge, dot, effective_size, gram, mean, ratio
from jaxuplift.core.minimax import solve_unchecked
from jaxuplift.core.model import Model, Report
from jaxuplift.core.progress import progress_bar
from jaxuplift.core.sampling import sample_rows
from jaxuplift.core.solvers import cholesky, whiten
from jaxuplift.core.status import is_transformed, raise_on_failure
from jaxuplift.core.uncertainty import cluster_covariance
from jaxuplift.nuisances.regression import FOLDS, Features, Regression
from jaxuplift.nuisances.residuals import STAGES, CrossFit, cross_fit, regression
from jaxuplift.nuisances.strength import gap_scores, warn_if_weak

_REPORT_ROWS = 512


def fit(key: Array, data: SeparateLabels, *, progress: bool = True) -> Model:
    """Estimate the uplift, choosing everything from the data.

    It takes residual labels, estimates the policy gap, stacks several models of the uplift by
    their held-out loss, and ends with a minimax step that removes the first-order effect of an
    error in the gap. It warns if the uplift is not identified.

    It is pure, so it runs under `jit` and `vmap`. There nothing is printed or raised: read
    `.status`, and `.report.gap_z`, which is below 3 when the uplift is not identified.

    >>> model = ju.fit(key, data)
    >>> error = ju.predict(model, draw.x_test) - draw.uplift_test
    >>> bool(np.sqrt(np.mean(error**2)) < 0.3)
    True
    """
    shown = progress and not is_transformed((key, data))
    with progress_bar(shown, "fit", total=STAGES + 1) as bar:
        rows = cross_fit(key, data, bar.update)
        pilot = regression("uplift", rows.outcomes, rows.outcome_folds)
        model = corrected(pilot, rows, data)
        raise_on_failure(model.status)
    assert model.report is not None
    warn_if_weak(model.report.gap_z)
    return model


def corrected(pilot: Regression, rows: CrossFit, data: SeparateLabels) -> Model:
    """The pilot after the minimax step, with the covariance that both tables give it."""
    directions, lines = _linearise(pilot, rows)
    sums = [
        _score_sums(pilot, directions, table.x, table.cluster, line, data.clusters)
        for table, line in zip(rows[:2], lines, strict=True)
    ]
    alpha, status, covariance = _step(pilot, directions, sums[0], sums[1], data.clusters)
    report, limit = _describe(rows, pilot.features, alpha, data.clusters)
    return Model(pilot.features, alpha, status, data.encoding, limit, covariance, report)


class _ScoreSums(NamedTuple):
    """Over a table whose rows have the score `(offset - slope·f)·φ`."""

    derivative: Array
    total: Array
    spread: Array  # the sum of the scores' outer products, or with clusters each cluster's total


class _Moments(NamedTuple):
    A: Array
    b: Array
    C: Array


@compiled()
def _linearise(pilot: Regression, rows: CrossFit) -> tuple[Array, tuple[Array, Array]]:
    """The directions φ in which the step may move, and each table's (slope, offset).

    The directions are the kernel's features, as far as the stack believes in them, and the pilot
    itself. They are scaled for a unit prior, and the scores to set their information against it.
    """
    size, columns = pilot.coefficients.shape[1], len(pilot.features.kernel.slopes)
    flat, linear, process, _, both = pilot.stack
    position = np.arange(size - FOLDS)
    belief = ((position <= columns) * linear + process + both / 2) * (1 - flat) ** 3
    scale = jnp.sqrt(jnp.where(position == 0, 1, belief))
    own = ratio(pilot.coefficients.mean(axis=0), pilot.unit).at[0].set(0)
    directions = jnp.column_stack([jnp.eye(size, size - FOLDS) * scale[None], 0.3 * own])

    def parts(table: Table) -> tuple[Array, ...]:
        label, _, variance = table.residuals()
        share = ratio(table.mass, table.mass.sum())
        return label, table.lever(), share, dot(share, variance)

    (y, lever_y, share_y, variance_y), (t, lever_t, share_t, variance_t) = map(parts, rows[:2])
    information = ratio(effective_size(rows.outcomes.mass), dot(share_y, lever_y**2))
    outcome = (information * share_y * lever_y)[None] * jnp.stack([lever_y, ratio(y, pilot.unit)])
    # This term has mean zero when the gap is right, so a rough transport does little harm.
    balance = information * share_t * rows.transport * variance_y / variance_t
    slope = balance * lever_t * (t - lever_t)
    return directions, (outcome, jnp.stack([slope, jnp.zeros_like(slope)]))


@compiled("clusters")
def _score_sums(
    pilot: Regression,
    directions: Array,
    x: Array,
    cluster: Array | None,
    line: Array,
    clusters: int,
) -> _ScoreSums:
    alpha = ratio(pilot.coefficients.mean(axis=0), pilot.unit)

    def block(rows: tuple[Array, Array | None], line: Array) -> _ScoreSums:
        features = pilot.features(rows[0])
        phi, score = dot(features, directions), line[1] - line[0] * dot(features, alpha)
        if clusters:
            spread = jnp.zeros((clusters, phi.shape[1])).at[rows[1]].add(phi * score[:, None])
        else:
            spread = gram(phi, score**2, phi)
        return _ScoreSums(gram(phi, line[0], phi), dot(score, phi), spread)

    # Blocks grow with the number of clusters, since each block adds into all their totals.
    width = max(1, len(alpha) // (1 + clusters // 4096))
    sums = sum_groups(block, (x, cluster), line, jnp.zeros(len(x), jnp.int32), 1, width)
    return jax.tree.map(lambda part: part[0], sums)


@compiled("clusters")
def _step(
    pilot: Regression, directions: Array, outcome: _ScoreSums, treatment: _ScoreSums, clusters: int
) -> tuple[Array, Array, Array]:
    """Solve the minimax problem with the critic ψ = δ̂·φ for a change to the pilot."""
    C = add_ridge(outcome.derivative, 1 + 1e-5 * jnp.diag(outcome.derivative))
    A = 2 * (C + treatment.derivative)
    # The pilot has used the outcomes already, so only its intercept hears from them again.
    b = treatment.total.at[0].add(outcome.total[0])
    saddle = solve_unchecked(_Moments(A, b, C), 1e-3, 0.0)  # type: ignore[arg-type]
    alpha = pilot.coefficients.mean(axis=0)

    spread = outcome.spread + treatment.spread
    spread = cluster_covariance(spread) if clusters else spread
    root = whiten(cholesky(C), jnp.eye(len(C)))
    bread = pilot.unit * dot(directions, dot(root.T, root))
    # The rules are not among the directions; their error shows in how the folds disagree.
    folds = (pilot.coefficients - alpha[None]).at[:, :-FOLDS].set(0)
    covariance = dot(dot(bread, add_ridge(spread, 1)), bread.T)
    covariance += dot(folds.T, folds) / FOLDS
    # The choice among candidates is uncertain too. Half of that is noise that is counted already.
    covariance += gram(pilot.dissent, pilot.stack / 2, pilot.dissent)
    return (
        alpha + pilot.unit * dot(directions, saddle.alpha),
        jnp.asarray(saddle.status),
        covariance,
    )


@compiled("clusters")
def _describe(
    rows: CrossFit, features: Features, alpha: Array, clusters: int
) -> tuple[Report, Array]:
    """The report, and the largest uplift that the outcome allows."""
    outcomes, treatments = rows[:2]
    assert treatments.gap is not None
    sample = outcomes.x[sample_rows(outcomes.mass, _REPORT_ROWS)]
    shuffled = sample[np.random.default_rng(0).permutation(_REPORT_ROWS)]
    columns = jnp.arange(sample.shape[1])

    def shuffling(column: Array) -> Array:
        return dot(features(jnp.where(columns[None] == column, shuffled, sample)), alpha)

    estimates = jax.lax.map(shuffling, jnp.arange(-1, len(columns)))
    change = jnp.mean((estimates[1:] - estimates[:1]) ** 2, axis=1)
    report = Report(
        rows=jnp.stack([jnp.sum(table.weight > 0) for table in (outcomes, treatments)]),
        importance=ratio(change, change.sum()),
        average=estimates[0].mean(),
        spread=estimates[0].std(),
        gap=jnp.sqrt(mean(treatments.gap**2, treatments.mass)),
        gap_z=gap_scores(treatments, jnp.ones(()), clusters).max(),
    )
    # An outcome of two values cannot be moved by more than the distance between them.
    y = jnp.where(outcomes.weight > 0, outcomes.label, outcomes.label[jnp.argmax(outcomes.weight)])
    binary = jnp.all((y == y.min()) | (y == y.max()))
    return report, jnp.where(binary, jnp.ptp(y), jnp.inf)
