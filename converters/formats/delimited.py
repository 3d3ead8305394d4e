"""CSV, TSV and other lines of delimited cells. Every cell is text, and an empty one is null."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import pydantic

from converters.formats.members import MAX_VALUE_BYTES
from converters.reading import files
from converters.reading.reader import Unit
from converters.reading.rows import Rows, in_batches
from jaxdata.configuration import Strict
from jaxdata.errors import ConfigError, DataError

DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 1 << 20
"""How much of a file tells its delimiter."""
_EXCEL_HINT = re.compile(r"sep=(.)[\r\n]*")
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_UNDECODED = re.compile("[\udc80-\udcff]")


class CsvOptions(Strict):
    """What a user can state about a delimited file, where the file does not tell."""

    delimiter: str | None = pydantic.Field(None, min_length=1, max_length=1)
    """`comma`, `semicolon`, `tab`, `pipe`, or any one character. By default the first lines tell it."""
    quoted: bool | None = None
    """Whether quotation marks enclose cells. By default they do with commas and semicolons. With another delimiter they
    are text, unless the whole file is quoted as pandas and spreadsheets do it."""
    columns: tuple[str, ...] | None = None
    """The names of the columns of a file without a header."""

    @pydantic.field_validator("delimiter", mode="before")
    @classmethod
    def _by_name(cls, delimiter: object) -> object:
        names = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
        return names.get(str(delimiter), delimiter)


class Dialect(NamedTuple):
    """How the cells of a file are written."""

    delimiter: str
    quoted: bool
    """Whether quotation marks enclose cells. If not, they are text."""
    spaced: bool
    """Whether a space follows each delimiter, as in `id, text`. If not, a cell's first space is its own."""


class Line(NamedTuple):
    """One row's cells, and the number of the line where it begins."""

    number: int
    cells: list[str]


def head(path: str) -> list[str]:
    """The first lines that are not blank."""
    with files.open_stream(path) as file:
        found = decoded(file, path).readlines(_HEAD_CHARACTERS)
    return [line.rstrip("\r\n") for line in found if not line.isspace()]


def rough_cells(line: str) -> list[str]:
    """Cuts a line at every delimiter, for a look at a file whose own delimiter is not known yet."""
    return [cell.strip(' "') for cell in re.split(f"[{DELIMITERS}]", line)]


def decoded(file: BinaryIO, path: str) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 become surrogates, so that they cost one row and not the file."""
    assert isinstance(file, io.BufferedReader)
    start = file.peek(4)[:4]
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in start:
        raise DataError(f"{path} is not UTF-8: it begins like UTF-16. Save it as UTF-8.")
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")


def encoding_fault(text: str) -> str | None:
    """What is wrong with text from `decoded`, if anything is."""
    match = None if text.isascii() else _UNDECODED.search(text)
    return match and f"expected UTF-8, found the byte {ord(match[0]) - 0xDC00:#x}; save the file as UTF-8"


def dialect_of(path: str, options: CsvOptions, has_header: bool = True) -> Dialect:
    """How a file is written, where the user's options do not say."""
    first_lines = head(path)
    delimiter = options.delimiter or _delimiter(path, first_lines, has_header)
    quoted = options.quoted if options.quoted is not None else delimiter in ",;" or _is_quoted(path, delimiter)
    first = "".join(first_lines[:1])
    return Dialect(delimiter, quoted, spaced=quoted and first.count(delimiter) == first.count(f"{delimiter} "))


def _delimiter(path: str, first_lines: Sequence[str], has_header: bool) -> str:
    first = first_lines[0] if first_lines else ""
    if hint := _EXCEL_HINT.fullmatch(first):
        return hint[1]
    bare = _QUOTED.sub("", first) if has_header or first.startswith('"') else first
    found = sorted((each for each in DELIMITERS if each in bare), key=bare.index)
    if not found:
        return "\t" if ".tsv" in path.lower() else ","
    if "\t" in found and ".tsv" in path.lower():
        return "\t"
    if len(found) == 1 or not has_header:
        # Sentences hold commas, but hardly tabs or pipes. Otherwise a line begins with a file's name, and a delimiter.
        return next((each for each in found if each in "\t|" and _splits_evenly(first_lines[:200], each)), found[0])
    fitting = [each for each in found if _splits_evenly(first_lines[:200], each)]
    if len(fitting) != 1:
        raise ConfigError(
            f"{path}: its delimiter could be {' or '.join(map(repr, found))}, as in {first[:80]!r}. "
            "Name it with options.delimiter=comma, semicolon, tab or pipe."
        )
    return fitting[0]


def _splits_evenly(first_lines: Sequence[str], delimiter: str) -> bool:
    counts = [_QUOTED.sub("", line).count(delimiter) for line in first_lines]
    return counts.count(counts[0]) >= 0.9 * len(counts)


