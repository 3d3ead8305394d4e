"""Parses batches of `tf.train.Example` records into columns, without TensorFlow.

In protobuf's encoding a message is a series of fields. Each begins with a tag, which is its number times eight plus
how it is coded: 0 for a varint, 2 for a length and that many bytes, and 5 for four bytes. The messages are:

    Example {1: Features}    Features {1: Entry, repeated}    Entry {1: name, 2: Feature}
    Feature {1: BytesList, or 2: FloatList, or 3: Int64List}    and each list {1: a value or packed values, repeated}
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from converters.reading.rows import Column, Rows
from jaxdata.fields import Ragged
from jaxdata.jit import bare_kernel, inner_kernel

_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_VARINT, _DELIMITED, _FOUR_BYTES = 0, 2, 5
_ROW, _NAME_START, _NAME_END, _LIST, _START, _END = range(6)
"""The columns of the table of features: the record, the name's bytes, the kind of list, and the list's bytes."""
_MALFORMED = -1
_word = cast(Callable[[Any], int], np.int64)
"""Numba's `int` would keep a byte unsigned, and mix it with signed numbers as a float."""


def rows_of(records: Sequence[bytes], first: int, columns: Collection[str] | None) -> Rows:
    """The records as rows with the keys from `first`. A feature with one value in every record is a plain column."""
    joined = b"".join(records)
    data, ends = np.frombuffer(joined, np.uint8), np.cumsum(np.fromiter(map(len, records), np.int64))
    is_bad, table = np.zeros(len(records), bool), np.empty((8 * len(records), 6), np.int64)
    if (count := _find_features(data, ends, table, is_bad)) > len(table):
        table = np.empty((count, 6), np.int64)
        _find_features(data, ends, table, is_bad)
    features, found = table[:count], {}
    for name in _names(joined, features) if columns is None else columns:
        if len(own := _named(data, features, name)):
            found[name] = _column(joined, own, is_bad)
    rows = Rows(found, range(first, first + len(records)), place=lambda row: f"record {first + row}", size=len(joined))
    rows.reject(is_bad, "malformed", "expected a tf.train.Example whose features have the types of its neighbours'")
    return rows


def _names(joined: bytes, features: np.ndarray) -> list[str]:
    spelled = dict.fromkeys(joined[start:end] for start, end in features[:, [_NAME_START, _NAME_END]].tolist())
    return sorted(name.decode(errors="replace") for name in spelled)  # protobuf writes a map in any order


def _named(data: np.ndarray, features: np.ndarray, name: str) -> np.ndarray:
    """The features of this name. Of two in one record the last counts, as in protobuf."""
    spelled = np.frombuffer(name.encode(), np.uint8)
    features = features[features[:, _NAME_END] - features[:, _NAME_START] == len(spelled)]
    features = features[(data[features[:, [_NAME_START]] + np.arange(len(spelled))] == spelled).all(axis=1)]
    return features[np.diff(features[:, _ROW], append=-1) != 0]


