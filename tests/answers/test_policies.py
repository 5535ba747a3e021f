import collections

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.optimize import linprog

import jaxuplift as ju
from tests.helpers import build, campaign, labels, study, textbook_error, within


def test_a_policys_value_is_its_true_net_gain(key, draw, model, holdout):
    policy = ju.choose_policy(model, draw.x_test, cost=0.5)
    np.testing.assert_array_equal(policy.treat, ju.predict(model, draw.x_test) > 0.5)
    value = ju.evaluate_policy(key, policy, holdout)
    error = textbook_error(holdout) * policy.treat.mean() ** 0.5
    assert within(value, np.mean(policy.treat * (draw.uplift_test - 0.5)), error)
    assert not within(value, np.mean(policy.treat * draw.uplift_test), error)


def test_a_budget_goes_to_the_best_returns(key, draw, model, holdout):
    cost = np.exp(draw.x_test[:, 1]) / 4
    policy, uplift = ju.choose_policy(model, draw.x_test, cost, 200), ju.predict(model, draw.x_test)
    order = np.argsort(-np.asarray(uplift) / cost)
    np.testing.assert_array_equal(policy.treat[order], np.cumsum(cost[order]) <= 200)
    value = ju.evaluate_policy(key, policy, holdout, cost=lambda x: np.exp(x[:, 1]) / 4)
    error = textbook_error(holdout) * policy.treat.mean() ** 0.5
    assert within(value, np.mean(policy.treat * (draw.uplift_test - cost)), error)
    with pytest.raises(ValueError, match="varies by row"):
        ju.evaluate_policy(key, policy, holdout)


def test_tied_rows_share_the_budget(draw, data):
    flat = ju.fit_minimax(data, ju.ConstantBasis())
    np.testing.assert_allclose(ju.choose_policy(flat, draw.x_test, 0.1, budget=100).treat, 0.25)


@pytest.mark.parametrize("top", [{"top_share": 0.9}, {"top_rows": 3600}])
def test_the_top_rows_need_no_cost_and_survive_a_file(key, draw, model, holdout, top, tmp_path):
    uplift, policy = ju.predict(model, draw.x_test), ju.choose_policy(model, draw.x_test, **top)
    np.testing.assert_array_equal(policy.treat, uplift > np.sort(uplift)[399])
    value, error = ju.evaluate_policy(key, policy, holdout), textbook_error(holdout) * 0.9**0.5
    assert within(value, np.mean(policy.treat * draw.uplift_test), error)
    ju.save(tmp_path / "policy.npz", policy)
    found = ju.load(tmp_path / "policy.npz").apply(draw.x_test[::-1])
    np.testing.assert_array_equal(found, policy.treat[::-1])
    with pytest.raises(ValueError, match="alone"):
        ju.choose_policy(model, draw.x_test, cost=1, **top)


@pytest.mark.parametrize("budget", [8.0, 30.0, 1000.0])
@pytest.mark.parametrize("kind", ["arms", "flags"])
@pytest.mark.slow
def test_several_treatments_are_chosen_as_by_a_linear_programme(key, arms, kind, budget):
    draw, data = arms
    if kind == "flags":
        data = labels(study("arms", rows=(4000, 4000)).draw(0))
    model = ju.fit_minimax(data, ju.concatenate(ju.ConstantBasis(), ju.LinearBasis()), 1e-5, 1e-5)
    x, cost = draw.x_test[:200], np.array([0.1, 0.4])
    net, prices = np.asarray(ju.predict(model, x)) - cost, np.tile(cost, 200)
    one_each = np.kron(np.eye(200), [1, 1]) * (kind == "arms")
    best = linprog(-net.ravel(), np.vstack([prices, one_each]), [budget] + [1] * 200, bounds=(0, 1))
    treat = ju.choose_policy(
        model, x, dict(zip(data.encoding.treatments, cost, strict=True)), budget
    ).treat
    assert np.sum(treat * cost) <= budget + 1e-4
    assert treat.sum(axis=1).max() <= (1 if kind == "arms" else 2)
    assert np.sum(treat * net) == pytest.approx(-best.fun, abs=net.max())


