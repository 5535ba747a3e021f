"""How a released file becomes what the library holds today. What is here never changes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.saved import Curves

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


def without_steps_of_rounding(rates: Rates) -> Rates:
    """Mend format 2's rates of a table in which no column varies within the populations.

    Their common curve is a constant, and release 0.2 fitted part of each population's rate to steps
    in its rounding, which the file does not keep. The first stage has those rates whole.
    """
    curves, errors, stage = rates.model, rates.errors, rates.first_stage
    if not isinstance(curves, Curves) or not len((design := curves.design).steps):
        return rates
    is_constant = np.all(np.ptp(design.steps, axis=0) <= _CONSTANT_2 * design.size)
    if not is_constant or not design.sharpness.any():
        return rates
    intercept = np.arange(curves.shared.shape[1]) == 0
    mended = Curves(
        curves.scaler,
        design._replace(sharpness=np.zeros_like(design.sharpness)),
        curves.common,
        np.zeros_like(curves.shared),
        (stage.shrunk - design.steps[0])[:, :, None] * intercept,
    )
    variances = (stage.std_error[:, :, None] ** 2 * intercept).reshape(len(stage.rate), -1, 1)
    plain = variances * np.eye(variances.shape[1])
    covariance = np.where(errors.stepped[:, None, None], errors.covariance, plain)
    return dataclasses.replace(rates, model=mended, errors=errors._replace(covariance=covariance))
