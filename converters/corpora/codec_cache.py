"""The cache of Higgs trainers: bare codes, an index of records, and the pairs that are its examples."""

import array
import collections
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from converters import files
from converters.corpora import folders, schemas
from converters.corpora.folders import Span
from converters.corpora.schemas import Count, Name, Schema, Seconds
from converters.formats.members import MAX_VALUE_BYTES
from converters.reader import Reader, Source, Unit
from converters.rows import Rows
from jaxdata.errors import DataError
from jaxdata.store.examples import Ragged

STATS, RECORDS, PAIRS = MARKERS = "tokens.stats.json", "tokens.jsonl", "pairs.jsonl"
CODEBOOKS, CODEBOOK_SIZE, FRAME_BYTES = 8, 1024, 16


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


class _Pair(Schema):
    target: Name
    reference: Name | None
    speaker: str | int | None
    split: Literal["train", "validation", "test"]


class _Record(NamedTuple):
    line: int
    span: Span
    text_ids: bytes
    seconds: float
    audio_sha256: str | None
    fault: tuple[str, str] | None


class _Row(NamedTuple):
    """A pair, or with no split a record that is only a reference."""

    id: str
    line: int
    record: _Record | None
    ref_id: str | None = None
    speaker: str | int | None = None
    split: str | None = None
    fault: tuple[str, str] | None = None


