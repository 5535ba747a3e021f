import numpy as np

import jaxuplift as ju


def test_a_split_trial_follows_the_policies_and_keeps_the_distribution_of_x(key):
    rng, rows = np.random.default_rng(0), 400_000
    x = rng.random(rows)
    propensity = 0.2 + 0.3 * x
    t = rng.random(rows) < propensity
    data = ju.split_trial(key, x, t, t, (lambda x: x[:, 0], 0.1), propensity)
    for table in data.both():
        for k in (0, 1):
            own = np.asarray(table.population) == k
            kept, label, error = table.x[own, 0], table.label[own], 4 * 0.5 / own.sum() ** 0.5
            assert abs(kept.mean() - 0.5) < error
            assert abs(np.mean(label * kept) - (1 / 3, 0.05)[k]) < error
