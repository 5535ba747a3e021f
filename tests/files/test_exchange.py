"""Two parties, and the one file that passes between them."""

import json

import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import SCENARIOS
from tests.helpers import (
    build,
    campaign,
    finish,
    jit_once,
    labels,
    rmse,
    start_python,
    study,
    textbook_error,
    warns,
    within,
)


def people(d, rng):
    city = rng.choice(["Oslo", "Rome"], len(d)).astype(object)
    city[:5] = "Pitcairn"
    return d.assign(city=city, a=d.a.mask(d.index % 50 == 0))


SALES, ADS = campaign(uplift=lambda d: 1 + d.c, change=people)


@pytest.fixture(scope="module")
def path(key, tmp_path_factory):
    path = tmp_path_factory.mktemp("sent") / "rates.npz"
    ju.save(path, ju.fit_rates(key, build(None, ADS)))
    return path


def test_the_file_gives_the_pooled_answers(key, path):
    data = ju.from_frames(SALES, ju.load(path), outcome="y", population="k")
    found, wanted = (ju.average_uplift(key, d) for d in (data, build(SALES, ADS)))
    assert found.value == pytest.approx(wanted.value, abs=wanted.std_error / 3)
    assert found.std_error == pytest.approx(wanted.std_error, rel=0.05)
    train, holdout = ju.split(key, data)
    model, holdout = ju.fit(key, train), ju.cross_fit(key, holdout)
    assert ju.evaluate(key, model, holdout).auuc_gain.lower > 0
    assert ju.evaluate_policy(key, ju.choose_policy(model, SALES, 1.0), holdout).lower > 0
    assert ju.diagnose(key, holdout).identified


def test_a_file_with_no_features_gives_the_wald_ratio(key):
    rates = ju.fit_rates(key, build(None, ADS[:350], features=[]))
    found = ju.average_uplift(key, ju.from_frames(SALES, rates, "y", population="k"))
    wald = np.diff(SALES.groupby("k").y.mean()) / np.diff(ADS[:350].groupby("k").t.mean())
    assert found.value == pytest.approx(wald[0], rel=0.005)


def test_the_file_holds_nobodys_value_and_no_rare_level(path):
    arrays = dict(np.load(path))
    header = arrays.pop("header").tobytes().decode()
    assert "Oslo" in header
    assert "Pitcairn" not in header
    values = ADS[["a", "b", "c"]].dropna().to_numpy(np.float32)
    held = np.concatenate([array.ravel() for array in arrays.values()]).astype(np.float32)
    # Among so many numbers, a few agree by chance.
    assert np.isin(values, held).sum() < 10
    assert not np.isin([values.min(axis=0), values.max(axis=0)], held).any()
    fills = [
        c["fields"]["fill"]
        for c in json.loads(header)["value"]["fields"]["encoding"]["fields"]["columns"]
    ]
    assert not np.isin(np.float32(fills), values).any()


def test_a_heavy_row_does_not_decide_a_knot(key, tmp_path):
    ads = ADS[:800].assign(w=np.where(ADS.index[:800] % 100 == 1, 20.0, 1.0))
    knots = np.asarray(ju.fit_rates(key, build(None, ads, weight="w")).model.scaler.knots)
    assert not np.isin(ads.b.to_numpy(np.float32), knots).any()
    with warns("not identified"):
        heavy = ads.assign(w=ads.w.mask(ads.index == 1, 200))
        rates = ju.fit_rates(key, build(None, heavy, weight="w"))
    with pytest.raises(ValueError, match=r"could expose a person.*cap their weights"):
        ju.save(tmp_path / "rates.npz", rates)


@pytest.mark.parametrize("rest", [np.nan, 0.0])
def test_the_file_is_the_same_whatever_a_nearly_empty_column_holds(key, rest, tmp_path):
    for value in (41_000.5, 77.25):
        ads = ADS[:800].assign(b=np.where(ADS.index[:800] == 7, value, rest))
        ju.save(tmp_path / f"{value}.npz", ju.fit_rates(key, build(None, ads)))
    np.testing.assert_equal(*(dict(np.load(path)) for path in tmp_path.iterdir()))


def test_the_file_does_not_grow_with_the_rows(key, path, tmp_path):
    ju.save(tmp_path / "fewer.npz", ju.fit_rates(key, build(None, ADS[:1200])))
    assert path.stat().st_size < 1.5 * (tmp_path / "fewer.npz").stat().st_size


