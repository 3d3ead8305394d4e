"""Reads the records of one column group by position, and checks each against its digest."""

import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jaxdata.fields import Field, column_name
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.framing import PIECE_BYTES, WHOLE_BYTES, Extents, extra_pieces
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges, Read, offsets, ranges
from jaxdata.store.index.base import Index
from jaxdata.store.index.columns import look_up
from jaxdata.store.index.positions import POSITION
from jaxdata.store.io.location import Location
from jaxdata.store.reading.local_files import LocalFiles
from jaxdata.store.reading.remote_files import RemoteFiles

_unpack_position = struct.Struct("=qqqQ").unpack_from
_PIECES_AT_ONCE = 1024


class _Entries(NamedTuple):
    """What a read fetches and checks, in stored order. An entry is a short record, or a piece of a long one."""

    record: np.ndarray
    first_file: np.ndarray
    place: np.ndarray
    size: np.ndarray
    digest: np.ndarray

    def take(self, chosen: np.ndarray | slice) -> "_Entries":
        return _Entries(*(column[chosen] for column in self))


class GroupReader:
    """Any thread may use it. For a dataset in a folder, a forked process may too."""

    def __init__(self, location: Location, fields: dict[str, Field], index: Index, group: ColumnGroup) -> None:
        self._location, self._group, self._fields, self._index = location, group, fields, index
        self._positions, self._table = index.positions(group)
        self._framing, self._has_pieces = self._table.framing, index.has_pieces(group)
        self._local = None if location.folder is None else LocalFiles(location, self._table)
        self._files = self._local or RemoteFiles(location, self._table.keys)
        self._learnt: dict[int, np.ndarray] = {}
        """By record, the digests of the pieces that format 1 did not store."""

    def locate(self, wanted: Sequence[FieldRanges]) -> Read:
        """Plans the read of stretches of this group's fields."""
        begins = [self._begin(each) for each in wanted]
        if self._has_pieces:
            return self._locate_pieces(wanted, begins)
        distinct = {id(each.records): each.records for each in wanted}
        records, where = np.unique(np.concatenate(list(distinct.values())), return_inverse=True)
        rows = self._positions.take(records)
        edges = offsets(rows["size"])
        record_starts = dict(zip(distinct, _split(edges[where], list(distinct.values())), strict=True))
        starts = [record_starts[id(each.records)] + begin for each, begin in zip(wanted, begins, strict=True)]
        entries = _Entries(records, rows["first_file"], rows["place"], rows["size"], rows["digest"])
        return Read(edges.item(-1), starts, functools.partial(self._read, entries))

    def record_reader(self, first: int, end: int) -> Callable[[int], bytes]:
        """A function that reads one of the records from `first` up to `end`, which it counts from `first`.

        For a short record in a local file, it takes a system call and a digest, and little else. All other cases,
        and every failure, go the way of a batched read.
        """
        local, table = self._local, self._positions[first:end].view(np.uint8).data
        if local is None:
            return lambda row: self._read_record(first + row)
        lead, stripe, gap, file_bytes = (
            self._framing.lead,
            self._framing.stripe,
            self._framing.gap,
            self._framing.file_bytes,
        )
        kept, row_bytes, pread, digest_of = local.kept, POSITION.itemsize, os.pread, xxhash.xxh3_64_intdigest

        def read_record(row: int) -> bytes:
            file, place, size, digest = _unpack_position(table, row * row_bytes)
            if not size:
                return b""
            if place >= file_bytes:
                file, place = file + place // file_bytes, place % file_bytes
            if size > WHOLE_BYTES or (descriptor := kept.get(file) or local.keep_open(file)) is None:
                return self._read_record(first + row)
            position, first_stripe = lead + place + place // stripe * gap, stripe - place % stripe
            try:
                if size <= first_stripe:
                    data = pread(descriptor, size, position)
                else:
                    data = pread(descriptor, size + ((size - first_stripe - 1) // stripe + 1) * gap, position)
                    later_stripes = [
                        data[at : at + stripe] for at in range(first_stripe + gap, len(data), stripe + gap)
                    ]
                    data = b"".join([data[:first_stripe], *later_stripes])
            except OSError:
                return self._read_record(first + row)
            return data if digest_of(data) == digest else self._read_record(first + row)

        return read_record

    def _read_record(self, record: int) -> bytes:
        entries, pieces = self._entries_of(record)
        buffer = np.empty(entries.size.sum(), np.uint8)
        self._read_pieces(entries, pieces, buffer)
        return buffer.tobytes()

    def _begin(self, wanted: FieldRanges) -> np.ndarray:
        """The byte of its record at which each stretch begins."""
        records = wanted.records
        begin = self._group.bytes_before(
            wanted.field, self._fields, lambda name: look_up(self._index[name], records), len(records)
        )
        return begin if wanted.first is None else begin + wanted.first * self._fields[wanted.field].unit_bytes

    def _stretch_bytes(self, wanted: FieldRanges) -> np.ndarray:
        count = wanted.count
        if count is None:
            lengths = look_up(self._index[column_name(self._fields, wanted.field, "length")], wanted.records)
            count = lengths if wanted.first is None else lengths - wanted.first
        return count * self._fields[wanted.field].unit_bytes

    def _locate_pieces(self, wanted: Sequence[FieldRanges], begins: list[np.ndarray]) -> Read:
        """Of a long record, only the pieces that hold a wanted byte are read."""
        records, owners = np.unique(np.concatenate([each.records for each in wanted]), return_inverse=True)
        rows, sizes = self._positions.take(records), np.concatenate([self._stretch_bytes(each) for each in wanted])
        # The entries of these records are numbered from 0.
        first_entries = offsets(extra_pieces(rows["size"]) + 1)
        piece_bytes = np.where(rows["size"][owners] > WHOLE_BYTES, PIECE_BYTES, WHOLE_BYTES)
        skipped, inside = np.divmod(np.concatenate(begins), piece_bytes)
        first = first_entries[owners] + skipped
        numbers = np.unique(ranges(first, np.where(sizes > 0, (inside + sizes - 1) // piece_bytes + 1, 0)))

        owners = np.searchsorted(first_entries, numbers, "right") - 1
        entries, pieces = self._entries(records[owners], rows[owners], numbers - first_entries[owners])
        edges = offsets(entries.size)
        starts = np.where(sizes > 0, edges[np.searchsorted(numbers, first)] + inside, 0)
        return Read(edges.item(-1), _split(starts, begins), functools.partial(self._read_pieces, entries, pieces))

    def _entries(self, records: np.ndarray, rows: np.ndarray, pieces: np.ndarray) -> tuple[_Entries, np.ndarray]:
        """These pieces of these records, and each one's number in its record, or -1 where the record is short."""
        shifts, sizes = self._framing.pieces(rows["size"], pieces)
        entries = _Entries(records, rows["first_file"], rows["place"] + shifts, sizes, rows["digest"])
        return entries, np.where(rows["size"] > WHOLE_BYTES, pieces, -1)

    def _entries_of(self, record: int) -> tuple[_Entries, np.ndarray]:
        count = extra_pieces(self._positions.take(np.array([record]))["size"]).item() + 1
        records = np.full(count, record)
        return self._entries(records, self._positions.take(records), np.arange(count))

    def _read_pieces(self, entries: _Entries, pieces: np.ndarray, buffer: np.ndarray) -> None:
        """Gives the pieces of long records their own digests, and reads."""
        digests, of_long = entries.digest.copy(), np.flatnonzero(pieces >= 0)
        if len(of_long):
            records, owners = np.unique(entries.record[of_long], return_inverse=True)
            stored = self._index.lists(self._group.column("entry_digest"), records)
            known = [each if each[-1] else self._learn(record) for record, each in zip(records, stored, strict=True)]
            firsts = offsets(np.array(list(map(len, known))))
            digests[of_long] = np.concatenate(known)[firsts[owners] + pieces[of_long]]
        self._read(entries._replace(digest=digests), buffer)

    def _learn(self, record: int) -> np.ndarray:
        """The digests of the pieces of a long record of format 1, for which it is read whole and checked, once.

        For a damaged record they are all 0, so that each piece fails.
        """
        if record in self._learnt:
            return self._learnt[record]
        entries, _ = self._entries_of(record)
        for _attempt in range(2):
            hasher, digests = xxhash.xxh3_64(), []
            for first in range(0, len(entries.size), _PIECES_AT_ONCE):
                extents = self._extents(entries.take(slice(first, first + _PIECES_AT_ONCE)))
                buffer = np.zeros(extents.sizes.sum(), np.uint8)
                digests.append(self._files.read(extents, buffer))
                hasher.update(buffer.data)
            if hasher.intdigest() == entries.digest[0]:
                return self._learnt.setdefault(record, np.concatenate(digests))
            self._recover(entries)
        return np.zeros_like(entries.digest)

    def _read(self, entries: _Entries, buffer: np.ndarray) -> None:
        extents = self._extents(entries)
        # The kernels write to a bare address.
        assert buffer.nbytes == extents.sizes.sum() and buffer.flags.c_contiguous and buffer.flags.writeable
        for _attempt in range(2):
            wrong = np.flatnonzero(self._files.read(extents, buffer) != entries.digest)
            if not len(wrong):
                return
            self._recover(entries.take(wrong))
        _, files, positions, _ = self._extents(entries.take(wrong[:1]))
        keys = " or ".join(self._table.keys[file] for file in np.unique(files).tolist())
        error = self._location.damaged(keys, f"the record at byte {positions[:1].sum()} does not match its digest")
        raise DamagedRecordsError(str(error), np.unique(entries.record[wrong]))

    def _extents(self, entries: _Entries) -> Extents:
        return self._framing.extents(entries.first_file, entries.place, entries.size)

    def _recover(self, entries: _Entries) -> None:
        _, files, positions, sizes = self._extents(entries)
        for extent in np.unique(files, return_index=True)[1].tolist():
            self._files.recover(files.item(extent), positions.item(extent), sizes.item(extent))


def _split(values: np.ndarray, like: list[np.ndarray]) -> list[np.ndarray]:
    """Cuts an array into arrays as long as those of `like`."""
    pieces, first = [], 0
    for each in like:
        pieces.append(values[first : first + len(each)])
        first += len(each)
    return pieces
