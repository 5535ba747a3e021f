import numpy as np
import pytest
from scipy import linalg, special

from jaxuplift.designs.panel.kriging import fit_kriging
from jaxuplift.designs.panel.levels import levels
from jaxuplift.designs.panel.loadings import fit_prior


def test_a_controls_placebo_is_its_error_when_it_is_predicted_from_the_others():
    rng, tested = np.random.default_rng(0), np.outer(np.arange(9) < 1, np.arange(40) >= 34)
    values = rng.normal(size=(9, 40)) + 2 * rng.normal(size=(9, 2)) @ rng.normal(size=(2, 40))
    kriging = fit_kriging(values, values, np.ones(values.shape), tested)
    contrast, x = kriging.contrast(1.0 * tested), kriging.regressions.covariates
    scores = kriging.parts(contrast, kriging.effects.residuals(values))
    scores = scores[1:] / np.sqrt(kriging.optimism * kriging.variances(contrast).seen[1:])

    later = values @ contrast[0]
    covariance = np.diag(kriging.scale**2) + x[:, 2:] @ x[:, 2:].T + 1e8 * x[:, :2] @ x[:, :2].T
    assert np.abs(x[:, 2:]).max() > 0.1
    on_regions, in_time = contrast[:, -1], np.sum((contrast[0] @ kriging.root) ** 2)
    shocks = np.sum((kriging.scale * on_regions) ** 2) + np.sum((on_regions @ x[:, 2:]) ** 2)
    assert kriging.variances(contrast).real.sum() == pytest.approx(in_time * shocks, rel=1e-5)
    for region, score in enumerate(scores, 1):
        others = np.setdiff1d(range(1, 9), region)
        weights = np.linalg.solve(covariance[np.ix_(others, others)], covariance[others, region])
        variance = covariance[region, region] - weights @ covariance[others, region]
        error = later[region] - weights @ later[others]
        assert abs(score) == pytest.approx(abs(error) / (in_time * variance) ** 0.5, rel=1e-3)


def test_the_priors_optimism_is_that_of_choosing_it_anew_without_each_control():
    rng, count = np.random.default_rng(3), 10
    loadings, free = 2 * rng.normal(size=(count, 6)), np.c_[np.ones(count), rng.normal(size=count)]
    later, candidates = (
        rng.normal(size=count) + 0.4 * loadings[:, 0],
        np.array([0, 0.1, 0.3, 1, 3, 10]),
    )

    def precision(prior, rows):
        basis, own = linalg.null_space(free[rows].T), loadings[rows]
        inner = basis.T @ (np.eye(len(own)) + prior / count * own @ own.T) @ basis
        return basis @ np.linalg.inv(inner) @ basis.T, np.linalg.slogdet(inner)[1]

    def chosen(rows):
        y, fits = later[rows], [precision(prior, rows) for prior in candidates]
        deviances = np.array([(len(y) - 2) * np.log(y @ p @ y) + volume for p, volume in fits])
        share = special.softmax(-deviances / 2) @ (candidates / (1 + candidates))
        return share / (1 - share)

    def errors(prior):
        matrix = precision(prior, everyone)[0]
        return matrix @ later / np.diag(matrix)

    everyone = np.arange(count)
    honest = np.array([errors(chosen(np.delete(everyone, r)))[r] for r in everyone])
    weights = np.diag(precision(chosen(everyone), everyone)[0])
    optimism = weights @ honest**2 / (weights @ errors(chosen(everyone)) ** 2)
    assert fit_prior(loadings, free, later) == pytest.approx((chosen(everyone) / count, optimism))
    assert optimism > 1.02


@pytest.mark.parametrize("pattern", ["late records", "crossover"])
def test_levels_are_comparable_whichever_periods_a_region_has(pattern):
    size, period = np.random.default_rng(1).lognormal(0, 1, 12), np.arange(20)
    sales, group = 5 * np.sin(period) + np.outer(size, 1.08**period), np.arange(12)[:, None] // 4
    recorded, tested = (group > 0) | (period >= 10), (group == 0) & (period >= 16)
    if pattern == "crossover":
        recorded, tested = recorded | True, np.where(period < 10, group == 0, group == 1)
    found = levels(sales * recorded, 1.0 * recorded, tested)
    plain = np.mean(sales, axis=1, where=recorded & ~tested)
    assert 1 - np.corrcoef(found, size)[0, 1] < 1e-9
    assert 1 - np.corrcoef(plain, size)[0, 1] > 1e-3
