import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.stages import baseline
from tests.helpers import build, campaign, labels, variant


def test_a_baseline_of_many_steps_is_learned(key, monkeypatch):
    def steps(x):
        return np.sum([x[:, i % 5] > cut for i, cut in enumerate(np.linspace(-1, 1, 10))], axis=0)

    draw = variant("constant", baseline=lambda x: 3 * steps(x)).draw(0, 0.4)
    both = np.var(ju.cross_fit(key, labels(draw)).fitted.rows.label)
    monkeypatch.setattr(baseline, "_HAS_STEPS", 2)
    assert both < 0.7 * np.var(ju.cross_fit(key, labels(draw)).fitted.rows.label)


def test_a_column_of_whole_populations_may_dwarf_the_rest_of_the_outcome(key):
    size = np.random.default_rng(0).lognormal(size=40)
    sales, ads = campaign(count=40, rates=lambda d: 0.9 * (d.k % 2))

    def average(slope):
        table = sales.assign(size=size[sales.k], y=sales.y + slope * size[sales.k])
        return ju.average_uplift(key, build(table, ads, controls=["size"]))

    assert average(1000)[:2] == pytest.approx(average(0)[:2], rel=0.01)
