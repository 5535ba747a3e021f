"""Many columns or levels in which the populations differ. The uplift is 1."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.learner import confounding
from jaxuplift.minimax.scaling import fit_scaler
from jaxuplift.reading.unloaded import sampling
from jaxuplift.stages.fit import residualized_outcomes
from tests.helpers import covers, standard_errors_from, unloaded

pytestmark = pytest.mark.filterwarnings("ignore:On .* of the outcome rows:jaxuplift.UpliftWarning")


def stores(seed, levels=150, rows=1500, on_t=0.0, read=lambda frame: frame, **options):
    """A store's usual sales also decide its mix of populations, and may move t."""
    rng = np.random.default_rng(seed)
    usual = rng.normal(size=levels)

    def table():
        store = rng.integers(levels, size=rows)
        k = 1 * (rng.logistic(size=rows) < usual[store])
        t = 1 * (rng.random(rows) < 0.2 + 0.6 * k + on_t * np.tanh(usual[store]))
        y = usual[store] + t + rng.normal(0, 0.5, rows)
        return pd.DataFrame({"store": [f"s{i}" for i in store], "k": k, "t": t, "y": y})

    tables = table().drop(columns="t"), table().drop(columns="y")
    return ju.from_frames(*map(read, tables), "y", "t", "k", **options)


def weak(seed, width=120, rows=1200, apart=0.09, on_t=0.0):
    rng, k = np.random.default_rng(seed), np.arange(rows) % 2
    x, other = rng.normal(size=(2, rows, width)) + apart * (k[:, None] - 0.5)
    t, seen = (rng.random(rows) < 0.2 + 0.6 * k + on_t * np.tanh(z.sum(1) / 10) for z in (x, other))
    y = 0.06 * x.sum(axis=1) + t + rng.normal(0, 0.5, rows)
    return ju.separate_labels((x, y, k), (other, seen, k))


@pytest.mark.parametrize("design", [stores, weak])
def test_the_average_is_the_textbooks(key, design):
    found = ju.diagnose(key, design(0, on_t=0.15))
    assert abs(found.average.value - found.two_stage.value) < 0.6 * found.two_stage.std_error
    assert found.average.std_error == pytest.approx(found.two_stage.std_error, rel=0.2)


@pytest.mark.release
@pytest.mark.parametrize("on_t", [0, 0.15])
@pytest.mark.parametrize("design", [stores, weak])
def test_the_line_leaves_no_bias_where_the_learner_alone_does(key, monkeypatch, design, on_t):
    def averages(count):
        return [ju.average_uplift(key, design(seed, on_t=on_t)) for seed in range(count)]

    found = averages(40)
    assert abs(standard_errors_from([one.value for one in found], 1)) < 3
    assert sum(covers(one, 1) for one in found) >= 34
    monkeypatch.setattr(confounding, "_FEW_COLUMNS", 10_000)
    assert standard_errors_from([one.value for one in averages(40)], 1) > 3


@pytest.mark.release
def test_random_populations_seldom_pay_for_a_line(key):
    spent = [
        residualized_outcomes(key, weak(seed, apart=0)).confounding.spent for seed in range(40)
    ]
    assert np.count_nonzero(spent) <= 7


def test_rows_that_were_assigned_by_lot_get_no_line(key):
    assert residualized_outcomes(key, stores(0)).confounding.spent > 0
    assert residualized_outcomes(key, stores(0, assigned="rows")).confounding.spent == 0


@pytest.mark.slow
def test_columns_that_are_too_many_for_a_line_widen_the_interval_by_their_bias(key):
    found = ju.average_uplift(key, weak(0, width=400, rows=400))
    assert covers(found, 1)
    assert found.value > 1.4  # which is four times the error of 400 rows with no columns


@pytest.mark.slow
def test_the_samples_line_serves_a_table_that_is_not_loaded(key, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 2000)
    found = ju.average_uplift(key, stores(0, rows=8000, read=unloaded))
    wanted = ju.average_uplift(key, stores(0, rows=8000))
    assert abs(found.value - wanted.value) < 2 * wanted.std_error


@pytest.mark.release
def test_the_line_is_the_same_under_jit(key):
    data = weak(0, width=48, rows=600, apart=0.2)
    x = data.outcomes.x[:50]
    plain, traced = ju.fit(key, data), jax.jit(ju.fit)(key, data)
    np.testing.assert_allclose(ju.predict(traced, x), ju.predict(plain, x), atol=0.03)


def test_a_level_that_the_scalers_sample_lacks_still_varies():
    x = np.eye(3000, dtype=np.float32)[:, :400]
    scaler = fit_scaler(x, np.ones(3000))
    assert np.all(np.asarray(scaler(np.pad(x, ((0, 0), (0, 112)))))[:400].diagonal() > 1)


def in_thin_strata(seed):
    """Five rows to a level. The first column marks whole levels."""
    data, level = weak(seed, width=60, rows=2000, apart=0), np.arange(2000) // 5
    tables = [(np.c_[level % 7 == 0, t.x], t.label, t.population) for t in data.both()]
    return ju.separate_labels(*tables, strata=(level, level))


@pytest.mark.slow
def test_thin_strata_get_no_slopes_from_their_own_rows(key):
    """The baseline must not follow the lever, which would pass for uplift."""

    def taken(seed):
        data = in_thin_strata(seed)
        rows = residualized_outcomes(key, data).rows
        y, lever = np.asarray(data.outcomes.label), rows.lever.value[:, 0]
        x = np.asarray(data.outcomes.x)[:, 1:]
        return lever @ (rows.label - y + 0.06 * x.sum(axis=1)) / (lever @ lever)

    assert abs(np.mean([taken(seed) for seed in range(4)])) < 0.04
