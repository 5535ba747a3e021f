"""The rates of small populations within strata, against the true ones."""

import numpy as np
import pytest

from jaxuplift.stages.fit import residualized_outcomes
from tests.helpers import courts, within_courts


def first_stage(key, outcomes, treatments, strata="court"):
    """Its rows, and the true lever."""
    fitted = residualized_outcomes(key, within_courts(outcomes, treatments, strata, features=[]))
    return fitted.rows.first_stage, fitted.fixed.residuals(outcomes.rate.to_numpy())


def test_a_small_population_is_shrunk_towards_its_stratum(key):
    """A posterior mean is calibrated: the truth's slope on it is 1."""
    stage, true = first_stage(key, *courts(0, (2000, 2), (4000, 16_000), gap=0.2))
    lever = stage.lever[:, 0]
    assert lever @ true / (lever @ lever) == pytest.approx(1, abs=0.2)


def pairs(seed):
    return *courts(seed, (5000, 2), (10_000, 40_000), gap=0.2), "court"


def days(seed):
    tables, rng = courts(seed, (1, 1000), (9000, 9000)), np.random.default_rng(seed)
    return *(table.assign(day=rng.permutation(9000) // 3) for table in tables), "day"


@pytest.mark.release
@pytest.mark.parametrize("design", [pairs, days])
def test_the_own_bias_within_strata_is_the_real_one(key, design):
    def both(seed):
        stage, true = first_stage(key, *design(seed))
        return np.mean(stage.lever[:, 0] * (stage.unshrunk[:, 0] - true)), stage.own_bias.mean()

    real, found = np.transpose([*map(both, range(20))])
    error = np.std(found - real, ddof=1) / 20**0.5
    assert abs(np.mean(found - real)) < 3 * error
