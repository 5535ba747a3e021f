"""What the stages and the answers ask of a design, and of a treatment side.

Both are chosen once, when the data are read. No stage or answer asks which kind it has. The kinds
themselves are in `designs` and in `sources/treatment_sides.py`.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jax import Array

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Results
from jaxuplift.numerics.values import Values

if TYPE_CHECKING:
    from jaxuplift.answers.diagnostics.balance import BalanceTerms
    from jaxuplift.answers.diagnostics.diagnosis import Populations
    from jaxuplift.answers.diagnostics.two_stage import Textbook, TextbookFirstStage
    from jaxuplift.answers.doses.evidence import Evidence
    from jaxuplift.answers.doses.rates import DoseRates
    from jaxuplift.answers.effects.average import GroupAverages, GroupQuestion
    from jaxuplift.answers.effects.lift import Lift, LiftQuestion
    from jaxuplift.answers.scores.means import Scores
    from jaxuplift.data.tables import Data, SeparateLabels, Table
    from jaxuplift.learner.columns import Columns
    from jaxuplift.stages.covariance import LevelVariance
    from jaxuplift.stages.nuisances import LearnerProblem
    from jaxuplift.stages.own_effects import OwnEffects
    from jaxuplift.stages.rates.result import FittedRates, Rates
    from jaxuplift.stages.rates.saved import FirstStage
    from jaxuplift.stages.rows import CrossFit, Residualized, ResidualRows, Tick, UpliftFit


class Design(abc.ABC):
    """Who is compared with whom: all populations, those of a stratum, or a region with its past."""

    # The stages, in their order.

    @abc.abstractmethod
    def check_fit(self, key: Array, data: SeparateLabels) -> None:
        """Refuse a fit that this design cannot do, such as one under `jit`."""

    @abc.abstractmethod
    def rates_of_rows(self, seed: Values, data: Data) -> FittedRates:
        """π(x, k), from treatment rows."""

    @abc.abstractmethod
    def rates_of_cells(self, data: SeparateLabels) -> FittedRates:
        """The same, from the cells of a report."""

    @abc.abstractmethod
    def rates_strength(self, rates: Rates, data: SeparateLabels) -> Values:
        """By how many standard errors they differ, as far as the treatment side alone can tell."""

    @abc.abstractmethod
    def residualize(self, seed: Values, data: Data, rates: FittedRates, tick: Tick) -> Residualized:
        """The lever d and the residual outcome ỹ, with this design's fixed effects absorbed."""

    @abc.abstractmethod
    def fit_uplift(
        self, residualized: Residualized, two_valued: Values
    ) -> tuple[ResidualRows, UpliftFit]:
        """The held-out regression ỹ ≈ dᵀf(x), on the sample."""

    @abc.abstractmethod
    def own_effects(
        self, residualized: Residualized, uplift: UpliftFit, encoding: Encoding
    ) -> OwnEffects:
        """What the populations' disagreement shows of effects that they have of their own."""

    def allowed_effects(self, effects: OwnEffects) -> OwnEffects:
        """Those, unless the design rules them out."""
        return effects

    # For the step from a sample to all rows.

    # Whether the sample is too thin for the fixed effects, so that they take a pass of their own.
    has_many_effects: ClassVar[bool]

    @abc.abstractmethod
    def absorb(self, residualized: Residualized, values: Values) -> Values:
        """The fit of the fixed effects, and of the mean, to values at the sample's rows."""

    @abc.abstractmethod
    def absorbed_rates(self, residualized: Residualized) -> Values:
        """What the effects have taken from the rates, if the uplift multiplies that too."""

    @abc.abstractmethod
    def level_shift(self, residualized: Residualized, residual: Values) -> Values:
        """For each treatment, how far the design's own estimate of the level is from the fit's."""

    # For a model's intervals.

    @abc.abstractmethod
    def level_variances(self, fitted: CrossFit, by_rows: LevelVariance) -> LevelVariance:
        """That of each uplift's level, given what independent rows or clusters would give."""

    @abc.abstractmethod
    def shocks(self, fitted: CrossFit) -> list[Values]:
        """Parts of the residual that a whole population shares, beside its own effect."""

    # Doubts.

    @abc.abstractmethod
    def doubts(self, residualized: Residualized, data: SeparateLabels) -> Iterator[str]:
        """The design's own. One that would make the numbers wrong is raised."""

    @abc.abstractmethod
    def not_identified(self, residualized: Residualized, data: SeparateLabels, j: int) -> str:
        """Why the uplift of treatment j is not identified."""

    @abc.abstractmethod
    def few_events(self, finding: str, remedy: str) -> str:
        """The doubt of an outcome with few events. It is raised, if no interval allows for it."""

    # For the user's own nuisances.

    mean_can_leak: ClassVar[bool]  # whether one that knows the population would bias the estimate

    @abc.abstractmethod
    def check_known_rates(self) -> None:
        """Refuse `policies=` and `treatment_mean=`, if the design has no use for them."""

    @abc.abstractmethod
    def learner_problem(
        self, data: SeparateLabels, rows: Table, columns: Columns, described: Values
    ) -> LearnerProblem:
        """What the built-in learner of the baseline would have been given."""

    # The answers.

    clear_strength: ClassVar[float]  # standard errors from 0, at which a lever can be divided by
    most_labels: ClassVar[float]  # that `by=` may have before any is left out
    trusts_two_stage: ClassVar[bool] = (
        True  # whether the textbook estimate assumes no more than ours
    )
    assumption: ClassVar[str]  # the one that no data can check in full

    @abc.abstractmethod
    def check_target(self, target: str | None) -> None:
        """Refuse a target that the design does not have."""

    @abc.abstractmethod
    def scores(self, fitted: CrossFit, data: SeparateLabels) -> Scores:
        """The row scores, with the variance of any mean of them."""

    @abc.abstractmethod
    def group_averages(self, scores: Scores, question: GroupQuestion) -> GroupAverages:
        """The average uplift in each group."""

    @abc.abstractmethod
    def lifts(self, key: Array, data: Data, question: LiftQuestion) -> Sequence[Lift | Results]:
        """Each treatment's, or its groups'."""

    @abc.abstractmethod
    def dose_evidence(self, key: Array, data: Data, sizes: np.ndarray | None) -> Evidence:
        """What the data say of each treatment's curve, per unit of the populations' `sizes`."""

    @abc.abstractmethod
    def bends(self, fitted: CrossFit) -> list[bool]:
        """Whether the data show that each treatment's return differs by its dose."""

    @abc.abstractmethod
    def idle_rates(self, scores: Scores, expected: Values) -> Values:
        """The part of E[π | x] at each row with which the uplift cannot vary."""

    @abc.abstractmethod
    def populations(self, scores: Scores) -> tuple[Populations, float]:
        """What each shows, and the factor by which clusters raise the variance of their means."""

    @abc.abstractmethod
    def balance_terms(self, scores: Scores) -> BalanceTerms:
        """What the features are set against, to see whether they are balanced."""

    @abc.abstractmethod
    def with_overlap_weights(self, data: SeparateLabels) -> SeparateLabels:
        """The data, with density ratios towards all rows wherever populations must overlap."""

    @abc.abstractmethod
    def two_stage(self, scores: Scores, data: Data, level: float) -> Textbook:
        """The textbook estimate, to set beside ours."""

    @abc.abstractmethod
    def model_check(self, scores: Scores, agreement: float | None) -> tuple[str, float | None]:
        """The design's test of its assumption in words, and the p-value of any placebo."""

    @abc.abstractmethod
    def imbalance(self, columns: list[str]) -> list[str]:
        """What there is to say of samples that differ in these columns."""


class TreatmentSide(abc.ABC):
    """What is known of who was treated: rows of people, a report's cells, or a file of rates."""

    has_people: ClassVar[bool]  # whether it is a table whose rows are a sample of people

    @abc.abstractmethod
    def rates(self, seed: Values, data: Data) -> FittedRates:
        """π(x, k), with its errors."""

    @abc.abstractmethod
    def two_stage(self, residualized: Residualized, data: Data) -> TextbookFirstStage:
        """The first stage of the textbook estimate."""

    @abc.abstractmethod
    def dose_rates(self, stage: FirstStage, data: Data, sizes: np.ndarray | None) -> DoseRates:
        """The rates of a curve's splines in a cross-section. `sizes` are per outcome row."""
