import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import labels, standard_errors_from, variant


@pytest.mark.slow
def test_weighted_moments_are_unbiased_and_unweighted_ones_are_not(key):
    """The target is x ~ N(0, 1), with t = 1 in population 0 only and y = x + t·(1 + x)."""
    rng, draws = np.random.default_rng(0), 2000
    k_y, k_t = np.repeat([0, 1], [120, 40]), np.repeat([0, 1], [30, 90])
    shift_y, shift_t = np.array([0.5, -0.3])[k_y], np.array([0.4, 0.2])[k_t]

    def moments(x_y, x_t):
        data = ju.separate_labels((x_y, x_y + (1 - k_y) * (1 + x_y), k_y), (x_t, 1 - k_t, k_t))
        ratios = [jax.numpy.exp(m * m / 2 - m * x) for x, m in ((x_y, shift_y), (x_t, shift_t))]
        found = (
            ju.moments(d, ju.LinearBasis()) for d in (ju.reweight(key, data, ratios=ratios), data)
        )
        return [(m.A[0, 0], m.b[0], m.C[0, 0]) for m in found]

    x = [shift + rng.normal(size=(draws, len(shift))) for shift in (shift_y, shift_t)]
    for weighted, plain, truth in zip(*jax.jit(jax.vmap(moments))(*x), (1, 0.5, 1), strict=True):
        assert standard_errors_from(weighted, truth) < 3.5 < 10 < standard_errors_from(plain, truth)


def test_estimated_ratios_move_every_sample_to_the_target(key):
    data = labels(SCENARIOS["shifted"].draw(0))
    target = np.random.default_rng(0).normal(size=(20_000, 5)) + 0.1
    weighted = ju.reweight(key, data, target=target)
    sizes = ju.effective_sizes(weighted)
    for (name, k), size in sizes.items():
        table = weighted.table_of(name)
        centre = np.average(table.x, axis=0, weights=table.mass * (table.population == k))
        assert np.abs(centre - 0.1).max() < 3 / size**0.5
    assert np.abs(data.outcomes.x[:8000].mean(axis=0) - 0.1).max() > 0.25


def test_equal_samples_get_flat_ratios(key, data):
    assert min(ju.effective_sizes(ju.reweight(key, data)).values()) > 4900


def test_poor_overlap_warns(key):
    def apart(rng, n, sample):
        return rng.normal(size=(n, 5)) + 1.5 * (sample == 2)

    with pytest.warns(ju.UpliftWarning, match="Poor overlap.*population 0 in the treatments"):
        ju.reweight(key, labels(variant("linear", covariates=apart).draw(0)))
