"""The index of format 3, which is fetched a page at a time."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import orjson

from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.framing import WHOLE_BYTES
from jaxdata.store.format.index_files import IndexFile, read_checked
from jaxdata.store.format.manifest import Manifest
from jaxdata.store.format.pages import Lists, PageSection, Volume, read_volumes, sections_of_columns
from jaxdata.store.index.base import Check, Index
from jaxdata.store.index.columns import Column, PagedColumn
from jaxdata.store.index.groups import PAGE_BITS, Groups, Links
from jaxdata.store.index.lookup import LAST_KEY, Lookup
from jaxdata.store.index.memory import Recent
from jaxdata.store.index.positions import POSITION, FileTable, ShardRecords
from jaxdata.store.io.location import Location

_PARSED_PER_BYTE = 6
"""About the memory that a byte of a volume's JSON takes once it is parsed."""
_RECORDS_AT_ONCE = 1 << 16
_VOLUMES_AT_ONCE = 256


class PagedIndex(Index):
    def __init__(self, location: Location, manifest: Manifest) -> None:
        assert manifest.index is not None
        super().__init__(location, manifest, manifest.index.page_size)
        self._info = manifest.index
        self._section_of = sections_of_columns(manifest.fields, manifest.column_groups)
        self._volumes = Recent(self._load_volumes)
        self._sections = {
            name: Recent(functools.partial(self._load_sections, name)) for name in set(self._section_of.values())
        }
        self._ids, self._groups = Lookup(location, self._info.ids), Lookup(location, self._info.groups)
        self._links = Lookup(location, self._info.links)

    def _open(self, name: str) -> Column:
        def load(pages: list[int]) -> list[np.ndarray]:
            return [section.columns[name] for section in self._sections[self._section_of[name]].get(pages)]

        return PagedColumn(self.record_count, self.page_size, self.columns[name].dtype, load)

    def _open_positions(self, group: ColumnGroup) -> tuple[Column, FileTable]:
        files = FileTable(self._framing, *self._info.record_files[group.number])

        def load(pages: list[int]) -> Iterator[np.ndarray]:
            # Only a reader of long records needs the sections again, so the others do not keep them.
            keeps = self.has_pieces(group) or group.unused_columns
            sections = self._sections[group.section].get(pages) if keeps else self._read_sections(group.section, pages)
            records = [np.arange(*self._span(page)) for page in pages]
            self._record_sizes(group, np.array([each[0] for each in records]))  # fetches all their lengths at once
            for section, some in zip(sections, records, strict=True):
                digests, edges = section.lists[group.column("entry_digest")]
                shards = [ShardRecords(*each) for each in orjson.loads(section.note)]
                yield files.positions(shards, self._record_sizes(group, some), digests[edges[:-1]])

        return PagedColumn(self.record_count, self.page_size, POSITION, load), files

    def has_pieces(self, group: ColumnGroup) -> bool:
        return self.columns[group.column("size")].high > WHOLE_BYTES

    def page_lists(self, name: str, pages: Sequence[int]) -> list[Lists]:
        return [section.lists[name] for section in self._sections[self._section_of[name]].get(pages)]

    def page_counts(self, split: int) -> np.ndarray:
        if self._info.page_counts is None:
            return np.minimum(self.record_count - np.arange(self.page_count) * self.page_size, self.page_size)
        return self._counts.columns[str(split)].astype(np.int64)

    @functools.cached_property
    def _counts(self) -> PageSection:
        assert self._info.page_counts is not None
        return PageSection.decode(read_checked(self._location, [self._info.page_counts.whole])[0])

    def page_bounds(self, name: str, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds = [volume.pages[place].bounds[name] for volume, place in self._in_volumes(pages.tolist())]
        least, greatest = np.array(bounds, np.int64).reshape(-1, 2).T
        return least, greatest

    def float_type(self, name: str) -> np.dtype:
        return np.dtype(self.columns[name].exact_as or "float64")

    def find(self, hashes: np.ndarray) -> np.ndarray:
        rows, records = self._ids.between(hashes, hashes), np.full(len(hashes), -1)
        records[np.searchsorted(hashes, rows[:, 0])] = rows[:, 1]
        return records

    def records_by_id_hash(self) -> Iterator[np.ndarray]:
        step = LAST_KEY // -(-self.record_count // _RECORDS_AT_ONCE) + 1
        for low in range(0, LAST_KEY, step):
            bounds = np.array([[low], [min(low + step - 1, LAST_KEY)]], np.uint64)
            yield self._ids.between(*bounds)[:, 1].astype(np.int64)

    def groups(self, lows: np.ndarray, highs: np.ndarray) -> Groups:
        return Groups.from_rows(self._groups.between(lows, highs))

    def group_counts(self) -> list[int]:
        return [split.groups or 0 for split in self._manifest.splits.values()]

    def group_links(self, pages: np.ndarray) -> Links:
        lows = (pages << PAGE_BITS).astype(np.uint64)
        return Links.from_rows(self._links.between(lows, lows + np.uint64((1 << PAGE_BITS) - 1)))

    def checks(self, deep: bool) -> list[Check]:
        def check(file: IndexFile) -> None:
            if (size := self._location.size_of(file.key)) != file.size:
                detail = "it is missing" if size is None else f"expected {file.size} bytes, found {size}"
                raise self._location.damaged(file.key, detail)
            if deep:
                read_checked(self._location, [file.whole])

        def check_volume(file: IndexFile) -> None:
            check(file)
            for each in sorted(files_of_volumes(self._location, [file], self._manifest.index_only)):
                check(each)

        volumes = [functools.partial(check_volume, each) for each in self._info.volumes]
        return [*volumes, *(functools.partial(check, each) for each in files_beside_volumes(self._manifest))]

    def _span(self, page: int) -> tuple[int, int]:
        return page * self.page_size, min((page + 1) * self.page_size, self.record_count)

    def _in_volumes(self, pages: Sequence[int]) -> list[tuple[Volume, int]]:
        """The volume of each page, and the page's place in it."""
        volumes = self._volumes.get([page // self._info.volume_pages for page in pages])
        return [(volume, page % self._info.volume_pages) for volume, page in zip(volumes, pages, strict=True)]

    def _load_volumes(self, numbers: list[int]) -> tuple[list[Volume], int]:
        files = [self._info.volumes[number] for number in numbers]
        return read_volumes(self._location, files), _PARSED_PER_BYTE * sum(each.size for each in files)

    def _read_sections(self, name: str, pages: list[int]) -> Iterator[PageSection]:
        wanted = [volume.section(place, name) for volume, place in self._in_volumes(pages)]
        return map(PageSection.decode, read_checked(self._location, wanted))

    def _load_sections(self, name: str, pages: list[int]) -> tuple[list[PageSection], int]:
        sections = list(self._read_sections(name, pages))
        return sections, sum(each.nbytes for each in sections)


def files_beside_volumes(manifest: Manifest) -> list[IndexFile]:
    """The lookups, the counts of the pages and the lists of shards."""
    info = manifest.index
    assert info is not None
    lookups = [each.file for each in (*info.ids, *info.groups, *info.links)]
    return [*lookups, *([info.page_counts] if info.page_counts else []), *manifest.shard_lists]


def files_of_volumes(location: Location, volumes: Sequence[IndexFile], only_planned_with: bool) -> set[IndexFile]:
    """The files that hold these volumes' pages."""
    found: set[IndexFile] = set()
    for first in range(0, len(volumes), _VOLUMES_AT_ONCE):
        for volume in read_volumes(location, volumes[first : first + _VOLUMES_AT_ONCE]):
            found.update(volume.files_planned_with() if only_planned_with else volume.files)
    return found
