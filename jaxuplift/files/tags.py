"""The file format: each tag, its fields, and the object that they are read into and written from.

The names on the left are the format and never change. A class may rename or add what it likes, as
long as its entry here still reads and writes them.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxuplift.answers.policies import Policy, TopPolicy
from jaxuplift.data.encoding import Encoding, Stratum
from jaxuplift.estimators.networks import Linear, Network, Perceptron
from jaxuplift.files.migrations import CalibratedErrors
from jaxuplift.models import bases, learned
from jaxuplift.models.model import History, Model, Report, Scope
from jaxuplift.paper.moments import Moments, Sums
from jaxuplift.rates.fitting import Rates
from jaxuplift.rates.saved import (
    CellRates,
    Curves,
    Design,
    FirstStage,
    Function,
    PanelRates,
    Profile,
    RateErrors,
    Support,
    Units,
)
from jaxuplift.reading.columns import Column, FrameEncoding

VERSION = 3
Fields = dict[str, Any]


class Tag(NamedTuple):
    kind: type
    read: Callable[[Fields], Any]
    write: Callable[[Any], tuple[Fields, int]]  # also gives the oldest version that can hold them


def _differs(value: Any, usual: Any) -> bool:
    return value is not None if usual is None else value != usual


def _tag(kind: type, version: int, fields: str, *since: Mapping[str, Any]) -> Tag:
    """A tag whose fields are the attributes of the same names.

    Those `since` format 2, and then 3, are left out while they have the value given, which the
    older formats imply.
    """
    names = fields.split()
    later = {name: value for added in since for name, value in added.items()}
    versions = {name: number for number, added in enumerate(since, 2) for name in added}

    def read(found: Fields) -> Any:
        if not set(names) <= set(found) <= {*names, *later}:
            raise ValueError(
                f"it is damaged: {sorted(found)} are not the fields of a {kind.__name__}."
            )
        return kind(**later | found)

    def write(value: Any) -> tuple[Fields, int]:
        added = [name for name in later if _differs(getattr(value, name), later[name])]
        written = {name: getattr(value, name) for name in names + added}
        return written, max([version, *(versions[name] for name in added)])

    return Tag(kind, read, write)


_TREATMENTS = {"treatments": ("t",), "kind": "flags", "untreated": None}
_ROLES = {"controls": (), "control_names": (), "shared_names": None}
_STRATA = {"strata": (), "region": None, "tested": None}

TAGS = {
    "model": _tag(
        Model,
        1,
        "basis alpha status encoding limit covariance report history state",
        {"scope": None},
    ),
    "report": _tag(Report, 1, "rows importance average spread gap gap_z"),
    "history": _tag(History, 1, "step objective loss"),
    "moments": _tag(Moments, 1, "sums errors basis critic encoding residualized scales"),
    "sums": _tag(Sums, 1, "weight gram signal noise cross loss"),
    "encoding": _tag(Encoding, 1, "names populations treated named", _TREATMENTS, _STRATA),
    "frame_encoding": _tag(
        FrameEncoding, 1, "names populations treated named columns", _TREATMENTS | _ROLES, _STRATA
    ),
    "column": _tag(Column, 1, "name kind levels fill origin flagged"),
    "gaussian": _tag(bases.GaussianBasis, 1, "centers bandwidth"),
    "fourier": _tag(bases.FourierBasis, 1, "frequencies phases origin bandwidth"),
    "linear": _tag(bases.LinearBasis, 1, ""),
    "constant": _tag(bases.ConstantBasis, 1, ""),
    "concatenation": _tag(bases.Concatenation, 1, "parts"),
    "scaler": _tag(learned.Scaler, 1, "knots values"),
    "network": _tag(Network, 1, "apply params"),
    "perceptron": _tag(Perceptron, 1, "scaler unit"),
    "linear_network": _tag(Linear, 1, "basis whitener", {}, {"unit": None}),
    "learned": _tag(learned.Features, 2, "scaler terms"),
    "terms": _tag(learned.Terms, 2, "kernel rules"),
    "kernel_terms": _tag(learned.Kernel, 2, "intercept slopes rates centers mixing"),
    "rule_terms": _tag(learned.Rules, 2, "warp intercept size columns tables"),
    "per_treatment": _tag(learned.PerTreatment, 2, "bases"),
    "scope": _tag(Scope, 2, "lowest highest basis alpha freedom"),
    "policy": _tag(Policy, 2, "treat model cost hurdle tie"),
    "top_policy": _tag(TopPolicy, 2, "treat model cost hurdle tie"),
    "rates": _tag(Rates, 2, "model errors support first_stage encoding", {}, {"units": None}),
    "curves": _tag(Curves, 2, "scaler design common shared deviations leaders own blend"),
    "design": _tag(Design, 2, "size steps sharpness columns"),
    "function": _tag(Function, 2, "terms alpha"),
    "cell_rates": _tag(CellRates, 2, "x population segment rate"),
    "rate_errors": _tag(
        CalibratedErrors,
        2,
        "step covariance stepped owner calibration calibration_covariance dual_calibration",
    ),
    "unshrunk_rates": _tag(
        RateErrors, 3, "step covariance own_bias instruments", {}, {"bias_form": None}
    ),
    "stratum": _tag(Stratum, 3, "name levels role"),
    "units": _tag(Units, 3, "keys rows noise deviations", {}, {"tested": None}),
    "panel_rates": _tag(PanelRates, 3, "rate profile"),
    "profile": _tag(Profile, 3, "scaler centre level slope"),
    "support": _tag(Support, 2, "location width rows empty"),
    "first_stage": _tag(FirstStage, 2, "rows rate std_error shrunk strength"),
}


def version_of_meaning(value: Any) -> int:
    """Some old fields have values that an older release would open and misread."""
    if isinstance(value, Perceptron) and value.unit.size > 1:
        return 3
    if isinstance(value, Encoding) and len(value.populations) > 2:
        return 2
    return 2 if isinstance(value, Sums) and value.weight.shape[-1] != 2 else 1
