"""A supplied mean that knows the population."""

import numpy as np
import pytest

import jaxuplift as ju
from tests.helpers import build, campaign, warns

SALES, ADS = (frame.sort_values("k") for frame in campaign(uplift=lambda d: 2))


def out_of_fold(frame, label, columns="abc", shuffled=True):
    design = np.column_stack([np.ones(len(frame)), frame[list(columns)]])
    order = np.random.default_rng(0).permutation(len(frame)) if shuffled else np.arange(len(frame))
    found = np.empty(len(frame))
    for held in np.array_split(order, 5):
        train = np.setdiff1d(order, held)
        found[held] = design[held] @ np.linalg.lstsq(design[train], frame[label].iloc[train])[0]
    return found


@pytest.mark.parametrize("leak", [{"columns": "abck"}, {"shuffled": False}])
def test_a_leak_is_named(key, leak):
    data = ju.with_nuisances(build(SALES, ADS), outcome_mean=out_of_fold(SALES, "y", **leak))
    with warns("outcome_mean differs between the populations"):
        found = ju.average_uplift(key, data)
    assert not found.lower < 2 < found.upper
    with warns("outcome_mean differs"):
        ju.residualize(key, data)
    data = ju.with_nuisances(build(SALES, ADS), treatment_mean=out_of_fold(ADS, "t", **leak))
    for function in (ju.residualize, ju.fit_rates):
        with warns("treatment_mean differs|not identified") as caught:
            function(key, data)
        assert "treatment_mean differs" in str(caught[0].message)


def test_an_honest_mean_passes_although_the_populations_differ_in_x(key):
    sales, ads = campaign(uplift=lambda d: 2, change=lambda d, rng: d.assign(b=d.b + d.k / 2))
    data = ju.with_nuisances(build(sales, ads), outcome_mean=out_of_fold(sales, "y"))
    found = ju.average_uplift(key, data)
    assert found.lower < 2 < found.upper
    assert ju.residualize(key, data).outcomes.residualized
