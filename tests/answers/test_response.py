"""The curve of a dose, against known ones."""

import dataclasses

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxuplift as ju
from benchmarks.suites.doses import data_of
from jaxuplift.answers.doses.curves import falling
from jaxuplift.answers.doses.posterior import CurveProblem, posterior_draws
from jaxuplift.answers.doses.shapes import AMPLITUDE_PRIOR, ROUGHNESS
from jaxuplift.answers.doses.splines import slope_basis, value_basis
from jaxuplift.scenarios.doses import DOSES, Frequency, Tiers
from tests.helpers import geos, panel_of, unloaded

TIERS = DOSES["tiers"].draw(0)
DOSES_SEEN = np.array([1.0, 2, 4])


def saturating(dose):
    return 3 * dose / (dose + 2)


def coverage(curve, truth, doses=DOSES_SEEN):
    band = curve.at(doses)
    return np.mean((band.lower <= truth(doses)) & (truth(doses) <= band.upper))


def assert_near(curve, truth, distance, doses=DOSES_SEEN):
    added = curve.at(doses)
    assert np.all(np.abs(added.value - truth(doses)) < 3.5 * added.std_error)
    assert np.all(added.std_error < distance * truth(doses).max())


def people(seed=0, regions=24, rows=24_000, own=0.0, confounded=0.0, strata=1):
    """Regions k differ in dose. They may also differ in x, by stratum, or in their own effects."""
    rng = np.random.default_rng([seed, 28])
    intensity = 6 * rng.permutation(np.linspace(0, 1, regions)) ** 2
    stratum = np.arange(regions) % strata
    intensity = intensity * (1 + stratum) / strata
    effects = own * rng.normal(size=regions) + 2.0 * stratum

    def table():
        k = rng.integers(regions, size=rows)
        a = rng.normal(size=rows) + confounded * intensity[k]
        t = rng.poisson(intensity[k] * np.exp(0.2 * np.tanh(a)))
        y = effects[k] + a + np.sin(2 * a) + saturating(t) + rng.normal(size=rows)
        return pd.DataFrame(
            {
                "k": k,
                "a": a,
                "court": stratum[k],
                "y": y,
                "t": t,
                "shop": k * 50 + rng.integers(50, size=rows),
            }
        )

    return table().drop(columns="t"), table().drop(columns="y")


def from_people(sales, ads, **options):
    return ju.from_frames(sales, ads, "y", "t", "k", ["a"], dose=True, **options)


@pytest.fixture(scope="module")
def curve(key):
    return ju.response(key, data_of(TIERS), per=TIERS.per)


def test_the_splines_slope_is_the_derivative_of_their_value():
    knots, doses = np.array([0, 0.5, 2, 3]), np.linspace(0.01, 4, 30)
    change = (value_basis(knots, doses + 1e-7) - value_basis(knots, doses)) / 1e-7
    assert change == pytest.approx(slope_basis(knots, doses), abs=1e-5)
    assert value_basis(knots, doses).sum(axis=1) == pytest.approx(doses)


def test_falling_slopes_are_scipys_isotonic_regression():
    slopes = np.random.default_rng(0).normal(size=12)
    weights = np.r_[0.5, np.ones(10), 0.5]
    wanted = optimize.isotonic_regression(slopes, weights=weights, increasing=False).x
    assert falling(slopes, np.arange(12.0)) == pytest.approx(wanted)


