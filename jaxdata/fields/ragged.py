"""The values of one field in many examples, end to end, and their conversion from and to Arrow."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

if TYPE_CHECKING:
    import pyarrow as pa


class Ragged(NamedTuple):
    """The values of many examples end to end: `[total]`, or `[total, width]` for a field with a width.

    ```python
    Ragged(np.array([5, 6, 7, 8], np.uint16), lengths=np.array([3, 1]))  # the examples [5, 6, 7] and [8]
    ```
    """

    values: np.ndarray
    lengths: np.ndarray
    """A vector has length 1, and a null has length 0."""
    present: np.ndarray | None = None
    """False where an optional field is null. None means that no example is null."""
    samples: np.ndarray | None = None
    """For audio, whose values are encoded bytes: the number of samples of each example, per channel."""
    raw_text: "pa.Table | None" = None
    """A row for each example, which is kept beside the records: for text, the source's columns as strings."""

    def select(self, mask: np.ndarray) -> "Ragged":
        """The examples that a mask marks."""
        return Ragged(
            self.values[np.repeat(mask, self.lengths)],
            self.lengths[mask],
            None if self.present is None else self.present[mask],
            None if self.samples is None else self.samples[mask],
            None if self.raw_text is None else self.raw_text.filter(mask),
        )


def offsets(sizes: np.ndarray) -> np.ndarray:
    """Where things of these sizes begin when they lie end to end, and where the last one ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=edges[1:])
    return edges


def text_bytes(texts: "pa.Array") -> Ragged:
    """The UTF-8 bytes of some strings. A null has no bytes."""
    import pyarrow as pa

    filled = texts.cast(pa.large_string()).fill_null("")
    _, edge_buffer, data = filled.buffers()
    edges = np.frombuffer(edge_buffer, np.int64)[filled.offset :][: len(filled) + 1]
    values = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return Ragged(values, np.diff(edges), texts.is_valid().to_numpy(zero_copy_only=False))


def as_binary(values: np.ndarray, sizes: np.ndarray) -> "pa.Array":
    """Cuts contiguous values into cells of so many bytes, without a copy."""
    import pyarrow as pa

    buffers = map(pa.py_buffer, (offsets(sizes), values.reshape(-1).view(np.uint8)))
    return pa.Array.from_buffers(pa.large_binary(), len(sizes), [None, *buffers])


def hash_text(text: str) -> int:
    """The 64 bits that stand for an id, a group or a string in the index."""
    return xxhash.xxh3_64_intdigest(text.encode())


def hash_texts(texts: "pa.Array | pa.ChunkedArray") -> np.ndarray:
    """The `hash_text` of each string, and 0 for a null."""
    import pyarrow as pa

    cells = texts.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, cells.tolist()), np.uint64, len(cells))
    return hashes * texts.is_valid().to_numpy(zero_copy_only=False)