class CodecCache(Reader):
    """Everything is checked before the first part is written, so that no stored pair lacks its reference."""

    name = "codec_cache"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._folder = folders.only_folder(source, self.name, *MARKERS)
        self._stats, self._index, self._pairs = (folders.child(self._folder, name, "source") for name in MARKERS)

    @classmethod
    def detects(cls, source: Source) -> bool:
        return bool(folders.first_with(source, STATS)) or all(folders.first_with(source, name) for name in MARKERS[1:])

    def defaults(self) -> dict[str, Any]:
        codes = {"codebooks": CODEBOOKS, "codebook_size": CODEBOOK_SIZE, "axes": "frames_first", "frame_rate": 25}
        fields = {
            "text": {"kind": "tokens", "from": "text_ids"},
            "codes": {"kind": "codes", **codes},
            "ref_id": {"kind": "string", "optional": True},
        }
        return {"group": "speaker", "split": "split", "fields": fields}

    def files(self) -> Sequence[str]:
        return [self._pairs, self._index, self._stats, *(path for path, _ in self._shards().values())]

    def _shards(self) -> dict[str, tuple[str, str]]:
        listed = schemas.document(_Stats, self._stats).files
        named = {each.file.removeprefix("tokens/"): each.sha256 for each in listed}
        return {name: (folders.child(f"{self._folder}/tokens", name, self._stats), named[name]) for name in named}

    def units(self) -> Sequence[Unit]:
        found = []
        for first, size, rows in folders.chunks(self._rows(self._records()), _size):
            shards = sorted({row.record.span.path for row in rows if row.record})
            found.append(Unit(PAIRS, (self._pairs, self._index, self._stats, *shards), size, first, rows))
        return found

    def _records(self) -> dict[str, _Record]:
        folders.check_sha256(self._index, schemas.document(_Stats, self._stats).index_sha256, self._stats)
        shards = self._shards()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            scans = dict(
                zip(
                    shards, pool.map(lambda shard: _scan(shard[0], shard[1], self._stats), shards.values()), strict=True
                )
            )
        records: dict[str, _Record] = {}
        for number, line in schemas.records(_Line, self._index):
            where = f"{self._index}, line {number}"
            if line.record_id in records:
                raise DataError(f"{where}: record_id {line.record_id!r} is in line {records[line.record_id].line} too.")
            if line.file not in shards:
                raise DataError(f"{where}: expected a plain name among the files of {STATS}, found {line.file!r:.200}.")
            (frames, bad), end = scans[line.file], line.offset_frames + line.frames
            if end > frames:
                raise DataError(f"{where}: the record ends at frame {end}, but {line.file} has {frames}.")
            span = Span(shards[line.file][0], line.offset_frames * FRAME_BYTES, line.frames * FRAME_BYTES)
            text_ids = array.array("i", line.text_ids).tobytes()
            records[line.record_id] = _Record(
                number, span, text_ids, line.duration_s, line.audio_sha256, _fault(line, bad)
            )
        return records

    def _rows(self, records: dict[str, _Record]) -> Iterator[_Row]:
        """A target's first accepted pair takes its id, and so serves wherever that record is the reference."""
        splits: dict[str, str] = {}
        for _, pair in schemas.records(_Pair, self._pairs):
            splits.setdefault(pair.target, pair.split)
        uses: collections.Counter[str] = collections.Counter()
        references: dict[str, _Record] = {}
        for number, pair in schemas.records(_Pair, self._pairs):
            if fault := _pair_fault(pair, records, splits):
                yield _Row(pair.target, number, None, split=pair.split, fault=fault)
                continue
            uses[pair.target] += 1
            name = pair.target if uses[pair.target] == 1 else f"{pair.target}#{uses[pair.target]}"
            if pair.reference is not None:
                splits[pair.reference], references[pair.reference] = pair.split, records[pair.reference]
            yield _Row(name, number, records[pair.target], pair.reference, pair.speaker, pair.split)
        yield from (_Row(name, record.line, record) for name, record in references.items() if name not in uses)

    def read(self, unit: Unit, columns: Collection[str] | None) -> Iterator[Rows]:
        entries: list[_Row] = unit.detail
        records = [row.record for row in entries]
        data = folders.read_spans(record.span for record in records if record)
        codes = _ragged([data[record.span] if record else b"" for record in records], "<u2")
        table: dict[str, Any] = {
            "codes": Ragged(codes.values.reshape(-1, CODEBOOKS), codes.lengths // CODEBOOKS),
            "text_ids": _ragged([record.text_ids if record else b"" for record in records], "i4"),
            "duration_s": [record and record.seconds for record in records],
            "audio_sha256": [record and record.audio_sha256 for record in records],
        }
        table |= {name: [getattr(row, name) for row in entries] for name in ("ref_id", "speaker", "split")}
        ids = [row.id for row in entries]
        rows = Rows(
            table,
            ids,
            place=lambda row: f"line {entries[row].line}",
            files=[self._pairs if row.split else self._index for row in entries],
            ids=ids,
            reference_only=np.array([row.split is None for row in entries]),
            size=unit.size,
        )
        for number, row in enumerate(entries):
            if row.fault:
                rows.reject(number, *row.fault)
        yield rows

    def account(self, rows: Rows, fields: Mapping[str, Any]) -> dict[str, Any]:
        table: Any = rows.columns
        totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        for row in np.flatnonzero(rows.kept).tolist():
            split, frames = table["split"][row], int(table["codes"].lengths[row])
            counts = {"examples" if split else "records": 1, "frames": frames, "hours": table["duration_s"][row] / 3600}
            totals[split or "reference_only"].update(counts)
        return {name: dict(counts) for name, counts in totals.items()}


def _scan(path: str, stated: str, by: str) -> tuple[int, np.ndarray]:
    """Verifies a shard. Returns its number of frames, and those that hold a code out of range."""
    if (size := files.size_of(path)) % FRAME_BYTES:
        raise DataError(f"{path}: {size} bytes are no whole number of frames of {CODEBOOKS} uint16 codes. Is it cut?")
    hasher, bad, frames = hashlib.sha256(), [np.zeros(0, np.int64)], 0
    with files.naming(path), files.open_file(path) as file:
        while block := file.read(1 << 20):
            hasher.update(block)
            codes = np.frombuffer(block, "<u2").reshape(-1, CODEBOOKS)
            if codes.max() >= CODEBOOK_SIZE:
                bad.append(frames + np.flatnonzero(codes.max(axis=1) >= CODEBOOK_SIZE))
            frames += len(codes)
    folders.check_digest(path, hasher.hexdigest(), stated, by)
    return frames, np.concatenate(bad)


def _fault(line: _Line, bad_frames: np.ndarray) -> tuple[str, str] | None:
    if not line.frames:
        return "no_frames", "it has no frames"
    if len(bad_frames) and np.ptp(np.searchsorted(bad_frames, [line.offset_frames, line.offset_frames + line.frames])):
        return "code_out_of_range", f"it has a code above {CODEBOOK_SIZE - 1}"
    if not line.text_ids:
        return "empty_text", "it has no text_ids"
    return ("token_out_of_range", "it has a negative text id") if min(line.text_ids) < 0 else None


def _pair_fault(pair: _Pair, records: dict[str, _Record], splits: dict[str, str]) -> tuple[str, str] | None:
    if pair.reference == pair.target:
        return "own_reference", "the target is its own reference"
    for role, name in (("target", pair.target), ("reference", pair.reference)):
        if name is None:
            continue
        if name not in records:
            return f"missing_{role}", f"{RECORDS} has no record {name!r}"
        if fault := records[name].fault:
            return fault[0] if role == "target" else "bad_reference", f"the {role} {name!r}: {fault[1]}"
        if splits.get(name, pair.split) != pair.split:
            return "split_leak", f"the pair is in {pair.split}, and its {role} {name!r} in {splits[name]}"
    return None


def _size(row: _Row) -> int:
    return row.record.span.size + len(row.record.text_ids) if row.record else 0


def _ragged(pieces: Sequence[bytes | memoryview], dtype: str) -> Ragged:
    values = np.frombuffer(b"".join(pieces), dtype)
    return Ragged(values, np.array([len(piece) for piece in pieces]) // values.itemsize)
