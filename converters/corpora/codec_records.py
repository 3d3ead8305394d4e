"""The records of a Higgs trainer's cache: its shards of bare codes, and their index."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pydantic

from converters.corpora import folders, schemas
from converters.corpora.schemas import Count, Name, Schema, Seconds
from converters.formats.members import MAX_VALUE_BYTES
from converters.reading import files
from converters.reading.rows import BATCH_ROWS
from jaxdata.errors import DataError

STATS, RECORDS = "tokens.stats.json", "tokens.jsonl"
CODEBOOKS, CODEBOOK_SIZE, FRAME_BYTES = 8, 1024, 16

Fault = tuple[str, str]
"""A reason for rejection, and its detail."""


class _File(Schema):
    file: str
    sha256: str


class _Stats(Schema):
    config_hash: Name
    index_sha256: str
    files: list[_File]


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
        "path": pa.large_string(),
        "offset_frames": pa.int64(),
        "frames": pa.int64(),
        "text_ids": pa.large_list(pa.int32()),
        "duration_s": pa.float64(),
        "audio_sha256": pa.large_string(),
    }
)


class Records(NamedTuple):
    table: pa.RecordBatch
    numbers: dict[str, int]
    """Each id's row in the table."""
    faults: dict[str, Fault]
    """By id."""


def shards(folder: str) -> dict[str, tuple[str, str]]:
    """Each one's path and stated checksum, by its name."""
    stats = f"{folder}/{STATS}"
    named = {each.file.removeprefix("tokens/"): each.sha256 for each in schemas.document(_Stats, stats).files}
    return {name: (folders.child(f"{folder}/tokens", name, stats), named[name]) for name in named}


def load(folder: str) -> Records:
    """The index, checked against the shards. These are verified on other threads while it is parsed."""
    stats, index, known = f"{folder}/{STATS}", f"{folder}/{RECORDS}", shards(folder)
    folders.check_sha256(index, schemas.document(_Stats, stats).index_sha256, stats)
    numbers: dict[str, int] = {}
    faults: dict[str, Fault] = {}
    lines: list[int] = []

    def checked(scans: dict[str, Future[tuple[int, np.ndarray]]]) -> Iterator[tuple[object, ...]]:
        for number, line in schemas.records(_Line, index):
            name, first, end = line.record_id, line.offset_frames, line.offset_frames + line.frames
            if numbers.setdefault(name, len(lines)) != len(lines):
                raise DataError(f"{index}, line {number}: record_id {name!r} is in line {lines[numbers[name]]} too.")
            if line.file not in known:
                raise DataError(
                    f"{index}, line {number}: expected a plain name among the files of {STATS}, "
                    f"found {line.file!r:.200}."
                )
            frames, bad_frames = scans[line.file].result()
            if end > frames:
                raise DataError(
                    f"{index}, line {number}: the record ends at frame {end}, but {line.file} has {frames}."
                )
            if fault := _fault(line, bad_frames):
                faults[name] = fault
            lines.append(number)
            yield number, known[line.file][0], first, line.frames, line.text_ids, line.duration_s, line.audio_sha256

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        scans = {name: pool.submit(_scan, *shard, stats) for name, shard in known.items()}
        rows, batches = checked(scans), [pa.RecordBatch.from_pylist([], _COLUMNS)]
        while some := list(itertools.islice(rows, BATCH_ROWS)):
            batches.append(pa.record_batch(list(zip(*some, strict=True)), _COLUMNS))
        for each in scans.values():  # also those that no record lies in
            each.result()
    return Records(pa.concat_batches(batches), numbers, faults)


def _scan(path: str, stated: str, by: str) -> tuple[int, np.ndarray]:
    """Verifies a shard. Returns its number of frames, and those that hold a code out of range."""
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
    return frames, np.concatenate(bad)


def _fault(line: _Line, bad_frames: np.ndarray) -> Fault | None:
    if not line.frames:
        return "no_frames", "it has no frames"
    if len(bad_frames) and np.ptp(np.searchsorted(bad_frames, [line.offset_frames, line.offset_frames + line.frames])):
        return "code_out_of_range", f"it has a code above {CODEBOOK_SIZE - 1}"
    if not line.text_ids:
        return "empty_text", "it has no text_ids"
    return ("token_out_of_range", "it has a negative text id") if min(line.text_ids) < 0 else None
