"""Uplift modelling when outcomes and treatments are in tables that cannot be joined.

The examples in the docstrings assume:

>>> import jax, jax.numpy as jnp, numpy as np
>>> import jaxuplift as ju
>>> from jaxuplift.scenarios import SCENARIOS
>>> key, draw = jax.random.key(0), SCENARIOS["linear"].draw(0)
>>> data = ju.separate_labels(draw.outcomes, draw.treatments)
"""

import inspect as _inspect

from jaxuplift import reference, scenarios
from jaxuplift.answers.diagnostics.diagnose import diagnose
from jaxuplift.answers.diagnostics.diagnosis import Diagnosis, Populations
from jaxuplift.answers.doses.allocation import Allocation, allocate
from jaxuplift.answers.doses.curves import Response
from jaxuplift.answers.doses.response import response
from jaxuplift.answers.effects.average import average_uplift
from jaxuplift.answers.effects.lift import Lift, lift
from jaxuplift.answers.effects.projection import linear_projection
from jaxuplift.answers.effects.sensitivity import Sensitivity, sensitivity
from jaxuplift.answers.evaluation.joint import (
    Curve,
    auuc,
    auuc_gain,
    policy_value,
    qini,
    qini_curve,
    rank_score,
    uplift_curve,
)
from jaxuplift.answers.evaluation.policies import evaluate_policy
from jaxuplift.answers.evaluation.ranking import Calibration, Evaluation, compare, evaluate
from jaxuplift.answers.geo_tests import GeoTest
from jaxuplift.answers.planning import Plan, plan
from jaxuplift.answers.scores.by_row import scores
from jaxuplift.answers.targeting.intervals import predict_interval
from jaxuplift.answers.targeting.policies import Policy, choose_policy
from jaxuplift.answers.targeting.shapley import Explanation, explain
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Estimate, Results
from jaxuplift.data.status import NumericalError, Status, UpliftWarning
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.files.archive import load, save
from jaxuplift.files.exchange import fit_rates
from jaxuplift.minimax.bases import (
    ConstantBasis,
    FourierBasis,
    GaussianBasis,
    LinearBasis,
    concatenate,
    fourier_basis,
    gaussian_basis,
)
from jaxuplift.minimax.bounds import (
    Bound,
    estimator_bound,
    linear_bound,
    rademacher_bound,
    rademacher_complexity,
)
from jaxuplift.minimax.closed_form import fit_minimax
from jaxuplift.minimax.jackknife import jackknife
from jaxuplift.minimax.merging import merge, sharded_moments, stream_moments
from jaxuplift.minimax.model import History, Model, Report, predict
from jaxuplift.minimax.moments import Moments, moments
from jaxuplift.minimax.saddle import Saddle, objective, solve
from jaxuplift.minimax.sweep import Sweep, select
from jaxuplift.minimax.updates import (
    Batch,
    SaddleState,
    SaddleUpdates,
    batch,
    batch_objective,
    saddle_updates,
)
from jaxuplift.numerics.settings import entry_point as _entry_point
from jaxuplift.plots.explanations import plot_explanation
from jaxuplift.plots.geo_tests import plot_lift, plot_power
from jaxuplift.plots.plots import (
    plot_calibration,
    plot_curve,
    plot_feature,
    plot_gap,
    plot_history,
    plot_populations,
    plot_sensitivity,
    plot_sweep,
)
from jaxuplift.plots.responses import plot_response
from jaxuplift.reading.arrays import separate_labels
from jaxuplift.reading.frames import from_frames
from jaxuplift.reading.history import design
from jaxuplift.reading.reports.cells import Cells, cells
from jaxuplift.reading.splitting import split
from jaxuplift.reading.trials import split_trial
from jaxuplift.sources.unloaded import LargeData
from jaxuplift.stages.fit import cross_fit, fit
from jaxuplift.stages.nuisances import with_nuisances
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.residualize import fit_gap, residualize
from jaxuplift.stages.reweighting import effective_sizes, reweight
from jaxuplift.stages.tuning import fit_saddle, held_out_loss, summarize, sweep

__version__ = "0.4.0"

__all__ = [
    "Allocation",
    "Batch",
    "Bound",
    "Calibration",
    "Cells",
    "ConstantBasis",
    "Curve",
    "Diagnosis",
    "Encoding",
    "Estimate",
    "Evaluation",
    "Explanation",
    "FourierBasis",
    "GaussianBasis",
    "GeoTest",
    "History",
    "LargeData",
    "Lift",
    "LinearBasis",
    "Model",
    "Moments",
    "NumericalError",
    "Plan",
    "Policy",
    "Populations",
    "Rates",
    "Report",
    "Response",
    "Results",
    "Saddle",
    "SaddleState",
    "SaddleUpdates",
    "Sensitivity",
    "SeparateLabels",
    "Status",
    "Sweep",
    "UpliftWarning",
    "allocate",
    "auuc",
    "auuc_gain",
    "average_uplift",
    "batch",
    "batch_objective",
    "cells",
    "choose_policy",
    "compare",
    "concatenate",
    "cross_fit",
    "design",
    "diagnose",
    "effective_sizes",
    "estimator_bound",
    "evaluate",
    "evaluate_policy",
    "explain",
    "fit",
    "fit_gap",
    "fit_minimax",
    "fit_rates",
    "fit_saddle",
    "fourier_basis",
    "from_frames",
    "gaussian_basis",
    "held_out_loss",
    "jackknife",
    "lift",
    "linear_bound",
    "linear_projection",
    "load",
    "merge",
    "moments",
    "objective",
    "plan",
    "plot_calibration",
    "plot_curve",
    "plot_explanation",
    "plot_feature",
    "plot_gap",
    "plot_history",
    "plot_lift",
    "plot_populations",
    "plot_power",
    "plot_response",
    "plot_sensitivity",
    "plot_sweep",
    "policy_value",
    "predict",
    "predict_interval",
    "qini",
    "qini_curve",
    "rademacher_bound",
    "rademacher_complexity",
    "rank_score",
    "reference",
    "residualize",
    "response",
    "reweight",
    "saddle_updates",
    "save",
    "scenarios",
    "scores",
    "select",
    "sensitivity",
    "separate_labels",
    "sharded_moments",
    "solve",
    "split",
    "split_trial",
    "stream_moments",
    "summarize",
    "sweep",
    "uplift_curve",
    "with_nuisances",
]

for _name in __all__:
    if _inspect.isfunction(globals()[_name]):
        globals()[_name] = _entry_point(globals()[_name])
