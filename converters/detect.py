"""Choosing the reader for a source."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from converters.corpora import READERS, Shar
from converters.formats.iterable import IterableReader
from converters.formats.shards import SUFFIXES, Shards
from converters.reading.reader import Reader, Source
from jaxdata.errors import ConfigError, suggest

_ALIASES = {"webdataset": "tar", "json": "jsonl", "txt": "text"}


def open_reader(given: Any, source: Source, format: str | None) -> Reader:
    """`given` is the config's `source` as it stands."""
    if isinstance(given, Reader):
        return given
    corpora = {reader.name: reader for reader in READERS}
    format = _ALIASES.get(str(format), format)
    if format in corpora:
        return corpora[format](source)
    if format is not None and format not in SUFFIXES:
        raise ConfigError(f"format: unknown format {format!r}. {suggest(format, [*SUFFIXES, *corpora])}")
    for reader in READERS if format is None else [Shar] if format == "tar" else []:
        if reader.detects(source):
            return reader(source)
    if source.items and all(isinstance(item, str | os.PathLike) for item in source.items):
        return Shards(source, format)
    if isinstance(given, Mapping | bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise ConfigError(f"source: expected a path, a list of paths or an iterable of dicts, found {given!r:.60}.")
    return IterableReader(source, given)
