"""The one batched read that a dataset offers, and arithmetic on ranges of integers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxdata.errors import DataError
from jaxdata.fields.ragged import offsets as offsets


class DamagedRecordsError(DataError):
    """Some records do not match their digests. The read has filled in all the others."""

    def __init__(self, message: str, records: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.records = np.fromiter(records, np.int64)
        """The damaged records, in ascending order."""


class FieldRanges(NamedTuple):
    """A stretch of one field in each of some records. The arrays are int64 and of one length.

    Stretches are counted in the field's own units: tokens, frames, vectors, or the bytes of a string or of audio.
    """

    field: str
    records: np.ndarray
    first: np.ndarray | None = None
    """The first unit of each stretch. None stands for the field's start."""
    count: np.ndarray | None = None  # type: ignore[assignment]  # it hides tuple.count
    """The units in each stretch. None stands for all up to the field's end."""


class Read(NamedTuple):
    """Stretches of fields that have been located from the index and not yet read."""

    size: int
    """The bytes that the buffer needs, a multiple of four."""
    starts: list[np.ndarray]
    """For each `FieldRanges`, the byte of the buffer at which each of its stretches begins."""
    read_into: Callable[[np.ndarray], None]
    """Fills a uint8 buffer of `size` bytes, and checks the records' digests. Any thread may call it."""

    def read(self) -> np.ndarray:
        data = np.empty(self.size, np.uint8)
        self.read_into(data)
        return data


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of `counts[i]` integers from `first[i]`, end to end."""
    return np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
