"""A pass gives the same sums in NumPy, in blocks of a compiled kernel, and in a trace."""

import jax
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.numerics import passes
from jaxuplift.numerics.groups import (
    by_group,
    group_forms,
    group_grams,
    group_lines,
    group_products,
)
from jaxuplift.numerics.linalg import dot
from tests.helpers import relative, study


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "traced"])
@pytest.mark.parametrize(("rows", "groups"), [(700, 3), (70_001, 3), (70_001, 40)])
def test_each_pass_is_its_definition(wrap, rows, groups):
    rng = np.random.default_rng(0)
    x, weight, group = rng.normal(size=(rows, 4)), rng.random(rows), rng.integers(groups, size=rows)
    matrices, member = rng.normal(size=(groups, 4, 4)), np.eye(groups)[group]

    def results(x, weight, group, matrices):
        return (
            group_grams(x, weight, group, groups),
            group_products(x[:, :2], x, group, groups),
            group_lines(matrices, (x, group)),
            group_forms(matrices, (x, group)),
            by_group(lambda x, weight: dot(weight, x), x, weight, group, groups),
        )

    wanted = (
        np.einsum("rg,r,ri,rj->gij", member, weight, x, x, optimize=True),
        np.einsum("rg,ri,rj->gij", member, x[:, :2], x, optimize=True),
        np.einsum("rij,rj->ri", matrices[group], x),
        np.einsum("ri,rij,rj->r", x, matrices[group], x),
        (member.T * weight) @ x,
    )
    for found, right in zip(wrap(results)(x, weight, group, matrices), wanted, strict=True):
        assert relative(found, right) < 1e-5


def test_a_long_sum_may_be_smaller_than_float32_can_hold():
    ones, group = np.ones((70_000, 1)), np.zeros(70_000, int)
    assert group_products(1e-60 * ones, ones, group, 1) / 1e-60 == pytest.approx(70_000)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_kernels_of_a_long_table_give_a_short_ones_answers(key, monkeypatch, unit):
    draw = study("arms", populations=10, rows=(3000, 6000)).draw(0)
    (x, y, k), (x_t, t, k_t) = draw[:2]
    data = ju.separate_labels((x, y / unit, k), (x_t, t * unit, k_t), dose=True)

    def answers():
        fitted = ju.cross_fit(key, data)
        assert fitted.fitted.residualized.rates.model.own is not None
        return np.array([e[:2] for e in ju.average_uplift(key, fitted).values()])

    short = answers()
    monkeypatch.setattr(passes, "_is_short", lambda rows: False)
    assert np.abs((answers() - short) / short[:, 1:]).max() < 0.03
