"""Is the uplift identified, where, and do the populations tell one story?"""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from scipy import special

from jaxuplift.answers.average import CLEAR, overall
from jaxuplift.answers.balance import FEW_ROWS, imbalance
from jaxuplift.answers.contrasts import of_treatments
from jaxuplift.answers.estimate import Estimate, by_treatment
from jaxuplift.answers.scores import Scores
from jaxuplift.answers.scoring import row_scores
from jaxuplift.answers.two_stage import two_stage
from jaxuplift.arrays.groups import group_sums
from jaxuplift.arrays.linalg import mean, or_one, ratio
from jaxuplift.data import checks
from jaxuplift.data.labels import Label
from jaxuplift.data.large import Data
from jaxuplift.data.printing import LINE_WIDTH, aligned, gap_line, number
from jaxuplift.data.status import is_identified
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.lever.centring import SMALL_LEVER
from jaxuplift.panels.comparison import Comparison
from jaxuplift.paper.reweighting import POOR_OVERLAP, effective_sizes, overlap, with_ratios
from jaxuplift.rates.fitting import PRINTED_POPULATIONS
from jaxuplift.rates.support import FEW_POPULATIONS
from jaxuplift.uplift.doubts import doubts
from jaxuplift.uplift.rows import policy_gap

_IMBALANCE = 0.25  # standard deviations between two samples' means
_CHANCE_IMBALANCE = 6.0  # standard errors, over which chance alone spreads the samples' means
_DISAGREE = 0.01  # the p-value below which the populations' disagreement is worth a warning
_STANDS_OUT = 0.05  # the chance that any population stands out by luck
_LEVEL = 0.95  # of both estimates' intervals, as `average_uplift` has by default
_PANEL_ASSUMPTION = (
    "No data can check this assumption in full: without the test, the tested regions would have "
    "moved as control regions of their level did. Anything else that began with it breaks that."
)
_ASSUMPTION = (
    "No data can check this assumption in full: given x, the populations differ in the outcome "
    "only because they differ in who is treated. A different season, region or offer breaks it."
)


