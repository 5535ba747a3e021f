"""What a column is, judged from its contents in each table."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import fold
from jaxuplift.data.rarity import MIN_GROUP, is_rare
from jaxuplift.data.status import warn
from jaxuplift.reading.columns import Column, is_plain_number
from jaxuplift.reading.series import NUMERAL, Contents

MAX_LEVELS = 1_000
_AS_STRATA = "If populations are to be compared within its levels, pass it as strata=."
_IDENTIFIER = re.compile(r"(?i:(^|[_ .])(id|key|index|uuid)$)|[a-z]I[dD]$|^Unnamed: |^$")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_FORMS = (
    r"\d{1,4}(?P<mark>[-/.])\d\d?(?P=mark)\d{1,4}",
    rf"\d\d?[-. ]+{_MONTH}[-, ]+\d{{2,4}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_DATE = re.compile(rf"({'|'.join(_DATE_FORMS)})([ t,].*)?", re.IGNORECASE)
# Text is really something else if at least so many of its levels, and this part of them, look so.
_ALIKE_LEVELS = 5
_ALIKE = 0.8
# A level is missed in a table if it holds this part of the other, and would have had so many rows.
_FAIR_SHARE = 0.02
_MISSED_ROWS = 10
# Beyond an offset of so many standard deviations, float32 keeps too few digits of the variation.
_SWAMPING_OFFSET = 1e3
_FEWEST_KEYS = 20  # values: in a shorter column, anything may fail to repeat


def learn(
    name: str, tables: Mapping[str, Contents], listed_in: str | None, cells: bool = False
) -> Column:
    """The encoding of a column, with the argument that lists it. `cells` if a table is a report."""
    dated = {table: c.as_dates() if c.kind == "text" else c for table, c in tables.items()}
    if {contents.kind for contents in dated.values()} <= {"date", "empty"}:
        tables = dated
    kinds = {contents.kind for contents in tables.values()} - {"empty"}
    bare = [table for table, contents in tables.items() if contents.kind == "empty"]
    if kinds and bare:
        raise ValueError(f"Column {name!r} is wholly empty in {bare[0]}. {_leave_out(listed_in)}.")
    numerals = all(is_plain_number(text) for contents in tables.values() for text in contents.texts)
    if kinds and (kinds <= {"text", "category"} or (kinds == {"number", "category"} and numerals)):
        texts = {table: contents.as_text() for table, contents in tables.items()}
        column = _category(name, list(texts.values()), "category" in kinds, cells, listed_in)
        if not cells:  # matching rows to cells says more
            _warn_of_missed_levels(column, texts)
        counts = [texts[table].level_rows() for table in _of_people(tables, cells)]
        rows = np.array([[count[fold(level)] for level in column.levels] for count in counts])
        rare = np.flatnonzero(is_rare(rows).any(axis=0)) if counts else np.zeros(0, int)
        return dataclasses.replace(column, rare=tuple(rare.tolist()))
    if len(kinds) > 1:
        listed = " but ".join(f"{c.kind} in {table} {c.examples()}" for table, c in tables.items())
        raise ValueError(
            f"Column {name!r} is {listed}. Read both alike: a decimal comma, a word such as NA, "
            "a band such as 18-24 or an unparsed date turns a column into text."
            + "".join(contents.how_to_read() for contents in tables.values())
        )
    values = np.concatenate([contents.values for contents in tables.values()])
    values.sort()  # NaN comes last
    present = values[: np.searchsorted(values, np.nan)] if kinds else np.zeros(1)
    may_be_key = kinds == {"number"} and not (listed_in or cells)
    if may_be_key and _counts_rows(name, list(tables.values()), present):
        raise ValueError(
            f"Column {name!r} looks like an identifier: {next(iter(tables.values())).examples()}. "
            "Drop it, or if it is a feature, name it in features=."
        )
    is_nearly_empty = any(
        is_rare(rows := np.sum(~np.isnan(tables[table].values)))
        and 2 * rows < len(tables[table].values)
        for table in _of_people(tables, cells)
    )
    fill = 0.0 if is_nearly_empty and len(present) < MIN_GROUP else _middle(present)
    origin = fill if _is_swamped(fill, present) else 0.0
    kind = next(iter(kinds), "number")
    flagged = bool(np.isnan(values[-1]))
    return Column(name, kind, (), fill, origin, flagged, (0,) * is_nearly_empty)


def _is_swamped(offset: float, values: np.ndarray) -> bool:
    """Of sorted values. Their quartiles are at most three standard deviations apart."""
    quartiles = values[[len(values) // 4, 3 * len(values) // 4]]
    if abs(offset) <= _SWAMPING_OFFSET * np.ptp(quartiles) / 3:
        return False
    return bool(abs(offset) > _SWAMPING_OFFSET * values.std() > 0)


def _of_people(tables: Mapping[str, Contents], cells: bool) -> list[str]:
    """The tables whose rows may be people, which a report's are not."""
    return [table for table in tables if not (cells and table == "treatments")]


