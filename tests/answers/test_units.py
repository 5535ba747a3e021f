"""In any unit from 1e-12 to 1e12, the answer is the same one in that unit."""

import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju

LARGE = 2.0**40  # about 1e12, and a power of two changes no digit of the data
UNITS = [(LARGE, [1 / LARGE, LARGE]), (1 / LARGE, [LARGE, 1 / LARGE])]


def channels(key, route, y_unit, t_units):
    """Two doses in twelve regions, with stores as the clusters."""
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.2, 3, (12, 2))

    def table(rows):
        frame = pd.DataFrame({"k": rng.integers(12, size=rows), "x": rng.normal(size=rows)})
        t = rng.gamma(2, rates[frame.k] / 2)
        y = t[:, 0] * (1 + frame.x / 2) - t[:, 1] + 0.1 * (frame.k % 2) + rng.normal(size=rows)
        frame[["a", "b"]], frame["y"], frame["x"] = t * t_units, y * y_unit, frame.x * y_unit
        return frame.assign(store=rng.integers(100, size=rows))

    sales, ads = table(3000).drop(columns=["a", "b"]), table(1500).drop(columns="y")
    options = {"treatment": ["a", "b"], "dose": True}
    if route == "exact rates":
        report = pd.DataFrame(rates * t_units, columns=["a", "b"]).reset_index(names="k")
        ads, options = ju.cells(report, rate=["a", "b"]), {"extra_features": ["x"]}
    data = ju.from_frames(sales, ads, "y", population="k", cluster="store", **options)
    return sales, ju.cross_fit(key, data)


def answers(key, route, y_unit, t_units):
    """For each kind of answer, numbers by treatments, in the plain units."""
    sales, data = channels(key, route, y_unit, np.array(t_units))
    model, diagnosis = ju.fit(key, data), ju.diagnose(key, data)
    found = {
        target: np.transpose([e[:4] for e in ju.average_uplift(key, data, target=target).values()])
        for target in ("all rows", "gap-weighted", "squared-gap-weighted")
    }
    found["intervals"] = np.concatenate(ju.predict_interval(model, sales[:50]))
    found["report"] = np.stack([model.report.average, model.report.spread])
    found["slope"] = diagnosis.populations.slope
    found = {name: np.asarray(part, float) * t_units / y_unit for name, part in found.items()}
    return found | {"agreement": diagnosis.agreement, "strength": np.log(diagnosis.gap_z)}


@pytest.mark.slow
@pytest.mark.parametrize("route", ["rows", "exact rates"])
def test_no_answer_depends_on_a_unit(key, route):
    wanted = answers(key, route, 1.0, [1.0, 1.0])
    for units in UNITS:
        for name, found in answers(key, route, *units).items():
            np.testing.assert_allclose(found, wanted[name], rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("unit", [1 / LARGE, LARGE])
def test_the_plan_of_a_dose_is_in_its_unit(unit):
    def error(unit):
        rates = unit * np.array([1.0, 3.0])
        design = ju.plan(1000, np.inf, rates, uplift=0.0, noise=1.0, kind="doses")
        return unit * float(design.std_error)

    assert error(unit) == pytest.approx(error(1.0), rel=1e-4)