@pytest.mark.parametrize("treatments", [1, 2])
def test_the_draws_are_those_of_the_mixture_written_out(key, treatments):
    rng = np.random.default_rng(1)
    design = 2 * rng.normal(size=(2, 3 * treatments, treatments, 3))
    measured, shapes = 3 * rng.normal(size=design.shape[:2]), rng.normal(size=(treatments, 2, 3))
    hinges = np.broadcast_to(np.triu(np.ones((3, 3))), (treatments, 3, 3))
    problem = CurveProblem(
        design, measured, np.array([0, -0.5]), shapes, rng.random((4, 2)), hinges
    )
    weights, means, squares = [], [], []
    for h, *models in np.ndindex(2, *[8] * treatments):
        prior, weight = np.zeros((3 * treatments, 3 * treatments)), np.exp(problem.log_weight[h])
        for c, (r, s) in enumerate(divmod(model, 2) for model in models):
            of_shape = AMPLITUDE_PRIOR**2 * np.outer(shapes[c, s], shapes[c, s])
            prior[3 * c : 3 * c + 3, 3 * c : 3 * c + 3] = (
                of_shape + ROUGHNESS[r] ** 2 * hinges[c] @ hinges[c].T
            )
            weight *= problem.shape_prior[r, s]
        rates = design[h].reshape(len(prior), -1)
        marginal = rates @ prior @ rates.T + np.eye(len(prior))
        gain = prior @ rates.T @ np.linalg.inv(marginal)
        misfit = measured[h] @ np.linalg.solve(marginal, measured[h])
        weights.append(weight * np.exp(-misfit / 2) / np.sqrt(np.linalg.det(marginal)))
        means.append(gain @ measured[h])
        squares.append(np.diag(prior - gain @ rates @ prior) + means[-1] ** 2)
    mean, square = (np.average(part, 0, weights) for part in (means, squares))
    spread = np.sqrt(square - mean**2)
    start = (mean + spread * rng.normal(size=(4000, len(mean)))).reshape(4000, treatments, 3)
    draws = posterior_draws(key, jax.tree.map(jnp.asarray, problem), start.astype("float32"), 4000)[
        0
    ]
    assert np.abs(draws.mean(axis=0).ravel() - mean).max() < 0.1 * spread.max()
    assert np.asarray(draws.std(axis=0)).ravel() == pytest.approx(spread, rel=0.1)


def test_the_draws_do_not_depend_on_the_signs_that_lapack_gives_the_axes(key):
    rng = np.random.default_rng(2)
    design, measured = rng.normal(size=(1, 6, 1, 4)), rng.normal(size=(1, 6))
    shapes, hinges = rng.normal(size=(1, 2, 4)), np.triu(np.ones((1, 4, 4)))

    def draws(turn):
        turned = np.einsum("nm,hmck->hnck", turn, design), measured @ turn.T
        problem = CurveProblem(*turned, np.zeros(1), shapes, np.ones((4, 2)), hinges)
        return posterior_draws(key, jax.tree.map(np.float32, problem), jnp.zeros((1, 1, 4)), 20)[0]

    for _ in range(5):
        turn = np.linalg.qr(rng.normal(size=(6, 6)))[0]
        np.testing.assert_allclose(draws(turn), draws(np.eye(6)), atol=1e-3)


def test_a_panels_tiers_give_a_rising_and_concave_curve(curve):
    assert_near(curve, TIERS.curves["spend"], 0.1)
    marginal = curve.marginal(np.linspace(0, 4, 50)).value
    assert np.all(np.diff(marginal) <= 1e-6)
    assert marginal[-1] >= 0
    assert (curve.target, curve.at(0).value, curve.p_value < 0.01) == ("a region's dose", 0, True)
    assert curve.at(4).upper < np.inf
    assert (curve.at(4.1).lower, curve.marginal(5).upper) == (-np.inf, np.inf)
    assert "Response of sales to spend" in repr(curve)


def test_a_curve_is_differentiable_and_its_gradient_is_the_marginal_return(curve):
    slope = jax.jit(jax.grad(lambda dose, curve: curve.at(dose).value))(1.3, curve)
    assert slope == pytest.approx(curve.marginal(1.3).value, rel=1e-4)


@pytest.mark.parametrize(("money", "size"), [(1e-9, 1.0), (1e9, 1e-6)])
def test_other_units_give_the_same_curve(key, curve, money, size):
    outcomes = TIERS.outcomes | {"sales": money * TIERS.outcomes["sales"]}
    per = pd.Series(TIERS.per)[::-1] * size
    scaled = ju.response(key, data_of(TIERS._replace(outcomes=outcomes)), per=per)
    found, wanted = scaled.at(DOSES_SEEN / size), curve.at(DOSES_SEEN)
    assert np.all(np.abs(found.value * size / money - wanted.value) < 0.15 * wanted.std_error)


def test_an_effect_that_comes_late_is_counted_in_the_cooldown(key):
    panel = geos(shape=(60, 22), tested=40, launch=14, noise=0.003)
    size = panel.groupby("geo").base.transform("mean")
    dose = np.array([1, 2, 4])[panel.geo % 3] * (panel.geo < 40)
    spend = 0.01 * size * dose * panel.week.between(14, 18)
    sales = panel.base + 0.01 * size * saturating(dose) * panel.week.between(17, 21)
    per = (0.01 * size).groupby(panel.geo).first()
    assert_near(
        ju.response(key, panel_of(panel.assign(cost=spend, sales=sales)), per=per), saturating, 0.1
    )