def test_a_policy_among_arms_is_valued(key, arms):
    draw, data = arms
    policy = ju.choose_policy(ju.fit(key, data), draw.x_test, cost=[0.2, 0.6])
    value = ju.evaluate_policy(key, policy, data)
    gains = (policy.treat * (draw.uplift_test - [0.2, 0.6])).mean(axis=0)
    error = (textbook_error(data) ** 2 @ policy.treat.mean(axis=0)) ** 0.5
    assert within(value, gains.sum(), error)
    assert not within(value, gains.max(), error)


def test_a_list_of_each_arms_costs_by_row_is_not_read_as_the_first_arms(key, arms, arms_model):
    data, policy = arms[1], ju.choose_policy(*arms_model, cost=[0.2, 0.6])
    by_arm = [np.full(len(data.outcomes.x), cost) for cost in policy.cost]
    with pytest.raises(ValueError, match="cost must have one value per row"):
        ju.evaluate_policy(key, policy, data, cost=by_arm)
    wanted = ju.evaluate_policy(key, policy, data).value
    found = ju.evaluate_policy(key, policy, data, cost=np.column_stack(by_arm))
    assert found.value == pytest.approx(wanted)


@pytest.fixture(scope="module")
def segments(key):
    """A model of eight segments of equal rows, and those rows."""
    sales, ads = campaign(
        uplift=lambda d: 1 + d.a + 0.4 * d.b + 0.2 * d.c,
        change=lambda d, rng: d.assign(a=1 * (d.a > 0), b=1 * (d.b > 0), c=1 * (d.c > 0)),
    )
    return ju.fit(key, build(sales, ads)), sales


@pytest.mark.parametrize("choice", ["budget", "top share", "a whole segment"])
def test_rounding_does_not_decide_a_tied_segment(segments, choice, tmp_path):
    model, sales = segments
    uplift = np.asarray(ju.predict(model, sales), float)
    options, wanted = {
        "budget": ({"cost": 0.5, "budget": 400}, 800),
        "top share": ({"top_share": 0.2}, 800),
        "a whole segment": ({"top_rows": (n := np.sum(uplift > uplift.max() - 1e-5))}, n),
    }[choice]
    policy = ju.choose_policy(model, sales, **options)
    assert policy.treat.sum() == pytest.approx(wanted)
    batches = [policy.apply(sales[start : start + 700]) for start in range(0, len(sales), 700)]
    np.testing.assert_array_equal(np.concatenate(batches), policy.treat)
    for factor in (1 - 1e-6, 1 + 1e-6):
        moved = policy.decide(factor * uplift, np.full(len(uplift), policy.cost))
        np.testing.assert_array_equal(moved, policy.treat)
    ju.save(tmp_path / "policy.npz", policy)
    with jax.enable_x64():
        found = ju.load(tmp_path / "policy.npz").apply(sales)
    np.testing.assert_allclose(found, policy.treat)


LABELLED = {
    "Series": pd.Series,
    "named tuple": lambda costs: collections.namedtuple("Costs", costs)(**costs),
    "pandas": lambda costs: pd.DataFrame(costs, index=range(50)),
    "Polars": lambda costs: pl.DataFrame({name: [cost] * 50 for name, cost in costs.items()}),
    "Arrow": lambda costs: pa.table({name: [cost] * 50 for name, cost in costs.items()}),
}


@pytest.fixture(scope="module")
def arms_model(key, arms):
    return ju.fit(key, arms[1]), arms[0].x_test[:50]


@pytest.mark.parametrize("labelled", LABELLED.values(), ids=LABELLED)
def test_costs_with_labels_are_matched_by_them_or_refused(arms_model, labelled):
    wanted = ju.choose_policy(*arms_model, cost=[9.0, 0.1]).treat
    assert wanted.any(axis=0).tolist() == [False, True]
    policy = ju.choose_policy(*arms_model, cost=labelled({"Card": 0.1, "Call": 9.0}))
    np.testing.assert_array_equal(policy.treat, wanted)
    with pytest.raises(ValueError, match=r"keys .*'call', 'card'.* not .*'post'"):
        ju.choose_policy(*arms_model, cost=labelled({"post": 0.1, "call": 9.0}))


def test_costs_with_no_labels_of_their_own_are_in_the_treatments_order(arms_model):
    wanted, rows = ju.choose_policy(*arms_model, cost=[9.0, 0.1]), np.tile([9.0, 0.1], (50, 1))
    for cost in (pd.Series(rows[0]), pd.DataFrame(rows), pl.DataFrame(rows)):
        np.testing.assert_array_equal(ju.choose_policy(*arms_model, cost=cost).treat, wanted.treat)
