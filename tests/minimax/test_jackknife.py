import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift import reference
from tests.helpers import build, campaign

ROWS = 2000


def wald(data):
    return ju.fit_minimax(data, ju.ConstantBasis()).alpha[0]


def plain_tables(seed=0):
    rng, k = np.random.default_rng(seed), np.arange(ROWS) % 2
    t, other = 1.0 * (rng.random((2, ROWS)) < 0.3 + 0.4 * k)
    return (np.zeros((ROWS, 0)), 3 * t + rng.normal(size=ROWS), k), (np.zeros((ROWS, 0)), other, k)


def test_the_wald_ratio_has_the_textbook_error():
    tables = plain_tables()
    found = ju.jackknife(wald, ju.separate_labels(*tables))
    assert found[:2] == pytest.approx(reference.two_stage(*tables), rel=1e-3)
    assert found.upper - found.value == pytest.approx(1.96 * found.std_error, rel=1e-3)


def test_a_cluster_may_span_the_tables():
    """The same people are in both, so their treatments' noise cancels."""
    (x, y, k), _ = plain_tables()
    tables = (x, y, k), (x, 1.0 * (y > 1.5), k)
    clusters = [np.arange(ROWS) // 10] * 2
    found = ju.jackknife(wald, ju.separate_labels(*tables, clusters=clusters))
    wanted = reference.two_stage(*tables, clusters=clusters)[1]
    assert found.std_error == pytest.approx(wanted * (200 / 199) ** 0.5, rel=1e-3)
    assert found.degrees_of_freedom == 199
    assert found.std_error < 0.5 * reference.two_stage(*tables)[1]


def test_a_report_has_the_error_of_its_rows():
    (_, y, k), (_, t, _) = tables = plain_tables()
    report = pd.DataFrame({"k": [0, 1], "saw": np.bincount(k, t), "people": np.bincount(k)})
    data = ju.from_frames(
        pd.DataFrame({"y": y, "k": k}), ju.cells(report, "saw", "people"), "y", population="k"
    )
    assert ju.jackknife(wald, data)[:2] == pytest.approx(reference.two_stage(*tables), rel=0.01)


def test_an_array_under_jit_and_vmap():
    def statistic(data):
        y = data.outcomes.label
        return jnp.average(jnp.stack([y, y**2]), axis=1, weights=data.outcomes.weight)[None]

    each = [ju.separate_labels(*plain_tables(seed)) for seed in range(3)]
    stack = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
    found = jax.jit(jax.vmap(lambda data: ju.jackknife(statistic, data)))(stack)
    y = np.asarray(stack.outcomes.label)
    wanted = np.std([y, y**2], axis=2).T[:, None] / ROWS**0.5
    np.testing.assert_allclose(found.std_error, wanted, rtol=1e-3)
    assert len(found.table()["value"]) == 6
    assert repr(found).startswith("Estimate(value=")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_statistic_with_no_gradient_is_refused(wrap):
    data = ju.separate_labels(*plain_tables())
    for statistic in (lambda data: data.outcomes.label.mean(), lambda data: wald(data) > 2):
        with pytest.raises(ValueError, match="does not move with the rows' weights"):
            wrap(lambda data, statistic=statistic: ju.jackknife(statistic, data))(data)


def test_data_whose_treatment_side_is_fixed_are_refused(key):
    sales, ads = campaign(count=3, rates=lambda d: 0.2 + 0.3 * d.k)
    data = build(sales, ads)
    for fixed in (ju.residualize(key, data), ju.cross_fit(key, data)):
        with pytest.raises(ValueError, match="fixed in the lever"):
            ju.jackknife(wald, fixed)
    with pytest.raises(ValueError, match="Fitted rates have no rows"):
        ju.jackknife(wald, ju.from_frames(sales, ju.fit_rates(key, data), "y", population="k"))
