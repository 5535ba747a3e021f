import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxuplift as ju
from jaxuplift.edges import demo


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


@pytest.fixture(scope="module")
def evaluation(key, model, data):
    return ju.evaluate(key, model, data)


def test_the_curve_is_drawn_with_its_band(ax, evaluation):
    assert ju.plot_curve(evaluation, ax, label=r"$\bad$") is ax
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), evaluation.curve.value)
    assert len(ax.collections) == 1


def test_calibration_is_drawn(ax, evaluation):
    points = ju.plot_calibration(evaluation, ax).lines[1]
    np.testing.assert_array_equal(points.get_ydata(), evaluation.calibration.measured)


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


def test_the_gap_counts_every_row(ax, key, data):
    bars = ju.plot_gap(ju.diagnose(key, data), ax).containers[0]
    assert sum(bar.get_height() for bar in bars) == 10_000


def test_the_sweep_marks_its_winner(ax, key, residual):
    result = ju.sweep(key, residual, ju.gaussian_basis(key, residual))
    assert ju.plot_sweep(result, ax).lines[0].get_xydata().tolist() == [result.best[1::-1].tolist()]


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
