"""How format 3 stores the pages of its index.

A *page* holds the index rows of a fixed number of consecutive records. Its columns are stored in *sections*, so that
a reader fetches only what it needs: planning reads the section `lengths`, and only the host that reads a record fetches
its position. A section is a compressed Arrow stream.

A *volume* is about a million records' pages. It has one file for each section, with that section of all its pages end
to end, and a JSON file that says where each page's sections are and summarises the page.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pydantic

from jaxdata.errors import ConfigError
from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.index_files import CheckedBytes, IndexFile, read_checked
from jaxdata.store.io.location import Location

PAGE_SIZE = 1 << 14
VOLUME_SIZE = 1 << 20

ID, ID_HASH, GROUP_HASH = "id", "id.hash", "group.name_hash"
LENGTHS, DIGESTS = "lengths", "digests"


def default_page_size() -> int:
    """The records in a page of a new dataset. `JAXDATA_PAGE_SIZE` lets a test cross many pages with few records."""
    text = os.environ.get("JAXDATA_PAGE_SIZE") or str(PAGE_SIZE)
    if not text.isdecimal() or not 0 < int(text) <= VOLUME_SIZE:
        raise ConfigError(f"JAXDATA_PAGE_SIZE: expected a number of records from 1 to {VOLUME_SIZE}, found {text!r}.")
    return int(text)


def sections_of_columns(fields: Mapping[str, Field], groups: Iterable[ColumnGroup]) -> dict[str, str]:
    """The section of each column of an index."""
    sections = {"split": LENGTHS, GROUP_HASH: LENGTHS, ID: "ids", ID_HASH: "id_hashes", "digest": DIGESTS}
    for number, (name, field) in enumerate(fields.items()):
        for column in field.index_columns:
            holds_values = not field.in_record or column == field.key_column
            section = DIGESTS if column == "digest" else f"field{number}" if holds_values else LENGTHS
            sections[column_name(fields, name, column)] = section
    for group in groups:
        sections |= dict.fromkeys([group.column("entry_digest"), *group.unused_columns], group.section)
    return sections


def is_planned_with(section: str) -> bool:
    """Whether a plan can need this section. The others follow from the records, so an ancestor's index drops them."""
    return section != DIGESTS and not section.startswith("records")


class Lists(NamedTuple):
    """A column with several values for each record. Those of row i are `values[edges[i] : edges[i + 1]]`."""

    values: np.ndarray
    edges: np.ndarray

    def rows(self, first: int, end: int) -> "Lists":
        """These rows alone, with edges from 0."""
        edges = self.edges[first : end + 1].astype(np.int64)
        return Lists(self.values[edges[0] : edges[-1]], edges - edges[0])

    @classmethod
    def joined(cls, pieces: Sequence["Lists"]) -> "Lists":
        """Joins lists whose edges begin at 0."""
        lengths = [np.zeros(1, np.int64), *(np.diff(piece.edges) for piece in pieces)]
        return cls(np.concatenate([piece.values for piece in pieces]), np.cumsum(np.concatenate(lengths)))


class PageSection(NamedTuple):
    columns: dict[str, np.ndarray]
    lists: dict[str, Lists]
    note: bytes = b""
    """For the positions of records, the shards that hold them."""

    @property
    def nbytes(self) -> int:
        arrays = [*self.columns.values(), *(array for each in self.lists.values() for array in each)]
        return sum(array.nbytes for array in arrays) + len(self.note)

    def encode(self) -> bytes:
        arrays = {name: _to_arrow(values) for name, values in self.columns.items()}
        for name, (values, edges) in self.lists.items():
            arrays[name] = pa.LargeListArray.from_arrays(_to_arrow(edges), _to_arrow(values))
        batch, sink = pa.record_batch(arrays, metadata={"note": self.note}), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return bytes(sink.getvalue())

    @classmethod
    def decode(cls, data: memoryview) -> "PageSection":
        # Arrow's threads do not survive a fork.
        batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
        section = cls({}, {}, batch.schema.metadata[b"note"])
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if pa.types.is_large_list(array.type):
                section.lists[name] = Lists(_to_numpy(array.values), _to_numpy(array.offsets))
            else:
                section.columns[name] = _to_numpy(array)
        return section


# Arrow's own conversions import pandas where it is installed, which takes longer than opening a dataset.
def _to_arrow(values: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def _to_numpy(array: pa.Array) -> np.ndarray:
    kind = "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    return np.frombuffer(array.buffers()[1] or b"", f"<{kind}{array.type.byte_width}", len(array))


class PageInfo(pydantic.BaseModel, frozen=True, defer_build=True):
    sections: dict[str, tuple[int, int, int, str]]
    """For each section: the number of its file among the volume's, its first byte, its size and its checksum."""
    bounds: dict[str, tuple[int, int]]
    """The least and the greatest value of each length."""


class Volume(pydantic.BaseModel, frozen=True, defer_build=True):
    files: tuple[IndexFile, ...]
    pages: tuple[PageInfo, ...]

    def section(self, page: int, section: str) -> CheckedBytes:
        file, start, size, checksum = self.pages[page].sections[section]
        return CheckedBytes(self.files[file].key, start, size, checksum)

    def files_planned_with(self) -> set[IndexFile]:
        sections = (each for page in self.pages for each in page.sections.items())
        return {self.files[place[0]] for name, place in sections if is_planned_with(name)}


def read_volumes(location: Location, files: Sequence[IndexFile]) -> list[Volume]:
    return [Volume.model_validate_json(bytes(text)) for text in read_checked(location, [each.whole for each in files])]
