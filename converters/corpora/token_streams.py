"""Cuts a stream of bare token ids, which may run through several files, into documents at its end tokens."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from converters.corpora import folders
from converters.corpora.folders import ByteRange
from converters.reading.rows import Rows
from jaxdata.fields import Ragged

_BATCH_DOCUMENTS = 1 << 16


class StreamFile(NamedTuple):
    """A file, and the tokens of the stream that it holds."""

    path: str
    first: int
    end: int
    header_bytes: int = 0


class StreamStretch(NamedTuple):
    """Some tokens of a stream. It gives the documents that end in it, so it also reads the end of the stretch before.

    A document is cut only where it covers a whole stretch. That bounds the memory where end tokens are rare.
    """

    files: Sequence[StreamFile]
    """The files that this stretch and the one before it lie in."""
    dtype: np.dtype
    eos: int | None
    first: int
    end: int
    length: int
    """The tokens in each stretch of the stream but the last."""
    ends_stream: bool

    @property
    def size(self) -> int:
        return (self.end - self.first) * self.dtype.itemsize

    def batches(self) -> Iterator[Rows]:
        """The documents as the column `text`. A document's key is the place of its first token in the stream."""
        first = self._first_token()
        tokens = self.tokens(first, self.end)
        ends = np.flatnonzero(tokens == self.eos) + 1 if self.eos is not None else np.zeros(0, np.int64)
        if self.ends_stream or not len(ends):
            ends = np.union1d(ends, [len(tokens)])
        edges = np.append(0, ends)
        for number in range(0, len(ends), _BATCH_DOCUMENTS):
            some = edges[number : number + _BATCH_DOCUMENTS + 1]
            yield self._rows(Ragged(tokens[some[0] : some[-1]], np.diff(some)), first + some[:-1])

    def tokens(self, first: int, end: int) -> np.ndarray:
        spans, width = [], self.dtype.itemsize
        for file in self.files:
            low, high = max(first, file.first), min(end, file.end)
            if low < high:
                spans.append(ByteRange(file.path, file.header_bytes + (low - file.first) * width, (high - low) * width))
        return folders.read_joined(spans).view(self.dtype)

    def _first_token(self) -> int:
        """The one after the last end token of the stretch before. If that has none, it has given all its tokens."""
        if self.eos is None:
            return self.first
        for back in (self.length // 64 + 1, self.length):  # most documents are short, so a short read usually does
            start = max(self.first - back, 0)
            if len(found := np.flatnonzero(self.tokens(start, self.first) == self.eos)):
                return start + int(found[-1]) + 1
        return self.first

    def _rows(self, documents: Ragged, starts: np.ndarray) -> Rows:
        homes = np.searchsorted([file.end for file in self.files], starts, side="right")
        return Rows(
            {"text": documents},
            starts.tolist(),
            place=lambda row: f"token {starts[row] - self.files[homes[row]].first}",
            files=np.array([file.path for file in self.files], object)[homes].tolist(),
            size=documents.values.nbytes,
        )


def stretches(files: Sequence[StreamFile], dtype: np.dtype, eos: int | None, length: int) -> Iterator[StreamStretch]:
    """Cuts the stream of these files into stretches of `length` tokens."""
    firsts, ends = [file.first for file in files], [file.end for file in files]
    total = ends[-1] if files else 0
    for first in range(0, total, length):
        end = min(first + length, total)
        near = files[bisect.bisect_right(ends, first - length) : bisect.bisect_left(firsts, end)]
        yield StreamStretch(near, dtype, eos, first, end, length, ends_stream=end == total)
