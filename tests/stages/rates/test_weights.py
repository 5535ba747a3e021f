"""A weight says whom a row stands for, and nothing about how many rows were seen."""

import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.reference import two_stage
from tests.helpers import build, campaign, reference_table


def regions(count):
    return campaign(count=count, rates=lambda d: 0.8 * d.k / (count - 1))


@pytest.mark.parametrize("count", [2, 40])
def test_the_total_weight_of_a_populations_treatment_rows_changes_nothing(key, count):
    sales, ads = (frame.assign(w=1.0) for frame in regions(count))
    heavy = ads.assign(w=np.random.default_rng(0).lognormal(0, 4, count)[ads.k])
    plain, weighted = (ju.average_uplift(key, build(sales, t, weight="w")) for t in (ads, heavy))
    assert weighted[:4] == pytest.approx(plain[:4], abs=0.02 * plain.std_error)


def test_one_heavy_region_of_outcomes_gives_the_reference_until_it_is_all_the_weight(key):
    sales, ads = (frame.assign(w=1.0) for frame in regions(6))
    sales["w"] = np.where(sales.k == 1, 100.0, 1.0)
    value, error = two_stage(reference_table(sales, "y"), reference_table(ads, "t"))
    found = ju.average_uplift(key, build(sales, ads, features=[], weight="w"))
    assert found.value == pytest.approx(value, abs=0.1 * error)
    assert found.std_error == pytest.approx(error, rel=0.05)
    with pytest.raises(ValueError, match=r"Population 1 holds over 99\.9% of the outcomes' weight"):
        ju.average_uplift(key, build(sales.assign(w=sales.w**3), ads, features=[], weight="w"))


def test_a_file_from_clustered_rows_has_the_design_effect(key):
    """Every treatment row is listed four times, which adds nothing."""
    sales, ads = campaign(uplift=lambda d: 8)
    ads = ads[:600].assign(person=range(600))

    def error(table, **options):
        rates = ju.fit_rates(key, build(None, table, features=[], **options))
        return ju.average_uplift(key, ju.from_frames(sales, rates, "y", population="k")).std_error

    repeated = ads.loc[ads.index.repeat(4)]
    assert error(repeated, cluster="person") == pytest.approx(error(ads), rel=0.02)
    assert error(repeated) < 0.8 * error(ads)
