"""A user's own Python iterable of dicts. It is read once, in the calling process."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from converters.audio import Clip, is_audio
from converters.reading import times
from converters.reading.reader import Reader, Source, Unit
from converters.reading.rows import Rows, cells, in_batches, rough_size
from jaxdata.configuration import resolve
from jaxdata.errors import ConfigError

_MAX_SAMPLED_BATCHES = 32


class IterableReader(Reader):
    """Reads a Python iterable of dicts. Their values may name audio files by their paths."""

    name = "iterable"
    Options = times.TimeOptions

    def __init__(self, source: Source, records: Iterable[Any]) -> None:
        super().__init__(dataclasses.replace(source, items=()))
        self._batches = (batch for batch, _ in in_batches(map(_own_copy, records), rough_size))
        self._sampled: list[list[Any]] = []
        self._audio_columns = source.audio_columns

    def units(self) -> Sequence[Unit]:
        return [Unit("iterable", (), 0)]

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        sampled, self._sampled = self._sampled, []
        return self._rows(itertools.chain(sampled, self._batches))

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return self._rows(itertools.chain(list(self._sampled), self._keeping()))

    def _rows(self, batches: Iterable[list[Any]]) -> Iterator[Rows]:
        first = 0
        for batch in batches:
            rows = Rows.from_dicts(batch, range(first, first + len(batch)))
            if self.source.encodes_audio:
                rows.clips = self._clips(rows)
            yield rows
            first += len(batch)

    def _clips(self, rows: Rows) -> dict[str, list[Any]]:
        """The columns that hold paths of audio files. The user's own program gave them, so any may be opened."""
        clips = {}
        for name, column in rows.leaves():
            values = cells(column)
            paths = [os.fspath(cell) for cell in values if isinstance(cell, str | os.PathLike)]
            is_label = name.endswith(".path") and name not in self._audio_columns  # beside a file's bytes
            if paths and not is_label and (name in self._audio_columns or ("." in paths[0] and is_audio(paths[0]))):
                folder = self.source.folder
                clips[name] = [
                    Clip(resolve(cell, folder)) if isinstance(cell, str | os.PathLike) else cell for cell in values
                ]
        return clips

    def _keeping(self) -> Iterator[list[Any]]:
        while len(self._sampled) < _MAX_SAMPLED_BATCHES and (batch := next(self._batches, None)):
            self._sampled.append(batch)
            yield batch


def _own_copy(record: Any) -> Any:
    """Copies a row, because a generator may fill the same dict or buffer again for its next one."""
    if not isinstance(record, Mapping):
        raise ConfigError(f"source: expected paths, or an iterable of dicts; found {record!r:.60}.")
    return _copy(record, 4)


def _copy(value: Any, depth: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(each, depth - 1) for key, each in value.items()} if depth else value
    if isinstance(value, list | tuple):
        nested = depth and value and not isinstance(value[0], int | float | str)
        return [_copy(each, depth - 1) for each in value] if nested else list(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.copy() if array.ndim else array.item()
    return value
