"""One snapshot of a dataset, open for reading. Everything above the store reads a dataset through this class."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.fields import Field, Ragged, column_name
from jaxdata.fields.ragged import hash_text
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.framing import PIECE_BYTES, WHOLE_BYTES
from jaxdata.store.format.manifest import REFERENCE_ONLY, Manifest, checksum, read_manifest
from jaxdata.store.format.pages import GROUP_HASH, ID, ID_HASH
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges, Read, offsets, ranges
from jaxdata.store.index.base import Index
from jaxdata.store.index.columns import Column, look_up
from jaxdata.store.index.groups import Groups, Links
from jaxdata.store.index.lookup import LAST_KEY
from jaxdata.store.index.paged import PagedIndex
from jaxdata.store.io.location import Location
from jaxdata.store.reading.reader import GroupReader

if TYPE_CHECKING:
    import tokenizers

_RECORDS_AT_ONCE = 1 << 20


def open_index(location: Location, manifest: Manifest) -> Index:
    if manifest.index is not None:
        return PagedIndex(location, manifest)
    from jaxdata.store.index.whole import WholeIndex  # it loads TensorStore

    return WholeIndex(location, manifest)


class Snapshot:
    """Opening reads the manifest alone. The index is fetched a page at a time, when a record of that page is asked for.

    ```python
    snapshot = Snapshot("data/speech")
    codes = snapshot.read(["codes"], np.array([3, 8]))["codes"]
    ```

    Records are numbered in stored order, and page p holds those from `p * page_size` on. A call fetches all the pages
    that it lacks side by side, so ask for many records at once. Any thread may use a snapshot.
    """

    def __init__(self, path: str | os.PathLike[str], fingerprint: str | None = None) -> None:
        location = Location(path)
        self._open(location, read_manifest(location, fingerprint))

    @classmethod
    def of(cls, location: Location, manifest: Manifest) -> "Snapshot":
        """The snapshot of a manifest that has been read already, or that is not published."""
        snapshot = cls.__new__(cls)
        snapshot._open(location, manifest)
        return snapshot

    def _open(self, location: Location, manifest: Manifest) -> None:
        self.location, self.manifest = location, manifest
        self.fields, self.fingerprint = manifest.fields, manifest.fingerprint
        self.index = index = open_index(location, manifest)
        self.record_count, self.page_size, self.page_count = index.record_count, index.page_size, index.page_count
        self.has_groups = bool(manifest.index.groups) if manifest.index else "group" in manifest.columns
        self._column_groups = {name: group for group in manifest.column_groups for name in group.fields if name}
        self._readers: dict[int, GroupReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.location.url, self.fingerprint)

    def __str__(self) -> str:
        return str(self.location)

    # Fields and their index columns

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise ConfigError(f"{self} has no field {name!r}. {suggest(name, self.fields)}")
        return self.fields[name]

    def column(self, field: str, column: str = "length") -> Column:
        """One of a field's `index_columns`, which gives a value for each record that it is indexed with."""
        return self.index[column_name(self.fields, field, column)]

    def bounds(self, field: str, column: str = "length") -> tuple[Any, Any]:
        """The least and the greatest value of a column, from the manifest."""
        info = self.manifest.columns[column_name(self.fields, field, column)]
        return info.low, info.high

    def page_bounds(self, field: str, column: str, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of a length in each of these pages, from their summaries."""
        return self.index.page_bounds(column_name(self.fields, field, column), np.asarray(pages, np.int64))

    def float_type(self, field: str) -> np.dtype:
        """The narrowest type of float that holds every value of a number field."""
        return self.index.float_type(column_name(self.fields, field, "value"))

    def tokenizer(self, field: str) -> "tokenizers.Tokenizer | None":
        """The dataset's own copy of a field's tokenizer."""
        import tokenizers

        info = self.field(field).tokenizer
        if info is None:
            return None
        text = self.location.read(info.file)
        if text is None:
            raise DataError(f"{self.location / info.file} is missing. Restore it from a copy, or convert again.")
        if (found := checksum(text)) != info.identity:
            raise self.location.damaged(info.file, f"expected tokenizer {info.identity}, found {found}")
        return tokenizers.Tokenizer.from_buffer(text)

    # Splits. None stands for all of them, which leaves out the records that are only references.

    def split_numbers(self, records: np.ndarray) -> np.ndarray:
        """Each record's place in `manifest.splits`, or `REFERENCE_ONLY`."""
        return self.index["split"][records]

    def in_split(self, records: np.ndarray, split: str | None) -> np.ndarray:
        """Whether each of these records is in a split."""
        numbers = self.split_numbers(records)
        return numbers != REFERENCE_ONLY if split is None else numbers == self._number_of(split)

    def count(self, split: str | None) -> int:
        """The number of a split's examples, from the manifest."""
        splits = list(self.manifest.splits.values())
        return self.manifest.count if split is None else splits[self._number_of(split)].count

    def page_counts(self, split: str | None) -> np.ndarray:
        """The number of a split's examples in each page."""
        names = self.manifest.splits if split is None else [split]
        return np.sum([self.index.page_counts(self._number_of(name)) for name in names], axis=0)

    def records_in(self, pages: np.ndarray, split: str | None) -> np.ndarray:
        """A split's records in these pages, page after page."""
        firsts = np.asarray(pages, np.int64) * self.page_size
        records = ranges(firsts, np.minimum(self.record_count - firsts, self.page_size))
        return records if self.count(split) == self.record_count else records[self.in_split(records, split)]

    def scan(self, split: str | None, pages: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """A split's records in all pages or in these, about a million at a time."""
        pages = np.flatnonzero(self.page_counts(split)) if pages is None else pages
        step = -(-_RECORDS_AT_ONCE // self.page_size)
        return (self.records_in(pages[first : first + step], split) for first in range(0, len(pages), step))

    def _number_of(self, split: str) -> int:
        splits = list(self.manifest.splits)
        if split not in splits:
            raise ConfigError(f"{self} has no examples in split {split!r}. {suggest(split, splits)}")
        return splits.index(split)

    # Ids

    def ids(self, records: np.ndarray) -> list[str]:
        """The records' ids, which are in the index."""
        return [each.tobytes().decode() for each in self.index.lists(ID, np.asarray(records, np.int64))]

    def id_hashes(self, records: np.ndarray) -> np.ndarray:
        """The `hash_text` of each record's id, as uint64. `find` is its inverse."""
        return self.index[ID_HASH][records].astype(np.uint64, copy=False)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The record whose id has each `hash_text`, or -1. No two ids of a dataset share a hash."""
        distinct, places = np.unique(np.asarray(hashes, np.uint64), return_inverse=True)
        return self.index.find(distinct)[places]

    def record_of(self, id: str) -> int:
        """The record with this id, or -1."""
        return int(self.find(np.array([hash_text(id)], np.uint64))[0])

    def records_by_id_hash(self) -> Iterator[np.ndarray]:
        """All records in ascending order of their ids' hashes, some at a time. The first are a random sample."""
        return self.index.records_by_id_hash()

    # Groups

    def group_hashes(self, records: np.ndarray) -> np.ndarray:
        """The `hash_text` of each record's group, as uint64, and 0 where it has none."""
        return self.index[GROUP_HASH][records].astype(np.uint64)

    def group_name(self, record: int) -> str:
        """The name of a record's group, for a message. It is read from the record's shard."""
        from jaxdata.store.format.shard_table import read_row

        return read_row(self.location, self.manifest.shards, record)[0]["group"]

    def groups(self, low: int = 0, high: int = LAST_KEY) -> Groups:
        """The groups with hashes from `low` to `high`. Such a range is a random sample, and costs what it holds."""
        return self.index.groups(np.array([low], np.uint64), np.array([high], np.uint64))

    def find_groups(self, hashes: np.ndarray) -> Groups:
        """Those of the groups with these hashes that the dataset has."""
        distinct = np.unique(np.asarray(hashes, np.uint64))
        return self.index.groups(distinct, distinct)

    def group_links(self, pages: np.ndarray) -> Links:
        """Where the groups of these pages go on in other pages."""
        return self.index.group_links(np.unique(np.asarray(pages, np.int64)))

    # Records

    @functools.cached_property
    def shard_starts(self) -> np.ndarray:
        """The first record of each shard, and then the number of records. This reads the lists of shards."""
        return offsets(np.array([shard.count for shard in self.manifest.shards]))

    def reader(self, group: ColumnGroup) -> GroupReader:
        if self.manifest.index_only:
            raise DataError(
                f"The examples of the earlier dataset {self.fingerprint} are gone: {self} was derived from it, and "
                "keeps only its index. Their ids and lengths are still known, so `explain` and `jaxdata plan --step` "
                "work."
            )
        if group.number not in self._readers:
            self._readers.setdefault(group.number, GroupReader(self.location, self.fields, self.index, group))
        return self._readers[group.number]

    def locate(self, wanted: Sequence[FieldRanges]) -> Read:
        """Plans one batched read of stretches of fields. What several stretches share is read once."""
        by_group: dict[int, list[int]] = {}
        for number, each in enumerate(wanted):
            by_group.setdefault(self._column_groups[each.field].number, []).append(number)
        starts: dict[int, np.ndarray] = {}
        size, reads = 0, []
        for numbers in by_group.values():
            reader = self.reader(self._column_groups[wanted[numbers[0]].field])
            read = reader.locate([wanted[number] for number in numbers])
            starts |= {number: size + each for number, each in zip(numbers, read.starts, strict=True)}
            reads.append((read, size))
            # Each group begins at a multiple of eight, whatever the records before it.
            size += read.size + -read.size % 8

        def read_into(buffer: np.ndarray) -> None:
            errors = []
            for read, first in reads:
                try:
                    read.read_into(buffer[first : first + read.size])
                except DamagedRecordsError as error:
                    errors.append(error)
            if errors:
                raise DamagedRecordsError(str(errors[0]), np.unique(np.concatenate([each.records for each in errors])))

        return Read(size, [starts[number] for number in range(len(wanted))], read_into)

    def read(self, fields: Sequence[str], records: np.ndarray) -> dict[str, Ragged]:
        """The whole of some fields that lie in records, as they are stored."""
        located = self.locate([FieldRanges(name, records) for name in fields])
        data, columns = located.read().data, {}
        for name, starts in zip(fields, located.starts, strict=True):
            field, lengths = self.fields[name], look_up(self.column(name), records)
            ends = starts + lengths * field.unit_bytes
            joined = b"".join([data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
            values = np.frombuffer(joined, field.dtype).reshape((-1, field.width) if field.width else -1)
            present = self.column(name, "present")[records] != 0 if field.optional else np.ones(len(records), bool)
            samples = look_up(self.column(name, "samples"), records) if field.is_waveform else None
            columns[name] = Ragged(values, lengths, present, samples)
        return columns

    def record_digests(self, field: str, records: np.ndarray) -> np.ndarray:
        """A uint64 for each record of the column group that holds a field, which is equal for equal bytes."""
        group = self._column_groups[field]
        rows = self.index.positions(group)[0].take(records)
        digests, long = rows["digest"].copy(), np.flatnonzero(rows["size"] > WHOLE_BYTES)
        pieces = self.index.lists(group.column("entry_digest"), records[long])
        digests[long] = [int(checksum(each.tobytes())[:16], 16) for each in pieces]
        return digests

    def mean_bytes(self, fields: Sequence[str]) -> float:
        """What these fields take in an example, on average."""
        splits = self.manifest.splits.values()
        totals = [split.lengths[name] * self.fields[name].unit_bytes for name in fields for split in splits]
        return sum(totals) / self.manifest.count

    def bytes_per_record(self, fields: Sequence[str], most_units: int) -> float:
        """About the buffer that one record takes when up to `most_units` of each of these fields are read."""
        size = 0.0
        for group in {self._column_groups[name] for name in fields}:
            names = [name for name in group.fields if name is not None]
            row = most_units * max(self.fields[name].unit_bytes for name in names)
            mean = self.mean_bytes(names)
            size += mean if mean <= WHOLE_BYTES else min(mean, row + PIECE_BYTES)
        return size
