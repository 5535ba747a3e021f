"""How a released file becomes what the library holds today. What is here never changes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import CellRates, Curves, FirstStage, RateErrors, segment_means

Node = dict[str, Any]

# Format 1 did not store these two numbers of its learned features. The number of bins is the
# length of its tables.
_INTERCEPT_1 = 3.0
_WARP_1 = 0.9
_CONSTANT_2 = 1e-6  # of a curve's size: steps that lie closer than this differ only by rounding


def _node(tag: str, **fields: Any) -> Node:
    return {"type": tag, "fields": fields}


def _from_1(node: Node) -> Node:
    fields = node["fields"]
    match node["type"]:
        case "kernel":
            return _node("kernel_terms", intercept=_INTERCEPT_1, **fields)
        case "rules":
            return _node("rule_terms", warp=_WARP_1, **fields)
        case "features":
            terms = _node("terms", kernel=fields["kernel"], rules=fields["rules"])
            return _node("learned", scaler=fields["scaler"], terms=terms)
    return node


MIGRATIONS: dict[int, Callable[[Node], Node]] = {1: _from_1}


def migrated(value: Any, version: int) -> Any:
    """A header's value in the newest format. Each step sees a tagged node after its fields."""

    def walk(node: Any, step: Callable[[Node], Node]) -> Any:
        if isinstance(node, list):
            return [walk(part, step) for part in node]
        if not isinstance(node, dict) or "array" in node:
            return node
        place = "dict" if "dict" in node else "fields"
        node = node | {place: {name: walk(part, step) for name, part in node[place].items()}}
        return node if place == "dict" else step(node)

    for older in range(version, len(MIGRATIONS) + 1):
        value = walk(value, MIGRATIONS[older])
    return value


class CalibratedErrors(NamedTuple):
    """Format 2's errors of the rates. Only `stepped` groups have a step.

    All share one more, `calibration` times the lever, which is already net of its own bias.
    """

    step: np.ndarray
    covariance: np.ndarray  # of the step, or else of the posterior
    stepped: np.ndarray
    owner: np.ndarray
    calibration: np.ndarray
    calibration_covariance: np.ndarray
    dual_calibration: np.ndarray


def migrated_rates(rates: Rates) -> Rates:
    """Format 2's rates, with the shared step written into each group's own."""
    model = rates.model
    summary = rates.first_stage
    old = cast(Any, rates.errors)
    if not isinstance(old, CalibratedErrors):
        return rates
    groups, treatments, features = old.step.shape
    step = old.step
    covariance = old.covariance
    if isinstance(model, CellRates):
        centre = segment_means(model.rate, np.ones(groups), model.segment)
        step = step + old.calibration @ (model.rate - centre)[:, :, None]
    elif isinstance(model, Curves):
        model = _without_steps_of_rounding(model, summary)
        average = np.average(model.deviations, axis=0, weights=summary.rows)
        step = step + old.calibration @ (model.deviations - average)
        # The shared step brings back the noise of a population's mean, which shrinking took out.
        first = np.arange(treatments) * features
        variance = np.maximum(
            covariance[:, first, first], ~old.stepped[:, None] * summary.std_error**2
        )
        covariance = covariance.copy()
        covariance[:, first, first] = variance
        if model.own is not None:  # the design now ends with what the own fits add
            on_own_fits = np.tile(old.calibration * model.design.size, (groups, 1, 1))
            step = np.concatenate([step, on_own_fits], axis=2)
            more = (0, treatments)
            blocks = covariance.reshape(groups, *2 * (treatments, features))
            covariance = np.pad(blocks, [(0, 0), (0, 0), more, (0, 0), more])
    covariance = covariance.reshape(groups, step[0].size, -1)
    errors = RateErrors(
        step, covariance, np.zeros((groups, treatments, treatments)), np.ones(treatments)
    )
    return dataclasses.replace(rates, model=model, errors=errors)


def _without_steps_of_rounding(curves: Curves, summary: FirstStage) -> Curves:
    """Mend format 2's rates of a table in which no column varies within the populations.

    Their common curve is a constant, and release 0.2 fitted part of each population's rate to steps
    in its rounding, which the file does not keep. The first stage has those rates whole.
    """
    design = curves.design
    if not len(design.steps) or not design.sharpness.any():
        return curves
    if np.any(np.ptp(design.steps, axis=0) > _CONSTANT_2 * design.size):
        return curves
    intercept = np.arange(curves.shared.shape[1]) == 0
    return Curves(
        curves.scaler,
        design._replace(sharpness=np.zeros_like(design.sharpness)),
        curves.common,
        np.zeros_like(curves.shared),
        (summary.shrunk - design.steps[0])[:, :, None] * intercept,
    )
