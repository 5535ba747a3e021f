"""The result of `diagnose`, and its report."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.estimate import Estimate
from jaxuplift.data.labels import Label
from jaxuplift.data.printing import LINE_WIDTH, aligned, gap_line, html_table, html_text, number
from jaxuplift.numerics.linalg import ratio
from jaxuplift.stages.rates.result import PRINTED_POPULATIONS

_PRINTED_FEATURES = 5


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
    prints_two_stage: bool = True  # not on a panel, where a season that follows size biases it
    placebo: float | None = None  # on a panel, the p-value of the same estimate before the test
    model_check: str = ""  # the test of the design's assumption, in words
    assumption: str = ""
    balance: Any = None  # each feature's correlation with the lever, as an Estimate

    def table(self) -> dict[str, list[Any]]:
        """A row per population, as columns for a pandas or Polars `DataFrame`."""
        assert self.populations is not None
        populations = self.populations
        columns: dict[str, list[Any]] = {"population": [*populations.labels]}
        for name, rate in zip(populations.treatments, populations.rate.T, strict=True):
            columns[f"{name} " * (len(populations.treatments) > 1) + "rate"] = rate.tolist()
        for table in dict.fromkeys(name for name, _ in self.effective_sizes):
            columns[f"effective_{table}"] = [
                float(round(self.effective_sizes[table, k])) for k in populations.labels
            ]
        if self.agreement is not None:
            columns["misfit_in_std_errors"] = np.round(
                ratio(populations.misfit, populations.std_error), 1
            ).tolist()
        return columns

    def __repr__(self) -> str:
        tables = [aligned(self.table(), PRINTED_POPULATIONS)]
        tables += [aligned(one, _PRINTED_FEATURES) for one in self._balance_tables()]
        notes = (textwrap.fill(note, LINE_WIDTH, subsequent_indent="  ") for note in self._notes())
        return "\n".join([*self._findings(), *(textwrap.indent(t, "  ") for t in tables), *notes])

    def _repr_html_(self) -> str:
        tables = "".join(map(html_table, [self.table(), *self._balance_tables()]))
        return html_text(*self._findings()) + tables + html_text(*self._notes())

    def _findings(self) -> list[str]:
        several = self.gap.ndim > 1 and self.unidentified
        return [
            f"The uplift is {'identified' if self.identified else 'not identified'}"
            + (f" for {checks.show(self.unidentified, 10)}." if several else "."),
            gap_line(self.typical_gap, self.gap_z),
            f"  rows where the data cannot tell: {1 - np.mean(self.identified_rows):.1%}",  # type: ignore[arg-type]
            *self._balance(),
            f"  {self.model_check}"
            + f"; {checks.show(self.standouts)} stand out" * bool(self.standouts),
            *self._estimates(),
        ]

    def _balance(self) -> Iterator[str]:
        if self.imbalance:
            column = max(self.imbalance, key=self.imbalance.__getitem__)
            yield (
                f"  balance: samples differ most in {column}, by {self.imbalance[column]:.2f} "
                f"standard deviations; the least overlap is {min(self.overlap.values()):.0%}"
            )

    def _balance_tables(self) -> list[dict[str, list[Any]]]:
        """One if there are features, with the least balanced first."""
        if not self.balance or not (columns := self.balance.table()):
            return []
        order = np.argsort(-np.abs(ratio(*(np.array(columns[n]) for n in ("value", "std_error")))))
        columns["correlation with lever"] = columns["value"]
        shown = ("treatment", "feature", "correlation with lever", "std_error")
        return [{name: [columns[name][i] for i in order] for name in shown if name in columns}]

    def _notes(self) -> list[str]:
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        return [*warnings, self.assumption]

    def _estimates(self) -> Iterator[str]:
        if self.average is None:
            return
        parts = self.average, self.two_stage, self.first_stage_f
        by_name = [part if isinstance(part, dict) else {"": part} for part in parts]
        for name in by_name[0]:
            ours, textbook, f = (part[name] for part in by_name)
            of = f" of {name}" * (name != "")
            yield f"  average uplift{of}: {_briefly(ours)}, over {ours.described_target()}"
            if self.prints_two_stage:
                first = f"first-stage F {number(f, 3)}" if np.isfinite(f) else "from exact rates"
                yield f"  {textbook.target}{of}: {_briefly(textbook)}, {first}"


def _briefly(estimate: Estimate) -> str:
    return f"{number(estimate.value)} (standard error {number(estimate.std_error, 2)})"
