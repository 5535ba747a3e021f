import jax
import numpy as np
import pytest

from jaxuplift.numerics.fixed_effects import factors

RNG = np.random.default_rng(0)
FIRST = RNG.integers(40, size=400)
DESIGNS = {
    "one": [FIRST],
    "crossed": [FIRST, RNG.integers(7, size=400), RNG.integers(3, size=400)],
    "nested": [FIRST, FIRST // 5],
    "a chain": [FIRST, FIRST + RNG.integers(2, size=400)],
}


@pytest.mark.parametrize("codes", DESIGNS.values(), ids=DESIGNS)
def test_group_means_give_least_squares_on_the_dummies(codes):
    rng, levels = np.random.default_rng(1), [code.max() + 2 for code in codes]
    weight, y = rng.uniform(0, 2, 400) * (np.arange(400) % 9 > 0), rng.normal(size=(400, 2))
    y, root = y + np.sin(FIRST)[:, None], np.sqrt(weight)[:, None]
    dummies = np.hstack([np.eye(count)[code] for code, count in zip(codes, levels, strict=True)])
    wanted = root * (y - dummies @ np.linalg.lstsq(root * dummies, root * y)[0])

    def residuals(y):
        return factors(codes, levels, weight).residuals(y)

    np.testing.assert_allclose(root * residuals(y * 1e-20 + 1e-15), wanted * 1e-20, atol=1e-27)
    np.testing.assert_allclose(root * residuals(residuals(y)), wanted, atol=1e-7)
    np.testing.assert_allclose(root * jax.jit(residuals)(y), wanted, atol=5e-3)


def test_a_search_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr("jaxuplift.numerics.fixed_effects._MOST_STEPS", 5)
    row = np.arange(400)
    chain = factors([row // 4, (row + 2) // 4], [100, 101], np.ones(400))
    with pytest.raises(ValueError, match="not found in 5 steps"):
        chain.fitted(1.0 * row)


BLOCK = np.arange(1200) // 6
THIN = {
    "unrelated": [RNG.integers(200, size=1200), RNG.integers(5, size=1200)],
    "in many pieces": [2 * BLOCK + RNG.integers(2, size=1200) for _ in range(2)],
    "nearly the same": [BLOCK, np.where(np.arange(1200) % 100, BLOCK, BLOCK // 2)],
}


@pytest.mark.parametrize("codes", THIN.values(), ids=THIN)
def test_leverages_add_up_to_those_of_the_dummies_however_the_factors_are_joined(codes):
    levels, group = [code.max() + 1 for code in codes], np.arange(1200) // 3
    found = factors(codes, levels, np.ones(1200))
    dummies = np.hstack([np.eye(count)[code] for code, count in zip(codes, levels, strict=True)])
    hat = dummies @ np.linalg.pinv(dummies)
    of_groups = np.sum(hat * (group[:, None] == group[None]), axis=1)
    assert found.rank() + 1 == pytest.approx(np.trace(hat), rel=0.03)
    assert np.sum(1 - found.left()) == pytest.approx(np.trace(hat), rel=0.03)
    assert np.sum(1 - found.left_of(group)) == pytest.approx(of_groups.sum(), rel=0.03)
