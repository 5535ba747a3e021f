import dataclasses
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift import demo
from tests.helpers import build, campaign, courts, geos, panel_of, warns, within_courts


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


@pytest.fixture(scope="module")
def evaluation(key, model, holdout):
    return ju.evaluate(key, model, holdout)


def test_the_curve_is_drawn_with_its_band(ax, evaluation):
    assert ju.plot_curve(evaluation, ax, label=r"$\bad$") is ax
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), evaluation.curve.value)
    assert len(ax.collections) == 1


def test_calibration_is_drawn(ax, evaluation):
    points = ju.plot_calibration(evaluation, ax).lines[1]
    np.testing.assert_array_equal(points.get_ydata(), evaluation.calibration.measured)


@pytest.mark.slow
def test_a_feature_is_drawn_with_its_slope(ax, draw, model):
    slope = np.polyfit(*ju.plot_feature(model, draw.x_test, "x0", ax).lines[0].get_data(), 1)[0]
    assert slope == pytest.approx(0.6, abs=0.15)


def test_names_and_levels_are_plain_text(ax, draw):
    name, levels = r"price in $ or \frac$", np.array(["$_^$", "b"])
    frames = [
        pd.DataFrame({name: levels[(x[:, 0] > 0) * 1], "label": label, "k": k})
        for x, label, k in draw[:2]
    ]
    model = ju.fit_minimax(ju.from_frames(*frames, "label", "label", "k"), ju.LinearBasis())
    ju.plot_feature(model, frames[0], name, ax)
    assert [ax.get_xlabel(), *(t.get_text() for t in ax.get_xticklabels())] == [name, *levels]


def test_the_gap_counts_every_row(ax, key, fitted):
    bars = ju.plot_gap(ju.diagnose(key, fitted), ax).containers[0]
    assert sum(bar.get_height() for bar in bars) == 10_000


@pytest.mark.slow
def test_a_flag_is_drawn_as_points_and_an_unknown_place_fills_the_axes(ax, key):
    sales, ads = campaign(change=lambda d, _: d.assign(c=d.c > 0, k=d.k * (d.a < 0.5)))
    with warns("do not overlap"):
        model = ju.fit(key, build(sales, ads))
    assert ju.plot_feature(model, sales, "c", ax).lines[0].get_linestyle() == "None"
    ax.clear()
    _, unbounded = ju.plot_feature(model, sales, "a", ax).collections
    assert unbounded.get_paths()[0].vertices[:, 0].min() == pytest.approx(0.5, abs=0.15)


def test_the_populations_lie_along_the_uplift(ax, key, regions):
    draw, data = regions
    points, line = ju.plot_populations(ju.diagnose(key, data), ax).lines
    assert len(points.get_xdata()) == 30
    assert np.polyfit(*line.get_data(), 1)[0] == pytest.approx(draw.average, abs=0.2)


def test_many_populations_are_binned(ax, key):
    data = within_courts(*courts(shape=(30, 10), rows=(12_000, 12_000), own=0.2))
    points, line = ju.plot_populations(ju.diagnose(key, data), ax).lines
    assert (len(points.get_xdata()), len(ax.texts)) == (25, 0)
    assert ax.get_title() == "300 populations in 25 bins"
    slopes = [np.polyfit(*drawn.get_data(), 1)[0] for drawn in (points, line)]
    assert slopes[0] == pytest.approx(slopes[1], abs=0.15)


def test_sensitivity_marks_the_breakdown(ax, key, fitted):
    bounds = ju.sensitivity(key, fitted, 0.1)
    assert ju.plot_sensitivity(bounds, ax).lines[1].get_xydata().tolist() == [[bounds.breakdown, 0]]


@pytest.mark.slow
def test_every_plot_names_several_treatments(ax, key, arms):
    draw, data = arms
    model, diagnosis = ju.fit(key, data), ju.diagnose(key, data)
    evaluation = ju.evaluate(key, model, data)
    for plot in (
        partial(ju.plot_curve, evaluation),
        partial(ju.plot_calibration, evaluation),
        partial(ju.plot_feature, model, draw.x_test, "x0"),
        partial(ju.plot_gap, diagnosis),
        partial(ju.plot_populations, diagnosis),
        partial(ju.plot_sensitivity, ju.sensitivity(key, data)),
    ):
        ax.clear()
        assert {"call", "card"} <= {text.get_text()[:4] for text in plot(ax).get_legend().texts}


@pytest.mark.slow
def test_the_sweep_marks_its_winner(ax, key, residual):
    result = ju.sweep(key, residual, ju.gaussian_basis(key, residual))
    assert ju.plot_sweep(result, ax).lines[0].get_xydata().tolist() == [result.best[1::-1].tolist()]


@pytest.mark.slow
def test_the_history_is_drawn(ax, key, data):
    model = ju.fit_saddle(key, data, ju.LinearBasis())
    np.testing.assert_array_equal(
        ju.plot_history(model, ax).lines[0].get_xdata(), model.history.step
    )


@pytest.mark.slow
def test_the_demo_prints_its_error_and_saves_a_plot(tmp_path, capsys):
    demo.main(["--output", str(tmp_path / "demo.png")])
    assert "RMSE against the true uplift: 0." in capsys.readouterr().out
    assert plt.imread(tmp_path / "demo.png").std() > 0


@pytest.mark.parametrize("labels", ["numbers", "dates", "text"])
def test_the_lift_is_drawn_from_its_table(key, labels):
    panel = geos()
    weeks = {
        "numbers": panel.week,
        "dates": np.datetime64("2025-01-06") + np.timedelta64(7, "D") * panel.week.to_numpy(),
        "text": "$w_{" + panel.week.astype(str) + "$",
    }
    lift = ju.lift(key, panel_of(panel.assign(week=weeks[labels])))
    above, table = ju.plot_lift(lift), lift.table()
    below = above.figure.axes[1]
    above.figure.canvas.draw()
    drawn = [line.get_ydata().tolist() for line in (*above.lines, below.lines[0])]
    assert drawn == [table[name] for name in ("actual", "predicted", "running_total")]
    band = below.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(lift.total.upper)
    plt.close(above.figure)
    with pytest.raises(ValueError, match="period="):
        ju.plot_lift(dataclasses.replace(lift, series=None))


def test_a_line_of_the_users_stays_out_of_the_legend():
    ax, curve = plt.subplots()[1], (np.arange(2.0), np.arange(2.0))
    ax.axhline(0)
    ju.plot_curve(curve, ju.plot_curve(curve, ax), label="other")
    assert [text.get_text() for text in ax.get_legend().texts] == ["random", "model", "other"]
