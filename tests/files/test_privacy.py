"""No saved file holds one person's value or level."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.reading.unloaded import sampling
from tests.helpers import covers, unloaded, warns

ROWS = 1500


def table(seed):
    rng, k = np.random.default_rng(seed), np.arange(ROWS) % 2
    t, income = 1 * (rng.random(ROWS) < 0.2 + 0.6 * k), rng.lognormal(10, 0.5, ROWS)
    columns = {"income": income, "job": rng.choice(["clerk", "nurse"], ROWS), "bonus": np.nan}
    found = pd.DataFrame(columns | {"k": k, "t": t, "y": t + rng.normal(size=ROWS)})
    found.loc[5, ["income", "job", "bonus"]] = 987_654, "archbishop", 4321.5
    return found.assign(debt=np.where(found.index == 9, 7654.25, 0))


SALES, ADS = table(0).drop(columns="t"), table(1).drop(columns="y")
MAKERS = {
    "fit": ju.fit,
    "policy": lambda key, data: ju.choose_policy(ju.fit(key, data), SALES, 1.0),
    "basis": ju.gaussian_basis,
    "moments": lambda key, data: ju.moments(data, ju.gaussian_basis(key, data, 10)),
    "closed form": lambda key, data: ju.fit_minimax(data, ju.gaussian_basis(key, data, 10)),
    "rates": ju.fit_rates,
    "network": lambda key, data: ju.fit_saddle(key, data, steps=2),
}


def saved(value, folder):
    """The file's header, and all its numbers."""
    ju.save(folder / "file.npz", value)
    arrays = dict(np.load(folder / "file.npz"))
    header = arrays.pop("header").tobytes().decode()
    return header, np.concatenate([array.ravel().astype(np.float32) for array in arrays.values()])


@pytest.mark.filterwarnings("ignore::jaxuplift.UpliftWarning")
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k == "network")) for k in MAKERS]
)
def test_a_file_holds_nobodys_value_or_level(key, tmp_path, kind):
    value = MAKERS[kind](key, ju.from_frames(SALES, ADS, "y", "t", "k"))
    header, numbers = saved(value, tmp_path)
    incomes = np.concatenate([SALES.income, ADS.income])
    assert np.isin(incomes.astype(np.float32), numbers).sum() <= 2  # which chance may give
    assert not np.isin([987_654, 4321.5, 7654.25], numbers).any()
    assert not any(text in header for text in ("archbishop", "4321", f"{np.median(incomes):.4f}"))


@pytest.mark.parametrize("kind", ["fit", "closed form"])
def test_a_loaded_model_predicts_the_same_for_a_rare_level_with_no_warning(key, tmp_path, kind):
    data = ju.from_frames(SALES, ADS, "y", "t", "k")
    ju.save(tmp_path / "model.npz", model := MAKERS[kind](key, data))
    loaded = ju.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(ju.predict(loaded, SALES), ju.predict(model, SALES))
    np.testing.assert_array_equal(ju.predict(loaded, data.outcomes.x), ju.predict(model, SALES))


def test_a_rare_level_gets_no_coefficient_and_two_parties_still_merge(tmp_path):
    roles = {"population": "k", "features": ["job"]}
    ours = ju.moments(ju.from_frames(SALES, None, "y", **roles), ju.LinearBasis())
    ju.save(tmp_path / "moments.npz", ours)
    sent = ju.load(tmp_path / "moments.npz")
    theirs = ju.from_frames(None, ADS, treatment="t", encoding=sent.encoding, **roles)
    for own in (ours, sent):
        model = ju.fit_minimax(ju.merge(own, ju.moments(theirs, sent.basis)))
        assert model.alpha[0] == 0  # the archbishop's
        np.testing.assert_allclose(model.alpha[1:], 1, atol=0.4)


def test_moments_of_a_population_of_a_few_rows_are_not_saved(tmp_path):
    sales = SALES.assign(k=SALES.k.mask(SALES.index < 3, 2))
    data = ju.from_frames(sales, None, "y", population="k", features=["income"])
    with pytest.raises(ValueError, match=r"\[2\] have under 20 rows.*residualize"):
        ju.save(tmp_path / "moments.npz", ju.moments(data, ju.LinearBasis()))


