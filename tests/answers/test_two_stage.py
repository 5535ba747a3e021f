"""The textbook estimate in a diagnosis is the reference's, which has a column for every level."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.reference import two_stage
from tests.helpers import (
    courts,
    courts_reference,
    real_file,
    reference_table,
    within_courts,
)

BOTH = ["court", "year"]


@pytest.mark.parametrize(("strata", "years"), [([], 1), (["court"], 1), (BOTH, 3), (BOTH, 60)])
@pytest.mark.parametrize("clustered", [False, True])
def test_from_weighted_rows_it_is_the_reference(key, strata, years, clustered):
    rng = np.random.default_rng(0)
    tables = [
        table.assign(w=rng.uniform(0.5, 2, len(table)), store=rng.integers(50, size=len(table)))
        for table in courts(rows=(2000, 3000), years=years)
    ]
    data = within_courts(*tables, strata, weight="w", cluster="store" if clustered else None)
    clusters = [table.store.to_numpy() for table in tables] if clustered else None
    wanted = courts_reference(*tables, strata, clusters=clusters)
    np.testing.assert_allclose(ju.diagnose(key, data).two_stage[:2], wanted, rtol=1e-4)


def test_the_f_statistic_is_its_definition_and_all_is_printed(key):
    outcomes, treatments = courts(rows=(2000, 3000), years=3)
    found = ju.diagnose(key, data := within_courts(outcomes, treatments, BOTH))

    def regression(*factors):
        design = pd.get_dummies(treatments[["a", *factors]], columns=[*factors]).to_numpy(float)
        fit, _, rank, _ = np.linalg.lstsq(design, treatments.t)
        return np.sum((treatments.t - design @ fit) ** 2), rank

    (short, few), (full, many) = regression(*BOTH), regression(*BOTH, "k")
    wanted = (short - full) / (many - few) / (full / (3000 - many))
    assert found.first_stage_f == pytest.approx(wanted, rel=1e-4)
    assert found.average == ju.average_uplift(key, data)
    assert f"two-stage least squares: {found.two_stage.value:.4g}" in str(found)
    assert f"first-stage F {wanted:.3g}" in str(found)


def test_from_counts_it_is_that_of_their_rows_and_from_a_file_nearly(key):
    outcomes, treatments = courts(years=2)
    value, error = courts_reference(outcomes, treatments, BOTH, columns=())
    report = treatments.assign(people=1).groupby(["k", *BOTH], as_index=False)[["t", "people"]]
    cells = ju.cells(report.sum(), "t", "people")
    file = ju.fit_rates(key, within_courts(None, treatments, BOTH, features=()))
    of_rows = ju.diagnose(key, within_courts(outcomes, treatments, BOTH, features=()))
    for side, close in (cells, 1e-3), (file, 0.1):
        data = ju.from_frames(outcomes, side, "y", population="k", features=[], strata=BOTH)
        found = ju.diagnose(key, data)
        assert found.two_stage.value == pytest.approx(value, abs=close * error)
        assert found.two_stage.std_error == pytest.approx(error, rel=0.05)
        assert found.first_stage_f == pytest.approx(of_rows.first_stage_f, rel=0.1)


def test_several_treatments_each_get_one(key, arms):
    draw, data = arms
    found = ju.diagnose(key, data)
    estimates = [found.two_stage[name][:2] for name in ("card", "call")]
    np.testing.assert_allclose(np.transpose(estimates), two_stage(*draw[:2]), rtol=1e-3)
    assert "two-stage least squares of call" in str(found)


def test_with_small_populations_it_is_biased_towards_zero_and_ours_is_not(key):
    data = within_courts(*courts(shape=(40, 25), rows=(8000, 6000), gap=0.3, uplift=lambda d: 3))
    found = ju.diagnose(key, data)
    assert found.first_stage_f < 3
    assert found.two_stage.upper < 2 < found.average.lower < 3 < found.average.upper


@pytest.mark.slow
def test_the_schooling_data_give_angrist_and_kruegers_estimate(key):
    rows = pd.read_csv(real_file("schooling.csv.gz"))
    names = "lwage", "education", ["qob", "yob"], []
    found = ju.diagnose(key, ju.from_frames(rows, rows, *names, strata="yob", dose=True))
    assert found.two_stage.value == pytest.approx(0.089115, abs=5e-7)
    rows["k"] = rows.groupby(["qob", "yob"]).ngroup()
    tables = reference_table(rows, "lwage"), reference_table(rows, "education")
    assert two_stage(*tables, strata=[rows.yob.to_numpy()] * 2)[0] == pytest.approx(
        0.089115, abs=5e-7
    )
