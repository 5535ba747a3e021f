"""The evidence in a cross-section: each population's mean outcome, against its splines' rates.

    m_k = G_k·β + own effect + noise,     with the variance τ² + v_k + noise_k·βᵀ·scatter·β

Both sides are net of x and of the strata. τ is not known, so the evidence is given for several.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxuplift.answers.diagnostics.linear_tables import linear_regression, linear_table
from jaxuplift.answers.doses.evidence import Evidence, Points, pilot
from jaxuplift.answers.doses.rates import DoseRates, mean_variances
from jaxuplift.answers.doses.splines import require_three
from jaxuplift.answers.scores.means import Scores
from jaxuplift.data.source import place_sums
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import Data, Table
from jaxuplift.numerics.least_squares import ROUNDING
from jaxuplift.numerics.linalg import gram, mean, normalised, or_one, ratio
from jaxuplift.numerics.values import Values, put
from jaxuplift.stages.rows import ResidualRows

_SPREADS = 9  # beside 0. They are at most a factor of two apart
_LEAST_SPREAD = 0.3  # of the usual mean's noise: a smaller τ changes nothing
_SPAN = 256  # from the smallest τ to the largest, at most
_NONE = 0.5  # the prior chance that the populations have no effects of their own


class _NetOfBaseline(NamedTuple):
    """ỹ has lost what the doses add at each x. A line puts most of that back."""

    uplift: np.ndarray

    def apply(self, rows: ResidualRows) -> Table:
        label = rows.label + (rows.rates.own - rows.lever.value) @ self.uplift
        return rows.table._replace(label=np.asarray(label, float))


class _Means(NamedTuple):
    """Of the populations that both sides have."""

    is_present: np.ndarray  # among all
    outcome: np.ndarray
    rates: np.ndarray
    variance: np.ndarray  # v_k
    freedom: float  # what x and the strata leave of their number


def population_evidence(
    scores: Scores, data: Data, sizes: np.ndarray | None, clustering: float, *, by_lot: bool
) -> Evidence:
    """`clustering` is the factor by which clusters within the populations raise their noise."""
    residualized = scores.fitted.residualized
    rows = residualized.rows
    count = len(data.encoding.populations)
    per_row = None
    if sizes is not None:
        table = residualized.source.weight_sums(rows.weight, rows.table.population, count)
        per_row = sizes / or_one(table.rows)
    stage = jax.tree.map(lambda part: np.asarray(part, float), residualized.rates.first_stage)
    rates = data.sample.side.dose_rates(stage, data, per_row)
    means = _means(scores, rates)
    present = means.is_present
    for name, doses in zip(data.encoding.treatments, rates.doses[present].T, strict=True):
        require_three(doses, f"the populations' means of {name!r} are")
    size = np.ones(present.sum()) if per_row is None else per_row[present]
    noise = clustering * rates.noise[present]
    design = _calibrated(means.rates, noise, rates.scatter)
    free = np.column_stack([np.ones(len(size)), size / size.mean()])

    def whitened(variance: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """R and z, and the restricted log-likelihood's part that no β changes."""
        scaled = np.column_stack([design, means.outcome]) / np.sqrt(variance)[:, None]
        directions, volumes, _ = np.linalg.svd(free / np.sqrt(variance)[:, None], False)
        is_kept = volumes > ROUNDING * volumes[0]
        directions = directions[:, is_kept]
        root = np.asarray(np.linalg.qr(scaled - directions @ (directions.T @ scaled), "r"))
        measurements = design.shape[1]
        log_volume = (
            np.log(variance).mean() * (means.freedom + 1) / 2 + np.log(volumes[is_kept]).sum()
        )
        rest = np.sum(root[measurements:, -1] ** 2)
        return root[:measurements, :-1], root[:measurements, -1], -log_volume - rest / 2

    relative = size / size.mean()
    widest = np.std(means.outcome / relative) or 1.0
    variance = clustering * means.variance + (ROUNDING * widest * relative) ** 2
    slopes = pilot(rates.splines, *whitened(variance + (0.1 * widest * relative) ** 2)[:2]).mean
    variance = variance + noise * max(slopes @ rates.scatter @ slopes, 0)
    misfit = means.outcome - design @ slopes
    across, freedom = _across_clusters(scores, present, means.rates @ slopes, misfit, variance)

    spreads, prior = np.zeros(1), np.ones(1)
    if not (by_lot and means.variance.all()):
        least = max(_LEAST_SPREAD * np.median(np.sqrt(variance) / relative), widest / _SPAN)
        spreads = np.append(0, np.geomspace(least, max(widest, least), _SPREADS))
        prior = np.append(_NONE, np.full(_SPREADS, (1 - _NONE) / _SPREADS))
    parts = (whitened(variance + (spread * relative) ** 2) for spread in spreads)
    designs, measured, log_weight = map(np.array, zip(*parts, strict=True))

    def points(slopes: np.ndarray) -> Points:
        misfit = means.outcome - design @ slopes
        misfit = misfit - free @ np.linalg.lstsq(free, misfit)[0]
        own = max(np.mean((misfit**2 - variance) / relative**2), 0) * relative**2
        return Points(rates.doses[present], misfit / size, np.sqrt(variance + own) / size)

    return Evidence(
        rates.splines,
        designs / np.sqrt(across),
        measured / np.sqrt(across),
        log_weight + np.log(prior),
        freedom,
        np.asarray(is_identified(residualized.strength)),
        rates.target,
        "outcome",
        points,
    )


