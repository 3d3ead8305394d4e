"""The text that a field's tokens were made from, kept so that it can be tokenised again or exported.

It is the source's own columns, before any template. Training never reads it, so it is not in the records. Each shard
has an Arrow file for each text field. From format 3 on it is compressed with zstd, which Arrow undoes as it reads.
"""

from pathlib import Path

import pyarrow as pa

from jaxdata.store.format.manifest import ShardInfo, checksum
from jaxdata.store.io.location import Location


class Writer:
    """Writes one field's raw text for a shard, a batch at a time."""

    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._file = pa.OSFile(str(path), "wb")
        # A higher level would take longer than tokenising does.
        options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", compression_level=1), use_threads=False)
        self._writer = pa.ipc.new_file(self._file, schema, options=options)
        self.count = 0

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(table)
        self.count += len(table)

    def close(self) -> None:
        self._writer.close()
        self._file.close()


def read_raw_text(location: Location, shard: ShardInfo, field: str) -> pa.Table | None:
    """A row for each record of the shard. None if none was kept, as under format 1 or with `raw_text: false`."""
    return read_arrow(location, shard, shard.raw_text[field]) if field in shard.raw_text else None


def read_arrow(location: Location, shard: ShardInfo, key: str) -> pa.Table:
    """One of a shard's Arrow files, verified."""
    data = location.read(key)
    if data is None or checksum(data) != shard.files[key].checksum:
        raise location.damaged(key, "it is missing" if data is None else "its checksum differs")
    return pa.ipc.open_file(data).read_all()
