"""Labels and names as people type them, and when two of them are the same."""

import datetime
import re
import unicodedata
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxuplift.data import checks

Label = str | int | float
JOINT = " / "  # between the parts of a population that several columns give

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,30})(\.0*)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")


def fold(text: Any) -> str:
    """The form in which texts are compared: case, spacing and Unicode form do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def label_key(label: Any) -> str:
    """`fold`, for a label that one table may hold as text, and another as a number or a date."""
    text = fold(label_of(label))
    number = _WHOLE_NUMBER.fullmatch(text)
    if number:
        return str(int(number[1]))
    moment = iso_moment(text.upper())
    if moment is not None:
        return str(int(np.datetime64(moment, "us").astype(np.int64)) * 1000)  # nanoseconds
    return {"true": "1", "false": "0"}.get(text, text)


def name_key(name: Label) -> str:
    """`fold`, for a column's name, in which separators do not count either."""
    return re.sub(r"[\s_.-]", "", fold(name))


def iso_moment(text: str) -> datetime.datetime | None:
    """The time in UTC that an ISO 8601 date or time stamp names, if the text is one."""
    try:
        moment = datetime.datetime.fromisoformat(text) if _ISO_DATE.fullmatch(text) else None
    except ValueError:
        return None
    if moment is not None and moment.tzinfo is not None:
        return moment.astimezone(datetime.UTC).replace(tzinfo=None)
    return moment


def label_of(value: Any) -> Label:
    """A cell as a label: text is trimmed, a whole number is an int, and a missing one is ""."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, bool | np.bool_ | int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating) and np.isfinite(value):
        if value == int(value):
            return int(value)
        # By its shortest form, 0.1 is one label whichever precision held it. Twelve digits leave
        # out the last bits of a sum, such as 0.1 + 0.2.
        is_single = float(np.float32(value)) == value
        return float(str(np.float32(value)) if is_single else f"{value:.12g}")
    text = (_text_of(value) if isinstance(value, bytes) else str(value)).strip()
    return "" if not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT") else text


def _text_of(value: bytes) -> str:
    """Parquet and the engines keep a UUID as its 16 bytes, of which one is never ASCII."""
    if len(value) == 16 and not value.isascii():
        return str(uuid.UUID(bytes=value))
    return value.decode(errors="backslashreplace")


def in_order(labels: Iterable[Label]) -> list[Label]:
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def factorized(values: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The different values as they first appear, and each one's position among those."""
    position = {value: i for i, value in enumerate(dict.fromkeys(values))}
    return [*position], np.fromiter(map(position.__getitem__, values), int, len(values))


def distinct(values: np.ndarray, name: str) -> tuple[list[Label], np.ndarray]:
    """The sorted labels as they are spelled, and each row's position among them."""
    if values.dtype.kind in "biuf":
        checks.numbers(values, name)
        low = values.min()
        high = values.max()
        if np.all((values == low) | (values == high)):
            raw = np.unique([low, high])
            codes = (values != low).astype(np.int32)
        else:
            raw, codes = np.unique(values, return_inverse=True)
        items = raw.tolist()
    elif values.dtype.kind in "mM":
        raw, codes = np.unique(values, return_inverse=True)
        items = raw.astype(
            "M8[D]" if values.dtype == "M8[D]" else f"{raw.dtype.kind}8[us]"
        ).tolist()
    else:
        items, codes = factorized(values.tolist())
    labels = [label_of(value) for value in items]
    if "" in labels:
        checks.refuse_rows(np.array([v == "" for v in labels])[codes], name, "an empty label")
    ordered = in_order(labels)
    position = {label: i for i, label in enumerate(ordered)}
    return ordered, np.array([position[label] for label in labels], np.int32)[codes]


def unique(labels: Iterable[Label]) -> list[Label]:
    """The first spelling of each label."""
    first: dict[str, Label] = {}
    for label in labels:
        first.setdefault(label_key(label), label)
    return list(first.values())


def unused(label: str, taken: Iterable[Label]) -> str:
    """A label that the library makes up, in as many brackets as set it apart from the real ones."""
    keys = {*map(label_key, taken)}
    while label_key(label) in keys:
        label = f"({label})"
    return label


def positions(labels: Iterable[Any], known: Iterable[Label]) -> np.ndarray:
    """Where each label stands among the known ones, or -1. An exact spelling goes first."""
    exact = {label: i for i, label in enumerate(known)}
    labels = [label_of(label) for label in labels]
    loose = {} if set(labels) <= set(exact) else {label_key(k): i for k, i in exact.items()}
    matches = [exact[v] if v in exact else loose.get(label_key(v), -1) for v in labels]
    if -1 in matches and any(isinstance(label, float) for label in exact):
        theirs = _in_float32(exact)
        near = {
            v: exact[theirs[each_label]]
            for each_label, v in _in_float32(labels).items()
            if each_label in theirs
        }
        matches = [near.get(v, -1) if i < 0 else i for v, i in zip(labels, matches, strict=True)]
    return np.array(matches, np.int32)


def _in_float32(labels: Iterable[Label]) -> dict[np.float32, Label]:
    """The decimals as a table in float32 would hold them, unless two would merge."""
    decimals = {label for label in labels if isinstance(label, float)}
    rounded: dict[np.float32, Label] = {np.float32(label): label for label in decimals}
    return rounded if len(rounded) == len(decimals) else {}


def beyond(labels: Sequence[Label], known: Iterable[Label]) -> list[Label]:
    """The labels that are not among the known ones."""
    return [label for label, i in zip(labels, positions(labels, known), strict=True) if i < 0]
