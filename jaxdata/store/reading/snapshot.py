"""One snapshot of a dataset, open for reading."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdata.errors import ConfigError, DataError, suggest
from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.examples import Ragged
from jaxdata.store.format.framing import PIECE_BYTES, WHOLE_BYTES
from jaxdata.store.format.manifest import REFERENCE_ONLY, Manifest, checksum, digest, read_manifest
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges, Read, ranges
from jaxdata.store.index.columns import Index, hash_text, look_up
from jaxdata.store.index.groups import Groups, Links, groups_among, links_among
from jaxdata.store.io.location import Location
from jaxdata.store.reading.reader import GroupReader

if TYPE_CHECKING:
    import tokenizers

REFERENCE_GROUPS = "reference.group_hash"
"""The index column with the groups of records that are only references, which are no group's members."""


class Snapshot:
    """Opening reads the manifest alone. Records are numbered in stored order.

    snapshot = Snapshot("data/speech")
    codes = snapshot.read(["codes"], np.array([3, 8]))["codes"]
    """

    def __init__(self, path: str | os.PathLike[str], fingerprint: str | None = None) -> None:
        location = Location(path)
        self._open(location, read_manifest(location, fingerprint), keep=True)

    @classmethod
    def for_one_pass(cls, location: Location, manifest: Manifest) -> "Snapshot":
        """A snapshot that keeps no index column in memory or in the cache."""
        snapshot = cls.__new__(cls)
        snapshot._open(location, manifest, keep=False)
        return snapshot

    def _open(self, location: Location, manifest: Manifest, keep: bool) -> None:
        self.location, self.manifest = location, manifest
        self.fields, self.fingerprint = manifest.fields, manifest.fingerprint
        self.index = Index(location, manifest.columns, keep)
        self.record_count = manifest.columns["split"].count
        self.page_size = int(os.environ.get("JAXDATA_PAGE_SIZE") or 16384)
        self.page_count = -(-self.record_count // self.page_size)
        self.has_groups = "group" in manifest.columns
        self._column_groups = {name: group for group in manifest.column_groups for name in group.fields if name}
        self._readers: dict[int, GroupReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.location.url, self.fingerprint)

    def __str__(self) -> str:
        return str(self.location)

    def reader(self, group: ColumnGroup) -> GroupReader:
        if group.number not in self._readers:
            self._require_examples()
            self._readers.setdefault(group.number, GroupReader(self.location, self.manifest, self.index, group))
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

    def _require_examples(self) -> None:
        if self.manifest.index_only:
            raise DataError(
                f"The examples of the earlier dataset {self.fingerprint} are gone: {self} was derived from it, and "
                "keeps only its index. Their ids and lengths are still known, so `explain` and `jaxdata plan --step` "
                "work."
            )

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise ConfigError(f"{self} has no field {name!r}. {suggest(name, self.fields)}")
        return self.fields[name]

    def column(self, field: str, aspect: str = "length") -> np.ndarray:
        """A field's `length`, `present`, `value`, `hash`, `changes` or `coarse_changes`, per record."""
        return self.index[column_name(self.fields, field, aspect)]

    def bounds(self, field: str, aspect: str = "length") -> tuple[Any, Any]:
        """The least and greatest value of a column, from the manifest."""
        info = self.manifest.columns[column_name(self.fields, field, aspect)]
        return info.low, info.high

    def split_numbers(self, records: np.ndarray) -> np.ndarray:
        return self.index["split"][records]

    def _in_split(self, numbers: np.ndarray, split: str | None) -> np.ndarray:
        splits = list(self.manifest.splits)
        if split is not None and split not in splits:
            raise ConfigError(f"{self} has no examples in split {split!r}. {suggest(split, splits)}")
        return numbers != REFERENCE_ONLY if split is None else numbers == splits.index(split)

    def page_counts(self, split: str | None) -> np.ndarray:
        firsts = np.arange(self.page_count) * self.page_size
        return np.add.reduceat(self._in_split(self.index["split"], split), firsts, dtype=np.int64)

    def records_in(self, pages: np.ndarray, split: str | None) -> np.ndarray:
        firsts = np.asarray(pages, np.int64) * self.page_size
        records = ranges(firsts, np.minimum(self.record_count - firsts, self.page_size))
        return records[self._in_split(self.split_numbers(records), split)]

    def page_bounds(self, field: str, column: str, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, firsts = self.column(field, column), np.arange(self.page_count) * self.page_size
        return np.minimum.reduceat(values, firsts)[pages], np.maximum.reduceat(values, firsts)[pages]

    def float_type(self, field: str) -> np.dtype:
        values = self.column(field, "value")
        with np.errstate(over="ignore"):
            return next(np.dtype(each) for each in ("f2", "f4", "f8") if (values.astype(each) == values).all())

    def groups(self, low: int = 0, high: int = 2**64 - 1) -> Groups:
        chosen = (self._groups.hash >= np.uint64(low)) & (self._groups.hash <= np.uint64(high))
        return Groups(*(each[chosen] for each in self._groups))

    def find_groups(self, hashes: np.ndarray) -> Groups:
        chosen = np.isin(self._groups.hash, hashes)
        return Groups(*(each[chosen] for each in self._groups))

    def group_links(self, pages: np.ndarray) -> Links:
        links = links_among(self._groups, self.page_size)
        return Links(*(each[np.isin(links.page, pages)] for each in links))

    @functools.cached_property
    def _groups(self) -> Groups:
        splits = self.index["split"]
        hashes = self.group_hashes(np.arange(self.record_count)) * (splits != REFERENCE_ONLY)
        return groups_among(hashes, splits, 0, self.page_size)

    def group_name(self, record: int) -> str:
        from jaxdata.store.format.shard_table import read_row

        return read_row(self.location, self.manifest.shards, record)[0]["group"]

    def members(self, split: str | None) -> np.ndarray | None:
        """The ascending record numbers of a split, or of all examples. None stands for every record."""
        splits = list(self.manifest.splits)
        if split is not None and split not in splits:
            raise ConfigError(f"{self} has no examples in split {split!r}. {suggest(split, splits)}")
        name = "members" if split is None else f"members{splits.index(split)}"
        return self.index[name] if name in self.index.columns else None

    def ids(self, records: np.ndarray) -> list[str]:
        """From the index: no payload is read."""
        records = np.asarray(records, np.int64)
        edges = self.index.take("id.offset", np.concatenate([records, records + 1])).astype(np.int64)
        first, sizes = edges[: len(records)], edges[len(records) :] - edges[: len(records)]
        text = self.index.take("id.bytes", ranges(first, sizes)).tobytes()
        ends = np.cumsum(sizes).tolist()
        return [text[end - size : end].decode() for end, size in zip(ends, sizes.tolist(), strict=True)]

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The record whose id has each `hash_text`, or -1. No two ids of a dataset share a hash."""
        known = self.index["id.sorted_hash"]
        order, at = np.argsort(hashes), np.empty(len(hashes), np.int64)
        # In ascending order, the searches share their way through memory.
        at[order] = np.minimum(np.searchsorted(known, hashes[order].astype(known.dtype)), len(known) - 1)
        return np.where(known[at] == hashes, self.index["id.hash_order"][at].astype(np.int64), -1)

    def id_hashes(self, records: np.ndarray) -> np.ndarray:
        """The `hash_text` of each record's id, as uint64. `find` is its inverse."""
        return self._id_hashes[records]

    @functools.cached_property
    def _id_hashes(self) -> np.ndarray:
        def in_stored_order() -> Iterator[np.ndarray]:
            hashes = np.empty(self.record_count, np.uint64)
            hashes[self.index["id.hash_order"]] = self.index["id.sorted_hash"]
            yield hashes

        key = digest([self.index.columns[name].checksum for name in ("id.sorted_hash", "id.hash_order")])
        return self.index.derived(key, self.record_count, np.uint64, in_stored_order)

    def group_hashes(self, records: np.ndarray) -> np.ndarray:
        """The `hash_text` of each record's group, as uint64, and 0 where it has none."""
        hashes = self._reference_groups[records].astype(np.uint64)
        if "group" in self.index.columns:
            hashes |= self._hash_of_each_group[self.index["group"][records]]
        return hashes

    @functools.cached_property
    def _hash_of_each_group(self) -> np.ndarray:
        return np.append(self.index["group.hash"].astype(np.uint64), np.uint64(0))

    @functools.cached_property
    def _reference_groups(self) -> np.ndarray:
        if REFERENCE_GROUPS in self.index.columns:
            return self.index[REFERENCE_GROUPS]
        if self.record_count == self.manifest.count:
            return np.broadcast_to(np.uint64(0), self.record_count)

        # Format 1 has them in the shards' tables alone.
        def from_tables() -> Iterator[np.ndarray]:
            from jaxdata.store.format.shard_table import hash_texts, read_table

            for shard in self.manifest.shards:
                table = read_table(self.location, shard)
                yield hash_texts(table["group"]) * table["split"].is_null().to_numpy()

        key = digest([REFERENCE_GROUPS, [shard.name for shard in self.manifest.shards]])
        return self.index.derived(key, self.record_count, np.uint64, from_tables)

    def record_of(self, id: str) -> int:
        """The record with this id, or -1."""
        return int(self.find(np.array([hash_text(id)], np.uint64))[0])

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
