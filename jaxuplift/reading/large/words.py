"""Arrow columns as 64-bit words, which name a row, a place or a cluster alike on every worker."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxuplift.data.labels import label_key

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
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


def is_text(column: Any) -> bool:
    """Whether its values are objects, which are worth reading once each."""
    return not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type))


def distinct_rows(column: Any) -> tuple[np.ndarray, np.ndarray]:
    """A row for each different value, and every row's position among those."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    encoded = pc.dictionary_encode(column, "encode").combine_chunks()
    position, rows = encoded.indices.to_numpy(), np.zeros(len(encoded.dictionary), int)
    rows[position] = np.arange(len(position))
    return rows, position


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _by_value(column: Any, word: Callable[[Any], int]) -> np.ndarray:
    rows, position = distinct_rows(column)
    return np.array([*map(word, column.take(rows).to_pylist())], np.int64)[position].view(np.uint64)


def words_of(column: Any) -> np.ndarray:
    """Equal values get equal words."""
    if pa.types.is_integer(column.type):
        whole = column.cast(pa.int64(), safe=False).fill_null(np.iinfo(np.int64).min)
        return whole.to_numpy().view(np.uint64)
    if pa.types.is_timestamp(column.type):
        return column.to_numpy().view(np.uint64)
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy().view(np.uint64)
    return _by_value(column, lambda value: _digest(repr(value)))


def label_words(column: Any) -> np.ndarray:
    """Labels that mean the same get equal words, whatever their types and spelling."""

    def word(value: Any) -> int:
        key = label_key(value)
        is_number = len(key) <= _LONGEST_NUMBER and key.removeprefix("-").isdecimal()
        return int(key) if is_number else _digest(key)

    is_short = pa.types.is_integer(column.type) and np.abs(column.to_numpy().astype(float)).max(
        initial=0
    ) < 10.0 ** (_LONGEST_NUMBER - 1)
    return mixed(words_of(column) if is_short else _by_value(column, word))
