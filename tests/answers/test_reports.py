"""Projections, groups, targets, sensitivity, plans, and how they print."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxuplift as ju
from jaxuplift.data.printing import number
from jaxuplift.scenarios import SCENARIOS, constant, expit
from tests.helpers import build, campaign, labels, real_file, textbook_error, variant, within


@pytest.fixture(scope="module")
def shop(key):
    def columns(d, rng):
        plan = rng.choice(["basic", "plus", "pro"], len(d))
        return d.assign(a=50_000 + 10_000 * d.a, plan=plan)

    def uplift(d):
        return -2 + 6e-5 * d.a + 2 * (d.plan == "plus")

    return ju.cross_fit(key, build(*campaign(uplift=uplift, change=columns)))


def test_a_projection_is_in_the_columns_own_units(key, shop):
    line = ju.linear_projection(key, shop, on=["a", "plan"])
    assert list(line) == ["intercept", "a", "plan=plus", "plan=pro"]
    errors = textbook_error(shop) * np.sqrt([5**2 + 3, 1e-8, 6, 6])
    assert all(map(within, line.values(), [-2, 6e-5, 2, 0], errors))
    assert not within(line["a"], 0, errors[1])
    assert "0.0000" in str(line)
    with pytest.raises(ValueError, match="no feature 'age'"):
        ju.linear_projection(key, shop, on="age")


def test_groups_go_by_a_columns_name_and_are_tested(key, shop):
    groups = ju.average_uplift(key, shop, by="plan", target="all rows")
    error = textbook_error(shop) * 3**0.5
    assert all(within(groups[p], u, error) for p, u in {"basic": 1, "plus": 3, "pro": 1}.items())
    assert groups.p_value < 1e-6
    assert ju.average_uplift(key, shop, by=lambda x: x[:, 2] > 0).p_value > 0.01
    for library in (pd, pl):
        assert list(library.DataFrame(groups.table())["plan"]) == ["basic", "plus", "pro"]
    assert len({line.index("all rows") for line in str(groups).splitlines()[1:4]}) == 1


def test_the_gap_weighted_target_is_another_number_when_the_gap_follows_the_uplift(key):
    policies = lambda x: 0.55 + 0.35 * np.tanh(x[:, 0]), constant(0.0)
    draw = variant("linear", uplift=lambda x: 1 + x[:, 0], policies=policies).draw(0)
    data, x = ju.cross_fit(key, labels(draw)), draw.outcomes.x
    plain, weighted = (ju.average_uplift(key, data, target=t) for t in (None, "gap-weighted"))
    assert within(plain, 1, error := textbook_error(data))
    assert within(weighted, np.average(1 + x[:, 0], weights=policies[0](x)), error)
    assert not within(weighted, 1, error)
    with pytest.raises(ValueError, match="target must be one of"):
        ju.average_uplift(key, data, target="everybody")


def test_the_key_has_no_part_in_the_target():
    policies = lambda x: expit(0.2 + 0.5 * x[:, 0]), lambda x: expit(-0.2 + 0.5 * x[:, 0])
    data = labels(variant("weak", policies=policies, sizes=(2000, 2000, 3400, 3400)).draw(0))
    assert len({ju.diagnose(jax.random.key(seed), data).gap_z for seed in range(3)}) == 1


def test_cross_fitted_data_give_the_same_answers_and_are_not_fitted_again(key, data, fitted):
    assert ju.average_uplift(jax.random.key(5), fitted) == ju.average_uplift(key, data)
    assert all(part.fitted is None for part in ju.split(key, fitted))


@pytest.mark.slow
def test_jtpas_gap_weighted_average_is_two_stage_least_squares(key):
    rows = pd.read_csv(real_file("jtpa.csv"))
    x = rows.drop(columns=["earnings", "training", "assignmt"])
    x = pd.get_dummies(x, drop_first=True).to_numpy(float)
    data = ju.separate_labels((x, rows.earnings, rows.assignmt), (x, rows.training, rows.assignmt))
    instruments, regressors = (np.c_[rows[c], np.ones(len(x)), x] for c in ("assignmt", "training"))
    first_stage = instruments @ np.linalg.lstsq(instruments, regressors)[0]
    average = ju.average_uplift(key, data, target="gap-weighted")
    wanted = np.linalg.lstsq(first_stage, rows.earnings)[0][0]
    assert average.value == pytest.approx(wanted, abs=0.3 * average.std_error)


def test_sensitivity_reaches_as_far_as_one_over_the_gap(key, draw, fitted):
    first, second = (policy(draw.outcomes.x) for policy in SCENARIOS["linear"].policies)
    bounds = ju.sensitivity(key, fitted, direct=0.3)
    assert bounds.reach == pytest.approx(np.mean(1 / np.maximum(first - second, 0.1)), rel=0.07)
    assert bounds.upper - bounds.average.upper == pytest.approx(0.3 * bounds.reach)
    assert ju.sensitivity(key, fitted, bounds.breakdown).lower == pytest.approx(0, abs=1e-9)
    assert "at most 0.3" in str(bounds)


def test_sensitivity_covers_a_direct_effect_of_the_stated_size(key, regions):
    draw, _ = regions
    x, y, k = draw.outcomes
    high = np.bincount(k, draw.hidden_rates) / np.bincount(k) > draw.hidden_rates.mean()
    data = ju.separate_labels((x, y + 0.5 * high[k], k), draw.treatments)
    bounds = ju.sensitivity(key, data, direct=0.5)
    assert bounds.lower < draw.average < bounds.average.lower


def test_a_plan_has_the_standard_error_that_is_then_measured(key, regions):
    draw, data = regions
    k = draw.outcomes.population
    rates = np.bincount(k, draw.hidden_rates) / np.bincount(k)
    design = ju.plan(9000, 4500, rates, uplift=draw.average, noise=1.0)
    assert design.std_error == pytest.approx(ju.average_uplift(key, data).std_error, rel=0.2)


def test_a_plan_inverts_and_can_be_swept():
    def design(rows, gap=0.2, spread=0.0):
        rates = 0.5 + gap * np.linspace(-1, 1, 20)
        return ju.plan(rows, rows, rates, uplift=0.1, noise=2.0, spread=spread)

    assert design(design(1000).outcome_rows).detectable == pytest.approx(0.1, rel=1e-3)
    errors = jax.jit(jax.vmap(design))(
        np.array([1e4, 4e4, 1e4]), np.array([0.2, 0.2, 0.1])
    ).std_error
    np.testing.assert_allclose(errors / errors[0], [1, 0.5, 2], rtol=1e-2)
    assert np.isinf(design(1000, spread=0.5).outcome_rows)
    assert np.isinf(design(1000, gap=0.0).std_error)


def test_a_printed_model_invents_no_story(key):
    text = str(ju.fit(key, labels(SCENARIOS["constant"].draw(1))))
    assert "no sign that it varies" in text
    assert "features that matter" not in text


def test_numbers_read_as_people_write_them():
    found = [*map(number, (12050.2, 0.000123449, -1.5, 0, 1234567.8, np.inf))]
    assert found == ["12,050", "0.0001234", "-1.5", "0", "1,234,568", "inf"]
