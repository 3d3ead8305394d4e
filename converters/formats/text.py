"""Text files, in the column `text`. Each is one document, unless separators part several. Small files share a unit."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from converters.formats.members import load_text
from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Unit
from converters.reading.rows import BATCH_ROWS, BadRow, Rows, in_batches, rough_size

_END_OF_TEXT = r"<\|end_?of_?text\|>"
_SEPARATOR = re.compile(
    rf"""{_END_OF_TEXT}(?:(?![ '"`),.])|(?<![ '"`(]<\|endoftext\|>)(?<![ '"`(]<\|end_of_text\|>))"""
)
"""The end-of-text token of GPT-2 or Llama 3, unless it stands like a word in a sentence or a string in code."""


class _Document(NamedTuple):
    path: str
    name: str
    number: int
    text: str | BadRow


def units(names: Mapping[str, str]) -> list[Unit]:
    found, paths, size = [], [], 0
    for number, path in enumerate(names, 1):
        paths.append(path)
        size += files.size_of(path)
        if size >= UNIT_BYTES // 2 or len(paths) == 4 * BATCH_ROWS or number == len(names):
            found.append(Unit(names[paths[0]], tuple(paths), size, [names[path] for path in paths]))
            paths, size = [], 0
    return found


def read(unit: Unit, separator: str | Literal[False] | None = None) -> Iterator[Rows]:
    """`separator` is the text between documents. None is the end-of-text token, and False keeps files whole."""
    documents = (
        _Document(path, name, number, text)
        for path, name in zip(unit.files, unit.piece, strict=True)
        for number, text in enumerate(_documents(path, separator))
    )
    return (_rows(*batch) for batch in in_batches(documents, lambda each: rough_size(each.text)))


def _documents(path: str, separator: str | Literal[False] | None) -> Sequence[str | BadRow]:
    with files.open_stream(path) as file:
        try:
            text = load_text(file.read())
        except BadRow as fault:
            return [fault]
    if separator is False:
        return [text]
    pieces = text.split(separator) if separator else _SEPARATOR.split(text)
    return pieces if len(pieces) == 1 else [piece.strip("\n") for piece in pieces if piece.strip()]


def _rows(batch: list[_Document], size: int) -> Rows:
    return Rows(
        {"text": [each.text if isinstance(each.text, str) else None for each in batch]},
        [each.number for each in batch],
        files=[each.path for each in batch],
        ids=[f"{each.name}/{each.number}" for each in batch],
        size=size,
        faults=(None if isinstance(each.text, str) else (each.text.reason, each.text.detail) for each in batch),
    )
