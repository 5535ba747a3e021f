import numpy as np

import jaxuplift as ju
from jaxuplift.uplift import baseline
from tests.helpers import labels, variant


def test_a_baseline_of_many_steps_is_learned(key, monkeypatch):
    def steps(x):
        return np.sum([x[:, i % 5] > cut for i, cut in enumerate(np.linspace(-1, 1, 10))], axis=0)

    draw = variant("constant", baseline=lambda x: 3 * steps(x)).draw(0, 0.4)
    both = np.var(ju.cross_fit(key, labels(draw)).fitted.rows.label)
    monkeypatch.setattr(baseline, "_HAS_STEPS", 2)
    assert both < 0.7 * np.var(ju.cross_fit(key, labels(draw)).fitted.rows.label)
