"""Reads where a row's segment lies in its recording. Lists, turns and Python iterables all ask this module."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pydantic

from converters.reading.rows import BadRow
from jaxdata.configuration import Strict
from jaxdata.errors import ConfigError

_ROLES = {"start": ("offset", "start", "begin", "onset"), "end": ("end", "stop"), "duration": ("duration", "dur")}
_PER_SECOND = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1000),
    **dict.fromkeys(("sample", "samples", "frame", "frames"), None),
}
_FILLER = "(?:timestamps?|times?|t|span|interval|segment|seg|audio|clip|utterance|utt|speech|in|at)*"
_NAME = re.compile(
    f"{_FILLER}(?P<before>sample|frame|)(?P<word>offset|start|begin|onset|end|stop|duration|dur){_FILLER}"
    f"(?P<unit>{'|'.join(_PER_SECOND)})"
)
"""A column's name without all but its letters, such as that of `start_time`, `segment.end` or `duration[ms]`."""
_CLOCK = re.compile(r"(\d{1,3}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
"""Hours, minutes and seconds. With only one colon, a time could be read in two ways."""
_ROUNDING = 0.02
"""Seconds by which a duration may differ from the end less the start, since lists round all three."""
_NOT_SEGMENTS = "If each row is a whole file, set options.segments=false"


class TimeOptions(Strict):
    """What a source can be told about the times in its rows."""

    segments: bool | None = None
    """Whether a row with a start is a segment of its recording. False says that the clips are cut already, and that
    their times only tell where they came from. By default the rows of a list are segments. Rows that bring their own
    audio, as in a tar or a parquet file, are segments if the first ones hold much more audio than their times name."""
    times_per_second: float | None = pydantic.Field(None, gt=0, allow_inf_nan=False)
    """How many units of the list's starts and ends make a second: 1000 for milliseconds, or the sample rate for
    samples. By default they are seconds, or milliseconds in a column such as `start_ms`."""


class SegmentTimes(NamedTuple):
    """Some of a recording, in seconds."""

    offset: float
    duration: float | None
    """None reaches to the end."""


def segment_times(start: Any, duration: Any = None, end: Any = None) -> SegmentTimes:
    """From cells that hold seconds. An end of -1 is that of the recording, as in Kaldi. Raises `BadRow`.

    >>> segment_times("1.5", end=4)
    SegmentTimes(offset=1.5, duration=2.5)
    """
    offset = _seconds(start, "its start")
    length = None if duration is None else _seconds(duration, "its duration")
    if end is not None and _number(end) != -1:
        to_end = round(_seconds(end, "its end") - offset, 9)
        if length is not None and to_end > length + _ROUNDING:
            raise BadRow(
                "bad_segment",
                f"it lasts {length:g} s, yet runs from {offset:g} to {offset + to_end:g}. If those count samples or "
                "milliseconds, set options.times_per_second to the sample rate or to 1000",
            )
        if length is None or to_end < length - _ROUNDING:  # such a duration is that of the whole recording
            length = to_end
    if length is not None and length <= 0:
        raise BadRow("bad_segment", f"it starts at {offset:g} s, and lasts {length:g} s")
    return SegmentTimes(offset, length)


class _Column(NamedTuple):
    name: str
    word: str
    per_second: float

    def seconds(self, values: Mapping[str, Any]) -> Any:
        """The row's cell in seconds, or as it is if it holds no number."""
        parent, _, key = self.name.rpartition(".")
        inside: Any = values.get(parent)
        inside = dict(zip(("start", "end"), inside, strict=True)) if _is_pair(inside) else inside
        cell = inside.get(key) if isinstance(inside, Mapping) else values.get(self.name)
        number = _number(cell)
        return cell if number is None or number == -1 else number / self.per_second


class TimeColumns(NamedTuple):
    """The columns of a source that hold its rows' times.

    >>> row = {"path": "a.wav", "start_ms": 500, "end_ms": 2000}
    >>> TimeColumns.among([row]).times_of(row)
    SegmentTimes(offset=0.5, duration=1.5)
    """

    start: _Column | None
    duration: _Column | None
    end: _Column | None

    @classmethod
    def among(
        cls, rows: Iterable[Mapping[str, Any]], struct: str = "", times_per_second: float | None = None
    ) -> "TimeColumns":
        """Finds them by their names. Those inside `struct`, such as the one with the audio's path, come first."""
        names = tuple(dict.fromkeys(name for values in rows for name in _names(values)))
        return _find(names, struct, times_per_second)

    def is_segment(self, values: Mapping[str, Any]) -> bool:
        """Whether the row has a start or an end. A duration alone only describes a file."""
        return any(column and column.seconds(values) is not None for column in (self.start, self.end))

    def times_of(self, values: Mapping[str, Any]) -> SegmentTimes:
        """Raises `BadRow`. Only an `offset` may be left out, as NeMo does for the first segment of a recording."""
        start, duration, end = (column and column.seconds(values) for column in self)
        if start is None and (self.start is None or self.start.word != "offset"):
            raise BadRow("bad_segment", f"it has no start. {_NOT_SEGMENTS}")
        return segment_times(0 if start is None else start, duration, end)


def is_time(column: str) -> bool:
    """Whether a column of this name holds a start, an end or a duration."""
    return _parsed(column) is not None


def start_column(columns: Iterable[str]) -> str | None:
    return next((name for name in columns if (match := _parsed(name)) and match["word"] in _ROLES["start"]), None)


@functools.lru_cache(4096)
def _parsed(column: str) -> re.Match[str] | None:
    return _NAME.fullmatch(re.sub("[^a-z0-9]", "", column.lower())) if len(column) < 64 else None


def _names(values: Mapping[str, Any]) -> Iterator[str]:
    for name, cell in values.items():
        keys = ("start", "end") if _is_pair(cell) else cell if isinstance(cell, Mapping) else None
        yield from [str(name)] if keys is None else (f"{name}.{key}" for key in keys)


def _is_pair(cell: Any) -> bool:
    """Whether a cell holds a start and an end, as in `timestamp: [2.0, 3.5]`."""
    return isinstance(cell, list | tuple) and len(cell) == 2 and type(cell[0]) in (int, float)


@functools.lru_cache(256)
def _find(names: tuple[str, ...], audio_struct: str, times_per_second: float | None) -> TimeColumns:
    found: dict[str, list[tuple[Any, _Column]]] = {role: [] for role in _ROLES}
    words = {match["word"] for name in names if (match := _parsed(name.removeprefix(f"{audio_struct}.")))}
    for name in names:
        own_name = name.removeprefix(f"{audio_struct}.")
        if match := _parsed(own_name):
            role = next(role for role, own_words in _ROLES.items() if match["word"] in own_words)
            role = "end" if match["word"] == "offset" and "onset" in words else role  # as phoneticians say
            per_second = _PER_SECOND[match["before"] or match["unit"]]
            rank = (
                per_second is None,
                own_name == name,
                per_second != 1,
                match["word"] not in _ROLES[role][:1],
                len(name),
            )
            found[role].append((rank, _Column(name, match["word"], per_second or 0)))
    start, duration, end = (min(found[role])[1] if found[role] else None for role in ("start", "duration", "end"))
    if times_per_second:
        start, end = (column and column._replace(per_second=times_per_second) for column in (start, end))
        duration = None if end else duration and duration._replace(per_second=times_per_second)
    if not start and not end:
        return TimeColumns(None, None, None)
    for column in filter(None, (start, end or duration)):
        if not column.per_second:
            raise ConfigError(
                f"The column {column.name!r} does not count seconds. Say how many of its units make one, as in "
                f"options.times_per_second=16000. {_NOT_SEGMENTS}."
            )
    return TimeColumns(start, duration if duration and duration.per_second else None, end)


def _number(cell: Any) -> float | None:
    if isinstance(cell, str) and (clock := _CLOCK.fullmatch(cell.strip())):
        return round(3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")), 9)
    if isinstance(cell, str | int | float) and not isinstance(cell, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(cell)
    return None


def _seconds(cell: Any, what: str) -> float:
    number = _number(cell)
    if number is None or not 0 <= number < math.inf:
        raise BadRow("bad_segment", f"expected {what} in seconds, such as 12.5, found {cell!r:.60}")
    return number


def channel_number(cell: Any) -> int | None:
    """Reads a channel's number from 0, or A or B. Anything else, such as a broadcaster's name, gives None."""
    number = {"A": 0, "B": 1}.get(cell, _number(cell)) if isinstance(cell, str) else _number(cell)
    return int(number) if number is not None and number in range(64) else None
