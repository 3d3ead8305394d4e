"""The back end `array_record`: a shard's entries in one uncompressed ArrayRecord file."""

from pathlib import Path

import numpy as np

from jaxdata.store.format.framing import Framing

SUFFIX = ".array_record"

_SIGNATURE_BYTES = 40
_CHUNK_HEADER_BYTES = 40
_BLOCK_BYTES = 64 << 10
_BLOCK_HEADER_BYTES = 24


def _header_bytes(sizes: np.ndarray) -> np.ndarray:
    """Each entry is a Riegeli chunk: its header, a byte for no compression, one for the size's size, and the size."""
    varint_bytes = 1 + (sizes >= 1 << 7) + (sizes >= 1 << 14)
    return _CHUNK_HEADER_BYTES + 2 + varint_bytes


FRAMING = Framing(
    first_place=_SIGNATURE_BYTES,
    header_bytes=_header_bytes,
    lead=_BLOCK_HEADER_BYTES,
    stripe=_BLOCK_BYTES - _BLOCK_HEADER_BYTES,
    gap=_BLOCK_HEADER_BYTES,
    file_bytes=(_BLOCK_BYTES - _BLOCK_HEADER_BYTES) << 40,
    keys=lambda name, size: [f"parts/{name}{SUFFIX}"],
)


class ArrayRecordEntries:
    """Writes a shard's entries."""

    def __init__(self, path: Path) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        self._writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")

    def write(self, entries: list[bytes]) -> None:
        write = self._writer.write
        for entry in entries:
            write(entry)

    def close(self) -> None:
        self._writer.close()
