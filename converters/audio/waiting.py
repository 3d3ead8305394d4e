"""The decoded clips that wait for the codec."""

import dataclasses
import threading
from typing import Any

GROUP_BYTES = 64 << 20
"""The codec gets decoded audio once there is this much: 11 minutes at 24 kHz."""


@dataclasses.dataclass
class _Batch:
    to_come: int
    clips: dict[int, Any] = dataclasses.field(default_factory=dict)
    size: int = 0
    """The bytes that `clips` hold."""


class WaitingClips:
    """A queue between the decoding threads and the codec, for several batches at once.

    The oldest batch is served first, so that tasks finish in order. Whenever the codec would have to wait for that
    batch, it gets the clips of later ones. Several long recordings, each on a thread of its own, thus keep it busy.
    """

    def __init__(self) -> None:
        self._batches: dict[object, _Batch] = {}
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def expect(self, batch: object, clips: int) -> None:
        with self._changed:
            self._batches[batch] = _Batch(clips)

    def expects(self, batch: object) -> bool:
        """Whether the batch is still awaited, which it is until all its clips are taken or it is dropped."""
        return batch in self._batches

    def put(self, batch: object, row: int, clip: Any, size: int) -> None:
        """Returns once there is room for more. The oldest batch has room of its own, so later ones never hold it up."""
        with self._changed:
            if (own := self._batches.get(batch)) is None:
                return
            own.clips[row] = clip
            own.size += size
            own.to_come -= 1
            if not own.to_come or self._size() >= GROUP_BYTES:
                self._changed.notify_all()
            self._changed.wait_for(lambda: not self.expects(batch) or self._has_room(own))

    def take(self, oldest: object) -> dict[Any, dict[int, Any]]:
        """Waits for a group of clips, and returns them by batch and row."""
        with self._changed:
            own = self._batches[oldest]
            self._changed.wait_for(lambda: self._error or not own.to_come or self._size() >= GROUP_BYTES)
            if self._error:
                raise self._error
            chosen = {oldest: own} if not own.to_come or own.size >= GROUP_BYTES else self._batches
            group = {batch: dict(sorted(each.clips.items())) for batch, each in chosen.items()}
            for each in chosen.values():
                each.clips, each.size = {}, 0
            if not own.to_come:
                del self._batches[oldest]
            self._changed.notify_all()
            return group

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def drop(self, batch: object) -> None:
        with self._changed:
            self._batches.pop(batch, None)
            self._changed.notify_all()

    def drop_all(self) -> None:
        for batch in list(self._batches):
            self.drop(batch)

    def _has_room(self, batch: _Batch) -> bool:
        is_oldest = batch is next(iter(self._batches.values()))
        return (batch.size if is_oldest else self._size()) < 2 * GROUP_BYTES

    def _size(self) -> int:
        return sum(each.size for each in self._batches.values())
