import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.tables import Table
from jaxuplift.stages.effects import fixed_effects


def test_group_means_give_the_least_squares_fit_and_its_leverage():
    rng = np.random.default_rng(0)
    k, weight, y = rng.integers(8, size=300), rng.random(300), rng.normal(size=(300, 2))
    size = rng.lognormal(size=9)
    z = np.column_stack([size[k], rng.normal(size=300), k % 2, 1 - k % 2])
    fixed = fixed_effects(
        z,
        np.array([True, False, True, True]),
        Table(z, y, k, weight, None),
        Encoding((), (*range(9),)),
    )

    design = np.column_stack([np.ones(300), z[:, [0, 2]]])
    hat = design @ np.linalg.solve(design.T * weight @ design, design.T * weight)
    np.testing.assert_allclose(fixed.fitted(y), hat @ y - np.average(y, 0, weight), atol=1e-9)
    np.testing.assert_allclose(fixed.weight * fixed.leverages()[k], np.diag(hat))
    assert fixed.contrasts() == 8 - 3
