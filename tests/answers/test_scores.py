"""Each correction in the scores averages zero under good nuisances. So here they are wrong."""

import numpy as np
import pytest

import jaxuplift as ju
from jaxuplift.scenarios import constant
from tests.helpers import labels, textbook_error, variant, within


def with_uplift(data, uplift, **others):
    """Cross-fitted data whose held-out uplift is this one."""
    rows = data.fitted.rows._replace(uplift=uplift[:, None], **others)
    return data.with_fitted(
        data.fitted._replace(residualized=data.fitted.residualized.with_rows(rows))
    )


def test_the_outcome_correction_undoes_a_wrong_uplift(key, draw, fitted):
    wrong = with_uplift(fitted, 2 - draw.outcomes.x[:, 0])
    error = 1.5 * textbook_error(fitted)  # what the wrong uplift leaves is noise
    assert within(ju.average_uplift(key, wrong), 0.5, error)
    slope = ju.linear_projection(key, wrong, "x0")["x0"]
    assert within(slope, 0.6, error)
    assert not within(slope, -1, error)


def test_the_treatment_side_undoes_a_wrong_gap(key):
    """The gap is said to be 0.5 everywhere, but runs from 0.2 to 0.8. The uplift is 3."""
    policies = lambda x: 0.6 + 0.3 * x[:, 0], constant(0.1)
    draw = variant(
        "constant",
        covariates=lambda rng, n, _: rng.uniform(-1, 1, (n, 2)),
        uplift=constant(3.0),
        policies=policies,
    ).draw(0)
    wrong = ju.cross_fit(key, ju.with_nuisances(labels(draw), policies={0: 0.6, 1: 0.1}))
    groups = ju.average_uplift(
        key, with_uplift(wrong, np.full(10_000, 3.0)), by=lambda x: x[:, 0] > 0
    )
    error = textbook_error(wrong) * 2**0.5
    for group, trusting in ((groups[0], 3 * 0.35 / 0.5), (groups[1], 3 * 0.65 / 0.5)):
        assert within(group, 3, error)
        assert not within(group, trusting, error)


def test_the_rank_correction_gives_the_jackknifes_error(key):
    """With no noise, all the error is in which rows were drawn, and so in their ranks."""
    rows = 400
    x, k = np.random.default_rng(0).random(rows), np.arange(rows) % 2
    uplift = 5 + x**2
    data = ju.separate_labels((x, (1 - k) * uplift, k), (x, 1 - k, k))
    data = ju.with_nuisances(data, policies={0: 1.0, 1: 0.0}, outcome_mean=uplift / 2)
    data = ju.cross_fit(key, data)
    exact = with_uplift(data, uplift, label=data.fitted.rows.first_stage.unshrunk[:, 0] * uplift)
    gain, curve, _ = ju.evaluate(key, lambda x: x[:, 0], exact)

    def jackknife(statistic):
        values = [statistic(np.sort(np.delete(uplift, i))) for i in range(rows)]
        return np.sqrt((rows - 1) * np.var(values))

    ranks = (np.arange(rows - 1) + 0.5) / (rows - 1)
    assert gain.std_error == pytest.approx(
        jackknife(lambda u: np.mean((ranks - 0.5) * u)), rel=0.05
    )
    half = (curve.upper[10] - curve.value[10]) / 1.96
    assert half == pytest.approx(jackknife(lambda u: u[rows // 2 :].sum() / rows), rel=0.1)


def test_the_treatment_rows_noise_is_counted_as_in_a_wald_ratio(key):
    draw = variant("constant", uplift=constant(4.0), sizes=(5000, 5000, 1000, 1000)).draw(0)
    (_, y, k), (_, t, k_t) = draw[:2]
    data = ju.separate_labels((np.zeros((10_000, 0)), y, k), (np.zeros((2000, 0)), t, k_t))
    (top, of_top), (bottom, of_bottom) = (
        (v[s == 0].mean() - v[s == 1].mean(), (v[s == 0].var() + v[s == 1].var()) * 2 / len(v))
        for v, s in ((y, k), (t, k_t))
    )
    average = ju.average_uplift(key, data)
    wanted = np.sqrt(of_top + (top / bottom) ** 2 * of_bottom) / bottom
    assert average.value == pytest.approx(top / bottom, abs=wanted / 5)
    assert average.std_error == pytest.approx(wanted, rel=0.05)
    assert average.std_error > 1.5 * np.sqrt(of_top) / bottom
