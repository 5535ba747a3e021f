"""Out-of-fold means from an estimator in scikit-learn's style, which is known by its methods."""

import copy
import sys
from typing import Any

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.sampling import FOLDS
from jaxuplift.numerics.linalg import mean


def is_estimator(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "predict")


def is_classifier(estimator: Any) -> bool:
    return hasattr(estimator, "predict_proba")


def cross_predict(
    estimator: Any,
    x: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray,
    fold: np.ndarray,
    name: str,
) -> np.ndarray:
    """E[label | x] at each row, from a copy of the estimator that never saw the row's fold."""
    if isinstance(estimator, type):
        raise ValueError(f"{name} must be an instance, such as {estimator.__name__}().")
    if is_classifier(estimator) and (count := len(np.unique(label[weight > 0]))) > 2:
        raise ValueError(f"{name} is a classifier, but has {count:,} values to learn: regress.")
    predictions = np.zeros(len(label))
    for held in (fold == k for k in range(FOLDS) if k in fold):
        seen = ~held & (weight > 0)
        if not x.shape[1] or len(np.unique(label[seen])) < 2:
            predictions[held] = mean(label, weight * seen)
        else:
            predicted = _fit_predict(estimator, (x[seen], label[seen], weight[seen]), x[held], name)
            predictions[held] = checks.numbers(
                checks.flat(predicted, name), f"What {name} predicts"
            )
    return predictions


def _fit_predict(estimator: Any, rows: tuple[np.ndarray, ...], new: np.ndarray, name: str) -> Any:
    x, label, weight = rows
    model = _unfitted(estimator)
    path, last = _last_step(model)
    if last is _last_step(estimator)[1]:
        raise ValueError(
            f"{name} is frozen, so it cannot be fitted without each fold. Pass the estimator "
            "itself, or if it has seen none of these rows, its predictions."
        )
    options = {f"{path}sample_weight": weight / weight.mean()} if np.ptp(weight) else {}
    try:
        model.fit(x, 1 * (label > label.min()) if is_classifier(model) else label, **options)
    except (TypeError, ValueError) as error:
        if "sample_weight" not in str(error):
            raise
        raise ValueError(
            f"The rows have weights, so the fit method of {name} must take sample_weight=."
        ) from error
    if is_classifier(model):
        return label.min() + np.ptp(label) * np.asarray(model.predict_proba(new))[:, 1]
    if hasattr(model, "classes_"):
        raise ValueError(f"{name} predicts classes and no probabilities, so it gives no mean.")
    return model.predict(new)


def _last_step(estimator: Any) -> tuple[str, Any]:
    """The estimator that ends any pipeline, and the prefix by which that passes arguments to it."""
    if not hasattr(estimator, "steps") or not hasattr(estimator, "named_steps"):
        return "", estimator
    name, step = estimator.steps[-1]
    path, last = _last_step(step)
    is_routed = sys.modules["sklearn"].get_config()["enable_metadata_routing"]
    return "" if is_routed else f"{name}__{path}", last


def _unfitted(estimator: Any) -> Any:
    """A copy, in which any seed that was left open is fixed."""
    if not hasattr(estimator, "__sklearn_clone__"):
        return copy.deepcopy(estimator)
    model = estimator.__sklearn_clone__()
    if model is estimator:
        return model
    unset = (name for name, value in model.get_params().items() if value is None)
    return model.set_params(**{name: 0 for name in unset if name.endswith("random_state")})
