"""The plain design: at the same x, every population is compared with every other."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jaxuplift.answers.diagnostics.balance import BalanceTerms
from jaxuplift.answers.diagnostics.diagnose import clustering_within_populations, mean_outcomes
from jaxuplift.answers.diagnostics.diagnosis import Populations
from jaxuplift.answers.diagnostics.linear_tables import linear_regression, linear_table
from jaxuplift.answers.diagnostics.two_stage import Textbook, textbook
from jaxuplift.answers.doses.bends import populations_bend
from jaxuplift.answers.doses.evidence import Evidence
from jaxuplift.answers.doses.populations import population_evidence
from jaxuplift.answers.effects.average import GroupAverages, GroupQuestion, means_by_group
from jaxuplift.answers.effects.groups import MAX_GROUPS
from jaxuplift.answers.effects.lift import Lift, LiftQuestion
from jaxuplift.answers.effects.targets import CLEAR
from jaxuplift.answers.effects.whole_lift import whole_lift
from jaxuplift.answers.scores.means import Scores, row_scores
from jaxuplift.answers.scores.sandwich import sandwich_scores
from jaxuplift.data.design import Design
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import counted_by_population, inputs
from jaxuplift.data.printing import number
from jaxuplift.data.source import InMemory, Source
from jaxuplift.data.tables import FEW_POPULATIONS, Data, SeparateLabels, Table
from jaxuplift.designs.doubts import cross_section_doubts, why_not_identified
from jaxuplift.designs.one_sided import one_sided_columns
from jaxuplift.learner.columns import Columns
from jaxuplift.learner.confounding import NO_CONFOUNDING
from jaxuplift.numerics.groups import group_products, group_sums
from jaxuplift.numerics.linalg import apply, mean, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.covariance import LevelVariance
from jaxuplift.stages.effects import ConfoundingColumns, effects_on, fixed_effects
from jaxuplift.stages.first_stage import fit_first_stage, strength
from jaxuplift.stages.instrument import DivisionFit, fit_ratios
from jaxuplift.stages.nuisances import LearnerProblem
from jaxuplift.stages.own_effects import OwnEffects, PopulationMeans, Residuals, fit_own_effects
from jaxuplift.stages.rates.at_rows import fit_rates_for_rows
from jaxuplift.stages.rates.fitting import rates_of_cells, rates_of_rows
from jaxuplift.stages.rates.result import FittedRates, Rates
from jaxuplift.stages.residuals import DivisionRows, residualize_cross_section
from jaxuplift.stages.reweighting import samples_differ, with_ratios
from jaxuplift.stages.rows import CrossFit, Residualized, ResidualRows, Tick, UpliftFit
from jaxuplift.stages.uplift import fit_uplift


@dataclasses.dataclass(frozen=True)
class Pooled(Design):
    by_lot: bool = False  # whether people were put into the populations at random

    has_many_effects = False
    mean_can_leak = True
    clear_strength = CLEAR
    most_labels = MAX_GROUPS
    assumption = (
        "No data can check this assumption in full: given x, the populations differ in the outcome "
        "only because they differ in who is treated. A different season, region or offer breaks it."
    )

    def check_fit(self, key: Array, data: SeparateLabels) -> None:
        pass

    def rates_of_rows(self, seed: Values, data: Data) -> FittedRates:
        return rates_of_rows(seed, data)

    def rates_of_cells(self, data: SeparateLabels) -> FittedRates:
        return rates_of_cells(data)

    def rates_strength(self, rates: Rates, data: SeparateLabels) -> Values:
        """That which the rates would have at outcome rows like the treatment side's own."""
        rows = inputs(data, "treatments")
        if data.side.has_people:
            rows = counted_by_population(rows, len(data.encoding.populations))
        else:
            rows = rows._replace(cell=np.arange(len(rows.x)))
        source = InMemory(rows)
        at_rows = fit_rates_for_rows(source, rows, rates, data.encoding, are_its_own=True)[1]
        fixed = fixed_effects(rows.x, np.zeros(0, bool), rows, data.encoding)
        no_line = ConfoundingColumns(NO_CONFOUNDING, fixed, rows.x, within=None)
        state = fit_first_stage(source, at_rows, rows, no_line)
        return strength(
            state.apply(at_rows.rates.apart(), at_rows, rows.x, rows), rows.weight, rates
        )

    def residualize(self, seed: Values, data: Data, rates: FittedRates, tick: Tick) -> Residualized:
        return residualize_cross_section(seed, data, rates, self.by_lot, self.fit_division, tick)

    def fit_division(self, source: Source[Any], given: DivisionRows, rates: Rates) -> DivisionFit:
        return fit_ratios(given.lever, given.has_lever, given.weight, given.fixed, rates)

    def fit_uplift(
        self, residualized: Residualized, two_valued: Values
    ) -> tuple[ResidualRows, UpliftFit]:
        return fit_uplift(residualized, residualized.rows, two_valued)

    def own_effects(
        self, residualized: Residualized, uplift: UpliftFit, encoding: Encoding
    ) -> OwnEffects:
        rows = residualized.rows
        population = rows.table.population
        thinning = residualized.source.thinning(rows.weight)
        residuals = Residuals(
            rows.residual, uplift.noise, rows.weight, population, uplift.calibration, thinning
        )
        sizes = group_sums(rows.weight, population, len(encoding.populations))
        share = ratio(rows.weight, sizes[population])
        effects = fit_own_effects(residuals, self.population_means(residualized, share, encoding))
        return self.allowed_effects(effects)

    def allowed_effects(self, effects: OwnEffects) -> OwnEffects:
        return effects.ruled_out() if self.by_lot else effects

    def population_means(
        self, residualized: Residualized, share: Values, encoding: Encoding
    ) -> PopulationMeans:
        """`share` is each sampled row's, of its population."""
        stage = residualized.corrected()
        rates = residualized.rates
        count = len(encoding.populations)
        uplift = share[:, None] * residualized.rows.uplift
        exposure = group_products(uplift, stage.design, stage.group, len(rates.errors.step))
        return PopulationMeans(
            lever=group_sums(share[:, None] * stage.lever, stage.population, count),
            columns=residualized.fixed.means,
            rate_variance=group_sums(rates.errors.group_variances(exposure), rates.owners(), count),
            own_bias=group_sums(apply(stage.own_bias, uplift), stage.population, count),
        )

    def absorb(self, residualized: Residualized, values: Values) -> Values:
        return residualized.fixed.fitted(values) + mean(values, residualized.rows.weight)

    def absorbed_rates(self, residualized: Residualized) -> Values:
        return np.zeros(residualized.rows.uplift.shape)

    def level_shift(self, residualized: Residualized, residual: Values) -> Values:
        return np.zeros(len(residualized.strength))

    def level_variances(self, fitted: CrossFit, by_rows: LevelVariance) -> LevelVariance:
        return by_rows

    def shocks(self, fitted: CrossFit) -> list[Values]:
        return []

    def doubts(self, residualized: Residualized, data: SeparateLabels) -> Iterator[str]:
        return cross_section_doubts(residualized, data, self.by_lot)

    def not_identified(self, residualized: Residualized, data: SeparateLabels, j: int) -> str:
        return why_not_identified(residualized, data, j)

    def few_events(self, finding: str, remedy: str) -> str:
        return f"{finding} The intervals allow for events that were not seen. {remedy}"

    def check_known_rates(self) -> None:
        pass

    def learner_problem(
        self, data: SeparateLabels, rows: Table, columns: Columns, described: Values
    ) -> LearnerProblem:
        fixed = fixed_effects(columns.z, described, rows, data.encoding)
        personal = columns.only(columns.nonlinear)
        effects_of = functools.partial(effects_on, personal.z, fixed=fixed)
        return LearnerProblem(columns.nonlinear, rows.weight, effects_of)

    def check_target(self, target: str | None) -> None:
        pass

    def scores(self, fitted: CrossFit, data: SeparateLabels) -> Scores:
        one_sided = one_sided_columns(fitted.residualized, data.encoding, self.by_lot)
        return sandwich_scores(fitted, data, one_sided.bound)

    def group_averages(self, scores: Scores, question: GroupQuestion) -> GroupAverages:
        return means_by_group(scores, question)

    def lifts(self, key: Array, data: Data, question: LiftQuestion) -> list[Lift]:
        if question.until is not None or question.by is not None:
            raise ValueError(
                "until= and by= are about the periods and regions of a panel, so lift needs data "
                "with period= for them. For the uplift by group, see average_uplift(by=)."
            )
        scores = row_scores("lift", key, data)
        return [whole_lift(scores, j, question.level)[0] for j in scores.treatments()]

    def dose_evidence(self, key: Array, data: Data, sizes: np.ndarray | None) -> Evidence:
        scores = row_scores("response", key, data)
        clustering = clustering_within_populations(scores)
        return population_evidence(scores, data, sizes, clustering, by_lot=self.by_lot)

    def bends(self, fitted: CrossFit) -> list[bool]:
        rates = np.asarray(fitted.residualized.rates.first_stage.rate, float)
        return populations_bend(fitted.own_effects, rates)

    def idle_rates(self, scores: Scores, expected: Values) -> Values:
        """The uplift does not vary with a control, and a region's size as a weight adds noise."""
        if scores.fitted.rows.describes_populations()[: len(scores.data.encoding.names)].any():
            return 0 * expected
        fixed = scores.fitted.residualized.fixed
        return fixed.fitted(expected) - fixed.strata.fitted(expected)

    def populations(self, scores: Scores) -> tuple[Populations, float]:
        clustering = clustering_within_populations(scores)
        return mean_outcomes(scores, clustering), clustering

    def balance_terms(self, scores: Scores) -> BalanceTerms:
        return BalanceTerms(
            lever=scores.fitted.rows.rates.apart(),
            within=scores.fitted.residualized.fixed.strata.residuals,
            # Many populations differ a little by chance, even when their rates are drawn at random.
            by_population=len(scores.data.encoding.populations) > FEW_POPULATIONS,
        )

    def with_overlap_weights(self, data: SeparateLabels) -> SeparateLabels:
        differ = samples_differ(data, FEW_POPULATIONS)
        return with_ratios(data, most=FEW_POPULATIONS) if differ else data

    def two_stage(self, scores: Scores, data: Data, level: float) -> Textbook:
        residualized = scores.fitted.residualized
        rows = residualized.rows.table
        has_rate = residualized.rates.first_stage.rows[rows.population] > 0
        if rows.cell is not None:
            has_rate = has_rate & (rows.cell >= 0)
        table = linear_table(data.source("outcomes"), has_rate, data.sample.clusters)
        second = linear_regression(table, table.places.within(data.encoding))
        first = data.sample.side.two_stage(residualized, data)
        return textbook(first, second, len(data.encoding.populations), level)

    def model_check(self, scores: Scores, agreement: float | None) -> tuple[str, float | None]:
        if agreement is None:
            return "agreement: cannot be tested with so few populations", None
        spread = number(float(np.sqrt(scores.fitted.own_effects.spread)), 2)
        return f"agreement: p = {number(agreement, 2)}; own effects of about {spread}", None

    def imbalance(self, columns: list[str]) -> list[str]:
        return [
            f"The samples differ in {', '.join(columns[:5])}. The estimators adjust for that "
            "where they overlap. With adjust=False, call reweight first."
        ]
