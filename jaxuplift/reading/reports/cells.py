"""A platform's report as the treatment side: counts out of a total, or exact rates, by cell."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.encoding import require_columns
from jaxuplift.data.labels import Label, fold
from jaxuplift.numerics.linalg import ratio
from jaxuplift.reading.reports.levels import TOTALS, describe
from jaxuplift.reading.roles import listed, require_single_names
from jaxuplift.reading.series import read, read_numbers, required_frame


@dataclasses.dataclass(frozen=True, repr=False)
class Cells:
    """The result of `cells`, for `from_frames`. It has every row, with NaN for a blank."""

    keys: nw.DataFrame  # the report's other columns
    treatments: tuple[Label, ...]
    given: np.ndarray  # (rows, treatments): counts, or rates
    people: np.ndarray  # 1, if there is no `out_of`
    out_of: Label | None
    noise: np.ndarray | None  # the standard deviation added to each count; None for rates
    bands: tuple[Any, ...]
    unlisted: float | None
    by: tuple[Label, ...] = ()  # the keys that name a row in a message

    def __repr__(self) -> str:
        columns = checks.show(self.keys.columns)
        return f"Cells({self.shown.sum():,} by {columns}, of {list(self.treatments)})"

    @cached_property
    def values(self) -> np.ndarray:
        """Those given, with `unlisted` for a blank. That many need not be in a tiny cell."""
        if self.unlisted is None:
            return self.given
        most = np.inf if self.noise is None else self.people[:, None]
        return np.where(np.isnan(self.given), np.fmin(self.unlisted, most), self.given)

    @cached_property
    def shown(self) -> np.ndarray:
        """Whether a row has people, and a value for every treatment."""
        return (self.people > 0) & ~np.isnan(self.values).any(axis=1)

    @property
    def absent_rate(self) -> float | None:
        """An absent row has no people either, so the only count that gives its rate is 0."""
        return self.unlisted if self.noise is None or self.unlisted == 0 else None

    def shown_keys(self) -> nw.DataFrame:
        """What the encoding is learned from."""
        return self.keys.drop(list(self.bands))[np.flatnonzero(self.shown)]

    def share_of(self, rows: np.ndarray) -> str:
        """How much of the report these rows are, for a message."""
        said = f"{rows.sum():,} of the report's {len(rows):,} rows"
        if self.noise is None:
            return f"{said} ({rows.mean():.1%})"
        counts = np.abs(np.nan_to_num(self.values))
        shares = ratio(rows @ counts, counts.sum(axis=0))
        return f"{said}, with {shares.max():.1%} of its {self.treatments[shares.argmax()]!r},"

    def first_of(self, rows: np.ndarray) -> str:
        return describe(self.keys, self.by, rows.argmax())


def cells(
    report: Any,
    count: str | Sequence[str] | None = None,
    out_of: str | None = None,
    *,
    rate: str | Sequence[str] | None = None,
    noise: float | str = 0.0,
    bands: str | Sequence[str] | None = None,
    unlisted: float | None = None,
) -> Cells:
    """The treatment side as a report with a row per cell. Pass it to `from_frames`.

    A cell is a population, or a population and some bands, such as region, age and sex.

    `count` and `rate` may be lists, for several treatments.

    For arms, give a count for each, and pass `untreated=` to `from_frames`: the untreated are the
    rest of the people. A dose's totals have Poisson noise if they are whole or noised, and average
    at least 0.1 per head. Other totals are exact.

    Nothing leaves an estimate without a message that gives its share:

    - The outcome rows of a blank or absent cell are left out, unless `unlisted=` is given. That
      does not apply to customers whose own population or band is unknown. For `fit_rates`, the
      report must list every cell, if only as a blank.
    - A count in a band named Unknown is added to its cell. If the band is a feature, the count is
      shared among the known ones. In an unknown population it is refused.
    - A sum that lacks a band is refused, since its people are missing too.
    - Repeated rows, a Total row, and bands that are cut unlike the outcomes' are refused.
    - So are values that cannot be right: counts below 0, above their people or not whole, codes
      such as -999, a dot for thousands, and text such as "<10".

    Args:
        report: a data frame.
        count, out_of: the columns with the number treated and the number of people. With
            `dose=True` in `from_frames`, the count is a total, such as impressions or spend.
        rate: in their place, the column with an exact rate in any unit, such as spend per head.
        noise: the standard deviation that was added to each count for privacy, or its column.
        bands: columns that split a cell into different people, such as age or device. Their rows
            are added up. Days and ads are no bands: they reach the same people again.
        unlisted: the count or rate of a cell that is blank or absent: 0, if the platform leaves
            out rows with no delivery. Without it, the outcome rows of such a cell leave the target.

    Returns:
        `Cells`, to pass in place of the treatment table.

    >>> import pandas as pd
    >>> report = pd.DataFrame({"region": ["north", "south"], "reached": [900, 0], "people": 1000})
    >>> sales = pd.DataFrame({"region": ["north", "south"] * 2, "spend": [3.0, 1.0, 4.0, 2.0]})
    >>> ju.from_frames(sales, ju.cells(report, "reached", "people"), "spend", population="region")
    SeparateLabels(outcomes (4, 0), treatments (2, 0), populations ('north', 'south'))
    """
    frame = required_frame(report, "report")
    given = count if rate is None else rate
    if (count is None) == (rate is None) or (count is not None and out_of is None):
        raise ValueError("Give count= with out_of=, or else rate=.")
    if rate is not None and np.any(noise != 0):
        raise ValueError("noise= is for counts. A rate is taken to be exact.")
    require_single_names(out_of=out_of)
    if not isinstance(noise, str) and np.ndim(noise) == 0 and noise and noise in frame.columns:
        raise ValueError(
            f"noise={noise!r} may be a standard deviation or the name of a column. Give that "
            "column a name that is text."
        )
    names = tuple(listed(given))
    checks.within(len(names), 1, checks.MAX_TREATMENTS, "The number of treatments", closed=True)
    measures: list[Any] = [*names, *listed(out_of), *[noise] * isinstance(noise, str)]
    require_columns(measures, frame.columns, "The report")
    keys = frame.drop(measures)
    require_columns(listed(bands), keys.columns, "The report, besides its values,")
    if listed(bands) and out_of is None:
        raise ValueError(
            "bands= needs out_of=, the people by whom each band's rate is weighted. If the values "
            "are totals, such as a region's spend, add them up with groupby."
        )

    def numbers(column: str) -> np.ndarray:
        return read_numbers(frame, column, f"Column {column!r} of the report", gaps=True)

    values = np.column_stack([*map(numbers, names)])
    people = np.ones(len(frame)) if out_of is None else numbers(out_of)
    checks.refuse_rows(people < 0, f"Column {out_of!r} of the report", "a negative value or code")
    spread = (
        numbers(noise)
        if isinstance(noise, str)
        else np.full(len(frame), checks.numbers(noise, "noise"))
    )
    spread = np.where(np.isnan(values).all(axis=1), 0, spread)  # nothing was added to a blank
    if unlisted is not None:
        if np.ndim(unlisted):
            raise ValueError("unlisted= takes one number, such as 0.")
        checks.within(unlisted, 0 if rate is None else -np.inf, np.inf, "unlisted", closed=True)
        unlisted = float(unlisted)
    result = Cells(
        keys=keys,
        treatments=names,
        given=values,
        people=people,
        out_of=out_of,
        noise=spread if rate is None else None,
        bands=tuple(listed(bands)),
        unlisted=unlisted,
    )
    if not result.shown.any():
        raise ValueError("Every cell of the report is empty or suppressed.")
    checks.within(spread[result.shown], 0, np.inf, "noise", closed=True)
    return result


def refuse_totals(report: Cells, outcomes: nw.DataFrame | None) -> None:
    """A row of totals would count its people twice, or pass for a population."""

    def texts(frame: nw.DataFrame | None, column: str) -> set[str]:
        if frame is None or column not in frame.columns or frame.schema[column].is_numeric():
            return set()
        return {fold(text) for text in read(frame.get_column(column).unique()).texts}

    keys = report.keys[np.flatnonzero(report.shown)]
    for column in keys.columns:
        labelled = texts(keys, column)
        if len(labelled) > 1 and (totals := (labelled & TOTALS) - texts(outcomes, column)):
            raise ValueError(
                f"The report has a row of totals: column {column!r} holds {checks.show(totals)}, "
                "which no outcome row does. Remove the Total rows."
            )


def refuse_used_bands(report: Cells, used: Sequence[Label]) -> None:
    both = [band for band in report.bands if band in used]
    if both:
        raise ValueError(
            f"{checks.show(both)} cannot be in bands=, which are added up, and also tell the cells "
            "apart. Leave it out of bands=, or list it in extra_features=."
        )
