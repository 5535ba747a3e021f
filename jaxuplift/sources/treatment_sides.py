"""The three things that a treatment side can be."""

import dataclasses

import numpy as np

from jaxuplift.answers.diagnostics.two_stage import (
    TextbookFirstStage,
    first_stage_of_cells,
    first_stage_of_file,
    first_stage_of_rows,
)
from jaxuplift.answers.doses.rates import DoseRates, rates_of_file, rates_of_people, rates_of_report
from jaxuplift.data.design import TreatmentSide
from jaxuplift.data.tables import Data
from jaxuplift.numerics.values import Values, local
from jaxuplift.stages.rates.result import FittedRates
from jaxuplift.stages.rates.saved import FirstStage
from jaxuplift.stages.rows import Residualized


@dataclasses.dataclass(frozen=True)
class TreatmentRows(TreatmentSide):
    """A row for each person of a sample."""

    has_people = True

    def rates(self, seed: Values, data: Data) -> FittedRates:
        return data.sample.design.rates_of_rows(seed, data)

    def two_stage(self, residualized: Residualized, data: Data) -> TextbookFirstStage:
        return first_stage_of_rows(residualized, data)

    def dose_rates(self, stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
        return rates_of_people(stage, data, sizes)


@dataclasses.dataclass(frozen=True)
class ReportCells(TreatmentSide):
    """A row for each cell of a report, with its rate, its people and the rate's variance."""

    has_people = False

    def rates(self, seed: Values, data: Data) -> FittedRates:
        return data.sample.design.rates_of_cells(data.sample)

    def two_stage(self, residualized: Residualized, data: Data) -> TextbookFirstStage:
        return first_stage_of_cells(residualized, data.sample)

    def dose_rates(self, stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
        return rates_of_report(stage, data, sizes)


@dataclasses.dataclass(frozen=True)
class RatesFile(TreatmentSide):
    """The result of `fit_rates`, which holds no row."""

    has_people = False

    def rates(self, seed: Values, data: Data) -> FittedRates:
        assert data.sample.rates is not None
        return FittedRates(local(data.sample.rates), influence=None)

    def two_stage(self, residualized: Residualized, data: Data) -> TextbookFirstStage:
        return first_stage_of_file(residualized, data.sample)

    def dose_rates(self, stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
        return rates_of_file(stage, data, sizes)
