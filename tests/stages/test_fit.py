import jax
import numpy as np
import pytest

import jaxuplift as ju
from benchmarks.problems.tables import TABLES
from jaxuplift.minimax.learned import bin_columns
from jaxuplift.scenarios import ROUGH, SCENARIOS, constant, expit, normal
from tests.helpers import (
    identical_policies,
    labels,
    rmse,
    standard_errors_from,
    variant,
    warns,
)


def test_fit_is_accurate_and_says_what_it_learned(draw, model):
    assert rmse(model, draw) < 0.17
    text = str(model)
    assert "10,000 outcome rows" in text
    assert [name for name in model.encoding.names if name in text] == ["x0", "x2"]
    assert "policy gap: 0.5" in text


def test_the_same_key_gives_the_same_model(key, data, model):
    np.testing.assert_array_equal(ju.fit(key, data).alpha, model.alpha)


def test_offsets_units_and_the_scale_of_weights_change_nothing(key, draw, model):
    unit, offset = np.array([1e5, 1, 86_400 * 30, 1e-3, 1]), np.array([0, 0, 1.7e9, 0, 5])
    (x, y, k), (x_t, t, k_t) = draw[:2]
    data = ju.separate_labels(
        (x * unit + offset, 100 * y + 1000, 1 - k, np.full(len(x), 0.001)),
        (x_t * unit + offset, t, 1 - k_t, np.full(len(x), 50)),
    )
    found = ju.predict(ju.fit(key, data), draw.x_test * unit + offset) / 100
    assert np.std(found - ju.predict(model, draw.x_test)) < 0.01


def test_row_weights_choose_the_population(key):
    kept, ignored = (
        SCENARIOS["linear"].draw(0, 0.5),
        variant("linear", uplift=constant(-3)).draw(1, 0.5),
    )
    mixed = [
        [*map(np.concatenate, zip(a, b, strict=True))]
        for a, b in zip(kept[:2], ignored[:2], strict=True)
    ]
    weight = np.repeat([1.0, 0.0], 5000)
    assert rmse(ju.fit(key, ju.separate_labels(*((*t, weight) for t in mixed))), kept) < 0.3
    assert rmse(ju.fit(key, ju.separate_labels(*mixed)), kept) > 1


def test_noise_is_not_taken_for_heterogeneity(key):
    draw = SCENARIOS["constant"].draw(0)
    assert np.std(ju.predict(ju.fit(key, labels(draw)), draw.x_test)) < 0.08


def test_policies_that_cross_get_fits_of_their_own(key):
    scenario = SCENARIOS["crossing"]
    draw, (first, second) = scenario.draw(200), scenario.policies
    gap = first(draw.outcomes.x) - second(draw.outcomes.x)
    assert np.std(ju.diagnose(key, labels(draw)).gap - gap) < 0.1 * gap.std()


def test_thresholds_are_found(key):
    draw = variant("segments", covariates=normal(5)).draw(0)
    assert rmse(ju.fit(key, labels(draw)), draw) < 0.283


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(9000, 1000, 5000, 5000), (5000, 5000, 1000, 9000)])
def test_uneven_populations_give_no_bias(key, sizes):
    draw = variant("constant", sizes=sizes).draw(0)
    assert rmse(ju.fit(key, labels(draw)), draw) < 0.25


def test_binary_outcomes_stay_in_range(key):
    draw = variant("logistic", covariates=normal(5, 3.0)).draw(0)
    with warns("barely differ"):
        model = ju.fit(key, labels(draw))
    assert np.abs(ju.predict_interval(model, draw.x_test)).max() == 1
    assert np.abs(ju.predict(model, draw.x_test)).max() <= 1


def test_constant_and_duplicate_columns_work(key, draw):
    def spoil(x):
        return np.column_stack([x[:, :3], x[:, 0], np.full(len(x), 7)])

    data = ju.separate_labels(*((spoil(x), *rest) for x, *rest in draw[:2]))
    assert rmse(ju.fit(key, data), draw._replace(x_test=spoil(draw.x_test))) < 0.25


def test_a_constant_outcome_has_no_uplift(key, draw):
    x, _, k = draw.outcomes
    data = ju.separate_labels((x, np.full(len(x), 3.0), k), draw.treatments)
    with warns("0 event"):
        assert np.abs(ju.predict(ju.fit(key, data), draw.x_test)).max() < 1e-5


