"""Shapley values, against their definition."""

import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from tests.helpers import build, campaign, warns


def model_of(function, columns):
    encoding = ju.Encoding(tuple(f"x{i}" for i in range(columns)), (0, 1))
    basis = ju.concatenate(lambda x: function(x)[:, None])
    return ju.Model(basis, jnp.ones(1), 0, encoding)


def rough(x):
    return x[:, 0] * x[:, 1] * (x[:, 2] > 0) + jnp.sin(x[:, 3] + x[:, 4]) + x[:, 5] ** 2


def by_definition(predict, rows, background):
    """The mean, over every order of a frame's columns, of what each adds to those before it."""
    pairs, worth = rows.merge(background, "cross", suffixes=("", "'")), {}
    found = pd.DataFrame(0.0, range(len(rows)), rows.columns)
    orders = [*itertools.permutations(rows.columns)]

    def value(own):
        if (own := frozenset(own)) not in worth:
            mixed = pd.DataFrame({c: pairs[c if c in own else c + "'"] for c in rows.columns})
            worth[own] = np.asarray(predict(mixed), float).reshape(len(rows), -1).mean(axis=1)
        return worth[own]

    return np.column_stack(
        [
            sum(value(o[: o.index(c) + 1]) - value(o[: o.index(c)]) for o in orders) / len(orders)
            for c in found
        ]
    )


def normal(rows, columns, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, columns))
    return pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)])


def test_six_columns_agree_with_the_definition():
    model, x, others = model_of(rough, 6), normal(20, 6), normal(7, 6, seed=1)
    for background in (None, others):
        why = ju.explain(model, x, background=background)
        wanted = by_definition(
            lambda rows: rough(rows.to_numpy()), x, x if background is None else others
        )
        np.testing.assert_allclose(why.values, wanted, atol=1e-5)
        np.testing.assert_allclose(
            why.base + why.values.sum(axis=1), rough(x.to_numpy()), atol=1e-5
        )
        assert why.is_exact


@pytest.mark.slow
def test_a_category_and_a_column_with_blanks_count_as_one_column_each(key):
    def change(d, rng):
        return d.assign(plan=rng.choice(["$a$", "_b", "c"], len(d)), c=d.c.where(d.a < 1))

    sales, ads = campaign(uplift=lambda d: d.a * (d.plan == "c"), change=change)
    data = build(sales, ads)
    model, x = (
        ju.fit_minimax(data, ju.gaussian_basis(key, data, 20)),
        sales[["a", "b", "c", "plan"]][:15],
    )
    why = ju.explain(model, sales[:15])
    assert why.names == ("a", "b", "c", "plan")
    wanted = by_definition(lambda rows: ju.predict(model, rows), x, x)
    np.testing.assert_allclose(why.values, wanted, atol=1e-5)

    row = int(x.c.isna().argmax())
    ax = ju.plot_explanation(why, row=row)
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert {"c = (empty)", f"plan = {x.plan[row]}"} < {*labels}
    end = ax.patches[-1].get_x() + ax.patches[-1].get_width()
    assert end == pytest.approx(float(ju.predict(model, x)[row]), abs=1e-5)
    swarm = ju.plot_explanation(why)
    assert [text.get_text() for text in swarm.get_yticklabels()] == why.table()["column"]
    np.testing.assert_allclose(
        swarm.collections[0].get_offsets()[:, 0], why.values[:, why.order()[0]]
    )
    with pytest.raises(ValueError, match="position among 15 rows"):
        ju.plot_explanation(why, row=15)


@pytest.mark.slow
def test_sampled_values_add_up_repeat_and_are_near_the_exact_ones():
    x, model = normal(1000, 20), model_of(rough, 20)
    why = ju.explain(model, x)
    assert not why.is_exact
    predicted = np.asarray(ju.predict(model, x))
    np.testing.assert_allclose(why.base + why.values.sum(axis=1), predicted, atol=1e-5)
    assert why.base == pytest.approx(predicted.mean(), abs=1e-5)
    np.testing.assert_allclose(why.values[:, 6:], 0, atol=1e-6)
    np.testing.assert_allclose(why.values[:, 5], x.x5**2 - np.mean(x.x5**2), atol=1e-4)
    exact = ju.explain(model_of(rough, 6), x.iloc[:40, :6], background=x.iloc[:, :6]).values
    # A random sample of 32 rows would leave about twice this.
    assert np.std(why.values[:40, :6] - exact) < exact[:, :5].std() / 32**0.5
    one, again = (ju.explain(model, x[:1], background=x) for _ in range(2))
    np.testing.assert_array_equal(one.values, again.values)
    few = ju.explain(model, x[:40], background=x)
    np.testing.assert_allclose(one.values, few.values[:1], atol=1e-4)
    assert np.std(few.values[:, :6] - exact) < np.std(why.values[:40, :6] - exact)


def test_several_treatments_get_one_each(key, arms):
    model, x = ju.fit(key, arms[1]), arms[0].x_test[:10]
    found, predicted = ju.explain(model, x), np.asarray(ju.predict(model, x))
    assert list(found) == ["call", "card"]
    for why, wanted in zip(found.values(), predicted.T, strict=True):
        np.testing.assert_allclose(why.base + why.values.sum(axis=1), wanted, atol=1e-4)


def test_too_few_rows_are_named():
    with warns("Pass other rows as background="):
        ju.explain(model_of(rough, 6), normal(1, 6))
    with pytest.raises(ValueError, match="x has no rows"):
        ju.explain(model_of(rough, 6), normal(0, 6))
