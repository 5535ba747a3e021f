import jax
import numpy as np
import pytest

from jaxuplift.data.sampling import FOLDS
from jaxuplift.learner.candidates import CANDIDATES, fit_candidates, stack_candidates
from jaxuplift.learner.columns import Columns, scaled
from jaxuplift.learner.kernel import evidence_gradient, fit_kernel
from jaxuplift.learner.noise import clipped, debias_winsorized, excess_sums, winsorize
from jaxuplift.learner.problem import Problem, sample
from jaxuplift.learner.rules import fit_rules
from jaxuplift.learner.shapes import BINS, NOTHING, dictionary
from jaxuplift.learner.sparsity import sparse_ridges
from jaxuplift.minimax.learned import Kernel
from jaxuplift.minimax.scaling import LIMIT, fit_scaler, round_width

ROWS = 4000
RNG = np.random.default_rng(0)
Z, NOISE, ONES = RNG.normal(size=(ROWS, 8)).astype(np.float32), RNG.normal(size=ROWS), np.ones(ROWS)
COLUMNS = Columns(Z, np.ones(8, bool))


def problem(label):
    return Problem(Z, label, ONES, ONES, np.arange(ROWS) % FOLDS)


def test_scaling_keeps_the_order_and_tames_a_long_tail():
    x = np.column_stack([1e9 + 1e6 * Z[:, 0], np.exp(2 * Z[:, 1]), 7 * ONES])
    z, nonlinear = scaled(fit_scaler(x, ONES), x)
    assert nonlinear.tolist() == [True, True] + [False] * 6
    assert np.all(np.diff(z[np.argsort(x[:, 1]), 1]) >= 0)
    assert np.abs(z).max() <= LIMIT
    assert np.corrcoef(z[:, 0], Z[:, 0])[0, 1] > 0.999
    assert np.corrcoef(z[:, 1], Z[:, 1])[0, 1] > 0.99 > 0.7 > np.corrcoef(x[:, 1], Z[:, 1])[0, 1]


def test_widths_are_few_and_waste_little():
    widths = np.array([round_width(columns) for columns in range(1, 2001)])
    assert len(set(widths)) < 20
    assert np.all((widths >= np.arange(1, 2001)) & (widths <= 1.5 * np.arange(1, 2001) + 7))


def test_the_shapes_have_a_proper_prior():
    shapes, log_prior = dictionary()
    assert shapes.shape == (BINS, len(log_prior))
    assert np.exp(log_prior).sum() == pytest.approx(1)
    assert np.all(shapes[:, NOTHING] == 1)


def test_the_kernel_gives_a_wave_the_shortest_length_scale_and_a_line_the_largest_slope():
    rows = sample(problem(np.sin(2 * Z[:, 2]) + 0.5 * Z[:, 5] + 0.5 * NOISE), COLUMNS, ROWS)
    kernel, freedom = fit_kernel(rows, Z[:48], 12)
    assert kernel.rates[2] > 3 * np.delete(kernel.rates, 2).max()
    assert np.argmax(kernel.slopes) == 5
    assert fit_kernel(sample(problem(NOISE), COLUMNS, ROWS), Z[:48], 12)[1] < freedom


def test_rules_find_a_corner_and_nothing_in_noise():
    def fitted(label):
        return np.asarray(
            jax.jit(lambda r: r(Z))(fit_rules(sample(problem(label), COLUMNS, ROWS), 6))
        )

    corner = 1.0 * (Z[:, 1] > 0.5) * (Z[:, 6] < 0)
    assert np.std(fitted(corner + NOISE).mean(axis=1) - corner) < 0.35 * corner.std()
    assert np.std(fitted(NOISE)) < 3 / ROWS**0.5


def fold_grams(label):
    """Features of an intercept, two columns and three bumps, then each fold's rules."""
    table = np.column_stack([ONES, Z[:, :5], np.tile(np.sign(Z[:, 7:]), FOLDS), label])
    kernel = Kernel(1.0, np.ones(2), None, np.zeros((3, 2)), None)
    return table, np.stack([table[k::FOLDS].T @ table[k::FOLDS] for k in range(FOLDS)]), kernel