def test_a_centre_is_the_mean_of_the_twenty_rows_nearest_to_one(key):
    x = np.repeat(10.0 * np.arange(30), 20) + np.random.default_rng(0).random(600)
    data = ju.separate_labels((x, x, np.arange(600) % 2))
    centres, means = ju.gaussian_basis(key, data, 8).centers, x.reshape(30, 20).mean(axis=1)
    assert np.abs(np.asarray(centres) - means[None]).min(axis=1).max() < 1e-3


def with_an_island(frame):
    return frame.assign(k=np.where(frame.index < 9, "island", frame.k.astype(str)))


def test_a_small_population_leaves_the_rates_and_the_target(key, tmp_path):
    ads = with_an_island(ADS).assign(t=np.where(ADS.index < 9, 37, ADS.t))
    with warns(r"0\.6% of the treatment rows are left out.*island"):
        data = ju.from_frames(None, ads, treatment="t", population="k", features=[], dose=True)
        header, numbers = saved(ju.fit_rates(key, data), tmp_path)
    assert "island" not in header
    assert not np.isclose(numbers, 37).any()
    with warns(r"'island'.*dropped"):
        rates = ju.load(tmp_path / "file.npz")
        found = ju.average_uplift(
            key, ju.from_frames(with_an_island(SALES), rates, "y", population="k")
        )
    assert covers(found, 1)
    assert (found.target, found.share) == ("trimmed rows", pytest.approx(1 - 9 / ROWS))


def test_rates_of_mostly_small_populations_serve_in_memory_but_are_not_saved(key, tmp_path):
    sales, ads = (own.assign(k=own.index % 300) for own in (SALES, ADS))
    rates = ju.fit_rates(key, ju.from_frames(None, ads, treatment="t", population="k", features=[]))
    assert covers(ju.average_uplift(key, ju.from_frames(sales, rates, "y", population="k")), 1)
    with pytest.raises(ValueError, match="could expose a person"):
        ju.save(tmp_path / "rates.npz", rates)
    assert not list(tmp_path.iterdir())


def clinics(frame, count):
    found = frame.assign(clinic=(frame.index // 2 % count).astype(str))
    found.loc[0, "clinic"] = "12 Elm Street"
    return found


@pytest.mark.filterwarnings("ignore::jaxuplift.UpliftWarning")
@pytest.mark.parametrize("count", [5, 60], ids=["crossed", "additive"])
@pytest.mark.parametrize("kind", ["rates", "fit"])
def test_a_rare_level_of_a_stratum_is_not_named(key, tmp_path, kind, count):
    sales, ads = clinics(SALES, count), clinics(ADS, count)
    data = ju.from_frames(sales, ads, "y", "t", "k", [], strata="clinic")
    assert "Elm" not in saved(MAKERS[kind](key, data), tmp_path)[0]
    loaded = ju.load(tmp_path / "file.npz")
    if kind == "rates":
        again = ju.from_frames(sales, loaded, "y", population="k")
    else:
        again = ju.from_frames(sales, ads, "y", "t", "k", encoding=loaded.encoding)
    found, wanted = (ju.average_uplift(key, own) for own in (again, data))
    assert found.value == pytest.approx(wanted.value, abs=wanted.std_error)


def test_rates_refuse_to_pool_levels_in_which_the_populations_differ(key):
    def rates(store):
        ads = ADS[["k", "t"]].assign(store=[f"s{i}" for i in store])
        return ju.fit_rates(key, ju.from_frames(None, ads, treatment="t", population="k"))

    rng = np.random.default_rng(0)
    assert rates(rng.integers(150, size=ROWS)).encoding.names[-1] == "store is other"
    with pytest.raises(ValueError, match=r"differ in 1\d\d levels of column 'store'.*strata="):
        rates(rng.integers(100, size=ROWS) + 50 * ADS.k)


@pytest.mark.slow
def test_a_table_that_is_not_loaded_does_not_tell_of_the_one_person_with_a_level(key, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 1000)

    def rate_of(treated):
        ads = ADS[["job", "k", "t"]].assign(t=ADS.t.mask(ADS.index == 5, treated))
        rates = ju.fit_rates(
            key, ju.from_frames(None, unloaded(ads), treatment="t", population="k")
        )
        data = ju.cross_fit(key, ju.from_frames(SALES, rates, "y", population="k"))
        return data.fitted.rows.rates.own[5, 0]

    assert rate_of(0) == pytest.approx(rate_of(1), abs=0.05)
