"""The treatment side, reduced to rates: all that the outcome side needs to know of it."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.printing import aligned, html_table, html_text
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import RowRates, Table
from jaxuplift.learner.columns import scaled
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.tracing import is_traced
from jaxuplift.numerics.values import Values, xp
from jaxuplift.stages.rates.errors import Influence
from jaxuplift.stages.rates.saved import (
    CellRates,
    Curves,
    FirstStage,
    Mix,
    PanelRates,
    RateDesign,
    RateErrors,
    Support,
    Units,
)

PRINTED_POPULATIONS = 20


class RateModel(Protocol):
    """What carries a cross-section's rates to any rows: `Curves`, `CellRates` or `KnownRates`."""

    def at(self, rows: Table, mix: Mix) -> tuple[RowRates, Values]:
        """The rates, and the design ψ of which their errors are linear functions."""

    def groups(self, rows: Table) -> Values:
        """Each row's position among the groups of the errors."""

    def bias_shape(self, errors: RateErrors, rates: RowRates, design: Values) -> Values:
        """Rows by treatments, in proportion to the own-observation bias."""

    def by_unit(self, units: Units, rows: Table) -> tuple[Values, Values] | None:
        """Each unit's rates as coefficients, and their features. None if they come centred."""

    def compared_within(self, units: Units, rows: Table, strata: Factors) -> Factors:
        """The factors within whose levels the rates are centred."""


class KnownRates(NamedTuple):
    """The user gives the rates at each row, so only their errors need a design."""

    scaler: Scaler
    design: RateDesign

    def at(self, rows: Table, mix: Mix) -> tuple[RowRates, Values]:
        assert rows.known is not None
        return rows.known, self.design(scaled(self.scaler, rows.x).z, rows.known.centre)

    def groups(self, rows: Table) -> Values:
        return rows.unit_or_population()

    def bias_shape(self, errors: RateErrors, rates: RowRates, design: Values) -> Values:
        return errors.bias_shape(rates, design)

    def by_unit(self, units: Units, rows: Table) -> None:
        return None

    def compared_within(self, units: Units, rows: Table, strata: Factors) -> Factors:
        return strata


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Rates:
    """The result of `fit_rates`. Pass it in place of the treatment table, or print it."""

    model: Curves | CellRates | PanelRates | KnownRates
    errors: RateErrors
    support: Support | None
    first_stage: FirstStage
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    units: Units | None = None
    # Why a file of these would expose a person, if it would. `save` then refuses.
    exposure: str = dataclasses.field(default="", metadata={"static": True})

    def owners(self) -> Values:
        """The population of each group of the errors."""
        if self.units is not None:
            return self.units.keys[:, 0]
        if isinstance(self.model, CellRates):
            return self.model.population
        return xp.arange(len(self.encoding.populations))

    def of_cross_section(self) -> RateModel:
        assert not isinstance(self.model, PanelRates)
        return self.model

    def table(self) -> dict[str, list[Any]]:
        """Each population's rates, as columns for a pandas or Polars `DataFrame`."""
        stage = jax.device_get(self.first_stage)
        names = self.encoding.treatments
        columns: dict[str, list[Any]] = {"population": [*self.encoding.populations]}
        columns["rows"] = stage.rows.astype(float).tolist()
        for name, rate, error in zip(names, stage.rate.T, stage.std_error.T, strict=True):
            prefix = f"{name} " * (len(names) > 1)
            columns |= {f"{prefix}rate": rate.tolist(), f"{prefix}std_error": error.tolist()}
        return columns

    def _strengths(self) -> list[str]:
        strengths = np.asarray(self.first_stage.strength)
        return [
            f"The rates of {name} differ by {z:,.1f} standard errors"
            + ("." if is_identified(z) else ", so its uplift is not identified.")
            for name, z in zip(self.encoding.treatments, strengths, strict=True)
        ]

    def __repr__(self) -> str:
        if is_traced(self):
            return "Rates(traced)"
        return "\n".join([*self._strengths(), aligned(self.table(), PRINTED_POPULATIONS)])

    def _repr_html_(self) -> str:
        return html_text(*self._strengths()) + html_table(self.table())


class FittedRates(NamedTuple):
    rates: Rates
    influence: Influence | None  # of the treatment rows' clusters, if they cut across populations
