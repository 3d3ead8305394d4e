"""The manifest: an immutable snapshot of a dataset, with its own checksum.

Every host reads it, so it names the files that list the shards and the pages, and does not list these itself.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
import pydantic

from jaxdata.configuration import Strict, describe
from jaxdata.errors import DataError
from jaxdata.fields import Field
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.index_files import IndexFile, read_checked
from jaxdata.store.format.index_files import checksum as checksum
from jaxdata.store.format.moments import Moments
from jaxdata.store.format.notes import ConversionNotes
from jaxdata.store.io.location import Location

FORMAT_VERSION = 3
MANIFEST, LEDGER = "manifest.json", "rejects.jsonl"
REFERENCE_ONLY = 255
"""The split number of a record that serves as a reference and is no example."""

StoreName = Literal["array_record", "tensorstore"]


# Files and shards are not `Strict`, whose check in Python is slow for tens of thousands of them.
class FileInfo(pydantic.BaseModel, frozen=True):
    size: int
    checksum: str


class RecordFiles(NamedTuple):
    """The records of one column group in one shard."""

    name: str
    size: int
    """The bytes of the records alone."""


class ShardInfo(pydantic.BaseModel, frozen=True):
    """Some consecutive records that one task wrote, and their files."""

    name: str
    source: str
    """Where its examples came from, for messages."""
    count: int
    files: dict[str, FileInfo]
    """Its files, by their paths from the dataset's folder."""
    table: str
    """The file with its ids, splits and groups as text. That of a converted shard also has its rows of the index."""
    records: dict[int, RecordFiles]
    """Its records, by the number of the column group."""
    raw_text: dict[str, str] = {}
    """For each field that has any, the file with the rows that are kept beside its records."""
    inherits: int | None = None
    """Until it is published: the shard of the parent dataset whose rows of the index it keeps."""
    update: str | None = None
    """Until it is published: the file with the columns of the index in which it differs from that shard."""

    @property
    def size(self) -> int:
        """The bytes of its records."""
        return sum(each.size for each in self.records.values())


class ColumnInfo(Strict):
    """What is known of a whole column of the index."""

    dtype: str
    count: int
    low: int | float
    high: int | float
    exact_as: str | None = None
    """For floats, the narrowest type that holds every value."""
    checksum: str | None = None
    """Before format 3, the checksum of its values."""
    stored_as: str | None = None
    """Before format 3, the name of an equal column whose files it shares."""

    @property
    def constant(self) -> bool:
        """A constant column need not be read."""
        return self.low == self.high


def integer_type(low: int, high: int) -> np.dtype:
    """The type in which the index stores integers between these bounds."""
    return np.dtype(np.int64) if low < 0 else np.min_scalar_type(high)


def as_stored(values: np.ndarray) -> tuple[np.ndarray, ColumnInfo]:
    """A column's values, with integers in the narrowest type that holds them, and its description."""
    values = values.view(np.uint8) if values.dtype == bool else values
    low, high = (values.min().item(), values.max().item()) if len(values) else (0, 0)
    values = np.ascontiguousarray(values, integer_type(low, high) if values.dtype.kind in "iu" else None)
    return values, ColumnInfo.model_construct(dtype=values.dtype.name, count=len(values), low=low, high=high)


class SplitInfo(Strict):
    count: int
    lengths: dict[str, int]
    """The sum of each field's stored lengths."""
    groups: int | None = None
    """The number of its groups, from format 3 on."""


class LookupFile(NamedTuple):
    """One file of a lookup, with the least and the greatest of its keys."""

    file: IndexFile
    rows: int
    low: int
    high: int
    directory_checksum: str


class IndexInfo(Strict):
    """Where the index of format 3 is."""

    page_size: pydantic.PositiveInt
    volume_pages: pydantic.PositiveInt
    """The number of pages in every volume but the last."""
    volumes: tuple[IndexFile, ...]
    page_counts: IndexFile | None = None
    """The file with each page's count in each split. It is left out where all records are in one split."""
    ids: tuple[LookupFile, ...] = ()
    """The lookup from the hash of an id to its record."""
    groups: tuple[LookupFile, ...] = ()
    """The lookup from the hash of a group to its first record in each split and page."""
    links: tuple[LookupFile, ...] = ()
    """The lookup from a page to the other pages that hold its groups."""
    record_files: dict[int, tuple[int, int]] = {}
    """For each column group, the number of its files and the bytes of its records."""
    full_volumes_digest: str | None = None
    """What the full volumes add to the fingerprint, so that an append need not read them."""
    replaced_files: tuple[str, ...] = ()
    """In an upgraded dataset, the files of its earlier index, which a running job may still read."""


