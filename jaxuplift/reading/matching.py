"""Outcome rows, matched to the cells of a report."""

from collections.abc import Sequence

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import Encoding, check_agree
from jaxuplift.data.inputs import inputs
from jaxuplift.data.labels import Label, beyond, distinct
from jaxuplift.data.status import warn
from jaxuplift.data.tables import SeparateLabels
from jaxuplift.numerics.groups import positions_among, row_keys
from jaxuplift.numerics.tracing import host_only
from jaxuplift.numerics.values import Values, pick, xp
from jaxuplift.reading.building import RawTable
from jaxuplift.stages.rates.saved import CellRates

# Bands are cut differently if this part of the rows has a value that the report lacks, while the
# report has one that no row has. Numbers that fall between the report's need no second sign, but a
# larger part, since a whole band may have been suppressed.
_UNMATCHED = 0.05
_BETWEEN = 0.3


def matched(data: SeparateLabels, outcomes: RawTable | None, whole: bool) -> SeparateLabels:
    """The data with each outcome row's cell, if their treatment side is a report.

    Outcomes that are not `whole`, but a batch or a holdout, need not reach every cell.
    """
    if data.rates is not None:
        _check_rates_agree(data.encoding, data.rates.encoding)
    cells = _cells_of(data)
    if data.outcomes is None or cells is None:
        return data
    cell_x, theirs = map(np.asarray, cells)
    from_rates = not data.has_cells
    host_only("Matching rows to cells", data)
    rows = inputs(data, "outcomes")
    shared = data.encoding.shared_columns()
    listed = np.asarray(data.table_of("outcomes").cell) >= 0
    x = np.asarray(rows.x)[:, shared]
    if listed.any():
        check_bands(data.encoding, x[listed], cell_x)

    ours = rows.population[:, None]
    if rows.strata is not None:
        ours = np.column_stack([ours, rows.strata])
    cell = positions_among(np.column_stack([x, ours]), np.column_stack([cell_x, theirs]))
    cell = np.where(listed, cell, -1)
    lacking = np.average(cell < 0, weights=rows.weight)
    if lacking == 1:
        raise ValueError(
            "No outcome row falls in a cell of the report. Check their shared columns."
        )
    if lacking:
        warn(
            f"The report suppresses or lacks the cells of {np.sum(cell < 0):,} outcome row(s), "
            f"{lacking:.1%} of all. They have no treatment data, so they leave the target."
            + unlisted_remedy(outcomes, data.encoding.populations, from_rates)
        )
    if whole:
        people = np.ones(len(cell_x)) if from_rates else np.asarray(data.both()[1].weight, float)
        _warn_of_unused_cells(data.encoding, pick((x, ours), listed), (cell_x, theirs), people)
    on_device = checks.on_device(cell, np.int32)
    return data.with_fields("outcomes", cell=on_device)


def unlisted_remedy(
    outcomes: RawTable | None, listed: Sequence[Label], from_rates: bool = False
) -> str:
    """For a message: the outcomes' populations that a report lacks, and what to do about it."""
    labels: list[Label] = []
    if outcomes is not None:
        values, name = outcomes.population
        labels = distinct(checks.flat(values, name), name)[0]
    lacking = beyond(labels, listed)
    remedy = "ask for rates that list it with a 0" if from_rates else "pass unlisted=0 to cells"
    return (
        f" The report has no rate for the population(s) {checks.show(lacking, 20)}." * bool(lacking)
        + f" If a cell that is absent or blank had no delivery, {remedy}."
    )


