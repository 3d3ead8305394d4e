"""The manifest: an immutable snapshot of a dataset, with its own checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import pydantic
import xxhash

from jaxdata.configuration import Strict
from jaxdata.errors import DataError
from jaxdata.fields import Field
from jaxdata.store.format.column_groups import ColumnGroup
from jaxdata.store.format.moments import Moments
from jaxdata.store.io.location import Location

FORMAT_VERSION = 2
MANIFEST, LEDGER = "manifest.json", "rejects.jsonl"
REFERENCE_ONLY = 255
"""The split number of a record that serves as a reference and is no example."""

StoreName = Literal["array_record", "tensorstore"]


def checksum(data: Any) -> str:
    """Of anything that holds bytes."""
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(*paths: Path) -> str:
    """The `checksum` of some files' bytes, end to end."""
    hasher: Any = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return str(hasher.hexdigest())


def digest(value: Any) -> str:
    """Of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


# Files and shards are not `Strict`, whose check in Python is slow for tens of thousands of them.
class FileInfo(pydantic.BaseModel, frozen=True):
    size: int
    checksum: str


class RecordFiles(NamedTuple):
    """The records of one column group in one shard."""

    name: str
    size: int
    """Of the records alone, in bytes."""


class ShardInfo(pydantic.BaseModel, frozen=True):
    name: str
    source: str
    """Where its examples came from, for messages."""
    count: int
    files: dict[str, FileInfo]
    """By path from the dataset's folder."""
    table: str
    """The file with its ids, splits and groups as text. That of a converted shard also has its rows of the index."""
    records: dict[int, RecordFiles]
    """By the number of the column group."""
    raw_text: dict[str, str] = {}
    """The file of each text field."""
    inherits: int | None = None
    """Until it is published: the shard of the parent dataset whose rows of the index it keeps."""
    update: str | None = None
    """Until it is published: the file with the columns of the index in which it differs from that shard."""

    @property
    def size(self) -> int:
        """Bytes of its records."""
        return sum(each.size for each in self.records.values())


PartInfo = ShardInfo


class ColumnInfo(Strict):
    dtype: str
    count: int
    checksum: str
    low: int | float
    high: int | float
    stored_as: str | None = None
    """The name of an equal column whose files it shares."""

    @property
    def constant(self) -> bool:
        """A constant column is not stored."""
        return self.low == self.high


class SplitInfo(Strict):
    count: int
    lengths: dict[str, int]
    """Sum of tokens or frames, per field."""


class Manifest(Strict):
    format_version: int = FORMAT_VERSION
    fingerprint: str
    store: StoreName
    fields: dict[str, Field]
    column_groups: tuple[ColumnGroup, ...]
    splits: dict[str, SplitInfo]
    """In the order of their numbers in the index."""
    shards: tuple[ShardInfo, ...] = pydantic.Field(alias="parts")
    columns: dict[str, ColumnInfo]
    moments: dict[str, Moments] = {}
    """Per latents field, over the train split."""
    history: tuple[str, ...] = ()
    """Fingerprints of the snapshots that this one extends, oldest first."""
    ancestors: tuple[str, ...] = ()
    """Fingerprints of the snapshots that this one was derived from, however indirectly. It keeps an index of each."""
    index_only: bool = False
    """This is such an index: it can be planned with, and has no shards."""
    groups_cross_splits: bool = False
    """A group may be in several splits. In the index, it is then one group in each."""
    conversion: dict[str, Any] = {}
    """The converter's own notes: config, sources and counts."""

    @property
    def parts(self) -> tuple[ShardInfo, ...]:
        return self.shards

    @property
    def count(self) -> int:
        """Examples in all splits."""
        return sum(split.count for split in self.splits.values())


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
    return Manifest.model_validate(body)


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
