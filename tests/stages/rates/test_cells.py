import numpy as np
import pandas as pd

import jaxuplift as ju


def test_small_cells_are_shrunk_as_by_james_and_stein(key):
    """Each cell departs from its band and its population, so both levels of the model are used."""
    rng = np.random.default_rng(0)
    report = pd.MultiIndex.from_product([range(40), [*"abcdefghijkl"]], names=["k", "band"])
    report = report.to_frame(index=False).assign(people=25)
    truth = 0.5 + rng.normal(0, 0.1, 40)[report.k] + rng.normal(0, 0.08, len(report))
    report["reached"] = rng.binomial(25, truth.clip(0, 1))
    side = ju.from_frames(None, ju.cells(report, "reached", "people"), population="k")
    model, counted = ju.fit_rates(key, side).model, report.reached / 25
    order = np.lexsort((np.asarray(model.x).argmax(axis=1), model.population))

    # The best linear prediction, given the true variances.
    noise, mean = np.mean(truth * (1 - truth)) / 25, counted.groupby(report.k).transform("mean")
    own = 0.08**2 / (0.08**2 + noise)
    shared = 0.1**2 / (0.1**2 + (0.08**2 + noise) / 12)
    best = own * counted + (1 - own) * (0.5 + shared * (mean - 0.5))
    found, wanted, raw = (np.mean((r - truth) ** 2) for r in (model.rate[order, 0], best, counted))
    assert found < 1.15 * wanted < 0.7 * raw