def _warn_of_unused_cells(
    encoding: Encoding, rows: tuple[Values, Values], cells: tuple[Values, Values], people: Values
) -> None:
    """Of populations and levels that no outcome row has. A single cell may be empty by chance.

    Each side has its x, and its codes of the population and then the strata.
    """
    x, codes, cell_x, cell_codes = map(np.asarray, (*rows, *cells))
    names = np.array(encoding.names + encoding.control_names, object)[encoding.shared_columns()]
    kinds = {"population": encoding.populations}
    kinds |= {f"{s.name!r} level": s.levels for s in encoding.effective_strata()}
    unused = np.zeros(len(cell_x), bool)
    causes = []
    for (noun, labels), ours, theirs in zip(kinds.items(), codes.T, cell_codes.T, strict=True):
        new = ~np.isin(theirs, ours) & ~unused
        if new.any():
            listed = checks.show((labels[k] for k in np.unique(theirs[new])), 20)
            causes.append(f"the {noun}(s) {listed}")
            unused |= new
    for source, columns in _columns(encoding).items():
        ours, theirs = row_keys(x[:, columns], cell_x[:, columns])
        new = ~np.isin(theirs, ours) & ~unused
        if new.any():
            flags = names[columns & cell_x[new].any(axis=0) & (names != source)]
            causes.append(checks.show(flags) if len(flags) else f"some values of {source!r}")
            unused |= new
    if unused.any():
        warn(
            f"No outcome row has {' or '.join(causes)}, so {unused.sum():,} of the report's cells "
            f"are not used: {np.average(unused, weights=people):.1%} of its "
            f"{'cells' if np.all(people == 1) else 'people'}. If they are your customers by "
            "another name, spell both alike. If they are people whom the platform could not place, "
            "the other rates may be off: add up such a band with bands=. Otherwise remove them."
        )


def _columns(encoding: Encoding) -> dict[str, np.ndarray]:
    """For each column of the treatment side, which of its encoded columns come from it."""
    sources = np.array(encoding.sources(), object)[encoding.shared_columns()]
    return {source: sources == source for source in dict.fromkeys(sources)}


def _cells_of(data: SeparateLabels) -> tuple[Values, Values] | None:
    """The x of a report's cells, and each one's population and strata, also from a file."""
    if data.has_cells:
        cells = inputs(data, "treatments")
        keys = cells.population[:, None]
        return cells.x, keys if cells.strata is None else xp.column_stack([keys, cells.strata])
    if data.rates is None or not isinstance(data.rates.model, CellRates):
        return None
    model = data.rates.model
    units = data.rates.units
    return model.x, model.population[:, None] if units is None else units.keys


def _check_rates_agree(ours: Encoding, theirs: Encoding) -> None:
    """An `encoding=` from elsewhere must not give the rates' columns another meaning."""
    names = ours.names + ours.control_names
    shared = tuple(names[i] for i in ours.shared_columns())
    if ours.names == theirs.names:
        check_agree(ours, theirs, labels=True)
    if (shared, ours.populations) != (theirs.names + theirs.control_names, theirs.populations):
        raise ValueError("The encoding differs from that of the rates. Leave out encoding=.")


def check_bands(encoding: Encoding, rows: np.ndarray, cells: np.ndarray) -> None:
    """Refuse columns that are cut differently. Both matrices have the treatment side's columns."""
    shared = np.array(encoding.shared_columns(), int)
    for source, columns in _columns(encoding).items():
        _check_band(
            source, encoding.argument_of(shared[columns][0]), rows[:, columns], cells[:, columns]
        )


def _check_band(name: str, argument: str, rows: np.ndarray, cells: np.ndarray) -> None:
    ours, theirs = row_keys(rows, cells)
    unmatched = ~np.isin(ours, theirs)
    between = unmatched & (rows[:, 0] > cells[:, 0].min()) & (rows[:, 0] < cells[:, 0].max())
    if between.mean() > _BETWEEN or (
        unmatched.mean() > _UNMATCHED and not np.isin(theirs, ours).all()
    ):
        raise ValueError(
            f"Column {name!r} is cut into different bands in the two tables: "
            f"{unmatched.mean():.0%} of the outcome rows have a value that the report lacks. Cut "
            f"the outcomes' column as the report does, or leave it out of {argument}."
        )
