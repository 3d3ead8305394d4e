"""The back end `tensorstore`: a shard's entries end to end, in an uncompressed zarr3 array of 16 KiB rows.

TensorStore puts 4,096 rows into a file, in their order and each followed by its crc32c, and then the file's index.
"""

from pathlib import Path

import numpy as np

from jaxdata.store.format.framing import Framing
from jaxdata.store.io.location import Location

SUFFIX = ".zarr"

_ROW_BYTES = 16 << 10
_CRC_BYTES = 4
_ROWS_PER_FILE = 4096
_FILE_BYTES = _ROW_BYTES * _ROWS_PER_FILE

FRAMING = Framing(
    first_place=0,
    header_bytes=np.zeros_like,
    lead=0,
    stripe=_ROW_BYTES,
    gap=_CRC_BYTES,
    file_bytes=_FILE_BYTES,
    keys=lambda name, size: [f"parts/{name}{SUFFIX}/c/{file}/0" for file in range(-(-size // _FILE_BYTES))],
)


class ZarrEntries:
    """Writes a shard's entries. It spools them first, since an array's shape must be known before it is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spool = path.with_suffix(".spool")
        self._spool.touch()

    def write(self, entries: list[bytes]) -> None:
        with self._spool.open("ab", 1 << 18) as file:
            file.writelines(entries)

    def close(self) -> None:
        from jaxdata.store.format import zarr  # it loads TensorStore, which reading does without

        rows = -(-self._spool.stat().st_size // _ROW_BYTES)
        metadata = zarr.metadata([rows, _ROW_BYTES], "uint8", 1, _ROWS_PER_FILE, compress=False)
        array = zarr.create(Location(self._path.parent), self._path.name, metadata, durable=False)
        with self._spool.open("rb") as file:
            for first in range(0, rows, _ROWS_PER_FILE):
                some = np.zeros((min(_ROWS_PER_FILE, rows - first), _ROW_BYTES), np.uint8)
                file.readinto(some.data)
                array[first : first + len(some)].write(some).result()
        self._spool.unlink()
