"""Networks as Flax and Equinox users write them."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.minimax.modules import as_player, in_training
from tests.helpers import rmse


def linen(dropout, key, norm=False):
    nn = pytest.importorskip("flax.linen")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.silu(nn.Dense(32)(x))
            x = nn.BatchNorm(use_running_average=False)(x) if norm else x
            return nn.Dense(1)(nn.Dropout(dropout, deterministic=False)(x))

    return Network()


def nnx(dropout, key, norm=False, outputs=1):
    nn = pytest.importorskip("flax.nnx")
    rngs = nn.Rngs(key)
    middle = [nn.Dropout(dropout, rngs=rngs)] * bool(dropout) + [nn.BatchNorm(32, rngs=rngs)] * norm
    first, last = nn.Linear(5, 32, rngs=rngs), nn.Linear(32, outputs, rngs=rngs)
    return nn.Sequential(first, jax.nn.silu, *middle, last)


def equinox(dropout, key):
    nn, (first, last) = pytest.importorskip("equinox").nn, jax.random.split(key)
    middle = nn.Lambda(jax.nn.silu), nn.Dropout(dropout)
    return nn.Sequential([nn.Linear(5, 32, key=first), *middle, nn.Linear(32, 1, key=last)])


@pytest.mark.release
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("library", [linen, nnx, equinox])
def test_a_real_module_trains(key, draw, residual, library, dropout):
    module = library(dropout, key)
    model = ju.fit_saddle(key, residual, module)
    print(f"RMSE {library.__name__} {dropout}: {rmse(model, draw):.3f}")
    assert rmse(model, draw) < 0.3
    forwards, backwards = (ju.predict(model, draw.x_test[:100][::step]) for step in (1, -1))
    np.testing.assert_allclose(forwards, backwards[::-1], atol=1e-5)

    apply, params = as_player(key, module, 5, 1, "f")
    x = jnp.ones((8, 5))
    first, second = (in_training(apply, k)(params, x) for k in jax.random.split(key))
    assert (first != second).any() == (np.ptp(first) > 1e-6) == bool(dropout)


@pytest.mark.slow
def test_a_real_module_that_cannot_train_says_so(key, residual):
    for library in (linen, nnx):
        with pytest.raises(ValueError, match=r"^f (mixes the rows|cannot be run)"):
            ju.fit_saddle(key, residual, library(0.0, key, norm=True))
    with pytest.raises(ValueError, match=r"3 values per row.*concatenate"):
        ju.fit_saddle(key, residual, nnx(0.0, key, outputs=3))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Affine:
    slope: jax.Array
    level: jax.Array
    activation: Callable

    def __call__(self, x):
        return self.activation(x @ self.slope) + self.level


class OfOneRow(Affine):
    def __call__(self, row):
        return jnp.vdot(self.slope, row) + self.level


jax.tree_util.register_dataclass(OfOneRow)


def test_a_callable_with_weights_and_a_value_per_row_is_no_basis(key):
    x = jnp.arange(15.0).reshape(3, 5)
    for kind, shape in ((Affine, (5,)), (Affine, (5, 1)), (OfOneRow, (5,))):
        apply, params = as_player(key, kind(jnp.ones(shape), jnp.ones(()), abs), 5, 1, "f")
        np.testing.assert_allclose(apply(params, x).ravel(), x.sum(axis=1) + 1)
    for basis in (Affine(jnp.ones((5, 2)), jnp.ones(()), abs), ju.GaussianBasis(x[:1], 1.0), abs):
        assert as_player(key, basis, 5, 1, "f") is basis


def test_dropout_is_off_or_averaged_in_a_prediction(key):
    def dropped(params, x, key, optional):
        if key is None and optional:
            return x @ params
        return (2 * jax.random.bernoulli(key, 0.5, x.shape) * x) @ params

    for optional, tolerance in ((True, 0), (False, 3 * (5 / 32) ** 0.5)):
        pair = partial(dropped, optional=optional), jnp.ones(5)
        apply, params = as_player(key, pair, 5, 1, "f")
        found = np.asarray(apply(params, jnp.ones((4, 5))))
        assert np.ptp(found) == 0
        assert abs(found[0] - 5) <= tolerance


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((lambda p, x: (x - x.mean(axis=0)[None]) @ p, np.ones(5)), "mixes the rows"),
        ((lambda p, x: x @ p, np.ones(4)), "cannot be run on rows of 5"),
        ((lambda p, x: x @ p, np.ones((5, 2))), "one value per row"),
        ((lambda p, x: x[:, 0], {}), "no weights"),
        ("mlp", "must be None, a basis"),
    ],
)
def test_what_cannot_train_is_refused(key, residual, given, message):
    with pytest.raises(ValueError, match=message):
        ju.fit_saddle(key, residual, given)


@pytest.mark.slow
def test_an_nnx_module_gets_real_rngs_and_keeps_its_tied_layers(key):
    nn = pytest.importorskip("flax.nnx")

    class Tied(nn.Module):
        def __init__(self):
            self.first = self.second = nn.Linear(1, 1, use_bias=False, rngs=nn.Rngs(0))
            self.dropout, self.again = nn.Dropout(0.5), nn.Dropout(0.5)

        def __call__(self, x, rngs):
            x = self.again(self.dropout(x, rngs=rngs), rngs=rngs)
            return self.second(self.first(x + 0 * jax.random.normal(rngs.noise(), x.shape)))

    apply, params = as_player(key, Tied(), 1, 1, "f")
    assert len(jax.tree.leaves(params)) == 1
    tripled = jax.tree.map(lambda kernel: 0 * kernel + 3, params)
    found = in_training(apply, key)(tripled, jnp.ones((4000, 1)))
    assert found.mean() == pytest.approx(9, rel=0.1)  # one mask for both would give 18