@dataclasses.dataclass(frozen=True)
class Populations:
    """What each population shows. Arrays have a row for each, and a column per treatment."""

    labels: tuple[Label, ...]
    treatments: tuple[Label, ...]
    rate: np.ndarray  # the mean of t
    lever: np.ndarray  # its mean over the outcome rows
    outcome: np.ndarray  # the mean residual outcome, or NaN if there are no outcome rows
    std_error: np.ndarray  # of that, by chance
    misfit: np.ndarray  # what the uplift leaves of it
    slope: np.ndarray  # (treatments,): of the line through the populations


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What the data can support. Print it for a report.

    With several treatments, `gap` has a column for each, and the single numbers are the weakest's.
    Among more than two populations, the gap is twice the standard deviation of their rates.
    """

    identified: bool
    gap_z: float  # how many standard errors the policy gap stands from zero
    gap: np.ndarray  # the estimated gap at each outcome row
    typical_gap: float  # its root mean square
    small_gap: float  # rows with a smaller one are trimmed
    small_share: float
    imbalance: dict[str, float]  # per column: the widest standardised difference between samples
    overlap: dict[tuple[str, Any], float]  # of the effective size, left by weighting to all rows
    effective_sizes: dict[tuple[str, Any], float]
    warnings: tuple[str, ...]
    agreement: float | None = None  # the p-value that all populations tell one story, if testable
    population_spread: float = 0.0  # the standard deviation of the populations' own effects
    standouts: tuple[Label, ...] = ()  # the populations that depart from the rest beyond chance
    unidentified: tuple[Label, ...] = ()  # the treatments whose uplift is not identified
    identified_rows: np.ndarray | None = None  # whether it is at each outcome row, as in `gap`
    populations: Populations | None = None
    # With several treatments, each of these is a dict.
    average: Any = None  # the Estimate that `average_uplift` gives
    two_stage: Any = None  # the textbook Estimate: two-sample two-stage least squares
    first_stage_f: Any = None  # its first stage's F statistic
    placebo: float | None = None  # on a panel, the p-value of the same estimate before the test
    is_panel: bool = False

    def table(self) -> dict[str, list[Any]]:
        """A row per population, as columns for a pandas or Polars `DataFrame`."""
        assert self.populations is not None
        found = self.populations
        columns: dict[str, list[Any]] = {"population": [*found.labels]}
        for name, rate in zip(found.treatments, found.rate.T, strict=True):
            columns[f"{name} " * (len(found.treatments) > 1) + "rate"] = rate.tolist()
        for table in dict.fromkeys(name for name, _ in self.effective_sizes):
            columns[f"effective_{table}"] = [
                float(round(self.effective_sizes[table, k])) for k in found.labels
            ]
        if self.agreement is not None:
            columns["misfit_in_std_errors"] = np.round(
                ratio(found.misfit, found.std_error), 1
            ).tolist()
        return columns

    def __repr__(self) -> str:
        column = max(self.imbalance, key=self.imbalance.__getitem__, default="no column")
        several = self.gap.ndim > 1 and self.unidentified
        lines = [
            f"The uplift is {'identified' if self.identified else 'not identified'}"
            + (f" for {checks.show(self.unidentified, 10)}." if several else "."),
            gap_line(self.typical_gap, self.gap_z),
            f"  rows where the data cannot tell: {1 - np.mean(self.identified_rows):.1%}",  # type: ignore[arg-type]
            f"  balance: samples differ most in {column}, by {self.imbalance.get(column, 0):.2f} "
            f"standard deviations; the least overlap is {min(self.overlap.values()):.0%}",
            self._check() + f"; {checks.show(self.standouts)} stand out" * bool(self.standouts),
            *self._estimates(),
            textwrap.indent(aligned(self.table(), PRINTED_POPULATIONS), "  "),
        ]
        notes = [f"Warning: {warning}" for warning in self.warnings]
        notes.append(_PANEL_ASSUMPTION if self.is_panel else _ASSUMPTION)
        return "\n".join(
            lines + [textwrap.fill(note, LINE_WIDTH, subsequent_indent="  ") for note in notes]
        )

    def _check(self) -> str:
        if self.is_panel:
            found = "none" if self.placebo is None else f"p = {number(self.placebo, 2)}"
            return f"  placebo test on the periods before: {found}"
        if self.agreement is None:
            return "  agreement: cannot be tested with so few populations"
        spread = number(self.population_spread, 2)
        return f"  agreement: p = {number(self.agreement, 2)}; own effects of about {spread}"

    def _estimates(self) -> Iterator[str]:
        if self.average is None:
            return
        parts = self.average, self.two_stage, self.first_stage_f
        by_name = [part if isinstance(part, dict) else {"": part} for part in parts]
        for name in by_name[0]:
            ours, textbook, f = (part[name] for part in by_name)
            of = f" of {name}" * (name != "")
            yield f"  average uplift{of}: {_briefly(ours)}, over {ours.target}"
            yield f"  {textbook.target}{of}: {_briefly(textbook)}, first-stage F {number(f, 3)}"


def _briefly(estimate: Estimate) -> str:
    return f"{number(estimate.value)} (standard error {number(estimate.std_error, 2)})"


def diagnose(key: Array, data: Data) -> Diagnosis:
    """Measure the policy gap, the samples' balance and overlap, and the populations' agreement.

    `.agreement` is the p-value of a test that every population's outcomes follow from its rates
    alone. It takes more populations than treatments plus one, and cannot see an effect that is
    proportional to the rate. `.two_stage` is the textbook estimate, to set beside `.average`.

    On a panel, `.placebo` takes the place of `.agreement`, and `.two_stage` has two-way fixed
    effects and errors clustered by region.

    >>> ju.diagnose(key, data).identified
    True
    """
    scores = row_scores("diagnose", key, data, quiet=True)
    given, data = data, scores.data
    rows, effects, encoding = scores.fitted.rows, scores.fitted.effects, data.encoding
    gap, weakest = np.asarray(policy_gap(rows)), int(rows.strength.argmin())
    typical = float(np.sqrt(mean(gap[:, weakest] ** 2, scores.mass)))
    clustering = _clustering(scores)
    panel = rows.panel
    populations = _populations(scores, clustering) if panel is None else _regions(scores, panel)
    z = np.abs(ratio(effects.misfit, populations.std_error))
    critical = -special.ndtri(_STANDS_OUT / 2 / len(z))
    standouts = [k for k in np.argsort(-z) if z[k] > critical and effects.freedom]
    agreement = float(special.chdtrc(effects.freedom, effects.statistic / clustering))
    identified, small = is_identified(rows.strength), SMALL_LEVER * typical
    one = (slice(None), 0) if gap.shape[1] == 1 else slice(None)
    names, (textbook, f) = encoding.treatments, two_stage(rows, given, _LEVEL)
    found = Diagnosis(
        identified=bool(identified.all()),
        gap_z=float(rows.strength[weakest]),
        gap=gap[one],
        typical_gap=typical,
        small_gap=small,
        small_share=float(mean(1.0 * (np.abs(gap[:, weakest]) < small), scores.mass)),
        imbalance=imbalance(data),
        # Populations of different strata are never compared, so they need not overlap.
        overlap=overlap(data if encoding.strata else with_ratios(data, most=FEW_POPULATIONS)),
        effective_sizes=effective_sizes(given),
        warnings=(),
        agreement=agreement if effects.freedom else None,
        population_spread=float(np.sqrt(effects.spread)),
        standouts=tuple(encoding.populations[k] for k in standouts),
        unidentified=tuple(encoding.treatments[j] for j in np.flatnonzero(~identified)),
        identified_rows=(rows.identified & identified)[one],
        populations=populations,
        average=of_treatments(scores, overall(scores, None, _LEVEL)),
        two_stage=by_treatment(names, textbook),
        first_stage_f=f[0] if len(names) == 1 else dict(zip(names, f, strict=True)),
        placebo=None if panel is None else panel.placebo_or_none(),
        is_panel=panel is not None,
    )
    return dataclasses.replace(found, warnings=(*doubts(rows, data), *_warnings(found, data)))


def _clustering(scores: Scores) -> float:
    """The factor by which clusters within the populations raise the variance of their means."""
    data, weight, population = scores.data, scores.fitted.rows.weight, scores.population
    if not data.clusters or data.nested:
        return 1.0
    residual = scores.fitted.pilot.residual
    means = ratio(np.bincount(population, weight * residual), np.bincount(population, weight))
    pull = weight * (residual - means[population])
    pairs = population.astype(np.int64) * data.clusters + np.asarray(data.outcome_table().cluster)
    totals = np.bincount(np.unique(pairs, return_inverse=True)[1], pull)
    left = len(totals) - len(np.unique(population))
    return max(float(ratio(totals @ totals * len(totals), pull @ pull * left)), 1.0)


def _populations(scores: Scores, clustering: float) -> Populations:
    rows, effects, encoding = scores.fitted.rows, scores.fitted.effects, scores.data.encoding
    columns = np.column_stack([np.ones(len(rows.label)), rows.label, rows.lever.value])
    sums = group_sums(
        np.asarray(rows.weight)[:, None] * columns, scores.population, len(encoding.populations)
    )
    outcome, lever = ratio(sums[:, 1], sums[:, 0]), ratio(sums[:, 2:], sums[:, :1])
    root = np.sqrt(ratio(1.0, effects.variance))
    size = or_one(np.abs(lever).max(axis=0))
    slope = np.linalg.lstsq(root[:, None] * lever / size, root * outcome)[0] / size
    error = np.sqrt(clustering * effects.variance)
    rate = np.asarray(rows.rates.first_stage.rate, float)
    return Populations(
        encoding.populations,
        encoding.treatments,
        rate,
        lever,
        np.where(sums[:, 0] > 0, outcome, np.nan),
        error,
        np.asarray(effects.misfit),
        slope,
    )


def _regions(scores: Scores, panel: Comparison) -> Populations:
    """Each region's own contrast over the periods, such as after the launch less before it."""
    encoding, grid, contrast = scores.data.encoding, panel.grid, panel.whole.contrasts[0]
    residual, slope = panel.residuals(panel.whole.value), panel.whole.value
    errors = panel.errors(contrast, residual, slope).sizes
    # A control region's weights are negative where the tested regions' are positive.
    sign = np.sign(contrast @ grid.tested.sum(axis=0) + panel.is_always_on)
    size = sign * np.abs(contrast).sum(axis=1) / 2
    rates = grid.means(scores.fitted.rows.first_stage.unshrunk)
    lever = ratio(np.einsum("rs,rsj->rj", contrast, rates), size[:, None])
    misfit = ratio(np.sum(contrast * grid.means(residual), axis=1), size)
    return Populations(
        encoding.populations,
        encoding.treatments,
        np.asarray(panel.rates.fitted.first_stage.rate, float),
        lever,
        np.where(size != 0, lever @ slope + misfit, np.nan),
        ratio(errors, np.abs(size)),
        misfit,
        slope,
    )


