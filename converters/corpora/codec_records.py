"""The records of a Higgs trainer's cache: its shards of bare codes, and their index."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from converters.corpora import folders, schemas
from converters.corpora.schemas import Count, Name, Schema, Seconds
from converters.formats.members import MAX_VALUE_BYTES
from converters.reading import files
from jaxdata.errors import DataError
from jaxdata.machine import cores

STATS, RECORDS = "tokens.stats.json", "tokens.jsonl"
CODEBOOKS, CODEBOOK_SIZE, FRAME_BYTES = 8, 1024, 16

Fault = tuple[str, str]
"""A reason for rejection, and its detail."""


class _CacheFile(Schema):
    file: str
    sha256: str


class _Stats(Schema):
    config_hash: Name
    index_sha256: str
    files: list[_CacheFile]


class _Line(Schema):
    record_id: Name
    file: str
    offset_frames: Count
    frames: Annotated[Count, pydantic.Field(le=MAX_VALUE_BYTES // FRAME_BYTES)]
    text_ids: list[Annotated[int, pydantic.Field(ge=-(1 << 31), lt=1 << 31)]]
    duration_s: Seconds
    audio_sha256: str | None = None


_COLUMNS = pa.schema(
    {
        "line": pa.int64(),
        "shard": pa.int64(),
        "offset_frames": pa.int64(),
        "frames": pa.int64(),
        "text_ids": pa.large_list(pa.int32()),
        "duration_s": pa.float64(),
        "audio_sha256": pa.large_string(),
    }
)


class _Scan(NamedTuple):
    """What one pass over a shard finds."""

    frames: int
    bad_frames: np.ndarray
    """The frames that hold a code out of range."""


class Records(NamedTuple):
    """The records of a cache, once they are checked against its shards."""

    table: pa.RecordBatch
    numbers: dict[str, int]
    """Each id's row in the table."""
    faults: dict[str, Fault]
    """Why each faulty record is rejected, by its id."""
    paths: list[str]
    """The paths of the shards, in the order of the numbers that the table gives them."""


def shards(folder: str) -> dict[str, tuple[str, str]]:
    """Each one's path and stated checksum, by its name."""
    stats = f"{folder}/{STATS}"
    named = {each.file.removeprefix("tokens/"): each.sha256 for each in schemas.document(_Stats, stats).files}
    return {name: (folders.child(f"{folder}/tokens", name, stats), named[name]) for name in named}


def load(folder: str) -> Records:
    """The index, checked against the shards. These are verified on other threads while it is parsed."""
    stats, index, known = f"{folder}/{STATS}", f"{folder}/{RECORDS}", shards(folder)
    folders.check_sha256(index, schemas.document(_Stats, stats).index_sha256, stats)
    with ThreadPoolExecutor(cores()) as pool:
        scans = [pool.submit(_scan, *shard, stats) for shard in known.values()]
        ids, table = _parse(index, {name: number for number, name in enumerate(known)})
        sizes, bad_frames = [scan.result().frames for scan in scans], [scan.result().bad_frames for scan in scans]
    lines, shard_numbers, firsts, frames = (
        table[name].to_numpy() for name in ("line", "shard", "offset_frames", "frames")
    )
    numbers = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))
    if len(numbers) < len(ids):
        row, name = next((row, name) for row, name in enumerate(ids) if numbers[name] != row)
        raise DataError(f"{index}, line {lines[row]}: record_id {name!r} is in line {lines[numbers[name]]} too.")
    if (outside := firsts + frames > np.array(sizes)[shard_numbers]).any():
        row = outside.argmax()
        raise DataError(
            f"{index}, line {lines[row]}: the record ends at frame {firsts[row] + frames[row]}, "
            f"but {list(known)[shard_numbers[row]]} has {sizes[shard_numbers[row]]}."
        )
    faults = {ids[row]: fault for row, fault in _faults(table, sizes, bad_frames)}
    return Records(table, numbers, faults, [path for path, _ in known.values()])


def _parse(index: str, shards: dict[str, int]) -> tuple[list[str], pa.RecordBatch]:
    ids, batches = [], [pa.RecordBatch.from_pylist([], _COLUMNS)]
    for lines, some in schemas.columns(_Line, index):
        shard_numbers = list(map(shards.get, some["file"]))
        if None in shard_numbers:
            row = shard_numbers.index(None)
            raise DataError(
                f"{index}, line {lines[row]}: expected a plain name among the files of {STATS}, "
                f"found {some['file'][row]!r:.200}."
            )
        ids += some["record_id"]
        batches.append(pa.RecordBatch.from_pydict(some | {"line": lines, "shard": shard_numbers}, _COLUMNS))
    return ids, pa.concat_batches(batches)


def _scan(path: str, stated: str, by: str) -> _Scan:
    """Reads a shard for its frames with bad codes, and verifies its checksum on the way."""
    if (size := files.size_of(path)) % FRAME_BYTES:
        raise DataError(f"{path}: {size} bytes are no whole number of frames of {CODEBOOKS} uint16 codes. Is it cut?")
    hasher, bad, frames = hashlib.sha256(), [np.zeros(0, np.int64)], 0
    with files.naming(path), files.open_file(path) as file:
        while block := file.read(8 << 20):
            hasher.update(block)
            codes = np.frombuffer(block, "<u2").reshape(-1, CODEBOOKS)
            if codes.max() >= CODEBOOK_SIZE:
                bad.append(frames + np.flatnonzero(codes.max(axis=1) >= CODEBOOK_SIZE))
            frames += len(codes)
    folders.check_digest(path, hasher.hexdigest(), stated, by)
    return _Scan(frames, np.concatenate(bad))


def _faults(table: pa.RecordBatch, sizes: list[int], bad_frames: list[np.ndarray]) -> Iterator[tuple[Any, Fault]]:
    """The faults of the records, by their rows. Of a record's several faults, the one to report comes last."""
    texts, frames, starts = table["text_ids"], table["frames"].to_numpy(), np.cumsum([0, *sizes])
    for row in pc.list_parent_indices(texts).filter(pc.less(texts.flatten(), 0)).to_pylist():
        yield row, ("token_out_of_range", "it has a negative text id")
    for row in np.flatnonzero(pc.list_value_length(texts).to_numpy() == 0):
        yield row, ("empty_text", "it has no text_ids")
    bad = np.concatenate([np.zeros(0, np.int64), *map(np.add, starts, bad_frames)])
    firsts = starts[table["shard"].to_numpy()] + table["offset_frames"].to_numpy()
    for row in np.flatnonzero(np.searchsorted(bad, firsts) != np.searchsorted(bad, firsts + frames)):
        yield row, ("code_out_of_range", f"it has a code above {CODEBOOK_SIZE - 1}")
    for row in np.flatnonzero(frames == 0):
        yield row, ("no_frames", "it has no frames")
