"""What small strata would take from the uplift's shape, its error and the populations' effects."""

import numpy as np
import pytest
from scipy import stats

import jaxuplift as ju
from tests.helpers import courts, courts_reference, within, within_courts


@pytest.mark.slow
def test_small_strata_take_no_part_of_the_uplifts_shape(key):
    """With two outcome rows to a stratum, its mean holds half of each."""
    tables = courts(0, (2500, 2), (5000, 100_000), gap=0.33, uplift=lambda d: 4 * d.a)
    model = ju.fit(key, within_courts(*tables))
    assert np.diff(ju.predict(model, [[-1.0], [1.0]]))[0] / 2 == pytest.approx(4, abs=0.4)


def test_pairs_have_the_error_of_their_differences(key):
    outcomes, _ = courts(0, (2000, 2), (4000, 10), gap=0.3, uplift=lambda d: 0)
    report = ju.cells(outcomes[["k", "court", "rate"]], rate="rate")
    roles = {"population": "k", "features": [], "strata": "court"}
    data = ju.cross_fit(key, ju.from_frames(outcomes[["k", "court", "y"]], report, "y", **roles))
    differences = outcomes.pivot(index="court", columns="seat", values="y").diff(axis=1)[1] / 0.6
    found = ju.average_uplift(key, data)
    assert found.value == pytest.approx(differences.mean(), abs=0.01)
    assert found.std_error == pytest.approx(differences.sem(), rel=0.05)
    lower, upper = ju.predict_interval(ju.fit(key, data), np.zeros((1, 0)))
    assert (upper - lower)[0] / 3.92 == pytest.approx(differences.sem(), rel=0.05)


def test_the_strata_use_up_degrees_of_freedom_in_the_agreement(key):
    data = within_courts(*courts(0, (150, 3), (9000, 27_000)))
    effects = ju.cross_fit(key, data).fitted.own_effects
    assert effects.freedom == 450 - 150 - 1
    assert 0.001 < stats.chi2.sf(effects.statistic, effects.freedom) < 0.999


@pytest.mark.parametrize("moved", [0, 0.05])
def test_the_spread_of_own_effects_is_found_within_strata(key, moved):
    """A few rows in another court make the stratum one that cuts across the populations."""
    rng, tables = np.random.default_rng(0), courts(0, (150, 2), (18_000, 18_000), own=0.4)
    for table in tables:
        away = rng.random(len(table)) < moved
        table["court"] = np.where(away, rng.integers(150, size=len(table)), table.court)
    tables[0]["y"] -= 12 * tables[0].groupby(tables[0].k // 2).rate.transform("mean")
    found = ju.diagnose(key, within_courts(*tables)).population_spread
    assert found == pytest.approx(0.4, abs=3 * 0.4 / np.sqrt(2 * 150))


def test_strata_that_cut_across_take_their_share_of_a_populations_noise(key):
    """Each judge sits in two courts, along a chain, and is half of each."""
    tables = courts(0, (300, 2), (12_000, 12_000), gap=0.3)
    data = within_courts(*(t.assign(k=(t.court + t.seat) % 300) for t in tables), features=[])
    effects = ju.cross_fit(key, data).fitted.own_effects
    assert effects.statistic / effects.freedom == pytest.approx(1, abs=3 * np.sqrt(2 / 150))


def test_small_strata_take_no_part_of_the_baselines_line(key):
    outcomes, treatments = courts(0, (1000, 2), (4000, 40_000), gap=0.3)
    data = within_courts(outcomes.assign(y=outcomes.y + 5 * outcomes.a), treatments)
    # The noise has a variance of about 1.2, and the lever of 0.09.
    assert within(ju.average_uplift(key, data), 1, np.sqrt(1.2 / 0.09 / 4000))


def test_strata_may_be_the_clusters(key):
    tables = courts(0, (30, 4), own=0.3)
    _, error = courts_reference(*tables, clusters=[table.court.to_numpy() for table in tables])
    assert within(ju.average_uplift(key, within_courts(*tables, cluster="court")), 1, error)


def test_each_stratums_own_slope_leaves_the_noise(key):
    tables = courts(0, (40, 5))
    _, error = courts_reference(*tables)
    tables[0]["y"] += np.random.default_rng(0).normal(0, 3, 40)[tables[0].court] * tables[0].a
    assert within(ju.average_uplift(key, within_courts(*tables)), 1, error)