@pytest.mark.parametrize("cut_offs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_file_of_twelve_regions_and_two_arms_is_small(key, tmp_path, cut_offs):
    def rules_of_their_own(x, traits):
        is_reached = x[:, [1, 3]] > 3 * traits[:, :2] - 1.5
        return 0.05 + 0.8 * is_reached * (x[:, [2, 2]] * [1, -1] > 0)

    changes = {"rates": rules_of_their_own} if cut_offs else {}
    draw = study("arms", populations=12, rows=(100, 6000), **changes).draw(0)
    ju.save(tmp_path / "r.npz", ju.fit_rates(key, ju.separate_labels(treatments=draw.treatments)))
    assert (tmp_path / "r.npz").stat().st_size < 600_000


def test_printed_rates_give_the_first_stage(path):
    rates = ju.load(path)
    np.testing.assert_allclose(rates.table()["rate"], ADS.groupby("k").t.mean(), rtol=1e-5)
    assert "standard errors" in str(rates)


def test_a_feature_that_the_outcomes_lack_is_an_error_with_its_remedy(path):
    with pytest.raises(ValueError, match=r"'city'.*features="):
        ju.from_frames(SALES.drop(columns="city"), ju.load(path), outcome="y", population="k")


@pytest.mark.slow
def test_moments_of_tables_that_differ_in_x_warn(key, data):
    basis = ju.fourier_basis(key, data, 20)
    ju.fit_minimax(ju.moments(data, basis), adjust=False)
    x, t, k = SCENARIOS["linear"].draw(0).treatments
    moved = ju.separate_labels(SCENARIOS["linear"].draw(0).outcomes, (x + np.eye(5)[0], t, k))
    with warns("differ in their distribution of x"):
        ju.fit_minimax(ju.moments(moved, basis), adjust=False)


PARTY = """
import sys, jax, numpy as np, jaxuplift as ju
key, draw = jax.random.key(0), ju.scenarios.SCENARIOS["shifted"].draw(0)
if sys.argv[1] == "platform":
    ju.save(sys.argv[2], ju.fit_rates(key, ju.separate_labels(treatments=draw.treatments)))
else:
    ju.save(sys.argv[3], ju.fit(key, ju.separate_labels(draw.outcomes, ju.load(sys.argv[2]))))
"""


@pytest.mark.slow
def test_two_processes_share_nothing_but_the_file(key, tmp_path):
    for party in ("platform", "shop"):
        finish(start_python(PARTY, party, tmp_path / "rates.npz", tmp_path / "model.npz"))
    draw = SCENARIOS["shifted"].draw(0)
    pooled = ju.fit(key, labels(draw))
    assert rmse(ju.load(tmp_path / "model.npz"), draw) == pytest.approx(rmse(pooled, draw), rel=0.1)


@pytest.mark.release
def test_rates_of_many_populations_work_under_jit(key, regions):
    draw, _ = regions
    rates = ju.fit_rates(key, ju.separate_labels(treatments=draw.treatments))
    data = ju.separate_labels(draw.outcomes, rates)
    assert within(ju.average_uplift(key, data), draw.average, textbook_error(labels(draw)))
    assert rmse(jit_once(ju.fit)(key, data), draw) == pytest.approx(
        rmse(ju.fit(key, data), draw), rel=0.1
    )


@pytest.mark.parametrize("kind", ["flag", "level", "empty cell"])
def test_a_file_does_not_tell_whether_the_one_person_who_stands_out_was_treated(key, kind):
    ads = ADS[["k", "b", "t"]][:1000].reset_index(drop=True)

    def rate_of(person):
        is_them = ads.index == person
        usual = np.where(ads.index % 3, "basic", "plus")
        column = {
            "flag": is_them,
            "level": np.where(is_them, "vip", usual),
            "empty cell": np.where(is_them, np.nan, 1.0),
        }
        table = ads.assign(mark=column[kind])
        rates = ju.fit_rates(key, build(None, table))
        sales = table.drop(columns="t").assign(y=ads.b)
        return ju.cross_fit(key, build(sales, rates)).fitted.rows.first_stage.unshrunk[person, 0]

    ads.loc[[3, 6], ["k", "b", "t"]] = [[0, 0.0, 0], [0, 0.0, 1]]
    assert rate_of(3) == pytest.approx(rate_of(6), abs=0.01)
