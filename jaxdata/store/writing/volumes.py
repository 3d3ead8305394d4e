"""The second step of building an index: writing the pages of one volume. Each volume is a task of its own."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import orjson

from jaxdata.checksums import digest
from jaxdata.store.format.back_ends import BACK_ENDS
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.index_files import IndexFile, checksum
from jaxdata.store.format.manifest import REFERENCE_ONLY, ColumnInfo, StoreName, as_stored
from jaxdata.store.format.pages import (
    GROUP_HASH,
    ID,
    ID_HASH,
    LENGTHS,
    Lists,
    PageInfo,
    PageSection,
    Volume,
    read_volumes,
    sections_of_columns,
)
from jaxdata.store.format.records import offsets
from jaxdata.store.index.base import narrowest_float
from jaxdata.store.index.groups import groups_among
from jaxdata.store.index.positions import ShardRecords
from jaxdata.store.writing.lookups import Spill, Spiller
from jaxdata.store.writing.rows import IndexRows, IndexSchema, RowSources
from jaxdata.store.writing.sharing import store_index_file

_FOLLOW_FROM_RECORDS = ("changes", "coarse_changes", "hash")
"""The index columns that the fingerprint covers already, through the records' digests."""


class VolumeTask(NamedTuple):
    sources: RowSources
    schema: IndexSchema
    store: StoreName
    page_size: int
    first_record: int
    old_rows: int
    """In an append, the number of this volume's records that the dataset has already."""
    old_volume: IndexFile | None
    """The volume that holds those."""
    spiller: Spiller


class VolumeResult(NamedTuple):
    file: IndexFile
    digest: str
    """A hash of the volume's examples, however they are stored."""
    columns: dict[str, ColumnInfo]
    page_counts: np.ndarray
    """The records of each page in each split, as `[pages, splits]`."""
    lengths: dict[str, list[int]]
    """For each field, the total length of the new records in each split."""
    ids: Spill
    groups: Spill


def write_volume(task: VolumeTask) -> VolumeResult:
    schema, rows = task.schema, IndexRows(task.sources, task.schema)
    section_of = sections_of_columns(schema.fields, schema.column_groups)
    list_names = [ID, *(group.column("entry_digest") for group in schema.column_groups)]
    lists = {name: rows.lists(name) for name in list_names}
    columns = {name: as_stored(rows.column(name))[0] for name in section_of if name not in lists}
    del rows
    count, splits = len(columns["split"]), columns["split"]
    sizes = {group: _record_sizes(group, schema, columns, count) for group in schema.column_groups}

    spans = list(itertools.pairwise([*range(0, count, task.page_size), count]))
    notes = {group.section: _shard_notes(task, group, sizes[group], spans) for group in schema.column_groups}
    file = _write_pages(task, PageSection(columns, lists), section_of, notes, spans)

    new = slice(task.old_rows, count)
    records, group_hashes = task.first_record + np.arange(count)[new], columns[GROUP_HASH][new].astype(np.uint64)
    members = (group_hashes != 0) & (splits[new] != REFERENCE_ONLY)
    groups = groups_among(records[members], group_hashes[members], splits[new][members], task.page_size)
    described = columns | {group.column("size"): each for group, each in sizes.items()}
    in_splits = [splits[new] == number for number in range(len(schema.splits))]
    return VolumeResult(
        file=file,
        digest=_digest(schema, columns, lists[ID]),
        columns={name: _described(values) for name, values in described.items()},
        page_counts=np.array([np.bincount(splits[a:b], minlength=256)[: len(schema.splits)] for a, b in spans]),
        lengths={
            field: [int(columns[name][new].sum(where=chosen)) for chosen in in_splits]
            for name, (field, column) in schema.field_columns.items()
            if column == "length"
        },
        ids=task.spiller.by_hash(np.column_stack([columns[ID_HASH][new], records.astype(np.uint64)])),
        groups=task.spiller.by_hash(groups.to_rows()),
    )


