import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxuplift as ju


def test_descending_the_loss_finds_the_uplift(draw, fitted, model):
    def loss(line):
        return ju.held_out_loss(lambda x: line[0] + x @ line[1:], fitted)

    start = jnp.zeros(6)
    slope, curvature = jax.jit(lambda: (jax.grad(loss)(start), jax.hessian(loss)(start)))()
    best = -np.linalg.solve(curvature, slope)
    np.testing.assert_allclose(best, [0.5, 0.6, 0, -0.4, 0, 0], atol=3.5 * 0.05)
    values = ju.predict(model, draw.outcomes.x)
    assert ju.held_out_loss(model, fitted) == ju.held_out_loss(values, fitted) < loss(start)


def test_the_loss_says_what_it_needs(data, fitted):
    with pytest.raises(ValueError, match="cross_fit"):
        ju.held_out_loss(lambda x: x[:, 0], data)
    with pytest.raises(ValueError, match="shape"):
        ju.held_out_loss(lambda x: x, fitted)
