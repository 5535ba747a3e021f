"""The sample's stages, carried to any batch of the table."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxuplift.data.large import Batch
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.learner.regression import Regression, out_of_fold
from jaxuplift.numerics.parameters import Parameters
from jaxuplift.numerics.values import Values, each
from jaxuplift.rates.fitting import Rates
from jaxuplift.uplift.crossfit import rows_of
from jaxuplift.uplift.rows import ResidualizedRows


class Carried(NamedTuple):
    data: SeparateLabels
    rows: ResidualizedRows
    uplift: np.ndarray  # held out
    residual: np.ndarray


@dataclasses.dataclass(frozen=True)
class Carrier:
    """Its arrays have a row for each place, so it is small enough to send to every worker."""

    seed: Values
    rates: Rates
    parameters: Parameters
    regressions: Regression
    # What a panel's effects have taken from the rates. The uplift multiplies that too.
    taken: np.ndarray
    # The fixed effects that the whole table still shows in the sample's lever, rates and residual.
    on_lever: np.ndarray
    on_rates: np.ndarray
    on_residual: np.ndarray

    def __call__(self, batch: Batch) -> Carried:
        data = dataclasses.replace(batch.data, rates=self.rates)
        rows = rows_of(self.seed, data, self.rates, self.parameters.at(batch.place), lambda: None)
        return self.completed(data, rows, batch.place)

    def completed(self, data: SeparateLabels, rows: ResidualizedRows, place: np.ndarray) -> Carried:
        """The rows less those effects, with their uplift and its residual."""
        stage, z = rows.first_stage, rows.features.z
        lever = stage.lever - self.on_lever[place] * (stage.lever != 0)
        unshrunk = stage.unshrunk - self.on_rates[place]
        uplift = np.asarray(
            each(lambda one: out_of_fold(one, z, rows.fold), self.regressions).T, float
        )
        explained = np.sum((unshrunk + self.taken[place]) * uplift, axis=1)
        residual = (rows.weight > 0) * (rows.label - explained - self.on_residual[place])
        rows = rows._replace(
            lever=rows.lever._replace(value=lever),
            first_stage=stage._replace(lever=lever, unshrunk=unshrunk),
            label=residual + np.sum(unshrunk * uplift, axis=1),
        )
        return Carried(data, rows, uplift, np.asarray(residual))
