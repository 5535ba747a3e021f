"""The benchmarks of random designs and random panels, on a few of each."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.problems import unkind_panels
from benchmarks.problems.random_designs import Options, options
from benchmarks.suites import random_panels
from benchmarks.suites.designs import outcome


def test_the_options_are_crossed():
    drawn = pd.DataFrame([options(np.random.default_rng(seed))[0] for seed in range(2000)])
    for name in Options._fields:
        assert drawn[name].value_counts(normalize=True).min() > 0.05
        rows = drawn[drawn.side.str.contains("counts|rates")] if name == "export" else drawn
        is_tied = name in ("side", "strata", "confounders")  # some sides cannot have each level
        assert pd.crosstab(rows[name], rows.side).to_numpy().min() > 0 or is_tied


@pytest.mark.release
def test_the_truth_is_covered():
    count = 200
    found = pd.DataFrame([*map(outcome, range(count))])
    fewest = stats.binom.ppf(0.002, count, 0.95)
    assert (found.error <= 1).sum() >= fewest
    assert found.answered.sum() >= fewest
    assert found.error.max() < 2
    # The errors are not inflated: a truth that lay 3 of them away would be seen.
    assert 0.674 - 2.5 / count**0.5 < found.score.abs().median() < 0.674 + 2.5 / count**0.5
    assert (np.abs(found.score + 3) < 1.96).sum() < count / 2


def test_the_panels_options_are_crossed():
    rng = np.random.default_rng(0)
    drawn = pd.DataFrame([unkind_panels.options(rng) for _ in range(2000)])
    for name in ("regions", "earlier", "market", "shocks", "outcome", "side"):
        assert pd.crosstab(drawn[name], drawn.pattern).to_numpy().min() > 10
    assert pd.crosstab(drawn.strata, drawn.outcome).to_numpy().min() > 10


@pytest.mark.release
def test_the_total_is_covered_on_unkind_panels():
    count = 200
    found = pd.DataFrame([*map(random_panels.outcome, range(count))])
    assert (found.total <= 1).sum() >= stats.binom.ppf(0.002, count, 0.94)
    assert (found.refusal != "").sum() <= stats.binom.ppf(0.998, count, 0.01)
    assert (found.total <= 0.5).mean() < 0.85  # intervals of half the width would not do
