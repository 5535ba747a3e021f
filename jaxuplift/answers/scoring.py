"""From data to the row scores that every answer is a mean of."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxuplift.answers.panel import PanelScores
from jaxuplift.answers.scores import Scores
from jaxuplift.data.inputs import inputs
from jaxuplift.data.large import Batch, Data, Stream, sample_of, stream_of
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.least_squares import orthonormal
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Tree
from jaxuplift.uplift.crossfit import CrossFit
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.effects import no_effects
from jaxuplift.uplift.large.carrier import Carrier
from jaxuplift.uplift.one_sided import one_sided_columns
from jaxuplift.uplift.pilot import Pilot
from jaxuplift.uplift.rows import ResidualizedRows
from jaxuplift.uplift.sources import fit_nuisances

_MOST_LEVERAGE = 0.9  # a row with more has next to no residual that could be scaled back up


def _leverage(rows: ResidualizedRows) -> np.ndarray:
    if rows.panel is not None:
        return np.zeros(len(rows.weight))
    on_lever = np.sum(orthonormal(rows.lever.value, rows.weight) ** 2, axis=1)
    on_effects = rows.fixed.leverages()[rows.fixed.population]
    own = np.minimum(rows.fixed.strata.own_weight() * (on_lever + on_effects), _MOST_LEVERAGE)
    # For the strata's effects HC2 is unbiased, where HC3 would double the variance of pairs.
    return 1 - (1 - own) * np.sqrt(rows.left())


def _strata_within_clusters(rows: ResidualizedRows, data: SeparateLabels) -> int:
    if not data.nested:
        return 0
    found, counted = 0, np.asarray(rows.weight) > 0
    for code in rows.fixed.strata.only(data.encoding.has_role("nested")).codes:
        pairs = np.unique(np.c_[code, data.outcome_table().cluster][counted], axis=0)
        found += max(np.sum(np.bincount(pairs[:, 0]) == 1) - 1, 0)
    return found


def row_scores(name: str, key: Array, data: Data, *, quiet: bool = False) -> Scores:
    """Cross-fit the data for the answer `name`, and warn of whatever gives reason to doubt it."""
    sample, stream = sample_of(data), stream_of(data, "outcomes")
    host_only(name, key, sample)
    fitted = jax.device_get(fit_nuisances(key, data))
    if not quiet:
        warn_of_doubts(fitted.rows, sample)
    within, over_table = _strata_within_clusters(fitted.rows, sample), None
    if stream is not None:
        over_table = functools.partial(_over_table, stream, fitted.all_rows.carrier)
    scores = _scores(fitted, sample, Parameters())
    bound = one_sided_columns(fitted.rows, inputs(sample, "outcomes"), sample).bound
    return dataclasses.replace(
        scores, strata_within_clusters=within, one_sided=bound, over_table=over_table
    )


def _scores(fitted: CrossFit, data: SeparateLabels, parameters: Parameters) -> Scores:
    rows, mass = fitted.rows, np.asarray(jax.device_get(data.outcome_table()).mass, float)
    leverage = parameters.by_place("leverage", lambda: _leverage(rows))
    if not data.encoding.is_panel:
        return Scores(fitted, data, mass, leverage, parameters)
    is_counted = (rows.weight > 0) | ~rows.covered  # periods left out have been warned of
    return PanelScores(fitted, data, mass * is_counted, leverage, parameters)


def _over_table(
    stream: Stream, carrier: Carrier, sums_of: Callable[[Scores], Tree], parameters: Parameters
) -> Tree:
    compact = parameters.compact(stream.example)

    def of_batch(batch: Batch) -> Tree:
        data, rows, uplift, residual = carrier(batch)
        fitted = CrossFit(
            rows, Pilot(carrier.regressions, uplift, np.ones(()), residual), no_effects(0)
        )
        return sums_of(_scores(fitted, data, compact.at(batch.place)))

    return stream.total(of_batch)
