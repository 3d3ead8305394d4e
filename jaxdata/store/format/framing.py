"""Where the bytes of a record lie in a back end's files, so that they can be read by position.

An *entry* is what is read and checked as one: a record, or a 16 KiB piece of a record above 64 KiB. The pieces let a
crop or a stream row read a little of a long record. A shard's entries lie end to end, each behind its header, and a
*place* counts bytes in that sequence. A file holds it in *stripes* of one size, with bytes of its own between them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxdata.store.format.records import ranges

WHOLE_BYTES = 64 << 10
PIECE_BYTES = 16 << 10


def extra_pieces(sizes: np.ndarray) -> np.ndarray:
    """How many entries each record takes beyond its first."""
    return np.where(sizes > WHOLE_BYTES, (sizes - 1) // PIECE_BYTES, 0)


def first_entry_sizes(sizes: np.ndarray) -> np.ndarray:
    """The size of the first entry of each record."""
    return np.where(sizes > WHOLE_BYTES, PIECE_BYTES, sizes)


def split_into_entries(record: bytes) -> list[bytes]:
    if len(record) <= WHOLE_BYTES:
        return [record]
    return [record[first : first + PIECE_BYTES] for first in range(0, len(record), PIECE_BYTES)]


class Extents(NamedTuple):
    """The uninterrupted stretches of files that some entries consist of, in order."""

    per_entry: np.ndarray
    files: np.ndarray
    positions: np.ndarray
    sizes: np.ndarray


class Framing(NamedTuple):
    """The byte layout of one back end."""

    first_place: int
    """The place of the first entry's header."""
    header_bytes: Callable[[np.ndarray], np.ndarray]
    """Gives the size of the header of each entry of these sizes."""
    lead: int
    """The bytes of a file before its first stripe."""
    stripe: int
    """The bytes of a stripe."""
    gap: int
    """The bytes between two stripes."""
    file_bytes: int
    """The places in one file, a multiple of `stripe`."""
    keys: Callable[[str, int], list[str]]
    """Gives the files of the records with this name and size."""

    def stored_sizes(self, sizes: np.ndarray) -> np.ndarray:
        """The places that records of these sizes take, with the headers of all their entries."""
        extra = extra_pieces(sizes)
        return sizes + extra * self._piece_header + self.header_bytes(sizes - extra * PIECE_BYTES)

    def pieces(self, sizes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one entry of each record of these sizes: how many places it lies after the first, and its size."""
        piece_sizes = np.where(sizes > WHOLE_BYTES, np.minimum(sizes - numbers * PIECE_BYTES, PIECE_BYTES), sizes)
        own_header = self.header_bytes(piece_sizes) - self.header_bytes(first_entry_sizes(sizes))
        return numbers * (PIECE_BYTES + self._piece_header) + own_header, piece_sizes

    @property
    def _piece_header(self) -> int:
        return int(self.header_bytes(np.array(PIECE_BYTES)))

    def extents(self, first_files: np.ndarray, places: np.ndarray, sizes: np.ndarray) -> Extents:
        """The extents of entries at these places, in the shards whose files are numbered from `first_files`."""
        ends = places + sizes
        first_stripes = places // self.stripe
        per_entry = (ends - 1) // self.stripe + 1 - first_stripes
        per_entry[sizes == 0] = 0
        entries = np.repeat(np.arange(len(places)), per_entry)
        stripe_places = ranges(first_stripes, per_entry) * self.stripe
        begins = np.maximum(places[entries], stripe_places)
        sizes = np.minimum(ends[entries], stripe_places + self.stripe) - begins
        files, begins = np.divmod(begins, self.file_bytes)
        positions = self.lead + begins + begins // self.stripe * self.gap
        return Extents(per_entry, first_files[entries] + files, positions, sizes)
