import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.suites.bounds import bounds_and_error


@pytest.mark.release
def test_the_bounds_hold_and_their_sampling_terms_fall_as_the_root_of_n(key):
    (small, error), (large, large_error) = (bounds_and_error(key, n, 0) for n in (1000, 100_000))
    for name, bound in small.items():
        assert bound.total > error
        assert large[name].total > large_error
        for term in bound.terms.keys() & {"outcome_sampling", "treatment_sampling", "complexity"}:
            tolerance = 0.25 if term == "complexity" else 1e-5
            assert bound.terms[term] / large[name].terms[term] == pytest.approx(10, rel=tolerance)


def test_the_terms_are_the_papers():
    shared = {"rows": (2, 8), "gap": 0.5, "max_y": 1, "max_f": 2, "max_g": 3, "critic_error": 0.1}
    shared["delta"] = 2 / np.e
    complexities = {"complexity_f": 0.01, "complexity_g": (0.1, 1.0)}
    for bound, terms in (
        (ju.rademacher_bound(objective=7, **complexities, **shared), [7, 11.34, 8.25, 4.125, 0.1]),
        (ju.linear_bound(objective=7, **shared), [7, 18.75, 14.375, 0.1]),
        (ju.estimator_bound(model_error=5, **shared), [75, 57.5, 0.2, 5]),
    ):
        np.testing.assert_allclose(list(bound.terms.values()), 4 * np.array(terms), rtol=1e-5)
        assert bound.total == pytest.approx(4 * sum(terms))


def test_the_complexity_of_constants_is_that_of_a_random_walk(key):
    found = ju.rademacher_complexity(key, np.zeros(400), ju.ConstantBasis(), 3.0, draws=2000)
    assert found == pytest.approx(3 * np.sqrt(2 / np.pi / 400), rel=4 * 0.76 / 2000**0.5)
