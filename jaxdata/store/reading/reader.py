"""Reads the records of one column group by position, and checks each against its digest."""

import functools
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from jaxdata.fields import column_name
from jaxdata.store.format.back_ends import BACK_ENDS
from jaxdata.store.format.column_groups import ColumnGroup, padded
from jaxdata.store.format.framing import PIECE_BYTES, WHOLE_BYTES, Extents, Framing
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.records import DamagedRecordsError, FieldRanges, Read, offsets, ranges
from jaxdata.store.index.columns import Index, look_up
from jaxdata.store.index.entries import ENTRY, entry_table
from jaxdata.store.io.location import Location
from jaxdata.store.reading.local_files import LocalFiles
from jaxdata.store.reading.remote_files import RemoteFiles

_unpack_entry = struct.Struct("=IIqQ").unpack_from
_PIECES_AT_ONCE = 1024


class GroupReader:
    """Thread-safe. In a folder it also works in a forked process."""

    def __init__(self, location: Location, manifest: Manifest, index: Index, group: ColumnGroup) -> None:
        self._location, self._group, self._fields, self._index = location, group, manifest.fields, index
        self._framing: Framing = BACK_ENDS[manifest.store].FRAMING
        self._keys: list[str] = []
        file_sizes, first_files = [], []
        for shard in manifest.shards:
            keys = self._framing.keys(*shard.records[group.number])
            first_files.append(len(self._keys))
            self._keys += keys
            file_sizes += [shard.files[key].size for key in keys]
        self._local = None if location.folder is None else LocalFiles(location, self._keys, file_sizes)
        self._files = self._local or RemoteFiles(location, self._keys)

        counts = [shard.count for shard in manifest.shards]
        self._table = entry_table(index, group, self._framing, counts, np.array(first_files))
        self._table_bytes = self._table.view(np.uint8).data
        self._extra = index[group.column("extra_pieces")]
        self._has_pieces = bool(self._extra[-1])
        self._learnt = np.zeros(len(self._table) if self._has_pieces else 0, np.uint64)
        """The digests of pieces that format 1 did not store. Its memory is taken only where it is written."""

    def lengths(self, place: int) -> tuple[np.ndarray, int]:
        """For the field at this place in a record: its length in each record, and the bytes of one of its units."""
        name = self._group.fields[place]
        if name is None:
            return self._index[self._group.unused_column(place)], 1
        return self._index[column_name(self._fields, name, "length")], self._fields[name].unit_bytes

    def locate(self, wanted: Sequence[FieldRanges]) -> Read:
        """Plans the read of stretches of this group's fields."""
        begins = [self._begin(each) for each in wanted]
        if self._has_pieces:
            return self._locate_pieces(wanted, begins)
        distinct = {id(each.records): each.records for each in wanted}
        entries, where = np.unique(np.concatenate(list(distinct.values())), return_inverse=True)
        rows = self._table.take(entries)
        edges = offsets(rows["size"])
        record_starts = dict(zip(distinct, _split(edges[where], list(distinct.values())), strict=True))
        starts = [record_starts[id(each.records)] + begin for each, begin in zip(wanted, begins, strict=True)]
        return Read(edges.item(-1), starts, functools.partial(self._read, entries, rows))

    def record_reader(self) -> Callable[[int], bytes]:
        """A function that reads one whole record.

        For a short record in a local file, it takes a system call and a digest, and little else. All other cases,
        and every failure, go the way of a batched read.
        """
        local, table, extra, has_pieces = self._local, self._table_bytes, self._extra.data, self._has_pieces
        if local is None:
            return self._read_record
        lead, run, gap, file_bytes = self._framing.lead, self._framing.run, self._framing.gap, self._framing.file_bytes
        kept, row_bytes, pread, digest_of = local.kept, ENTRY.itemsize, os.pread, xxhash.xxh3_64_intdigest

        def read_record(record: int) -> bytes:
            if has_pieces and extra[record + 1] != extra[record]:
                return self._read_record(record)
            entry = record + extra[record] if has_pieces else record
            file, size, place, digest = _unpack_entry(table, entry * row_bytes)
            if not size:
                return b""
            if place >= file_bytes:
                file, place = file + place // file_bytes, place % file_bytes
            descriptor = kept.get(file) or local.keep_open(file)
            if descriptor is None:
                return self._read_record(record)
            position, first_run = lead + place + place // run * gap, run - place % run
            try:
                if size <= first_run:
                    data = pread(descriptor, size, position)
                else:
                    data = pread(descriptor, size + ((size - first_run - 1) // run + 1) * gap, position)
                    later_runs = [data[at : at + run] for at in range(first_run + gap, len(data), run + gap)]
                    data = b"".join([data[:first_run], *later_runs])
            except OSError:
                return self._read_record(record)
            return data if digest_of(data) == digest else self._read_record(record)

        return read_record

    def _read_record(self, record: int) -> bytes:
        entries = self._entries_of(record)
        buffer = np.empty(self._table["size"][entries].sum(), np.uint8)
        self._read_pieces(entries, np.array([record]), buffer)
        return buffer.tobytes()

    def _begin(self, wanted: FieldRanges) -> np.ndarray:
        """The byte of its record at which each stretch begins."""
        begin = np.zeros(len(wanted.records), np.int64)
        for place in range(self._group.fields.index(wanted.field)):
            lengths, unit_bytes = self.lengths(place)
            begin += padded(look_up(lengths, wanted.records) * unit_bytes)
        if wanted.first is not None:
            begin += wanted.first * self._fields[wanted.field].unit_bytes
        return begin

    def _locate_pieces(self, wanted: Sequence[FieldRanges], begins: list[np.ndarray]) -> Read:
        """Of a long record, only the pieces that hold a wanted byte are read."""
        records, begin = np.concatenate([each.records for each in wanted]), np.concatenate(begins)
        sizes = np.concatenate([self._stretch_bytes(each) for each in wanted])
        extra_before = look_up(self._extra, records)
        is_long = look_up(self._extra, records + 1) > extra_before
        piece_bytes = np.where(is_long, PIECE_BYTES, WHOLE_BYTES)
        skipped, inside = np.divmod(begin, piece_bytes)
        first = records + extra_before + skipped
        counts = np.where(sizes > 0, (inside + sizes - 1) // piece_bytes + 1, 0)

        entries = np.unique(ranges(first, counts))
        edges = offsets(self._table["size"][entries])
        starts = np.where(sizes > 0, edges[np.searchsorted(entries, first)] + inside, 0)
        read_into = functools.partial(self._read_pieces, entries, records[is_long & (sizes > 0)])
        return Read(edges.item(-1), _split(starts, begins), read_into)

    def _stretch_bytes(self, wanted: FieldRanges) -> np.ndarray:
        lengths, unit_bytes = self.lengths(self._group.fields.index(wanted.field))
        if wanted.count is not None:
            return wanted.count * unit_bytes
        return (look_up(lengths, wanted.records) - (0 if wanted.first is None else wanted.first)) * unit_bytes

    def _entries_of(self, record: int) -> np.ndarray:
        return np.arange(record + self._extra.item(record), record + 1 + self._extra.item(record + 1))

    def _read_pieces(self, entries: np.ndarray, records: np.ndarray, buffer: np.ndarray) -> None:
        """`records` includes each long record of which a piece is among the entries."""
        rows = self._table.take(entries)
        if self._has_pieces:
            last_entries = records + look_up(self._extra, records + 1)
            unknown = (self._table["digest"][last_entries] == 0) & (self._learnt[last_entries] == 0)
            for record in np.unique(records[unknown]).tolist():
                self._learn_digests(record)
            learnt = self._learnt[entries]
            np.copyto(rows["digest"], learnt, where=learnt != 0)
        self._read(entries, rows, buffer)

    def _learn_digests(self, record: int) -> None:
        """Reads a long record of format 1 whole and checks it, so that its pieces can be checked from now on."""
        entries = self._entries_of(record)
        rows = self._table[entries]
        for _attempt in range(2):
            hasher, digests = xxhash.xxh3_64(), []
            for first in range(0, len(rows), _PIECES_AT_ONCE):
                extents = self._extents(rows[first : first + _PIECES_AT_ONCE])
                buffer = np.zeros(extents.sizes.sum(), np.uint8)
                digests.append(self._files.read(extents, buffer))
                hasher.update(buffer.data)
            if hasher.intdigest() == rows["digest"][0]:
                # Other threads take the last digest as the sign that all are there.
                *others, last = np.concatenate(digests)
                self._learnt[entries[:-1]] = others
                self._learnt[entries[-1]] = last
                return
            self._recover(rows)
        raise self._damaged(rows, entries)

    def _read(self, entries: np.ndarray, rows: np.ndarray, buffer: np.ndarray) -> None:
        extents = self._extents(rows)
        # The kernels write to a bare address.
        assert buffer.nbytes == extents.sizes.sum() and buffer.flags.c_contiguous and buffer.flags.writeable
        for _attempt in range(2):
            wrong = np.flatnonzero(self._files.read(extents, buffer) != rows["digest"])
            if not len(wrong):
                return
            self._recover(rows[wrong])
        raise self._damaged(rows[wrong[:1]], entries[wrong])

    def _extents(self, rows: np.ndarray) -> Extents:
        return self._framing.extents(rows["first_file"], rows["place"], rows["size"])

    def _recover(self, rows: np.ndarray) -> None:
        _, files, positions, sizes = self._extents(rows)
        for extent in np.unique(files, return_index=True)[1].tolist():
            self._files.recover(files.item(extent), positions.item(extent), sizes.item(extent))

    def _damaged(self, rows: np.ndarray, entries: np.ndarray) -> Exception:
        _, files, positions, _ = self._extents(rows)
        keys = " or ".join(self._keys[file] for file in np.unique(files).tolist())
        error = self._location.damaged(keys, f"the record at byte {positions[0]} does not match its digest")
        records = np.searchsorted(np.arange(len(self._extra)) + self._extra.astype(np.int64), entries, "right") - 1
        return DamagedRecordsError(str(error), np.unique(records))


def _split(values: np.ndarray, like: list[np.ndarray]) -> list[np.ndarray]:
    """Into arrays as long as those of `like`."""
    pieces, first = [], 0
    for each in like:
        pieces.append(values[first : first + len(each)])
        first += len(each)
    return pieces
