"""Whatever gives a reason to doubt the numbers, in words. It runs on the host."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding
from jaxuplift.data.inputs import inputs
from jaxuplift.data.sampling import thinned
from jaxuplift.data.status import is_identified, warn
from jaxuplift.data.tables import FEW_POPULATIONS, SeparateLabels, Table
from jaxuplift.numerics.fixed_effects import Factors
from jaxuplift.numerics.linalg import effective_size, mean, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.stages.events import size_of_a_rare_event
from jaxuplift.stages.lever import LEAST_OVERLAP
from jaxuplift.stages.rows import Residualized

FEW = 0.02  # the part of the rows that may be unidentified, with the model standing in for them
_EXAMINED_ROWS = 2**15
_BINS = 32
_ROWS_PER_BIN = 50
_MARKS = 0.03  # the part of a variance that a column explains, from which it is named
# Weights dominate when they leave only so many effective rows, and this part of the real
# ones, or when one row decides this part of a mean's variance.
_FEW_EFFECTIVE = 30
_KEPT_ROWS = 0.2
_DOMINANT = 0.3
# The outcome's regressions hardly see populations that together hold less of its weight, and the
# error of centring the lever can then outgrow the lever itself.
_LEAST_WEIGHT = 1e-3


def warn_of_doubts(residualized: Residualized, data: SeparateLabels) -> None:
    for doubt in doubts(residualized, data):
        warn(doubt)


def doubts(residualized: Residualized, data: SeparateLabels) -> Iterator[str]:
    """A doubt that would make the numbers wrong is raised."""
    of_design = [*data.design.doubts(residualized, data)]
    for j, name in enumerate(data.encoding.treatments):
        subject = "uplift" if len(data.encoding.treatments) == 1 else f"uplift of {name!r}"
        if is_identified(residualized.strength[j]):
            yield from _unidentified_rows(residualized, data, j, subject)
        else:
            cause = data.design.not_identified(residualized, data, j)
            yield f"The {subject} is not identified: {cause}"
    yield from doubts_of_the_table(data)
    yield from of_design


def doubts_of_the_table(data: SeparateLabels, *, of_sums: bool = False) -> Iterator[str]:
    """Those that need no fit. In an answer `of_sums`, every row is an event."""
    outcomes = inputs(data, "outcomes")
    yield from _dominant_weights(data)
    _refuse_dominant_population(outcomes, data)
    if not of_sums:
        yield from _few_events(outcomes, data)


def explained_by_columns(outcomes: Table, label: Values) -> np.ndarray:
    """The part of the label's variance that bins of each column explain."""
    kept = thinned(outcomes.weight, _EXAMINED_ROWS)
    label = label[kept] - label[kept].mean()
    count = int(np.clip(len(kept) // _ROWS_PER_BIN, 2, _BINS))
    parts = []
    for column in outcomes.x[kept].T:
        edges = np.quantile(column, np.linspace(0, 1, count + 1), method="nearest")
        bins = np.searchsorted(edges, column) + np.searchsorted(edges, column, "right")
        parts.append(ratio(np.bincount(bins, label) ** 2, np.bincount(bins)).sum())
    return ratio(np.array(parts), label @ label)


def column_list(data: SeparateLabels, chosen: Values) -> str:
    sources = data.encoding.sources()
    return checks.show(dict.fromkeys(sources[i] for i in np.flatnonzero(chosen)))


def _unidentified_rows(
    residualized: Residualized, data: SeparateLabels, j: int, subject: str
) -> Iterator[str]:
    rows = residualized.rows
    outcomes = rows.table.counted()
    unknown = ~rows.identified[:, j]
    uncovered = ~rows.covered
    part = mean(1.0 * unknown, outcomes.weight)
    if part <= FEW:
        return
    alone = ~uncovered & (rows.lever.overlap[:, j] < LEAST_OVERLAP)
    causes = {
        "the treatment side has no data, so the tables do not overlap": uncovered,
        "the populations do not overlap, so that one has no other to compare with": alone,
        "the policies barely differ": unknown & ~uncovered & ~alone,
    }
    listed = " or ".join(
        c for c, where in causes.items() if mean(1.0 * where, outcomes.weight) > part / 10
    )
    explained = explained_by_columns(outcomes, 1.0 * unknown)
    marks = explained > max(_MARKS, explained.max(initial=0) / 3)
    yield (
        f"On {part:.0%} of the outcome rows, {listed}. "
        + f"They are marked by the column(s) {column_list(data, marks)}. " * bool(marks.any())
        + _strata_without_a_lever(residualized.fixed.strata, unknown, data.encoding)
        + f"The {subject} there is only an extrapolation: they leave the target of an average, and "
        "their intervals are unbounded."
    )


def _dominant_weights(data: SeparateLabels) -> Iterator[str]:
    count = len(data.encoding.populations)
    for name, table in data.people().items():
        mass = np.asarray(jax.device_get(table).mass, float)
        sample = np.asarray(table.population) * (count <= FEW_POPULATIONS)
        for weights in (mass[(sample == k) & (mass > 0)] for k in np.unique(sample[mass > 0])):
            size = effective_size(weights)
            largest = weights.max() ** 2 / (weights @ weights)
            few_left = size < min(_FEW_EFFECTIVE, _KEPT_ROWS * len(weights))
            if few_left or (largest > _DOMINANT and len(weights) > _FEW_EFFECTIVE):
                finding = (
                    f"A few rows of the {name} hold most of the weight: a sample of "
                    f"{len(weights):,} rows has an effective size of {size:,.0f}"
                )
                if name == "treatments":  # the rates' errors have no degrees of freedom
                    raise ValueError(
                        f"{finding}, which cannot show its rate's error. Cap the weights."
                    )
                yield f"{finding}, so intervals are wide. Cap the weights."
                break


def _refuse_dominant_population(outcomes: Table, data: SeparateLabels) -> None:
    largest = np.bincount(outcomes.population, outcomes.weight).argmax()
    others = 1.0 * (outcomes.population != largest)
    if mean(others, outcomes.weight) < _LEAST_WEIGHT < others[outcomes.weight > 0].mean():
        raise ValueError(
            f"Population {data.encoding.populations[largest]!r} holds over {1 - _LEAST_WEIGHT:.1%} "
            "of the outcomes' weight, so the others that it is compared with hardly count. "
            "Check the weights' units, or cap them."
        )


def _few_events(outcomes: Table, data: SeparateLabels) -> Iterator[str]:
    if not size_of_a_rare_event(outcomes):
        return
    y = outcomes.label[outcomes.weight > 0]
    finding = (
        f"The outcome has only {np.count_nonzero(y != np.median(y))} event(s): it is "
        f"{np.median(y):g} in all the other rows."
    )
    yield data.design.few_events(finding, "Add rows, or use a commoner outcome.")


def _strata_without_a_lever(strata: Factors, unknown: Values, encoding: Encoding) -> str:
    """A sentence for each stratum that has levels in which no row is identified."""
    said = ""
    for stratum, code, total in zip(encoding.effective_strata(), *strata[:2], strict=False):
        known = np.bincount(code, strata.weight * ~unknown, len(total))
        levels = np.flatnonzero((total > 0) & (known == 0))
        if len(levels):
            listed = checks.show(stratum.levels[i] for i in levels)
            said += f"{len(levels):,} level(s) of {stratum.name!r} have no lever: {listed}. "
    return said
