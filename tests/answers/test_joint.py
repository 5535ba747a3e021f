import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxuplift as ju


def trial(seed, rows=300, levels=7):
    rng = np.random.default_rng(seed)
    score, chance = rng.integers(levels, size=rows), rng.uniform(0.2, 0.8, rows)
    t = (rng.random(rows) < chance).astype(int)
    return score, rng.normal(size=rows) + t * (score - 4), t, chance, rng.uniform(0, 2, rows)


@given(st.integers(0, 10**6))
def test_metrics_are_their_pairwise_definitions(seed):
    score, y, t, chance, weight = trial(seed)
    p = weight / weight.sum()
    effect = (y - p @ y) * np.where(t, 1 / chance, -1 / (1 - chance))
    below = (score[:, None] < score) + (score[:, None] == score) / 2
    rank = p @ (below.T * (effect[:, None] - effect)) @ p
    found = [f(score, y, t, chance, weight=weight) for f in (ju.auuc, ju.rank_score, ju.auuc_gain)]
    np.testing.assert_allclose(found, [p @ below @ (p * effect), rank, rank / 2], atol=1e-5)
    share, value, *_ = ju.uplift_curve(score, y, t, chance, weight=weight)
    assert np.trapezoid(value, share) == pytest.approx(float(found[0]), abs=1e-5)


@pytest.mark.slow
def test_metrics_find_a_known_truth():
    rng, rows = np.random.default_rng(0), 200_000
    x = rng.random(rows)
    chance = 0.2 + 0.6 * x
    t = rng.random(rows) < chance
    y, error = 3 * x + t * (x - 1), 4 * 2 / rows**0.5
    assert ju.auuc(x, y, t, chance) == pytest.approx(-1 / 6, abs=error)
    assert ju.policy_value(x > 0.5, y, t, chance) == pytest.approx(-1 / 8, abs=error)
    assert ju.auuc(x, y, t) != pytest.approx(-1 / 6, abs=error)


@pytest.mark.slow
@pytest.mark.parametrize("metric", [ju.auuc_gain, ju.qini])
def test_ties_order_and_offsets(metric):
    score, y, t, *_ = trial(0)
    assert metric(np.ones(300), y, t) == 0
    wanted = pytest.approx(float(metric(score, y, t)), abs=1e-5)
    assert metric(score[::-1] + 1e12, y[::-1] + 1e6, 2 * t[::-1] - 1) == wanted
    assert jax.vmap(metric, (0, None, None))(np.stack([score, -score]), y, t)[0] == wanted


@pytest.mark.filterwarnings("ignore")
def test_curves_convert_to_scikit_uplifts():
    metrics = pytest.importorskip("sklift.metrics")
    score, y, t, *_ = trial(0, levels=12)
    y = (y > 0).astype(int)
    for theirs, ours, scale in (
        (metrics.uplift_curve, ju.uplift_curve(score, y, t, local=True), len(y)),
        (metrics.qini_curve, ju.qini_curve(score, y, t), t.sum()),
    ):
        count, wanted = theirs(y, score, t)
        np.testing.assert_allclose(scale * np.asarray(ours.value)[count], wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"propensity": 1.0}, "propensity"),
        ({"t": np.ones(300)}, "everybody"),
        ({"score": np.full(300, np.nan)}, "score has NaN"),
        ({"y": np.ones(3)}, "lengths differ"),
    ],
)
def test_a_bad_trial_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ju.auuc(**dict(zip(("score", "y", "t"), trial(0), strict=False)) | change)
