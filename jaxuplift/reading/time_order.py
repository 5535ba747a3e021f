"""The order in time of some labels. It is never guessed: labels with two readings are refused."""

import datetime
import itertools
import re
from collections.abc import Sequence

import numpy as np

from jaxuplift.data import checks
from jaxuplift.data.labels import Label, fold, iso_moment, positions

_YEARS = range(1000, 3000)
_MOST_IN_A_YEAR = 53  # weeks
_CYCLES = {12: "months", 31: "days", 52: "weeks", 53: "weeks", 365: "days", 366: "days"}
_REGULAR = 3.5  # times the shortest step: a weekend or a lost period or two stays under it
_PACKED_DATES = ("%d%m%Y", "%m%d%Y", "%d%m%y", "%m%d%y")
_FIELDS = ("%d", "%m", "%Y", "%y", "%b", "%B")
_MOST_FIELDS = 3


def times_of(labels: Sequence[Label], name: str, declared: Sequence[Label]) -> list[tuple]:
    """A key for each label that sorts by time, and whose last part counts the periods.

    ISO dates come first, then an order that is `declared` for all the labels, and then numbers and
    text that counts, such as "week 7" and "2024-W07".
    """
    texts = [str(label) for label in labels]
    moments = [*map(iso_moment, texts)]
    if all(moments):
        return [(seconds,) for seconds in np.array(moments, "M8[us]").astype(float) / 1e6]
    places = positions(labels, declared)
    if np.all(places >= 0):
        return [(place,) for place in places]

    numbers = [tuple(map(int, re.findall(r"\d+", text))) for text in texts]
    are_alike = len({re.sub(r"\d+", "0", fold(text)) for text in texts}) == 1
    other = ""
    if all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts):
        values = [float(text) for text in texts]
        has_dot = any("." in text for text in texts)
        other = _other_reading_of_dots(texts) if has_dot else _other_reading(values)
        if not other:
            return [(value,) for value in values]
    elif are_alike and len(numbers[0]) == 1:
        other = _other_reading([digits[0] for digits in numbers])
        if not other:
            return numbers
    elif are_alike and all(digits and digits[0] in _YEARS for digits in numbers):
        return numbers
    raise unclear_order(labels, name, other)


def unclear_order(labels: Sequence[Label], name: str, other: str) -> ValueError:
    formats = " or ".join(
        f'format="{pattern}"' for pattern in _formats_that_fit([*map(str, labels)])
    )
    remedy = (
        f"Parse them with pandas.to_datetime(column.astype(str), {formats}), or give their order "
        if formats
        else "Parse them with pandas.to_datetime(column, format=...), or give their order "
    )
    return ValueError(
        f"{name} has the labels {checks.show(labels)}, whose order in time is not clear. "
        + f"They may be plain numbers, or {other}. " * bool(other)
        + f"{remedy}with pandas.Categorical(column, [first, ..., last], ordered=True)."
    )


def _is_regular(times: Sequence[float] | np.ndarray) -> bool:
    steps = np.diff(np.sort(times))
    return not len(steps) or 0 < steps.max() <= _REGULAR * steps.min()


def _other_reading(values: Sequence[float]) -> str:
    """What whole numbers with a jump in them may stand for, if that would have another order."""
    numbers = np.sort(np.array(values, float))
    if _is_regular(numbers) or not 0 <= numbers[0] <= numbers[-1] < 1e8:
        return ""
    if numbers[0] == 1 and numbers[-1] in _CYCLES:
        return f"{_CYCLES[int(numbers[-1])]} that start again at 1, as in a new year"
    for digits in (2, 4):
        part, year = np.divmod(numbers, 10**digits)
        if 1 <= part.min() <= part.max() <= _MOST_IN_A_YEAR:
            count = (part.max() * year + part) * (len(np.unique(part)) > 1)
            if _is_regular(count) and np.any(np.diff(count) < 0):
                return "a quarter, a month or a week before its year"
    for form in _PACKED_DATES:
        moments = _parsed([_padded(f"{number:.0f}", form) for number in numbers], form)
        days = [moment.toordinal() for moment in moments]
        if days and _is_regular(days) and days != sorted(days):
            return "dates that end with their year"
    return ""


def _other_reading_of_dots(texts: Sequence[str]) -> str:
    """Decimals are in order if they step evenly, or are a year and a count with leading zeros."""
    whole, _, after = zip(*(text.partition(".") for text in texts), strict=True)
    values = [*map(float, texts)]
    is_padded = any(digits.startswith("0") for digits in after) or len({*map(len, after)}) == 1
    is_after_a_year = is_padded and all(int(digits) in _YEARS for digits in whole)
    if len({*values}) == len(values) and (_is_regular(values) or is_after_a_year):
        return ""
    return "two counts with a dot between them, such as a year and a week, or a month and a year"


def _padded(digits: str, form: str) -> str:
    return digits.zfill(len(datetime.date(2000, 1, 1).strftime(form)))


def _parsed(texts: Sequence[str], form: str) -> list[datetime.datetime]:
    """The texts as moments in this format, or none if any does not fit."""
    if not re.search("%[Yy]", form):
        texts = [f"{text} 2000" for text in texts]
        form = f"{form} %Y"  # any leap year
    try:
        return [datetime.datetime.strptime(text, form) for text in texts]
    except ValueError:
        return []


def _formats_that_fit(texts: Sequence[str]) -> list[str]:
    """For a message: the formats of a day or a month in which all the labels can be read."""
    between = re.split(r"[^\W_]+", texts[0].replace("%", "%%"))
    if len(between) - 1 > _MOST_FIELDS:
        return []
    forms = []
    for fields in itertools.permutations(_FIELDS, len(between) - 1):
        kinds = "".join(field[1] for field in fields).lower().replace("b", "m")
        if kinds in ("dmy", "mdy", "ymd", "my", "ym", "dm", "md"):
            forms.append("".join(map(str.__add__, between, [*fields, ""])))
    if texts[0].isdecimal():
        forms = [*_PACKED_DATES, "%m%Y"]
        return [form for form in forms if _parsed([_padded(t, form) for t in texts], form)]
    return [form for form in forms if _parsed(texts, form)]
