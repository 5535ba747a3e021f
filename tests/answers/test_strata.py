"""Within strata, every route and answer is right where ignoring them is not."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.answers.scores.terms import TARGETS
from jaxuplift.reference import two_stage
from tests.helpers import (
    build,
    courts,
    courts_reference,
    jit_once,
    reference_table,
    relative,
    warns,
    within,
    within_courts,
)

BOTH = ["court", "year"]
DECLARED = {"flag": {}, "dose": {"dose": True}, "two flags": {}}


@pytest.fixture(scope="module")
def judged(key):
    """The tables, in which the uplift is 1 + a, and their cross-fitted data."""
    tables = courts(rows=(12_000, 9000), years=2, uplift=lambda d: 1 + d.a)
    return tables, ju.cross_fit(key, within_courts(*tables, BOTH))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["rows", "file", "counts", "file of counts"])
@pytest.mark.parametrize("kind", DECLARED)
def test_large_populations_give_the_references_estimate(key, tmp_path, route, kind):
    outcomes, treatments = courts(shape=(3, 4), rows=(12_000, 24_000), years=2)
    rng, names = np.random.default_rng(0), ["t", "u"][: 1 + (kind == "two flags")]
    treatments["u"] = 1 * (rng.random(24_000) < 0.2 + 0.6 * (treatments.seat % 3 == 0))
    if kind == "dose":
        treatments["t"] = rng.poisson(3 * treatments.rate)
    tables = reference_table(outcomes, "y"), reference_table(treatments, names)
    value, error = two_stage(*tables, strata=[t[BOTH].to_numpy() for t in (outcomes, treatments)])

    roles = {"population": "k", "features": [], "strata": BOTH}
    side, declared = treatments, DECLARED[kind] | {"treatment": names}
    if "counts" in route:
        report = treatments.assign(n=1).groupby(["k", *BOTH], as_index=False)[["n", *names]].sum()
        side, declared = ju.cells(report, names, "n"), DECLARED[kind]
    if "file" in route:
        rates = ju.fit_rates(key, ju.from_frames(None, side, **roles, **declared))
        ju.save(tmp_path / "rates.npz", rates)
        side, declared = ju.load(tmp_path / "rates.npz"), {}
    data = ju.cross_fit(key, ju.from_frames(outcomes, side, "y", **roles, **declared))
    for target in TARGETS:
        found = ju.average_uplift(key, data, target=target)
        found = np.array([e[:2] for e in (found.values() if len(names) > 1 else [found])])
        np.testing.assert_allclose((found[:, 0] - value) / error, 0, atol=0.3, err_msg=target)
        np.testing.assert_allclose(found[:, 1], error, rtol=0.1, err_msg=target)


def test_the_average_is_found_only_within_the_strata(key, judged):
    tables, data = judged
    found, (_, error) = ju.average_uplift(key, data), courts_reference(*tables, BOTH)
    assert found.target == "all rows"
    assert within(found, 1, error)
    assert ju.average_uplift(key, build(*tables, features=["a"])).value > 1 + 10 * error
    assert ju.diagnose(key, data).warnings == ()


def test_every_answer_takes_strata_and_predict_needs_none(key, judged, tmp_path):
    (outcomes, _), data = judged
    ju.save(tmp_path / "model.npz", ju.fit(key, data))
    model, x = ju.load(tmp_path / "model.npz"), pd.DataFrame({"a": [-1.0, 0, 1]})
    lower, upper = np.asarray(ju.predict_interval(model, x))
    assert np.all((lower < 1 + x.a) & (1 + x.a < upper) & (upper - lower < 1.2))

    by_name, by_labels = (ju.average_uplift(key, data, by=by) for by in ("court", outcomes.court))
    assert by_name == by_labels
    groups = ju.average_uplift(key, data, by=lambda x: x[:, 0] > 0)
    policy = ju.evaluate_policy(key, ju.choose_policy(model, outcomes, top_share=0.5), data)
    half = np.sqrt(2 / np.pi)  # the mean of a positive normal
    answers = [
        (groups[True], 1 + half),
        (ju.linear_projection(key, data)["a"], 1),
        (ju.evaluate(key, lambda x: x[:, 0], data).auuc_gain, 0.5 / np.sqrt(np.pi)),
        (policy, (1 + half) / 2),
    ]
    for found, truth in answers:
        assert abs(found.value - truth) < 3 * found.std_error < 0.5 * truth
    bounds = ju.sensitivity(key, data, 0.05)
    assert bounds.lower < ju.average_uplift(key, data).lower < 1 < bounds.upper


def test_split_and_residualize_keep_the_strata(key, judged):
    tables, data = judged
    error = courts_reference(*tables, BOTH)[1]
    for part in ju.split(key, data, 0.5):
        assert within(ju.average_uplift(key, part), 1, 2**0.5 * error)
    model = ju.fit_minimax(ju.residualize(key, data), ju.ConstantBasis(), 0.0, 0.0)
    assert abs(model.alpha[0] - 1) < 3 * error
    with pytest.raises(ValueError, match="Call residualize first"):
        ju.fit_minimax(dataclasses.replace(data, fitted=None), ju.ConstantBasis())


def test_a_strata_effect_that_varies_with_x_does_not_pass_for_uplift(key):
    outcomes, treatments = courts(rows=(12_000, 12_000))
    level = treatments.groupby("court").rate.mean()[outcomes.court].to_numpy()
    outcomes["y"] += 10 * level * outcomes.a
    found = ju.linear_projection(key, within_courts(outcomes, treatments))["a"]
    assert abs(found.value) < 3 * found.std_error < 0.4


def test_a_lottery_has_a_gap_in_each_stratum(key):
    """One gap for all would weight the strata by theirs, and give 1.5."""
    gap = np.tile([0.1, 0.3], 3)
    tables = courts(0, (6, 2), (24_000, 48_000), gap=gap, uplift=lambda d: 2 * (d.court % 2))
    found = ju.average_uplift(key, within_courts(*(t.assign(k=t.seat) for t in tables)))
    assert found.target == "all rows"
    assert abs(found.value - 1) < 3 * found.std_error < 0.25


def test_a_stratum_may_be_a_feature(key):
    tables = courts(0, (4, 6), (12_000, 12_000), uplift=lambda d: 2 * (d.court % 2))
    tables = [table.assign(court=table.court.map("c{}".format)) for table in tables]
    data = ju.cross_fit(key, within_courts(*tables, features=["a", "court"]))
    for found, truth in zip(
        ju.average_uplift(key, data, by="court").values(), [0, 2, 0, 2], strict=True
    ):
        assert abs(found.value - truth) < 3 * found.std_error < 0.7
    predicted = ju.predict(ju.fit(key, data), pd.DataFrame({"a": 0, "court": ["c0", "c1"]}))
    np.testing.assert_allclose(predicted, [0, 2], atol=0.5)


@pytest.mark.parametrize("roles", [{"strata": "court"}, {"features": ["a", "court"], "strata": []}])
@pytest.mark.slow
def test_rows_of_a_stratum_with_no_lever_are_not_identified(key, roles):
    gap = 0.3 * (np.arange(8) < 4)
    tables = courts(rows=(8000, 16_000), gap=gap, uplift=lambda d: 1 + 2 * (d.court >= 4))
    data = within_courts(*(t.assign(court=t.court.map("c{}".format)) for t in tables), **roles)
    data = ju.cross_fit(key, data)
    with warns("On 50% of the outcome rows.*" + ("'c4', 'c5'" if roles["strata"] else "'court'")):
        found = ju.average_uplift(key, data)
    assert found.target == "trimmed rows"
    assert abs(found.value - 1) < 3 * found.std_error < 0.5
    np.testing.assert_array_equal(ju.diagnose(key, data).identified_rows, tables[0].court < 4)


def test_strata_too_small_for_a_lever_of_their_own_get_a_weighted_target(key):
    data = within_courts(*courts(0, (2000, 2), (8000, 16_000), gap=0.2, uplift=lambda d: 3))
    data = ju.cross_fit(key, data)
    with warns("too few treatment rows to show a lever"):
        answers = [ju.average_uplift(key, data, target=target) for target in (None, *TARGETS)]
    assert answers[0].target == "squared-gap-weighted"
    for found in answers[:1] + answers[3:]:
        assert abs(found.value - 3) < 3 * found.std_error < 0.7
    with warns("too few treatment rows to show a lever"):
        lift = ju.lift(key, data)
    assert answers[1].upper == answers[2].upper == lift.total.upper == np.inf
    assert lift.per_unit.target == "squared-gap-weighted"


def test_codes_that_enter_as_a_slope_are_pointed_to_strata(key):
    tables = courts(shape=(20, 5))
    with pytest.raises(ValueError, match=r"'court' enters as a slope.*strata="):
        ju.average_uplift(key, build(*tables, features=[], controls=["court"]))
    # With nothing for the codes to explain, they are taken as they are.
    ju.average_uplift(
        key, within_courts(*(t.assign(n=t.k % 7) for t in tables), controls=["n"], features=[])
    )


def test_a_supplied_mean_need_not_know_the_strata(key):
    tables = courts()
    data = ju.with_nuisances(within_courts(*tables), outcome_mean=tables[0].a)
    assert within(ju.average_uplift(key, data), 1, courts_reference(*tables)[1])


def test_known_policies_are_centred_within_the_strata(key):
    """The strata differ in their mix of the two populations, and in their outcome."""
    rng = np.random.default_rng(0)

    def table():
        s = rng.integers(2, size=8000)
        k = 1 * (rng.random(8000) < 0.2 + 0.6 * s)
        t = 1 * (rng.random(8000) < 0.2 + 0.6 * k)
        y = 5 * s + t + rng.normal(size=8000)
        return pd.DataFrame({"court": s, "k": k, "t": t, "y": y, "a": rng.normal(size=8000)})

    tables = table().drop(columns="t"), table().drop(columns="y")
    data = ju.with_nuisances(within_courts(*tables), policies={0: 0.2, 1: 0.8})
    assert within(ju.average_uplift(key, data), 1, courts_reference(*tables)[1])


@pytest.mark.release
def test_a_traced_fit_with_strata_is_the_plain_one(key):
    tables = courts(rows=(3000, 3000), years=2, uplift=lambda d: 1 + d.a)
    data, x = within_courts(*tables, BOTH), np.linspace(-2, 2, 9)[:, None]
    traced = jax.device_get(jit_once(ju.fit)(key, data))
    assert relative(ju.predict(traced, x), ju.predict(ju.fit(key, data), x)) < 0.05
