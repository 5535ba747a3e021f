"""From data to the row scores that every answer is a mean of."""

import jax
import numpy as np
from jax import Array

from jaxuplift.answers.panel import PanelScores
from jaxuplift.answers.scores import Scores
from jaxuplift.arrays.matrices import orthonormal
from jaxuplift.arrays.parameters import Parameters
from jaxuplift.arrays.tracing import host_only
from jaxuplift.data.tables import SeparateLabels, check_data
from jaxuplift.uplift.crossfit import fit_nuisances
from jaxuplift.uplift.doubts import warn_of_doubts
from jaxuplift.uplift.rows import ResidualizedRows

_MOST_LEVERAGE = 0.9  # a row with more has next to no residual that could be scaled back up


def _leverage(rows: ResidualizedRows) -> np.ndarray:
    on_lever = np.sum(orthonormal(rows.lever.value, rows.weight) ** 2, axis=1)
    on_effects = rows.fixed.leverages()[rows.fixed.population]
    own = np.minimum(rows.fixed.weight * (on_lever + on_effects), _MOST_LEVERAGE)
    # For the strata's effects HC2 is unbiased, where HC3 would double the variance of pairs.
    return 1 - (1 - own) * np.sqrt(rows.fixed.left())


def _strata_within_clusters(rows: ResidualizedRows, data: SeparateLabels) -> int:
    if not data.nested:
        return 0
    found, counted = 0, np.asarray(rows.weight) > 0
    for code in rows.fixed.strata.only(data.encoding.has_role("nested")).codes:
        pairs = np.unique(np.c_[code, data.outcome_table().cluster][counted], axis=0)
        found += max(np.sum(np.bincount(pairs[:, 0]) == 1) - 1, 0)
    return found


def row_scores(name: str, key: Array, data: SeparateLabels, *, quiet: bool = False) -> Scores:
    """Cross-fit the data for the answer `name`, and warn of whatever gives reason to doubt it."""
    check_data(data)
    host_only(name, key, data)
    fitted, table = jax.device_get(fit_nuisances(key, data)), data.outcome_table()
    if not quiet:
        warn_of_doubts(fitted.rows, data)
    mass = np.asarray(jax.device_get(table).mass, float)
    rows = fitted.rows
    if rows.panel is not None:  # periods that cannot be compared have been warned of
        mass = mass * ((rows.weight > 0) | ~rows.covered)
        return PanelScores(fitted, data, mass, 0 * mass, Parameters())
    within = _strata_within_clusters(rows, data)
    return Scores(fitted, data, mass, _leverage(rows), Parameters(), within)