class Manifest(Strict):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    store: StoreName
    fields: dict[str, Field]
    column_groups: tuple[ColumnGroup, ...]
    splits: dict[str, SplitInfo]
    """The splits, in the order of their numbers in the index."""
    columns: dict[str, ColumnInfo]
    index: IndexInfo | None = None
    """Where the pages of the index are. It is None before format 3."""
    shard_count: int = 0
    shard_lists: tuple[IndexFile, ...] = ()
    """The files that list the shards."""
    listed_shards: tuple[ShardInfo, ...] | None = pydantic.Field(None, alias="parts")
    """The shards of a dataset from before format 3, whose manifest lists them itself."""
    moments: dict[str, Moments] = {}
    """The mean and variance of each field of latents, over the train split."""
    history: tuple[str, ...] = ()
    """The fingerprints of the snapshots that this one extends, oldest first."""
    ancestors: tuple[str, ...] = ()
    """The fingerprints of the snapshots that this one was derived from, however indirectly. It has an index of each."""
    index_only: bool = False
    """This is such an index: it can be planned with, and has no shards."""
    groups_cross_splits: bool = False
    """A group may be in several splits. It then counts as one group in each."""
    conversion: ConversionNotes = ConversionNotes()

    _shards: "_ShardReader" = pydantic.PrivateAttr()

    def stored_at(self, location: Location) -> "Manifest":
        """A copy that reads its lists of shards from this location."""
        manifest = self.model_copy()
        manifest._shards = _ShardReader(location, self.shard_lists)
        return manifest

    @property
    def shards(self) -> tuple[ShardInfo, ...]:
        """All shards in their order. They are read on first use, which no run needs."""
        return self._shards.all if self.shard_lists else self.listed_shards or ()

    @property
    def count(self) -> int:
        """The number of examples in all splits."""
        return sum(split.count for split in self.splits.values())

    @property
    def record_bytes(self) -> int:
        """The bytes of all records."""
        if self.index is None:
            return sum(shard.size for shard in self.shards)
        return sum(size for _, size in self.index.record_files.values())


SHARD_LIST = pydantic.TypeAdapter(list[ShardInfo])


class _ShardReader:
    def __init__(self, location: Location, lists: Sequence[IndexFile]) -> None:
        self._location, self._lists = location, lists

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ShardReader) and self._lists == other._lists

    @functools.cached_property
    def all(self) -> tuple[ShardInfo, ...]:
        texts = read_checked(self._location, [each.whole for each in self._lists])
        return tuple(shard for text in texts for shard in SHARD_LIST.validate_json(bytes(text)))


def read_manifest(location: Location, fingerprint: str | None = None) -> Manifest:
    """The newest snapshot, or the one with this fingerprint."""
    key = MANIFEST if fingerprint is None else snapshot_key(fingerprint)
    text = location.read(key)
    if text is None and fingerprint is not None and (text := location.read(ancestor_key(fingerprint))) is not None:
        key = ancestor_key(fingerprint)
    if text is None:
        raise DataError(
            f"{location / key} does not exist: {location} is no dataset, or its conversion has not "
            "finished. Check the path, or run `jaxdata convert` (again: it resumes)."
        )
    try:
        body = orjson.loads(text)
        version, stated = body["format_version"], body.pop("checksum")
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise DataError(
            f"{location / key} is damaged, or not a jaxdata manifest. If this folder holds source "
            "shards, convert it first with `jaxdata convert`."
        ) from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise DataError(
            f"{location / key} has format version {version}, and this jaxdata reads those up to {FORMAT_VERSION}. "
            "Upgrade jaxdata."
        )
    if stated != (found := _checksum_of(body)):
        raise location.damaged(key, f"expected checksum {stated}, found {found}")
    if "column_groups" not in body:
        _describe_as_one_group(body)
    body.setdefault("shard_count", len(body.get("parts", ())))
    try:
        return Manifest.model_validate(body).stored_at(location)
    except pydantic.ValidationError as error:
        raise location.damaged(key, describe(error)) from None


def _describe_as_one_group(body: dict[str, Any]) -> None:
    """Spells out what format 1 implies: all fields share a record, and a shard's files have the shard's name."""
    names = [name for name, field in body["fields"].items() if Field(**field).in_record]
    body["column_groups"] = [{"number": 0, "fields": names}]
    for shard in body["parts"]:
        shard |= {"table": f"parts/{shard['name']}.arrow", "records": {0: (shard["name"], shard.pop("size"))}}


def snapshot_key(fingerprint: str) -> str:
    """Where the manifest of each snapshot is kept, also once a later one has replaced it."""
    return f"snapshots/{fingerprint}.json"


def ancestor_key(fingerprint: str) -> str:
    return f"ancestors/{fingerprint}.json"


def manifest_bytes(manifest: Manifest) -> bytes:
    """The manifest as it is stored, with its checksum."""
    body = manifest.model_dump(mode="json", exclude_none=True, by_alias=True)
    return orjson.dumps(body | {"checksum": _checksum_of(body)}, option=orjson.OPT_INDENT_2)


def write_manifest(location: Location, manifest: Manifest) -> None:
    """Keeps the snapshot, then makes it the newest in one atomic write."""
    text = manifest_bytes(manifest)
    location.write(snapshot_key(manifest.fingerprint), text)
    location.write(MANIFEST, text)


def _checksum_of(body: dict[str, Any]) -> str:
    # Keys keep their order, which numbers the fields and splits. `json` spells floats as `repr` does.
    return checksum(json.dumps(body, separators=(",", ":")).encode())