def test_identical_policies_warn_and_give_unbounded_intervals(key):
    draw = identical_policies().draw(0)
    with pytest.warns(ju.UpliftWarning, match="not identified"):
        model = ju.fit(key, labels(draw))
    assert np.isinf(ju.predict_interval(model, draw.x_test)).all()
    # Dividing by a lever that is noise would give huge numbers.
    assert np.abs(ju.predict(model, draw.x_test)).max() < 1


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("outliers", 100),
        ("uneven", 100),
        pytest.param("tails", 8, marks=pytest.mark.slow),
        pytest.param("tails", 18, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*far outside")
def test_rough_outcomes_do_not_lose_to_a_constant(key, name, seed):
    draw = ROUGH[name].draw(seed)
    assert rmse(ju.fit(key, labels(draw)), draw) < 0.75 * draw.uplift_test.std()


@pytest.mark.release
def test_an_effect_through_rare_large_purchases_is_not_clipped_away(key):
    found = []
    for seed in range(25):
        (x, _, k), treatments, t, x_test, _ = SCENARIOS["constant"].draw(seed)
        rng = np.random.default_rng([seed, 1])
        y = rng.normal(size=len(x)) + 200 * t * (rng.random(len(x)) < 1 / 200)
        data = ju.cross_fit(key, ju.separate_labels((x, y, k), treatments))
        found.append(
            [ju.predict(ju.fit(key, data), x_test).mean(), ju.average_uplift(key, data).value]
        )
    for values in np.transpose(found):
        assert standard_errors_from(values, 1) < 3 < standard_errors_from(values, 0)


@pytest.mark.release
def test_a_study_of_tiny_data_sets_is_one_vmap(key):
    scenario = variant("small", policies=(constant(0.9), constant(0.0)))
    draws = [scenario.draw(seed, scale=0.12) for seed in range(20)]
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *(draw[:2] for draw in draws))

    def study(tables):
        model, x = ju.fit(key, ju.separate_labels(*tables)), draws[0].x_test
        z, rules = model.basis._scaled(x), model.basis.terms.rules
        return ju.predict(model, x), bin_columns(z, rules.warp, rules.tables.shape[-1])

    found, bins = map(np.asarray, jax.jit(jax.vmap(study))(stacked))
    truth = draws[0].uplift_test
    assert np.sqrt(np.mean((found - truth) ** 2)) < truth.std()  # that of the best constant
    # A rule steps at the edge of a bin, and rounding puts a few rows on its other side.
    wanted, wanted_bins = study(draws[3][:2])
    is_alike = np.all(bins[3] == wanted_bins, axis=0)
    assert is_alike.mean() > 0.995
    np.testing.assert_allclose(found[3, is_alike], wanted[is_alike], atol=1e-3)


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:.*barely differ")
def test_the_error_beside_steep_steps_keeps_falling_with_more_rows(key):
    def error(scale):
        draws = [SCENARIOS["logistic"].draw(seed, scale=scale) for seed in (102, 103, 104)]
        return np.mean([rmse(ju.fit(key, labels(draw)), draw) for draw in draws])

    assert error(10) < 0.85 * error(1)


@pytest.mark.release
def test_200_columns_work(key):
    draw = variant("sparse", covariates=normal(200)).draw(0)
    assert rmse(ju.fit(key, labels(draw)), draw) < 0.7 * draw.uplift_test.std()


@pytest.mark.release
@pytest.mark.filterwarnings("ignore:.*far outside")  # as a few rows of its log-normal columns are
def test_a_wide_skewed_table_beats_a_constant_on_every_draw(key):
    for seed in range(4):
        draw = TABLES["wide"].draw(seed)
        assert rmse(ju.fit(key, labels(draw)), draw) < 0.85 * draw.uplift_test.std()


@pytest.mark.slow
def test_heavy_tailed_spend_gives_no_wild_predictions(key):
    (x, _, k), treatments, t, x_test, _ = SCENARIOS["linear"].draw(0)
    rng = np.random.default_rng(0)
    spend = (rng.random(len(x)) < 0.05 + 0.05 * t * expit(x[:, 0])) * rng.lognormal(0, 1.5, len(x))
    found = ju.predict(ju.fit(key, ju.separate_labels((x, spend, k), treatments)), x_test)
    assert np.abs(found).max() < 1


@pytest.mark.slow
def test_float64_works(x64, key, draw):
    model = ju.fit(key, labels(draw))
    assert model.alpha.dtype == np.float64
    assert rmse(model, draw) < 0.17
