"""The own-observation bias of an instrument that divides by its stratum's own V."""

import numpy as np
import pytest

from jaxuplift.data.source import InMemory
from jaxuplift.data.tables import Table
from jaxuplift.numerics.fixed_effects import factors
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.instrument import fit_taper
from jaxuplift.stages.lever import Lever
from jaxuplift.stages.rates.at_rows import RatesAtRows


def instrument(rates, noise):
    """For strata by seats, with one row to a population."""
    (count, seats), rows = rates.shape, np.arange(rates.size)
    strata, ones = factors([rows // seats], [count], np.ones(rates.size)), np.ones((rates.size, 1))
    d = strata.residuals(rates.reshape(-1, 1))
    variance, left = strata.means(d**2, 0), (1 - 1 / seats) * ones[:, 0]
    lever = Lever(d, 1 / variance[:, :, None], variance, ones)
    found = RatesAtRows(*[None] * 6, shares=ones / seats, left=left, noise=noise * ones)
    stage = FirstStageRows(d, d, noise * left[:, None, None], ones, rows, rows)
    table = Table(d, d, rows, ones)
    state = fit_taper(InMemory(table), lever, found, strata, left)
    return state.apply(lever, True, table)[1].instrument(stage, lever)


@pytest.mark.parametrize("seats", [2, 3, 6])
def test_the_own_bias_is_the_noise_times_the_instruments_slope_in_its_own_rate(seats):
    """Stein's lemma. The first stratum has a wide gap, so that noise alone sets the threshold."""
    rates, noise = np.random.default_rng(0).normal(0, 0.1, (12, seats)), 0.001
    rates[0, 0] = 1
    steps = 1e-6 * np.eye(rates.size).reshape(-1, *rates.shape)
    slopes = [
        (instrument(rates + step, noise).lever - instrument(rates - step, noise).lever)[i, 0] / 2e-6
        for i, step in enumerate(steps)
    ]
    found = instrument(rates, noise).own_bias[:, 0, 0]
    assert np.count_nonzero(found) >= 3 * seats
    np.testing.assert_allclose(found, noise * np.array(slopes), rtol=1e-4, atol=1e-9)
