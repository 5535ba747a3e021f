import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.speed.timing import compilations
from jaxuplift import reference
from tests.helpers import assert_like_the_reference, relative, tables

OUTCOMES, TREATMENTS = tables()
CENTERS = OUTCOMES[0][:20]


def test_the_reference_is_the_definition():
    basis = reference.gaussian(CENTERS, 2.0)
    A, b, C = 0, 0, 0
    for table in (OUTCOMES, TREATMENTS):
        for x, label, k, weight in zip(*table, strict=True):
            phi = np.exp(-np.sum((x - CENTERS) ** 2, axis=1) / 4)
            r, s = weight / (2 * table[3][table[2] == k].sum()), 1 - 2 * k
            C += r * np.outer(phi, phi) / 2
            A += r * s * (2 * label - 1) * np.outer(phi, phi) * (table is TREATMENTS)
            b += r * s * label * phi * (table is OUTCOMES)
    for found, wanted in zip(
        reference.moments(OUTCOMES, TREATMENTS, basis), (A, b, C), strict=True
    ):
        assert relative(found, wanted) < 1e-12


@pytest.mark.parametrize("rows", [(700, 500), (70_001, 90_003)])
@pytest.mark.parametrize("own_critic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_moments_and_solution_match_the_reference(x64, rows, own_critic):
    both = tables(rows=rows)
    shapes = [(CENTERS, np.array([2.0, 3.0, 1.5]))] + [(OUTCOMES[0][20:50], 2.0)] * own_critic
    found = ju.moments(ju.separate_labels(*both), *(ju.GaussianBasis(*s) for s in shapes))
    wanted = reference.moments(*both, *(reference.gaussian(*s) for s in shapes))
    assert_like_the_reference(found, wanted)


def test_a_weight_of_two_is_a_repeated_row():
    twice = np.r_[np.arange(700), np.arange(100)]
    repeated = ju.separate_labels([part[twice] for part in OUTCOMES[:3]], TREATMENTS)
    weighted = ju.separate_labels((*OUTCOMES[:3], np.bincount(twice)), TREATMENTS)
    first, second = (ju.moments(data, ju.LinearBasis()) for data in (repeated, weighted))
    assert max(relative(first.b, second.b), relative(first.C, second.C)) < 1e-5


def test_float32_stays_accurate_over_many_merges():
    once = ju.moments(ju.separate_labels(OUTCOMES, TREATMENTS), ju.LinearBasis())
    total = jax.lax.fori_loop(0, 100_000, lambda _, total: ju.merge(total, once), once)
    naive = np.cumsum(np.full(100_000, once.C[0, 0]), dtype=np.float32)[-1] / 100_000
    assert relative(total.C, once.C) < 1e-6 < 1e-5 < relative(naive, once.C[0, 0])


def test_different_moments_refuse_to_merge():
    def moments(bandwidth=2.0, shift=0):
        data = ju.separate_labels((*OUTCOMES[:2], OUTCOMES[2] + shift))
        return ju.moments(data, ju.GaussianBasis(CENTERS, bandwidth))

    with pytest.raises(ValueError, match="different bases"):
        ju.merge(moments(), moments(bandwidth=2.1))
    with pytest.raises(ValueError, match="populations"):
        ju.merge(moments(), moments(shift=1))
    with pytest.raises(ValueError, match="no treatments"):
        ju.fit_minimax(moments())


def loss(inputs):
    y, t, weight, centers, bandwidth, ridges = inputs
    data = ju.separate_labels(
        (OUTCOMES[0], y, OUTCOMES[2]), (TREATMENTS[0], t, TREATMENTS[2], weight)
    )
    model = ju.fit_minimax(data, ju.GaussianBasis(centers, bandwidth), *ridges)
    return jnp.sum(ju.predict(model, CENTERS) ** 2)


INPUTS = [OUTCOMES[1], TREATMENTS[1], TREATMENTS[3], CENTERS, np.array(2.0), np.array([0.01, 0.02])]


def test_gradients_match_finite_differences(x64):
    gradients, value = jax.jit(jax.grad(loss))(INPUTS), jax.jit(loss)
    rng = np.random.default_rng(0)
    for i, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        up, down = ([*INPUTS[:i], INPUTS[i] + s, *INPUTS[i + 1 :]] for s in (step, -step))
        assert relative(np.sum(gradient * step), (value(up) - value(down)) / 2) < 1e-5


@pytest.mark.slow
def test_vmap_of_grad_is_a_loop(x64):
    def slope(bandwidth):
        return jax.grad(lambda b: loss([*INPUTS[:4], b, INPUTS[5]]))(bandwidth)

    grid = jnp.array([1.0, 3.0])
    assert relative(jax.jit(jax.vmap(slope))(grid), np.array([*map(jax.jit(slope), grid)])) < 1e-8


@pytest.mark.slow
def test_no_matrix_of_rows_by_features_is_whole():
    def fitted(x, y, k, centers):
        data = ju.separate_labels((x, y, k), (x, y > 0, k))
        return ju.predict(ju.fit_minimax(data, ju.GaussianBasis(centers, 2.0)), x).sum()

    rows, size = 1_000_000, 200
    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in ((rows, 3), (rows,), (rows,), (size, 3))]
    program = jax.jit(jax.value_and_grad(fitted, (1, 3))).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * size * 4 / 5


def test_new_values_compile_nothing():
    def run(seed):
        basis = ju.GaussianBasis(CENTERS + seed / 10, 2.0 + seed)
        ju.predict(
            ju.fit_minimax(ju.separate_labels(*tables(seed)), basis, 0.01 + seed / 100), CENTERS
        )

    run(0)
    with compilations() as seen:
        run(1)
        assert seen == []
        jax.jit(lambda v: v + 1)(0)
        assert len(seen) == 1
