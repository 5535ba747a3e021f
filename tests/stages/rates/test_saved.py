import jax
import numpy as np

import jaxuplift as ju
from jaxuplift.stages.rates.saved import Mix, curves_at
from tests.helpers import ROOT


def test_the_centre_and_variance_are_those_of_the_populations_own_rates():
    curves = jax.device_get(ju.load(ROOT / "tests/files/format_2/arms.npz").model)
    curves = curves._replace(blend=np.full_like(curves.blend, 0.5))
    rng, count = np.random.default_rng(0), len(curves.deviations)
    x = curves.scaler.knots[rng.integers(25, size=30)] + rng.normal(size=(30, 1))
    shares = rng.dirichlet(np.ones(count))
    mix = Mix(shares, rng.random((count, 2)))
    each = [curves_at(curves, x, np.full(30, k), mix)[0] for k in range(count)]
    own = np.stack([rates.own for rates in each])
    apart = own - np.tensordot(shares, own, 1)
    np.testing.assert_allclose(each[0].centre, np.tensordot(shares, own, 1), atol=1e-6)
    wanted = np.einsum("k,kri,krj->rij", shares, apart, apart)
    np.testing.assert_allclose(each[0].variance, wanted, atol=1e-6)
    wanted = np.einsum("k,ki,krj->rij", shares, mix.overall, apart)
    np.testing.assert_allclose(each[0].with_overall, wanted, atol=1e-6)
