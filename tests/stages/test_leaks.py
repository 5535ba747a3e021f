"""A supplied mean that knows the population."""

import warnings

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
@pytest.mark.parametrize("argument", ["outcome_mean", "treatment_mean"])
def test_a_mean_that_leaks_is_set_aside(key, leak, argument):
    table, label = (SALES, "y") if argument == "outcome_mean" else (ADS, "t")
    with warns(f"{argument} differs between the populations.*not used"):
        data = ju.with_nuisances(build(SALES, ADS), **{argument: out_of_fold(table, label, **leak)})
    assert ju.average_uplift(key, data) == ju.average_uplift(key, build(SALES, ADS))


def test_a_leak_that_only_crossing_policies_show_is_refused(key):
    def rates(d):
        return 0.5 + 0.8 * (d.k - 0.5) * np.sign(d.a)

    sales, ads = campaign(uplift=lambda d: 2, rates=rates)
    sales = sales.assign(rate=rates(sales))
    with warnings.catch_warnings(action="ignore"):
        data = ju.with_nuisances(
            build(sales, ads), outcome_mean=out_of_fold(sales, "y", [*"abc", "rate"])
        )
    with pytest.raises(ValueError, match="outcome_mean differs between the populations"):
        ju.average_uplift(key, data)


def test_an_honest_mean_passes_although_the_populations_differ_in_x(key):
    sales, ads = campaign(uplift=lambda d: 2, change=lambda d, rng: d.assign(b=d.b + d.k / 2))
    data = ju.with_nuisances(build(sales, ads), outcome_mean=out_of_fold(sales, "y"))
    found = ju.average_uplift(key, data)
    assert found.lower < 2 < found.upper
    assert ju.residualize(key, data).outcomes.residualized
