"""What a file says of its own errors, against the errors that it really has."""

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.data.tables import Table
from tests.helpers import rates_at

COUNT, ROWS, COLUMNS = 3000, 6, 3


@pytest.mark.filterwarnings("ignore:.*can expose a person")
def test_the_covariance_and_the_own_bias_of_tiny_populations_are_the_real_ones(key):
    rng, k = np.random.default_rng(0), np.repeat(range(COUNT), ROWS)
    coefficients = rng.normal(size=(COUNT, 1 + COLUMNS)) * [0.5, 0.4, 0.4, 0.4]

    def table():
        x = rng.normal(size=(len(k), COLUMNS))
        return x, 5 + coefficients[k, 0] + np.sum(coefficients[k, 1:] * x, axis=1)

    (x, rate), (other_x, truth) = table(), table()
    doses = ju.separate_labels(treatments=(x, rate + rng.normal(size=len(k)), k), dose=True)
    rates = jax.device_get(ju.fit_rates(key, doses))
    found = rates_at(rates, Table(other_x, truth, k, np.ones(len(k)), None))
    error = (found.rates.own + found.step)[:, 0] - truth
    stated = np.einsum("ri,rij,rj->r", found.design, rates.errors.covariance[k], found.design)
    assert stated.mean() == pytest.approx(np.mean(error**2), rel=0.1)
    seen = np.mean(found.rates.apart()[:, 0] * error)
    assert found.own_bias.mean() == pytest.approx(seen, rel=0.15)
    # Least squares on so few rows would be several times as noisy as t itself.
    assert np.mean(error**2) < 0.7


@pytest.mark.filterwarnings("ignore:.*can expose a person")
def test_the_own_bias_is_near_the_real_one_at_each_x(key):
    """The rates spread twice as far where x is 1, but so few rows hardly show that to the step.

    In proportion to V, the bias would be 28% too small where x is 0. The prior does not know that
    level and slope go together, which leaves about half of that error.
    """
    rng, k = np.random.default_rng(1), np.repeat(range(COUNT), ROWS)
    level, (x, other_x) = rng.normal(size=COUNT)[k], 1.0 * rng.integers(2, size=(2, len(k), 1))
    t = (5 + level) * (1 + x[:, 0]) + 2 * rng.normal(size=len(k))
    rates = jax.device_get(ju.fit_rates(key, ju.separate_labels(treatments=(x, t, k), dose=True)))
    found = rates_at(rates, Table(other_x, t, k, np.ones(len(k)), None))
    error = (found.rates.own + found.step)[:, 0] - (5 + level) * (1 + other_x[:, 0])
    for rows in (other_x[:, 0] == 0, other_x[:, 0] == 1):
        seen = np.mean(found.rates.apart()[rows, 0] * error[rows])
        assert found.own_bias[rows].mean() == pytest.approx(seen, rel=0.2)
