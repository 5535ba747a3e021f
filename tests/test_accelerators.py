"""The kernels lower for an accelerator at full precision, and its own code paths run on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.data import checks
from jaxuplift.numerics.groups import add_group_sums, group_sums
from jaxuplift.numerics.passes import row_sums
from tests.helpers import relative, tables


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The library picks the size of its blocks while tracing, and JAX keeps what it has traced."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision("tensorfloat32"):  # which also sets these traces apart
        yield


def closed_form(key, data):
    return ju.predict(ju.fit_minimax(data, ju.gaussian_basis(key, data, 32)), data.outcomes.x)


def bounded(key, data):
    return ju.fit_minimax(data, ju.fourier_basis(key, data, 32), bounds=(-1, 1)).alpha


def automatic(key, data):
    return ju.predict_interval(ju.fit(key, data), data.outcomes.x)


def swept(key, data):
    return ju.sweep(key, data, ju.gaussian_basis(key, data, 32)).loss


@pytest.mark.parametrize(
    "kernel",
    [closed_form, bounded, *(pytest.param(k, marks=pytest.mark.slow) for k in (automatic, swept))],
)
def test_kernels_lower_for_cuda_and_tpu(key, kernel, as_on_a_gpu):
    function = jax.jit(lambda *both: kernel(key, ju.separate_labels(*both)))
    text = jax.export.export(function, platforms=["cuda", "tpu"])(*tables(columns=20)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert not re.search(r"[<x]f64>", text)


def test_the_platform_that_runs_a_grid_decides_whether_it_is_factorised_as_one_batch():
    def grid(both, ridges):
        moments = ju.moments(ju.separate_labels(*both), ju.LinearBasis())
        return jax.vmap(ju.solve, (None, 0, 0))(moments, ridges, ridges).alpha

    tpu, cpu = (
        jax.export.export(jax.jit(grid), platforms=[name])(tables(), np.ones(7)).mlir_module()
        for name in ("tpu", "cpu")
    )
    assert re.search(r"stablehlo.cholesky.*tensor<7x3x3xf32>", tpu)
    assert "potrf" in cpu
    assert not re.search(r"(potrf|trsm).*tensor<7x", cpu)


def test_an_accelerator_sums_by_group_with_no_scatter(as_on_a_gpu):
    rng = np.random.default_rng(0)
    values, group = rng.normal(size=(500, 2, 3)), rng.integers(7, size=500)
    wanted = np.zeros((12, 2, 3))
    np.add.at(wanted, 3 + group, values)

    def sums(values, group):
        added = add_group_sums(jax.numpy.ones(wanted.shape), 3, values, group, 8)
        return group_sums(values, group, 8), added

    alone, added = jax.jit(sums)(values, group)
    np.testing.assert_allclose(alone, wanted[3:11], atol=1e-4)
    np.testing.assert_allclose(added, 1 + wanted, atol=1e-4)
    assert "stablehlo.scatter" not in jax.jit(sums).lower(values, group).as_text()


def test_predict_leaves_sound_rows_on_an_accelerator(draw, model, request, monkeypatch):
    x, wanted = jnp.asarray(draw.x_test, float), ju.predict(model, draw.x_test)
    request.getfixturevalue("as_on_a_gpu")
    with pytest.raises(ValueError, match=r"NaN.*first at row 3"):
        ju.predict(model, x.at[3, 0].set(np.nan))
    with pytest.warns(ju.UpliftWarning, match=r"1 row.* far outside"):
        ju.predict(model, x.at[3, 0].set(1e3))
    monkeypatch.setattr(checks, "as_array", None)  # by which values come to the host
    monkeypatch.setattr(np, "concatenate", None)  # and by which blocks are joined there
    found = ju.predict(model, x)
    monkeypatch.undo()
    assert relative(found, np.asarray(wanted)) < 1e-5


@pytest.mark.parametrize("rows", [1000, 40_000])
def test_an_accelerator_sums_long_blocks_and_counts_each_row_once(as_on_a_gpu, rows):
    @row_sums()
    def total(_, values, weight):
        return weight @ values, jnp.ones(())

    values, weight = np.arange(rows) % 7.0, np.ones(rows)
    for function in total, jax.jit(total):
        found, steps = function(None, values, weight)
        assert (found, steps) == (values.sum(), 1 + (rows > 2**15))
