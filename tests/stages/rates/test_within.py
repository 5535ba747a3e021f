"""The rates within strata, against a projection with a column for every level."""

import numpy as np

from jaxuplift.data.source import InMemory
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.numerics.fixed_effects import factors
from jaxuplift.stages.rates.within import LinearRates, fit_within_strata


def test_the_lever_is_centred_at_every_x_and_v_is_its_variance_there():
    rng, rows = np.random.default_rng(0), 200
    group, year, weight = rng.integers(9, size=rows), rng.integers(2, size=rows), rng.random(rows)
    coefficients, features = rng.normal(size=(9, 2, 3)), rng.normal(size=(rows, 3))
    pooled = RowRates(*np.zeros((2, rows, 2)), None, None)

    def both(codes):
        strata = factors(codes, [3, 2][: len(codes)], weight)
        table = Table(features, None, group, weight)
        linear = LinearRates(coefficients, features, np.zeros((9, 2)), group)
        _, found = fit_within_strata(InMemory(table), table, pooled, linear, strata, 0)
        flags = np.hstack([np.eye(3)[code] for code in codes])
        left = np.eye(rows) - flags @ np.linalg.pinv(flags.T * weight @ flags) @ flags.T * weight
        # Every row's lever, at every row's x.
        levers = np.einsum("ab,bjf,xf->xaj", left, coefficients[group], features)
        np.testing.assert_allclose(found.apart(), levers[range(rows), range(rows)], atol=1e-6)
        return found, levers

    found, levers = both([court := group // 3])
    share = (court[:, None] == court[None]) * weight
    wanted = np.einsum("xa,xai,xaj->xij", share / share.sum(axis=1, keepdims=True), levers, levers)
    np.testing.assert_allclose(found.variance, wanted, atol=1e-6)

    found, _ = both([court, year])
    np.testing.assert_allclose(
        np.bincount(year, weight * found.variance[:, 0, 0]),
        np.bincount(year, weight * found.apart()[:, 0] ** 2),
    )
