"""pandas, Polars and Arrow tables as data, through narwhals."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, require_columns
from jaxuplift.data.labels import Label, fold, name_key
from jaxuplift.data.rarity import MIN_GROUP
from jaxuplift.data.status import warn
from jaxuplift.data.tables import TABLES, SeparateLabels
from jaxuplift.data.treatments import declared
from jaxuplift.designs.panel.design import Panel
from jaxuplift.engines.choice import lazy_table
from jaxuplift.numerics.tracing import host_only
from jaxuplift.reading.building import RawTable, build, check_encoding, with_assignment
from jaxuplift.reading.columns import FrameEncoding, encode_on_device
from jaxuplift.reading.matching import matched
from jaxuplift.reading.panels import (
    check_declarations,
    on_one_timeline,
    with_period,
    with_tested_cells,
)
from jaxuplift.reading.populations import Given, joint_name, with_joint_labels
from jaxuplift.reading.regions import region_columns, region_strata
from jaxuplift.reading.reports.cells import Cells, refuse_totals, refuse_used_bands
from jaxuplift.reading.reports.treatment_side import with_cells
from jaxuplift.reading.roles import (
    Request,
    Roles,
    check_roles,
    extend_encoding,
    learn_encoding,
    listed,
    require_single_names,
)
from jaxuplift.reading.series import read, read_labels, read_numbers, required_frame
from jaxuplift.reading.strata import with_strata
from jaxuplift.reading.zeros import with_zero_rows
from jaxuplift.sources.unloaded import LargeData
from jaxuplift.stages.rates.result import Rates
from jaxuplift.stages.rates.saved import CellRates

# A level that the rates do not list was not merely rare there, if it should have had so many rows.
_NOT_RARE = 3 * MIN_GROUP


class _Names(NamedTuple):
    labels: list[str]
    population: str
    weight: str | None
    cluster: str | None


def from_frames(
    outcomes: Any,
    treatments: Any,
    outcome: str | None = None,
    treatment: str | Sequence[str] | None = None,
    population: str | Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    weight: str | None = None,
    encoding: Encoding | None = None,
    *,
    treated: Any = None,
    untreated: Any = None,
    dose: bool = False,
    cluster: str | None = None,
    extra_features: Sequence[str] | None = None,
    controls: Sequence[str] | None = None,
    strata: str | Sequence[str] | None = None,
    period: str | None = None,
    tested: str | None = None,
    assigned: str = "populations",
    rows: str = "counted",
    absent: int | str | None = None,
) -> Any:
    """Check and encode two data frames. Either may be None, for a batch or one party's side.

    An Arrow dataset, a Polars lazy frame, a DuckDB relation, or a Dask or Spark frame is not
    loaded. The result then holds a sample, and each later call reads the table again.

    Columns become numbers by these rules. A function "of the encoded x" gets an array whose columns
    are `data.encoding.names`.

    - Dates, time stamps and durations become days. In Spark, a time stamp is the session's local
      time, and a DuckDB interval has 30 days to a month.
    - Text becomes a flag for each level. Labels match whatever their case, spacing or type. A
      level that is first seen later sets no flag, with a warning.
    - An empty cell gets the median and a flag, or a level of its own. No outcome may be empty. A
      row with no value at all is dropped, or in a table that is not loaded, refused.
    - A level that under 20 rows have is adjusted for, but no model uses it.
    - Identifiers, free text, names that the tables spell differently, and a column that is
      numbers in one table and text in the other are refused.
    - Both tables must list the same populations and strata. If there are many, and the unmatched
      ones hold under 5% of the rows, those rows are dropped with a warning.

    Periods may be dates, text with the year first, numbers, text that counts ("week 7"), or an
    ordered category. Those with two readings are refused, such as 03/04/2024, 01.2023, or weeks
    that start again at 1. An amount under a twentieth of the usual one starts no test, unless its
    region is small too. A rate is per outcome row: a cell's spend for totals, and the spend per
    head for customers. A panel is also refused if it has:

    - days in one table and weeks in the other, or totals among its regions, or repeated totals;
    - a region with under 3 untested periods, or no controls both before the test and in it;
    - a running budget that some regions changed together, or too few treatment rows to date the
      launch, unless `tested=` is given;
    - a shared column with a value for each cell. Pass `features=[]`, or list it in `controls=`;
    - a control that varies only in the tested cells.

    A period with under 3 control regions, a cell with no rate and a region with one period are left
    out with a warning. Even with `absent=0`, a long run of absent cells at either end of a region's
    records stays missing.

    Args:
        outcomes: a frame with a row for each person, or for each region and period.
        treatments: a frame, the result of `cells`, or the result of `fit_rates`.
        outcome, treatment: the label's column, each in its own table. A list of treatments are
            flags that may be given together. Cells and rates know their treatments already.
        population: the column, in both tables, with each row's region, wave or the like. With
            several columns, each combination is a population.
        features: by default, every other column that the tables share. Leave out any that the
            treatment can change.
        weight: a column of sampling weights. A table without it is unweighted.
        encoding: the first data's or the model's `.encoding`, for a holdout, a batch or the other
            party. It fixes the features, their levels and fill values, and the labels.
        treated: the treated label, unless the labels are 0/1, ±1, booleans or yes/no.
        untreated: the label of no treatment. Every other label is then an arm.
        dose: the treatment is an amount, and the uplift is per unit of it.
        cluster: a column in both tables, such as the store, for standard errors by cluster.
        extra_features: columns of the outcomes alone, with which the uplift may vary. The
            differences between the populations' rates must not depend on them.
        controls: columns that are only adjusted for, so `predict` does not ask for them. One that
            the treatment side lacks is safe if the populations do not differ in it.
        strata: columns in both tables, such as the court, within whose levels alone populations
            are compared. Several add up, as fixed effects do. One may also be in `features`. On a
            panel it is one column of either table: pairs or groups of regions that share shocks.
        period: a column of dates or numbers in both tables, which makes them a panel. Each
            population is then a region, and is compared with its own past.
        tested: in a panel, a yes/no column of either table that marks the cells of the test. By
            default they run from a region's first exposure on. Mark every cell if a budget is
            always on.
        assigned: "rows" if each person was put into a population by lot. The populations then have
            no effects of their own, so the intervals need not allow for any.
        rows: in a panel, "fixed" if the outcome rows are a sample or a roster. By default their
            number is an outcome too, so `lift` counts the customers that a campaign brings.
        absent: what a panel's cell with no outcome row means: 0, if the export leaves out its
            zeros, or "missing". By default it is missing, unless it may well be 0 and that matters.

    Returns:
        The data, for `fit` and the answers.

    >>> import pandas as pd
    >>> people = {"age": [31, None, 45, 52], "city": ["Oslo", "Rome"] * 2, "wave": list("aabb")}
    >>> sales = pd.DataFrame(people | {"spend": [3.0, 5.0, 2.0, 2.5]})
    >>> mailings = pd.DataFrame(people | {"mailed": ["Yes", "yes", "No", "no "]})
    >>> ju.from_frames(sales, mailings, "spend", "mailed", "wave").encoding.names
    ('age', 'age is empty', 'city=Oslo', 'city=Rome')
    """
    rates = treatments if isinstance(treatments, Rates) else None
    report = treatments if isinstance(treatments, Cells) else None
    given = zip(TABLES, (outcomes, None if rates or report else treatments), strict=True)
    frames: dict[str, Any] = {
        name: lazy_table(table) or required_frame(table, name)
        for name, table in given
        if table is not None
    }
    labels = {"outcomes": listed(outcome), "treatments": listed(treatment)}
    if len(labels["outcomes"]) > 1:
        raise ValueError(
            f"outcome= takes one column, not {checks.show(labels['outcomes'])}. "
            "Call from_frames once for each outcome."
        )
    require_single_names(weight=weight, cluster=cluster, period=period, tested=tested)
    parts = listed(population)
    known = rates.encoding if rates and encoding is None else encoding
    if not (frames or report) or not parts or not all(labels[name] for name in frames):
        raise ValueError("Give each table with the name of its label's column, and population=.")
    if period is not None and period in parts:
        raise ValueError(f"{period!r} is the period, so population= takes only the region.")
    marks = known.tested if tested is None and isinstance(known, Encoding) else tested
    is_panel = period is not None or getattr(known, "is_panel", False)
    check_declarations(rows, absent, is_panel)
    sharing = listed(strata) if is_panel else []  # these need to be in only one table
    placing = [*parts, *(listed(period) or (not is_panel and listed(strata)) or _strata_of(known))]
    for name, frame in frames.items():
        require_columns(listed([*labels[name], *placing, *listed(cluster)]), frame.columns, name)
    _check_weight(weight, frames)
    if report:
        require_columns(listed(placing), report.keys.columns, "The report")

    joint = joint_name(parts)
    reserved = {*labels["outcomes"], *labels["treatments"], joint, weight, cluster, marks}
    shared = None if features is None else listed(features)
    roles = Roles(shared, listed(extra_features), listed(controls), reserved, [*placing, *sharing])
    if not all(isinstance(frame, nw.DataFrame) for frame in frames.values()):

        def in_memory(
            features: Any, samples: dict[str, Any], weight: str, encoding: Any
        ) -> SeparateLabels:
            sides = samples.get("outcomes"), samples.get("treatments", rates or report)
            return from_frames(
                *sides, outcome, treatment, population, features, weight, encoding,
                treated=treated, untreated=untreated, dose=dose, cluster=cluster,
                extra_features=extra_features, controls=controls, strata=strata,
                period=period, tested=tested, rows=rows, absent=absent, assigned=assigned,
            )  # fmt: skip

        request = Request(labels, roles, weight, cluster, marks, is_panel)
        return _not_loaded(frames, request, known, rates or report, in_memory, encoding)

    if report:
        refuse_totals(report, frames.get("outcomes"))
        report = dataclasses.replace(report, keys=with_joint_labels(report.keys, parts))
    frames = {name: with_joint_labels(frame, parts) for name, frame in frames.items()}
    if report:
        refuse_used_bands(report, [*placing, *(shared or [])])
    if isinstance(encoding, FrameEncoding):
        layout = encoding
        check_roles(layout, roles)
    elif encoding is not None:
        raise ValueError("encoding must be the .encoding of data or a model made from frames.")
    elif rates:
        layout = extend_encoding(rates.encoding, frames["outcomes"], roles)
    else:
        layout = learn_encoding(
            frames | ({"treatments": report.shown_keys()} if report else {}), roles, bool(report)
        )
    if not rates:
        layout = declared(layout, treated, untreated, dose)
    layout = with_period(layout, period, joint, tested)
    if layout.is_panel:
        frames, report, layout = on_one_timeline(frames, report or rates, layout)
        if absent == 0 and "outcomes" in frames:
            frames, report = with_zero_rows(frames, report or rates, labels["outcomes"][0], layout)
    else:
        layout = with_strata(layout, listed(strata))

    raw = {
        name: _raw_table(name, frame, layout, _Names(labels[name], joint, weight, cluster))
        for name, frame in frames.items()
    }
    if report:
        # A report's column of the same name, such as "spend", is a metric and splits no cell.
        measures: list[Any] = [*labels["outcomes"], weight, marks]
        rest = frames["outcomes"].drop(measures, strict=False) if frames else None
        data = with_cells(raw, rest, report, layout, joint)
    else:
        data = matched(build(raw, layout, rates), raw.get("outcomes"), encoding is None)
    data = with_assignment(data, assigned)
    if rates and rates.support:
        return _without_unknown_levels(data, frames["outcomes"], layout)
    if not layout.is_panel:
        return data
    unlisted = [c.name for c in layout.columns if not (rates or roles.argument_of(c.name))]
    tables = frames | ({"report": report.keys} if report else {})
    design = Panel(
        rows,
        0 if absent == 0 else absent,
        region_strata(tables, sharing, data.encoding),
        outcome=next(iter(labels["outcomes"]), "outcome"),
        columns=tuple(region_columns(tables, data.encoding)),
    )
    data = dataclasses.replace(data, design=design)
    return with_tested_cells(data, frames, unlisted if encoding is None else None)


def _not_loaded(
    frames: dict[str, Any], request: Request, known: Any, other: Any, read: Any, encoding: Any
) -> LargeData:
    # These import Arrow, which only such tables need.
    from jaxuplift.reading.unloaded.plans import planned
    from jaxuplift.reading.unloaded.reading import large_data

    host_only("Reading a table that is not loaded")
    if known is not None:
        check_encoding(known)
    bands = other.keys.columns if isinstance(other, Cells) else None
    if isinstance(other, Rates) and isinstance(other.model, CellRates):
        bands = [*other.encoding.sources()]
    tables = planned(frames, request, known, bands)
    features = request.roles.features
    # A query's author has chosen its columns, so one that shares none asks for a plain average.
    if known is None and not any(plan.features for _, plan in tables.values()):
        features = features or []
    return large_data(tables, functools.partial(read, features), encoding)


def _strata_of(encoding: Any) -> list[Label]:
    return [stratum.name for stratum in encoding.strata] if isinstance(encoding, Encoding) else []


def _check_weight(weight: str | None, frames: dict[str, nw.DataFrame]) -> None:
    """A table may lack the weights, but not because it spells their name differently."""
    if weight is None:
        return
    for name, frame in frames.items():
        if name_key(weight) in map(name_key, frame.columns):
            require_columns([weight], frame.columns, name)
    require_columns([weight], [c for frame in frames.values() for c in frame.columns], "Each table")


def _raw_table(name: str, frame: nw.DataFrame, encoding: FrameEncoding, names: _Names) -> RawTable:
    def given(reader: Any, column: Any, role: str = "") -> Given:
        called = f"Column {column!r} of the {name}{role}"
        return Given(reader(frame, column, called) if column in frame.columns else None, called)

    columns, controls = (
        part if name == "outcomes" else encoding.shared(part)
        for part in (encoding.columns, encoding.controls)
    )
    reader = read_numbers if name == "outcomes" or encoding.kind == "doses" else read_labels
    kind = " (the period)" if encoding.is_panel else " (a stratum)"
    labels: dict[Label, Given] = {column: given(reader, column) for column in names.labels}
    return RawTable(
        Given(encode_on_device(columns, frame, name), name),
        labels,
        given(read_labels, names.population, " (the population)"),
        given(read_numbers, names.weight, " (the weight)"),
        None if names.cluster is None else given(read_labels, names.cluster, " (the cluster)"),
        encode_on_device(controls, frame, name) if controls else None,
        tuple(given(read_labels, stratum.name, kind) for stratum in encoding.strata),
    )


def _without_unknown_levels(
    data: SeparateLabels, frame: nw.DataFrame, encoding: FrameEncoding
) -> SeparateLabels:
    """Mark the outcome rows whose level the rates have never met as having no treatment data."""
    assert data.rates is not None
    unknown = np.zeros(len(frame), bool)
    rows = float(np.sum(data.rates.first_stage.rows))
    for column in encoding.shared(encoding.columns + encoding.controls):
        if column.kind != "category":
            continue
        contents = read(frame.get_column(column.name)).as_text()
        listed_levels = {*map(fold, column.levels)}
        shares = contents.level_shares()
        lacking = [
            text
            for text in contents.texts
            if fold(text) not in listed_levels
            and (not column.flagged or shares[fold(text)] * rows >= _NOT_RARE)
        ]
        is_lacking = np.isin(contents.texts, lacking)[contents.values]
        if lacking:
            warn(
                f"The rates lack the level(s) {checks.show(lacking)} of column {column.name!r}, so "
                f"{is_lacking.mean():.1%} of the outcome rows leave the target. Spell them as the "
                f"rates do, which have {checks.show(column.levels)}, or ask for rates that cover "
                "them."
            )
        unknown |= is_lacking
    cell = checks.on_device(-unknown.astype(int), np.int32)
    return data.with_fields("outcomes", cell=cell) if unknown.any() else data
