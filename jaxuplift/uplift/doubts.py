"""Whatever gives a reason to doubt the numbers, in words. It runs on the host."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.inputs import inputs, separating_columns
from jaxuplift.data.sampling import thinned
from jaxuplift.data.status import NOT_IDENTIFIED, is_identified, warn
from jaxuplift.data.tables import SeparateLabels, Table
from jaxuplift.lever.centring import LEAST_OVERLAP
from jaxuplift.numerics.linalg import effective_size, mean, ratio
from jaxuplift.numerics.values import Values
from jaxuplift.panels.doubts import panel_doubts, refuse_hidden_periods
from jaxuplift.rates.saved import CellRates, Curves
from jaxuplift.rates.support import FEW_POPULATIONS
from jaxuplift.uplift.events import size_of_a_rare_event
from jaxuplift.uplift.leaks import refuse_leak
from jaxuplift.uplift.one_sided import one_sided_columns
from jaxuplift.uplift.rows import ResidualizedRows
from jaxuplift.uplift.strata import refuse_codes, small_strata, strata_without_a_lever

FEW = 0.02  # the part of the rows that may be unidentified, with the model standing in for them
_EXAMINED_ROWS = 2**15
_BINS, _ROWS_PER_BIN = 32, 50
_MARKS, _GIVES_AWAY = 0.03, 0.6  # the part of a variance that a column explains
# Weights dominate when they leave only so many effective rows, and this part of the real
# ones, or when one row decides this part of a mean's variance.
_FEW_EFFECTIVE, _KEPT_ROWS, _DOMINANT = 30, 0.2, 0.3
# The outcome's regressions hardly see populations that together hold less of its weight, and the
# error of centring the lever can then outgrow the lever itself.
_LEAST_WEIGHT = 1e-3


def warn_of_doubts(rows: ResidualizedRows, data: SeparateLabels) -> None:
    for doubt in doubts(rows, data):
        warn(doubt)


def doubts(rows: ResidualizedRows, data: SeparateLabels) -> Iterator[str]:
    """A doubt that would make the numbers wrong is raised."""
    outcomes = inputs(data, "outcomes")
    if rows.panel is None and isinstance(cells := rows.rates.model, CellRates):
        rate = (cells.rate + rows.rates.errors.step[:, :, 0])[rows.first_stage.group]
        refuse_hidden_periods(data, *map(np.asarray, (rate, rows.label, rows.weight)))
    for j, name in enumerate(data.encoding.treatments):
        subject = "uplift" if len(data.encoding.treatments) == 1 else f"uplift of {name!r}"
        if is_identified(rows.strength[j]):
            yield from _unidentified_rows(rows, outcomes, data, j, subject)
        else:
            yield _not_identified(rows, outcomes, data, j, subject)
    yield from doubts_of_the_table(data)
    if rows.panel is not None:
        yield from panel_doubts(rows.panel, data)
        return
    if rows.has_small_strata() and is_identified(rows.strength).any():
        yield small_strata(data.encoding)
    if (one_sided := one_sided_columns(rows, outcomes, data)).columns.any():
        yield (
            f"The column(s) {_names(data, one_sided.columns)}, which only the outcomes have, "
            "predict the lever: the populations differ in them. The treatment may have been aimed "
            "by them too, so an answer's interval spans what that could do. Have the treatment "
            "side add them, or assign the populations at random."
        )
    _refuse_leaking_mean(rows, data)
    refuse_codes(rows, outcomes, data.encoding)


def doubts_of_the_table(data: SeparateLabels, *, of_sums: bool = False) -> Iterator[str]:
    """Those that need no fit. In an answer `of_sums`, every row is an event."""
    outcomes = inputs(data, "outcomes")
    yield from _dominant_weights(data)
    _refuse_dominant_population(outcomes, data)
    if not of_sums:
        yield from _few_events(outcomes, data)


def _explained(outcomes: Table, label: Values) -> np.ndarray:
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


def _names(data: SeparateLabels, chosen: Values) -> str:
    sources = data.encoding.sources()
    return checks.show(dict.fromkeys(sources[i] for i in np.flatnonzero(chosen)))


def _not_identified(
    rows: ResidualizedRows, outcomes: Table, data: SeparateLabels, j: int, subject: str
) -> str:
    count, width = len(data.encoding.populations), outcomes.x.shape[1]
    if rows.panel is not None:
        return (
            f"The {subject} is not identified: beyond each region's level and what all regions "
            "share in a period, the rates vary by no more than noise, or only as other treatments' "
            "do. If a test began with the first period, add earlier periods."
        )
    if rows.rates.first_stage.rows.max() == 1 and isinstance(rows.rates.model, Curves):
        return (
            f"The {subject} is not identified: each population has one treatment row, so its rate "
            "cannot be told from noise. If the rows are exact rates, pass them as cells(rate=)."
        )
    rate = rows.rates.first_stage.rate[outcomes.population, j]
    described = (~rows.columns.nonlinear & rows.columns.z.any(axis=0))[:width]
    telling = (
        described | separating_columns(outcomes, count) | (_explained(outcomes, rate) > _GIVES_AWAY)
    )
    if telling.any():
        listed_in = " and ".join(
            dict.fromkeys(map(data.encoding.argument_of, np.flatnonzero(telling).tolist()))
        )
        return (
            f"The {subject} is not identified: the column(s) {_names(data, telling)} give away the "
            "population, or the rates follow them, so populations do not overlap and nothing is "
            f"left to compare. If they do not move the outcome, leave them out of {listed_in}."
        )
    if mean(1.0 * rows.covered, outcomes.weight) < 0.5:
        return f"The {subject} is not identified: the two tables do not overlap in x."
    if len(rows.strength) == 1:
        return NOT_IDENTIFIED
    return (
        f"The {subject} is not identified: the {count:,} populations do not vary its rate apart "
        f"from the other treatments'. {len(rows.strength)} treatments need at least "
        f"{len(rows.strength) + 1} populations, with rates that do not move together."
    )


def _unidentified_rows(
    rows: ResidualizedRows, outcomes: Table, data: SeparateLabels, j: int, subject: str
) -> Iterator[str]:
    unknown, uncovered = ~rows.identified[:, j], ~rows.covered
    if (part := mean(1.0 * unknown, outcomes.weight)) <= FEW:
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
    explained = _explained(outcomes, 1.0 * unknown)
    marks = explained > max(_MARKS, explained.max(initial=0) / 3)
    yield (
        f"On {part:.0%} of the outcome rows, {listed}. "
        + f"They are marked by the column(s) {_names(data, marks)}. " * bool(marks.any())
        + strata_without_a_lever(rows, unknown, data.encoding)
        + f"The {subject} there is only an extrapolation: they leave the target of an average, and "
        "their intervals are unbounded."
    )


def _dominant_weights(data: SeparateLabels) -> Iterator[str]:
    count = len(data.encoding.populations)
    for name, table in data.tables().items():
        if name == "treatments" and data.has_cells:
            continue
        mass = np.asarray(jax.device_get(table).mass, float)
        sample = np.asarray(table.population) * (count <= FEW_POPULATIONS)
        for own in (mass[(sample == k) & (mass > 0)] for k in np.unique(sample[mass > 0])):
            size, largest = effective_size(own), own.max() ** 2 / (own @ own)
            few_left = size < min(_FEW_EFFECTIVE, _KEPT_ROWS * len(own))
            if few_left or (largest > _DOMINANT and len(own) > _FEW_EFFECTIVE):
                found = (
                    f"A few rows of the {name} hold most of the weight: a sample of {len(own):,} "
                    f"rows has an effective size of {size:,.0f}"
                )
                if name == "treatments":  # the rates' errors have no degrees of freedom
                    raise ValueError(
                        f"{found}, which cannot show its rate's error. Cap the weights."
                    )
                yield f"{found}, so intervals are wide. Cap the weights."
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
    found = (
        f"The outcome has only {np.count_nonzero(y != np.median(y))} event(s): it is "
        f"{np.median(y):g} in all the other rows."
    )
    remedy = "Add rows, or use a commoner outcome."
    if data.encoding.is_panel:
        raise ValueError(f"{found} So the control regions cannot show a test's error. {remedy}")
    yield f"{found} The intervals allow for events that were not seen. {remedy}"


def _refuse_leaking_mean(rows: ResidualizedRows, data: SeparateLabels) -> None:
    table = data.outcome_table()
    # `residualize` has fitted the mean itself, or else has tested it.
    if table.mean is None or table.residualized or table.levers is not None:
        return
    supplied = rows.fixed.residuals(np.asarray(table.mean, float))
    within = rows.columns.only(rows.columns.nonlinear), rows.weight, rows.fold
    refuse_leak("outcome_mean", supplied, rows.label, rows.lever.value, within)