@pytest.mark.parametrize("kind", ["always on", "raised", "pairs", "staggered"])
def test_other_panels(key, kind):
    panel = geos(shape=(60, 20), tested=0, noise=0.003)
    rng = np.random.default_rng(0)
    size = 0.01 * panel.groupby("geo").base.transform("mean")
    test = (panel.geo < 30) & (panel.week >= (12 + panel.geo % 4 if kind == "staggered" else 14))
    tier = np.array([1, 2, 4])[panel.geo % 3]
    dose, options = {
        "always on": (rng.choice([0, 1, 2, 4], len(panel)), {}),
        "raised": (np.where(test, np.array([0, 1, 4])[panel.geo % 3], 2), {"tested": "test"}),
        "pairs": (test * tier, {"strata": "pair"}),
        "staggered": (test * tier, {}),
    }[kind]
    panel = panel.assign(
        cost=size * dose, sales=panel.base + size * saturating(dose), test=test, pair=panel.geo % 30
    )
    found = ju.response(key, panel_of(panel, **options), per=size.groupby(panel.geo).first())
    assert_near(found, saturating, 0.25 if kind == "pairs" else 0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({"confounded": 0.1}, {}),
        ({"strata": 3}, {"strata": "court"}),
        ({}, {"cluster": "shop"}),
        ({"regions": 1200}, {}),
    ],
    ids=str,
)
def test_treatment_rows_give_a_curve_in_a_persons_dose(key, changes, options):
    found = ju.response(key, from_people(*people(**changes), **options))
    assert found.target == "a person's dose"
    assert_near(found, saturating, 0.07)


@pytest.mark.slow
def test_weights_and_tables_that_are_not_loaded(key):
    sales, ads = people()
    wanted = ju.response(key, from_people(sales, ads)).at(DOSES_SEEN)
    thinned = ads[(ads.t < 2) | (ads.index % 2 == 0)].assign(w=lambda d: 1 + (d.t >= 2))
    for data in (
        from_people(sales, thinned, weight="w"),
        from_people(unloaded(sales), unloaded(ads)),
    ):
        found = ju.response(key, data).at(DOSES_SEEN)
        assert np.all(np.abs(found.value - wanted.value) < wanted.std_error)


@pytest.mark.slow
def test_a_report_and_a_file_give_a_curve_in_the_mean_dose(key):
    sales, ads = people()
    means = ads.groupby("k", as_index=False).t.mean()
    sales = sales.assign(
        y=sales.a
        + saturating(means.t[sales.k].to_numpy())
        + np.random.default_rng(0).normal(size=len(sales))
    )
    rates = ju.fit_rates(key, ju.from_frames(None, ads, None, "t", "k", ["a"], dose=True))
    for side, target in (
        (ju.cells(means, rate="t"), "a region's dose"),
        (rates, "a population's mean dose"),
    ):
        found = ju.response(key, ju.from_frames(sales[["k", "a", "y"]], side, "y", population="k"))
        assert found.target == target
        assert_near(found, saturating, 0.05)


@pytest.mark.release
def test_the_band_allows_for_the_populations_own_effects(key):
    covered = []
    for seed in range(30):
        tables = people(seed, rows=12_000, own=0.2)
        declared = ({}, {"assigned": "rows"})
        covered.append(
            [coverage(ju.response(key, from_people(*tables, **d)), saturating) for d in declared]
        )
    allowed, ruled_out = np.mean(covered, axis=0)
    assert allowed >= 0.88 > ruled_out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The placebo test fails")
@pytest.mark.parametrize(
    "truth",
    [saturating, lambda t: np.minimum(t, 2), lambda t: 6 * t**2 / (t**2 + 3), lambda t: t],
    ids=["bow", "corner", "S", "line"],
)
def test_the_band_covers_and_the_test_keeps_its_level(key, truth):
    draws = [Tiers(80, {"spend": truth}).draw(seed) for seed in range(50)]
    curves = [ju.response(key, data_of(draw), per=draw.per) for draw in draws]
    assert np.mean([coverage(curve, truth) for curve in curves]) >= 0.88
    assert np.mean([coverage(curve, lambda t: truth(t) + 1) for curve in curves]) < 0.5
    bent = np.mean([curve.p_value < 0.05 for curve in curves])
    assert bent <= 0.12 if truth(3) == 3 else bent > 0.3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The placebo test fails")
