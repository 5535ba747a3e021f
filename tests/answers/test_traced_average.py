"""`average_uplift(basis=)`, the row scores, and results as pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.scenarios import SCENARIOS, STUDIES
from tests.helpers import build, campaign, identical_policies, labels, relative, warns

CONSTANT = ju.ConstantBasis()
LINE = ju.concatenate(CONSTANT, ju.LinearBasis())


def plain_tables(rates, rows, seed=0, spread=0.0):
    """No columns. The uplift is 2."""
    rng = np.random.default_rng(seed)
    k = np.arange(rows) % len(rates)
    t, other = 1.0 * (rng.random((2, rows)) < rates[k])
    y = 2 * t + spread * rng.normal(size=len(rates))[k] + rng.normal(size=rows)
    return (np.zeros((rows, 0)), y, k, rng.uniform(0.5, 2, rows)), (np.zeros((rows, 0)), other, k)


def over_draws(key, each, basis):
    stack = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    return jax.jit(
        lambda stack: jax.lax.map(lambda data: ju.average_uplift(key, data, basis=basis), stack)
    )(stack)


def covered(found, truth):
    return np.mean((found.lower < truth) & (truth < found.upper))


@pytest.mark.parametrize("count", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_with_no_columns_it_is_two_stage_least_squares(key, count):
    tables = plain_tables(np.linspace(0.2, 0.8, count), 6000)
    found = ju.average_uplift(key, ju.separate_labels(*tables), basis=CONSTANT)
    assert found[:2] == pytest.approx(reference.two_stage(*tables), rel=0.01)
    assert found.target == "all rows"


@pytest.mark.slow
def test_clusters_span_the_tables(key):
    tables = plain_tables(np.array([0.2, 0.8]), 6000)
    clusters = [np.arange(6000) // 30] * 2
    x, y, k, w = tables[0]
    tables = (x, y + np.random.default_rng(1).normal(size=200)[clusters[0]] * k, k, w), tables[1]
    found = ju.average_uplift(key, ju.separate_labels(*tables, clusters=clusters), basis=CONSTANT)
    assert found[:2] == pytest.approx(reference.two_stage(*tables, clusters=clusters), rel=0.01)
    assert found.std_error > 1.5 * reference.two_stage(*tables)[1]


@pytest.mark.slow
def test_its_gradient_matches_finite_differences(key, x64):
    data = labels(SCENARIOS["smooth"].draw(0, 0.2))
    centers = data.outcomes.x[:6]

    @jax.jit
    def figures(bandwidth):
        return jnp.array(
            ju.average_uplift(key, data, basis=ju.GaussianBasis(centers, bandwidth))[:3]
        )

    wanted = (figures(3.0 + 1e-4) - figures(3.0 - 1e-4)) / 2e-4
    assert relative(jax.jacrev(figures)(3.0), wanted) < 1e-4


@pytest.mark.slow
def test_a_gap_that_is_noise_gives_no_bound(key):
    with warns("not identified"):
        found = ju.average_uplift(key, labels(identical_policies().draw(0)), basis=LINE)
    assert (found.std_error, found.lower, found.upper) == (np.inf, -np.inf, np.inf)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "rows", "spread"),
    [
        (np.linspace(0.3, 0.7, 300), 6000, 0),
        (np.linspace(0.2, 0.8, 12), 6000, 0.3),
        (np.array([0.45, 0.55]), 2500, 0),
    ],
    ids=["small populations", "own effects", "weak gap"],
)
def test_it_covers_where_the_textbook_is_strained(key, rates, rows, spread):
    draws = [plain_tables(rates, rows, seed, spread) for seed in range(150)]
    found = over_draws(key, [ju.separate_labels(*tables) for tables in draws], CONSTANT)
    assert covered(found, 2) > 0.9
    assert np.mean(np.isfinite(found.upper)) > 0.8
    if len(rates) > 2:
        value, error = np.transpose([reference.two_stage(*tables) for tables in draws[:30]])
        assert np.mean(np.abs(value - 2) < 1.96 * error) < 0.6


@pytest.mark.release
@pytest.mark.parametrize("name", ["shifted", "dose"])
def test_it_covers_the_suites(key, name):
    problem = (SCENARIOS | STUDIES)[name]
    draws = [problem.draw(seed) for seed in range(100)]
    each = [ju.separate_labels(*draw[:2], dose=name == "dose") for draw in draws]
    truth = np.mean([problem.uplift(draw.outcomes.x) for draw in draws])
    found = over_draws(key, each, ju.gaussian_basis(key, each[0], 50))
    assert covered(found, truth) >= 0.89
    assert covered(found, truth + 3 * found.std_error.mean()) < 0.5


@pytest.mark.slow
def test_several_treatments_come_out_of_jit_with_their_difference(key):
    study = STUDIES["arms"]
    draw = study.draw(0)
    found = jax.jit(lambda data: ju.average_uplift(key, data, basis=LINE))(labels(draw))
    difference = found.difference(*found)
    assert (
        difference.lower < study.uplift(draw.outcomes.x).mean(axis=0) @ [1, -1] < difference.upper
    )
    assert difference.std_error < 0.15


def test_what_the_closed_form_lacks_is_refused(key, data, fitted, residual):
    with pytest.raises(ValueError, match="fixed in the lever"):
        ju.average_uplift(key, fitted, basis=LINE)
    with pytest.raises(ValueError, match="without residualize"):
        ju.average_uplift(key, residual, basis=LINE)
    with pytest.raises(ValueError, match="over all rows"):
        ju.average_uplift(key, data, basis=LINE, by="x0")
    with pytest.raises(ValueError, match="no strata, periods, controls"):
        ju.average_uplift(key, build(*campaign(), controls=["b"]), basis=LINE)


def test_the_scores_give_the_average_and_the_projection(key, draw, fitted):
    gamma = np.asarray(ju.scores(key, fitted), float)
    assert gamma.mean() == pytest.approx(ju.average_uplift(key, fitted).value, abs=1e-5)
    slope = np.polyfit(draw.outcomes.x[:, 0], gamma, 1)[0]
    assert slope == pytest.approx(ju.linear_projection(key, fitted, "x0")["x0"].value, abs=1e-4)
    assert slope == pytest.approx(0.6, abs=0.2)


def test_there_are_no_scores_without_a_lever(key):
    with warns("not identified"), pytest.raises(ValueError, match="no scores"):
        ju.scores(key, labels(identical_policies().draw(0)))


def test_results_survive_as_pytrees(key, fitted):
    first, second = (ju.average_uplift(key, fitted, by=lambda x, i=i: x[:, i] > 0) for i in (0, 1))
    passed = jax.jit(lambda results: results)(first)
    assert repr(passed) == repr(first)
    assert passed.difference(True, False)[:4] == pytest.approx(first.difference(True, False)[:4])
    both = jax.tree.map(lambda *parts: np.stack(parts), first, second)
    assert both.p_value.tolist() == [first.p_value, second.p_value]
    assert both[True].degrees_of_freedom[1] == second[True].degrees_of_freedom
    assert both.difference(True, False).upper[1] == second.difference(True, False).upper
