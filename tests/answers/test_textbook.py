"""With a constant uplift and large populations, every route is two-stage least squares."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.answers.scores.terms import TARGETS
from jaxuplift.reference import two_stage

RATES = np.array([[0.05, 0.1], [0.7, 0.1], [0.1, 0.75], [0.4, 0.45], [0.3, 0.05], [0.85, 0.05]])
SIZES = np.array([1, 40, 3, 9, 2, 5.0])  # a skewed column of whole populations
ROUTES, KINDS = ("rows", "file", "counts", "exact rates"), ("flag", "dose", "arms")
VARIANTS = ("plain", "weights", "control", "population's control", "own effects", "features")


class Case(NamedTuple):
    data: ju.SeparateLabels
    tables: tuple  # as the reference takes them


def table(rng, rows, kind, variant):
    k = rng.choice(6, rows, p=np.array([3, 2, 2, 1, 1, 2]) / 11)
    frame = pd.DataFrame({"k": k, "x": rng.normal(size=rows), "size": SIZES[k], "w": 1.0})
    if variant == "weights":
        frame["w"] = rng.uniform(0.5, 2, rows) * rng.uniform(0.3, 3, 6)[k]
    draw, rates = rng.random(rows), RATES[k]
    frame["a"] = rng.poisson(3 * rates[:, 0]) if kind == "dose" else 1 * (draw < rates[:, 0])
    frame["b"] = (kind == "arms") * (draw > 1 - rates[:, 1])
    frame["t"] = (
        np.where(frame.b, "b", np.where(frame.a, "a", "none")) if kind == "arms" else frame.a
    )
    rest = {
        "control": frame.x,
        "features": frame.x,
        "population's control": 0.5 * frame["size"],
        "own effects": np.array([0.2, 0.3, 0.1, -0.4, -0.2, 0])[k],
    }
    return frame.assign(y=20 + 2 * frame.a - frame.b + rest.get(variant, 0) + rng.normal(size=rows))


def case(key, route, kind, variant, seed=0):
    rng, names = np.random.default_rng(seed), ["a", "b"][: 1 + (kind == "arms")]
    sales, ads = (table(rng, rows, kind, variant) for rows in (12_000, 9000))
    columns = {"control": ["x"], "features": ["x"], "population's control": ["size"]}.get(
        variant, []
    )
    role = "features" if variant == "features" else "controls"
    roles = {"features": [], role: columns}
    declared = {"dose": {"dose": True}, "arms": {"untreated": "none"}}.get(kind, {})
    first = ads[columns], ads[names], ads.k, ads.w
    if route in ("rows", "file"):
        side, declared = ads[["k", "t", "w", *columns]], declared | {"treatment": "t"}
        if route == "file":
            alone = ju.from_frames(None, side, population="k", weight="w", **roles, **declared)
            side, declared = ju.fit_rates(key, alone), {}
    else:
        report = ads.assign(people=1).groupby("k", as_index=False)[["people", *names]].sum()
        side, first = ju.cells(report, names, "people"), (ads[[]], ads[names], ads.k)
        roles = {"features": [], role.replace("features", "extra_features"): columns}
        if route == "exact rates":
            report[names] = report[names].div(report.pop("people"), axis=0)
            side, declared = ju.cells(report, rate=names), {}
            first = report[[]], report[names], report.k
    data = ju.from_frames(sales, side, "y", population="k", weight="w", **roles, **declared)
    tables = (sales[columns], sales.y, sales.k, sales.w), first
    return Case(ju.cross_fit(key, data), [[np.asarray(part) for part in t] for t in tables])


def each_treatment(found):
    return [*found.values()] if isinstance(found, dict) else [found]


def crossed():
    """Every case. The quick ones have each variant, and each pair of a route and a kind."""
    for (i, route), (j, kind), (m, variant) in itertools.product(
        *map(enumerate, (ROUTES, KINDS, VARIANTS))
    ):
        is_quick = m == (i * len(KINDS) + j) % len(VARIANTS)
        yield pytest.param(route, kind, variant, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("route", "kind", "variant"), [*crossed()])
def test_every_route_and_target_is_the_reference(key, route, kind, variant):
    data, tables = case(key, route, kind, variant)
    value, error = two_stage(*tables, spread=ju.diagnose(key, data).population_spread)
    # A feature lets the lever and the uplift vary by chance, as the reference's cannot.
    close = 0.25 if variant == "features" else 0.1
    for target in TARGETS:
        found = np.array(
            [e[:2] for e in each_treatment(ju.average_uplift(key, data, target=target))]
        )
        np.testing.assert_allclose((found[:, 0] - value) / error, 0, atol=close, err_msg=target)
        np.testing.assert_allclose(found[:, 1], error, rtol=0.05, err_msg=target)
    predicted = np.asarray(ju.predict(ju.fit(key, data), data.outcomes.x)).mean(axis=0)
    np.testing.assert_allclose((predicted - value) / error, 0, atol=close, err_msg="fit")
