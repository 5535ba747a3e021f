"""The cross-fit of any data: from rows in memory, or from a sample and sums over the table."""

import dataclasses
from typing import Any

from jax import Array

from jaxuplift.data.large import Data, LargeData, sample_of, stream_of
from jaxuplift.data.sampling import seed_of
from jaxuplift.data.status import called_function
from jaxuplift.data.tables import SeparateLabels, check_complete
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.tracing import host_only, without_gradient
from jaxuplift.numerics.values import local
from jaxuplift.panels.comparison import Comparison
from jaxuplift.rates.errors import Influence
from jaxuplift.rates.fitting import Rates, learn_rates
from jaxuplift.rates.large.curves import large_rates
from jaxuplift.rates.large.panel import large_panel_rates
from jaxuplift.rates.panel import learn_panel_rates
from jaxuplift.uplift.adjusting import adjusted_for_features
from jaxuplift.uplift.counting import comparison_of_sums, counts_rows
from jaxuplift.uplift.crossfit import CrossFit, fit_uplift, own_effects, rows_of
from jaxuplift.uplift.large.fitting import fit_all_rows, large_comparison
from jaxuplift.uplift.rows import FEWEST_ROWS, LEVER_SEED, ResidualizedRows, Tick

STAGES = 4  # how often `fit_nuisances` reports progress


def refuse_gradient(data: SeparateLabels) -> None:
    without_gradient(
        data,
        f"{called_function()} has no gradient, because it searches among rules. Learn outside "
        "grad, with model = fit(key, data) and residual = residualize(key, data), and "
        "differentiate the closed form on that basis: fit_minimax(residual, model.basis).",
    )


def _checked(key: Array, data: Data) -> SeparateLabels:
    sample = sample_of(data)
    check_complete(sample, FEWEST_ROWS)
    sample.outcome_table()
    refuse_gradient(sample)
    if sample.encoding.is_panel:
        host_only("Fitting a panel", key, sample)
    if isinstance(data, LargeData):
        host_only(f"On a table that is not loaded, {called_function()}", key)
        data.verify()
    return sample


def rates_of(seed: Any, data: Data) -> tuple[Rates, Influence | None]:
    sample, stream = sample_of(data), stream_of(data, "treatments")
    if sample.rates is not None:
        return local(sample.rates), None
    if not sample.encoding.is_panel:
        return learn_rates(seed, sample) if stream is None else large_rates(seed, sample, stream)
    if stream is None:
        return learn_panel_rates(seed, sample), None
    return large_panel_rates(seed, sample, stream), None


def residualized_rows(key: Array, data: Data, tick: Tick = lambda: None) -> ResidualizedRows:
    """Of an outcome table that is in memory."""
    sample = _checked(key, data)
    if data.fitted is not None:
        return local(data.fitted.rows)
    rates, influence = rates_of(LEVER_SEED, data)
    return rows_of(seed_of(key), sample, rates, Parameters(), tick)._replace(influence=influence)


def fit_nuisances(key: Array, data: Data, tick: Tick = lambda: None) -> CrossFit:
    """Estimate everything that the data do not carry yet, calling `tick` after each stage."""
    if (stream := stream_of(data, "outcomes")) is not None:
        sample = _checked(key, data)
        return data.fitted or fit_all_rows(
            seed_of(key), sample, stream, rates_of(LEVER_SEED, data), tick
        )
    rows = residualized_rows(key, data, tick)
    if data.fitted is not None:
        return local(data.fitted)
    rows, pilot = fit_uplift(rows, sample_of(data))
    tick()
    return CrossFit(rows, pilot, own_effects(rows, pilot, sample_of(data)))


def panel_comparison(key: Array, data: Data) -> Comparison:
    """All that a test's lift needs, which has no model of the uplift's shape."""
    sample, stream = sample_of(data), stream_of(data, "outcomes")
    if isinstance(data, LargeData):
        data.verify()
    fitted = data.fitted and local(data.fitted.rows)
    rates = fitted.rates if fitted else rates_of(LEVER_SEED, data)[0]
    if counts_rows(sample):
        return comparison_of_sums(sample, stream, rates)
    if fitted:
        return fitted.panel
    seed = seed_of(key)
    if stream is not None:
        return large_comparison(seed, sample, stream, rates)
    return adjusted_for_features(seed, sample, rates, Parameters()).comparison()


def cross_fit(key: Array, data: Data) -> Any:
    """Do the slow part of `fit` and of every answer once: the rates, the lever and the residuals.

    The result is accepted wherever data is, and the key of a later call then has no effect. A
    function that changes the rows, such as `split`, drops what was fitted.

    >>> fitted = ju.cross_fit(key, data)
    >>> ju.average_uplift(key, fitted) == ju.average_uplift(key, data)
    True
    """
    fitted = fit_nuisances(key, data)
    return dataclasses.replace(data, fitted=fitted)
