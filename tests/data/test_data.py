import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxuplift as ju
from tests.helpers import labels, relative, tables

OUTCOMES, TREATMENTS = tables()
BASIS = ju.GaussianBasis(OUTCOMES[0][:8], 2.0)


def answer(outcomes=OUTCOMES, treatments=TREATMENTS, **options):
    model = ju.fit_minimax(ju.separate_labels(outcomes, treatments, **options), BASIS, 0.01, 0.01)
    return np.asarray(ju.predict(model, OUTCOMES[0]))


def changed(table, position, value):
    return (*table[:position], value, *table[position + 1 :])


@pytest.mark.parametrize(
    ("off", "on", "treated"),
    [
        (-1, 1, None),
        (False, True, None),
        ("no ", " YES", None),
        ("0", "1", None),
        ("left", "right", "Right"),
        (2, 1, 1),
        (1, 0, 0),
    ],
)
def test_treatment_codings_agree(off, on, treated):
    t = np.where(TREATMENTS[1] == 1, on, off)
    assert relative(answer(treatments=changed(TREATMENTS, 1, t), treated=treated), answer()) < 1e-5


@pytest.mark.parametrize("names", [("b", "a"), (7, 3), (True, False), (0.1, 0.2), ("x ", " y")])
def test_population_labels_do_not_matter(names):
    renamed = [changed(t, 2, np.where(t[2] == 0, *names)) for t in (OUTCOMES, TREATMENTS)]
    assert relative(answer(*renamed), answer()) < 1e-4


@given(st.integers(0, 2**32 - 1), st.floats(1e-6, 1e6))
def test_row_order_and_the_scale_of_weights_do_not_matter(seed, scale):
    order = np.random.default_rng(seed).permutation(len(OUTCOMES[0]))
    shuffled = changed([part[order] for part in OUTCOMES], 3, scale * OUTCOMES[3][order])
    assert relative(answer(shuffled), answer()) < 1e-4


@pytest.mark.parametrize("convert", [np.ndarray.tolist, jax.numpy.asarray, pd.DataFrame])
def test_containers_agree(convert):
    x, y, k, weight = OUTCOMES
    assert relative(answer([convert(v) for v in (x, y[:, None], k, weight)]), answer()) < 1e-5


def test_a_flat_x_is_one_column():
    flat = [changed(table, 0, table[0][:, 0]) for table in (OUTCOMES, TREATMENTS)]
    assert ju.separate_labels(*flat).outcomes.x.shape == (700, 1)


def test_named_columns_are_matched_by_name():
    frames = [pd.DataFrame(table[0], columns=list("abc")) for table in (OUTCOMES, TREATMENTS)]
    shuffled = changed(TREATMENTS, 0, frames[1][list("cab")])
    assert relative(answer(changed(OUTCOMES, 0, frames[0]), shuffled), answer()) < 1e-5


def test_later_changes_to_an_array_do_not_reach_the_data():
    x = OUTCOMES[0].astype(np.float32)
    data = ju.separate_labels(changed(OUTCOMES, 0, x), TREATMENTS)
    x[:] = 0
    assert data.outcomes.x.any()


def spoiled(position, value, table=OUTCOMES):
    array = table[position].astype(object if value is None else float)
    array[[5, 9]] = value
    return changed(table, position, array)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        (spoiled(0, np.nan), "outcomes x has NaN.* 2 row.*row 5"),
        (spoiled(1, np.inf), "outcomes y has NaN, infinity.* 2 row.*row 5"),
        (spoiled(1, 1e300), "too large"),
        (spoiled(2, np.nan), "population has NaN.*row 5"),
        (spoiled(2, None), "population has an empty label.*row 5"),
        (spoiled(2, 2), r"\[0, 1, 2\].*\[0, 1\]"),
        (spoiled(3, -1), "weight has a negative value in 2 row.*row 5"),
        (changed(OUTCOMES, 1, np.ma.masked_less(OUTCOMES[1], 0)), "masked"),
        (changed(OUTCOMES, 1, OUTCOMES[1][1:]), "y has 699 rows"),
        (changed(OUTCOMES, 1, OUTCOMES[0]), "one value per row"),
        (changed(OUTCOMES, 1, ["1,5"] * 700), "must hold numbers"),
        (changed(OUTCOMES, 0, OUTCOMES[0][:, :2]), "3 column.*2 are needed"),
        (changed(OUTCOMES, 0, np.broadcast_to(0.0, (700, 10**6))), "past the limit"),
        (changed(OUTCOMES, 2, OUTCOMES[2] + 1), r"\[1, 2\].*\[0, 1\]"),
        (changed(OUTCOMES, 3, OUTCOMES[2]), "population 0 in outcomes is empty"),
        ([part[:0] for part in OUTCOMES], "empty"),
        (OUTCOMES[:2], r"must be \(x, y, population\)"),
        ((OUTCOMES[0], pd.Series(OUTCOMES[1])[::-1], pd.Series(OUTCOMES[2])), "different indexes"),
    ],
)
def test_bad_outcomes_are_refused(outcomes, message):
    with pytest.raises(ValueError, match=message):
        ju.separate_labels(outcomes, TREATMENTS)


@pytest.mark.parametrize(
    ("t", "message"),
    [
        (np.zeros(500), "not identified: nobody"),
        (np.ones(500), "not identified: everybody"),
        (TREATMENTS[1] + 1, r"labels \[1, 2\]"),
        (np.arange(500) % 3 - 1, r"labels \[-1, 0, 1\]"),
        (np.where(TREATMENTS[1], "a", "b"), "treated="),
    ],
)
def test_bad_treatments_are_refused(t, message):
    with pytest.raises(ValueError, match=message):
        ju.separate_labels(OUTCOMES, changed(TREATMENTS, 1, t))


def test_a_column_that_float32_would_blur_is_refused():
    ju.separate_labels(changed(OUTCOMES, 0, OUTCOMES[0] * 86_400 + 1.7e9), TREATMENTS)
    with pytest.raises(ValueError, match=r"Column 0 of outcomes x.*offset"):
        ju.separate_labels(changed(OUTCOMES, 0, OUTCOMES[0] + 1.7e9), TREATMENTS)


@pytest.mark.parametrize("t", [TREATMENTS[1], 2 * TREATMENTS[1] - 1])
def test_data_can_be_built_from_traced_arrays(t):
    @jax.jit
    def traced(outcomes, treatments):
        model = ju.fit_minimax(ju.separate_labels(outcomes, treatments), BASIS, 0.01, 0.01)
        return ju.predict(model, outcomes[0])

    assert relative(traced(OUTCOMES, changed(TREATMENTS, 1, t)), answer()) < 1e-4


def test_split_is_disjoint_and_keeps_clusters_whole(key, draw):
    train, holdout = ju.split(key, labels(draw), 0.2)
    assert (len(train.outcomes.x), len(holdout.treatments.x)) == (8000, 2000)
    assert not set(train.outcomes.x[:, 0].tolist()) & set(holdout.outcomes.x[:, 0].tolist())
    stores = np.arange(10_000) % 50
    data = ju.separate_labels(*draw[:2], clusters=(stores, stores.astype(str)))
    train, holdout = ju.split(key, data, 0.2)
    assert data.clusters == 50
    assert not set(train.outcomes.cluster.tolist()) & set(holdout.treatments.cluster.tolist())
