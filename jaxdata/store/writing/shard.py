"""Writes one shard: its records, its raw text, and its table of index rows."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from jaxdata.checksums import file_checksum
from jaxdata.errors import DataError
from jaxdata.fields import Field, Ragged, column_name
from jaxdata.fields.ragged import as_binary
from jaxdata.store.format import raw_text
from jaxdata.store.format.back_ends import BACK_ENDS
from jaxdata.store.format.column_groups import ColumnGroup, default_groups, padded
from jaxdata.store.format.examples import ExampleColumns
from jaxdata.store.format.framing import WHOLE_BYTES, extra_pieces, split_into_entries
from jaxdata.store.format.manifest import FileInfo, RecordFiles, ShardInfo, StoreName, checksum
from jaxdata.store.format.moments import Moments
from jaxdata.store.format.records import offsets
from jaxdata.store.format.shard_table import with_notes
from jaxdata.store.io.location import Location

SCRATCH = "scratch"
"""The folder of a local dataset in which shards are built."""
_STEM = "part"
"""Stands for the shard's name in the names of its files, until that is known."""
_ASSEMBLED_BYTES = 1 << 19


class Payload(NamedTuple):
    """What a field adds to some records."""

    values: np.ndarray
    sizes: np.ndarray
    """The bytes of each example."""


class ShardWriter:
    """Builds a shard aside, and moves it into the dataset under a name made from its contents.

        with ShardWriter(location, "array_record", fields) as writer:
            writer.write(examples)
            shard = writer.finish("shard-0.tar")

    Writing the same examples again, even at the same time, is harmless. A shard that is to join an existing dataset
    needs that dataset's `column_groups`.
    """

    def __init__(
        self,
        location: Location,
        store: StoreName,
        fields: dict[str, Field],
        column_groups: Sequence[ColumnGroup] | None = None,
    ) -> None:
        self._location, self._fields = location, fields
        self._groups = default_groups(fields) if column_groups is None else column_groups
        self._back_end = BACK_ENDS[store]
        with location.naming(SCRATCH, "write"):
            scratch = location.folder and location.folder / SCRATCH
            if scratch:
                scratch.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(dir=scratch))
            self._record_writers = {
                group.number: self._back_end.open_writer(
                    self._folder / f"{_stem_of(group, _STEM)}{self._back_end.suffix}"
                )
                for group in self._groups
            }
        self._text_writers: dict[str, raw_text.Writer] = {}
        self._tables: list[pa.Table] = []
        self._moments = {name: Moments() for name, field in fields.items() if field.has_moments}
        self._sizes = dict.fromkeys(self._record_writers, 0)
        self.count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def size(self) -> int:
        """The bytes of the records so far."""
        return sum(self._sizes.values())

    def write(self, examples: ExampleColumns) -> None:
        count = len(examples.ids)
        if not count:
            return
        table, payloads = labels_of(examples), {}
        with self._location.naming(SCRATCH, "write"):
            for name, column in examples.columns.items():
                columns, payload = _describe(name, self._fields[name], column, count)
                table |= {column_name(self._fields, name, key): values for key, values in columns.items()}
                if payload is not None:
                    payloads[name] = payload
                if name in self._moments:
                    self._add_moments(name, column, table["split"])
                if isinstance(column, Ragged) and column.raw_text is not None:
                    self._write_raw_text(name, column.raw_text)
            table |= self._write_records(payloads, count)
        self._tables.append(pa.table(table))
        self.count += count

    def finish(self, sources: str | Mapping[str, int]) -> ShardInfo:
        """Stores the shard durably. It holds at least one example, and joins the dataset with `build_snapshot`.

        `sources` is the name of its source, or the number of examples from each source, in their order.
        """
        sources = {sources: self.count} if isinstance(sources, str) else sources
        source = next(iter(sources))
        return self._store(source, with_notes(self._whole_table(source), self._moments, sources))

    def _add_moments(self, name: str, latents: Ragged, splits: pa.Array) -> None:
        train = pc.equal(splits, "train").fill_null(False).to_numpy(zero_copy_only=False)
        frames = latents.values if train.all() else latents.values[np.repeat(train, latents.lengths)]
        self._moments[name] = self._moments[name].add(np.ascontiguousarray(frames))

    def _write_raw_text(self, name: str, table: pa.Table) -> None:
        if name not in self._text_writers:
            self._text_writers[name] = raw_text.Writer(self._folder / self._text_file(name, _STEM), table.schema)
        self._text_writers[name].write(table)

    def _text_file(self, field: str, stem: str) -> str:
        return f"{stem}.text{list(self._fields).index(field)}.arrow"

    def _write_records(self, payloads: dict[str, Payload], count: int) -> dict[str, Any]:
        """Returns the records' columns of the table."""
        columns: dict[str, Any] = {}
        digested = [name for name, field in self._fields.items() if field.in_digest]
        for group in self._groups:
            names = [name for name in group.fields if name is not None]
            own, digests = [payloads[name] for name in names], list[int]()
            sizes = _record_sizes(own, count)
            has_pieces = sizes.max() > WHOLE_BYTES
            for records in _assemble(own, count):
                entries = [entry for each in records for entry in split_into_entries(each)] if has_pieces else records
                digests += map(xxhash.xxh3_64_intdigest, entries)
                self._record_writers[group.number].write(entries)
            self._sizes[group.number] += int(sizes.sum())

            entry_digests = np.array(digests, np.uint64)
            first_entries = offsets(extra_pieces(sizes) + 1).astype(np.int32)
            columns[group.column("entry_digest")] = pa.ListArray.from_arrays(first_entries, entry_digests)
            for place, name in enumerate(group.fields):
                if name is None:
                    columns[group.unused_column(place)] = np.zeros(count, np.uint8)
            if names == digested and not has_pieces:
                columns["digest"] = entry_digests
        # As if these fields shared one record, so that the fingerprint does not depend on the column groups.
        if "digest" not in columns and payloads.keys() >= set(digested):
            columns["digest"] = _digests([payloads[name] for name in digested], count)
        return columns

    def _whole_table(self, source: str) -> pa.Table:
        try:
            table = pa.concat_tables(self._tables, promote_options="permissive").combine_chunks()
        except pa.ArrowInvalid as error:
            raise DataError(f"{source}: a number field mixes floats with too large integers: {error}") from None
        self._tables.clear()
        return table

    def _store(self, source: str, table: pa.Table) -> ShardInfo:
        if any(writer.count != self.count for writer in self._text_writers.values()):
            raise ValueError("Either all examples of a shard come with a field's raw text, or none does.")
        with self._location.naming(SCRATCH, "write"):
            for writer in (*self._record_writers.values(), *self._text_writers.values()):
                writer.close()
            options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
            with pa.ipc.new_file(str(self._folder / f"{_STEM}.arrow"), table.schema, options=options) as writer:
                writer.write_table(table)
            paths = sorted(path for path in self._folder.rglob("*") if path.is_file())
            infos = [FileInfo(size=path.stat().st_size, checksum=file_checksum(path)) for path in paths]
        name = checksum("".join(info.checksum for info in infos).encode())[:24]
        keys = [f"parts/{name}{path.relative_to(self._folder).as_posix().removeprefix(_STEM)}" for path in paths]
        self._location.move_in(dict(zip(keys, paths, strict=True)))
        return ShardInfo(
            name=name,
            source=source,
            count=self.count,
            files=dict(zip(keys, infos, strict=True)),
            table=f"parts/{name}.arrow",
            records={each.number: RecordFiles(_stem_of(each, name), self._sizes[each.number]) for each in self._groups},
            raw_text={field: f"parts/{self._text_file(field, name)}" for field in self._text_writers},
        )


