import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxuplift as ju
from jaxuplift import reference
from jaxuplift.scenarios import SCENARIOS, constant
from tests.helpers import identical_policies, labels, real_file, standard_errors_from, variant


def wald(data):
    return float(ju.fit_minimax(data, ju.ConstantBasis(), 0.0, 0.0).alpha[0])


def test_the_draft_lottery_gives_its_wald_ratio(x64):
    earnings, veterans = (
        pd.read_csv(real_file(f"draft_{n}.csv")) for n in ("earnings", "veterans")
    )
    data = ju.from_frames(earnings, veterans, "earnings", "veteran", "eligible", weight="weight")
    assert wald(data) == pytest.approx(-2734.88, abs=0.005)


def test_jtpa_gives_its_wald_ratio(x64):
    rows = pd.read_csv(real_file("jtpa.csv"))
    x, k = np.zeros(len(rows)), rows.assignmt
    data = ju.separate_labels((x, rows.earnings, k), (x, rows.training, k))
    assert wald(data) == pytest.approx(1848.829, abs=0.0005)


@pytest.mark.release
@pytest.mark.parametrize("sizes", [(9000, 1000, 5000, 5000), (5000, 5000, 1000, 9000)])
def test_uneven_populations_give_no_bias(key, sizes):
    raw, residual, undivided = [], [], []
    for seed in range(8):
        data = labels(variant("constant", sizes=sizes).draw(seed))
        raw.append(wald(data))
        data = ju.residualize(key, data)
        residual.append(wald(data))
        y, t = (np.mean(np.prod(table.residuals()[:2], axis=0)) for table in data.both())
        undivided.append(y / t)
    assert standard_errors_from(raw, 1) < 3.5
    assert standard_errors_from(residual, 1) < 3.5
    assert standard_errors_from(undivided, 1) > 10


def test_a_wholly_treated_population_works():
    draw = variant("constant", policies=(constant(1.0), constant(0.0))).draw(0)
    assert wald(labels(draw)) == pytest.approx(1, abs=4 * draw.outcomes.label.std() / 50)


def test_policies_that_cannot_be_told_apart_warn(key):
    data = labels(identical_policies().draw(0))
    with pytest.warns(ju.UpliftWarning, match="not identified"):
        ju.fit_minimax(data, ju.gaussian_basis(key, data))
    crossing = labels(SCENARIOS["crossing"].draw(0))
    ju.fit_minimax(crossing, ju.gaussian_basis(key, crossing))
    with pytest.warns(ju.UpliftWarning, match="not identified"):
        wald(crossing)


def reduced_objective(exact, ridge):
    A, b, C = exact
    inverse = np.linalg.inv(C + ridge * np.eye(len(C)))
    hessian, linear = A @ inverse @ A.T + ridge * np.eye(len(A)), 2 * A @ inverse @ b
    constant = 4 * b @ inverse @ b
    return lambda a: (a @ hessian @ a - 2 * linear @ a + constant, 2 * (hessian @ a - linear))


@pytest.mark.parametrize("ridge", [1e-4, 1e-2])
def test_bounds_match_an_independent_solver(ridge):
    draw = SCENARIOS["logistic"].draw(0, scale=0.06)
    x, centers = np.r_[draw.outcomes.x, draw.treatments.x], draw.outcomes.x[:20]
    basis = reference.gaussian(centers, 4.0)
    exact, features = reference.moments(*draw[:2], basis), basis(x)
    objective, both = reduced_objective(exact, ridge), np.r_[features, -features]
    assert np.abs(features @ reference.solve(exact, ridge, ridge)[0]).max() > 0.8
    constraint = {"type": "ineq", "fun": lambda a: 0.7 - both @ a, "jac": lambda a: -both}
    best = minimize(
        objective, np.zeros(20), jac=True, constraints=constraint, method="SLSQP", tol=1e-13
    )
    model = ju.fit_minimax(
        labels(draw), ju.GaussianBasis(centers, 4.0), ridge, ridge, (-0.7, 0.7), adjust=False
    )
    assert objective(np.asarray(model.alpha, float))[0] == pytest.approx(best.fun, rel=1e-4)
    assert np.abs(ju.predict(model, x)).max() < 0.7 + 1e-3


@pytest.mark.slow
def test_bounds_work_under_vmap_and_report_failure(data):
    def fitted(bounds):
        return ju.fit_minimax(data, ju.LinearBasis(), bounds=bounds)

    models = jax.jit(jax.vmap(fitted))(np.array([[-np.inf, np.inf], [-1, 1], [1, 2]]))
    assert models.status.tolist() == [0, 0, ju.Status.NOT_CONVERGED]
    np.testing.assert_allclose(models.alpha[0], fitted(None).alpha, atol=1e-5)
    assert np.abs(data.outcomes.x @ models.alpha[1]).max() < 1.001
    with pytest.raises(ValueError, match="lower one first"):
        fitted((1, -1))


@pytest.mark.release
def test_bounds_handle_100_000_rows(key):
    data = labels(SCENARIOS["logistic"].draw(0, scale=5))
    model = ju.fit_minimax(data, ju.gaussian_basis(key, data), 1e-4, 1e-4, bounds=(-1, 1))
    largest = max(np.abs(ju.predict(model, table.x)).max() for table in data.both())
    assert largest == pytest.approx(1, abs=1e-3)