def _column(joined: bytes, features: np.ndarray, is_bad: np.ndarray) -> Column:
    data, rows = np.frombuffer(joined, np.uint8), len(is_bad)
    kind = int(np.bincount(features[:, _LIST], minlength=2)[1:].argmax()) + 1
    is_bad[features[~np.isin(features[:, _LIST], (0, kind)), _ROW]] = True
    features = features[features[:, _LIST] == kind]
    items = np.empty((len(features), 3), np.int64)
    if (count := _find_items(data, features, items, is_bad)) > len(items):
        items = np.empty((count, 3), np.int64)
        _find_items(data, features, items, is_bad)
    items, lengths, present = items[:count], np.zeros(rows, np.int64), np.isin(np.arange(rows), features[:, _ROW])
    if kind == _BYTES:
        cells: list[Any] = [[] if has else None for has in present.tolist()]
        for row, start, end in items.tolist():
            cells[row].append(_text_or_bytes(joined[start:end]))
        return [cell[0] if cell and len(cell) == 1 else cell for cell in cells]
    if kind == _FLOATS:
        is_whole = (items[:, 2] - items[:, 1]) % 4 == 0
        is_bad[items[~is_whole, 0]], items = True, items[is_whole]
        values = np.frombuffer(b"".join(joined[start:end] for _, start, end in items.tolist()), "<f4")
        np.add.at(lengths, items[:, 0], (items[:, 2] - items[:, 1]) // 4)
    else:
        values = np.empty((items[:, 2] - items[:, 1]).sum(), np.int64)
        values = values[: _decode_varints(data, items, values, lengths, is_bad)]
    if len(values) and (lengths == present).all():
        return pa.array(values).take(pa.array(np.cumsum(lengths) - 1, mask=~present))
    return Ragged(values, lengths, present)


def _text_or_bytes(value: bytes) -> str | bytes:
    with contextlib.suppress(UnicodeDecodeError):
        return value.decode()
    return value


@inner_kernel
def _varint(data: np.ndarray, place: int, end: int) -> tuple[int, int]:
    """The number at a place, and the place after it. Seven bits come in each byte, whose top bit says that more do."""
    value, shift = 0, 0
    while place < end and shift < 64:
        byte = _word(data[place])
        value, place, shift = value | (byte & 127) << shift, place + 1, shift + 7
        if byte < 128:
            return value, place
    return 0, _MALFORMED


@inner_kernel
def _field(data: np.ndarray, place: int, end: int) -> tuple[int, int, int]:
    """The tag of the field at a place, and where its value starts and ends. A malformed one has no tag."""
    tag, start = _varint(data, place, end)
    stop = _MALFORMED
    if start != _MALFORMED and tag & 7 == _FOUR_BYTES:
        stop = start + 4
    elif start != _MALFORMED and tag & 7 == _VARINT:
        stop = _varint(data, start, end)[1]
    elif start != _MALFORMED and tag & 7 == _DELIMITED:
        size, start = _varint(data, start, end)
        stop = start + size if 0 <= size <= end else _MALFORMED
    return (tag, start, stop) if 0 <= start <= stop <= end else (_MALFORMED, end, end)


@bare_kernel
def _find_features(data: np.ndarray, ends: np.ndarray, table: np.ndarray, is_bad: np.ndarray) -> int:
    """Writes a line of `table` for each feature, as far as it has room, and returns how many there are."""
    count = place = 0
    for row in range(len(ends)):
        while place < ends[row]:
            tag, at, place = _field(data, place, ends[row])
            is_bad[row] |= tag != 8 + _DELIMITED
            while at < place and not is_bad[row]:
                tag, inside, at = _field(data, at, place)
                is_bad[row] |= tag != 8 + _DELIMITED
                name_start = name_end = kind = start = end = 0
                while inside < at:
                    tag, value, inside = _field(data, inside, at)
                    if tag == 8 + _DELIMITED:
                        name_start, name_end = value, inside
                    elif tag != 16 + _DELIMITED:
                        is_bad[row] = True
                    elif value < inside:
                        tag, start, end = _field(data, value, inside)
                        kind = tag >> 3
                        is_bad[row] |= tag & 7 != _DELIMITED or not _BYTES <= kind <= _INTEGERS or end != inside
                if not is_bad[row]:
                    if count < len(table):
                        table[count, _ROW], table[count, _LIST] = row, kind
                        table[count, _NAME_START], table[count, _NAME_END] = name_start, name_end
                        table[count, _START], table[count, _END] = start, end
                    count += 1
    return count


@bare_kernel
def _find_items(data: np.ndarray, features: np.ndarray, items: np.ndarray, is_bad: np.ndarray) -> int:
    """Like `_find_features`, for the fields of these features' lists: the row, and where the values start and end."""
    count = 0
    for number in range(len(features)):
        row, place, end = features[number, _ROW], features[number, _START], features[number, _END]
        while place < end:
            tag, start, place = _field(data, place, end)
            is_bad[row] |= tag >> 3 != 1
            if count < len(items):
                items[count, 0], items[count, 1], items[count, 2] = row, start, place
            count += 1
    return count


@bare_kernel
def _decode_varints(
    data: np.ndarray, items: np.ndarray, values: np.ndarray, lengths: np.ndarray, is_bad: np.ndarray
) -> int:
    """Fills `values`, adds their counts to their rows' `lengths`, and returns how many there are.

    Token ids take one to three bytes at random, so the loop has no branch that depends on them.
    """
    count = 0
    for number in range(len(items)):
        row, before, value, shift = items[number, 0], count, 0, 0
        for byte in data[items[number, 1] : items[number, 2]]:
            value |= _word(byte & 127) << (shift & 63)
            values[np.uint64(count)] = value
            goes_on = _word(byte >> 7)
            count, value, shift = count + 1 - goes_on, value & -goes_on, (shift + 7) & -goes_on
        is_bad[row] |= shift != 0
        lengths[row] += count - before
    return count