def _is_quoted(path: str, delimiter: str) -> bool:
    """Speech corpora with tabs or pipes use no quoting, but pandas and spreadsheets quote those files too.

    One mark that no such writer would leave settles it. Until then the whole file is searched for one.
    """
    cell = f'(?:{_QUOTED.pattern}|[^"{re.escape(delimiter)}]*+)'
    well_quoted = re.compile(f"{cell}(?:{re.escape(delimiter)}{cell})*+")
    is_certain, doubtful_line = False, None
    for number, row, width in _rows_with_marks(path, delimiter):
        if not well_quoted.fullmatch(row):
            return False
        # A transcript may be one whole quotation, but only a writer doubles a mark or encloses the first cell.
        is_ragged = any(line.count(delimiter) != width for line in row.split("\n"))
        is_certain = is_certain or is_ragged or row.startswith('"') or '""' in row
        doubtful_line = doubtful_line or (number if "\n" in row else None)
    if doubtful_line and not is_certain:
        raise ConfigError(
            f"{path}, line {doubtful_line}: a quotation mark opens here, and closes in a later line. If that is one "
            "cell, set options.quoted=true. If the marks are plain text, set options.quoted=false."
        )
    return is_certain


def _rows_with_marks(path: str, delimiter: str) -> Iterator[tuple[int, str, int]]:
    """Each row that has a quotation mark, read as if marks enclosed cells, with the delimiters of the first line."""
    with files.open_stream(path) as file:
        numbered, width = enumerate(decoded(file, path), 1), None
        for number, line in numbered:
            width = line.count(delimiter) if width is None and not line.isspace() else width
            if '"' not in line:
                continue
            row, marks, size = [line], line.count('"'), len(line)
            while marks % 2 and size <= MAX_VALUE_BYTES and (following := next(numbered, None)):
                row.append(following[1])
                marks, size = marks + row[-1].count('"'), size + len(row[-1])
            yield number, "".join(row).rstrip("\r\n"), width or 0


def lines(path: str, dialect: Dialect) -> Iterator[Line]:
    """Each row that has a value, with the number of the line where it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_VALUE_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    with files.open_stream(path) as file:
        reader = csv.reader(
            decoded(file, path),
            delimiter=dialect.delimiter,
            quoting=quoting,
            strict=True,
            skipinitialspace=dialect.spaced,
        )
        number = 1
        try:
            for cells in reader:
                is_hint = number == 1 and _EXCEL_HINT.fullmatch(dialect.delimiter.join(cells))
                if any(map(str.strip, cells)) and not is_hint:
                    yield Line(number, cells)
                number = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {number}: not valid CSV: {error}. "
                "If its quotation marks are plain text, set options.quoted=false."
            ) from None


def header(path: str, line: Line) -> list[str]:
    """The names of the columns. One without a name, such as the index that pandas writes, is not read."""
    names = [cell.strip() for cell in line.cells]
    if fault := encoding_fault("".join(names)):
        raise DataError(f"{path}, line {line.number}: {fault}.")
    named = [name for name in names if name]
    if len(set(named)) != len(named):
        raise DataError(f"{path}, line {line.number}: two columns have one name, among {named!r:.200}. Rename either.")
    return names


def batches(found: Iterable[Line], names: Sequence[str]) -> Iterator[Rows]:
    """The lines as rows with these columns. A row's key is its number, from 0."""
    first = 0
    for batch, size in in_batches(found, lambda line: sum(map(len, line.cells)) + len(line.cells)):
        yield _rows(batch, names, first, size)
        first += len(batch)


def _rows(batch: list[Line], names: Sequence[str], first: int, size: int) -> Rows:
    by_column = itertools.chain(
        itertools.zip_longest(*(line.cells for line in batch)), itertools.repeat([None] * len(batch))
    )
    columns = {name: [cell or None for cell in cells] for name, cells in zip(names, by_column, strict=False) if name}
    numbers = [line.number for line in batch]
    rows = Rows(
        columns, range(first, first + len(batch)), place=lambda row: f"line {numbers[row]}", size=size, untyped=True
    )
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    for row, (_, cells) in enumerate(batch):
        if len(cells) < width or any(map(str.strip, cells[len(names) :])):
            rows.reject(row, "malformed", f"expected the {width} cells of {list(names)!r:.120}, found {len(cells)}")
        elif fault := encoding_fault("".join(cells)):
            rows.reject(row, "bad_encoding", fault)
    return rows


def units(path: str, name: str, options: CsvOptions) -> list[Unit]:
    """A quoted cell may hold line ends, so a file cannot be cut without reading it."""
    return [Unit(name, (path,), files.size_of(path), detail=dialect_of(path, options, options.columns is None))]


def read(unit: Unit, options: CsvOptions) -> Iterator[Rows]:
    path = unit.files[0]
    found = lines(path, unit.detail)
    if options.columns is not None:
        yield from batches(found, options.columns)
    elif first := list(itertools.islice(found, 2)):
        names = header(path, first[0])
        unnamed = sum(bool(cell) and not name for name, cell in zip(names[1:], first[-1].cells[1:], strict=False))
        if 2 * unnamed > len(names):
            raise DataError(
                f"{path}, line {first[0].number}: expected the names of the columns, and most have none. "
                "Delete any title above the header, or name them with options.columns."
            )
        yield from batches(itertools.chain(first[1:], found), names)
