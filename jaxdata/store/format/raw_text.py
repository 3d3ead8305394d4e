"""The text that a field's tokens were made from, kept so that it can be tokenised again or exported.

It is the source's own columns, before any template. Training never reads it, so it is not in the records. Each part has
an Arrow file per text field.
"""

from pathlib import Path

import pyarrow as pa

from jaxdata.store.format.manifest import PartInfo, checksum
from jaxdata.store.io.location import Location


class Writer:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._file = pa.OSFile(str(path), "wb")
        self._writer = pa.ipc.new_file(self._file, schema)
        self.count = 0

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(table)
        self.count += len(table)

    def close(self) -> None:
        self._writer.close()
        self._file.close()


def read_raw_text(location: Location, part: PartInfo, field: str) -> pa.Table | None:
    """A row for each record of the part. None if none was kept, as under format 1."""
    return read_arrow(location, part, part.raw_text[field]) if field in part.raw_text else None


def read_arrow(location: Location, part: PartInfo, key: str) -> pa.Table:
    """One of a part's Arrow files, verified."""
    data = location.read(key)
    if data is None or checksum(data) != part.files[key].checksum:
        raise location.damaged(key, "it is missing" if data is None else "its checksum differs")
    return pa.ipc.open_file(data).read_all()
