"""JSON lines, and files that hold one JSON array. A large plain file of lines is cut at line ends."""

import io
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from converters.formats.members import MAX_VALUE_BYTES, load_json
from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Unit
from converters.reading.rows import BATCH_ROWS, BadRow, Rows
from jaxdata.errors import DataError

_BLOCK_BYTES = 1 << 20
"""Lines are read so many bytes at a time. Parsed, they take ten times as much, which should fit the cache."""
_BOM = b"\xef\xbb\xbf"
_BLANK_LINE = re.compile(rb"\n[ \t\r\f\v]*(?=\n)")
_DOCUMENT = re.compile(rb"\s*(\[\s*(\{|\]|$)|\{[ \t]*\r?\n)")
"""How an array of objects begins, or one object spread over lines."""


class LineBatch(NamedTuple):
    """Some lines of a file, with their numbers."""

    numbers: list[int]
    offsets: list[int]
    """Each line's first byte, counted from where the reading began."""
    texts: list[bytes]


def units(path: str, name: str) -> list[Unit]:
    """A piece is the first byte, the byte after the last, and the rows and lines before it."""
    size = files.size_of(path)
    if size > 2 * UNIT_BYTES:
        with files.open_stream(path) as file:
            if file.seekable() and not _is_document(file, path):
                return [Unit(name, (path,), piece[1] - piece[0], piece) for piece in _pieces(file, path, size)]
    return [Unit(name, (path,), size)]


def _pieces(file: BinaryIO, path: str, size: int) -> Iterator[list[int]]:
    first = rows = lines = 0
    while first < size:
        block = _block(file, UNIT_BYTES + 1, path, lines)
        if not block:
            raise DataError(f"{path} changed while it was read. Run again once it is at rest.")
        yield [first, file.tell(), rows, lines]
        first, ends = file.tell(), block.count(b"\n")
        lines += ends
        rows += ends - len(_BLANK_LINE.findall(b"\n" + block))


def read(unit: Unit) -> Iterator[Rows]:
    path = unit.files[0]
    first, end, row, number = unit.piece or (0, None, 0, 0)
    with files.open_stream(path) as file:
        if first:
            file.seek(first)
        elif _is_document(file, path):
            yield from _document(file, path, unit.size)
            return
        for numbers, _, lines in batches(file, path, number, None if end is None else end - file.tell()):
            yield _rows(numbers, lines, row, sum(map(len, lines)) if file.seekable() else 0)
            row += len(lines)


def batches(file: BinaryIO, path: str, before: int = 0, size: int | None = None) -> Iterator[LineBatch]:
    """The lines that are not blank in a file's next `size` bytes, numbered from `before` + 1."""
    done, size = 0, sys.maxsize if size is None else size
    while done < size and (block := _block(file, min(size - done, _BLOCK_BYTES), path, before)):
        if block.isspace():
            before += block.count(b"\n")
        else:
            lines = io.BytesIO(block).readlines()
            numbers = list(range(before + 1, before + 1 + len(lines)))
            columns: list[Any] = [numbers, list(itertools.accumulate(map(len, lines[:-1]), initial=done)), lines]
            if any(map(bytes.isspace, lines)):
                filled = [not line.isspace() for line in lines]
                columns = [list(itertools.compress(column, filled)) for column in columns]
            for first in range(0, len(columns[0]), BATCH_ROWS):
                yield LineBatch(*(column[first : first + BATCH_ROWS] for column in columns))
            before += len(lines)
        done += len(block)


def _block(file: BinaryIO, size: int, path: str, before: int) -> bytes:
    """The next `size` bytes, and the rest of the line that they end in. `before` lines precede them."""
    block = file.read(size)
    if begun := len(block) - block.rfind(b"\n") - 1:
        rest = file.readline(MAX_VALUE_BYTES + 1 - begun)
        if begun + len(rest) > MAX_VALUE_BYTES:
            number = before + block.count(b"\n") + 1
            raise DataError(f"{path}, line {number}: a line may have {MAX_VALUE_BYTES >> 20} MiB at most.")
        block += rest
    return block


def is_one_object(path: str) -> bool:
    """Whether a file is a single JSON object, as an index or a config is, and not rows."""
    with files.open_stream(path) as file:
        data = file.read(_BLOCK_BYTES)
        try:
            return isinstance(load_json(data), dict)
        except BadRow:
            # A large object goes on past the block, without a line that is whole by itself.
            first, line_end, _ = data.removeprefix(_BOM).strip().partition(b"\n")
            return bool(file.read(1)) and first.startswith(b"{") and (not line_end or first.strip() == b"{")


def skip_mark(file: Any) -> None:
    """Moves past a byte order mark."""
    if file.peek(len(_BOM)).startswith(_BOM):
        file.read(len(_BOM))


def _is_document(file: Any, path: str) -> bool:
    """Whether the file is one JSON array or object, and not lines. It also moves past a byte order mark."""
    head = file.peek(4096)
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:4]:
        raise DataError(f"{path} is not UTF-8: it begins like UTF-16. Save it as UTF-8.")
    if b"}\r{" in head:
        raise DataError(
            f"{path} is not valid JSON lines: its lines end in a carriage return alone. Save it with line feeds."
        )
    skip_mark(file)
    return _DOCUMENT.match(head.removeprefix(_BOM)) is not None


def _rows(numbers: list[int], lines: list[bytes], first: int, size: int) -> Rows:
    records, faults = [], list[Any]([None] * len(lines))
    for row, line in enumerate(lines):
        try:
            records.append(load_json(line))
        except BadRow as fault:
            records.append({})
            faults[row] = fault.reason, fault.detail
    keys = range(first, first + len(lines))
    rows = Rows.from_dicts(records, keys, place=lambda row: f"line {numbers[row]}", size=size, faults=faults)
    return _only_objects(rows, records)


def _only_objects(rows: Rows, records: list[Any]) -> Rows:
    others = [row for row, record in enumerate(records) if type(record) is not dict]
    rows.reject(others, "malformed", lambda row: f"expected a JSON object, found {type(records[row]).__name__}")
    return rows


def _document(file: BinaryIO, path: str, size: int) -> Iterator[Rows]:
    data = b"".join(itertools.islice(iter(lambda: file.read(1 << 20), b""), (MAX_VALUE_BYTES >> 20) + 1))
    if len(data) > MAX_VALUE_BYTES:
        raise DataError(
            f"{path}: one JSON array may have {MAX_VALUE_BYTES >> 20} MiB at most. "
            "Write it as lines, for example with `jq -c '.[]'`."
        )
    try:
        value = load_json(data)
    except BadRow as fault:
        raise DataError(f"{path}: {fault.detail}. Expected one object on each line, or one array of objects.") from None
    records = value if isinstance(value, list) else [value]
    for first in range(0, len(records), BATCH_ROWS):
        some = records[first : first + BATCH_ROWS]
        rows = Rows.from_dicts(some, range(first, first + len(some)), size=size * len(some) // len(records))
        yield _only_objects(rows, some)
