"""How far the paper's bounds lie above the true error, in a case that meets their assumptions.

x is uniform on [-1, 1], u(x) = 0.3 + 0.3·x, y is 0 or 1, and the policies are 0.9 and 0.1. Both
classes are the lines with coefficients of norm at most 1. They hold u and every best critic that
matters here, so the approximation errors are 0.
"""

import jax
import numpy as np

import jaxuplift as ju
from benchmarks import report
from jaxuplift.scenarios import Scenario, constant

BASIS = ju.concatenate(ju.ConstantBasis(), ju.LinearBasis())
GAP, RADIUS_F = 0.8, 1.0
RADIUS_G = GAP * (RADIUS_F + np.hypot(0.3, 0.3))  # the best critic is gap·(f - u)


def bounds_and_error(key, rows, seed):
    """The three bounds, and the true mean squared error, with so many rows in each table."""
    draw = Scenario(
        lambda rng, n, sample: rng.uniform(-1, 1, (n, 1)),
        baseline=constant(0.2),
        uplift=lambda x: 0.3 + 0.3 * x[:, 0],
        policies=(constant(0.9), constant(0.1)),
        noise=None,
        sizes=(rows // 2,) * 4,
    ).draw(seed)
    moments = ju.moments(ju.separate_labels(*draw[:2]), BASIS)
    saddle = ju.solve(moments, 0.0, 0.0)
    assert np.linalg.norm(saddle.alpha) < RADIUS_F
    objective = float(ju.objective(saddle, moments, 0.0, 0.0))
    sizes = {"max_y": 1, "max_f": RADIUS_F * 2**0.5, "max_g": RADIUS_G * 2**0.5}
    shared = {"rows": (rows, rows), "gap": GAP, "critic_error": 0, **sizes}
    on_y, on_t = (ju.rademacher_complexity(key, table.x, BASIS, 1.0) for table in draw[:2])
    complexities = {
        "complexity_f": RADIUS_F * on_t,
        "complexity_g": (RADIUS_G * on_y, RADIUS_G * on_t),
    }
    bounds = {
        "Theorem 2": ju.rademacher_bound(objective=objective, **complexities, **shared),
        "Corollary 1": ju.linear_bound(objective=objective, **shared),
        "Theorem 3": ju.estimator_bound(model_error=0, **shared),
    }
    return bounds, float(np.mean((BASIS(draw.x_test) @ saddle.alpha - draw.uplift_test) ** 2))


def main(arguments):
    given, table = report.options(__doc__).parse_args(arguments), []
    for rows in (1000, 10_000, 100_000):
        bounds, errors = zip(
            *(bounds_and_error(jax.random.key(s), rows, s) for s in range(20)), strict=True
        )
        ratios = {n: np.mean([b[n].total for b in bounds]) / np.mean(errors) for n in bounds[0]}
        table.append({"rows per table": rows, "mean squared error": np.mean(errors)} | ratios)
    report.publish({"Each bound over the true error": table}, given.json)
