"""`fit_rates`: the treatment side as one file, which holds nobody's row or value."""

import dataclasses

from jax import Array

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.status import NOT_IDENTIFIED, is_identified, warn
from jaxuplift.data.tables import Data, check_complete, sample_of
from jaxuplift.files.coarsening import coarsened, without_rare_values
from jaxuplift.files.small_groups import exposure_of, without_small_cells, without_small_groups
from jaxuplift.numerics.tracing import host_only
from jaxuplift.reading.columns import FrameEncoding
from jaxuplift.sources.unloaded import LargeData
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rows import FEWEST_ROWS

_UNLISTED = ("additive", "redundant")  # the roles of strata whose levels the rates do not need


def fit_rates(key: Array, data: Data) -> Rates:
    """Reduce the treatment side to each population's rates and their uncertainty.

    Save the result and send it to whoever holds the outcomes, who passes it in place of the
    treatment table. Its size does not grow with the rows. It holds no row, no person's value, and
    no level or group of fewer than 20 rows, but it is not differentially private. Such groups are
    left out. If they hold most of the rows they stay, and `save` refuses. Print it for the first
    stage.

    Args:
        key: a JAX random key.
        data: data that hold the treatment table. Any outcomes are not used.

    Returns:
        `Rates`, to pass in place of the treatment table.

    >>> rates = ju.fit_rates(key, ju.separate_labels(treatments=draw.treatments))
    >>> ju.average_uplift(key, ju.separate_labels(draw.outcomes, rates)).target
    'all rows'
    """
    given = data
    data = sample_of(data)
    host_only("fit_rates", key, data)
    check_complete(data, FEWEST_ROWS)
    if data.treatments is None:
        raise ValueError("fit_rates needs the treatment table, which the data lack.")
    if data.table_of("treatments").known is not None:
        raise ValueError("A file cannot hold known policies. Leave them out, or use cells(rate=).")
    data = dataclasses.replace(data, outcomes=None)
    if data.has_cells:
        data = without_small_cells(data)
    elif given.source("treatments").is_whole:
        data = without_small_groups(data)
    if isinstance(data.encoding, FrameEncoding):
        data = coarsened(data, data.encoding)
    data = data if data.has_cells else without_rare_values(data)
    fitted_to: Data = data
    if isinstance(given, LargeData):
        given.check_readable(key)
        fitted_to = given.with_sample(data)
    rates = data.side.rates(seed_of(key), fitted_to).rates
    summary = rates.first_stage._replace(strength=data.design.rates_strength(rates, data))
    exposure = "" if data.has_cells else exposure_of(fitted_to)
    rates = dataclasses.replace(
        rates, first_stage=summary, encoding=_as_sent(rates.encoding), exposure=exposure
    )
    if not is_identified(rates.first_stage.strength).any():
        warn(NOT_IDENTIFIED)
    return checks.tree_on_device(rates)


def _as_sent(encoding: Encoding) -> Encoding:
    """Small groups are gone by now, so only strata that no rate depends on have rare levels."""
    strata = (
        dataclasses.replace(item, has_rare_levels=item.has_rare_levels and item.role in _UNLISTED)
        for item in encoding.strata
    )
    sent = dataclasses.replace(encoding, strata=tuple(strata)).anonymous()
    if not isinstance(sent, FrameEncoding):
        return sent
    columns, controls = (
        tuple(dataclasses.replace(column, others_count_as=None) for column in item)
        for item in (sent.columns, sent.controls)
    )
    return dataclasses.replace(sent, columns=columns, controls=controls)
