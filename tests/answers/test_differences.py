"""The difference between two arms or two groups."""

import pickle

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift import reference
from tests.helpers import build, campaign, shoppers, warns, with_exact_rates


def trial(rates, rows=6000):
    """Two arms with constant uplifts of 2 and 1, in populations with these rates."""
    rng, rates = np.random.default_rng(0), np.array(rates)

    def table():
        x, k = rng.normal(size=(rows, 2)), rng.integers(len(rates), size=rows)
        t = 1.0 * (rng.random((rows, 1)) < rates[k].cumsum(axis=1))
        t[:, 1] -= t[:, 0]
        return x, x[:, 0] + t @ [2, 1] + rng.normal(size=rows), t, k

    (x, y, _, k), (x_t, _, t, k_t) = table(), table()
    data = ju.separate_labels(
        (x, y, k),
        (x_t, np.array(["none", "a", "b"])[(t @ [1, 2]).astype(int)], k_t),
        untreated="none",
    )
    # With a and a + b as the regressors, the first coefficient is the difference.
    return data, reference.two_stage((x, y, k), (x_t, t @ [[1, 1], [0, 1]], k_t))


@pytest.mark.parametrize(
    "rates", [[(0, 0), (0.8, 0), (0, 0.8)], [(0, 0), (0.65, 0.3), (0.3, 0.65)]]
)
def test_that_of_two_arms_is_the_textbooks(key, rates):
    data, (values, errors) = trial(rates)
    arms = ju.average_uplift(key, data)
    found = arms.difference("a", "b")
    assert found.value == arms["a"].value - arms["b"].value
    assert abs(found.value - values[0]) < 0.5 * errors[0]
    assert found.std_error == pytest.approx(errors[0], rel=0.08)
    assert found.upper - found.lower == pytest.approx(2 * 1.96 * errors[0], rel=0.1)
    independent = np.hypot(arms["a"].std_error, arms["b"].std_error)
    assert independent != pytest.approx(errors[0], rel=0.12)
    back = pickle.loads(pickle.dumps(arms)).difference("B", "A")
    assert (back.lower, back.upper) == pytest.approx((-found.upper, -found.lower))
    assert arms.difference("a", "a").std_error < 1e-6


def test_that_of_two_groups_agrees_with_their_test(key, arms):
    found = ju.average_uplift(key, arms[1], by=lambda x: x[:, 5] > 0)
    groups = ju.average_uplift(
        key, arms[1], by=lambda x: x[:, 5] > 0, level=1 - found["call"].p_value
    )
    apart = groups["call"].difference(True, False)
    assert min(abs(apart.lower), abs(apart.upper)) < 0.05 * apart.std_error
    by_group, whole = (
        r.difference("call", "card") for r in (found, ju.average_uplift(key, arms[1]))
    )
    for group, one in by_group.items():
        assert one.value == found["call"][group].value - found["card"][group].value
        assert one.std_error / whole.std_error == pytest.approx(2**0.5, rel=0.25)


def test_a_panels_groups_have_one(key):
    found = ju.average_uplift(key, with_exact_rates(shoppers()[0]), by=lambda x: x[:, 0] > 0)
    apart = found.difference(True, False)
    assert apart.lower < 2 * (2 / np.pi) ** 0.5 < apart.upper < apart.lower + 0.5


def test_it_is_unbounded_with_either_and_refused_without_a_covariance(key, arms):
    known = ju.Estimate(1.0, 0.1, 0.8, 1.2, "all rows", 0.95)
    pair = ju.Results({"a": known, "b": known.unbounded()}, correlation=np.eye(2))
    assert pair.difference("a", "b")[2:4] == (-np.inf, np.inf)
    with pytest.raises(ValueError, match=r"no name 'c' among \['a', 'b'\]"):
        pair.difference("a", "c")
    with pytest.raises(ValueError, match="covariance of these results is not known"):
        ju.sensitivity(key, arms[1]).difference("call", "card")


def test_a_made_up_label_never_takes_a_real_ones_place_and_results_stay_whole_as_a_pytree(key):
    def with_plans(*names):
        return [d.assign(plan=np.array(names)[np.arange(len(d)) // 2 % len(names)]) for d in tables]

    tables = campaign()
    encoding = build(*with_plans("basic", "Unknown")).encoding
    with warns("new level"):
        data = build(*with_plans("basic", "Unknown", "pro"), encoding=encoding)
    groups = ju.average_uplift(key, data, by="plan")
    assert [*groups] == ["basic", "Unknown", "(unknown)"]
    assert jax.device_get(groups).difference("basic", "Unknown") == groups.difference(
        "basic", "Unknown"
    )
