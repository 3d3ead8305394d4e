"""Rows that bring their own audio and have times, as in a parquet file, a tar, or a `.json` beside a clip.

Mostly such a clip is cut already, and its times say where it came from. Only the audio's length can tell.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from converters.audio import Clip, is_audio
from converters.audio.clip import MAX_CLIP_BYTES, as_clip
from converters.reading import roles, times
from converters.reading.reader import Reader, Unit, WrappingReader
from converters.reading.rows import BadRow, Rows, cells
from jaxdata.errors import ConfigError
from jaxdata.fields import Ragged

_PROBED_ROWS = 8
_MARGIN_SECONDS = 0.5
"""A clip may be cut with a little of the recording on either side."""


def by_segment(reader: Reader, first: Rows) -> Reader:
    """The reader that cuts each row's audio at its times, if the `first` rows hold more than those segments."""
    options, rows = reader.options, first.slice(0, _PROBED_ROWS)
    names = [name for name, _ in rows.leaves() if times.is_time(name.rpartition(".")[2])]
    audio = audio_column(rows, rows.columns)
    clips, records = rows.audio(audio) if audio else [], _records(rows, names)
    is_cut = any(isinstance(clip, Clip) and clip != Clip(clip.source) for clip in clips)
    if not clips or not names or is_cut:
        reader.refuse_options(times.TimeOptions.model_fields, "the rows have no whole audio with times")
        return reader
    if options.segments is False:
        reader.refuse_options(["times_per_second"], "options.segments is false")
        return reader
    try:
        columns = times.TimeColumns.among(records, "json", options.times_per_second)
    except ConfigError:  # the times count samples or frames, at an unknown rate
        if options.segments:
            raise
        return reader
    if not columns.start:
        reader.refuse_options(times.TimeOptions.model_fields, "no column holds a start")
        return reader
    is_segmented = options.segments or _hold_more(list(zip(clips, records, strict=True)), columns)
    return SegmentReader(reader, columns) if is_segmented else reader


def audio_column(rows: Rows, names: Collection[str]) -> str | None:
    """The one of these columns that holds each row's own recording, if any does."""
    if rows.clips:
        return roles.find(roles.AUDIO, rows.clips) or next(iter(rows.clips))

    def holds_audio(name: str) -> bool:
        cell = next((cell for cell in cells(rows.column(name)[:_PROBED_ROWS]) if cell is not None), "")
        return not isinstance(cell, str) and (is_audio(cell) or (isinstance(cell, bytes) and is_audio(name)))

    found = [name for name in names if not isinstance(rows.column(name), Ragged) and holds_audio(name)]
    return roles.find(roles.AUDIO, found) or next(iter(found), None)


def _records(rows: Rows, names: Collection[str]) -> list[dict[str, Any]]:
    columns = {name: cells(rows.column(name)) for name in names}
    return [{name: column[row] for name, column in columns.items()} for row in range(len(rows))]


def _hold_more(rows: list[tuple[Any, dict[str, Any]]], columns: times.TimeColumns) -> bool:
    """Whether each recording reaches to the end of its segment, and some are much longer than theirs."""
    from converters.audio.segments import END_TOLERANCE, open_recording

    is_longer = False
    for cell, record in rows:
        with contextlib.suppress(BadRow):
            start, duration = columns.times_of(record)
            with contextlib.closing(open_recording(as_clip(cell).source, MAX_CLIP_BYTES)) as recording:
                enough = round((start + (duration or 0) + 2 * _MARGIN_SECONDS) * recording.rate)
                seconds = sum(piece.shape[1] for piece in recording.read(0, enough)) / recording.rate
            if duration is None or seconds + END_TOLERANCE < start + duration:
                return False
            is_longer = is_longer or seconds > duration + _MARGIN_SECONDS
    return is_longer


class SegmentReader(WrappingReader):
    """Gives the rows of another reader, with each one's audio cut at its times."""

    def __init__(self, inner: Reader, columns: times.TimeColumns) -> None:
        super().__init__(inner)
        self._columns, self._names = columns, [column.name for column in columns if column]

    def notes(self) -> list[str]:
        cut = f"Each row's audio is cut at {' and '.join(self._names)}. To keep it whole, set options.segments=false."
        return [*super().notes(), cut]

    def sample(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        return self.inner.sample(unit, columns)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        for rows in self.inner.read(unit, None if columns is None else [*columns, *self._names]):
            if audio := audio_column(rows, rows.columns if columns is None else columns):
                clips = list(rows.audio(audio))
                for row, record in enumerate(_records(rows, self._names)):
                    if clips[row] is not None and self._columns.is_segment(record):
                        with rows.rejecting(row, audio):
                            clips[row] = Clip(as_clip(clips[row]).source, *self._columns.times_of(record))
                rows.clips = {**rows.clips, audio: clips}
            yield rows
