"""The panel, as the stages and the answers see it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.diagnostics.balance import BalanceTerms
from jaxuplift.answers.diagnostics.diagnosis import Populations
from jaxuplift.answers.diagnostics.two_stage import Textbook
from jaxuplift.answers.doses.evidence import Evidence
from jaxuplift.answers.effects.average import GroupAverages, GroupQuestion, means_by_group
from jaxuplift.answers.effects.lift import Lift, LiftQuestion
from jaxuplift.answers.scores.means import Scores
from jaxuplift.answers.scores.terms import WEIGHTED_TARGETS
from jaxuplift.data.design import Design
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.estimate import Results
from jaxuplift.data.printing import number
from jaxuplift.data.tables import Data, SeparateLabels, Table
from jaxuplift.designs.panel.comparison import without_effects
from jaxuplift.designs.panel.diagnostics import region_contrasts, two_way_two_stage
from jaxuplift.designs.panel.doses import panel_evidence, regions_bend
from jaxuplift.designs.panel.doubts import panel_doubts
from jaxuplift.designs.panel.grid import grid_of
from jaxuplift.designs.panel.lift import comparison_of_totals, panel_lifts
from jaxuplift.designs.panel.options import PanelOptions
from jaxuplift.designs.panel.rates import panel_rates_of_cells, panel_rates_of_rows
from jaxuplift.designs.panel.residuals import comparison_of, fit_panel_uplift, residualize_panel
from jaxuplift.designs.panel.scores import panel_scores, per_unit_by_group
from jaxuplift.designs.panel.untested import plain_effects, untested_rows
from jaxuplift.learner.columns import Columns
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, each
from jaxuplift.stages.covariance import LevelVariance
from jaxuplift.stages.nuisances import LearnerProblem
from jaxuplift.stages.own_effects import OwnEffects, no_own_effects
from jaxuplift.stages.rates.result import FittedRates, Rates
from jaxuplift.stages.rows import CrossFit, Residualized, ResidualRows, Tick, UpliftFit


@dataclasses.dataclass(frozen=True)
class Panel(PanelOptions, Design):
    has_many_effects = False
    mean_can_leak = False  # the regions' effects take up whatever it knows of them
    clear_strength = 0.0  # there is no weighted target to fall back on
    most_labels = np.inf  # only the tested groups count
    trusts_two_stage = False
    assumption = (
        "No data can check this assumption in full: without the test, the tested regions would "
        "have moved as control regions of their level did. Anything else that began with it breaks "
        "that."
    )

    def check_fit(self, key: Array, data: SeparateLabels) -> None:
        host_only("Fitting a panel", key, data)

    def rates_of_rows(self, seed: Values, data: Data) -> FittedRates:
        return FittedRates(panel_rates_of_rows(seed, data), influence=None)

    def rates_of_cells(self, data: SeparateLabels) -> FittedRates:
        return FittedRates(panel_rates_of_cells(data), influence=None)

    def rates_strength(self, rates: Rates, data: SeparateLabels) -> Values:
        return rates.first_stage.strength

    def residualize(self, seed: Values, data: Data, rates: FittedRates, tick: Tick) -> Residualized:
        return residualize_panel(seed, data, rates.rates, tick)

    def fit_uplift(
        self, residualized: Residualized, two_valued: Values
    ) -> tuple[ResidualRows, UpliftFit]:
        return fit_panel_uplift(residualized, two_valued)

    def own_effects(
        self, residualized: Residualized, uplift: UpliftFit, encoding: Encoding
    ) -> OwnEffects:
        """The regions' own effects are fixed ones here."""
        return no_own_effects(len(encoding.populations))

    def absorb(self, residualized: Residualized, values: Values) -> Values:
        comparison = comparison_of(residualized)
        effects = comparison.kriging.effects
        return values - without_effects(np.asarray(values), comparison.grid, effects)

    def absorbed_rates(self, residualized: Residualized) -> Values:
        return comparison_of(residualized).treatment - residualized.rows.first_stage.unshrunk

    def level_shift(self, residualized: Residualized, residual: Values) -> Values:
        """The level is the kriging's."""
        comparison = comparison_of(residualized)
        return comparison.whole.of(comparison.grid.means(residual) - comparison.misfit)

    def level_variances(self, fitted: CrossFit, by_rows: LevelVariance) -> LevelVariance:
        comparison = comparison_of(fitted.residualized)

        def of_contrast(contrast: np.ndarray) -> LevelVariance:
            errors = comparison.errors(contrast, fitted.rows.residual, fitted.rows.uplift)
            # These intervals are symmetric, so both sides take the longer reach of a 95% one.
            critical = special.stdtrit(errors.freedom, 0.975)
            variance = (max(errors.reach(critical)) / critical) ** 2
            return LevelVariance(*map(np.asarray, (variance, errors.freedom, False)))

        return each(of_contrast, comparison.whole.contrasts)

    def shocks(self, fitted: CrossFit) -> list[Values]:
        """A region's shocks move the shape along the columns that describe it."""
        grid = comparison_of(fitted.residualized).grid
        return [grid.at_rows(grid.means(fitted.rows.residual))]

    def doubts(self, residualized: Residualized, data: SeparateLabels) -> Iterator[str]:
        return panel_doubts(comparison_of(residualized), data)

    def not_identified(self, residualized: Residualized, data: SeparateLabels, j: int) -> str:
        return (
            "beyond each region's level and what all regions share in a period, the rates vary by "
            "no more than noise, or only as other treatments' do. If a test began with the first "
            "period, add earlier periods."
        )

    def few_events(self, finding: str, remedy: str) -> str:
        raise ValueError(f"{finding} So the control regions cannot show a test's error. {remedy}")

    def check_known_rates(self) -> None:
        raise ValueError(
            "A panel's rates are those of its cells. For known ones, use cells(rate=)."
        )

    def learner_problem(
        self, data: SeparateLabels, rows: Table, columns: Columns, described: Values
    ) -> LearnerProblem:
        untested = untested_rows(columns, np.asarray(rows.label), grid_of(data))
        return LearnerProblem(untested.varies, untested.weight, untested.effects_on)

    def check_target(self, target: str | None) -> None:
        if target in WEIGHTED_TARGETS:
            raise ValueError(
                f"A panel has no target {target!r}. For the average that is weighted by the added "
                "treatment, see lift(...).per_unit."
            )

    def scores(self, fitted: CrossFit, data: SeparateLabels) -> Scores:
        return panel_scores(fitted, data)

    def group_averages(self, scores: Scores, question: GroupQuestion) -> GroupAverages:
        return per_unit_by_group(scores, question) or means_by_group(scores, question)

    def lifts(self, key: Array, data: Data, question: LiftQuestion) -> Sequence[Lift | Results]:
        return panel_lifts(key, data, question)

    def dose_evidence(self, key: Array, data: Data, sizes: np.ndarray | None) -> Evidence:
        return panel_evidence(comparison_of_totals(key, data), data.sample, sizes)

    def bends(self, fitted: CrossFit) -> list[bool]:
        comparison = comparison_of(fitted.residualized)
        return [regions_bend(comparison, j) for j in range(len(comparison.whole.value))]

    def idle_rates(self, scores: Scores, expected: Values) -> Values:
        return self.absorbed_rates(scores.fitted.residualized)

    def populations(self, scores: Scores) -> tuple[Populations, float]:
        return region_contrasts(scores), 1.0

    def balance_terms(self, scores: Scores) -> BalanceTerms:
        rows = scores.fitted.rows
        grid = comparison_of(scores.fitted.residualized).grid
        effects = plain_effects(grid, np.asarray(rows.table.label, float))
        return BalanceTerms(
            lever=grid.at_rows(grid.means(rows.rates.own)),
            within=functools.partial(without_effects, grid=grid, effects=effects),
            by_population=True,
        )

    def with_overlap_weights(self, data: SeparateLabels) -> SeparateLabels:
        """A region is compared with its own past, so regions need not overlap."""
        return data

    def two_stage(self, scores: Scores, data: Data, level: float) -> Textbook:
        return two_way_two_stage(scores, data, level)

    def model_check(self, scores: Scores, agreement: float | None) -> tuple[str, float | None]:
        placebo = comparison_of(scores.fitted.residualized).placebo_or_none()
        result = "none" if placebo is None else f"p = {number(placebo, 2)}"
        return f"placebo test on the periods before: {result}", placebo

    def imbalance(self, columns: list[str]) -> list[str]:
        return []