def _middle(values: np.ndarray) -> float:
    """Of sorted values: the median, if those about it repeat. Or else it is somebody's, so take
    their mean.
    """
    middle = float(values[[(len(values) - 1) // 2, len(values) // 2]].mean())
    if len(values) >= MIN_GROUP:
        first = (len(values) - MIN_GROUP) // 2
        group = values[first : first + MIN_GROUP]
        if 2 * len(np.unique(group)) > MIN_GROUP:
            middle += np.mean(group - middle)
    # Ten digits are enough, and spare the fill the last bit of a CSV reader's rounding.
    return float(f"{middle:.10g}") if middle % 1 else float(middle)


def _leave_out(listed_in: str | None) -> str:
    return f"Leave it out of {listed_in or 'features='}"


def _counts_rows(name: str, tables: list[Contents], present: np.ndarray) -> bool:
    """Whole numbers that are named like a key and seldom repeat, or never repeat and lie close."""
    shortest = min(len(contents.values) for contents in tables)
    must_repeat = present[-1] - present[0] + 2 <= shortest / 2
    if len(present) < _FEWEST_KEYS or must_repeat or np.any(present != np.floor(present)):
        return False
    distinct = min(len(np.unique(contents.values)) / len(contents.values) for contents in tables)
    dense = distinct == 1 and len(present) >= 100 and np.ptp(present) <= 5 * len(present)
    return dense or (distinct > 0.5 and _IDENTIFIER.search(name) is not None)


def _category(
    name: str, tables: list[Contents], declared: bool, cells: bool, listed_in: str | None
) -> Column:
    spelling: dict[str, str] = {}
    for text in sorted({text for contents in tables for text in contents.texts}):
        spelling.setdefault(fold(text), text)
    levels = tuple(spelling[key] for key in sorted(spelling))
    contents = Contents("text", np.zeros(0), levels)
    examples = contents.examples()

    def mostly(pattern: re.Pattern) -> bool:
        alike = sum(pattern.fullmatch(level) is not None for level in levels)
        return not declared and alike >= max(_ALIKE_LEVELS, _ALIKE * len(levels))

    whole = all(level.isdigit() for level in levels if level)
    if mostly(NUMERAL) and not whole and not mostly(_DATE):
        raise ValueError(
            f"Column {name!r} is text that looks like numbers: {examples}. "
            f"Read it as numbers, or make it categorical.{contents.how_to_read()}"
        )
    unrepeated = not cells and all(
        len(c.texts) > max(_FEWEST_KEYS, len(c.values) / 2) for c in tables
    )
    if len(levels) > MAX_LEVELS or unrepeated:
        raise ValueError(
            f"Column {name!r} looks like an identifier, free text or an unparsed date: it has "
            f"{len(levels):,} different values (the limit is {MAX_LEVELS:,}, or half the rows), "
            f"such as {checks.show(levels)}. {_leave_out(listed_in)}, or convert it. {_AS_STRATA}"
        )
    if mostly(_DATE) or mostly(NUMERAL):
        kind = "whole numbers" if whole else "dates"
        remedy = "Read it as numbers" if whole else "Parse it, giving its format"
        warn(
            f"Column {name!r} is text that looks like {kind}: {examples}. It becomes "
            f"{len(levels):,} unrelated flags. {remedy}, or if these are codes, make it "
            "categorical."
        )
    return Column(name, "category", levels)


def _warn_of_missed_levels(column: Column, tables: Mapping[str, Contents]) -> None:
    shares = {table: contents.level_shares() for table, contents in tables.items()}
    for (here, ours), (there, theirs) in zip(shares.items(), reversed(shares.items()), strict=True):
        least = max(_FAIR_SHARE, _MISSED_ROWS / len(tables[there].values))
        missed = [v for v in column.levels if fold(v) not in theirs]
        missed = [v for v in missed if ours.get(fold(v), 0) >= least]
        if missed:
            warn(
                f"In column {column.name!r}, the level(s) {checks.show(missed)} hold "
                f"{sum(ours[fold(v)] for v in missed):.0%} of the {here} and none of the {there}, "
                f"which have {checks.show(tables[there].texts)}. "
                "If they mean the same, spell them alike."
            )
