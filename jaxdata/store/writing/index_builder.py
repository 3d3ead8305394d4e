"""Builds the index of some shards, in tasks of bounded memory that the caller may spread over its workers.

There are three steps: `survey.py` settles the splits and classes, `volumes.py` writes the pages, and `lookups.py` sorts
the ids and the groups. An append does this for its new records alone.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jaxdata.checksums import digest
from jaxdata.errors import DataError
from jaxdata.fields import Field
from jaxdata.store.format import pages
from jaxdata.store.format.back_ends import BACK_ENDS
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.index_files import IndexFile
from jaxdata.store.format.manifest import (
    SHARD_LIST,
    ColumnInfo,
    IndexInfo,
    Manifest,
    ShardInfo,
    SplitInfo,
    StoreName,
    integer_type,
)
from jaxdata.store.format.records import offsets
from jaxdata.store.format.shard_table import read_row
from jaxdata.store.io.location import Location
from jaxdata.store.reading.snapshot import Snapshot
from jaxdata.store.writing import lookups, survey
from jaxdata.store.writing.lookups import Sort, SortResult, SortTask, Spill, Spiller
from jaxdata.store.writing.rows import IndexSchema, RowSources, ShardSlice
from jaxdata.store.writing.sharing import store_index_file
from jaxdata.store.writing.volumes import VolumeResult, VolumeTask, write_volume

MapTasks = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Calls a function on each of some tasks, perhaps in other processes, and returns the results in order."""

_SHARDS_PER_LIST = 256