def _warnings(found: Diagnosis, data: SeparateLabels) -> tuple[str, ...]:
    sizes, many = found.effective_sizes, len(data.encoding.populations) > 2
    if (
        data.has_cells and not np.asarray(data.annex("treatments").noise).any()
    ):  # exact rates are no sample
        sizes = {sample: size for sample, size in sizes.items() if sample[0] == "outcomes"}
    fewest = min(sizes.values())
    if many:  # small populations are no fault when there are many
        tables = {table for table, _ in sizes}
        fewest = min(sum(n for (name, _), n in sizes.items() if name == t) for t in tables)
    measured = min(size for sample, size in effective_sizes(data).items() if sample in sizes)
    chance = _CHANCE_IMBALANCE / max(measured, FEW_ROWS if many else 1) ** 0.5
    uneven = [column for column, size in found.imbalance.items() if size > max(_IMBALANCE, chance)]
    raised = {
        "The policy gap is weak, so only a gap-weighted average is well measured. Add treatment "
        "rows, or make the policies differ more.": found.identified and found.gap_z < CLEAR,
        f"The samples differ in {', '.join(uneven[:5])}. fit adjusts for that where they overlap; "
        "call reweight before fit_minimax, sweep or fit_saddle.": bool(uneven)
        and not found.is_panel,
        "The samples overlap poorly. Restrict the tables to the range of x that all cover.": (
            min(found.overlap.values()) < POOR_OVERLAP
        ),
        f"One sample has only {fewest:.0f} effective rows, so intervals are rough. Add rows, or "
        "cap the largest weights.": fewest < FEW_ROWS,
        "The populations disagree, so they have effects of their own or the uplift is not linear "
        "in the treatment. Intervals are widened for that, which is enough if the rates were "
        "assigned at random. If they were not, see sensitivity.": (
            found.agreement is not None and found.agreement < _DISAGREE
        ),
    }
    return tuple(warning for warning, applies in raised.items() if applies)
