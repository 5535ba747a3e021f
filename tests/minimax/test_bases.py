import numpy as np
import pytest

import jaxuplift as ju
from tests.helpers import relative, tables

OUTCOMES, TREATMENTS = tables()
X = OUTCOMES[0]


@pytest.mark.parametrize("columns", [3, 40])
@pytest.mark.parametrize("per_column", [False, True])
def test_gaussian_is_its_definition(columns, per_column):
    x = np.random.default_rng(0).normal(size=(50, columns)) + 100
    bandwidth = columns**0.5 * (np.linspace(1, 2, columns) if per_column else 1.5)
    wanted = np.exp(-np.sum(((x[:, None] - x[:7]) / bandwidth) ** 2, axis=2))
    assert relative(ju.GaussianBasis(x[:7], bandwidth)(x), wanted) < 1e-4


def test_fourier_features_approximate_the_gaussian_kernel(key):
    basis = ju.fourier_basis(key, ju.separate_labels(OUTCOMES, TREATMENTS), 4000)
    features, kernel = np.asarray(basis(X[:20])), ju.GaussianBasis(X[:20], basis.bandwidth)
    assert np.abs(2 * features @ features.T / 4000 - kernel(X[:20])).max() < 5 / 4000**0.5


@pytest.mark.parametrize("make", [ju.gaussian_basis, ju.fourier_basis])
def test_defaults_ignore_units_offsets_and_constant_columns(key, make):
    def features(change):
        data = ju.separate_labels(*((change(x), *rest) for x, *rest in (OUTCOMES, TREATMENTS)))
        return make(key, data, 10)(data.outcomes.x)

    wanted = features(lambda x: x * [1, 1, 0])
    assert relative(features(lambda x: x * [1e16, 1e-4, 0] + [1.7e18, 0, 2024]), wanted) < 1e-3


def test_fewer_rows_give_fewer_centres(key):
    centers = ju.gaussian_basis(key, ju.separate_labels(*tables(rows=(12, 9)))).centers
    assert len(centers) == 21


def test_rows_of_no_weight_are_never_centres(key):
    weighted = [(x, label, k, x[:, 0] > 0) for x, label, k, _ in (OUTCOMES, TREATMENTS)]
    assert ju.gaussian_basis(key, ju.separate_labels(*weighted)).centers[:, 0].min() > 0


def test_any_callable_is_a_basis():
    data = ju.separate_labels(OUTCOMES, TREATMENTS)
    wanted = ju.moments(data, ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())).A
    found = ju.moments(data, ju.concatenate(ju.ConstantBasis(), lambda x: x)).A
    assert relative(found, wanted) < 1e-6


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (ju.GaussianBasis(X[:5, :1], 1.0), "1 column"),
        (ju.GaussianBasis(X[:5], np.ones(5)), "bandwidth of shape"),
        (ju.GaussianBasis(np.zeros((5000, 3)), 1.0), "past the limit"),
        (lambda x: x[:, 0], "rows by features"),
        (ju.LinearBasis, "callable"),
    ],
)
def test_a_bad_basis_is_refused(basis, message):
    with pytest.raises(ValueError, match=message):
        ju.moments(ju.separate_labels(OUTCOMES, TREATMENTS), basis)
