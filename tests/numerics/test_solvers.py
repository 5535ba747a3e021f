import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import solve_triangular

import jaxuplift as ju
from jaxuplift.numerics.solvers import cholesky, unwhiten, whiten
from tests.helpers import ROOT, relative


def ours(matrix, right):
    factor = cholesky(matrix)
    return jnp.sum(jnp.sin(unwhiten(factor, whiten(factor, right) ** 2))) + jnp.sum(factor**3)


def plain(matrix, right):
    factor = jnp.linalg.cholesky(matrix)
    white = solve_triangular(factor, right, lower=True)
    return jnp.sum(jnp.sin(solve_triangular(factor.T, white**2))) + jnp.sum(factor**3)


@pytest.mark.parametrize("shape", [(4, 2), pytest.param((4,), marks=pytest.mark.slow)])
def test_solves_and_their_derivatives_are_those_of_jax(x64, shape):
    rng = np.random.default_rng(0)
    roots, rights = (jnp.asarray(rng.normal(size=(3, *size))) for size in ((4, 9), shape))
    matrices = roots @ roots.swapaxes(1, 2)

    def everything(function):
        grid = jax.vmap(jax.vmap(function, (0, None)), (None, 0))
        slopes = jax.grad(lambda *both: grid(*both).sum(), (0, 1))(matrices, rights)
        paired = jax.vmap(jax.value_and_grad(function))(matrices, rights)
        return jax.tree.leaves((slopes, paired, jax.hessian(function)(matrices[0], rights[0])))

    for found, wanted in zip(
        *jax.jit(lambda: (everything(ours), everything(plain)))(), strict=True
    ):
        assert relative(found, wanted) < 1e-10


def batched_lapack_calls(function, *args):
    text = jax.jit(function).lower(*args).as_text()
    calls = re.findall(r"@lapack_(?!.gtsv)\w+\(.* : \(tensor<([\dx]+)xf", text)
    assert calls
    return [shape for shape in calls if shape.count("x") > 1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators keep their batches")
@pytest.mark.slow
def test_no_batch_reaches_lapack_where_two_at_once_deadlock(key, data):
    moments = ju.moments(data, ju.gaussian_basis(key, data, 20))
    slope = jax.grad(lambda f, g: ju.solve(moments, f, g).beta.sum(), (0, 1))
    grid, ridges = jax.vmap(jax.vmap(slope, (0, None)), (None, 0)), jnp.array([0.1, 0.01])
    assert not batched_lapack_calls(grid, ridges, ridges)
    assert batched_lapack_calls(jax.vmap(jnp.linalg.cholesky), jnp.ones((2, 3, 3)))

    factorising = re.compile(r"(jnp|lax|scipy)\.linalg(?!\.norm)")
    sources = (ROOT / "jaxuplift").rglob("*.py")
    assert [p.name for p in sources if factorising.search(p.read_text("utf-8"))] == ["solvers.py"]
