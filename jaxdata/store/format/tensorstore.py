"""The back end `tensorstore`: a part's entries end to end, in an uncompressed zarr3 array of 16 KiB rows.

TensorStore writes a shard's rows in their order, each followed by its crc32c, and then the shard's index.
"""

from pathlib import Path

import numpy as np

from jaxdata.store.format import zarr
from jaxdata.store.format.framing import Framing
from jaxdata.store.io.location import Location

SUFFIX = ".zarr"

_ROW_BYTES = 16 << 10
_CRC_BYTES = 4
_ROWS_PER_SHARD = 4096
_SHARD_BYTES = _ROW_BYTES * _ROWS_PER_SHARD

FRAMING = Framing(
    first_place=0,
    header_bytes=np.zeros_like,
    lead=0,
    run=_ROW_BYTES,
    gap=_CRC_BYTES,
    file_bytes=_SHARD_BYTES,
    keys=lambda name, size: [f"parts/{name}{SUFFIX}/c/{shard}/0" for shard in range(-(-size // _SHARD_BYTES))],
)


class Writer:
    """Spools the entries to a file, since an array's shape must be known before it is written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._spool = path.with_suffix(".spool")
        self._spool.touch()

    def write(self, entries: list[bytes]) -> None:
        with self._spool.open("ab", 1 << 18) as file:
            file.writelines(entries)

    def close(self) -> None:
        rows = -(-self._spool.stat().st_size // _ROW_BYTES)
        metadata = zarr.metadata([rows, _ROW_BYTES], "uint8", 1, _ROWS_PER_SHARD, compress=False)
        array = zarr.create(Location(self._path.parent), self._path.name, metadata, durable=False)
        with self._spool.open("rb") as file:
            for first in range(0, rows, _ROWS_PER_SHARD):
                shard = np.zeros((min(_ROWS_PER_SHARD, rows - first), _ROW_BYTES), np.uint8)
                file.readinto(shard.data)
                array[first : first + len(shard)].write(shard).result()
        self._spool.unlink()