def _means(scores: Scores, rates: DoseRates) -> _Means:
    residualized = scores.fitted.residualized
    rows = residualized.rows
    count = len(rates.value)
    state = _NetOfBaseline(np.asarray(mean(rows.uplift, rows.weight), float))
    source = residualized.source.map(state.apply, state.apply(rows))
    table = linear_table(source, rows.weight > 0, 0)
    regression = linear_regression(table, table.places.within(scores.data.encoding))
    population = table.places.population
    variables = np.hstack([table.label(), table.of_places(rates.value[population])])
    sums = place_sums(
        population, count, table.places.weight, table.between(regression.residuals(variables))
    )
    present = sums.weight > 0
    variance = mean_variances(source, rows.residual, rows.mass(), rows.table.population, count)
    means = sums.means()[present]
    freedom = float(min(residualized.fixed.contrasts(), present.sum() - 1))
    return _Means(present, means[:, 0], means[:, 1:], variance[present], freedom)


def _calibrated(rates: np.ndarray, noise: np.ndarray, scatter: Values) -> np.ndarray:
    """The rates' expected true values. Noisy ones would flatten the curve (Carroll et al., 2006).

    In coordinates where their noise is white, each principal axis is shrunk by its reliability.
    """
    sizes, axes = np.linalg.eigh(scatter)
    is_noisy = sizes > ROUNDING**2 * sizes[-1]
    if not (noise.any() and is_noisy.any()):
        return rates
    root = axes[:, is_noisy] * np.sqrt(sizes[is_noisy])
    weight = 1 / (noise + np.median(noise[noise > 0]))
    white = (rates - mean(rates, weight)) @ (root / sizes[is_noisy])
    variances, directions = np.linalg.eigh(gram(white, normalised(weight), white))
    signal = np.maximum(variances - mean(noise, weight), 0)
    from_noise = ratio(noise[:, None], signal + noise[:, None]) * (white @ directions)
    return rates - from_noise @ (root @ directions).T


def _across_clusters(
    scores: Scores,
    present: np.ndarray,
    fitted: np.ndarray,
    misfit: np.ndarray,
    variance: np.ndarray,
) -> tuple[float, float]:
    """The factor by which clusters of whole populations raise the variance, and its freedom."""
    table = scores.fitted.rows.table
    if not (scores.data.clusters and scores.data.nested):
        return 1.0, np.inf
    cluster = put(np.asarray(table.cluster), table.population, len(present))[present]
    pulls = fitted * misfit / (variance + misfit.var())
    by_cluster = np.bincount(cluster, pulls)
    clusters = len(np.unique(cluster))
    if clusters == len(cluster):
        return 1.0, np.inf
    factor = ratio(by_cluster @ by_cluster * clusters, pulls @ pulls * max(clusters - 2, 1))
    return max(float(factor), 1.0), clusters - 2.0
