"""Estimators built from LightGBM and EconML (the extra `rivals`). Each returns a predictor."""

import warnings

import lightgbm
import numpy as np

TREES = {"num_leaves": 8, "learning_rate": 0.05, "verbose": -1}


def boosted(x, label, weight=None):
    """Early stopping on a random fifth of the rows."""
    held = np.random.default_rng(0).random(len(x)) < 0.2
    weight = np.ones(len(x)) if weight is None else weight
    train, test = (lightgbm.Dataset(x[r], label[r], weight=weight[r]) for r in (~held, held))
    stop = lightgbm.early_stopping(20, verbose=False)
    return lightgbm.train(TREES, train, 1000, valid_sets=[test], callbacks=[stop]).predict


def by_population(table):
    x, label, k = table
    return [boosted(x[k == population], label[k == population]) for population in (0, 1)]


def four_models(outcomes, treatments, hidden_t):
    """One model per sample in the ratio, with the gap kept 0.1 from zero."""
    (y0, y1), (t0, t1) = by_population(outcomes), by_population(treatments)

    def predict(x):
        gap = t0(x) - t1(x)
        return (y0(x) - y1(x)) / np.copysign(np.maximum(np.abs(gap), 0.1), gap)

    return predict


def two_stage_trees(outcomes, treatments, hidden_t):
    """The two policies, then an R-learner on the predicted treatment."""
    (x, y, k), (t0, t1) = outcomes, by_population(treatments)
    fold, residuals = np.random.default_rng(0).integers(3, size=len(x)), []
    for label in (y, 1.0 * (k == 0)):
        mean = np.empty(len(x))
        for i in range(3):
            mean[fold == i] = boosted(x[fold != i], label[fold != i])(x[fold == i])
        residuals.append(label - mean)
    lever = residuals[1] * (t0(x) - t1(x))
    lever = np.copysign(np.maximum(np.abs(lever), 1e-3), lever)
    return boosted(x, residuals[0] / lever, lever**2 / np.mean(lever**2))


def econml_joined(outcomes, treatments, hidden_t):
    """A causal forest that is told every outcome row's treatment: an easier problem."""
    from econml.dml import CausalForestDML

    forest = CausalForestDML(
        model_y=lightgbm.LGBMRegressor(n_estimators=150, **TREES),
        model_t=lightgbm.LGBMClassifier(n_estimators=150, **TREES),
        discrete_treatment=True,
        n_estimators=200,
        min_samples_leaf=20,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"):
        return forest.fit(outcomes.label, hidden_t, X=outcomes.x).effect


RIVALS = {
    "four models": four_models,
    "two-stage trees": two_stage_trees,
    "EconML, joined": econml_joined,
}
