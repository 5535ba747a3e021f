"""The file format: each tag, its fields, and the object that they are read into and written from.

The names on the left are the format and never change. A class may rename or add what it likes, as
long as its entry here still reads and writes them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxuplift.answers.doses.curves import Response
from jaxuplift.answers.targeting.policies import Policy
from jaxuplift.data.encoding import Encoding, Stratum
from jaxuplift.files.migrations import CalibratedErrors
from jaxuplift.minimax import bases, learned
from jaxuplift.minimax.model import History, Model, Report, Scope
from jaxuplift.minimax.moments import Moments
from jaxuplift.minimax.networks import Linear, Network, Perceptron
from jaxuplift.minimax.sums import BasisSums, Sums, Totals
from jaxuplift.reading.columns import Column, FrameEncoding
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import (
    CellRates,
    Curves,
    FirstStage,
    Function,
    PanelRates,
    Probes,
    Profile,
    RateDesign,
    RateErrors,
    Support,
    Units,
)

VERSION = 4  # of every file that is written
Fields = dict[str, Any]


class Tag(NamedTuple):
    """A tag whose fields are the attributes of the same names."""

    kind: type
    fields: str  # the names that every file has
    optional: Mapping[str, Any] = {}  # those that a file may lack, and what that means
    implied: Mapping[str, Any] = {}  # attributes that the tag itself stands for

    def read(self, stored: Fields) -> Any:
        required = set(self.fields.split())
        if not required <= set(stored) <= {*required, *self.optional}:
            raise ValueError(
                f"it is damaged: {sorted(stored)} are not the fields of a {self.kind.__name__}."
            )
        return self.kind(**{**self.optional, **stored, **self.implied})

    def write(self, value: Any) -> Fields:
        return {name: getattr(value, name) for name in (*self.fields.split(), *self.optional)}

    def holds(self, value: Any) -> bool:
        return type(value) is self.kind and all(
            getattr(value, name) == implied for name, implied in self.implied.items()
        )


_ENCODING = {
    "treatments": ("t",),
    "kind": "flags",
    "untreated": None,
    "strata": (),
    "region": None,
    "tested": None,
    "omits_small_groups": False,
}
_ROLES = {"controls": (), "control_names": (), "shared_names": None}

TAGS = {
    "model": Tag(
        Model,
        "basis alpha status encoding limit covariance report history state",
        {"scope": None},
    ),
    "report": Tag(Report, "rows importance average spread gap gap_z"),
    "history": Tag(History, "step objective loss"),
    "moments": Tag(
        Moments, "sums errors basis critic encoding residualized scales", {"shifts": {}}
    ),
    "sums": Tag(Sums, "weight gram signal noise cross loss", {"totals": None}),
    "totals": Tag(Totals, "mass critic label basis"),
    "basis_sums": Tag(BasisSums, "total squares signal overlap"),
    "encoding": Tag(Encoding, "names populations treated named", _ENCODING),
    "frame_encoding": Tag(
        FrameEncoding, "names populations treated named columns", _ENCODING | _ROLES
    ),
    "column": Tag(Column, "name kind levels fill origin flagged", {"rare": ()}),
    "gaussian": Tag(bases.GaussianBasis, "centers bandwidth"),
    "fourier": Tag(bases.FourierBasis, "frequencies phases origin bandwidth"),
    "linear": Tag(bases.LinearBasis, ""),
    "constant": Tag(bases.ConstantBasis, ""),
    "concatenation": Tag(bases.Concatenation, "parts"),
    "scaler": Tag(learned.Scaler, "knots values"),
    "network": Tag(Network, "apply params"),
    "perceptron": Tag(Perceptron, "scaler unit"),
    "linear_network": Tag(Linear, "basis whitener", {"unit": None}),
    "learned": Tag(learned.Features, "scaler terms"),
    "terms": Tag(learned.Terms, "kernel rules"),
    "kernel_terms": Tag(learned.Kernel, "intercept slopes rates centers mixing"),
    "rule_terms": Tag(learned.Rules, "warp intercept size columns tables"),
    "per_treatment": Tag(learned.PerTreatment, "bases"),
    "scope": Tag(Scope, "lowest highest basis alpha freedom"),
    "policy": Tag(Policy, "treat model cost hurdle tie", implied={"is_top": False}),
    "top_policy": Tag(Policy, "treat model cost hurdle tie", implied={"is_top": True}),
    "rates": Tag(Rates, "model errors support first_stage encoding", {"units": None}),
    "curves": Tag(
        Curves, "scaler design common shared deviations leaders own blend", {"line": None}
    ),
    "design": Tag(RateDesign, "size steps sharpness columns"),
    "function": Tag(Function, "terms alpha"),
    "cell_rates": Tag(CellRates, "x population segment rate"),
    "rate_errors": Tag(
        CalibratedErrors,
        "step covariance stepped owner calibration calibration_covariance dual_calibration",
    ),
    "unshrunk_rates": Tag(RateErrors, "step covariance own_bias instruments", {"bias_form": None}),
    "stratum": Tag(Stratum, "name levels role"),
    "units": Tag(
        Units, "keys rows noise deviations", {"tested": None, "common": None, "probes": None}
    ),
    "probes": Tag(Probes, "shrunk errors"),
    "panel_rates": Tag(PanelRates, "rate profile"),
    "profile": Tag(Profile, "scaler centre level slope"),
    "support": Tag(Support, "location width rows empty"),
    "first_stage": Tag(FirstStage, "rows rate std_error shrunk strength"),
    "response": Tag(
        Response,
        "knots slopes draws points p_value is_concave is_bounded treatment outcome target level",
    ),
}


def tag_of(value: Any) -> str | None:
    """The name under which an object of the library is written, or None for any other value."""
    return next((name for name, tag in TAGS.items() if tag.holds(value)), None)
