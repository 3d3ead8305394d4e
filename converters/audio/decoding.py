"""Decoding clips on all cores, ahead of the codec and within a bound on memory."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from converters.audio.clip import Clip
from converters.audio.recording import Recording
from converters.audio.segments import OpenClip, check_times, open_recording
from converters.audio.waiting import WaitingClips
from converters.reading.rows import BadRow
from jaxdata.machine import cores

_MAX_THREADS = 16
_SEGMENTS_PER_THREAD = 32

Prepare = Callable[[OpenClip], tuple[Any, int]]
"""Makes what the fields need of a clip, on a decoding thread, and tells how many bytes that holds."""


class Decoder:
    """Threads that do batches in the order in which those were started, and put the results into `waiting`."""

    def __init__(self) -> None:
        self.threads, self.waiting = _threads(), WaitingClips()
        self._pool = ThreadPoolExecutor(self.threads, "audio")
        self._open: dict[str, tuple[str, Future[Recording | None]]] = {}
        """Per column, the last file of the latest batch. It stays open, since the next batch may go on in it."""

    def __enter__(self) -> "Decoder":
        return self

    def __exit__(self, *_: object) -> None:
        self.waiting.drop_all()
        self._pool.shutdown()
        for _path, last in self._open.values():
            _close(last)

    def start(
        self, batch: object, column: str, clips: Mapping[int, Clip], prepare: Prepare, max_clip_bytes: int
    ) -> int:
        """Begins to decode a batch's clips, which are keyed by row. Returns how many recordings they are in.

        The clips of one recording stay together. Each result is a `BadRow`, or what was prepared.
        """
        recordings: dict[str | int, dict[int, Clip]] = {}
        for row, clip in clips.items():
            recordings.setdefault(clip.source if isinstance(clip.source, str) else id(clip.source), {})[row] = clip
        self.waiting.expect(batch, len(clips))
        decoding = _Decoding(batch, prepare, max_clip_bytes, self.waiting)
        open_path, left_open = self._open.pop(column, ("", None))
        if left_open and open_path not in recordings:
            left_open.add_done_callback(_close)
        last = next(reversed(recordings), None)
        for source, own in recordings.items():
            future = self._pool.submit(decoding.read, own, left_open if source == open_path else None)
            if source == last and isinstance(source, str):
                self._open[column] = source, future
            else:
                future.add_done_callback(_close)
        return len(recordings)


class _Decoding:
    """The work of the threads on one batch."""

    def __init__(self, batch: object, prepare: Prepare, max_clip_bytes: int, waiting: WaitingClips) -> None:
        self._batch, self._prepare, self._max_clip_bytes, self._waiting = batch, prepare, max_clip_bytes, waiting

    def read(self, clips: dict[int, Clip], left_open: "Future[Recording | None] | None") -> Recording | None:
        """Does one recording's clips, and returns it still open."""
        recording = left_open.result() if left_open else None
        try:
            timed = self._in_order(clips)
            if timed and self._waiting.expects(self._batch):
                recording = recording or self._open(timed)
            if recording:
                self._read_in_stretches(recording, list(timed.items()))
        except BaseException as error:
            self._waiting.fail(error)
        return recording

    def _read_in_stretches(self, recording: Recording, clips: list[tuple[int, Clip]]) -> None:
        """Where seeking is exact, further threads each take a stretch of a recording with many segments."""
        count = min(_threads(), len(clips) // _SEGMENTS_PER_THREAD) if recording.can_branch else 1
        if count <= 1:
            self._read_in_order(recording, clips)
            return
        with contextlib.ExitStack() as stack:
            branches = [stack.enter_context(contextlib.closing(recording.branch())) for _ in range(count)]
            stretches = [clips[n * len(clips) // count : (n + 1) * len(clips) // count] for n in range(count)]
            with ThreadPoolExecutor(count, "audio") as pool:
                list(pool.map(self._read_in_order, branches, stretches))

    def _read_in_order(self, recording: Recording, clips: list[tuple[int, Clip]]) -> None:
        for row, clip in clips:
            if not self._waiting.expects(self._batch):
                return
            try:
                self._waiting.put(self._batch, row, *self._prepare(OpenClip(recording, clip)))
            except BadRow as fault:
                self._reject(row, fault)

    def _in_order(self, clips: dict[int, Clip]) -> dict[int, Clip]:
        """The clips by their offsets, without those whose times make no sense."""
        timed = []
        for row, clip in clips.items():
            try:
                check_times(clip)
                timed.append(row)
            except BadRow as fault:
                self._reject(row, fault)
        return {row: clips[row] for row in sorted(timed, key=lambda row: clips[row].offset)}

    def _open(self, clips: dict[int, Clip]) -> Recording | None:
        try:
            return open_recording(next(iter(clips.values())).source, self._max_clip_bytes)
        except BadRow as fault:
            for row in clips:
                self._reject(row, fault)
            return None

    def _reject(self, row: int, fault: BadRow) -> None:
        bare = BadRow(fault.reason, fault.detail)  # the traceback would keep the samples in memory
        self._waiting.put(self._batch, row, bare, 0)


def _threads() -> int:
    return min(_MAX_THREADS, cores())


def _close(future: "Future[Recording | None]") -> None:
    if recording := future.result():
        recording.close()
