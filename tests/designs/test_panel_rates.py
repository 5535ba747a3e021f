import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.stages.rates.saved import panel_rates_at, profile_at
from tests.helpers import build, shoppers


@pytest.mark.filterwarnings("ignore:.*can expose a person")
def test_the_profile_is_not_flattened_by_cells_of_few_rows(key):
    _, ads = shoppers(rate=lambda d: 2 * (d.budget - 0.1) * (d.a > 0), shape=(200, 50), rows=60_000)
    model = jax.device_get(ju.fit_rates(key, build(None, ads, period="week")).model)
    profile = profile_at(model, np.array([[-1.0], [1.0]]))
    _, slope = panel_rates_at(model, np.zeros(2, int), profile - profile.mean(axis=0))
    assert slope[:, 0] == pytest.approx([0, 2], abs=0.25)


def test_one_marked_region_stands_out_from_the_other_cells_noise(key):
    def is_tested(d):
        return (d.k == 0) & (d.week >= 6)

    _, ads = shoppers(rate=lambda d: 0.4 + 0.2 * is_tested(d), shape=(100, 10), rows=50_000)
    data = build(None, ads.assign(test=is_tested(ads)), period="week", tested="test", features=[])
    strength = ju.fit_rates(key, data).first_stage.strength[0]
    assert strength == pytest.approx(0.2 / (0.24 / 200) ** 0.5, abs=2.5)
