"""Values in a report that cannot be what they claim."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxuplift.data.encoding import Encoding
from jaxuplift.data.labels import Label, label_key
from jaxuplift.reading.reports.cells import Cells
from jaxuplift.reading.reports.levels import describe
from jaxuplift.reading.reports.places import Cut
from jaxuplift.reading.reports.sums import Totals

# The chance that Laplace noise, whose tails are heavier than Gaussian, gets a sound report refused.
_FALSE_ALARM = 1e-6
# Codes for "suppressed" repeat a digit, as -1, -666666666 and 999.9 do.
_CODE = re.compile(r"-(\d)\1*(\.\1+)?|99+(\.9+)?")
# Times the largest other value: for a code that has the others' sign, or the only negative value;
# and for any value at all, since even the largest of skewed regions is nearer to the second.
_FAR = 10
_VERY_FAR = 1000


def check_values(report: Cells, encoding: Encoding) -> None:
    """Refuse the rows that are impossible, or that have another reading which is far likelier."""
    if report.noise is not None:
        rows = Totals(report.given, report.people, report.noise**2)
        _refuse_impossible(rows, encoding.kind, report.first_of, report.out_of)
    if encoding.kind == "arms" and label_key(encoding.untreated) in map(
        label_key, report.treatments
    ):
        raise ValueError(f"count= lists {encoding.untreated!r}, which is no arm. Leave it out.")
    for name, values in zip(report.treatments, report.given.T, strict=True):
        _refuse_codes(report, name, values, signed=report.noise is None)
        if report.noise is not None and encoding.kind != "doses":
            _refuse_fractions(report, name, np.where(report.noise == 0, values, np.nan))
    _refuse_codes(report, report.out_of, report.people, signed=False)


def check_sums(totals: Totals, report: Cells, cut: Cut, kind: str) -> None:
    """The people of an unknown band may be too many for their cell, or its size be repeated."""

    def first_of(cells: np.ndarray) -> str:
        return describe(report.keys, cut.used, np.argmax(cut.cell == cells.argmax()))

    if report.noise is not None and not report.shown.all():
        _refuse_impossible(totals, kind, first_of, report.out_of)
    cell = cut.cell[report.shown]
    people = report.people[report.shown]
    rows = np.bincount(cell)[cell]
    repeated = np.allclose(people * rows, np.bincount(cell, people)[cell], 1e-9)
    if report.bands and repeated and len(np.unique(people[rows > 1])) > 1:
        raise ValueError(
            f"Each cell has the same {report.out_of!r} in all its rows of {list(report.bands)}. If "
            "that is the size of the whole cell, its people count again in every row, and the "
            "uplift is too large. Give each band its own people. If they really are of one size, "
            "add them up with groupby."
        )


def largest_noise(totals: Totals, chance: float) -> np.ndarray:
    """For each cell, what Laplace noise exceeds in any of them with at most this chance."""
    return np.log(totals.treated.size / chance) * np.sqrt(totals.noise_variance / 2)[:, None]


def _refuse_impossible(
    totals: Totals, kind: str, first_of: Callable[[np.ndarray], str], out_of: Any
) -> None:
    """Counts below 0 or above their people, by more than their noise allows. NaN passes."""
    counts = totals.treated
    people = np.where(totals.people > 0, totals.people, np.inf)[:, None]
    slack = largest_noise(totals, _FALSE_ALARM)
    impossible = (counts < -slack) | ((counts > people + slack) & (kind != "doses"))
    bad = impossible.any(axis=1)
    if bad.any():
        row = bad.argmax()
        count = counts[row, impossible[row].argmax()]
        causes = {
            f"If it is a code for suppressed, read it as a blank, with na_values=[{count:.10g}] in "
            "pandas.": count < 0 or count > _FAR * people[row, 0],
            "If the counts are noised, declare all of that as noise= in cells.": True,
            "If they count impressions, pass dose=True to from_frames. Or else check the unit of "
            f"{out_of!r}, and that it includes any people of an unknown band.": count > 0,
        }
        raise ValueError(
            f"The cell {first_of(bad)} has a count of {count:.10g} out of {people[row, 0]:.10g} "
            f"({bad.sum():,} such cell(s)). {' '.join(c for c, may in causes.items() if may)}"
        )
    arms = counts.shape[1]
    rounding = arms / 2
    excess = counts.sum(axis=1, keepdims=True) - people > arms**0.5 * slack + rounding
    if kind == "arms" and (bad := excess[:, 0]).any():
        row = bad.argmax()
        raise ValueError(
            f"In the cell {first_of(bad)}, the arms add up to {counts[row].sum():.10g} out of "
            f"{people[row, 0]:.10g} ({bad.sum():,} such cell(s)), but arms exclude one another. If "
            "a person may get several treatments, leave out untreated=."
        )


def is_whole(values: np.ndarray) -> np.ndarray:
    """To within float32's rounding, since a count may be a share times a size. A blank is whole."""
    return ~(np.abs(values - np.round(values)) > np.finfo(np.float32).eps * np.abs(values))


def _refuse_codes(report: Cells, name: Any, values: np.ndarray, signed: bool) -> None:
    """`signed` if a negative value has not been checked yet."""
    levels = np.unique(values[report.shown & (values != 0) & (signed | (values > 0))])
    levels = levels[~np.isnan(levels)]
    if len(levels) < 2 or (is_whole(levels).all() and np.abs(levels).max() < 10):
        return  # such as -1 and 1 for less and more
    ends = np.union1d(levels[levels < 0], levels[-1:])
    suspects = [v for v in ends if _CODE.fullmatch(f"{v:.15g}")]
    rest = np.setdiff1d(levels, suspects)
    if not len(rest):
        return
    codes = [v for v in suspects if abs(v) > _FAR * np.abs(rest).max() or v < 0 < rest.min()]
    second, largest = levels[np.argsort(np.abs(levels))[-2:]]
    factor = _FAR if largest < 0 < levels[1] else _VERY_FAR
    if not codes and len(levels) > 2 and abs(largest) > factor * abs(second):
        codes = [largest]
    rows = np.isin(values, codes)
    if rows.any():
        listed = ", ".join(f"{code:.15g}" for code in codes)
        raise ValueError(
            f"Column {name!r} of the report has {listed}, far from its other values, in "
            f"{rows.sum():,} cell(s), such as {report.first_of(rows)}. If that is a code for "
            f"suppressed, read it as a blank, with na_values=[{listed}] in pandas. If it is real, "
            "leave that cell out."
        )


def _refuse_fractions(report: Cells, name: Label, counts: np.ndarray) -> None:
    rows = ~is_whole(counts)
    if not rows.any():
        return
    if np.nanmax(counts) <= 1:
        cause = "They look like shares: pass them as rate=."
    elif np.nanmax(counts) < 1000:
        cause = (
            "They may be in thousands, or percentages (pass those as rate=), or 3.636 may stand "
            'for 3,636 (in pandas.read_csv, pass thousands=".").'
        )
    else:
        cause = f"Check that they have the unit of {report.out_of!r}."
    raise ValueError(
        f"Column {name!r} of the report has counts that are not whole, such as "
        f"{counts[rows.argmax()]:.6g} in the cell {report.first_of(rows)}. {cause} If they are "
        "weighted or modelled, round them. If they are noised, declare noise=."
    )
