"""`reference.two_stage`, against a peer library, finite differences and its own scatter."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from jaxuplift import reference
from jaxuplift.reference import two_stage
from tests.helpers import standard_errors_from

RATES = np.array([[0.1, 0.5], [0.7, 0.2], [0.4, 0.8], [0.2, 0.1], [0.9, 0.6]])


def joined(seed, rows=600):
    """x, t, y, the population and a weight, where the two uplifts are 2 and -1."""
    rng = np.random.default_rng(seed)
    k = rng.integers(len(RATES), size=rows)
    x = rng.normal(size=(rows, 2)) + 0.2 * k[:, None]
    t = 1.0 * (rng.random((rows, 2)) < RATES[k] + 0.02 * x)
    y = x @ [1, -0.5] + t @ [2, -1] + (1 + t[:, 0]) * rng.normal(size=rows)
    return x, t, y, k, rng.uniform(0.5, 3, rows)


def separate(seed, rows=(600, 300)):
    x, _, y, k, w = joined([seed, 0], rows[0])
    x_t, t, _, k_t, w_t = joined([seed, 1], rows[1])
    return (x, y, k, w), (x_t, t, k_t, w_t)


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("linearmodels.iv").IV2SLS


def test_on_one_sample_it_is_the_peers_two_stage_least_squares(peer):
    x, t, y, k, w = joined(0)
    wanted = peer(y, np.column_stack([np.ones(600), x]), t, np.eye(5)[k, 1:], weights=w).fit()
    np.testing.assert_allclose(two_stage((x, y, k, w), (x, t, k, w))[0], wanted.params[-2:])


@pytest.mark.parametrize("clustered", [False, True])
def test_with_exact_rates_it_is_the_peers_second_stage(peer, clustered):
    (x, y, k, w), _ = separate(0)
    stores = np.arange(600) % 23
    options = {"cov_type": "clustered", "clusters": stores} if clustered else {}
    wanted = peer(y, np.column_stack([RATES[k], np.ones(600), x]), None, None, weights=w)
    wanted = wanted.fit(debiased=False, **options)
    exact = np.zeros((5, 0)), RATES, np.arange(5)
    found = two_stage((x, y, k, w), exact, clusters=(stores, [0] * 5) if clustered else None)
    np.testing.assert_allclose(found, [wanted.params[:2], wanted.std_errors[:2]])


def test_with_exact_outcomes_its_error_is_the_peers_first_stage_carried_through(peer):
    (x, _, k, w), (x_t, t, k_t, w_t) = separate(0)
    first = peer(t[:, 0], np.column_stack([np.eye(5)[k_t], x_t]), None, None, weights=w_t)
    first, instruments = first.fit(debiased=False), np.column_stack([np.eye(5)[k], x])
    fitted = first.params.to_numpy()
    y = 2 * instruments @ fitted + x[:, 0]

    def second(coefficients):
        regressors = np.column_stack([instruments @ coefficients, np.ones(600), x])
        return peer(y, regressors, None, None, weights=w).fit().params.iloc[0]

    slopes = np.array([(second(fitted + h) - second(fitted - h)) / 2e-5 for h in 1e-5 * np.eye(7)])
    wanted = 2, np.sqrt(slopes @ first.cov.to_numpy() @ slopes)
    found = two_stage((x, y, k, w), (x_t, t[:, 0], k_t, w_t))
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_on_one_sample_clustered_by_row_its_error_is_the_peers(peer):
    """Both stages see each row, so this holds only if their pulls have the right signs."""
    x, t, y, k, w = (part[joined(0)[3] < 3] for part in joined(0))
    exogenous, rows = np.column_stack([np.ones(len(x)), x]), np.arange(len(x))
    wanted = peer(y, exogenous, t, np.eye(3)[k, 1:], weights=w).fit(debiased=False)
    found = two_stage((x, y, k, w), (x, t, k, w), clusters=(rows, rows))
    np.testing.assert_allclose(found[1], wanted.std_errors[-2:])


def test_its_error_is_its_scatter_only_with_the_populations_own_effects():
    def standard_scores(seed):
        (x, y, k, w), treatments = separate(seed, (1500, 3000))
        outcomes = x, y + 0.15 * np.random.default_rng(seed).normal(size=5)[k], k, w
        found = (two_stage(outcomes, treatments, spread=spread) for spread in (0.15, 0))
        return [(value[0] - 2) / error[0] for value, error in found]

    counted, left_out = np.transpose([*map(standard_scores, range(300))])
    assert standard_errors_from(counted**2, 1) < 3 < standard_errors_from(left_out**2, 1)


def test_no_unit_or_offset_of_a_column_matters():
    (x, y, k, w), (x_t, t, k_t, w_t) = tables = separate(0)
    x, x_t = (part * [1e-12, 1e12] + [0, 1e17] for part in (x, x_t))
    found = two_stage((x, y, k, 1e12 * w), (x_t, t * [1e-12, 1e12], k_t, 1e-12 * w_t))
    np.testing.assert_allclose(np.array(found) * [1e-12, 1e12], two_stage(*tables), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_with_strata_it_is_pyfixests_estimate_and_robust_error():
    pyfixest = pytest.importorskip("pyfixest")
    x, t, y, k, w = joined(0, 2000)
    rng = np.random.default_rng(1)
    strata = np.column_stack([rng.integers(7, size=2000) + k, rng.integers(4, size=2000)])
    y, t = y + strata @ [1, -2], t[:, 0]
    rows = pd.DataFrame(np.column_stack([x, strata, t, y, w, k]), columns=[*"abcdtywk"])
    options = {"weights": "w", "ssc": pyfixest.ssc(k_adj=False, G_adj=False), "fixef_tol": 1e-10}
    ours = partial(two_stage, strata=(strata, strata), clusters=(np.arange(2000),) * 2)

    wanted = pyfixest.feols("y ~ a + b | c + d | t ~ C(k)", rows, **options)
    assert ours((x, y, k, w), (x, t, k, w))[0] == pytest.approx(wanted.coef()["t"], rel=1e-7)
    # The two errors are the same only with one instrument.
    rows["k"] = k = 1 * (k % 2 == 0) * (k > 0)
    wanted = pyfixest.feols("y ~ a + b | c + d | t ~ k", rows, vcov="hetero", **options)
    found = ours((x, y, k, w), (x, t, k, w))
    np.testing.assert_allclose(found, [wanted.coef()["t"], wanted.se()["t"]], rtol=1e-6)


def test_a_split_sample_has_no_bias_where_two_stage_least_squares_has():
    def estimates(seed):
        rng = np.random.default_rng(seed)
        court_level = rng.uniform(0.3, 0.7, 100)
        rate = np.repeat(court_level, 3) + rng.uniform(-0.25, 0.25, 300)
        judge, other = np.tile(np.arange(300), 8), rng.permutation(1500) % 300
        y = 2 * rate[judge] + 5 * court_level[judge // 3] + rng.normal(0, 0.3, len(judge))
        t = 1.0 * (rng.random(len(other)) < rate[other])
        tables = (np.zeros((len(y), 0)), y, judge), (np.zeros((len(t), 0)), t, other)
        strata = judge // 3, other // 3
        plain = reference.two_stage(*tables, strata=strata)[0] if seed < 2 else np.nan
        return 1 / reference.split_sample(*tables, strata, rng), plain

    inverses, plain = np.array([*map(estimates, range(40))]).T
    assert inverses.mean() == pytest.approx(0.5, abs=3 * inverses.std() / 40**0.5)
    assert inverses.std() < 0.2
    assert np.nanmax(plain) < 1