class IndexBuilder:
    """Writes one index. `earlier` is the snapshot that shards inherit from, and `base` its manifest in an append."""

    def __init__(
        self,
        location: Location,
        store: StoreName,
        shards: Sequence[ShardInfo],
        earlier: Snapshot | None,
        base: Manifest | None,
        run: MapTasks,
    ) -> None:
        self._location, self._store, self._shards, self._run = location, store, shards, run
        self._earlier, self._base = earlier, base
        self._starts = offsets(np.array([shard.count for shard in shards]))
        page_size = earlier.page_size if earlier else pages.default_page_size()
        empty = IndexInfo(page_size=page_size, volume_pages=-(-pages.VOLUME_SIZE // page_size), volumes=())
        self._old = base.index if base and base.index else empty
        self._count, self._old_count = self._starts.item(-1), base.columns["split"].count if base else 0
        self._volume_size = self._old.volume_pages * page_size
        self._kept_volumes = self._old_count // self._volume_size
        self._firsts = range(self._kept_volumes * self._volume_size, self._count, self._volume_size)
        """The first record of each volume that is written."""
        new_records = max(self._count - self._old_count, 1)
        page_count = -(-self._count // page_size)
        self._spiller = Spiller(location if len(self._firsts) > 1 else None, new_records, page_count, page_size)

    def build(
        self,
        fields: dict[str, Field],
        column_groups: tuple[ColumnGroup, ...],
        values: Mapping[str, pa.Array],
        groups_cross_splits: bool,
    ) -> Manifest:
        if any(len(each) != self._count for each in values.values()):
            raise ValueError(f"Expected a value for each of {self._count} records.")
        if self._base is not None and self._count == self._old_count:
            return self._base
        new_rows = [self._sources(max(first, self._old_count), first, values) for first in self._firsts]
        surveys = self._run(survey.survey, [(each, fields) for each in new_rows])
        splits = survey.settled_splits(self._location, surveys, self._base)
        schema = IndexSchema(survey.settled_fields(fields, surveys), column_groups, splits)

        volumes = self._run(write_volume, [self._volume_task(first, schema, values) for first in self._firsts])
        ids = self._sort(lookups.sort_ids, [each.ids for each in volumes], self._repeated_id)
        refusal = None if groups_cross_splits else self._group_in_two_splits
        groups = self._sort(lookups.sort_groups, [each.groups for each in volumes], refusal)
        links = self._sort(lookups.sort_links, [each.links for each in groups if each.links], None)

        page_counts = self._page_counts(splits, volumes)
        digests = [self._old.full_volumes_digest, *(each.digest for each in volumes)]
        index = {
            "volumes": (*self._old.volumes[: self._kept_volumes], *(each.file for each in volumes)),
            "page_counts": self._store_page_counts(page_counts),
            "ids": (*self._old.ids, *(file for each in ids for file in each.files)),
            "groups": (*self._old.groups, *(file for each in groups for file in each.files)),
            "links": (*self._old.links, *(file for each in links for file in each.files)),
            "record_files": {group.number: self._record_files(group) for group in column_groups},
            "full_volumes_digest": _chained(digests[:-1] if self._count % self._volume_size else digests),
        }
        return Manifest(
            fingerprint=_chained(digests),
            store=self._store,
            fields=schema.fields,
            column_groups=column_groups,
            splits={name: self._split(name, n, page_counts, volumes, groups) for n, name in enumerate(splits)},
            columns={name: self._column(name, volumes) for name in volumes[0].columns},
            index=self._old.model_copy(update=index),
            shard_count=len(self._shards),
            shard_lists=self._store_shard_lists(),
            moments=survey.merged_moments(fields, surveys, self._base),
            groups_cross_splits=groups_cross_splits,
        )

    def _sources(self, first: int, volume_first: int, values: Mapping[str, pa.Array]) -> RowSources:
        """The rows from record `first` to the end of the volume that begins at `volume_first`."""
        end, earlier, slices = min(volume_first + self._volume_size, self._count), self._earlier, []
        for number in range(np.searchsorted(self._starts, first, "right") - 1, np.searchsorted(self._starts, end)):
            shard, start = self._shards[number], self._starts.item(number)
            in_parent = None if shard.inherits is None or earlier is None else earlier.shard_starts.item(shard.inherits)
            slices.append(ShardSlice(shard, max(first - start, 0), min(end - start, shard.count), in_parent))
        # A slice of an Arrow array would take the whole array along to a worker.
        own_values = {name: each.take(np.arange(first, end)) for name, each in values.items()}
        return RowSources(self._location, self._earlier, slices, own_values)

    def _volume_task(self, first: int, schema: IndexSchema, values: Mapping[str, pa.Array]) -> VolumeTask:
        old_rows = max(self._old_count - first, 0)
        old_volume = self._old.volumes[-1] if old_rows else None
        sources, page_size = self._sources(first, first, values), self._old.page_size
        return VolumeTask(sources, schema, self._store, page_size, first, old_rows, old_volume, self._spiller)

    def _sort(
        self, sort: Sort, spills: list[Spill], refusal: Callable[[int, int], DataError] | None
    ) -> list[SortResult]:
        shared = self._earlier, self._base is not None, self._spiller
        buckets = [SortTask(self._location, each, *shared) for each in lookups.pieces_of_buckets(spills)]
        outcomes = self._run(lookups.sort_bucket, [(sort, bucket) for bucket in buckets])
        self._location.delete([each.rows for each in spills if isinstance(each.rows, str)])
        if (sum(each.total for each in spills) - sum(total for _, total in outcomes)) % (1 << 64):
            raise DataError(f"A scratch file in {self._location} changed while the index was built. Run again.")
        results = [result for result, _ in outcomes]
        if refusal and (clashes := [each.clash for each in results if each.clash]):
            raise refusal(*clashes[0])
        return results

    def _page_counts(self, splits: list[str], volumes: list[VolumeResult]) -> np.ndarray:
        kept = np.zeros((self._kept_volumes * self._old.volume_pages, len(splits)), np.int64)
        if self._base is not None and self._earlier is not None:
            for number in range(len(self._base.splits)):
                kept[:, number] = self._earlier.index.page_counts(number)[: len(kept)]
        return np.concatenate([kept, *(each.page_counts for each in volumes)])

    def _store_page_counts(self, counts: np.ndarray) -> IndexFile | None:
        if counts[:, 0].sum() == self._count:
            return None
        columns = {str(n): each.astype(integer_type(0, self._old.page_size)) for n, each in enumerate(counts.T)}
        return store_index_file(self._location, pages.PageSection(columns, {}).encode(), "counts", self._earlier)

    def _split(
        self, name: str, number: int, page_counts: np.ndarray, volumes: list[VolumeResult], groups: list[SortResult]
    ) -> SplitInfo:
        old = (self._base.splits.get(name) if self._base else None) or SplitInfo(count=0, lengths={})
        lengths = {
            field: old.lengths.get(field, 0) + sum(each.lengths[field][number] for each in volumes)
            for field in volumes[0].lengths
        }
        new_groups = sum(each.group_counts.item(number) for each in groups if each.group_counts is not None)
        return SplitInfo(count=page_counts[:, number].sum(), lengths=lengths, groups=(old.groups or 0) + new_groups)

    def _column(self, name: str, volumes: list[VolumeResult]) -> ColumnInfo:
        infos = [*([self._base.columns[name]] if self._base else []), *(each.columns[name] for each in volumes)]
        low, high = min(each.low for each in infos), max(each.high for each in infos)
        if infos[0].exact_as is None:
            return ColumnInfo(dtype=integer_type(int(low), int(high)).name, count=self._count, low=low, high=high)
        exact_as = np.result_type(*{str(each.exact_as) for each in infos}).name
        return ColumnInfo(dtype=infos[0].dtype, count=self._count, low=low, high=high, exact_as=exact_as)

    def _record_files(self, group: ColumnGroup) -> tuple[int, int]:
        records, keys_of = [shard.records[group.number] for shard in self._shards], BACK_ENDS[self._store].framing.keys
        return sum(len(keys_of(*each)) for each in records), sum(each.size for each in records)

    def _store_shard_lists(self) -> tuple[IndexFile, ...]:
        lists = list(self._base.shard_lists[: self._base.shard_count // _SHARDS_PER_LIST] if self._base else ())
        for first in range(len(lists) * _SHARDS_PER_LIST, len(self._shards), _SHARDS_PER_LIST):
            shards = list(map(_as_published, self._shards[first : first + _SHARDS_PER_LIST]))
            text = SHARD_LIST.dump_json(shards, exclude_none=True)
            lists.append(store_index_file(self._location, text, "shards", self._earlier))
        return tuple(lists)

    def _repeated_id(self, record: int, later_record: int) -> DataError:
        (one, here), (other, there) = (read_row(self._location, self._shards, each) for each in (record, later_record))
        if one["id"] != other["id"]:
            return DataError(
                f"The ids {one['id']!r} in {here} and {other['id']!r} in {there} have one 64-bit hash. "
                "Rename either, or put them into separate datasets."
            )
        return DataError(
            f"The id {one['id']!r} appears in {here} and again in {there}; ids must be unique. "
            "Remove the repeat, or leave `id` out of the config to number examples by file and place."
        )

    def _group_in_two_splits(self, record: int, later_record: int) -> DataError:
        (one, here), (other, there) = (read_row(self._location, self._shards, each) for each in (record, later_record))
        return DataError(
            f"Group {one['group']!r} is in split {one['split']!r} (example {one['id']!r} in {here}) and in "
            f"split {other['split']!r} (example {other['id']!r} in {there}). Keep each group in one split."
        )


def _chained(digests: Sequence[str | None]) -> str | None:
    """Folds the digests of volumes into one, from the left. That of a single volume stays as it is."""
    known = list(filter(None, digests))
    return functools.reduce(lambda before, each: digest([before, each]), known) if known else None


def _as_published(shard: ShardInfo) -> ShardInfo:
    """The shard without its update, which is in the index now."""
    if shard.inherits is None:
        return shard
    files = {key: info for key, info in shard.files.items() if key != shard.update or key == shard.table}
    return shard.model_copy(update={"files": files, "inherits": None, "update": None})
