import numpy as np
import pytest
from scipy import stats

from jaxuplift.answers.scores.contrasts import Joint
from jaxuplift.designs.panel.biases import placebo_test
from jaxuplift.designs.panel.grid import Grid
from jaxuplift.designs.panel.kriging import fit_kriging
from jaxuplift.designs.panel.placebos import RegionErrors, RegionParts, covariance_of, region_errors

SIZE = np.ones((30, 12))
DRAWS = 300
CHANCE = 3 * (0.95 * 0.05 / DRAWS) ** 0.5


def launch(regions, shape=SIZE.shape):
    return (np.arange(shape[0]) < regions)[:, None] & (np.arange(shape[1]) >= 8)


def shocks(seed, shape=SIZE.shape):
    rng = np.random.default_rng(seed)
    scale = rng.lognormal(0, 0.5, (shape[0], 1))
    return scale * (20 + rng.normal(size=shape) + 0.5 * rng.normal(size=shape).cumsum(axis=1))


def total_of(values, tested, target=None):
    kriging = fit_kriging(values, values, np.ones(values.shape), tested)
    contrast = kriging.contrast(1.0 * (tested if target is None else target))
    parts = kriging.parts(contrast, kriging.effects.residuals(values))
    return np.sum(contrast * values, axis=1), region_errors(
        kriging, RegionParts(contrast, parts, np.sum(contrast * tested, axis=1))
    )


def is_covered(parts, errors):
    return abs(parts.sum()) < stats.t.ppf(0.975, errors.freedom) * errors.std_error()


def test_one_tested_region_is_covered_where_clustered_errors_fail():
    found = [total_of(shocks(seed), launch(1)) for seed in range(DRAWS)]
    assert np.mean([is_covered(*one) for one in found]) == pytest.approx(0.95, abs=CHANCE)
    clustered = [abs(parts.sum()) < 2 * np.linalg.norm(errors.sizes[1:]) for parts, errors in found]
    assert np.mean(clustered) < 0.6


def test_few_controls_that_fit_their_own_covariance_are_held_out():
    def draw(seed):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(14, 40)) + rng.normal(size=(14, 2)) @ rng.normal(size=(2, 40))
        parts, errors = total_of(values, (np.arange(14) < 1)[:, None] & (np.arange(40) >= 32))
        return is_covered(parts, errors)

    assert np.mean([*map(draw, range(DRAWS))]) > 0.95 - CHANCE


def test_heavy_tails_cost_degrees_of_freedom():
    rng = np.random.default_rng(4)
    normal, heavy = rng.normal(size=(200, 12)), rng.standard_t(2.5, (200, 12))
    tested = launch(1, normal.shape)
    assert total_of(heavy, tested)[1].freedom < total_of(normal, tested)[1].freedom / 2


def test_with_many_equal_regions_the_error_is_that_of_a_difference_in_differences():
    values = np.random.default_rng(0).normal(size=(3000, 12)) + 5 * np.sin(np.arange(3000))[:, None]
    _, errors = total_of(values, launch(2, values.shape))
    assert errors.std_error() == pytest.approx(4 * (2 / 4 + 2 / 8) ** 0.5, rel=0.06)
    assert errors.freedom > 100


def test_the_variance_follows_what_the_controls_show_of_size():
    """Large regions wander more after the launch, which their earlier changes did not show."""
    rng, level = np.random.default_rng(1), stats.norm.ppf(np.linspace(0.999, 0.001, 1000))[:, None]
    values = 30 * level + rng.normal(size=(1000, 12)) * np.exp(0.4 * level * (np.arange(12) >= 8))
    large, small = (total_of(v, launch(3, v.shape))[1] for v in (values, values[::-1]))
    assert large.std_error() > 3 * small.std_error()


def test_a_wild_tested_region_widens_the_interval_but_a_common_effect_does_not():
    values, tested = shocks(2), launch(8)
    usual = total_of(values, tested)[1].std_error()
    assert total_of(values + 50 * tested, tested)[1].std_error() == pytest.approx(usual, rel=0.01)
    assert total_of(values + 50 * launch(1), tested)[1].std_error() == pytest.approx(200, rel=0.15)


def test_two_regions_estimates_share_only_the_controls_error():
    values, tested = np.random.default_rng(3).normal(size=(52, 12)), launch(2, (52, 12))
    first = launch(1, values.shape)
    errors = [total_of(values, tested, target)[1] for target in (first, tested & ~first, first)]
    covariance = covariance_of(errors)
    assert covariance[0, 2] == pytest.approx(errors[0].std_error() ** 2)
    assert abs(covariance[0, 1]) < 0.1 * covariance[0, 0]


def test_the_placebo_test_keeps_its_level_and_finds_a_drift():
    tested, drift = launch(8), 0.8 * (np.arange(30) < 8)[:, None] * np.arange(12)

    grid = Grid(None, None, SIZE, tested, None, 1.0)

    def rejections(added, draws):
        panels = (shocks(seed) + added for seed in range(draws))
        return np.mean([placebo_test(values, values, grid).p_value < 0.05 for values in panels])

    assert rejections(100 * tested, DRAWS) == pytest.approx(0.05, abs=CHANCE)
    assert rejections(drift, 30) > 0.7


def test_the_slopes_of_the_variance_do_not_make_it_too_small():
    """It should be the placebos' mean square. Plain likelihood would give less."""
    values, tested = shocks(0, (11, 12)), launch(1, (11, 12))
    kriging = fit_kriging(values, values, np.ones(values.shape), tested)
    contrast, rng = kriging.contrast(1.0 * tested), np.random.default_rng(0)
    real, seen = kriging.variances(contrast)
    ratios = []
    for scores in rng.normal(size=(300, 11)):
        errors = region_errors(kriging, RegionParts(contrast, scores * seen**0.5, np.zeros(11)))
        ratios.append(np.log(errors.sizes**2 / real / np.mean(scores[1:] ** 2))[1:].mean())
    assert np.mean(ratios) == pytest.approx(0, abs=0.04)


def test_a_bias_and_its_error_widen_only_their_own_side():
    errors = RegionErrors(np.array([3.0]), np.zeros(1), np.inf, np.array([[0, 7, 4], [-1, 0, 0]]))
    assert errors.reach(2) == (7 + 2 * 5, 1 + 2 * 3)


def test_the_test_of_equal_effects_keeps_its_level_under_heavy_tails():
    draws = np.random.default_rng(0).laplace(0, 0.5**0.5, (1000, 30))

    def rejections(tails, freedom=1e6):
        joints = (Joint(np.ones(30, bool), own, np.eye(30), freedom, tails) for own in draws)
        return np.mean([joint.p_value(are_apart=True) < 0.05 for joint in joints])

    assert rejections(2.5) == pytest.approx(0.05, abs=0.02)
    assert rejections(1) < 0.08  # the placebos have missed the tails
    assert rejections(1, np.inf) > 0.1  # which is the plain chi-squared test
