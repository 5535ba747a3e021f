"""Arrow columns as 64-bit words, which name a row, a place or a cluster alike on every worker."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxuplift.data.labels import label_key

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = np.iinfo(np.int64).min  # as NumPy has it for a time that is not known
# The last bits of a float, which depend on the order in which an engine has added a sum. A label
# keeps its 12 digits. A row keeps 6, so that hardly one in a billion is rounded both ways.
_LABEL_BLUR = 12
_ROW_BLUR = 31
_ROUND_UP_FROM = 0.618  # of a step. At a half, the boundaries would be round numbers
_LONGEST_NUMBER = 18  # digits that always fit in a word


def mixed(words: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014), which loses no information."""
    words = words + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


def uniform(words: np.ndarray) -> np.ndarray:
    return (words >> np.uint64(11)) / 2.0**53


def joined(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    words = np.zeros(rows, np.uint64)
    for column in columns:
        words = (words ^ (words >> np.uint64(32))) * _GOLDEN + column
    return mixed(words)


def is_text(column: "pa.ChunkedArray") -> bool:
    """Whether its values are objects, which are worth reading once each."""
    return not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type))


def distinct_rows(column: "pa.ChunkedArray") -> tuple[np.ndarray, np.ndarray]:
    """A row for each different value, and every row's position among those."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    encoded = pc.dictionary_encode(column, "encode").combine_chunks()
    position = encoded.indices.to_numpy()
    rows = np.zeros(len(encoded.dictionary), int)
    rows[position] = np.arange(len(position))
    return rows, position


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _by_value(column: "pa.ChunkedArray", word: Callable[[Any], int]) -> np.ndarray:
    rows, position = distinct_rows(column)
    return np.array([*map(word, column.take(rows).to_pylist())], np.int64)[position].view(np.uint64)


def words_of(column: "pa.ChunkedArray", blur: int = _LABEL_BLUR) -> np.ndarray:
    """Equal values get equal words, whatever the types in which partitions hold them."""
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        return column.cast(pa.int64(), safe=False).fill_null(_EMPTY).to_numpy().view(np.uint64)
    if pa.types.is_temporal(column.type) and not pa.types.is_time(column.type):
        moments = column.to_numpy()
        return moments.astype(f"{moments.dtype.kind}8[us]").view(np.uint64)
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return _float_words(column.cast(pa.float64(), safe=False).to_numpy(), blur)
    return _by_value(column, lambda value: _EMPTY if value is None else _digest(repr(value)))


def _float_words(values: np.ndarray, blur: int) -> np.ndarray:
    """Rounded by so many bits. A whole number has its integer's word."""
    bits = values.view(np.uint64) + np.uint64((1 - _ROUND_UP_FROM) * 2**blur)
    bits &= ~np.uint64(2**blur - 1)
    rounded = np.where(values == np.rint(values), values, bits.view(float))
    is_whole = (rounded == np.rint(rounded)) & (np.abs(rounded) < 2.0**63)
    words = np.where(is_whole, np.where(is_whole, rounded, 0).astype(np.int64), bits.view(np.int64))
    return np.where(np.isnan(values), _EMPTY, words).view(np.uint64)


def row_words(table: "pa.Table") -> np.ndarray:
    return joined((words_of(column, _ROW_BLUR) for column in table.columns), len(table))


def label_words(column: "pa.ChunkedArray") -> np.ndarray:
    """Labels that mean the same get equal words, whatever their types and spelling."""

    def word(value: Any) -> int:
        key = label_key(value)
        is_number = len(key) <= _LONGEST_NUMBER and key.removeprefix("-").isdecimal()
        return int(key) if is_number else _digest(key)

    is_short = pa.types.is_integer(column.type) and np.abs(column.to_numpy().astype(float)).max(
        initial=0
    ) < 10.0 ** (_LONGEST_NUMBER - 1)
    return mixed(words_of(column) if is_short else _by_value(column, word))