def _record_sizes(group: ColumnGroup, schema: IndexSchema, columns: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    return group.bytes_before(None, schema.fields, lambda name: columns[name].astype(np.int64), count)


def _described(values: np.ndarray) -> ColumnInfo:
    exact_as = narrowest_float(values).name if values.dtype.kind == "f" else None
    return as_stored(values)[1].model_copy(update={"exact_as": exact_as})


def _shard_notes(task: VolumeTask, group: ColumnGroup, sizes: np.ndarray, spans: list[tuple[int, int]]) -> list[bytes]:
    """For each page, its `ShardRecords` in a column group as JSON. With them, a reader needs no list of the shards."""
    framing = BACK_ENDS[task.store].framing
    slices, places = task.sources.slices, offsets(framing.stored_sizes(sizes))
    shards = [ShardRecords.whole(each.shard, group.number, framing) for each in slices]
    if skipped := slices[0].first:  # the first shard began in the volume before
        before = IndexRows(
            task.sources._replace(slices=[slices[0]._replace(first=0, end=skipped)], values={}), task.schema
        )
        stored = framing.stored_sizes(group.bytes_before(None, task.schema.fields, before.column, skipped))
        shards[0] = shards[0]._replace(place=shards[0].place + int(stored.sum()))
    starts = offsets(np.array([each.end - each.first for each in slices]))

    def in_page(first: int, end: int) -> Iterator[list[object]]:
        for number in range(np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts, end)):
            begin, stop = max(first, starts.item(number)), min(end, starts.item(number + 1))
            place = shards[number].place + places.item(begin) - places.item(starts[number])
            yield list(shards[number]._replace(rows=stop - begin, place=place))

    return [orjson.dumps(list(in_page(*span))) for span in spans]


def _write_pages(
    task: VolumeTask,
    whole: PageSection,
    section_of: Mapping[str, str],
    notes: Mapping[str, list[bytes]],
    spans: list[tuple[int, int]],
) -> IndexFile:
    """Writes the pages that the dataset lacks, a file for each section, and then the volume's own file."""
    location, parent = task.sources.location, task.sources.parent
    kept = task.old_rows // task.page_size
    volume = read_volumes(location, [task.old_volume])[0] if kept and task.old_volume else Volume(files=(), pages=())
    # The files are in the order in which they were written, so those of the kept pages come first.
    kept_files = max((place[0] + 1 for page in volume.pages[:kept] for place in page.sections.values()), default=0)
    files, numbers = list(volume.files[:kept_files]), range(kept, len(spans))
    places: dict[int, dict[str, tuple[int, int, int, str]]] = {number: {} for number in numbers}
    for section in dict.fromkeys(section_of.values()):
        names, data = {name for name in section_of if section_of[name] == section}, bytearray()
        for number in numbers:
            first, end = spans[number]
            columns = {name: as_stored(each[first:end])[0] for name, each in whole.columns.items() if name in names}
            lists = {name: each.rows(first, end) for name, each in whole.lists.items() if name in names}
            encoded = PageSection(columns, lists, notes[section][number] if section in notes else b"").encode()
            places[number][section] = len(files), len(data), len(encoded), checksum(encoded)
            data += encoded
        files.append(store_index_file(location, bytes(data), "pages", parent))

    lengths = [name for name in task.schema.field_columns if section_of[name] == LENGTHS]
    pages = list(volume.pages[:kept])
    for number in numbers:
        values = {name: whole.columns[name][slice(*spans[number])] for name in lengths}
        bounds = {name: (each.min().item(), each.max().item()) for name, each in values.items()}
        pages.append(PageInfo(sections=places[number], bounds=bounds))
    return store_index_file(location, Volume(files=files, pages=pages).model_dump_json().encode(), "volume", parent)


def _digest(schema: IndexSchema, columns: Mapping[str, np.ndarray], ids: Lists) -> str:
    """For a dataset of one volume this is the fingerprint, and the same as formats 1 and 2 gave it."""
    splits = columns["split"]
    names = sorted(schema.splits[number] for number in np.flatnonzero(np.bincount(splits)[:REFERENCE_ONLY]))
    in_order = np.full(REFERENCE_ONLY + 1, REFERENCE_ONLY, np.uint8)
    in_order[[schema.splits.index(name) for name in names]] = np.arange(len(names))
    covered = {"id.bytes": ids.values, "id.offset": ids.edges, "digest": columns["digest"], "split": in_order[splits]}
    for name, (_, column) in schema.field_columns.items():
        if column not in _FOLLOW_FROM_RECORDS:
            covered[name] = columns[name]
    stored = {name: as_stored(values)[0] for name, values in covered.items()}
    contents = {name: [values.dtype.name, checksum(values)] for name, values in stored.items()}
    groups = columns[GROUP_HASH].astype(np.uint64) * (splits != REFERENCE_ONLY)
    definitions = [[name, field.definition()] for name, field in schema.fields.items()]
    return digest([definitions, names, checksum(groups) if groups.any() else None, contents])