def _stem_of(group: ColumnGroup, shard_name: str) -> str:
    return f"{shard_name}.{group.number}" if group.number else shard_name


def labels_of(examples: ExampleColumns) -> dict[str, Any]:
    groups = pa.nulls(len(examples.ids)) if examples.groups is None else examples.groups
    labels = {"id": examples.ids, "split": examples.splits, "group": groups}
    return {name: values.cast(pa.string()) for name, values in labels.items()}


def _describe(name: str, field: Field, column: Any, count: int) -> tuple[dict[str, Any], Payload | None]:
    """A field's index columns, and what goes into the records."""
    if not field.in_record:
        return field.to_index(column), None
    units = field.to_units(column)
    values, lengths = np.ascontiguousarray(units.values), np.asarray(units.lengths, np.int64)
    shape = (int(lengths.sum()), *([field.width] if field.width else []))
    if (values.dtype, values.shape, len(lengths)) != (np.dtype(field.dtype), shape, count):
        raise TypeError(f"{name}: expected {count} examples in {field.dtype}{shape}, not {values.dtype}{values.shape}")
    payload = Payload(values, lengths * field.unit_bytes)
    columns = {"length": lengths} | field.to_index(column)
    if field.optional:
        columns["present"] = np.ones(count, bool) if units.present is None else units.present
    if not field.in_digest:
        columns["digest"] = _digests([payload], count)
    return columns, payload


def _record_sizes(payloads: list[Payload], count: int) -> np.ndarray:
    return sum((padded(each.sizes) for each in payloads), np.zeros(count, np.int64))


def _digests(payloads: list[Payload], count: int) -> np.ndarray:
    records = itertools.chain.from_iterable(_assemble(payloads, count))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, records), np.uint64, count)


def _assemble(payloads: list[Payload], count: int) -> Iterator[list[bytes]]:
    """The records of these fields, a few at a time, to be hashed and written while in the processor's cache."""
    sizes = _record_sizes(payloads, count)
    columns = [] if payloads else [as_binary(np.zeros(0, np.uint8), sizes)]
    for payload in payloads:
        columns.append(as_binary(*payload))
        if (gaps := padded(payload.sizes) - payload.sizes).any():
            columns.append(as_binary(np.zeros(gaps.sum(), np.uint8), gaps))
    edges = np.flatnonzero(np.diff(np.cumsum(sizes) // _ASSEMBLED_BYTES, prepend=-1)).tolist()
    nothing = pa.scalar(b"", pa.large_binary())
    for first, end in itertools.pairwise([*edges, count]):
        some = [each[first:end] for each in columns]
        records = pc.binary_join_element_wise(*some, nothing) if len(some) > 1 else some[0]
        yield records.to_numpy(zero_copy_only=False).tolist()