def test_each_candidate_is_a_ridge_regression_without_its_fold():
    table, held, kernel = fold_grams(Z[:, 0] + np.sign(Z[:, 7]) + NOISE)
    train = table[np.arange(ROWS) % FOLDS != 1]
    for candidate, found in zip(CANDIDATES, fit_candidates(held, kernel)[1], strict=True):
        if candidate.sparse:
            continue
        used, left = (
            train[:, : candidate.size(kernel)],
            train[:, -1] - candidate.rules * train[:, 7],
        )
        wanted = np.linalg.solve(used.T @ used + np.eye(used.shape[1]), used.T @ left)
        np.testing.assert_allclose(found[: len(wanted)], wanted, atol=1e-5)
        assert found[-FOLDS:].tolist() == [0, candidate.rules, 0, 0]


@pytest.mark.parametrize(
    ("signal", "winner"), [(Z[:, 4], "process"), (np.sign(Z[:, 7]) + Z[:, 3], "rules and process")]
)
def test_the_stack_goes_to_the_candidate_that_can_fit(signal, winner):
    _, held, kernel = fold_grams(signal + NOISE)
    stack = stack_candidates(held, fit_candidates(held, kernel), ROWS, np.zeros(()))
    assert stack.sum() == pytest.approx(1)
    assert stack[[candidate.name for candidate in CANDIDATES].index(winner)] > 0.9


def test_a_sparse_line_keeps_a_clear_slope_and_drops_idle_ones():
    design = np.column_stack([ONES, Z])
    matrix, vector = design.T @ design, design.T @ (0.2 * Z[:, 3] + NOISE)
    ridge = sparse_ridges(matrix[None], vector[None], np.ones(8))[0]
    sparse, plain = (np.linalg.solve(matrix + np.diag(r), vector)[1:] for r in (ridge, 0 * ridge))
    assert sparse[3] == pytest.approx(plain[3], rel=0.03)
    assert np.linalg.norm(np.delete(sparse, 3)) < 0.4 * np.linalg.norm(np.delete(plain, 3))


def test_uneven_noise_is_measured_and_even_noise_is_left_alone():
    uneven = problem(Z[:, 0] + np.exp(0.5 * Z[:, 3]) * NOISE)
    assert np.polyfit(Z[:, 3], np.log(winsorize(uneven).noise), 1)[0] == pytest.approx(
        0.5, abs=0.07
    )
    assert np.all(winsorize(uneven, weighted=False).noise == 1)
    even = winsorize(problem(Z[:, 0] + NOISE))
    assert np.all(even.noise == 1)
    assert np.abs(even.excess).max() < 1e-9


def test_an_outlier_is_clipped():
    found = clipped(np.r_[1e6, NOISE[1:]], ONES)
    assert 3 < found[0] < 6
    np.testing.assert_array_equal(found[1:], NOISE[1:])


def test_the_raw_labels_restore_a_rare_effect_but_not_one_wild_row():
    rare, wild = 100.0 * (np.arange(ROWS) < 40), 4000.0 * (np.arange(ROWS) < 1)
    assert debias_winsorized(excess_sums(problem(NOISE), rare)) == pytest.approx(1, abs=0.01)
    assert debias_winsorized(excess_sums(problem(NOISE), wild)) == 0


def test_the_gradient_of_the_evidence_is_that_of_its_definition(x64):
    z, rng = Z[:300, :3].astype(float), np.random.default_rng(1)
    label, multiplier, weight = np.sin(z[:, 0]) + NOISE[:300], *rng.uniform(0.5, 2, (2, 300))
    rows = sample(Problem(z, label, multiplier, weight, 0 * label), Columns(z, z.any(0)), 300)
    mixing = np.triu(rng.normal(size=(5, 5))) + 3 * np.eye(5)
    kernel = Kernel(np.array(3.0), *rng.uniform(0.3, 1, (2, 3)), z[:5], mixing)

    def loss(kernel):
        root = weight**0.5
        features = kernel(z) * (root * multiplier)[:, None]
        covariance = features @ features.T + np.eye(300)
        square = (root * label) @ jax.numpy.linalg.solve(covariance, root * label)
        return (jax.numpy.linalg.slogdet(covariance)[1] + weight.sum() * jax.numpy.log(square)) / 2

    found, wanted = jax.jit(evidence_gradient)(kernel, rows), jax.jit(jax.grad(loss))(kernel)
    for part in ("slopes", "rates", "mixing"):
        np.testing.assert_allclose(getattr(found, part), getattr(wanted, part), rtol=1e-5)
