"""Finding a corpus's folder, and the files that its index names."""

import bisect
import contextlib
import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from converters.reading import files
from converters.reading.reader import UNIT_BYTES, Source
from jaxdata.configuration import is_url
from jaxdata.errors import ConfigError, DataError

T = TypeVar("T")

UNIT_ROWS = 1 << 14
_GAP_BYTES = 1 << 14
_STRIPE_BYTES = 8 << 20
"""Spans that lie within the gap of each other are fetched in one read, of up to about this size."""
_LONG_BYTES = 1 << 20


def folders(source: Source, *markers: str) -> list[str]:
    """The folders that the source names, itself or by one of the marker files in them, in the order given."""
    found = []
    for entry in source.paths:
        pattern = entry.removeprefix("file://").rstrip("/")
        for path in files.braces(pattern):
            _, named, matched = files.matches(path) if re.search(r"[*?\[]", path) else ("", [], [])
            for match in sorted(named + matched) or [path]:
                found.append(os.path.dirname(match) if os.path.basename(match) in markers else match)
    return found


def first_with(source: Source, marker: str) -> str | None:
    """The marker file in the source's first folder, if it has one."""
    for folder in folders(source, marker)[:1]:
        names_files = is_url(folder) and re.search(r"[*?]|\.(tar|tgz|gz|zst|parquet|jsonl?|txt)$", folder)
        if not names_files and files.exists(f"{folder}/{marker}"):
            return f"{folder}/{marker}"
    return None


def only_folder(source: Source, format: str, *markers: str) -> str:
    found = folders(source, *markers)
    if len(found) != 1:
        raise ConfigError(
            f"source: format {format} takes one folder, found {len(found)}. "
            "Convert each by itself, and list the datasets under the pipeline's `sources`."
        )
    return found[0]


def existing(path: str, where: str) -> str:
    if not files.exists(path):
        raise DataError(f"{where}: the file {path} is missing. Restore it, or make the corpus again.")
    return path


def plain(name: str, where: str) -> str:
    """Refuses a name that could lead out of its folder."""
    if name in ("", ".", "..") or re.search(r"[/\\\0]", name):
        raise DataError(f"{where}: expected a plain file name, found {name!r:.200}.")
    return name


def child(folder: str, name: str, where: str) -> str:
    """The file of this plain name in the folder."""
    return existing(f"{folder}/{plain(name, where)}", where)


def check_sha256(path: str, stated: str, by: str) -> None:
    with files.naming(path), files.open_file(path) as file:
        check_digest(path, hashlib.file_digest(file, "sha256").hexdigest(), stated, by)


def check_digest(path: str, found: str, stated: str, by: str) -> None:
    if found != stated.lower():
        text = " Even other line ends change it." if path.endswith(".jsonl") else ""
        raise DataError(
            f"{path}: {by} gives the SHA-256 checksum {stated:.80}, found {found}.{text} "
            "Restore the file, or make the corpus again."
        )


class ByteRange(NamedTuple):
    """Some bytes of a file or an object."""

    path: str
    offset: int
    size: int


def read_spans(spans: Iterable[ByteRange]) -> dict[ByteRange, memoryview]:
    """Opens each file once and reads it front to back, however the spans are scattered."""
    by_file = defaultdict(list)
    for span in sorted(set(spans)):
        by_file[span.path].append(span)
    found = {}
    for path, some in by_file.items():
        with _opened(path, max(span.offset + span.size for span in some)) as file:
            for first, end, stripe in _stripes(some):
                file.seek(first)
                data = memoryview(file.read(end - first))
                # Where the gaps outweigh the spans, copies let them go.
                sparse = 2 * sum(span.size for span in stripe) < len(data)
                for span in stripe:
                    piece = data[span.offset - first : span.offset - first + span.size]
                    found[span] = memoryview(bytes(piece)) if sparse else piece
    return found


def _stripes(spans: list[ByteRange]) -> Iterable[tuple[int, int, list[ByteRange]]]:
    first, end, stripe = spans[0].offset, spans[0].offset, list[ByteRange]()
    for span in spans:
        if span.offset > end + _GAP_BYTES or end - first > _STRIPE_BYTES:
            yield first, end, stripe
            first, end, stripe = span.offset, span.offset, []
        stripe.append(span)
        end = max(end, span.offset + span.size)
    yield first, end, stripe


def adjoining(homes: Iterable[T], firsts: Iterable[int], counts: Iterable[int]) -> Iterator[tuple[T, int, int]]:
    """Stretches of files, in their order, with each that follows straight on the one before joined to it."""
    home: Any = None
    start = end = 0
    for each, first, count in zip(homes, firsts, counts, strict=True):
        if first != end or each != home:
            if end > start:
                yield home, start, end - start
            home, start = each, first
        end = first + count
    if end > start:
        yield home, start, end - start


def read_joined(spans: Sequence[ByteRange]) -> np.ndarray:
    """The spans' bytes end to end. Long ones are read straight into their places."""
    short = read_spans(span for span in spans if span.size < _LONG_BYTES)
    data, first = np.empty(sum(span.size for span in spans), np.uint8), 0
    target = data.data
    for span in spans:
        if span in short:
            target[first : first + span.size] = short[span]
        else:
            with _opened(span.path, span.offset + span.size) as file:
                file.seek(span.offset)
                file.readinto(target[first : first + span.size])
        first += span.size
    return data


def head_and_size(path: str, count: int) -> tuple[bytes, int]:
    """Up to so many of a file's first bytes, and its size."""
    with _opened(path, 0) as file:
        size = file.tell()
        file.seek(0)
        return file.read(count), size


@contextlib.contextmanager
def _opened(path: str, end: int) -> Iterator[Any]:
    with files.naming(path), files.open_file(path) as buffered:
        file = buffered.raw if is_url(path) else buffered  # a request then fetches no more than is asked for
        if end > (size := file.seek(0, os.SEEK_END)):
            raise DataError(f"{path} has {size} bytes, but its index points up to byte {end}. Is it cut?")
        yield file


def chunks(sizes: Iterable[int], limit: int = UNIT_BYTES) -> Iterator[tuple[slice, int]]:
    """The rows of an index that make each unit, and their size."""
    before, first = list(itertools.accumulate(sizes, initial=0)), 0
    while first < len(before) - 1:
        end = min(bisect.bisect_left(before, before[first] + limit), first + UNIT_ROWS, len(before) - 1)
        yield slice(first, end), before[end] - before[first]
        first = end
