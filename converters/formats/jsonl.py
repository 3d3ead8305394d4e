"""JSON lines, and files that hold one JSON array. A large plain file of lines is cut at line ends."""

import itertools
import math
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from converters.formats.members import MAX_VALUE_BYTES, load_json
from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Unit
from converters.reading.rows import BATCH_BYTES, BATCH_ROWS, BadRow, Rows
from jaxdata.errors import DataError

_BOM = b"\xef\xbb\xbf"
_BLANK_LINE = re.compile(rb"\n[ \t\r\f\v]*(?=\n)")
_DOCUMENT = re.compile(rb"\s*(\[\s*(\{|\]|$)|\{[ \t]*\r?\n)")
"""How an array of objects begins, or one object spread over lines."""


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
        block = file.read(UNIT_BYTES)
        block += _line(file, path, lines + block.count(b"\n") + 1)
        if not block:
            raise DataError(f"{path} changed while it was read. Run again once it is at rest.")
        yield [first, file.tell(), rows, lines]
        first, ends = file.tell(), block.count(b"\n")
        lines += ends
        rows += ends - len(_BLANK_LINE.findall(b"\n" + block))


def read(unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
    path = unit.files[0]
    first, end, row, number = unit.piece or (0, None, 0, 0)
    with files.open_stream(path) as file:
        if first:
            file.seek(first)
        elif _is_document(file, path):
            yield from _document(file, path, unit.size)
            return
        remaining = lines(file, path, number, None if end is None else end - file.tell())
        while True:
            batch, size = [], 0
            for each in itertools.islice(remaining, BATCH_ROWS):
                batch.append(each)
                size += len(each[1])
                if size >= BATCH_BYTES // 2:
                    break
            if not batch:
                return
            yield _rows(batch, row, size if file.seekable() else 0)
            row += len(batch)


def lines(file: Any, path: str, before: int = 0, size: int | None = None) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank in a buffered file's next `size` bytes, each with its number from `before` + 1."""
    number, left, blanks = before, math.inf if size is None else size, 0
    while left > 0 and (line := _line(file, path, number + 1)):
        number, left = number + 1, left - len(line)
        blanks = blanks + 1 if line.isspace() else 0
        if not blanks:
            yield number, line
        elif blanks > 100:  # a long run goes by the buffer
            ahead = file.peek()
            run = file.read(ahead.rfind(b"\n", 0, len(ahead) - len(ahead.lstrip())) + 1)
            number, left, blanks = number + run.count(b"\n"), left - len(run), 0


def _line(file: BinaryIO, path: str, number: int) -> bytes:
    line = file.readline(MAX_VALUE_BYTES + 1)
    if len(line) > MAX_VALUE_BYTES:
        raise DataError(f"{path}, line {number}: a line may have {MAX_VALUE_BYTES >> 20} MiB at most.")
    return line


def _is_document(file: Any, path: str) -> bool:
    """Also moves past a byte order mark."""
    head = file.peek(4096)
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in head[:4]:
        raise DataError(f"{path} is not UTF-8: it begins like UTF-16. Save it as UTF-8.")
    if head.startswith(_BOM):
        file.read(len(_BOM))
    return _DOCUMENT.match(head.removeprefix(_BOM)) is not None


def _rows(batch: list[tuple[int, bytes]], first: int, size: int) -> Rows:
    records, faults = [], {}
    for row, (_, line) in enumerate(batch):
        try:
            records.append(load_json(line))
        except BadRow as fault:
            records.append({})
            faults[row] = fault
    rows = Rows.from_dicts(records, range(first, first + len(batch)), place=lambda i: f"line {batch[i][0]}", size=size)
    for row, each in faults.items():
        rows.reject(row, each.reason, each.detail)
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
