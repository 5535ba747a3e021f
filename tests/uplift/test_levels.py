"""A categorical column with too many levels for its rows."""

import jax
import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.wide import with_stores
from jaxuplift.reading.large import sampling
from jaxuplift.scenarios import expit
from jaxuplift.uplift.levels import between_levels
from tests.helpers import build, campaign, standard_errors_from, unloaded, warns


def test_the_statistic_is_its_sum_over_pairs_of_rows():
    rng = np.random.default_rng(0)
    level, weight = rng.integers(9, size=60), rng.integers(3, size=60) / 60
    values = rng.normal(size=60) + level / 9
    paired = (level[:, None] == level) & ~np.eye(60, dtype=bool)
    pairs = paired * np.outer(weight * values, weight * values) / np.bincount(level, weight)[level]
    found = between_levels(np.eye(10)[level], values[:, None], weight)  # one level has no rows
    assert found == pytest.approx(pairs.sum() / np.sqrt(2 * np.sum(pairs**2)))


@pytest.mark.release
def test_thin_levels_that_confound_are_named_and_strata_remove_their_bias():
    def average(seed, strata):
        data = with_stores(100, 1000, seed, lean=0.7, strata=strata)
        return ju.average_uplift(jax.random.key(seed), data).value

    with warns(r"differ in the column.*'store'.*100 levels.*strata=") as caught:
        plain = [average(seed, None) for seed in range(8)]
    assert len(caught) >= 6  # ten rows to a level hardly show that the waves differ
    with warns("policies barely differ|too few treatment rows"):  # some stores have one wave
        within = [average(seed, "store") for seed in range(8)]
    assert standard_errors_from(within, 1.0) < 3 < standard_errors_from(plain, 1.0)


def stores(counts, lean, through_a=False):
    """A column of stores for each count. A store decides the population, or else only moves a."""

    def change(d, rng):
        codes = {f"store{i}": rng.integers(count, size=len(d)) for i, count in enumerate(counts)}
        pull = lean * sum(np.sin(code) for code in codes.values())
        a = d.a + through_a * pull
        d = d.assign(a=a, k=1 * (rng.random(len(d)) < expit(a / 2 if through_a else pull)))
        return d.assign(**{name: [f"s{i}" for i in code] for name, code in codes.items()})

    return campaign(change=change)


@pytest.mark.slow
def test_the_levels_of_several_columns_add_up(key):
    with warns(r"'store0', 'store1'.*120 levels"):
        ju.average_uplift(key, build(*stores([60, 60], 0.8)))


@pytest.mark.slow
def test_a_table_longer_than_its_sample_bears_fewer_levels(key, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 1600)  # which alone would bear 60
    with warns(r"'store0'.*50 levels"):
        ju.average_uplift(key, build(*map(unloaded, stores([50], 0.8))))


@pytest.mark.release
@pytest.mark.parametrize(
    ("design", "options"),
    [
        (([120], 0.0), {}),
        (([60], 0.8), {}),
        (([120], 1.5, True), {}),
        (([120], 0.8), {"strata": "store0", "features": ["a", "b", "store0"]}),
    ],
    ids=["random populations", "few levels", "through a number", "also strata"],
)
def test_levels_that_leave_no_bias_give_no_warning(key, design, options):
    found = ju.diagnose(key, build(*stores(*design), **options))
    assert not any("levels" in warning for warning in found.warnings)
