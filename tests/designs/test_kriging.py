import numpy as np
import pytest
from scipy import linalg

from jaxuplift.designs.panel.kriging import fit_kriging
from jaxuplift.designs.panel.shocks import fit_smooth, region_scales
from jaxuplift.designs.panel.two_way import two_way

REGIONS, PERIODS = 12, 9
ONES = np.ones((REGIONS, PERIODS))


def flags(level, periods):
    """The design of α_r + γ_s + level_r·δ_s, with a row for each cell."""
    by_period = np.kron(np.column_stack([1 + 0 * level, level]), np.eye(periods))
    return np.column_stack([np.kron(np.eye(len(level)), np.ones((periods, 1))), by_period])


def staggered():
    return np.arange(PERIODS) >= np.array([4, 4, 6, 7, *[PERIODS] * 8])[:, None]


def test_the_effects_are_weighted_least_squares_on_flags():
    rng = np.random.default_rng(0)
    values, level = rng.normal(size=ONES.shape), rng.lognormal(size=REGIONS)
    weight = rng.lognormal(0, 3, ONES.shape) * (rng.random(ONES.shape) > 0.2)
    design, root = flags(level, PERIODS), np.sqrt(weight).ravel()
    fitted = design @ np.linalg.lstsq(root[:, None] * design, root * values.ravel())[0]
    found = two_way(weight, level).residuals(values)
    assert found.ravel() == pytest.approx(values.ravel() - fitted, abs=1e-6)


WINDOW = (np.arange(REGIONS) < 3)[:, None] & np.isin(np.arange(PERIODS), [4, 5])


@pytest.mark.parametrize("tested", [staggered(), WINDOW], ids=["staggered", "window"])
def test_the_prediction_is_the_best_linear_unbiased_one(tested):
    values = np.random.default_rng(1).normal(size=ONES.shape).cumsum(axis=1)
    kriging, known = fit_kriging(values, values, ONES, tested), ~tested.ravel()
    loadings, later = kriging.regressions.covariates[:, 2:], kriging.root[:, kriging.in_test()]
    covariance = np.kron(np.diag(kriging.scale**2), kriging.root @ kriging.root.T)
    covariance += np.kron(loadings @ loadings.T, later @ later.T)
    design, y = flags(kriging.level, PERIODS), values.ravel()
    white = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(known, known)]))
    effects = design @ np.linalg.lstsq(white @ design[known], white @ y[known], 1e-9)[0]
    shocks = covariance[:, known] @ white.T @ white @ (y - effects)[known]
    found = kriging.differences(values).ravel()
    assert found[~known] == pytest.approx((y - effects - shocks)[~known], abs=1e-5)
    assert np.abs(shocks[~known]).max() > 0.1


@pytest.mark.parametrize("pattern", ["staggered", "window", "switchback"])
def test_with_any_pattern_and_missing_cells_the_prediction_is_unbiased(pattern):
    rng = np.random.default_rng(2)
    tested = {
        "staggered": staggered(),
        "window": staggered() & (np.arange(PERIODS) < 7),
        "switchback": (np.arange(REGIONS)[:, None] + np.arange(PERIODS)) % 3 == 0,
    }[pattern]
    values, size = rng.normal(size=ONES.shape), rng.integers(0, 12, ONES.shape) * 1.0
    kriging = fit_kriging(values, values, size, tested & (size > 0))
    contrast = kriging.contrast(target := size * tested)
    assert np.sum(contrast * values) == pytest.approx(np.sum(target * kriging.differences(values)))
    assert contrast.ravel() @ flags(kriging.level, PERIODS) == pytest.approx(0, abs=1e-6)
    assert contrast[tested | (size == 0)] == pytest.approx(target[tested | (size == 0)])


def test_a_missing_cell_in_the_test_changes_no_other_cells_prediction():
    values, size = np.random.default_rng(7).normal(size=ONES.shape).cumsum(axis=1), ONES.copy()
    size[0, 5] = 0
    whole, gapped = (fit_kriging(values, values, n, staggered() & (n > 0)) for n in (ONES, size))
    assert gapped.differences(values)[0, 6:] == pytest.approx(
        whole.differences(values)[0, 6:], abs=0.05
    )


def test_the_covariance_of_lasting_shocks_is_found():
    truth = 0.3 * np.eye(40) + linalg.toeplitz(0.8 ** np.arange(40))
    shocks = np.random.default_rng(3).multivariate_normal(np.zeros(40), truth, 2000)
    found = fit_smooth(shocks, 40).covariance()
    for lag in (1, 3, 10):  # a change is all that is free of the region's own effect
        change = np.eye(40)[20 + lag] - np.eye(40)[20]
        assert change @ found @ change == pytest.approx(change @ truth @ change, rel=0.06)


def error_ratio(values, tested):
    """The error of the kriging's total in each tested region, over that of least squares."""
    size = np.ones(values.shape)
    kriging = fit_kriging(values, values, size, tested)
    differences = (
        kriging.differences(values),
        two_way(size * ~tested, kriging.level).residuals(values),
    )
    ours, plain = (np.linalg.norm(np.sum(tested * own, axis=1)) for own in differences)
    return ours / plain


TESTED = (np.arange(200) < 100)[:, None] & (np.arange(30) >= 24)


def test_a_trend_of_each_regions_own_is_carried_on():
    rng = np.random.default_rng(4)
    shocks = rng.normal(size=(200, 30)) + 0.3 * rng.normal(size=(200, 1)) * (np.arange(30) - 11.5)
    assert error_ratio(shocks, TESTED) < 0.25


def test_what_regions_have_in_common_is_learned_from_the_controls():
    rng = np.random.default_rng(5)
    factor = rng.normal(size=30) + 2 * (np.arange(30) >= 24)
    loading = 2 * rng.normal(size=(200, 1))
    values = rng.normal(size=(200, 30)) + loading * factor + 10 * rng.normal(size=(200, 1))
    assert error_ratio(values, TESTED) < 0.25


def test_a_regions_scale_is_shrunk_as_far_as_it_is_noise():
    rng, level = np.random.default_rng(6), np.linspace(0, 1, 300)
    noise, earlier = rng.normal(size=(300, 12)), np.ones((300, 12), bool)
    assert np.log(region_scales(noise, earlier, level)).std() < 0.08  # unshrunk, it is 0.26
    truth = rng.lognormal(0, 1, 300)
    found = region_scales(truth[:, None] * noise + 10 * rng.normal(size=12), earlier, level)
    assert np.log(found / truth).std() < 0.35