def test_the_band_covers_a_rise_that_lies_between_the_tested_levels(key):
    covered = []
    for seed in range(60):
        start, length = np.random.default_rng(seed).uniform([0.3, 0.6], [1.8, 2])

        def truth(dose, start=start, length=length):
            return 6 * np.clip((dose - start) / length, 0, 1)

        draw = Tiers(80, {"spend": truth}).draw(seed)
        curve = ju.response(key, data_of(draw), per=draw.per)
        covered.append([coverage(curve, one, draw.doses) for one in (truth, lambda t: 1.5 * t)])
    of_truth, of_chord = np.mean(covered, axis=0)
    assert of_truth >= 0.9
    assert of_chord < 0.6


def test_the_data_can_refute_a_concave_curve(key):
    for truth in lambda t: 5 * t**2, lambda t: -2 * t, lambda t: 20 * np.maximum(t - 3.5, 0):
        draw = Tiers(80, {"spend": truth}).draw(0)
        found = ju.response(key, data_of(draw), per=draw.per)
        assert not found.is_concave
        assert np.all(np.abs(found.at(DOSES_SEEN).value - truth(DOSES_SEEN)) < 1.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxuplift.UpliftWarning")
def test_doses_that_differ_only_by_noise_bound_nothing(key):
    sales, ads = people(regions=60, rows=1200)
    ads = ads.assign(t=np.random.default_rng(0).poisson(0.5, len(ads)))
    assert ju.response(key, from_people(sales, ads)).at(1).upper == np.inf


@pytest.mark.slow
def test_straight_answers_say_when_the_data_show_a_bend(key):
    for problem, bends in (DOSES["tiers"], True), (Tiers(80, {"spend": lambda t: 2 * t}), False):
        data = ju.cross_fit(key, data_of(problem.draw(0)))
        for answer in ju.lift(key, data), ju.average_uplift(key, data):
            assert ("average over the tested doses" in " ".join(repr(answer).split())) == bends
    for truth, bends in (saturating, True), (lambda t: 0.25 * t, False):
        data = ju.cross_fit(key, data_of(Frequency(30, truth).draw(0)))
        for answer in ju.lift(key, data), ju.average_uplift(key, data):
            assert ("average over the tested doses" in " ".join(repr(answer).split())) == bends
    with pytest.warns(ju.UpliftWarning, match="allocate"):
        policy = ju.choose_policy(ju.fit(key, data), np.zeros((5, 2)), cost=0.1, budget=1e6)
    assert "allocate" in repr(policy)


def test_bad_input_names_its_cause(key):
    data = data_of(TIERS)
    for per, message in [
        ({0: 1.0}, r"no size for the region\(s\) \[1, 2"),
        (TIERS.per | {3: 0}, r"missing, zero or negative for \[3\]"),
        (TIERS.per | {3: None}, r"missing, zero or negative for \[3\]"),
        (TIERS.per | {3: "many"}, "one number for each region"),
        ([*TIERS.per.values()], "by label"),
    ]:
        with pytest.raises(ValueError, match=message):
            ju.response(key, data, per=per)
    panel = geos()
    with pytest.raises(ValueError, match="at least three distinct doses"):
        ju.response(key, panel_of(panel), per=panel.groupby("geo").cost.max().clip(1))
    both = TIERS.treatments | {"tv": 2 * TIERS.treatments["spend"]}
    with pytest.raises(ValueError, match=r"\['spend', 'tv'\] move together"):
        ju.response(
            key,
            data_of(TIERS._replace(treatments=both, cells={"rate": ["spend", "tv"]})),
            per=TIERS.per,
        )


def test_the_plot_has_the_curve_and_the_measured_points(curve):
    ax = ju.plot_response(curve)
    line, points = ax.lines[:2]
    assert line.get_ydata()[-1] == pytest.approx(curve.at(4).value, rel=1e-4)
    assert points.get_xdata() == pytest.approx([0.5, 1, 2, 4], rel=1e-4)
    assert points.get_ydata() == pytest.approx(TIERS.curves["spend"](points.get_xdata()), abs=0.8)
    plt.close(ax.figure)


def test_curves_are_saved_alone_or_together(tmp_path, curve):
    path = tmp_path / "curves.npz"
    ju.save(path, curve)
    assert ju.load(path).at(2) == curve.at(2)
    ju.save(path, {"spend": curve, "tv": dataclasses.replace(curve, treatment="tv")})
    assert [*ju.load(path)] == ["spend", "tv"]
    ju.save(path, dataclasses.replace(curve, knots=curve.knots[::-1]))
    with pytest.raises(ValueError, match="damaged"):
        ju.load(path)
