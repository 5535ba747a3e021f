"""What the stages hand on: values by row, and what is known of the whole table."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.sampling import FOLDS
from jaxuplift.data.source import Source
from jaxuplift.data.tables import LeverLabels, RowRates, Table
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import Confounding
from jaxuplift.learner.regression import Regression
from jaxuplift.minimax.learned import Scaler
from jaxuplift.numerics.least_squares import principal_axes
from jaxuplift.numerics.linalg import diagonals, dot, gram, mean, normalised, ratio
from jaxuplift.numerics.values import Values, local, xp
from jaxuplift.stages.effects import FixedEffects
from jaxuplift.stages.first_stage import FirstStageRows
from jaxuplift.stages.instrument import Division
from jaxuplift.stages.lever import Lever
from jaxuplift.stages.own_effects import OwnEffects
from jaxuplift.stages.rates.errors import Influence
from jaxuplift.stages.rates.result import Rates

FEWEST_ROWS = FOLDS  # in each population of each table, if there are two
# The rates and the lever decide what can be estimated, which must not hang on the key. So their
# folds come from this seed, and the key draws those of the outcome's regressions.
LEVER_SEED = np.arange(1, 5, dtype=np.uint32)

_LEAST_LEVER = 1e-4  # of the largest variance: a weaker direction of the levers is noise

Tick = Callable[[], object]  # reports that a stage is done


class ResidualRows(NamedTuple):
    """Outcome rows, of the sample or of any batch. Each field has an entry per row."""

    table: Table  # as it was read
    rates: RowRates
    covered: Values  # whether the treatment side has data there
    lever: Lever
    first_stage: FirstStageRows
    division: Division  # by V
    identified: Values  # (rows, treatments)
    label: Values  # ỹ = y - E[y | x]
    # In the sample, the rows' counts. In a batch they have no scale. They are 0 where a row takes
    # no part.
    weight: Values
    fold: Values
    features: Columns  # as the model sees them
    columns: Columns  # features and controls; those of whole populations enter only linearly
    uplift: Values  # (rows, treatments): f(x), held out. It is 0 until it is fitted
    residual: Values  # ỹ - π̂ᵀf

    def divided(self) -> FirstStageRows:
        """The first stage for the instrument V⁻¹d."""
        return self.division.instrument(self.first_stage, self.lever)

    def mass(self) -> Values:
        """The weights on the table's own scale, which batches share."""
        return xp.asarray(self.table.mass, float) * (self.weight > 0)

    def describes_populations(self) -> Values:
        """Whether each of the scaled columns varies, but only between the populations."""
        return ~self.columns.nonlinear & self.columns.z.any(axis=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residualized:
    """The outcome table, ready for a regression of ỹ on the lever."""

    source: Source[ResidualRows]
    rates: Rates
    influence: Influence | None
    strength: Values  # (treatments,): by how many standard errors the lever stands from 0
    scaler: Scaler  # the model's, which gives the features
    fixed: FixedEffects  # over the sample
    confounding: Confounding

    @property
    def rows(self) -> ResidualRows:
        """The sample's."""
        return self.source.sample

    def with_rows(self, rows: ResidualRows) -> Self:
        return dataclasses.replace(self, source=self.source.with_sample(rows))

    def corrected(self, rows: ResidualRows | None = None) -> FirstStageRows:
        """The first stage, for one ratio of sums over the rows."""
        return (rows or self.rows).first_stage.corrected(self.rates.errors.instruments)

    def left(self) -> Values:
        """The part of each sampled row's noise that the strata and any line leave."""
        copies = self.fixed.strata.copies
        return self.fixed.left() * (1 - self.confounding.spent / (1 if copies is None else copies))

    def has_small_strata(self) -> bool:
        """Whether most strata have too few treatment rows to divide by their own V."""
        return not self.rows.division.is_local

    def on_lever(self, outcomes: Table) -> Table:
        """The outcome table, with the labels that the paper's estimators then take."""
        rows = local(self.rows)
        lever = rows.lever.value
        scale = ratio(1.0, xp.sqrt(mean(lever**2, rows.weight)))[None]
        correlation = gram(lever * scale, normalised(rows.weight), lever * scale)
        axes = principal_axes(correlation, _LEAST_LEVER)
        whitened = self.corrected(rows).along(
            (dot(axes.whitener(), axes.directions.T) * scale)[None]
        )
        levers = LeverLabels(*map(checks.on_device, (lever, whitened.lever, whitened.response())))
        baseline = checks.on_device(local(outcomes.label) - rows.label)
        return outcomes._replace(mean=baseline, levers=levers)

    def policy_gap(self) -> Values:
        """π_0 - π_1 at each row. Among more populations, twice their rates' standard deviation."""
        rates = self.rows.rates
        variance = diagonals(rates.variance)
        if len(self.fixed.basis) > 2:
            return 2 * xp.sqrt(xp.maximum(variance, 0))
        # The rates lie on either side of their mean, at distances whose product is the variance.
        sign = 1 - 2 * self.fixed.population
        return sign[:, None] * (rates.apart() + ratio(variance, rates.apart()))


class UpliftFit(NamedTuple):
    regressions: Regression  # with a leading axis for the treatment
    noise: Values  # σ(x) at the sample's rows, up to a factor
    # By how many standard errors held-out rows favour each uplift's shape over a constant.
    variation: Values = np.zeros(0)
    # What has been added to the sample's label and residual, to give them the table's own means in
    # each place. Take it out to measure noise.
    calibration: Values = np.zeros(())


class CrossFit(NamedTuple):
    """The slow part of `fit` and of every answer."""

    residualized: Residualized  # whose rows hold the held-out uplift
    uplift: UpliftFit
    own_effects: OwnEffects

    @property
    def rows(self) -> ResidualRows:
        return self.residualized.rows
