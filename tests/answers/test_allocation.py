"""A budget as amounts, against a general optimiser."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxuplift as ju
from benchmarks.suites.doses import budgets

SIZES = {"b": 100.0, "a": 300.0, "c": 50.0}
KNOTS = np.linspace(0, 4, 9)


def known(name, slopes, is_bounded=True):
    """A curve whose draws differ from it by a common factor, with a spread of 10%."""
    draws = np.random.default_rng(0).normal(1, 0.1, (2000, 1)) * slopes
    arrays = KNOTS, slopes, draws, np.zeros((0, 3)), 0.0, True, is_bounded
    return ju.Response(*map(jnp.asarray, arrays), name, "sales", "a region's dose", 0.95)


CURVES = {"search": known("search", 6 / (1 + KNOTS) ** 2), "tv": known("tv", 2 - KNOTS / 3)}


def by_slsqp(budget, box, totals):
    sizes = np.array([*SIZES.values()])

    def loss(amounts):
        doses = amounts.reshape(2, 3) / sizes
        value = sum(
            sizes @ np.asarray(c.at(d.clip(0)).value, float)
            for c, d in zip(CURVES.values(), doses, strict=True)
        )
        slope = [
            np.asarray(c.marginal(d.clip(0)).value, float)
            for c, d in zip(CURVES.values(), doses, strict=True)
        ]
        return -value, -np.ravel(slope)

    sums = np.vstack([np.ones(6), np.kron(np.eye(2), np.ones(3))])
    limits = optimize.LinearConstraint(sums, *np.transpose([(0, budget), *totals]))
    best = optimize.minimize(
        loss, np.full(6, 50.0), jac=True, bounds=box, constraints=limits, method="SLSQP"
    )
    return -best.fun


@pytest.mark.parametrize("budget", [700, 2000])
@pytest.mark.parametrize("bounded", ["nothing", "totals", "regions"])
def test_no_general_optimiser_finds_a_better_budget(budget, bounded):
    box = [(0, 4 * size) for _ in CURVES for size in SIZES.values()]
    totals, bounds = [(0, np.inf)] * 2, None
    if bounded == "totals":
        totals, bounds = [(0, np.inf), (400, 600)], {"tv": (400, 600)}
    if bounded == "regions":
        bounds = {"search": (None, {"a": 60}), "tv": (pd.Series({"c": 180}), 900)}
        box[1], box[5], totals = (0, 60), (180, 200), [(0, np.inf), (0, 900)]
    spend = ju.allocate(CURVES, SIZES, budget=budget, bounds=bounds)
    assert spend.gain.value == pytest.approx(by_slsqp(budget, box, totals), rel=2e-3)
    amounts = np.asarray(spend.amounts).T
    assert amounts.sum() + spend.unspent == pytest.approx(budget, rel=1e-4)
    for values, ends in (amounts.ravel(), box), (amounts.sum(axis=1), totals):
        assert values == pytest.approx(np.clip(values, *np.transpose(ends)), rel=1e-4)


def test_the_table_and_the_gains_interval():
    spend = ju.allocate(CURVES, SIZES, budget=900)
    table = pd.DataFrame(spend.table())
    assert ([*table], [*table.region]) == (["region", "search", "tv"], [*SIZES])
    assert spend.gain.upper / spend.gain.value == pytest.approx(1.196, abs=0.015)
    for name, curve in CURVES.items():
        assert curve.marginal(table[name][0] / 100).value == pytest.approx(
            float(spend.marginal), rel=1e-3
        )
    assert (spend.unspent, spend.reason) == (0, "")
    longer = ju.allocate(CURVES, SIZES, budget=9000, periods=10)
    assert longer.gain.value == pytest.approx(10 * spend.gain.value, rel=1e-4)


def test_a_budget_that_float32_just_misses_is_printed_round():
    spend = ju.allocate(CURVES["search"], {"north": 2e6, "south": 3e6}, budget=5e6)
    rounded = dataclasses.replace(spend, amounts=np.float32([[2e6], [2_999_999.25]]))
    assert str(rounded).startswith("Spend 5,000,000.")


def test_it_says_what_it_leaves_unspent_and_why():
    spend = ju.allocate(CURVES, SIZES, budget=1e4)
    assert spend.unspent == pytest.approx(1e4 - 2 * 4 * 450, rel=1e-4)
    assert "largest dose that was tested" in " ".join(repr(spend).split())
    spend = ju.allocate(CURVES, SIZES, budget=1e4, min_return=1.5)
    assert np.asarray(spend.amounts[0]) == pytest.approx([100, 150], rel=1e-3)
    assert "no more than 1.5" in spend.reason
    assert np.array_equal(ju.allocate(CURVES, SIZES, min_return=1.5).amounts, spend.amounts)
    assert not ju.allocate(CURVES, SIZES, budget=0).amounts.any()


def test_a_straight_line_spends_the_budget_evenly_and_an_s_in_a_few_regions():
    sizes = dict.fromkeys(range(10), 1.0)
    spend = ju.allocate(known("tv", 0 * KNOTS + 2), sizes, budget=7)
    assert np.asarray(spend.amounts) == pytest.approx(0.7, rel=1e-3)
    bent = known("tv", np.exp(-((KNOTS - 2) ** 2)))
    spend = ju.allocate(bent, sizes, budget=7)
    assert np.count_nonzero(np.asarray(spend.amounts) > 1e-3) == 3
    assert spend.gain.value > 5 * 10 * bent.at(0.7).value


def test_a_curve_that_is_not_identified_or_falls_gets_nothing():
    for tv in (
        dataclasses.replace(CURVES["tv"], is_bounded=jnp.array(False)),
        known("tv", -1 - KNOTS),
    ):
        spend = ju.allocate(CURVES | {"tv": tv}, SIZES, budget=3000)
        assert not spend.amounts[:, 1].any()
        assert spend.gain.upper < np.inf


def test_a_sweep_over_budgets_is_a_vmap():
    def spend(budget):
        return ju.allocate(CURVES, SIZES, budget=budget, bounds={"tv": (0, 600)})

    swept = jax.jit(jax.vmap(spend))(jnp.array([100.0, 900, 5000]))
    assert swept.amounts.shape == (3, 3, 2)
    assert swept.gain.lower[1] == pytest.approx(spend(900).gain.lower, rel=1e-4)


@pytest.mark.slow
def test_budgets_from_estimated_curves_are_near_the_best_and_their_gain_is_covered():
    found = budgets(range(40))
    assert found["part of the best gain"] > 0.98
    assert found["gain covered"] >= 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"bounds": {"tv": (600, 900), "search": (500, None)}},
            "need 1,100 in all.*budget of 1,000",
        ),
        ({"bounds": {"tv": (9, 8)}}, "the least <= the most"),
        ({"bounds": {"tv": (2000, None)}, "budget": 1e4}, "dose above 4"),
        ({"bounds": {"tv": ({"a": 500}, 400)}}, "contradict"),
        ({"bounds": {"radio": (0, 1)}}, r"not \['radio'\]"),
        ({"bounds": {"tv": (None, {"z": 1})}}, r"sizes lacks: \['z'\]"),
        ({"bounds": {"tv": 5}}, "must be a pair"),
        ({"budget": -1}, "budget"),
        ({"budget": None}, "Give a budget"),
        ({"sizes": {"a": -1}}, "zero or negative"),
        ({"curve": 3}, "result of response"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        ju.allocate(**{"curve": CURVES, "sizes": SIZES, "budget": 1000} | options)
