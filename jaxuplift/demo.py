"""`python -m jaxuplift`: simulate a campaign, estimate its uplift, and compare with the truth."""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxuplift.answers.diagnostics.diagnose import diagnose
from jaxuplift.answers.evaluation.ranking import evaluate
from jaxuplift.minimax.model import predict
from jaxuplift.plots.drawing import pyplot
from jaxuplift.plots.plots import plot_curve, plot_gap
from jaxuplift.reading.arrays import separate_labels
from jaxuplift.scenarios import SCENARIOS
from jaxuplift.stages.fit import fit


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxuplift", description=__doc__)
    parser.add_argument("--output", default="jaxuplift-demo.png", help="where to save the plot")
    output = parser.parse_args(arguments).output

    key = jax.random.key(0)
    scenario = SCENARIOS["smooth"]
    draw = scenario.draw(0)
    later = scenario.draw(1)
    print("A simulated campaign: one table has outcomes, another has treatments.\n")
    model = fit(key, separate_labels(draw.outcomes, draw.treatments))
    estimate = np.asarray(predict(model, draw.x_test))
    truth = draw.uplift_test
    print(model)
    error = np.sqrt(np.mean((estimate - truth) ** 2))
    print(f"\nRMSE against the true uplift: {error:.3f} (the best constant has {truth.std():.3f})")

    holdout = separate_labels(later.outcomes, later.treatments)
    evaluation = evaluate(key, model, holdout)
    print(f"AUUC gain on held-out separate labels: {evaluation.auuc_gain}")
    try:
        figure, axes = pyplot().subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    except ImportError as missing:
        print(f"\nNo plot was saved. {missing}")
        return
    _plot_truth(axes[0], truth, estimate)
    plot_curve(evaluation, axes[1]).set_title("Held-out uplift curve")
    plot_gap(diagnose(key, holdout), axes[2]).set_title("How far the policies differ")
    figure.savefig(output, dpi=90)
    print(f"\nSaved {output}")


def _plot_truth(ax: Any, truth: np.ndarray, estimate: np.ndarray) -> None:
    ax.plot(truth, estimate, ".", markersize=2, alpha=0.4)
    ax.axline((0, 0), slope=1, color="0.5", linestyle="--", linewidth=1)
    ax.set(xlabel="true uplift", ylabel="estimated uplift", title="Estimate against truth")
