"""From data to row scores, and from those to estimates.

A mean of scores and its error need only sums over the rows, so a table that is not loaded adds them
up batch by batch. An answer first learns what it needs from the sample. It then gives `measured` a
function from any rows to its terms. That function may be sent to other machines, so it must not
hold the `Scores`.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxuplift.answers.scores.rows import Domain, ScoredRows
from jaxuplift.answers.scores.terms import TARGETS, Measured, Term
from jaxuplift.data.estimate import critical_value
from jaxuplift.data.source import Source
from jaxuplift.data.tables import Data, SeparateLabels, Table, sample_of
from jaxuplift.numerics.linalg import ratio
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, pick
from jaxuplift.stages.doubts import FEW, warn_of_doubts
from jaxuplift.stages.first_stage import FirstStageRows, strength
from jaxuplift.stages.fit import cross_fitted
from jaxuplift.stages.rows import CrossFit

Terms = Callable[[ScoredRows], Iterable[Term]]


class Summation(Protocol):
    """A design's kernels."""

    def of_term(self, scored: ScoredRows, term: Term) -> Any:
        """The sums that one estimate needs."""

    def of_table(self, scored: ScoredRows) -> Any:
        """Those that every estimate needs."""


@dataclasses.dataclass(frozen=True)
class Scores(abc.ABC):
    """The scored outcome table. Each design has its own variance of a mean."""

    fitted: CrossFit
    data: SeparateLabels
    source: Source[ScoredRows]

    @abc.abstractmethod
    def summation(self) -> Summation:
        """What `measure` needs of the rows."""

    @abc.abstractmethod
    def measure(self, term: Term, sums: Any, shared: Any, level: float) -> Measured:
        """From the sample's term, and the table's sums `of_term` and `of_table`."""

    @abc.abstractmethod
    def joint_covariance(self, errors: Sequence[Any]) -> tuple[np.ndarray, float]:
        """That of two or more estimates that are to be compared, and its degrees of freedom."""

    def joint_tails(self, errors: Sequence[Any]) -> float:
        """The variance of the estimates' squared errors, over that of normal ones."""
        return 1.0

    @property
    def mass(self) -> np.ndarray:
        """The sample's weights."""
        return self.source.sample.mass

    def bends(self) -> list[bool]:
        """Whether each treatment is a dose whose return the data show to differ by its size."""
        if self.data.encoding.kind != "doses":
            return [False for _ in self.treatments()]
        return self.data.design.bends(self.fitted)

    def treatments(self) -> range:
        return range(len(self.data.encoding.treatments))

    def target(self, treatments: Sequence[int], within: Values | float = 1.0) -> str:
        """That of a mean over these rows, by how many of them are identified."""
        if self.fitted.residualized.has_small_strata():  # they share one V, whatever is asked for
            return "squared-gap-weighted"
        rows = self.fitted.rows
        identified = rows.identified[:, treatments].all(axis=1)
        mass = self.mass * within
        has_unlisted = rows.table.cell is not None and mass @ (rows.table.cell < 0) > 0
        is_whole = not has_unlisted and not self.data.dropped
        # On a few rows, the model may stand in for the data.
        if (mass @ ~identified <= FEW * mass.sum() and is_whole) or not mass @ identified:
            return "all rows"
        return "trimmed rows"

    def domain(self, treatments: list[int]) -> Domain:
        weakest = float(self.fitted.residualized.strength[treatments].min())
        return Domain(treatments, self.target(treatments), weakest)

    def strength(self, treatment: int, within: np.ndarray) -> float:
        """How many standard errors the lever stands from zero among these rows."""
        rows = self.fitted.rows
        overall = float(self.fitted.residualized.strength[treatment])
        if np.all(within > 0) or not overall:
            return overall
        if not self.mass @ (within * rows.identified[:, treatment]):
            return 0.0
        return min(float(self.strength_of(rows.first_stage, within)[treatment]), overall)

    def strength_of(self, stage: FirstStageRows, within: np.ndarray) -> Values:
        """The same for each treatment, with any instrument."""
        weight = within * self.mass
        index = np.flatnonzero(weight)
        return strength(pick(stage, index), weight[index], self.fitted.residualized.rates)

    def with_values(self, of_rows: Callable[[Table], Any], of_sample: Any) -> "Scores":
        """With costly values as the rows' `supplied`. Those of the sample are known already."""

        def supply(scored: ScoredRows) -> ScoredRows:
            return scored._replace(supplied=of_rows(scored.rows.table))

        source = self.source.map(supply, self.source.sample._replace(supplied=of_sample))
        return dataclasses.replace(self, source=source)

    def measured(self, terms: Terms, level: float) -> Iterator[Measured]:
        """The estimate of each term, from one pass over the table."""
        summation = self.summation()
        shared, each_term = self.source.sum_each(terms, summation.of_term, summation.of_table)
        return (
            self._with_share(term, self.measure(term, sums, shared, level))
            for term, sums in each_term
        )

    def _with_share(self, term: Term, measured: Measured) -> Measured:
        """With the share of the rows that a trimmed target keeps."""
        if term.target != "trimmed rows":
            return measured
        mass = np.asarray(self.fitted.rows.table.mass, float)
        asked = mass.sum() if term.among is None else mass @ term.among
        share = ratio(self.mass @ term.within, asked) * (1 - self.data.dropped)
        return measured._replace(estimate=measured.estimate.over(min(share, 1)))


def check_request(name: str, key: Array, data: Data, target: str | None, level: float) -> None:
    """Refuse bad arguments to the answer `name`, before anything is fitted."""
    host_only(name, key, sample_of(data))
    critical_value(level)
    if target is not None and target not in TARGETS:
        raise ValueError(f"target must be one of {list(TARGETS)}, not {target!r}.")
    data.sample.design.check_target(target)


def row_scores(name: str, key: Array, data: Data, *, quiet: bool = False) -> Scores:
    """Cross-fit the data for the answer `name`, and warn of whatever gives reason to doubt it."""
    sample = sample_of(data)
    host_only(name, key, sample)
    fitted = jax.device_get(cross_fitted(key, data))
    if not quiet:
        warn_of_doubts(fitted.residualized, sample)
    return sample.design.scores(fitted, sample)
